import os
import subprocess
import sys

LOAD = """
import torch
from metarank_core.features.onnx_session import onnx_session
from metarank_core.features.tracing import traced
import os, sys

graph = traced(torch.nn.Flatten(), torch.zeros(1, 3, 2, 2))
assert "onnxruntime" not in sys.modules
onnx_session(graph)
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""


def test_telemetry_is_off_before_onnx_runtime_starts():
    # With CI set, ONNX Runtime sends nothing even if this fails.
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | {"CI": "1"}
    assert subprocess.check_output([sys.executable, "-c", LOAD], env=environment, text=True) == "1\n"
