"""Start a Dask cluster on this machine or join one, and have it do units of work."""

import logging
import os
import subprocess
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Future, KilledWorker, LocalCluster, Security
from httpx import HTTPError
from prefect.client.orchestration import get_client
from prefect.exceptions import PrefectException
from prefect.states import Crashed
from prefect_dask.client import PrefectDaskClient

from metarank_core.errors import InputError, cause_of
from metarank_core.jobs.refresh.work import Work
from metarank_core.settings import Settings, cache_folder
from metarank_flows.server import configured_url, is_loopback, write_secret
from metarank_tasks.child import python_process
from metarank_tasks.jobs import GPU, RELEASE, check_in, do_work
from metarank_tasks.reporting import deliver_worker_reports

CERTIFICATE = "cluster.pem"
LOOPBACK = "127.0.0.1"
# Small networks gain little from more threads than this, so larger machines get more workers.
CORES_PER_WORKER = 4
START_SECONDS = 300
CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 30
CHECK_SECONDS = 1
DELIVERY_SECONDS = 15
# Time enough for a worker to be started again, however short `outage_seconds` is.
RESTART_SECONDS = 60


@contextmanager
def local_cluster(workers: int | None = None, home: Path | None = None, device: str = "auto") -> Iterator[str]:
    """Yields the scheduler's address. `home` gets the workers' log and the certificate that every connection needs.

    Workers that die are started again. Each task brings its Prefect server's URL, so a cluster can serve any server.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="metarank-cluster-")))
        log = workers_log(home)
        log.parent.mkdir(parents=True, exist_ok=True)
        output = stack.enter_context(log.open("ab"))
        identity = Security.temporary()
        certificate = write_secret((home or scratch) / CERTIFICATE, identity.tls_client_key + identity.tls_client_cert)
        stack.callback(certificate.unlink, missing_ok=True)
        stack.enter_context(dask.config.set(_private(certificate)))
        cluster = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host=LOOPBACK,
                protocol="tls://",
                security=Security(require_encryption=True),
                dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        gpus = visible_gpus() if device in ("auto", "cuda") else []
        processes, is_one_device = [], device not in ("auto", "cuda", "cpu")
        for share in worker_environments(workers or (1 if is_one_device else None), gpus, CPU_COUNT):
            arguments = [
                *("distributed.cli.dask_worker", cluster.scheduler_address, "--host", LOOPBACK, "--nthreads", "1"),
                *("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0", "--local-directory", str(scratch)),
                # Dask's monitor would pause healthy workers; each unit's memory is bounded instead.
                *("--memory-limit", "0"),
                *(("--resources", f"{GPU}=1") if gpus else ()),
            ]
            environment = os.environ | share | cluster_variables(certificate)
            process = python_process(arguments, environment, stdout=output, stderr=subprocess.STDOUT)
            processes.append(stack.enter_context(process))
        deadline = time.monotonic() + START_SECONDS
        while len(cluster.scheduler.workers) < len(processes):
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                raise OSError(f"The Dask workers did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)
        yield cluster.scheduler_address


def workers_log(home: Path | None = None) -> Path:
    return (home or cache_folder()) / "workers.log"


def cluster_variables(certificate: Path) -> dict[str, str]:
    """What another process needs in its environment to connect to a local cluster."""
    settings = _private(certificate).items()
    return {f"DASK_{name.upper().replace('.', '__').replace('-', '_')}": str(value) for name, value in settings}


def _private(certificate: Path) -> dict[str, object]:
    """Dask's settings for TLS with one certificate all round. Its HTTP pages have no login, so they are left empty."""
    files = ["ca-file", *(f"{role}.{part}" for role in ("client", "scheduler", "worker") for part in ("cert", "key"))]
    pages: dict[str, object] = {f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")}
    return pages | {f"distributed.comm.tls.{file}": str(certificate) for file in files}


def worker_environments(workers: int | None, gpus: list[str], cores: int) -> list[dict[str, str]]:
    """What each worker is given: its share of the cores and, in turn, one of the GPUs."""
    count = workers or len(gpus) or max(min(cores, 2), cores // CORES_PER_WORKER)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cores // count or 1))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}) for index in range(count)]


def ask_driver(field: str) -> list[str]:
    """A fact about each NVIDIA card. Importing torch for it would take seconds."""
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    return []


def visible_gpus() -> list[str]:
    listed = ask_driver("uuid")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not listed:
        return listed
    return [gpu for gpu in chosen.replace(",", " ").split() if not gpu.startswith("-")]


@contextmanager
def joined(address: str) -> Iterator[PrefectDaskClient]:
    """A client of a scheduler that has workers."""
    if not is_loopback(address) and not configured_url():
        raise InputError(
            f"The workers of {address} need a Prefect server that they can reach. Set PREFECT_API_URL to its address."
        )
    _check_certificates(address)
    try:
        client = PrefectDaskClient(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Check the address and any TLS certificate, "
            "or leave the address out to work on this machine."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=FIRST_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"The Dask scheduler at {address} has no workers. Start one: dask worker {address}"
            ) from error
        yield client


def _check_certificates(address: str) -> None:
    """Without them, Dask's client fails in a thread of its own and waits for ever."""
    remedy = (
        "Name its files in DASK_DISTRIBUTED__COMM__TLS__CA_FILE and DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT. "
        f"For the cluster of `metarank serve`, both are {CERTIFICATE} in its home."
    )
    try:
        context = Security().get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise InputError(f"Dask's TLS certificate cannot be read ({cause_of(error)}). {remedy}") from error
    if context is None and address.startswith(("tls://", "wss://")):
        raise InputError(f"The Dask scheduler at {address} needs a TLS certificate. {remedy}")


def check_workers(client: PrefectDaskClient, addresses: Collection[str]) -> list[str]:
    """Refuses workers of another release. One that cannot use its GPU gives it up, and a sentence says why."""
    warnings = []
    for address, answer in client.run(check_in, workers=list(addresses), on_error="return").items():
        if isinstance(answer, OSError):
            continue  # It has just died.
        release, fault = (f"none that works ({cause_of(answer)})", None) if isinstance(answer, Exception) else answer
        if release != RELEASE:
            raise InputError(
                f"This is MetaRank {RELEASE}, but the worker at {address} has {release}. "
                "Install the same release on both, and start the worker again."
            )
        if fault:
            warnings.append(f"The worker at {address} cannot use its GPU, and counts as a CPU worker. {fault}")
    return warnings


def distribute(
    client: PrefectDaskClient, work: Sequence[Work], settings: Settings, warn: Callable[[str], None]
) -> Iterator[tuple[Work, str | None]]:
    """Each unit as it ends, with the cause if it failed.

    Dask places the units, and sends one again if its worker dies. It blames that death on every task that was waiting
    there, so no more are in flight than there are workers to run them.
    """
    waiting, has_gpus, last_able, ended = deque(work), False, time.monotonic(), Event()
    running: dict[Future[Any], Work] = {}
    checked: set[str] = set()
    while waiting or running:
        ended.clear()
        outcomes = list(_collect(client, running))
        present = workers_of(client)
        if new := present.keys() - checked:
            for warning in check_workers(client, new):
                warn(warning)
            checked |= new
            present = {address: worker for address, worker in workers_of(client).items() if address in checked}
        workers = present.values()
        gpus = sum(bool(worker["resources"].get(GPU)) for worker in workers)
        # Remembered, so that fine-tuning waits for a GPU worker that is starting again.
        has_gpus = has_gpus or (gpus > 0 and settings.device != "cpu")
        while waiting and len(running) < len(workers):
            needs_gpu = has_gpus and bool(waiting[0].trainings)
            if needs_gpu and sum(bool(each.trainings) for each in running.values()) >= gpus:
                break
            unit, hosts = waiting.popleft(), [worker["host"] for worker in workers]
            placement = {"key": f"work-{uuid.uuid4().hex}", "resources": {GPU: 1} if needs_gpu else None}
            future = client.submit(do_work, unit, settings, hosts, return_type="state", **placement)
            future.add_done_callback(lambda _: ended.set())
            running[future] = unit
        yield from outcomes
        if outcomes or (gpus if has_gpus else workers):
            last_able = time.monotonic()
        elif time.monotonic() - last_able > max(settings.outage_seconds, RESTART_SECONDS):
            raise ConnectionError("The cluster has lost its workers. Finished work is kept; refresh again.")
        if not outcomes:
            ended.wait(CHECK_SECONDS)
    client.run(deliver_worker_reports, DELIVERY_SECONDS, on_error="ignore")


def workers_of(client: PrefectDaskClient) -> dict[str, dict[str, Any]]:
    if client.status != "running":
        raise ConnectionError("The Dask scheduler has gone. Finished work is kept; refresh again.")
    return client.scheduler_info(n_workers=-1)["workers"]


def _collect(client: PrefectDaskClient, running: dict[Future[Any], Work]) -> Iterator[tuple[Work, str | None]]:
    for future in [future for future in running if future.done()]:
        try:
            state = future.result(timeout=DELIVERY_SECONDS)
        except TimeoutError:
            continue  # Its worker died with the state, so Dask runs it again.
        except KilledWorker as error:
            state = Crashed(message=f"Its worker died each of the {error.allowed_failures + 1} times that it ran.")
            # Otherwise the UI would show it as running for ever.
            with suppress(PrefectException, HTTPError), get_client(sync_client=True) as server:
                server.set_task_run_state(future.task_run_id, state, force=True)  # type: ignore[attr-defined]
        except Exception as error:
            workers_of(client)  # Raises if the scheduler is to blame.
            state = Crashed(message=cause_of(error))
        yield running.pop(future), None if state.is_completed() else state.message or state.name
