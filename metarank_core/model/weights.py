"""The network and the classifier of a saved model, from its own files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save
from torch import nn

from metarank_core.errors import InputError, cause_of
from metarank_core.metrics.classifier import Classifier
from metarank_core.model.folder import CLASSIFIER_FILE, CONFIG_FILE, FROZEN_PREFIX, WEIGHTS_FILE, checked
from metarank_core.model.record import FrozenNetwork, ModelRecord
from metarank_core.zoo.checkpoints import read_checkpoint
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.modules import PlainNetwork, from_module
from metarank_core.zoo.resolve import check_transformers_installed
from metarank_core.zoo.spec import TRANSFORMERS_PREFIX, ModelSpec


def saved_network(folder: Path, record: ModelRecord, module: nn.Module | None, prefix: str = "") -> ModelSpec:
    weights = checked(folder, record, prefix + WEIGHTS_FILE)
    config = json.loads(checked(folder, record, prefix + CONFIG_FILE).read_bytes())
    built_from: dict[str, Any]
    if record.needs_module:
        if module is None:
            raise InputError(
                f"{folder} holds the weights of a {record.source}. In Python, give one to load(module=...)."
            )
        built_from = {"source": record.source, "module": _with_weights(module, weights, record)}
    elif "architecture" in config:
        arguments = {
            name: value for name, value in config["model_args"].items() if name not in ("img_size", "num_classes")
        }
        built_from = {"source": config["architecture"], "arguments": arguments}
    else:
        check_transformers_installed(str(folder))
        from metarank_core.zoo.transformers_backbone import without_labels

        built_from = {"source": TRANSFORMERS_PREFIX + config["model_type"], "config": without_labels(config)}
    return ModelSpec(
        name=record.model,
        identity=record.model,
        preprocessing=record.preprocessing,
        weights=record.checksums.get(weights.name, str(weights)),
        checkpoint=str(weights),
        **built_from,
    )


def saved_frozen_network(folder: Path, record: ModelRecord, frozen: FrozenNetwork) -> ModelSpec:
    """Of a blend."""
    own = record.model_copy(update={"model": frozen.model, "preprocessing": frozen.preprocessing})
    return saved_network(folder, own, None, FROZEN_PREFIX)


def save_classifier(folder: Path, classifier: Classifier) -> None:
    arrays = {name: getattr(classifier, name) for name in ("views", "anchors", "weights", "bias")}
    for name in ("means", "deviations"):
        arrays |= {f"{name}.{number}": array for number, array in enumerate(getattr(classifier, name))}
    (folder / CLASSIFIER_FILE).write_bytes(save({name: np.require(each, None, "C") for name, each in arrays.items()}))


def saved_classifier(folder: Path, record: ModelRecord) -> Classifier:
    arrays = load_file(checked(folder, record, CLASSIFIER_FILE))
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise FloatingPointError("its classifier is not finite (NaN or infinity)")
    views = tuple(arrays["views"].tolist())
    means = tuple(arrays[f"means.{number}"] for number in range(len(views)))
    deviations = tuple(arrays[f"deviations.{number}"] for number in range(len(views)))
    return Classifier(views, means, deviations, arrays["anchors"], arrays["weights"], arrays["bias"])


def _with_weights(module: nn.Module, weights: Path, record: ModelRecord) -> nn.Module:
    """A copy of the user's module, with the head and the weights that training gave it."""
    seen = record.preprocessing
    if isinstance(module, PlainNetwork):
        spec = ModelSpec(
            name=record.model, identity=record.model, source=record.source, preprocessing=seen, module=module
        )
    else:
        spec = from_module(module, record.model, mean=seen.mean, std=seen.std, size=seen.size)
    backbone = load_backbone(spec)
    backbone.new_head(len(record.classes))
    try:
        backbone.network.load_state_dict(read_checkpoint(weights)[0])
    except RuntimeError as error:
        raise InputError(f"The module is not the {record.source} that was trained: {cause_of(error)}") from error
    return backbone.network
