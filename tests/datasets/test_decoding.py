import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from metarank_core.datasets import limits
from metarank_core.datasets.decoding import UnreadablePicture, decode, decode_with_size
from tests.datasets.builders import LFS_POINTER, encoded, jpeg, scene

COLOUR = scene(0).crop((0, 0, 96, 64))
GREY = COLOUR.convert("L")


def assert_shows(data, expected, tolerance=1.0):
    image = decode(data, 384)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("1", "PNG"), ("L", "JPEG"), ("LA", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_colour_modes(mode, kind):
    image = COLOUR.convert(mode)
    assert_shows(encoded(image, kind), image, tolerance=4)


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        ("<u2", 65535, "PNG"),
        (">u2", 65535, "TIFF"),
        ("<u2", 4095, "PNG"),
        ("<i4", 65535, "TIFF"),
        ("<f4", 1, "TIFF"),
        ("<f4", 255, "TIFF"),
    ],
)
def test_deep_pictures_are_scaled_not_clipped(dtype, white, kind):
    assert_shows(encoded(Image.fromarray((np.asarray(GREY) / 255 * white).astype(dtype)), kind), GREY)


def test_transparency_shows_white():
    white = Image.new("RGB", (8, 8), "white")
    assert_shows(encoded(Image.new("RGBA", (8, 8), (9, 9, 9, 0)), "PNG"), white)
    assert_shows(encoded(Image.new("P", (8, 8), 0), "PNG", transparency=0), white)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(kind, orientation):
    stored = COLOUR.copy()
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(stored)
    data = encoded(COLOUR, kind, exif=stored.getexif())
    assert_shows(data, upright, tolerance=7)
    assert decode_with_size(data, 16)[1] == upright.size


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_shows(encoded(COLOUR, "PNG", icc_profile=swapped), Image.merge("RGB", COLOUR.split()[::-1]))
    assert_shows(encoded(COLOUR, "PNG", icc_profile=b"nonsense"), COLOUR)


def test_large_pictures_shrink_and_small_ones_do_not_grow():
    assert decode(encoded(scene(0, 32)), 384).size == (32, 32)
    assert decode(encoded(Image.new("RGB", (1000, 500)), "PNG"), 384).size == (768, 384)
    image, size = decode_with_size(encoded(Image.new("RGB", (4000, 3000))), 384)
    assert size == (4000, 3000)
    assert 256 <= image.height <= 384
    assert image.width / image.height == pytest.approx(4 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (jpeg(0)[: len(jpeg(0)) // 2], "cut short"),
        (b"", "empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"<html>404</html>", "web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "format"),
    ],
    ids=["half", "empty", "pointer", "html", "postscript"],
)
def test_unreadable_files_name_their_cause(data, cause):
    with pytest.raises(UnreadablePicture, match=cause):
        decode(data, 32)


def test_too_many_pixels(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICTURE_PIXELS", 1000)
    with pytest.raises(UnreadablePicture, match="megapixels"):
        decode(jpeg(0), 32)
