"""Export a trained model to ONNX."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from metarank_core.errors import InputError
from metarank_core.features.onnx_session import onnx_session
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.features.tracing import traced
from metarank_core.files import atomic_write
from metarank_core.metrics.arrays import softmax
from metarank_core.metrics.classifier import Classifier, views_of
from metarank_core.model.predictor import Predictor
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.loading import load_backbone

# In a class's probability.
TOLERANCE = 0.01
CHECKED_PICTURES = 5


class _WithClassifier(nn.Module):
    """`Classifier.logits` on a network's views, in torch."""

    def __init__(self, backbone: Backbone, classifier: Classifier) -> None:
        super().__init__()
        self.network, self._backbone, self._views = backbone.network, backbone, classifier.views

        def constants(*arrays: np.ndarray) -> nn.ParameterList:
            return nn.ParameterList(nn.Parameter(torch.tensor(each, dtype=torch.float32), False) for each in arrays)

        self.means = constants(*classifier.means)
        self.deviations = constants(*(np.maximum(each, 1e-12) for each in classifier.deviations))
        self.kernel = constants(classifier.anchors.T / np.sqrt(len(self._views)), classifier.weights, classifier.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, _, depths = self._backbone.embed(pixels, depths=True)
        views, (anchors, weights, bias) = views_of(features, depths), self.kernel  # type: ignore[arg-type]
        moments = zip(self._views, self.means, self.deviations, strict=True)
        rows = torch.cat([nn.functional.normalize((views[view] - mean) / spread) for view, mean, spread in moments], 1)
        return torch.exp(rows @ anchors - 1) @ weights + bias


def check_installed() -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise InputError("--onnx needs the extra `onnx`: pip install onnx onnxruntime")


def export_onnx(model: Predictor, images: Sequence[Image.Image], path: Path) -> None:
    """From normalised pixels to logits. The file appears only if ONNX Runtime agrees with torch on the images."""
    import onnx

    backbone, preprocessing = load_backbone(model.spec), model.record.preprocessing
    network = (_WithClassifier(backbone, model.classifier) if model.classifier else backbone.network).eval()
    pixels = Normalise(preprocessing)(stack_crops(images[:CHECKED_PICTURES], preprocessing)).contiguous()
    with torch.no_grad():
        expected = network(pixels).double().numpy()
    graph = onnx.load_from_string(traced(network, pixels[:2]))
    decoding = model.record.model_dump(include={"scale", "decoding_side"})
    described = preprocessing.model_dump() | decoding | {"steps": model.record.input_steps}
    onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes), "preprocessing": json.dumps(described)})
    with atomic_write(path) as partial:
        partial.write_bytes(graph.SerializeToString())
        session = onnx_session(str(partial))
        (found,) = session.run(None, {"pixels": pixels.numpy()})
        if not (difference := np.abs(softmax(found) - softmax(expected)).max()) <= TOLERANCE:
            raise ArithmeticError(f"ONNX Runtime's probabilities differ from torch's by {difference:.2g}")
