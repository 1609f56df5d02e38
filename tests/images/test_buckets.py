"""Folders and archives in a real S3 server on loopback, with dummy keys."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from packing import contents, put_tar, put_zip
from running import command, exhaustive, train

from leanloop import load_config
from leanloop.data import storage
from leanloop.system.errors import UserError
from leanloop.vision.images.mounting import root_of

pytestmark = pytest.mark.slow
SECRET = "dummy-s3cr3tVALUE"


class Server:
    """moto's, behind a layer that can fail the reads."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self._fails = lambda: False
        self._app = DomainDispatcherApplication(create_backend_app)
        self.http = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()

    @contextmanager
    def failing_after_the_first_step(self, run):
        metrics = Path(run, "metrics.jsonl").absolute()
        self._fails = lambda: metrics.exists() and metrics.stat().st_size > 0
        try:
            yield
        finally:
            self._fails = lambda: False

    def _serve(self, request, respond):
        if request["REQUEST_METHOD"] == "GET" and self._fails():
            respond("404 Not Found", [("Content-Length", "0")])
            return [b""]
        return self._app(request, respond)


@pytest.fixture(scope="module")
def server(photos, tmp_path_factory):
    import boto3

    server, folder = Server(), tmp_path_factory.mktemp("packed")
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.http.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        server.client, files = boto3.client("s3"), contents(photos)
        server.client.create_bucket(Bucket="data")
        objects = {f"photos/{name}": content for name, content in files.items()}
        objects["photos/train/"] = b""  # as a console marks a folder
        objects["a.zip"] = put_zip(folder / "a.zip", files).read_bytes()
        for n in range(2):
            shard = put_tar(folder / "a.tar", dict([*files.items()][n::2]))
            objects[f"shards/part-{n}.tar"] = shard.read_bytes()
        for key, content in objects.items():
            server.client.put_object(Bucket="data", Key=key, Body=content)
        yield server
    server.http.shutdown()


@pytest.mark.parametrize("name", ["photos", exhaustive("a.zip"), "shards/"])
def test_a_bucket_gives_the_folders_weights_and_keeps_no_key(name, server, reference):
    root, cache = f"s3://data/{name}", "data.cache_dir=cache"
    train(root, "run", cache, "trainer.stop_after=4", "loader.num_workers=0", status=75)
    assert train(root, "run", cache, "loader.num_workers=2").weights == reference.weights
    written = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in written if SECRET.encode() in path.read_bytes()]
    if name == "photos":
        assert command("evaluate", "out", "checkpoint=run").json("evaluation.json")["samples"] == 9


def test_a_failing_server_stops_the_run_with_a_checkpoint_and_breaks_no_image(server, reference):
    words = "s3://data/photos", "run", "loader.num_workers=0", "trainer.log_every=1"
    with server.failing_after_the_first_step("run"):
        stopped = train(*words, status=1)
    assert "keeps failing" in stopped.summary["message"] and "Saved a checkpoint" in stopped.output
    assert train(*words).weights == reference.weights
    assert len(Path("run/skipped.csv").read_text().splitlines()) == 2  # the one broken photo


def test_a_disk_cache_spares_the_later_requests(server):
    words = (
        "data.cache=disk",
        "data.cache_dir=cache",
        "data.exclude=[red/3.jpg]",
        "trainer.log_every=1",
    )
    train("s3://data/photos", "first", *words)
    with server.failing_after_the_first_step("second"):
        again = train("s3://data/photos", "second", *words)
    assert again.summary["status"] == "finished"


def test_a_long_listing_comes_in_pages(server, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "4")
    assert len([*root_of(load_config("data.root=s3://data/photos").data).images()]) == 69
    assert storage.read("s3://data/photos/train/red/3.jpg", 1, 4) == b"html"


@pytest.mark.parametrize("root", ["s3://data/nothing", "s3://nothing/a.zip", "unknown://a/b"])
def test_a_wrong_address_gets_a_short_message(server, root):
    with pytest.raises(UserError, match=r"does not exist|cannot be read"):
        root_of(load_config(f"data.root={root}").data)
    assert not os.listdir()
