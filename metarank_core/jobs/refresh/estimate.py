"""How long a refresh would take."""

from dataclasses import dataclass

from metarank_core.jobs.refresh.plan import RefreshPlan
from metarank_core.jobs.refresh.work import Work
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import read_tables
from metarank_core.recipe import Recipe
from metarank_core.samples import SAMPLE_SIZES
from metarank_core.zoo.spec import ModelSpec

TIMED_BATCH = 8
# Training on a picture costs about this many passes without gradients.
PASSES_PER_TRAINING = 3


@dataclass(frozen=True)
class Estimate:
    dataset: str
    model: str
    # "scores", "accuracy", or the names of recipes with a fitted head.
    needs: list[str]
    seconds: float


def estimate(store: Store, plan: RefreshPlan) -> list[Estimate]:
    """For one worker: from the store's own runs of a model, or else from a few steps on this machine."""
    past = read_tables(store, plan.snapshot, ["accuracies"])["accuracies"].dropna(subset=["seconds"])
    longest = past[past["steps"] == past.groupby("model")["steps"].transform("max")]
    step_seconds = (longest["seconds"] / longest["steps"]).groupby(longest["model"]).median().to_dict()
    estimates = []
    for work in plan.work:
        if model := work.model:
            if model.identity not in step_seconds:
                step_seconds[model.identity] = _timed_step(model, work)
            passes = min(work.dataset.sizes["train"], SAMPLE_SIZES[-1]) if work.metrics else 0
            passes += sum(work.dataset.sizes.values()) * sum(each.recipe.head == "fitted" for each in work.trainings)
            steps = passes / (2 * Recipe().batch_size * PASSES_PER_TRAINING) + sum(
                each.steps for each in work.trainings
            )
            estimates.append(
                Estimate(
                    work.dataset.name, model.name, list(work.paths), round(steps * step_seconds[model.identity], 1)
                )
            )
    return estimates


def _timed_step(spec: ModelSpec, work: Work) -> float:
    """The seconds of a whole batch at each of two learning rates."""
    from metarank_core.features.device import working_device
    from metarank_core.finetune.trainer import Trainer, head_width

    trainer = Trainer.of(
        spec, head_width(2), Recipe(batch_size=TIMED_BATCH), work.precision, working_device(work.device)
    )
    return trainer.timed_step() * 2 * Recipe().batch_size / TIMED_BATCH
