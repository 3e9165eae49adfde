"""A recommendation, as Python returns it and `--json` prints it. Accuracies are in percent."""

from typing import TYPE_CHECKING, Self

from pydantic import computed_field

from metarank_core.ranking.request import Limits
from metarank_core.recipe import Objective, View
from metarank_core.results import Part, PathText, SkippedFile

if TYPE_CHECKING:
    from metarank_core.datasets.health import Inspection


class RankedModel(Part):
    name: str
    expected_accuracy: float
    # A 90% interval.
    low: float
    high: float
    chance_best: float
    # Whether the figure is the result of fine-tuning on this very dataset.
    measured: bool
    # The value by which the method orders the models.
    score: float | None
    # The number of past datasets that it was fine-tuned on, and of pictures that it was scored on: 0 if it was not run.
    history: int
    pictures: int
    parameters: int | None
    latency_ms: float | None
    licence: str
    # No cheaper model is expected to be as accurate. Cost is latency if that was measured, and else parameters.
    on_front: bool
    # The limit that rules it out.
    over_limit: str | None


class FrozenModel(Part):
    """What the favourite measures without fine-tuning, with a 90% interval."""

    model: str
    accuracy: float
    low: float
    high: float
    # "test" or "validation", or "train" for training pictures that were each left out in turn.
    judged_on: str
    judged_pictures: int
    training_pictures: int
    classes: int
    left_out_accuracy: float
    # Whether the held-out pictures score far below the left-out training ones.
    held_out_differs: bool
    # The left-out accuracy, by the number of training pictures.
    learning_curve: dict[int, float]


class Suspect(Part):
    """A training picture that the frozen model, fitted without it, confidently takes for another class."""

    path: PathText
    label: str
    looks_like: str
    confidence: float


class PastDataset(Part):
    name: str
    # Its share of the similarity to this dataset, and its part of the chosen metric's predicted utility.
    weight: float
    contribution: float
    # The chosen metric's weighted tau there.
    utility: float | None


class MetricChoice(Part):
    """The paper's answer: which metric to trust on this dataset."""

    metric: str | None = None
    # The complete ranking of the metrics, best first, and each one's predicted weighted tau.
    metrics: list[str] = []
    utilities: dict[str, float] = {}
    # The chosen metric's score for each model.
    scores: dict[str, float] = {}
    evidence: list[PastDataset] = []
    # Whether it was given the default ranking's quick scores, and not every model's at its own resolution.
    approximate: bool = False
    reason: str


class Failure(Part):
    name: str
    reason: str


class Health(Part):
    """How the data was read, and what is wrong with the pictures that were."""

    name: str
    layout: str
    classes: list[str]
    splits: dict[str, dict[str, int]]
    # How many of the pictures were read. Nothing is known of the others.
    read: int = 0
    skipped: list[SkippedFile] = []
    warnings: list[str] = []
    # Groups of paths: copies within a split, across splits, and across labels.
    duplicates: list[tuple[PathText, ...]] = []
    leaks: list[tuple[PathText, ...]] = []
    conflicts: list[tuple[PathText, ...]] = []

    @classmethod
    def of(cls, inspection: Inspection) -> Self:
        return cls.model_validate(inspection, from_attributes=True)


class VerifiedModel(Part):
    name: str
    status: str
    steps: int
    accuracy: float | None
    reason: str


class TrainedForecast(Part):
    """What `train` should deliver in `budget` seconds on this machine, with a 90% interval."""

    budget: float
    expected: float
    low: float
    high: float
    # The one that it would most likely end with.
    model: str


class Verification(Part):
    winner: str | None
    # Whether no run did as well as the winner does without fine-tuning, so that is what was saved.
    frozen: bool = False
    # A folder for `timm.create_model("local-dir:FOLDER", pretrained=True)`.
    weights: str | None
    recipe: str
    objective: Objective
    runs: list[VerifiedModel]
    notes: list[str]


class Findings(Part):
    """All that a recommendation says."""

    dataset: str
    method: str
    # Within the limits, best first.
    models: list[RankedModel]
    over_limits: list[RankedModel]
    limits: Limits
    # The points of expected accuracy that the limits cost, if they rule out a model.
    given_up: float | None
    # The fewest models whose chances of being the best add up to 90%.
    shortlist: list[str]
    tied: bool
    # What the expected accuracies measure and assume.
    objective: Objective
    recipe: str
    # What always guessing scores, and whether the frozen model does clearly better.
    baseline: float
    beats_guessing: bool
    frozen: FrozenModel
    # None for features that were given, and for a budget that is too short for any model.
    trained: TrainedForecast | None = None
    mislabelled: list[Suspect]
    # What the networks saw of each picture, and where they ran. None for features that were given.
    view: View | None
    device: str | None
    # Why the figures are extrapolated far beyond what was measured, if they are.
    unfamiliar: str | None
    # For the default candidates: models that published results suggest would do better.
    likely_better: list[str] = []
    metarank: MetricChoice
    failed: list[Failure]
    notes: list[str]
    # Whether a model or a metric could not be run. Asking again then tries again.
    incomplete: bool
    health: Health
    verification: Verification | None = None
    snapshot: int
    selector: str

    @property
    def best(self) -> RankedModel:
        return self.models[0]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fine_tuning_gain(self) -> float:
        """The points that fine-tuning the recommended model should add to the frozen model's."""
        return round(self.best.expected_accuracy - self.frozen.accuracy, 2)
