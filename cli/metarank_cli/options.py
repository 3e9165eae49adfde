"""Options that several commands share."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions
    from metarank_core.metadb.store import Store as OpenStore
    from metarank_core.settings import Settings


def _quantity(text: str, units: Mapping[str, float], examples: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)", text.strip().lower().replace("_", ""))
    if not found or found[2] not in units:
        raise typer.BadParameter(f"{text!r} is not like {examples}.")
    return float(found[1]) * units[found[2]]


def parse_count(text: str) -> float:
    return _quantity(text, {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}, "10M, 500k or 2500000")


def parse_seconds(text: str) -> float:
    return _quantity(text, {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}, "90s, 10m or 2h")


def parse_milliseconds(text: str) -> float:
    return _quantity(text, {"": 1, "ms": 1, "s": 1000}, "20ms")


def _reading(name: str, description: str) -> Any:
    return typer.Option(name, help=description, rich_help_panel="Reading the data")


Store = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="URL", help="A folder or s3://bucket/prefix. Default: METARANK_STORE, or your data folder."
    ),
]
NoStarter = Annotated[bool, typer.Option("--no-starter", help="Leave out the history that ships with MetaRank.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Models = Annotated[
    str | None,
    typer.Option(
        "--models",
        metavar="LIST",
        help="With commas: timm names or wildcards, owner/repository, ARCHITECTURE=CHECKPOINT, a zoo.toml, or default.",
    ),
]
Steps = Annotated[int | None, typer.Option("--steps", min=1, help="Fine-tune for this many steps, not the recipe's.")]
Recipe = Annotated[str | None, typer.Option("--recipe", metavar="NAME", help="A recipe from the settings file.")]
Objective = Annotated[
    str | None,
    typer.Option("--objective", metavar="NAME", help="accuracy (the default), balanced_accuracy or macro_f1."),
]
Scheduler = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="A running Dask scheduler. Default: a local cluster."),
]
Workers = Annotated[int | None, typer.Option("--workers", min=1, help="The processes of a local cluster.")]
Snapshot = Annotated[int | None, typer.Option("--snapshot", metavar="N", help="Use this snapshot's history.")]

Data = Annotated[str, typer.Argument(help="A folder, zip, tar or Parquet file, local or on S3.", show_default=False)]
Labels = Annotated[str | None, _reading("--labels", "A table of file names and labels.")]
FileColumn = Annotated[str | None, _reading("--file-column", "The column that holds the pictures or their names.")]
LabelColumn = Annotated[str | None, _reading("--label-column", "The column that holds the labels.")]
Extensions = Annotated[str | None, _reading("--extensions", "Read only these kinds of file, such as jpg,jpeg.")]
ClassDepth = Annotated[int | None, _reading("--class-depth", "The folder level that names the classes.")]


def read_options(
    labels: str | None, file_column: str | None, label_column: str | None, extensions: str | None, depth: int | None
) -> "ReadOptions":
    from metarank_core.datasets import ReadOptions

    return ReadOptions(labels, file_column, label_column, tuple(extensions.split(",")) if extensions else None, depth)


def settings_from(store: str | None, no_starter: bool, **others: Any) -> "Settings":
    from metarank_core.settings import load_settings

    return load_settings(store=store, starter=False if no_starter else None, **others)


def open_store(store: str | None, no_starter: bool, **others: Any) -> "tuple[OpenStore, Settings]":
    from metarank_core.metadb.store import Store as OpenStore

    settings = settings_from(store, no_starter, **others)
    return OpenStore(settings.store), settings
