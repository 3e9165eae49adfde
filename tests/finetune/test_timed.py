import time

import numpy as np
import pytest
import torch

from metarank_core.finetune.heads import LinearHead, fit_head
from metarank_core.finetune.pictures import DecodedPictures
from metarank_core.finetune.timed import Effort, TimedRun
from metarank_core.settings import load_settings
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.resolve import resolve_models
from tests.finetune.parts import colour_model


def started(spec, data, draws, smaller=None, frozen_share=0):
    spec = spec.seeing("whole", spec.preprocessing.size)
    pictures = DecodedPictures(data.dataset, data.splits.train, data.splits.classes, spec.preprocessing, data.device)
    width = load_backbone(spec).embed(torch.zeros(1, 3, *[spec.preprocessing.size] * 2)).features.shape[1]
    head = LinearHead(np.random.default_rng(0).normal(size=(3, width)), np.zeros(3))
    effort = Effort(spec, smaller or spec.preprocessing.size, frozen_share, draws, misfit=1)
    return TimedRun.start(effort, head, pictures, draws, load_settings()), np.arange(len(pictures)) < 4


def test_the_schedule_ends_on_time_when_the_machine_slows_down(data, monkeypatch):
    seconds = []
    slowing = colour_model("slowing", lambda pixels: seconds.append(1 if len(seconds) < 20 else 4))
    run, held_out = started(slowing, data, 10**5)
    rates, train = [], run.trainer.train
    monkeypatch.setattr(run.trainer, "train", lambda *step: (rates.append(step[-1][1]), train(*step)))
    monkeypatch.setattr(time, "monotonic", lambda: sum(seconds))

    run.learn(held_out, 100, lambda percent: None)
    assert run.seen == set(np.flatnonzero(~held_out))
    assert 96 <= sum(seconds) <= 102
    assert rates[-1] < 0.06 * max(rates)


@pytest.mark.parametrize(
    ("name", "frozen", "trained"),
    [
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "pos_embed", "blocks.5.mlp.fc1.weight"),
        ("resnet18.a1_in1k", "bn1.running_mean", "layer4.0.conv1.weight"),
    ],
)
def test_what_is_learnt_from_small_pictures_is_used_at_full_size(name, frozen, trained, data):
    spec = resolve_models([name])[0].seeing("whole", 96)
    run, held_out = started(spec, data, 48, smaller=64, frozen_share=0.25)
    sizes = set()
    run.trainer.network.register_forward_pre_hook(lambda network, inputs: sizes.add(inputs[0].shape[-1]))
    run.learn(held_out, time.monotonic() + 600, lambda percent: None)

    before, after = load_backbone(spec).network.state_dict(), run.at_full_size().network.state_dict()
    assert sizes <= {64}
    assert torch.equal(before[frozen], after[frozen].cpu())
    assert not torch.equal(before[trained], after[trained].cpu())
    assert torch.equal(after[trained], run.trainer.network.state_dict()[trained])


def test_features_that_suit_the_task_get_the_lower_rate_and_short_runs_a_higher_one():
    (spec,) = resolve_models(["vit_small_patch14_dinov2.lvd142m"])
    rates = [Effort(spec, 84, 0, draws, misfit).learning_rate for draws in (4800, 1600) for misfit in (0, 1)]
    assert rates == [6e-6, 2e-5, 1.5e-5, 5e-5]


def test_the_first_head_follows_the_objective():
    labels = np.repeat([0, 1], [950, 30])
    features = np.random.default_rng(0).normal(size=(980, 4)) + labels[:, None]
    plain, balanced = (fit_head(features, labels, 2, goal) for goal in ("accuracy", "balanced_accuracy"))
    recalls = [(features @ head.weight.T + head.bias).argmax(1)[950:].mean() for head in (plain, balanced)]
    assert recalls[0] < 0.3 < 0.7 < recalls[1]
