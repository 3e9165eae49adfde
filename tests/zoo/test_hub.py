import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save

from metarank_core import InputError
from metarank_core.ranking.request import Limits
from metarank_core.zoo import resolve
from metarank_core.zoo.catalogue import download_bytes
from metarank_core.zoo.hub import ModelUnavailable, weights_revision
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.resolve import resolve_models
from tests.zoo.support import tiny_transformer

NAME = "test_resnet.r160_in1k"


def random_weights(name=NAME):
    return {"model.safetensors": save(timm.create_model(name).state_dict())}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_weights_on_disk_need_no_request_and_new_ones_have_a_new_revision(hub):
    hub.repositories[f"timm/{NAME}"] = first = random_weights()
    (spec,) = resolve_models(NAME)
    assert download_bytes(spec) == pytest.approx(len(first["model.safetensors"]), rel=0.05)
    revision = weights_revision(spec)
    assert {method for method, *_ in hub.requests} == {"HEAD"}
    load_backbone(spec)

    hub.requests.clear()
    hub.repositories[f"timm/{NAME}"] = random_weights()
    before = load_backbone(spec).network.fc.weight
    assert (weights_revision(spec), download_bytes(spec), hub.requests) == (revision, 0, [])
    # Any other program that shares the cache can bring the new weights.
    hf_hub_download(f"timm/{NAME}", "model.safetensors")
    assert weights_revision(spec) != revision
    assert not torch.equal(load_backbone(spec).network.fc.weight, before)


@pytest.mark.parametrize(
    ("refusal", "cause", "temporary"),
    [
        ((401, "GatedRepo"), "is gated. Accept its terms", False),
        ((403, ""), "HTTP 403", False),
        ((404, "RepoNotFound"), "does not exist", False),
        ((429, ""), "too many requests", True),
        ((503, ""), "HTTP 503", True),
    ],
)
def test_a_refusal_gives_its_cause_after_one_request(hub, refusal, cause, temporary):
    hub.repositories[f"timm/{NAME}"] = refusal
    with pytest.raises(ModelUnavailable, match=cause) as raised:
        load_backbone(resolve_models(NAME)[0])
    assert pickle.loads(pickle.dumps(raised.value)).temporary is temporary
    assert len(hub.requests) == 1


def test_a_hub_that_is_down_is_a_temporary_cause(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelUnavailable, match="could not be downloaded") as raised:
        load_backbone(resolve_models(NAME)[0])
    assert raised.value.temporary


def test_a_withheld_repository_does_not_stop_the_others_but_a_wrong_name_does(hub):
    hub.repositories["lab/secret"] = (401, "GatedRepo")
    _, withheld = resolve_models("resnet18,lab/secret")
    for use in (
        lambda: load_backbone(withheld),
        lambda: weights_revision(withheld),
        lambda: resolve_models("lab/secret"),
    ):
        with pytest.raises(ModelUnavailable, match="lab/secret is gated"):
            use()
    with pytest.raises(InputError, match="lab/secert does not exist"):
        resolve_models("resnet18,lab/secert")


def test_the_shortlist_downloads_only_what_is_run_and_offline_has_only_that(hub, monkeypatch):
    limits = Limits(max_parameters=2e6)
    best, *others = resolve_models("auto", limits)
    assert others and not hub.requests
    hub.repositories[f"timm/{best.name}"] = random_weights(best.name)
    load_backbone(best)
    assert {repository for _, repository, _ in hub.requests} == {f"timm/{best.name}"}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_models("auto", limits) == [best]
    with pytest.raises(ModelUnavailable, match="HF_HUB_OFFLINE"):
        load_backbone(others[0])
    shutil.rmtree(constants.HF_HUB_CACHE)
    with pytest.raises(InputError, match="on disk"):
        resolve_models("auto", limits)


def test_without_the_extra_the_message_says_what_to_install(hub, monkeypatch):
    hub.repositories["lab/vit"] = {"config.json": b'{"model_type": "vit"}'}
    monkeypatch.setattr(resolve, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="extra `hub`: pip install transformers"):
        resolve_models("lab/vit")


@pytest.mark.slow
def test_a_transformers_repository_is_described_without_its_weights_and_then_works_offline(hub, tmp_path, monkeypatch):
    card = {"README.md": b"---\nlicense: mit\n---\nlicense: other"}
    hub.repositories["lab/clip"] = files_of(tiny_transformer("clip", tmp_path / "clip")) | card
    (spec,) = resolve_models("lab/clip")
    assert (spec.name, spec.licence, spec.pretraining, spec.preprocessing.size) == ("lab/clip", "mit", "image-text", 64)
    assert download_bytes(spec) > 0
    load_backbone(spec)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_models("lab/clip") == [spec]
    assert load_backbone(spec).embed(torch.zeros(1, 3, 64, 64)).features.shape == (1, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"num_hidden_layers": 4}, "random weights are never ranked"),
        ("config.json", {"intermediate_size": 8}, "random weights are never ranked"),
        ("config.json", {"model_type": "bert"}, "cannot be used as an image classifier"),
        ("preprocessor_config.json", {"do_rescale": False}, "does more than resize"),
    ],
)
def test_a_transformers_model_that_would_give_wrong_features_is_refused(tmp_path, file, changes, cause):
    path = tiny_transformer("vit", tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=cause):
        resolve_models([tmp_path])


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_gives_the_same_features_in_both_libraries():
    specs = resolve_models("facebook/dinov2-small,vit_small_patch14_dinov2")
    noise = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(noise, 224, mode="bicubic")
    theirs, timms = (load_backbone(spec).embed(pixels, depths=True) for spec in specs)
    for one, other in zip((theirs.features, *theirs.depths), (timms.features, *timms.depths), strict=True):
        assert torch.cosine_similarity(one.flatten(1), other.flatten(1)).min() > 0.99
    assert torch.cosine_similarity(*theirs.features, dim=0) < 0.99


@pytest.mark.slow
def test_a_transformers_model_that_was_cached_without_its_card_works_offline(hub, tmp_path, monkeypatch):
    files = files_of(tiny_transformer("vit", tmp_path / "vit"))
    hub.repositories["lab/vit"] = files | {"README.md": b"A card."}
    for name in files:
        hf_hub_download("lab/vit", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (spec,) = resolve_models("lab/vit")
    assert load_backbone(spec).embed(torch.zeros(1, 3, 64, 64)).features.shape == (1, 16)


def test_a_timeout_of_many_years_does_not_stop_a_download(hub, tmp_path):
    hub.repositories["lab/model"] = {"config.json": b"{}"}
    program = f"""
from metarank_core.zoo import hub
assert hub.constants.ENDPOINT == {hub.url!r}
hub.download("lab/model", ["config.json"])
"""
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "2000000000"}
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, check=True
    )
    assert ("GET", "lab/model", "config.json") in hub.requests
