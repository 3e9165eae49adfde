"""Runs of a named recipe: those of `--verify`, and those of a refresh."""

import json
import shutil
from dataclasses import replace

import pytest
import timm

from metarank_core import recommend
from metarank_core.finetune.sweep import LearningRateSweep
from metarank_core.finetune.trainer import Trainer
from metarank_core.jobs.evaluate import load
from metarank_core.jobs.recommend import verify
from metarank_core.jobs.refresh import worker
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.metadb.keys import CHECKPOINTS
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import StoreError
from metarank_core.settings import load_settings
from metarank_core.zoo.resolve import resolve_models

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
    conclude = LearningRateSweep.conclude

    def rigged(sweep):
        """The MobileNet is perfect on the validation pictures, and the ResNet on the test ones."""
        outcome, is_mobile = conclude(sweep), sweep.spec.name == "mobilenet"
        validation, test = outcome.validation[outcome.rate], outcome.test
        predictions = validation.labels.copy()
        predictions[0] = (predictions[0] + (not is_mobile)) % 3
        validation = replace(validation, predictions=predictions)
        return replace(
            outcome,
            validation={outcome.rate: validation},
            test=replace(test, predictions=(test.labels + is_mobile) % 3),
        )

    monkeypatch.setattr(LearningRateSweep, "conclude", rigged)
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
    (work,) = (each.model_copy(update={"metrics": ()}) for each in plan_refresh(store, settings).work if each.training)
    steps, train = [], Trainer.train

    def stopped_at_the_fourth(*step):
        steps.append(1)
        if len(steps) == 4:
            raise TimeoutError
        train(*step)

    monkeypatch.setattr(Trainer, "train", stopped_at_the_fourth)
    # One step between checkpoints, however uneven the machine's speed is.
    advance = LearningRateSweep.advance
    monkeypatch.setattr(LearningRateSweep, "advance", lambda sweep, *limits: advance(sweep, sweep.done + 1))
    monkeypatch.setattr(worker, "CHECKPOINT_SECONDS", 1e-6)
    monkeypatch.setattr(worker, "CHECKPOINT_SHARE", 1e6)
    assert worker.Worker().do(work).failure == "TimeoutError"
    report = worker.Worker().do(work)
    assert (report.failure, len(steps), store.list(CHECKPOINTS)) == (None, 6, {})
