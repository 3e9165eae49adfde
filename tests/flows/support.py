"""A cluster that shares no folder with the flow, and ways to look at a store."""

import os
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import pandas as pd
import psutil
from distributed import Client

from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.keys import content_key
from metarank_core.metadb.checksummed import read_result
from metarank_core.metadb.commits import revised_tables
from metarank_core.metadb.keys import RESULTS
from metarank_core.metadb.records import Accuracy, Description, Scores
from metarank_core.metadb.snapshots import (
    DatasetEntry,
    commit,
    current_snapshot,
    read_snapshot,
    snapshot_numbers,
)
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import is_whole
from metarank_flows.cluster import worker_environments
from metarank_tasks.child import python_process
from tests.support import free_ports, wait_until

LOOPBACK_ONLY = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
QUICK_TO_BLAME = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"}


class Cluster(NamedTuple):
    address: str
    client: Client
    scheduler: psutil.Process
    # Each starts its worker again when it dies.
    nannies: list[psutil.Process]

    def wait_for_workers(self):
        wait_until(lambda: len(self.client.nthreads()) == len(self.nannies), "the workers")


@contextmanager
def separate_cluster(folder, workers=2, environment=None):
    """A scheduler and workers as a team would start them, each with its own working folder, cache and log."""
    with ExitStack() as stack:

        def start(name, arguments, variables):
            home = folder / name
            home.mkdir(parents=True)
            own = {"METARANK_CACHE": str(home / "cache"), "PREFECT_HOME": str(home / "prefect"), "TMPDIR": str(home)}
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
            process = python_process(
                [*arguments, *LOOPBACK_ONLY],
                inherited | own | variables | (environment or {}),
                cwd=home,
                stdout=stack.enter_context((home / "log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            return psutil.Process(stack.enter_context(process).pid)

        [port] = free_ports()
        address = f"tcp://127.0.0.1:{port}"
        scheduler = start("scheduler", ["distributed.cli.dask_scheduler", "--port", str(port)], QUICK_TO_BLAME)
        worker = ["distributed.cli.dask_worker", address, "--nthreads", "1", "--memory-limit", "0"]
        shares = worker_environments(workers, [], os.cpu_count()) if workers else []
        nannies = [start(f"worker-{number}", worker, share) for number, share in enumerate(shares)]
        cluster = Cluster(
            address, stack.enter_context(Client(address, timeout=120, set_as_default=False)), scheduler, nannies
        )
        cluster.wait_for_workers()
        yield cluster


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_only_its_owner_gets_in(family, workers):
    """Of the processes that a test has started: a Prefect server, a Dask scheduler, and workers with their nannies."""
    family = [each for each in family if not is_gone(each)]
    listening, variables, commands = set(), {}, []
    for process in family:
        with suppress(psutil.Error):
            listening |= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
            variables |= process.environ()
            commands += process.cmdline()
    assert {address.ip for address in listening} == {"127.0.0.1"}
    login, certificate = variables["PREFECT_SERVER_API_AUTH_STRING"], variables["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]
    assert Path(certificate).stat().st_mode & 0o077 == 0
    assert not any(login.partition(":")[2] in word or "PRIVATE KEY" in word for word in commands)

    def greets(address, tls=False, certificate=None):
        """Dask speaks first to whoever it accepts."""
        with suppress(OSError), socket.create_connection(address, 10 if certificate else 0.5) as connection:
            if not tls:
                return bool(connection.recv(1))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            if certificate:
                context.load_cert_chain(certificate)
            with context.wrap_socket(connection) as secured:
                return bool(secured.recv(1))
        return False

    def serves(address, path, auth=None):
        with suppress(httpx.TransportError):
            answer = httpx.get(f"http://127.0.0.1:{address.port}{path}", auth=auth, trust_env=False, timeout=60)
            # The UI's shell is public, and holds no data.
            return answer.is_success and "html" not in answer.headers["content-type"]
        return False

    pages = ("/api/admin/version", "/json/identity.json", "/metrics")
    assert not any(serves(address, page) for address in listening for page in pages)
    assert not any(greets(address, tls) for address in listening for tls in (False, True))
    assert sum(serves(address, pages[0], tuple(login.split(":", 1))) for address in listening) == 1
    web = {address for address in listening if _is_web_server(address)}
    assert sum(greets(address, True, certificate) for address in listening - web) == 1 + 2 * workers


def _is_web_server(address):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{address.port}/", trust_env=False, timeout=60)
    return None


def finished(store):
    """Each whole result, with the time at which it was written."""
    listed = {path: entry.modified for path, entry in store.list(RESULTS).items() if path.endswith(".json")}
    return {path: (result, written) for path, written in listed.items() if (result := read_result(store, path))}


def tables(store):
    """The current snapshot as any reader of Parquet sees it, without timings and in a fixed order."""
    found = {}
    for name, path in current_snapshot(store).tables.items():
        table = pd.read_parquet(store.url_of(path)).drop(columns="seconds", errors="ignore")
        found[name] = sorted(table.to_json(orient="records", lines=True, double_precision=15).splitlines())
    return found


def snapshots_are_whole(store):
    return all(is_whole(store, read_snapshot(store, number)) for number in snapshot_numbers(store))


def fill_with_finished_pairs(settings, datasets):
    """A snapshot in which made-up results complete every pair of the settings' models and this many datasets."""
    store = Store(settings.store)
    entries = [
        DatasetEntry(key=content_key(number), name=f"dataset {number}", sizes={"train": 100}, active=True)
        for number in range(datasets)
    ]
    catalogue = {entry.key: entry for entry in entries}
    commit(store, lambda current: current.changed("register", datasets=catalogue))
    results = {
        path: _made_up(kind, work) for work in plan_refresh(store, settings).work for kind, path in work.paths.items()
    }
    commit(store, lambda current: current.changed("refresh", revised_tables(store, current, catalogue, results)))
    return results


def _made_up(kind, work):
    key = work.dataset.key
    if kind == "description":
        return Description(dataset=key, signature=key, fingerprints=(), blocks=(), meta_features={})
    number = int(content_key(kind, key, work.model.key), 16) % 1000 / 10
    if kind == "scores":
        return Scores(dataset=key, model=work.model, by_sample={64: {"logme": number}})
    outcome = {"accuracy": number, "learning_rate": 1e-3, "validation": {}, "test_size": 100, "seconds": 1}
    return Accuracy(dataset=key, model=work.model, training=work.trainings[0], **outcome)


@contextmanager
def s3_requests(url):
    """A list that gains the method and URL of each request that this process sends."""
    sent = []

    def note(request, **_):
        sent.append(f"{request.method} {request.url}")

    events = Store(url).filesystem.s3.meta.events
    events.register("before-send", note)
    try:
        yield sent
    finally:
        events.unregister("before-send", note)
