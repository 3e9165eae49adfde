"""The frozen model: a pretrained network as it comes, under a classifier of its features."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.reading import reader_threads
from metarank_core.features.extractor import Extractor, chunk_size
from metarank_core.features.outputs import Outputs
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.heads import FINAL_FIT, Fit, LinearHead, fit_head, set_head
from metarank_core.finetune.trainer import UNUSED_LOGIT
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.metrics.classifier import Array, Classifier, fit_classifier, views_of
from metarank_core.metrics.objectives import prior_logits
from metarank_core.model.weights import save_classifier
from metarank_core.recipe import Objective
from metarank_core.trials.failures import model_at_fault
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.spec import ModelSpec

# A frozen model first learns from this many images. It gets the others if there is time left.
FIRST_ROWS = 3000
# The features of one network's images take at most this much memory.
MAX_FEATURE_BYTES = 2**29 + 2**28
MIN_ROWS = 32


class Extraction:
    """One network's outputs for the first of some pictures: for at least `least` of them, whatever the time."""

    def __init__(
        self, extractor: Extractor, dataset: Dataset, pictures: Sequence[Picture], side: int, least: int = MIN_ROWS
    ) -> None:
        self.spec, self.pictures, self.count = extractor.spec, pictures, 0
        self._least = least
        self._extractor, self._dataset, self._side = extractor, dataset, side
        self._parts: list[Outputs] = []
        self._seconds: list[float] = []

    @property
    def outputs(self) -> Outputs:
        self._parts = [Outputs.joined(self._parts)]
        return self._parts[0]

    @property
    def seconds_per_picture(self) -> float:
        """Of late. The first chunk also loads the network, so it counts only while it is the only one."""
        return float(np.median(self._seconds[1:][-8:] or self._seconds or [math.inf]))

    @property
    def capacity(self) -> int:
        """The number of images whose features fit in memory."""
        size = sum(array.nbytes for array in self.outputs.arrays().values())
        return min(len(self.pictures), MAX_FEATURE_BYTES * self.count // size)

    def extend(self, count: int, deadline: float, report: Callable[[int, int], None] | None = None) -> None:
        count = min(max(count, self._least), len(self.pictures))
        while self.count < count and (self.count < self._least or time.monotonic() < deadline):
            began, end = time.monotonic(), min(self.count + chunk_size(self.seconds_per_picture), count)
            with reader_threads() as threads:
                chunk = self.pictures[self.count : end]
                images = list(threads.map(lambda picture: self._dataset.decode(picture, self._side), chunk))
            with model_at_fault():
                self._parts.append(self._extractor(images))
            self._seconds.append((time.monotonic() - began) / len(chunk))
            self.count = end
            if report:
                report(self.count, count)


@dataclass(frozen=True)
class Rows:
    """Pictures as the classifier sees them. `sizes` are those of all the classes."""

    views: Sequence[Array]
    labels: Indices
    groups: Indices
    sizes: Floats
    objective: Objective

    def __getitem__(self, rows: slice | Array) -> Rows:
        views = [view[rows] for view in self.views]
        return replace(self, views=views, labels=self.labels[rows], groups=self.groups[rows])

    def __add__(self, other: Rows) -> Rows:
        views = [np.concatenate(pair) for pair in zip(self.views, other.views, strict=True)]
        return replace(
            self, views=views, labels=np.r_[self.labels, other.labels], groups=np.r_[self.groups, other.groups]
        )

    def fit(self, chosen: Sequence[int] | None = None) -> tuple[Classifier, Evaluation]:
        """A classifier whose largest logit serves the objective, and its verdicts out of fold."""
        present, labels = np.unique(self.labels, return_inverse=True)
        classifier, left_out = fit_classifier(self.views, labels, self.groups, chosen)
        prior = prior_logits(self.objective, self.sizes)

        def widened(values: Floats, fill: float) -> Floats:
            wide = np.full((*values.shape[:-1], len(self.sizes)), fill)
            wide[..., present] = values
            return wide

        weights, bias = widened(classifier.weights, 0.0), widened(classifier.bias, UNUSED_LOGIT) + prior
        logits = widened(left_out, UNUSED_LOGIT) + prior
        return replace(classifier, weights=weights, bias=bias), Evaluation.of(logits, self.labels)

    def with_half(self, chosen: Sequence[int]) -> Evaluation:
        """The verdicts out of fold, if each row were judged by only half of every class."""
        order = np.argsort(self.labels, kind="stable")
        return Evaluation.joined([self[half].fit(chosen)[1] for half in (order[::2], order[1::2])])


@dataclass(frozen=True)
class FrozenModel:
    spec: ModelSpec
    rows: Rows
    classifier: Classifier
    out_of_fold: Evaluation

    @classmethod
    def fit(cls, spec: ModelSpec, rows: Rows, chosen: Sequence[int] | None = None) -> FrozenModel:
        return cls(spec, rows, *rows.fit(chosen))

    @property
    def value(self) -> float:
        """Out of fold, by the objective."""
        return self.out_of_fold.value(self.rows.objective)

    def validate(self, held_out: Array) -> Evaluation | None:
        """The verdicts on some rows, by a fit without them."""
        if not held_out.any() or len(set(self.rows.labels[~held_out])) < 2:
            return None
        # Among that many, the other validation images add little, and a second fit would take long.
        if len(held_out) > FIRST_ROWS:
            return self.out_of_fold[held_out]
        classifier, judged = self.rows[~held_out].fit(self.classifier.views)[0], self.rows[held_out]
        return Evaluation.of(classifier.logits(judged.views), judged.labels)

    def headroom(self) -> float:
        """The points that fine-tuning should add, if there are that many errors.

        It pays where the features fit the task badly: where twice the pictures help much, and where earlier depths
        know what the last one has lost.
        """
        last_depth = self.out_of_fold if self.classifier.views == (0,) else self.rows.fit([0])[1]
        verdicts = (self.out_of_fold, self.rows.with_half(self.classifier.views), last_depth)
        whole, half, last = (each.value(self.rows.objective) for each in verdicts)
        return max(whole - half, 0) + 2 * max(whole - last, 0)

    def head(self, rows: slice | Array = np.s_[:], fit: Fit = FINAL_FIT) -> LinearHead:
        """The nearest that the network's own last layer comes to this model."""
        own = self.rows
        return fit_head(own.views[0][rows], own.labels[rows], len(own.sizes), own.objective, fit)

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        backbone = load_backbone(self.spec)
        set_head(backbone.new_head(len(classes)), self.head())
        backbone.save(folder, classes, self.spec.preprocessing)
        save_classifier(folder, self.classifier)


def views_in(outputs: Outputs) -> list[Array]:
    return views_of(outputs.features, outputs.depths)
