"""A dataset as the trials of one job see it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.splitting import TrainingSplits
from metarank_core.features.device import working_device
from metarank_core.features.extractor import Extractor
from metarank_core.features.outputs import Outputs
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.pictures import labels_of
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.metrics.classifier import Array, views_of
from metarank_core.metrics.objectives import guessing_value
from metarank_core.progress import Progress, silent
from metarank_core.recipe import Objective, View
from metarank_core.settings import Precision
from metarank_core.trials.extraction import Extraction
from metarank_core.trials.frozen import Rows
from metarank_core.trials.reading import FIRST_OF_A_CLASS, PILOT_PICTURES, every_class_first, interleaved, stratified
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.spec import ModelSpec

# No model learns from fewer images, if there are that many.
MIN_IMAGES = 32


class TrialData(TrainingData):
    """Images are decoded to a shorter side of `side`. A starting model has `learnt` some of them already."""

    def __init__(
        self,
        dataset: Dataset,
        splits: TrainingSplits,
        view: View,
        side: int,
        *,
        objective: Objective,
        precision: Precision,
        device: str,
        int8: bool = True,
        learnt: Collection[Picture] = (),
        stored: Callable[[ModelSpec], Mapping[Picture, Outputs]] = lambda spec: {},
        progress: Progress = silent,
    ) -> None:
        super().__init__(dataset, splits, view, working_device(device))
        self.side = side
        self.objective: Objective = objective
        self.precision: Precision = precision
        self.int8 = int8
        self.learnt = learnt
        self.progress = progress
        self._stored = stored
        # The features of frozen models, by identity and size.
        self.extractions: dict[tuple[str, int], Extraction] = {}

    @cached_property
    def pictures(self) -> list[Picture]:
        """Those that a model may learn from, in the order in which they are used."""
        return every_class_first(interleaved(stratified(self.splits.train), stratified(self.splits.validation)))

    @cached_property
    def labels(self) -> Indices:
        return labels_of(self.pictures, self.splits.classes)

    @cached_property
    def is_validation(self) -> Array:
        validation = set(self.splits.validation)
        return np.array([picture in validation for picture in self.pictures])

    @cached_property
    def is_evidence(self) -> Array:
        """Whether a frozen model is evaluated on each. Training images can be far easier than a user's own split."""
        if self.splits.validation and {"validation", "test"} <= self.dataset.splits.keys():
            return self.is_validation
        return np.array([picture not in self.learnt for picture in self.pictures])

    @cached_property
    def sizes(self) -> Floats:
        """Of the classes."""
        return np.bincount(self.labels).astype(float)

    @cached_property
    def typical_side(self) -> float:
        """The shorter side of a typical image, up to `side`."""
        images = (self.dataset.decode(picture, self.side) for picture in self.pictures[:PILOT_PICTURES])
        return float(np.median([min(image.size) for image in images]))

    @property
    def baseline(self) -> float:
        return guessing_value(self.objective, self.sizes)

    @property
    def least_images(self) -> int:
        """So that every class is learnt."""
        return min(max(MIN_IMAGES, FIRST_OF_A_CLASS * len(self.sizes)), len(self.pictures))

    def extractor(self, spec: ModelSpec, trained: Backbone | None = None) -> Extractor:
        return Extractor(spec, self.precision, str(self.device), int8=self.int8, backbone=trained)

    def extraction(
        self, extractor: Extractor, pictures: Sequence[Picture], stored: Mapping[Picture, Outputs] | None = None
    ) -> Extraction:
        spec = extractor.spec
        report = partial(self.progress, f"Running {spec.name} at {spec.preprocessing.size} pixels")
        return Extraction(
            extractor, pictures, partial(self.dataset.decode, shorter_side=self.side), report, stored or {}
        )

    def frozen_extraction(self, spec: ModelSpec) -> Extraction:
        """Of `pictures`. It is kept, so that a later trial can go on from it."""
        key = (spec.identity, spec.preprocessing.size)
        if key not in self.extractions:
            self.extractions[key] = self.extraction(self.extractor(spec), self.pictures, self._stored(spec))
        return self.extractions[key]

    def rows(self, extraction: Extraction) -> Rows:
        pictures = extraction.pictures[: extraction.count]
        outputs = extraction.outputs
        # As one group, the validation images are evaluated by a fit that has none of them, as a fine-tuned head's is.
        validation = set(self.splits.validation)
        groups = np.array([-1 if picture in validation else self.splits.groups[picture] for picture in pictures])
        labels = labels_of(pictures, self.splits.classes)
        return Rows(views_of(outputs.features, outputs.depths), labels, groups, self.sizes, self.objective)
