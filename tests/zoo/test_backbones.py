"""One suite of checks over every back end."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from metarank_core.finetune.trainer import training_layout
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.resolve import default_zoo, resolve_models
from tests.zoo.kinds import KINDS, saved

CLASSES = ["a", "b", "c"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=[pytest.mark.slow] * ("deep" in kind or "Transformers" in kind)) for kind in KINDS
    ],
)
def spec(request, tmp_path_factory):
    torch.manual_seed(0)
    return KINDS[request.param](tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pixels():
    noise = torch.randn(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return functional.interpolate(noise, 64) + torch.eye(3)[..., None, None] * 2


@torch.no_grad()
def test_one_pass_gives_features_logits_and_several_depths(spec, pixels, request):
    backbone = load_backbone(spec)
    features, logits, depths = backbone.embed(pixels, depths=True)
    assert features.ndim == 2 and len(features) == 3
    assert 2 <= len(depths) <= min(5, len(backbone.stages()))
    assert all(depth.shape[:2] == (3, 4) and depth.ndim == 3 for depth in depths)
    assert (logits is None) == ("without a head" in request.node.name)
    assert logits is None or torch.equal(logits, backbone.logits(pixels))
    assert backbone.embed(pixels).depths == ()


def test_threads_each_get_their_own_pictures(spec, pixels):
    backbone = load_backbone(spec)
    backbone.network.requires_grad_(False)
    together = backbone.embed(pixels, depths=True)
    with ThreadPoolExecutor(3) as threads:
        apart = list(threads.map(lambda one: backbone.embed(one, depths=True), pixels.split(1)))
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(torch.cat([each.features for each in apart]), together.features, **close)
    torch.testing.assert_close(torch.cat([each.depths[-1] for each in apart]), together.depths[-1], **close)


@torch.no_grad()
def test_a_new_head_is_zero_and_takes_the_features(spec, pixels):
    backbone = load_backbone(spec)
    before = backbone.embed(pixels).features
    head = backbone.new_head(3)
    assert not backbone.logits(pixels).any()
    head.weight.normal_()
    features, logits, _ = backbone.embed(pixels)
    torch.testing.assert_close(features, before, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(logits, features @ head.weight.flatten(1).T, atol=1e-4, rtol=1e-4)


def test_it_learns_and_what_it_saves_predicts_alike(spec, pixels, tmp_path):
    backbone, untouched = load_backbone(spec), load_backbone(spec).network.state_dict()
    backbone.new_head(3)
    network = backbone.network.to(memory_format=training_layout(backbone.network, pixels.device)).train()
    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    for _ in range(4):
        optimiser.zero_grad()
        loss = functional.cross_entropy(backbone.logits(pixels), torch.arange(3))
        loss.backward()
        optimiser.step()
    assert loss < 1.098
    name, first = next(iter(network.named_parameters()))
    assert not torch.equal(first, untouched[name])
    torch.testing.assert_close(load_backbone(spec).network.state_dict(), untouched)

    network.eval()
    backbone.save(tmp_path, CLASSES, spec.preprocessing)
    (tmp_path / "usual").touch()
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}) == 1
    torch.testing.assert_close(reloaded(spec, tmp_path)(pixels), backbone.logits(pixels), atol=1e-4, rtol=1e-4)


def reloaded(spec, folder):
    if spec.config:
        model = transformers.AutoModelForImageClassification.from_pretrained(folder)
        assert list(model.config.id2label.values()) == CLASSES
        return lambda pixels: model(pixel_values=pixels).logits
    if spec.architecture != "custom":
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    backbone = load_backbone(spec)
    backbone.new_head(3)
    backbone.network.load_state_dict(load_file(folder / "model.safetensors"))
    return backbone.network


@pytest.mark.parametrize(
    "make",
    [
        lambda _: default_zoo()["vit_tiny_patch16_224.augreg_in21k_ft_in1k"].seeing("whole", 64),
        pytest.param(
            lambda _: default_zoo()["vit_small_patch14_dinov2.lvd142m"].seeing("crop", 70), marks=pytest.mark.slow
        ),
        pytest.param(lambda folder: saved("dinov2", folder), marks=pytest.mark.slow),
    ],
)
def test_a_saved_folder_is_a_candidate_with_its_head(make, pixels, tmp_path):
    spec = make(tmp_path / "source")
    pixels = functional.interpolate(pixels, spec.preprocessing.size)
    backbone = load_backbone(spec)
    nn.init.normal_(backbone.new_head(3).weight)
    backbone.save(tmp_path, CLASSES, spec.preprocessing)
    (again,) = resolve_models([tmp_path])
    assert again.preprocessing == spec.preprocessing
    torch.testing.assert_close(load_backbone(again).logits(pixels), backbone.logits(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
@torch.no_grad()
def test_features_and_depths_are_those_that_timm_gives(name, pixels):
    backbone = load_backbone(default_zoo()[name].seeing("whole", 64))
    network, (features, _, depths) = backbone.network, backbone.embed(pixels, depths=True)
    assert torch.equal(features, network.forward_head(network.forward_features(pixels), pre_logits=True))
    maps = network.forward_intermediates(pixels, intermediates_only=True)[-1].permute(0, 2, 3, 1)
    maps = functional.layer_norm(maps, maps.shape[-1:]) if "vit" in name else maps
    torch.testing.assert_close(depths[-1].mean(1), maps.mean((1, 2)), atol=1e-4, rtol=1e-4)
