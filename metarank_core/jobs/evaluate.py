"""Evaluate a trained model on labelled images that it was not trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from metarank_core.datasets import Dataset, Picture, ReadOptions
from metarank_core.datasets.dataset import counted, some
from metarank_core.errors import InputError
from metarank_core.metadb.opening import open_data
from metarank_core.metadb.store import Store
from metarank_core.model.folder import SPLITS_FILE
from metarank_core.model.predictor import Predictor
from metarank_core.model.results import Judgement
from metarank_core.model.splits import read_splits, trained_on
from metarank_core.progress import Progress, silent
from metarank_core.results import SkippedFile
from metarank_core.settings import Precision, load_settings


class TrainedModel(Predictor):
    """What `load` returns. Several threads may use it at once, and it can be sent to another process."""

    def evaluate(
        self, data: Any, options: ReadOptions | None = None, progress: Progress = silent, **settings: Any
    ) -> Judgement:
        """On the data's test split, or else its validation split, or else all of it, without the training images."""
        splits = read_splits(self.folder, self.record)
        with open_data(Store(load_settings(**settings).store), data, options, self.classes) as dataset:
            pictures, notes = _of_known_classes(dataset, self.classes)
            learnt = trained_on(splits, dataset, pictures, progress) if splits else set()
            unseen = [picture for picture in pictures if picture not in learnt]
            if not unseen:
                raise InputError(
                    f"The model was trained on all {len(learnt):,} of these images, so 0 are left to evaluate it on. "
                    "Give other images. The model's README.md has its accuracy on held-out ones."
                )
            if learnt:
                notes.append(
                    f"Excluded {counted(len(learnt), 'training image')}, and evaluated the other {len(unseen):,}."
                )
            if not splits:
                notes.append(f"The model has no {SPLITS_FILE}, so its training images cannot be told from others.")
            tested = self.judge(dataset, unseen, progress=progress)
        return Judgement.of(
            tested.evaluation,
            [picture.path for picture in tested.pictures],
            self.classes,
            excluded=len(learnt),
            skipped=[SkippedFile(**each._asdict()) for each in (*dataset.skipped, *tested.skipped)],
            notes=notes,
        )


def load(
    folder: str | Path,
    *,
    module: nn.Module | None = None,
    device: str | None = None,
    precision: Precision | None = None,
) -> TrainedModel:
    """The model in a folder that `train` or `--verify` wrote.

    A model that began as a torch module that timm cannot build needs that `module` again, since a folder holds no code.
    """
    return TrainedModel(folder, module, device, precision)


def _of_known_classes(dataset: Dataset, classes: Sequence[str]) -> tuple[list[Picture], list[str]]:
    split = next(split for split in ("test", "validation", "train") if split in dataset.splits)
    notes = [] if split == "train" else [f"Evaluated on the {split} split."]
    pictures = dataset.splits[split]
    unknown = {picture.label for picture in pictures} - set(classes)
    known = [picture for picture in pictures if picture.label not in unknown]
    if not known:
        raise InputError(f"The model knows the classes {some(classes)}, not {some(sorted(unknown))}.")
    if unknown:
        count = counted(len(pictures) - len(known), "image")
        notes.append(f"Excluded {count} of classes that the model lacks: {some(sorted(unknown), 10)}.")
    return known, notes
