import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from metarank_core import Features, InputError, extract_features, from_module, recommend
from metarank_core.datasets import open_dataset
from metarank_core.features.extractor import Extractor
from metarank_core.features.pool import ExtractorPool
from metarank_core.jobs.history.status import status
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.selectors import Known
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metrics import score_parts
from metarank_core.ranking import ranked, wording
from metarank_core.ranking.scoring import Scorer
from metarank_core.settings import load_settings
from metarank_core.zoo.catalogue import prior
from metarank_core.zoo.resolve import default_zoo, resolve_models
from tests.support import write_shapes

SMALL = "mobilenetv3_small_100.lamb_in1k,resnet18.a1_in1k,vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.fixture
def pictures_seen(monkeypatch):
    """The number of pictures in each call of a network."""
    seen, call = [], Extractor.__call__
    monkeypatch.setattr(
        Extractor, "__call__", lambda self, images, *rest: (seen.append(len(images)), call(self, images, *rest))[1]
    )
    return seen


def figures(result):
    return [(model.name, model.expected_accuracy, model.low, model.high) for model in result.models]


def test_an_answer_has_intervals_chances_and_the_papers_metric(shapes):
    result = recommend(shapes, SMALL)
    expected = [model.expected_accuracy for model in result.models]
    assert expected == sorted(expected, reverse=True)
    assert all(33 < model.low <= model.expected_accuracy <= model.high <= 100 for model in result.models)
    assert sum(model.chance_best for model in result.models) == pytest.approx(1, abs=0.01)
    assert {model.history for model in result.models} == {22}
    assert (result.method, result.recipe, result.failed) == ("fused", "default", [])
    assert result.metarank.metric == result.metarank.metrics[0]
    assert len(result.metarank.evidence) == 22
    assert result.metarank.approximate and "approximation" in result.metarank.reason


@pytest.mark.parametrize("method", ["metarank", "logme"])
def test_a_metric_that_gives_the_order_is_computed_at_each_models_own_resolution(tmp_path, method, store):
    shapes = write_shapes(tmp_path / "data", train=5, test=0)
    spec = default_zoo()["resnet18.a1_in1k"]
    result = recommend(shapes, [spec, SMALL.split(",")[0]], method=method, store=store.url, precision="float32")
    metric = result.metarank.metric if method == "metarank" else method
    found = extract_features(shapes, [spec], precision="float32")
    expected = score_parts(found.features[spec.name], found.labels, found.logits[spec.name], [metric])[metric]
    assert not result.metarank.approximate
    assert {model.name: model.score for model in result.models}[spec.name] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", ["metarank", "static", "logme"])
def test_a_method_decides_the_order(shapes, method):
    result = recommend(shapes, SMALL, method=method)
    scores = [model.score for model in result.models]
    assert (result.method, scores) == (method, sorted(scores, reverse=True))
    if method == "metarank":
        assert scores == [result.metarank.scores[model.name] for model in result.models]


def test_nothing_is_computed_twice_and_a_change_is_noticed(tmp_path, store, tiny_zoo, pictures_seen):
    data = write_shapes(tmp_path / "data")
    first = recommend(data, tiny_zoo, store=store.url)
    pictures_seen.clear()
    assert recommend(data, tiny_zoo, store=store.url) == first
    copy = shutil.make_archive(tmp_path / "copy", "zip", data)
    assert figures(recommend(copy, tiny_zoo, store=store.url)) == figures(first)
    assert pictures_seen == []

    (data / "train/disc/000.png").rename(data / "train/square/moved.png")
    assert recommend(data, tiny_zoo, store=store.url).health.splits["train"] == {
        "disc": 11,
        "square": 13,
        "stripes": 12,
    }


def test_near_copies_do_not_inflate_the_expected_accuracy(tmp_path, tiny_zoo):
    data = write_shapes(tmp_path / "data", train=16, test=0)
    for number, picture in enumerate(sorted(data.rglob("*.png"))):
        picture.rename(data / ("disc", "square", "stripes")[number % 3] / f"shuffled-{number}.png")
    plain = recommend(data, tiny_zoo).best.expected_accuracy
    for picture in sorted(data.rglob("*.png")):
        for quality in (70, 80, 90):
            Image.open(picture).save(picture.with_suffix(f".{quality}.jpg"), quality=quality)
    copied = recommend(data, tiny_zoo)
    assert copied.best.expected_accuracy < plain + 8
    assert copied.health.duplicates


@pytest.mark.parametrize("fault", ["download", "memory", "nan"])
def test_one_failing_model_leaves_the_others_ranked(shapes, tiny_zoo, fault, store, pictures_seen):
    class Faulty(nn.Conv2d):
        def forward(self, pixels):
            if fault == "memory" and len(pixels) > 1:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(pixels) * torch.nan

    specs = resolve_models(tiny_zoo)
    broken = from_module(Faulty(3, 4, 3), "broken", mean=(0, 0, 0), std=(1, 1, 1), size=16)
    if fault == "download":
        broken = specs[0].model_copy(update={"name": "broken", "identity": "gone", "source": "local-dir:nowhere"})
    result = recommend(shapes, [broken, *specs], store=store.url)
    assert {model.name for model in result.models} == {"mobilenet", "resnet"}
    assert [failure.name for failure in result.failed] == ["broken"]
    assert {"download": "nowhere", "memory": "out of memory", "nan": "not finite"}[fault] in result.failed[0].reason

    pictures_seen.clear()
    assert recommend(shapes, [broken, *specs], store=store.url).failed == result.failed
    assert len(pictures_seen) == (fault != "download"), "only the failed model is tried again"


def test_limits_rule_models_out_and_say_what_that_costs(shapes):
    limited = recommend(shapes, SMALL, max_parameters=3e6)
    assert [(model.name, model.chance_best) for model in limited.models] == [("mobilenetv3_small_100.lamb_in1k", 1)]
    assert {model.over_limit for model in limited.over_limits} == {"11.7M parameters", "5.7M parameters"}
    gap = max(model.expected_accuracy for model in limited.over_limits) - limited.best.expected_accuracy
    assert limited.given_up == pytest.approx(gap, abs=0.02)
    assert "at most 3M parameters" in " ".join(wording.summary(limited))
    assert limited.best.on_front


def test_latency_is_measured_and_can_be_limited(shapes, tiny_zoo):
    latencies = {model.name: model.latency_ms for model in recommend(shapes, tiny_zoo, latency=True).models}
    limited = recommend(shapes, tiny_zoo, max_latency_ms=min(latencies.values()))
    assert limited.best.name == min(latencies, key=latencies.get)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "logmee"}, "Did you mean logme"),
        ({"models": "resnet81"}, "Did you mean"),
        ({"max_parameters": 1000}, "No model is within the limits"),
        ({"licences": "mit"}, "licence apache-2.0"),
        ({"output": "winner"}, "--verify"),
        ({"verify": 1, "output": "."}, "not an empty folder"),
        ({"objective": "f2"}, "macro_f1"),
        ({"recipe": "long"}, "recipes.long"),
        ({"snapshot": 4}, "no snapshot 4"),
        ({"colour": "red"}, "colour"),
        ({"data": "missing"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_and_the_store_is_untouched(shapes, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        recommend(**{"data": shapes, "store": str(tmp_path / "store"), **arguments})
    assert not (tmp_path / "store").exists()


def test_features_of_any_kind_are_ranked_without_history():
    random = np.random.default_rng(0)
    labels = random.choice(["spam", "ham", "eggs"], 900, p=[0.6, 0.3, 0.1])
    signal = np.stack([labels == name for name in ("spam", "ham", "eggs")], 1)
    features = {
        name: signal @ random.normal(size=(3, 40)) * gain + random.normal(size=(900, 40))
        for name, gain in [("weak", 0.15), ("<b>strong", 1), ("noise", 0)]
    }
    result = recommend(Features(features, labels))
    assert [model.name for model in result.models] == ["<b>strong", "weak", "noise"]
    assert "&lt;b&gt;strong" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert list(result.to_frame().index) == ["<b>strong", "weak", "noise"]

    twins = recommend(Features({"b": features["weak"], "a": features["weak"]}, labels))
    assert twins.tied
    assert twins.models[0].chance_best == pytest.approx(0.5, abs=0.02)
    with pytest.raises(InputError, match="899 labels"):
        recommend(Features(features, labels[1:]))


def test_extracted_features_can_be_ranked_with_the_models_history(shapes):
    assert {model.history for model in recommend(extract_features(shapes, SMALL)).models} == {22}


def test_one_candidate_and_no_history_still_give_an_answer(shapes, store):
    result = recommend(shapes, "mobilenetv3_small_100", store=store.url, starter=False)
    assert (result.best.chance_best, result.metarank.metric) == (1, None)
    assert "no history" in " ".join(result.notes)


def test_verified_runs_enter_the_history_and_are_shown_as_measured(shapes, tiny_zoo, store, tmp_path):
    settings = {"store": store.url, "starter": False, "recipe": "quick", "recipes": {"quick": {"steps": 6}}}
    result = recommend(shapes, tiny_zoo, verify=2, output=tmp_path / "winner", **settings)
    accuracies = {run.name: run.accuracy for run in result.verification.runs if run.status == "complete"}
    assert result.verification.winner in accuracies
    assert timm.create_model(f"local-dir:{result.verification.weights}", pretrained=True).num_classes == 3

    history = history_of(store, current_snapshot(store), load_settings(**settings))
    assert sorted(history.accuracies["accuracy"]) == sorted(accuracies.values())
    assert status(store).pairs_done == len(accuracies)
    assert store.list("pictures") == {}
    again = recommend(shapes, tiny_zoo, **settings)
    measured = pd.Series({model.name: model.expected_accuracy for model in again.models if model.measured})
    assert measured.to_dict() == pytest.approx(accuracies, abs=0.01)


def test_a_run_that_was_stopped_teaches_nothing(shapes, tiny_zoo, store, tmp_path):
    result = recommend(shapes, tiny_zoo, verify=2, budget=0.001, output=tmp_path / "winner", store=store.url)
    assert {run.status for run in result.verification.runs} == {"out of time"}
    assert not any(model.measured for model in result.models)
    assert current_snapshot(store).number == 0


@pytest.fixture
def scored(monkeypatch, tiny_zoo):
    """The names that are run. Each gets the features of one small network, so nothing is downloaded."""
    names, small = [], resolve_models(tiny_zoo)[0]
    scores, measure = Scorer.scores, Scorer.measure
    monkeypatch.setattr(
        Scorer,
        "scores",
        lambda self, spec, *rest, quick: (quick and names.append(spec.name), scores(self, small, *rest, quick=quick))[
            1
        ],
    )
    monkeypatch.setattr(Scorer, "measure", lambda self, spec, *rest: measure(self, small, *rest))
    return names


def test_outclassed_models_are_listed_but_not_run_unless_everything_is_asked_for(shapes, store, scored):
    result = recommend(shapes, store=store.url)
    assert {model.name for model in result.models if model.pictures} == set(scored)
    assert (len(result.models), "resnet34.a1_in1k" in scored) == (9, False)
    assert {result.best.name, "mobilenetv3_small_100.lamb_in1k"} <= set(scored)
    assert "resnet34.a1_in1k (not run)" in [row[0] for row in wording.table(result)[1]]
    assert result.likely_better
    for options in ({"all_pictures": True}, {"method": "metarank"}):
        assert all(model.pictures for model in recommend(shapes, store=store.url, **options).models)


def test_of_hundreds_of_candidates_the_most_promising_few_are_run(shapes, store, scored):
    specs = resolve_models("vit_*")
    result = recommend(shapes, specs, store=store.url)
    strangers = [prior(spec).mean for name in scored for spec in specs if spec.name == name not in default_zoo()]
    assert len(result.models) == len(specs) > 200
    assert 4 <= len(strangers) <= 12
    assert strangers[0] == max(prior(spec).mean for spec in specs) and strangers == sorted(strangers, reverse=True)
    assert result.best.name in scored


def test_no_order_rests_on_a_test_split(shapes, tiny_zoo, store, monkeypatch):
    def order(*results):
        known = {spec.identity: result for spec, result in zip(resolve_models(tiny_zoo), results, strict=False)}
        monkeypatch.setattr(ranked, "known_results", lambda *_: (None, known))
        for path in store.list("cache/answers"):
            store.delete(path)
        return [model.name for model in recommend(shapes, tiny_zoo, store=store.url).models]

    assert order(Known(50, 90), Known(99, 80)) == ["mobilenet", "resnet"]
    assert order(Known(99, 80), Known(50, 90)) == ["resnet", "mobilenet"]
    assert order(Known(99, None), Known(50, None)) == order(Known(50, None), Known(99, None)) == order()


def test_nothing_is_stored_under_a_view_that_was_only_assumed(tmp_path, store, monkeypatch):
    data = write_shapes(tmp_path / "data", train=4, test=0)
    for file in data.rglob("*.png"):
        Image.open(file).resize((96, 48)).save(file)
    spec = from_module(nn.Conv2d(3, 4, 3), mean=(0, 0, 0), std=(1, 1, 1), size=16)
    call = Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, *rest: call(self, *rest) if self.spec.module else 1 / 0)
    with open_dataset(data) as dataset:
        scorer = Scorer(store, dataset, ExtractorPool("auto"))
        assert scorer.view == "whole"
        with pytest.raises(ZeroDivisionError):
            scorer.record("key", spec, ["logme"])
