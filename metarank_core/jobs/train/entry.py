"""The best model that the time allows."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from metarank_core.datasets import ReadOptions
from metarank_core.errors import InputError, explain_invalid
from metarank_core.files import slug
from metarank_core.metadb.opening import open_data
from metarank_core.metadb.store import Store
from metarank_core.model import folder
from metarank_core.progress import Progress, silent
from metarank_core.ranking.request import DEFAULT_BUDGET, Limits
from metarank_core.recipe import LARGEST_SIZE, SMALLEST_SIZE
from metarank_core.settings import load_settings
from metarank_core.trials.clock import Clock
from metarank_core.trials.result import TrainResult
from metarank_core.zoo.resolve import Models, resolve_models
from metarank_core.zoo.spec import ModelSpec

# Importing torch and loading a network take about this long, and exporting one as long again.
MIN_BUDGET = 10


def train(
    data: Any,
    models: Models | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    output: str | Path | None = None,
    onnx: bool = False,
    from_model: str | Path | None = None,
    size: int | None = None,
    max_parameters: float | None = None,
    max_latency_ms: float | None = None,
    licences: str | Sequence[str] = (),
    options: ReadOptions | None = None,
    progress: Progress = silent,
    started: float | None = None,
    **settings: Any,
) -> TrainResult:
    """Train the best classifier of `data` that `budget` seconds allow, and save it in the folder `output`.

    The time counts from the call, or from `started`, a moment of `time.monotonic`. Downloading weights is not counted.
    `data`, `models`, the limits and the settings are those of `recommend`. With `onnx`, the model is also exported.
    `size` fixes the pixels a side. With the setting `recipe` or `steps`, the model is fine-tuned as that says.
    `from_model` is the folder of a trained model to go on from, with `data` that holds its images and new ones.
    Raises `InputError` for input that cannot be used.
    """
    clock, least = Clock(budget, started or time.monotonic()), MIN_BUDGET * (1 + onnx)
    if not least <= budget < math.inf:
        raise InputError(f"A budget of {budget:g}s is too short for any model, or endless. Give at least {least}s.")
    try:
        limits = Limits.model_validate(
            {"max_parameters": max_parameters, "max_latency_ms": max_latency_ms, "licences": licences}
        )
    except ValidationError as error:
        raise explain_invalid(error, "The limits") from error
    if onnx:
        from metarank_core.model.export import check_installed

        check_installed()
    chosen = load_settings(**settings)
    if from_model:
        models = [_earlier_model(Path(from_model).expanduser(), models)]
    specs = resolve_models(models or chosen.models, limits, device=chosen.device, budget=budget)
    limits.check(specs, {})
    progress("Starting", 0, 1)
    from metarank_core.jobs.train.job import Job
    from metarank_core.ranking.choices import larger_models

    larger = larger_models(specs)
    if size is not None:
        specs = _at_size(specs, size)
        larger = _at_size(larger, size)
    store = Store(chosen.store)
    with (
        open_data(store, data, options) as dataset,
        folder.claimed(Path(output) if output else None, f"{slug(dataset.name)}-model") as claimed,
    ):
        job = Job(store, dataset, limits, chosen, clock, claimed, onnx, progress)
        return job.run(specs, larger)


def _earlier_model(path: Path, models: Models | None) -> Path:
    if models:
        raise InputError("--from names the one model to go on from, so it takes no --models.")
    if folder.read_record(path).needs_module:
        raise InputError(f"{path} holds no code. In Python, give its module with the saved weights as `models`.")
    return path


def _at_size(specs: Sequence[ModelSpec], size: int) -> list[ModelSpec]:
    """Those that can take it."""
    if not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise InputError(f"--size is from {SMALLEST_SIZE} to {LARGEST_SIZE} pixels, not {size}.")
    fitting = [spec for spec in specs if spec.min_size or spec.preprocessing.size == size]
    return [spec.at_size(size) for spec in fitting or specs]
