"""A listed dataset, whatever holds it."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from metarank_core.datasets.pictures import Picture, Skipped, Source, UnreadablePicture
from metarank_core.errors import InputError
from metarank_core.keys import content_key, digest

if TYPE_CHECKING:
    from PIL import Image

    from metarank_core.datasets.decoding import IntensityScale

SPLITS = ("train", "validation", "test")

# Each limit is far above real use.
MAX_FILES = 5_000_000
MAX_FILE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class ReadOptions:
    """Settles layouts that can be read in more than one way."""

    labels: str | Path | None = None
    file_column: str | None = None
    label_column: str | None = None
    extensions: Sequence[str] | None = None
    class_depth: int | None = None
    # Pictures of one group, such as a patient or a video, stay on one side of every split.
    group_column: str | None = None
    group_by: str | None = None
    # A regular expression for the part of an image's name, or else of its path, that is its label.
    label_by: str | None = None
    # `single-label` takes every label for a class, also where it looks like several, or like a measurement.
    task: str | None = None


@dataclass
class Listing:
    """What a layout reader found, before the checks that all layouts share."""

    layout: str = ""
    splits: dict[str, list[Picture]] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Where the pictures' groups came from, in words.
    grouped_by: str = ""
    # Likewise their labels, unless those are sure to be classes, as the names of folders are.
    labelled_by: str = ""

    def leave_out(self, paths: Sequence[str], reason: str) -> None:
        """Skip pictures that the user may have meant to include, and say so."""
        if paths:
            self.skipped += (Skipped(path, reason) for path in paths)
            self.warnings.append(f"Left out {counted(len(paths), 'picture')} ({reason}): {some(paths)}.")


class Dataset:
    """Labelled pictures by split, in path order. `classes` are those of the training split."""

    def __init__(
        self, name: str, listing: Listing, source: Source, listed_sizes: dict[str, dict[str, int]] | None = None
    ) -> None:
        self.name, self.layout, self.source = name, listing.layout, source
        self.splits = {split: tuple(sorted(listing.splits[split])) for split in SPLITS if listing.splits.get(split)}
        self.picture_count = sum(map(len, self.splits.values()))
        # A pack passes its source's sizes, unreadable files included, so that both give the same samples.
        self.listed_sizes = listed_sizes or {split: class_sizes(pictures) for split, pictures in self.splits.items()}
        self.classes = tuple(class_sizes(self.splits.get("train", ())))
        self.skipped = tuple(sorted(listing.skipped))
        self._listing_warnings = listing.warnings
        self._digests: dict[tuple[Picture, int, int | None], str] = {}
        self._scale_lock = threading.Lock()

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """What the listing alone shows to be wrong."""
        return (*self._group_leaks(), *self._listing_warnings, *self._unmatched_classes())

    @cached_property
    def index_key(self) -> str:
        """Changes when a picture is added, removed, relabelled, regrouped or rewritten. No picture is read."""
        keys = {}
        for split, pictures in self.splits.items():
            index = "\0".join(["%s\0%s\0%d\0%s\0%s" % picture for picture in pictures])  # noqa: UP031
            keys[split] = digest(index.encode(errors="backslashreplace"))
        return content_key(keys)

    @property
    def scale(self) -> IntensityScale | None:
        """The one scale of pictures with more than 8 bits, or None if a sample of the training split has none."""
        with self._scale_lock:
            return self._scale

    def read(self, picture: Picture) -> bytes:
        """The file's bytes, from any thread. Raises `UnreadablePicture`."""
        if picture.size > MAX_FILE_BYTES:
            raise UnreadablePicture(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return self.source.read(picture)

    def decode(self, picture: Picture, shorter_side: int) -> Image.Image:
        """The picture as every model sees it: in RGB, on the dataset's scale. Raises `UnreadablePicture`."""
        from metarank_core.datasets.decoding import decode_fully

        return decode_fully(self.read(picture), shorter_side, lambda: self.scale).image

    def digest(self, picture: Picture, start: int = 0, end: int | None = None) -> str:
        """The digest of the file or of a span of it, which is read once. Empty if it cannot be read."""
        if (key := (picture, start, end)) not in self._digests:
            try:
                self._digests[key] = digest(self.source.read(picture, start, end) if end else self.read(picture))
            except UnreadablePicture:
                self._digests[key] = ""
        return self._digests[key]

    def close(self) -> None:
        self.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _scale(self) -> IntensityScale | None:
        from metarank_core.datasets.scale import find_scale

        return find_scale(self, self.splits.get("train", ()))

    def _group_leaks(self) -> Iterator[str]:
        splits = defaultdict(set)
        for split, pictures in self.splits.items():
            for group in {picture.group for picture in pictures} - {""}:
                splits[group].add(split)
        if shared := sorted(group for group, found in splits.items() if len(found) > 1):
            yield (
                f"Found {counted(len(shared), 'group')} in more than one split, a leak that can flatter accuracy: "
                f"{some(shared)}. No model is judged on a group that it learnt from."
            )

    def _unmatched_classes(self) -> Iterator[str]:
        for split in (split for split in self.splits if split != "train" and self.classes):
            held = self.listed_sizes[split].keys()
            if strange := sorted(held - set(self.classes)):
                yield (
                    f"The {split} split has {counted(len(strange), 'class')} that training lacks, "
                    f"which no score or accuracy includes: {some(strange, 10)}."
                )
            if lacking := sorted(set(self.classes) - held):
                yield (
                    f"The {split} split lacks {counted(len(lacking), 'class')}, "
                    f"which its accuracy says nothing about: {some(lacking, 10)}."
                )


def check_file_count(count: int, name: str) -> None:
    if count > MAX_FILES:
        raise InputError(f"{name} holds more than the limit of {MAX_FILES:,} files. Use a part of it.")


def class_sizes(pictures: Iterable[Picture]) -> dict[str, int]:
    return dict(sorted(Counter([picture.label for picture in pictures]).items()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def some(names: Iterable[str], shown: int = 3) -> str:
    """The first few names, quoted, for a message."""
    names = list(names)
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + rest
