"""Choose the back end that builds a model. Each is one module, imported only when it is needed."""

import copy
from typing import Any

from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.hub import ModelUnavailable
from metarank_core.zoo.modules import PlainBackbone, PlainNetwork
from metarank_core.zoo.spec import TRANSFORMERS_PREFIX, ModelSpec


def load_backbone(spec: ModelSpec) -> Backbone:
    """A fresh copy of the pretrained model, on the CPU, in evaluation mode."""
    if spec.unavailable:
        raise ModelUnavailable(*spec.unavailable)
    if spec.source.startswith(TRANSFORMERS_PREFIX):
        from metarank_core.zoo.transformers_backbone import TransformersBackbone

        return TransformersBackbone.load(spec)
    network = None if spec.module is None else copy.deepcopy(spec.module).cpu().float().eval()
    if isinstance(network, PlainNetwork):
        return PlainBackbone.of(network, spec.preprocessing.shape)
    from metarank_core.zoo.timm_backbone import TimmBackbone, load_pretrained

    return TimmBackbone.of(load_pretrained(spec) if network is None else network, spec)


def load_network(spec: ModelSpec) -> Any:
    """The module alone, for callers that know its architecture."""
    return load_backbone(spec).network
