"""Which folders get a question about their pixels, and that its first answer gives right ones."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from leanloop import load_config
from leanloop.vision.images.colour import PixelRules
from leanloop.vision.images.decode import Picture
from leanloop.vision.images.notes import Unclear
from leanloop.vision.images.questions import pixels as survey

RAMP = np.linspace(0, 1, 16 * 24).reshape(16, 24)
COLOUR = np.dstack([RAMP, RAMP[::-1], RAMP / 2])


def asked(ask, *arguments):
    try:
        ask(*arguments)
    except Unclear as question:
        return [question]
    return []


@pytest.fixture(scope="module")
def data():
    return load_config().data


def put(name, values):
    if name.endswith(".tif"):
        tifffile.imwrite(name, values, photometric="rgb" if values.ndim == 3 else "minisblack")
    else:
        Image.fromarray(values).save(name)
    return name


def dim_and_bright(suffix, dtype, black, white, pattern=RAMP):
    """Ten files that reach from a tenth of the range to all of it."""
    shares = {f"{n}.{suffix}": pattern * n / 10 for n in range(1, 11)}
    for name, share in shares.items():
        put(name, (black + (white - black) * share).astype(dtype))
    return shares


def questions(names, data):
    return asked(survey.ask_about_pixels, Path(), iter(names), data)


@pytest.mark.parametrize(
    "kind",
    [
        ("jpg", np.uint8, 0, 20),
        ("png", np.uint8, 0, 1),
        ("tif", np.uint8, 0, 255, COLOUR),
        ("png", np.uint16, 0, 65535),
        ("tif", np.uint16, 0, 65535, COLOUR),
        ("tif", np.float32, -0.01, 1.02),
        ("tif", np.float64, 0, 1, COLOUR),
        ("png", np.uint16, 0, 0),
    ],
)
def test_ordinary_folders_get_no_question(data, kind):
    Path("broken.png").write_bytes(b"\x89PNG and no more")
    assert questions([*dim_and_bright(*kind), "broken.png", "missing.tif"], data) == []


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white", "pattern"),
    [
        ("png", np.uint16, 0, 4095, RAMP),
        ("tif", np.uint16, 0, 1023, COLOUR),
        ("tif", np.uint16, 0, 16383, RAMP),
        ("tif", np.int16, -1000, 3000, RAMP),
        ("tif", np.int32, 0, 100_000, RAMP),
        ("tif", np.float32, 0, 255, COLOUR),
        ("tif", np.float32, -1, 1, RAMP),
        ("tif", np.float64, 0, 0.02, RAMP),
        ("tif", np.float32, 270, 310, RAMP),
    ],
)
def test_one_range_is_offered_and_keeps_the_differences(data, suffix, dtype, black, white, pattern):
    shares = dim_and_bright(suffix, dtype, black, white, pattern)
    (question,) = questions(shares, data)
    assert f"10.{suffix}" in question.text
    offered, present = (reading.settings for reading in question.readings)
    assert offered == {"data.value_range": [black, white]}
    assert present == {"data.value_range": [0, 1 if np.dtype(dtype).kind == "f" else 65535]}

    answered = data.model_copy(update={"value_range": offered["data.value_range"]})
    assert questions(shares, answered) == []
    for name, share in shares.items():
        pixels = Picture(name, PixelRules.of(answered)).decode(1)[0]
        assert np.abs(pixels - 255 * np.atleast_3d(share)).max() < 1


def test_a_few_deep_files_among_many_others_are_seen(data):
    names = [put("a.jpg", np.zeros((4, 4), np.uint8))] * 100_000
    names.insert(50_000, put("deep.png", (4095 * RAMP).astype(np.uint16)))
    (question,) = questions(names, data)
    assert "deep.png" in question.text
    assert questions(names, data.model_copy(update={"as_is": ["value_range"]})) == []


def test_the_look_is_short_unless_the_range_is_in_doubt(data, monkeypatch):
    decoded, real = [], survey.deep_values
    monkeypatch.setattr(survey, "deep_values", lambda *given: decoded.append(1) or real(*given))
    full = put("full.png", np.full((512, 512), 60_000, np.uint16))
    assert questions([full] * 1000, data) == []
    assert len(decoded) == survey.FIRST_DECODED

    names = [put("dim.png", (900 * RAMP).astype(np.uint16))] * 400
    (question,) = questions([*names, put("rare.png", (4000 * RAMP).astype(np.uint16))], data)
    assert question.readings[0].settings == {"data.value_range": [0, 4095]}


@pytest.mark.parametrize(
    ("size", "options", "is_stack"),
    [
        ((16, 24), {}, True),
        ((15, 23), {}, True),
        ((8, 12), {}, False),
        ((4, 4), {"subfiletype": 1}, False),
    ],
)
def test_a_stack_is_asked_about_but_a_pyramid_or_a_thumbnail_is_not(data, size, options, is_stack):
    first = (255 * RAMP).astype(np.uint8)
    with tifffile.TiffWriter("a.tif") as file:
        file.write(first)
        file.write(np.zeros(size, np.uint8), **options)
    asked = questions(["a.tif"], data)
    assert len(asked) == is_stack
    if is_stack:
        assert "a.tif" in asked[0].text
        assert asked[0].readings[-1].settings == {"data.as_is": ["stacks"]}
        data = data.model_copy(update={"as_is": ["stacks"]})
        assert questions(["a.tif"], data) == []
    assert np.array_equal(Picture("a.tif", PixelRules.of(data)).decode(1)[0][..., 0], first)


def test_open_images_are_judged_like_files(data):
    def judged(values):
        with Image.open(put("a.tif", values)) as image:
            return asked(survey.ask_about_images, [("sample 3", image)], data)

    assert judged((255 * RAMP).astype(np.uint8)) == judged(RAMP.astype(np.float32)) == []
    for pattern in (RAMP, COLOUR):
        (question,) = judged((4095 * pattern).astype(np.uint16))
        assert "sample 3" in question.text
        assert question.readings[0].settings == {"data.value_range": [0, 4095]}
