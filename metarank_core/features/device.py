"""Where networks run, and in which precision."""

import torch
from torch import nn

from metarank_core.settings import Precision

# Above this many pixels a side, whole attention matrices take too much memory.
LARGEST_PLAIN_ATTENTION = 256


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """`auto` takes bfloat16 only where the hardware has it, since emulating it is slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def is_mobile(network: nn.Module) -> bool:
    """Whether it has depthwise convolutions and batch norm, as MobileNet and EfficientNet do.

    In bfloat16 such networks give less faithful features, and on a CPU they also train more slowly.
    """
    layers = list(network.modules())
    depthwise = any(isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 for layer in layers)
    return depthwise and any(isinstance(layer, nn.BatchNorm2d) for layer in layers)


def prefer_plain_attention(network: nn.Module, size: int, device: torch.device) -> None:
    """For bfloat16 on a CPU, where two matrix products are faster than torch's fused attention."""
    if device.type == "cpu" and size <= LARGEST_PLAIN_ATTENTION:
        for layer in network.modules():
            if hasattr(layer, "fused_attn"):
                layer.fused_attn = False  # type: ignore[assignment]
