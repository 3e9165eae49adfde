"""A dataset's samples as the networks see them. Features and scores that the store has are never computed again."""

import statistics
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Literal, get_args

import numpy as np
from PIL import Image
from pydantic import RootModel

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.sampling import WORKING_SIDE, Sample, Sampler
from metarank_core.errors import InputError, cause_of
from metarank_core.features import meta
from metarank_core.features.outputs import Outputs
from metarank_core.features.pool import ExtractorPool
from metarank_core.keys import content_key
from metarank_core.metadb import keys
from metarank_core.metadb.checksummed import read_arrays, read_record, write_arrays, write_record
from metarank_core.metadb.records import Description, Scores
from metarank_core.metadb.store import Store, StoreError
from metarank_core.metrics import score_parts, select_metrics
from metarank_core.metrics.classifier import is_clearly_better, views_of
from metarank_core.metrics.frozen import Measurement, Rows, measure
from metarank_core.ranking.result import Health
from metarank_core.recipe import Objective, View
from metarank_core.samples import FIRST_SAMPLE, HELD_OUT_SAMPLE, PROBE, QUICK_PROBE, QUICK_SIDE, SAMPLE_SIZES
from metarank_core.zoo import catalogue
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.spec import ModelSpec

# By a model's parameters times its pixels, relative to 224: the training pictures that it is measured with.
MEASURING_SAMPLES = {12e6: 1024, 35e6: 512, float("inf"): 256}
MIN_HELD_OUT = 16
# A crop is considered only if a quarter of the pictures are this much longer than wide.
OBLONG = 1.2
VIEW_SAMPLE = 256

# Told of each batch of pictures that a network has seen.
Advance = Callable[[int], None] | None


class _CachedScores(RootModel[dict[str, dict[str, float]]]):
    """The parts of each `metric@version`; none where the model cannot have the metric."""


class Scorer:
    def __init__(
        self, store: Store, dataset: Dataset, extractors: ExtractorPool, view: View | Literal["auto"] = "auto"
    ) -> None:
        self.dataset, self._store, self._extractors, self._view = dataset, store, extractors, view
        self.sampler = Sampler(dataset)
        self.sample = cache(self.sampler.take)
        self.held_out = cache(self._take_held_out)
        self.held_out_split: str | None = next(
            (split for split in ("test", "validation") if split in dataset.splits), None
        )
        self.class_sizes = dataset.listed_sizes["train"]
        # What could not be done. Asking again then tries again.
        self.shortcomings: list[str] = []
        self._held_out_samplers: list[Sampler] = []

    @cached_property
    def view(self) -> View:
        """As `measured_view`, or the whole picture if the encoder cannot be run. `meta_features` then says why."""
        try:
            return self.measured_view
        except StoreError:
            raise
        except Exception:
            return "whole"

    @cached_property
    def measured_view(self) -> View:
        """The whole picture, unless a small fixed network does clearly better on the central square.

        What a history keeps must use this one, since its key does not say which view was chosen.
        """
        if self._view != "auto":
            return self._view
        if np.quantile([max(size) / min(size) for size in self.sample(FIRST_SAMPLE).sizes], 0.75) < OBLONG:
            return "whole"
        sample, encoder = self.sample(VIEW_SAMPLE), default_zoo()[meta.ENCODER]
        crop, whole = (self.outputs(encoder.seeing(view, QUICK_SIDE), sample) for view in ("crop", "whole"))
        views = [views_of(each.features, each.depths) for each in (crop, whole)]
        return "crop" if is_clearly_better(views[0], views[1], sample.labels, sample.groups) else "whole"

    @property
    def side(self) -> int:
        """The pixels a side that the pictures have to offer."""
        return max(QUICK_SIDE, round(statistics.median(min(size) for size in self.sample(FIRST_SAMPLE).sizes)))

    def download_bytes(self, spec: ModelSpec) -> int:
        return catalogue.download_bytes(spec)

    def rows_at(self, size: int) -> int:
        return len(self.sample(size))

    def scores(
        self, spec: ModelSpec, size: int, metrics: Sequence[str], advance: Advance = None, *, quick: bool = False
    ) -> dict[str, float]:
        """With the model's own preprocessing, but for a view that the user chose, or else at the `quick` resolution."""
        if quick:
            spec = spec.seeing(self.view, QUICK_SIDE)
        elif self._view != "auto":
            spec = spec.seeing(self._view, spec.preprocessing.size)
        sample = self.sample(size)
        path = keys.sample_scores_path(spec, sample=sample.key, made_with=self._extractors.made_with(spec))
        known = cached.root if (cached := read_record(self._store, path, _CachedScores)) else {}
        wanted = {f"{metric.name}@{metric.version}": metric for metric in select_metrics(metrics)}
        if missing := {label: metric for label, metric in wanted.items() if label not in known}:
            outputs, names = self.outputs(spec, sample, advance), [metric.name for metric in missing.values()]
            parts = score_parts(
                outputs.features, sample.labels, outputs.logits, names, depths=outputs.depths, groups=sample.groups
            )
            known |= {
                label: {part: parts[part] for part in metric.parts if part in parts}
                for label, metric in missing.items()
            }
            write_record(self._store, path, _CachedScores(known))
        return {part: score for label in wanted for part, score in known[label].items()}

    def measuring_size(self, spec: ModelSpec) -> int:
        cost = (spec.parameters or 0) * (spec.seeing(self.view, self.side).preprocessing.size / 224) ** 2
        return next(size for limit, size in MEASURING_SAMPLES.items() if cost <= limit)

    def rows_to_measure(self, spec: ModelSpec) -> int:
        size = self.measuring_size(spec)
        return len(self.sample(size)) + len(self.held_out(size) or ())

    def measure(self, spec: ModelSpec, advance: Advance = None) -> Measurement:
        """The frozen model, with as much resolution as the pictures have."""

        def rows(sample: Sample) -> Rows:
            outputs = self.outputs(spec.seeing(self.view, self.side), sample, advance)
            sizes = self.dataset.listed_sizes[sample.split]
            return Rows(views_of(outputs.features, outputs.depths), sample.labels, sample.groups, sizes)

        held_out = self.held_out(size := self.measuring_size(spec))
        return measure(rows(self.sample(size)), rows(held_out) if held_out else None)

    def row(self, number: int) -> tuple[str, str]:
        """The path and label of a row of the measurement."""
        return self.sample(next(size for size in SAMPLE_SIZES if len(self.sample(size)) > number)).pictures[number][:2]

    def outputs(self, spec: ModelSpec, sample: Sample, advance: Advance = None) -> Outputs:
        """Of the model as it is given, with its own view and size."""
        parts = []
        for path, rows in self._feature_paths(spec, sample).items():
            if arrays := read_arrays(self._store, path):
                parts.append(Outputs.of(arrays))
                continue
            images = images_for(spec, self.dataset, sample.pictures[rows], sample.images[rows])
            parts.append(self._extractors.get(spec)(images, advance))
            write_arrays(self._store, path, parts[-1].arrays())
        return Outputs.joined(parts)

    def stored_outputs(self, spec: ModelSpec) -> dict[Picture, Outputs]:
        """Of each training image that an earlier job ran the model on, as it is given. No network is run."""
        stored: dict[Picture, Outputs] = {}
        for size in SAMPLE_SIZES if self.has_stored(spec) else ():
            sample = self.sample(size)
            path, rows = self._feature_paths(spec, sample).popitem()
            if not (arrays := read_arrays(self._store, path)):
                break
            outputs = Outputs.of(arrays)
            stored |= {picture: outputs.rows(slice(row, row + 1)) for row, picture in enumerate(sample.pictures[rows])}
        return stored

    def has_stored(self, spec: ModelSpec) -> bool:
        """Whether the store has the model's features of the first sample. That is read only if it may."""
        if catalogue.download_bytes(spec) or not self._has_any_features:
            return False
        return all(map(self._store.exists, self._feature_paths(spec, self.sample(SAMPLE_SIZES[0]))))

    def meta_features(self) -> dict[str, float]:
        sample = self.sample(FIRST_SAMPLE)
        features = meta.size_features(self.class_sizes.values(), self.sampler.distinct_share) | meta.picture_features(
            sample
        )
        try:
            return features | meta.geometry_features(self.outputs(self._encoder, sample), sample.labels)
        except StoreError:
            raise
        except Exception as error:
            self.shortcomings.append(
                f"The dataset is described without {meta.ENCODER}, which failed: {cause_of(error)}"
            )
            return features

    def task_embedding(self) -> dict[str, float]:
        """Only the full back-test has a use for it."""
        from metarank_core.features.task2vec import task2vec

        sample = self.sample(FIRST_SAMPLE)
        return task2vec(self._encoder, sample, self.outputs(self._encoder, sample))

    def signature(self) -> str:
        """Equal for the same pictures, and seldom for others, without reading more of them than a sample."""
        return content_key(self.dataset.listed_sizes, self.sample(SAMPLE_SIZES[0]).key)

    def health(self) -> Health:
        return Health.of(self.sampler.findings(*self._held_out_samplers[-1:]))

    def description(self, key: str) -> Description:
        """What a history keeps of the dataset."""
        self.view = self.measured_view
        self.outputs(self._encoder, self.sample(FIRST_SAMPLE))  # raises, where `meta_features` would do without
        features = self.meta_features()
        samples = [*map(self.sample, SAMPLE_SIZES), *map(self.held_out, MEASURING_SAMPLES.values())]
        return Description(
            dataset=key,
            signature=self.signature(),
            fingerprints=self.sample(SAMPLE_SIZES[-1]).fingerprints,
            blocks=tuple(sorted({block for sample in samples if sample for block in self._blocks(sample)})),
            meta_features=features,
        )

    def record(self, key: str, spec: ModelSpec, metrics: Sequence[str]) -> Scores:
        """What a history keeps of a model on it: the scores at every size, and the frozen model's figures."""
        self.view = self.measured_view
        by_sample = {size: self.kept_scores(spec, size, metrics) for size in SAMPLE_SIZES}
        frozen = self.frozen_figures(spec)
        return Scores(dataset=key, model=spec, by_sample=by_sample, frozen=frozen, versions=score_versions(metrics))

    def kept_scores(self, spec: ModelSpec, size: int, metrics: Sequence[str]) -> dict[str, float]:
        return self.scores(spec, size, metrics) | {QUICK_PROBE: self.scores(spec, size, [PROBE], quick=True)[PROBE]}

    def frozen_figures(self, spec: ModelSpec) -> dict[str, float]:
        measurement = self.measure(spec)
        return {
            name: value
            for goal in get_args(Objective)
            for name, value in measurement.summary(goal).figures(goal).items()
        }

    @property
    def _encoder(self) -> ModelSpec:
        return default_zoo()[meta.ENCODER].seeing(self.view, QUICK_SIDE)

    @cached_property
    def _has_any_features(self) -> bool:
        return self._store.exists(keys.FEATURES)

    def _feature_paths(self, spec: ModelSpec, sample: Sample) -> dict[str, slice]:
        made_with = self._extractors.made_with(spec)
        return {keys.features_path(spec, f"{made_with}/{key}"): rows for key, rows in self._blocks(sample).items()}

    def _blocks(self, sample: Sample) -> dict[str, slice]:
        """Cut where the smaller samples end, so that a larger one reuses their features."""
        edges = [0, *(size for size in SAMPLE_SIZES if size < len(sample)), len(sample)]
        return {
            keys.block_key(sample.digests[start:end], self._extractors.arithmetic, scale=sample.scale): slice(
                start, end
            )
            for start, end in pairwise(edges)
        }

    def _take_held_out(self, size: int) -> Sample | None:
        """Test pictures, or else validation ones, of the sample's classes. None if they are too few to judge by."""
        if not self.held_out_split:
            return None
        sample = self.sample(size)
        sampler = Sampler(self.dataset, self.held_out_split, set(sample.labels), avoid=sample)
        try:
            held_out = sampler.take(HELD_OUT_SAMPLE)
        except InputError as error:
            self.shortcomings.append(f"The {self.held_out_split} split was not used. {error}")
            return None
        self._held_out_samplers.append(sampler)
        return held_out if len(held_out) >= MIN_HELD_OUT and len(set(held_out.labels)) > 1 else None


def score_versions(metrics: Sequence[str]) -> dict[str, int]:
    """The version of the metric behind each score that a history keeps."""
    versions = {part: metric.version for metric in select_metrics(metrics) for part in metric.parts}
    return versions | {QUICK_PROBE: select_metrics([PROBE])[0].version}


def images_for(
    spec: ModelSpec, dataset: Dataset, pictures: Sequence[Picture], decoded: Sequence[Image.Image]
) -> Sequence[Image.Image]:
    """The pictures that were decoded once for all models, unless this model needs more detail."""
    side = int(spec.preprocessing.size / spec.preprocessing.crop) * 3 // 2
    return decoded if side <= WORKING_SIDE else [dataset.decode(picture, side) for picture in pictures]
