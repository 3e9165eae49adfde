import dataclasses

import numpy as np

from metarank_core.jobs.refresh.work import MetricReference, Work
from metarank_core.metadb.history import Knowledge, starter_history
from metarank_core.metadb.selectors import Fitted, Known, Measured, load_fitted, save_fitted
from metarank_core.metrics.registry import builtin_metrics
from metarank_core.recipe import Recipe, Training
from metarank_core.selection.history_arrays import history_arrays
from metarank_core.selection.planning.forecast import Forecaster
from metarank_core.selection.selector import Selector
from metarank_core.zoo.resolve import default_zoo


def test_the_starter_is_complete():
    history = starter_history()
    assert history.datasets["family"].nunique() == 22
    assert len(history.accuracies) == len(starter_history("balanced_accuracy").accuracies) == 22 * 9
    assert history.meta_features.notna().all(axis=None)
    assert history.scores.groupby("sample")["dataset"].nunique().to_dict() == {64: 22, 128: 22}
    assert history.frozen["dataset"].nunique() == 22


def test_the_starter_was_made_by_todays_metrics_models_and_recipe():
    """If this fails, run scripts/build_starter.py."""
    starter = Knowledge.starter()
    metrics = tuple(map(MetricReference.to, builtin_metrics().values()))
    wanted = set()
    for entry in map(starter.datasets.get, set(starter.tables["accuracies"]["dataset"])):
        training = Training.of("default", Recipe(), "accuracy", entry.sizes["train"])
        work = Work(store="", outage_seconds=0, precision="auto", dataset=entry, metrics=metrics, trainings=(training,))
        for model in (None, *default_zoo().values()):
            wanted.update(work.model_copy(update={"model": model}).paths.values())
    assert wanted <= set(starter.tables["results"]["result"])


def test_the_starter_says_which_program_measured_its_accuracies():
    results = Knowledge.starter().tables["results"]
    is_accuracy = results["result"].str.contains("/accuracy-")
    assert set(results.loc[is_accuracy, "program"]) == {"the suite's own training script"}
    assert results.loc[~is_accuracy, "program"].str.startswith("MetaRank").all()


def test_a_fitted_selector_is_stored_whole(store):
    fitted = Fitted(
        "key",
        3,
        "accuracy",
        22,
        Selector.fit(history_arrays(starter_history())),
        Forecaster(np.ones(2), np.eye(2), {"model": (0.1, 0.2)}),
        {"key": Measured("", {}, {"default": {"model": Known(91.5, None)}})},
    )
    save_fitted(store, fitted)
    np.testing.assert_equal(dataclasses.asdict(load_fitted(store, "key")), dataclasses.asdict(fitted))
