"""The command's entry point."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from metarank_cli.commands import data, history, models, recommend, store, team
from metarank_core.errors import InputError
from metarank_core.version import __version__

USER_ERROR = 2
OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

PANELS = {
    "Choose a model": (recommend.recommend, recommend.demo, data.inspect, models.models),
    "Build a history": (data.register, history.refresh, history.fit, history.import_, history.backtest),
    "Keep a store": (
        store.status,
        store.snapshots,
        store.rollback,
        store.pin,
        store.unpin,
        store.remove,
        store.export,
        store.clean,
    ),
    "Run it for a team": (team.serve, team.deploy),
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Find out which pretrained model to fine-tune on your pictures."""


def main() -> None:
    # Importing torch makes a million lasting objects, which the collector would walk many times, and again at exit.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # A name that the terminal's encoding lacks is shown escaped.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="metarank")
    except (InputError, OSError) as error:
        from metarank_cli.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(USER_ERROR)
