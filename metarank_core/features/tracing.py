"""A network as an ONNX graph."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def traced(network: nn.Module, pixels: torch.Tensor) -> bytes:
    """From `pixels`, of any number of images, to `logits`."""
    graph = io.BytesIO()
    # A failed export prints its graph, which must not end up in the JSON.
    torch._C._jit_set_onnx_log_output_stream("stderr")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # Tracing takes a fraction of the time of `torch.export`, and the time comes out of the budget.
        torch.onnx.export(
            _Plain(network).eval(),
            (pixels,),
            graph,  # type: ignore[arg-type]
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": {0: "pictures"}, "logits": {0: "pictures"}},
            dynamo=False,
        )
    return graph.getvalue()


class _Plain(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        with _Traceable():
            return self.network(pixels)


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
