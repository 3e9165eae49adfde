"""Ask timm what a model is, without downloading its weights."""

import difflib
import re
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download

from metarank_core.errors import InputError, cause_of
from metarank_core.keys import content_key, file_digest
from metarank_core.zoo.checkpoints import fit_to, read_checkpoint
from metarank_core.zoo.entries import HUB_PREFIX, LOCAL_PREFIX, ZooEntry
from metarank_core.zoo.loading import Network, skeleton
from metarank_core.zoo.spec import ModelSpec, Preprocessing

LARGEST_DEFAULT_SIZE = 224
# What a timm tag says of the pretraining data, from the largest source down.
PRETRAINING = {
    "self-supervised": r"lvd\d|dino|mae|mim",
    "image-text": r"clip|laion|openai|webli|datacomp|dfn|yfcc|merged2b|ig1b|swag",
    "imagenet-21k": r"in12k|in21k|in22k",
    "imagenet-1k": r"in1k",
}


def matching_names(pattern: str) -> list[str]:
    names = timm.list_pretrained(pattern)
    if not names:
        raise InputError(f"No pretrained timm model matches {pattern!r}.")
    return names


def describe(entry: ZooEntry) -> ModelSpec:
    source, checkpoint = _full_source(entry), entry.checkpoint
    try:
        native = skeleton(source)
    except Exception as error:
        raise InputError(f"timm cannot load {entry.model}: {cause_of(error)}") from error
    config = native.pretrained_cfg
    if checkpoint:
        fit_to(native, read_checkpoint(Path(checkpoint)), checkpoint)
    if source.startswith(LOCAL_PREFIX):
        # Reduced to architecture and weights, which can be copied to a worker.
        source = config["architecture"]
    stated = entry.model_dump(include={"size", "mean", "std"}, exclude_none=True)
    return spec_of(
        native,
        name=entry.name or (Path(checkpoint).stem if checkpoint else entry.model if ":" in source else source),
        source=source,
        preprocessing=_published_preprocessing(native).model_copy(update=stated),
        licence=entry.licence or ("private" if checkpoint else config.get("license") or "unknown"),
        learning_rates=entry.learning_rates,
        weights=file_digest(Path(checkpoint)) if checkpoint else None,
        checkpoint=checkpoint,
    )


def spec_of(network: Network, **fields: Any) -> ModelSpec:
    """A spec with the facts that the network itself can tell."""
    config = getattr(network, "pretrained_cfg", {})
    architecture = config.get("architecture", "custom")
    source, weights, preprocessing = fields["source"], fields["weights"], fields["preprocessing"]
    origin = "" if weights else f"{source}.{config.get('tag', '')}"
    as_published = not weights and preprocessing == _published_preprocessing(network)
    variant = content_key(weights or source, preprocessing.model_dump())[:12]
    return ModelSpec(
        identity=source if as_published else f"{architecture}@{variant}",
        architecture=architecture,
        family=type(network).__module__.rpartition(".")[2] if config else "custom",
        pretraining=next((kind for kind, words in PRETRAINING.items() if re.search(words, origin)), "unknown"),
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        **fields,
    )


def _published_preprocessing(network: Network) -> Preprocessing:
    """At the native size, up to a limit. timm can shrink a position embedding, but not every kind of window."""
    config = network.pretrained_cfg
    size = config["input_size"][-1]
    can_shrink = not config.get("fixed_input_size") or getattr(network, "pos_embed", None) is not None
    return Preprocessing.from_timm(config, min(size, LARGEST_DEFAULT_SIZE) if can_shrink else size)


def _full_source(entry: ZooEntry) -> str:
    """The name with its tag or commit, since what a short name stands for can change."""
    if entry.model.startswith(LOCAL_PREFIX):
        return entry.model
    if entry.model.startswith(HUB_PREFIX):
        repository, _, revision = entry.model.removeprefix(HUB_PREFIX).partition("@")
        try:
            config = hf_hub_download(repository, "config.json", revision=revision or None)
        except Exception as error:
            raise InputError(f"The repository {repository} cannot be read: {cause_of(error)}") from error
        return f"{HUB_PREFIX}{repository}@{Path(config).parent.name}"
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
