from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from metarank_core import InputError, extract_features, from_module
from metarank_core.zoo.loading import load_network
from metarank_core.zoo.resolve import resolve_models

NAME = "mobilenetv3_small_100.lamb_in1k"


@pytest.fixture(scope="module")
def weights():
    return timm.create_model(NAME, pretrained=True).state_dict()


def loaded(path, architecture=NAME):
    return load_network(resolve_models(f"{architecture}={path}")[0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {f"module.{key}": value for key, value in weights.items()},
        lambda weights: {"model": {f"_orig_mod.module.{key}": value for key, value in weights.items()}},
        lambda weights: {"epoch": 3, "state_dict": {f"backbone.{key}": value for key, value in weights.items()}},
    ],
)
def test_prefixes_and_nesting_give_the_plain_weights(weights, tmp_path, wrap):
    torch.save(wrap(weights), tmp_path / "best.pt")
    torch.testing.assert_close(loaded(tmp_path / "best.pt").state_dict(), weights, rtol=0, atol=0)


def test_a_checkpoint_gives_the_features_of_its_weights(weights, tmp_path, shapes):
    save_file(weights, tmp_path / "mine.safetensors")
    features = extract_features(shapes, [NAME, f"{NAME}={tmp_path / 'mine.safetensors'}"]).features
    np.testing.assert_array_equal(features["mine"], features[NAME])


@pytest.mark.parametrize("classes", [0, 7])
def test_a_checkpoint_may_have_another_head_or_none(weights, tmp_path, classes):
    head = {"classifier.weight": torch.ones(classes, 1024), "classifier.bias": torch.ones(classes)} if classes else {}
    torch.save({key: value for key, value in weights.items() if "classifier" not in key} | head, tmp_path / "best.pt")
    network = loaded(tmp_path / "best.pt")
    assert network.num_classes == classes
    assert torch.equal(network.conv_stem.weight, weights["conv_stem.weight"])
    assert not classes or torch.equal(network.classifier.weight, head["classifier.weight"])


def test_a_transformer_that_was_trained_at_another_size_loads(tmp_path):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    small = timm.create_model(name, pretrained=True, img_size=64)
    torch.save(small.state_dict(), tmp_path / "best.pt")
    network = loaded(tmp_path / "best.pt", name)
    assert network.pos_embed.shape[1] == 197
    assert torch.equal(network.blocks[3].mlp.fc1.weight, small.blocks[3].mlp.fc1.weight)


def test_a_missing_backbone_tensor_is_refused(weights, tmp_path):
    torch.save({key: value for key, value in weights.items() if key != "bn1.weight"}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"lacks 1 of the architecture's \d+ backbone tensors, such as bn1.weight"):
        loaded(tmp_path / "best.pt")


def test_another_architectures_weights_are_refused(weights, tmp_path):
    torch.save(weights, tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"lacks \d+ of.*conv1.weight.*It holds \d+, such as conv_stem.weight"):
        loaded(tmp_path / "best.pt", "resnet18")
    with pytest.raises(InputError, match="another shape"):
        loaded(tmp_path / "best.pt", "mobilenetv3_small_075")


def test_a_deeper_architectures_weights_are_refused(tmp_path):
    torch.save(timm.create_model("resnet34").state_dict(), tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"no place for.*layer1.2"):
        loaded(tmp_path / "best.pt", "resnet18")


def test_what_training_scripts_keep_beside_the_weights_is_skipped(weights, tmp_path):
    beside = {"args": Namespace(output=Path("runs"), lr=np.float32(0.1)), "metric": np.float64(91), "curve": np.ones(3)}
    torch.save({"state_dict": weights, **beside}, tmp_path / "best.pth.tar")
    torch.testing.assert_close(loaded(tmp_path / "best.pth.tar").state_dict(), weights, rtol=0, atol=0)


def test_the_format_that_torch_no_longer_reads_safely_is_named(weights, tmp_path):
    torch.save(weights, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before torch 1\.6"):
        loaded(tmp_path / "old.pth")


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema"])
def test_averaged_weights_are_taken_as_timm_takes_them_and_that_is_said(weights, tmp_path, key):
    averaged = weights | {"bn1.bias": weights["bn1.bias"] + 1}
    torch.save({"state_dict": weights, key: averaged}, tmp_path / "best.pt")
    (spec,) = resolve_models(f"{NAME}={tmp_path / 'best.pt'}")
    torch.testing.assert_close(load_network(spec).state_dict(), timm.models.load_state_dict(str(tmp_path / "best.pt")))
    assert "averaged" in spec.notes[0]
    # A stored spec from before averages were read stays what it was, under its own key.
    earlier = spec.model_copy(update={"averaged": False})
    assert earlier.key != spec.key
    assert torch.equal(load_network(earlier).bn1.bias, weights["bn1.bias"])


@pytest.mark.parametrize("extra", ["reg_token", "register_tokens", "blocks.0.ls1.gamma", "norm_pre.weight"])
def test_a_tensor_that_the_architecture_would_drop_is_refused(tmp_path, extra):
    torch.save(timm.create_model("test_vit").state_dict() | {extra: torch.ones(64)}, tmp_path / "best.pt")
    with pytest.raises(InputError, match=rf"no place for.*{extra}"):
        loaded(tmp_path / "best.pt", "test_vit")


@pytest.mark.slow
def test_the_layout_of_dinov2s_authors_loads_only_with_its_registers(tmp_path):
    original = timm.create_model("vit_small_patch14_dinov2").state_dict()
    original |= {"register_tokens": torch.randn(1, 4, 384), "mask_token": torch.zeros(1, 384)}
    torch.save(original, tmp_path / "dino.pth")
    network = loaded(tmp_path / "dino.pth", "vit_small_patch14_reg4_dinov2")
    assert torch.equal(network.reg_token, original["register_tokens"])
    with pytest.raises(InputError, match="register_tokens"):
        loaded(tmp_path / "dino.pth", "vit_small_patch14_dinov2")


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Touches()}, tmp_path / "best.pt")
    with pytest.raises(InputError, match="could run code"):
        loaded(tmp_path / "best.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version 1\noid sha256:0\n", b"PK\x03\x04cut"])
def test_a_broken_file_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        loaded(tmp_path / name)


def test_changed_weights_are_another_model(weights, tmp_path):
    specs = []
    for shift in (0, 1):
        torch.save(weights | {"bn1.bias": weights["bn1.bias"] + shift}, tmp_path / "best.pt")
        specs += resolve_models(f"{NAME}={tmp_path / 'best.pt'}")
    assert specs[0].key != specs[1].key
    assert specs[0].identity != specs[1].identity


def test_a_timm_module_is_used_as_it_is_and_left_unchanged(weights, shapes):
    module = timm.create_model(NAME, pretrained=True).train()
    features = extract_features(shapes, {"mine": module, "published": NAME}).features
    np.testing.assert_array_equal(features["mine"], features["published"])
    assert module.training
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)


def test_any_other_module_gives_the_input_of_its_last_linear_layer(shapes):
    module = nn.Sequential(nn.Conv2d(3, 6, 5, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))
    with pytest.raises(InputError, match="from_module"):
        extract_features(shapes, [module])
    spec = from_module(module, "plain", mean=(0.5, 0.5, 0.5), std=(0.2, 0.2, 0.2), size=32)
    extracted = extract_features(shapes, [spec], precision="float32")
    logits = module[-1](torch.from_numpy(extracted.features["plain"])).detach()
    np.testing.assert_allclose(extracted.logits["plain"], logits, atol=1e-5)
