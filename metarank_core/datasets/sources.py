"""Folders of files, local or remote."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from metarank_core.datasets.dataset import check_file_count
from metarank_core.datasets.names import is_clutter
from metarank_core.datasets.pictures import Entry, Picture, Skipped, Source, UnreadablePicture
from metarank_core.errors import InputError, cause_of
from metarank_core.keys import content_key

# Small, because archives are read at scattered places.
_REMOTE_BLOCK_BYTES = 2**17


def locate(location: str) -> tuple[Files, str, bool]:
    """A listing of the folder or the one file at `location`, its name, and whether it is a file."""
    try:
        if "://" not in location:
            if not location:
                raise InputError("The path is empty. Give a folder of pictures or an archive of one.")
            path = Path(location).expanduser().absolute()
            if path.is_file():
                return LocalFolder(path.parent, only=[path.name]), path.name, True
            return LocalFolder(path), path.resolve().name, False

        import fsspec

        try:
            filesystem, root = fsspec.url_to_fs(location, use_listings_cache=False)
        except (ValueError, ImportError) as error:
            raise InputError(f"{location} cannot be opened: {error}.") from error
        parent, _, name = root.rstrip("/").rpartition("/")
        if filesystem.info(root)["type"] == "file" and not location.endswith("/"):
            return RemoteFolder(filesystem, parent, only=name), name, True
        return RemoteFolder(filesystem, root), name, False
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{location} does not exist. Check the path.") from error
    except PermissionError as error:
        raise InputError(f"{location} may not be read. Check its permissions or your credentials.") from error
    except InputError, OSError:
        raise
    except Exception as error:  # a cloud library's own, such as for missing credentials
        raise ConnectionError(f"{location} cannot be reached: {cause_of(error)}") from error


class Files(Source):
    """Files by relative path, without clutter. `folders` has at least those that hold no file."""

    kind = "folder"

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.folders: list[str] = []
        self.skipped: list[Skipped] = []

    def open(self, path: str) -> IO[bytes]:
        raise NotImplementedError

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        try:
            with self.open(file.path) as opened:
                if start:
                    opened.seek(start)
                return opened.read() if end is None else opened.read(end - start)
        except (FileNotFoundError, PermissionError) as error:
            raise UnreadablePicture(f"cannot be opened: {error.strerror or type(error).__name__}") from error


class LocalFolder(Files):
    """Follows links, as datasets are often assembled from them. `only` lists those files that exist, and no others."""

    def __init__(self, root: Path, only: Iterable[str] | None = None) -> None:
        super().__init__()
        self._root = root
        self._place = content_key(str(root.resolve()))[:8]
        if only is None:
            self._walk()
        for path in sorted(only or ()):
            with suppress(OSError):
                if stat.S_ISREG((status := (root / path).stat()).st_mode):
                    self._add(path, status)

    def open(self, path: str) -> IO[bytes]:
        return open(os.path.join(self._root, path), "rb")  # noqa: PTH118, PTH123  (pathlib takes longer than the read)

    def _add(self, path: str, status: os.stat_result) -> None:
        # Copying can keep a file's size and date, but neither its inode nor the time at which that last changed.
        etag = f"{self._place} {status.st_ino} {status.st_ctime_ns} {status.st_mtime_ns}"
        self.entries.append(Entry(path, status.st_size, etag))

    def _walk(self) -> None:
        root = self._root.resolve()
        pending = [("", root)]
        followed: set[Path] = set()
        while pending:
            prefix, folder = pending.pop()
            try:
                subfolders = self._list(prefix, folder)
            except PermissionError:
                if not prefix:
                    raise
                self.skipped.append(Skipped(prefix, "a folder that we may not read"))
                continue
            for name in sorted(subfolders, reverse=True):
                target = (folder / name).resolve()
                if target != folder / name:
                    if target in followed or folder.is_relative_to(target) or root.is_relative_to(target):
                        self.skipped.append(Skipped(prefix + name, "a link to a folder that is already read"))
                        continue
                    followed.add(target)
                pending.append((f"{prefix}{name}/", target))

    def _list(self, prefix: str, folder: Path) -> list[str]:
        subfolders = []
        with os.scandir(folder) as children:
            for child in children:
                if is_clutter(name := child.name):
                    continue
                try:
                    if child.is_file():
                        self._add(prefix + name, child.stat())
                    elif child.is_dir():
                        subfolders.append(name)
                        self.folders.append(prefix + name)
                    else:
                        self.skipped.append(Skipped(prefix + name, "a broken link or a special file"))
                except OSError as error:
                    self.skipped.append(Skipped(prefix + name, f"cannot be opened: {error.strerror}"))
                check_file_count(len(self.entries), str(self._root))
        return subfolders


class RemoteFolder(Files):
    """A prefix of any fsspec filesystem. `only` lists one file instead of all."""

    def __init__(self, filesystem: Any, root: str, only: str | None = None) -> None:
        super().__init__()
        self._filesystem = filesystem
        self._prefix = root.rstrip("/") + "/"
        if only is None:
            found = filesystem.find(root, detail=True)
        else:
            found = {self._prefix + only: filesystem.info(self._prefix + only)}
        check_file_count(len(found), root)
        place = content_key(filesystem.unstrip_protocol(root))[:8]
        for name, details in found.items():
            path = name.removeprefix(self._prefix)
            if not path or any(map(is_clutter, path.split("/"))):
                continue
            # A key that ends in a slash is how consoles mark an empty folder.
            if path.endswith("/"):
                self.folders.append(path.rstrip("/"))
            else:
                versions = (details.get(key) for key in ("ETag", "etag", "ino", "mtime", "LastModified", "created"))
                etag = " ".join(map(str, [place, *filter(None, versions)]))
                self.entries.append(Entry(path, details["size"] or 0, etag))

    def open(self, path: str) -> IO[bytes]:
        return self._filesystem.open(self._prefix + path, "rb", block_size=_REMOTE_BLOCK_BYTES)

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        try:
            # Given no range, s3fs first asks for the size. An empty file has no range.
            return self._filesystem.cat_file(self._prefix + file.path, start=start if file.size else None, end=end)
        except FileNotFoundError as error:
            raise UnreadablePicture("removed since it was listed") from error
