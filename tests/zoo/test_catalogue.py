import json
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import timm
from huggingface_hub import constants

from metarank_core import InputError
from metarank_core.ranking.request import Limits
from metarank_core.zoo import catalogue
from metarank_core.zoo.catalogue import gmacs, kin_learning_rates, prior, published
from metarank_core.zoo.entries import ZooEntry
from metarank_core.zoo.resolve import default_zoo, resolve_models
from metarank_core.zoo.shortlist import likely_better
from metarank_core.zoo.timm_backbone import describe
from scripts.build_catalogue import fit_priors
from scripts.check_families import check, smallest_models

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
SMALL_FAMILIES = [name for name in smallest_models().values() if published(name).parameters < 6e6]
same_timm = pytest.mark.skipif(timm.__version__ != catalogue.TIMM_VERSION, reason="another version of timm")


@pytest.fixture(autouse=True)
def nothing_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@same_timm
@pytest.mark.parametrize("name", random.Random(0).sample(sorted(catalogue.rows()), 8))
def test_the_catalogue_says_what_timm_says(name):
    assert published(name).model_copy(update={"learning_rates": ()}) == describe(ZooEntry(model=name))


@same_timm
@pytest.mark.parametrize("pattern", ["*", "resnet1?", "convnext_t*.fb*", "*dinov[23]", "*.a1_in1k"])
def test_wildcards_match_as_in_timm(pattern):
    assert catalogue.names_matching(pattern) == timm.list_pretrained(pattern)


def test_every_name_in_the_catalogue_can_be_asked_for():
    names = [name for name in catalogue.rows() if not catalogue.problem_of(published(name))]
    assert [spec.name for spec in resolve_models(names)] == names


def test_every_family_has_been_checked():
    assert catalogue.family_problems().keys() == smallest_models().keys()


@pytest.mark.slow
@same_timm
@pytest.mark.parametrize("name", random.Random(0).sample(SMALL_FAMILIES, 4))
def test_a_family_extracts_learns_saves_and_loads(name, tmp_path):
    check(name, tmp_path)


def test_a_family_that_failed_is_refused_by_name_and_one_that_was_not_checked_is_never_shortlisted(monkeypatch):
    checked = {"convnext": None, "resnet": "its loss does not fall"}
    monkeypatch.setattr(catalogue, "family_problems", lambda: checked)
    assert {spec.family for spec in resolve_models("auto")} == {"convnext"}
    with pytest.raises(InputError, match="family resnet, and its loss does not fall"):
        resolve_models("resnet26")
    assert {spec.family for spec in resolve_models("resnet[2v]*")} == {"resnetv2"}


@pytest.mark.parametrize(
    "limits", [Limits(), Limits(max_parameters=10e6), Limits(max_parameters=450e6, licences="mit,bsd*")]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_shortlist_is_varied_and_within_the_limits(limits, device):
    specs = resolve_models("auto", limits, device=device)
    assert len(specs) == 8
    assert not any(limits.broken_by(spec) for spec in specs)
    assert len(Counter(catalogue.series_of(spec.architecture) for spec in specs)) >= 3
    assert prior(specs[0]).mean > prior(specs[-1]).mean
    assert limits.licences or any(spec.name in default_zoo() for spec in specs)


def test_a_cpu_a_budget_and_a_latency_each_make_the_shortlist_cheaper():
    def costliest(limits=None, device="cpu", budget=None):
        return max(map(gmacs, resolve_models("auto", limits, device=device, budget=budget)))

    assert costliest(device="cuda") > costliest() > costliest(budget=30) >= costliest(budget=0.01)
    assert costliest(Limits(max_latency_ms=10)) < costliest()
    with pytest.raises(InputError, match="within the limits"):
        costliest(Limits(max_parameters=1000))


def test_weights_made_for_large_pictures_are_shortlisted_at_their_size():
    large = next(spec for spec in resolve_models("auto", device="cuda") if spec.architecture.endswith("_384"))
    (named,) = resolve_models(large.name)
    assert (large.preprocessing.size, named.preprocessing.size) == (384, 224)
    assert large.identity != named.identity
    assert prior(large).mean > prior(named).mean


def test_a_model_without_published_results_borrows_from_its_kin():
    names = [f"{series}_{size}.tag" for series in ("good", "poor") for size in ("tiny", "small", "base", "large")]
    facts = {"family": "one", "parameters": [1e6, 2e6] * 4, "gmacs": [1, 2] * 4, "size": 224, "full_size": 224}
    models, noise = pd.DataFrame(facts | {"imagenet": np.nan}, names), np.random.default_rng(0)
    results = pd.DataFrame(
        {"source": source, "dataset": task, "protocol": "linear", "timm_name": name}
        | {"value": level + 15 * name.startswith("good") + noise.normal()}
        for source, task, level in (("a", "x", 30), ("a", "y", 70), ("b", "z", 50))
        for name in names
        if "large" not in name
    )
    priors = fit_priors(models, results)
    assert priors.loc["good_large.tag", "prior"] > priors.loc["poor_base.tag", "prior"] + 1
    assert priors.loc["good_large.tag", "deviation"] > priors.loc["good_small.tag", "deviation"]


def test_better_models_are_named_only_where_there_are_some():
    nine = list(default_zoo().values())
    better = resolve_models(likely_better(nine, device="cuda"))
    assert 1 <= len(better) <= 3
    assert min(prior(spec).mean for spec in better) > max(prior(spec).mean for spec in nine)
    assert not likely_better(resolve_models("auto", device="cuda"), device="cuda")
    private = nine[0].model_copy(update={"weights": "0" * 32})
    assert prior(private) is None
    assert not likely_better([private, nine[1]])


def test_costs_follow_the_size():
    resnet = published("resnet50.a1_in1k")
    assert gmacs(resnet) == pytest.approx(4.1, rel=0.05)
    assert gmacs(resnet.seeing("whole", 96)) == pytest.approx(4.1 * (96 / 224) ** 2, rel=0.05)
    assert gmacs(published(DINOV2)) == pytest.approx(6.1, rel=0.1)


@pytest.mark.parametrize(
    ("name", "kin", "lower"),
    [
        ("resnet101", "resnet50.a1_in1k", False),
        ("mobilenetv4_conv_small", "mobilenetv3_small_100.lamb_in1k", False),
        ("convnext_base.fb_in22k", "convnext_tiny.in12k_ft_in1k", True),
        ("vit_base_patch16_siglip_224", DINOV2, True),
        ("vit_base_patch16_224.augreg_in21k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", True),
    ],
)
def test_learning_rates_come_from_kin(name, kin, lower):
    ratios = np.divide(kin_learning_rates(resolve_models(name)[0]), published(kin).learning_rates)
    assert all((ratios > 0.2) & (ratios < 0.7)) if lower else all(ratios == 1)


def test_naming_a_thousand_models_and_the_command_import_no_heavy_library():
    code = (
        "import sys; from metarank_cli.main import app; from metarank_core.zoo.resolve import resolve_models\n"
        "app(['models', 'auto', '--max-params', '30M', '--licence', 'apache*', '--json'], standalone_mode=False)\n"
        "assert len(resolve_models('[a-r]*')) > 1000\n"
        "assert not {'torch', 'timm', 'pandas'} & sys.modules.keys()"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    models = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))["models"]
    assert len(models) == 8
    assert all(each["parameters"] <= 30e6 and each["download_bytes"] > 0 for each in models)
    assert {each["licence"] for each in models} == {"apache-2.0"}
