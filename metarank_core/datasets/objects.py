"""Datasets that are Python objects: data frames, and torchvision's and Hugging Face's. None of those is imported."""

import copy
import io
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from metarank_core.datasets import names
from metarank_core.datasets.dataset import SPLITS, Listing, ReadOptions, check_file_count, some
from metarank_core.datasets.exports import records_table
from metarank_core.datasets.file_names import read_file_names
from metarank_core.datasets.in_memory import encoded, is_image
from metarank_core.datasets.label_tables import FILE_COLUMNS, LabelTables, one_column
from metarank_core.datasets.pictures import Entry, Picture, UnreadablePicture
from metarank_core.datasets.sources import Files, LocalFolder, locate
from metarank_core.errors import InputError
from metarank_core.keys import digest

_ROWS_TRIED = 20
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")

_Row = dict[str, Any]


def list_object(data: Any, options: ReadOptions, on_failure: ExitStack) -> tuple[str, Listing, Files]:
    """The name, the listing and the files of one object, or of a mapping from splits to objects."""
    kind = type(data).__name__
    rows = _split_rows(data) if isinstance(data, Mapping) else _rows(data)
    first = list(islice(rows, _ROWS_TRIED))
    column = _picture_column(kind, first, options)
    rows = chain(first, rows)
    files: Files
    if not any(is_image(row.get(column)) for row in first):
        records = list(rows)
        files, name = _named_files(records, column)
    else:
        files, name = _HeldPictures(), kind
        on_failure.callback(files.close)
        records = [_with_names(row, column, files.add(row.get(column))) for row in rows]
    if options.label_by is not None:
        listing = read_file_names(files.entries, options)
    else:
        table = records_table(f"the {kind}", records)
        listing = LabelTables({kind: table}, files.entries, replace(options, file_column=column)).listing()
    listing.layout = f"A set {listing.layout}."
    return name, listing, files


def image_cells(table: Any) -> list[Any]:
    """The column of images or of their paths, from a data frame, an Arrow table or a Hugging Face dataset."""
    rows = list(_rows(table))
    column = _picture_column(type(table).__name__, rows[:_ROWS_TRIED], ReadOptions())
    return [row[column] if is_image(row[column]) else _path(row[column]) for row in rows]


class _HeldPictures(Files):
    """Pictures that have no files, numbered and kept in a temporary one."""

    def __init__(self) -> None:
        super().__init__()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        self._lock = threading.Lock()

    def add(self, cell: Any) -> str:
        data, path = _file_bytes(cell), f"{len(self.entries):07}"
        self.entries.append(entry := Entry(path, len(data), digest(data)))
        check_file_count(len(self.entries), "The dataset")
        self._offsets[entry.path] = self._file.tell()
        self._file.write(data)
        return path

    def read(self, file: Entry | Picture, start: int = 0, end: int | None = None) -> bytes:
        if not file.size:
            raise UnreadablePicture("the row holds no picture")
        with self._lock:
            self._file.seek(self._offsets[file.path] + start)
            return self._file.read((end or file.size) - start)

    def close(self) -> None:
        self._file.close()


def _split_rows(splits: Mapping[Any, Any]) -> Iterator[_Row]:
    for name, data in splits.items():
        if (split := names.split_named(str(name))) is None:
            raise InputError(f"{name!r} is no split. Name the parts of a dataset train, validation and test.")
        if split in SPLITS:
            yield from ({**row, "split": split} for row in _rows(data))


def _rows(data: Any) -> Iterator[_Row]:
    if isinstance(getattr(data, "features", None), Mapping):
        return _hugging_face_rows(data)
    if hasattr(data, "to_pylist"):  # Arrow
        return iter(data.to_pylist())
    if hasattr(data, "columns"):
        columns = {str(name): data[name] for name in data.columns}
        return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return _torchvision_rows(data, range(len(data)))
    raise InputError(
        f"A {type(data).__name__} is not a dataset. Give a path, a data frame of paths and labels, "
        "or a torchvision or Hugging Face dataset."
    )


def _hugging_face_rows(data: Any) -> Iterator[_Row]:
    features = data.features
    classes = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    if hasattr(data, "with_format"):
        # Undecoded and untransformed, a picture is its file's own bytes.
        data = data.with_format(None)
        for column, feature in features.items():
            if getattr(feature, "decode", False):
                data = data.cast_column(column, replace(feature, decode=False))
    for row in data:
        yield {**row, **{column: _class_name(row[column], its) for column, its in classes.items()}}


def _torchvision_rows(data: Any, indices: Iterable[int]) -> Iterator[_Row]:
    while hasattr(data, "dataset") and hasattr(data, "indices"):  # a Subset
        data, indices = data.dataset, [int(data.indices[index]) for index in indices]
    classes = getattr(data, "classes", None)
    # Where a dataset lists its files, they are read as they are, and only when they are needed.
    items = getattr(data, "samples", None) or getattr(data, "_samples", None)
    if paths := getattr(data, "_image_files", None) or getattr(data, "_images", None):
        items = list(zip(paths, data._labels, strict=True))
    if not (items and isinstance(items[0], tuple)):
        items = copy.copy(data)
        for transform in ("transform", "transforms", "target_transform"):
            if getattr(items, transform, None):
                setattr(items, transform, None)
    for index in indices:
        if isinstance(item := items[index], Mapping):
            yield dict(item)
        elif isinstance(item, tuple | list) and len(item) == 2:
            yield {"image": item[0], "label": _class_name(item[1], classes), "split": "train"}
        else:
            raise InputError(f"Item {index} of the {type(data).__name__} is not a pair of a picture and a label.")


def _class_name(label: Any, classes: Any) -> Any:
    """Empty for a picture without a label, which is marked with -1."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if classes is None or not isinstance(label, int) or label >= len(classes):
        return label
    return str(classes[label]) if label >= 0 else ""


def _picture_column(kind: str, rows: list[_Row], options: ReadOptions) -> str:
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    held = [column for column in columns if any(is_image(row.get(column)) for row in rows)]
    paths = [
        column
        for column in columns
        if any(names.extension(_path(row.get(column))) in names.PICTURE_EXTENSIONS for row in rows)
    ]
    if options.file_column in columns:
        return options.file_column
    if options.file_column or not (held or paths):
        wanted = repr(options.file_column) if options.file_column else "of pictures or of their paths"
        raise InputError(f"The {kind} has no column {wanted}. Its columns: {some(columns, 12) or 'none'}.")
    return one_column(f"the {kind}", held or paths, FILE_COLUMNS, "file")


def _path(cell: Any) -> str:
    path = cell.get("path") if isinstance(cell, Mapping) else cell
    return os.fspath(path) if isinstance(path, str | os.PathLike) else ""


def _with_names(row: _Row, column: str, path: str) -> _Row:
    return {key: path if key == column else cell for key, cell in row.items() if key == column or not is_image(cell)}


def _named_files(rows: list[_Row], column: str) -> tuple[Files, str]:
    """The files that `rows` name, and their common folder's name. The rows get their paths from that folder."""
    paths = [
        path if "://" in path or not path else Path(os.path.abspath(os.path.expanduser(path))).as_posix()  # noqa: PTH100, PTH111
        for path in (_path(row.get(column)) for row in rows)
    ]
    common = os.path.commonprefix([path for path in paths if path])  # noqa: RUF071  (commonpath spoils URLs)
    root = common[: common.rfind("/") + 1]
    for row, path in zip(rows, paths, strict=True):
        row[column] = path.removeprefix(root)
    named = {row[column] for row in rows} - {""}
    files = locate(root)[0] if "://" in root else LocalFolder(Path(root), only=named)
    files.entries = [entry for entry in files.entries if entry.path in named]
    if not files.entries:
        raise InputError(
            f"None of the files in column {column!r} exists, such as {max(paths)!r}. Give whole paths, or paths "
            "from the working folder."
        )
    return files, names.file_name(root.rstrip("/")) or "pictures"


def _file_bytes(cell: Any) -> bytes:
    if not is_image(cell):
        return Path(_path(cell)).read_bytes() if Path(_path(cell)).is_file() else b""
    image = encoded(cell)
    if isinstance(image, bytes):
        return image
    if isinstance(image, np.ndarray):
        if image.ndim == 3:
            return b"P6 %d %d 65535\n" % (image.shape[1], image.shape[0]) + image.astype(">u2").tobytes()
        image = Image.fromarray(image)
    upright = ImageOps.exif_transpose(image)
    upright.save(buffer := io.BytesIO(), "PNG" if upright.mode in _PNG_MODES else "TIFF", compress_level=1)
    return buffer.getvalue()
