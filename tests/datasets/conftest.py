import itertools
from contextlib import ExitStack

import pytest

from metarank_core.datasets import ReadOptions, open_dataset
from tests.datasets.builders import write_folder


@pytest.fixture
def opened(tmp_path):
    """Writes {path: bytes} to a new folder and opens it with the given options."""
    numbers = itertools.count()
    with ExitStack() as stack:
        yield lambda files, **options: stack.enter_context(
            open_dataset(write_folder(tmp_path / f"set{next(numbers)}", files), ReadOptions(**options))
        )
