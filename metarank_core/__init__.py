"""Find out which pretrained model suits your pictures, and train it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from metarank_core.version import __version__

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions
    from metarank_core.errors import InputError
    from metarank_core.jobs.evaluate import TrainedModel, load
    from metarank_core.jobs.history.record import record_result
    from metarank_core.jobs.recommend.entry import recommend
    from metarank_core.jobs.recommend.features import Features, extract_features
    from metarank_core.jobs.train.entry import train
    from metarank_core.metrics import register_metric, score_features
    from metarank_core.ranking.recommendation import Recommendation
    from metarank_core.trials.result import TrainResult
    from metarank_core.zoo.modules import from_module

__all__ = [
    "Features",
    "InputError",
    "ReadOptions",
    "Recommendation",
    "TrainResult",
    "TrainedModel",
    "__version__",
    "extract_features",
    "from_module",
    "load",
    "recommend",
    "record_result",
    "register_metric",
    "score_features",
    "train",
]

# Imported on first use, so that `metarank --help` loads neither NumPy nor torch.
_HOMES = {
    "Features": "jobs.recommend.features",
    "InputError": "errors",
    "ReadOptions": "datasets",
    "Recommendation": "ranking.recommendation",
    "extract_features": "jobs.recommend.features",
    "from_module": "zoo.modules",
    "recommend": "jobs.recommend.entry",
    "TrainResult": "trials.result",
    "TrainedModel": "jobs.evaluate",
    "load": "jobs.evaluate",
    "train": "jobs.train.entry",
    "record_result": "jobs.history.record",
    "register_metric": "metrics",
    "score_features": "metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
