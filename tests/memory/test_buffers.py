import numpy as np
import psutil
import pytest
import torch

from leanloop import allocate

SIZE = 200 * 2**20


@pytest.mark.parametrize(("strategy", "resident"), [("zeros", 1), ("empty", 0), ("none", 0)])
def test_only_zeros_commits_at_once(strategy, resident):
    before = psutil.Process().memory_info().rss
    buffer = allocate((SIZE // 4, 1), np.float32, strategy)
    assert round((psutil.Process().memory_info().rss - before) / SIZE) == resident
    assert buffer.fill_(1).dtype == torch.float32
    assert round((psutil.Process().memory_info().rss - before) / SIZE) == 1


@pytest.mark.parametrize("strategy", ["zeros", "empty", "none"])
def test_what_cannot_fit_is_refused(strategy):
    with pytest.raises(MemoryError, match="path="):
        allocate(2**45, torch.uint8, strategy)
    with pytest.raises(MemoryError, match="needs 200 MiB"):
        allocate(SIZE, torch.uint8, strategy, limit="100MiB")


def test_a_file_backs_it_whatever_the_budget():
    allocate((3, 2), torch.int16, limit="1MiB", path="out.npy")[1] = 7
    assert np.load("out.npy").tolist() == [[0, 0], [7, 7], [0, 0]]
    with pytest.raises(OSError):
        allocate(2**43, torch.uint8, path="huge.npy")
