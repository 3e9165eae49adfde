"""What more pixels and fine-tuning should add to a frozen model, and the most promising way to fine-tune it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from metarank_core.finetune.timed import Effort
from metarank_core.recipe import View
from metarank_core.trials.frozen import FrozenModel
from metarank_core.zoo.spec import ModelSpec

# The shortcuts of a run: the share of the side that it trains at, and of the stages that stay frozen.
TRAINING_SIDE, FROZEN_SHARE = 2 / 3, 1 / 4
# The share of the headroom that they give up.
SHORTCUT_LOSS = 0.05
# A run wins about two thirds of the headroom in this many draws, or in this many epochs if those are more.
SHORT_DRAWS, SHORT_EPOCHS = 1200, 1
# Until it is measured: the share of the errors that twice the side removes, with and without new detail.
SHARPER_GAIN, ENLARGED_GAIN = 0.18, 0.06
# Features with less headroom than the first suit the task, and those with more than the second do not.
FITTING_HEADROOM, MISFITTING_HEADROOM = 6.0, 24.0
# With this much, fine-tuning changes the features so far that the frozen model says little about what pixels will add.
DECISIVE_HEADROOM = 12.0


class Option(NamedTuple):
    """A way to fine-tune, the frozen model that gives its first head, and the figure that it should reach."""

    effort: Effort
    frozen: FrozenModel
    expected: float


@dataclass
class Prospects:
    """Gains are in points. `spec` is the model at its own size, and `pictures` are all that it may learn from."""

    spec: ModelSpec
    frozen: FrozenModel
    pictures: int
    # What a long run should add, and what twice the side should.
    headroom: float
    doubling: float
    misfit: float

    @classmethod
    def of(cls, spec: ModelSpec, frozen: FrozenModel, pictures: int, has_more_detail: bool) -> Self:
        headroom, errors = frozen.headroom(), 100 - frozen.value
        # Fine-tuning can also learn from the pictures that the frozen model had no room for.
        gain = headroom * (1 + math.log2(pictures / len(frozen.rows.labels)) / 4)
        doubling = errors * (SHARPER_GAIN if has_more_detail else ENLARGED_GAIN)
        misfit = (headroom - FITTING_HEADROOM) / (MISFITTING_HEADROOM - FITTING_HEADROOM)
        return cls(spec, frozen, pictures, min(gain, errors), doubling, min(max(misfit, 0), 1))

    def note_gain(self, larger: ModelSpec, gain: float) -> None:
        """What the frozen model was measured to gain at a larger size."""
        if self.headroom < DECISIVE_HEADROOM:
            self.doubling = gain / self._doublings(larger)

    def best_option(
        self, view: View, seconds: Callable[[ModelSpec], float], time_for: Callable[[ModelSpec], float]
    ) -> Option:
        """`seconds` are those of a picture without gradients, and `time_for` those that a model has for training."""
        options = []
        for spec, trained, frozen_share in self._ways(view):
            # Forwards, twice as much backwards where it is not frozen, and the update.
            draws = max(time_for(spec), 0) / (seconds(trained) * (3.5 - 2 * frozen_share))
            reached = 1 - math.exp(-draws / max(SHORT_DRAWS, SHORT_EPOCHS * self.pictures))
            gain = reached * self.headroom * (1 - SHORTCUT_LOSS * bool(frozen_share))
            effort = Effort(spec, trained.preprocessing.size, frozen_share, draws, self.misfit)
            # The pixels alone are no reason for a run that has no time to learn.
            pixels = self.doubling * self._doublings(spec) * min(2 * reached, 1)
            options.append(Option(effort, self.frozen, self.frozen.value + pixels + gain))
        return max(options, key=lambda option: option.expected)

    def _ways(self, view: View) -> Iterator[tuple[ModelSpec, ModelSpec, float]]:
        """The model as it is used, as it is trained, and its frozen share."""
        for side in range(self.frozen.spec.preprocessing.size, self.spec.preprocessing.size + 1, self.spec.size_step):
            spec = self.spec.seeing(view, side)
            yield spec, spec.seeing(view, round(TRAINING_SIDE * side)), FROZEN_SHARE
            yield spec, spec, 0

    def _doublings(self, larger: ModelSpec) -> float:
        return math.log2(larger.preprocessing.size / self.frozen.spec.preprocessing.size)
