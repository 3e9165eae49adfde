"""The immutable results that jobs write."""

from datetime import datetime
from importlib.metadata import version
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, RootModel

from metarank_core.recipe import Objective, Training
from metarank_core.trial import Trial
from metarank_core.version import __version__
from metarank_core.zoo.spec import ModelSpec

LIBRARIES = ("torch", "timm", "numpy", "scipy", "pillow")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Provenance(Record):
    """What measured a result. It is no part of any key, so that a team's machines share their work."""

    program: str
    libraries: dict[str, str] = {}
    device: str | None = None
    # What the network really ran in, and the setting that led to it.
    arithmetic: str | None = None
    precision: str = "auto"

    @classmethod
    def here(cls, device: str, arithmetic: str | None, precision: str = "auto") -> Self:
        return cls(
            program=f"MetaRank {__version__}",
            libraries={name: version(name) for name in LIBRARIES},
            device=device,
            arithmetic=arithmetic,
            precision=precision,
        )


class Measurement(Record):
    # None in results of format 1.
    provenance: Provenance | None = None


class Description(Measurement):
    """What a dataset is like, whatever the candidates."""

    kind: Literal["description"] = "description"
    dataset: str
    # Recognises the very same training pictures without reading them all.
    signature: str
    # Perceptual hashes of a sample, which versions and copies of the dataset share.
    fingerprints: tuple[int, ...]
    # The keys under which its features are cached.
    blocks: tuple[str, ...]
    meta_features: dict[str, float]


class Scores(Measurement):
    kind: Literal["scores"] = "scores"
    dataset: str
    model: ModelSpec
    by_sample: dict[int, dict[str, float]]
    # What the frozen model measured, by the name of each figure.
    frozen: dict[str, float] = {}
    # The version of the metric behind each score.
    versions: dict[str, int] = {}
    view: str = "auto"


class Accuracy(Measurement):
    """A fine-tuning that ran to its end. `accuracy` is the objective on the test split, or None if it diverged."""

    kind: Literal["accuracy"] = "accuracy"
    dataset: str
    model: ModelSpec
    training: Training
    accuracy: float | None
    learning_rate: float
    # The objective on the validation split, at each learning rate tried.
    validation: dict[float, float | None]
    test_size: int
    seconds: float | None


class StoredTrial(Measurement):
    """A trial with a fitted head, which teaches the planner. It holds nothing of any image."""

    kind: Literal["trial"] = "trial"
    dataset: str
    model: ModelSpec
    recipe: str
    objective: Objective
    trial: Trial
    # The majority baseline, and the shorter side of a typical image.
    baseline: float
    side: float
    # Only for a trial that was run to be measured, and not to be chosen.
    test: float | None = None
    test_images: int = 0
    # Of the test.
    test_seconds: float = 0


class ImportedAccuracy(Record):
    model: str
    recipe: str
    objective: Objective
    accuracy: float
    weight: float = 1.0
    seconds: float | None = None


class Imported(Record):
    """What one import said about one dataset."""

    kind: Literal["imported"] = "imported"
    dataset: str
    accuracies: tuple[ImportedAccuracy, ...]
    scores: dict[str, dict[str, float]]  # by model, then metric
    meta_features: dict[str, float]
    # Scores that MetaRank exported, by model, sample size and metric.
    sampled: dict[str, dict[int, dict[str, float]]] = {}


Result = Description | Scores | Accuracy | StoredTrial | Imported


class AnyResult(RootModel[Annotated[Result, Field(discriminator="kind")]]):
    pass


class Failure(Record):
    dataset: str
    # None where the dataset itself could not be described.
    model: str | None
    reason: str


class StoredFailure(Failure):
    # The key of the work and its limits, and when each refresh was planned in which it failed for this reason.
    conditions: str = ""
    refreshes: tuple[datetime, ...] = ()
