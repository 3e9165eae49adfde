"""From a file's bytes to the RGB picture that a viewer shows."""

import io
import math
import warnings
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from metarank_core.datasets import limits
from metarank_core.datasets.dataset import UnreadablePicture

__all__ = ["UnreadablePicture", "decode", "decode_with_size"]

# Pillow warns at half of our own limit, which phone cameras pass.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Left to itself Pillow tries every format it knows, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"larger than the limit of {limits.MAX_PICTURE_PIXELS // 10**6} megapixels"


def decode(data: bytes, shorter_side: int) -> Image.Image:
    """The picture in RGB, shrunk to `shorter_side` or, where a JPEG decodes faster so, to 2/3 of it."""
    return decode_with_size(data, shorter_side)[0]


def decode_with_size(data: bytes, shorter_side: int) -> tuple[Image.Image, tuple[int, int]]:
    """As `decode`, with the upright width and height before shrinking."""
    try:
        return _decode(data, shorter_side)
    except (UnreadablePicture, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadablePicture(_what_it_is(data)) from error
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(_TOO_LARGE) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadablePicture(f"cut short or damaged: {error}") from error


def _decode(data: bytes, shorter_side: int) -> tuple[Image.Image, tuple[int, int]]:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_available_formats())
    width, height = image.size
    if width * height > limits.MAX_PICTURE_PIXELS:
        raise UnreadablePicture(_TOO_LARGE)
    least = math.ceil(shorter_side * 2 / 3)
    image.draft(None, (least, least))
    image.load()
    # Read after loading: Pillow turns a TIFF upright itself, and then drops the tag.
    orientation = _orientation(image)
    profile = image.info.get("icc_profile")

    image = _opaque(_eight_bit(image))
    if (scale := shorter_side / min(image.size)) < 1:
        size = (round(image.width * scale), round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = image.convert("RGB")
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    image.info = {}
    return image, (height, width) if orientation >= 5 else (width, height)


@lru_cache(maxsize=1)
def _available_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a picture whose EXIF block is damaged.
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey pictures, which Pillow's own conversion clips to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    # Scanners and microscopes keep 8 or 12 bits in 16, and resampled floats overshoot 1 a little.
    whites = ((1.5, 1), (255, 255)) if image.mode == "F" else ((255, 255), (4095, 4095), (65535, 65535))
    black, white = next(((0.0, white) for top, white in whites if low >= -0.05 * white and high <= top), (low, high))
    scaled = (values - black) * (255 / ((white - black) or 1))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """The picture on white, in a mode that resizes smoothly."""
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile changes nothing, or is one that viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "L" or "sRGB" in (source.profile.profile_description or ""):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def _what_it_is(data: bytes) -> str:
    if not data:
        return "an empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; `git lfs pull` fetches the picture"
    if data[4:11] in (b"ftyphei", b"ftypmif"):
        return "a HEIC picture; convert it to JPEG"
    if data.lstrip().startswith(b"<"):
        return "a web page, not a picture"
    return "not a picture in a format that we read"
