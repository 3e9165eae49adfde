"""Deploy a store's flows to a Prefect work pool."""

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from metarank_core.errors import InputError
from metarank_core.settings import Settings
from metarank_deployments.definitions import deployments, settings_variables, start_watching
from metarank_flows.server import configured_url, connected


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
