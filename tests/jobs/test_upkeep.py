import shutil
from datetime import timedelta
from importlib.metadata import version

import pandas as pd
import pytest
from PIL import Image

from metarank_core import InputError, recommend
from metarank_core.jobs.history import curate
from metarank_core.jobs.history.clean import clean
from metarank_core.jobs.history.record import record_result
from metarank_core.jobs.history.status import status
from metarank_core.jobs.refresh.estimate import estimate
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.jobs.refresh.worker import Worker
from metarank_core.metadb.commits import gather
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings
from metarank_core.zoo.resolve import resolve_models
from tests.support import write_shapes

pytestmark = pytest.mark.slow


class Team:
    def __init__(self, folder, zoo):
        self.folder, self.store = folder, Store(str(folder / "store"))
        self.settings = load_settings(store=self.store.url, models=zoo, steps=1, starter=False)

    def refresh(self, force=False, datasets=(), **changes):
        plan, worker = plan_refresh(self.store, self.settings.model_copy(update=changes), force, datasets), Worker()
        assert [report.failure for report in map(worker.do, plan.work)] == [None] * len(plan.work)
        gather(self.store)
        return plan

    def history(self):
        return history_of(self.store, current_snapshot(self.store), self.settings)

    def names(self):
        return sorted(self.history().datasets["name"])


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_zoo):
    """Snapshot 2 has results for `first`, and snapshot 4 for `second` as well."""
    team = Team(tmp_path_factory.mktemp("team"), tiny_zoo)
    for seed, name in enumerate(("first", "second")):
        register(team.store, write_shapes(team.folder / name, train=6, seed=seed))
        team.refresh()
    return team.folder


@pytest.fixture
def team(built, tmp_path, tiny_zoo):
    return Team(shutil.copytree(built, tmp_path / "team"), tiny_zoo)


def test_a_snapshot_is_parquet_that_pandas_reads(team):
    tables = {
        name: pd.read_parquet(team.store.url_of(path)) for name, path in current_snapshot(team.store).tables.items()
    }
    assert (
        sorted(tables["accuracies"].merge(tables["datasets"], on="dataset")["name"]) == ["first"] * 2 + ["second"] * 2
    )
    assert {"logme", "ncti", "probe"} <= set(tables["utilities"]["metric"])
    state = status(team.store)
    assert (state.datasets, state.pairs_done, state.pairs_failed, state.snapshot) == (2, 4, 0, 4)


def test_a_copy_is_the_same_dataset_and_a_version_is_of_its_family(team):
    copy = register(team.store, shutil.make_archive(team.folder / "copy", "tar", team.folder / "first"))
    assert (copy.name, copy.new, copy.snapshot) == ("first", False, 4)

    for picture in sorted((team.folder / "first").rglob("*.png")):
        Image.open(picture).save(picture.with_suffix(".jpg"), quality=95)
        picture.unlink()
    register(team.store, team.folder / "first", "re-encoded")
    team.refresh()
    families = team.history().datasets.set_index("name")["family"]
    assert families["first"] == families["re-encoded"] != families["second"]


def test_a_new_test_split_is_fine_tuned_again_but_not_scored_again(team):
    cached = team.store.list("cache")
    # This leaves too few test pictures to measure a frozen model on, which would cache their features.
    for path in team.folder.glob("first/test/*/000.png"):
        path.unlink()
    register(team.store, team.folder / "first")
    assert {work.dataset.name for work in team.refresh().work} == {"first"}
    assert team.store.list("cache") == cached
    assert status(team.store).datasets == 2


def test_a_rollback_outlasts_a_refresh_and_can_be_undone(team):
    curate.rollback(team.store, 3)
    assert team.refresh().work == []
    assert (team.names(), status(team.store).pairs_done) == (["first"], 2)
    curate.rollback(team.store, 4)
    assert team.refresh().work == []
    assert team.names() == ["first", "second"]
    with pytest.raises(InputError, match="no snapshot 99"):
        curate.rollback(team.store, 99)


def test_a_removal_outlasts_a_refresh_and_registering_again_reuses_the_results(team):
    with pytest.raises(InputError, match="Did you mean first"):
        curate.remove(team.store, "frist")
    curate.remove(team.store, "first")
    assert team.refresh().work == []
    assert team.names() == ["second"]
    register(team.store, team.folder / "first")
    assert team.refresh().work == []
    assert team.names() == ["first", "second"]


def test_each_result_says_what_measured_it(team):
    results = pd.read_parquet(team.store.url_of(current_snapshot(team.store).tables["results"]))
    assert results["program"].str.startswith("MetaRank").all() and results["device"].notna().all()
    assert results["libraries"].str.contains(f"timm {version('timm')}", regex=False).all()
    assert set(results[results["result"].str.contains("accuracy")]["arithmetic"]) <= {"float32", "bfloat16"}


def test_a_forced_refresh_computes_the_chosen_pairs_from_the_pictures_and_overwrites_no_result(team):
    results, cached, rows = team.store.list("results"), team.store.list("cache/features"), team.history().accuracies
    assert {work.dataset.name for work in team.refresh(force=True, datasets=["first"]).work} == {"first"}
    assert len(team.store.list("results")) == len(results) + 5
    assert team.store.list("results").items() >= results.items()
    assert len(team.store.list("cache/features").items() - cached.items()) == len(cached) // 2
    assert len(set(team.history().accuracies["seconds"]) - set(rows["seconds"])) == 2
    assert (len(team.history().accuracies), team.refresh().work) == (4, [])


def test_a_run_of_the_users_own_joins_the_history_of_its_pictures(team):
    spec = resolve_models(team.settings.models)[1]
    for data, accuracy in (("first", 70), (team.folder / "first", 81.5)):
        record_result(data, spec, accuracy, store=team.store.url)
    record_result(write_shapes(team.folder / "third", train=4, seed=2), spec, 60, store=team.store.url)
    history = team.history()
    own = history.accuracies.query("recipe == 'own'")
    assert dict(zip(own["dataset"].map(history.datasets["name"]), own["accuracy"], strict=True)) == {
        "first": 81.5,
        "third": 60,
    }
    assert set(own["model"]) == {spec.identity} and history.scores["dataset"].nunique() == 3
    with pytest.raises(InputError, match="in percent"):
        record_result("first", spec, 0.815, store=team.store.url)


def test_a_pin_decides_which_history_answers(team):
    def ask(**options):
        result = recommend(
            "second", team.settings.models, store=team.store.url, starter=False, steps=team.settings.steps, **options
        )
        return result.snapshot, result.best.history, result.best.measured

    assert ask() == (4, 2, True)
    assert ask(snapshot=2) == (2, 1, False)
    curate.pin(team.store, 2)
    assert ask() == (2, 1, False)
    curate.pin(team.store, None)
    assert ask() == (6, 2, True)


def test_cleaning_deletes_only_old_objects_of_ours_that_nothing_needs(team):
    features, now = team.store.list("cache/features"), timedelta(0)
    team.store.write("cache/features/notes.txt", b"someone else's")
    curate.remove(team.store, "first")
    assert clean(team.store).objects == 0
    assert clean(team.store, older_than=now, dry_run=True).objects == clean(team.store, older_than=now).objects > 0
    assert len(team.store.list("cache/features")) == len(features) // 2 + 1
    assert len(team.store.list("pictures")) == 4

    clean(team.store, older_than=now, pictures=True)
    assert len(team.store.list("pictures")) == 2
    curate.rollback(team.store, 4)
    assert team.names() == ["first", "second"]


def test_a_dry_run_estimates_from_past_runs_and_writes_nothing(team):
    before = team.store.list("")
    short, long = (
        estimate(team.store, plan_refresh(team.store, team.settings.model_copy(update={"steps": steps})))
        for steps in (100, 200)
    )
    assert [each.needs for each in short] == [["accuracy"]] * 4
    assert [each.seconds for each in long] == pytest.approx([2 * each.seconds for each in short], abs=0.2)
    assert all(each.seconds > 0 for each in short)
    assert team.store.list("") == before


def test_data_that_cannot_be_registered_changes_nothing(store, tmp_path):
    data = write_shapes(tmp_path / "data")
    for picture in (data / "test").rglob("*.png"):
        picture.write_bytes(b"")
    with pytest.raises(InputError, match="unreadable"):
        register(store, data)
    assert store.read("format.json") is None
