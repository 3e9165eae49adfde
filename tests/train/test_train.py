import csv
import errno
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

from metarank_core import InputError
from metarank_core.features.extractor import Extractor
from metarank_core.finetune.run import Run
from metarank_core.jobs.evaluate import load
from metarank_core.jobs.train.entry import train
from metarank_core.keys import digest
from metarank_core.trials import reading
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.frozen import FrozenModel
from metarank_core.zoo.resolve import resolve_models
from tests.finetune.parts import Colours, colour_model, trainer_of, untrained
from tests.support import write_shapes

pytestmark = pytest.mark.slow
QUICK = {"budget": 600, "view": "whole"}
FROZEN = QUICK | {"recipe": "frozen-128"}


def metarank(*arguments):
    return subprocess.run([sys.executable, "-m", "metarank_cli", *map(str, arguments)], capture_output=True, text=True)


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module", params=["frozen", "finetuned"])
def trained(request, shapes, tiny_zoo, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Candidate, "replaces", lambda *comparison: request.param == "finetuned")
        result = train(shapes, resolve_models(tiny_zoo)[1:], output=output, onnx=True, steps=20, **QUICK)
    assert result.kind == request.param
    return result, output


def test_the_folder_alone_reproduces_the_figure(trained, shapes):
    result, output = trained
    model, recorded = load(output), {row["path"]: row["label"] for row in rows_of(output / "predictions.csv")}
    assert result.baseline < result.low < result.accuracy <= result.high
    assert model.evaluate(shapes).accuracy == result.accuracy
    assert {f"test/{each.path}": each.label for each in model.predict(shapes / "test")} == recorded

    network = timm.create_model(f"local-dir:{output}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = torch.stack([transform(Image.open(shapes / path)) for path in recorded])
    found = onnxruntime.InferenceSession(result.onnx).run(None, {"pixels": pixels.numpy()})
    for logits in [*found, *([network(pixels)] if result.kind == "finetuned" else [])]:
        assert [model.classes[label] for label in logits.argmax(1)] == list(recorded.values())


def test_the_folder_has_all_that_is_needed_to_repeat_and_judge_the_run(trained, tmp_path):
    result, output = trained
    (tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in output.iterdir()} == {(tmp_path / "usual").stat().st_mode}
    recipe = json.loads((output / "metarank.json").read_text())["recipe"]
    assert ("learning_rate" if result.kind == "finetuned" else "views") in recipe
    splits = [row["split"] for row in rows_of(output / "splits.csv")]
    assert set(splits) == {"train", "validation", "test"}
    assert [trial.pictures for trial in result.trials if trial.chosen] == [len(splits) - splits.count("test")]
    assert len(rows_of(output / "confusion.csv")) == 3
    assert f"{result.accuracy:.1f}%" in (output / "README.md").read_text()
    assert [trial.kind for trial in result.trials if trial.chosen] == [result.kind]


def test_predict_names_unreadable_files_and_goes_on(trained, shapes, tmp_path):
    picture = shutil.copy(shapes / "test/disc/000.png", tmp_path / "good.png")
    (tmp_path / "bad.jpg").write_text("<html>")
    model = load(trained[1])
    found = model.predict(tmp_path)
    assert ([each.path for each in found], [each.path for each in found.skipped]) == (["good.png"], ["bad.jpg"])
    several = model.predict([tmp_path / "missing.png", picture, Image.open(picture)])
    assert [each.path for each in several] == [str(picture), "picture 2"]
    assert {each.label for each in several} == {found[0].label}
    assert "does not exist" in several.skipped[0].reason


def test_a_frozen_transformer_is_exported_with_its_depths(shapes, tmp_path, monkeypatch):
    fit = FrozenModel.fit
    monkeypatch.setattr(FrozenModel, "fit", lambda spec, rows: fit(spec, rows, (0, 1, 4)))
    result = train(shapes, [untrained("test_vit", img_size=32)], output=tmp_path, onnx=True, **FROZEN)
    model, image = load(tmp_path), Image.open(shapes / "test/disc/000.png")
    config = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    (logits,) = onnxruntime.InferenceSession(result.onnx).run(None, {"pixels": transform(image)[None].numpy()})
    np.testing.assert_allclose(logits, model.logits([image]), atol=0.05)


def test_the_commands_work_together(shapes, tiny_zoo, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for split in ("train", "test"):
        (data / split / "disc").rename(data / split / "<b>disc")
    output, report = tmp_path / "model", tmp_path / "report.html"
    run = metarank("train", data, "--models", tiny_zoo, "--max-params", "5M", "--output", output, "--report", report)
    result = json.loads((output / "result.json").read_text())
    assert "leaked" not in run.stderr and "Warning" not in run.stderr
    assert f"{result['accuracy']:.1f}% accuracy with mobilenet" in run.stdout
    assert "&lt;b&gt;disc" in report.read_text()

    judged = json.loads(metarank("evaluate", output, data, "--json").stdout)
    assert (judged["accuracy"], judged["classes"][0]) == (result["accuracy"], "<b>disc")
    assert np.sum(judged["confusion"]) == 18
    predicted = json.loads(metarank("predict", output, data / "test", "--json", "--csv", tmp_path / "p.csv").stdout)
    assert [each["label"] for each in predicted["predictions"]] == [row["label"] for row in rows_of(tmp_path / "p.csv")]
    refused = metarank("predict", output, data, "--csv", output / "splits.csv")
    assert (refused.returncode, "not a table of predictions" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 3}, "too short"),
        ({"max_parameters": 10}, "No model is within the limits"),
        ({"max_parameters": -1}, "greater than 0"),
        ({"output": "taken"}, "not an empty folder"),
        ({"output": "taken/file/model"}, "cannot be written"),
        ({"data": "missing"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message, shapes, tmp_path, monkeypatch):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/file").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        train(**{"data": shapes, **arguments})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "taken"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_the_frozen_model_outlives_whatever_stops_the_fine_tuning(fault, shapes, tmp_path, monkeypatch):
    def stop(*arguments):
        raise fault

    monkeypatch.setattr(Run, "train", stop)
    try:
        result = train(shapes, [untrained("test_resnet")], output=tmp_path, steps=9, **QUICK)
    except KeyboardInterrupt as interrupt:
        assert str(tmp_path) in interrupt.__notes__[0]
    else:
        assert (result.kind, result.trials[-1].note) == ("frozen", "It failed: RuntimeError")
    assert len(load(tmp_path).predict(shapes / "test")) == 18


def test_a_fine_tuning_that_promised_much_and_did_worse_does_not_ship(tmp_path, tiny_zoo, monkeypatch):
    def forget(run, *arguments):
        learn(run, *arguments)
        trainer_of(run).network.conv1.weight.data.zero_()

    learn = Run.train
    monkeypatch.setattr(Run, "train", forget)
    data = write_shapes(tmp_path / "data", train=16)
    result = train(data, resolve_models(tiny_zoo)[1:], output=tmp_path / "model", steps=2, **QUICK)
    frozen, tuned = result.trials
    assert tuned.validation < frozen.validation
    assert (result.kind, load(tmp_path / "model").record.kind) == ("frozen", "frozen")


def test_training_goes_on_when_the_disk_of_the_store_is_full(shapes, tiny_zoo, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("metarank_core.metadb.store._fill", refuse)
    result = train(shapes, tiny_zoo, output=tmp_path / "model", store=str(tmp_path / "store"), recipe="frozen-128")
    assert result.accuracy > result.baseline
    assert [note.partition(":")[0] for note in result.notes if "space" in note] == [
        "The trials did not enter the history"
    ]


def test_the_budget_holds_on_a_slow_machine_with_too_many_pictures(tmp_path, monkeypatch):
    # A clock on which only pictures take time.
    now, extract, read = [1.0], Extractor.__call__, reading.ShrunkCopies.read
    monkeypatch.setattr(time, "monotonic", lambda: sum(now))
    monkeypatch.setattr(
        Extractor, "__call__", lambda self, images: (now.append(len(images) / 5), extract(self, images))[1]
    )
    monkeypatch.setattr(reading.ShrunkCopies, "read", lambda *file: (now.append(0.04), read(*file))[1])
    data = write_shapes(tmp_path / "data", train=150, test=100)

    result = train(data, [untrained("test_resnet")], budget=60, output=tmp_path / "model", view="whole")
    assert 30 < sum(now) - 1 < 66
    assert "of the 750 pictures" in " ".join(result.notes)
    with pytest.raises(InputError, match="too short for any model on this machine"):
        train(data, [untrained("test_resnet")], budget=10, output=tmp_path / "none", view="whole")
    assert not (tmp_path / "none").exists()


def test_no_choice_depends_on_the_test_split_and_leaks_are_not_trained_on(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    Image.open(data / "train/disc/000.png").save(data / "test/disc/leak.jpg", quality=95)
    first = train(data, [untrained("test_resnet")], output=tmp_path / "first", store=str(tmp_path / "a"), **QUICK)
    assert "leak" in " ".join(first.notes)
    assert "train/disc/000.png" not in {row["path"] for row in rows_of(tmp_path / "first/splits.csv")}

    for old, new in (("disc", "was"), ("square", "disc"), ("was", "square")):
        (data / "test" / old).rename(data / "test" / new)
    second = train(data, [untrained("test_resnet")], output=tmp_path / "second", store=str(tmp_path / "b"), **QUICK)
    assert [(each.validation, each.chosen) for each in first.trials] == [
        (each.validation, each.chosen) for each in second.trials
    ]


def test_small_data_without_splits_is_used_whole_and_a_plain_module_loads_again(tmp_path):
    data, output = write_shapes(tmp_path / "data", test=0), tmp_path / "model"
    for path in data.rglob("*.png"):
        path.rename(path.with_name(f"{path.parent.name}-{path.name}"))
    for number, path in enumerate(sorted(data.rglob("*.png"))):
        path.rename(data / ("disc", "square", "stripes")[number % 3] / path.name)
    result = train(data, [colour_model("blind")], output=output, **FROZEN)
    assert (result.judged_on, result.judged_pictures) == ("test", 7)
    assert (result.trained_on, result.training_images) == (36, 36)
    assert "does not clearly beat guessing" in result.notes[0]
    with pytest.raises(InputError, match="module="):
        load(output)
    model = load(output, module=Colours(3, 8))
    assert len(model.classifier.anchors) == 36
    assert result.linear_head_accuracy < 80
    with pytest.raises(InputError, match="trained on all 36"):
        model.evaluate(data)


def test_a_balanced_objective_finds_the_rare_class(tmp_path):
    random = np.random.default_rng(0)
    for split, counts in (("train", (190, 12)), ("test", (100, 100))):
        for label, count in enumerate(counts):
            (tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(110 + 22 * label, 12) + random.normal(0, 25, (24, 24, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                    tmp_path / f"data/{split}/{label}/{number}.png"
                )
    result = train(
        tmp_path / "data", [colour_model("any")], output=tmp_path / "m", objective="balanced_accuracy", **QUICK
    )
    assert (result.baseline, result.accuracy) == (50, result.judgement.balanced_accuracy)
    assert result.judgement.per_class["1"].recall > 50


def test_large_pictures_are_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MIN_COPIED_BYTES", 0)
    data, decoded, decode = write_shapes(tmp_path / "data", train=6, test=2), [], reading.decode_fully
    monkeypatch.setattr(reading, "decode_fully", lambda file, *rest: (decoded.append(file), decode(file, *rest))[1])
    result = train(data, [colour_model("any")], output=tmp_path / "model", **QUICK)
    assert len(decoded) == 24
    assert {row["digest"] for row in rows_of(tmp_path / "model/splits.csv")} == set(map(digest, decoded))
    assert load(tmp_path / "model", module=Colours(3, 8)).evaluate(data).accuracy == result.accuracy
