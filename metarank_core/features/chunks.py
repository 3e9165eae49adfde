"""Decode images ahead of a network, in chunks between which the caller can read the clock."""

import time
from collections.abc import Callable, Generator, Iterable
from itertools import islice

from metarank_core.datasets.reading import reader_threads

CHUNK_SECONDS = 1.0
MIN_CHUNK = 16
MAX_CHUNK = 512


def decoded_chunks[Item, Decoded](decode: Callable[[Item], Decoded], items: Iterable[Item]) -> Generator[list[Decoded]]:
    """In order. The next chunk is decoded while the caller works, and is sized to take about a second."""
    remaining = iter(items)
    size = MIN_CHUNK
    with reader_threads() as threads:
        coming = [threads.submit(decode, item) for item in islice(remaining, size)]
        while coming:
            began = time.monotonic()
            chunk = [decoding.result() for decoding in coming]
            coming = [threads.submit(decode, item) for item in islice(remaining, size)]
            yield chunk
            affordable = CHUNK_SECONDS * len(chunk) / max(time.monotonic() - began, 1e-9)
            size = min(max(int(affordable) // MIN_CHUNK * MIN_CHUNK, MIN_CHUNK), MAX_CHUNK)
