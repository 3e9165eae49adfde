"""Where things go in the report's two charts. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from metarank_core.ranking.request import Limits
from metarank_core.ranking.result import RankedModel

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 40, 18, 14, 42


@dataclass(frozen=True)
class Scale:
    """Maps values to shares of an axis."""

    low: float
    high: float
    ticks: list[float]

    def __call__(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    @classmethod
    def of_percentages(cls, values: Sequence[float]) -> Scale:
        step = next(step for step in (1, 2, 5, 10, 20, 25) if max(values) - min(values) <= 4 * step)
        low = min(math.floor(min(values) / step) * step, 100 - step)
        high = max(math.ceil(max(values) / step) * step, low + step)
        return cls(low, high, list(range(low, high + 1, step)))


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    # The model's row in the ranking.
    number: int
    model: RankedModel


@dataclass(frozen=True)
class CostChart:
    cost: str
    points: list[Point]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    # The steps of the front, as the `points` of a polyline.
    front: str
    limit: float | None


def cost_chart(models: Sequence[RankedModel], limits: Limits) -> CostChart | None:
    """Expected accuracy against cost on a logarithmic axis, or None if fewer than two costs are known."""
    timed = any(model.latency_ms for model in models)
    costs = {
        number: cost
        for number, model in enumerate(models, start=1)
        if (cost := model.latency_ms if timed else (model.parameters or 0) / 1e6)
    }
    if len(costs) < 2:
        return None
    limit = limits.max_latency_ms if timed else (limits.max_parameters or 0) / 1e6
    across = Scale(math.log10(min(costs.values())) - 0.1, math.log10(max(costs.values())) + 0.1, [])
    up = Scale.of_percentages([model.expected_accuracy for model in models])

    def x(cost: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * across(math.log10(cost)), 1)

    def y(accuracy: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * up(accuracy), 1)

    points = [Point(x(cost), y(models[n - 1].expected_accuracy), n, models[n - 1]) for n, cost in costs.items()]
    front = sorted((point.x, point.y) for point in points if point.model.on_front)
    ends = [*(each[0] for each in front[1:]), WIDTH - RIGHT]
    round_costs = (digit * 10.0**power for power in range(-2, 6) for digit in (1, 2, 5))
    return CostChart(
        limit=x(limit) if limit and across(math.log10(limit)) <= 1 else None,
        cost="milliseconds for one picture" if timed else "million parameters",
        points=points[::-1],
        x_ticks={f"{cost:g}": x(cost) for cost in round_costs if 0 <= across(math.log10(cost)) <= 1},
        y_ticks={f"{tick:g}": y(tick) for tick in up.ticks},
        front=" ".join(f"{start},{level} {end},{level}" for (start, level), end in zip(front, ends, strict=False)),
    )
