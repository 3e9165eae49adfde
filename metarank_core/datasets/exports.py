"""The label lists that annotation tools and dataset libraries export, each read as tables."""

import ast
import io
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from metarank_core.datasets import names
from metarank_core.errors import InputError
from metarank_core.tables import Table, read_sheets, table_of

Record = Mapping[str, Any]

# Where a tool nests a label in an object, it is under one of these.
_LABEL_KEYS = ("label", "choices", "classifications", "displayName")


class NotALabelTable(InputError):
    """The file names no pictures, or has nothing beside their names."""


def read_label_file(data: bytes, name: str, expected: Collection[str]) -> list[Table]:
    kind = names.extension(name)
    if kind in names.UNREAD_TABLE_EXTENSIONS:
        raise NotALabelTable(f"{name} is a kind of spreadsheet that is not read. Save it as .xlsx or CSV.")
    try:
        if kind == "json":
            return [records_table(name, _json_records(json.loads(data)))]
        if kind in ("jsonl", "ndjson"):
            return [records_table(name, _json_records(list(_json_lines(data, name))))]
        if kind == "xml":
            return [records_table(name, _cvat(ElementTree.fromstring(data)))]
        if kind == "parquet":
            import pyarrow.parquet as pq

            return [records_table(name, pq.ParquetFile(io.BytesIO(data)).read().to_pylist())]
    except InputError:
        raise
    except (ValueError, OSError, RecursionError, ElementTree.ParseError) as error:
        raise NotALabelTable(f"{name} is cut short or damaged: {error}.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise NotALabelTable(f"{name} is not laid out as any list of labels that we read.") from error
    try:
        return [_split_at_spaces(table) for table in read_sheets(data, name, expected=expected)]
    except InputError as error:
        if kind == "txt" or not data.strip():
            raise NotALabelTable(str(error)) from error
        raise


def records_table(name: str, records: Iterable[Record]) -> Table:
    return table_of(name, ({key: _cell(value) for key, value in record.items()} for record in records))


def labels_in(cell: str) -> list[str]:
    """The labels of a cell, which may hold a list in JSON or as Python prints a list, tuple or set."""
    found: Any = cell
    if cell.startswith(("[", "(", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(cell) if cell.startswith(('["', '{"')) else ast.literal_eval(cell)
            if isinstance(value, list | tuple | set | dict):
                found = _plain(sorted(value) if isinstance(value, set) else value)
    return list(dict.fromkeys(filter(None, map(names.cell_text, found if isinstance(found, list) else [found]))))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return next((_plain(value[key]) for key in _LABEL_KEYS if key in value), value)
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _cell(value: Any) -> str | None:
    """None for what can be neither a file nor a label, such as a box."""
    value = value if isinstance(value, str) else _plain(value)
    if isinstance(value, list):
        plain = all(isinstance(each, str | int) for each in value)
        return json.dumps([str(each) for each in value]) if plain else None
    return None if isinstance(value, Mapping | bytes) else "" if value is None else str(value).strip()


def _json_lines(data: bytes, name: str) -> Iterator[Any]:
    for number, line in enumerate(data.splitlines(), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError as error:
            raise InputError(f"{name}, line {number} is not JSON. Each line holds one object.") from error


def _json_records(content: Any) -> Iterable[Record]:
    if isinstance(content, list):
        if isinstance(content[0], str):
            return ({"file": file} for file in content)
        if not isinstance(content[0], dict):
            return ({"file": file, "label": label} for file, label in content)
        if "class_names" in content[0]:
            return _ultralytics(content[0]["class_names"], content[1:])
        return map(_label_studio, content) if {"data", "annotations"} <= content[0].keys() else content
    if {"images", "annotations", "categories"} <= content.keys():
        return _coco(content)
    if {"items", "categories"} <= content.keys():
        return _datumaro(content)
    if "samples" in content:
        return map(_fiftyone_sample, content["samples"])
    if isinstance(labels := content.get("labels"), dict):  # FiftyOne's labels.json
        classes = content.get("classes")
        return ({"file": file, "label": _named(_plain(label), classes)} for file, label in labels.items())
    lists = [value for value in content.values() if isinstance(value, list)]
    if len(lists) == len(content) > 1 and all(map(names.is_bare_split, content)):
        return (_in_split(item, split) for split, items in content.items() for item in items)
    if len(nested := [each for each in lists if each and not isinstance(each[0], str)]) == 1:
        return _json_records(nested[0])
    if len(lists) == len(content) and not any(names.extension(key) in names.PICTURE_EXTENSIONS for key in content):
        return ({"file": file, "label": label} for label, files in content.items() for file in files)
    return (
        {"file": file, **value} if isinstance(value, dict) else {"file": file, "label": value}
        for file, value in content.items()
    )


def _in_split(item: Any, split: str) -> Record:
    """From a record, a file's name, or a list that starts with the file and ends with its label."""
    if isinstance(item, list):
        item = {"file": item[0], "label": item[-1]}
    return {"split": split, **(item if isinstance(item, dict) else {"file": item})}


def _named(label: Any, classes: list[str] | None) -> Any:
    if isinstance(label, list):
        return [_named(each, classes) for each in label]
    return classes[label] if classes and isinstance(label, int) else label


def _label_studio(task: Record) -> Record:
    choices: dict[str, list[str]] = defaultdict(list)
    for annotation in task["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if "choices" in result.get("value", ()):
                choices[result.get("from_name", "label")] += result["value"]["choices"]
    return {**task["data"], **choices}


def _fiftyone_sample(sample: Record) -> Record:
    fields = {key: value for key, value in sample.items() if not key.startswith("_") and key != "tags"}
    return {"split": next(filter(names.is_bare_split, sample.get("tags", ())), ""), **fields}


def _ultralytics(classes: Mapping[str, str], images: list[Record]) -> Iterator[Record]:
    for image in images:
        labels = [classes[str(number)] for number in image.get("annotations", {}).get("classification", ())]
        yield {"file": image["file"], "split": image.get("split"), "label": labels}


def _coco(content: Record) -> Iterator[Record]:
    classes = {category["id"]: category["name"] for category in content["categories"]}
    labels = defaultdict(list)
    for annotation in content["annotations"]:
        labels[annotation["image_id"]].append(classes[annotation["category_id"]])
    return ({"file": image["file_name"], "label": labels[image["id"]]} for image in content["images"])


def _datumaro(content: Record) -> Iterator[Record]:
    classes = [label["name"] for label in content["categories"]["label"]["labels"]]
    for item in content["items"]:
        labels = [classes[each["label_id"]] for each in item["annotations"] if each["type"] == "label"]
        yield {"file": item.get("image", {}).get("path") or item["id"], "label": labels}


def _cvat(root: ElementTree.Element) -> Iterator[Record]:
    for image in root.iterfind("image"):
        subset, labels = image.get("subset", ""), [tag.attrib["label"] for tag in image.iterfind("tag")]
        split = subset if names.split_named(subset) else ""
        yield {"file": f"{subset}/{image.attrib['name']}".lstrip("/"), "split": split, "label": labels}


def _split_at_spaces(table: Table) -> Table:
    """Lists such as ImageNet's have a file, a space and a label on each line, and no header."""
    if len(table.columns) > 1:
        return table
    pairs = [row.cells[0].rsplit(maxsplit=1) for row in (table.header, *table.rows)]
    if any(len(pair) != 2 or names.extension(pair[1]) in names.PICTURE_EXTENSIONS for pair in pairs):
        return table
    return table_of(table.name, ({"file": file, "label": label} for file, label in pairs))
