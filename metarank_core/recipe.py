"""How a model is fine-tuned, and what the result is judged by."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from metarank_core.keys import content_key, keyed_fields

Objective = Literal["accuracy", "balanced_accuracy", "macro_f1"]
# What a network is shown: the whole picture squashed to a square, or the largest square at its centre.
View = Literal["whole", "crop"]

DEFAULT_RECIPE = "default"
MIN_STEPS = 150
MAX_STEPS = 10_000
SMALLEST_SIZE = 64
LARGEST_SIZE = 1024


class Recipe(BaseModel):
    """AdamW with warm-up and cosine decay, on random crops. The defaults made the starter history."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # 0 leaves the network frozen. By default, the steps of `epochs`.
    steps: int | None = Field(default=None, ge=0)
    epochs: PositiveFloat = 4
    batch_size: int = Field(default=32, ge=2)
    # In its place for a network with batch norm, whose statistics small batches ruin.
    batch_norm_batch_size: int | None = Field(default=None, ge=2)
    # By default the model's own: each of them, or one that is `rate_factor` times the highest.
    learning_rates: tuple[PositiveFloat, ...] = ()
    rate_factor: PositiveFloat | None = None
    head_rate: PositiveFloat = 2e-3
    weight_decay: float = Field(default=0.01, ge=0)
    warm_up: float = Field(default=0.1, ge=0, lt=1)
    clip_norm: PositiveFloat = 1.0
    least_crop: float = Field(default=0.5, gt=0, le=1)
    # `auto` flips where the frozen model does as well on mirrored images.
    flip: bool | Literal["auto"] = False
    seed: int = Field(default=0, ge=0)
    # The pixels a side at which the model is used, by default its own, and at which it is trained, by default the same.
    size: int | None = Field(default=None, ge=SMALLEST_SIZE, le=LARGEST_SIZE)
    training_size: int | None = Field(default=None, ge=SMALLEST_SIZE, le=LARGEST_SIZE)
    # The share of the network's stages, from the first on, that are not trained.
    frozen_share: float = Field(default=0, ge=0, lt=1)
    # A `fitted` head is solved for from the features, before training and again after it.
    head: Literal["zeroed", "fitted"] = "zeroed"

    @model_validator(mode="after")
    def _has_the_head_that_it_needs(self) -> Self:
        if self.head == "zeroed" and (self.steps == 0 or self.training_size or self.flip == "auto"):
            raise ValueError('steps = 0, training_size and flip = "auto" each need head = "fitted"')
        return self

    def key_fields(self) -> dict[str, Any]:
        rates = ("learning_rates", "head_rate", "weight_decay", "warm_up", "clip_norm")
        return keyed_fields(self, "steps", "batch_size", *rates, "least_crop", "flip", "seed")

    def steps_for(self, pictures: int) -> int:
        if self.steps is not None:
            return self.steps
        return min(max(MIN_STEPS, int(self.epochs * pictures / self.batch_size)), MAX_STEPS)


class Training(BaseModel):
    """A recipe as it applies to one dataset."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # Accuracies are compared only under one label.
    label: str
    recipe: Recipe
    steps: int
    objective: Objective
    # How much the result counts in a history: less than 1 for a shortened trial.
    weight: float
    view: View | Literal["auto"] = "auto"

    @classmethod
    def of(
        cls,
        name: str,
        recipe: Recipe,
        objective: Objective,
        pictures: int,
        steps: int | None = None,
        view: View | Literal["auto"] = "auto",
    ) -> Self:
        full = recipe.steps_for(pictures)
        # A frozen recipe stays frozen.
        steps = (steps or full) if full else 0
        label = f"{name}@{content_key(recipe.key_fields())[:6]}" if keyed_fields(recipe) else name
        if steps != full:
            label += f", {steps} steps"
        if view != "auto":
            label += f", {view} view"
        weight = min(1.0, steps / full) ** 2 if full else 1.0
        return cls(label=label, recipe=recipe, steps=steps, objective=objective, weight=weight, view=view)

    def key_fields(self) -> dict[str, Any]:
        return keyed_fields(self, "label", "steps", "objective", "weight") | {"recipe": self.recipe.key_fields()}
