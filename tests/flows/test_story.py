"""A team's first days, on S3, with workers that share nothing else with the flow."""

import base64
import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
from safetensors.torch import save_file

from metarank_core import recommend, register_metric
from metarank_core.features.device import working_device
from metarank_core.jobs.history.status import status
from metarank_core.jobs.inbox.arrivals import Watcher
from metarank_core.metadb.keys import FEATURES, WEIGHTS
from metarank_core.metadb.register import register
from metarank_core.metadb.selectors import load_fitted
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import read_tables
from metarank_core.metrics import unregister_metric
from metarank_core.settings import load_settings
from metarank_deployments.doctor import examine
from metarank_flows.caller import Caller
from metarank_flows.events import SNAPSHOT_CREATED, store_resource
from metarank_flows.launch import RefreshSummary, run_fit, run_refresh
from metarank_flows.recommend import recommend as recommend_flow
from metarank_flows.server import connected
from tests.flows.support import finished
from tests.flows.user_metrics import spread
from tests.support import wait_until, write_shapes

pytestmark = pytest.mark.slow

NAMES = ["first", "second", "<script>|=1+1"]


@pytest.fixture(scope="module")
def team(running_server, cluster, s3_server, tiny_zoo, tmp_path_factory):
    """The settings after three datasets were registered and refreshed, with that refresh's summary and run."""
    settings = load_settings(
        store=f"s3://{s3_server.bucket}/story", models=tiny_zoo, steps=2, starter=False, scheduler=cluster.address
    )
    for seed, name in enumerate(NAMES):
        register(Store(settings.store), write_shapes(tmp_path_factory.mktemp("data"), seed=seed), name)
    with running_server.configured():
        return settings, run_refresh(settings), running_server.last_run()


@pytest.fixture
def settings(team, s3_url, server):
    """A copy of that store, for one test to change."""
    original, copy = Store(team[0].store), Store(s3_url)
    for path in original.filesystem.find(original.url):
        copy.write(path.split("/", 2)[2], original.filesystem.cat_file(path))
    return team[0].model_copy(update={"store": s3_url})


def announced(server, url):
    query = {"event": {"name": [SNAPSHOT_CREATED]}, "resource": {"id": [store_resource(url)]}}
    return [event["payload"]["snapshot"] for event in server.find("events", filter=query)["events"]]


def test_a_refresh_computes_every_pair_on_both_workers(team, cluster_folder):
    settings, summary, _ = team
    assert summary == RefreshSummary(computed=6, reused=0, failed=0, failures=[], snapshot=4)
    assert status(Store(settings.store)).pairs_done == 6
    assert all(list(cluster_folder.glob(f"worker-{number}/cache/downloads/pictures/*")) for number in (0, 1))


def test_the_ui_shows_the_refresh(team, server):
    settings, _, run = team
    assert (run["state_name"], run["state"]["message"]) == ("Completed", "Pairs: 6 computed, 0 reused, 0 failed.")
    titles = [title for name in NAMES for title in (f"describe {name}", f"resnet on {name}", f"mobilenet on {name}")]
    server.wait_for_task_runs(run, {(title, "Completed") for title in titles})
    artifacts = server.artifacts(run)
    assert artifacts.keys() == {"progress", "summary", "utilities"}
    assert artifacts["progress"] == 100
    assert "| first | resnet | scores, fine-tuning |" in artifacts["summary"]
    assert "| logme |" in artifacts["utilities"]
    assert wait_until(lambda: announced(server, settings.store), "the event") == [4]


def test_a_fit_serves_the_recommendation_for_a_fourth_dataset(settings, server, tmp_path):
    store, fitted = Store(settings.store), run_fit(settings)
    assert (fitted.snapshot, fitted.datasets) == (4, 3)
    assert load_fitted(store, fitted.selector).snapshot == 4
    assert server.artifacts(server.last_run()).keys() == {"backtest"}
    selectors = store.list("selectors")
    answer = recommend(write_shapes(tmp_path, seed=9), settings.models, store=settings.store, starter=False)
    assert {model.name for model in answer.models} == {"mobilenet", "resnet"}
    assert (answer.snapshot, store.list("selectors")) == (4, selectors)


def test_a_second_refresh_computes_nothing(settings):
    before = Store(settings.store).list("")
    assert run_refresh(settings) == RefreshSummary(computed=0, reused=6, failed=0, failures=[], snapshot=4)
    assert before and Store(settings.store).list("") == before


def test_a_private_checkpoint_adds_only_its_pairs_and_travels_through_the_store(settings, tmp_path, cluster_folder):
    store, checkpoint = Store(settings.store), tmp_path / "ours.safetensors"
    save_file(
        timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True, num_classes=5).state_dict(), checkpoint
    )
    (zoo := tmp_path / "zoo.toml").write_text(
        '[[models]]\nmodel = "mobilenetv3_small_100"\ncheckpoint = "ours.safetensors"\n'
        "size = 32\nlearning_rates = [1e-3]"
    )
    before = finished(store)
    summary = run_refresh(settings.model_copy(update={"models": (*settings.models, str(zoo))}))
    assert summary == RefreshSummary(computed=3, reused=6, failed=0, failures=[], snapshot=5)
    after = finished(store)
    assert {path: after[path] for path in before} == before
    assert len(after) == len(before) + 2 * 3
    [weights] = store.list(WEIGHTS)
    assert list(cluster_folder.glob(f"worker-*/cache/downloads/{weights}"))


def test_a_new_metric_is_scored_from_cached_features_without_fine_tuning(settings, request):
    store = Store(settings.store)
    features, before = store.list(FEATURES), finished(store)
    register_metric(spread)
    request.addfinalizer(lambda: unregister_metric("spread"))
    assert run_refresh(settings).computed == 6
    after = finished(store)
    assert store.list(FEATURES) == features
    assert {path: after[path] for path in before} == before
    assert {after[path][0].kind for path in after.keys() - before.keys()} == {"scores"}
    scores = read_tables(store, current_snapshot(store))["scores"]
    assert len(scores.query("metric == 'spread'").groupby(["dataset", "model"])) == 6


def test_a_metric_that_workers_lack_is_named_and_the_run_is_not_clean(
    settings, server, cluster_folder, tmp_path, monkeypatch, request
):
    (tmp_path / "only_here.py").write_text("def local(statistics):\n    return 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    register_metric(__import__("only_here").local)
    request.addfinalizer(lambda: (unregister_metric("local"), sys.modules.pop("only_here")))
    summary = run_refresh(settings)
    assert (summary.computed, summary.failed, summary.snapshot) == (0, 6, 4)
    assert all(
        "only_here:local" in each.reason and "installed on the workers" in each.reason for each in summary.failures
    )
    run = server.last_run()
    assert (run["state_type"], run["state_name"]) == ("FAILED", "Incomplete")
    assert "6 failed" in run["state"]["message"]
    assert "| ` <script> `&#124;` =1+1 ` | resnet |" in server.artifacts(run)["failures"]
    server.wait_for_task_runs(run, {("resnet on first", "Failed")})
    wait_until(lambda: "Traceback" in server.log(run), "the tracebacks")
    assert any("only_here" in log.read_text().rpartition("Traceback")[2] for log in cluster_folder.glob("worker-*/log"))
    assert summary.notes == ["The tracebacks are in the workers' logs."]


@contextmanager
def claiming_a_gpu(cluster, address, works):
    async def claim(dask_worker):
        from metarank_tasks import jobs

        dask_worker.probe = jobs._gpu_fault
        jobs._gpu_fault = (lambda: None) if works else jobs._gpu_fault
        await dask_worker.set_resources(GPU=1)

    async def give_up(dask_worker):
        from metarank_tasks import jobs

        jobs._gpu_fault = dask_worker.probe
        await dask_worker.set_resources(GPU=0)
        del dask_worker.state.total_resources["GPU"]

    cluster.client.run(claim, workers=[address])
    try:
        yield
    finally:
        cluster.client.run(give_up, workers=[address])


def test_fine_tuning_goes_only_to_workers_with_a_gpu(settings, cluster):
    def executed():
        return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)

    before = executed()
    with_gpu, without = before
    with claiming_a_gpu(cluster, with_gpu, works=True):
        assert run_refresh(settings.model_copy(update={"steps": 1})).computed == 6
    assert executed() == {with_gpu: before[with_gpu] + 6, without: before[without]}


@pytest.mark.skipif(working_device().type != "cpu", reason="The workers can use a GPU here")
def test_a_worker_gives_up_a_gpu_that_it_cannot_use_and_the_doctor_says_so(settings, cluster):
    address = min(cluster.client.nthreads())
    with claiming_a_gpu(cluster, address, works=False):
        summary = run_refresh(settings.model_copy(update={"steps": 1}), datasets=["first"])
        assert cluster.client.scheduler_info()["workers"][address]["resources"] == {"GPU": 0}
        [problem] = [check for check in examine(settings) if not check.ok]
    assert summary.computed == 2
    assert summary.notes == [problem.detail]
    assert f"{address} cannot use its GPU" in problem.detail


def test_an_answer_that_the_hub_cut_short_is_shown_and_tried_again(settings, server, monkeypatch):
    class Busy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(429)

        do_GET = do_HEAD

    def run(settings):
        with connected(), Caller(settings).calling():
            state = recommend_flow("first", return_state=True)
        return state, "first" in [entry.name for entry in Watcher(store, settings).look().unanswered]

    store = Store(settings.store)
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as hub, monkeypatch.context() as patch:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        try:
            state, owed = run(
                settings.model_copy(update={"models": (*settings.models, "test_resnet"), "scheduler": None})
            )
        finally:
            hub.shutdown()
    assert (state.name, owed) == ("Failed", True)
    assert "Attempt 1 of 3" in state.message and "429" in state.message
    assert "429" in server.artifacts(server.last_run())["ranking-first"]

    state, owed = run(settings)
    assert (state.name, owed) == ("Completed", False)
    [path] = store.list("recommendations")
    assert json.loads(store.read(path))["failed"] == []


def test_credentials_reach_no_log_parameter_artifact_or_record(team, server, s3_server, cluster_folder):
    store = Store(team[0].store)
    server.wait_for_task_runs(team[2], {("resnet on first", "Completed")})
    kept = [store.filesystem.cat_file(path) for path in store.filesystem.find(store.url)]
    # The server's database holds all parameters, logs, artifacts and events.
    kept += [path.read_bytes() for path in [*server.home.glob("*.*"), *cluster_folder.glob("*/log")]]
    assert any(b"resnet on first" in data for data in kept)
    keys = [s3_server.environment[name].encode() for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    for secret in (*keys, server.password.encode(), base64.b64encode(f"team:{server.password}".encode())):
        assert not any(secret in data for data in kept)


def test_a_forced_refresh_computes_the_chosen_dataset_again(settings, server):
    summary = run_refresh(settings, force=True, datasets=["first"])
    assert (summary.computed, summary.reused, summary.snapshot) == (2, 0, 5)
    assert server.last_run()["parameters"]["datasets"] == ["first"]
