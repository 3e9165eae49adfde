import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn

from metarank_core import extract_features, from_module
from metarank_core.features import linear
from metarank_core.features.extractor import Extractor
from metarank_core.features.pixels import centre_crop
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.spec import Preprocessing
from tests.support import write_shapes

PHOTOS = [Image.fromarray(pixels) for pixels in load_sample_images().images]


def timm_features(name, images):
    """The usual way: timm's own transform, in float32."""
    network = timm.create_model(name, pretrained=True, **({"img_size": 224} if "dinov2" in name else {})).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | {"input_size": 224})
    with torch.no_grad():
        maps = network.forward_features(torch.stack([transform(image) for image in images]))
        return network.forward_head(maps, pre_logits=True), network.forward_head(maps)


@pytest.mark.parametrize("name", default_zoo())
def test_features_and_logits_are_timms(name):
    images = [*PHOTOS, PHOTOS[0].resize((32, 48)), PHOTOS[1].convert("L").convert("RGB"), PHOTOS[1].rotate(90)]
    outputs = Extractor(default_zoo()[name], int8=False)(images)
    features, logits = timm_features(name, images)
    assert torch.cosine_similarity(torch.tensor(outputs.features), features).min() > 0.99
    if "dinov2" in name:
        assert outputs.logits is None
    else:
        assert torch.cosine_similarity(torch.tensor(outputs.logits), logits).min() > 0.99


def test_tiny_and_huge_pictures_follow_the_models_own_configuration(tmp_path):
    name = "mobilenetv3_small_100.lamb_in1k"
    for label, photo in enumerate(PHOTOS):
        (tmp_path / str(label)).mkdir()
        for size in ((32, 32), (4000, 3000)):
            photo.resize(size).save(tmp_path / str(label) / f"{size[0]}.jpg", quality=95)
    extracted = extract_features(tmp_path, name)
    expected, _ = timm_features(name, [Image.open(tmp_path / path) for path in extracted.paths])
    # MobileNetV3's `num_features` is 576, but its last linear layer takes 1,024.
    assert extracted.features[name].shape == (4, 1024)
    assert torch.cosine_similarity(torch.tensor(extracted.features[name]), expected).min() > 0.99


@given(st.integers(20, 500), st.integers(20, 500), st.sampled_from([0.875, 0.95, 1.0]), st.booleans())
def test_the_crop_is_timms(width, height, crop, squash):
    image = PHOTOS[0].resize((width, height))
    view = Preprocessing(size=64, crop=crop, squash=squash, interpolation="bicubic", mean=(), std=())
    transform = timm.data.create_transform(
        64, crop_pct=crop, crop_mode="squash" if squash else "center", interpolation="bicubic", normalize=False
    )
    expected = np.asarray(transform(image)).transpose(1, 2, 0)
    assert np.abs(centre_crop(image, view).astype(int) - expected).max() <= 2


def test_a_norm_is_not_folded_where_that_would_change_the_features():
    class Shortcut(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
            self.norm.running_mean.fill_(5)

        def forward(self, pixels):
            shared = self.convolution(pixels)
            return torch.cat([self.norm(shared), shared], 1)

    # One small block among several, since a norm that is itself a stage is never folded.
    module = nn.Sequential(Shortcut(), nn.Conv2d(16, 64, 3, bias=False), nn.Conv2d(64, 64, 1, bias=False)).eval()
    spec = from_module(module, mean=(0, 0, 0), std=(1, 1, 1), size=32)
    pixels = torch.tensor(centre_crop(PHOTOS[0], spec.preprocessing)).permute(2, 0, 1)[None] / 255
    features = Extractor(spec, "float32")(PHOTOS).features
    np.testing.assert_allclose(features[:1], module(pixels).mean((2, 3)).detach(), atol=1e-4)


def test_rows_are_the_readable_training_pictures_in_path_order(tmp_path, tiny_zoo):
    data = write_shapes(tmp_path / "data", train=4)
    (data / "train/square/001.png").write_bytes(b"")
    threads = torch.get_num_threads()
    extracted = extract_features(data, tiny_zoo)
    assert extracted.paths == sorted(extracted.paths)
    assert [extracted.classes[label] for label in extracted.labels] == ["disc"] * 4 + ["square"] * 3 + ["stripes"] * 4
    assert [skipped.path for skipped in extracted.skipped] == ["train/square/001.png"]
    assert {name: array.shape for name, array in extracted.features.items()} == {
        "mobilenet": (11, 1024),
        "resnet": (11, 512),
    }
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(not linear.has_fast_int8(), reason="int8 is for x86 CPUs without AMX")
def test_int8_features_agree_and_do_not_depend_on_the_other_images():
    spec = default_zoo()["vit_small_patch14_dinov2.lvd142m"].seeing("whole", 128)
    extractor = Extractor(spec, device="cpu")
    together = extractor([*PHOTOS, Image.new("RGB", (50, 50), "white")]).features
    exact = Extractor(spec, "float32", "cpu")(PHOTOS).features
    assert extractor.load().int8
    assert 0.985 < torch.cosine_similarity(torch.tensor(together[:2]), torch.tensor(exact)).min() < 0.99999
    np.testing.assert_allclose(extractor(PHOTOS[:1]).features, together[:1], atol=1e-4)


@pytest.mark.skipif(not linear.has_fast_int8(), reason="int8 is for x86 CPUs without AMX")
def test_a_model_that_int8_would_ruin_does_without():
    network = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True, img_size=64)
    # The same function, but one channel is now so large that rounding loses the others.
    for block in network.blocks:
        block.norm2.weight.data[0] *= 1e4
        block.norm2.bias.data[0] *= 1e4
        block.mlp.fc1.weight.data[:, 0] /= 1e4
    assert not Extractor(from_module(network, size=64), device="cpu").load().int8


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_float32_through_onednn_is_the_same(monkeypatch):
    spec = default_zoo()["vit_tiny_patch16_224.augreg_in21k_ft_in1k"].seeing("whole", 64)
    found = []
    for is_slow in (False, True):
        monkeypatch.setattr(linear, "has_slow_float32", lambda is_slow=is_slow: is_slow)
        extractor = Extractor(spec, "float32", "cpu")
        found.append(extractor(PHOTOS).features)
        assert ("forward" in vars(extractor.load().backbone.network.blocks[0].mlp.fc1)) == is_slow
    np.testing.assert_allclose(*found, atol=1e-3)
