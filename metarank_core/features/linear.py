"""Faster linear layers for inference on an x86 CPU, through oneDNN: in 8-bit integers, or in float32."""

from functools import cache, partial

import torch
from torch import nn

from metarank_core.zoo.backbone import Backbone

# Adding this to a float32 rounds it, and leaves the integer plus 128 in its lowest byte.
ROUNDING = 1.5 * 2**23 + 128
# A narrower layer spends more on rounding its input than it saves.
MIN_WIDTH = 128


@cache
def has_fast_int8() -> bool:
    """With AMX, bfloat16 is about as fast, and more exact."""
    return _has_onednn_for("AVX") and not torch.cpu._is_amx_tile_supported()


def has_slow_float32() -> bool:
    """torch's own matrix product leaves AVX-512 unused on AMD's CPUs."""
    return _has_onednn_for("AVX512")


def wide_layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.modules() if type(layer) is nn.Linear and min(layer.weight.shape) >= MIN_WIDTH]


def quantisable_layers(backbone: Backbone) -> list[nn.Linear]:
    """The wide linear layers of the stages. The first stage is spared, since rounding costs the most there."""
    order = {layer: place for place, layer in enumerate(backbone.network.modules())}
    stages = backbone.stages()
    if len(stages) < 2:
        return []
    first, last = (max(order[layer] for layer in stage.modules()) for stage in (stages[0], stages[-1]))
    return [layer for layer in wide_layers(backbone.network) if first < order[layer] <= last]


def use_onednn(layer: nn.Linear) -> None:
    """In place, and still in float32."""
    options = {"W": layer.weight, "B": layer.bias, "attr": "none", "scalars": [], "algorithm": ""}
    layer.forward = partial(torch.ops.mkldnn._linear_pointwise, **options)  # type: ignore[method-assign]


def quantise(layer: nn.Linear) -> None:
    """In place. Each token has its own scale, so no image's result depends on the others in its batch."""
    # Without VNNI, pairs of products are added in 16 bits, which weights of 8 bits would overflow.
    largest = 127 if torch.cpu._is_vnni_supported() else 63
    weight = layer.weight.detach()
    scales = weight.abs().amax(1).clamp(min=1e-12) / largest
    packed = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), None)
    zero_points = torch.zeros(len(weight), dtype=torch.long)
    bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        steps = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12).div_(127)
        rounded = (rows * steps.reciprocal()).add_(ROUNDING).view(torch.int32).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 128, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(bias, products, steps, out=products).view(*inputs.shape[:-1], -1)

    layer.forward = forward  # type: ignore[assignment,method-assign]


def _has_onednn_for(instructions: str) -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(instructions)
