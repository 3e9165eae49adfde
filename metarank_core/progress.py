"""How long jobs say where they are."""

from collections.abc import Callable

# Called with the stage, the units done and the units in all.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """Reports to nobody."""
