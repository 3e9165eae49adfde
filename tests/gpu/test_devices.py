"""Run on the best device here, with random weights and no network. Only graphs and streams need CUDA."""

import numpy as np
import pytest
import torch
from PIL import Image

from metarank_core.features.device import device_name, working_device
from metarank_core.features.extractor import Extractor
from metarank_core.finetune.run import Run
from metarank_core.finetune.trainer import Trainer
from metarank_core.jobs.evaluate import load
from metarank_core.jobs.train.entry import train
from tests.finetune.parts import colour_model, data_of, outcome_of, swept, trainer_of, training, untrained, weights_of

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="graphs need a CUDA card")

NETWORKS = [("test_resnet", {}), ("test_vit", {"img_size": 32})]
RECIPE = training(8, learning_rates=(1e-4,))


@pytest.fixture
def data(shapes):
    return data_of(shapes)


def assert_learnt_alike(first, second):
    """By the losses, since Adam turns rounding in a gradient that is almost 0 into a whole step of its weight."""
    assert np.abs(first.losses - np.log(3)).max() > 0.003
    np.testing.assert_allclose(first.losses, second.losses, atol=0.001)


@needs_cuda
@pytest.mark.parametrize(("name", "options"), NETWORKS)
def test_a_replayed_graph_learns_as_the_plain_step_does(name, options, data, monkeypatch):
    spec = untrained(name, **options)
    run, replayed = swept(spec, data, RECIPE)
    assert trainer_of(run).graph is not None
    monkeypatch.setattr(Trainer, "captured", lambda trainer: trainer)
    assert_learnt_alike(replayed.test, swept(spec, data, RECIPE)[1].test)


@needs_cuda
def test_a_step_that_cannot_be_captured_is_run_plainly(data):
    run, plain = swept(colour_model("same", lambda pixels: pixels.sum().item()), data, RECIPE)
    assert trainer_of(run).graph is None
    assert_learnt_alike(plain.test, swept(colour_model("same"), data, RECIPE)[1].test)


@pytest.mark.parametrize(("name", "options"), NETWORKS)
def test_runs_on_several_streams_learn_as_they_do_alone(name, options, data):
    spec, rates = untrained(name, **options), (1e-5, 1e-4, 3e-4)
    together = swept(spec, data, training(8, learning_rates=rates))[1].validation
    assert_learnt_alike(together[1e-4], swept(spec, data, RECIPE)[1].validation[1e-4])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_a_batch_that_does_not_fit_is_taken_in_parts_with_the_same_result(error, data):
    def has_room_for_five(pixels):
        if len(pixels) > 5:
            raise error

    in_parts = weights_of(swept(colour_model("same", has_room_for_five), data, RECIPE)[0])
    torch.testing.assert_close(in_parts, weights_of(swept(colour_model("same"), data, RECIPE)[0]), atol=1e-4, rtol=0)


def test_a_resumed_run_ends_as_an_unbroken_one(data):
    spec = untrained("test_resnet")
    first, second = (Run.start(spec, data, RECIPE, "float32") for _ in range(2))
    first.train(after_step=lambda share: first.done == 3 and second.resume(first.checkpoint()))
    assert second.done == 3
    second.train()
    assert_learnt_alike(outcome_of(second).test, swept(spec, data, RECIPE)[1].test)


@pytest.mark.parametrize(("name", "options"), NETWORKS)
def test_extraction_gives_the_features_of_float32_on_the_cpu(name, options, shapes):
    spec, images = untrained(name, **options), [Image.open(path) for path in sorted(shapes.rglob("*.png"))]
    precision = "bfloat16" if working_device().type == "cpu" else "auto"
    fast, exact = Extractor(spec, precision)(images), Extractor(spec, "float32", "cpu")(images)
    assert torch.cosine_similarity(torch.tensor(fast.features), torch.tensor(exact.features)).min() > 0.99
    assert [depth.shape for depth in fast.depths] == [depth.shape for depth in exact.depths]


@pytest.mark.slow
def test_train_fine_tunes_and_its_model_works_on_a_cpu(shapes, tmp_path):
    result = train(shapes, [untrained("test_resnet")], budget=120, output=tmp_path, view="whole", steps=20)
    assert result.device == device_name(working_device())
    assert [trial.kind for trial in result.trials if trial.validation is not None] == ["frozen", "finetuned"]
    assert load(tmp_path, device="cpu").evaluate(shapes).accuracy == pytest.approx(result.accuracy, abs=6)


def test_fine_tuning_works_where_torch_reports_apples_gpu(shapes, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    working_device.cache_clear()
    try:
        run, outcome = swept(colour_model("any"), data_of(shapes), RECIPE)
        assert trainer_of(run).device.type == working_device().type
        assert not outcome.test.diverged
    finally:
        working_device.cache_clear()
