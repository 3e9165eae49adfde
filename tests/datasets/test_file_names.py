"""Labels in the names of files, and the layouts that can only be named and refused."""

import re

import pytest

from metarank_core import InputError
from tests.datasets.builders import counts

DICOM = bytes(128) + b"DICM" + bytes(50)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["cat.0.jpg", "cat.1.jpg", "dog.0.jpg"], {"train": {"cat": 2, "dog": 1}}),
        (["images/Abyssinian_12.jpg", "images/great_dane_3.jpg"], {"train": {"Abyssinian": 1, "great_dane": 1}}),
        (["train/cat1.png", "train/dog1.png", "test/dog2.png"], {"train": {"cat": 1, "dog": 1}, "test": {"dog": 1}}),
    ],
)
def test_the_pattern_that_the_refusal_suggests_reads_the_labels(paths, expected, opened):
    files = dict.fromkeys(paths, b"")
    with pytest.raises(InputError, match="--label-by") as refusal:
        opened(files)
    (pattern,) = re.findall(r"--label-by '(.+?)'", str(refusal.value))
    assert counts(opened(files, label_by=pattern)) == expected


def test_a_pattern_may_match_a_folder_and_what_it_misses_is_named(opened):
    files = dict.fromkeys(["day1_wet/a.jpg", "day2_dry/b.jpg", "other/c.jpg"], b"")
    dataset = opened(files, label_by=r"_(\w+)/")
    assert dataset.classes == ("dry", "wet") and "other/c.jpg" in dataset.warnings[0]
    for pattern, cause in (("(", "no regular expression"), ("zebra", "matches no image")):
        with pytest.raises(InputError, match=cause):
            opened(files, label_by=pattern)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"sick/1.dcm": DICOM, "well/2.DCM": DICOM}, "DICOM"),
        ({"sick/IM0001": DICOM, "well/IM0002": DICOM, "notes.txt": b"x"}, "DICOM"),
        ({"sick/1.nii.gz": b"x"}, "NIfTI"),
        ({"images/train/0.jpg": b"", "images/val/1.jpg": b"", "labels/train/0.txt": b"0 0.5 0.5 0.2 0.1"}, "boxes"),
        ({"train/images/0.jpg": b"", "train/labels/0.txt": b"3 .5 .5 .2 .1\n1 .5 .5 .2 .1\n"}, "boxes"),
        ({"0.jpg": b"", "0.xml": b"<annotation><object><bndbox></bndbox></object></annotation>"}, "boxes"),
    ],
)
def test_a_refusal_names_what_the_dataset_is(files, cause, opened):
    with pytest.raises(InputError, match=cause):
        opened(files)
