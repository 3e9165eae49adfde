"""The time that a job has left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Clock:
    """`started` and `deadline` are moments of `time.monotonic`."""

    budget: float
    started: float

    @property
    def deadline(self) -> float:
        return self.started + self.budget

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.started += time.monotonic() - began
