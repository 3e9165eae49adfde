"""A dataset by its location, or by the name under which it is registered."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metarank_core.datasets import Dataset, ReadOptions, open_dataset
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store


def open_data(store: Store, data: Any, options: ReadOptions | None = None, classes: Sequence[str] = ()) -> Dataset:
    """What `open_dataset` takes or, where there is no such path, the name of a registered dataset."""
    is_name = isinstance(data, str | Path) and "://" not in str(data) and not os.path.lexists(Path(data).expanduser())
    if is_name and (entry := current_snapshot(store).catalogue.find(str(data))):
        from metarank_core.metadb.register import open_registered

        return open_registered(store, entry)
    return open_dataset(data, options or ReadOptions(), classes)
