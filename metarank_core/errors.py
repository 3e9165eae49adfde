"""Errors that are the user's to fix, and how they are worded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

LONGEST_CAUSE = 500


class InputError(ValueError):
    """The input cannot be used. The message names the cause and, where there is one, the remedy."""


def explain_invalid(error: ValidationError, subject: str) -> InputError:
    faults = (
        ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]))
        for fault in error.errors()
    )
    return InputError(f"{subject} cannot be used. {'; '.join(faults)}.")


def cause_of(error: BaseException) -> str:
    """One line for a list of failures."""
    message = " ".join(" ".join([str(error)[:LONGEST_CAUSE], *getattr(error, "__notes__", ())]).split())
    return message if isinstance(error, InputError) else f"{type(error).__name__}: {message}".removesuffix(": ")


def listed(names: Sequence[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else names or [""]
    return f"{', '.join(first)} and {last}" if first else last
