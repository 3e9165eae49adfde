"""The event that tells deployments of a new snapshot."""

from prefect.events import emit_event

from metarank_core.keys import content_key

SNAPSHOT_CREATED = "metarank.snapshot.created"


def store_resource(url: str) -> str:
    """The id under which a store's events are sent."""
    return f"metarank.store.{content_key(url.rstrip('/'))}"


def announce_snapshot(url: str, number: int) -> None:
    resource = {"prefect.resource.id": store_resource(url), "prefect.resource.name": url}
    emit_event(SNAPSHOT_CREATED, resource, payload={"store": url, "snapshot": number})
