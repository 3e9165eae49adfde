"""Run one pretrained network over pictures, as fast as the hardware allows."""

import copy
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from metarank_core.datasets.reading import reader_threads
from metarank_core.features.device import is_mobile, prefer_plain_attention, uses_bfloat16, working_device
from metarank_core.features.folding import folding_batch_norms
from metarank_core.features.memory import reusing_memory
from metarank_core.features.outputs import Outputs
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.features.threads import network_threads
from metarank_core.settings import Precision
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.spec import ModelSpec

# Small batches keep a CPU's activations in its cache.
BATCH_SIZES = {"cpu": 4, "mps": 32, "cuda": 64}
SMALL_SIZE = 160
TRIAL_PICTURES = 2
MIN_COSINE = 0.99
# Images go through a network in chunks that take about this long, between which the clock is read.
CHUNK_SECONDS = 1.5
MIN_CHUNK = 16
MAX_CHUNK = 512


def chunk_size(seconds_per_picture: float) -> int:
    return MIN_CHUNK * min(max(int(CHUNK_SECONDS / seconds_per_picture / MIN_CHUNK), 1), MAX_CHUNK // MIN_CHUNK)


class Extractor:
    """Gives the input of a model's last linear layer, its logits where it has a head, and its earlier depths."""

    def __init__(self, spec: ModelSpec, precision: Precision = "auto", device: str = "auto") -> None:
        self.spec = spec
        self._precision = precision
        self._device = working_device(device)
        self._normalise = Normalise(spec.preprocessing).to(self._device)
        self._preloaded: Backbone | None = None
        self._backbone: Backbone | None = None
        self._lock = threading.Lock()

    def preload(self) -> None:
        """Read the weights now, so that their files may change before the first call."""
        self._preloaded = network_threads(self._device).submit(self._load_finite).result()

    def __call__(self, images: Sequence[Image.Image], advance: Callable[[int], None] | None = None) -> Outputs:
        """Several threads may call it at once."""
        threads = network_threads(self._device)
        with self._lock:
            if self._backbone is None:
                trial = self._crops(images[:TRIAL_PICTURES])
                self._backbone = threads.submit(self._fastest_faithful_backbone, trial).result()
                self._preloaded = None
        run = partial(self._run, self._backbone)
        size = BATCH_SIZES[self._device.type] * (2 if self.spec.preprocessing.size <= SMALL_SIZE else 1)
        parts = [images[start : start + size] for start in range(0, len(images), size)]
        batches = []
        with reusing_memory(), reader_threads() as croppers:
            if self._device.type == "cpu":
                results = threads.map(lambda part: run(self._crops(part)), parts)
            else:
                results = threads.map(run, croppers.map(self._crops, parts))
            # Closing cancels the batches that wait, so that Ctrl-C ends the work at once.
            with closing(cast(Generator[Outputs], results)) as done:
                for batch in done:
                    batches.append(batch)
                    if advance:
                        advance(len(batch.features))
        outputs = Outputs.joined(batches)
        if not np.isfinite(outputs.features).all():
            raise FloatingPointError("its features are not finite (NaN or infinity)")
        return outputs

    def _fastest_faithful_backbone(self, trial: torch.Tensor) -> Backbone:
        """Fold the norms and lower the precision, unless that changes the features of the trial pictures."""
        backbone = self._load()
        network = backbone.network
        fragile = self._precision == "auto" and is_mobile(network)
        with folding_batch_norms(network, spare=backbone.stages()):
            exact = self._run(backbone, trial)
        if uses_bfloat16(self._precision, self._device) and not fragile:
            _lower_to_bfloat16(network)
            prefer_plain_attention(network, self.spec.preprocessing.size, self._device)
        with suppress(RuntimeError):  # an operation that has no bfloat16 form
            if _least_cosine(exact, self._run(backbone, trial)) >= MIN_COSINE:
                return backbone
        return self._load()

    def _load(self) -> Backbone:
        backbone = copy.deepcopy(self._preloaded) if self._preloaded else load_backbone(self.spec)
        backbone.network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return backbone

    def _load_finite(self) -> Backbone:
        backbone = load_backbone(self.spec)
        if not all(weights.isfinite().all() for weights in backbone.network.parameters()):
            raise FloatingPointError("its weights are not finite (NaN or infinity)")
        return backbone

    def _crops(self, images: Sequence[Image.Image]) -> torch.Tensor:
        return stack_crops(images, self.spec.preprocessing)

    @torch.inference_mode()
    def _run(self, backbone: Backbone, crops: torch.Tensor) -> Outputs:
        pixels = self._normalise(crops.to(self._device))
        features, logits, depths = backbone.embed(pixels, depths=True)
        return Outputs(_array(features), None if logits is None else _array(logits), tuple(map(_array, depths)))


def _array(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()


def _lower_to_bfloat16(network: torch.nn.Module) -> None:
    """All but the first convolution, where rounding the pixels costs the most and precision the least."""
    stem = next((layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)), None)
    if stem is not None:
        exact = {name: value.detach() for name, value in stem.state_dict().items()}
        network.bfloat16()
        stem.load_state_dict(exact, assign=True)
        stem.register_forward_hook(lambda _layer, _inputs, output: output.bfloat16())


def _least_cosine(first: Outputs, second: Outputs) -> float:
    return float(torch.cosine_similarity(torch.tensor(first.features), torch.tensor(second.features)).min())
