"""Images are read as a person sees them, and errors name their cause."""

import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from polyvlm import InputError, load_image

from ...helpers import pil_image
from .files import difference, numbered_video, png_header, saved

UPRIGHT = pil_image(48, 32)
GREY = np.asarray(UPRIGHT.convert("L"))
# How a camera with each EXIF orientation stores what is upright.
STORED = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def as_stored(orientation):
    image = Image.fromarray(STORED[orientation](np.asarray(UPRIGHT)))
    image.getexif()[0x0112] = orientation
    return image


def test_real_images(shared):
    media = shared / "media"
    upright = load_image(media / "Landscape_1.jpg")
    assert upright.size == (1800, 1200)
    for turned in (media / "Landscape_6.jpg", Image.open(media / "Landscape_6.jpg")):
        assert difference(load_image(turned), upright) < 4
    assert np.mean(load_image(media / "hopper.png"), axis=(0, 1)) == pytest.approx([90, 80, 95], abs=1)
    assert difference(load_image(media / "hopper.gif"), load_image(media / "hopper.png")) < 4.1
    assert np.mean(load_image(media / "hopper_16bit.pgm")) == pytest.approx(84.2, abs=0.5)
    assert np.mean(load_image(media / "pil_sample_cmyk.jpg"), axis=(0, 1)) == pytest.approx([30, 5, 7], abs=1)
    assert np.ptp(load_image(media / "transparent_background_text.png")) > 200
    red, _, blue = load_image(media / "dispose_none.gif").getpixel((50, 50))
    assert blue > red


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation_is_undone_once(kind):
    for orientation in STORED:
        stored = as_stored(orientation)
        content = saved(stored, kind, exif=stored.getexif().tobytes(), **{} if kind == "TIFF" else {"quality": 95})
        for source in (content, Image.open(io.BytesIO(content)), stored):
            assert difference(load_image(source), UPRIGHT) < 6
            assert np.array_equal(load_image(load_image(source)), load_image(source))


def test_damaged_metadata_is_ignored():
    assert np.array_equal(load_image(saved(UPRIGHT, "PNG", exif=b"Exif\0\0nonsense")), UPRIGHT)


def test_heic_is_read_with_the_extra_and_names_it_without(monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    stored = as_stored(6)
    heif.from_bytes("RGB", stored.size, stored.tobytes()).save(file := io.BytesIO(), exif=stored.getexif().tobytes())
    assert difference(load_image(file), UPRIGHT) < 8
    assert "HEIF" not in Image.OPEN
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"polyvlm\[heic\]"):
        load_image(file)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
def test_transparency_keeps_the_content_visible(ink, ground):
    sticker = Image.new("RGBA", (4, 4), (9, 9, 9, 0))
    sticker.putpixel((1, 1), (ink, ink, ink, 255))
    deep = Image.fromarray(np.asarray(sticker)[..., 0].astype(np.uint16) * 257)
    files = [saved(sticker, "PNG"), saved(sticker, "GIF"), saved(sticker, "WEBP", lossless=True)]
    files += [saved(sticker.convert("RGB"), "PNG", transparency=(9, 9, 9)), saved(deep, "PNG", transparency=9 * 257)]
    modes = [sticker.convert("LA"), sticker.convert("RGBa"), sticker.convert("LA").convert("La")]
    for source in (sticker, np.asarray(sticker), *files, *modes):
        assert [load_image(source).getpixel(place)[0] for place in ((1, 1), (0, 0))] == [ink, ground]


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("YCbCr", "JPEG")]
)
def test_colour_modes(mode, kind):
    stored = UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)
    assert difference(load_image(saved(stored, kind)), UPRIGHT) < 8


@pytest.mark.parametrize(
    ("stored", "kind", "expected"),
    [
        (GREY, "BMP", GREY),
        (GREY > 127, "TIFF", 255 * (GREY > 127)),
        (GREY.astype(np.uint16) * 257, "PNG", GREY),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF", GREY),
        (GREY.astype(np.uint16), "PPM", np.rint(GREY / 257)),
        (GREY.astype(np.int32) * 257, "TIFF", GREY),
        (GREY.astype(np.float32), "TIFF", GREY),
        (GREY.astype(np.float32) / 255, "TIFF", GREY),
        (np.float32([[0, 0.2, 1.03]]), "TIFF", [[0, 51, 255]]),
        (np.float32([[-1000, 0, 4000]]), "TIFF", [[0, 51, 255]]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_depths(stored, kind, expected):
    assert np.array_equal(np.asarray(load_image(saved(Image.fromarray(stored), kind)))[..., 1], expected)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
def test_the_first_of_several_frames(kind):
    content = saved(UPRIGHT, kind, save_all=True, append_images=[pil_image(48, 32, 1)])
    assert difference(load_image(content), UPRIGHT) < 10


@pytest.mark.parametrize("size", [(1, 1), (1, 50), (50, 1), (3, 3), (4, 50), (50, 4)])
def test_strips_keep_their_axes(size):
    array = np.array(pil_image(*size))
    for source in (array, torch.tensor(array).permute(2, 0, 1)):
        assert np.array_equal(load_image(source), array)


def test_the_callers_image_is_not_touched():
    stored = as_stored(6)
    load_image(stored)
    assert (stored.size, stored.getexif()[0x0112]) == ((32, 48), 6)
    assert load_image(UPRIGHT) is not UPRIGHT


def test_a_200_megapixel_photo_passes_the_limit():
    with pytest.raises(InputError, match="cannot be decoded"):
        load_image(png_header(16320, 12240))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "TIFF", "BMP"])
def test_truncated_files(kind):
    content = saved(pil_image(200, 200), kind)
    with pytest.raises(InputError, match="complete"):
        load_image(content[: len(content) * 3 // 4])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((5, 6, 7)), "shape"),
        (np.zeros((0, 6, 3)), "no pixels"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (np.full((5, 6), np.nan), "not finite"),
        (np.full((5, 6), "a"), "not finite numbers"),
        (np.full((5, 6), -1.0), "not normalised ones"),
        (torch.zeros(3, 5, 6, device="meta"), "no regular array"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_images(source, cause):
    with pytest.raises(InputError, match=cause):
        load_image(source)


def test_a_video_is_not_an_image(tmp_path):
    with pytest.raises(InputError, match=r"a\.mp4.*give a video"):
        load_image(numbered_video(tmp_path / "a.mp4", range(2)))
