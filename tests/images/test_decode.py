import errno
import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from leanloop import read_image
from leanloop.data.source import Unreadable
from leanloop.system.errors import Failure, UserError
from leanloop.vision.images import decode
from leanloop.vision.images.colour import PixelRules

ROWS, COLUMNS = np.mgrid[:40, :56]
PICTURE = np.dstack([20 + 4 * COLUMNS, 30 + 5 * ROWS, 200 - ROWS - COLUMNS]).astype(np.uint8)
GREY = PICTURE[..., 0]
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "JPEG2000", "GIF"]


def encoded(pixels, kind, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.save(buffer, kind, **({} if kind == "TIFF" else {"quality": 95}) | options)
    return buffer.getvalue()


def png(width, height, depth, colour_type, rows, *chunks):
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + tag + body + zlib.crc32(tag + body).to_bytes(4)
        for tag, body in parts
    )


def read(content, **options):
    with open("file.dat", "wb") as file:
        file.write(content)
    return read_image("file.dat", **options)


def assert_close(pixels, expected, within=3):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
    assert np.abs(pixels.astype(int) - expected).mean() <= within


@pytest.mark.parametrize("kind", FORMATS)
def test_formats_go_by_content(kind):
    content = encoded(PICTURE, kind)
    assert decode.SIGNATURE.match(content)
    assert_close(read(content), PICTURE, 5 if kind == "GIF" else 3)


def test_heic_with_and_without_its_extra(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    content = encoded(PICTURE, "HEIF")
    assert_close(read(content), PICTURE)
    monkeypatch.setattr(decode, "_formats", lambda: ("JPEG", "AVIF"))
    with pytest.raises(Unreadable, match="heic extra"):
        read(content)


def test_jpeg_variants():
    whole = encoded(PICTURE, "JPEG")
    scan = whole.index(b"\xff\xda")
    assert_close(read(encoded(PICTURE, "JPEG", progressive=True)), PICTURE)
    assert_close(read(encoded(GREY, "JPEG")), GREY)
    assert_close(read(encoded(Image.fromarray(PICTURE).convert("CMYK"), "JPEG")), PICTURE)
    assert_close(read(whole + b"a motion photo's video"), PICTURE)
    assert_close(read(whole[:scan] + b"\0\0\0" + whole[scan:]), PICTURE)  # stray bytes
    assert_close(read(whole[:-2]), PICTURE)  # every pixel, but no end marker
    pair = encoded(PICTURE, "MPO", save_all=True, append_images=[Image.fromarray(~PICTURE)])
    assert_close(read(pair), PICTURE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it_upright_once(kind, orientation):
    flipped = PICTURE[:, ::-1] if orientation in (2, 4, 5, 7) else PICTURE
    stored = np.rot90(flipped, {1: 0, 2: 0, 3: 2, 4: 2, 5: 1, 6: 1, 7: 3, 8: 3}[orientation])
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_close(read(encoded(stored.copy(), kind, exif=exif)), PICTURE)
    picture = decode.Picture("file.dat")
    assert picture.size == (40, 56)
    assert picture.decode(shrink=2)[0].shape == (20, 28, 3)


def test_transparency_is_on_white():
    alpha = (COLUMNS * 4).astype(np.uint8)[..., None]
    expected = PICTURE * (alpha / 255) + (255 - alpha)
    assert_close(read(encoded(np.dstack([PICTURE, alpha]), "PNG")), expected, 0.5)
    two_greys = png(2, 1, 4, 0, b"\0\x35", (b"tRNS", b"\0\3"))
    assert read(two_greys)[0, :, 0].tolist() == [255, 85]
    nearly_equal = b"\0" + struct.pack(">6H", 0x8000, 0, 0, 0x8001, 0, 0)
    keyed = png(2, 1, 16, 2, nearly_equal, (b"tRNS", struct.pack(">3H", 0x8000, 0, 0)))
    assert read(keyed)[0].tolist() == [[255, 255, 255], [128, 0, 0]]


def test_deep_pixels_are_scaled_not_clipped():
    for kind in ("PNG", "TIFF"):
        assert_close(read(encoded(GREY.astype(np.uint16) * 257, kind)), GREY, 0)
    assert_close(read(encoded(GREY.astype(np.float32) / 255, "TIFF")), GREY, 0)


def test_a_file_outside_the_default_range_is_refused_and_never_skipped():
    content = encoded(GREY.astype(np.float32), "TIFF")
    with pytest.raises(UserError, match=r"file\.dat has values from 20 to 240.*data\.value_range"):
        read(content)
    assert_close(read(content, value_range=(0, 255)), GREY, 0)
    stretched = decode.Picture("file.dat", PixelRules(stretches=True)).decode(1)[0]
    assert_close(stretched, GREY * (255 / GREY.max()), 0.5)


@pytest.mark.parametrize(("pixels", "colour_type"), [(GREY, 0), (PICTURE, 2)])
def test_twelve_bits_in_sixteen(pixels, colour_type):
    rows = b"".join(b"\0" + (row.astype(int) * 16).astype(">u2").tobytes() for row in pixels)
    content = png(56, 40, 16, colour_type, rows)
    assert_close(read(content, value_range=(0, 4080)), pixels, 0)
    with Image.open("file.dat") as image:
        opened = decode.Picture.of(image, "the image", PixelRules((0, 4080)))
    assert_close(opened.decode(1)[0], pixels, 0)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
def test_twelve_bit_colour_in_a_tiff(compression, byteorder):
    values = PICTURE.astype(np.uint16) * 16
    tifffile.imwrite("a.tif", values, compression=compression, byteorder=byteorder)
    assert_close(read_image("a.tif", (0, 4080)), PICTURE, 0)


def test_long_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_text("history", "x" * 3_000_000, zip=True)
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    assert_close(read(encoded(PICTURE, "PNG", pnginfo=info)), PICTURE, 0)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize("pixels", [PICTURE, PICTURE / 255], ids=["by Pillow", "by tifffile"])
def test_a_stack_is_refused_unless_its_first_page_is_asked_for(pixels):
    tifffile.imwrite("a.tif", np.stack([pixels, pixels[::-1]]), photometric="rgb")
    with pytest.raises(UserError, match=r"a\.tif is a stack.*data\.as_is"):
        decode.Picture("a.tif")
    assert_close(read_image("a.tif"), PICTURE, 0)


JPEG = encoded(PICTURE, "JPEG")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html>", "web page"),
        (JPEG[:-100], "cut short"),
        (JPEG[:-100] + b"\xff\xd9", "cut short"),
        (encoded(PICTURE, "PNG")[:-50], "cut short"),
        (png(60000, 60000, 8, 0, b"\0"), "268 megapixels"),
        (encoded(PICTURE, "EPS"), "supported"),
        (encoded(PICTURE, "PCX"), "supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_refused_with_the_reason(content, reason):
    with pytest.raises(Unreadable, match=reason):
        read(content)


def test_links_pipes_and_huge_files():
    os.symlink("gone", "link")
    os.mkfifo("pipe")
    with open("huge", "wb") as file:
        file.truncate(2**31)
    for name, reason in (("link", "link to nothing"), ("pipe", "regular"), ("huge", "1 GiB")):
        with pytest.raises(Unreadable, match=reason):
            read_image(name)


@pytest.mark.parametrize("failures", [2, 99])
def test_an_io_error_is_retried_and_never_blamed_on_the_image(monkeypatch, failures):
    errors = [OSError(errno.EIO, "Input/output error")] * failures

    def failing_disk(*arguments, **options):
        if errors:
            raise errors.pop()
        return open(*arguments, **options)

    monkeypatch.setattr("leanloop.data.storage.disk.open", failing_disk, raising=False)
    monkeypatch.setattr("leanloop.data.storage.files.RETRY_SECONDS", (0, 0, 0))
    if failures == 2:
        assert_close(read(JPEG), PICTURE)
    else:
        with pytest.raises(Failure, match="keeps failing"):
            read(JPEG)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=15)
@given(data=st.data())
def test_damage_gives_pixels_or_unreadable(kind, data):
    content = bytearray(encoded(PICTURE[:16, :16], kind))
    for _ in range(data.draw(st.integers(1, 5))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        pixels = read(bytes(content[: data.draw(st.none() | st.integers(0, len(content)))]))
    except Unreadable as problem:
        assert problem.reason
    else:
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_colour_tiff_of_floats(planar, dtype):
    values = np.random.default_rng(0).random((5, 7, 3)).astype(dtype)
    stored = np.moveaxis(values, 2, 0) if planar else values
    layout = "separate" if planar else "contig"
    tifffile.imwrite("a.tif", stored, photometric="rgb", planarconfig=layout, compression="zlib")
    assert np.abs(read_image("a.tif") - 255 * values).max() <= 0.51


@pytest.mark.parametrize(
    ("content", "pixel"),
    [
        (b"P6 1 1 255\n\1\2\3", [1, 2, 3]),
        (b"P5\n# note\n1 1\n1000\n\1\xf4", [128] * 3),
        (b"P2 1 1 15 5", [85] * 3),
    ],
)
def test_netpbm(content, pixel):
    assert read(content).tolist() == [[pixel]]


def test_a_valid_file_without_a_decoder_is_not_called_damaged():
    tifffile.imwrite(
        "bands.tif", np.ones((4, 4, 9), np.uint16), photometric="minisblack", planarconfig="contig"
    )
    tifffile.imwrite("complex.tif", np.ones((4, 4), np.complex64))
    Image.new("RGB", (8, 8)).save("deep.jpg")
    Path("deep.jpg").write_bytes(
        Path("deep.jpg").read_bytes().replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    )
    for name in ("bands.tif", "complex.tif", "deep.jpg"):
        with pytest.raises(ValueError, match=f"{name}: unsupported"):
            read_image(name)
