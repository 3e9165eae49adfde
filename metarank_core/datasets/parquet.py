"""Parquet files of pictures and labels, as Hugging Face datasets stores them."""

import json
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from metarank_core.datasets import groups, names
from metarank_core.datasets.dataset import SPLITS, Listing, ReadOptions, check_file_count, counted, some
from metarank_core.datasets.pictures import Entry, Picture, Source, UnreadablePicture
from metarank_core.datasets.sources import Files
from metarank_core.datasets.task import multi_label_refusal
from metarank_core.errors import InputError

# Learning the pictures' sizes takes a pass over all of them. Past this, a sample is drawn by row number instead.
MAX_MEASURED_BYTES = 2**32
_LABEL_COLUMNS = ("label", "labels", "class", "category", "target")
_LIST_COLUMNS = (*_LABEL_COLUMNS, "classes", "categories", "targets", "tags")
_ROWS_AT_ONCE = 32
_BUFFER_BYTES = 2**23


class _RowGroup(NamedTuple):
    shard: str
    column: str
    number: int


class ParquetShards(Source):
    """A picture's path is SHARD/ROW/NAME. Its size is unknown without reading it, and is listed as 0.

    Parquet is read a row group at a time, so each group is unpacked once, to a temporary file.
    """

    def __init__(self, files: Files, shards: list[Entry], options: ReadOptions) -> None:
        self._files, self._shards, self._options = files, sorted(shards), options
        self._is_measured = sum(shard.size for shard in shards) <= MAX_MEASURED_BYTES
        self._metadata: dict[str, Any] = {}
        # For each path, its row group, its row in that, and its number among all rows.
        self._places: dict[str, tuple[_RowGroup, int, int]] = {}
        self._lock = threading.Lock()
        self._unpacked = tempfile.SpooledTemporaryFile(_BUFFER_BYTES)  # noqa: SIM115
        self._offsets: dict[_RowGroup, list[int]] = {}

    @property
    def holds_pictures(self) -> bool:
        try:
            with self._open(self._shards[0].path) as file:
                return bool(_picture_columns(file.schema_arrow))
        except InputError:
            return False

    def list_rows(self, *, labelled: bool = True) -> Listing:
        """Unless `labelled`, every row is a test picture with an empty label."""
        listing = Listing()
        unlabelled: list[str] = []
        for shard in self._shards:
            with self._open(shard.path) as file:
                column, rows = self._rows(shard, file)
                if labelled:
                    unlabelled += self._label_rows(shard.path, file, column, rows, listing)
                else:
                    listing.splits.setdefault("test", []).extend(rows)
        listing.leave_out(unlabelled, "unlabelled")
        return listing

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        with self._lock:
            first, last = self._span(file.path)
            self._unpacked.seek(first)
            data = self._unpacked.read(last - first)
        if not data:
            raise UnreadablePicture("the row holds no picture")
        return data[start:end]

    def size(self, picture: Picture) -> int:
        if not self._is_measured:
            return self._places[picture.path][2]
        with self._lock:
            first, last = self._span(picture.path)
        return last - first

    def close(self) -> None:
        self._unpacked.close()
        self._files.close()

    def _span(self, path: str) -> list[int]:
        group, row, _ = self._places[path]
        if group not in self._offsets:
            self._unpack(group)
        return self._offsets[group][row : row + 2]

    def _unpack(self, group: _RowGroup) -> None:
        # It takes at most half of the room on the disk, and then starts over.
        if self._unpacked.seek(0, 2) > shutil.disk_usage(tempfile.gettempdir()).free:
            self._offsets.clear()
            self._unpacked.truncate(0)
        start, sizes = self._unpacked.seek(0, 2), []
        with self._open(group.shard) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group.number], [group.column], use_threads=False):
                values = batch.column(0)
                values = values.field("bytes") if pa.types.is_struct(values.type) else values
                sizes += [self._unpacked.write(data or b"") for data in values.to_pylist()]
        self._offsets[group] = list(accumulate(sizes, initial=start))

    @contextmanager
    def _open(self, shard: str) -> Iterator[Any]:
        with self._files.open(shard) as file:
            try:
                # The footer grows with the row groups, so parsing it again for each would take quadratic time.
                known = self._metadata.get(shard)
                parquet = pq.ParquetFile(file, metadata=known, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                self._metadata[shard] = parquet.metadata
                yield parquet
            except (pa.ArrowException, OSError) as error:
                # Arrow reports bad content as a bare OSError; a failing disk or network has a number.
                if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                    raise
                raise InputError(f"{shard} is cut short or damaged ({error}). Copy or download it again.") from error

    def _rows(self, shard: Entry, file: Any) -> tuple[str, list[Picture]]:
        """The column of pictures, and an unlabelled picture for each row."""
        schema, metadata = file.schema_arrow, file.metadata
        check_file_count(len(self._places) + metadata.num_rows, shard.path)
        column = _choose(shard.path, schema, self._options.file_column, _picture_columns(schema), "file")
        file_names = [None] * metadata.num_rows
        kind = schema.field(column).type
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            file_names = file.read(columns=[f"{column}.path"]).flatten().column(0).to_pylist()
        row_groups = (_RowGroup(shard.path, column, number) for number in range(metadata.num_row_groups))
        places = ((group, row) for group in row_groups for row in range(metadata.row_group(group.number).num_rows))
        rows, etag = [], f"{shard.size} {shard.etag} {column}"
        for number, (place, name) in enumerate(zip(places, file_names, strict=True)):
            path = f"{shard.path}/{number:07}" + (f"/{names.file_name(name)}" if name else "")
            self._places[path] = (*place, len(self._places))
            rows.append(Picture(path, "", 0, etag))
        return column, rows

    def _label_rows(self, shard: str, file: Any, pictures: str, rows: list[Picture], listing: Listing) -> list[str]:
        """Add the labelled rows to `listing`, and return the paths of the others."""
        schema, class_names = file.schema_arrow, _class_names(file.schema_arrow)
        split = names.split_in_path(shard.removesuffix(".parquet")) or "train"
        plain = [each.name for each in schema if each.name != pictures and not pa.types.is_nested(each.type)]
        usual = [name for name in plain if name.lower() in _LABEL_COLUMNS]
        if split != "train" and not usual and not class_names and self._options.label_column not in plain:
            return [row.path for row in rows]
        lists = [each.name for each in schema if each.name.lower() in _LIST_COLUMNS and _is_list(each.type)]
        if lists and not usual and not self._options.label_column:
            raise multi_label_refusal(shard, f"column {lists[0]!r} holds lists")
        ungrouped = [name for name in plain if name not in groups.group_columns(plain, self._options)]
        candidates = [name for name in ungrouped if name in class_names] or usual or ungrouped or plain
        labels = _choose(shard, schema, self._options.label_column, candidates, "label")
        files = counted(len(self._shards), "Parquet file")
        listing.layout = f"{files} with pictures in {pictures!r} and labels in {labels!r}."
        listing.labelled_by = "" if labels in class_names else f"column {labels!r}"

        def cells(column: str | None) -> list[Any]:
            return file.read(columns=[column]).column(0).to_pylist() if column else [None] * len(rows)

        if column := groups.group_column((name for name in plain if name != labels), self._options):
            listing.grouped_by = f"column {column!r}"
        unlabelled = []
        for row, value, group in zip(rows, cells(labels), cells(column), strict=True):
            if (label := _label(value, class_names.get(labels))) and split in SPLITS:
                listing.splits.setdefault(split, []).append(row._replace(label=label, group=names.cell_text(group)))
            else:
                unlabelled.append(row.path)
        return unlabelled


def _picture_columns(schema: Any) -> list[str]:
    return [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names behind the numbers of each ClassLabel column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: each["names"] for column, each in features.items() if "names" in each}
    except TypeError, KeyError, ValueError, AttributeError:
        return {}


def _choose(shard: str, schema: Any, given: str | None, candidates: list[str], role: str) -> str:
    allowed = candidates if role == "file" else schema.names
    if given is not None and given in allowed:
        return given
    if given is None and len(candidates) == 1:
        return candidates[0]
    content = "pictures" if role == "file" else "labels"
    if given is None and candidates:
        raise InputError(
            f"The {content} of {shard} could be in any of {some(candidates, 12)}. Choose one with --{role}-column."
        )
    column = f"column {given!r}" if given else "column"
    raise InputError(f"{shard} has no {column} of {content}. Its columns: {some(schema.names, 12)}.")


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _label(value: object, class_names: list[str] | None) -> str:
    """Empty for a row without a label, which Hugging Face marks with -1."""
    if class_names is not None and isinstance(value, int):
        return names.clean(str(class_names[value])) if 0 <= value < len(class_names) else ""
    return "" if value is None or value != value else names.clean(str(value))
