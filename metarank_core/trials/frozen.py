"""The frozen model: a pretrained network as it comes, under a classifier of its features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from metarank_core.finetune.heads import LinearHead, fit_head, set_head
from metarank_core.finetune.trainer import UNUSED_LOGIT
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.metrics.classifier import Array, Classifier, fit_classifier
from metarank_core.metrics.objectives import prior_logits
from metarank_core.model.weights import save_classifier
from metarank_core.recipe import Objective
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.spec import ModelSpec


@dataclass(frozen=True)
class Rows:
    """Images as the classifier sees them. `sizes` are those of all the classes."""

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

    def fit(self, chosen: Sequence[int] | None = None) -> tuple[Classifier, Floats]:
        """A classifier whose largest logit serves the objective, and its logits out of fold."""
        present, labels = np.unique(self.labels, return_inverse=True)
        classifier, out_of_fold = fit_classifier(self.views, labels, self.groups, chosen)
        prior = prior_logits(self.objective, self.sizes)

        def widened(values: Floats, fill: float) -> Floats:
            wide = np.full((*values.shape[:-1], len(self.sizes)), fill)
            wide[..., present] = values
            return wide

        weights = widened(classifier.weights, 0.0)
        bias = widened(classifier.bias, UNUSED_LOGIT) + prior
        return replace(classifier, weights=weights, bias=bias), widened(out_of_fold, UNUSED_LOGIT) + prior

    def head(self) -> LinearHead:
        """A last layer for the network itself."""
        return fit_head(self.views[0], self.labels, len(self.sizes), self.objective)


@dataclass(frozen=True)
class FrozenModel:
    spec: ModelSpec
    rows: Rows
    classifier: Classifier
    # Each row's logits by a fit without its group.
    out_of_fold: Floats

    @classmethod
    def fit(cls, spec: ModelSpec, rows: Rows, chosen: Sequence[int] | None = None) -> Self:
        return cls(spec, rows, *rows.fit(chosen))

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        backbone = load_backbone(self.spec)
        set_head(backbone.new_head(len(classes)), self.rows.head())
        backbone.save(folder, classes, self.spec.preprocessing)
        save_classifier(folder, self.classifier)
