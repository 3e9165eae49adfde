"""The command's entry point."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from metarank_cli.options import app
from metarank_core.errors import InputError
from metarank_core.features.memory import own_process
from metarank_core.version import __version__

USER_ERROR = 2
OBJECTS_BETWEEN_COLLECTIONS = 50_000

# Importing a module adds its commands, in the order in which `--help` lists them.
for module in ("train", "recommend", "models", "data", "history", "store", "team"):
    import_module(f"metarank_cli.commands.{module}")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find out which pretrained model suits your pictures, and train it."""


def _with_plain_flags(group: Any) -> Any:
    """The help would otherwise show a type after each flag."""
    context = group.make_context("metarank", [], resilient_parsing=True)
    for option in (option for command in (group, *group.commands.values()) for option in command.get_params(context)):
        if getattr(option, "is_flag", False):
            option.metavar = ""
    return group


def _skip_last_collection() -> None:
    gc.freeze()
    # Triton, which torch imports, would list what was not collected as leaks.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # Importing torch makes a million lasting objects, which the collector would walk many times, and again at exit.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_skip_last_collection)
    own_process()
    # A name that the terminal's encoding lacks is shown escaped.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _with_plain_flags(typer.main.get_command(app))(prog_name="metarank")
    except (InputError, OSError) as error:
        from metarank_cli.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(USER_ERROR)
