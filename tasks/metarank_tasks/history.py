"""Tasks that run in the flow's own process: they gather and learn."""

from metarank_core.errors import InputError
from metarank_core.metadb.commits import gather
from metarank_core.metadb.fit import fitted_selector, history_of
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.selection.backtest.folds import backtest
from metarank_core.selection.backtest.results import Backtest
from metarank_core.settings import Settings
from metarank_tasks.reporting import plain_task

gather_snapshot = plain_task(name="gather a snapshot")(gather)
fit_selector = plain_task(name="fit the selector")(fitted_selector)


@plain_task(name="back-test")
def quick_backtest(store: Store, snapshot: Snapshot, settings: Settings) -> Backtest | str:
    """The back-test, or why this history is too short for one."""
    history = history_of(store, snapshot, settings)
    try:
        return backtest(history, quick=True)
    except InputError as error:
        return str(error)
