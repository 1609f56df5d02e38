"""Colour profiles and crop boxes. The right colours are worked out from each profile's formula."""

import struct
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from leanloop import read_image
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture

ROWS, COLUMNS = np.mgrid[:48, :64]
PICTURE = np.dstack([40 + 3 * COLUMNS, 30 + 4 * ROWS, 200 - ROWS - COLUMNS]).astype(np.uint8)
GREY = (4 * COLUMNS).astype(np.uint8)
AS_STORED = PixelRules(as_displayed=False)
D50 = (0.9642, 1.0, 0.8249)
SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]


def fixed(*numbers):
    return b"".join(round(number * 65536).to_bytes(4) for number in numbers)


def profile(space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50)} | tags
    table, body, start = len(tags).to_bytes(4), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">2I", start + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = (start + len(body)).to_bytes(4) + b"\0\0\0\0\2\x10\0\0scnr" + space + connection
    return (header + bytes(12) + b"acsp" + bytes(28) + fixed(*D50)).ljust(128, b"\0") + table + body


LINEAR = b"curv" + bytes(8)
LINEAR_GREY = profile(b"GRAY", b"XYZ ", {b"kTRC": LINEAR})
# Its first channel is sRGB's blue, and its last is sRGB's red.
LINEAR_BGR = profile(
    b"RGB ",
    b"XYZ ",
    {
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), LINEAR),
        **{
            name: b"XYZ \0\0\0\0" + fixed(*primary)
            for name, primary in zip((b"bXYZ", b"gXYZ", b"rXYZ"), SRGB_PRIMARIES, strict=True)
        },
    },
)
# Only its cyan ink shows, as a neutral grey whose lightness falls from 100 to 0.
CYAN_IS_BLACK = profile(
    b"CMYK",
    b"Lab ",
    {
        b"A2B0": b"mft1\0\0\0\0\4\3\2\0"
        + fixed(*np.eye(3).ravel())
        + bytes(range(256)) * 4
        + b"".join(bytes([255 - inks[0], 128, 128]) for inks in product((0, 255), repeat=4))
        + bytes(range(256)) * 3
    },
)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def srgb_of(linear):
    linear = np.dstack([linear] * 3) if linear.ndim == 2 else linear
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def every_way(path):
    """Whole for training and for evaluation, and from an image that someone else has opened."""
    yield read_image(path)
    yield np.asarray(Picture(path).whole())
    with Image.open(path) as image:
        yield Picture.of(image, "the image").decode(1)[0]


def stored(path):
    return Picture(path, AS_STORED).decode(1)[0]


@pytest.mark.parametrize("path", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"])
def test_an_rgb_profile_is_applied(path):
    Image.fromarray(PICTURE).save(path, icc_profile=LINEAR_BGR)
    assert np.abs(stored(path) - PICTURE.astype(int)).mean() < 3
    for pixels in every_way(path):
        assert np.abs(pixels - srgb_of(stored(path)[..., ::-1] / 255)).max() <= 2
    reduced = Picture(path).decode(2)[0]
    assert np.abs(reduced - srgb_of(PICTURE[::2, ::2, ::-1] / 255)).mean() < 3


def test_a_turned_jpeg_with_a_profile_in_several_segments():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PICTURE).save("a.jpg", icc_profile=LINEAR_BGR + bytes(150_000), exif=exif)
    for pixels in every_way("a.jpg"):
        assert np.abs(pixels - np.rot90(srgb_of(PICTURE[..., ::-1] / 255), -1)).mean() < 2


@pytest.mark.parametrize(
    ("path", "values"), [("a.jpg", GREY), ("a.png", GREY), ("a.png", GREY * np.uint16(257))]
)
def test_a_grey_profile_is_applied(path, values):
    Image.fromarray(values).save(path, icc_profile=LINEAR_GREY)
    for pixels in every_way(path):
        assert np.abs(pixels - srgb_of(stored(path) / 255)).max() <= 1


@pytest.mark.parametrize("path", ["a.jpg", "a.tif"])
def test_a_cmyk_profile_is_applied(path):
    inks = np.dstack([PICTURE, 0 * GREY])
    Image.frombytes("CMYK", (64, 48), inks.tobytes()).save(path, icc_profile=CYAN_IS_BLACK)
    lightness = 100 * (1 - inks[..., 0] / 255)
    for pixels in every_way(path):
        assert np.abs(pixels - srgb_of(((lightness + 16) / 116) ** 3)).mean() < 2


def test_a_profile_applies_to_floats_and_palettes_and_before_transparency_is_put_on_white():
    expected = srgb_of(PICTURE[..., ::-1] / 255)
    tifffile.imwrite("a.tif", PICTURE / 255, photometric="rgb", iccprofile=LINEAR_BGR)
    assert np.abs(read_image("a.tif") - expected).max() <= 2
    Image.fromarray(PICTURE).quantize().save("a.png", icc_profile=LINEAR_BGR)
    assert np.abs(read_image("a.png") - srgb_of(stored("a.png")[..., ::-1] / 255)).max() <= 2
    Image.fromarray(np.dstack([PICTURE, GREY])).save("a.png", icc_profile=LINEAR_BGR)
    alpha = GREY[..., None] / 255
    assert np.abs(read_image("a.png") - (expected * alpha + 255 * (1 - alpha))).max() <= 2


@pytest.mark.parametrize("path", ["a.jpg", "a.png"])
@pytest.mark.parametrize(
    "content",
    [SRGB, b"junk", LINEAR_BGR[:200], LINEAR_GREY, CYAN_IS_BLACK],
    ids=["sRGB", "junk", "cut short", "for grey", "for CMYK"],
)
def test_srgb_and_unusable_profiles_change_nothing(path, content):
    Image.fromarray(PICTURE).save(path, icc_profile=content)
    for pixels in every_way(path):
        assert np.array_equal(pixels, np.asarray(Image.open(path)))


@settings(max_examples=40)
@given(st.integers(0, len(LINEAR_BGR) - 1), st.integers(0, 255))
def test_a_damaged_profile_never_costs_the_image(position, byte):
    damaged = LINEAR_BGR[:position] + bytes([byte]) + LINEAR_BGR[position + 1 :]
    Image.fromarray(PICTURE).save("a.jpg", icc_profile=damaged)
    assert read_image("a.jpg").shape == PICTURE.shape


def test_someone_elses_image_keeps_its_pixels():
    image = Image.fromarray(PICTURE)
    image.info["icc_profile"] = LINEAR_BGR
    Picture.of(image, "the image")
    assert np.array_equal(image, PICTURE)


def avif_with_crop_box(width, height, across, down, orientation=1):
    """Pillow writes no crop box, so one takes the place of a profile of the same length."""
    exif, filler = Image.Exif(), b"f" * 28
    exif[0x0112] = orientation
    Image.fromarray(PICTURE).save("a.avif", quality=100, icc_profile=filler, exif=exif)
    content = bytearray(Path("a.avif").read_bytes())
    start, number = content.index(b"ipco") + 4, 1
    while content[start + 4 : start + 12] != b"colrprof":
        start, number = start + int.from_bytes(content[start : start + 4]), number + 1
    box = struct.pack(">4IiIiI", width, 1, height, 1, across, 1, down, 1)
    content[start + 4 : start + 40] = b"clap" + box
    content[content.index(number, content.index(b"ipma") + 15)] |= 0x80  # it must be essential
    Path("a.avif").write_bytes(content)
    return "a.avif"


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (6, -1)])
def test_an_avifs_crop_box_applies_before_its_turn(orientation, turns):
    path = avif_with_crop_box(20, 12, -10, 6, orientation)
    expected = np.rot90(PICTURE[24:36, 12:32], turns)
    assert Picture(path).size == expected.shape[:2]
    for pixels in every_way(path):
        assert np.abs(pixels - expected.astype(int)).mean() < 2
    assert stored(path).shape == np.rot90(PICTURE, turns).shape


def test_a_crop_box_outside_the_picture_is_ignored():
    assert read_image(avif_with_crop_box(20, 12, 40, 0)).shape == PICTURE.shape
