"""Read private weights safely, and refuse any that do not fill the architecture."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from metarank_core.errors import InputError

Weights = dict[str, torch.Tensor]

NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "teacher")
AVERAGED_KEYS = ("state_dict_ema", "model_ema")
# What training scripts keep beside their weights. None of it is built: each is read as a `_Skipped`.
BYSTANDERS = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"datetime.{name}" for name in ("datetime", "date", "timedelta", "timezone")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(
        f"{module}.{name}Path"
        for module in ("pathlib", "pathlib._local")
        for name in ("Posix", "Windows", "PurePosix", "PureWindows")
    ),
)
# Unlike a mask token, these take part in every forward pass.
EXTRA_TOKENS = re.compile(r"(reg|register|storage|dist|cls)_tokens?")


class _Skipped:
    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def read_checkpoint(path: Path, averaged: bool = True) -> tuple[Weights, bool]:
    """The tensors, and whether they are a moving average, which is preferred unless `averaged` is false."""
    try:
        with path.open("rb") as file:
            # By content, since a store keeps weights under their digest alone.
            is_safetensors = file.read(9).endswith(b"{")
        with torch.serialization.safe_globals([(_Skipped, name) for name in BYSTANDERS]):
            stored: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a file of plain tensors, or has the format from before torch 1.6, and loading it could run "
            "code. Save the weights alone, with torch.save(model.state_dict(), ...) or safetensors."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise InputError(f"{path} cannot be read as a checkpoint: {error}") from error
    keys, opened = (*AVERAGED_KEYS * averaged, *NESTING_KEYS), set()
    while isinstance(stored, Mapping) and (
        nested := next((key for key in keys if isinstance(stored.get(key), Mapping)), None)
    ):
        stored = stored[nested]
        opened.add(nested)
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds a {type(stored).__name__}, not named tensors.")
    tensors = {str(key): value for key, value in stored.items() if isinstance(value, torch.Tensor)}
    return tensors, not opened.isdisjoint(AVERAGED_KEYS)


def fit_to(model: nn.Module, weights: Weights, origin: str) -> tuple[Weights, int]:
    """The tensors that `model` needs under its own names, and the classes of their head (0 without one)."""
    wanted = model.state_dict()
    found = _without_wrappers(weights, wanted)
    heads = model.pretrained_cfg["classifier"] or ()  # type: ignore[index]
    head_prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    head = [key for key in wanted if key.startswith(head_prefixes)]
    backbone = [key for key in wanted if key not in head and not key.endswith("num_batches_tracked")]

    missing = [key for key in backbone if key not in found]
    if missing:
        raise InputError(
            f"{origin} lacks {len(missing)} of the architecture's {len(backbone)} backbone tensors, such as "
            f"{', '.join(missing[:3])}. It holds {len(weights)}, such as {', '.join(list(weights)[:3])}."
        )
    # timm resamples position embeddings to the picture size.
    misshapen = [key for key in backbone if found[key].shape != wanted[key].shape and "pos_embed" not in key]
    if misshapen:
        raise InputError(
            f"{len(misshapen)} of the {len(backbone)} backbone tensors in {origin} have another shape than the "
            f"architecture's, such as {', '.join(misshapen[:3])}."
        )
    if surplus := _surplus(model, found, backbone, head_prefixes):
        raise InputError(
            f"The architecture has no place for {len(surplus)} backbone tensors of {origin}, such as "
            f"{', '.join(surplus[:3])}. Is it another variant?"
        )
    has_head = bool(head) and all(key in found and found[key].shape[1:] == wanted[key].shape[1:] for key in head)
    kept = {key: found[key] for key in wanted if key in found and (has_head or key not in head)}
    return kept, len(found[head[0]]) if has_head else 0


def _surplus(model: nn.Module, found: Weights, backbone: list[str], heads: tuple[str, ...]) -> list[str]:
    """Tensors without which the model would load and compute something else.

    A ResNet-34 has every tensor of a ResNet-18, and a DINOv2 with registers every tensor of one without.
    """
    known = {*model.state_dict(), *dict(model.named_buffers())}
    absent = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.Identity))
    heads = (*heads, *(name for name in absent if any(head.startswith(name) for head in heads)))
    inside = (*absent, *{key.partition(".")[0] + "." for key in backbone if key.count(".") > 1})
    return [
        key
        for key, value in found.items()
        if key not in known and not key.startswith(heads) and value.is_floating_point()
        if key.startswith(inside) or EXTRA_TOKENS.fullmatch(key)
    ]


def _without_wrappers(weights: Weights, wanted: Weights) -> Weights:
    """Drop the prefix, such as `module.` or `_orig_mod.`, under which most of the wanted names stand."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    first = next(iter(wanted))
    prefixes = ["", *(key.removesuffix(first) for key in weights if key.endswith(f".{first}"))]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in weights for key in wanted))
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
