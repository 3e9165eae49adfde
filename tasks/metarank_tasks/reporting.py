"""Deliver what Prefect has queued for its server."""

import asyncio
from contextlib import suppress

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker


def deliver_reports(seconds: float) -> None:
    """Also lets go of the server: Prefect would send later events to the first one that it met."""
    for queue in (EventsWorker, APILogWorker):
        with suppress(TimeoutError):
            queue.drain_all(timeout=seconds, at_exit=False)


async def deliver_worker_reports(seconds: float) -> None:
    await asyncio.to_thread(deliver_reports, seconds)
