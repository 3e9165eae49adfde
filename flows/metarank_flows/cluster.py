"""Start a Dask cluster on this machine, or join one."""

import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dask.system import CPU_COUNT
from distributed import LocalCluster
from prefect_dask.client import PrefectDaskClient

from metarank_core.errors import InputError
from metarank_flows.addresses import is_loopback
from metarank_flows.server import configured_url
from metarank_tasks.processes import python_process

GPU = "GPU"
LOOPBACK = "127.0.0.1"
# Small networks gain little from more threads than this, so larger machines get more workers.
CORES_PER_WORKER = 4
START_SECONDS = 300
CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 30


@contextmanager
def local_cluster(workers: int | None = None, logs: Path | None = None) -> Iterator[str]:
    """Yields the scheduler's address. Workers that die are started again; they write `workers.log` in `logs`.

    Each task brings the Prefect server's URL with it, so one cluster can serve any server.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="metarank-cluster-")))
        log = (logs or scratch) / "workers.log"
        output = stack.enter_context(log.open("ab"))
        cluster = stack.enter_context(
            LocalCluster(
                n_workers=0,
                host=LOOPBACK,
                protocol="tcp://",
                dashboard_address=f"{LOOPBACK}:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
        )
        processes = []
        for environment in worker_environments(workers, visible_gpus(), CPU_COUNT):
            arguments = [
                *("distributed.cli.dask_worker", cluster.scheduler_address, "--host", LOOPBACK, "--nthreads", "1"),
                *("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0", "--local-directory", str(scratch)),
                # Dask's monitor would pause healthy workers; each unit's memory is bounded instead.
                *("--memory-limit", "0"),
                *(("--resources", f"{GPU}=1") if "CUDA_VISIBLE_DEVICES" in environment else ()),
            ]
            process = python_process(arguments, os.environ | environment, stdout=output, stderr=subprocess.STDOUT)
            processes.append(stack.enter_context(process))
        deadline = time.monotonic() + START_SECONDS
        while len(cluster.scheduler.workers) < len(processes):
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                raise OSError(f"The Dask workers did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)
        yield cluster.scheduler_address


def worker_environments(workers: int | None, gpus: list[str], cores: int) -> list[dict[str, str]]:
    """What each worker is given: its share of the cores and, in turn, one of the GPUs."""
    count = workers or len(gpus) or max(min(cores, 2), cores // CORES_PER_WORKER)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cores // count or 1))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}) for index in range(count)]


def visible_gpus() -> list[str]:
    """Asks the driver, since importing torch takes seconds."""
    listed = []
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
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
    try:
        client = PrefectDaskClient(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Check the address, or leave it out to work on this machine."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=FIRST_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"The Dask scheduler at {address} has no workers. Start one: dask worker {address}"
            ) from error
        yield client
