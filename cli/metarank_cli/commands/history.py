"""Commands that build a history and judge it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import answer, duration, print_json, print_table, progress_bars, say
from metarank_core.errors import InputError

if TYPE_CHECKING:
    from metarank_core.metadb.store import Store
    from metarank_core.settings import Settings

MAX_LISTED = 30


@command("Build a history", *options.REFRESH_SETTINGS)
def refresh(
    settings: Settings,
    datasets: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these registered datasets, with commas.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Compute the chosen pairs again, even if done.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the work and estimate its time.")] = False,
    as_json: options.Json = False,
) -> None:
    """Score and fine-tune every (model, dataset) pair that is not done, then make a snapshot. Exits 1 if any failed."""
    opened = open_store(settings)
    names = [name.strip() for name in (datasets or "").split(",") if name.strip()]
    if dry_run:
        return _show_plan(opened, settings, force, names, as_json)
    from metarank_flows.launch import run_refresh

    with progress_bars() as progress:
        summary = run_refresh(settings, progress, force, names)
    failures = [f"! {each.model or 'Describing'} on {each.dataset}: {each.reason}" for each in summary.failures]
    counts = f"{summary.computed:,} pairs computed, {summary.reused:,} reused, {summary.failed:,} failed."
    state = f"Snapshot {summary.snapshot} is current." if summary.snapshot else "Add datasets with `metarank register`."
    answer(
        as_json,
        summary,
        f"{counts} {state}",
        *_left_out(summary.withdrawn, summary.postponed),
        *summary.notes,
        *failures[:MAX_LISTED],
    )
    raise typer.Exit(1 if summary.failures else 0)


def _left_out(withdrawn: int, postponed: int) -> list[str]:
    reasons = {
        "were rolled back; --force computes them again": withdrawn,
        "keep failing and wait for a later refresh; naming their datasets in --datasets tries them now": postponed,
    }
    return [f"{count:,} pairs {reason}." for reason, count in reasons.items() if count]


def _show_plan(store: Store, settings: Settings, force: bool, datasets: list[str], as_json: bool) -> None:
    from metarank_core.jobs.refresh.estimate import estimate
    from metarank_core.jobs.refresh.plan import plan_refresh

    plan = plan_refresh(store, settings, force, datasets)
    work = estimate(store, plan)
    seconds = round(sum(each.seconds for each in work))
    if as_json:
        return print_json({"computed": 0, "reused": plan.reused, "failed": 0, "work": work, "seconds": seconds})
    if work:
        rows = [(each.dataset, each.model, ", ".join(each.needs), duration(each.seconds)) for each in work]
        print_table(["dataset", "model", "needs", ">time"], rows[:MAX_LISTED])
    for line in _left_out(plan.withdrawn, plan.postponed):
        say(line)
    return say(f"{len(work):,} pairs to compute, in about {duration(seconds)} on one worker; {plan.reused:,} are done.")


@command("Build a history", "objective")
def fit(settings: Settings, as_json: options.Json = False) -> None:
    """Fit the selector to the current snapshot."""
    from metarank_flows.launch import run_fit

    summary = run_fit(settings)
    answer(as_json, summary, f"Fitted to {summary.datasets:,} datasets, at snapshot {summary.snapshot or 0}.")


@command("Build a history", "objective")
def import_(
    settings: Settings,
    accuracies: Annotated[
        Path, typer.Option(metavar="CSV", help="Columns: dataset, model, accuracy, and perhaps recipe.")
    ],
    scores: Annotated[Path | None, typer.Option(metavar="CSV", help="Columns: dataset, model, metric, score.")] = None,
    datasets: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Columns: dataset, and any meta-features.")
    ] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Read only these rows.")] = None,
    as_json: options.Json = False,
) -> None:
    """Add past fine-tuning results to the history."""
    from metarank_core.jobs.history.imports import import_results

    if malformed := [condition for condition in where or [] if "=" not in condition]:
        raise InputError(f"--where takes COLUMN=VALUE, not {malformed[0]!r}.")
    opened = open_store(settings)
    conditions = {column: value for column, _, value in (condition.partition("=") for condition in where or [])}
    summary = import_results(opened, accuracies, scores, datasets, objective=settings.objective, where=conditions)
    sentence = (
        f"Imported {summary.accuracies:,} accuracies and {summary.scores:,} scores, of {summary.models:,} models "
        f"on {summary.datasets:,} datasets, as snapshot {summary.snapshot}."
    )
    answer(as_json, summary, sentence, *summary.notes)


@command("Build a history", "objective")
def backtest(
    settings: Settings,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the rival selectors and the scenarios.")] = False,
    snapshot: options.Snapshot = None,
    as_json: options.Json = False,
) -> None:
    """Hold out each dataset of the history in turn, and compare the ways of ranking its models."""
    from metarank_cli.views.backtest import show_backtest
    from metarank_core.jobs.history.embeddings import with_task_embeddings
    from metarank_core.metadb.fit import history_of
    from metarank_core.metadb.snapshots import answering_snapshot
    from metarank_core.selection.backtest import folds

    opened = open_store(settings)
    history = history_of(opened, chosen := answering_snapshot(opened, snapshot), settings)
    if not quick:
        history = with_task_embeddings(opened, chosen, history, settings)
    with progress_bars() as progress:
        result = folds.backtest(history, partial(progress, "Holding out datasets"), quick)
    (print_json if as_json else show_backtest)(result)
