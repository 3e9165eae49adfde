"""What a model gave before it was saved, it gives after loading: every back end, every kind, every way in."""

import json
from itertools import product

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from metarank_core import InputError, from_module, load
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.metrics.arrays import softmax
from metarank_core.model.export import export_onnx
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.resolve import resolve_models
from tests.model.parts import save_model
from tests.support import write_shapes
from tests.zoo.kinds import KINDS, saved, tiny_timm

PATH = "test/disc/000.png"


def timm_folder(folder, **arguments):
    network = timm.create_model("test_resnet", **arguments)
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    assert arguments.items() <= config["model_args"].items()
    return resolve_models([folder])[0].seeing("whole", 64)


def grey_checkpoint(folder):
    torch.save(timm.create_model("test_resnet", in_chans=1).state_dict(), folder / "grey.pt")
    return resolve_models(f"test_resnet={folder / 'grey.pt'}")[0].seeing("whole", 64)


def edited_timm(_):
    network = timm.create_model("test_resnet")
    network.act1 = nn.Tanh()
    return from_module(network, size=64)


def plain_grey(_):
    module = nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2))
    return from_module(module, size=64, mean=(0.5,), std=(0.2,))


MODELS = KINDS | {
    "timm with max pooling": lambda _: tiny_timm("test_resnet", global_pool="max"),
    "timm with the mean token": lambda _: tiny_timm("test_vit", img_size=64, global_pool="avg", fc_norm=False),
    "timm with an activation's class": lambda _: tiny_timm("test_resnet", act_layer=nn.SiLU),
    "timm folder with an activation": lambda folder: timm_folder(folder, act_layer="silu"),
    "timm that was edited": edited_timm,
    "timm in grey": lambda _: tiny_timm("test_resnet", in_chans=1),
    "timm checkpoint in grey": grey_checkpoint,
    "plain in grey": plain_grey,
    "Transformers in grey": lambda folder: saved("grey", folder),
    "Transformers DINOv2 with registers": lambda folder: saved("registers", folder),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data"), train=4, test=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *product(MODELS, ["frozen", "finetuned"]),
        ("timm checkpoint in grey", "blend"),
        ("Transformers in grey", "blend"),
    ],
)
def test_outputs_before_saving_equal_those_after_loading(name, kind, data, tmp_path):
    torch.manual_seed(0)
    spec = MODELS[name](tmp_path)
    output = tmp_path / "seed=1" / "model.pt"
    before = save_model(spec, kind, data, output, [PATH])
    assert np.ptp(before) > 0
    needs_module = name.startswith("plain") or "edited" in name
    model = load(output, module=spec.module if needs_module else None, precision="float32")
    assert model.record.needs_module == needs_module

    file = data / PATH
    in_memory = [Image.open(file), Image.open(file).copy(), file.read_bytes(), np.asarray(Image.open(file))]
    np.testing.assert_allclose(model.logits(in_memory), before.repeat(4, axis=0), atol=2e-3, rtol=2e-3)
    found = model.predict([file, *in_memory])
    assert [each.label for each in found] == [model.classes[before.argmax()]] * 5
    assert [each.confidence for each in found] == pytest.approx([softmax(before).max()] * 5, abs=2e-3)


def test_the_arguments_of_a_timm_model_are_part_of_its_key_and_are_used(tmp_path):
    def seeded(make, *arguments, **options):
        torch.manual_seed(0)
        return make(*arguments, **options)

    pools = [seeded(tiny_timm, "test_vit", img_size=64, global_pool=pool, fc_norm=False) for pool in ("token", "avg")]
    folders = [seeded(timm_folder, tmp_path / name, act_layer=name) for name in ("relu", "silu")]
    assert len({spec.key for spec in pools + folders}) == len({spec.identity for spec in pools + folders}) == 4
    assert isinstance(load_backbone(folders[1]).network.act1, nn.SiLU)


def test_a_grey_model_sees_what_pillow_calls_grey(data):
    preprocessing = tiny_timm("test_resnet", in_chans=1).preprocessing
    crops = stack_crops([Image.open(data / PATH)], preprocessing)
    grey = np.asarray(Image.fromarray(crops[0].permute(1, 2, 0).numpy()).convert("L")) / 255
    expected = (grey - preprocessing.mean[0]) / preprocessing.std[0]
    np.testing.assert_allclose(Normalise(preprocessing)(crops)[0, 0], expected, atol=0.02)
    with pytest.raises(InputError, match="4 input channels"):
        tiny_timm("test_resnet", in_chans=4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["frozen", "finetuned"])
@pytest.mark.parametrize("name", ["Transformers DINOv2 with registers", "timm in grey"])
def test_an_export_gives_the_same_outputs(name, kind, data, tmp_path):
    before = save_model(MODELS[name](tmp_path), kind, data, tmp_path / "model", [PATH])
    model = load(tmp_path / "model")
    images = [Image.open(data / PATH).convert("RGB")] * 3
    export_onnx(model, images, tmp_path / "model.onnx")
    pixels = Normalise(model.spec.preprocessing)(stack_crops(images[:1], model.spec.preprocessing)).contiguous()
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(logits, before, atol=5e-3)
