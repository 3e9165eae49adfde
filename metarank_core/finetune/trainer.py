"""A network with its optimiser and its training step, on a CPU, a CUDA card or Apple's GPU."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from metarank_core.features.device import is_mobile, prefer_plain_attention, uses_bfloat16
from metarank_core.features.memory import reusing_memory
from metarank_core.features.pixels import Normalise
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.pictures import DecodedPictures, square_of
from metarank_core.recipe import Recipe
from metarank_core.settings import Precision
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.loading import load_backbone
from metarank_core.zoo.spec import ModelSpec

# Heads are padded to a multiple of this, so that one captured step serves most datasets.
HEAD_MULTIPLE = 128
UNUSED_LOGIT = -1e4
WARM_UP_STEPS = 3
EVALUATION_BATCHES = {"cpu": 8, "mps": 32, "cuda": 128}
# Batch normalisation needs this many pictures.
MIN_PART = 2

logger = logging.getLogger(__name__)


def head_width(classes: int) -> int:
    return -(-classes // HEAD_MULTIPLE) * HEAD_MULTIPLE


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for it."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)


class Trainer:
    """The step reads only tensors that stay in place. CUDA therefore replays it as a graph, on its own stream.

    It trains the parameters that require gradients. A batch that does not fit in memory is taken in parts.
    """

    def __init__(
        self,
        spec: ModelSpec,
        backbone: Backbone,
        head: nn.Module,
        width: int,
        recipe: Recipe,
        bfloat16: bool,
    ) -> None:
        self.spec, self.network, self.head, self.bfloat16 = spec, backbone.network, head, bfloat16
        self.device = device = next(head.parameters()).device
        self._layout = training_layout(self.network, device)
        self._recipe, self.classes = recipe, width
        self._start = {name: value.to("cpu", copy=True) for name, value in self.network.state_dict().items()}
        self._part, self._evaluation_batch = recipe.batch_size, EVALUATION_BATCHES[device.type]

        batch, side = recipe.batch_size, square_of(spec.preprocessing).size
        self._normalise = Normalise(spec.preprocessing).to(device)
        self._pixels = torch.zeros(batch, side, side, 3, dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
        self._labels = torch.zeros(batch, dtype=torch.long, device=device)
        self._crops = torch.eye(2, 3, device=device).repeat(batch, 1, 1)
        self._padding = torch.zeros(width, device=device)

        self._trained = [each for each in self.network.parameters() if each.requires_grad]
        in_head, is_cuda = set(head.parameters()), device.type == "cuda"
        groups = ([each for each in self._trained if each not in in_head], list(head.parameters()))
        self._optimiser = torch.optim.AdamW(
            [{"params": group, "lr": torch.zeros((), device=device) if is_cuda else 0.0} for group in groups],
            weight_decay=recipe.weight_decay,
            fused=True,
            capturable=is_cuda,
        )
        self._stream = torch.cuda.Stream(device) if is_cuda else None
        self.graph: torch.cuda.CUDAGraph | None = None

    @classmethod
    def of(cls, spec: ModelSpec, width: int, recipe: Recipe, precision: Precision, device: torch.device) -> Self:
        """Under a zeroed head."""
        backbone, head, bfloat16 = trainable(spec, width, precision, device)
        _freeze(backbone, recipe.frozen_share, torch.zeros(MIN_PART, *spec.preprocessing.shape, device=device))
        return cls(spec, backbone, head, width, recipe, bfloat16).captured()

    def captured(self) -> Self:
        """A model that branches on its data, or reads a value back from the GPU, keeps its plain step."""
        if self._stream:
            try:
                self.graph = self._capture()
            except RuntimeError as error:
                logger.info("Training without a CUDA graph: %s", error)
            self.reset(self.classes)
        return self

    def reset(self, classes: int) -> None:
        """Back to the first weights and an empty optimiser."""
        self.wait()
        self.network.load_state_dict(self._start)
        for state in self._optimiser.state.values():
            for value in state.values():
                value.zero_()
        self.classes = classes
        self._padding.fill_(UNUSED_LOGIT)[:classes] = 0
        self.wait()

    def train(self, pictures: DecodedPictures, rows: torch.Tensor, crops: torch.Tensor, rates: Sequence[float]) -> None:
        """One step, at the backbone's and the head's rate."""
        with self._own_stream():
            inputs = ((self._pixels, pictures.take(rows)), (self._labels, pictures.labels[rows]), (self._crops, crops))
            for held, value in inputs:
                held.copy_(value, non_blocking=held.is_cuda)
            for group, rate in zip(self._optimiser.param_groups, rates, strict=True):
                group["lr"] = group["lr"].fill_(rate) if self._stream else rate
            self._step()

    def timed_step(self) -> float:
        """The seconds of a step, on blank pictures."""
        with reusing_memory(), self._own_stream():
            for _ in range(2):  # the first warms up
                began = time.perf_counter()
                self._step()
                self.wait()
        return time.perf_counter() - began

    @torch.no_grad()
    def evaluate(self, pictures: DecodedPictures) -> Evaluation:
        self.wait()
        self.network.eval()
        batches = []
        done = 0
        while done < len(pictures):
            rows = torch.arange(done, min(done + self._evaluation_batch, len(pictures)))
            try:
                batches.append(self._logits(pictures.take(rows))[:, : self.classes].cpu())
                done += len(rows)
            except RuntimeError as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self._evaluation_batch = len(rows) // 2
        return Evaluation.of(torch.cat(batches).numpy(), pictures.labels.numpy())

    def wait(self) -> None:
        """A GPU works behind the steps that are queued for it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type == "mps":
            torch.mps.synchronize()

    def trained_backbone(self, spec: ModelSpec) -> tuple[Backbone, nn.Module]:
        """A copy on the CPU, and its head. `spec` may have another size than that of the training."""
        self.wait()
        backbone = load_backbone(spec)
        head = backbone.new_head(self.classes)
        for own, trained in zip(head.parameters(), self.head.parameters(), strict=True):
            own.data.copy_(trained.data[: self.classes])
        # The head is padded, and a position embedding for another size stays as it was pretrained.
        shapes = {name: value.shape for name, value in backbone.network.state_dict().items()}
        fitting = {name: value for name, value in self.network.state_dict().items() if value.shape == shapes[name]}
        backbone.network.load_state_dict(fitting, strict=False)
        return backbone, head

    def state(self) -> dict[str, torch.Tensor]:
        """All that a step changes, on the CPU."""
        self.wait()
        tensors = {f"network/{name}": value for name, value in self.network.state_dict().items()}
        for number, parameter in enumerate(self._trained):
            tensors |= {f"{number}/{name}": value for name, value in self._optimiser.state[parameter].items()}
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in tensors.items()
        }

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        """In place, since a graph holds on to its tensors."""
        self.network.load_state_dict({name: state[f"network/{name}"] for name in self._start})
        for number, parameter in enumerate(self._trained):
            held = self._optimiser.state[parameter]
            for name in (name for name in ("step", "exp_avg", "exp_avg_sq") if f"{number}/{name}" in state):
                blank = torch.zeros((), device=self.device) if name == "step" else torch.zeros_like(parameter)
                held.setdefault(name, blank).copy_(state[f"{number}/{name}"])
        self.wait()

    def _own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _logits(self, pixels: torch.Tensor) -> torch.Tensor:
        with self._precision():
            return self.network(self._inputs(pixels)).float() + self._padding

    def _inputs(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._normalise(pixels).contiguous(memory_format=self._layout)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if self.bfloat16 else nullcontext()

    def _step(self) -> None:
        if self.graph:
            self.graph.replay()
            return
        while not self._fits():
            self._part = math.ceil(self._part / 2)
        self._update()

    def _fits(self) -> bool:
        """Compute the gradients, unless that takes too much memory and smaller parts might not."""
        try:
            self._backward()
        except RuntimeError as error:
            if self._part < 2 * MIN_PART or not is_out_of_memory(error):
                raise
            logger.info("%s does not fit in memory with %d pictures at once", self.spec.name, self._part)
            return False
        return True

    def _backward(self) -> None:
        size, batch = self.spec.preprocessing.size, len(self._labels)
        self.network.train()
        for layer in self.network.modules():
            # A frozen layer keeps its statistics too.
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and not layer.weight.requires_grad:
                layer.eval()
        self._optimiser.zero_grad()
        parts = min(math.ceil(batch / self._part), batch // MIN_PART)
        inputs = (each.tensor_split(parts) for each in (self._pixels, self._labels, self._crops))
        for pixels, labels, crops in zip(*inputs, strict=True):
            grid = functional.affine_grid(crops, [len(crops), 3, size, size], align_corners=False)
            logits = self._logits(functional.grid_sample(pixels.float(), grid, "bilinear", "reflection", False))
            loss = functional.cross_entropy(logits, labels, reduction="sum") / batch
            loss.backward()

    def _update(self) -> None:
        nn.utils.clip_grad_norm_(self._trained, self._recipe.clip_norm, foreach=self.device.type != "mps")
        self._optimiser.step()

    def _capture(self) -> torch.cuda.CUDAGraph:
        self.wait()
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the current stream even if a failed capture does not.
        with self._own_stream():
            # These let cuDNN choose its kernels and the optimiser allocate its state; `reset` undoes them.
            for _ in range(WARM_UP_STEPS):
                self._backward()
                self._update()
            self._optimiser.zero_grad()
            with torch.cuda.graph(graph, stream=self._stream):
                self._backward()
                self._update()
        return graph


def trainable(
    spec: ModelSpec, width: int, precision: Precision, device: torch.device
) -> tuple[Backbone, nn.Module, bool]:
    """The model on the device, its new head, and whether to train it in bfloat16."""
    backbone = load_backbone(spec)
    head = backbone.new_head(width)
    layout = training_layout(backbone.network, device)
    backbone.network.requires_grad_(True).to(device, memory_format=layout)  # type: ignore[call-overload]
    slower = precision == "auto" and device.type == "cpu" and is_mobile(backbone.network)
    if bfloat16 := uses_bfloat16(precision, device) and not slower:
        prefer_plain_attention(backbone.network, spec.preprocessing.size, device)
    return backbone, head, bfloat16


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Dropout on a CPU draws from torch's global generator, which the caller gets back as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def training_layout(network: nn.Module, device: torch.device) -> torch.memory_format:
    """Channels last is faster, but with AVX-512 it crashes on the gradients of a narrow, strided 1x1 convolution."""
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    strided = (each for each in convolutions if each.kernel_size == (1, 1) and each.stride != (1, 1))
    would_crash = any(each.in_channels % 16 for each in strided)
    is_plain = device.type == "mps" or (device.type == "cpu" and would_crash)
    return torch.contiguous_format if is_plain else torch.channels_last


def _freeze(backbone: Backbone, share: float, blank: torch.Tensor) -> None:
    """Freeze all that runs before the end of that share of the stages."""
    stages = backbone.stages()
    if not (count := int(share * len(stages))):
        return
    outputs: list[Any] = []
    with stages[count - 1].register_forward_hook(lambda _stage, _inputs, output: outputs.append(output)):
        backbone.network(blank)
    if isinstance(outputs[0], torch.Tensor):
        parameters = list(backbone.network.parameters())
        gradients = torch.autograd.grad(outputs[0].sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)
