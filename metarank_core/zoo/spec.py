"""The record that names a candidate model and everything that decides its output."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from metarank_core.errors import InputError
from metarank_core.keys import content_key, file_digest, keyed_fields
from metarank_core.recipe import SMALLEST_SIZE, View

HUB_PREFIX = "hf-hub:"
LOCAL_PREFIX = "local-dir:"
TRANSFORMERS_PREFIX = "transformers:"
# The architecture of a network that only its owner's code can build.
CUSTOM = "custom"
LARGEST_DEFAULT_SIZE = 224
# What a model's name says of its pretraining data, from the largest source down.
PRETRAINING = {
    "self-supervised": r"lvd\d|dino|mae|mim",
    "image-text": r"clip|laion|openai|webli|datacomp|dfn|yfcc|merged2b|ig1b|swag",
    "imagenet-21k": r"in12k|in21k|in22k",
    "imagenet-1k": r"in1k",
}


class Preprocessing(BaseModel):
    # A newer version may have stored more fields.
    model_config = ConfigDict(frozen=True, extra="ignore")

    size: int
    crop: float
    squash: bool = False
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def keyed(self) -> dict[str, Any]:
        return keyed_fields(self, "size", "crop", "squash", "interpolation", "mean", "std")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the network's input for one image. A model with one mean takes grey images."""
        return len(self.mean), self.size, self.size

    def with_channels(self, channels: int) -> Self:
        if channels not in (1, 3):
            raise InputError(f"The model takes {channels} input channels, but images are read as RGB or grey.")

        def fitted(values: tuple[float, ...]) -> tuple[float, ...]:
            return values if len(values) == channels else (sum(values) / len(values),) * channels

        return self.model_copy(update={"mean": fitted(self.mean), "std": fitted(self.std)})

    @classmethod
    def from_timm(cls, config: dict[str, Any], size: int) -> Self:
        return cls(
            size=size,
            crop=config["crop_pct"],
            squash=config["crop_mode"] == "squash",
            interpolation=config["interpolation"],
            mean=config["mean"],
            std=config["std"],
        )


class ModelFacts(BaseModel):
    """What a ranking needs to know of a candidate besides its scores."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    name: str
    # The model's name in a history. A published model keeps its own, so that imported results find it.
    identity: str
    architecture: str = "unknown"
    family: str = "unknown"
    pretraining: str = "unknown"
    parameters: int | None = None
    licence: str = "unknown"


class ModelSpec(ModelFacts):
    """A candidate that can be run."""

    # What `timm.create_model` is given: `architecture.tag` or `hf-hub:owner/repository@commit`.
    # For Transformers, `transformers:owner/repository@commit`, or `transformers:` and the key of `config`.
    source: str
    # The repository or address of published weights, where it is not `timm/SOURCE`.
    location: str | None = None
    config: dict[str, Any] | None = None
    # What else `timm.create_model` needs to build this network, but for its size and classes.
    arguments: dict[str, Any] = {}
    preprocessing: Preprocessing
    learning_rates: tuple[float, ...] = ()
    # It also runs at the multiples of `size_step` from `min_size` up. Without one, only at its own size.
    min_size: int | None = None
    size_step: int = 32
    # Private weights: their digest, and where this process can read them.
    weights: str | None = None
    # Whether they are the checkpoint's moving average, which it holds beside the plain weights.
    averaged: bool = False
    checkpoint: str | None = Field(default=None, exclude=True)
    module: Any = Field(default=None, exclude=True, repr=False)
    # Why the hub would not say what the model is, and whether that may pass. Running it fails with this cause.
    unavailable: tuple[str, bool] | None = None

    @property
    def key(self) -> str:
        return content_key(self.source, self._private, self.preprocessing.keyed)

    @property
    def notes(self) -> list[str]:
        """What a user should know of how the model was read."""
        if self.unavailable:
            return [self.unavailable[0]]
        return [f"{self.name} uses the averaged (EMA) weights of its checkpoint, as timm does."] * self.averaged

    @property
    def _private(self) -> str | None:
        weights = f"{self.weights} averaged" if self.averaged else self.weights
        return content_key(weights, self.arguments) if self.arguments else weights

    def as_variant(self) -> Self:
        """With an identity of its own, for private weights or for published ones with another preprocessing."""
        variant = content_key(self._private or self.source, self.preprocessing.keyed)[:12]
        return self.model_copy(update={"identity": f"{self.architecture}@{variant}"})

    def with_weights(self, file: Path, **changes: Any) -> Self:
        private = {"name": file.stem, "pretraining": "unknown", "licence": "private", "location": None}
        weights = {"weights": file_digest(file), "checkpoint": str(file)}
        return self.model_copy(update=private | weights | changes).as_variant()

    def at_size(self, size: int) -> Self:
        """The same model, fixed at the size nearest to this that it can take."""
        if not self.min_size and size != self.preprocessing.size:
            raise InputError(f"{self.name} runs only at a size of {self.preprocessing.size}, not {size}.")
        preprocessing = self.preprocessing.model_copy(update={"size": self.nearest_size(size)})
        return self.model_copy(update={"preprocessing": preprocessing, "min_size": None})

    def nearest_size(self, side: int) -> int:
        """Of those at which it runs."""
        if not self.min_size:
            return self.preprocessing.size
        return max(self.min_size, round(side / self.size_step) * self.size_step)

    def seeing(self, view: View, side: int) -> Self:
        """The same model with a view of the images, at the size nearest to `side` that is at most its own."""
        return self.resized(view, min(self.nearest_size(side), self.preprocessing.size))

    def resized(self, view: View, side: int) -> Self:
        """Likewise, also above its own size."""
        changes = {"size": self.nearest_size(side), "crop": 1.0, "squash": view == "whole"}
        return self.model_copy(update={"preprocessing": self.preprocessing.model_copy(update=changes)})


def pretraining_of(name: str) -> str:
    return next((kind for kind, words in PRETRAINING.items() if re.search(words, name)), "unknown")


def sizes_in_steps_of(step: int, least: int = SMALLEST_SIZE) -> dict[str, int]:
    return {"min_size": -(-least // step) * step, "size_step": step}
