"""The timm back end: describe a model without its weights, load it, and save it."""

import difflib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.layers.create_act import get_act_layer
from timm.layers.patch_embed import PatchEmbed
from timm.models import Eva, VisionTransformer
from torch import nn
from torch.overrides import TorchFunctionMode

from metarank_core.errors import InputError, cause_of
from metarank_core.recipe import SMALLEST_SIZE
from metarank_core.zoo import hub
from metarank_core.zoo.backbone import (
    HookedBackbone,
    count_parameters,
    traced_stages,
    write_custom_model,
    write_model,
    zeroed_like,
)
from metarank_core.zoo.checkpoints import Weights, fit_to, read_checkpoint
from metarank_core.zoo.entries import ZooEntry
from metarank_core.zoo.spec import (
    HUB_PREFIX,
    LARGEST_DEFAULT_SIZE,
    LOCAL_PREFIX,
    ModelSpec,
    Preprocessing,
    pretraining_of,
    sizes_in_steps_of,
)

# timm's models share `pretrained_cfg`, `feature_info` and `reset_classifier`, but no base class.
Network = Any

STRIDE = 32
# Families whose unpadded convolutions leave nothing of a smaller picture.
MIN_SIZES = {"inception_v3": 96, "inception_v4": 96, "inception_resnet_v2": 96}
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "silu", "mish", "hard_swish", "tanh", "gelu")
# As a share of the outputs' length.
REBUILT_TOLERANCE = 1e-4
SAVED_FIELDS = ("first_conv", "classifier", "fixed_input_size", "min_input_size")


class TimmBackbone(HookedBackbone):
    network: Network

    def __init__(self, network: Network, stages: Sequence[str], heads: Sequence[str], spec: ModelSpec) -> None:
        super().__init__(network, stages, heads)
        self._arguments = spec.arguments
        self._is_users = spec.module is not None

    @classmethod
    def of(cls, network: Network, spec: ModelSpec) -> Self:
        names = network.pretrained_cfg.get("classifier") or ()
        heads = [name for name in ([names] if isinstance(names, str) else names) if name != "aux_head"]
        return cls(network, _listed_stages(network) or traced_stages(network, spec.preprocessing.shape), heads, spec)

    def new_head(self, classes: int) -> nn.Module:
        # `reset_classifier` would also discard the pretrained layers of a deeper head.
        if not self._last_layers():
            self.network.reset_classifier(classes)
            self.network.to(next(self.network.parameters()).device).train(self.network.training)
        # VOLO adds the logits of each patch to those of the picture.
        if isinstance(getattr(self.network, "aux_head", None), nn.Linear):
            self.network.aux_head = zeroed_like(self.network.aux_head, classes)
        self.network.num_classes = classes
        return super().new_head(classes)

    def save(self, folder: Path, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        """For `timm.create_model("local-dir:FOLDER", pretrained=True)`."""
        original = self.network.pretrained_cfg
        arguments = getattr(self.network, "pretrained_model_args", {}) | self._arguments
        if original.get("fixed_input_size"):
            arguments["img_size"] = preprocessing.size
        if "num_classes" in arguments:
            arguments["num_classes"] = len(classes)
        if self._is_users and not self._is_built_by(arguments | {"num_classes": len(classes)}, preprocessing):
            write_custom_model(folder, self.network, classes, preprocessing)
            return
        config = {
            "architecture": original["architecture"],
            "num_classes": len(classes),
            "model_args": arguments,
            "label_names": list(classes),
            "pretrained_cfg": {
                **{key: original[key] for key in SAVED_FIELDS if key in original},
                "num_classes": len(classes),
                "input_size": preprocessing.shape,
                "crop_pct": preprocessing.crop,
                "crop_mode": "squash" if preprocessing.squash else "center",
                **preprocessing.model_dump(include={"interpolation", "mean", "std"}),
            },
        }
        write_model(folder, self.network.state_dict(), config)

    @torch.no_grad()
    def _is_built_by(self, arguments: dict[str, Any], preprocessing: Preprocessing) -> bool:
        """A module may have been changed since timm built it, or have been given what JSON cannot hold."""
        pixels = torch.randn(2, *preprocessing.shape, generator=torch.Generator().manual_seed(0))

        def outputs(network: Network) -> torch.Tensor:
            features = network.forward_head(network.forward_features(pixels), pre_logits=True)
            return torch.cat([features.flatten(1), network(pixels)], dim=1)

        try:
            with WithoutRandomWeights():
                rebuilt = timm.create_model(self.network.pretrained_cfg["architecture"], **arguments).eval()
            rebuilt.load_state_dict(self.network.state_dict())
            expected = outputs(self.network)
            return bool((outputs(rebuilt) - expected).norm() <= REBUILT_TOLERANCE * expected.norm())
        except Exception:  # whatever goes wrong here would go wrong on loading
            return False


def arguments_of(network: Network) -> dict[str, Any]:
    """Those that tell it from the plain architecture, as far as JSON can hold them."""
    given = {name: _as_json(value) for name, value in timm.models.get_model_args(network).items()}
    architecture = network.pretrained_cfg["architecture"]
    plain = timm.models.get_model_args(skeleton(architecture)) if timm.is_model(architecture) else {}
    return {
        name: value
        for name, value in given.items()
        if name not in ("num_classes", "img_size") and value is not None and value != _as_json(plain.get(name))
    }


def load_pretrained(spec: ModelSpec) -> Network:
    size = spec.preprocessing.size
    overlay: dict[str, Any] = {}
    if spec.checkpoint:
        stored, _ = read_checkpoint(Path(spec.checkpoint), spec.averaged)
        weights, classes = _fitted(spec.source, size, stored, spec.name, spec.arguments)
        overlay = {"state_dict": weights, "num_classes": classes, "label_offset": 0, "custom_load": False}
    elif published := hub.repository_of(spec):
        file = hub.fetch(published[0], hub.WEIGHT_FILES, published[1])
        # Given the file, timm asks the hub nothing more.
        overlay = {} if spec.source.startswith(HUB_PREFIX) else {"file": str(file), "custom_load": False}
    with WithoutRandomWeights():
        return _create(
            spec.source, size, pretrained=True, pretrained_cfg_overlay=overlay or None, **spec.arguments
        ).eval()


def skeleton(source: str, size: int | None = None, **options: Any) -> Network:
    """The architecture without weights or memory."""
    with torch.device("meta"), WithoutRandomWeights():
        return _create(source, size, **options)


def describe(entry: ZooEntry) -> ModelSpec:
    source = _full_source(entry)
    try:
        network = skeleton(source)
    except Exception as error:
        raise InputError(f"timm cannot load {entry.model}: {cause_of(error)}") from error
    config = network.pretrained_cfg
    if entry.size and entry.size < _least_size(config):
        raise InputError(f"{entry.model} needs a size of at least {_least_size(config)}, not {entry.size}.")
    spec = published_spec(source, network, config)
    if entry.checkpoint:
        stored, averaged = read_checkpoint(Path(entry.checkpoint))
        is_folder = source.startswith(LOCAL_PREFIX)
        arguments = arguments_of(network) if is_folder else {}
        if _takes_grey(config, stored):
            arguments["in_chans"] = 1
        _fitted(source, None, stored, entry.checkpoint, arguments)
        spec = spec.with_weights(
            Path(entry.checkpoint),
            # A folder is reduced to what can be copied to a worker.
            source=spec.architecture if is_folder else source,
            arguments=arguments,
            averaged=averaged,
            preprocessing=spec.preprocessing.with_channels(arguments.get("in_chans", spec.preprocessing.shape[0])),
        )
    return entry.applied_to(spec)


def published_spec(source: str, network: Network, config: dict[str, Any]) -> ModelSpec:
    """At the native size, up to a limit. timm can shrink some position embeddings, but not every kind of window."""
    family, native, least = type(network).__module__.rpartition(".")[2], config["input_size"][-1], _least_size(config)
    patches = getattr(network, "patch_embed", None)
    sizes: dict[str, Any] = {}
    if isinstance(network, VisionTransformer | Eva) and isinstance(patches, PatchEmbed):
        sizes = sizes_in_steps_of(patches.patch_size[0], max(least, SMALLEST_SIZE))
    elif not config.get("fixed_input_size") and not least:
        sizes = sizes_in_steps_of(STRIDE, MIN_SIZES.get(family, SMALLEST_SIZE))
    can_shrink = least <= LARGEST_DEFAULT_SIZE and (not config.get("fixed_input_size") or _resamples(network))
    location = config.get("hf_hub_id") or config.get("url")
    return ModelSpec(
        name=source,
        identity=source,
        architecture=config["architecture"],
        family=family,
        pretraining=pretraining_of(f"{source}.{config.get('tag', '')}"),
        parameters=count_parameters(network),
        licence=config.get("license") or "unknown",
        source=source,
        location=None if ":" in source or location == f"timm/{source}" else location,
        preprocessing=Preprocessing.from_timm(config, min(native, LARGEST_DEFAULT_SIZE) if can_shrink else native),
        **sizes,
    )


def _fitted(
    source: str, size: int | None, stored: Weights, origin: str, arguments: dict[str, Any]
) -> tuple[Weights, int]:
    """The tensors under timm's names, and the classes of their head, which the published model may not have."""

    def fit(network: Network) -> tuple[Weights, int]:
        try:
            return fit_to(network, stored, origin)
        except InputError:
            # timm also reads the layouts of many architectures' original authors.
            with suppress(Exception):
                convert = sys.modules[type(network).__module__].checkpoint_filter_fn
                return fit_to(network, convert(dict(stored), network), origin)
            raise

    with suppress(InputError):
        weights, classes = fit(skeleton(source, size, num_classes=2, **arguments))
        if classes:
            return weights, classes
    return fit(skeleton(source, size, num_classes=0, **arguments))


def _takes_grey(config: dict[str, Any], stored: Weights) -> bool:
    first = config.get("first_conv") or ""
    name = f".{first if isinstance(first, str) else first[0]}.weight"
    # Of the names that end alike, the shortest is the network's own.
    found = min((key for key in stored if f".{key}".endswith(name)), key=len, default=None)
    return found is not None and stored[found].shape[1:2] == (1,)


def _as_json(value: Any) -> Any:
    """timm also takes an activation by its name. None for anything else that is no plain value."""
    if isinstance(value, type):
        return next((name for name in ACTIVATIONS if get_act_layer(name) is value), None)
    with suppress(TypeError):
        return json.loads(json.dumps(value))
    return None


def _least_size(config: dict[str, Any]) -> int:
    return (config.get("min_input_size") or [0])[-1]


def _resamples(network: Network) -> bool:
    """Whether the position embedding is computed, or else fitted to another size as timm loads it."""
    library = sys.modules[type(network).__module__]
    known = isinstance(network, VisionTransformer) or hasattr(library, "resample_abs_pos_embed")
    embedding = getattr(network, "pos_embed", None)
    return isinstance(embedding, nn.Module) or (known and embedding is not None)


def _full_source(entry: ZooEntry) -> str:
    """The name with its tag, since what a short name stands for can change."""
    if entry.model.startswith((HUB_PREFIX, LOCAL_PREFIX)):
        return entry.model
    pretrained = timm.list_pretrained()
    if "." not in entry.model and timm.is_model(entry.model):
        config_of_default = timm.models.get_pretrained_cfg(entry.model)
        name = f"{entry.model}.{config_of_default.tag}" if config_of_default and config_of_default.tag else entry.model
        if entry.checkpoint or name in pretrained:
            return name
        raise InputError(f"timm has no pretrained weights for {entry.model}, and random weights are never ranked.")
    if entry.model not in pretrained:
        known = pretrained if "." in entry.model else timm.list_models(pretrained=True, include_tags=False)
        nearest = ", ".join(difflib.get_close_matches(entry.model.lower(), known, cutoff=0.4))
        hint = f"Did you mean {nearest}?" if nearest else "`metarank models 'resnet*'` lists names by wildcard."
        raise InputError(f"timm has no pretrained model named {entry.model!r}. {hint}")
    return entry.model


def _create(source: str, size: int | None, **options: Any) -> Network:
    config = timm.models.get_pretrained_cfg(source) if timm.is_model(source) else None
    if size and (config is None or (config.fixed_input_size and config.input_size[-1] != size)):
        try:
            return timm.create_model(source, img_size=size, **options)
        except TypeError:
            pass  # a convolutional network takes any size, and no such argument
    return timm.create_model(source, **options)


def _listed_stages(network: Network) -> list[str]:
    """timm's own list, unless it is short or names what is not a module that runs."""
    listed = getattr(network, "feature_info", ())
    names = [stage["module"] for stage in getattr(listed, "info", listed)]
    runnable = {name for name, module in network.named_modules() if not isinstance(module, nn.ModuleList)} - {""}
    return names if len(names) > 1 and runnable.issuperset(names) else []


class WithoutRandomWeights(TorchFunctionMode):
    """Skips drawing weights that are about to be overwritten, which is most of the time that loading takes."""

    SKIPPED = frozenset({"uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "erfinv_"})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in self.SKIPPED and isinstance(tensor, nn.Parameter):
            return tensor
        return func(*args, **kwargs)
