"""The record of one trial: a model, trained on a dataset by a recipe. Metrics are in percent."""

from typing import Any, Literal

from metarank_core.results import Part

Kind = Literal["frozen", "finetuned", "blend"]
KINDS = {"frozen": "frozen", "finetuned": "fine-tuned", "blend": "blended"}


class Trial(Part):
    model: str
    kind: Kind
    # The pixels a side at which it is used, and at which it was trained.
    size: int
    training_size: int = 0
    # By the objective. None if the trial failed, or no image could be spared.
    validation: float | None = None
    # The same on all the images that it was evaluated on, and their number: for a frozen model, all, out of fold.
    held_out: float | None = None
    held_out_images: int = 0
    chosen: bool = False
    # The distinct images that it learnt from, and those of them that its head was fitted to.
    pictures: int = 0
    head_images: int = 0
    # The samples seen in fine-tuning.
    samples: int = 0
    # For a frozen model: the metric out of fold with the last layer's features alone.
    last_layer: float | None = None
    seconds: float = 0
    # All that is needed to repeat it.
    recipe: dict[str, Any] = {}
    note: str = ""
