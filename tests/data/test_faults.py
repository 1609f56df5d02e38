"""What a Dataset's own errors and warnings lead to."""

import http.client
import io
import socket
import ssl
import urllib.error

import numpy as np
import own
import pytest
from PIL import Image
from running import command, put_text

from leanloop import load_config
from leanloop.data.source import Unreadable
from leanloop.system.errors import Failure
from leanloop.vision.images.dataset_source import DatasetSource


class ClientError(OSError):
    """As requests' errors are, with no errno."""


def disguised():
    error = FileNotFoundError("a.jpg")
    error.__context__ = http.client.IncompleteRead(b"")
    return error


def load(get):
    cfg, dataset = load_config(), type("Mine", (), {"__getitem__": lambda self, index: get()})()
    return DatasetSource(dataset, "train", cfg.data, cfg.augment).load(0, np.random.default_rng(0))


def raising(error):
    def get(*_):
        raise error

    return get


@pytest.mark.parametrize(
    "error",
    [
        *(ConnectionError("reset"), TimeoutError(), socket.gaierror("name"), ssl.SSLError()),
        *(urllib.error.URLError("down"), ClientError("503"), disguised()),
        OSError("AWS Error NETWORK_CONNECTION during GetObject"),
    ],
)
def test_a_network_error_is_no_broken_sample(error):
    with pytest.raises(Failure, match="not skipped"):
        load(raising(error))


def test_nor_is_one_that_comes_while_pillow_reads_the_pixels():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    image = Image.open(file)
    file.read = raising(ConnectionResetError())
    with pytest.raises(Failure, match="not skipped"):
        load(lambda: (image, 0))


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(2, "gone"), OSError("image file is truncated"), Unreadable("a", "404")],
)
def test_a_missing_or_broken_file_is(error):
    with pytest.raises(Unreadable):
        load(raising(error))


@pytest.mark.slow
def test_a_workers_warning_is_shown_once_and_its_network_error_stops_the_run():
    put_text("remote.py", """
        import os, own, torch, warnings
        class Remote(own.Colours):
            def __getitem__(self, index):
                warnings.warn(f"Sample {index} is stale")
                if torch.utils.data.get_worker_info() and index == 7 and os.path.exists("down"):
                    raise ConnectionError("no route")
                return super().__getitem__(index)
    """)  # fmt: skip
    words = own.settings("loader.num_workers=2", target="remote.Remote", form="broken")
    output = command("train", "whole", *words).output
    assert output.count("is stale") == 1 and "remote.py:4" in output
    assert "Skipping train sample 4" in output
    put_text("down", "")
    output = command("train", "cut", *words, status=1).output
    assert "train sample 7 (ConnectionError: no route)" in output
