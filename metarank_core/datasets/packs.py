"""Packs: one split of a dataset in one file, as the store keeps it.

A pack is the pictures' own bytes end to end, a JSON index, and a footer that locates and checks the index.
Names, labels and groups appear only inside the index.
"""

import json
import os
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from metarank_core.datasets.dataset import Dataset, Listing, class_sizes
from metarank_core.datasets.pictures import Entry, Picture, Skipped, Source
from metarank_core.datasets.reading import read_all
from metarank_core.errors import InputError
from metarank_core.files import atomic_write
from metarank_core.keys import KEY_LENGTH, content_key, digest

_MAGIC = b"MRPACK01"
_FOOTER = struct.Struct(f"<Q{KEY_LENGTH}s{len(_MAGIC)}s")


class DamagedPack(OSError):
    """A pack differs from what was written."""


@dataclass(frozen=True)
class PackSummary:
    key: str
    counts: dict[str, int]
    skipped: tuple[Skipped, ...]


def pack_key(pictures: Iterable[tuple[Picture, str]]) -> str:
    """The key of a split, from its readable pictures and their digests. File names play no part."""
    return content_key(sorted((each.label, digest, *filter(None, [each.group])) for each, digest in pictures))


def write_packs(
    dataset: Dataset, folder: Path, progress: Callable[[int, int], object] | None = None
) -> dict[str, PackSummary]:
    """Write the readable pictures of each split that has any to `folder`/SPLIT. No pack appears in part."""
    pictures: dict[str, list[Picture]] = defaultdict(list)
    unreadable: list[Skipped] = []
    packs: dict[str, IO[bytes]] = {}
    summaries = {}
    with ExitStack() as files:
        for split, loaded, data in read_all(dataset, unreadable, progress):
            if split not in packs:
                packs[split] = files.enter_context(files.enter_context(atomic_write(folder / split)).open("wb"))
            packs[split].write(data)
            pictures[split].append(loaded.picture._replace(size=len(data), etag=loaded.digest))
        if len(class_sizes(pictures["train"])) < 2:
            raise InputError(f"{dataset.name} has readable pictures of only one class. Classifying needs two.")
        split_of = {picture.path: split for split in packs for picture in dataset.splits[split]}
        for split, pack in packs.items():
            skipped = tuple(each for each in unreadable if split_of.get(each.path, "train") == split)
            # Without groups, a pack stays as earlier releases wrote it and can read it.
            rows = [picture if picture.group else picture[:-1] for picture in pictures[split]]
            index = json.dumps({"pictures": rows, "listed": dataset.listed_sizes[split], "skipped": skipped}).encode()
            pack.write(index + _FOOTER.pack(len(index), digest(index).encode(), _MAGIC))
            key = pack_key((picture, picture.etag) for picture in pictures[split])
            summaries[split] = PackSummary(key, class_sizes(pictures[split]), skipped)
    return summaries


def open_packs(files: Mapping[str, Path], name: str) -> Dataset:
    """The dataset with a pack for each split. A picture's `etag` is its digest, checked at every read."""
    listing = Listing(layout="A registered dataset, read from the store.")
    listed_sizes, places = {}, {}
    with ExitStack() as opened:
        for split, file in files.items():
            pack = opened.enter_context(file.open("rb"))
            index = _read_index(pack, f"The stored {split} split of {name}")
            listing.splits[split] = [Picture(*row) for row in index["pictures"]]
            listing.skipped += (Skipped(*row) for row in index["skipped"])
            listed_sizes[split] = index["listed"]
            offset = 0
            for picture in listing.splits[split]:
                places[picture.etag] = (pack, offset)
                offset += picture.size
        if any(picture.group for picture in listing.splits.get("train", ())):
            listing.warnings.append("Pictures were registered with groups, which stay on one side of every split.")
        return Dataset(name, listing, _Packs(name, places, opened.pop_all()), listed_sizes)


class _Packs(Source):
    def __init__(self, name: str, places: Mapping[str, tuple[IO[bytes], int]], files: ExitStack) -> None:
        self._name, self._places, self._files = name, places, files
        self._lock = threading.Lock()

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        pack, offset = self._places[file.etag]
        with self._lock:
            pack.seek(offset + start)
            data = pack.read((end or file.size) - start)
        if end is None and digest(data) != file.etag:
            raise DamagedPack(f"The stored copy of {file.path!r} in {self._name} is damaged. Register it again.")
        return data

    def close(self) -> None:
        self._files.close()


def _read_index(pack: IO[bytes], description: str) -> Any:
    end = pack.seek(0, os.SEEK_END) - _FOOTER.size
    if end >= 0:
        pack.seek(end)
        length, checksum, magic = _FOOTER.unpack(pack.read())
        if magic == _MAGIC and length <= end:
            pack.seek(end - length)
            if digest(data := pack.read(length)).encode() == checksum:
                index = json.loads(data)
                if sum(Picture(*row).size for row in index["pictures"]) == end - length:
                    return index
    raise DamagedPack(f"{description} is cut short or damaged. Register the dataset again.")
