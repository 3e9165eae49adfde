"""What is wrong with a dataset: unreadable files, imbalance, copies, leaks and conflicting labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from metarank_core.datasets.copies import CopyIndex
from metarank_core.datasets.dataset import Dataset, class_sizes, counted, some
from metarank_core.datasets.pictures import Picture, Skipped
from metarank_core.datasets.reading import read_all, unreadable_note

IMBALANCE_RATIO = 10
TINY_CLASS = 5

Groups = list[tuple[str, ...]]
# A picture with its split.
Placed = tuple[str, Picture]


@dataclass(frozen=True)
class Inspection:
    """`duplicates` lie within a split, `leaks` span splits and `conflicts` span labels: groups of paths."""

    name: str
    layout: str
    classes: list[str]
    splits: dict[str, dict[str, int]]
    # How many of the pictures in `splits` were read. Nothing is known of the others' content.
    read: int
    skipped: list[Skipped]
    warnings: list[str]
    duplicates: Groups
    leaks: Groups
    conflicts: Groups


def inspect_dataset(dataset: Dataset, progress: Callable[[int, int], object] | None = None) -> Inspection:
    """Read every picture. `progress` is called with the numbers read and to read."""
    copies: CopyIndex[Placed] = CopyIndex()
    readable: dict[str, list[Picture]] = {split: [] for split in dataset.splits}
    unreadable: list[Skipped] = []
    for split, loaded, _ in read_all(dataset, unreadable, progress):
        readable[split].append(loaded.picture)
        copies.add((split, loaded.picture), loaded.digest, loaded.image_hash)
    sizes = {split: class_sizes(pictures) for split, pictures in readable.items()}
    return summarise(dataset, sizes, unreadable, copies.groups())


def summarise(
    dataset: Dataset,
    sizes: Mapping[str, Mapping[str, int]],
    unreadable: Sequence[Skipped],
    groups: Sequence[Sequence[Placed]],
    notes: Iterable[str] = (),
) -> Inspection:
    """The findings from class sizes by split, and from all the pictures that were read, in groups of copies."""
    duplicates, leaks, conflicts = [], [], []
    for group in groups:
        paths = tuple(sorted(picture.path for _, picture in group))
        splits = Counter(split for split, _ in group)
        duplicates += [
            tuple(sorted(picture.path for its, picture in group if its == split))
            for split, count in splits.items()
            if count > 1
        ]
        if len(splits) > 1:
            leaks.append(paths)
        if len({picture.label for _, picture in group}) > 1:
            conflicts.append(paths)

    read, total = sum(map(len, groups)), sum(sum(counts.values()) for counts in sizes.values())
    among = f" among the {read:,} that were read" if read < total else ""

    def report(found: Groups, fault: str) -> list[str]:
        found.sort()
        paths = [path for group in found for path in group]
        return [f"Found {counted(len(paths), 'image')}{among} {fault}: {some(paths)}."] if found else []

    training = sizes.get("train", {})
    warnings = [
        *report(leaks, "with a copy in another split, a leak that can flatter accuracy"),
        *dataset.warnings,
        *_class_warnings(dataset.classes, training),
        *notes,
        *unreadable_note(unreadable),
        *report(duplicates, "with duplicates or near duplicates in the same split"),
        *report(conflicts, "with a copy under a conflicting label"),
    ]
    return Inspection(
        name=dataset.name,
        layout=dataset.layout,
        classes=list(training),
        splits={split: dict(counts) for split, counts in sizes.items() if counts},
        read=read,
        skipped=sorted([*dataset.skipped, *unreadable]),
        warnings=warnings,
        duplicates=duplicates,
        leaks=leaks,
        conflicts=conflicts,
    )


def _class_warnings(listed: Sequence[str], sizes: Mapping[str, int]) -> Iterator[str]:
    if lost := [label for label in listed if label not in sizes]:
        yield f"Classes without a readable training picture are left out: {some(lost, 10)}."
    if single := [label for label, size in sizes.items() if size == 1]:
        yield f"Classes with one training picture are left out of every model's scores: {some(single, 10)}."
    if tiny := [label for label, size in sizes.items() if 1 < size < TINY_CLASS]:
        yield f"Classes with fewer than {TINY_CLASS} training pictures give unsure results: {some(tiny, 10)}."
    if sizes:
        smallest, largest = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
        if sizes[largest] >= IMBALANCE_RATIO * sizes[smallest]:
            yield (
                f"The classes are imbalanced: {largest!r} has {sizes[largest]:,} training pictures and "
                f"{smallest!r} has {sizes[smallest]:,}. Plain accuracy favours the large ones."
            )
