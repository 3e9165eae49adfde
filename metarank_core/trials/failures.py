"""A job survives a model that fails. Any other error is ours, and ends it with a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from metarank_core.errors import cause_of


class ModelFailure(Exception):
    """A network could not be run, trained or saved. The message is the cause."""


@contextmanager
def model_at_fault() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelFailure(cause_of(error)) from error
