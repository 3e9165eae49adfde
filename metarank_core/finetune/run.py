"""The fine-tuning of one model by a recipe, at each of its learning rates."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from numpy.typing import NDArray

from metarank_core.features.memory import reusing_memory
from metarank_core.finetune.data import TrainerCache, TrainingData
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.pictures import DecodedPictures, as_trained, as_used
from metarank_core.finetune.plan import Plan, draw_plan
from metarank_core.finetune.trainer import Trainer, head_width, seeded
from metarank_core.recipe import MAX_STEPS, Recipe, Training
from metarank_core.settings import Precision
from metarank_core.zoo.catalogue import kin_learning_rates, recipe_for
from metarank_core.zoo.spec import ModelSpec

# A GPU is waited for now and then, to keep the clock true.
STEPS_BETWEEN_WAITS = 16
# `rate_factor` raises no learning rate above this. A model with higher ones gets the middle of its own.
MAX_RAISED_RATE = 1e-4


def learning_rates(spec: ModelSpec, recipe: Recipe) -> list[float]:
    own = kin_learning_rates(spec)
    if recipe.learning_rates or not recipe.rate_factor:
        return list(dict.fromkeys(recipe.learning_rates or own))
    if min(own) > MAX_RAISED_RATE:
        return [statistics.geometric_mean(own)]
    return [min(recipe.rate_factor * max(own), max(*own, MAX_RAISED_RATE))]


class Run:
    """It can be saved and resumed. `spec` is the model as it will be used."""

    def __init__(
        self,
        spec: ModelSpec,
        training: Training,
        trainers: dict[float, Trainer],
        pictures: Mapping[str, DecodedPictures],
        plan: Plan,
    ) -> None:
        self.spec = spec
        self.training = training
        self.trainers = trainers
        self.pictures = pictures
        self._plan = plan
        self.done = 0
        self.seconds = 0.0

    @classmethod
    def start(
        cls,
        spec: ModelSpec,
        data: TrainingData,
        training: Training,
        precision: Precision,
        cache: TrainerCache | None = None,
    ) -> Self:
        recipe = recipe_for(spec, training.recipe)
        training = training.model_copy(update={"recipe": recipe})
        classes = len(data.splits.classes)
        used = as_used(spec, recipe, data.view)
        trained = as_trained(used, recipe)
        rates = learning_rates(spec, recipe)
        options = (head_width(classes), recipe, precision, data.device)
        cache = cache or TrainerCache()
        trainers = cache.get(len(rates), (trained.key, *options), lambda: Trainer.of(trained, *options))
        for trainer in trainers:
            trainer.reset(classes)
        pictures = data.decoded_for(used.preprocessing)
        plan = draw_plan(recipe, training.steps, pictures["train"].labels, training.objective)
        return cls(used, training, dict(zip(rates, trainers, strict=True)), pictures, plan)

    @property
    def seen(self) -> list[int]:
        """The rows of the training split that it has learnt from."""
        return self._plan.rows[: self.done].unique().tolist()

    def train(self, deadline: float = math.inf, after_step: Callable[[float], None] | None = None) -> None:
        """To the last step. If that would be after the deadline, the schedule is shortened to end on it.

        The deadline is a moment of `time.monotonic`. `after_step` is told the share of the schedule that is done.
        """
        steps = self.training.steps
        began = time.monotonic()
        first = self.done
        earlier_seconds = self.seconds
        affordable = math.inf if began < deadline else 0
        with reusing_memory():
            while self.done < steps and affordable >= 0.5:
                reached = (self.done + 0.5) / min(self.done + affordable, steps)
                self._step(float(self._plan.schedule[min(int(reached * steps), steps - 1)]))
                now = time.monotonic()
                self.seconds = earlier_seconds + now - began
                if self.done == first + 1:
                    # The first step also warms up, so it says little about the others.
                    warm = now
                    affordable = math.inf if now < deadline else 0
                else:
                    affordable = (deadline - now) * (self.done - first - 1) / max(now - warm, 1e-9)
                if after_step:
                    after_step(reached)

    def validate(self) -> dict[float, Evaluation]:
        """By learning rate, best first."""
        found = {rate: trainer.evaluate(self.pictures["validation"]) for rate, trainer in self.trainers.items()}
        return dict(sorted(found.items(), key=lambda item: item[1].sort_key(self.training.objective), reverse=True))

    def checkpoint(self) -> dict[str, NDArray[Any]]:
        tensors = {"progress": torch.tensor([self.done, self.seconds], dtype=torch.float64)}
        for rate, trainer in self.trainers.items():
            tensors |= {f"{rate}:{name}": value for name, value in trainer.state().items()}
        return {name: value.numpy() for name, value in tensors.items()}

    def resume(self, checkpoint: Mapping[str, NDArray[Any]]) -> None:
        """A checkpoint of other learning rates is ignored."""
        states: dict[str, dict[str, torch.Tensor]] = {}
        for key, array in checkpoint.items():
            run, _, name = key.partition(":")
            states.setdefault(run, {})[name] = torch.tensor(array)
        if states.keys() == {"progress", *map(str, self.trainers)}:
            for rate, trainer in self.trainers.items():
                trainer.restore(states[str(rate)])
            self.done, self.seconds = int(checkpoint["progress"][0]), float(checkpoint["progress"][1])

    def _step(self, share: float) -> None:
        """Each learning rate in turn, which overlaps them on a GPU."""
        recipe = self.training.recipe
        for rate, trainer in self.trainers.items():
            with seeded(recipe.seed * MAX_STEPS + self.done):
                rates = (share * rate, share * recipe.head_rate)
                trainer.train(self.pictures["train"], self._plan.rows[self.done], self._plan.crops[self.done], rates)
        self.done += 1
        if self.done % STEPS_BETWEEN_WAITS == 0 or self.done in (1, 2, self.training.steps):
            trainer.wait()
