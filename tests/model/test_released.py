"""The store and the model folders that version 0.2.0 wrote, as make_released.py left them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metarank_core import InputError, load, recommend
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.jobs.refresh.worker import Worker
from metarank_core.metadb.commits import gather
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.register import open_registered
from metarank_core.metadb.snapshots import all_snapshots, current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import is_whole, read_results
from metarank_core.samples import QUICK_PREFIX, QUICK_PROBE
from metarank_core.settings import load_settings

pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("released.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["timm-frozen", "timm-finetuned", "resnet-frozen", "resnet-finetuned", "dinov2-finetuned"]
)
def test_a_model_predicts_as_it_did(name, released):
    model = load(released / name, precision="float32")
    images = [Image.open(file) for file in sorted(released.glob("shapes/test/*/*.png"))]
    expected = json.loads((released / "logits.json").read_text())[name]
    assert model.record.format == 1 and np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(model.logits(images), expected, atol=1e-3)


def test_the_frozen_dinov2_that_crashed_knows_its_training_images(released):
    found = load(released / "dinov2-frozen", precision="float32").predict(released / "shapes/train")
    assert sum(each.path.startswith(each.label) for each in found) >= 23


def test_its_training_images_are_recognised(released):
    model = load(released / "timm-frozen", precision="float32")
    reported = json.loads((released / "timm-frozen/result.json").read_text())["accuracy"]
    assert model.evaluate(released / "shapes").accuracy == reported
    with pytest.raises(InputError, match="trained on all 24"):
        model.evaluate(released / "shapes/train")


def test_the_store_opens_whole_and_a_refresh_scores_again_without_fine_tuning(released, tiny_zoo):
    store = Store(str(released / "store"))
    settings = load_settings(store=store.url, models=tiny_zoo, steps=1, starter=False)
    assert all(is_whole(store, snapshot) for snapshot in all_snapshots(store))
    assert read_results(store, list(store.list("results"))).keys() == store.list("results").keys()
    with open_registered(store, current_snapshot(store).catalogue.find("shapes")) as dataset:
        assert [len([*map(dataset.read, pictures)]) for pictures in dataset.splits.values()] == [24, 6]
    before = history_of(store, current_snapshot(store), settings)
    assert len(before.accuracies) == 2
    assert before.scores["metric"].str.startswith(QUICK_PREFIX).all() and QUICK_PROBE in set(before.scores["metric"])
    assert recommend("shapes", tiny_zoo, store=store.url, starter=False).best.history == 1

    work = plan_refresh(store, settings).work
    assert work and not any(each.trainings for each in work)
    assert not any(Worker().do(each).failure for each in work)
    after = history_of(store, gather(store), settings)
    assert after.accuracies.equals(before.accuracies) and "logme" in set(after.scores["metric"])
