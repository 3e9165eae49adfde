"""The splits that tables state, in a column or by their own names."""

import re
from collections.abc import Iterable, Mapping

from metarank_core.datasets import names
from metarank_core.datasets.dataset import SPLITS, Listing, counted
from metarank_core.datasets.pictures import bucketed
from metarank_core.errors import InputError, listed
from metarank_core.tables import Table, flag_in

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "data_set")
# The split of a row that says yes, and of one that says no.
_FLAG_COLUMNS = {
    **dict.fromkeys(("is_valid", "is_val", "is_validation"), ("validation", None)),
    "is_test": ("test", None),
    **dict.fromkeys(("is_train", "is_training", "is_training_image"), (None, "test")),
}


def split_columns(table: Table) -> list[str]:
    """Those that are named so, and any other that holds nothing but the names of several splits."""

    def names_splits(place: int) -> bool:
        texts = set()
        for row in table.rows:
            text = row.cells[place]
            if text and text not in texts and not names.is_bare_split(text):
                return False
            texts.add(text)
        return len(set(map(names.split_named, texts)) - {None}) > 1

    known = (*SPLIT_COLUMNS, *_FLAG_COLUMNS)
    return [column for place, column in enumerate(table.columns) if column in known or names_splits(place)]


def seems_to_state_splits(file: str, data: bytes) -> bool:
    """For a table that cannot be read: by its name, or by a word in its first line."""
    name = names.file_name(file).lower()
    header = re.findall(r"\w+", data[:1000].decode(errors="replace").partition("\n")[0].lower())
    return (
        names.split_named(name) in SPLITS or "split" in name or not {*SPLIT_COLUMNS, *_FLAG_COLUMNS}.isdisjoint(header)
    )


def splits_in(table: Table, columns: Iterable[str]) -> list[str | None]:
    """Each row's split, where one of `columns` states it."""
    for column in (column for column in split_columns(table) if column in columns):
        texts = table.texts(column)
        if column in _FLAG_COLUMNS:
            if_yes, if_no = _FLAG_COLUMNS[column]
            return [if_yes if flag_in(text) else if_no for text in texts]
        meanings = {text: names.split_named(text) for text in set(texts)}
        if not any(meanings.values()):
            continue
        for row, text in zip(table.rows, texts, strict=True):
            if text and meanings[text] not in SPLITS:
                raise InputError(
                    f"{table.name}, {table.unit} {row.line}: {text!r} in column {column!r} is no split. "
                    "Write train, validation or test."
                )
        return [meanings[text] for text in texts]
    return [None] * len(table.rows)


def move_to_splits(listing: Listing, stated: Mapping[str, set[str]], tables: list[str]) -> None:
    """`stated` has the splits of each path. An image that anything holds out is held out."""
    placed = [
        (max([split, *stated.get(picture.path, ())], key=SPLITS.index), picture)
        for split, pictures in listing.splits.items()
        for picture in pictures
    ]
    moved = {split: [picture for _, picture in its] for split, its in bucketed(placed, lambda each: each[0]).items()}
    sizes = {split: len(pictures) for split, pictures in moved.items()}
    if sizes == {split: len(pictures) for split, pictures in listing.splits.items()}:
        return
    source = listed([repr(table) for table in tables])
    for_training = [splits for splits in stated.values() if "train" in splits]
    # As the lists of several folds do.
    if 2 * sum("test" in splits for splits in for_training) > len(for_training):
        listing.warnings.append(f"The splits in {source} contradict each other, so they are not used.")
    elif "train" not in moved and len(moved) == 1:
        listing.warnings.append(f"The splits in {source} leave no training images, so they are not used.")
    else:
        listing.splits = moved
        counts = listed([counted(sizes[split], f"{split} image") for split in SPLITS if split in sizes])
        listing.layout = f"{listing.layout.removesuffix(', all training data')}, split by {source} into {counts}"
