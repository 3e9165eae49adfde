"""Recognising copies of a picture: re-encoded, resized, brightened, slightly shifted or mirrored.

A few low frequencies find candidates. Each candidate's thumbnail is then aligned with the picture's, and
must explain its fine detail too: X-rays or hands share their outline with many distinct pictures.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

_SIDE = 32
_FREQUENCIES = 8
_MAX_SHIFT = 2

_MIN_OUTLINE_COSINE = 0.8
_MAX_UNEXPLAINED_DETAIL = 0.06
_MAX_TINT_DIFFERENCE = 12
_MAX_GAIN = 1.5
_MIN_CONTRAST = 2.0
_CANDIDATES_CHECKED = 3

# Up to this many pictures all are candidates; beyond it, those that share a bucket of a hash table.
_EXHAUSTIVE_UP_TO = 4096
_TABLES, _BUCKET_BITS, _BUCKET_SLOTS = 16, 16, 16

_COSINES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_SIDE) + 0.5) * np.pi / _SIDE)
# Pictures lose amplitude with frequency; this evens it out, and drops the mean.
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)))
_MIRROR_SIGNS = np.tile(np.array([1, -1], dtype=np.float32), _FREQUENCIES**2 // 2)


class Likeness(NamedTuple):
    """A grey thumbnail, its low frequencies at unit length, and the mean colour less the mean grey."""

    thumbnail: NDArray[np.uint8]
    outline: NDArray[np.float32]
    tint: tuple[float, ...]

    @property
    def fingerprint(self) -> int:
        """A 64-bit perceptual hash."""
        return int.from_bytes(np.packbits(self.outline > 0).tobytes())


def likeness_of(image: Image.Image) -> Likeness:
    small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=4.0)
    thumbnail = np.array(small.convert("L"))
    colour = np.asarray(small).reshape(-1, 3).mean(axis=0)
    outline = (_COSINES @ thumbnail @ _COSINES.T * _WEIGHTS).ravel()
    # The outline of a blank picture is only rounding error.
    outline = outline / (np.linalg.norm(outline) or 1) * (thumbnail.std() >= _MIN_CONTRAST)
    return Likeness(thumbnail, outline.astype(np.float32), tuple((colour - colour.mean()).tolist()))


class CopyIndex:
    """Pictures numbered in the order added. A search takes bounded time however many there are."""

    def __init__(self) -> None:
        self._likenesses: list[Likeness] = []
        self._outlines = np.empty((256, _FREQUENCIES**2), dtype=np.float32)
        self._buckets: NDArray[np.int32] | None = None

    def add(self, likeness: Likeness) -> None:
        number = len(self._likenesses)
        self._likenesses.append(likeness)
        if number == len(self._outlines):
            self._outlines = np.concatenate([self._outlines, np.empty_like(self._outlines)])
        self._outlines[number] = likeness.outline
        if number >= _EXHAUSTIVE_UP_TO:
            first = number
            if self._buckets is None:
                first = 0
                self._buckets = np.zeros((_TABLES, 2**_BUCKET_BITS, _BUCKET_SLOTS), dtype=np.int32)
            for each in range(first, number + 1):
                places = np.arange(_TABLES), _bucket_numbers(self._outlines[each])
                self._buckets[places] = np.c_[np.full(_TABLES, each), self._buckets[places][:, :-1]]

    def copies_of(self, likeness: Likeness) -> list[int]:
        """The numbers of a few pictures that this one is a near copy of, closest first."""
        views = np.stack([likeness.outline, likeness.outline * _MIRROR_SIGNS])
        if self._buckets is None:
            numbers = np.arange(len(self._likenesses))
            cosines = self._outlines[: len(numbers)] @ views.T
        else:
            numbers = np.unique([self._buckets[np.arange(_TABLES), _bucket_numbers(view)] for view in views])
            cosines = self._outlines[numbers] @ views.T
        rows, mirrored = np.nonzero(cosines >= _MIN_OUTLINE_COSINE)
        closest = np.argsort(-cosines[rows, mirrored], kind="stable")[:_CANDIDATES_CHECKED]
        copies = (
            int(numbers[rows[i]])
            for i in closest
            if _is_copy(likeness, self._likenesses[numbers[rows[i]]], mirrored=bool(mirrored[i]))
        )
        return list(dict.fromkeys(copies))


@cache
def _hyperplanes() -> NDArray[np.float64]:
    return np.random.RandomState(0).standard_normal((_TABLES, _BUCKET_BITS, _FREQUENCIES**2))


def _bucket_numbers(outline: NDArray[np.float32]) -> NDArray[np.int64]:
    return (_hyperplanes() @ outline > 0) @ (1 << np.arange(_BUCKET_BITS))


def _is_copy(one: Likeness, other: Likeness, *, mirrored: bool) -> bool:
    if max(abs(a - b) for a, b in zip(one.tint, other.tint, strict=True)) > _MAX_TINT_DIFFERENCE:
        return False
    thumbnail = one.thumbnail[:, ::-1] if mirrored else one.thumbnail
    return _unexplained_detail(thumbnail, other.thumbnail) <= _MAX_UNEXPLAINED_DETAIL


def _unexplained_detail(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> float:
    """The share of one thumbnail's detail that no small shift and gain of the other's accounts for."""
    margin = _MAX_SHIFT + 1
    target = _detail(one)[margin:-margin, margin:-margin]
    windows = sliding_window_view(_detail(other), target.shape)
    matches = np.einsum("ijkl,kl->ij", windows[1:-1, 1:-1], target)
    row, column = np.unravel_index(matches.argmax(), matches.shape)
    # A blend of the nine whole shifts around the best one stands for a fractional shift and a slight blur.
    shifts = windows[row : row + 3, column : column + 3].reshape(9, -1)
    values = target.ravel()
    energy = values @ values
    if not 1 / _MAX_GAIN**2 < energy / (shifts[4] @ shifts[4] + 1e-9) < _MAX_GAIN**2:
        return 1.0
    moments = shifts @ values
    return 1 - moments @ np.linalg.solve(shifts @ shifts.T + 1e-3 * np.eye(9), moments) / energy


def _detail(thumbnail: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Each inner pixel less the mean of the nine around it."""
    grey = thumbnail.astype(np.float64)
    rows = grey[:-2] + grey[1:-1] + grey[2:]
    return grey[1:-1, 1:-1] - (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]) / 9
