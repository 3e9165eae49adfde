"""Fitted selectors in the store: arrays in safetensors and the rest in JSON, so nothing is pickled."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter

from metarank_core.keys import named_key
from metarank_core.metadb.checksummed import read_arrays, write_arrays
from metarank_core.metadb.keys import selector_path
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.starter import starter_key
from metarank_core.metadb.store import Store
from metarank_core.recipe import Objective
from metarank_core.selection.planning.forecast import Forecaster
from metarank_core.selection.selector import Selector
from metarank_core.version import code_key

_ARRAY = "$array"


@dataclasses.dataclass(frozen=True)
class Known:
    """What fine-tuning a model reached on the test split, and on the validation split if there was one."""

    test: float
    validation: float | None


@dataclasses.dataclass(frozen=True)
class Measured:
    # Either may show that a dataset is worth comparing with this one picture by picture.
    signature: str
    sizes: dict[str, int]
    # By recipe, then model.
    results: dict[str, dict[str, Known]]


@dataclasses.dataclass(frozen=True)
class Fitted:
    """All that a recommendation needs of a history."""

    key: str
    # The snapshot that it was fitted on. Later ones that add no result share it.
    snapshot: int
    # What the history's accuracies measure.
    objective: Objective
    datasets: int
    selector: Selector
    forecaster: Forecaster
    # By the key of each dataset that was fine-tuned on.
    measured: dict[str, Measured]


def selector_key(snapshot: Snapshot, objective: Objective, *, starter: bool, without: str | None = None) -> str:
    """Covers the code, so that an edited prior never leaves a stale selector."""
    history = {"tables": snapshot.tables, "starter": starter and starter_key()}
    return named_key(history=history, objective=objective, without=without, code=code_key())


def save_fitted(store: Store, fitted: Fitted) -> None:
    arrays: dict[str, NDArray[Any]] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = value
            return {_ARRAY: name}
        if isinstance(value, np.generic):
            return value.item()
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    outline = json.dumps(fitted, default=plain).encode()
    write_arrays(store, selector_path(fitted.key), {**arrays, "outline": np.frombuffer(outline, np.uint8)})


def load_fitted(store: Store, key: str) -> Fitted | None:
    arrays = read_arrays(store, selector_path(key))
    if arrays is None:
        return None

    def with_arrays(value: Mapping[str, Any]) -> Any:
        return arrays[value[_ARRAY]] if value.keys() == {_ARRAY} else value

    outline = json.loads(arrays["outline"].tobytes(), object_hook=with_arrays)
    # A dataclass takes its configuration from the type around it.
    return TypeAdapter(tuple[Fitted], config=ConfigDict(arbitrary_types_allowed=True)).validate_python((outline,))[0]
