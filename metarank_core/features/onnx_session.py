"""ONNX Runtime, without its telemetry."""

import os
from typing import Any


def onnx_session(graph: bytes | str) -> Any:
    """For a graph or its file, on the CPU."""
    # Official builds report each model's name and hashes to Microsoft, unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
