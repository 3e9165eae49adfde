"""Reading pictures in threads, under the one rule for those that cannot be read."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

from PIL import Image

from metarank_core.datasets.copies import PerceptualHash, perceptual_hash
from metarank_core.datasets.dataset import Dataset, counted, some
from metarank_core.datasets.decoding import IntensityScale, decode_fully
from metarank_core.datasets.order import THREADS, reader_threads
from metarank_core.datasets.pictures import Picture, Skipped, UnreadablePicture
from metarank_core.errors import InputError
from metarank_core.keys import digest

__all__ = [
    "CHECKING_SIDE",
    "Loaded",
    "check_unreadable_share",
    "load",
    "read_all",
    "reader_threads",
    "unreadable_note",
]

MAX_UNREADABLE_SHARE = 0.25
# Enough to check a picture and to make its perceptual hash.
CHECKING_SIDE = 192


class Loaded(NamedTuple):
    """`size` is the original's, and `scale` is None unless the picture has more than 8 bits."""

    picture: Picture
    digest: str
    image: Image.Image
    size: tuple[int, int]
    scale: IntensityScale | None
    image_hash: PerceptualHash


def load(dataset: Dataset, picture: Picture, shorter_side: int) -> Loaded | Skipped:
    return _load_with_bytes(dataset, picture, shorter_side)[0]


def read_all(
    dataset: Dataset, unreadable: list[Skipped], progress: Callable[[int, int], object] | None = None
) -> Iterator[tuple[str, Loaded, bytes]]:
    """Each readable picture, small, with its split and its file's bytes. The others are added to `unreadable`.

    They come in order, and only a few are in memory. `progress` is called with the numbers read and to read.
    """
    listed = ((split, picture) for split, pictures in dataset.splits.items() for picture in pictures)
    waiting: deque[tuple[str, Future[tuple[Loaded | Skipped, bytes]]]] = deque()
    with reader_threads() as threads:
        for done in range(1, dataset.picture_count + 1):
            for split, picture in islice(listed, 2 * THREADS - len(waiting)):
                waiting.append((split, threads.submit(_load_with_bytes, dataset, picture, CHECKING_SIDE)))
            split, loading = waiting.popleft()
            loaded, data = loading.result()
            if isinstance(loaded, Skipped):
                unreadable.append(loaded)
                check_unreadable_share(dataset.name, unreadable, dataset.picture_count)
            else:
                yield split, loaded, data
            if progress:
                progress(done, dataset.picture_count)


def check_unreadable_share(name: str, unreadable: Collection[Skipped], total: int) -> None:
    if len(unreadable) > MAX_UNREADABLE_SHARE * total:
        examples = "; ".join(f"{path!r} ({reason})" for path, reason in islice(unreadable, 3))
        raise InputError(
            f"Too many pictures of {name} are unreadable: at least {len(unreadable):,} of {total:,}, and the limit is "
            f"{MAX_UNREADABLE_SHARE:.0%}. For example, {examples}. Replace or remove them."
        )


def unreadable_note(unreadable: Sequence[Skipped]) -> list[str]:
    paths = sorted(path for path, _ in unreadable)
    return [f"Left out {counted(len(paths), 'unreadable file')}: {some(paths)}."] if paths else []


def _load_with_bytes(dataset: Dataset, picture: Picture, shorter_side: int) -> tuple[Loaded | Skipped, bytes]:
    try:
        data = dataset.read(picture)
        image, size, scale = decode_fully(data, shorter_side, lambda: dataset.scale)
    except UnreadablePicture as error:
        return Skipped(picture.path, str(error)), b""
    return Loaded(picture, digest(data), image, size, scale, perceptual_hash(image)), data
