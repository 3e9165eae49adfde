"""Commands that look after a store."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import answer, print_json, print_table, say
from metarank_core.errors import listed as listed_names

if TYPE_CHECKING:
    from metarank_core.settings import Settings

Number = Annotated[int, typer.Argument(metavar="N", help="A number that `metarank snapshots` lists.")]


@command("Keep a store")
def status(settings: Settings, as_json: options.Json = False) -> None:
    """Count the store's datasets and its finished and failed pairs."""
    from metarank_core.jobs.history.status import status

    state = status(open_store(settings))
    answer(
        as_json,
        state,
        f"Store:    {state.store}",
        f"Snapshot: {state.snapshot or 'none'}"
        + (f", with recommendations pinned to {state.pinned}" if state.pinned else ""),
        f"Datasets: {state.datasets:,}" + (f" ({listed_names(state.names, 20)})" if state.names else ""),
        f"Pairs:    {state.pairs_done:,} done, {state.pairs_failed:,} failed"
        + (f", {state.pairs_withdrawn:,} rolled back" if state.pairs_withdrawn else ""),
        *(f"! {each.model or 'Describing'} on {each.dataset}: {each.reason}" for each in state.failures),
    )


@command("Keep a store")
def snapshots(settings: Settings, as_json: options.Json = False) -> None:
    """List the snapshots. With --json, also where their Parquet tables are."""
    from metarank_core.metadb.snapshots import all_snapshots

    opened = open_store(settings)
    listed = all_snapshots(opened)
    if as_json:
        rows = [
            each.model_dump(include={"number", "created", "reason"})
            | {
                "datasets": len(each.catalogue.names()),
                "tables": {name: opened.url_of(path) for name, path in each.tables.items()},
            }
            for each in listed
        ]
        print_json({"snapshot": listed[-1].number if listed else None, "snapshots": rows})
    elif listed:
        print_table(
            [">snapshot", ">made", ">datasets", "by"],
            [
                (each.number, f"{each.created.astimezone():%Y-%m-%d %H:%M}", len(each.catalogue.names()), each.reason)
                for each in listed
            ],
        )
    else:
        say("The store has no snapshots.")


@command("Keep a store")
def rollback(settings: Settings, number: Number, as_json: options.Json = False) -> None:
    """Go back to a snapshot's datasets and results. Rolling back to a later one undoes it."""
    from metarank_core.jobs.history import curate

    made = curate.rollback(open_store(settings), number).number
    answer(
        as_json, {"snapshot": made, "restored": number}, f"Snapshot {made} is current, and holds what {number} held."
    )


@command("Keep a store")
def pin(settings: Settings, number: Number, as_json: options.Json = False) -> None:
    """Answer every recommendation from one snapshot, while refreshes go on."""
    from metarank_core.jobs.history import curate

    made = curate.pin(open_store(settings), number).number
    answer(
        as_json, {"snapshot": made, "pinned": number}, f"Recommendations use snapshot {number} until `metarank unpin`."
    )


@command("Keep a store")
def unpin(settings: Settings, as_json: options.Json = False) -> None:
    """Answer from the current snapshot again."""
    from metarank_core.jobs.history import curate

    made = curate.pin(open_store(settings), None).number
    answer(as_json, {"snapshot": made or None, "pinned": None}, "Recommendations use the current snapshot.")


@command("Keep a store")
def remove(
    settings: Settings,
    name: Annotated[str, typer.Argument(help="A registered, verified or imported dataset.")],
    as_json: options.Json = False,
) -> None:
    """Take a dataset out of the history and out of later refreshes."""
    from metarank_core.jobs.history import curate
    from metarank_core.metadb.snapshots import current_snapshot

    opened = open_store(settings)
    entry = current_snapshot(opened).catalogue.find(name)
    made = curate.remove(opened, name).number
    kept = [f"Its pictures stay as {other}." for other in (entry.names if entry else ()) if other != name]
    sentence = f"Removed {name}. `metarank rollback {made - 1}` undoes it."
    answer(as_json, {"snapshot": made, "name": name}, sentence, *kept)


@command("Keep a store", "objective")
def export(
    settings: Settings,
    folder: Annotated[Path, typer.Argument(file_okay=False, help="Where to write the tables.")],
    snapshot: options.Snapshot = None,
    as_json: options.Json = False,
) -> None:
    """Write the history's accuracies, scores, utilities and datasets as CSV files."""
    from metarank_core.jobs.history.export import export_tables
    from metarank_core.metadb.snapshots import answering_snapshot

    opened = open_store(settings)
    files = export_tables(opened, answering_snapshot(opened, snapshot), settings, folder)
    answer(as_json, {"files": files}, *(f"Wrote {file}." for file in files))


@command("Keep a store")
def clean(
    settings: Settings,
    older_than: Annotated[
        float | None,
        typer.Option(parser=options.parse_seconds, metavar="TIME", help="Keep what was in use since. Default: 7d."),
    ] = None,
    pictures: Annotated[
        bool, typer.Option("--pictures", help="Also the pictures of removed or replaced datasets.")
    ] = False,
    weights: Annotated[bool, typer.Option("--weights", help="Also the copies of private checkpoints.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Delete cached features, answers, old tables and downloads that no registered dataset needs."""
    from metarank_core.jobs.history import clean as cleaning

    age = cleaning.RECENT if older_than is None else timedelta(seconds=older_than)
    result = cleaning.clean(open_store(settings), older_than=age, pictures=pictures, weights=weights, dry_run=dry_run)
    verb = "Deleted" if result.deleted else "Would delete"
    answer(as_json, result, f"{verb} {result.objects:,} objects, of {result.bytes / 1e6:,.1f} MB.")
