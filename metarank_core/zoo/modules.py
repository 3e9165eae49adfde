"""Torch modules that a user already has in memory."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from metarank_core.errors import InputError
from metarank_core.keys import KEY_LENGTH
from metarank_core.zoo.backbone import HookedBackbone, count_parameters, traced_stages, write_custom_model
from metarank_core.zoo.spec import CUSTOM, ModelSpec, Preprocessing

# Red, green, blue and one more. A first convolution with more takes rearranged pixels.
MAX_CHANNELS = 4
USUAL_VIEW = {"input_size": (3, 224, 224), "crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic"}


class PlainNetwork(nn.Module):
    """Any module, divided into a backbone that gives `width` features and a head."""

    def __init__(self, backbone: nn.Module, head: nn.Module, width: int) -> None:
        super().__init__()
        self.backbone, self.head, self.width = backbone, head, width

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(_pooled(self.backbone(pixels)))


class PlainBackbone(HookedBackbone):
    @classmethod
    def of(cls, network: PlainNetwork, shape: Sequence[int]) -> Self:
        return cls(network, [f"backbone.{name}" for name in traced_stages(network.backbone, shape)], ["head"])

    def new_head(self, classes: int) -> nn.Module:
        assert isinstance(self.network, PlainNetwork)
        self.network.head = nn.Linear(self.network.width, classes)
        self.network.head.to(next(self.network.parameters()))
        return super().new_head(classes)

    def save(self, folder: Path, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        write_custom_model(folder, self.network, classes, preprocessing)


def from_module(
    module: nn.Module,
    name: str | None = None,
    *,
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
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
    preprocessing = preprocessing.with_channels(_input_channels(module) or len(preprocessing.mean))
    architecture = config["architecture"] if config else CUSTOM
    source = architecture if config else type(module).__name__
    return ModelSpec(
        name=name or source,
        identity=source,
        architecture=architecture,
        family=type(module).__module__.rpartition(".")[2] if config else CUSTOM,
        parameters=count_parameters(module),
        licence="private",
        source=source,
        arguments=_timm_arguments(module) if config else {},
        preprocessing=preprocessing,
        weights=_digest_of(module),
        module=module if config else _divided(module, preprocessing.shape),
    ).as_variant()


def _input_channels(module: nn.Module) -> int | None:
    """Those of the first convolution, unless the module rearranges its pixels before that."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels <= MAX_CHANNELS else None


def _timm_arguments(module: nn.Module) -> dict[str, Any]:
    from metarank_core.zoo.timm_backbone import arguments_of

    return arguments_of(module)


@torch.no_grad()
def _divided(module: nn.Module, shape: Sequence[int]) -> PlainNetwork:
    """A copy, whose head is the linear layer that gives the module's result, if one does."""
    backbone = copy.deepcopy(module).cpu().float().eval()
    outputs: dict[str, torch.Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output, name=name: outputs.update({name: output}))
        for name, layer in backbone.named_modules()
        if name and isinstance(layer, nn.Linear)
    ]
    blank = torch.zeros(1, *shape)
    result = backbone(blank)
    for hook in hooks:
        hook.remove()
    if not isinstance(result, torch.Tensor):
        raise InputError(f"The module must return one tensor, not a {type(result).__name__}.")
    head: nn.Module = nn.Identity()
    for name in [name for name, output in outputs.items() if output is result]:
        head = backbone.get_submodule(name)
        backbone.set_submodule(name, nn.Identity())
    return PlainNetwork(backbone, head, _pooled(backbone(blank)).shape[1])


def _pooled(output: torch.Tensor) -> torch.Tensor:
    return output.mean((2, 3)) if output.ndim == 4 else output.flatten(1)


def _digest_of(module: nn.Module) -> str:
    hashed = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        hashed.update(tensor.detach().cpu().float().numpy().tobytes())
    return hashed.hexdigest()[:KEY_LENGTH]
