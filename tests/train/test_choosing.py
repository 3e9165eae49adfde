"""What `train` learns from, what it reports, and what a user can tell it."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from metarank_core import InputError, load, recommend, train
from metarank_core.datasets import Picture
from metarank_core.features import latency
from metarank_core.features.extractor import Extractor
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metrics import classifier
from metarank_core.model.splits import read_splits
from metarank_core.selection.planning import costs
from metarank_core.selection.planning.planner import Planner
from metarank_core.trials.reading import interleaved
from tests.datasets.builders import scene
from tests.finetune.parts import Colours, colour_model, untrained
from tests.model.parts import save_model
from tests.support import write_shapes

QUICK = {"budget": 600, "view": "whole"}
FROZEN = QUICK | {"recipe": "frozen-128"}


def write_tints(folder, classes, count):
    """Each class has a colour of its own."""
    random = np.random.default_rng(0)
    for label, tint in enumerate(random.uniform(40, 215, (classes, 3))):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            pixels = (tint + random.normal(0, 12, (16, 16, 3))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{label}/{number}.png")
    return folder


def test_every_class_can_be_predicted_however_few_images_the_first_model_has(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "LONGEST_FIRST_TRIAL", 0)
    monkeypatch.setattr(Planner, "next_option", lambda *_: None)
    result = train(write_tints(tmp_path / "data", 150, 4), [colour_model("any")], output=tmp_path / "model", **QUICK)
    assert result.trials[0].pictures == 300
    model = load(tmp_path / "model", module=Colours(3, 8))
    assert len(model.classes) == 150 and model.classifier.weights.any(axis=0).all()


def test_time_that_is_left_goes_to_the_images_that_the_frozen_model_has_not_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "LONGEST_FIRST_TRIAL", 0)
    monkeypatch.setattr(classifier, "MAX_ANCHORS", 100)
    result = train(write_tints(tmp_path / "data", 4, 150), [colour_model("any")], output=tmp_path / "model", **FROZEN)
    assert [trial.pictures for trial in result.trials] == [128, 480]
    assert (result.trained_on, result.training_images, result.accuracy > 95) == (480, 480, True)
    assert "Trained on 480 of 480 images" in (tmp_path / "model/README.md").read_text()
    assert len(load(tmp_path / "model", module=Colours(3, 8)).classifier.anchors) == 100


def test_a_beginning_of_a_large_dataset_is_rich_in_validation_images():
    train, validation = (
        [Picture(f"{name}{n}", name, 0, "") for n in range(size)] for name, size in (("t", 49_000), ("v", 1000))
    )
    order = interleaved(train, validation)
    assert Counter(picture.label for picture in order[:3000]) == {"t": 2100, "v": 900}
    assert sorted(order) == sorted(train + validation)


@pytest.mark.slow
def test_random_labels_are_reported_at_chance(tmp_path):
    results = []
    for seed in range(12):
        for number in range(40):
            (tmp_path / f"{seed}/{number % 2}").mkdir(parents=True, exist_ok=True)
            scene(100 * seed + number, 32).save(tmp_path / f"{seed}/{number % 2}/{number}.png")
        results.append(train(tmp_path / str(seed), [untrained("test_resnet")], output=tmp_path / f"m{seed}", **FROZEN))
    assert {result.judged_pictures for result in results} == {8}
    assert 38 < np.mean([result.accuracy for result in results]) < 60
    assert sum(result.low > 50 for result in results) <= 1


@pytest.mark.slow
def test_the_recipe_the_steps_and_the_size_are_honoured(shapes, tmp_path):
    recipes = {"mine": {"flip": True, "learning_rates": [3e-4], "batch_size": 4}}
    options = {"recipe": "mine", "recipes": recipes, "steps": 3, "size": 96, **QUICK}
    result = train(shapes, "mobilenetv3_small_100", output=tmp_path / "model", **options)
    assert [(trial.kind, trial.size) for trial in result.trials] == [("frozen", 96), ("finetuned", 96)]
    assert result.trials[1].recipe.items() >= {"flip": True, "learning_rate": 3e-4, "batch_size": 4, "steps": 3}.items()
    with pytest.raises(InputError, match="runs only at a size of 32"):
        train(shapes, [untrained("test_resnet")], size=96, output=tmp_path / "other")


@pytest.mark.slow
def test_an_earlier_models_training_images_are_never_tested_on(tmp_path):
    data = write_shapes(tmp_path / "data", test=0)
    for kind in ("finetuned", "frozen"):
        save_model(untrained("test_resnet"), kind, data, tmp_path / kind)
    learnt = {
        row.digest
        for row in read_splits(tmp_path / "finetuned", load(tmp_path / "finetuned").record)
        if row.split != "test"
    }
    more = write_shapes(tmp_path / "more", test=0, seed=1)
    for file in data.rglob("*.png"):
        shutil.copy(file, more / file.parent.name / f"old-{file.name}")
    result = train(more, from_model=tmp_path / "finetuned", output=tmp_path / "second", **FROZEN)
    assert "lacks" not in " ".join(result.notes)
    rows = {row.path: row.digest for row in read_splits(tmp_path / "second", load(tmp_path / "second").record)}
    tested = [line.partition(",")[0] for line in (tmp_path / "second/predictions.csv").read_text().splitlines()[1:]]
    assert len(tested) == result.judged_pictures > 5 and learnt.isdisjoint(rows[path] for path in tested)

    others = write_shapes(tmp_path / "others", ["disc", "square"], test=0, seed=2)
    notes = " ".join(train(others, from_model=tmp_path / "frozen", output=tmp_path / "third", **FROZEN).notes)
    assert "lacks 1 class of frozen: 'stripes'" in notes
    assert "learnt from 29 images that this run lacks" in notes
    with pytest.raises(InputError, match="takes no --models"):
        train(others, "resnet18", from_model=tmp_path / "frozen")


@pytest.mark.slow
def test_latency_is_that_of_what_will_be_deployed(shapes, tmp_path, monkeypatch):
    measure = latency._measure
    monkeypatch.setattr(latency, "_measure", lambda spec, on: measure(spec, on) + 1e4 * (on != latency.EXPORTED))
    options = {"max_latency_ms": 5000, **FROZEN}
    spec = untrained("test_resnet", act_layer="silu")
    result = train(shapes, [spec], output=tmp_path / "model", onnx=True, **options)
    assert 0 < json.loads((tmp_path / "model/result.json").read_text())["latency_ms"] == result.latency_ms < 5000
    with pytest.raises(InputError, match="within the limits"):
        train(shapes, [spec], output=tmp_path / "other", **options)


def test_only_a_models_own_failure_is_survived(shapes, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("a bug")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a bug"):
        patch.setattr(Planner, "next_option", fail)
        train(shapes, [colour_model("any")], output=tmp_path / "bug", **QUICK)
    assert load(tmp_path / "bug", module=Colours(3, 8)).classes

    monkeypatch.setattr(Extractor, "__call__", fail)
    with pytest.raises(InputError, match=r"No model could be trained.* any was passed over: RuntimeError: a bug"):
        train(shapes, [colour_model("any")], output=tmp_path / "model", **QUICK)


@pytest.mark.slow
def test_train_begins_with_the_recommended_model_and_its_features(shapes, tiny_zoo, store, tmp_path, monkeypatch):
    answer = recommend(shapes, tiny_zoo, store=store.url, budget=90, recipe="frozen-128")
    seen = []
    extract = Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, images: seen.append(len(images)) or extract(self, images))
    result = train(shapes, tiny_zoo, store=store.url, output=tmp_path / "model", budget=90, recipe="frozen-128")
    assert result.trials[0].model == answer.best.name
    # The recommendation's sample leaves out near copies.
    assert result.judged_pictures <= sum(seen) < result.judged_pictures + result.trained_on / 4
    assert answer.trained.budget == 90
    assert answer.trained.low <= result.accuracy <= answer.trained.high


@pytest.mark.slow
def test_trials_enter_the_history_without_their_images(shapes, store, tmp_path):
    result = train(shapes, [untrained("test_resnet")], store=store.url, output=tmp_path / "model", steps=3, **QUICK)
    rows = Knowledge.of(store, current_snapshot(store), starter=False).trials()
    assert rows["held_out"].tolist() == [trial.held_out for trial in result.trials]
    assert rows["samples"].tolist() == [0, result.trials[1].samples] and rows["test"].isna().all()
    assert not any(b".png" in store.read(path) for path in store.list("results"))
    assert store.list("pictures") == {}


def test_it_says_so_when_nothing_more_would_pay(tmp_path):
    result = train(write_tints(tmp_path / "data", 2, 800), [colour_model("any")], output=tmp_path / "model", **QUICK)
    assert (result.accuracy, {trial.kind for trial in result.trials}) == (100, {"frozen"})
    assert "early" in result.notes[-1]


def write_marks(folder, count, seed):
    """The class is the direction of a thin scratch, somewhere on a rough surface."""
    random = np.random.default_rng(seed)
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            pixels = np.asarray(scene(1000 * seed + 2 * number + label, 96).convert("L")) // 2
            top, left = random.integers(8, 68, 2)
            pixels[top : top + (2, 20)[label], left : left + (20, 2)[label]] = 255
            Image.fromarray(pixels).save(folder / f"{label}/{number}.png")


@pytest.mark.slow
def test_more_time_finds_small_marks_at_least_as_well(tmp_path):
    write_marks(tmp_path / "data/train", 100, seed=1)
    write_marks(tmp_path / "data/test", 60, seed=2)
    options = {"models": "mobilenetv3_small_100", "size": 96, "objective": "balanced_accuracy", "view": "whole"}
    frozen = train(tmp_path / "data", output=tmp_path / "frozen", recipe="frozen-128", **options)
    planned = train(tmp_path / "data", output=tmp_path / "planned", budget=30, **options)
    assert planned.accuracy >= frozen.low


@pytest.mark.slow
def test_the_forecast_for_noise_is_the_baseline_and_a_longer_budget_promises_no_less(tmp_path, shapes, tiny_zoo):
    for number in range(120):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        scene(number, 48).save(tmp_path / f"{number % 2}/{number}.png")
    trained = recommend(tmp_path, tiny_zoo).trained
    assert (trained.budget, trained.expected) == (300, 50) and trained.low < 40 and trained.high > 60
    none, short, long = (recommend(shapes, tiny_zoo, budget=budget).trained for budget in (1, 15, 3600))
    assert none is None and short.expected <= long.expected
