"""Results go to standard output, progress to standard error, and users' text is never markup."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

from metarank_core.progress import Progress

if TYPE_CHECKING:
    import rich.progress
    from rich.console import Console

LINE_SECONDS = 10
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes for the characters by which a name could move the cursor, or colour or reverse a line."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


@cache
def _console() -> Console:
    from rich.console import Console

    # A pipe has no width to wrap at.
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def say(text: str = "", style: str | None = None, *, wrap: bool = True) -> None:
    """Without `wrap` no line break is put in, so that a command can be copied."""
    _console().print(printable(text), style=style, soft_wrap=not (wrap and sys.stdout.isatty()))


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def print_json(value: object) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2))


def answer(as_json: bool, value: object, *sentences: str) -> None:
    """For a command whose result is a sentence or two."""
    if as_json:
        print_json(value)
    for sentence in () if as_json else sentences:
        say(sentence)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], styles: Sequence[str | None] = ()) -> None:
    """A column whose heading starts with `>` is aligned to the right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        right = column.startswith(">")
        table.add_column(column.removeprefix(">"), justify="right" if right else "left", no_wrap=right, overflow="fold")
    for position, row in enumerate(rows):
        table.add_row(*(printable(str(cell)) for cell in row), style=styles[position] if styles else None)
    _console().print(table)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage. Nothing is drawn, or imported, until a job reports."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    stages: dict[str, rich.progress.TaskID] = {}
    with ExitStack() as stack:
        bars = cache(lambda: stack.enter_context(_bars()))

        def report(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars().add_task(printable(stage))
            bars().update(stages[stage], completed=done, total=total)

        yield report


def _progress_lines() -> Progress:
    """For a file or a log: a line as each stage starts, and then one now and again."""
    said: dict[str, float] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in said or time.monotonic() - said[stage] > LINE_SECONDS:
            said[stage] = time.monotonic()
            print(f"{printable(stage)}: {done:,} of {total:,}", file=sys.stderr, flush=True)

    return report


def _bars() -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    return progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
