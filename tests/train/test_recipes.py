"""Runs of a named recipe: those of `--verify`, and those of a refresh."""

import json
import shutil
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import timm
from PIL import Image

from metarank_core import recommend
from metarank_core.datasets import Dataset, open_dataset
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.trainer import Trainer
from metarank_core.jobs.evaluate import load
from metarank_core.jobs.recommend import verify
from metarank_core.jobs.refresh import worker
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.metadb.commits import gather
from metarank_core.metadb.fit import fitted_selector
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.keys import CHECKPOINTS
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store, StoreError
from metarank_core.portfolio import PORTFOLIO
from metarank_core.recipe import Recipe, Training
from metarank_core.settings import load_settings
from metarank_core.trials import records
from metarank_core.trials.blending import blended_with_depths
from metarank_core.trials.output import Output
from metarank_core.trials.reading import ShrunkCopies
from metarank_core.trials.running import run_trial
from metarank_core.zoo.resolve import resolve_models
from tests.finetune.parts import colour_model
from tests.model.parts import SIDE, trial_data

pytestmark = pytest.mark.slow


def verified(data, models, store, output, count=1, **recipe):
    settings = {"store": store.url, "starter": False, "recipe": "quick", "recipes": {"quick": recipe}}
    return recommend(data, models, verify=count, output=output, **settings).verification


def test_a_run_at_chance_never_wins_and_a_lost_store_loses_nothing(shapes, tiny_zoo, store, tmp_path, monkeypatch):
    def lost(*arguments):
        raise StoreError("The store is gone.")

    monkeypatch.setattr(verify, "contribute", lost)
    found = verified(shapes, resolve_models(tiny_zoo)[:1], store, tmp_path / "m", steps=2, learning_rates=[1.0])
    model = load(found.weights)
    assert (model.record.kind, current_snapshot(store).number) == ("frozen", 0)
    assert model.evaluate(shapes).accuracy > 70
    assert "frozen model" in found.notes[0]
    assert "The store is gone" in found.notes[-1]


def test_the_winner_is_chosen_on_validation(shapes, tiny_zoo, store, tmp_path, monkeypatch):
    def rigged(spec, training, *rest):
        """The MobileNet is perfect on the validation images, and the ResNet on the test ones."""
        candidate = run_trial(spec, training, *rest)
        if not training.steps:
            return candidate
        is_mobile = spec.name == "mobilenet"
        labels, test = candidate.evaluation.labels, candidate.test().labels
        validation = Evaluation.of(99 * np.eye(3)[np.r_[(labels[0] + (not is_mobile)) % 3, labels[1:]]], labels)
        return replace(
            candidate, evaluation=validation, test=lambda: Evaluation.of(np.eye(3)[(test + is_mobile) % 3], test)
        )

    monkeypatch.setattr(verify, "run_trial", rigged)
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "train/disc/000.png", data / "test/disc/leak.png")
    found = verified(data, tiny_zoo, store, tmp_path / "m", 2, steps=1, learning_rates=[1e-4])
    assert (found.winner, {run.name: run.accuracy for run in found.runs}) == (
        "mobilenet",
        {"mobilenet": 0, "resnet": 100},
    )
    assert "leak" in " ".join(found.notes)
    assert json.loads((tmp_path / "m/metarank.json").read_text())["recipe"]["learning_rate"] == 1e-4
    assert timm.create_model(f"local-dir:{found.weights}", pretrained=True).num_classes == 3
    assert len(load(found.weights).predict(shapes / "test")) == 18


def test_a_refresh_that_was_stopped_goes_on_from_its_checkpoint(shapes, store, tmp_path, monkeypatch):
    (tmp_path / "zoo.toml").write_text('models = [{model = "resnet18.a1_in1k", size = 32, learning_rates = [1e-4]}]')
    register(store, shapes)
    settings = load_settings(store=store.url, models=str(tmp_path / "zoo.toml"), steps=5)
    (work,) = (each.model_copy(update={"metrics": ()}) for each in plan_refresh(store, settings).work if each.trainings)
    steps, train = [], Trainer.train

    def stopped_at_the_fourth(*step):
        steps.append(1)
        if len(steps) == 4:
            raise TimeoutError
        train(*step)

    monkeypatch.setattr(Trainer, "train", stopped_at_the_fourth)
    monkeypatch.setattr(worker, "CHECKPOINT_SECONDS", 1e-6)
    monkeypatch.setattr(worker, "CHECKPOINT_SHARE", 1e6)
    assert worker.Worker().do(work).failure == "TimeoutError"
    report = worker.Worker().do(work)
    assert (report.failure, len(steps), store.list(CHECKPOINTS)) == (None, 6, {})


def test_a_refresh_measures_the_portfolio_once(shapes, tiny_zoo, store):
    register(store, shapes)
    settings = load_settings(store=store.url, models=tiny_zoo, recipe="portfolio", steps=2, view="whole")
    work = plan_refresh(store, settings).work[1]
    assert list(work.paths) == [training.label for training in work.trainings]
    assert worker.Worker().do(work).failure is None
    rows = Knowledge.of(store, gather(store), starter=False).trials()
    assert len(rows) == len(PORTFOLIO) and (rows["test_images"] == 18).all() and (rows["test"] > 50).all()
    assert sorted(set(rows["samples"])) == [0, 64]
    assert work.title not in [each.title for each in plan_refresh(store, settings).work]


def test_with_slow_decoding_the_budget_goes_to_the_top_ranked_model(shapes, tiny_zoo, store, tmp_path, monkeypatch):
    # A clock on which only reading an image and a training step take time.
    spent = [1.0]
    read, train = Dataset.read, Trainer.train
    monkeypatch.setattr(time, "monotonic", lambda: sum(spent))
    monkeypatch.setattr(Dataset, "read", lambda *file: spent.append(0.1) or read(*file))
    monkeypatch.setattr(Trainer, "train", lambda *step: spent.append(1) or train(*step))
    settings = {"store": store.url, "recipe": "own", "recipes": {"own": {"steps": 40, "learning_rates": [1e-4]}}}
    found = recommend(shapes, tiny_zoo, verify=2, budget=90, output=tmp_path / "m", **settings).verification
    assert [run.status for run in found.runs] == ["complete", "out of time"]
    assert sum(spent) - 1 <= 99


def test_a_model_that_fails_stops_no_other(shapes, tiny_zoo, store, tmp_path, monkeypatch):
    train = Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda *step: 1 / 0 if step[0].spec.name == "resnet" else train(*step))
    found = verified(shapes, tiny_zoo, store, tmp_path / "m", 2, steps=1, learning_rates=[1e-4])
    assert {run.name: (run.status, run.reason) for run in found.runs} == {
        "mobilenet": ("complete", ""),
        "resnet": ("failed", "ZeroDivisionError: division by zero"),
    }


@pytest.mark.parametrize(("axis", "is_flipped"), [(0, True), (1, False)])
def test_images_are_flipped_only_where_their_mirror_images_are_of_the_same_class(axis, is_flipped, tmp_path):
    random = np.random.default_rng(0)
    for label in range(2):
        (tmp_path / str(label)).mkdir()
        for number in range(80):
            pixels = np.asarray(Image.fromarray(random.integers(0, 120, (8, 8), np.uint8)).resize((64, 64))).copy()
            np.moveaxis(pixels, axis, 0)[32 * label : 32 * label + 32] += 130
            Image.fromarray(pixels).save(tmp_path / f"{label}/{number}.png")
    training = Training.of("own", Recipe(steps=1, head="fitted", flip="auto", rate_factor=1), "accuracy", 128)
    with open_dataset(tmp_path) as dataset:
        trial = run_trial(resolve_models("resnet18")[0].at_size(64), training, trial_data(dataset)).trial
    assert trial.recipe["flip"] == is_flipped


def test_the_ranker_that_orders_a_dataset_has_not_learnt_its_test_results(shapes, tiny_zoo, tmp_path, monkeypatch):
    def effects_if_the_test_says(accuracy):
        def rigged(*trial):
            record, test = records.tested_record(*trial)
            return record.model_copy(update={"accuracy": accuracy[record.model.name]}), test

        monkeypatch.setattr(verify, "tested_record", rigged)
        folder = tmp_path / str(accuracy["resnet"])
        store = Store(str(folder / "store"))
        verified(shapes, tiny_zoo, store, folder / "m", 2, steps=1, learning_rates=[1e-4])
        settings = load_settings(store=store.url, starter=False)
        snapshot = current_snapshot(store)
        (key,) = snapshot.catalogue.datasets
        rankers = [fitted_selector(store, snapshot, settings, without).selector.fused for without in (None, key)]
        return [ranker.effects.tolist() for ranker in rankers]

    first, second = (effects_if_the_test_says({"resnet": each, "mobilenet": 50}) for each in (10, 90))
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_a_blend_with_the_networks_own_depths_is_saved_as_it_was_evaluated(shapes, tiny_zoo, tmp_path):
    training = Training.of("own", Recipe(steps=2, head="fitted", rate_factor=1), "accuracy", 36)
    with open_dataset(shapes) as dataset, closing(ShrunkCopies(dataset, SIDE)) as copies:
        data = trial_data(dataset)
        finetuned = run_trial(resolve_models(tiny_zoo)[1], training, data)
        blend = blended_with_depths(finetuned, (0, 3), data)
        Output(data, tmp_path, copies).keep(blend)
        images = [dataset.decode(picture, SIDE) for picture in data.pictures]
    head = finetuned.rows.head()
    classifier = finetuned.rows.fit((0, 3))[0]
    model = load(tmp_path, precision="float32")
    own = model._logits(images).linear_head
    expected = blend.blend.network_weight * own + blend.blend.classifier_weight * classifier.logits(
        finetuned.rows.views
    )
    np.testing.assert_allclose(model.logits(images), expected, atol=0.01)
    assert own.argmax(1).tolist() == head.logits(finetuned.rows.views[0]).argmax(1).tolist()
    assert (model.record.kind, list(tmp_path.glob("frozen-*"))) == ("blend", [])
    assert blended_with_depths(finetuned, (0,), data) is None


def test_look_alikes_within_a_validation_split_do_not_flatter_the_frozen_model(tmp_path):
    # Each split has its own colours, and those of the validation split are swapped.
    random = np.random.default_rng(0)
    for split, tints in {"train": (60, 200), "val": (170, 90), "test": (60, 200)}.items():
        for label, tint in enumerate(tints):
            (tmp_path / split / str(label)).mkdir(parents=True)
            for number in range(30):
                pixels = random.normal(tint, 12, (16, 16, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(tmp_path / f"{split}/{label}/{number}.png")
    training = Training.of("frozen", Recipe(steps=0, head="fitted"), "accuracy", 60)
    with open_dataset(tmp_path) as dataset:
        trial = run_trial(colour_model("any"), training, trial_data(dataset)).trial
    assert trial.validation == trial.held_out <= 50
    assert trial.held_out_images == 60
