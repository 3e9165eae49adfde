"""A seeded order of pictures that follows from their content, so that renaming changes no sample.

Reading every file to learn its digest would take too long, so pictures are shuffled by their sizes. Files of one size
are told apart by their digests, and are read only when one of them is drawn.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from os import cpu_count

from metarank_core.datasets.pictures import Files, Picture, bucketed

# Twice the cores, since threads also wait for disks and networks.
THREADS = min(16, 2 * (cpu_count() or 1))
# Large files of one size, as BMPs are, are first told apart by an excerpt from their middle.
_LARGE_FILE_BYTES, _EXCERPT_BYTES = 2**16, 2**12


class Shuffled[Item]:
    """Items in a seeded order of their `size`. Those of one size are sorted by each of `marks` in turn, on demand."""

    def __init__(
        self, items: Iterable[Item], size: Callable[[Item], object], marks: Sequence[Callable[[Item], str]]
    ) -> None:
        by_size = bucketed(items, lambda item: str(size(item)))
        self._sorting = {size: _sorted_lazily(same, marks) for size, same in by_size.items()}
        self._slots = sorted(
            (hashlib.blake2s(f"{size} {place}".encode(), digest_size=8).digest(), size, place)
            for size, same in by_size.items()
            for place in range(len(same))
        )

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, position: int) -> Item:
        _, size, place = self._slots[position]
        return self._sorting[size](place)

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    @property
    def lot(self) -> bytes:
        """The lowest of one draw for each item, which orders classes with chances that follow their sizes."""
        return self._slots[0][0]


def content_order(dataset: Files, pictures: Iterable[Picture]) -> Shuffled[Picture]:
    return Shuffled(pictures, dataset.source.size, (partial(_excerpt_digest, dataset), dataset.digest))


def spread_over_groups(dataset: Files, pictures: Iterable[Picture]) -> Iterator[Picture]:
    """One picture of every group before a second of any, with groups and their pictures in content order."""
    size = dataset.source.size

    def excerpt_of_smallest(group: list[Picture]) -> str:
        smallest = min(map(size, group))
        return min(_excerpt_digest(dataset, picture) for picture in group if size(picture) == smallest)

    shuffled = Shuffled(
        bucketed(pictures, lambda picture: picture.group or picture).values(),
        lambda group: sum(map(size, group)),
        (excerpt_of_smallest, lambda group: "".join(sorted(map(dataset.digest, group)))),
    )
    groups: Iterable[Iterator[Picture]] = (iter(content_order(dataset, group)) for group in shuffled)
    while groups:
        unfinished = []
        for group in groups:
            if picture := next(group, None):
                unfinished.append(group)
                yield picture
        groups = unfinished


@contextmanager
def reader_threads() -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its queue on the way out, so that an error or Ctrl-C ends the reading at once."""
    threads = ThreadPoolExecutor(THREADS)
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def _sorted_lazily[Item](items: list[Item], marks: Sequence[Callable[[Item], str]]) -> Callable[[int], Item]:
    """Gives the item at a place of the sorted list, and computes a mark only for items that earlier marks left tied."""
    if len(items) == 1 or not marks:
        return items.__getitem__
    places: list[tuple[Callable[[int], Item], int]] = []

    def item_at(place: int) -> Item:
        if not places:
            for _, run in groupby(sorted(_marked(items, marks[0]), key=itemgetter(0)), key=itemgetter(0)):
                tied = [item for _, item in run]
                sorting = _sorted_lazily(tied, marks[1:])
                places.extend((sorting, inner) for inner in range(len(tied)))
        sorting, inner = places[place]
        return sorting(inner)

    return item_at


def _marked[Item](items: list[Item], mark: Callable[[Item], str]) -> list[tuple[str, Item]]:
    # In batches, as a task for each small file costs more than reading it.
    step = min(64, len(items) // THREADS + 1)
    batches = (items[start : start + step] for start in range(0, len(items), step))
    with reader_threads() as threads:
        return list(chain.from_iterable(threads.map(lambda batch: [(mark(each), each) for each in batch], batches)))


def _excerpt_digest(dataset: Files, picture: Picture) -> str:
    if (size := dataset.source.size(picture)) <= _LARGE_FILE_BYTES:
        return dataset.digest(picture)
    return dataset.digest(picture, size // 2, size // 2 + _EXCERPT_BYTES)
