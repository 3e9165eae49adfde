"""Options that several commands share, each declared once."""

import inspect
import os
import re
import time
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metarank_core.errors import InputError

if TYPE_CHECKING:
    from metarank_core.datasets import ReadOptions
    from metarank_core.metadb.store import Store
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


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Snapshot = Annotated[int | None, typer.Option(metavar="N", help="Use this snapshot's history.")]
Data = Annotated[str, typer.Argument(help="A folder, zip, tar or Parquet file, local or on S3.", show_default=False)]
Report = Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write an HTML page.")]

# Each of these overrides the setting of its name.
SETTINGS: dict[str, Any] = {
    "models": Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="With commas: timm names or wildcards, owner/repository, ARCHITECTURE=CHECKPOINT, a zoo.toml, "
            "default or auto.",
        ),
    ],
    "objective": Annotated[
        str | None, typer.Option(metavar="NAME", help="accuracy (the default), balanced_accuracy or macro_f1.")
    ],
    "view": Annotated[
        str | None, typer.Option(metavar="NAME", help="whole, crop (the central square) or auto (the default).")
    ],
    "recipe": Annotated[str | None, typer.Option(metavar="NAME", help="A recipe from the settings file.")],
    "steps": Annotated[int | None, typer.Option(min=1, help="Fine-tune for this many steps, not the recipe's.")],
    "scheduler": Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A running Dask scheduler. Default: a local cluster.")
    ],
    "workers": Annotated[int | None, typer.Option(min=1, help="The processes of a local cluster.")],
    "store": Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="A folder or s3://bucket/prefix. Default: METARANK_STORE, or your data folder."
        ),
    ],
}
NO_STARTER = Annotated[bool, typer.Option("--no-starter", help="Leave out the history that ships with MetaRank.")]
REFRESH_SETTINGS = ("models", "steps", "recipe", "objective", "scheduler", "workers")

READING: dict[str, Any] = {
    name: Annotated[kind | None, typer.Option(metavar=metavar, help=meaning, rich_help_panel="Reading the data")]
    for name, kind, metavar, meaning in (
        ("labels", str, "FILE", "A table of file names and labels."),
        ("label_by", str, "REGEX", "The part of an image's name or path that is its label."),
        ("task", str, "NAME", "single-label: labels are classes, even if they look like lists or measurements."),
        ("file_column", str, "NAME", "The column that holds the pictures or their names."),
        ("label_column", str, "NAME", "The column that holds the labels."),
        ("group_column", str, "NAME", "The column of groups, such as patients, that no split may divide, or none."),
        ("group_by", str, "REGEX", "The part of a picture's path that names its group."),
        ("extensions", str, "LIST", "Read only these kinds of file, such as jpg,jpeg."),
        ("class_depth", int, "N", "The folder level that names the classes."),
    )
}

_limit = partial(typer.Option, rich_help_panel="Limits")
LIMITS: dict[str, Any] = {
    "max_parameters": Annotated[
        float | None,
        _limit("--max-parameters", "--max-params", parser=parse_count, metavar="COUNT", help="Such as 10M."),
    ],
    "max_latency_ms": Annotated[
        float | None,
        _limit("--max-latency", parser=parse_milliseconds, metavar="TIME", help="For one picture here, such as 20ms."),
    ],
    "licences": Annotated[
        str | None, _limit("--licence", "--license", metavar="LIST", help="Those allowed, such as 'apache*,mit'.")
    ],
}

# A budget covers the whole command.
STARTED = time.monotonic()

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def command[Command: Callable[..., None]](panel: str, *settings: str) -> Callable[[Command], Command]:
    """Add a command, with the shared options that it asks for by the names of its parameters.

    `settings` gets the `Settings`, with options for the store and for those named here. `reading` gets `ReadOptions`,
    and `limits` the limits that were given, by their names in Python.
    """
    groups = {
        "settings": {name: SETTINGS[name] for name in (*settings, "store")} | {"no_starter": NO_STARTER},
        "reading": READING,
        "limits": LIMITS,
    }

    def add(function: Command) -> Command:
        own = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        asked = {group: options for group, options in groups.items() if group in own}

        def run(**values: Any) -> None:
            given = {group: {name: values.pop(name) for name in options} for group, options in asked.items()}
            function(**values, **{group: _GATHER[group](**each) for group, each in given.items()})

        shared = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=False if kind is NO_STARTER else None, annotation=kind)
            for options in asked.values()
            for name, kind in options.items()
        ]
        plain = [each.replace(kind=Parameter.KEYWORD_ONLY) for name, each in own.items() if name not in asked]
        run.__signature__ = inspect.Signature([*plain, *shared])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*plain, *shared)}
        app.command(function.__name__.rstrip("_"), help=inspect.getdoc(function), rich_help_panel=panel)(run)
        return function

    return add


def check_report(path: Path | None) -> None:
    """Before any work. Only an earlier report is ever replaced."""
    if path is None:
        return
    if not (path.absolute().parent.is_dir() and os.access(path.absolute().parent, os.W_OK)):
        raise InputError(f"The report cannot be written: the folder {path.parent} does not exist or is read-only.")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(1000)) and not (
                start.startswith(b"<!doctype html>") and b"<title>MetaRank: " in start
            ):
                raise InputError(f"{path} exists and is not a report of MetaRank's. Give --report another name.")


def open_store(settings: Settings) -> Store:
    from metarank_core.metadb.store import Store

    return Store(settings.store)


def _settings(no_starter: bool, **given: Any) -> Settings:
    from metarank_core.settings import load_settings

    return load_settings(starter=False if no_starter else None, **given)


def _reading(extensions: str | None, **given: Any) -> ReadOptions:
    from metarank_core.datasets import ReadOptions

    return ReadOptions(extensions=tuple(extensions.split(",")) if extensions else None, **given)


def _limits(**given: Any) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


_GATHER: dict[str, Callable[..., object]] = {"settings": _settings, "reading": _reading, "limits": _limits}
