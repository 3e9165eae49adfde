"""Commands that read a whole dataset."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import answer, print_json, progress_bars

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions
    from metarank_core.settings import Settings


@command("Choose a model")
def inspect(settings: Settings, reading: ReadOptions, data: options.Data, as_json: options.Json = False) -> None:
    """Say how the data is read, and find unreadable files, duplicates, leaks and conflicting labels."""
    from metarank_cli.views.health import show_health
    from metarank_core.datasets.health import inspect_dataset
    from metarank_core.metadb.opening import open_data
    from metarank_core.ranking.result import Health

    with open_data(open_store(settings), data, reading) as dataset, progress_bars() as progress:
        health = Health.of(inspect_dataset(dataset, partial(progress, "Reading pictures")))
    (print_json if as_json else show_health)(health)


@command("Build a history")
def register(
    settings: Settings,
    reading: ReadOptions,
    data: options.Data,
    name: Annotated[str | None, typer.Option(help="Default: the name of the folder or file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Copy a dataset into the store, for the next refresh to fine-tune every model on."""
    from metarank_core.metadb import register as registering

    with progress_bars() as progress:
        result = registering.register(open_store(settings), data, name, reading, progress)
    sizes = ", ".join(f"{count:,} {split}" for split, count in result.sizes.items())
    outcome = f"Registered {result.name}" if result.new else f"These pictures were registered already, as {result.name}"
    skipped = [f"Left out {len(result.skipped):,} files; `metarank inspect` names them."] if result.skipped else []
    answer(as_json, result, f"{outcome} ({sizes}).", *result.warnings, *skipped)
