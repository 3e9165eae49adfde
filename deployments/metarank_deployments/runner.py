"""The process that runs a store's deployments for `metarank serve`, until it gets SIGTERM."""

import asyncio
import sys
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import StateType
from prefect.runner import Runner
from prefect.states import Crashed

from metarank_core.settings import Settings, load_settings
from metarank_deployments.definitions import deployments, start_watching
from metarank_flows.watch import open_runs

POLL_SECONDS = 2


def run(settings: Settings, ready: Path) -> None:
    """Creates the file `ready` once the deployments exist."""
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
        for orphan in open_runs(settings.store, None, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING):
            if not orphan.work_pool_name:
                client.set_flow_run_state(orphan.id, Crashed(message="`metarank serve` was killed."), force=True)


if __name__ == "__main__":
    run(load_settings(), Path(sys.argv[1]))
