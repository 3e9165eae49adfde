"""Starting and stopping servers and clusters, and refusing what cannot work."""

import os
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import dask
import httpx
import psutil
import pytest

from metarank_core.errors import InputError
from metarank_core.jobs.history.status import status
from metarank_core.metadb.register import register
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings
from metarank_deployments.serving import serve
from metarank_flows import cluster as clusters
from metarank_flows.fit import fit
from metarank_flows.launch import run_fit, run_refresh
from metarank_flows.server import connected, is_loopback, prefect_server
from tests.flows.support import (
    assert_only_its_owner_gets_in,
    fill_with_finished_pairs,
    is_gone,
    s3_requests,
    separate_cluster,
)
from tests.support import free_ports, wait_until

REFRESH_THEN_WAIT = """
import sys
from metarank_core.settings import load_settings
from metarank_flows.launch import run_refresh

def wait_at_the_end(stage, done, total):
    if done == total:
        print("done", flush=True)
        sys.stdin.read()

run_refresh(load_settings(store=sys.argv[1], models=sys.argv[2], steps=1, workers=1), wait_at_the_end)
"""


@pytest.fixture
def unfinished(store, shapes, tiny_zoo):
    register(store, shapes)
    return load_settings(store=store.url, models=tiny_zoo)


@pytest.fixture
def no_processes(monkeypatch):
    for module in ("server", "cluster"):
        monkeypatch.setattr(f"metarank_flows.{module}.python_process", lambda *_, **__: pytest.fail("It started one"))


@pytest.mark.slow
def test_a_refresh_starts_a_private_server_and_cluster_that_die_with_it(unfinished, tmp_path):
    command = [sys.executable, "-c", REFRESH_THEN_WAIT, unfinished.store, *unfinished.models]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # Nothing listens there, so a request that went through the proxy would fail.
    proxied = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    proxied["http_proxy"] = f"http://127.0.0.1:{free_ports()[0]}"
    with subprocess.Popen(command, env=proxied, text=True, cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == "done\n", process.communicate()
        family = [flow := psutil.Process(process.pid), *flow.children(recursive=True)]
        assert any("metarank_tasks.child" in each.cmdline() for each in family)
        assert_only_its_owner_gets_in(family, workers=1)
        process.kill()
        assert process.communicate() == ("", "")
    wait_until(lambda: all(map(is_gone, family)), "its processes to end")
    found = status(Store(unfinished.store))
    assert (found.pairs_done, found.snapshot) == (2, 1)


@pytest.mark.slow
def test_nothing_to_do_takes_a_handful_of_requests_however_many_pairs(s3_url, tiny_zoo, no_processes):
    counts = []
    for datasets in (2, 100):
        settings = load_settings(store=f"{s3_url}/{datasets}", models=tiny_zoo)
        fill_with_finished_pairs(settings, datasets)
        with s3_requests(settings.store) as sent:
            assert run_refresh(settings).reused == 2 * datasets
        counts.append(len(sent))
    assert 0 < counts[0] == counts[1] <= 15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": ("no_such_network",)}, "no_such_network"),
        ({"scheduler": "tcp://127.0.0.1:{port}"}, "No Dask scheduler answers"),
        ({"scheduler": "nonsense://127.0.0.1:{port}"}, "No Dask scheduler answers"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(unfinished, no_processes, monkeypatch, changes, message):
    monkeypatch.setattr(clusters, "CONNECT_SECONDS", 1)
    if "scheduler" in changes:
        changes = {"scheduler": changes["scheduler"].format(port=free_ports()[0])}
    with pytest.raises(InputError, match=message):
        run_refresh(unfinished.model_copy(update=changes))


def test_a_scheduler_elsewhere_needs_a_server_that_its_workers_can_reach(unfinished, no_processes, monkeypatch):
    monkeypatch.setattr(clusters, "PrefectDaskClient", lambda *_, **__: pytest.fail("It connected"))
    with pytest.raises(InputError, match="PREFECT_API_URL"):
        run_refresh(unfinished.model_copy(update={"scheduler": "tcp://scheduler.invalid:8786"}))


@pytest.mark.slow
def test_a_scheduler_without_workers_is_refused(unfinished, no_processes, monkeypatch, tmp_path):
    monkeypatch.setattr(clusters, "FIRST_WORKER_SECONDS", 1)
    with separate_cluster(tmp_path, workers=0) as empty, pytest.raises(InputError, match="has no workers"):
        run_refresh(unfinished.model_copy(update={"scheduler": empty.address}))


def test_a_configured_server_that_is_down_is_named(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_ports()[0]}/api")
    with pytest.raises(InputError, match="does not answer"), connected():
        pass


@pytest.mark.slow
def test_the_server_asks_for_its_password(running_server, monkeypatch):
    assert httpx.post(f"{running_server.url}/flow_runs/filter", timeout=120).status_code == 401
    monkeypatch.setenv("PREFECT_API_URL", running_server.url)
    with pytest.raises(InputError, match="PREFECT_API_AUTH_STRING"), connected():
        pass


def test_a_tls_scheduler_without_its_certificate_is_refused_at_once(unfinished, no_processes, tmp_path):
    settings = unfinished.model_copy(update={"scheduler": f"tls://127.0.0.1:{free_ports()[0]}"})
    with pytest.raises(InputError, match="needs a TLS certificate"):
        run_refresh(settings)
    files = dict.fromkeys(["distributed.comm.tls.ca-file", "distributed.comm.tls.client.cert"], str(tmp_path / "gone"))
    with dask.config.set(files), pytest.raises(InputError, match="certificate cannot be read"):
        run_refresh(settings)


def test_windows_is_told_to_use_wsl(unfinished, monkeypatch):
    monkeypatch.setattr("metarank_tasks.child.sys", SimpleNamespace(platform="win32"))
    for command in (run_refresh, run_fit, partial(serve, on_ready=print)):
        with pytest.raises(InputError, match="WSL"):
            command(unfinished)


@pytest.mark.slow
def test_workers_of_another_release_are_refused(unfinished, server, cluster, monkeypatch):
    monkeypatch.setattr(clusters, "RELEASE", "9.0 (newer)")
    with pytest.raises(InputError, match=r"This is MetaRank 9.0 \(newer\), but the worker at .* has 0"):
        run_refresh(unfinished.model_copy(update={"scheduler": cluster.address}))
    run = server.last_run()
    assert run["state"]["message"].startswith("This is MetaRank")
    assert "Traceback" not in server.log(run)


def test_a_port_that_is_taken_is_refused(no_processes):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot listen"):
        prefect_server("user:password", port=taken.getsockname()[1]).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize(("starter", "shown"), [(True, "Points lost"), (False, "needs at least 3")])
def test_a_fit_shows_its_backtest_or_says_why_there_is_none(server, store, starter, shown):
    with connected():
        assert bool(fit(store.url, starter).datasets) == starter
    run = server.last_run()
    assert (run["state_name"], run["parameters"]) == ("Completed", {"store": store.url, "starter": starter})
    assert shown in server.artifacts(run)["backtest"]


@pytest.mark.parametrize(
    ("workers", "gpus", "cores", "expected"),
    [
        (None, [], 1, [("1", None)]),
        (None, [], 2, [("1", None)] * 2),
        (None, [], 16, [("4", None)] * 4),
        (3, [], 2, [("1", None)] * 3),
        (None, ["2", "5"], 16, [("8", "2"), ("8", "5")]),
    ],
)
def test_workers_divide_the_cores_and_the_gpus(workers, gpus, cores, expected):
    shares = clusters.worker_environments(workers, gpus, cores)
    assert [(share["OMP_NUM_THREADS"], share.get("CUDA_VISIBLE_DEVICES")) for share in shares] == expected


def test_loopback_is_recognised_in_every_form():
    assert all(
        map(is_loopback, ["127.0.0.1", "::1", "localhost", "localhost:8786", "tcp://[::1]:1", "tls://127.0.0.2:1"])
    )
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "localhost.invalid", "tcp://127.0.0.1.invalid:1", "["]))
