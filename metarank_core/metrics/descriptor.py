"""A metric is a function with a descriptor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from metarank_core.metrics.statistics import Statistics

# Returns the score, or a tuple with a value per part, or None if the model cannot have this metric.
MetricFunction = Callable[[Statistics], float | tuple[float, ...] | None]


@dataclass(frozen=True)
class Metric:
    name: str
    # Part of the key of stored scores: raise it whenever the function's results change.
    version: int
    summary: str
    # The columns that are stored. A metric of several parts has a score only within a zoo.
    parts: tuple[str, ...]
    needs_logits: bool
    function: MetricFunction = field(repr=False)
    # For a metric of several parts: the weight of each, after scaling it to 0..1 across the models.
    weights: tuple[float, ...] = ()
    # "module:attribute", from which another process loads a user's metric. None for a built-in one.
    source: str | None = None


def metric(
    *, version: int = 1, needs_logits: bool = False, parts: Mapping[str, float] | None = None
) -> Callable[[MetricFunction], Metric]:
    """Describe a built-in metric, by its function's name and docstring. `parts` maps names to weights."""

    def describe(function: MetricFunction) -> Metric:
        return Metric(
            name=function.__name__,
            version=version,
            summary=summary_of(function),
            parts=tuple(parts or [function.__name__]),
            needs_logits=needs_logits,
            function=function,
            weights=tuple(parts.values()) if parts else (),
        )

    return describe


def summary_of(function: MetricFunction) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]
