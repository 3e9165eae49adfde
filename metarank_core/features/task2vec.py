"""Task2Vec (Achille et al., ICCV 2019): a task as the diagonal Fisher information of a fixed probe network."""

import numpy as np
import torch
from torch.nn import functional

from metarank_core.datasets.sampling import Sample
from metarank_core.features.outputs import Outputs
from metarank_core.features.pixels import Normalise, stack_crops
from metarank_core.zoo.loading import load_network
from metarank_core.zoo.spec import ModelSpec

# The filters of the encoder's last stage, where tasks differ the most: 96 in each layer.
LAYERS = ("blocks.4.0.conv_pwl", "blocks.4.1.conv_pwl", "blocks.4.2.conv_pwl")
BATCH_SIZE = 16
HEAD_PENALTY = 1e-2
HEAD_ROUNDS = 50


def task2vec(encoder: ModelSpec, sample: Sample, outputs: Outputs) -> dict[str, float]:
    """The logarithm of each filter's mean squared gradient, with labels drawn from a head fitted to the sample."""
    labels = torch.from_numpy(np.unique(sample.labels, return_inverse=True)[1])
    head = _fitted_head(torch.tensor(outputs.features), labels)
    network, normalise = load_network(encoder).requires_grad_(False), Normalise(encoder.preprocessing)
    seen: list[tuple[torch.Tensor, torch.Tensor]] = []
    for name in LAYERS:
        network.get_submodule(name).register_forward_hook(
            lambda _layer, inputs, output: seen.append((inputs[0].detach(), output.requires_grad_()))
        )

    random = torch.Generator().manual_seed(0)
    squares = []
    for start in range(0, len(sample), BATCH_SIZE):
        seen.clear()
        pixels = normalise(stack_crops(sample.images[start : start + BATCH_SIZE], encoder.preprocessing))
        logits = network.forward_head(network.forward_features(pixels), pre_logits=True) @ head
        drawn = torch.multinomial(logits.detach().softmax(1), 1, generator=random)[:, 0]
        loss = functional.cross_entropy(logits, drawn, reduction="sum")
        gradients = torch.autograd.grad(loss, [output for _, output in seen])
        # For a 1x1 convolution, this product is each picture's own gradient of the weights.
        by_layer = [
            torch.einsum("nohw,nihw->noi", gradient, inputs).square().mean(2)
            for gradient, (inputs, _) in zip(gradients, seen, strict=True)
        ]
        squares.append(torch.cat(by_layer, 1))
    fisher = torch.cat(squares).mean(0).clamp(min=1e-30).log()
    return {f"task2vec:{position:03d}": value for position, value in enumerate(fisher.tolist())}


def _fitted_head(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    weights = torch.zeros(features.shape[1], int(labels.max()) + 1, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=HEAD_ROUNDS, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(features @ weights, labels) + HEAD_PENALTY * weights.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    return weights.detach()
