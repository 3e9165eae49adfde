"""Fine-tuning whose schedule follows the clock, so that it ends on time however busy the machine is."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray

from metarank_core.features.device import working_device
from metarank_core.features.memory import reusing_memory
from metarank_core.finetune.heads import LinearHead, set_head
from metarank_core.finetune.pictures import DecodedPictures
from metarank_core.finetune.plan import class_weights, draw_crops, draw_rows
from metarank_core.finetune.sweep import STEPS_BETWEEN_WAITS, learning_rates
from metarank_core.finetune.trainer import Trainer, seeded, trainable
from metarank_core.recipe import Recipe
from metarank_core.settings import Settings
from metarank_core.zoo.backbone import Backbone
from metarank_core.zoo.spec import ModelSpec

# A short run on a CPU gains more from many steps than from large ones.
CPU_BATCH, GPU_BATCH = 16, 32
RECIPE = Recipe(head_rate=1e-3, least_crop=0.6)
SMOOTHING = 0.1
# A model's usual rates suit a run of this many draws. A shorter one takes a higher rate, up to a factor and a limit.
USUAL_DRAWS, MAX_RATE_FACTOR, MAX_RAISED_RATE = 4800, 2.5, 1e-4


class Effort(NamedTuple):
    """How to train a model that will see pictures as `spec` says."""

    spec: ModelSpec
    # It learns from smaller pictures, which costs far less than it loses, and its first stages may stay frozen.
    training_size: int
    frozen_share: float
    # The pictures that there is time to draw.
    draws: float
    # From 0, if the pretrained features suit the task, to 1, if they must change much.
    misfit: float

    @property
    def training_spec(self) -> ModelSpec:
        """Its random crops are taken from the full-size picture."""
        seen = self.spec.preprocessing
        smaller = seen.model_copy(update={"size": self.training_size, "crop": self.training_size / seen.size})
        return self.spec.model_copy(update={"preprocessing": smaller})

    @property
    def learning_rate(self) -> float:
        """Between the model's lowest and highest rate. A high one ruins features that were good already."""
        rates = learning_rates(self.spec)
        usual = min(rates) ** (1 - self.misfit) * max(rates) ** self.misfit
        raised = usual * min(max(USUAL_DRAWS / self.draws, 1), MAX_RATE_FACTOR)
        return float(f"{min(raised, max(*rates, MAX_RAISED_RATE)):.2g}")


class TimedRun:
    """A linear warm-up and decay over `steps` or over the time, whichever runs out first."""

    def __init__(
        self, trainer: Trainer, pictures: DecodedPictures, recipe: Recipe, effort: Effort, settings: Settings
    ) -> None:
        self.trainer, self._pictures, self._recipe, self._effort = trainer, pictures, recipe, effort
        self._settings, self.done = settings, 0
        self.seen: set[int] = set()

    @classmethod
    def start(
        cls, effort: Effort, head: LinearHead, pictures: DecodedPictures, max_draws: int, settings: Settings
    ) -> Self:
        """From a head that is fitted to the frozen features."""
        device, classes, spec = working_device(settings.device), len(head.bias), effort.training_spec
        backbone, layer, bfloat16 = trainable(spec, classes, settings.precision, device)
        set_head(layer, head)
        blank = torch.zeros(2, spec.preprocessing.shape[0], effort.training_size, effort.training_size, device=device)
        frozen_share = _freeze(backbone, effort.frozen_share, blank)
        effort = effort._replace(frozen_share=frozen_share, draws=min(effort.draws, max_draws))
        stated = settings.stated_recipe
        batch = stated.get("batch_size", CPU_BATCH if device.type == "cpu" else GPU_BATCH)
        planned = {"steps": math.ceil(max_draws / batch), "batch_size": batch}
        # There is time for one learning rate.
        rate = min(stated.get("learning_rates") or [effort.learning_rate])
        recipe = RECIPE.model_copy(update=planned | stated | {"learning_rates": (rate,)})
        trainer = Trainer(spec, backbone, layer, classes, recipe, bfloat16, SMOOTHING).captured()
        return cls(trainer, pictures, recipe, effort, settings)

    @property
    def recipe(self) -> dict[str, Any]:
        return self._recipe.model_dump(exclude={"learning_rates"}) | {
            "steps": self.done,
            "learning_rate": self._recipe.learning_rates[0],
            "schedule": "linear",
            "label_smoothing": SMOOTHING,
            "first_head": "ridge regression",
            "frozen_share": self._effort.frozen_share,
            "training_size": self._effort.training_size,
        }

    def learn(self, held_out: NDArray[Any], deadline: float, report: Callable[[int], None]) -> None:
        """Without the rows that are held out."""
        recipe, began, rows = self._recipe, time.monotonic(), torch.from_numpy(~held_out).nonzero()[:, 0]
        assert recipe.steps
        shape, random = (recipe.steps, recipe.batch_size), torch.Generator().manual_seed(recipe.seed)
        weights = class_weights(self._pictures.labels[rows], self._settings.objective)
        batches = rows[draw_rows(weights, math.prod(shape), random)].view(shape)
        with reusing_memory():
            for batch, crops in zip(batches, draw_crops(recipe, shape, random), strict=True):
                # Where the schedule will be halfway through this step.
                by_time = (time.monotonic() - began) * (1 + 0.5 / max(self.done, 1)) / max(deadline - began, 1e-9)
                if (reached := max(by_time, (self.done + 0.5) / recipe.steps)) >= 1:
                    break
                share = min(reached / recipe.warm_up, (1 - reached) / (1 - recipe.warm_up))
                with seeded(self.done):
                    rates = (share * recipe.learning_rates[0], share * recipe.head_rate)
                    self.trainer.train(self._pictures, batch, crops, rates)
                self.done += 1
                self.seen.update(batch.tolist())
                if self.done % STEPS_BETWEEN_WAITS == 0:
                    self.trainer.wait()
                report(int(100 * reached))
        self.trainer.wait()

    def at_full_size(self) -> Trainer:
        """What has been learnt, for pictures of the size at which the model will be used."""
        spec, trained = self._effort.spec, self.trainer
        if self._effort.training_size == spec.preprocessing.size:
            return trained
        backbone, layer, bfloat16 = trainable(spec, trained.classes, self._settings.precision, trained.device)
        learnt, own = trained.network.state_dict(), backbone.network.state_dict()
        # A position embedding has another shape, and stays as it was pretrained.
        fitting = {name: value for name, value in learnt.items() if value.shape == own[name].shape}
        backbone.network.load_state_dict(own | fitting)
        return Trainer(spec, backbone, layer, trained.classes, self._recipe, bfloat16)


def _freeze(backbone: Backbone, share: float, blank: torch.Tensor) -> float:
    """Freeze all that runs before the end of an early stage. Gives the share of the stages that that is."""
    stages, network = backbone.stages(), backbone.network
    if not (count := int(share * len(stages))):
        return 0
    outputs: list[Any] = []
    with stages[count - 1].register_forward_hook(lambda _stage, _inputs, output: outputs.append(output)):
        network(blank)
    if not isinstance(outputs[0], torch.Tensor):
        return 0
    parameters = list(network.parameters())
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(outputs[0].sum(), parameters, allow_unused=True), strict=True
    ):
        parameter.requires_grad_(gradient is None)
    return count / len(stages)
