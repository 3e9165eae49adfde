"""Host a store's deployments on this machine, with whatever server and cluster they lack."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from filelock import FileLock, Timeout
from platformdirs import user_data_path
from prefect.client.orchestration import get_client
from prefect.runner import Runner
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL
from prefect.states import Crashed

from metarank_core.errors import InputError
from metarank_core.metadb.keys import INBOX, RECOMMENDATIONS
from metarank_core.metadb.store import Store
from metarank_core.settings import Settings, load_settings
from metarank_core.zoo.resolve import resolve_models
from metarank_deployments.definitions import deployments, settings_variables, start_watching
from metarank_flows.cluster import (
    CERTIFICATE,
    LOOPBACK,
    check_workers,
    cluster_variables,
    joined,
    local_cluster,
    workers_of,
)
from metarank_flows.events import store_runs, store_tag
from metarank_flows.launch import quiet
from metarank_flows.server import (
    AUTHENTICATION,
    configured_url,
    connected,
    is_loopback,
    new_login,
    prefect_server,
    reporting_to,
    write_secret,
)
from metarank_tasks.child import check_platform, python_process

PORT = 4200
POLL_SECONDS = 2
STOP_SECONDS = 60
LOGIN_FILE = "login"


@dataclass(frozen=True)
class Service:
    ui: str
    api: str
    scheduler: str
    inbox: str
    recommendations: str
    home: str
    # Holds the password, if it was generated.
    login_file: Path | None


def serve(
    settings: Settings,
    on_ready: Callable[[Service], None],
    host: str | None = None,
    port: int | None = None,
    home: Path | None = None,
) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP. `home` keeps the server's database, its password and the logs."""
    check_platform()
    _check_addresses(settings, host, port)
    store = Store(settings.store)
    resolve_models(settings.models, device=settings.device)
    home = (home or user_data_path("metarank") / "servers" / store_tag(store.url)).absolute()
    with _until_signalled(), quiet(), ExitStack() as stack:
        stack.enter_context(_locked(home))
        variables, login_file = settings_variables(settings), None
        if configured_url():
            api = stack.enter_context(connected())
        else:
            if not (login := os.environ.get(AUTHENTICATION)):
                login = _generated_login(login_file := home / LOGIN_FILE)
            api = stack.enter_context(
                prefect_server(login, host or LOOPBACK, PORT if port is None else port, home, True)
            )
            stack.enter_context(reporting_to(api, login))
            variables[PREFECT_API_AUTH_STRING.name] = login
        if scheduler := settings.scheduler:
            # A wrong address or release is refused now, not at the first refresh.
            with joined(scheduler) as client:
                check_workers(client, workers_of(client))
        else:
            scheduler = stack.enter_context(local_cluster(settings.workers, home, settings.device))
            variables |= cluster_variables(home / CERTIFICATE)
        if store.is_local:
            store.filesystem.makedirs(store.url_of(INBOX), exist_ok=True)

        variables |= {"METARANK_SCHEDULER": scheduler, PREFECT_API_URL.name: api}
        ready = home / "ready"
        ready.unlink(missing_ok=True)
        arguments = [__name__, str(ready)]
        runner = stack.enter_context(python_process(arguments, os.environ | variables, STOP_SECONDS, stdout=sys.stderr))
        while runner.poll() is None and not ready.exists():
            time.sleep(0.1)
        if runner.poll() is None:
            shown = str(httpx.URL(api).copy_with(userinfo=b"")).rstrip("/")
            folders = store.url_of(f"{INBOX}/"), store.url_of(f"{RECOMMENDATIONS}/")
            on_ready(Service(shown.removesuffix("/api"), shown, scheduler, *folders, str(home), login_file))
        raise OSError(f"The deployments stopped with exit status {runner.wait()}. The log above says why.")


def _check_addresses(settings: Settings, host: str | None, port: int | None) -> None:
    if configured_url() and (host is not None or port is not None):
        raise InputError("PREFECT_API_URL names a server to join. Unset it, or leave out --host and --port.")
    if host and not is_loopback(host) and not os.environ.get(AUTHENTICATION):
        raise InputError(f"To share the server at {host}, choose its login: set {AUTHENTICATION} to user:password.")
    is_reachable = configured_url() or (host and not is_loopback(host) and host not in ("0.0.0.0", "::"))
    if settings.scheduler and not is_loopback(settings.scheduler) and not is_reachable:
        raise InputError(
            f"The workers of {settings.scheduler} must reach the Prefect server. "
            "Give --host this machine's address on their network, or set PREFECT_API_URL."
        )


def _generated_login(file: Path) -> str:
    """Kept for the next start, unless someone else could have read or written it."""
    if not (file.exists() and file.stat().st_uid == os.getuid() and not file.stat().st_mode & 0o077):
        write_secret(file, new_login())
    return file.read_text().strip() or write_secret(file, new_login()).read_text()


@contextmanager
def _locked(home: Path) -> Iterator[None]:
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    try:
        lock = FileLock(home / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another `metarank serve` is using {home}. Stop it first.") from None
    with lock:
        yield


@contextmanager
def _until_signalled() -> Iterator[None]:
    """The first signal ends the block. Later ones are ignored, so that they cannot cut the winding up short."""
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(number: int, frame: object) -> None:
        for each in signals:
            signal.signal(each, lambda number, frame: None)
        raise KeyboardInterrupt

    # Under nohup, SIGHUP stays ignored.
    earlier = {each: signal.getsignal(each) for each in signals}
    for each in signals:
        if each != signal.SIGHUP or earlier[each] != signal.SIG_IGN:
            signal.signal(each, stop)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)


def _run_deployments(settings: Settings, ready: Path) -> None:
    """In a process of its own, until SIGTERM. Creates the file `ready` once the deployments exist."""
    _close_orphans(settings)
    # Each deployment has its own limit. A shared one would let waiting recommendations keep the watch from starting.
    runner = Runner("metarank", query_seconds=POLL_SECONDS, prefetch_seconds=0, limit=None)
    for deployment in deployments(settings):
        # Said outright, so that it is taken back from a work pool.
        deployment.work_pool_name = deployment.work_queue_name = None
        runner.add_deployment(deployment)
    start_watching(settings)
    ready.touch()
    asyncio.run(runner.start())


def _close_orphans(settings: Settings) -> None:
    """The runs of a `serve` that was killed would keep their slots, and no refresh or watch could start."""
    with get_client(sync_client=True) as client:
        for orphan in store_runs(settings.store, None, type=["PENDING", "RUNNING", "CANCELLING"]):
            if not orphan.work_pool_name:
                client.set_flow_run_state(orphan.id, Crashed(message="`metarank serve` was killed."), force=True)


if __name__ == "__main__":
    _run_deployments(load_settings(), Path(sys.argv[1]))
