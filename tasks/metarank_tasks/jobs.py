"""Tasks that do their job in a child process. A failure is their state, with the cause as its message."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

from distributed import Worker, get_worker, secede
from distributed.comm.addressing import get_address_host
from distributed.system import MEMORY_LIMIT
from prefect import State, get_run_logger
from prefect.states import Cancelled, Completed, Failed

from metarank_core.errors import InputError
from metarank_core.jobs.inbox.attempts import RetryableError
from metarank_core.jobs.refresh.work import Work
from metarank_core.settings import Settings
from metarank_core.version import __version__, code_key
from metarank_tasks.child import GIGABYTE, Child, JobAbandoned, Limits, do_unit, gpu_fault
from metarank_tasks.reporting import deliver_worker_reports, plain_task, proxy_exemption

GPU = "GPU"
# The name of the state in which bad input ends.
REFUSED = "Refused"
PROBE_SECONDS = 300
# Tells two builds of one version apart too.
RELEASE = f"{__version__} ({code_key()[:8]})"
# The part of a machine's memory that its workers' jobs divide between them by default.
MEMORY_SHARE = 0.8
# An answer takes minutes at most, and the features of one that is cut short are kept for the next attempt.
ANSWER_SECONDS = 3600


# A worker keeps one child, with its models and pictures, and does one unit at a time however many threads it has.
_child, _turn = Child(), threading.Lock()


def _do_work(work: Work, settings: Settings, hosts: Sequence[str]) -> State[Any]:
    """Score and fine-tune a pair, or describe a dataset. `hosts` has the host of each worker in the cluster."""
    worker = get_worker()
    # Dask may give a unit to a worker that has just started again, before it has checked in.
    if work.trainings and worker.state.total_resources.get(GPU) and (fault := _gpu_fault()):
        return Failed(message=fault)
    neighbours = hosts.count(get_address_host(worker.address)) or 1
    with _turn:
        try:
            report = _run(_child, partial(do_unit, work), _limits(settings, settings.pair_seconds, neighbours), True)
        except (InputError, RetryableError) as error:
            return _state_of(error)
        # After most CUDA errors, a process can never use the device again.
        if "CUDA" in (report.failure or ""):
            _child.close()
    if report.failure:
        return Failed(message=report.failure)
    return Completed(message=None if report.accuracy is None else f"Test result {report.accuracy:.2f}%")


# Under its own name the function is pickled by reference, and so finds the worker's child.
do_work = plain_task(name="work", task_run_name="{work.title}")(_do_work)


@plain_task(name="register", task_run_name="read {name}")
def register_arrival(name: str, job: Callable[[], object], settings: Settings) -> State[Any]:
    """Copy an arrival's pictures into the store."""
    return _run_alone(job, _limits(settings, settings.pair_seconds), False)


@plain_task(name="rank", task_run_name="rank models for {name}")
def rank_models(name: str, job: Callable[[], object], settings: Settings, on_worker: bool) -> State[Any]:
    """Score every candidate on a sample of the dataset."""
    if on_worker:
        # Gives the worker's only thread back, so that a dataset that hangs holds up no other work.
        secede()
    return _run_alone(job, _limits(settings, min(settings.pair_seconds, ANSWER_SECONDS)), on_worker)


def value_of(state: State[Any]) -> Any:
    """What the job of such a task returned, or else its error."""
    if not state.is_completed():
        raise (InputError if state.name == REFUSED else RetryableError)(state.message)
    return state.result()


async def check_in(dask_worker: Worker) -> tuple[str, str | None]:
    """Runs on a worker as it is first seen. Gives its release and, if it has to give up its GPU, the cause."""
    os.environ.update(proxy_exemption("127.0.0.1"))
    await deliver_worker_reports(0)
    fault = await asyncio.to_thread(_gpu_fault) if GPU in dask_worker.state.total_resources else None
    if fault:
        await dask_worker.set_resources(**{GPU: 0})
    return RELEASE, fault


@cache
def _gpu_fault() -> str | None:
    try:
        with closing(Child()) as child:
            return child.run(gpu_fault, Limits(PROBE_SECONDS, MEMORY_LIMIT))
    except RetryableError as error:
        return f"Trying the GPU failed. {error}"


def _run_alone(job: Callable[[], object], limits: Limits, on_worker: bool) -> State[Any]:
    try:
        with closing(Child()) as child:
            return Completed(data=_run(child, job, limits, on_worker))
    except (InputError, RetryableError) as error:
        return _state_of(error)


def _run[Value](child: Child, job: Callable[[], Value], limits: Limits, on_worker: bool) -> Value:
    if not on_worker:
        return child.run(job, limits, log=get_run_logger().log)
    worker = get_worker()
    key = worker.get_current_task()

    def is_wanted() -> bool:
        return getattr(worker.state.tasks.get(key), "state", None) not in (None, "cancelled")

    return child.run(job, limits, is_wanted, get_run_logger().log, worker.local_directory)


def _limits(settings: Settings, seconds: float, neighbours: int = 1) -> Limits:
    gigabytes = settings.pair_gigabytes
    return Limits(seconds, gigabytes * GIGABYTE if gigabytes else MEMORY_SHARE * MEMORY_LIMIT / neighbours)


def _state_of(error: Exception) -> State[Any]:
    if isinstance(error, JobAbandoned):
        return Cancelled(message=str(error))
    return Failed(name=REFUSED if isinstance(error, InputError) else "Failed", message=str(error))
