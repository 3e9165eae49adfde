"""Stores that the first release wrote open, whole, in this one. The fixtures are never rewritten."""

import errno
import json
import shutil
from itertools import count
from pathlib import Path

import pytest

from metarank_core import recommend
from metarank_core.jobs.history import curate
from metarank_core.jobs.history.status import status
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.register import open_registered
from metarank_core.metadb.snapshots import all_snapshots, answering_snapshot, current_snapshot
from metarank_core.metadb.store import Store, StoreError
from metarank_core.metadb.tables import is_whole, read_results
from metarank_core.settings import load_settings


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format1.zip"), tmp_path)
    return Store(str(tmp_path))


def unpacked_release(folder):
    """As make_released_store.py left it."""
    shutil.unpack_archive(Path(__file__).with_name("released.zip"), folder)
    return Store(str(folder))


@pytest.fixture
def released(tmp_path):
    return unpacked_release(tmp_path)


def accuracies(store):
    history = history_of(store, current_snapshot(store), load_settings(starter=False))
    names = history.datasets["name"]
    return {
        name: sorted(rows["accuracy"].round(1))
        for name, rows in history.accuracies.groupby(history.accuracies["dataset"].map(names))
    }


def test_every_snapshot_result_and_picture_opens(old):
    snapshots = all_snapshots(old)
    assert [snapshot.reason for snapshot in snapshots] == [
        "register shapes",
        "refresh",
        "import past.csv",
        "remove cars",
    ]
    assert all(is_whole(old, snapshot) for snapshot in snapshots)
    assert len(read_results(old, list(old.list("results")))) == 7
    assert status(old).pairs_done == 2
    with open_registered(old, snapshots[-1].catalogue.find("shapes")) as dataset:
        assert [len([*map(dataset.read, pictures)]) for pictures in dataset.splits.values()] == [8, 4]


@pytest.mark.slow
def test_its_history_answers_and_can_be_changed(old, tiny_zoo):
    assert accuracies(old) == {"pets": [88.0, 93.1], "shapes": [75.0, 100.0]}
    assert recommend("shapes", tiny_zoo, store=old.url, starter=False).best.history == 1
    curate.rollback(old, 3)
    assert accuracies(old)["cars"] == [61.0, 70.5]


def test_a_store_with_every_kind_of_change_opens_whole_and_unchanged(released):
    before = released.list("")
    assert all(is_whole(released, snapshot) for snapshot in all_snapshots(released))
    assert read_results(released, list(released.list("results"))).keys() == released.list("results").keys()
    assert {name: len(values) for name, values in accuracies(released).items()} == {
        "first": 4,
        "pets": 2,
        "verified": 1,
    }
    state = status(released)
    assert (state.pairs_done, state.pairs_withdrawn, state.pinned) == (3, 2, 3)
    assert answering_snapshot(released).catalogue.names() == ["first"]
    assert released.list("") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [{}, {"recipe": "flipped", "recipes": {"flipped": {"flip": True}}, "only": ["first"]}]
)
def test_its_next_refresh_repeats_no_fine_tuning(released, tiny_zoo, recipe):
    only = recipe.pop("only", [])
    settings = load_settings(store=released.url, models=tiny_zoo, steps=1, **recipe)
    assert [work.title for work in plan_refresh(released, settings, datasets=only).work if work.trainings] == []
    longer = plan_refresh(released, settings.model_copy(update={"steps": 2}))
    assert sum(len(work.trainings) for work in longer.work) == 4


def test_only_a_change_to_the_history_migrates_it(released):
    released.write("cache/answers/key.json", b"{}")
    assert json.loads(released.read("format.json")) == {"format": 1}
    curate.pin(released, None)
    assert json.loads(released.read("format.json")) == {"format": 2}


def test_a_store_that_may_only_be_read_goes_without_caches(released, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("metarank_core.metadb.store._fill", refuse)
    released.write("cache/answers/key.json", b"{}")
    assert accuracies(released)["pets"] == [88.0, 93.1]
    with pytest.raises(StoreError, match="Read-only"):
        curate.pin(released, None)


@pytest.mark.slow
def test_a_migration_that_is_interrupted_at_any_write_loses_nothing(tmp_path, monkeypatch):
    whole, put = accuracies(unpacked_release(tmp_path / "whole")), Store._put
    rest = {name: values for name, values in whole.items() if name != "pets"}
    for allowed in count():
        store, writes = unpacked_release(tmp_path / str(allowed)), iter(range(allowed))

        def put_until_interrupted(*arguments, writes=writes, **options):
            next(writes)
            put(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "_put", put_until_interrupted)
            try:
                curate.remove(store, "pets")
                break
            except StopIteration:
                pass
        store = Store(store.url)
        assert store.format == (2 if allowed else 1)
        if "pets" in status(store).names:
            assert accuracies(store) == whole
            curate.remove(store, "pets")
        assert accuracies(store) == rest
    assert allowed > 3
