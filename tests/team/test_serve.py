"""The real `metarank serve` on a real S3 server. The tests share one, and the last of them kills it."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from metarank_core.errors import InputError
from metarank_core.jobs.history.status import status
from metarank_core.metadb.keys import selector_path
from metarank_core.metadb.register import register
from metarank_core.metadb.selectors import selector_key
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.settings import load_settings
from metarank_deployments.definitions import deploy as deploy_to_pool
from metarank_flows.events import store_tag
from metarank_flows.server import reporting_to
from tests.flows.support import assert_only_its_owner_gets_in, is_gone
from tests.support import METARANK, wait_until, write_shapes
from tests.team.browser import browser

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PREFECT = Path(sys.executable).with_name("prefect")
# Far more than is needed, for a machine that is busy.
PATIENCE = 400
NAME = "<script>window.hacked=1"


class Service:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.where = json.loads(self.wait(self._announcement, "serve to start"))
        self.login = Path(self.where["login_file"]).read_text() if self.where["login_file"] else ""
        self.auth = tuple(self.login.split(":"))
        self.joining = {"PREFECT_API_URL": self.where["api"], "PREFECT_API_AUTH_STRING": self.login}

    def _announcement(self):
        printed = (self.folder / "out").read_text()
        return printed.endswith("}\n") and printed

    def wait(self, condition, what):
        def while_alive():
            assert self.process.poll() is None, (self.folder / "err").read_text()[-5000:]
            return condition()

        return wait_until(while_alive, what, PATIENCE)

    def post(self, path, **body):
        response = httpx.post(
            f"{self.where['api']}/{path}", json=body, auth=self.auth, timeout=PATIENCE, trust_env=False
        )
        return response.raise_for_status().json()

    def runs(self, flow, url, *states):
        return self.post(
            "flow_runs/filter",
            flows={"name": {"any_": [flow]}},
            deployments={"tags": {"all_": [store_tag(url)]}},
            flow_runs={"state": {"name": {"any_": states}}} if states else None,
        )

    def wait_for_runs(self, flow, url, *states):
        def found():
            runs = self.runs(flow, url, *states)
            if not runs:
                # Asking without a pause would take a core from the work.
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(2)
            return runs

        return self.wait(found, f"a {flow} run that is {states}")

    def start(self, flow, url, **parameters):
        [deployment] = self.post("deployments/filter", deployments={"name": {"any_": [f"{flow}-{store_tag(url)}"]}})
        return self.post(f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)

    def propose(self, run, kind, name):
        """As the UI's buttons do."""
        assert self.post(f"flow_runs/{run['id']}/set_state", state={"type": kind, "name": name})["status"] == "ACCEPT"

    def artifact(self, prefix):
        found = self.post("artifacts/filter", artifacts={"key": {"like_": prefix}}, sort="CREATED_DESC")
        return found[0] if found else {"data": ""}

    def stop(self, number):
        """Its exit status, once every process that it started has gone."""
        started = psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(number)
        exit_status = self.process.wait(PATIENCE)
        wait_until(lambda: all(map(is_gone, started)), "its processes to end", PATIENCE)
        return exit_status


@contextmanager
def serving(folder, url, *options, **variables):
    command = [METARANK, "serve", "--json", "--store", url, "--home", folder / "home", *options]
    quick = {"METARANK_WATCH_SECONDS": "1", "METARANK_SETTLE_SECONDS": "2"}
    with (
        (folder / "out").open("w") as out,
        (folder / "err").open("a") as err,
        subprocess.Popen(command, env=os.environ | quick | variables, stdout=out, stderr=err) as process,
    ):
        try:
            yield Service(process, folder)
        finally:
            process.kill()


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def bucket(s3_server):
    return Store(f"s3://{s3_server.bucket}/served")


@pytest.fixture(scope="module")
def service(bucket, tiny_zoo, tmp_path_factory):
    options = ("--port", "0", "--workers", "1", "--models", tiny_zoo, "--steps", "2")
    with serving(tmp_path_factory.mktemp("serve"), bucket.url, *options, METARANK_REFRESH_SECONDS="1e7") as service:
        yield service


def test_another_address_is_refused_without_authentication(tmp_path):
    result = run(METARANK, "serve", "--host", "0.0.0.0", "--store", tmp_path / "store", "--home", tmp_path / "home")
    assert result.returncode == 2
    assert "PREFECT_SERVER_API_AUTH_STRING" in result.stderr
    assert not (tmp_path / "store").exists()


def test_only_its_owner_gets_in_and_it_sends_no_telemetry(service):
    process = psutil.Process(service.process.pid)
    assert_only_its_owner_gets_in([process, *process.children(recursive=True)], workers=1)
    assert Path(service.where["login_file"]).stat().st_mode & 0o077 == 0
    settings = httpx.get(f"{service.where['api']}/admin/settings", auth=service.auth, trust_env=False, timeout=PATIENCE)
    assert settings.json()["server"]["analytics_enabled"] is False
    assert service.auth[1] not in settings.text


def test_a_good_upload_is_answered_with_its_findings_and_a_damaged_one_is_refused(service, bucket, shapes, tmp_path):
    assert service.where["inbox"] == bucket.url_of("inbox/")
    shutil.copytree(shapes, tmp_path / "shapes")
    (tmp_path / "shapes/train/disc/corrupt.png").write_bytes(b"no picture")
    bucket.write("inbox/broken.zip", b"not an archive")
    bucket.upload(shutil.make_archive(tmp_path / "shapes", "zip", tmp_path / "shapes"), f"inbox/{NAME}.zip")

    [refused] = service.wait_for_runs("register", bucket.url, "Refused", "Failed")
    [path] = bucket.list("problems")
    assert (refused["name"], refused["state_name"]) == ("register broken.zip", "Refused")
    assert "not a dataset" in json.loads(bucket.read(path))["reason"]

    [answered] = service.wait_for_runs("recommend", bucket.url, "Completed", "Failed", "Refused", "Crashed")
    assert answered["state_name"] == "Completed", answered["state"]["message"]
    [path] = bucket.list("recommendations")
    stored = Recommendation.model_validate_json(bucket.read(path))
    assert (stored.dataset, {model.name for model in stored.models}) == (NAME, {"mobilenet", "resnet"})
    assert bucket.url_of(path) in answered["state"]["message"]
    assert "corrupt.png" in stored.health.warnings[0]
    assert "broken.zip" in service.artifact("open-problems")["data"]

    service.propose(refused, "SCHEDULED", "AwaitingRetry")
    [retried] = service.wait_for_runs("register", bucket.url, "Refused", "Skipped", "Resolved")
    assert (retried["state_name"], retried["run_count"]) == ("Refused", 2)


def test_a_refresh_enters_the_history_and_is_learned_from(service, bucket):
    service.wait_for_runs("refresh", bucket.url, "Scheduled")
    service.start("refresh", bucket.url)
    service.wait_for_runs("fit", bucket.url, "Completed")
    snapshot = current_snapshot(bucket)
    assert (status(bucket).pairs_done, snapshot.reason) == (2, "refresh")
    assert bucket.exists(selector_path(selector_key(snapshot, "accuracy", starter=True)))


def test_a_repair_resolves_the_problem(service, bucket, tmp_path):
    repaired = write_shapes(tmp_path / "repaired", train=6, test=3, seed=1)
    bucket.upload(shutil.make_archive(repaired, "zip", repaired), "inbox/broken.zip")
    [resolved] = service.wait_for_runs("register", bucket.url, "Resolved")
    assert resolved["name"] == "register broken.zip"
    service.wait(lambda: len(bucket.list("recommendations")) == 2, "the second answer")
    assert service.artifact("open-problems")["data"] == "No upload or dataset has a problem."
    assert service.artifact("problem-broken")["description"].lstrip("` ").startswith("Resolved")


def test_a_cancelled_refresh_ends_as_cancelled(service, bucket):
    run = service.start("refresh", bucket.url, steps=10**6, datasets=[NAME])

    def task_runs(state):
        time.sleep(1)
        query = {"flow_runs": {"id": {"any_": [run["id"]]}}, "task_runs": {"state": {"name": {"any_": [state]}}}}
        return service.post("task_runs/filter", **query)

    service.wait(lambda: task_runs("Running"), "the fine-tuning")
    service.propose(run, "CANCELLING", "Cancelling")
    [ended] = service.wait_for_runs("refresh", bucket.url, "Cancelled", "Failed", "Crashed")
    assert ended["state_name"] == "Cancelled"
    service.wait(lambda: not task_runs("Running"), "the task run to end")
    assert "Stopped early" in service.artifact("summary")["data"]


def test_the_ui_shows_each_run_and_its_result_with_no_traceback(service, bucket, tmp_path):
    logs = [line["message"] for offset in (0, 200) for line in service.post("logs/filter", offset=offset)]
    assert logs and [line for line in logs if "Traceback" in line or "NoneType" in line] == []

    def page_of(flow, state, name=None):
        runs = service.runs(flow, bucket.url, state)
        return next(f"runs/flow-run/{run['id']}" for run in runs if name in (None, run["name"]))

    ranked = page_of("recommend", "Completed", f"recommend for {NAME}")
    pages = {
        "deployments": ("deployments", f"refresh-{store_tag(bucket.url)}", f"watch-{store_tag(bucket.url)}"),
        "runs": ("runs?hide-subflows=false", "register broken.zip", "Resolved", "Cancelled"),
        "resolved": (page_of("register", "Resolved"), "Resolved", "not a dataset"),
        "cancelled": (page_of("refresh", "Cancelled"), "Cancelled", "Flow run was cancelled"),
        "refreshed": (f"{page_of('refresh', 'Completed')}?tab=Artifacts", f"Refresh of {bucket.url}"),
        "answered": (f"{ranked}?tab=Artifacts", f"Ranking for {NAME}"),
        "problems": ("artifacts", f"Open problems in {bucket.url}: none"),
        "backtest": (f"artifacts/artifact/{service.artifact('backtest')['id']}", "Points lost"),
        "upload": (f"artifacts/artifact/{service.artifact('upload-script')['id']}", "corrupt.png", "Its ranking"),
        "ranking": (f"artifacts/artifact/{service.artifact('ranking-script')['id']}", "chance to win", "corrupt.png"),
    }
    with browser(tmp_path / "profile") as page:
        page.read(service.where["ui"], "Login")
        page.evaluate(
            f"localStorage.setItem('prefect-password', '{base64.b64encode(service.login.encode()).decode()}')"
        )
        for name, (path, *expected) in pages.items():
            assert "Traceback" not in page.read(f"{service.where['ui']}/v2/{path}", *expected)
            page.photograph(tmp_path / f"{name}.png")
            if name == "upload":
                link = page.evaluate("[...document.links].find(each => each.innerText == 'Its ranking').href")
                page.read(link, "ranking-script", f"recommend for {NAME}")
        assert page.evaluate("document.querySelectorAll('table tbody tr').length") == 2
        assert page.evaluate("typeof window.hacked") == "undefined"


def test_a_work_pool_runs_another_store_without_triggering_this_one(service, bucket, store, shapes):
    register(store, shapes, "pooled")
    deploy = (METARANK, "deploy", "--json", "--store", store.url, "--work-pool", "pool", "--steps", "3")
    with (
        pytest.raises(InputError, match="no work pool named 'pool'"),
        reporting_to(service.where["api"], service.login),
    ):
        deploy_to_pool(load_settings(store=store.url), "pool")

    service.post("work_pools/", name="pool", type="process")
    # So long a pause makes the watch look once and end.
    deployed = run(*deploy, **service.joining, METARANK_WATCH_SECONDS="1e8", METARANK_REFRESH_SECONDS="1e8")
    assert len(json.loads(deployed.stdout)["deployments"]) == 5
    listed = service.post("deployments/filter", work_pools={"name": {"any_": ["pool"]}})
    assert [each["job_variables"]["env"]["METARANK_STEPS"] for each in listed] == ["3"] * 5
    assert len({each["name"] for each in listed}) == 5
    assert all(each["parameters"]["store"] == store.url and store.url in each["description"] for each in listed)
    limits = {each["entrypoint"].rpartition(".")[2]: each for each in listed}
    assert limits["refresh"]["global_concurrency_limit"]["limit"] == 1
    assert limits["refresh"]["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"

    worker = run(PREFECT, "worker", "start", "--pool", "pool", "--run-once", **service.joining)
    assert service.runs("watch", store.url, "Completed"), worker.stdout + worker.stderr
    [triggered] = service.wait_for_runs("recommend", store.url)
    assert (triggered["parameters"], triggered["work_pool_name"]) == ({"dataset": "pooled", "store": store.url}, "pool")
    assert "pooled" not in [each["parameters"]["dataset"] for each in service.runs("recommend", bucket.url)]


def test_it_joins_a_server_and_a_scheduler_and_stops_on_sigterm(service, store, tmp_path):
    names = ("DASK_DISTRIBUTED__COMM__TLS__CA_FILE", "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT")
    variables = service.joining | dict.fromkeys(names, f"{service.where['home']}/cluster.pem")
    with serving(tmp_path, store.url, "--scheduler", service.where["scheduler"], **variables) as guest:
        assert guest.where["ui"] == service.where["ui"]
        assert Path(guest.where["inbox"]).is_dir()
        service.wait_for_runs("watch", store.url, "Running")
        assert guest.stop(signal.SIGTERM) == 0
    assert not service.runs("watch", store.url, "Running")
    deployments = service.post("deployments/filter", deployments={"tags": {"all_": [store_tag(store.url)]}})
    assert [each["paused"] for each in deployments] == [True] * 5


def test_after_a_kill_it_keeps_its_history_watches_again_and_has_stored_no_credential(service, bucket, s3_server):
    service.wait_for_runs("watch", bucket.url, "Running")
    before = {each["id"] for each in service.runs("watch", bucket.url, "Running", "Completed")}
    key = Path(service.where["home"], "cluster.pem").read_text().splitlines()[1]
    service.stop(signal.SIGKILL)

    options = ("--port", "0", "--workers", "1")
    with serving(service.folder, bucket.url, *options, METARANK_REFRESH_SECONDS="1e7") as again:
        assert again.login == service.login
        [watching] = again.wait_for_runs("watch", bucket.url, "Running")
        assert watching["id"] not in before
        assert before <= {each["id"] for each in again.runs("watch", bucket.url, "Crashed", "Completed")}
        assert again.stop(signal.SIGINT) == 0

    written = [file.read_bytes() for file in service.folder.rglob("*") if file.is_file() and file.name != "login"]
    written += [bucket.read(path) for path in bucket.list("")]
    keys = [value for name, value in s3_server.environment.items() if "KEY" in name]
    for secret in (service.auth[1], base64.b64encode(service.login.encode()).decode(), key, *keys):
        assert not any(secret.encode() in data for data in written)
