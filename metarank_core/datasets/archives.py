"""Zip and tar archives, read in place: no member's name ever becomes a path on disk."""

import bz2
import gzip
import io
import lzma
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import IO, cast

from metarank_core.datasets.dataset import check_file_count
from metarank_core.datasets.names import extension, is_clutter
from metarank_core.datasets.pictures import Entry, Picture, Skipped, UnreadablePicture
from metarank_core.datasets.sources import Files
from metarank_core.errors import InputError

MAX_EXPANDED_BYTES = 2**40
MAX_EXPANSION_RATIO = 200
# Below this size any ratio is harmless.
FREE_EXPANSION_BYTES = 256 * 2**20

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError)
_CHUNK_BYTES = 2**23
_ZIP_ENCRYPTED, _ZIP_UTF8_NAME = 0x1, 0x800
_LINK = "a link, which is not followed in an archive"
# A member's own header, which ends with the lengths of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26x2H")

# Gets the bytes from a start to an end in one request.
Fetch = Callable[[int, int], bytes]


def open_archive(file: IO[bytes], name: str, whole: Entry, fetch: Fetch | None) -> Files:
    """Tell the kind of archive from its content. The result owns `file`; `fetch` is given for a remote one."""
    with ExitStack() as on_failure:
        on_failure.callback(file.close)
        start = file.read(tarfile.BLOCKSIZE)
        file.seek(0)
        try:
            source: Files
            if start[257:262] != b"ustar" and start.startswith(b"PK"):
                source = ZipArchive(file, name, whole, fetch)
            else:
                stream = _decompressed(file, start, name)
                if fetch or stream is not file:
                    # Such a stream cannot be read at random, and listing it reads all of it anyway.
                    copy = on_failure.enter_context(tempfile.TemporaryFile())
                    while chunk := stream.read(_CHUNK_BYTES):
                        copy.write(chunk)
                        _check_expansion(whole.size, copy.tell(), name)
                    file.close()
                    file = copy
                source = TarArchive(file, name, whole)
        except InputError:
            raise
        except (*_DAMAGE, NotImplementedError, ValueError) as error:
            raise InputError(f"{name} is cut short or damaged ({error}). Copy or download it again.") from error
        on_failure.pop_all()
    return source


class ZipArchive(Files):
    kind = "zip archive"

    def __init__(self, file: IO[bytes], name: str, whole: Entry, fetch: Fetch | None) -> None:
        super().__init__()
        self._file, self._fetch = file, fetch
        self._archive = zipfile.ZipFile(file)
        self._members: dict[str, zipfile.ZipInfo] = {}
        members = self._archive.infolist()
        check_file_count(len(members), name)
        _check_expansion(whole.size, sum(member.file_size for member in members), name)
        self._ends = dict(pairwise(sorted([*(member.header_offset for member in members), self._archive.start_dir])))
        for member in members:
            written = member.filename
            if not written.isascii() and not member.flag_bits & _ZIP_UTF8_NAME:
                # macOS and Info-ZIP write UTF-8 names without saying so.
                with suppress(UnicodeError):
                    written = written.encode("cp437").decode()
            if (path := _member_path(written, name)) is None:
                continue
            if written.endswith(("/", "\\")):
                self.folders.append(path)
                continue
            if member.flag_bits & _ZIP_ENCRYPTED:
                raise InputError(f"{name} needs a password. Unpack it and give the folder.")
            if stat.S_ISLNK(member.external_attr >> 16):
                self.skipped.append(Skipped(path, _LINK))
            else:
                self._members[path] = member
        self.entries = [Entry(path, each.file_size, str(each.CRC)) for path, each in self._members.items()]

    def open(self, path: str) -> IO[bytes]:
        member = self._members[path]
        if not self._fetch or extension(path) == "parquet":
            return self._archive.open(member)
        # zipfile would ask for the header and the content apart, and for one member at a time.
        packed = io.BytesIO(self._fetch(member.header_offset, self._ends[member.header_offset]))
        packed.seek(sum(_ZIP_HEADER.unpack(packed.read(_ZIP_HEADER.size))), io.SEEK_CUR)
        return cast(IO[bytes], zipfile.ZipExtFile(packed, "r", member))

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        try:
            # Asking for the stated size keeps a member that understates it from filling the memory.
            return super().read(file, start, end or file.size)
        except (*_DAMAGE, NotImplementedError, struct.error, KeyError) as error:
            raise UnreadablePicture(f"cannot be unpacked: {error}") from error

    def close(self) -> None:
        self._archive.close()
        self._file.close()


class TarArchive(Files):
    kind = "tar archive"

    def __init__(self, file: IO[bytes], name: str, whole: Entry) -> None:
        super().__init__()
        self._file = file
        self._lock = threading.Lock()
        self._spans: dict[str, tuple[int, int]] = {}
        file.seek(0)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(archive, start=1):
                check_file_count(count, name)
                if (path := _member_path(member.name, name)) is None:
                    continue
                if member.isdir():
                    self.folders.append(path)
                elif member.isreg() and not member.issparse():
                    self._spans[path] = (member.offset_data, member.size)
                elif member.islnk() and (first := member.linkname.removeprefix("./")) in self._spans:
                    self._spans[path] = self._spans[first]
                else:
                    linked = member.issym() or member.islnk()
                    self.skipped.append(Skipped(path, _LINK if linked else "a special file"))
            # tarfile takes a cut between two members, or a damaged header, for the end.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("its end marker is missing")
        # Members have no checksum and often a fixed time, so the archive's own etag stands in.
        self.entries = [Entry(path, size, whole.etag) for path, (_, size) in self._spans.items()]

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.read(Entry(path, 0, "")))

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        offset, size = self._spans[file.path]
        with self._lock:
            self._file.seek(offset + start)
            return self._file.read((end or size) - start)

    def close(self) -> None:
        self._file.close()


def _check_expansion(packed: int, expanded: int, name: str) -> None:
    if expanded > min(MAX_EXPANDED_BYTES, max(FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO * packed)):
        raise InputError(
            f"{name} expands past the limit for archives ({MAX_EXPANSION_RATIO} times their size, and "
            f"{MAX_EXPANDED_BYTES // 2**30:,} GiB at most). If you trust it, unpack it and give the folder."
        )


def _decompressed(file: IO[bytes], start: bytes, name: str) -> IO[bytes] | io.BufferedIOBase:
    if start[257:262] == b"ustar":
        return file
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if start.startswith(b"BZh"):
        return bz2.BZ2File(file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    raise InputError(
        f"{name} is {'not a dataset' if start else 'empty'}. Give a folder of pictures, a zip or tar archive "
        "of one, or a Parquet file; a label table goes with --labels."
    )


def _member_path(written: str, archive: str) -> str | None:
    """A member's relative path, or None for clutter."""
    parts = written.replace("\\", "/").split("/")
    if ".." in parts or (not parts[0] and any(parts)):
        raise InputError(
            f"{archive} has a member that points outside it, {written!r}. Pack it again with relative paths."
        )
    parts = [part for part in parts if part not in ("", ".")]
    return None if not parts or any(map(is_clutter, parts)) else "/".join(parts)
