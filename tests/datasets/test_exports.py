import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from metarank_core.datasets import finder
from metarank_core.errors import InputError
from tests.datasets.builders import counts, folders, named

LABELS = {"a 1.jpg": "cat", "b.jpg": "Red Fox", "c.jpg": "cat"}
CLASSES = ["cat", "Red Fox"]
PICTURES = named(*(f"data/{name}" for name in LABELS))
ROWS = [(number, name, label, CLASSES.index(label)) for number, (name, label) in enumerate(LABELS.items())]


def lines(*rows):
    return "\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows).encode()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def upload(name):
    return f"/data/upload/1/0a1b2c3d-{name.replace(' ', '_')}"


def task(name, label):
    def annotation(choice, cancelled):
        result = {"type": "choices", "from_name": "choice", "value": {"choices": [choice]}}
        return {"was_cancelled": cancelled, "result": [result]}

    return {"id": 1, "data": {"image": upload(name)}, "annotations": [annotation("x", True), annotation(label, False)]}


IMAGEFOLDER = [{"file_name": f"data/{name}", "label": label} for name, label in LABELS.items()]
EXPORTS = {
    "_classes.csv": lines("filename, cat, Red Fox, Unlabeled", *(f"{n}, {1 - i}, {i}, 0" for _, n, _, i in ROWS)),
    "kaggle.csv": lines("image_id,cat,Red Fox,width", *(f"{n[:-4]},{1.0 - i},{i}.0,64" for _, n, _, i in ROWS)),
    "pandas.csv": lines("file,labels", *(f"{name},['{label}']" for name, label in LABELS.items())),
    "metadata.jsonl": lines(*({**row, "objects": {"bbox": [1, 2]}} for row in IMAGEFOLDER)),
    "metadata.parquet": parquet(IMAGEFOLDER),
    "sheet.xlsx": workbook(notes=[["Read me"]], labels=[["Pets"], [], ["Photo", "Class"], *LABELS.items()]),
    "label-studio.json": lines([task(*each) for each in LABELS.items()]),
    "label-studio-min.json": lines(
        [{"image": upload(name), "id": i, "choice": label, "lead_time": 1.5} for i, name, label, _ in ROWS]
    ),
    "label-studio.csv": lines(
        "annotation_id,annotator,choice,id,image",
        *(f"{i},1,{label},{i},/data/local-files/?d=data/{name.replace(' ', '%20')}" for i, name, label, _ in ROWS),
    ),
    "annotations.xml": lines(
        "<annotations><version>1.1</version>",
        *(f'<image name="{name}" subset="default"><tag label="{label}"/></image>' for name, label in LABELS.items()),
        "</annotations>",
    ),
    "datumaro.json": lines(
        {
            "categories": {"label": {"labels": [{"name": each} for each in CLASSES]}},
            "items": [{"id": n[:-4], "annotations": [{"type": "label", "label_id": i}]} for _, n, _, i in ROWS],
        }
    ),
    "labels.json": lines({"classes": CLASSES, "labels": {name[:-4]: i for _, name, _, i in ROWS}}),
    "samples.json": lines(
        {
            "samples": [
                {"_id": "x", "filepath": f"data/{name}", "tags": ["train"], "ground_truth": {"label": label}}
                for name, label in LABELS.items()
            ]
        }
    ),
    "coco.json": lines(
        {
            "images": [{"id": number, "file_name": name} for number, name, *_ in ROWS],
            "annotations": [{"image_id": number, "category_id": i + 1} for number, *_, i in ROWS],
            "categories": [{"id": i + 1, "name": each} for i, each in enumerate(CLASSES)],
        }
    ),
    "ultralytics.ndjson": lines(
        {"type": "dataset", "class_names": dict(enumerate(CLASSES))},
        *({"file": name, "split": "train", "annotations": {"classification": [i]}} for _, name, _, i in ROWS),
    ),
    "by-file.json": lines(LABELS),
    "by-class.json": lines({"cat": ["a 1", "c"], "Red Fox": ["b"]}),
    "wrapped.json": lines({"version": 2, "data": IMAGEFOLDER}),
}


def labels(dataset):
    return [picture.label for picture in dataset.splits["train"]]


@pytest.mark.parametrize("name", EXPORTS)
def test_the_exports_of_common_tools(opened, name):
    dataset = opened({**PICTURES, name: EXPORTS[name], "info.json": b'{"version": 1}'})
    assert (labels(dataset), dataset.warnings) == (list(LABELS.values()), ())
    assert labels(opened({**PICTURES, name: EXPORTS[name]}, labels=name)) == list(LABELS.values())


def test_a_list_with_spaces(opened):
    assert labels(opened({**PICTURES, "train.txt": b"a 1.jpg 0\nb.jpg 1\nc.jpg 0\n"})) == ["0", "1", "0"]


def test_a_roboflow_class_may_be_named_like_a_column(opened):
    table = b"filename, set, target\na 1.jpg, 1, 0\nb.jpg, 0, 1\nc.jpg, 1, 0"
    assert labels(opened({**PICTURES, "_classes.csv": table})) == ["set", "target", "set"]


def test_splits_of_exports(opened):
    expected = {"train": {"a": 1, "b": 1}, "validation": {"b": 1}}
    pictures = named("train/1.jpg", "train/2.jpg", "valid/1.jpg")
    head = ("file", "label")
    for tables in (
        {
            "train/_classes.csv": b"filename, a, b\n1.jpg, 1, 0\n2.jpg, 0, 1",
            "valid/_classes.csv": b"filename, a, b\n1.jpg, 0, 1",
        },
        {
            "train/labels.json": lines({"labels": {"1": "a", "2": "b"}}),
            "valid/labels.json": lines({"labels": {"1": "b"}}),
        },
        {"all.xlsx": workbook(train=[head, (1, "a"), (2, "b")], val=[head, (1, "b")])},
    ):
        assert counts(opened(pictures | tables)) == expected
    fastai = b"path,label,is_valid\na 1.jpg,a,False\nb.jpg,b,False\nc.jpg,b,True"
    assert counts(opened({**PICTURES, "all.csv": fastai})) == expected


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("_classes.csv", b"filename, cat, dog, fox\na 1.jpg, 1, 0, 0\nb.jpg, 0, 1, 1\nc.jpg, 0, 0, 1"),
        ("list.json", lines({"a 1.jpg": ["cat"], "b.jpg": ["dog", "fox"], "c.jpg": ["fox"]})),
        ("studio.csv", b'image,choice\na 1.jpg,cat\nb.jpg,"{""choices"": [""dog"", ""fox""]}"\nc.jpg,fox'),
    ],
)
def test_rows_with_several_labels_are_named(opened, name, table):
    dataset = opened({**PICTURES, name: table})
    assert labels(dataset) == ["cat", "fox"]
    assert dataset.warnings == (f"{name} names 1 file left out as multi-label: 'data/b.jpg'.",)
    assert dataset.skipped[0].reason.endswith("has 'dog', 'fox'")


@pytest.mark.parametrize(
    ("name", "table", "cause"),
    [
        (
            "_classes.csv",
            b"filename,x,y\na 1.jpg,1,1\nb.jpg,1,1\nc.jpg,0,1",
            "multi-label: 2 of 3 images have several labels",
        ),
        ("flags.csv", b"file,sick,blurred\na 1.jpg,0,0\nb.jpg,0,0\nc.jpg,1,0", "--label-column"),
        ("odd.csv", b"file,x,y\n" + b"b.jpg,1e0,NA\n" * 12 + b"c.jpg,1?,0", r"line 14: '1\?' in column 'x'"),
        ("labels.xls", b"\xd0\xcf", "Save it as .xlsx"),
        ("labels.xlsx", b"PK", "no Excel workbook"),
        ("labels.json", b'{"a', "labels.json is cut short"),
        ("labels.json", b"3", "labels.json is not laid out"),
        ("metadata.jsonl", b'{"file_name": "b.jpg"}\n{"fi', "line 2 is not JSON"),
        ("annotations.xml", b'<a><image name="b.jpg"><box label="x"/></image></a>', "boxes are not read"),
    ],
)
def test_a_refusal_names_the_true_cause(opened, name, table, cause):
    with pytest.raises(InputError, match=cause):
        opened({**PICTURES, name: table})


def test_a_table_overrides_folders_only_if_they_are_no_classes(opened):
    def read(*names):
        files = folders(dict.fromkeys(names, 2))
        rows = (f"{path},{int(path.startswith(names[0]))}" for path in files)
        return opened(files | {"labels.csv": lines("file,label", *rows)})

    assert read("case1", "case2", "case3").classes == ("0", "1")
    assert (read("cat", "dog").classes, read("cat", "dog").warnings) == (("cat", "dog"), ())
    doubtful = read("cat", "dog", "fox")
    assert doubtful.classes == ("cat", "dog", "fox")
    assert "labels.csv has others" in doubtful.warnings[0]


def test_pictures_of_one_name_are_found_in_linear_work(opened, monkeypatch):
    steps, folded = [], finder._folded
    monkeypatch.setattr(finder, "_folded", lambda name: steps.append(name) or folded(name))
    files = {f"case{i:04}/image.png": b"" for i in range(400)}
    rows = (f"{path},{i % 2}" for i, path in enumerate([*files, "gone/image.png"]))
    dataset = opened(files | {"labels.csv": lines("file,label", *rows)})
    assert labels(dataset) == ["0", "1"] * 200
    assert [each.path for each in dataset.skipped] == ["gone/image.png"]
    assert len(steps) < 20 * len(files)
