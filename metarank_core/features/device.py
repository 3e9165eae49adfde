"""Where networks run, and in which precision."""

import os
import re
from functools import cache
from pathlib import Path

import torch
from torch import nn

from metarank_core.errors import InputError, cause_of
from metarank_core.settings import Precision

# Above this many pixels a side, whole attention matrices take too much memory.
LARGEST_PLAIN_ATTENTION = 256
NOMINAL_SPEEDS = {"core": 50, "core with bfloat16": 125, "mps": 500, "cuda": 5000}
MOST_USEFUL_CORES = 8
REMEDIES = {
    "cuda": "Install the build of torch that suits the card and its driver: CUDA 13 builds need driver 580 or later "
    "and a card newer than the V100, and CUDA 12.6 builds serve older ones. In a container, put the driver's "
    "libraries on LD_LIBRARY_PATH.",
    "mps": "That needs Apple silicon and a recent macOS. Set `device` to cpu to do without.",
}


@cache
def working_device(name: str = "auto") -> torch.device:
    """The named device, or the best one here. Only running a kernel proves that it works."""
    if name == "auto":
        return next(torch.device(each) for each in (*_present(), "cpu") if not _fault(each))
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"The device is auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if fault := _fault(name):
        raise InputError(fault)
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return {"mps": "Apple's GPU", "cpu": "the CPU"}[device.type]


def device_problems() -> list[str]:
    """Accelerators that this machine has and torch cannot use, each with a remedy."""
    has_card = any(Path("/dev").glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return list(filter(None, map(_fault, dict.fromkeys([*_present(), *(["cuda"] if has_card else [])]))))


def nominal_speed(device: torch.device) -> float:
    """The billions of multiply-adds a second that a device of its kind reaches in inference."""
    if device.type != "cpu":
        return NOMINAL_SPEEDS[device.type]
    per_core = NOMINAL_SPEEDS["core with bfloat16" if uses_bfloat16("auto", device) else "core"]
    return per_core * min(os.process_cpu_count() or 1, MOST_USEFUL_CORES)


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """`auto` takes bfloat16 only where the hardware has it, since emulating it is slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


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


def _present() -> list[str]:
    return [name for name, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)) if backend.is_available()]


def _fault(name: str) -> str | None:
    try:
        ones = torch.ones(1, 1, 3, 3, device=name)
        nn.functional.conv2d(ones, ones).item()
    except Exception as error:  # torch asserts where it was built without the device
        return f"torch cannot run on {name} ({cause_of(error)}). {REMEDIES.get(name.partition(':')[0], '')}"
    return None
