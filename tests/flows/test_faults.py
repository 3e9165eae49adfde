"""After any fault, finished results remain, snapshots are whole, and a second run ends as an undisturbed one."""

import random
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

from metarank_core.jobs.history.status import status
from metarank_core.metadb.commits import gather, gathered_results
from metarank_core.metadb.keys import FEATURES, SCORES, pack_path
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import all_snapshots, current_snapshot
from metarank_core.metadb.store import Store, StoreError
from metarank_core.metadb.tables import is_whole
from metarank_core.metrics import register_metric, unregister_metric
from metarank_core.settings import Settings, load_settings
from metarank_flows.launch import run_refresh
from metarank_tasks.child import ABANDONED_SECONDS
from tests.flows import forked
from tests.flows.support import finished, is_gone, separate_cluster, snapshots_are_whole, tables
from tests.flows.user_metrics import moody
from tests.support import TINY_ZOO, wait_until, write_shapes

# `moody` picks on resnet with two classes, which is the first of the pairs that are left to do.
DATASETS = {"a-two": ("disc", "square"), "b-three": ("disc", "square", "stripes")}
KILLS = 6
WRITERS = 4

pytestmark = pytest.mark.slow


@dataclass
class Undisturbed:
    settings: Settings
    # Stores: with mobilenet's pairs done, and with all.
    half_done: Path
    done: Path
    data: dict[str, Path]


@pytest.fixture(scope="module")
def undisturbed(running_server, cluster, tiny_zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / "mobilenet.toml").write_text(TINY_ZOO[: TINY_ZOO.rindex("[[models]]")])
    recipes = {"small": {"steps": 2, "batch_size": 4, "learning_rates": [1e-3]}}
    settings = load_settings(
        store=str(folder / "done"), models=tiny_zoo, recipe="small", recipes=recipes, scheduler=cluster.address
    )
    data = {name: write_shapes(folder / name, classes, train=6, test=4) for name, classes in DATASETS.items()}
    for path in data.values():
        register(Store(settings.store), path)
    register_metric(moody)
    with running_server.configured():
        assert run_refresh(settings.model_copy(update={"models": (str(folder / "mobilenet.toml"),)})).computed == 2
        shutil.copytree(folder / "done", folder / "half")
        assert run_refresh(settings).computed == 2
    yield Undisturbed(settings, folder / "half", folder / "done", data)
    unregister_metric("moody")


class Trial:
    """A store with two pairs left to do."""

    def __init__(self, undisturbed, url, mood_file):
        self.store, self.undisturbed, self._mood_file = Store(url), undisturbed, mood_file
        self.settings = undisturbed.settings.model_copy(update={"store": url})
        for file in undisturbed.half_done.rglob("*.*"):
            self.store.upload(file, file.relative_to(undisturbed.half_done).as_posix())
        self.kept, self._damaged = finished(self.store), False

    def refresh(self, mood="", progress=lambda *_: None, **changes):
        self._mood_file.write_text(mood)
        try:
            return run_refresh(self.settings.model_copy(update=changes), progress)
        finally:
            self._mood_file.write_text("")

    def add_remaining_results(self):
        """As a run leaves them that ends just before its snapshot."""
        paths = finished(Store(str(self.undisturbed.done))).keys() - self.kept.keys()
        for path in paths:
            self.store.upload(self.undisturbed.done / path, path)
        return paths

    def damage(self, path):
        data = self.store.read(path)
        middle = len(data) // 2
        self.store.write(path, data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        self.kept.pop(path, None)
        self._damaged = True

    def recover(self):
        """Runs again, checks all the promises, and gives the number of pairs that it computed."""
        before = finished(self.store)
        assert {path: before.get(path) for path in self.kept} == self.kept
        assert self._damaged or snapshots_are_whole(self.store)
        summary = self.refresh()
        after = finished(self.store)
        assert {path: after[path] for path in before} == before
        assert (summary.failures, status(self.store).failures) == ([], [])
        assert tables(self.store) == tables(Store(str(self.undisturbed.done)))
        assert is_whole(self.store, current_snapshot(self.store))
        return summary.computed


@pytest.fixture
def trial(undisturbed, server, cluster, mood_file, tmp_path):
    cluster.wait_for_workers()
    return Trial(undisturbed, str(tmp_path / "store"), mood_file)


def assert_fails_alone(trial, summary, cause):
    [failure] = summary.failures
    assert (failure.model, failure.dataset, summary.computed + summary.reused) == ("resnet", "a-two", 3)
    assert cause in failure.reason
    assert status(trial.store).failures == [failure]
    assert gathered_results(trial.store, current_snapshot(trial.store)) == finished(trial.store).keys()


def test_the_flow_is_killed_at_seeded_points(trial, mood_file, tmp_path):
    trace = tmp_path / "trace"
    assert forked.exit_status(forked.start(forked.refresh_until, trial.settings, trace, None)) == 0
    steps = trace.read_text().split()
    # Always while units are in flight, and on both sides of the write that commits. The others by chance.
    points = {steps.index("submit"), steps.index("claim"), steps.index("claim") + 1}
    others = sorted(set(range(steps.index("progress"), len(steps))) - points)
    points |= set(random.Random(0).sample(others, KILLS - len(points)))
    committed = set()
    for point in sorted(points):
        killed = Trial(trial.undisturbed, str(tmp_path / str(point)), mood_file)
        status = forked.exit_status(forked.start(forked.refresh_until, killed.settings, trace, point))
        assert status == -signal.SIGKILL, f"at step {point}"
        committed.add(current_snapshot(killed.store).number == current_snapshot(trial.store).number)
        killed.recover()
    assert committed == {False, True}


def test_ctrl_c_keeps_finished_work_in_a_snapshot(trial, request):
    # A job that a shell starts in the background inherits an ignored SIGINT.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def interrupt(stage, done, total):
        if done == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trial.refresh(progress=interrupt)
    assert len(gathered_results(trial.store, current_snapshot(trial.store))) >= len(trial.kept) + 2
    assert trial.recover() <= 1


def test_a_long_refresh_commits_on_the_way(trial, monkeypatch):
    monkeypatch.setattr("metarank_flows.refresh.SNAPSHOT_SECONDS", 0)
    seen = []
    trial.refresh(progress=lambda *_: seen.append(current_snapshot(trial.store).number))
    assert seen[2] > seen[0]
    assert trial.recover() == 0


def test_the_s3_server_is_down_for_a_while(trial, s3_server, s3_url, mood_file):
    trial, restart = Trial(trial.undisturbed, s3_url, mood_file), threading.Timer(4, s3_server.start)

    def stop_the_server(stage, done, total):
        if done == 0:
            s3_server.stop()
            restart.start()

    summary = trial.refresh(progress=stop_the_server)
    restart.join()
    assert (summary.computed, summary.failures) == (2, [])
    assert trial.recover() == 0


def test_an_outage_beyond_the_patience_ends_the_refresh(trial, s3_server, s3_url, mood_file):
    trial = Trial(trial.undisturbed, s3_url, mood_file)
    try:
        with pytest.raises(StoreError, match="cannot be used"):
            trial.refresh(progress=lambda stage, done, total: done == 2 and s3_server.stop(), outage_seconds=0)
    finally:
        s3_server.stop()
        s3_server.start()
    assert trial.recover() == 0


def test_the_disk_is_full(trial, cluster):
    try:
        summary = trial.refresh("fill_disk")
    finally:
        for process in [process for nanny in cluster.nannies for process in nanny.children(recursive=True)]:
            process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert_fails_alone(trial, summary, "File too large")
    assert not list(Path(trial.store.url).rglob("*.partial"))
    assert trial.recover() == 1


def test_the_disk_is_full_at_the_commit(trial):
    trial.add_remaining_results()
    before, answer = current_snapshot(trial.store), forked.forks.Queue()
    assert forked.exit_status(forked.start(forked.gather_on_a_full_disk, trial.store.url, answer)) == 0
    assert "File too large" in answer.get(timeout=60)
    assert current_snapshot(trial.store) == before
    assert trial.recover() == 0


def test_a_damaged_result_is_computed_again(trial):
    trial.damage(min(trial.add_remaining_results()))
    assert trial.recover() == 1


@pytest.mark.parametrize("names", ["results", "scores utilities", None])
def test_damaged_tables_are_made_again(trial, names):
    trial.add_remaining_results()
    paths = gather(trial.store).tables
    for name in names.split() if names else paths:
        trial.damage(paths[name])
    assert trial.recover() == 0


@pytest.mark.parametrize(("kind", "table", "gathered"), [("accuracy", "accuracies", False), ("scores", "scores", True)])
def test_a_result_that_is_lost_from_its_table_too_is_computed_again(trial, kind, table, gathered):
    trial.add_remaining_results()
    trial.damage(gather(trial.store).tables[table])
    trial.damage(next(path for path, (result, _) in trial.kept.items() if result.kind == kind))
    if gathered:
        gather(trial.store)
    assert trial.recover() == 1


@pytest.mark.parametrize("copies", [["json"], ["json", "spare.json"]])
def test_a_damaged_snapshot_is_passed_over(trial, copies):
    trial.add_remaining_results()
    latest = gather(trial.store)
    for copy in copies:
        trial.damage(f"snapshots/{latest.number:08d}.{copy}")
    assert current_snapshot(trial.store).number == latest.number - (len(copies) - 1)
    assert trial.recover() == 0


def test_damaged_cached_features_and_scores_are_made_again(trial):
    shutil.copytree(trial.undisturbed.done / "cache", Path(trial.store.url, "cache"), dirs_exist_ok=True)
    damaged = [*trial.store.list(FEATURES), *trial.store.list(SCORES)]
    for path in damaged:
        trial.damage(path)
    assert damaged and trial.recover() == 2


def test_a_damaged_pack_fails_its_pairs_until_it_is_registered_again(trial, s3_url, mood_file, cluster_folder):
    trial = Trial(trial.undisturbed, s3_url, mood_file)
    for download in cluster_folder.glob("*/cache/downloads/pictures/*"):
        download.unlink()
    trial.damage(pack_path(current_snapshot(trial.store).catalogue.find("a-two").splits["train"]))
    assert_fails_alone(trial, trial.refresh(), "Register it again")
    register(trial.store, trial.undisturbed.data["a-two"])
    assert trial.recover() == 1


def stalled_process(mood_file):
    wait_until(lambda: mood_file.read_text().startswith("stalled "), "the unit to stall")
    return psutil.Process(int(mood_file.read_text().split()[1]))


def test_a_worker_is_killed_during_fine_tuning(trial, server, mood_file):
    def kill_the_worker():
        child = stalled_process(mood_file)
        try:
            server.wait_for_task_runs(server.last_run(), {("resnet on a-two", "Running")})
            trial.kept = finished(trial.store)
        finally:
            child.parent().kill()
        return child

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_the_worker)
        summary = trial.refresh("stall_while_fine_tuning")
    assert (summary.computed, summary.failures) == (2, [])
    wait_until(lambda: is_gone(killing.result()), "the child to die with its worker")
    server.wait_for_task_runs(server.last_run(), {("resnet on a-two", "Completed")})
    assert trial.recover() == 0


def test_a_worker_drops_the_unit_of_a_flow_that_was_killed(trial, cluster, mood_file, tmp_path):
    def set_patience(seconds):
        import metarank_tasks.child

        metarank_tasks.child.ABANDONED_SECONDS = seconds

    mood_file.write_text("stall")
    flow = forked.start(forked.refresh_until, trial.settings, tmp_path / "trace", None)
    child = stalled_process(mood_file)
    workers = cluster.client.nthreads()
    cluster.client.run(set_patience, 2)
    flow.kill()
    wait_until(lambda: is_gone(child), "the unit to be dropped")
    cluster.client.run(set_patience, ABANDONED_SECONDS)
    assert cluster.client.nthreads() == workers
    assert trial.recover() >= 1


def test_a_unit_always_kills_its_worker(trial, server):
    assert_fails_alone(trial, trial.refresh("kill_worker"), "Its worker died")
    server.wait_for_task_runs(server.last_run(), {("resnet on a-two", "Crashed"), ("resnet on b-three", "Completed")})
    assert trial.recover() == 1


def test_a_unit_crashes(trial, cluster):
    workers = cluster.client.nthreads()
    assert_fails_alone(trial, trial.refresh("crash"), "crashed: Abort")
    assert cluster.client.nthreads() == workers
    assert trial.recover() == 1


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_several_writers_commit_at_once(place, tmp_path, s3_url):
    store, barrier = Store(s3_url if place == "s3" else str(tmp_path)), forked.forks.Barrier(WRITERS)
    names = [[f"writer{writer}-{turn}" for turn in range(2)] for writer in range(WRITERS)]
    writers = [forked.start(forked.import_datasets, store.url, each, barrier) for each in names]
    while running := [writer for writer in writers if writer.is_alive()]:
        assert is_whole(store, current_snapshot(store))
        running[0].join(0.3)
    assert [writer.exitcode for writer in writers] == [0] * WRITERS
    snapshots = all_snapshots(store)
    assert [len(gathered_results(store, snapshot)) for snapshot in snapshots] == list(range(1, 2 * WRITERS + 1))
    assert snapshots[-1].catalogue.datasets.keys() == {name for each in names for name in each}
    assert gathered_results(store, snapshots[-1]) == finished(store).keys()


def test_the_scheduler_is_lost(trial, tmp_path):
    with separate_cluster(tmp_path / "cluster", workers=1) as own, pytest.raises(ConnectionError, match="scheduler"):
        trial.refresh(progress=lambda stage, done, total: done == 1 and own.scheduler.kill(), scheduler=own.address)
    assert len(gathered_results(trial.store, current_snapshot(trial.store))) >= len(trial.kept) + 2
    assert status(trial.store).failures == []
    assert trial.recover() <= 1
