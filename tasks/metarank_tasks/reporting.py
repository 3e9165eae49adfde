"""How flows and tasks report to Prefect's server."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from urllib.request import getproxies_environment

from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.events.worker import EventsWorker
from prefect.exceptions import CancelledRun, FailedRun, TerminationSignal
from prefect.logging.handlers import APILogWorker
from prefect.states import Failed

from metarank_core.errors import InputError

# Their messages say all that an operator needs.
EXPECTED = (InputError, OSError)


# The store's keys decide what is done, so Prefect neither caches nor keeps a result.
plain_task = partial(task, cache_policy=NO_CACHE, persist_result=False)


def explained[**Parameters](function: Callable[Parameters, State[Any]]) -> Callable[Parameters, State[Any]]:
    """An expected error ends the flow with its message and no traceback. A caller in Python still gets the error."""

    @wraps(function)
    def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> State[Any]:
        try:
            return function(*arguments, **options)
        except EXPECTED as error:
            return Failed(message=str(error), data=error)

    return run


def _adds_to_the_state(record: logging.LogRecord) -> bool:
    """Prefect logs a traceback of its own code for each run that returns a failed state, or is told to stop."""
    error = record.exc_info[1] if record.exc_info else None
    if str(record.msg).startswith("Engine execution"):
        return not isinstance(error, (*EXPECTED, FailedRun, CancelledRun, TerminationSignal))
    return not str(record.msg).startswith("Task run failed with state")


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_adds_to_the_state)


def proxy_exemption(host: str) -> dict[str, str]:
    """The variables that keep requests to a host from the environment's proxy, if there is one."""
    proxies = getproxies_environment()
    exempt = list(filter(None, proxies.pop("no", "").split(",")))
    if not proxies or {host, "*"} & set(exempt):
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join([*exempt, host]))


def deliver_reports(seconds: float) -> None:
    """Also lets go of the server: Prefect would send later events to the first one that it met."""
    for queue in (EventsWorker, APILogWorker):
        with suppress(TimeoutError):
            queue.drain_all(timeout=seconds, at_exit=False)


async def deliver_worker_reports(seconds: float) -> None:
    await asyncio.to_thread(deliver_reports, seconds)
