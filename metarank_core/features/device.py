"""Where networks run, and in which precision."""

import torch

from metarank_core.settings import Precision


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """`auto` takes bfloat16 only where the hardware has it, since emulating it is slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
