"""Export a trained model to ONNX."""

import io
import json
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.overrides import TorchFunctionMode

from metarank_core.errors import InputError
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.files import atomic_write
from metarank_core.metrics.arrays import softmax
from metarank_core.metrics.classifier import Classifier, views_of
from metarank_core.model.predictor import Predictor
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.loading import load_backbone

# In a class's probability.
TOLERANCE = 0.01
CHECKED_PICTURES = 5


class _Plain(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        with _Traceable():
            return self.network(pixels)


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
        with _Traceable():
            features, _, depths = self._backbone.embed(pixels, depths=True)
        views, (anchors, weights, bias) = views_of(features, depths), self.kernel  # type: ignore[arg-type]
        moments = zip(self._views, self.means, self.deviations, strict=True)
        rows = torch.cat([nn.functional.normalize((views[view] - mean) / spread) for view, mean, spread in moments], 1)
        return torch.exp(rows @ anchors - 1) @ weights + bias


class _Traceable(TorchFunctionMode):
    """Works round what the tracer cannot export."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Its layer norm takes no traced size.
        if func is nn.functional.layer_norm:
            args = (args[0], [int(size) for size in args[1]], *args[2:])
        # Its `unflatten` fixes the batch size.
        if func is torch.Tensor.unflatten and args[1:2] == (1,):
            return args[0].reshape(args[0].shape[0], *args[2], *args[0].shape[2:])
        # It has no antialiasing, which Transformers asks for even where position embeddings keep their size.
        if func is nn.functional.interpolate and list(map(int, kwargs.get("size") or ())) == list(args[0].shape[2:]):
            return args[0]
        return func(*args, **kwargs)


def check_installed() -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise InputError("--onnx needs the extra `onnx`: pip install onnx onnxruntime")


def export_onnx(model: Predictor, images: Sequence[Image.Image], path: Path) -> None:
    """From normalised pixels to logits. The file appears only if ONNX Runtime agrees with torch on the images."""
    import onnx
    import onnxruntime

    backbone, preprocessing = load_backbone(model.spec), model.record.preprocessing
    network = (_WithClassifier(backbone, model.classifier) if model.classifier else _Plain(backbone.network)).eval()
    pixels = Normalise(preprocessing)(stack_crops(images[:CHECKED_PICTURES], preprocessing)).contiguous()
    traced = io.BytesIO()
    # A failed export prints its graph, which must not end up in the JSON.
    torch._C._jit_set_onnx_log_output_stream("stderr")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        expected = network(pixels).double().numpy()
        # Tracing takes a fraction of the time of `torch.export`, and the time comes out of the budget.
        torch.onnx.export(
            network,
            (pixels[:2],),
            traced,  # type: ignore[arg-type]
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "pictures"}, "logits": {0: "pictures"}},
            dynamo=False,
        )
    graph = onnx.load_from_string(traced.getvalue())
    decoding = model.record.model_dump(include={"scale", "decoding_side"})
    described = preprocessing.model_dump() | decoding | {"steps": model.record.input_steps}
    onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes), "preprocessing": json.dumps(described)})
    with atomic_write(path) as partial:
        partial.write_bytes(graph.SerializeToString())
        session = onnxruntime.InferenceSession(str(partial), providers=["CPUExecutionProvider"])
        (found,) = session.run(None, {"pixels": pixels.numpy()})
        if not (difference := np.abs(softmax(found) - softmax(expected)).max()) <= TOLERANCE:
            raise ArithmeticError(f"ONNX Runtime's probabilities differ from torch's by {difference:.2g}")
