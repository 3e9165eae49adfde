"""Images that a program holds, in the forms that the decoder takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from metarank_core.datasets.decoding import Encoded
from metarank_core.errors import InputError

MAX_CHANNELS = 4


def is_image(value: Any) -> bool:
    """Whether it is bytes, an open file, a PIL image, an array, a tensor, or Hugging Face's record of a file."""
    if isinstance(value, Mapping):
        return bool(value.get("bytes"))
    is_array = getattr(value, "ndim", 0) >= 2 and not hasattr(value, "columns")
    return is_array or isinstance(value, bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def encoded(value: Any) -> Encoded:
    """For a value that `is_image`."""
    if isinstance(value, Mapping):
        return bytes(value["bytes"])
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _file_of(value) or value
    if hasattr(value, "read"):
        return _content(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return _from_array(np.asarray(value))


def _file_of(image: Image.Image) -> bytes | None:
    """The file of an image that is not loaded yet. It has more than Pillow would keep, and it decodes faster."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and not image.tell()):
        return None
    if image.fp is None or image.fp.closed:
        raise InputError("The file of a PIL image was closed before it was loaded. Call its load(), or give its path.")
    image.fp.seek(0)
    return image.fp.read()


def _content(file: Any) -> bytes:
    if not isinstance(file.read(0), bytes):
        raise InputError("An image file must be opened in binary mode: open(path, 'rb').")
    # An upload that was just written, or checked, is at its end.
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def _from_array(given: NDArray[Any]) -> Encoded:
    values = given
    if values.ndim == 3 and values.shape[0] <= MAX_CHANNELS < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    is_grey = values.ndim == 2
    is_colour = values.ndim == 3 and values.shape[2] <= MAX_CHANNELS
    if (is_grey or is_colour) and values.size and values.dtype.kind in "buif":
        if values.dtype == np.uint16 and (is_grey or values.shape[2] == 3):
            return values
        if values.dtype.kind in "ui" and values.min() >= 0 and values.max() <= 255:
            return Image.fromarray(values.astype(np.uint8))
        if is_grey:
            return values.astype(np.float32)
        if values.min() >= 0 and values.max() <= 1:
            return Image.fromarray((values * 255).round().astype(np.uint8))
    raise InputError(
        f"An array of {given.dtype} with shape {given.shape} is not an image. Give whole numbers, or floats from "
        "0 to 1, before any normalisation."
    )
