"""We never answer an easier question than the one that the labels ask."""

import io
import json

import pandas as pd
import pytest

from metarank_core import InputError
from metarank_core.datasets import open_dataset
from tests.datasets.builders import counts, folders, jpeg

IMAGES = {f"{number}.jpg": b"" for number in range(120)}


def with_table(header, cells):
    rows = (f"{name},{cells[number % len(cells)]}" for number, name in enumerate(IMAGES))
    return IMAGES | {"labels.csv": "\n".join([f"file,{header}", *rows]).encode()}


def with_labels(*labels):
    return with_table("label", [f'"{label}"' for label in labels])


@pytest.mark.parametrize(
    "cells",
    [
        ["1,0,0", "0,1,0", "0,0,1", "1,0,0", "1,1,0", "0,0,0"],
        ["1,0,0", "0,1,0", "0,0,1"] * 6 + ["0,0,0"],
        ["1,0,0", "0,1,0", "0,0,1"] * 6 + ["0,1,1"],
        ["0,0,0"] * 8 + ["1,0,0", "0,1,0"],
        ["yes,no,no", "no,yes,no", "no,no,no"],
    ],
)
def test_flags_with_several_or_none_set_are_refused(cells, opened):
    files = with_table("rust,scab,rot", cells)
    with pytest.raises(InputError, match="multi-label"):
        opened(files)
    assert opened(files, label_column="rust").picture_count == 120
    assert "rust" in opened(files, task="single-label").classes


def test_a_slip_or_an_empty_row_is_no_other_task(opened):
    dataset = opened(with_table("rust,scab", ["1,0", "0,1"] * 50 + ["1,1"] + [","] * 19))
    assert counts(dataset) == {"train": {"rust": 50, "scab": 50}}
    assert opened(with_labels(*["red", "green"] * 59, "red", "red|green")).classes == ("green", "red")


@pytest.mark.parametrize("separator", ["|", ";", ",", ", ", " ", "+", " & ", "/"])
@pytest.mark.parametrize(
    "cells", [["red green", "green red", "blue"], ["red", "green", "blue", "red green", "green blue"]]
)
def test_joined_labels_are_refused(separator, cells, opened):
    files = with_labels(*(cell.replace(" ", separator) for cell in cells))
    with pytest.raises(InputError, match="multi-label"):
        opened(files)
    assert len(opened(files, task="single-label").classes) == len(cells)


@pytest.mark.parametrize(
    "files",
    [
        with_labels("red|round", "red|square", "blue|round", "blue|square"),
        with_labels("16 0", "7 1 2", "5"),
        with_labels("[1, 2]", "[2]", "[]"),
        with_labels("('a', 'b')", "('a',)"),
        with_labels("{'a', 'b'}", "{'a'}"),
        with_table("age,rust,scab", ["30,1,0", "41,1,1", "52,0,0"]),
        IMAGES | {"labels.csv": b"file,label\n0.jpg,rust\n0.jpg,scab\n1.jpg,rust"},
    ],
)
def test_other_ways_to_write_several_labels_are_refused(files, opened):
    with pytest.raises(InputError, match=r"[Mm]ulti-label"):
        opened(files)


@pytest.mark.parametrize(
    "labels",
    [
        ["Chicago, IL", "Peoria, IL", "(other)", "[none"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        ["animal|cat", "animal|dog", "plant|fern"],
        ["apple", "apple scab", "apple rust"],
        ["apple healthy", "apple scab", "tomato healthy", "tomato blight"],
        ["apple", "pie", "apple pie", "ice cream", "hot dog"],
        ["T-shirt/top", "C++", "salt & pepper"],
        ["v1.5", "v2.5"],
        ["0", "1.0"],
    ],
)
def test_names_that_only_look_joined_or_numeric_are_classes(labels, opened):
    dataset = opened(with_labels(*labels))
    assert (len(dataset.classes), dataset.warnings) == (len(labels), ())


@pytest.mark.parametrize(
    "labels",
    [["0.25", "1.5", "3"], ["0,25", "1,5"], ["12.5 %", "40 %"], ["1.5 kg", "2 kg"], ["$9.99", "$5"], range(1000, 1120)],
)
def test_measurements_are_refused(labels, opened):
    with pytest.raises(InputError, match=r"regression.*--task"):
        opened(with_labels(*labels))
    assert len(opened(with_labels(*labels), task="single-label").classes) == len(labels)


def test_whole_numbers_stay_classes_and_the_answer_names_the_option(opened):
    grades = opened(with_labels(*range(5)))
    assert grades.classes == tuple("01234") and "--task" in grades.warnings[0]
    assert opened(with_labels(*range(5)), task="single-label").warnings == ()
    assert opened(folders({"0.5": 2, "1.5": 2})).classes == ("0.5", "1.5")
    with pytest.raises(InputError, match="not supported yet"):
        opened(with_labels(*range(5)), task="regression")


@pytest.mark.parametrize(
    ("labels", "task"),
    [([["a"], ["a", "b"]], "multi-label"), (["a|b", "b|a"], "multi-label"), ([0.5, 1.25], "regression")],
)
def test_every_source_of_labels_is_checked(labels, task, opened):
    frame = pd.DataFrame({"image": [jpeg(seed) for seed in range(8)], "id": range(8), "labels": labels * 4})
    frame.to_parquet(shard := io.BytesIO())
    records = [{"file": name, "label": label} for name, label in zip(IMAGES, labels * 60, strict=True)]
    for read in (
        lambda: open_dataset(frame),
        lambda: opened({"train.parquet": shard.getvalue()}),
        lambda: opened(IMAGES | {"labels.json": json.dumps(records).encode()}),
    ):
        with pytest.raises(InputError, match=task):
            read()
