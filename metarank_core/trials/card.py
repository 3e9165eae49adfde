"""The files that describe a finished run: its model card, its result and its confusion matrix."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from metarank_core.datasets.own_files import RECORD_FILE
from metarank_core.errors import listed
from metarank_core.files import atomic_write
from metarank_core.model.folder import CARD_FILE, CLASSIFIER_FILE, ONNX_FILE, PRIVATE_FILES, read_record
from metarank_core.model.record import ModelRecord
from metarank_core.spreadsheets import write_csv
from metarank_core.trial import KINDS
from metarank_core.trials.result import TrainResult


def write_result(folder: Path, result: TrainResult) -> None:
    judgement = result.judgement
    rows = ([name, *row] for name, row in zip(judgement.classes, judgement.confusion, strict=True))
    write_csv(folder / "confusion.csv", ["true \\ predicted", *judgement.classes], rows)
    texts = {"result.json": result.model_dump_json(indent=2), CARD_FILE: _card(read_record(folder), result)}
    for name, text in texts.items():
        with atomic_write(folder / name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def _card(record: ModelRecord, result: TrainResult) -> str:
    """It is meant to be shared, so it quotes no note on the data and no error: those name files."""
    header, trials = result.table()
    outcomes = ["Chosen" if trial.chosen else "" for trial in result.trials]
    classes = ((name, *each.model_dump().values()) for name, each in result.judgement.per_class.items())
    parts = [
        f"# A classifier for {_plain(result.dataset)}",
        _plain(f"{result.headline}. {result.summary}"),
        *(f"- {_plain(caveat)}" for caveat in result.caveats),
        "## Using it",
        "```\nmetarank predict THIS_FOLDER IMAGES\n```",
        _in_library(record, result),
        "To prepare an image without MetaRank:",
        "\n".join(f"{number}. {step}" for number, step in enumerate(record.input_steps, start=1)),
        "## Training",
        f"MetaRank {record.version} made it on {result.device}, from {_plain(record.source)} ({KINDS[record.kind]}). "
        f"The licence of those weights, {_plain(record.licence)}, applies to it. `{RECORD_FILE}` has the recipe.",
        *_blend(record),
        _table(header, ([*row[:-1], outcome] for row, outcome in zip(trials, outcomes, strict=True))),
        "## Sharing it",
        _sharing(record),
        "## Classes",
        "It gives every image one of these classes, also an image that belongs to none.",
        _table(["class", "images evaluated", "recall", "precision"], classes),
    ]
    return "\n\n".join(parts) + "\n"


def _in_library(record: ModelRecord, result: TrainResult) -> str:
    if record.needs_module:
        return "The folder holds no code, so in Python it needs the original module: `load(folder, module=...)`."
    loads = "`config.json` and `model.safetensors` load in the base model's own library"
    if result.linear_head_accuracy is None:
        return f"{loads}."
    scores = f"scores {result.linear_head_accuracy:.1f}% on the same images, against {result.accuracy:.1f}%"
    if record.blend:
        return f"{loads}, but as the fine-tuned network alone. That {scores}."
    return f"{loads}, but with a linear head in place of the classifier. That head {scores}."


def _blend(record: ModelRecord) -> list[str]:
    if not (blend := record.blend):
        return []
    features = "its earlier depths"
    if frozen := blend.frozen:
        size = frozen.preprocessing.size
        features = f"frozen {_plain(frozen.source)} at {size} pixels, whose licence is {_plain(frozen.licence)}"
    return [
        f"Its logits are {blend.network_weight:.2f} times the fine-tuned network's, plus {blend.classifier_weight:.2f} "
        f"times those of a classifier on {features}."
    ]


def _sharing(record: ModelRecord) -> str:
    private = listed([f"`{name}`" for name in PRIVATE_FILES])
    text = (
        f"Leave out {private}, which name your image files. The model works without them, and `.gitignore` keeps "
        "them out of git and of uploads to the Hugging Face Hub. The other files hold the classes, but no paths."
    )
    if record.kind == "finetuned":
        return f"{text} Like any trained weights, these can give hints of the training images."
    return (
        f"{text} `{CLASSIFIER_FILE}` and any `{ONNX_FILE}` hold the features of every training image. Whoever has an "
        "image can tell from them whether the model was trained on it, and under which label."
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[name.lstrip(">") for name in header], ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(_plain("-" if cell is None else cell) for cell in line) + " |" for line in lines)


def _plain(value: object) -> str:
    """Users' names stay text in Markdown."""
    return "".join("\\" + each if each in "\\`*[]<>|" else each for each in " ".join(str(value).split()))
