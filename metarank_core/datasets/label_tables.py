"""Labels, splits and groups from tables that name the pictures."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from metarank_core.datasets import groups, names
from metarank_core.datasets.dataset import SPLITS, Listing, ReadOptions, counted, some
from metarank_core.datasets.exports import NotALabelTable, labels_in, read_label_file
from metarank_core.datasets.finder import Finder
from metarank_core.datasets.pictures import Entry, Picture, Skipped
from metarank_core.datasets.stated_splits import move_to_splits, seems_to_state_splits, split_columns, splits_in
from metarank_core.datasets.task import check_single_label, multi_label_refusal
from metarank_core.errors import InputError
from metarank_core.tables import GAPS, Table, column_name, flag_in

FILE_COLUMNS = ("filename", "file_name", "file", "filepath", "file_path", "path", "image", "image_id", "id")
_LABEL_COLUMNS = (
    *("label", "labels", "class", "classid", "class_id", "class_name", "classname"),
    *("category", "target", "diagnosis", "choice", "ground_truth"),
)
# What annotation tools add to every row.
_BOOKKEEPING = ("id", "annotation_id", "annotator", "created_at", "updated_at", "last_modified_at", "lead_time")
_ROWS_TRIED = 200


class _Labelled(NamedTuple):
    entry: Entry
    label: str
    group: str
    split: str
    place: str


class LabelTables:
    """Tables, or the bytes of files that may hold some, read against the listed pictures."""

    def __init__(self, files: Mapping[str, bytes | Table], pictures: list[Entry], options: ReadOptions) -> None:
        self._files, self._pictures, self._options = files, pictures, options
        self._tables: dict[str, list[Table]] = {}
        # The files that gave the labels, and whether each had a column that is evidently of labels.
        self.used: dict[str, bool] = {}

    def listing(self) -> Listing:
        """The labelled pictures. Raises `NotALabelTable`, with the causes, if no file gives any."""
        listing, layouts, causes = Listing(), [], list[str]()
        labelled: dict[str, _Labelled] = {}
        for file in self._files:
            # A file of another kind is most likely the same list again.
            if self.used and names.extension(file) != names.extension(next(iter(self.used))):
                continue
            try:
                tables = self._tables_in(file)
            except NotALabelTable as error:
                tables, causes = [], [*causes, str(error)]
            for table in tables:
                try:
                    layouts.append(self._read(file, table, listing, labelled))
                except NotALabelTable as error:
                    causes.append(str(error))
        if not layouts:
            raise NotALabelTable(" ".join(causes[:3]))
        if not labelled:
            raise InputError(
                f"No picture has a label in {' or '.join(layouts)}. Give each whole picture one; boxes are not read."
            )
        for (path, size, etag), label, group, split, _ in labelled.values():
            listing.splits.setdefault(split, []).append(Picture(path, label, size, etag, group))
        accounted = labelled.keys() | {each.path for each in listing.skipped}
        listing.leave_out(sorted({entry.path for entry in self._pictures} - accounted), "unlabelled in the table")
        listing.layout = f"of pictures labelled by {' and '.join(layouts)}"
        return listing

    def add_groups(self, listing: Listing) -> None:
        """Give groups to pictures that have their labels from elsewhere. Files without groups are passed over."""
        found, grouped_by = {}, ""
        for file in self._files:
            with suppress(InputError):
                for table in self._tables_in(file):
                    if column := groups.group_column(table.columns, self._options):
                        table, file_column = self._with_file_column(table)
                        grouped_by = grouped_by or f"column {column!r} of {table.name}"
                        for text, group in zip(table.texts(file_column), table.texts(column), strict=True):
                            if len(named := self._finder.find(text, table.name)) == 1:
                                found[named[0].path] = names.cell_text(group)
        if found:
            groups.regroup(listing, lambda picture: found.get(picture.path, ""), grouped_by)

    def add_splits(self, listing: Listing, passed_over: Collection[str]) -> list[str]:
        """Give splits to images that have their labels from elsewhere. Returns the files that state any."""
        current = {picture.path: split for split, pictures in listing.splits.items() for picture in pictures}
        stated: dict[str, set[str]] = defaultdict(set)
        used = {}
        for file in (file for file in self._files if file not in passed_over):
            try:
                tables = self._tables_in(file)
            except InputError as error:
                # Passing over a damaged list of test images would train on them.
                data = self._files[file]
                is_list = isinstance(data, bytes) and seems_to_state_splits(file, data)
                if is_list and not isinstance(error, NotALabelTable):
                    raise
                continue
            for table in tables:
                with suppress(NotALabelTable):
                    for path, split in self._stated_splits(table, current):
                        stated[path].add(split)
                        used[file] = True
                    if file not in used and "split" in table.columns and len(set(table.texts("split"))) > 1:
                        listing.warnings.append(
                            f"Column 'split' of {file} is not used. Write train, validation or test in it."
                        )
        if used:
            move_to_splits(listing, stated, list(used))
        return list(used)

    def _stated_splits(self, table: Table, current: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        *folders, name = table.name.split("/")
        by_name = names.split_in_path("/".join([*filter(names.is_bare_split, folders), name]))
        if by_name not in SPLITS and not split_columns(table):
            return
        table, file_column = self._with_file_column(table)
        rows = zip(table.rows, table.texts(file_column), splits_in(table, table.columns), strict=True)
        for row, text, in_column in rows:
            if (split := in_column or by_name) not in SPLITS:
                continue
            assert split
            found = self._finder.find(text, table.name)
            if len(found) > 1:
                # Class folders often number their images alike, and the row then has the class too.
                found = [each for each in found if set(each.path.split("/")[:-1]) & set(row.cells)] or found
            if len(found) == 1:
                yield found[0].path, split
            elif split != "train" and any(current.get(each.path) == "train" for each in found):
                raise _ambiguous(f"{table.name}, {table.unit} {row.line}", text, found)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._pictures)

    def _tables_in(self, file: str) -> list[Table]:
        if file not in self._tables:
            data, given = self._files[file], filter(None, (self._options.file_column, self._options.label_column))
            expected = [*FILE_COLUMNS, *_LABEL_COLUMNS, *given]
            self._tables[file] = [data] if isinstance(data, Table) else read_label_file(data, file, expected)
        return self._tables[file]

    def _read(self, file: str, table: Table, listing: Listing, labelled: dict[str, _Labelled]) -> str:
        """Add a table's rows to `labelled`, and say how it was read."""
        table, file_column = self._with_file_column(table)
        columns = self._label_columns(table, file_column)
        self.used[file] = len(columns) > 1 or columns[0] in _LABEL_COLUMNS or bool(self._options.label_column)
        if not self.used[file]:
            listing.warnings.append(f"Labels are read from column {columns[0]!r} of {table.name}, as it has no other.")
        others = [column for column in table.columns if column not in (file_column, *columns)]
        if group_column := groups.group_column(others, self._options):
            listing.grouped_by = listing.grouped_by or f"column {group_column!r} of {table.name}"
        in_groups = map(names.cell_text, table.texts(group_column)) if group_column else [""] * len(table.rows)
        cells = zip(table.texts(file_column), _labels(table, columns), in_groups, splits_in(table, others), strict=True)

        missing, multiple = [], []
        by_folder: dict[str, str] = {}
        for line, (text, labels, group, split) in zip((row.line for row in table.rows), cells, strict=True):
            place = f"{table.name}, {table.unit} {line}"
            found = self._finder.find(text, table.name)
            if len(found) > 1:
                raise _ambiguous(place, text, found)
            if not found:
                missing.append(Skipped(text, f"named in {place}, but not among the pictures"))
            elif len(labels) > 1:
                multiple.append(Skipped(found[0].path, f"multi-label: {place} has {some(labels)}"))
            elif labels:
                folder = found[0].path.rpartition("/")[0]
                # In `train/x.jpg,train` the folder is a class of vehicles.
                if names.file_name(folder) == labels[0]:
                    folder = folder.rpartition("/")[0]
                if folder not in by_folder:
                    by_folder[folder] = _split_by_names(table.name, folder)
                _record(_Labelled(found[0], labels[0], group, split or by_folder[folder], place), labelled)

        if multiple:
            evidence = f"several labels, such as {multiple[0].path!r}"
            check_single_label(table.name, evidence, len(multiple), len(table.rows), self._options)
        if len(columns) > 1:
            check_single_label(
                table.name, "0 for every label", _negatives(table, columns), len(table.rows), self._options
            )
        else:
            listing.labelled_by = f"column {columns[0]!r} of {table.name}"
        for rows, fault in ((missing, "that the dataset lacks"), (multiple, "left out as multi-label")):
            listing.skipped += rows
            if rows:
                paths = some(each.path for each in rows)
                listing.warnings.append(f"{table.name} names {counted(len(rows), 'file')} {fault}: {paths}.")
        labels_at = repr(columns[0]) if len(columns) == 1 else "a column for each class"
        return f"{table.name!r} (files in {file_column!r}, labels in {labels_at})"

    def _with_file_column(self, table: Table) -> tuple[Table, str]:
        def find(text: str) -> list[Entry]:
            return self._finder.find(text, table.name)

        if not {*FILE_COLUMNS, *_LABEL_COLUMNS} & set(table.columns) and any(map(find, table.header.cells)):
            numbered = tuple(f"column_{i}" for i in range(1, len(table.columns) + 1))
            table = replace(table, columns=numbered, rows=(table.header, *table.rows))

        tried = table.rows[:: len(table.rows) // _ROWS_TRIED + 1]
        named = {
            column: len({entry.path for row in tried for entry in find(row.cells[i])[:1]})
            for i, column in enumerate(table.columns)
        }
        if not (most := max(named.values(), default=0)):
            raise NotALabelTable(
                f"No column of {table.name} names any of the pictures. Its columns: {some(table.columns, 12)}."
            )
        naming = [column for column in table.columns if named[column] == most]
        # Row numbers can match pictures called 1.jpg, 2.jpg; a column of whole file names is surer.
        whole = [column for column in naming if "." in tried[0].cells[table.columns.index(column)]]
        given = column_name(self._options.file_column or "")
        return table, given or one_column(table.name, whole or naming, FILE_COLUMNS, "file")

    def _label_columns(self, table: Table, file_column: str) -> list[str]:
        """One column of labels, or a column of ones and zeros for each class."""
        is_roboflow = names.file_name(table.name) == "_classes.csv"
        reserved = (file_column,) if is_roboflow else (file_column, *split_columns(table), *_BOOKKEEPING)
        others = [column for column in table.columns if column not in reserved]
        given = column_name(self._options.label_column or "")
        if not others and given not in table.columns:
            raise NotALabelTable(f"{table.name} has no column of labels beside {file_column!r}.")
        if given:
            return [given]
        if len(others) > 1 and not table.header.cells[0] and others[0] == "column_1":
            del others[0]  # The row numbers that pandas and R write.
        if is_roboflow or not set(others) & set(_LABEL_COLUMNS):
            odd = {each: sum(flag_in(text) is None for text in table.texts(each)) for each in others}
            # A few odd cells among nothing but flags are mistakes, which reading them names.
            flags = others if 10 * max(odd.values()) < len(table.rows) else [each for each in others if not odd[each]]
            ones = Counter(map(len, _labels(table, flags))) if len(flags) > 1 else Counter([0])
            # Beside other columns, flags are the labels only if every row has just one.
            if set(ones) == {1} or (flags == others and len(flags) > 1):
                return flags
            if len(flags) > 1:
                raise multi_label_refusal(table.name, f"the columns {some(flags, 12)} each say yes or no")
        # Alone beside the files, a column called `product_id` or `group` holds the labels.
        of_groups = groups.group_columns(others, self._options)
        others = [column for column in others if column not in of_groups] or others
        return [one_column(table.name, others, _LABEL_COLUMNS, "label")]


def one_column(table: str, candidates: list[str], usual: Sequence[str], role: str) -> str:
    likely = [column for column in candidates if column in usual] or candidates
    if len(likely) > 1:
        raise InputError(
            f"The {role} column of {table} could be any of {some(likely, 12)}. Choose one with --{role}-column."
        )
    return likely[0]


def _ambiguous(place: str, text: str, found: list[Entry]) -> InputError:
    paths = some(sorted(entry.path for entry in found))
    return InputError(f"{place}: {text!r} could be any of {paths}. Write the folder and the extension too.")


def _labels(table: Table, columns: list[str]) -> Iterator[list[str]]:
    """The labels of each row."""
    if len(columns) == 1:
        texts = table.texts(columns[0])
        return map({text: labels_in(text) for text in set(texts)}.__getitem__, texts)
    classes = {
        place: names.clean(table.header.cells[place]) or column
        for place, column in enumerate(table.columns)
        # Roboflow has a column for the pictures without a class.
        if column in columns and column not in ("unlabeled", "unlabelled")
    }
    for line, cells in table.rows:
        if odd := [place for place in classes if flag_in(cells[place]) is None]:
            raise InputError(
                f"{table.name}, {table.unit} {line}: {cells[odd[0]]!r} in column {classes[odd[0]]!r} is neither "
                "1 nor 0. Correct it."
            )
    return ([name for place, name in classes.items() if flag_in(row.cells[place])] for row in table.rows)


def _negatives(table: Table, columns: list[str]) -> int:
    """The rows that say no to every label. An empty row says nothing."""
    rows = zip(*map(table.texts, columns), strict=True)
    return sum(not any(map(flag_in, cells)) and not GAPS.issuperset(map(str.casefold, cells)) for cells in rows)


def _record(row: _Labelled, labelled: dict[str, _Labelled]) -> None:
    first = labelled.setdefault(row.entry.path, row)
    if first.label != row.label:
        raise InputError(
            f"{row.entry.path!r} is {first.label!r} in {first.place} but {row.label!r} in "
            f"{row.place}. Multi-label is not supported yet: remove a row, or choose one table with --labels."
        )
    # A picture that is listed for two splits is held out.
    if SPLITS.index(row.split) > SPLITS.index(first.split):
        labelled[row.entry.path] = row


def _split_by_names(table: str, folder: str) -> str:
    by_table = names.split_named(names.file_name(table))
    split = by_table if by_table in ("validation", "test") else names.split_in_path(folder)
    return split if split in SPLITS else "train"
