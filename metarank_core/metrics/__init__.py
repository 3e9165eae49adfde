"""Transferability metrics: arrays in, scores out. Higher is better for all of them."""

from metarank_core.metrics.descriptor import Metric
from metarank_core.metrics.registry import (
    available_metrics,
    load_metric,
    register_metric,
    select_metrics,
    unregister_metric,
)
from metarank_core.metrics.scoring import score_parts
from metarank_core.metrics.statistics import Statistics
from metarank_core.metrics.tables import combine, score_features

__all__ = [
    "Metric",
    "Statistics",
    "available_metrics",
    "combine",
    "load_metric",
    "register_metric",
    "score_features",
    "score_parts",
    "select_metrics",
    "unregister_metric",
]
