"""The models that a run may train: how the ranker scores them, and what the limits and failures leave of them."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from metarank_core.datasets import Picture
from metarank_core.errors import cause_of
from metarank_core.features.latency import latency_ms
from metarank_core.metadb.store import StoreError
from metarank_core.metrics import score_parts
from metarank_core.ranking.request import Limits
from metarank_core.ranking.scoring import Scorer
from metarank_core.recipe import View
from metarank_core.samples import FIRST_SAMPLE, PROBE, QUICK_SIDE
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.planning.costs import Costs
from metarank_core.selection.planning.planner import PROBING_SHARE
from metarank_core.selection.planning.scores import facts_of, model_scores
from metarank_core.trials.clock import Clock
from metarank_core.zoo import hub
from metarank_core.zoo.spec import ModelSpec


@dataclass
class Candidates:
    """Latency is limited on the device `deployed_on`."""

    # By identity.
    specs: dict[str, ModelSpec]
    ranker: FusedRanker
    limits: Limits
    deployed_on: str
    clock: Clock
    probes: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def scores(self) -> dict[str, float]:
        return model_scores(self.ranker, facts_of(self.specs.values()), self.probes)

    def in_order(self) -> list[ModelSpec]:
        """Best first. As in a recommendation, a model that was probed comes before any that was not."""
        scores = self.scores()
        return sorted(self.specs.values(), key=lambda spec: (spec.identity not in self.probes, -scores[spec.identity]))

    def probe(self, scorer: Scorer, view: View, test: Collection[Picture], costs: Costs) -> None:
        """From the features that a recommendation has stored.

        Models without a history are also run if there is time, and so is the top-ranked one, to compare them with.
        """
        deadline = time.monotonic() + PROBING_SHARE * self.clock.left
        order = self.in_order()
        wanted = set(self.specs) - set(self.ranker.models)
        if wanted:
            wanted.add(order[0].identity)
        for spec in order:
            quick = spec.seeing(view, QUICK_SIDE)
            seconds = costs.speeds[spec.identity].loading + FIRST_SAMPLE * costs.image(spec.identity, QUICK_SIDE)
            try:
                if scorer.has_stored(quick) or (spec.identity in wanted and time.monotonic() + seconds < deadline):
                    deadline += self.download(spec)
                    self.probes[spec.identity] = _probe(scorer, quick, test)
            except StoreError:
                return
            except Exception as error:
                self.notes.append(f"{spec.name} could not be probed: {cause_of(error)}")
        if order[0].identity not in self.probes and len(self.probes) < 2:
            self.probes.clear()

    def download(self, spec: ModelSpec) -> float:
        """Off the clock. Gives the seconds that it took."""
        started = self.clock.started
        if published := hub.repository_of(spec):
            with self.clock.paused():
                hub.fetch(published[0], hub.WEIGHT_FILES, published[1])
        return self.clock.started - started

    def broken_limit(self, *together: ModelSpec) -> str | None:
        """Of networks that each image goes through."""
        parameters = sum(spec.parameters or 0 for spec in together)
        latency = sum(latency_ms(spec, self.deployed_on) for spec in together) if self.limits.max_latency_ms else None
        return self.limits.broken_by(together[0].model_copy(update={"parameters": parameters}), latency)


def _probe(scorer: Scorer, spec: ModelSpec, test: Collection[Picture]) -> float:
    """Without the images that were held out as the test split."""
    sample = scorer.sample(FIRST_SAMPLE)
    kept = np.array([picture not in test for picture in sample.pictures])
    outputs = scorer.outputs(spec, sample).rows(kept)
    labels, groups = (np.array(each)[kept] for each in (sample.labels, sample.groups))
    return score_parts(outputs.features, labels, None, [PROBE], depths=outputs.depths, groups=groups)[PROBE]
