"""Which of a dataset's images a table's text names."""

import re
from collections import defaultdict
from urllib.parse import unquote

from metarank_core.datasets import names
from metarank_core.datasets.pictures import Entry, bucketed


class Finder:
    """Looks a table's text up among the listed pictures, so that a table can never lead outside them.

    What is worked out for pictures of one name is kept, so that a look-up does not slow down with their number.
    """

    def __init__(self, pictures: list[Entry]) -> None:
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in pictures:
            name = _folded(names.file_name(entry.path))
            # Label Studio writes spaces as underscores.
            for key in {_unpadded(name), _unpadded(name.rpartition(".")[0]), name.replace(" ", "_")} - {""}:
                self._by_name[key].append(entry)
        self._by_folder: dict[tuple[object, ...], dict[str, list[Entry]]] = {}
        self._best: dict[tuple[object, ...], list[Entry]] = {}

    def find(self, text: str, table: str) -> list[Entry]:
        """The pictures that fit best, by the folders in `text` and then by those of the table."""
        *folders, name = text.replace("\\", "/").split("/")
        if _unpadded(_folded(name)) not in self._by_name:
            # A link may have a query or escapes, and Label Studio puts 8 hex digits before an upload's name.
            *folders, name = unquote(text.rpartition("?d=")[2].partition("?")[0]).split("/")
            name = name if _folded(name) in self._by_name else re.sub(r"^[0-9a-f]{8}-", "", name)
        found = self._by_name.get(key := _unpadded(_folded(name)), [])
        matched: tuple[object, ...] = (key,)
        for depth, folder in enumerate(map(_folded, reversed(folders)), start=2):
            if len(found) > 1 and (inside := self._folders_at(depth, found, matched).get(folder)):
                found, matched = inside, (*matched, depth, folder)
        if len(found) < 2:
            return found
        if (asked := (*matched, table, name, len(folders))) not in self._best:
            self._best[asked] = _nearest(found, table, name, len(folders))
        # Among many pictures of one name, a row whose folder is none of theirs names a missing one.
        is_missing = len(self._best[asked]) > 1 and folders not in ([], ["."]) and len(matched) == 1
        return [] if is_missing else self._best[asked]

    def _folders_at(self, depth: int, found: list[Entry], matched: tuple[object, ...]) -> dict[str, list[Entry]]:
        if (key := (*matched, depth)) not in self._by_folder:
            self._by_folder[key] = bucketed(found, lambda each: _folded("".join(each.path.split("/")[-depth:][:1])))
        return self._by_folder[key]


def _nearest(found: list[Entry], table: str, name: str, depth: int) -> list[Entry]:
    """Those of `found` that lie nearest to the table, for a row that names them by `depth` folders and `name`."""
    home, split = table[: table.rfind("/") + 1], names.split_in_path(table)

    def fit(entry: Entry) -> tuple[bool, ...]:
        folder, _, its_name = entry.path.rpartition("/")
        return (
            entry.path.startswith(home),
            split == names.split_in_path(folder),
            name in (its_name, its_name.rpartition(".")[0]),
            entry.path.count("/") == home.count("/") + depth,
        )

    by_fit = bucketed(found, fit)
    return by_fit[max(by_fit)]


def _folded(name: str) -> str:
    return (name.strip() if name.isascii() else names.clean(name)).casefold()


def _unpadded(name: str) -> str:
    """Spreadsheets drop the zeros of `00017`."""
    return (name.lstrip("0") or "0") if name.isdigit() else name
