"""Commands that train a model and use it."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metarank_cli import options
from metarank_cli.options import command, open_store
from metarank_cli.terminal import print_json, print_table, progress_bars, say
from metarank_core.errors import InputError, listed

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions, Skipped
    from metarank_core.model.results import Prediction
    from metarank_core.settings import Settings
    from metarank_core.trials.result import TrainResult

INTERRUPTED = 130
MAX_NOTES, MAX_CLASSES = 6, 20

Folder = Annotated[Path, typer.Argument(help="The folder that `train` wrote.", show_default=False)]


@command("Train a model", "models", "objective", "view", "recipe", "steps")
def train(
    settings: Settings,
    reading: ReadOptions,
    limits: dict[str, Any],
    data: options.Data,
    budget: Annotated[
        float | None,
        typer.Option(parser=options.parse_seconds, metavar="TIME", help="For the whole command. Default: 5m."),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For the model. Default: NAME-model.")] = None,
    from_model: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Go on from a trained model, on its images and more.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="The side of the model's input. Default: planned.")
    ] = None,
    report: options.Report = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also export the model to ONNX.")] = False,
    as_json: options.Json = False,
) -> None:
    """Train the best classifier of your pictures that the time allows."""
    from metarank_core.jobs.train import entry
    from metarank_core.ranking.request import DEFAULT_BUDGET

    options.check_report(report)
    budget = DEFAULT_BUDGET if budget is None else budget
    asked = {"budget": budget, "output": output, "onnx": onnx, "from_model": from_model, **limits}
    try:
        with progress_bars() as progress:
            result = entry.train(
                data, options=reading, progress=progress, started=options.STARTED, size=size, **asked, **dict(settings)
            )
    except KeyboardInterrupt as interrupt:
        print("Stopped.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    usage = shlex.join(["metarank", "predict", result.output, "PICTURES"])
    if as_json:
        print_json(result)
    else:
        _show(result, usage)
    if report:
        from metarank_cli.report.page import thumbnails, write_page
        from metarank_core.metadb.opening import open_data

        with open_data(open_store(settings), data, reading) as dataset:
            pictures = thumbnails(dataset, [mistake.path for mistake in result.judgement.mistakes])
        write_page(report, "trained.html", result=result, judgement=result.judgement, pictures=pictures, usage=usage)
        if not as_json:
            say(f"The report is in {report}.")


@command("Train a model")
def predict(
    model: Folder,
    paths: Annotated[list[str], typer.Argument(help="Pictures, folders or archives.", show_default=False)],
    table: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", dir_okay=False, help="Write the predictions to a table.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace that table even if it holds your work.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Classify pictures with a trained model."""
    from metarank_cli import prediction_table
    from metarank_core.model.predictor import Predictor
    from metarank_core.progress import silent
    from metarank_core.results import SkippedFile

    if table and not overwrite:
        prediction_table.check_replaceable(table)
    counts = Counter[str]()
    predictions: list[Prediction] = []
    skipped: list[Skipped] = []

    def classify() -> Iterator[Prediction]:
        with progress_bars() if table or as_json else nullcontext(silent) as progress:
            for each in Predictor(model).stream(paths, progress):
                if isinstance(each, tuple):
                    skipped.append(each)
                    continue
                counts[each.label] += 1
                if as_json:
                    predictions.append(each)
                yield each
        if not counts:
            raise InputError(f"No image could be read. For example, {skipped[-1].path!r}: {skipped[-1].reason}.")

    if table:
        prediction_table.write(table, classify())
    else:
        for prediction in classify():
            if not as_json:
                say(f"{prediction.path}: {prediction.label} ({prediction.confidence:.0%})", wrap=False)
    if as_json:
        print_json({"predictions": predictions, "skipped": [SkippedFile(**each._asdict()) for each in skipped]})
        return
    for path, reason in skipped:
        say(f"! Skipped {path}: {reason}.", "yellow")
    if table:
        shares = listed([f"{count:,} {label}" for label, count in counts.most_common()])
        say(f"{table} has {counts.total():,} predictions: {shares}.")


@command("Train a model")
def evaluate(
    settings: Settings, reading: ReadOptions, model: Folder, data: options.Data, as_json: options.Json = False
) -> None:
    """Evaluate a trained model on labelled images that it was not trained on."""
    from metarank_core.jobs.evaluate import load

    with progress_bars() as progress:
        found = load(model).evaluate(data, reading, progress, store=settings.store)
    if as_json:
        print_json(found)
        return
    say(
        f"{found.accuracy:.1f}% accuracy, {found.balanced_accuracy:.1f}% balanced accuracy and "
        f"{found.macro_f1:.1f}% macro F1, on {found.pictures:,} pictures",
        "bold",
    )
    for note in found.notes:
        say(note)
    if found.skipped:
        say(f"! Skipped {listed([each.path for each in found.skipped])}.", "yellow")
    taken_for = {truth: f"{label} ({count})" for truth, label, count in reversed(found.confusions())}
    judged = sorted((figures.recall, name) for name, figures in found.per_class.items() if figures.recall is not None)
    rows = (
        [name, found.per_class[name].pictures, f"{recall:.1f}%", taken_for.get(name, "")]
        for recall, name in judged[:MAX_CLASSES]
    )
    say()
    print_table(["class", ">pictures", ">recall", "most often taken for"], rows)
    if len(judged) > MAX_CLASSES:
        say("These are the hardest classes; --json has them all.", "dim")


def _show(result: TrainResult, usage: str) -> None:
    say(result.headline, "bold")
    say(result.summary)
    for note in result.notes[:MAX_NOTES]:
        say(f"! {note}", "yellow")
    if len(result.notes) > MAX_NOTES:
        say(f"! The folder's result.json has {len(result.notes) - MAX_NOTES} more notes.", "yellow")
    say()
    print_table(*result.table())
    say(
        f"It took {result.seconds:.0f} s on {result.device}."
        + (f" The export is {result.onnx}." if result.onnx else ""),
        "dim",
    )
    if result.linear_head_accuracy is not None:
        part = "is the fine-tuned network alone, which" if result.kind == "blend" else "has a linear head that"
        say(f"Loaded in timm or Transformers, it {part} scores {result.linear_head_accuracy:.1f}%.", "dim")
    say(f"Use the model: {usage}", "cyan", wrap=False)
