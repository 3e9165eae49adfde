"""Datasets of kinds that are not read, recognised so that a refusal can name them."""

import re
from itertools import islice

from metarank_core.datasets import names
from metarank_core.datasets.pictures import Entry
from metarank_core.datasets.sources import Files
from metarank_core.errors import InputError

_FILES_TRIED = 5
_BYTES_TRIED = 4096
# YOLO's lines, Pascal VOC's elements and LabelMe's shapes.
_BOXES = re.compile(rb"\A\s*\d+( +[\d.e-]+){4,}\s|<bndbox>|\"shape_type\"")


def refuse_medical(name: str, files: Files, others: list[Entry]) -> None:
    """For a dataset without any image that we read. DICOM files often have no extension."""
    for entry in others:
        if entry.path.lower().endswith((".nii", ".nii.gz")):
            raise InputError(f"{name} holds NIfTI volumes, such as {entry.path!r}. Save their slices as 16-bit PNG.")
    named = [entry for entry in others if names.extension(entry.path) in ("dcm", "dicom")]
    largest = sorted(others, key=lambda entry: -entry.size)[:_FILES_TRIED]
    if dicom := named or [entry for entry in largest if entry.size > 132 and files.read(entry, 128, 132) == b"DICM"]:
        raise InputError(
            f"{name} holds DICOM files, such as {dicom[0].path!r}, which are not read. Convert them to 16-bit PNG, "
            "with the window that you view them in."
        )


def refuse_boxes(name: str, files: Files, pictures: list[Entry], others: list[Entry]) -> None:
    """For a dataset without classes, in which an image may have a file of boxes under its own name."""
    stems = {_stem(entry) for entry in pictures}
    beside = (entry for entry in others if entry.size and _stem(entry) in stems)
    for entry in islice(beside, _FILES_TRIED):
        if _BOXES.search(files.read(entry, 0, min(entry.size, _BYTES_TRIED)) + b"\n"):
            raise InputError(
                f"{name} is a detection dataset, as for YOLO: {entry.path!r} holds boxes or outlines. "
                "MetaRank classifies whole images. Crop the boxes into a folder for each class, or give each image "
                "a class with --labels."
            )


def _stem(entry: Entry) -> str:
    return names.file_name(entry.path).rpartition(".")[0]
