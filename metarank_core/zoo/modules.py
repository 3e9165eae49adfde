"""Torch modules that a user already has in memory."""

import copy
import hashlib
from typing import Any

import torch
from torch import nn

from metarank_core.errors import InputError
from metarank_core.keys import KEY_LENGTH
from metarank_core.zoo.describe import spec_of
from metarank_core.zoo.spec import ModelSpec, Preprocessing

USUAL_VIEW = {"input_size": (3, 224, 224), "crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic"}


def from_module(
    module: nn.Module,
    name: str | None = None,
    *,
    mean: tuple[float, float, float] | None = None,
    std: tuple[float, float, float] | None = None,
    size: int | None = None,
) -> ModelSpec:
    """A candidate from a torch module, which is left unchanged.

    A timm model knows its preprocessing. Any other module needs `mean` and `std`, and returns either features or
    the output of its last linear layer.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"A model is a name, a path or a torch module, not a {type(module).__name__}.")
    stated = {key: value for key, value in (("mean", mean), ("std", std)) if value}
    config = getattr(module, "pretrained_cfg", None)
    if config is None and len(stated) < 2:
        raise InputError(
            f"This {type(module).__name__} does not say how its input is normalised, and wrong features look just "
            "like right ones. Pass metarank_core.from_module(module, mean=..., std=...)."
        )
    view = {**(config or USUAL_VIEW), **stated}
    built_for = getattr(getattr(module, "patch_embed", None), "img_size", None) or view["input_size"]
    preprocessing = Preprocessing.from_timm(view, size or built_for[-1])
    network = module if config else PlainNetwork(module, preprocessing.size)
    source = config["architecture"] if config else type(module).__name__
    return spec_of(
        network,
        name=name or source,
        source=source,
        preprocessing=preprocessing,
        licence="private",
        weights=_digest_of(module),
        module=network,
    )


class PlainNetwork(nn.Module):
    """Gives any module timm's division into backbone and head."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(module).cpu().float().eval()
        self.head: nn.Module = nn.Identity()
        outputs: dict[str, torch.Tensor] = {}
        hooks = [
            layer.register_forward_hook(lambda _layer, _inputs, output, name=name: outputs.update({name: output}))
            for name, layer in self.backbone.named_modules()
            if name and isinstance(layer, nn.Linear)
        ]
        blank = torch.zeros(1, 3, size, size)
        with torch.no_grad():
            result = self.backbone(blank)
            for hook in hooks:
                hook.remove()
            if not isinstance(result, torch.Tensor):
                raise InputError(f"The module must return one tensor, not a {type(result).__name__}.")
            for name in [name for name, output in outputs.items() if output is result]:
                self.head = self.backbone.get_submodule(name)
                self.backbone.set_submodule(name, nn.Identity())
            self.width = self.forward_features(blank).shape[1]
        self.num_classes: Any = getattr(self.head, "out_features", 0)

    def forward_features(self, pixels: torch.Tensor) -> torch.Tensor:
        output = self.backbone(pixels)
        return output.mean((2, 3)) if output.ndim == 4 else output.flatten(1)

    def forward_head(self, features: torch.Tensor, pre_logits: bool = False) -> torch.Tensor:
        return features if pre_logits else self.head(features)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(self.forward_features(pixels))

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, classes: int) -> None:
        self.head, self.num_classes = nn.Linear(self.width, classes), classes


def _digest_of(module: nn.Module) -> str:
    hashed = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        hashed.update(tensor.detach().cpu().float().numpy().tobytes())
    return hashed.hexdigest()[:KEY_LENGTH]
