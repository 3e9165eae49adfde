"""What MetaRank itself wrote. Lying in a dataset, it is never taken for the user's data."""

import re

from metarank_core.datasets.pictures import Entry

RECORD_FILE = "metarank.json"
STORE_MARKER = "format.json"
PREDICTION_COLUMNS = ("path", "label", "confidence")

# A store's marker is as short as `{"format": 2}`.
_MAX_MARKER_BYTES = 16
_HEADERS = (PREDICTION_COLUMNS, ("path", "truth", "label", "confidence"), ("path", "label", "bytes", "split"))
# The first two keys of what `predict`, `evaluate`, `train`, `recommend` and `inspect` print with --json.
_FIRST_KEYS = (
    ("predictions", "path"),
    ("accuracy", "balanced_accuracy"),
    ("dataset", "model"),
    ("dataset", "method"),
    ("name", "layout"),
)


def own_folders(entries: list[Entry]) -> tuple[str, ...]:
    """The model folders and stores among the files, each with a closing slash."""
    folders = []
    for path, size, _ in entries:
        if path.endswith(f"/{RECORD_FILE}") or (path.endswith(f"/{STORE_MARKER}") and size <= _MAX_MARKER_BYTES):
            folders.append(path[: path.rfind("/") + 1])
    return tuple(folders)


def is_own_table(data: bytes) -> bool:
    """Whether it is one of our CSV files, also as a spreadsheet saves it again, or the JSON of a command."""
    start = data[:1000].decode(errors="replace").replace("\0", "").lstrip("\ufeff\ufffd \r\n")
    if start.startswith("{"):
        return tuple(re.findall(r'"(\w+)"\s*:', start)[:2]) in _FIRST_KEYS
    header = tuple(re.findall(r"\w+", start.partition("\n")[0]))
    return header in _HEADERS or header[:5] == (*_HEADERS[-1], "digest")
