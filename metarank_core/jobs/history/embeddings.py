"""Task embeddings for the full back-test."""

from dataclasses import replace

import pandas as pd

from metarank_core.features.pool import ExtractorPool
from metarank_core.metadb.register import open_registered
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.ranking.scoring import Scorer
from metarank_core.selection.history import History
from metarank_core.settings import Settings


def with_task_embeddings(store: Store, snapshot: Snapshot, history: History, settings: Settings) -> History:
    """With Task2Vec for the registered datasets, which only the full back-test compares."""
    extractors, embeddings = ExtractorPool(settings.precision, settings.device), {}
    for entry in (entry for entry in snapshot.catalogue.active() if entry.key in history.datasets.index):
        with open_registered(store, entry) as dataset:
            embeddings[entry.key] = Scorer(store, dataset, extractors).task_embedding()
    return replace(
        history, meta_features=pd.DataFrame.from_dict(embeddings, "index").combine_first(history.meta_features)
    )
