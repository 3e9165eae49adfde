"""The table of `predict --csv`. Users correct labels in it, so only an untouched one is replaced."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from metarank_core.datasets.own_files import PREDICTION_COLUMNS
from metarank_core.errors import InputError
from metarank_core.keys import file_digest
from metarank_core.model.results import Prediction
from metarank_core.settings import cache_folder
from metarank_core.spreadsheets import write_csv


def check_replaceable(path: Path) -> None:
    if path.exists() and path.stat().st_size and not _marker(path).exists():
        raise InputError(
            f"{path} exists and is not a table of predictions as `predict` wrote it, so it may hold your work. "
            "Give --csv another name, or add --overwrite."
        )


def write(path: Path, predictions: Iterable[Prediction]) -> None:
    write_csv(path, PREDICTION_COLUMNS, ((each.path, each.label, each.confidence) for each in predictions))
    marker = _marker(path)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _marker(path: Path) -> Path:
    return cache_folder() / "predictions" / file_digest(path)
