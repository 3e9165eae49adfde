"""Nested, stratified, seeded samples of distinct, readable pictures."""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from metarank_core.datasets.copies import CopyIndex, PerceptualHash, connected
from metarank_core.datasets.dataset import Dataset, class_sizes, counted, some
from metarank_core.datasets.decoding import IntensityScale
from metarank_core.datasets.health import Inspection, Placed, summarise
from metarank_core.datasets.order import content_order, reader_threads, spread_over_groups
from metarank_core.datasets.pictures import Picture, Skipped, bucketed
from metarank_core.datasets.reading import Loaded, check_unreadable_share, load
from metarank_core.errors import InputError
from metarank_core.keys import content_key
from metarank_core.samples import OPENING_SIZE

WORKING_SIDE = 384
# A probe needs at least two pictures of each class.
MIN_CLASS_SIZE = 2

# A class is read no further once its copies outnumber this allowance.
_FREE_COPIES, _COPIES_PER_PICTURE = 16, 3
# So many unreadable files, if they are also most of those read, leave no doubt about the rest.
_HOPELESS = 64


@dataclass(frozen=True)
class Sample:
    """Parallel tuples, one item for each picture. `complete`: the split has no more to give."""

    pictures: tuple[Picture, ...]
    labels: tuple[str, ...]
    digests: tuple[str, ...]
    images: tuple[Image.Image, ...] = field(repr=False, compare=False)
    sizes: tuple[tuple[int, int], ...]
    # Equal for pictures that must stay on one side of any split: the digest of the first of them.
    groups: tuple[str, ...]
    fingerprints: tuple[int, ...]
    hashes: tuple[PerceptualHash, ...] = field(repr=False, compare=False)
    # The dataset's, if any of these pictures has more than 8 bits.
    scale: IntensityScale | None
    split: str
    key: str
    complete: bool

    def __len__(self) -> int:
        return len(self.pictures)


class _Turns:
    """Whose turn it is. Classes, numbered in opening order, open with a few pictures and then grow in proportion."""

    def __init__(self, sizes: Sequence[int], taken: Sequence[int], classes: Iterable[int]) -> None:
        self._sizes, self.taken, self.total = sizes, list(taken), sum(taken)
        self.unopened: deque[int] = deque()
        self._open: list[tuple[float, int]] = []
        for number in sorted(classes):
            (self._queue if taken[number] else self.unopened.append)(number)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """A class and the pictures wanted of it. It gets another turn only if it is recorded to have given some."""
        while self.unopened or self._open:
            # Classes open at multiples of the opening size, so that the usual sizes fall between openings.
            if self.unopened and not (self._open and self.total % OPENING_SIZE):
                yield self.unopened.popleft(), OPENING_SIZE
            else:
                yield heapq.heappop(self._open)[1], 1

    def record(self, number: int, given: int) -> None:
        self.taken[number] += given
        self.total += given
        if given:
            self._queue(number)

    def waiting(self) -> list[int]:
        return [*self.unopened, *(number for _, number in self._open)]

    def planned(self, available: Sequence[int]) -> Iterator[int]:
        """The class of each coming picture, if every class gives all that it has available."""
        turns, left = _Turns(self._sizes, self.taken, self.waiting()), list(available)
        for number, wanted in turns:
            given = min(wanted, left[number])
            left[number] -= given
            turns.record(number, given)
            yield from [number] * given

    def _queue(self, number: int) -> None:
        # Sainte-Laguë's order, which keeps every prefix in proportion.
        heapq.heappush(self._open, ((self.taken[number] + 0.5) / self._sizes[number], number))


def sample_order(labels: ArrayLike) -> NDArray[np.intp]:
    """Row numbers in the order in which a `Sampler` would draw them, without the classes that it would leave out."""
    names = np.asarray(labels).tolist()
    shuffled = np.random.default_rng(0).permutation(len(names)).tolist()
    classes = [deque(rows) for rows in bucketed(shuffled, names.__getitem__).values() if len(rows) >= MIN_CLASS_SIZE]
    sizes = list(map(len, classes))
    turns = _Turns(sizes, [0] * len(sizes), range(len(sizes)))
    return np.fromiter((classes[number].popleft() for number in turns.planned(sizes)), np.intp)


@dataclass
class _Class:
    label: str
    size: int
    upcoming: Iterator[Picture]
    # Taken from `upcoming` to be read ahead.
    queued: deque[Picture] = field(default_factory=deque)
    tried: int = 0
    read: int = 0
    copies: int = 0
    # Distinct pictures that wait for a second one, and near copies that can stand in for it.
    waiting: list[Loaded] = field(default_factory=list)
    stand_ins: list[Loaded] = field(default_factory=list)


class Sampler:
    """Grows one sequence of pictures, of which every sample is a prefix. Not for use from several threads.

    `avoid` is a sample of another split, whose pictures, their copies and their groups are kept out. Pictures are
    kept in memory, shrunk to a shorter side of `side`.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str = "train",
        classes: Collection[str] | None = None,
        *,
        avoid: Sample | None = None,
        side: int = WORKING_SIDE,
    ) -> None:
        self._dataset, self._split, self._side = dataset, split, side
        self._copies: CopyIndex[Placed] = CopyIndex()
        avoided_groups = set()
        if avoid is not None:
            avoided_groups = {picture.group for picture in avoid.pictures} - {""}
            for picture, digest, image_hash in zip(avoid.pictures, avoid.digests, avoid.hashes, strict=True):
                self._copies.add((avoid.split, picture), digest, image_hash)
        pictures = dataset.splits.get(split, ())
        self._of_avoided_groups = [picture.path for picture in pictures if picture.group in avoided_groups]

        listed, wanted = dataset.listed_sizes.get(split, {}), set(dataset.classes if classes is None else classes)
        wanted &= {label for label, size in listed.items() if size >= MIN_CLASS_SIZE}
        usable = (each for each in pictures if each.label in wanted and each.group not in avoided_groups)
        self._classes = _in_opening_order(dataset, usable)
        self._sizes = [listed[each.label] for each in self._classes]
        self._turns = _Turns(self._sizes, [0] * len(self._sizes), range(len(self._sizes)))
        self._listed = sum(listed.values())

        self._sequence: list[Loaded] = []
        self._cannot_end_at: set[int] = set()
        self._patient_from: int | None = None
        self._loading: dict[Picture, Future[Loaded | Skipped]] = {}
        self._unreadable: dict[Picture, Skipped] = {}
        # For each picture that is no copy within its class, those of other classes that it is a near copy of.
        self._twins: dict[Picture, list[Placed]] = {}
        self._filled_with_copies: list[str] = []
        self._read = self._collisions = 0

    def take(self, size: int) -> Sample:
        """The first `size` pictures, or up to three fewer where that would cut a class's opening short."""
        with reader_threads() as threads:
            self._grow(size, threads)
            if size >= self._listed and self._patient_from is None:
                # Everything was asked for, so the classes that were given up on are read to their end.
                self._patient_from = len(self._sequence)
                self._turns = _Turns(self._sizes, self._turns.taken, range(len(self._sizes)))
                self._grow(size, threads)

        available = len(self._sequence)
        if size < self._listed and self._patient_from is not None:
            available = self._patient_from
        end = max(0, min(size, available))
        while end in self._cannot_end_at:
            end -= 1
        complete = end == available and not any(map(self._can_give, self._turns.waiting()))
        chosen = self._sequence[:end]
        labels, digests = tuple(each.picture.label for each in chosen), tuple(each.digest for each in chosen)
        if complete and self._split == "train" and len(set(labels)) < 2:
            raise InputError(
                f"{self._dataset.name} needs at least two classes with {MIN_CLASS_SIZE} or more distinct, "
                f"readable training pictures each, and has {some(set(labels)) or 'none'}. Add pictures."
            )
        groups, scale = self._groups(chosen), next((each.scale for each in chosen if each.scale), None)
        return Sample(
            pictures=tuple(each.picture for each in chosen),
            labels=labels,
            digests=digests,
            images=tuple(each.image for each in chosen),
            groups=groups,
            sizes=tuple(each.size for each in chosen),
            fingerprints=tuple(each.image_hash.fingerprint for each in chosen),
            hashes=tuple(each.image_hash for each in chosen),
            scale=scale,
            split=self._split,
            key=content_key(digests, labels, groups, scale),
            complete=complete,
        )

    @property
    def distinct_share(self) -> float:
        """The share of the split that is distinct, estimated as if every picture had equally many copies."""
        opened = [(each.read, each.size) for each in self._classes if each.read]
        if not self._collisions:
            return 1.0
        read, listed = map(sum, zip(*opened, strict=True))
        # One collision in a small part of a split may be chance, and would suggest a great many.
        distinct = read - self._collisions + (1 - read / listed)
        low, high = 0.0, 1.0
        for _ in range(30):
            share = (low + high) / 2
            expected = sum(share * size * (1 - (1 - seen / size) ** (1 / share)) for seen, size in opened)
            low, high = (share, high) if expected < distinct else (low, share)
        return high

    def findings(self, *others: Sampler) -> Inspection:
        """Health findings for the pictures that this sampler, and `others` of other splits, have read so far."""
        samplers = (self, *others)
        unreadable = {picture: skipped for each in samplers for picture, skipped in each._unreadable.items()}
        sizes = {
            split: class_sizes(picture for picture in pictures if picture not in unreadable)
            for split, pictures in self._dataset.splits.items()
        }
        groups = CopyIndex.groups(*(each._copies for each in samplers))
        notes = dict.fromkeys(chain.from_iterable(each._notes() for each in samplers))
        return summarise(self._dataset, sizes, list(unreadable.values()), groups, notes)

    def _notes(self) -> Iterator[str]:
        if paths := self._of_avoided_groups:
            yield (
                f"Left out {counted(len(paths), f'{self._split} picture')} in a group that another split has too: "
                f"{some(paths)}."
            )
        if self._filled_with_copies:
            yield (
                "Classes whose pictures are all near copies of one picture may look easier than they are: "
                f"{some(sorted(self._filled_with_copies), 10)}."
            )
        lost = [
            each.label
            for number, each in enumerate(self._classes)
            if each.tried and not self._turns.taken[number] and not self._can_give(number)
        ]
        if lost:
            use = "every model's scores" if self._split == "train" else f"the {self._split} sample"
            yield (
                f"Classes with fewer than {MIN_CLASS_SIZE} distinct, readable pictures are left out of {use}: "
                f"{some(sorted(lost), 10)}."
            )

    def _groups(self, chosen: Sequence[Loaded]) -> tuple[str, ...]:
        pictures = [each.picture for each in chosen]
        stated = [[picture.group or picture] for picture in pictures]
        firsts = connected(
            [*group, (self._split, picture), *self._twins.get(picture, ())]
            for picture, group in zip(pictures, stated, strict=True)
        )
        # Under a fixed camera everything looks like a copy, and one group could not be divided at all.
        if len(set(firsts)) <= len({picture.label for picture in pictures}):
            firsts = connected(stated)
        return tuple(chosen[first].digest for first in firsts)

    def _grow(self, size: int, threads: ThreadPoolExecutor) -> None:
        if len(self._sequence) >= size:
            return
        self._loading = {picture: each for picture, each in self._loading.items() if not each.cancelled()}
        available = [(each.size - each.tried) * self._can_give(number) for number, each in enumerate(self._classes)]
        for number, count in Counter(islice(self._turns.planned(available), size - len(self._sequence))).items():
            self._start_loading(self._classes[number], count, threads)
        for number, wanted in self._turns:
            drawn = self._draw(number, 1, threads) if wanted == 1 else self._open(number, threads)
            self._cannot_end_at.update(range(len(self._sequence) + 1, len(self._sequence) + len(drawn)))
            self._sequence += drawn
            self._turns.record(number, len(drawn))
            if len(self._sequence) >= size:
                break

    def _open(self, number: int, threads: ThreadPoolExecutor) -> list[Loaded]:
        members = self._classes[number]
        members.waiting += self._draw(number, OPENING_SIZE - len(members.waiting), threads)
        if len(members.waiting) < MIN_CLASS_SIZE <= len(members.waiting + members.stand_ins):
            # A fixed camera gives pictures that differ in less than we can see. They beat losing the class.
            members.waiting += members.stand_ins[: OPENING_SIZE - len(members.waiting)]
            self._filled_with_copies.append(members.label)
        members.stand_ins = []
        return members.waiting if len(members.waiting) >= MIN_CLASS_SIZE else []

    def _can_give(self, number: int) -> bool:
        members, allowance = self._classes[number], _FREE_COPIES + _COPIES_PER_PICTURE * self._turns.taken[number]
        return members.tried < members.size and (members.copies < allowance or self._patient_from is not None)

    def _draw(self, number: int, count: int, threads: ThreadPoolExecutor) -> list[Loaded]:
        """The next `count` usable pictures of a class, or as many as it gives."""
        members = self._classes[number]
        drawn: list[Loaded] = []
        while len(drawn) < count and self._can_give(number):
            self._start_loading(members, count - len(drawn), threads)
            picture = members.queued.popleft()
            loaded = self._loading.pop(picture).result()
            members.tried += 1
            if isinstance(loaded, Skipped):
                self._unreadable[picture] = loaded
                failed = len(self._unreadable)
                total = failed + self._read if failed >= max(_HOPELESS, self._read) else self._dataset.picture_count
                check_unreadable_share(self._dataset.name, self._unreadable.values(), total)
            elif self._is_new(loaded, number):
                drawn.append(loaded)
        return drawn

    def _is_new(self, loaded: Loaded, number: int) -> bool:
        members, exact = self._classes[number], self._copies.has_file(loaded.digest)
        found = self._copies.add((self._split, loaded.picture), loaded.digest, loaded.image_hash)
        members.read += 1
        self._read += 1
        # A near copy under another label may differ in just what matters, so it stays, in the group of its twin.
        copy_splits = {split for split, picture in found if exact or picture.label == members.label}
        if not copy_splits:
            self._twins[loaded.picture] = found
            return True
        members.copies += 1
        if copy_splits == {self._split}:
            self._collisions += 1
            if self._split == "train" and not exact and not self._turns.taken[number]:
                members.stand_ins = [*members.stand_ins, loaded][:OPENING_SIZE]
        return False

    def _start_loading(self, members: _Class, count: int, threads: ThreadPoolExecutor) -> None:
        members.queued += islice(members.upcoming, max(0, count - len(members.queued)))
        for picture in islice(members.queued, count):
            if picture not in self._loading:
                self._loading[picture] = threads.submit(load, self._dataset, picture, self._side)


def _in_opening_order(dataset: Dataset, pictures: Iterable[Picture]) -> list[_Class]:
    members = bucketed(pictures, attrgetter("label"))
    orders = {label: content_order(dataset, each) for label, each in members.items()}
    lots = Counter(order.lot for order in orders.values())

    def draw(label: str) -> tuple[bytes, str, str]:
        order = orders[label]
        return order.lot, dataset.digest(order[0]) if lots[order.lot] > 1 else "", label

    def upcoming(label: str) -> Iterator[Picture]:
        grouped = any(picture.group for picture in members[label])
        return spread_over_groups(dataset, members[label]) if grouped else iter(orders[label])

    return [_Class(label, len(members[label]), upcoming(label)) for label in sorted(members, key=draw)]
