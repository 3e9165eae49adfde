"""Make a network faster for inference, as far as its features stay the same."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import Image
from torch import nn

from metarank_core.features import linear
from metarank_core.features.device import is_mobile, prefer_plain_attention, uses_bfloat16
from metarank_core.features.folding import folding_batch_norms
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.settings import Precision
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.spec import Preprocessing

# The least cosine between an image's features before and after.
MIN_COSINE = 0.99
# Two regions of the Mandelbrot set. With fixed images, a model is treated alike whatever it is asked about.
CHECKED_REGIONS = ((-2.0, -1.5, 1.0, 1.5), (-0.8, 0.0, -0.6, 0.2))


class SpedUp(NamedTuple):
    backbone: Backbone
    int8: bool


def uses_int8(precision: Precision, device: torch.device) -> bool:
    return precision == "auto" and device.type == "cpu" and linear.has_fast_int8()


@torch.no_grad()
def sped_up(
    load: Callable[[], Backbone], preprocessing: Preprocessing, precision: Precision, device: torch.device, int8: bool
) -> SpedUp:
    """With its norms folded and in the fastest arithmetic that agrees, or else as it is loaded."""
    pixels = Normalise(preprocessing)(stack_crops(_checked_images(), preprocessing)).to(device)
    for wants_int8 in (True, False) if int8 and uses_int8(precision, device) else (False,):
        backbone = load()
        network = backbone.network
        with folding_batch_norms(network, spare=backbone.stages()):
            exact = backbone.embed(pixels).features
        quantised = linear.quantisable_layers(backbone) if wants_int8 else []
        is_fragile = precision == "auto" and is_mobile(network)
        with suppress(RuntimeError):  # an operation that has no form in this arithmetic
            if not quantised and uses_bfloat16(precision, device) and not is_fragile:
                _lower_to_bfloat16(network)
                prefer_plain_attention(network, preprocessing.size, device)
            elif device.type == "cpu" and linear.has_slow_float32():
                for layer in linear.wide_layers(network):
                    linear.use_onednn(layer)
            for layer in quantised:
                linear.quantise(layer)
            if torch.cosine_similarity(exact, backbone.embed(pixels).features.float()).min() >= MIN_COSINE:
                return SpedUp(backbone, bool(quantised))
    return SpedUp(load(), int8=False)


def _checked_images() -> list[Image.Image]:
    return [
        Image.merge("RGB", [Image.effect_mandelbrot((128, 128), region, steps) for steps in (20, 60, 200)])
        for region in CHECKED_REGIONS
    ]


def _lower_to_bfloat16(network: nn.Module) -> None:
    """All but the first convolution, where rounding the pixels costs the most and precision the least."""
    stem = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is not None:
        exact = {name: value.detach() for name, value in stem.state_dict().items()}
        network.bfloat16()
        stem.load_state_dict(exact, assign=True)
        stem.register_forward_hook(lambda _layer, _inputs, output: output.bfloat16())
