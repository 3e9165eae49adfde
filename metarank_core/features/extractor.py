"""Run one network over images, as fast as the hardware allows."""

import copy
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from metarank_core.datasets.reading import reader_threads
from metarank_core.features.device import working_device
from metarank_core.features.memory import reusing_memory
from metarank_core.features.outputs import Outputs
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.features.speedups import SpedUp, sped_up
from metarank_core.features.threads import network_threads
from metarank_core.settings import Precision
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.spec import ModelSpec

# Small batches keep a CPU's activations in its cache.
BATCH_SIZES = {"cpu": 4, "mps": 32, "cuda": 64}
# Up to this many pixels a side, a batch is twice as large.
SMALL_SIZE = 160


class Extractor:
    """Gives the input of a model's last linear layer, its logits where it has a head, and its earlier depths.

    It runs a copy of `backbone`, or else the spec's own weights. Several threads may call it at once.
    """

    def __init__(
        self,
        spec: ModelSpec,
        precision: Precision = "auto",
        device: str = "auto",
        *,
        int8: bool = True,
        depths: bool = True,
        backbone: Backbone | None = None,
    ) -> None:
        self.spec = spec
        self._precision = precision
        self._device = working_device(device)
        self._allows_int8 = int8
        self._depths = depths
        self._given = backbone
        self._normalise = Normalise(spec.preprocessing).to(self._device)
        self._loaded: SpedUp | None = None
        self._lock = threading.Lock()

    def load(self) -> SpedUp:
        """The first call does this too. Afterwards, the model's files may change."""
        with self._lock:
            if self._loaded is None:
                options = (self.spec.preprocessing, self._precision, self._device, self._allows_int8)
                self._loaded = network_threads(self._device).submit(sped_up, self._new_backbone, *options).result()
                self._given = None
            return self._loaded

    def __call__(self, images: Sequence[Image.Image], advance: Callable[[int], None] | None = None) -> Outputs:
        threads = network_threads(self._device)
        backbone = self.load().backbone
        size = BATCH_SIZES[self._device.type] * (2 if self.spec.preprocessing.size <= SMALL_SIZE else 1)
        parts = [images[start : start + size] for start in range(0, len(images), size)]
        batches = []
        with reusing_memory(), reader_threads() as croppers:
            if self._device.type == "cpu":
                results = threads.map(lambda part: self._run(backbone, self._crops(part)), parts)
            else:
                results = threads.map(lambda crops: self._run(backbone, crops), croppers.map(self._crops, parts))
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

    def _new_backbone(self) -> Backbone:
        backbone = copy.deepcopy(self._given) if self._given else load_backbone(self.spec)
        if not all(weights.sum().isfinite() for weights in backbone.network.parameters()):
            raise FloatingPointError("its weights are not finite (NaN or infinity)")
        backbone.network.eval().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return backbone

    def _crops(self, images: Sequence[Image.Image]) -> torch.Tensor:
        return stack_crops(images, self.spec.preprocessing)

    @torch.inference_mode()
    def _run(self, backbone: Backbone, crops: torch.Tensor) -> Outputs:
        pixels = self._normalise(crops.to(self._device))
        features, logits, depths = backbone.embed(pixels, self._depths)
        return Outputs(_array(features), None if logits is None else _array(logits), tuple(map(_array, depths)))


def _array(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()
