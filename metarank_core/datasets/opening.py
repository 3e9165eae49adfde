"""From a path, a URL or a Python object to a listed dataset."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from metarank_core.datasets import groups, names
from metarank_core.datasets.class_folders import NoClassFolders, name_empty_classes, read_class_folders
from metarank_core.datasets.dataset import MAX_FILE_BYTES, Dataset, Listing, ReadOptions, counted, some
from metarank_core.datasets.exports import NotALabelTable
from metarank_core.datasets.file_names import read_file_names
from metarank_core.datasets.label_tables import LabelTables
from metarank_core.datasets.own_files import is_own_table, own_folders
from metarank_core.datasets.pictures import Entry, Picture, Skipped, Source
from metarank_core.datasets.sources import Files, RemoteFolder, locate
from metarank_core.datasets.task import check_classes, check_task_option
from metarank_core.datasets.unsupported import refuse_boxes, refuse_medical
from metarank_core.errors import InputError

_CONTAINER_SUFFIX = re.compile(r"(?<=.)\.(zip|tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz|parquet)$", re.IGNORECASE)
# Downloads from several sites share a few numbered names by chance; masks share most.
_MAX_SAME_NAMED_SHARE = 0.1
_MASK_FOLDER = re.compile(r"(.*/)?masks?/(.*)", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"(.+)[_-]mask(_\d+)?", re.IGNORECASE)
_MAX_TABLES = 12
# Beside class folders, a table is read only to check them and to find groups, which is not worth a long wait.
_MAX_OPTIONAL_TABLE_BYTES = 2**25
# The tools that write these mean them to hold the labels, whatever the folders are called.
_EXPORT_NAMES = ("metadata.jsonl", "_classes.csv", "annotations.xml", "labels.json", "samples.json")


def open_dataset(
    data: Any,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    classes: Sequence[str] = (),
) -> Dataset:
    """List a folder, archive or Parquet file, local or at an fsspec URL, without reading a picture.

    `data` may also be a data frame of paths and labels, a torchvision or Hugging Face dataset, or a mapping from
    splits to those. Given a trained model's `classes`, any part of its classes and splits will do.
    """
    if options.class_depth is not None and options.class_depth < 1:
        raise InputError(f"--class-depth must be 1 or more, not {options.class_depth}.")
    groups.check_group_options(options)
    check_task_option(options)
    with ExitStack() as on_failure:
        source: Source
        if isinstance(data, str | os.PathLike):
            files, name = _open_files(os.fspath(data))
            on_failure.callback(files.close)
            listing, source = _list_files(files, name, options, classes)
        else:
            from metarank_core.datasets.objects import list_object

            name, listing, source = list_object(data, options, on_failure)
        dataset = _settled(name, listing, source, options, classes)
        on_failure.pop_all()
    return dataset


def list_pictures(location: str | Path) -> Dataset:
    """One picture, or all those of a folder, archive or Parquet file, as a test split whose labels are empty."""
    files, name = _open_files(str(location), may_be_picture=True)
    with ExitStack() as on_failure:
        on_failure.callback(files.close)
        listing = Listing(layout=f"A {files.kind} of pictures.", skipped=files.skipped)
        pictures = [entry for entry in files.entries if names.extension(entry.path) in names.PICTURE_EXTENSIONS]
        others = sorted(set(files.entries) - set(pictures))
        source: Source = files
        if shards := _shards(files, pictures, others, ReadOptions()):
            listing, source = shards.list_rows(labelled=False), shards
        else:
            listing.splits["test"] = [Picture(path, "", size, etag) for path, size, etag in pictures]
            listing.skipped += (Skipped(each.path, "not a picture") for each in others)
        if not listing.splits.get("test"):
            refuse_medical(name, files, others)
            raise _no_pictures(name, others, ReadOptions(), "Give a picture, or a folder or archive of them.")
        on_failure.pop_all()
    return Dataset(name, listing, source)


def _open_files(location: str, *, may_be_picture: bool = False) -> tuple[Files, str]:
    files, name, is_file = locate(location)
    kind = names.extension(name)
    if is_file and kind in ("dcm", "dicom", "nii"):
        refuse_medical(name, files, files.entries)
    if is_file and kind != "parquet" and not (may_be_picture and kind in names.PICTURE_EXTENSIONS):
        from metarank_core.datasets.archives import open_archive

        whole = files.entries[0]
        fetch = partial(files.read, whole) if isinstance(files, RemoteFolder) else None
        try:
            files = open_archive(files.open(name), name, whole, fetch)
        except OSError as error:
            if fetch:
                raise
            raise InputError(f"{location} cannot be read: {error.strerror or error}.") from error
    if own := own_folders(files.entries):
        files.entries = [entry for entry in files.entries if not entry.path.startswith(own)]
        files.folders = [folder for folder in files.folders if not f"{folder}/".startswith(own)]
    return files, names.clean(_CONTAINER_SUFFIX.sub("", name))


def _shards(files: Files, pictures: list[Entry], others: list[Entry], options: ReadOptions) -> Any:
    """The Parquet files as `ParquetShards`, if it is they that hold the pictures."""
    shards = [entry for entry in others if names.extension(entry.path) == "parquet"]
    # A repository of shards may hold a few illustrations, and a folder of pictures a Parquet file of notes.
    if sum(shard.size for shard in shards) <= sum(picture.size for picture in pictures):
        return None
    from metarank_core.datasets.parquet import ParquetShards

    reader = ParquetShards(files, shards, options)
    return reader if reader.holds_pictures or not pictures else None


def _no_pictures(name: str, others: list[Entry], options: ReadOptions, remedy: str) -> InputError:
    found = f" It holds {some(sorted(entry.path for entry in others))}." if others else ""
    wanted = "with those --extensions" if options.extensions else "(JPEG, PNG, TIFF, BMP, WebP and the like)"
    return InputError(f"{name} has no pictures {wanted}.{found} {remedy}")


def _list_files(files: Files, name: str, options: ReadOptions, classes: Sequence[str]) -> tuple[Listing, Source]:
    left_out = Listing(skipped=files.skipped)
    pictures, others = _choose_pictures(files.entries, options, left_out)
    if shards := _shards(files, pictures, others, options):
        if options.label_by:
            raise InputError(f"{name} holds its images in Parquet files. Give --label-column, not --label-by.")
        return shards.list_rows(), shards
    if not pictures:
        refuse_medical(name, files, others)
        raise _no_pictures(name, others, options, "Give a folder with a folder for each class.")
    own_tables: list[str] = []

    @cache
    def content(entry: Entry) -> bytes:
        return files.read(entry)

    @cache
    def tables_up_to(size: int) -> LabelTables:
        found = {each.path: content(each) for each in _likely_tables(others, size)}
        own_tables[:] = [path for path, data in found.items() if is_own_table(data)]
        return LabelTables({path: data for path, data in found.items() if path not in own_tables}, pictures, options)

    def class_folders(*, has_tables: bool) -> Listing:
        return read_class_folders(pictures, name, options.class_depth, has_tables=has_tables, classes=classes)

    optional_size = MAX_FILE_BYTES if groups.given_column(options) else _MAX_OPTIONAL_TABLE_BYTES
    if options.label_by is not None:
        tables = tables_up_to(optional_size)
        listing = read_file_names(pictures, options)
    elif options.labels is not None:
        tables = LabelTables(_given_table(str(options.labels), files), pictures, options)
        listing = tables.listing()
    else:
        try:
            if options.file_column or options.label_column:
                raise NoClassFolders(f"{name} has no label table that names its pictures. Give --labels.")
            listing = class_folders(has_tables=bool(_likely_tables(others, MAX_FILE_BYTES)))
        except NoClassFolders as no_folders:
            tables = tables_up_to(MAX_FILE_BYTES)
            try:
                listing = tables.listing()
            except NotALabelTable as no_table:
                refuse_boxes(name, files, pictures, others)
                if not no_folders.could_be_classes:
                    ours = f"MetaRank wrote {some(own_tables)}, which only --labels reads." * bool(own_tables)
                    raise InputError(" ".join(filter(None, [str(no_folders), str(no_table), ours]))) from no_table
                listing = class_folders(has_tables=False)
        else:
            tables = tables_up_to(optional_size)
            listing = _folders_or_table(listing, tables) if options.class_depth is None else listing
    beside = tables if options.labels is None else tables_up_to(optional_size)
    if not listing.grouped_by and options.group_by is None:
        beside.add_groups(listing)
    used = [*tables.used, *beside.add_splits(listing, passed_over=tables.used)]
    unused = [each.path for each in others if each.path not in used]
    if not tables.used and options.label_by is None:
        of_tables = {str(folder) for path in used for folder in PurePosixPath(path).parents}
        name_empty_classes(
            listing, pictures, {*files.folders, *(path.rpartition("/")[0] for path in unused)} - of_tables
        )
    listing.skipped += left_out.skipped + [Skipped(path, "not a picture") for path in unused]
    listing.warnings[:0] = left_out.warnings
    listing.layout = f"A {files.kind} {listing.layout}."
    return listing, files


def _likely_tables(files: list[Entry], max_bytes: int) -> list[Entry]:
    """The few files worth trying as label tables: the plainest kinds first, and of each the outermost."""
    likely = [
        (names.TABLE_EXTENSIONS.index(kind), entry.path.count("/"), entry)
        for entry in files
        if (kind := names.extension(entry.path)) in names.TABLE_EXTENSIONS
        and entry.size <= max_bytes
        # Kaggle's example of an answer, and Excel's lock files.
        and not re.search(r"submission|^~\$", names.file_name(entry.path).lower())
    ]
    return [entry for *_, entry in sorted(likely)[:_MAX_TABLES]]


def _folders_or_table(by_folder: Listing, tables: LabelTables) -> Listing:
    """Class folders hold, unless a table labels most pictures otherwise and the folders look like cases or batches."""
    by_table = Listing()
    with suppress(InputError):
        by_table = tables.listing()
    folders = {picture.path: picture.label for split in by_folder.splits.values() for picture in split}
    pairs = [(folders.get(picture.path), picture.label) for split in by_table.splits.values() for picture in split]
    pairings, classes, labels = set(pairs), {folder for folder, _ in pairs}, {label for _, label in pairs}
    if 2 * len(pairs) > len(folders) and all(tables.used.values()) and len(pairings) > min(len(classes), len(labels)):
        table = next(iter(tables.used))
        numbered = len({re.sub(r"\d+", "", folder or "") for folder in classes}) == 1
        if numbered or 2 * len(classes) > len(pairs) or names.file_name(table) in _EXPORT_NAMES:
            by_table.warnings.append(f"Labels are read from {table}, not from folders. --class-depth 1 reads folders.")
            return by_table
        by_folder.warnings.append(f"The folders are read as classes, but {table} has others. --labels reads those.")
    tables.used.clear()
    return by_folder


def _choose_pictures(entries: list[Entry], options: ReadOptions, listing: Listing) -> tuple[list[Entry], list[Entry]]:
    """The pictures, and the files that are no pictures at all."""
    given = ",".join([options.extensions] if isinstance(options.extensions, str) else options.extensions or ())
    wanted = frozenset(re.findall(r"\w+", given.lower())) or names.PICTURE_EXTENSIONS
    pictures, others = [], []
    by_stem: dict[str, Entry] = {}
    same_named = []
    for entry in entries:
        stem, _, extension = entry.path.rpartition(".")
        if (extension := extension.lower()) in wanted:
            pictures.append(entry)
            if (first := by_stem.setdefault(stem, entry)) is not entry:
                same_named.append(sorted((first.path, entry.path)))
        elif extension in names.PICTURE_EXTENSIONS:
            listing.skipped.append(Skipped(entry.path, "not among --extensions"))
        else:
            others.append(entry)

    if same_named and not given:
        picture, twin = min(same_named)
        cause = (
            f"{counted(len(same_named), 'picture')} share a name with a file of another type, as {picture!r} "
            f"and {twin!r} do. These may be masks. "
            f"To read one type, give --extensions {names.extension(picture)}"
        )
        if len(same_named) > max(1, _MAX_SAME_NAMED_SHARE * len(by_stem)):
            raise InputError(f"{cause}; to read both, list both.")
        listing.warnings.append(f"{cause}.")

    if masks := {entry.path for stem, entry in by_stem.items() if _is_mask(stem, by_stem)}:
        listing.leave_out(sorted(masks), "the mask of another picture")
        pictures = [entry for entry in pictures if entry.path not in masks]
    return pictures, others


def _is_mask(stem: str, stems: dict[str, Entry]) -> bool:
    """`x_mask.png` beside `x.png`, or `masks/x.png` beside `images/x.png`."""
    if "mask" not in stem.lower():
        return False
    if (suffixed := _MASK_SUFFIX.fullmatch(stem)) and suffixed[1] in stems:
        return True
    filed = _MASK_FOLDER.fullmatch(stem)
    return bool(filed and any(f"{filed[1] or ''}{each}/{filed[2]}" in stems for each in ("images", "Images")))


def _given_table(location: str, dataset: Files) -> dict[str, bytes]:
    """The table at a path or URL, or else those of that name inside the dataset."""
    if "://" not in location and not Path(location).expanduser().exists():
        inside = [entry for entry in dataset.entries if f"/{entry.path}".endswith(f"/{location}")]
        if inside:
            return {entry.path: dataset.read(entry) for entry in inside}
    files, name, is_file = locate(location)
    if not is_file:
        raise InputError(f"--labels takes a table, but {location} is a folder.")
    return {name: files.read(files.entries[0])}


def _settled(name: str, listing: Listing, source: Source, options: ReadOptions, classes: Sequence[str]) -> Dataset:
    """The dataset, with its groups, and with the classes of every split spelt as training does, or did."""
    if not {picture.label for pictures in listing.splits.values() for picture in pictures} <= set(classes):
        check_classes(listing, options)
    if not classes and not listing.splits.get("train") and len(listing.splits) == 1:
        listing.warnings.append(f"There is only a {next(iter(listing.splits))} split, so it is read as training data.")
        listing.splits = {"train": listing.splits.popitem()[1]}
    known = set(classes) or {picture.label for picture in listing.splits.get("train", ())}
    spellings: dict[str, list[str]] = {}
    for label in sorted(known):
        spellings.setdefault(names.loosely(label), []).append(label)
    if alike := [label for labels in spellings.values() if len(labels) > 1 for label in labels]:
        listing.warnings.append(f"Classes whose names look the same are kept apart: {some(alike, 6)}.")
    for pictures in listing.splits.values():
        unknown = {picture.label for picture in pictures} - known
        renamed = {label: same[0] for label in unknown if len(same := spellings.get(names.loosely(label), [])) == 1}
        if renamed:
            pictures[:] = [each._replace(label=renamed.get(each.label, each.label)) for each in pictures]
    groups.settle_groups(listing, options)
    dataset = Dataset(name, listing, source)
    if classes and dataset.picture_count:
        return dataset
    if not dataset.classes:
        raise InputError(f"{dataset.name} has no labelled training pictures. Name their folder `train`.")
    if len(dataset.classes) == 1:
        raise InputError(f"{dataset.name} has only one class, {dataset.classes[0]!r}. Classifying needs at least two.")
    return dataset
