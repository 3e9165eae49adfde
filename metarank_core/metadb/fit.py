"""Fit a selector to a snapshot's history, once."""

from collections import defaultdict

from metarank_core.datasets import Dataset
from metarank_core.datasets.packs import pack_key
from metarank_core.datasets.reading import read_all
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.keys import dataset_key
from metarank_core.metadb.selectors import Fitted, Known, Measured, load_fitted, save_fitted, selector_key
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.starter import starter_catalogue
from metarank_core.metadb.store import Store
from metarank_core.recipe import Objective
from metarank_core.selection.history import History
from metarank_core.selection.history_arrays import history_arrays
from metarank_core.selection.planning.forecast import Forecaster
from metarank_core.selection.planning.studies import studies_of
from metarank_core.selection.selector import Selector
from metarank_core.settings import Settings

# With fewer datasets judged by the chosen objective, plain accuracies are the better guide.
MIN_DATASETS = 3


def fitted_selector(store: Store, snapshot: Snapshot, settings: Settings, without: str | None = None) -> Fitted:
    """The stored selector for this snapshot's results, fitted now if there is none.

    It knows nothing of the dataset with the key `without`, so that no choice on that dataset rests on its test split.
    """
    if without not in (*snapshot.catalogue.datasets, *(starter_catalogue().datasets if settings.starter else ())):
        without = None
    key = selector_key(snapshot, settings.objective, starter=settings.starter, without=without)
    if fitted := load_fitted(store, key):
        return fitted
    knowledge = Knowledge.of(store, snapshot, starter=settings.starter)
    if without:
        knowledge = knowledge.without(without)
    objective, history = _best_history(knowledge, settings.objective)
    signatures = dict(knowledge.tables["descriptions"][["dataset", "signature"]].to_numpy())
    selector = Selector.fit(history_arrays(history))
    fitted = Fitted(
        key=key,
        snapshot=snapshot.number,
        objective=objective,
        datasets=len(history.datasets),
        selector=selector,
        forecaster=Forecaster.fit(studies_of(knowledge.trials(), selector.fused).values()),
        measured={
            key: Measured(signatures.get(key, ""), knowledge.datasets[key].sizes, results)
            for key, results in knowledge.measured(settings.objective).items()
        },
    )
    save_fitted(store, fitted)
    return fitted


def history_of(store: Store, snapshot: Snapshot, settings: Settings) -> History:
    return Knowledge.of(store, snapshot, starter=settings.starter).history(settings.objective)


def known_results(fitted: Fitted, dataset: Dataset, signature: str, recipe: str) -> tuple[str | None, dict[str, Known]]:
    """The key of these very images and their results, by model. They are all read only if the history may have them."""
    sizes = {split: len(pictures) for split, pictures in dataset.splits.items()}
    likely = {
        key: known.results[recipe]
        for key, known in fitted.measured.items()
        if recipe in known.results and (known.signature == signature or known.sizes == sizes)
    }
    if not likely:
        return None, {}
    splits = defaultdict(list)
    for split, loaded, _ in read_all(dataset, unreadable=[]):
        splits[split].append((loaded.picture, loaded.digest))
    key = dataset_key({split: pack_key(each) for split, each in splits.items()})
    return key, dict(likely.get(key, {}))


def _best_history(knowledge: Knowledge, objective: Objective) -> tuple[Objective, History]:
    """A history of one objective, never a mixture. On the scale of skill, its gains serve the others."""
    history = knowledge.history(objective)
    if objective != "accuracy" and len(history.datasets) < MIN_DATASETS:
        plain = knowledge.history("accuracy")
        if len(plain.datasets) > len(history.datasets):
            return "accuracy", plain
    return objective, history
