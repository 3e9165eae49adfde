"""The Transformers back end: any model that `AutoModelForImageClassification` builds, CLIP and SigLIP among them."""

import json
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image
from torch import nn

from metarank_core.errors import InputError, cause_of
from metarank_core.keys import content_key
from metarank_core.zoo import hub
from metarank_core.zoo.backbone import HookedBackbone, count_parameters, traced_stages
from metarank_core.zoo.checkpoints import read_checkpoint
from metarank_core.zoo.entries import ZooEntry
from metarank_core.zoo.spec import (
    HUB_PREFIX,
    LARGEST_DEFAULT_SIZE,
    LOCAL_PREFIX,
    TRANSFORMERS_PREFIX,
    ModelSpec,
    Preprocessing,
    pretraining_of,
    sizes_in_steps_of,
)

CONVOLUTIONAL = {"bit", "convnext", "convnextv2", "mobilenet_v1", "mobilenet_v2", "regnet", "resnet"}
# They run at any size, and classify the class token joined to the mean patch.
DINOV2 = {"dinov2", "dinov2_with_registers"}
# timm's names, so that a model finds its kin in the history.
FAMILIES = {
    **dict.fromkeys(("vit", "clip", "siglip", *DINOV2), "vision_transformer"),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), "efficientnet"),
    "convnextv2": "convnext",
    "swin": "swin_transformer",
}
TRIAL_COLOUR = (200, 120, 40)


class Classifier(nn.Module):
    """A Transformers model that takes and returns plain tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixels).logits


class ClassToken(nn.Module):
    """DINOv2's usual features, from the input of its Transformers classifier."""

    def forward(self, joined: torch.Tensor) -> torch.Tensor:
        return joined.chunk(2, dim=1)[0]


class TransformersBackbone(HookedBackbone):
    network: Any

    def __init__(self, network: Classifier, stages: Sequence[str], widths: dict[str, int]) -> None:
        super().__init__(network, stages, list(widths))
        self._widths = widths

    @classmethod
    def load(cls, spec: ModelSpec) -> Self:
        assert spec.config is not None
        network = Classifier(_pretrained(spec, spec.config)).eval()
        if spec.config["model_type"] in DINOV2:
            _fit_positions(network.model, spec.preprocessing.size)
        widths = {f"model.{name}": layer.in_features for name, layer in _last_layers(network.model).items()}
        has_head = _has_head(spec.config)
        if spec.config["model_type"] in DINOV2:
            head = network.model.classifier
            of_class_token, of_patches = head.weight.detach().chunk(2, dim=1)
            # `save` pads a head on the class token alone with zeros.
            if not (has_head and of_patches.any()):
                head.weight = nn.Parameter(of_class_token.clone())
                head.in_features //= 2
                network.model.classifier = nn.Sequential(ClassToken(), head)
                widths = {"model.classifier.1": head.in_features}
        if not has_head:
            for name in widths:
                network.set_submodule(name, nn.Identity())
        return cls(network, traced_stages(network, spec.preprocessing.shape), widths)

    def new_head(self, classes: int) -> nn.Module:
        weight = next(self.network.parameters())
        for name, width in self._widths.items():
            self.network.set_submodule(name, nn.Linear(width, classes).to(weight))
        return super().new_head(classes)

    def save(self, folder: Path, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        """For `AutoModelForImageClassification`, `AutoImageProcessor` and `pipeline`."""
        model = self.network.model
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {label: position for position, label in enumerate(classes)}
        plain = {"memory_format": torch.contiguous_format, "copy": True}
        weights = {name: value.to("cpu", **plain) for name, value in model.state_dict().items()}
        if any(isinstance(module, ClassToken) for module in model.modules()):
            weight, weights["classifier.bias"] = weights.pop("classifier.1.weight"), weights.pop("classifier.1.bias")
            weights["classifier.weight"] = torch.cat([weight, torch.zeros_like(weight)], 1)
        with _quietly():
            model.save_pretrained(folder, state_dict=weights, max_shard_size="1000GB")
        shutil.copymode(folder / "config.json", folder / "model.safetensors")
        size, resized = preprocessing.size, int(preprocessing.size / preprocessing.crop)
        processor = {
            # Of Transformers' processors, this one can state any resize and crop.
            "image_processor_type": "BitImageProcessor",
            "size": {"height": resized, "width": resized} if preprocessing.squash else {"shortest_edge": resized},
            "crop_size": {"height": size, "width": size},
            "resample": Image.Resampling[preprocessing.interpolation.upper()].value,
            "image_mean": preprocessing.mean,
            "image_std": preprocessing.std,
            "do_convert_rgb": preprocessing.shape[0] == 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2), encoding="utf-8")


def describe(entry: ZooEntry) -> ModelSpec:
    folder, source = Path(entry.model.removeprefix(LOCAL_PREFIX)), entry.model.removeprefix(HUB_PREFIX)
    if entry.model.startswith(HUB_PREFIX):
        repository, _, commit = source.partition("@")
        folder = hub.fetch(repository, ["preprocessor_config.json", "processor_config.json"], commit).parent
        # The card only gives the licence and the pretraining data.
        with suppress(hub.ModelUnavailable):
            hub.fetch(repository, ["README.md"], commit)
    config = without_labels(json.loads((folder / "config.json").read_bytes()))
    kind = config["model_type"]
    try:
        with _quietly():
            model_class, built = _model_class(config)
            with torch.device("meta"):
                model = model_class(built)
            preprocessing = _preprocessing(
                transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False),
                config.get("num_channels", 3),
            )
    except Exception as error:
        raise InputError(f"{entry.name} cannot be used as an image classifier: {cause_of(error)}") from error
    sizes: dict[str, Any] = {}
    if kind in CONVOLUTIONAL | DINOV2:
        sizes = sizes_in_steps_of(built.patch_size if kind in DINOV2 else 32)
        preprocessing = preprocessing.model_copy(update={"size": min(preprocessing.size, LARGEST_DEFAULT_SIZE)})
    elif entry.size not in (None, preprocessing.size):
        raise InputError(f"{entry.name} runs only at a size of {preprocessing.size}, not {entry.size}.")
    card = (folder / "README.md").read_text("utf-8", "replace") if (folder / "README.md").is_file() else ""
    header = card.partition("\n---")[0]
    licence = re.search(r"^license: *['\"]?([\w.-]+)", header, re.MULTILINE)
    spec = ModelSpec(
        name=source,
        identity=TRANSFORMERS_PREFIX + source,
        architecture=kind,
        family=FAMILIES.get(kind, kind),
        pretraining=pretraining_of(f"{kind} {source.partition('@')[0]} {header.replace('imagenet-', 'in')}"),
        parameters=count_parameters(model),
        licence=licence[1] if licence else "unknown",
        source=TRANSFORMERS_PREFIX + source,
        config=config,
        preprocessing=preprocessing,
        **sizes,
    )
    if entry.checkpoint:
        spec = spec.with_weights(Path(entry.checkpoint), source=TRANSFORMERS_PREFIX + content_key(config))
        _pretrained(spec, config)
    return entry.applied_to(spec)


def without_labels(config: dict[str, Any]) -> dict[str, Any]:
    """A spec needs only their number."""
    count = {"num_labels": len(config["id2label"])} if "id2label" in config else {}
    return {name: value for name, value in config.items() if name not in ("id2label", "label2id")} | count


def _has_head(config: dict[str, Any]) -> bool:
    return any("ForImageClassification" in name for name in config.get("architectures") or ())


def _model_class(config: dict[str, Any]) -> tuple[Any, Any]:
    """The classifier's class and configuration. Without a published head, it gets one to be replaced."""
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(f"this version of Transformers does not know the type {config['model_type']!r}.")
    config = config if _has_head(config) else config | {"num_labels": 2}
    built = transformers.AutoConfig.for_model(**config)
    if type(built) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"Transformers has none of the type {config['model_type']!r}.")
    found: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(built)]
    classes = found if isinstance(found, tuple) else (found,)
    return next((each for each in classes if each.__name__ in (built.architectures or ())), classes[0]), built


def _pretrained(spec: ModelSpec, config: dict[str, Any]) -> Any:
    model_class, built = _model_class(config)
    if spec.checkpoint:
        folder, weights = None, {"state_dict": read_checkpoint(Path(spec.checkpoint), spec.averaged)[0]}
    else:
        folder, weights = _downloaded(spec), {}
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with _quietly():
        model, loading = model_class.from_pretrained(folder, config=built, **weights, **options)
    head = () if _has_head(config) else tuple(name.partition(".")[0] + "." for name in _last_layers(model))
    absent = [
        *loading["missing_keys"],
        *(key[0] if isinstance(key, tuple) else key for key in loading["mismatched_keys"]),
    ]
    if random := sorted(key for key in absent if not key.startswith(head)):
        raise InputError(
            f"{spec.name} lacks {len(random)} of the architecture's tensors, such as {', '.join(random[:3])}, and "
            "random weights are never ranked."
        )
    return model


@torch.no_grad()
def _fit_positions(model: Any, size: int) -> None:
    """Once and with antialiasing, as timm does, so that the same weights give the same features in both."""
    embeddings, side = model.base_model.embeddings, size // model.config.patch_size
    first, patches = embeddings.position_embeddings.tensor_split([1], dim=1)
    grid = patches.mT.unflatten(2, (math.isqrt(patches.shape[1]), -1))
    grid = nn.functional.interpolate(grid, (side, side), mode="bicubic", antialias=True)
    embeddings.position_embeddings = nn.Parameter(torch.cat([first, grid.flatten(2).mT], 1))
    model.config.image_size = size


def _downloaded(spec: ModelSpec) -> Path:
    repository, _, commit = spec.source.removeprefix(TRANSFORMERS_PREFIX).partition("@")
    file = hub.fetch(repository, hub.WEIGHT_FILES, commit)
    if file.suffix == ".json":
        for shard in set(json.loads(file.read_bytes())["weight_map"].values()):
            hub.fetch(repository, [shard], commit)
    return file.parent


def _last_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The last linear layer of each of the model's classifiers."""
    last = {
        name.partition(".")[0]: (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and re.match(r"\w*(classifier|head|fc)", name)
    }
    return dict(last.values())


def _preprocessing(processor: Any, channels: int) -> Preprocessing:
    squash = not processor.size.get("shortest_edge")
    resized = size = processor.size.get("height" if squash else "shortest_edge")
    if share := getattr(processor, "crop_pct", None):
        # ConvNeXt's processor states the final size, and squashes from 384 px on.
        squash = size >= 384
        resized = size if squash else size / share
    elif getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"]
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if normalises else ((0, 0, 0), (1, 1, 1))
    found = Preprocessing(
        size=size,
        crop=round(size / resized, 6),
        squash=squash,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        mean=torch.tensor(mean, dtype=torch.float64).flatten().tolist(),
        std=torch.tensor(std, dtype=torch.float64).flatten().tolist(),
    ).with_channels(channels)
    trial = Image.new("RGB" if channels == 3 else "L", (size, size), TRIAL_COLOUR[:channels])
    given = processor(trial, return_tensors="pt")["pixel_values"][0]
    expected = (torch.tensor(TRIAL_COLOUR[:channels]) / 255 - torch.tensor(found.mean)) / torch.tensor(found.std)
    if given.shape != found.shape or not torch.allclose(given[:, size // 2, size // 2], expected, atol=0.02):
        raise InputError("its image processor does more than resize, crop and normalise.")
    return found


@contextmanager
def _quietly() -> Iterator[None]:
    """Transformers would report the text tower that is left out and the head that is new."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
