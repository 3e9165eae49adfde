"""The best model that the time allows."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from metarank_core.datasets import Dataset, ReadOptions
from metarank_core.errors import InputError, cause_of, explain_invalid
from metarank_core.features.latency import EXPORTED, latency_ms, onnx_latency_ms
from metarank_core.files import slug
from metarank_core.metadb.opening import open_data
from metarank_core.metadb.store import Store
from metarank_core.model import folder
from metarank_core.progress import Progress, silent
from metarank_core.ranking.request import Limits
from metarank_core.recipe import View
from metarank_core.settings import Settings, load_settings
from metarank_core.trials.card import write_result
from metarank_core.trials.clock import Clock
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.result import TrainResult
from metarank_core.zoo.resolve import Models, default_zoo, resolve_models
from metarank_core.zoo.spec import SMALLEST_SIZE, ModelSpec

if TYPE_CHECKING:
    from metarank_core.trials.trials import Trials

DEFAULT_BUDGET = 300
# Importing torch and loading a network take about this long, and exporting one as long again.
MIN_BUDGET = 10
# The largest shares of the time for reading pictures, for choosing their view, and for testing.
READING_SHARE, VIEW_SHARE, TESTING_SHARE = 0.4, 0.1, 0.35
# The share of the budget by which testing may run over, rather than leave a few pictures out.
OVERTIME = 0.04
# Exporting a network takes about as long as loading it this many times.
EXPORT_LOADS = 8
# Without splits, up to this many pictures are too few to set a fifth aside for good.
MAX_USED_WHOLE = 500
MAX_MODELS = 3
LARGEST_SIZE = 1024


def train(
    data: Any,
    models: Models | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    output: str | Path | None = None,
    onnx: bool = False,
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
    specs = resolve_models(models or chosen.models, limits, device=chosen.device, budget=budget)
    limits.check(specs, {})
    if size is not None:
        specs = _at_size(specs, size)
    store = Store(chosen.store)
    with (
        open_data(store, data, options) as dataset,
        folder.claimed(Path(output) if output else None, f"{slug(dataset.name)}-model") as claimed,
    ):
        return _train(store, dataset, specs, limits, chosen, clock, claimed, onnx, progress)


def _train(
    store: Store,
    dataset: Dataset,
    specs: Sequence[ModelSpec],
    limits: Limits,
    settings: Settings,
    clock: Clock,
    output: Path,
    onnx: bool,
    progress: Progress,
) -> TrainResult:
    progress("Starting", 0, 1)
    from metarank_core.datasets.splitting import training_splits
    from metarank_core.features.device import working_device
    from metarank_core.finetune.data import TrainingData
    from metarank_core.finetune.pictures import decoding_side
    from metarank_core.jobs.train.favourites import Favourites
    from metarank_core.jobs.train.search import Search
    from metarank_core.trials import reading
    from metarank_core.trials.earlier import earlier_training
    from metarank_core.trials.trials import Trials

    device, side = working_device(settings.device), max(decoding_side(spec.preprocessing) for spec in specs)
    with closing(reading.ShrunkCopies(dataset, side)) as copies:
        pilot = reading.read_pilot(copies)
        favourites = Favourites(
            store, specs, limits, settings, pilot.images, clock, EXPORTED if onnx else settings.device
        )
        first, speed = favourites.first(dataset.picture_count, len(dataset.classes))
        progress("Starting", 1, 1)
        exporting = min(EXPORT_LOADS * speed.loading, clock.left / 2) * onnx
        clock.budget -= exporting

        # There is no use in reading more pictures than the network can see.
        subset = reading.subset_of(copies, pilot, clock.left * min(READING_SHARE / pilot.seconds, 1 / speed.picture))
        earlier = earlier_training(specs, dataset, list(chain(*subset.splits.values())), progress)
        splits = training_splits(subset, progress=partial(progress, "Reading pictures"), learnt=earlier.learnt)
        learnt = reading.Subset(copies, {"train": [*splits.train, *splits.validation]})
        view = _view(store, learnt, settings, clock, pilot.seconds + speed.picture / 4)
        trials = Trials(TrainingData(subset, splits, view, device), output, copies, settings, progress)

        ranked = favourites.best(first, trials)[:MAX_MODELS]
        affordable = max(
            reading.MIN_PICTURES, int(TESTING_SHARE * clock.left / favourites.speeds[ranked[0].identity].picture)
        )
        tested, longest = min(len(splits.test), affordable), 0.0
        search = Search(trials, favourites, clock, tested, pilot.side)
        for spec in ranked:
            if clock.left > 2 * longest or not trials.best:
                began = clock.spent
                try:
                    search.run(spec)
                except ModelFailure as error:  # it loses nothing that is saved, and leaves the time to the next model
                    favourites.notes.append(f"{spec.name} failed: {error}")
                longest = max(longest, clock.spent - began + tested * favourites.speeds[spec.identity].at(spec))
        if not trials.best:
            raise InputError(f"No model could be trained. {' '.join(favourites.notes)}")

        is_small = (
            dataset.splits.keys() == {"train"} and subset.picture_count == dataset.picture_count <= MAX_USED_WHOLE
        )
        if is_small and trials.best.frozen:
            evaluation = trials.test_and_refit()
        else:
            evaluation = trials.test(reading.shuffled(splits.test), clock.deadline + OVERTIME * clock.budget)
        caveats = [*reading.subset_notes(dataset, subset), *earlier.caveats]
        if settings.stated_recipe and all(trial.kind == "frozen" for trial in trials.tried):
            caveats.append("The recipe was not run: that needs a longer budget, or enough images to validate on.")
        result = trials.conclude(
            evaluation, clock.spent, caveats, [*splits.notes, *dataset.warnings, *favourites.notes]
        )
    if limits.max_latency_ms and not onnx:
        result = result.model_copy(update={"latency_ms": latency_ms(trials.best.spec, settings.device)})
        write_result(output, result)
    if onnx:
        progress("Exporting", 0, 1)
        result = result.model_copy(update=_exported(trials, pilot.images, result) | {"seconds": round(clock.spent, 1)})
        write_result(output, result)
    return result


def _at_size(specs: Sequence[ModelSpec], size: int) -> list[ModelSpec]:
    """Those that can take it."""
    if not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise InputError(f"--size is from {SMALLEST_SIZE} to {LARGEST_SIZE} pixels, not {size}.")
    fitting = [spec for spec in specs if spec.min_size or spec.preprocessing.size == size]
    return [spec.at_size(size) for spec in fitting or specs]


def _view(store: Store, dataset: Dataset, settings: Settings, clock: Clock, seconds_per_picture: float) -> View:
    """As a recommendation chooses it, or the whole picture if there is no time to find out."""
    from metarank_core.features import meta
    from metarank_core.features.pool import ExtractorPool
    from metarank_core.jobs.train.favourites import download
    from metarank_core.ranking.scoring import VIEW_SAMPLE, Scorer

    if settings.view != "auto":
        return settings.view
    if VIEW_SAMPLE * seconds_per_picture > VIEW_SHARE * clock.left:
        return "whole"
    try:
        with clock.paused():
            download(default_zoo()[meta.ENCODER])
        return Scorer(store, dataset, ExtractorPool(settings.precision, settings.device)).view
    except InputError, OSError:  # no encoder, no store, or too few pictures to compare the views on
        return "whole"


def _exported(trials: Trials, images: Sequence[Any], result: TrainResult) -> dict[str, Any]:
    from metarank_core.model.export import export_onnx

    path = trials.output / folder.ONNX_FILE
    try:
        export_onnx(trials.saved_model(), images, path)
    except Exception as error:
        return {"notes": [f"The model is saved, but could not be exported to ONNX: {cause_of(error)}", *result.notes]}
    assert trials.best
    return {"onnx": str(path), "latency_ms": onnx_latency_ms(str(path), trials.best.spec)}
