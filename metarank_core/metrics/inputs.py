"""Checks on the arrays and labels that a caller brings."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metarank_core.errors import InputError

# Fourth powers of the features must fit in float64.
LARGEST_VALUE = 1e50

Labels = Iterable[Hashable]


def checked_matrix(values: ArrayLike, what: str, rows: int) -> NDArray[Any]:
    """`values` as a finite matrix with a row per label, not copied if it already is one."""
    try:
        matrix = np.asarray(values)
        if matrix.dtype.kind == "O":
            matrix = matrix.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {what} are not a dense array of numbers: {error}") from error
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"The {what} must be real numbers, not {matrix.dtype}.")
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(
            f"The {what} have shape {matrix.shape}. Give a matrix with one row per example; "
            "pool or flatten any further axes."
        )
    if len(matrix) != rows:
        raise InputError(f"The {what} have {len(matrix)} rows, but there are {rows} labels.")
    lowest, highest = float(matrix.min()), float(matrix.max())
    if not (np.isfinite(lowest) and np.isfinite(highest)):
        faulty = np.flatnonzero(~np.isfinite(matrix).all(axis=1))
        raise InputError(
            f"The {what} are not finite: NaN or infinity in {len(faulty)} of {rows} rows, first in row {faulty[0]}."
        )
    if max(-lowest, highest) > LARGEST_VALUE:
        raise InputError(f"The {what} have values beyond {LARGEST_VALUE:g}. Scale them down.")
    return matrix


def checked_labels(labels: Labels, what: str = "labels") -> list[Hashable]:
    try:
        # The elements of a tensor hash by identity, and would each be a class.
        listed = list(labels.tolist() if hasattr(labels, "tolist") else labels)
        distinct = set(listed)
    except TypeError as error:
        raise InputError(f"The {what} must be one hashable value per row, such as a name: {error}") from error
    if any(_is_missing(label) for label in distinct):
        raise InputError(f"Some {what} are missing (NaN). Label those rows or leave them out.")
    return listed


def split_classes(labels: list[Hashable]) -> tuple[list[Hashable], list[Hashable]]:
    """The classes that are scored, and those that are left out for having a single row."""
    sizes = Counter(labels)
    scored = [label for label, size in sizes.items() if size > 1]
    if len(scored) < 2:
        raise InputError(
            f"Scoring needs at least two classes with two or more rows each; these labels have {len(scored)}."
        )
    return scored, [label for label, size in sizes.items() if size == 1]


def _is_missing(label: Hashable) -> bool:
    try:
        return bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True
