"""What a trial costs in seconds, and how much of each recipe a given time buys."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from metarank_core.metrics.classifier import MAX_ANCHORS
from metarank_core.recipe import Recipe
from metarank_core.samples import FIRST_SAMPLE, QUICK_SIDE
from metarank_core.selection.planning.forecast import Setup
from metarank_core.selection.planning.planner import PROBING_SHARE, Option
from metarank_core.zoo.catalogue import gmacs, kin_learning_rates, recipe_for
from metarank_core.zoo.spec import LARGEST_DEFAULT_SIZE, ModelSpec

# Attention grows a little faster than the pixels do.
SIZE_POWER = 2.1
# A training sample costs this many images of inference, which runs in a faster arithmetic.
TRAINING_PASSES = 4.5
# Of one multiplication in the classifier's fit, which is cubic in its rows.
FIT_SECONDS = 4e-11
# A trial builds, saves and tests its network in about the time of loading it this often.
LOADS = 4
# The largest share of the time that is kept for the test, and the most images that it is kept for.
TESTING_SHARE = 0.35
MAX_TESTED = 1000
# The first model is saved after at most this many seconds of its network.
LONGEST_FIRST_TRIAL = 30


class Speed(NamedTuple):
    """The seconds that a network takes to load, and for an image of `size` pixels a side."""

    loading: float
    image: float
    size: int

    @classmethod
    def nominal(cls, spec: ModelSpec, gmacs_per_second: float) -> Self:
        """From the model's size alone."""
        parameters = spec.parameters or 25e6
        usual = spec.resized("whole", LARGEST_DEFAULT_SIZE)
        work = gmacs(usual) or parameters / 4e6
        # Small networks wait for memory more than they compute.
        image = max(work, 2 * math.sqrt(work)) / gmacs_per_second
        return cls(0.1 + parameters / 5e7, image, usual.preprocessing.size)

    def at(self, size: int) -> float:
        return self.image * (size / self.size) ** SIZE_POWER


class Way(NamedTuple):
    """A recipe as it applies to one model. A frozen one has no samples."""

    model: str
    recipe: str
    size: int
    training_size: int
    # Those of the whole recipe, and the cost of each in images at `training_size`.
    samples: int
    passes: float

    @classmethod
    def of(cls, spec: ModelSpec, name: str, recipe: Recipe, images: int) -> Self:
        size = spec.nearest_size(recipe.size or spec.preprocessing.size)
        samples = recipe.steps_for(images) * recipe_for(spec, recipe).batch_size
        if not samples:
            return cls(spec.identity, name, size, 0, 0, 0)
        runs = len(recipe.learning_rates) or (1 if recipe.rate_factor else len(kin_learning_rates(spec)))
        # Two of three passes go backwards, and stop at the frozen stages.
        passes = runs * TRAINING_PASSES * (1 - 2 / 3 * recipe.frozen_share)
        return cls(
            spec.identity, name, size, min(spec.nearest_size(recipe.training_size or size), size), samples, passes
        )


@dataclass
class Costs:
    """Of one dataset on one machine. A model's speed is nominal until it is measured."""

    speeds: dict[str, Speed]
    # The seconds for decoding an image.
    decoding: float
    # The images that a model may learn from, the fewest that it needs, and those that test it.
    images: int
    least_images: int
    test_images: int
    # By model and size, the images whose frozen features are at hand.
    extracted: dict[tuple[str, int], int] = field(default_factory=dict)

    def image(self, model: str, size: int) -> float:
        return self.decoding + self.speeds[model].at(size)

    def sample(self, way: Way) -> float:
        return way.passes * self.speeds[way.model].at(way.training_size)

    def testing(self, model: str, size: int) -> float:
        return self.speeds[model].loading + self.test_images * self.image(model, size)

    def affordable_test(self, model: str, size: int, seconds: float) -> int:
        """The test images to keep time for, if this is the first model."""
        affordable = int(TESTING_SHARE * seconds / self.image(model, size))
        return min(self.test_images, MAX_TESTED, affordable)

    def first_option(self, ways: Sequence[Way], seconds: float) -> Option | None:
        """Of frozen ways in order of promise, the first with time for a fair sample, or else the one with most."""
        wanted = min(self.images, max(self.least_images, FIRST_SAMPLE))
        affordable = {}
        for way in ways:
            testing = self.affordable_test(way.model, way.size, seconds) * self.image(way.model, way.size)
            spare = seconds - testing - self.speeds[way.model].loading
            affordable[way] = self._most_images(way, spare)
            if affordable[way] >= wanted:
                early = min(PROBING_SHARE * seconds, LONGEST_FIRST_TRIAL) / self.image(way.model, way.size)
                return self._frozen(way, min(max(int(early), wanted), affordable[way], MAX_ANCHORS // 2), spare)
        quickest = max(affordable, key=affordable.__getitem__)
        return self._frozen(quickest, affordable[quickest]) if affordable[quickest] >= self.least_images else None

    def shortest(self, ways: Sequence[Way]) -> float:
        """The seconds of the quickest model that learns every class."""
        return min(self._frozen(way, self.least_images).seconds for way in ways)

    def note_speed(self, model: str, size: int, seconds: float, also_for_others: bool = False) -> None:
        """What an image took, with its decoding. The others can be taken to be as far from nominal on this machine."""
        network = max(seconds - self.decoding, seconds / 4)
        factor = network / self.speeds[model].at(size)
        for each in list(self.speeds) if also_for_others else [model]:
            self.speeds[each] = self.speeds[each]._replace(image=factor * self.speeds[each].image)

    def options(self, ways: Sequence[Way], seconds: float, best: Setup, probed_images: int) -> Iterator[Option]:
        """They leave time to test the `best` model so far, or their own. A quick test of both allows for a blend."""
        kept = self.testing(best.model, best.size)
        for way in ways:
            own = self.testing(way.model, way.size)
            spare = seconds - (own + kept if way.samples and kept < PROBING_SHARE * seconds else max(own, kept))
            if way.samples:
                yield from self._fine_tunings(way, spare)
                continue
            most = self._most_images(way, spare)
            known = self.extracted.get((way.model, way.size), 0)
            for images in sorted({most, min(most, probed_images)}):
                if images >= max(self.least_images, known + 1):
                    yield self._frozen(way, images, spare)

    def _frozen(self, way: Way, images: int, spare: float = math.inf) -> Option:
        unseen = max(images - self.extracted.get((way.model, way.size), 0), 0)
        fitting = FIT_SECONDS * images * min(images, MAX_ANCHORS) ** 2
        seconds = (LOADS - 1) * self.speeds[way.model].loading + unseen * self.image(way.model, way.size) + fitting
        return Option(Setup(way.model, way.size, 0, images, images, 0), way.recipe, seconds, spare - fitting)

    def _most_images(self, way: Way, seconds: float) -> int:
        return bisect_right(range(1, self.images + 1), seconds, key=lambda images: self._frozen(way, images).seconds)

    def _fine_tunings(self, way: Way, seconds: float) -> Iterator[Option]:
        """With several divisions of the time between training and fitting the head."""
        setting_up = LOADS * self.speeds[way.model].loading
        if not any(model == way.model for model, _ in self.extracted):
            setting_up += min(self.images, max(self.least_images, FIRST_SAMPLE)) * self.image(way.model, QUICK_SIDE)
        image = self.image(way.model, way.size)
        sample = self.sample(way)
        spare = seconds - setting_up
        for head_images in sorted({min(self.images, int(share * spare / image)) for share in (0.15, 0.3, 0.5, 0.7)}):
            training = spare - head_images * image
            # An image is decoded when it is first drawn.
            decoded = max(training / (sample + self.decoding), (training - self.images * self.decoding) / sample)
            samples = min(way.samples, int(decoded))
            if head_images >= self.least_images and samples > 0:
                images = max(head_images, min(samples, self.images))
                cost = setting_up + head_images * image + samples * sample + min(samples, self.images) * self.decoding
                setup = Setup(way.model, way.size, way.training_size, head_images, images, samples)
                yield Option(setup, way.recipe, cost, seconds)


def ways_of(specs: Sequence[ModelSpec], recipes: Mapping[str, Recipe], images: int) -> list[Way]:
    """Recipes that differ only in a size which a model cannot take count once."""
    ways = (Way.of(spec, name, recipe, images) for spec in specs for name, recipe in recipes.items())
    distinct: dict[Way, Way] = {}
    for way in ways:
        distinct.setdefault(way._replace(recipe=""), way)
    return list(distinct.values())
