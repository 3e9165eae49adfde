"""The images that a model was trained and tested on, and how to recognise the training images elsewhere."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metarank_core.datasets import Dataset, Picture, Skipped
from metarank_core.datasets.names import file_name
from metarank_core.datasets.reading import CHECKING_SIDE, load, reader_threads
from metarank_core.errors import InputError
from metarank_core.metrics.arrays import blocks
from metarank_core.model.folder import SPLITS_FILE, checked, path_of
from metarank_core.model.record import ModelRecord
from metarank_core.progress import Progress
from metarank_core.spreadsheets import from_text, write_csv

# A re-encoded or resized copy has an outline within this cosine distance of its original's.
MAX_DISTANCE = 0.01
# It is also this much nearer to its original than to any other image, which a look-alike from a fixed camera is not.
MIN_DISTANCE_RATIO = 10
READ_AT_ONCE = 256


class SplitRow(NamedTuple):
    """Model folders of format 1 have only the first four columns."""

    path: str
    label: str
    bytes: str
    split: str
    digest: str = ""
    # Equal for copies of one image.
    copy: str = ""
    outline: str = ""


def outline_text(outline: NDArray[np.float32]) -> str:
    """An image's lowest frequencies, at a byte each."""
    return np.round(127 * outline / (np.abs(outline).max() or 1)).astype(np.int8).tobytes().hex()


def write_splits(folder: Path, rows: Iterable[SplitRow]) -> None:
    write_csv(folder / SPLITS_FILE, SplitRow._fields, sorted(rows))


def read_splits(folder: Path, record: ModelRecord) -> list[SplitRow] | None:
    """None for a model that was shared without them."""
    if not path_of(folder, SPLITS_FILE).exists():
        return None
    path = checked(folder, record, SPLITS_FILE)
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        try:
            return [SplitRow(*map(from_text, cells)) for cells in csv.reader(file)][1:]
        except (TypeError, csv.Error) as error:
            raise InputError(f"{path} is damaged. Copy it again.") from error


def trained_on(
    rows: Sequence[SplitRow], dataset: Dataset, pictures: Sequence[Picture], progress: Progress
) -> set[Picture]:
    """Those of the images that are training or validation images, or copies of them."""
    if not any(row.digest for row in rows):
        return _by_name(rows, pictures)
    is_learnt = {row.digest: row.split != "test" for row in rows}
    outlines = np.array([np.frombuffer(bytes.fromhex(row.outline), np.int8) for row in rows], dtype=np.float32)
    # That of a blank image is all zeros.
    outlines /= np.maximum(np.linalg.norm(outlines, axis=1, keepdims=True), 1)
    copies = np.array([int(row.copy) for row in rows])

    def is_training_image(picture: Picture) -> bool:
        loaded = load(dataset, picture, CHECKING_SIDE)
        if isinstance(loaded, Skipped):
            return False
        if loaded.digest in is_learnt:
            return is_learnt[loaded.digest]
        distances = 1 - outlines @ loaded.image_hash.outline
        nearest = int(distances.argmin())
        to_others = distances[copies != copies[nearest]].min(initial=1)
        return rows[nearest].split != "test" and distances[nearest] < min(MAX_DISTANCE, to_others / MIN_DISTANCE_RATIO)

    found: set[Picture] = set()
    with reader_threads() as threads:
        for part in blocks(len(pictures), READ_AT_ONCE):
            answers = zip(pictures[part], threads.map(is_training_image, pictures[part]), strict=True)
            found.update(picture for picture, answer in answers if answer)
            progress("Looking for training images", min(part.stop, len(pictures)), len(pictures))
    return found


def _by_name(rows: Sequence[SplitRow], pictures: Sequence[Picture]) -> set[Picture]:
    """By label, size and path, or else the file's name."""
    by_path = {(row.path, row.label, row.bytes): row.split for row in rows}
    by_name = {(file_name(row.path), row.label, row.bytes): row.split for row in rows}

    def split_of(picture: Picture) -> str:
        rest = (picture.label, str(picture.size))
        return by_path.get((picture.path, *rest)) or by_name.get((file_name(picture.path), *rest), "test")

    return {picture for picture in pictures if split_of(picture) != "test"}
