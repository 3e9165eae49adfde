"""Predictions and their metrics, as Python returns them and `--json` prints them. Accuracies are in percent."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from metarank_core.datasets import Skipped
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.results import Part, PathText, SkippedFile

MAX_MISTAKES = 24


class Prediction(Part):
    path: PathText
    label: str
    confidence: float


class Predictions(list[Prediction]):
    """In the order of the images, without those that could not be read."""

    def __init__(self, found: Sequence[Prediction | Skipped]) -> None:
        super().__init__(each for each in found if isinstance(each, Prediction))
        self.skipped = [each for each in found if isinstance(each, Skipped)]


class Mistake(Prediction):
    truth: str


class ClassFigures(Part):
    pictures: int
    # None for a class without pictures, and for one that was never predicted.
    recall: float | None
    precision: float | None


class Judgement(Part):
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    pictures: int
    # The images that do not count, because the model was trained on them.
    excluded: int = 0
    classes: list[str]
    # A row for each true class and a column for each predicted one, in the order of `classes`.
    confusion: list[list[int]]
    per_class: dict[str, ClassFigures]
    # The most confident first.
    mistakes: list[Mistake]
    skipped: list[SkippedFile] = []
    notes: list[str] = []

    @classmethod
    def of(cls, found: Evaluation, paths: Sequence[str], classes: Sequence[str], **rest: Any) -> Self:
        confusion = np.zeros((len(classes), len(classes)), dtype=int)
        np.add.at(confusion, (found.labels, found.predictions), 1)
        wrong = np.flatnonzero(found.labels != found.predictions)

        def percent(part: int, whole: int) -> float | None:
            return round(100 * part / whole, 2) if whole else None

        counts = zip(classes, confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0), strict=True)
        return cls(
            accuracy=round(found.value("accuracy"), 2),
            balanced_accuracy=round(found.value("balanced_accuracy"), 2),
            macro_f1=round(found.value("macro_f1"), 2),
            pictures=len(found),
            classes=list(classes),
            confusion=confusion.tolist(),
            per_class={
                name: ClassFigures(pictures=true, recall=percent(hits, true), precision=percent(hits, predicted))
                for name, hits, true, predicted in counts
            },
            mistakes=[
                Mistake(
                    path=paths[row],
                    truth=classes[found.labels[row]],
                    label=classes[found.predictions[row]],
                    confidence=round(found.confidences[row], 4),
                )
                for row in wrong[np.argsort(-found.confidences[wrong])][:MAX_MISTAKES]
            ],
            **rest,
        )

    def confusions(self) -> list[tuple[str, str, int]]:
        """The true class, the predicted one and the count, commonest first."""
        counts = np.array(self.confusion)
        np.fill_diagonal(counts, 0)
        found = [
            (self.classes[row], self.classes[column], int(counts[row, column])) for row, column in np.argwhere(counts)
        ]
        return sorted(found, key=lambda each: -each[2])
