"""From a file's bytes, or an image in memory, to the RGB image that a viewer shows."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from metarank_core.datasets.pictures import UnreadablePicture

MAX_PICTURE_PIXELS = 175_000_000

# A file's bytes, an image that Pillow has loaded, or the values of one with more than 8 bits.
Encoded = bytes | Image.Image | NDArray[Any]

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
_TOO_LARGE = f"larger than the limit of {MAX_PICTURE_PIXELS // 10**6} megapixels"
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
# Values that fill less of their scale than this, as a thermal camera's do, are stretched to fill it.
_MIN_SHARE_OF_SCALE = 1 / 16


class IntensityScale(NamedTuple):
    """The stored values that show as black and as white, in a picture with more than 8 bits."""

    black: float
    white: float

    @classmethod
    def holding(cls, ranges: Sequence[IntensityScale]) -> IntensityScale:
        """From 0 to 1, or to the end of the fewest bits that hold all `ranges`, or else just from end to end."""
        low, high = min(each.black for each in ranges), max(each.white for each in ranges)
        # Cameras keep 10 to 14 bits in 16, and resampled floats overshoot 0 and 1 a little.
        white = 1.0 if high <= 1.5 else 2.0 ** math.ceil(math.log2(high + 1)) - 1
        if low < -0.05 * white or 0 < high - low < _MIN_SHARE_OF_SCALE * white:
            return cls(low, high)
        return cls(0.0, white)


class Decoded(NamedTuple):
    """With the upright size before shrinking, and the scale if the picture needed one."""

    image: Image.Image
    size: tuple[int, int]
    scale: IntensityScale | None


def decode(data: Encoded, shorter_side: int, scale: IntensityScale | None = None) -> Image.Image:
    """The picture in RGB, shrunk to `shorter_side` or, where a JPEG decodes faster so, to 2/3 of it.

    A picture with more than 8 bits is put on `scale` or, without one, on a scale of its own.
    """
    return decode_fully(data, shorter_side, lambda: scale).image


def decode_fully(data: Encoded, shorter_side: int, find_scale: Callable[[], IntensityScale | None]) -> Decoded:
    """As `decode`. `find_scale` may be costly, and is called only for an image with more than 8 bits."""
    with _damage_explained(data):
        stored = _stored(data, shorter_side)
    image, scale = stored.image, None
    if stored.deep_values is not None:
        scale = find_scale() or IntensityScale.holding([_range(stored.deep_values)])
        image = _eight_bit(stored.deep_values, scale)
        if stored.deep_values.ndim == 3 and stored.image.mode == "RGBA":
            image.putalpha(stored.image.getchannel("A"))

    with _damage_explained(data):
        image = _opaque(image)
        if (factor := shorter_side / min(image.size)) < 1:
            size = (round(image.width * factor), round(image.height * factor))
            image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
        profile = stored.image.info.get("icc_profile")
        if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
            image = transform.apply(image)
        image = image.convert("RGB")
    if stored.orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[stored.orientation])
    image.info = {}
    width, height = stored.size
    return Decoded(image, (height, width) if stored.orientation >= 5 else (width, height), scale)


def intensity_range(data: bytes) -> IntensityScale | None:
    """The lowest and highest value of a picture with more than 8 bits. Any other is not decoded."""
    with _damage_explained(data):
        values = _deep_values(_open(data), data)
    return None if values is None else _range(values)


class _Stored(NamedTuple):
    image: Image.Image
    deep_values: NDArray[Any] | None
    size: tuple[int, int]
    orientation: int


def _stored(data: Encoded, shorter_side: int) -> _Stored:
    if isinstance(data, np.ndarray):
        return _Stored(Image.new("L", (1, 1)), data, (data.shape[1], data.shape[0]), 1)
    if isinstance(data, Image.Image):
        return _Stored(data, np.asarray(data) if _is_deep_grey(data) else None, data.size, _orientation(data))
    file = _open(data)
    size = file.size
    least = math.ceil(shorter_side * 2 / 3)
    file.draft(None, (least, least))
    if (values := _deep_values(file, data)) is None:
        file.load()
    # Read after loading: Pillow turns a TIFF upright itself, and then drops the tag.
    return _Stored(file, values, size, _orientation(file))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


@contextmanager
def _damage_explained(data: Encoded) -> Iterator[None]:
    try:
        yield
    except UnreadablePicture, MemoryError:
        raise
    except UnidentifiedImageError as error:
        assert isinstance(data, bytes)
        raise UnreadablePicture(_what_it_is(data)) from error
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(_TOO_LARGE) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadablePicture(f"cut short or damaged: {error}") from error


def _open(data: bytes) -> ImageFile.ImageFile:
    file = Image.open(io.BytesIO(data), formats=_available_formats())
    if file.width * file.height > MAX_PICTURE_PIXELS:
        raise UnreadablePicture(_TOO_LARGE)
    return file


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


def _deep_values(file: ImageFile.ImageFile, data: bytes) -> NDArray[Any] | None:
    """The stored values of a picture with more than 8 bits, which Pillow's own conversion clips or cuts short."""
    if _is_deep_grey(file):
        return np.asarray(file)
    if file.format not in ("PNG", "TIFF", "PPM") or not file.tile:
        return None
    codec, _, offset, arguments = file.tile[0]
    layout, *rest = arguments if isinstance(arguments, tuple) else (arguments,)
    if codec == "ppm" and file.mode == "RGB" and rest[0] > 255:
        return np.frombuffer(data, ">u2", 3 * file.width * file.height, offset).reshape(file.height, file.width, 3)
    # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    if layout == "LA;16B":
        other, low_channels = "RGBA", [1, 1, 1]
    elif isinstance(layout, str) and layout[:-1] in ("RGB;16", "RGBA;16", "RGBX;16"):
        other, low_channels = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]], [0, 1, 2]
    else:
        return None
    again = _open(data)
    again.tile = [tile._replace(args=(other, *rest) if rest else other) for tile in again.tile]
    return np.asarray(file)[..., :3].astype(np.uint16) << 8 | np.asarray(again)[..., low_channels]


def _range(values: NDArray[Any]) -> IntensityScale:
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    return IntensityScale(float(values.min()), float(values.max())) if values.size else IntensityScale(0.0, 0.0)


def _eight_bit(values: NDArray[Any], scale: IntensityScale) -> Image.Image:
    black, white = scale
    scaled = (values.astype(np.float32).clip(black, white) - black) * (255 / ((white - black) or 1))
    return Image.fromarray(np.nan_to_num(scaled, copy=False).round().astype(np.uint8))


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
    except OSError, ImageCms.PyCMSError:
        return None


def _what_it_is(data: bytes) -> str:
    if not data:
        return "an empty file"
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; `git lfs pull` fetches the picture"
    if data[4:11] in (b"ftyphei", b"ftypmif"):
        return "a HEIC picture; convert it to JPEG"
    if data[128:132] == b"DICM":
        return "a DICOM file; convert it to 16-bit PNG"
    if data.lstrip().startswith(b"<"):
        return "a web page, not a picture"
    return "not a picture in a format that we read"
