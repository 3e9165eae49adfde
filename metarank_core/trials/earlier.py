"""Candidates that MetaRank itself has trained. No model is evaluated on images that its starting point has learnt."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.dataset import counted, some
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
    """The caveats say what such a model has learnt that these images would not teach it again."""
    found = Earlier(set(), [])
    for spec in specs:
        if not (spec.checkpoint and (folder := Path(spec.checkpoint).parent).joinpath(RECORD_FILE).exists()):
            continue
        record = read_record(folder)
        if lost := sorted(set(record.classes) - set(dataset.classes)):
            found.caveats.append(f"The data lacks {counted(len(lost), 'class')} of {spec.name}: {some(lost)}.")
        rows = read_splits(folder, record)
        if not rows:
            found.caveats.append(
                f"{spec.name} has no {SPLITS_FILE}. If it has learnt any test image, that flatters the result."
            )
            continue
        learnt = trained_on(rows, dataset, pictures, progress)
        # A frozen model's network is as it was pretrained, so no image is known to it.
        if record.kind != "frozen":
            found.learnt.update(learnt)
        if (missing := sum(row.split != "test" for row in rows) - len(learnt)) > 0:
            found.caveats.append(
                f"{spec.name} learnt from {counted(missing, 'image')} that this run lacks. Its classifier is fitted "
                "anew, so to keep what they taught, train on them too."
            )
    return found
