"""The files that `train` and `predict` write: safe to open, to share and to leave lying about."""

import csv
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from typer.testing import CliRunner

from metarank_cli.main import app
from metarank_core import InputError, ReadOptions, load, train
from metarank_core.datasets import open_dataset
from metarank_core.model.folder import PRIVATE_FILES
from tests.finetune.parts import untrained
from tests.support import write_shapes

pytestmark = pytest.mark.slow
CLASSES = ["+SUM(1,2)", "=1+1", "@home"]


def metarank(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A frozen model of 12-bit images, whose names are private and whose classes look like formulas."""
    root = tmp_path_factory.mktemp("run")
    data = write_shapes(root / "data", CLASSES, train=12, test=10)
    for file in list(data.rglob("*.png")):
        values = np.asarray(Image.open(file).convert("L")).astype(np.uint16) * 16
        Image.fromarray(values).save(file.with_name(f"=patient{file.name}"))
        file.unlink()
    (data / "train/@home/patient-broken.png").touch()
    options = {"budget": 600, "view": "whole", "precision": "float32", "onnx": True, "recipe": "frozen-128"}
    result = train(data, [untrained("test_resnet")], output=root / "model", **options)
    assert "patient-broken" in " ".join(result.notes)
    return data, root / "model", result


def test_no_cell_is_a_formula_and_each_reads_back(run, tmp_path):
    data, output, result = run
    metarank("predict", output, data / "test", "--csv", tmp_path / "labels.csv")
    files = [*output.glob("*.csv"), tmp_path / "labels.csv"]
    assert len(files) == 4
    for file in files:
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert "'=1+1" in cells and not any(cell.startswith(tuple("=+@")) for cell in cells)
    with open_dataset(data / "test", ReadOptions(labels=tmp_path / "labels.csv")) as dataset:
        read = {picture.path: picture.label for picture in dataset.splits["train"]}
    model = load(output, precision="float32")
    assert read == {each.path: each.label for each in load(output).predict(data / "test")}
    assert model.evaluate(data).accuracy == result.accuracy


def test_what_is_shared_holds_no_paths_and_works(run, tmp_path):
    data, output, result = run
    assert (output / ".gitignore").read_text().split() == [f"/{name}" for name in PRIVATE_FILES]
    shared = shutil.copytree(output, tmp_path / "shared", ignore=shutil.ignore_patterns(*PRIVATE_FILES))
    for file in shared.iterdir():
        assert b"patient" not in file.read_bytes() and bytes(output.parent) not in file.read_bytes()
    assert "whether the model was trained on it" in (shared / "README.md").read_text()
    found = load(shared, precision="float32").evaluate(data)
    assert found.accuracy == result.accuracy and "no splits.csv" in found.notes[-1]


def inputs_by_the_export(data, onnx_file):
    """The test images as a stranger would prepare them, from the ONNX file alone."""
    stated = {each.key: json.loads(each.value) for each in onnx.load(onnx_file).metadata_props}
    seen = stated["preprocessing"]
    black, white = seen["scale"]
    files = sorted((data / "test").glob("*/*.png"))
    grey = [((np.asarray(Image.open(file)) - black) * 255 / (white - black)).round().astype(np.uint8) for file in files]
    method = Image.Resampling[seen["interpolation"].upper()]
    images = [Image.fromarray(each).convert("RGB").resize([seen["size"]] * 2, method) for each in grey]
    pixels = (np.stack(images) / 255 - seen["mean"]) / seen["std"]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32), [
        stated["classes"].index(each.parent.name) for each in files
    ]


def test_an_export_holds_all_of_its_preprocessing(run):
    data, output, result = run
    pixels, labels = inputs_by_the_export(data, result.onnx)
    (logits,) = onnxruntime.InferenceSession(result.onnx).run(None, {"pixels": pixels})
    assert 100 * np.mean(logits.argmax(1) == labels) == pytest.approx(result.accuracy, abs=0.01)
    assert "map 0 to 0 and 4095 to 255" in (output / "README.md").read_text()


def test_the_card_has_the_accuracy_that_timm_gives_a_frozen_model(run):
    data, output, result = run
    pixels, labels = inputs_by_the_export(data, result.onnx)
    logits = timm.create_model(f"local-dir:{output}", pretrained=True).eval()(torch.from_numpy(pixels))
    accuracy = 100 * np.mean(logits.argmax(1).numpy() == labels)
    assert accuracy == pytest.approx(result.linear_head_accuracy, abs=0.01)
    assert f"That head scores {accuracy:.1f}%" in (output / "README.md").read_text()


def test_only_untouched_predictions_are_replaced(run, tmp_path):
    data, output, _ = run
    table = tmp_path / "labels.csv"
    command = ("predict", output, data / "test", "--csv", table)
    metarank(*command)
    metarank(*command)
    predictions = table.read_bytes()
    for work in (predictions.replace(b",'=1+1,", b",corrected,", 1), b"\nfile,label\na.png,cat\n"):
        table.write_bytes(work)
        with pytest.raises(InputError, match="may hold your work"):
            metarank(*command)
        assert table.read_bytes() == work
    metarank(*command, "--overwrite")
    assert table.read_bytes() == predictions


def test_our_own_files_in_a_dataset_are_never_its_labels(run, tmp_path):
    data, output, _ = run
    data = shutil.copytree(data, tmp_path / "data")
    flat = shutil.copytree(data / "test/@home", tmp_path / "flat")
    for suffix in range(2):
        shutil.copy(flat / "=patient000.png", flat / f"copy{suffix}.png")

    def listed():
        with open_dataset(data) as dataset:
            return dataset.splits, dataset.warnings

    clean = listed()
    for folder in (data, flat):
        metarank("predict", output, folder, "--csv", folder / "test.csv")
        (folder / "predictions.json").write_text(metarank("predict", output, folder, "--json"))
        shutil.copytree(output, folder / "model")
        for name in ("splits.csv", "predictions.csv", "result.json"):
            shutil.copy(output / name, folder)
    (data / "inspected.json").write_text(metarank("inspect", data, "--json"))
    (data / "evaluated.json").write_text(metarank("evaluate", output, data, "--json"))
    metarank("register", data / "test", "--store", data / "train/store")
    assert (data / "train/store/format.json").exists()
    assert listed() == clean
    with pytest.raises(InputError, match=r"MetaRank wrote .*test\.csv"):
        open_dataset(flat)
