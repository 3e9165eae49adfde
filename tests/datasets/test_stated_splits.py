"""Stated splits are used, however labels and splits are divided between folders, names and tables."""

import json

import pytest

from metarank_core import InputError
from tests.datasets.builders import counts

TRAIN = [f"{label}/{label}{number}.jpg" for label in ("cat", "dog") for number in range(3)]
TEST = [f"{label}/{label}{number}.jpg" for label in ("cat", "dog") for number in range(3, 5)]
IMAGES = dict.fromkeys(TRAIN + TEST, b"")
EXPECTED = {"train": {"cat": 3, "dog": 3}, "test": {"cat": 2, "dog": 2}}


def table(header, row, paths=(*TRAIN, *TEST), splits=("train", "test")):
    rows = (
        row.format(path=path, name=path[4:], stem=path[:-4], label=path[:3], split=splits[path in TEST])
        for path in paths
    )
    return "\n".join([header, *rows]).encode()


def lists(names, header, row):
    return dict(zip(names, (table(header, row, paths) for paths in (TRAIN, TEST)), strict=True))


LABELS = {"labels.csv": table("file,label", "{name},{label}")}
CASES = {
    "a split column": ({"meta.csv": table("file,split", "{path},{split}")}, {}),
    "labels and splits": ({"meta.csv": table("file,label,split", "{name},{label},{split}")}, {}),
    "a named label column": ({"m.csv": table("file,pet,split", "{name},{label},{split}")}, {"label_column": "pet"}),
    "a column of another name": ({"m.csv": table("File;Usage", "{name};{split}", splits=("Training", "TEST"))}, {}),
    "a flag": ({"m.csv": table("file,is_train", "{name},{split}", splits="10")}, {}),
    "two tables of files": (lists(["train.csv", "test.csv"], "file", "{path}"), {}),
    "two tables of labels": (lists(["train.csv", "test.csv"], "file,label", "{name},{label}"), {}),
    "two tables and a column": (
        lists(["train.csv", "test.csv"], "file,pet", "{name},{label}"),
        {"label_column": "pet"},
    ),
    "lists without headers": (lists(["meta/train.txt", "meta/test.txt"], "", "{stem}"), {}),
    "only a list of test images": ({"test_files.txt": table("", "{name}", TEST)}, {}),
    "JSON by split": ({"splits.json": json.dumps({"train": TRAIN, "test": TEST}).encode()}, {}),
    "JSON with labels": (
        {
            "s.json": json.dumps(
                {"train": [[TRAIN[0], 0, "cat"]], "test": [[path, 0, path[:3]] for path in TEST]}
            ).encode()
        },
        {},
    ),
    "a JSON list": ({"test.json": json.dumps(TEST).encode()}, {}),
    "a folder of lists": (lists(["splits/train/files.txt", "splits/test/files.txt"], "", "{path}"), {}),
    "given labels": (LABELS | {"splits.csv": table("file,split", "{name},{split}")}, {"labels": "labels.csv"}),
    "a given table for each": (
        lists(["train.csv", "test.csv"], "file,label", "{name},{label}") | LABELS,
        {"labels": "labels.csv"},
    ),
    "labels in names": (lists(["train.txt", "test.txt"], "", "{name}"), {"label_by": r"^[a-z]+"}),
    "a class depth": ({"meta.csv": table("file,split", "{path},{split}")}, {"class_depth": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_test_images_are_held_out(case, opened):
    tables, options = CASES[case]
    dataset = opened(IMAGES | tables, **options)
    assert counts(dataset) == EXPECTED
    assert (dataset.warnings, "all training data" in dataset.layout) == ((), False)


def test_labels_in_one_table_and_splits_in_others(opened):
    flat = {f"images/{path[4:]}": b"" for path in IMAGES}
    assert counts(opened(flat | LABELS | lists(["train.txt", "test.txt"], "", "{name}"))) == EXPECTED
    assert counts(opened(flat | LABELS | {"splits.csv": table("file,split", "{name},{split}")})) == EXPECTED


def test_images_of_one_name_are_told_apart_by_their_class_or_refused(opened):
    images = {f"{label}/{number}.jpg": b"" for label in ("cat", "dog") for number in range(3)}
    assert counts(opened(images | {"test.csv": b"file,label\n0.jpg,cat\n1.jpg,dog"}))["test"] == {"cat": 1, "dog": 1}
    with pytest.raises(InputError, match="could be any of"):
        opened(images | {"test.csv": b"file\n0.jpg"})


@pytest.mark.parametrize(("name", "header"), [("test.csv", b"file,note"), ("meta.csv", b"File,Split")])
def test_splits_that_cannot_be_read_are_not_passed_over(name, header, opened):
    with pytest.raises(InputError, match="not UTF-8"):
        opened(IMAGES | {name: header + b"\ncat/cat0.jpg,test\ndog/\xe9.jpg,test"})
    assert opened(IMAGES | {"notes.csv": b"file,note\n\xe9"}).picture_count == 10


def test_a_list_may_have_spaces_in_its_names(opened):
    images = {f"{label}/a {label} {number}.jpg": b"" for label in ("cat", "dog") for number in range(2)}
    assert counts(opened(images | {"test.txt": b"a cat 0.jpg\na dog 1.jpg"}))["test"] == {"cat": 1, "dog": 1}


def test_a_column_of_splits_that_cannot_be_understood_is_named(opened):
    dataset = opened(IMAGES | {"meta.csv": table("file,split", "{path},{split}", splits="01")})
    assert "Column 'split' of meta.csv is not used" in dataset.warnings[0]


def test_the_lists_of_several_folds_are_not_one_split(opened):
    folds = lists(["train1.txt", "test1.txt"], "", "{path}") | lists(["test2.txt", "train2.txt"], "", "{path}")
    dataset = opened(IMAGES | folds)
    assert list(dataset.splits) == ["train"] and "contradict" in dataset.warnings[0]
