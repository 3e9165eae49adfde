"""What a history holds after each kind of change. The results are made up, so no network runs."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from datetime import timedelta

import pytest

from metarank_core import InputError, ReadOptions
from metarank_core.files import scratch_folder
from metarank_core.jobs.history import curate
from metarank_core.jobs.history.clean import clean
from metarank_core.jobs.history.status import status
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.jobs.refresh.work import report_on
from metarank_core.metadb.checksummed import read_result, write_record, write_result
from metarank_core.metadb.commits import contribute, gather
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.history import families
from metarank_core.metadb.keys import snapshot_paths
from metarank_core.metadb.records import Accuracy, Description, Scores
from metarank_core.metadb.register import open_registered, register
from metarank_core.metadb.snapshots import DatasetEntry, all_snapshots, current_snapshot, read_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metrics.registry import builtin_metrics
from metarank_core.settings import downloads_folder, load_settings
from metarank_core.zoo.resolve import default_zoo
from tests.support import write_shapes

MODEL = default_zoo()["resnet18.a1_in1k"]
HASTY = MODEL.model_copy(update={"learning_rates": (0.1,)})


def plan(store, model=MODEL, **choice):
    return plan_refresh(store, load_settings(store=store.url).model_copy(update={"models": (model,)}), **choice)


def made_up(kind, work, accuracy):
    key = work.dataset.key
    if kind == "description":
        return Description(dataset=key, signature=key, fingerprints=(), blocks=(), meta_features={})
    if kind == "scores":
        return Scores(dataset=key, model=work.model, by_sample={64: {"logme": 1}})
    outcome = {"learning_rate": 0.1, "validation": {0.1: accuracy}, "test_size": 100, "seconds": 1}
    return Accuracy(dataset=key, model=work.model, training=work.trainings[0], accuracy=accuracy, **outcome)


def refresh(store, accuracy, model=MODEL, **choice):
    for work in plan(store, model, **choice).work:
        for kind, path in work.paths.items():
            write_result(store, path, made_up(kind, work, accuracy))
    return gather(store)


def history(store, snapshot=None):
    return history_of(store, snapshot or current_snapshot(store), load_settings(starter=False))


def by_recipe(store, snapshot=None):
    return history(store, snapshot).accuracies.set_index("recipe")["accuracy"].to_dict()


def small(folder, seed=0):
    return write_shapes(folder, train=4, test=2, seed=seed)


@pytest.fixture
def data(store, tmp_path):
    register(store, folder := small(tmp_path / "a" / "data"))
    return folder


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_at_other_learning_rates_has_a_name_of_its_own(store, data, order):
    for accuracy, model in [(92, MODEL), (51, HASTY)][::order]:
        refresh(store, accuracy, model)
    assert plan(store).work == []
    assert by_recipe(store) == {"default": 92, "default (rates 0.1)": 51}


def test_scores_of_another_version_of_a_metric_stay_out_of_the_history(store, data):
    (entry,) = refresh(store, 92).catalogue.active()
    versions = {"logme": builtin_metrics()["logme"].version + 1}
    other = Scores(dataset=entry.key, model=MODEL, by_sample={64: {"logme": 5}}, versions=versions)
    contribute(store, "another version", [], {f"results/{entry.key}/{MODEL.key}/scores-other.json": other})
    assert history(store).scores["score"].tolist() == [1]


def test_frozen_figures_are_of_the_objective_and_the_automatic_view(store, data):
    (entry,) = refresh(store, 92).catalogue.active()
    for view, value in (("auto", 80), ("crop", 70)):
        figures = {"accuracy:low": value, "balanced_accuracy:low": 50}
        scores = Scores(dataset=entry.key, model=MODEL, by_sample={}, frozen=figures, view=view)
        contribute(store, view, [], {f"results/{entry.key}/{MODEL.key}/scores-{view}.json": scores})
    assert history(store).frozen[["figure", "value"]].values.tolist() == [["low", 80]]


def test_groups_are_kept_and_make_another_dataset(store, data):
    plain = current_snapshot(store).catalogue.find("data").key
    assert register(store, data, "grouped", ReadOptions(group_by=r"(\w+/\w+/\d+)")).key != plain
    with open_registered(store, current_snapshot(store).catalogue.find("grouped")) as dataset:
        assert all(picture.group for picture in dataset.splits["train"])


def test_a_forced_refresh_replaces_a_bad_result_and_can_be_rolled_back(store, data):
    first = refresh(store, 92)
    refresh(store, 60, force=True)
    assert (by_recipe(store), plan(store).work, status(store).pairs_done) == ({"default": 60}, [], 1)
    curate.rollback(store, first.number)
    assert by_recipe(store, gather(store)) == {"default": 92}
    assert (plan(store).reused, status(store).pairs_withdrawn) == (1, 0)


def test_status_and_refresh_agree_on_what_is_done(store, data):
    def counts():
        planned, state = plan(store), status(store)
        assert (planned.reused, planned.withdrawn) == (state.pairs_done, state.pairs_withdrawn)
        return planned.reused, planned.withdrawn

    assert counts() == (0, 0)
    refresh(store, 10)
    assert counts() == (1, 0)
    curate.rollback(store, 1)
    assert counts() == (0, 1)
    refresh(store, 92, force=True)
    curate.remove(store, "data")
    assert counts() == (0, 0)
    register(store, data)
    assert counts() == (1, 0)
    assert by_recipe(store, gather(store)) == {"default": 92}


def test_a_refresh_can_be_limited_to_some_datasets(store, data, tmp_path):
    register(store, small(tmp_path / "other", seed=1))
    assert {work.dataset.name for work in plan(store, force=True, datasets=["other"]).work} == {"other"}
    with pytest.raises(InputError, match=r"no registered dataset named 'othre'\. Did you mean other"):
        plan(store, datasets=["othre"])


def test_a_pair_that_keeps_failing_waits_longer_each_time(store, data):
    work = plan(store).work[-1]

    def postponed_after(*days_ago, reason="It did not finish."):
        for days in days_ago:
            for _ in ("by the worker", "by the flow"):
                report_on(work.model_copy(update={"planned": work.planned - timedelta(days)}), reason, store)
        return plan(store).postponed

    assert postponed_after(9, 8, 1.5) == 0
    assert postponed_after(1.4) == 1
    assert [each.model for each in plan(store).work] == [None]
    assert status(store).pairs_failed == 1
    assert plan(store, datasets=["data"]).postponed == 0
    more_time = load_settings(store=store.url, pair_seconds=1e6, models=MODEL.name)
    assert plan_refresh(store, more_time).postponed == 0
    assert postponed_after(0.3, 0.2, reason="Another cause.") == 0
    assert postponed_after(0.1, reason="Another cause.") == 1


def test_a_killed_registration_leaves_nothing_after_the_next(store, data, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    killed = (
        "import os, sys; from metarank_core.metadb.register import register, Store;"
        "Store.exists = lambda *_: os.kill(os.getpid(), 9); register(Store(sys.argv[1]), sys.argv[2])"
    )
    ended = subprocess.run([sys.executable, "-c", killed, store.url, data], env=os.environ | {"TMPDIR": str(temporary)})
    assert ended.returncode == -signal.SIGKILL and list(temporary.glob("*/train"))
    store.write("pictures/.abandoned.partial", b"half")
    grow_old(store)
    with scratch_folder() as in_use:
        register(store, data)
        assert list(temporary.glob("*/")) == [in_use]
    assert (list(temporary.iterdir()), len(store.list("pictures"))) == ([], 2)


def test_a_result_that_is_contributed_again_is_stored_beside_the_first(store, data):
    work = plan(store).work[-1]
    path = work.paths["accuracy"]
    for accuracy in (92, 80):
        contribute(store, "verify", [work.dataset], {path: made_up("accuracy", work, accuracy)})
    assert (read_result(store, path).accuracy, by_recipe(store)) == (92, {"default": 80})


def test_other_file_names_leave_the_stored_pictures_alone_and_damage_is_mended(store, data):
    packs = {path: store.read(path) for path in store.list("pictures")}
    for picture in list(data.rglob("*.png")):
        picture.rename(picture.with_stem(f"photo{9 - int(picture.stem)}"))
    assert not register(store, data).new
    assert {path: store.read(path) for path in store.list("pictures")} == packs
    for path, pack in packs.items():
        store.write(path, b"x" + pack[1:])
    register(store, data)
    with open_registered(store, current_snapshot(store).catalogue.find("data")) as dataset:
        assert [len([*map(dataset.read, pictures)]) for pictures in dataset.splits.values()] == [12, 6]


def test_a_replacement_is_said(store, data, tmp_path):
    first = current_snapshot(store).catalogue.find("data").key
    second = register(store, small(tmp_path / "b" / "data", seed=1))
    assert second.replaced == first
    assert "replace others under the name data" in second.warnings[-1]
    assert register(store, tmp_path / "b" / "data").replaced is None


def test_no_name_is_lost(store, data, tmp_path):
    def keys():
        catalogue = current_snapshot(store).catalogue
        return {name: catalogue.find(name).key for name in status(store).names}

    first = register(store, data, "second").key
    assert (keys(), status(store).datasets) == ({"data": first, "second": first}, 1)
    other = register(store, small(tmp_path / "b" / "data", seed=1)).key
    assert keys() == {"data": other, "second": first}
    register(store, data, "third")
    curate.remove(store, "second")
    assert keys() == {"data": other, "third": first}


def test_content_decides_what_is_related():
    def entry(key, name, origin="own", **splits):
        return DatasetEntry(key=key, name=name, origin=origin, splits=splits)

    entries = [
        entry("shipped", "birds", "starter", train="a"),
        entry("mine", "birds", train="b"),
        entry("imported", "Birds", "imported"),
        entry("copy", "finches", train="c"),
        entry("retested", "again", train="b", test="d"),
    ]
    family = families(entries, {"shipped": range(100), "mine": range(100, 200), "copy": range(150, 250)})
    assert {key for key in family if family[key] == family["mine"]} == family.keys() - {"shipped"}


def grow_old(store, days=30):
    for snapshot in all_snapshots(store):
        earlier = snapshot.model_copy(update={"created": snapshot.created - timedelta(days)})
        write_record(store, snapshot_paths(snapshot.number)[0], earlier)
    for path in store.list(""):
        os.utime(store.url_of(path), (time.time() - days * 86_400,) * 2)


def test_the_age_of_pictures_counts_from_their_removal(store, data):
    grow_old(store)
    curate.remove(store, "data")
    assert clean(store, pictures=True).objects == 0
    grow_old(store)
    assert clean(store, pictures=True).objects == 2
    assert store.list("pictures") == {}


def test_old_tables_and_weights_are_cleaned_and_their_snapshots_still_answer(store, data):
    first = refresh(store, 92)
    refresh(store, 60, force=True)
    store.write(f"weights/{'0' * 32}", b"private")
    grow_old(store)
    clean(store)
    assert not store.exists(first.tables["accuracies"])
    assert by_recipe(store, read_snapshot(store, first.number)) == {"default": 92}
    assert clean(store, weights=True).objects == 1
    curate.rollback(store, first.number)
    assert by_recipe(store, gather(store)) == {"default": 92}


def test_downloads_that_are_no_longer_needed_are_cleaned(tmp_path, monkeypatch):
    monkeypatch.setenv("METARANK_CACHE", str(tmp_path / "cache"))
    remote = Store(f"memory://{tmp_path.name}")
    for seed, name in enumerate(("kept", "removed")):
        register(remote, small(tmp_path / name, seed))
        open_registered(remote, current_snapshot(remote).catalogue.find(name)).close()
    curate.remove(remote, "removed")
    clean(remote, older_than=timedelta(0))
    assert len(list(downloads_folder().rglob("*.pack"))) == 2
