"""What training gives, as Python returns it and `--json` prints it. Accuracies are in percent."""

from typing import Literal

from pydantic import Field

from metarank_core.model.results import Judgement
from metarank_core.ranking.wording import OBJECTIVES
from metarank_core.recipe import Objective
from metarank_core.results import Part, PathText, SkippedFile
from metarank_core.trial import KINDS, Kind, Trial


class TrainResult(Part):
    dataset: str
    model: str
    kind: Kind
    size: int
    objective: Objective
    # By the objective, with a 90% interval, and what always guessing scores.
    accuracy: float
    low: float
    high: float
    baseline: float
    # No choice depends on the test images.
    judged_on: Literal["test"] = "test"
    judged_pictures: int
    # The images that the model learnt from, of all those that are not for testing.
    trained_on: int
    training_images: int
    # For a frozen or blended model: the same metric under the linear head with which timm or Transformers load it.
    linear_head_accuracy: float | None = None
    output: PathText
    onnx: PathText | None = None
    # For one image: of the ONNX file if there is one, and else of the network if its latency was limited.
    latency_ms: float | None = None
    trials: list[Trial]
    device: str
    seconds: float
    skipped: list[SkippedFile]
    notes: list[str]
    # The notes that qualify the model, and name no file.
    caveats: list[str] = Field(exclude=True, repr=False)
    judgement: Judgement = Field(exclude=True, repr=False)

    @property
    def headline(self) -> str:
        return f"{self.accuracy:.1f}% {OBJECTIVES[self.objective]} with {self.model}, {KINDS[self.kind]}"

    @property
    def summary(self) -> str:
        return (
            f"Trained on {self.trained_on:,} of {self.training_images:,} images, and measured on "
            f"{self.judged_pictures:,} test images. On more images like them, expect {self.low:.1f}% to "
            f"{self.high:.1f}%. Guessing scores {self.baseline:.1f}%."
            + (f" One image takes {self.latency_ms:.1f} ms here." if self.latency_ms else "")
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and a row for each trial. A heading that starts with > is numeric."""
        rows = [
            [
                f"{trial.model}, {KINDS[trial.kind]}",
                str(trial.size),
                "-" if trial.validation is None else f"{trial.validation:.1f}%",
                f"{trial.seconds:.0f}",
                f"Chosen. {trial.note}".strip() if trial.chosen else trial.note,
            ]
            for trial in self.trials
        ]
        return ["tried", ">pixels", ">validation", ">seconds", "outcome"], rows
