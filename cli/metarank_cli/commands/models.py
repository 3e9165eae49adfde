"""The list of candidates."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from metarank_core.settings import Settings

HEADINGS = {
    "name": "model",
    "parameters": ">size",
    "input_size": ">px",
    "licence": "licence",
    "download_bytes": ">download",
    "history": ">history",
    "latency_ms": ">ms",
}


@command("Choose a model", "models", "objective")
def models(
    settings: Settings,
    limits: dict[str, Any],
    names: Annotated[
        list[str] | None, typer.Argument(help="As for --models, such as 'convnext_*', or auto for the shortlist.")
    ] = None,
    latency: Annotated[bool, typer.Option("--latency", help="Measure each on this machine.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the candidates within the limits, with their size, licence and download."""
    from metarank_core.ranking.request import Request
    from metarank_core.zoo.catalogue import download_bytes, gmacs
    from metarank_core.zoo.resolve import resolve_models

    allowed = Request.of(limits=limits).limits
    specs = resolve_models(",".join(names) if names else settings.models, allowed, device=settings.device)
    # The shortlist is given at once, so it neither reads the store nor runs a model unasked.
    automatic = names == ["auto"]
    history = {} if automatic else _datasets_by_model(settings)
    latencies = {}
    if latency or (allowed.max_latency_ms and not automatic):
        from metarank_core.features.latency import latencies_of

        latencies = latencies_of(specs)
    allowed.check(specs, latencies)
    specs = [spec for spec in specs if not allowed.broken_by(spec, latencies.get(spec.name))]
    rows: list[dict[str, Any]] = [
        spec.model_dump(include={"name", "parameters", "licence", "family", "pretraining"})
        | {
            "input_size": spec.preprocessing.size,
            "gmacs": (cost := gmacs(spec)) and round(cost, 2),
            "download_bytes": download_bytes(spec),
            "history": None if automatic else history.get(spec.identity, 0),
            "latency_ms": latencies.get(spec.name),
            "notes": spec.notes,
        }
        for spec in specs
    ]
    if as_json:
        return print_json({"models": rows})
    shown = [key for key in HEADINGS if any(row[key] is not None for row in rows)]
    print_table([HEADINGS[key] for key in shown], [[_cell(key, row[key]) for key in shown] for row in rows])
    for note in (note for spec in specs for note in spec.notes):
        say(note)
    return None


def _cell(key: str, value: Any) -> object:
    if key == "parameters" and value:
        return f"{value / 1e6:.1f}M"
    if key == "download_bytes":
        return f"{value / 1e6:,.0f} MB" if value else "-"
    return "-" if value is None else value


def _datasets_by_model(settings: Settings) -> dict[str, int]:
    from metarank_core.metadb.fit import history_of
    from metarank_core.metadb.snapshots import answering_snapshot

    store = open_store(settings)
    history = history_of(store, answering_snapshot(store), settings)
    runs = history.accuracies
    families = runs["dataset"].map(history.datasets["family"]).groupby(runs["model"]).nunique()
    return {model: int(count) for model, count in families.items()}
