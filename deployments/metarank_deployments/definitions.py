"""A store's deployments: when each flow runs, how many of its runs at once, and in which work pool."""

import json
from datetime import UTC, datetime
from typing import Any

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Interval
from prefect.types.entrypoint import EntrypointType

from metarank_core import __version__
from metarank_core.errors import InputError
from metarank_core.metadb.keys import INBOX
from metarank_core.settings import Settings
from metarank_flows.artifacts import text
from metarank_flows.events import DATASET_ARRIVED, DATASET_REGISTERED, SNAPSHOT_CREATED, store_resource, store_tag
from metarank_flows.fit import fit
from metarank_flows.recommend import recommend
from metarank_flows.refresh import refresh
from metarank_flows.server import configured_url, connected
from metarank_flows.watch import SHIFT_SECONDS, register, watch

DATASETS_AT_ONCE = 4
# Counted from here, a schedule is the same after a restart, and a watch knows when its shift ends.
EPOCH = datetime.fromtimestamp(0, UTC)


def deployments(settings: Settings) -> list[RunnerDeployment]:
    """Their runs take the settings from the environment."""

    tag, store = store_tag(settings.store), settings.store
    models = f"the models {', '.join(settings.models)}" if settings.models else "the default models"

    def define(flow: Flow[..., Any], purpose: str, when: dict[str, Any], **parameters: Any) -> RunnerDeployment:
        return RunnerDeployment.from_flow(
            flow,
            name=f"{flow.name}-{tag}",
            description=text(purpose),
            tags=[tag],
            parameters={name: value for name, value in {"store": store, **parameters}.items() if value is not None},
            version=__version__,
            paused=False,
            entrypoint_type=EntrypointType.MODULE_PATH,
            **when,
        )

    def every(seconds: float) -> dict[str, Any]:
        # A run that meets another is cancelled, so late ones do not queue up.
        alone = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
        return {"schedule": Interval(seconds, anchor_date=EPOCH), "concurrency_limit": alone}

    def after(event: str, *parameters: str, at_once: int) -> dict[str, Any]:
        trigger = DeploymentEventTrigger.model_validate(
            {
                "name": f"{event} in {tag}",
                "expect": [event],
                "match": {"prefect.resource.id": store_resource(settings.store)},
                "parameters": {name: f"{{{{ event.payload.{name} }}}}" for name in parameters},
            }
        )
        return {"triggers": [trigger], "concurrency_limit": at_once}

    return [
        define(
            refresh,
            f"Fine-tunes {models} on each dataset in {store} that lacks results, by the {settings.recipe} recipe.",
            every(settings.refresh_seconds),
            models=list(settings.models) or None,
            steps=settings.steps,
        ),
        define(
            fit,
            f"Learns from each new snapshot of {store}.",
            after(SNAPSHOT_CREATED, at_once=1),
            starter=settings.starter,
        ),
        define(
            register,
            f"Reads each upload in {store}/{INBOX}.",
            after(DATASET_ARRIVED, "arrival", "version", at_once=DATASETS_AT_ONCE),
        ),
        define(
            recommend,
            f"Ranks {models} for each new dataset in {store}.",
            after(DATASET_REGISTERED, "dataset", at_once=DATASETS_AT_ONCE),
        ),
        define(
            watch,
            f"Looks at {store} every {settings.watch_seconds:g} seconds, starts runs and lists the open problems.",
            every(max(SHIFT_SECONDS, settings.watch_seconds)),
        ),
    ]


def start_watching(settings: Settings) -> None:
    """Without waiting for the next shift."""
    tag = store_tag(settings.store)
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(client.read_deployment_by_name(f"{watch.name}/{watch.name}-{tag}").id)


def settings_variables(settings: Settings) -> dict[str, str]:
    """The settings that were chosen, as an environment. No setting holds a credential."""
    chosen = settings.model_dump(mode="json", include=settings.model_fields_set | {"store"}, exclude_none=True)
    return {
        f"METARANK_{name.upper()}": ",".join(value) if name == "models" else _text(value)
        for name, value in chosen.items()
    }


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def deploy(settings: Settings, work_pool: str, image: str | None = None) -> list[str]:
    """Create or update the deployments, and return their names. Credentials are the pool's to supply."""
    if not configured_url():
        raise InputError("Set PREFECT_API_URL to the Prefect server that has the work pool.")
    with connected():
        _check_pool(work_pool, image)
        defined = deployments(settings)
        for deployment in defined:
            deployment.job_variables = {"env": settings_variables(settings)}
            deployment.apply(work_pool_name=work_pool, image=image)
        start_watching(settings)
    return [deployment.full_name for deployment in defined]


def _check_pool(name: str, image: str | None) -> None:
    try:
        with get_client(sync_client=True) as client:
            pool = client.read_work_pool(name)
    except ObjectNotFound:
        raise InputError(f"There is no work pool named {name!r}. `prefect work-pool create` makes one.") from None
    takes_image = "image" in pool.base_job_template.get("variables", {}).get("properties", {})
    if image and not takes_image:
        raise InputError(f"{name} is a {pool.type} pool, which runs no image. Leave out --image.")
