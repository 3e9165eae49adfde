"""What `train` learns from, what it reports, and what a user can tell it."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from metarank_core import InputError, load, train
from metarank_core.datasets import Picture
from metarank_core.features import latency
from metarank_core.features.extractor import Extractor
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.jobs.train import search
from metarank_core.jobs.train.favourites import Favourites
from metarank_core.jobs.train.prospects import Prospects
from metarank_core.metrics import classifier
from metarank_core.model.splits import read_splits
from metarank_core.ranking.request import Limits
from metarank_core.settings import load_settings
from metarank_core.trials.frozen import FrozenModel
from metarank_core.trials.reading import interleaved
from metarank_core.zoo.catalogue import prior
from metarank_core.zoo.resolve import resolve_models
from tests.datasets.builders import scene
from tests.finetune.parts import Colours, colour_model, untrained
from tests.model.parts import save_model
from tests.support import write_shapes

QUICK = {"budget": 600, "view": "whole"}


@pytest.fixture
def frozen_only(monkeypatch):
    monkeypatch.setattr(FrozenModel, "headroom", lambda model: 0)


def write_tints(folder, classes, count):
    """Each class has a colour of its own."""
    random = np.random.default_rng(0)
    for label, tint in enumerate(random.uniform(40, 215, (classes, 3))):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            pixels = (tint + random.normal(0, 12, (16, 16, 3))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{label}/{number}.png")
    return folder


def test_every_class_can_be_predicted_however_few_rows_the_first_model_has(tmp_path, monkeypatch, frozen_only):
    monkeypatch.setattr(search, "FIRST_ROWS", 100)
    monkeypatch.setattr(search.Search, "_learn_from_more", lambda self: None)
    train(write_tints(tmp_path / "data", 150, 4), [colour_model("any")], output=tmp_path / "model", **QUICK)
    model = load(tmp_path / "model", module=Colours(3, 8))
    assert len(model.classes) == 150 and model.classifier.weights.any(axis=0).all()


def test_time_that_is_left_goes_to_the_images_that_the_frozen_model_has_not_seen(tmp_path, monkeypatch, frozen_only):
    monkeypatch.setattr(search, "FIRST_ROWS", 100)
    monkeypatch.setattr(classifier, "MAX_ANCHORS", 100)
    result = train(write_tints(tmp_path / "data", 4, 150), [colour_model("any")], output=tmp_path / "model", **QUICK)
    assert (result.trained_on, result.training_images, result.accuracy > 95) == (480, 480, True)
    assert "Trained on 480 of 480 images" in (tmp_path / "model/README.md").read_text()
    assert len(load(tmp_path / "model", module=Colours(3, 8)).classifier.anchors) == 100


def test_a_beginning_of_a_large_dataset_has_its_share_of_validation_images():
    train, validation = (
        [Picture(f"{name}{n}", name, 0, "") for n in range(size)] for name, size in (("t", 49_000), ("v", 1000))
    )
    order = interleaved(train, validation)
    assert Counter(picture.label for picture in order[:3000]) == {"t": 2700, "v": 300}
    assert sorted(order) == sorted(train + validation)


def test_frozen_models_are_compared_on_the_same_images():
    def out_of_fold(*chances):
        chance = np.concatenate([np.full(count, each) for count, each in chances])
        return Evaluation.of(np.log(np.c_[chance, 1 - chance]), np.zeros(len(chance), dtype=int))

    cut_short, whole = out_of_fold((32, 0.9)), out_of_fold((32, 0.95), (968, 0.6))
    assert not search.is_better_out_of_fold(cut_short, whole, "accuracy")
    assert search.is_better_out_of_fold(whole, cut_short, "accuracy")


@pytest.mark.slow
def test_random_labels_are_reported_at_chance(tmp_path, frozen_only):
    results = []
    for seed in range(12):
        for number in range(40):
            (tmp_path / f"{seed}/{number % 2}").mkdir(parents=True, exist_ok=True)
            scene(100 * seed + number, 32).save(tmp_path / f"{seed}/{number % 2}/{number}.png")
        results.append(train(tmp_path / str(seed), [untrained("test_resnet")], output=tmp_path / f"m{seed}", **QUICK))
    assert {result.judged_pictures for result in results} == {8}
    assert 38 < np.mean([result.accuracy for result in results]) < 60
    assert sum(result.low > 50 for result in results) <= 1


def test_models_without_history_are_tried_in_the_order_of_their_promise(store):
    specs = resolve_models("xcit_nano_12_p16_224,cait_xxs24_224,beit_base_patch16_224.in22k_ft_in22k_in1k,coat_tiny")
    favourites = Favourites(store, specs, Limits(), load_settings(), [], SimpleNamespace(), "cpu")
    alike = [prior(spec).mean for spec in favourites._ordered({}) if spec.pretraining == "imagenet-1k"]
    assert len(alike) == 3 and alike == sorted(alike, reverse=True)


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
def test_an_earlier_models_training_images_are_never_tested_on(tmp_path, frozen_only):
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
    result = train(more, [tmp_path / "finetuned"], output=tmp_path / "second", **QUICK)
    rows = {row.path: row.digest for row in read_splits(tmp_path / "second", load(tmp_path / "second").record)}
    tested = [line.partition(",")[0] for line in (tmp_path / "second/predictions.csv").read_text().splitlines()[1:]]
    assert len(tested) == result.judged_pictures > 5 and learnt.isdisjoint(rows[path] for path in tested)
    assert "fitted anew" in " ".join(train(more, [tmp_path / "frozen"], output=tmp_path / "third", **QUICK).notes)


@pytest.mark.slow
def test_latency_is_that_of_what_will_be_deployed(shapes, tmp_path, monkeypatch, frozen_only):
    measure = latency._measure
    monkeypatch.setattr(latency, "_measure", lambda spec, on: measure(spec, on) + 1e4 * (on != latency.EXPORTED))
    options = {"max_latency_ms": 5000, **QUICK}
    spec = untrained("test_resnet", act_layer="silu")
    result = train(shapes, [spec], output=tmp_path / "model", onnx=True, **options)
    assert 0 < json.loads((tmp_path / "model/result.json").read_text())["latency_ms"] == result.latency_ms < 5000
    with pytest.raises(InputError, match="within the limits"):
        train(shapes, [spec], output=tmp_path / "other", **options)


def test_only_a_models_own_failure_is_survived(shapes, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("a bug")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a bug"):
        patch.setattr(Prospects, "of", fail)
        train(shapes, [colour_model("any")], output=tmp_path / "bug", **QUICK)
    assert load(tmp_path / "bug", module=Colours(3, 8)).classes

    extract = Extractor.__call__
    monkeypatch.setattr(
        Extractor,
        "__call__",
        lambda self, images: extract(self, images) if len(images) == 1 or self._backbone else fail(),
    )
    with pytest.raises(InputError, match=r"No model could be trained\. any failed: RuntimeError: a bug"):
        train(shapes, [colour_model("any")], output=tmp_path / "model", **QUICK)
