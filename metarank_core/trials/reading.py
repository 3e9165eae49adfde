"""Read as much of a dataset as the time allows, and decode a large picture only once."""

import io
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from metarank_core.datasets import Dataset, Picture, Skipped
from metarank_core.datasets.copies import CopyIndex
from metarank_core.datasets.dataset import Listing
from metarank_core.datasets.decoding import IntensityScale, decode_fully
from metarank_core.datasets.pictures import Entry, Source
from metarank_core.datasets.reading import check_unreadable_share, load, reader_threads
from metarank_core.datasets.sampling import sample_order
from metarank_core.errors import InputError
from metarank_core.keys import digest

PILOT_PICTURES = 32
# Looking for copies among many pictures costs more than it does among the pilot's.
PILOT_MARGIN = 1.3
# A smaller file decodes about as fast as its copy would.
MIN_COPIED_BYTES = 2**17
MAX_COPIES_BYTES = 2**33
MIN_PICTURES = 64
# However short the budget, a model gets this many images of every class.
FIRST_OF_A_CLASS = 2
# Of the first images that a model learns from. Models are compared on the validation images among them.
EARLY_VALIDATION_SHARE = 0.3
HELD_OUT_SHARES = {"test": 0.25, "validation": 0.1}


def stratified(pictures: Sequence[Picture]) -> list[Picture]:
    """In a seeded order of which every beginning is a fair sample."""
    order = sample_order([picture.label for picture in pictures])
    rest = np.setdiff1d(np.arange(len(pictures)), order)
    return [pictures[int(row)] for row in (*order, *rest)]


def every_class_first(pictures: Sequence[Picture]) -> list[Picture]:
    """One image of each class, then a second of each, and then the others in their order."""
    seen = Counter[str]()

    def turn(picture: Picture) -> int:
        seen[picture.label] += 1
        return min(seen[picture.label], FIRST_OF_A_CLASS + 1)

    return sorted(pictures, key=turn)


def interleaved(train: Sequence[Picture], validation: Sequence[Picture]) -> list[Picture]:
    """Every beginning is rich in validation images, for as long as they last."""
    total = len(train) + len(validation)
    share = max(len(validation) / total, EARLY_VALIDATION_SHARE)
    places = [(number / (1 - share), picture) for number, picture in enumerate(train)]
    places += [((number + 0.5) / share, picture) for number, picture in enumerate(validation)]
    return [picture for _, picture in sorted(places)]


def shuffled(pictures: Sequence[Picture]) -> list[Picture]:
    """For pictures that judge: unlike `stratified`, a beginning favours no class."""
    return [pictures[row] for row in np.random.default_rng(0).permutation(len(pictures)).tolist()]


class ShrunkCopies(Source):
    """A dataset's files. Large ones are shrunk to a shorter side of `side`, and kept so in a temporary file."""

    def __init__(self, dataset: Dataset, side: int) -> None:
        self.dataset, self.side = dataset, side
        # Of the files that were shrunk, by path.
        self.original_digests: dict[str, str] = {}
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._spans: dict[str, tuple[int, int]] = {}

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        assert isinstance(file, Picture)
        if self.size(file) < MIN_COPIED_BYTES:
            return self.dataset.source.read(file, start, end)
        with self._lock:
            if span := self._spans.get(file.path):
                self._file.seek(span[0])
                return self._file.read(span[1])[start:end]
        copy = io.BytesIO()
        original = self.dataset.read(file)
        self.original_digests[file.path] = digest(original)
        decode_fully(original, self.side, lambda: self.dataset.scale).image.save(copy, "PPM")
        # On a full disk, the image is decoded again the next time.
        with self._lock, suppress(OSError):
            place = self._file.seek(0, io.SEEK_END)
            if place < MAX_COPIES_BYTES and self._file.write(copy.getbuffer()) == copy.tell():
                self._spans[file.path] = place, copy.tell()
        return copy.getvalue()[start:end]

    def size(self, picture: Picture) -> int:
        return self.dataset.source.size(picture)

    def close(self) -> None:
        self._file.close()


class Subset(Dataset):
    """Some of a dataset's pictures, read through their shrunk copies."""

    def __init__(self, copies: ShrunkCopies, splits: dict[str, list[Picture]]) -> None:
        self._whole = copies.dataset
        super().__init__(self._whole.name, Listing(self._whole.layout, splits, list(self._whole.skipped)), copies)

    @property
    def scale(self) -> IntensityScale | None:
        return self._whole.scale


class Pilot(NamedTuple):
    """A few training pictures, and the seconds that reading and checking one takes."""

    images: list[Image.Image]
    seconds: float
    # All the training pictures, the pilot's first.
    order: list[Picture]

    @property
    def decoding(self) -> float:
        """The seconds for decoding alone, which is about half of the work."""
        return self.seconds / PILOT_MARGIN / 2


def read_pilot(copies: ShrunkCopies) -> Pilot:
    order = every_class_first(stratified(copies.dataset.splits["train"]))
    subset, began = Subset(copies, {"train": order[:PILOT_PICTURES]}), time.monotonic()
    with reader_threads() as threads:
        read = list(threads.map(lambda picture: load(subset, picture, copies.side), subset.splits["train"]))
    index: CopyIndex[Picture] = CopyIndex()
    loaded = [each for each in read if not isinstance(each, Skipped)]
    for each in loaded:
        index.add(each.picture, each.digest, each.image_hash)
    if not loaded:
        check_unreadable_share(subset.name, [each for each in read if isinstance(each, Skipped)], len(read))
        raise InputError(f"{subset.name} has no training pictures.")
    return Pilot([each.image for each in loaded], PILOT_MARGIN * (time.monotonic() - began) / len(read), order)


def subset_of(copies: ShrunkCopies, pilot: Pilot, count: float) -> Subset:
    """About `count` pictures, or all of them."""
    splits, count = copies.dataset.splits, int(min(max(count, MIN_PICTURES), copies.dataset.picture_count))
    room = count - min(len(pilot.order), int(count * (1 - sum(HELD_OUT_SHARES.values()))))
    chosen: dict[str, list[Picture]] = {}
    for split in (split for split in ("validation", "test") if split in splits):
        later = min(len(splits.get("test", ())), int(count * HELD_OUT_SHARES["test"])) if split == "validation" else 0
        chosen[split] = shuffled(splits[split])[: room - later]
        room -= len(chosen[split])
    # One more of each class than a model needs, since some may be held out.
    training = max(count - sum(map(len, chosen.values())), (FIRST_OF_A_CLASS + 1) * len(copies.dataset.classes))
    return Subset(copies, {"train": pilot.order[:training], **chosen})


def subset_notes(whole: Dataset, subset: Dataset) -> list[str]:
    if subset.picture_count == whole.picture_count:
        return []
    return [
        f"The budget allowed {subset.picture_count:,} of the {whole.picture_count:,} pictures. A longer one uses more."
    ]
