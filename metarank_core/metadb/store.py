"""Whole objects in a local folder or a bucket."""

import errno
import json
import random
import shutil
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from metarank_core.errors import InputError, cause_of
from metarank_core.files import atomic_write
from metarank_core.metadb.keys import FORMAT_PATH, is_cache

FORMAT = 2
LONGEST_PAUSE = 10
MAX_CONFLICTS = 8
# Left alone, botocore's attempts and s3fs's multiply, and a frozen server holds a request for six minutes.
S3_LIMITS = {"connect_timeout": 5, "read_timeout": 15, "retries": {"mode": "standard", "total_max_attempts": 2}}

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


class StoreError(OSError):
    """The store cannot be reached, or refuses a read or a write."""


class Listed(NamedTuple):
    size: int
    modified: datetime


class Store:
    """Paths are relative to the root and made of keys, never of users' text. Opening writes nothing.

    A request to a server that is down is repeated for `patience` seconds.

    Format 2 only adds to format 1, whose objects are read as they are. The migration is therefore one atomic write of
    the marker, which comes before the first change to the history and makes older clients refuse the store.
    """

    def __init__(self, url: str, patience: float = 0) -> None:
        self.url, self._patience = url.rstrip("/"), patience
        is_s3 = self.url.startswith(("s3://", "s3a://"))
        options = {"config_kwargs": S3_LIMITS} if is_s3 else {}
        try:
            # With a listing cache, one process would not see another's writes.
            self.filesystem, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)
        except (ValueError, ImportError) as error:
            raise InputError(f"The store {url} is neither a folder nor a URL that can be opened: {error}") from error
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        # s3fs would otherwise ask for each object's size before reading it.
        self._in_one_request = {"max_concurrency": 1} if is_s3 else {}
        if is_s3:
            self.filesystem.retries = 1
        if self.is_local and Path(self._root).is_file():
            raise InputError(f"The store {url} is a file, not a folder.")
        # 0 until the first write.
        self.format = self._read_format()

    def read(self, path: str) -> bytes | None:
        return self._if_present(lambda: self.filesystem.cat_file(self._full(path), **self._in_one_request))

    def exists(self, path: str) -> bool:
        return self._if_present(lambda: self.filesystem.info(self._full(path))) is not None

    def list(self, prefix: str) -> dict[str, Listed]:
        """Every object below a prefix."""
        found = self._if_present(lambda: self.filesystem.find(self._full(prefix), detail=True)) or {}
        return {
            path.removeprefix(f"{self._root}/"): Listed(info["size"], _modified(info))
            for path, info in found.items()
            # Some servers go on listing a folder that has been emptied.
            if info["type"] != "directory"
        }

    def write(self, path: str, data: bytes) -> None:
        """A store that is full, or may only be read, goes without caches."""
        try:
            self._mark(path)
            self._put(path, data, overwrite=True)
        except StoreError as error:
            if not (is_cache(path) and _takes_no_writes(error.__cause__)):
                raise

    def create(self, path: str, data: bytes) -> bool:
        """Write unless the object exists. Of writers with different data, exactly one gets True."""
        self._mark(path)
        conflicts = 0
        while True:
            try:
                self._put(path, data, overwrite=False)
                return True
            except StoreError as error:
                # Servers report a lost race in different ways, and a repeated request can lose to itself.
                if (existing := self.read(path)) is not None:
                    return existing == data
                if self.is_local and getattr(error.__cause__, "errno", None) in _NO_LINKS:
                    raise StoreError(
                        f"The store {self.url} is on a file system without hard links, which keep two writers from "
                        "overwriting each other. Move it to another disk, or to S3."
                    ) from error
                # Two conditional writes met, and neither has won yet.
                if _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode") != 409:
                    raise
                if (conflicts := conflicts + 1) == MAX_CONFLICTS:
                    raise
            time.sleep(random.uniform(0, 0.1 * conflicts))

    def upload(self, file: Path, path: str) -> None:
        self._mark(path)
        if self.is_local:
            self._request(lambda: _fill(Path(self._full(path)), lambda partial: shutil.copyfile(file, partial)))
        else:
            self._request(lambda: self.filesystem.put_file(str(file), self._full(path)))

    def local_file(self, path: str, downloads: Path) -> Path:
        """An immutable object as a file, downloaded at most once."""
        if self.is_local:
            return Path(self._full(path))
        file = downloads / path
        if not file.exists():
            self._request(lambda: _fill(file, lambda partial: self.filesystem.get_file(self._full(path), str(partial))))
        return file

    def delete(self, path: str) -> None:
        self._if_present(lambda: self.filesystem.rm_file(self._full(path)))

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}"

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _put(self, path: str, data: bytes, *, overwrite: bool) -> None:
        full = self._full(path)
        if self.is_local:
            self._request(lambda: _fill(Path(full), lambda partial: partial.write_bytes(data), overwrite=overwrite))
        else:
            self._request(lambda: self.filesystem.pipe_file(full, data, mode="overwrite" if overwrite else "create"))

    def _mark(self, path: str) -> None:
        """A cached object harms no older client, so it migrates nothing."""
        if self.format == FORMAT or (self.format and is_cache(path)):
            return
        if self._read_format() < FORMAT:
            self._put(FORMAT_PATH, json.dumps({"format": FORMAT}).encode(), overwrite=True)
        self.format = FORMAT

    def _read_format(self) -> int:
        marker = self.read(FORMAT_PATH)
        if marker is None:
            return 0
        try:
            found = int(json.loads(marker)["format"])
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{self.url_of(FORMAT_PATH)} is damaged or is not MetaRank's. "
                f'If this version of MetaRank wrote the store, that file should hold {{"format": {FORMAT}}}.'
            ) from error
        if found > FORMAT:
            raise InputError(
                f"The store {self.url} has format {found}, and this version of MetaRank reads up to format {FORMAT}. "
                "Upgrade MetaRank; the store has not been changed."
            )
        return found

    def _if_present[Value](self, request: Callable[[], Value]) -> Value | None:
        try:
            return self._request(request)
        except StoreError as error:
            if _response(error).get("Error", {}).get("Code") == "NoSuchBucket":
                raise StoreError(f"The bucket of {self.url} does not exist. Check its name, or create it.") from error
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def _request[Value](self, request: Callable[[], Value]) -> Value:
        began = time.monotonic()
        while True:
            try:
                return request()
            except Exception as error:
                waited = time.monotonic() - began
                if self.is_local or _is_refusal(error) or waited >= self._patience:
                    raise StoreError(f"The store {self.url} cannot be used: {cause_of(error)}") from error
                time.sleep(min(1 + waited / 4, LONGEST_PAUSE))


def _fill(file: Path, write: Callable[[Path], object], *, overwrite: bool = True) -> None:
    with atomic_write(file, overwrite=overwrite) as partial:
        write(partial)


def _is_refusal(error: Exception) -> bool:
    """Whether asking again would only get the same answer."""
    return (
        isinstance(error, FileNotFoundError | FileExistsError | PermissionError)
        or getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC)
        or "Credentials" in type(error).__name__
    )


def _takes_no_writes(error: BaseException | None) -> bool:
    return isinstance(error, PermissionError) or getattr(error, "errno", None) in (
        errno.EROFS,
        errno.ENOSPC,
        errno.EDQUOT,
    )


def _response(error: BaseException | None) -> dict[str, Any]:
    """The S3 server's own answer, which s3fs keeps as the cause of its error."""
    while error and not isinstance(getattr(error, "response", None), dict):
        error = error.__cause__
    return getattr(error, "response", {})


def _modified(info: dict[str, Any]) -> datetime:
    when = info.get("LastModified") or info.get("mtime") or info["created"]
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)
