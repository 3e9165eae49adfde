import math
import time

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

from metarank_core.finetune import pictures
from metarank_core.finetune.data import TrainerCache
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.heads import fit_head
from metarank_core.finetune.plan import draw_plan
from metarank_core.finetune.run import Run, learning_rates
from metarank_core.recipe import Recipe, Training
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.resolve import resolve_models
from tests.finetune.parts import colour_model, data_of, swept, trainer_of, training, untrained, weights_of


@pytest.mark.slow
def test_the_whole_network_learns(mobilenet, data):
    run, outcome = swept(mobilenet, data, training(40))
    assert outcome.test.value("accuracy") > 85
    assert (set(outcome.validation), len(outcome.test)) == ({2e-4, 7e-4}, 18)
    assert not torch.equal(weights_of(run)["conv_stem.weight"], load_backbone(mobilenet).network.conv_stem.weight)


@pytest.mark.slow
def test_a_network_with_a_head_of_two_layers_learns(data):
    spec = untrained("convformer_s18")
    run = Run.start(spec, data, training(3, learning_rates=(1e-5,), head_rate=1e-4), "float32")
    run.train()
    assert trainer_of(run).evaluate(data.decoded_for(trainer_of(run).spec.preprocessing)["test"]).losses.std() > 1e-4


def test_a_reused_trainer_gives_what_a_new_one_gives_and_leaves_the_global_seed_alone(shapes):
    spec, cache, data = untrained("test_resnet", drop_rate=0.5), TrainerCache(), data_of(shapes, device="cpu")
    first = weights_of(swept(spec, data, training(3), cache)[0])
    torch.manual_seed(7)
    before = torch.get_rng_state()
    torch.testing.assert_close(weights_of(swept(spec, data, training(3), cache)[0]), first)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_dataset_that_does_not_fit_in_memory_trains_alike(shapes, monkeypatch):
    spec = colour_model("any")
    resident = weights_of(swept(spec, data_of(shapes), training(3))[0])
    monkeypatch.setattr(pictures, "room_on", lambda device: 0)
    torch.testing.assert_close(weights_of(swept(spec, data_of(shapes), training(3))[0]), resident)


def test_a_diverged_rate_is_never_chosen(data):
    spec = untrained("test_resnet")
    outcome = swept(spec, data, training(6, learning_rates=(1e12, 1e-4)))[1]
    assert (outcome.rate, outcome.validation[1e12].diverged) == (1e-4, True)
    assert swept(spec, data, training(6, learning_rates=(1e12,)))[1].test.diverged


def test_a_model_without_history_takes_its_rates_from_its_kin(data):
    outcome = swept(untrained("test_resnet"), data, training(1))[1]
    assert 1e-4 < min(outcome.validation) < max(outcome.validation) < 3e-3


@pytest.mark.parametrize("view", ["whole", "crop"])
@pytest.mark.parametrize(("name", "options"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_saved_weights_load_in_timm_and_predict_alike(name, options, view, shapes, tmp_path):
    data = data_of(shapes, view)
    run, outcome = swept(untrained(name, **options), data, training(3, learning_rates=(1e-4,)))
    trainer_of(run).trained_backbone(run.spec)[0].save(tmp_path, data.splits.classes, run.spec.preprocessing)

    network = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    logits = network(torch.stack([transform(Image.open(shapes / each.path)) for each in data.splits.test]))
    found = Evaluation.of(logits.detach().numpy(), outcome.test.labels)
    np.testing.assert_allclose(found.losses, outcome.test.losses, atol=2e-3)
    assert network.pretrained_cfg["label_names"] == ["disc", "square", "stripes"]


def write_colours(folder, counts, draw):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for label, count in enumerate(counts):
            (folder / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = draw(label, random).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / split / str(label) / f"{number}.png")
    return folder


@pytest.mark.slow
def test_a_balanced_objective_trains_the_rare_class(tmp_path):
    def overlapping(label, random):
        return random.normal(110 + 25 * label, 12) + random.normal(0, 25, (24, 24, 3))

    data = data_of(write_colours(tmp_path, (190, 10), overlapping))
    plain, balanced = (
        swept(colour_model("any"), data, training(80, goal, learning_rates=(0.01,), head_rate=0.02))[1].test
        for goal in ("accuracy", "balanced_accuracy")
    )
    assert balanced.value("balanced_accuracy") > plain.value("balanced_accuracy") + 15


def test_fine_tuning_sees_the_edges_only_in_the_whole_view(tmp_path):
    def marked_at_the_edge(label, random):
        pixels = random.normal(100, 25, (24, 96, 3))
        pixels[:, :24] += 120 * label - 60
        return pixels

    folder, recipe = write_colours(tmp_path, (20, 20), marked_at_the_edge), training(40, head_rate=0.05)
    whole, crop = (swept(colour_model("any"), data_of(folder, view), recipe)[1].test for view in ("whole", "crop"))
    assert whole.value("accuracy") > 95 > 70 > crop.value("accuracy")


@given(st.integers(1, 200), st.integers(2, 300))
def test_a_plan_follows_the_recipe(steps, pictures):
    plan, warm = draw_plan(Recipe(), steps, torch.arange(pictures) // 7), steps // 10
    expected = [
        (s + 1) / warm if s < warm else (1 + math.cos(math.pi * (s - warm) / (steps - warm))) / 2 for s in range(steps)
    ]
    np.testing.assert_allclose(plan.schedule, expected, atol=1e-5)
    seen = torch.bincount(plan.rows.flatten(), minlength=pictures)
    assert seen.max() - seen.min() <= 1
    sides, centres = plan.crops.diagonal(dim1=2, dim2=3), plan.crops[..., 2]
    assert sides.prod(-1).min() >= 0.499
    assert (sides + centres.abs()).max() <= 1.0001


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=40))
def test_objectives_are_scikit_learns(pairs):
    labels, predictions = np.array(pairs).T
    evaluation = Evaluation.of(np.eye(6)[predictions], labels)
    assert evaluation.value("accuracy") == pytest.approx(100 * metrics.accuracy_score(labels, predictions))
    assert evaluation.value("balanced_accuracy") == pytest.approx(
        100 * metrics.balanced_accuracy_score(labels, predictions)
    )
    assert evaluation.value("macro_f1") == pytest.approx(100 * metrics.f1_score(labels, predictions, average="macro"))


def test_the_default_recipe_grows_with_the_dataset_and_a_trial_counts_for_little():
    assert [Recipe().steps_for(pictures) for pictures in (48, 1000, 8000, 10**6)] == [150, 150, 1000, 10_000]
    full, same, trial = (Training.of("default", Recipe(), "accuracy", 500, steps) for steps in (None, 150, 15))
    assert full == same
    assert (full.label, full.weight) == ("default", 1)
    assert (trial.label, trial.weight) == ("default, 15 steps", pytest.approx(0.01))


def test_the_schedule_ends_on_time_when_the_machine_slows_down(data, monkeypatch):
    seconds = []
    slowing = colour_model("slowing", lambda pixels: seconds.append(1 if len(seconds) < 20 else 4))
    run = Run.start(slowing, data, training(5000, learning_rates=(1e-3,)), "float32")
    rates = []
    train = trainer_of(run).train
    monkeypatch.setattr(trainer_of(run), "train", lambda *step: (rates.append(step[-1][1]), train(*step)))
    monkeypatch.setattr(time, "monotonic", lambda: sum(seconds))

    run.train(deadline=100)
    assert 96 <= sum(seconds) <= 102
    assert rates[-1] < 0.06 * max(rates)


def test_a_deadline_that_leaves_enough_time_changes_nothing(data):
    unhurried = weights_of(swept(colour_model("any"), data, training(20, learning_rates=(1e-3,)))[0])
    run = Run.start(colour_model("any"), data, training(20, learning_rates=(1e-3,)), "float32")
    run.train(deadline=time.monotonic() + 600)
    torch.testing.assert_close(weights_of(run), unhurried)


@pytest.mark.parametrize(
    ("name", "frozen", "trained"),
    [
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "pos_embed", "blocks.5.mlp.fc1.weight"),
        ("resnet18.a1_in1k", "bn1.running_mean", "layer4.0.conv1.weight"),
    ],
)
def test_what_is_learnt_from_small_images_is_used_at_full_size(name, frozen, trained, data):
    recipe = training(3, head="fitted", size=96, training_size=64, frozen_share=0.25, rate_factor=1)
    run = Run.start(resolve_models([name])[0], data, recipe, "float32")
    sizes = set()
    trainer_of(run).network.register_forward_pre_hook(lambda network, inputs: sizes.add(inputs[0].shape[-1]))
    run.train()

    before = load_backbone(run.spec).network.state_dict()
    after = trainer_of(run).trained_backbone(run.spec)[0].network.state_dict()
    assert (sizes, run.spec.preprocessing.size) == ({64}, 96)
    assert torch.equal(before[frozen], after[frozen])
    assert not torch.equal(before[trained], after[trained])
    assert torch.equal(after[trained], weights_of(run)[trained])


def test_a_factor_raises_low_learning_rates_only():
    dinov2, resnet = resolve_models("vit_small_patch14_dinov2.lvd142m,resnet18.a1_in1k")
    assert learning_rates(dinov2, Recipe()) == [6e-6, 2e-5]
    assert learning_rates(dinov2, Recipe(rate_factor=2.5)) == pytest.approx([5e-5])
    assert learning_rates(resnet, Recipe(rate_factor=2.5)) == pytest.approx([1.1e-3], rel=0.01)


def test_a_fitted_head_follows_the_objective():
    labels = np.repeat([0, 1], [950, 30])
    features = np.random.default_rng(0).normal(size=(980, 4)) + labels[:, None]
    plain, balanced = (fit_head(features, labels, 2, goal) for goal in ("accuracy", "balanced_accuracy"))
    recalls = [head.logits(features).argmax(1)[950:].mean() for head in (plain, balanced)]
    assert recalls[0] < 0.3 < 0.7 < recalls[1]


@given(st.integers(2, 40), st.integers(1, 4))
def test_a_fitted_head_tells_apart_classes_that_lie_apart_however_few_their_images(classes, images):
    random = np.random.default_rng(classes)
    labels = np.repeat(np.arange(classes), images)
    centres = random.normal(size=(classes + 1, 48)) + 30
    head = fit_head(centres[labels] + random.normal(0, 0.1, (len(labels), 48)), labels, classes + 1, "accuracy")
    assert head.logits(centres[:classes]).argmax(1).tolist() == list(range(classes))
