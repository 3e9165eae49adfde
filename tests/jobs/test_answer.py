"""Inputs whose right answer is certain."""

import shutil

import numpy as np
import pytest
import timm
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

from metarank_core import Features, ReadOptions, recommend
from metarank_core.ranking import wording
from metarank_core.zoo.resolve import default_zoo, resolve_models
from tests.support import write_shapes

FAVOURITE = "vit_small_patch14_dinov2.lvd142m"
OBJECTIVES = ("accuracy", "balanced_accuracy", "macro_f1")
class_sizes = st.lists(st.integers(12, 90), min_size=2, max_size=10)
few = settings(max_examples=10, phases=[Phase.generate])


def labels_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def arrays(labels, strength, width=48, seed=0):
    """Noise, with a mean for each class that is `strength` times as large."""
    random = np.random.default_rng([seed, len(labels)])
    return strength * random.normal(size=(labels.max() + 1, width))[labels] + random.normal(size=(len(labels), width))


def blotches(random, size=(64, 64)):
    return Image.fromarray(random.integers(0, 256, (5, 5, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def expected(result):
    return {model.name: model.expected_accuracy for model in result.models}


@pytest.fixture(scope="module")
def one_model(tiny_zoo):
    return resolve_models(tiny_zoo)[:1]


@few
@given(class_sizes, st.sampled_from(OBJECTIVES))
def test_random_labels_are_forecast_at_chance_by_every_objective(sizes, objective):
    labels = labels_of(sizes)
    result = recommend(
        Features({FAVOURITE: arrays(labels, 0), "other": arrays(labels, 0, seed=1)}, labels), objective=objective
    )
    chance = 100 * max(sizes) / sum(sizes) if objective == "accuracy" else 100 / len(sizes)
    assert (result.objective, result.beats_guessing) == (objective, False)
    assert result.baseline == pytest.approx(chance, abs=0.01)
    assert result.best.expected_accuracy == pytest.approx(chance, abs=0.5)
    assert wording.headline(result) == "No model beats guessing; check the labels"


@pytest.mark.parametrize(("sizes", "objective"), [([1000] * 10, "accuracy"), ([180, 20], "balanced_accuracy")])
def test_the_range_for_random_labels_stays_near_chance(sizes, objective):
    labels = labels_of(sizes)
    best = recommend(Features({FAVOURITE: arrays(labels, 0)}, labels), objective=objective).best
    assert best.low <= 100 / len(sizes) <= best.high < 135 / len(sizes)


@few
@given(class_sizes, st.sampled_from([*default_zoo(), "unknown"]))
def test_noise_is_last_and_at_chance_under_any_name(sizes, name):
    labels = labels_of(sizes)
    result = recommend(Features({"signal": arrays(labels, 1), name: arrays(labels, 0, 768)}, labels))
    assert [model.name for model in result.models] == ["signal", name]
    assert result.best.expected_accuracy > 90
    assert result.models[1].expected_accuracy < result.baseline + 5


@pytest.mark.parametrize("method", ["fused", "transrate", "etran", "metarank", "static"])
def test_wide_noise_is_never_recommended_over_digits(method):
    digits = load_digits()
    labels = digits.target[:500]
    result = recommend(
        Features({"digits": digits.data[:500], FAVOURITE: arrays(labels, 0, 768)}, labels), method=method
    )
    assert [model.name for model in result.models] == ["digits", FAVOURITE]
    assert result.models[1].expected_accuracy < 15
    assert result.models[1].score is not None


@few
@given(class_sizes, st.floats(0, 0.2))
def test_a_weaker_candidate_moves_no_forecast(sizes, strength):
    labels = labels_of(sizes)
    pair = {"good": arrays(labels, 0.6), "fair": arrays(labels, 0.4, seed=1)}
    alone, beside = (
        recommend(Features(each, labels)) for each in (pair, pair | {"weak": arrays(labels, strength, seed=2)})
    )
    assert {name: expected(beside)[name] for name in pair} == pytest.approx(expected(alone), abs=1)


def test_an_untrained_checkpoint_moves_no_forecast(shapes, tiny_zoo, tmp_path):
    torch.manual_seed(0)
    torch.save(timm.create_model("mobilenetv3_small_100").state_dict(), tmp_path / "untrained.pt")
    alone = expected(recommend(shapes, tiny_zoo))
    beside = expected(recommend(shapes, f"{tiny_zoo},mobilenetv3_small_100={tmp_path / 'untrained.pt'}"))
    assert list(beside) == [*alone, "untrained"]
    assert {name: beside[name] for name in alone} == pytest.approx(alone, abs=1)


@few
@given(st.integers(1, 10), st.integers(2, 6), st.sampled_from([20, 99]), st.sampled_from([0, 0.3, 2]))
def test_no_forecast_is_below_always_guessing_the_largest_class(rare, each, ratio, strength):
    labels = labels_of([min(ratio * rare * each, 600), *[each] * rare])
    result = recommend(Features({"model": arrays(labels, strength)}, labels))
    assert result.baseline == pytest.approx(100 * np.mean(labels == 0), abs=0.01)
    assert result.best.expected_accuracy >= result.best.low >= result.baseline
    assert result.frozen.accuracy > result.baseline - 3


def test_each_objective_is_forecast_as_itself():
    labels = labels_of([450, 25, 25])
    plain, balanced, f1 = (
        recommend(Features({"m": arrays(labels, 0.25)}, labels), objective=goal) for goal in OBJECTIVES
    )
    assert plain.frozen.accuracy > 88 > max(balanced.frozen.accuracy, f1.frozen.accuracy) > 45
    assert plain.best.expected_accuracy > 3 + max(balanced.best.expected_accuracy, f1.best.expected_accuracy)


def test_planted_wrong_labels_are_the_suspects():
    labels = labels_of([60] * 4)
    features, wrong = arrays(labels, 1), labels.copy()
    wrong[[3, 70, 200]] = [1, 2, 0]
    found = recommend(Features({"model": features}, wrong)).mislabelled
    assert {(each.path, each.looks_like) for each in found} == {("row 3", "0"), ("row 70", "1"), ("row 200", "3")}
    assert recommend(Features({"model": features}, labels)).mislabelled == []


@pytest.mark.parametrize(("strength", "advice"), [(0.3, "More labelled pictures would help"), (3, "would add little")])
def test_the_learning_curve_says_whether_more_pictures_would_help(strength, advice):
    labels = labels_of([24] * 10)
    result = recommend(Features({"model": arrays(labels, strength)}, labels))
    assert list(result.frozen.learning_curve) == [60, 120, 240]
    assert advice in " ".join(wording.summary(result))
    assert ("unlikely to add much" in " ".join(wording.summary(result))) == (strength == 3)


@pytest.mark.parametrize("split", ["test", "val"])
def test_swapped_held_out_labels_change_the_figures_and_no_order(tmp_path, tiny_zoo, split):
    data = write_shapes(tmp_path / "data", test=12)
    (data / "test").rename(data / split)
    before = [recommend(data, tiny_zoo, method=method) for method in ("fused", "metarank")]
    for old, new in ("disc", "spare"), ("square", "disc"), ("stripes", "square"), ("spare", "stripes"):
        (data / split / old).rename(data / split / new)
    after = [recommend(data, tiny_zoo, method=method) for method in ("fused", "metarank")]
    assert [list(expected(each)) for each in after] == [list(expected(each)) for each in before]
    assert after[1].metarank == before[1].metarank
    assert before[0].frozen.judged_on == {"test": "test", "val": "validation"}[split]
    assert (before[0].beats_guessing, after[0].beats_guessing) == (True, False)
    assert "differ in source or labelling" in " ".join(wording.cautions(after[0]))


def test_a_class_that_shows_only_at_one_end_is_seen(tmp_path, one_model):
    random = np.random.default_rng(0)
    for number in range(60):
        image = blotches(random, (256, 64))
        image.paste(("black", "white")[number % 2], (0, 0, 56, 64))
        saved(image, tmp_path / "data" / f"class{number % 2}" / f"{number}.png")
    whole, cropped = (recommend(tmp_path / "data", one_model, view=view) for view in ("auto", "crop"))
    assert (whole.view, cropped.view, cropped.beats_guessing) == ("whole", "crop", False)
    assert whole.frozen.accuracy > 90
    assert "the whole of each picture" in wording.legend(whole)


def test_a_crop_is_chosen_where_it_measures_clearly_better(tmp_path, one_model):
    random = np.random.default_rng(0)
    for picture in sorted(write_shapes(tmp_path / "data", train=25, test=0).rglob("*.png")):
        wide = blotches(random, (640, 64))
        wide.paste(Image.open(picture), (288, 0))
        wide.save(picture)
    assert recommend(tmp_path / "data", one_model).view == "crop"


def test_labels_that_only_follow_patients_are_not_taken_for_signal(tmp_path, one_model):
    random, rows = np.random.default_rng(0), ["file,label,patient_id"]
    for patient in range(20):
        scene = blotches(random, (110, 110))
        for number, corner in enumerate([(0, 0), (0, 22), (22, 0), (22, 22)]):
            saved(scene.crop((*corner, corner[0] + 88, corner[1] + 88)), tmp_path / "data" / f"{patient}-{number}.png")
            rows.append(f"{patient}-{number}.png,{'ab'[patient % 2]},{patient}")
    (tmp_path / "data" / "labels.csv").write_text("\n".join(rows))
    evident, by_name, ignored = (
        recommend(tmp_path / "data", one_model, options=options)
        for options in (None, ReadOptions(group_by=r"(\d+)-"), ReadOptions(group_column="none"))
    )
    assert [each.best.expected_accuracy for each in (evident, by_name)] == pytest.approx([50, 50], abs=1)
    assert "patient_id" in " ".join(wording.cautions(evident))
    assert ignored.best.expected_accuracy > 70


def test_rotated_copies_are_not_taken_for_signal(tmp_path, one_model):
    random = np.random.default_rng(0)
    for number, image in enumerate(blotches(random) for _ in range(20)):
        for angle in (0, 90, 180, 270):
            saved(image.rotate(angle), tmp_path / "data" / "ab"[number % 2] / f"{number}-{angle}.jpg", quality=90)
    assert recommend(tmp_path / "data", one_model).best.expected_accuracy == pytest.approx(50, abs=1)


def test_leaks_come_first_and_count_for_nothing(tmp_path, one_model):
    data = write_shapes(tmp_path / "data", test=8)
    (data / "train" / "empty").mkdir()
    for picture in sorted(data.glob("train/*/00[01].png")):
        saved(Image.open(picture), data / "test" / picture.parent.name / f"{picture.stem}.jpg", quality=90)
    result = recommend(data, one_model)
    assert sum(any(path.endswith(".jpg") for path in leak) for leak in result.health.leaks) == 6
    assert (result.frozen.judged_pictures, result.health.read) == (24, 66)
    assert "leak" in wording.cautions(result)[0]
    assert "train/empty" in " ".join(wording.cautions(result))


def test_renaming_files_and_classes_changes_no_figure(tmp_path, one_model):
    data = write_shapes(tmp_path / "data", train=50)
    before = recommend(data, one_model)
    for number, picture in enumerate(sorted(data.rglob("*.png"), reverse=True)):
        picture.rename(picture.with_name(f"x{number}.png"))
    for folder in list(data.glob("*/disc")):
        folder.rename(folder.with_name("zzz"))
    after = recommend(data, one_model)
    assert (expected(after), after.frozen) == (expected(before), before.frozen)


@pytest.mark.slow
def test_measured_means_these_very_pictures_and_this_recipe(tmp_path, one_model, store):
    data = write_shapes(tmp_path / "data", train=24)
    for picture in list(data.rglob("*.png")):
        Image.open(picture).save(picture.with_suffix(".bmp"))
        picture.unlink()
    usual = recommend(data, one_model, store=store.url)
    quick = {"store": store.url, "recipe": "quick", "recipes": {"quick": {"steps": 2}}}
    recommend(data, one_model, verify=1, output=tmp_path / "winner", **quick)
    assert recommend(shutil.make_archive(tmp_path / "copy", "zip", data), one_model, **quick).best.measured
    assert expected(recommend(data, one_model, store=store.url)) == pytest.approx(expected(usual), abs=0.1)
    blotches(np.random.default_rng(0)).save(data / "test" / "disc" / "000.bmp")
    assert not recommend(data, one_model, **quick).best.measured
