import pytest
from observer import large_photos
from running import python

from leanloop.training.fit.decoding import sample_decoding

MEASURE = """
import os, sys, numpy, leanloop
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.memory.measure import read_rss
framing = Framing((64, 64), "crop", 0.875, is_draft=sys.argv[3] == "True")
framing(Picture(sys.argv[1]))
if not os.fork():
    before = read_rss(os.getpid()).rss
    framing(Picture(sys.argv[2]))
    print(read_rss(os.getpid()).highest_rss - before, flush=True)
    os._exit(0)
os.wait()
"""


def entries(root):
    return [(path.relative_to(root),) for path in sorted(root.glob("*/*"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "is_draft"),
    [("png", True), ("webp", True), ("bmp", True), ("png", False), ("jpg", False)],
)
def test_the_estimate_is_near_what_decoding_takes(tmp_path, suffix, is_draft):
    root = large_photos(tmp_path, 1, 4500, suffix, small=1)
    files = [root / f"a/{kind}_0.{suffix}" for kind in ("small", "large")]
    real = int(python("-c", MEASURE, *files, str(is_draft)))
    estimate = sample_decoding(root, entries(root), 64 if is_draft else None)
    assert estimate.largest == pytest.approx(real, rel=0.15)


def test_one_large_file_among_many_is_found_and_counted_once(tmp_path):
    root = large_photos(tmp_path, 1, 1500, small=2000)
    (root / "a/broken.png").write_text("<html>")
    decoding = sample_decoding(root, entries(root), 32)
    assert 1500 * 1000 * 4 < decoding.peak(1, 32) <= decoding.peak(8, 32) < 2 * decoding.peak(1, 32)
