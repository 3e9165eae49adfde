"""The answer for one dataset. Accuracies are in percent."""

from dataclasses import dataclass

# The ways to order the models, besides a metric by its name.
METHODS = ("fused", "metarank", "static")


@dataclass(frozen=True)
class ModelForecast:
    model: str
    expected_accuracy: float
    # A 90% interval. Both ends are the accuracy itself where that was measured.
    low: float
    high: float
    chance_best: float
    # The number of dataset families that the model was fine-tuned on.
    history: int
    # The value that orders the list, or None if the method has none for this model.
    score: float | None
    measured: bool


@dataclass(frozen=True)
class Forecast:
    # Best first.
    models: tuple[ModelForecast, ...]
    # The method that gave the order: the one asked for, or "fused" if that one could not.
    method: str
    # The fewest models that hold the best one nine times in ten.
    shortlist: tuple[str, ...]
    # The recipe that the accuracies assume. None without history, when they assume the default one.
    recipe: str | None
    unfamiliar: str | None
    # Whether the method scores all models alike, so that their order means nothing.
    tied: bool
    notes: tuple[str, ...]
