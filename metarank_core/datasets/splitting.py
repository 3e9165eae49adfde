"""The training, validation and test pictures of a fine-tuning run."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metarank_core.datasets.copies import CopyIndex, connected
from metarank_core.datasets.dataset import SPLITS, Dataset, counted, some
from metarank_core.datasets.packs import pack_key
from metarank_core.datasets.pictures import Picture, Skipped, bucketed
from metarank_core.datasets.reading import read_all, unreadable_note
from metarank_core.errors import InputError
from metarank_core.keys import content_key

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
MAX_VALIDATION_SIZE = 1000


class Content(NamedTuple):
    """What an image is recognised by. `copy` is equal for its copies."""

    digest: str
    copy: int
    outline: NDArray[np.float32]


@dataclass(frozen=True)
class TrainingSplits:
    """Pictures are ordered by label and content, so renaming files changes no run."""

    train: tuple[Picture, ...]
    validation: tuple[Picture, ...]
    test: tuple[Picture, ...]
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    # For each of the dataset's own splits, the key and the number of pictures that its pack would have.
    keys: dict[str, str]
    sizes: dict[str, int]
    skipped: tuple[Skipped, ...]
    # Equal for copies and within a stated group, so for pictures that any further split must keep together.
    groups: dict[Picture, int]
    contents: dict[Picture, Content] = field(compare=False)


class _Item(NamedTuple):
    label: str
    digest: str
    picture: Picture
    split: str


# A number for each picture, equal for those that must stay on one side of a split.
_Ties = dict[_Item, int]


def training_splits(
    dataset: Dataset,
    seed: int = 0,
    progress: Callable[[int, int], object] | None = None,
    learnt: Collection[Picture] = (),
) -> TrainingSplits:
    """The user's splits, and seeded stratified ones for those that are missing. Reads every picture once.

    Images that a starting model has `learnt` are never held out, and nor are their copies and groups.
    """
    unreadable: list[Skipped] = []
    hashes = {
        _Item(loaded.picture.label, loaded.digest, loaded.picture, split): loaded.image_hash
        for split, loaded, _ in read_all(dataset, unreadable, progress)
    }
    copies: CopyIndex[_Item] = CopyIndex()
    for item in sorted(hashes, key=attrgetter("digest")):
        copies.add(item, item.digest, hashes[item])
    notes = unreadable_note(unreadable)
    alike = copies.groups()
    ties = _ties(alike, notes)

    given = bucketed(sorted(hashes), attrgetter("split"))
    train, validation, test = (given.get(split, []) for split in SPLITS)
    validation, test = (_of_trained_classes(items, train, notes) for items in (validation, test))
    known = {ties[item] for item in hashes if item.picture in learnt}
    if flattering := [item for item in validation + test if ties[item] in known]:
        notes.append(f"Trained on {counted(len(flattering), 'held-out image')} that the starting model has learnt.")
        train += flattering
        validation, test = ([item for item in items if ties[item] not in known] for items in (validation, test))
    if validation and not test:
        validation, test = [], validation
        notes.append("The validation split serves as the test split.")
    validation = _without(validation, test, ties, "validation", notes)
    train = _without(train, validation + test, ties, "training", notes)

    if train and not (validation and test):
        kept = [item for item in train if ties[item] in known]
        groups = list(bucketed((item for item in train if ties[item] not in known), ties.__getitem__).values())
        groups.sort(key=lambda group: content_key(seed, min(item.digest for item in group)))
        if not test:
            test, groups = _hold_out(groups, TEST_SHARE * (len(train) - len(kept)), at_least_one=True)
            notes.append(f"Held out {counted(len(test), 'training picture')} as the test split.")
        size = min(VALIDATION_SHARE * sum(map(len, groups)), MAX_VALIDATION_SIZE)
        validation, groups = _hold_out(groups, size, at_least_one=False)
        notes.append(f"Held out {counted(len(validation), 'training picture')} for validation.")
        train = kept + [item for group in groups for item in group]

    validation, test = (_of_trained_classes(items, train, notes) for items in (validation, test))
    classes = tuple(sorted({item.label for item in train}))
    if known and not test:
        raise InputError(
            f"The starting model has learnt the images of {dataset.name}, so none is left to test on. Add new ones."
        )
    if len(classes) < 2 or not test:
        raise InputError(
            f"{dataset.name} has too few distinct pictures to fine-tune: that needs two classes to train on, "
            "and other pictures, of other groups, to test on. Add pictures, or remove the test split's pictures "
            "and groups from the training split."
        )

    def pictures(items: list[_Item]) -> tuple[Picture, ...]:
        return tuple(item.picture for item in sorted(items))

    present = [split for split in SPLITS if split in given]
    return TrainingSplits(
        train=pictures(train),
        validation=pictures(validation),
        test=pictures(test),
        classes=classes,
        notes=tuple(dict.fromkeys(notes)),
        keys={split: pack_key((item.picture, item.digest) for item in given[split]) for split in present},
        sizes={split: len(given[split]) for split in present},
        skipped=tuple(unreadable),
        groups={item.picture: ties[item] for item in (*train, *validation, *test)},
        contents={
            item.picture: Content(item.digest, number, hashes[item].outline)
            for number, group in enumerate(alike)
            for item in group
        },
    )


def _ties(copies: list[list[_Item]], notes: list[str]) -> _Ties:
    look: dict[_Item, Hashable] = {item: number for number, group in enumerate(copies) for item in group}
    train = [item for item in look if item.split == "train"]
    looks, labels, files = (len(set(map(key, train))) for key in (look.get, attrgetter("label"), attrgetter("digest")))
    if looks <= labels < files:
        notes.append("All pictures of a class are near copies, so only exact copies were kept on one side.")
        look = {item: (item.digest,) for item in look}
    firsts = connected([look[item], item.picture.group or item] for item in look)
    return dict(zip(look, firsts, strict=True))


def _of_trained_classes(items: list[_Item], train: list[_Item], notes: list[str]) -> list[_Item]:
    if unknown := {item.label for item in items} - {item.label for item in train}:
        notes.append(f"Left out classes that training lacks: {some(sorted(unknown), 10)}.")
    return [item for item in items if item.label not in unknown]


def _without(items: list[_Item], held_out: list[_Item], ties: _Ties, split: str, notes: list[str]) -> list[_Item]:
    taken = {ties[item] for item in held_out}
    if leaked := [item.picture for item in items if ties[item] in taken]:
        found = "a copy or a picture of the same group" if any(each.group for each in leaked) else "a copy"
        notes.insert(
            0,
            f"Left out {counted(len(leaked), f'{split} picture')} with {found} in a held-out split, "
            f"a leak that would flatter accuracy: {some(each.path for each in leaked)}.",
        )
    return [item for item in items if ties[item] not in taken]


def _hold_out(groups: list[list[_Item]], size: float, *, at_least_one: bool) -> tuple[list[_Item], list[list[_Item]]]:
    """About `size` pictures in whole groups and in proportion to the classes, and the groups that remain."""
    left = Counter(item.label for group in groups for item in group)
    total = left.total()
    shares = {label: count * size / total for label, count in left.items()}
    # Largest remainders, with ties in the seeded order in which the classes appear.
    room = {label: int(share) for label, share in shares.items()}
    for label in sorted(shares, key=lambda each: -(shares[each] % 1))[: round(size) - sum(room.values())]:
        room[label] += 1
    unserved = set(left) if at_least_one else set()

    held: set[_Item] = set()
    # A group that takes the split further from its aim is used only if a class would otherwise go untested.
    for last_resort in (False, True):
        for group in sorted(groups, key=len) if last_resort else groups:
            counts = Counter(item.label for item in group)
            nearer = sum(abs(room[label] - count) - abs(room[label]) for label, count in counts.items()) < 0
            wanted = not unserved.isdisjoint(counts) if last_resort else nearer
            if wanted and all(count < left[label] for label, count in counts.items()):
                held.update(group)
                unserved -= counts.keys()
                for label, count in counts.items():
                    room[label] -= count
                    left[label] -= count
        groups = [group for group in groups if group[0] not in held]
    return sorted(held), groups
