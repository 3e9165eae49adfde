"""What the rest of MetaRank needs of a pretrained network, and what the back ends share to provide it."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import save_file
from torch import nn

from metarank_core.zoo.spec import CUSTOM, Preprocessing

# How far through a network its depths are, where it has more stages than this.
DEPTHS = (0.25, 0.5, 0.75, 0.92, 1.0)
# A module with this share of the parameters is the network's body, not one of its stages. The second is tried if
# the first finds too few stages.
BODY_SHARES = (0.75, 0.25)


class Embedding(NamedTuple):
    # (pictures, width): the input of the last linear layer.
    features: torch.Tensor
    # (pictures, classes), for a network with a head.
    logits: torch.Tensor | None
    # For each depth, (pictures, 4, channels): the mean of each quarter of the picture.
    depths: tuple[torch.Tensor, ...] = ()


class Backbone(Protocol):
    """Pixels are normalised, of shape (images, channels, size, size)."""

    # Holds every weight, and returns the logits. Move it, train it or change its precision in place.
    network: nn.Module

    def stages(self) -> list[nn.Module]:
        """The modules whose outputs are ever deeper features, in the order in which they run."""

    def embed(self, pixels: torch.Tensor, depths: bool = False) -> Embedding:
        """All from one forward pass. Several threads may call it at once."""

    def logits(self, pixels: torch.Tensor) -> torch.Tensor: ...

    def new_head(self, classes: int) -> nn.Module:
        """Replace the last layer, and return the new one: zeroed, and with `embed`'s features as its input.

        It is a linear layer or a 1x1 convolution, or a list of them where several branches each have their own.
        """

    def save(self, folder: Path, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        """Write the network as it is now, so that its own library loads it from the folder."""


class _Seen(NamedTuple):
    pictures: int
    head_inputs: list[torch.Tensor]
    depths: list[torch.Tensor] | None


# Where the hooks put what this thread's forward pass has asked for.
_seen: ContextVar[_Seen | None] = ContextVar("seen", default=None)


class HookedBackbone:
    """Watches a network's own forward pass. A back end adds `save`, and says where the stages and last layers are.

    A distilled network averages two last layers. Its features are the mean of their inputs, and its new head is one
    layer in both places, so that its logits too are a linear function of its features.
    """

    def __init__(self, network: nn.Module, stages: Sequence[str], heads: Sequence[str]) -> None:
        self.network, self._stages, self._heads = network, stages, heads
        for depth in chosen_depths(len(stages)):
            stage = network.get_submodule(stages[depth])
            # The copy of a backbone's network has the hooks already.
            if _keep_quarters not in stage._forward_hooks.values():
                stage.register_forward_hook(_keep_quarters)
        for layer in self._last_layers():
            if _keep_input not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_keep_input)

    def stages(self) -> list[nn.Module]:
        return [self.network.get_submodule(name) for name in self._stages]

    def embed(self, pixels: torch.Tensor, depths: bool = False) -> Embedding:
        seen = _Seen(len(pixels), [], [] if depths else None)
        token = _seen.set(seen)
        try:
            output = self.network(pixels)
        finally:
            _seen.reset(token)
        pooled, inputs = tuple(seen.depths or ()), seen.head_inputs
        if not inputs:
            return Embedding(output.flatten(1), None, pooled)
        return Embedding(torch.stack(inputs).mean(0) if _alike(inputs) else torch.cat(inputs, 1), output, pooled)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network(pixels)

    def new_head(self, classes: int) -> nn.Module:
        old = self._last_layers()
        shared = _alike([layer.weight for layer in old])
        new = [zeroed_like(old[0], classes)] * len(old) if shared else [zeroed_like(each, classes) for each in old]
        for name, layer in zip(self._heads, new, strict=True):
            self.network.set_submodule(name, layer)
        for layer in set(new):
            layer.register_forward_pre_hook(_keep_input)
        return new[0] if shared else nn.ModuleList(new)

    def _last_layers(self) -> list[Any]:
        """Empty for a network without a head."""
        layers = dict(self.network.named_modules(remove_duplicate=False))
        return [layers[name] for name in self._heads if isinstance(layers.get(name), nn.Linear | nn.Conv2d)]


def zeroed_like(layer: Any, classes: int) -> nn.Module:
    options = {"bias": layer.bias is not None, "device": layer.weight.device, "dtype": layer.weight.dtype}
    kind, kernel = (nn.Conv2d, [1]) if isinstance(layer, nn.Conv2d) else (nn.Linear, [])
    new = nn.utils.skip_init(kind, layer.weight.shape[1], classes, *kernel, **options)
    for parameter in new.parameters():
        nn.init.zeros_(parameter)
    return new


def chosen_depths(stages: int) -> list[int]:
    if stages <= len(DEPTHS):
        return list(range(stages))
    return sorted({round(share * stages) - 1 for share in DEPTHS})


def quarters(output: torch.Tensor) -> torch.Tensor:
    """(pictures, 4, channels), from a stage's square maps or its tokens."""
    grid = output.float()
    if grid.ndim == 3:
        # Class and register tokens come before those of the square of patches.
        side = math.isqrt(grid.shape[1])
        grid = nn.functional.layer_norm(grid[:, -side * side :], [grid.shape[2]]).unflatten(1, (side, side))
    elif grid.shape[2] == grid.shape[3]:
        grid = grid.permute(0, 2, 3, 1)
    rows, columns = ((slice((side + 1) // 2), slice(side // 2, None)) for side in grid.shape[1:3])
    return torch.stack([grid[:, row, column].mean((1, 2)) for row in rows for column in columns], 1)


def traced_stages(network: nn.Module, shape: Sequence[int]) -> list[str]:
    """For a network that does not list its stages: its repeated blocks that run once and give maps or tokens."""
    for share in BODY_SHARES:
        stages = _spatial(network, shape, dict(_parts(network, "", share * count_parameters(network), listed=False)))
        if len(stages) > 1:
            break
    return stages


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def write_model(folder: Path, weights: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    # Copies, since safetensors takes neither shared tensors nor channels last.
    plain = {name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in weights.items()}
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    # safetensors leaves its file readable by the owner alone.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def write_custom_model(folder: Path, network: nn.Module, classes: Sequence[str], preprocessing: Preprocessing) -> None:
    """For a network that no library can build, and whose owner loads the weights into their own module."""
    config = {"architecture": CUSTOM, "label_names": list(classes), "preprocessing": preprocessing.model_dump()}
    write_model(folder, network.state_dict(), config)


def _parts(module: nn.Module, prefix: str, body: float, listed: bool) -> Iterator[tuple[str, bool]]:
    """The names of the large parts that have weights, and whether each is an item of a list."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and not listed)
        size = count_parameters(child)
        if is_list or (size > body and list(child.children())):
            yield from _parts(child, f"{prefix}{name}.", body, isinstance(child, nn.ModuleList | nn.Sequential))
        elif size:
            yield prefix + name, listed


def _spatial(network: nn.Module, shape: Sequence[int], parts: Mapping[str, bool]) -> list[str]:
    calls: list[tuple[str, torch.Tensor | None]] = []
    hooks = [
        network.get_submodule(name).register_forward_hook(
            lambda _part, _inputs, output, name=name: calls.append((name, _maps(output, 1)))
        )
        for name in parts
    ]
    with torch.no_grad():
        network(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    names = [name for name, _ in calls]
    spatial = [name for name, maps in calls if names.count(name) == 1 and maps is not None and maps.shape[-2] > 1]
    blocks = [name for name in spatial if parts[name]]
    return blocks if len(blocks) > 1 else spatial


def _alike(tensors: Sequence[torch.Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def _maps(output: Any, pictures: int) -> torch.Tensor | None:
    """The first of a stage's outputs that has maps or tokens for each picture."""
    if isinstance(output, tuple | list):
        return next((maps for each in output if (maps := _maps(each, pictures)) is not None), None)
    spatial = isinstance(output, torch.Tensor) and output.ndim in (3, 4) and len(output) == pictures
    return output if spatial else None


def _keep_quarters(_stage: nn.Module, _inputs: object, output: Any) -> None:
    if (seen := _seen.get()) and seen.depths is not None and (maps := _maps(output, seen.pictures)) is not None:
        seen.depths.append(quarters(maps))


def _keep_input(_layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    if seen := _seen.get():
        seen.head_inputs.append(inputs[0].flatten(1))
