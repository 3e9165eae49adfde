"""Whatever a user gives to `predict`, as a list of images to decode."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from metarank_core.datasets import Skipped, list_pictures
from metarank_core.datasets.decoding import Encoded
from metarank_core.datasets.in_memory import encoded, is_image
from metarank_core.datasets.objects import image_cells
from metarank_core.errors import InputError

BATCH_DIMENSIONS = 4


class Input(NamedTuple):
    path: str
    # Raises `UnreadablePicture`.
    read: Callable[[], Encoded]


def list_inputs(given: Any, opened: ExitStack) -> tuple[list[Input], list[Skipped]]:
    """Among several sources, a path starts with its source, and one that cannot be opened is only skipped."""
    sources = _sources(given)
    inputs: list[Input] = []
    skipped: list[Skipped] = []
    for number, source in enumerate(sources):
        if is_image(source):
            inputs.append(_held(f"picture {number}", encoded(source)))
            continue
        if not isinstance(source, str | os.PathLike):
            raise _refusal(source)
        location = os.fspath(source)
        try:
            dataset = opened.enter_context(list_pictures(location))
        except InputError as error:
            if len(sources) == 1:
                raise
            skipped.append(Skipped(location, str(error)))
            continue
        prefix = f"{location.rstrip('/')}/" if len(sources) > 1 else ""
        skipped += (Skipped(prefix + path, reason) for path, reason in dataset.skipped)
        for picture in dataset.splits["test"]:
            is_the_source = dataset.picture_count == 1 and picture.path == Path(location).name
            inputs.append(Input(location if is_the_source else prefix + picture.path, partial(dataset.read, picture)))
    return inputs, skipped


def _sources(given: Any) -> list[Any]:
    if getattr(given, "ndim", 0) == BATCH_DIMENSIONS:
        return list(given)
    if isinstance(given, str | os.PathLike) or is_image(given):
        return [given]
    if hasattr(given, "columns") or hasattr(given, "column_names"):
        return image_cells(given) if len(given) else []
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        return list(given)
    raise _refusal(given)


def _held(path: str, image: Encoded) -> Input:
    return Input(path, lambda: image)


def _refusal(value: Any) -> InputError:
    return InputError(
        f"A {type(value).__name__} is not an image. Give paths, PIL images, bytes, open files, arrays, tensors, "
        "or a data frame with a column of them."
    )
