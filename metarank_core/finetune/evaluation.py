"""Judge predictions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metarank_core.recipe import Objective


@dataclass(frozen=True)
class Evaluation:
    labels: NDArray[np.int64]
    predictions: NDArray[np.int64]
    losses: NDArray[np.float32]

    @property
    def diverged(self) -> bool:
        return not np.isfinite(self.losses).all()

    @property
    def right(self) -> NDArray[np.bool_]:
        return self.labels == self.predictions

    def value(self, objective: Objective) -> float:
        """In percent. As in scikit-learn, macro F1 also counts classes that are only predicted."""
        if objective == "accuracy":
            return 100 * float(self.right.mean())
        classes = max(self.labels.max(), self.predictions.max()) + 1
        hits, actual, predicted = (
            np.bincount(values, minlength=classes)
            for values in (self.labels[self.right], self.labels, self.predictions)
        )
        counts = actual if objective == "balanced_accuracy" else (actual + predicted) / 2
        return 100 * float((hits[counts > 0] / counts[counts > 0]).mean())

    def standing(self, objective: Objective) -> tuple[float, float]:
        """Orders runs: by the objective, then by the loss, since a small validation split often ties."""
        return (-np.inf, -np.inf) if self.diverged else (self.value(objective), -float(self.losses.mean()))
