"""Recognising copies of a picture: re-encoded, resized, brightened, slightly shifted, mirrored or turned.

A few low frequencies find candidates. Each candidate's thumbnail is then aligned with the picture's, and
must explain its fine detail too: X-rays or hands share their outline with many distinct pictures.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

_OUTLINE_SIDE, _THUMBNAIL_SIDE = 32, 48
_FREQUENCIES = 8
_MAX_SHIFT = 4

# Calibrated on natural pictures, X-rays, sketches, cells and clothes; docs/datasets.md has the figures.
_MIN_OUTLINE_COSINE = 0.7
# Six more views give six more chances of a false match, and turning a picture keeps its outline.
_MIN_TURNED_OUTLINE_COSINE = 0.85
_CANDIDATES_CHECKED = 3
_MAX_UNEXPLAINED = 0.1
# Where this many distinct pictures share an outline, as parts under a fixed camera do, a copy must be far closer.
_CROWD, _CROWD_COSINE, _MAX_UNEXPLAINED_IN_CROWD = 10, 0.8, 0.01
# Detail below this variance, in grey levels, may be compression noise.
_NOISE_VARIANCE = 8.0
_MAX_TINT_DIFFERENCE = 12
_MAX_GAIN = 1.6
_MIN_CONTRAST = 2.0
# A smaller image is all outline, so only the same file is a copy of it.
_MIN_SIDE = 16

# Up to this many pictures all are candidates; beyond it, those that share a bucket of a hash table.
_EXHAUSTIVE_UP_TO = 4096
_TABLES, _BUCKET_BITS, _BUCKET_SLOTS = 16, 16, 16

_COSINES = np.cos(np.outer(np.arange(_FREQUENCIES), np.arange(_OUTLINE_SIDE) + 0.5) * np.pi / _OUTLINE_SIDE)
# Pictures lose amplitude with frequency; this evens it out, and drops the mean.
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES)))
# A view is whether the picture is transposed, and then its steps down and across. Upright views come first.
_VIEWS = [(transposed, down, across) for transposed in (False, True) for down in (1, -1) for across in (1, -1)]
_UPRIGHT_VIEWS = 2
# Reversing an axis negates its odd frequencies.
_VIEW_SIGNS = np.array(
    [
        np.outer(down ** np.arange(_FREQUENCIES), across ** np.arange(_FREQUENCIES)).ravel()
        for _, down, across in _VIEWS
    ],
    dtype=np.float32,
)
_VIEW_PLACES = np.array(
    [np.arange(_FREQUENCIES**2).reshape(_FREQUENCIES, -1).ravel("F" if t else "C") for t, *_ in _VIEWS]
)


class PerceptualHash(NamedTuple):
    """A grey thumbnail, its low frequencies at unit length, and the mean colour less the mean grey."""

    thumbnail: NDArray[np.uint8]
    outline: NDArray[np.float32]
    tint: tuple[float, ...]
    is_tiny: bool

    @property
    def fingerprint(self) -> int:
        """A 64-bit perceptual hash."""
        return int.from_bytes(np.packbits(self.outline > 0).tobytes())


def perceptual_hash(image: Image.Image) -> PerceptualHash:
    small = image.resize((_OUTLINE_SIDE, _OUTLINE_SIDE), Image.Resampling.BILINEAR, reducing_gap=4.0)
    grey = np.asarray(small.convert("L"))
    colour = np.asarray(small).reshape(-1, 3).mean(axis=0)
    outline = (_COSINES @ grey @ _COSINES.T * _WEIGHTS).ravel()
    # The outline of a blank picture is only rounding error.
    outline = outline / (np.linalg.norm(outline) or 1) * (grey.std() >= _MIN_CONTRAST)
    # In a tiny picture the finest detail is mostly compression noise.
    source = image.convert("L").reduce(2 if min(image.size) < _THUMBNAIL_SIDE else 1)
    thumbnail = source.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.LANCZOS, reducing_gap=4.0)
    tint = tuple((colour - colour.mean()).tolist())
    return PerceptualHash(np.array(thumbnail), outline.astype(np.float32), tint, min(image.size) < _MIN_SIDE)


class CopyIndex[Key: Hashable]:
    """Pictures, each under a key, and which of them are copies. A search takes bounded time however many there are."""

    def __init__(self) -> None:
        self._added: dict[Key, tuple[str, PerceptualHash]] = {}
        self._copies: dict[Key, list[Key]] = {}
        self._by_digest: dict[str, Key] = {}
        # One for each distinct file, in the order of `_outlines`.
        self._keys: list[Key] = []
        self._outlines = np.empty((256, _FREQUENCIES**2), dtype=np.float32)
        self._buckets: NDArray[np.int32] | None = None

    def has_file(self, digest: str) -> bool:
        return digest in self._by_digest

    def add(self, key: Key, digest: str, image_hash: PerceptualHash) -> list[Key]:
        """Add a picture, and return a few earlier ones that it is a copy of."""
        self._copies[key] = self._find(digest, image_hash)
        self._added[key] = digest, image_hash
        if digest not in self._by_digest:
            self._by_digest[digest] = key
            number = len(self._keys)
            self._keys.append(key)
            if number == len(self._outlines):
                self._outlines = np.concatenate([self._outlines, np.empty_like(self._outlines)])
            self._outlines[number] = image_hash.outline
            if number >= _EXHAUSTIVE_UP_TO:
                self._put_in_buckets(number)
        return self._copies[key]

    def groups(self, *others: CopyIndex[Key]) -> list[list[Key]]:
        """Every picture of this index and of `others` in exactly one group of copies, most of them alone."""
        links: dict[Key, list[Key]] = defaultdict(list)
        earlier: dict[Key, tuple[str, PerceptualHash]] = {}
        for index in (self, *others):
            for key, picture in earlier.items():
                if key not in index._added:
                    links[key] += index._find(*picture)
            for key, copies in index._copies.items():
                links[key] += copies
            earlier |= index._added
        members = defaultdict(list)
        for key, first in zip(links, connected([key, *copies] for key, copies in links.items()), strict=True):
            members[first].append(key)
        return list(members.values())

    def _put_in_buckets(self, newest: int) -> None:
        first = newest
        if self._buckets is None:
            first = 0
            self._buckets = np.zeros((_TABLES, 2**_BUCKET_BITS, _BUCKET_SLOTS), dtype=np.int32)
        for number in range(first, newest + 1):
            places = np.arange(_TABLES), _bucket_numbers(self._outlines[number : number + 1])[0]
            self._buckets[places] = np.c_[np.full(_TABLES, number), self._buckets[places][:, :-1]]

    def _find(self, digest: str, image_hash: PerceptualHash) -> list[Key]:
        if digest in self._by_digest:
            return [self._by_digest[digest]]
        views = image_hash.outline[_VIEW_PLACES] * _VIEW_SIGNS
        if self._buckets is None:
            numbers = np.arange(len(self._keys))
            cosines = self._outlines[: len(numbers)] @ views.T
        else:
            numbers = np.unique(self._buckets[np.arange(_TABLES), _bucket_numbers(views)])
            cosines = self._outlines[numbers] @ views.T
        copies = []
        for start, end, least in (
            (0, _UPRIGHT_VIEWS, _MIN_OUTLINE_COSINE),
            (_UPRIGHT_VIEWS, len(_VIEWS), _MIN_TURNED_OUTLINE_COSINE),
        ):
            rows, columns = np.nonzero(cosines[:, start:end] >= least)
            if not len(rows):
                continue
            alike = numbers[cosines[:, :end].max(axis=1) >= _CROWD_COSINE]
            crowded = sum(not self._copies[self._keys[number]] for number in alike.tolist()) >= _CROWD
            tolerance = _MAX_UNEXPLAINED_IN_CROWD if crowded else _MAX_UNEXPLAINED
            for i in np.argsort(-cosines[rows, start + columns], kind="stable")[:_CANDIDATES_CHECKED]:
                key = self._keys[numbers[rows[i]]]
                if _difference(image_hash, self._added[key][1], _VIEWS[start + columns[i]]) <= tolerance:
                    copies.append(key)
        return list(dict.fromkeys(copies))


def connected(tags: Iterable[Iterable[Hashable]]) -> list[int]:
    """Given the tags of each item, the number of the first item that a chain of shared tags joins each one to."""
    parents: list[int] = []
    owners: dict[Hashable, int] = {}

    def root(number: int) -> int:
        while (parent := parents[number]) != number:
            parents[number] = parents[parent]
            number = parent
        return number

    for number, its_tags in enumerate(tags):
        parents.append(number)
        for tag in its_tags:
            first, last = sorted((root(owners.setdefault(tag, number)), root(number)))
            parents[last] = first
    return [root(number) for number in range(len(parents))]


@cache
def _hyperplanes() -> NDArray[np.float64]:
    return np.random.RandomState(0).standard_normal((_TABLES * _BUCKET_BITS, _FREQUENCIES**2))


def _bucket_numbers(outlines: NDArray[np.float32]) -> NDArray[np.int64]:
    """For each outline, its bucket in each table."""
    return (outlines @ _hyperplanes().T > 0).reshape(-1, _TABLES, _BUCKET_BITS) @ (1 << np.arange(_BUCKET_BITS))


def _difference(one: PerceptualHash, other: PerceptualHash, view: tuple[bool, int, int]) -> float:
    """The share of one picture's detail that no small shift, zoom and gain of the other's accounts for."""
    if one.is_tiny or other.is_tiny:
        return 1.0
    if max(abs(a - b) for a, b in zip(one.tint, other.tint, strict=True)) > _MAX_TINT_DIFFERENCE:
        return 1.0
    inner = np.s_[_MAX_SHIFT + 1 : -_MAX_SHIFT - 1, _MAX_SHIFT + 1 : -_MAX_SHIFT - 1]
    transposed, down, across = view
    detail = _detail((one.thumbnail.T if transposed else one.thumbnail)[::down, ::across])
    target = detail[inner]
    windows = sliding_window_view(_detail(other.thumbnail), target.shape)
    matches = np.einsum("ijkl,kl->ij", windows[1:-1, 1:-1], target)
    row, column = np.unravel_index(matches.argmax(), matches.shape)
    near = windows[row : row + 3, column : column + 3]
    energies = sorted([np.square(target).sum(), np.square(near[1, 1]).sum()])
    if energies[1] >= _MAX_GAIN**2 * energies[0]:
        return 1.0

    # A blend of the nine whole shifts around the best stands for a fractional one, and two ramps for a zoom.
    ramp = np.linspace(-1, 1, len(target))
    zooms = [(near[1, 2] - near[1, 0]) * ramp, (near[2, 1] - near[0, 1]) * ramp[:, None]]
    # Strong edges, which distinct pictures often share, must not outvote the texture between them.
    weights = (_blur(np.square(detail), 1.5)[inner].ravel() + _NOISE_VARIANCE) ** -0.5
    terms = np.concatenate([near.reshape(9, -1), np.reshape(zooms, (2, -1))]) * weights
    values = target.ravel() * weights
    moments = terms @ values
    explained = moments @ np.linalg.solve(terms @ terms.T + 1e-6 * np.eye(len(terms)), moments)
    return float(1 - explained / (values @ values))


def _detail(thumbnail: NDArray[np.uint8]) -> NDArray[np.float64]:
    grey = thumbnail.astype(np.float64)
    return _blur(grey, 0.7) - _blur(grey, 1.6)


def _blur(values: NDArray[np.float64], radius: float) -> NDArray[np.float64]:
    return _gaussian(radius) @ values @ _gaussian(radius).T


@cache
def _gaussian(radius: float) -> NDArray[np.float64]:
    places = np.arange(_THUMBNAIL_SIDE)
    weights = np.exp(-0.5 * ((places[:, None] - places) / radius) ** 2).round(9)
    return weights / weights.sum(axis=1, keepdims=True)
