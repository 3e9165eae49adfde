"""An image file of a dataset, and what holds it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol

from metarank_core.errors import InputError


class UnreadablePicture(InputError):
    """One file is no usable picture. The message is the cause, without the path."""


class Entry(NamedTuple):
    """A file. `path` is relative to the dataset; `etag` changes when the file does."""

    path: str
    size: int
    etag: str


class Picture(NamedTuple):
    """A labelled file. Pictures of one `group`, such as a patient, stay on one side of every split."""

    path: str
    label: str
    size: int
    etag: str
    group: str = ""


class Skipped(NamedTuple):
    path: str
    reason: str


class Source:
    """What holds a dataset's files."""

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        """The file's bytes, or a span of them, from any thread. Raises `UnreadablePicture`."""
        raise NotImplementedError

    def size(self, picture: Picture) -> int:
        """The size that pictures are shuffled by, for sources that cannot tell it while listing."""
        return picture.size

    def close(self) -> None:
        """Most sources hold nothing open."""


class Files(Protocol):
    """A dataset, as far as its files go."""

    source: Source

    def read(self, picture: Picture) -> bytes: ...
    def digest(self, picture: Picture, start: int = 0, end: int | None = None) -> str: ...


def bucketed[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return dict(buckets)
