import json

import pytest
from observer import large_photos
from running import python

from leanloop.training.fit.decoding import sample_decoding

MEASURE = """
import json, os, sys, numpy, leanloop
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.framing import Framing
from leanloop.memory.measure import read_rss
for small, large, is_draft in json.loads(sys.argv[1]):
    framing = Framing((64, 64), "crop", 0.875, is_draft=is_draft)
    framing(Picture(small))
    if not os.fork():
        before = read_rss(os.getpid()).rss
        framing(Picture(large))
        print(read_rss(os.getpid()).highest_rss - before, flush=True)
        os._exit(0)
    os.wait()
"""


def entries(root):
    return [(path.relative_to(root),) for path in sorted(root.glob("*/*"))]


@pytest.mark.slow
def test_the_estimate_is_near_what_decoding_takes(tmp_path):
    cases = [("png", True), ("webp", True), ("bmp", True), ("png", False), ("jpg", False)]
    roots = {suffix: large_photos(tmp_path / suffix, 1, 4500, suffix, 1) for suffix in dict(cases)}
    jobs, estimates = [], []
    for suffix, is_draft in cases:
        root = roots[suffix]
        jobs.append([f"{root}/a/small_0.{suffix}", f"{root}/a/large_0.{suffix}", is_draft])
        estimates.append(sample_decoding(root, entries(root), 64 if is_draft else None).largest)
    real = [int(line) for line in python("-c", MEASURE, json.dumps(jobs)).split()]
    assert estimates == pytest.approx(real, rel=0.15)


def test_one_large_file_among_many_is_found_and_counted_once(tmp_path):
    root = large_photos(tmp_path, 1, 1500, small=2000)
    (root / "a/broken.png").write_text("<html>")
    decoding = sample_decoding(root, entries(root), 32)
    assert 1500 * 1000 * 4 < decoding.peak(1, 32) <= decoding.peak(8, 32) < 2 * decoding.peak(1, 32)
