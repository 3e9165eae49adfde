"""The main job, and its answer on one screen."""

import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import print_json, print_table, progress_bars, say
from metarank_core.errors import listed
from metarank_core.ranking import wording

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions
    from metarank_core.ranking.recommendation import Recommendation
    from metarank_core.settings import Settings

MAX_ROWS, MAX_CAUTIONS = 10, 6
# Options of `recommend` that `train` lacks, with and without a value.
NOT_FOR_TRAINING = ("--report", "--verify", "--output", "--method", "--snapshot")
FLAGS = ("--json", "--all-pictures", "--latency")

Method = Annotated[str, typer.Option(metavar="NAME", help="fused, metarank (the paper's method), static, or a metric.")]
_verifying = partial(typer.Option, rich_help_panel="Fine-tuning the favourites")


@command("Choose a model", "models", "objective", "view", "recipe", "steps")
def recommend(
    settings: Settings,
    reading: ReadOptions,
    limits: dict[str, Any],
    data: options.Data,
    method: Method = "fused",
    report: options.Report = None,
    all_pictures: Annotated[bool, typer.Option("--all-pictures", help="Score every model on 1,024 pictures.")] = False,
    latency: Annotated[bool, typer.Option("--latency", help="Measure latency, and use it as the cost.")] = False,
    verify: Annotated[int, _verifying(min=0, metavar="K", help="Really fine-tune the top K.", show_default=False)] = 0,
    budget: Annotated[
        float | None,
        typer.Option(parser=options.parse_seconds, metavar="TIME", help="For --verify, or else train's."),
    ] = None,
    output: Annotated[
        Path | None, _verifying(metavar="FOLDER", help="For the winner. Default: NAME-finetuned.")
    ] = None,
    snapshot: options.Snapshot = None,
    as_json: options.Json = False,
) -> None:
    """Rank pretrained models for your pictures, or for a registered dataset."""
    asked = {"method": method, "all_pictures": all_pictures, "latency": latency, "snapshot": snapshot, **limits}
    _run(
        settings,
        data,
        sys.argv[2:],
        report,
        as_json,
        options=reading,
        verify=verify,
        budget=budget,
        output=output,
        **asked,
    )


@command("Choose a model", "models")
def demo(
    settings: Settings, method: Method = "fused", report: options.Report = None, as_json: options.Json = False
) -> None:
    """Rank the models for 400 handwritten digits that come with scikit-learn."""
    from metarank_core.jobs.recommend.demo import demo_dataset

    data = str(demo_dataset())
    _run(settings, data, [data, *sys.argv[2:]], report, as_json, method=method)


def _run(
    settings: Settings, data: str, arguments: Sequence[str], report: Path | None, as_json: bool, **asked: Any
) -> None:
    from metarank_core.jobs.recommend import entry
    from metarank_core.metadb.opening import open_data

    options.check_report(report)
    with progress_bars() as progress:
        result = entry.recommend(data, progress=progress, started=options.STARTED, **dict(settings), **asked)
    steps = _next_steps(result, arguments)
    if as_json:
        print_json(result)
    else:
        _show(result, steps)
    if report:
        from metarank_cli.report.page import write_report

        with open_data(open_store(settings), data, asked.get("options")) as dataset:
            write_report(report, result, dataset, steps)
        if not as_json:
            say(f"The report is in {report}.")


def _show(result: Recommendation, steps: dict[str, str]) -> None:
    say(f"{wording.headline(result)} ({result.dataset}: {wording.size_of(result.health)})", "bold")
    for sentence in wording.summary(result):
        say(sentence)
    cautions = wording.cautions(result)
    for caution in cautions[:MAX_CAUTIONS]:
        say(f"! {caution}", "yellow")
    if len(cautions) > MAX_CAUTIONS:
        say(f"! --report has {len(cautions) - MAX_CAUTIONS} more findings.", "yellow")

    say()
    (header, rows), models = wording.table(result), [*result.models, *result.over_limits]
    shown = [row for row, model in enumerate(models) if (model.on_front if model.over_limit else row < MAX_ROWS)]
    styles = ["dim" if models[row].over_limit else "bold" if row == 0 else None for row in shown]
    print_table(header, [rows[row] for row in shown], styles)
    hidden = f" {len(rows) - len(shown)} more are in --json and --report." if len(shown) < len(rows) else ""
    say(wording.legend(result) + hidden, "dim")
    if result.verification:
        say()
        print_table(*wording.verification_table(result.verification))
    for purpose, line in steps.items():
        say(f"{purpose}: {line}", "cyan", wrap=False)


def _next_steps(result: Recommendation, arguments: Sequence[str]) -> dict[str, str]:
    """What to do next, and the line that does it."""
    if result.verification and result.verification.weights:
        return {"Use the winner": shlex.join(["metarank", "predict", result.verification.weights, "PICTURES"])}
    if not result.beats_guessing:
        return {}
    steps = {"Train the model": shlex.join(["metarank", "train", *_without(arguments, NOT_FOR_TRAINING)])}
    if result.likely_better:
        again = ["metarank", "recommend", *_without(arguments, ("--models", "--report")), "--models", "auto"]
        steps[f"Try {listed(result.likely_better)}, which are likely to do better"] = shlex.join(again)
    return steps


def _without(arguments: Sequence[str], names: Sequence[str]) -> list[str]:
    """The arguments but for the flags, and for some options and their values."""
    kept, remaining = [], iter(arguments)
    for argument in remaining:
        if argument in names:
            next(remaining, None)
        elif argument.partition("=")[0] not in (*names, *FLAGS):
            kept.append(argument)
    return kept
