"""How long a model takes for one picture on this machine."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

from metarank_core.features.onnx_session import onnx_session
from metarank_core.files import atomic_write
from metarank_core.keys import content_key
from metarank_core.progress import Progress, silent
from metarank_core.settings import cache_folder
from metarank_core.zoo.spec import ModelSpec

WARM_UP_RUNS, TIMED_RUNS = 2, 7
# In place of a device: the network as it is exported, in ONNX Runtime on the CPU.
EXPORTED = "onnx"
# Timing a machine once while it is busy should not mislead for long.
REMEMBERED_SECONDS = 24 * 3600


def latencies_of(specs: Sequence[ModelSpec], device: str = "auto", progress: Progress = silent) -> dict[str, float]:
    """By name. A model that cannot be run has none, and fails with its cause when it is scored."""
    latencies = {}
    for done, spec in enumerate(specs, start=1):
        with suppress(Exception):
            latencies[spec.name] = latency_ms(spec, device)
        progress("Timing models", done, len(specs))
    return latencies


def latency_ms(spec: ModelSpec, device: str = "auto") -> float:
    """The median over single pictures in float32, as the model would be served without further work."""
    machine = (platform.node(), os.cpu_count(), os.environ.get("CUDA_VISIBLE_DEVICES"), version("torch"))
    remembered = cache_folder() / "latencies" / content_key(spec.key, machine, device)
    with suppress(OSError, ValueError):
        if time.time() - remembered.stat().st_mtime < REMEMBERED_SECONDS:
            return float(remembered.read_text(encoding="ascii"))
    latency = _measure(spec, device)
    with suppress(OSError), atomic_write(remembered) as partial:
        partial.write_text(str(latency), encoding="ascii")
    return latency


def _measure(spec: ModelSpec, name: str) -> float:
    import torch

    from metarank_core.features.device import working_device
    from metarank_core.features.tracing import traced
    from metarank_core.zoo.loading import load_backbone

    backbone, picture = load_backbone(spec), torch.zeros(1, *spec.preprocessing.shape)
    if name == EXPORTED:
        return onnx_latency_ms(traced(backbone.network, picture), spec)
    device = working_device(name)
    backbone.network.to(device)
    picture = picture.to(device)
    with torch.inference_mode():
        return _median_ms(lambda: backbone.embed(picture).features.cpu())


def onnx_latency_ms(graph: bytes | str, spec: ModelSpec) -> float:
    """Of a graph, or of its file."""
    import numpy as np

    session = onnx_session(graph)
    picture = np.zeros((1, *spec.preprocessing.shape), dtype=np.float32)
    return _median_ms(lambda: session.run(None, {"pixels": picture}))


def _median_ms(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return round(1000 * statistics.median(seconds[WARM_UP_RUNS:]), 2)
