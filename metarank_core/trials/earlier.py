"""Candidates that MetaRank itself has trained. No model is evaluated on images that its starting point has learnt."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.own_files import RECORD_FILE
from metarank_core.model.folder import SPLITS_FILE, read_record
from metarank_core.model.splits import read_splits, trained_on
from metarank_core.progress import Progress
from metarank_core.zoo.spec import ModelSpec


class Earlier(NamedTuple):
    learnt: set[Picture]
    caveats: list[str]


def earlier_training(
    specs: Sequence[ModelSpec], dataset: Dataset, pictures: Sequence[Picture], progress: Progress
) -> Earlier:
    found = Earlier(set(), [])
    for spec in specs:
        if not (spec.checkpoint and (folder := Path(spec.checkpoint).parent).joinpath(RECORD_FILE).exists()):
            continue
        record = read_record(folder)
        if record.kind == "frozen":
            # Its network is as it was pretrained, so no image is known to it.
            found.caveats.append(
                f"{spec.name} is a frozen model. All that it learnt is in its classifier, which is fitted anew to "
                "these images alone. To keep that knowledge, train on its images too."
            )
        elif rows := read_splits(folder, record):
            found.learnt.update(trained_on(rows, dataset, pictures, progress))
        else:
            found.caveats.append(
                f"{spec.name} has no {SPLITS_FILE}. If it has learnt any test image, that flatters the result."
            )
    return found
