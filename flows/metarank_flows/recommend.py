"""The recommend flow: store the answer for a registered dataset, and show it."""

import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from prefect import State, flow, get_run_logger
from prefect.states import Completed, Failed
from prefect_dask.client import PrefectDaskClient

from metarank_core.errors import InputError
from metarank_core.jobs.inbox.arrivals import answer_job, answer_registered, store_answer
from metarank_core.jobs.inbox.attempts import Job, RetryableError, attempt
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metadb.weights import share_weights
from metarank_core.ranking import wording
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.settings import Settings
from metarank_core.zoo.resolve import resolve_models
from metarank_flows.artifacts import publish_problem, publish_ranking
from metarank_flows.caller import current_caller
from metarank_flows.cluster import check_workers, joined, workers_of
from metarank_tasks.jobs import GPU, REFUSED, rank_models, value_of
from metarank_tasks.reporting import explained

# Someone is waiting for an answer, and nobody for one pair of a refresh.
PRIORITY = 10


@flow(name="recommend", flow_run_name="recommend for {dataset}", persist_result=False)
@explained
def recommend(dataset: str, store: str | None = None) -> State[Any]:
    """Rank the models for the latest version of a registered dataset."""
    settings = current_caller().settings_with(store=store)
    opened = Store(settings.store, settings.outage_seconds)
    catalogue = current_snapshot(opened).catalogue
    entry = catalogue.find(dataset) or catalogue.refuse(dataset, registered=True)
    job = answer_job(entry)
    location = opened.url_of(job.outcome_path)
    with joined(settings.scheduler) if settings.scheduler else nullcontext() as client:
        # Checked first: a cluster that is down is not the dataset's fault, and uses up none of its attempts.
        for warning in check_workers(client, workers_of(client)) if client else ():
            get_run_logger().warning("%s", warning)
        try:
            with attempt(opened, job) as is_last:
                models = resolve_models(settings.models, device=settings.device)
                share_weights(opened, models)
                result = _rank(client, entry.name, partial(answer_registered, settings, entry, models), settings)
                publish_ranking(store_answer(opened, entry, result), location)
                missing = " ".join(f"{each.name} is missing from the ranking: {each.reason}" for each in result.failed)
                if missing and not is_last:
                    raise RetryableError(missing)
        except InputError as error:
            return refusal(opened, job, error)
        except RetryableError as failure:
            return retry_later(failure)
    if missing:
        return Failed(name="Incomplete", message=f"{missing} Retry this run once that is mended.")
    return Completed(message=f"{wording.headline(result)}. The ranking is under Artifacts, and in {location}.")


def refusal(store: Store, job: Job, error: InputError) -> State[Any]:
    publish_problem(store, job, error)
    return Failed(name=REFUSED, message=str(error))


def retry_later(failure: RetryableError) -> State[Any]:
    return Failed(message=f"{failure} Another run will try again.")


def _rank(client: PrefectDaskClient | None, name: str, job: Callable[[], object], settings: Settings) -> Recommendation:
    if client is None:
        return value_of(rank_models(name, job, settings, False, return_state=True))
    workers = workers_of(client)
    # Preferred rather than reserved, which would keep the GPU from fine-tuning until a hang timed out.
    preferred = [address for address, worker in workers.items() if worker["resources"].get(GPU)] or list(workers)
    placement = {"workers": preferred, "allow_other_workers": True, "priority": PRIORITY, "return_type": "state"}
    future = client.submit(rank_models, name, job, settings, True, key=f"rank-{uuid.uuid4().hex}", **placement)
    return value_of(future.result())
