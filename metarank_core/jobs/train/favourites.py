"""Which models to train: the most promising by the history and a quick probe, among those that the time allows."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from metarank_core.errors import InputError, cause_of
from metarank_core.features.extractor import Extractor
from metarank_core.features.latency import latency_ms
from metarank_core.metadb.fit import fitted_selector
from metarank_core.metadb.snapshots import answering_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metrics import score_parts
from metarank_core.ranking.request import Limits
from metarank_core.samples import FIRST_SAMPLE, PROBE, QUICK_PROBE, QUICK_SIDE
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history import Target
from metarank_core.selection.history_arrays import candidates_of
from metarank_core.settings import Settings
from metarank_core.trials.clock import Clock
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.frozen import MIN_ROWS
from metarank_core.trials.reading import FIRST_OF_A_CLASS, stratified
from metarank_core.trials.trials import Trials
from metarank_core.zoo import hub
from metarank_core.zoo.catalogue import gmacs, prior
from metarank_core.zoo.spec import ModelSpec

# A model is affordable if it can see this many pictures, for training and testing together.
WANTED_PICTURES = 256
# A job loads its network about this many times more: to run it, to save it and to test what was saved.
LOADS = 5
# The shares of the time for probing all rivals, and for one that the history knows and puts behind the favourite.
PROBING_SHARE, KNOWN_RIVAL_SHARE = 0.15, 0.015
MAX_RIVALS = 8
MUCH_CHEAPER = 3


class Speed(NamedTuple):
    """The seconds that a network takes to load, and for a picture of `size` pixels a side."""

    loading: float
    picture: float
    size: int

    def at(self, spec: ModelSpec) -> float:
        # Attention grows a little faster than the pixels do.
        return self.picture * (spec.preprocessing.size / self.size) ** 2.1

    def seconds_for(self, pictures: int) -> float:
        return LOADS * self.loading + pictures * self.picture


class Favourites:
    """Call `first` to learn a speed to plan with, and `best` once the pictures are read."""

    def __init__(
        self,
        store: Store,
        specs: Sequence[ModelSpec],
        limits: Limits,
        settings: Settings,
        images: Sequence[Image.Image],
        clock: Clock,
        deployed_on: str,
    ) -> None:
        """Latency is limited on the device `deployed_on`."""
        self._deployed_on = deployed_on
        self._store, self._limits, self._settings, self._images, self._clock = store, limits, settings, images, clock
        self._specs = {spec.identity: spec for spec in specs if not limits.broken_by(spec)}
        self._ranker: FusedRanker | None = None
        self.speeds: dict[str, Speed] = {}
        self.notes: list[str] = []

    def first(self, pictures: int, classes: int) -> tuple[ModelSpec, Speed]:
        """The history's favourite or, if that is too slow for the budget, a much smaller model."""
        timed: list[tuple[ModelSpec, Speed]] = []
        least = max(2 * MIN_ROWS, FIRST_OF_A_CLASS * classes)
        for spec in self._ordered({}):
            if timed and not _is_much_cheaper(spec, timed[-1][0]):
                continue
            if timed and self._clock.left < (LOADS + 1) * timed[-1][1].loading / 2:
                break
            if speed := self._speed(spec):
                timed.append((spec, speed))
                if speed.seconds_for(min(pictures, max(WANTED_PICTURES, least))) < self._clock.left:
                    return spec, speed
        if not timed:
            raise InputError(f"No model could be run within the limits. {' '.join(self.notes)}")
        spec, speed = min(timed, key=lambda each: each[1].seconds_for(least))
        if (needed := speed.seconds_for(least)) > self._clock.left:
            seconds = 2 * (self._clock.spent + needed)
            raise InputError(
                f"The budget is too short for any model on this machine to learn {classes:,} classes. "
                f"Give at least {seconds:.0f}s."
            )
        return spec, speed

    def best(self, first: ModelSpec, trials: Trials) -> list[ModelSpec]:
        """The models that were probed, best first."""
        clock, speed = self._clock, self.speeds[first.identity]
        deadline, known = time.monotonic() + PROBING_SHARE * clock.left, self._ranker.models if self._ranker else ()

        def guessed(spec: ModelSpec) -> float:
            scale = (spec.parameters or 1) / (first.parameters or spec.parameters or 1)
            return max(scale, 0.25) * (3 * speed.loading + FIRST_SAMPLE * speed.picture)

        rivals = [spec for spec in self._ordered({}) if spec is not first][:MAX_RIVALS]
        if first.identity in known:
            has_time = guessed(first) < KNOWN_RIVAL_SHARE * clock.left
            rivals = [spec for spec in rivals if has_time or spec.identity not in known]
        probes: dict[str, float] = {}
        for spec in (*rivals, first):
            is_due = bool(probes) if spec is first else time.monotonic() + guessed(spec) + guessed(first) < deadline
            if is_due and (own := self._speed(spec)) and own.seconds_for(WANTED_PICTURES) < clock.left:
                trials.progress("Probing models", len(probes), len(rivals) + 1)
                extraction = trials.extraction(spec.seeing(trials.data.view, QUICK_SIDE), stratified(trials.pictures))
                try:
                    extraction.extend(FIRST_SAMPLE, clock.deadline)
                    rows, outputs = trials.rows(extraction), extraction.outputs
                    parts = score_parts(
                        outputs.features, rows.labels, None, [PROBE], depths=outputs.depths, groups=rows.groups
                    )
                    probes[spec.identity] = parts[PROBE]
                except ModelFailure as error:
                    self.notes.append(f"{spec.name} could not be probed: {error}")
        return [spec for spec in self._ordered(probes) if spec is first or spec.identity in probes]

    def _ordered(self, probes: Mapping[str, float]) -> list[ModelSpec]:
        if len(self._specs) < 2:
            return list(self._specs.values())
        if self._ranker is None:
            snapshot = answering_snapshot(self._store, None)
            self._ranker = fitted_selector(self._store, snapshot, self._settings).selector.fused
        rows = [(identity, FIRST_SAMPLE, QUICK_PROBE, score) for identity, score in probes.items()]
        facts = [spec.model_dump(include={"pretraining", "parameters"}) for spec in self._specs.values()]
        scores = pd.DataFrame(rows, columns=["model", "sample", "metric", "score"])
        models = pd.DataFrame(facts, index=list(self._specs)).astype({"parameters": float})
        candidates = candidates_of(Target({}, scores, models))
        # The ranker scores alike the models that have neither a history nor a probe.
        priors = [found.mean if (found := prior(self._specs[name])) else 0 for name in candidates.zoo.names]
        order = np.lexsort((-np.array(priors), -self._ranker.predict(candidates)))
        return [self._specs[candidates.zoo.names[model]] for model in order]

    def _speed(self, spec: ModelSpec) -> Speed | None:
        """None for a model that cannot be run, or is too slow for the limits. It is then no candidate any more."""
        if spec.identity not in self.speeds:
            try:
                self.speeds[spec.identity] = self._measure(spec)
            except Exception as error:
                self.notes.append(f"{spec.name} was passed over: {cause_of(error)}")
                del self._specs[spec.identity]
        return self.speeds.get(spec.identity)

    def _measure(self, spec: ModelSpec) -> Speed:
        settings, limits = self._settings, self._limits
        with self._clock.paused():
            download(spec)
        if limits.max_latency_ms and (broken := limits.broken_by(spec, latency_ms(spec, self._deployed_on))):
            raise InputError(f"it takes {broken}.")
        extractor = Extractor(spec.seeing("whole", QUICK_SIDE), settings.precision, settings.device)
        images = self._images[: 16 if (spec.parameters or 0) < 1e8 else 4]
        seconds = []
        for part in (images[:1], images):
            began = time.monotonic()
            extractor(part)
            seconds.append(time.monotonic() - began)
        return Speed(seconds[0], seconds[1] / len(images), extractor.spec.preprocessing.size)


def _is_much_cheaper(spec: ModelSpec, than: ModelSpec) -> bool:
    """By the operations for a picture or, where those are unknown, by the parameters."""
    costs = [gmacs(each.seeing("whole", QUICK_SIDE)) for each in (spec, than)]
    ours, theirs = costs if all(costs) else (spec.parameters, than.parameters)
    return MUCH_CHEAPER * (ours or 0) < (theirs or 0)


def download(spec: ModelSpec) -> None:
    if published := hub.repository_of(spec):
        hub.fetch(published[0], hub.WEIGHT_FILES, published[1])
