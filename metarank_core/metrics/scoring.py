"""Score one model."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from metarank_core.errors import InputError
from metarank_core.metrics.descriptor import Metric
from metarank_core.metrics.inputs import Labels
from metarank_core.metrics.registry import select_metrics
from metarank_core.metrics.statistics import Statistics


def score_parts(
    features: ArrayLike,
    labels: Labels,
    logits: ArrayLike | None = None,
    metrics: Sequence[str] | None = None,
    *,
    depths: Sequence[NDArray[Any]] = (),
    groups: ArrayLike | None = None,
) -> dict[str, float]:
    """The parts of the named metrics, or of all, from (n, D) features, n labels and (n, S) logits.

    A metric that the model cannot have is absent. A class with a single row is left out.
    """
    selected = select_metrics(metrics)
    statistics = Statistics(features, labels, logits, depths=depths, groups=groups)
    parts: dict[str, float] = {}
    for metric in selected:
        if statistics.has_logits or not metric.needs_logits:
            parts |= _parts_of(metric, statistics)
    return parts


def _parts_of(metric: Metric, statistics: Statistics) -> dict[str, float]:
    try:
        result = metric.function(statistics)
    except Exception as error:
        error.add_note(f"Raised by the metric {metric.name}.")
        raise
    if result is None:
        return {}
    try:
        values = result if isinstance(result, tuple) else (result,)
        parts = {part: float(value) for part, value in zip(metric.parts, values, strict=True)}
    except (TypeError, ValueError) as error:
        raise InputError(f"The metric {metric.name} must return one number, not {result!r:.80}.") from error
    return parts if all(map(math.isfinite, parts.values())) else {}
