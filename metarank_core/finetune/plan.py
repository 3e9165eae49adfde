"""Everything random about a run, drawn beforehand, so that a step only reads tensors."""

import math
from dataclasses import dataclass

import torch

from metarank_core.metrics.objectives import SHARE_POWER
from metarank_core.recipe import Objective, Recipe

WIDEST_ASPECT = 4 / 3


@dataclass(frozen=True)
class Plan:
    rows: torch.Tensor  # (steps, batch): which pictures
    crops: torch.Tensor  # (steps, batch, 2, 3): the affine map from each input to its picture
    schedule: torch.Tensor  # (steps,): the share of the full learning rate


def draw_plan(recipe: Recipe, steps: int, labels: torch.Tensor, objective: Objective = "accuracy") -> Plan:
    random = torch.Generator().manual_seed(recipe.seed)
    shape = (steps, recipe.batch_size)
    rows = draw_rows(class_weights(labels, objective), math.prod(shape), random).view(shape)
    warm = int(recipe.warm_up * steps)
    rising = torch.arange(1, warm + 1) / max(warm, 1)
    falling = torch.cos(torch.arange(steps - warm) / (steps - warm) * math.pi / 2) ** 2
    return Plan(rows, draw_crops(recipe, shape, random), torch.cat([rising, falling]))


def class_weights(labels: torch.Tensor, objective: Objective) -> torch.Tensor:
    """How often each row is drawn, at least 1, so that the classes weigh in training as they do in the objective."""
    sizes = labels.bincount().double()
    return (sizes.max() / sizes[labels]) ** (1 - SHARE_POWER[objective])


def draw_rows(weights: torch.Tensor, count: int, random: torch.Generator) -> torch.Tensor:
    """Shuffled epochs, each of which holds a row as many times as its weight."""
    epoch = torch.arange(len(weights)).repeat_interleave(
        weights.cumsum(0).round().long().diff(prepend=torch.tensor([0]))
    )
    orders = [torch.randperm(len(epoch), generator=random)[:count] for _ in range(math.ceil(count / len(epoch)))]
    return epoch[torch.cat(orders)[:count]]


def draw_crops(recipe: Recipe, shape: tuple[int, int], random: torch.Generator) -> torch.Tensor:
    def uniform(low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=random)

    area, aspect = uniform(recipe.least_crop, 1), WIDEST_ASPECT ** uniform(-1, 1)
    crops = torch.zeros(*shape, 2, 3)
    for axis, extent in enumerate((area * aspect, area / aspect)):
        length = extent.sqrt().clamp(max=1)
        crops[..., axis, axis] = length
        crops[..., axis, 2] = uniform(-1, 1) * (1 - length)
    if recipe.flip is True:
        crops[..., 0, 0] *= torch.where(uniform(0, 1) < 0.5, -1, 1)
    return crops
