"""One network's outputs for a growing number of images."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

import numpy as np
from PIL import Image

from metarank_core.datasets import Picture
from metarank_core.features.chunks import decoded_chunks
from metarank_core.features.extractor import Extractor
from metarank_core.features.outputs import Outputs
from metarank_core.trials.failures import model_at_fault

# The features of one network's images take at most this much memory.
MAX_FEATURE_BYTES = 2**29 + 2**28
# The speed is that of this many of the latest chunks.
TIMED_CHUNKS = 8


class Extraction:
    """Of the first `count` of the images. Those that are `stored` do not go through the network again."""

    def __init__(
        self,
        extractor: Extractor,
        pictures: Sequence[Picture],
        decode: Callable[[Picture], Image.Image],
        report: Callable[[int, int], None],
        stored: Mapping[Picture, Outputs],
    ) -> None:
        self.extractor = extractor
        self.pictures = pictures
        self.count = 0
        self._decode = decode
        self._report = report
        self._stored = stored
        self._parts: list[Outputs] = []
        self._bytes = 0
        self._seconds: list[float] = []

    @property
    def outputs(self) -> Outputs:
        self._parts = [Outputs.joined(self._parts)]
        return self._parts[0]

    @property
    def seconds_per_picture(self) -> float | None:
        """With decoding. The first chunk also warms up, so it counts only while it is the only one."""
        return float(np.median(self._seconds[1:][-TIMED_CHUNKS:] or self._seconds)) if self._seconds else None

    def extend(self, count: int, deadline: float = math.inf, least: int = 0) -> None:
        """To `count` images, or to those that the time and the memory allow, but at `least` to that many."""
        wanted = self.pictures[self.count : max(count, least)]
        total = self.count + len(wanted)
        with model_at_fault():
            self.extractor.load()
        began = time.monotonic()
        with closing(decoded_chunks(self._stored_or_decoded, wanted)) as chunks:
            for chunk in chunks:
                if self.count >= least and (began > deadline or self._bytes > MAX_FEATURE_BYTES):
                    return
                self._parts.append(outputs := self._outputs_of(chunk))
                self._bytes += sum(array.nbytes for array in outputs.arrays().values())
                self.count += len(chunk)
                if (computed := sum(isinstance(each, Image.Image) for each in chunk)) > len(chunk) / 2:
                    self._seconds.append((time.monotonic() - began) / computed)
                began = time.monotonic()
                self._report(self.count, total)

    def _stored_or_decoded(self, picture: Picture) -> Outputs | Image.Image:
        return self._stored.get(picture) or self._decode(picture)

    def _outputs_of(self, chunk: Sequence[Outputs | Image.Image]) -> Outputs:
        images = [each for each in chunk if isinstance(each, Image.Image)]
        with model_at_fault():
            computed = [self.extractor(images)] if images else []
        stored = [each for each in chunk if isinstance(each, Outputs)]
        places = np.argsort([isinstance(each, Outputs) for each in chunk], kind="stable")
        return Outputs.joined([*computed, *stored]).rows(np.argsort(places))
