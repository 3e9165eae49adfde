"""A trained model with its held-out predictions, and the one rule by which two are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from metarank_core.datasets import Picture
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.model.record import Blend
from metarank_core.recipe import Objective
from metarank_core.trial import Trial
from metarank_core.trials.frozen import FrozenModel, Rows
from metarank_core.zoo.spec import ModelSpec


@dataclass(frozen=True)
class Candidate:
    """`spec` is the model as it is used."""

    spec: ModelSpec
    trial: Trial
    # Images that it was evaluated on without having learnt them.
    held_out: Sequence[Picture]
    evaluation: Evaluation
    save: Callable[[Path, Sequence[str]], None]
    # Evaluates it on the test split. A blend is tested only once it is saved.
    test: Callable[[], Evaluation] | None = None
    # On the held-out images, for a model with a fitted head.
    logits: Floats | None = None
    int8: bool = False
    frozen: FrozenModel | None = None
    # For a fine-tuned model with a fitted head: its features.
    rows: Rows | None = None
    # For a blend: its record, and any frozen network.
    blend: Blend | None = None
    partner: ModelSpec | None = None
    # For a recipe with a zeroed head: the evaluation at each learning rate, best first.
    by_rate: dict[float, Evaluation] = field(default_factory=dict)

    @property
    def networks(self) -> list[ModelSpec]:
        return [self.spec, self.partner] if self.partner else [self.spec]

    def shared_rows(self, other: Candidate) -> tuple[Indices, Indices]:
        """Where the images are that both were evaluated on."""
        theirs = {picture: row for row, picture in enumerate(other.held_out)}
        ours = [row for row, picture in enumerate(self.held_out) if picture in theirs]
        return np.array(ours, dtype=np.intp), np.array([theirs[self.held_out[row]] for row in ours], dtype=np.intp)

    def replaces(self, other: Candidate, objective: Objective) -> bool:
        """By doing better on the same held-out images: by the objective or, where that ties, by the probabilities.

        A frozen model also replaces itself on fewer images.
        """
        if self.frozen and other.frozen and self.spec == other.spec:
            return True
        ours, theirs = self.shared_rows(other)
        if not len(ours):
            return False
        return self.evaluation[ours].sort_key(objective) > other.evaluation[theirs].sort_key(objective)
