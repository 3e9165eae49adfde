"""Everything random about a run, drawn beforehand, so that a step only reads tensors."""

import math
from dataclasses import dataclass

import torch

from metarank_core.recipe import Recipe

WIDEST_ASPECT = 4 / 3


@dataclass(frozen=True)
class Plan:
    rows: torch.Tensor  # (steps, batch): which pictures
    crops: torch.Tensor  # (steps, batch, 2, 3): the affine map from each input to its picture
    schedule: torch.Tensor  # (steps,): the share of the full learning rate


def draw_plan(recipe: Recipe, steps: int, pictures: int) -> Plan:
    random = torch.Generator().manual_seed(recipe.seed)
    shape = (steps, recipe.batch_size)
    epochs = [torch.randperm(pictures, generator=random) for _ in range(math.ceil(math.prod(shape) / pictures))]

    def uniform(low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=random)

    area, aspect = uniform(recipe.least_crop, 1), WIDEST_ASPECT ** uniform(-1, 1)
    crops = torch.zeros(*shape, 2, 3)
    for axis, extent in enumerate((area * aspect, area / aspect)):
        length = extent.sqrt().clamp(max=1)
        crops[..., axis, axis] = length
        crops[..., axis, 2] = uniform(-1, 1) * (1 - length)
    if recipe.flip:
        crops[..., 0, 0] *= torch.where(uniform(0, 1) < 0.5, -1, 1)

    warm = int(recipe.warm_up * steps)
    rising = torch.arange(1, warm + 1) / max(warm, 1)
    falling = torch.cos(torch.arange(steps - warm) / (steps - warm) * math.pi / 2) ** 2
    return Plan(torch.cat(epochs)[: math.prod(shape)].view(shape), crops, torch.cat([rising, falling]))
