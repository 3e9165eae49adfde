"""What a recommendation is asked for, checked before any work."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from metarank_core.errors import InputError, explain_invalid
from metarank_core.selection import METHODS
from metarank_core.zoo.spec import ModelFacts

# In seconds, for `train`.
DEFAULT_BUDGET = 300


class Limits(BaseModel):
    """On what a model may cost."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_parameters: PositiveFloat | None = None
    max_latency_ms: PositiveFloat | None = None
    # The licences that are allowed, with wildcards. Your own weights are always allowed.
    licences: tuple[str, ...] = ()

    @field_validator("licences", mode="before")
    @classmethod
    def _split_on_commas(cls, licences: Any) -> Any:
        return [each.strip() for each in licences.split(",")] if isinstance(licences, str) else licences

    def check(self, models: Sequence[ModelFacts], latencies: Mapping[str, float]) -> None:
        broken = {model.name: self.broken_by(model, latencies.get(model.name)) for model in models}
        if all(broken.values()):
            examples = "; ".join(f"{name} has {limit}" for name, limit in list(broken.items())[:9])
            raise InputError(f"No model is within the limits: {examples}. Loosen them, or name others with --models.")

    def broken_by(self, model: ModelFacts, latency_ms: float | None = None) -> str | None:
        if self.max_parameters and (model.parameters or 0) > self.max_parameters:
            return f"{(model.parameters or 0) / 1e6:.1f}M parameters"
        if self.max_latency_ms and (latency_ms or 0) > self.max_latency_ms:
            return f"{latency_ms:.1f} ms a picture"
        allowed = ("private", *self.licences)
        if self.licences and not any(fnmatchcase(model.licence.lower(), pattern.lower()) for pattern in allowed):
            return f"licence {model.licence}"
        return None


class Request(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str = "fused"
    limits: Limits = Limits()
    latency: bool = False
    all_pictures: bool = False
    verify: NonNegativeInt = 0
    budget: PositiveFloat | None = None
    output: Path | None = None

    @classmethod
    def of(cls, **options: Any) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise explain_invalid(error, "The options") from error

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.method not in METHODS:
            from metarank_core.metrics import select_metrics

            try:
                select_metrics([self.method])
            except ValueError as error:
                raise ValueError(f"The method is {', '.join(METHODS)} or a metric. {error}".rstrip(".?")) from error
        if self.output and not self.verify:
            raise ValueError("An output folder belongs to --verify K")
        if self.output:
            if self.output.exists() and (self.output.is_file() or any(self.output.iterdir())):
                raise ValueError(f"{self.output} exists and is not an empty folder; give --output another")
            existing = next(path for path in (self.output, *self.output.absolute().parents) if path.exists())
            if not (existing.is_dir() and os.access(existing, os.W_OK)):
                raise ValueError(f"{self.output} cannot be written; give --output another")
        return self
