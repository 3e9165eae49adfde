"""Features as arrays, for use in Python: extracting them, and ranking models by them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metarank_core.datasets import ReadOptions, Skipped, open_dataset
from metarank_core.datasets.reading import check_unreadable_share, load, reader_threads
from metarank_core.datasets.sampling import MIN_CLASS_SIZE, WORKING_SIDE, sample_order
from metarank_core.errors import InputError, cause_of, listed
from metarank_core.features import meta
from metarank_core.features.outputs import Outputs
from metarank_core.features.pool import ExtractorPool
from metarank_core.metrics import score_parts
from metarank_core.metrics.classifier import views_of
from metarank_core.metrics.frozen import Measurement, Rows, measure
from metarank_core.metrics.inputs import checked_matrix
from metarank_core.metrics.rows import row_hashes
from metarank_core.progress import Progress, silent
from metarank_core.ranking.result import Health
from metarank_core.ranking.scoring import Advance, images_for
from metarank_core.samples import SAMPLE_SIZES
from metarank_core.settings import Precision, load_settings
from metarank_core.zoo.resolve import Models, resolve_models
from metarank_core.zoo.spec import ModelFacts

DECODED_AT_ONCE = 1024


@dataclass(frozen=True)
class Features:
    """For each model, features of shape (rows, width) and, if it has a head, logits of shape (rows, classes)."""

    features: Mapping[str, NDArray[Any]]
    labels: NDArray[Any] | Sequence[Any]
    logits: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # From `extract_features`: the name of each label, each row's picture, and what was left out and why.
    classes: Sequence[str] = ()
    paths: Sequence[str] = field(default=(), repr=False)
    skipped: Sequence[Skipped] = ()
    failed: Mapping[str, str] = field(default_factory=dict)


def extract_features(
    data: Any,
    models: Models | None = None,
    *,
    precision: Precision | None = None,
    options: ReadOptions | None = None,
    progress: Progress = silent,
) -> Features:
    """Every readable training picture, in path order. Labels are positions in `classes`."""
    settings = load_settings(precision=precision)
    extractors = ExtractorPool(settings.precision, settings.device, int8=False)
    with open_dataset(data, options or ReadOptions()) as dataset, reader_threads() as threads:
        specs, wanted = resolve_models(models or settings.models, device=settings.device), dataset.splits["train"]
        parts: dict[str, list[Outputs]] = {spec.name: [] for spec in specs}
        pictures, skipped, failed = [], [], {}
        for start in range(0, len(wanted), DECODED_AT_ONCE):
            progress("Extracting features", start, len(wanted))
            read = list(threads.map(lambda each: load(dataset, each, WORKING_SIDE), wanted[start:][:DECODED_AT_ONCE]))
            skipped += [each for each in read if isinstance(each, Skipped)]
            check_unreadable_share(dataset.name, skipped, dataset.picture_count)
            loaded = [each for each in read if not isinstance(each, Skipped)]
            chunk, decoded = [each.picture for each in loaded], [each.image for each in loaded]
            pictures += chunk
            for spec in (spec for spec in specs if loaded and spec.name in parts):
                try:
                    found = extractors.get(spec)(images_for(spec, dataset, chunk, decoded))
                    parts[spec.name].append(Outputs(found.features, found.logits))
                except Exception as error:
                    failed[spec.name] = cause_of(error)
                    del parts[spec.name]
        progress("Extracting features", len(wanted), len(wanted))
    if not parts:
        raise InputError("No model could be run. " + " ".join(f"{name}: {cause}" for name, cause in failed.items()))
    outputs = {name: Outputs.joined(parts.pop(name)) for name in list(parts)}
    classes, labels = np.unique([picture.label for picture in pictures], return_inverse=True)
    return Features(
        features={name: each.features for name, each in outputs.items()},
        labels=labels,
        logits={name: each.logits for name, each in outputs.items() if each.logits is not None},
        classes=classes.tolist(),
        paths=[picture.path for picture in pictures],
        skipped=skipped,
        failed=failed,
    )


class ArraySource:
    """Samples of the rows, drawn as those of pictures are."""

    view = None

    def __init__(self, given: Features) -> None:
        self._given, self._labels = given, np.asarray(given.labels).astype(str)
        if self._labels.ndim != 1 or not given.features:
            raise InputError("Give one label for each row, and the features of at least one model.")
        for name, array in [*given.features.items(), *given.logits.items()]:
            if np.ndim(array) != 2 or len(array) != len(self._labels):
                raise InputError(f"{name} has shape {np.shape(array)}, but there are {len(self._labels)} labels.")
        self.class_sizes = dict(sorted(Counter(self._labels.tolist()).items()))
        self.held_out_split: str | None = None
        self.shortcomings: list[str] = []
        self._order = sample_order(self._labels)
        if len(set(self._labels[self._order])) < 2:
            raise InputError(f"Ranking needs at least two classes with {MIN_CLASS_SIZE} or more rows each.")

    def meta_features(self) -> dict[str, float]:
        return meta.size_features(self.class_sizes.values())

    def download_bytes(self, spec: ModelFacts) -> int:
        return 0

    def rows_at(self, size: int) -> int:
        return min(size, len(self._order))

    def scores(
        self, spec: ModelFacts, size: int, metrics: Sequence[str], advance: Advance = None, *, quick: bool = False
    ) -> dict[str, float]:
        rows, logits = self._order[:size], self._given.logits.get(spec.name)
        features = np.asarray(self._given.features[spec.name])[rows]
        return score_parts(features, self._labels[rows], None if logits is None else np.asarray(logits)[rows], metrics)

    def rows_to_measure(self, spec: ModelFacts) -> int:
        return self.rows_at(SAMPLE_SIZES[-1])

    def measure(self, spec: ModelFacts, advance: Advance = None) -> Measurement:
        rows = self._order[: SAMPLE_SIZES[-1]]
        features = checked_matrix(np.asarray(self._given.features[spec.name])[rows], "features", len(rows))
        # Copies of a row are left out together.
        groups = row_hashes(features).astype(str).tolist()
        return measure(Rows(views_of(features), self._labels[rows].tolist(), groups, self.class_sizes), None)

    def row(self, number: int) -> tuple[str, str]:
        row, given = int(self._order[number]), self._given
        return given.paths[row] if given.paths else f"row {row}", str(self._labels[row])

    def health(self) -> Health:
        lone = [label for label, size in self.class_sizes.items() if size < MIN_CLASS_SIZE]
        return Health(
            name="features",
            layout="Features that were extracted beforehand.",
            classes=list(self.class_sizes),
            splits={"train": self.class_sizes},
            warnings=[f"Classes with one row are left out of every model's scores: {listed(lone)}."] if lone else [],
        )
