"""What a metric is given: one model's view of one sample, with shared work done once and on demand."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metarank_core.metrics.arrays import Floats, Hashes, Indices, read_only
from metarank_core.metrics.classes import Classes
from metarank_core.metrics.decomposition import Decomposition, decompose
from metarank_core.metrics.inputs import Labels, checked_labels, checked_matrix, split_classes
from metarank_core.metrics.rows import (
    content_order,
    row_hashes,
    take_rows,
)


class Statistics:
    """Checked, read-only float64 inputs and what follows from them.

    Rows are grouped by class and put in an order that follows from their content, so no metric can depend
    on the caller's order or on the names of the classes. A class with a single row is left out.
    """

    features: Floats  # (n, D)
    labels: Indices  # (n,); ascending, from 0 to the number of classes less one
    classes: Classes
    hashes: Hashes  # (n,); equal for equal rows
    depths: tuple[NDArray[Any], ...]  # each (n, 4 quarters, channels); none for features from elsewhere
    groups: NDArray[Any]  # (n,); equal for rows that must be left out together

    def __init__(
        self,
        features: ArrayLike,
        labels: Labels,
        logits: ArrayLike | None = None,
        *,
        depths: Sequence[NDArray[Any]] = (),
        groups: ArrayLike | None = None,
    ) -> None:
        names = checked_labels(labels)
        scored, _ = split_classes(names)
        matrix = checked_matrix(features, "features", len(names))
        self._logits = None if logits is None else checked_matrix(logits, "logits", len(names))

        hashes = row_hashes(matrix)
        self._order = content_order(hashes, _numbered(names, scored))
        ordered_names = [names[row] for row in self._order]
        self._class_names = list(dict.fromkeys(ordered_names))
        self.features = take_rows(matrix, self._order)
        self.labels = _numbered(ordered_names, self._class_names)
        self.classes = Classes(self.labels)
        self.hashes = hashes[self._order]
        self.depths = tuple(depth[self._order] for depth in depths)
        self.groups = self.hashes if groups is None else np.asarray(groups)[self._order]
        read_only(self.features, self.hashes, self.groups, *self.depths)
        self._shared: dict[Callable[[Statistics], Any], Any] = {}

    @property
    def has_logits(self) -> bool:
        return self._logits is not None

    @cached_property
    def logits(self) -> Floats | None:
        """(n, source classes), or None for a model without a source head."""
        if self._logits is None:
            return None
        logits = take_rows(self._logits, self._order)
        read_only(logits)
        return logits

    def logits_by_class(self) -> Iterator[Floats]:
        """The logits one class at a time, since all of them can outweigh the features."""
        if self._logits is not None:
            for members in self.classes.slices:
                yield take_rows(self._logits, self._order[members])

    @cached_property
    def decomposition(self) -> Decomposition:
        return decompose(self.features)

    @cached_property
    def class_means(self) -> Floats:
        """(classes, r): of the principal scores."""
        means = self.classes.means(self.decomposition.scores)
        read_only(means)
        return means

    @property
    def component_cap(self) -> int:
        """With more components than this, some direction comes close to separating any labels."""
        return max(1, (len(self.labels) - len(self.classes)) // 2)

    def components(self, count: int) -> Floats:
        """(n, at most `count`): the leading principal scores."""
        return self.decomposition.scores[:, :count]

    def shared[Result](self, compute: Callable[[Statistics], Result]) -> Result:
        """`compute(self)`, run once however many metrics ask for it."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


def _numbered(labels: list[Hashable], classes: list[Hashable]) -> Indices:
    """Each label's position among the classes, or -1."""
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(label, -1) for label in labels], dtype=np.intp)
