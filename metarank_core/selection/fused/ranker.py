"""The fused ranker: history says how a model usually does, and its probe says how this dataset differs.

    z-score of a model's rank = the study's intercept + the model's effects + inputs . slopes + noise

It is one ridge regression. docs/method.md explains each term, and what taking it out costs.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from metarank_core.recipe import DEFAULT_RECIPE
from metarank_core.samples import FIRST_SAMPLE, IMPORTED, nearest_sample
from metarank_core.selection.arrays import (
    SKILL_MARGIN,
    Flags,
    Floats,
    Prior,
    filled,
    known_mean,
    logit,
    mean_ranks,
    positions,
    ratio,
    take,
    varies,
)
from metarank_core.selection.history_arrays import Candidates, HistoryArrays, Scores, Zoo

SLOPES = {
    "probe": Prior(0.8, 0.5),
    "usual probe": Prior(1.5, 0.8),
    "imported scores": Prior(0.3, 0.2),
    "large pretraining": Prior(0.5, 0.5),
}
# How much of an unknown model's lead in the probe is taken to be its usual lead.
LASTING = 0.7
LARGE_PRETRAINING = ("self-supervised", "image-text", "imagenet-21k")
# The deviations of a model's usual effect, of what the user's datasets or another recipe add to it, and of the noise.
USUAL, ADDED, NOISE = 0.7, 0.5, 0.55
# The history shows only probes that differ by less than this many logits. Beyond that, accuracy follows the probe.
USUAL_GAP, FAR_SLOPE = 1.5, 2.5
# In z-scores: a lead that a probe seldom overturns, and one that luck seldom does. Both must rest on some datasets.
OUTCLASSED, HOPELESS, MIN_EVIDENCE = 0.3, 1.5, 5
# A probe is at chance below the first of these, if another model's reaches the second and four times its own.
CHANCE_SKILL, CLEAR_SKILL = 0.08, 0.12


@dataclass(frozen=True)
class FusedRanker:
    models: tuple[str, ...]
    # (models,): the effects on a new dataset of the user's, and the weight of the results behind them.
    effects: Floats
    evidence: Floats
    # What each recipe but the default adds to the effects of the models that it was tried on.
    recipe_effects: dict[str, dict[str, float]]
    # (models,): how far its probe usually is from the others', or NaN.
    usual_probe: Floats
    slopes: Floats

    @classmethod
    def fit(cls, history: HistoryArrays) -> Self:
        response, names = z_scores(history.accuracy), history.zoo.names
        weights = np.where(np.isnan(response), 0, history.weight)
        study, model = np.nonzero(weights)
        shape = (len(history.datasets), len(names))
        size = nearest_sample(history.probes, FIRST_SAMPLE)
        probes = np.full(shape, np.nan) if size is None else logit(history.probes[size], SKILL_MARGIN)
        centred = probes - known_mean(probes, 1)[:, None]
        usual_probe = known_mean(centred, 0, history.dataset_weight[:, None])
        inputs = _inputs(probes, filled(usual_probe), history.scores, history.zoo)[history.study_dataset[study], model]

        # Every result shares its model's usual effect, and may have two more.
        is_users = (history.origins != "starter") & (history.origins == "starter").any()
        recipes, recipe = np.unique(history.study_recipe[study].astype(str), return_inverse=True)
        pairs, pair = np.unique(recipe * len(names) + model, return_inverse=True)
        columns = np.stack([model, len(names) + model, 2 * len(names) + pair], axis=1)
        applies = np.stack([model >= 0, is_users[history.study_dataset[study]], recipes[recipe] != DEFAULT_RECIPE], 1)
        deviations = np.repeat([USUAL, ADDED, ADDED], [len(names), len(names), len(pairs)])
        effects, slopes = _ridge(
            response[study, model], weights[study, model], study, columns, applies, deviations, inputs
        )

        usual, users, added = np.split(effects, [len(names), 2 * len(names)])
        recipe_effects: dict[str, dict[str, float]] = {}
        for code, effect in zip(pairs.tolist(), added.tolist(), strict=True):
            if effect:
                recipe_effects.setdefault(str(recipes[code // len(names)]), {})[names[code % len(names)]] = effect
        return cls(names, usual + users, weights.sum(axis=0), recipe_effects, usual_probe, slopes)

    def predict(self, candidates: Candidates) -> Floats:
        """Only differences mean anything. Weaker candidates change none of them."""
        names = candidates.zoo.names
        known, added = positions(names, self.models), self.recipe_effects.get(candidates.recipe, {})
        effects = take(self.effects, known, axis=0, fill=0) + np.array([added.get(name, 0) for name in names])
        probes = logit(_skills(candidates), SKILL_MARGIN)
        usual = take(self.usual_probe, known, axis=0)
        # The dataset's level is read off the best known model alone, so that weaker ones cannot move it.
        reference = np.argmax(np.where(np.isnan(probes), -np.inf, filled(usual, -np.inf)))
        level = filled(probes - usual)[reference]
        inputs = _inputs(probes, filled(filled(usual, LASTING * (probes - level))), candidates.scores, candidates.zoo)
        far_behind = np.fmax(np.fmax.reduce(probes) - probes - USUAL_GAP, 0)
        scores = effects + inputs @ self.slopes - FAR_SLOPE * far_behind
        if not (unscored := np.isnan(probes)).all():
            # What was not run is never recommended over what was.
            scores[unscored] = np.minimum(scores[unscored], scores[~unscored].max() - OUTCLASSED)
        # No name's record makes up for features that show nothing.
        last = at_chance(candidates)
        return np.where(last, np.minimum(scores, scores[~last].min()) - 2 * FAR_SLOPE, scores)

    def outclassed(self, candidates: Candidates, costs: Floats) -> Flags:
        """By history alone: the models that can neither win nor reach the cost front. A cost of NaN is no rival."""
        scores = self.predict(replace(candidates, scores={}, probes={}))
        known = take(self.evidence, positions(candidates.zoo.names, self.models), axis=0, fill=0) >= MIN_EVIDENCE
        rivals, leads = known & ~np.isnan(costs), scores - scores[:, None]
        off_the_front = (rivals & (costs <= costs[:, None]) & (leads > OUTCLASSED)).any(axis=1)
        return known & off_the_front & (rivals & (leads > HOPELESS)).any(axis=1)

    def variances(self, candidates: Candidates) -> Floats:
        evidence = take(self.evidence, positions(candidates.zoo.names, self.models), axis=0, fill=0)
        return NOISE**2 + 1 / (1 / USUAL**2 + evidence / NOISE**2)


def at_chance(candidates: Candidates) -> Flags:
    skills = _skills(candidates)
    return (skills < CHANCE_SKILL) & (np.fmax.reduce(skills) > np.maximum(CLEAR_SKILL, 4 * skills))


def z_scores(values: Floats) -> Floats:
    """Of the ranks along the last axis, so that neither a failed run nor a metric's scale weighs in. NaN if all tie."""
    known = ~np.isnan(values) & varies(values)[..., None]
    shares = ratio(mean_ranks(values) - 0.5, known.sum(axis=-1, keepdims=True).astype(float))
    distinct, places = np.unique(shares[known], return_inverse=True)
    scores = np.full(values.shape, np.nan)
    scores[known] = np.array(list(map(NormalDist().inv_cdf, distinct.tolist())))[places]
    scores -= known_mean(scores, -1)[..., None]
    return ratio(scores, np.sqrt(known_mean(scores**2, -1))[..., None], np.nan)


def _skills(candidates: Candidates) -> Floats:
    """The quick probe on the largest sample."""
    probes = candidates.probes
    return probes[max(probes)] if probes else np.full(len(candidates.zoo.names), np.nan)


def _inputs(probes: Floats, usual_probe: Floats, scores: dict[int, Scores], zoo: Zoo) -> Floats:
    """(..., models, slopes)"""
    level = known_mean(probes - usual_probe, -1, fill=0)[..., None]
    imported = known_mean(z_scores(scores[IMPORTED].values), 0, fill=0) if IMPORTED in scores else 0.0
    is_large = np.isin(zoo.pretrainings, LARGE_PRETRAINING)
    return np.stack(np.broadcast_arrays(filled(probes, level + usual_probe), usual_probe, imported, is_large), axis=-1)


def _ridge(
    response: Floats,
    weights: Floats,
    study: np.ndarray,
    columns: np.ndarray,
    applies: Flags,
    deviations: Floats,
    inputs: Floats,
) -> tuple[Floats, Floats]:
    """The effects and the slopes. The design is sparse, so the time follows the number of results."""
    from scipy.sparse import csr_array, hstack
    from scipy.sparse.linalg import LinearOperator, cg

    means, slope_deviations = np.array(list(SLOPES.values())).T
    indicators = csr_array(
        (np.ones(applies.sum()), (np.nonzero(applies)[0], columns[applies])), (len(study), len(deviations))
    )
    # In units of each prior's deviation, which keeps the system well conditioned.
    scales = np.concatenate([deviations, slope_deviations])
    design = csr_array(hstack([indicators, csr_array(inputs)]).multiply(scales))

    def within_studies(values: Floats) -> Floats:
        """Centring within a study stands for its intercept."""
        centres = ratio(np.bincount(study, weights * values).astype(float), np.bincount(study, weights).astype(float))
        return design.T @ (weights * (values - centres[study])) / NOISE**2

    normal = LinearOperator((len(scales),) * 2, lambda x: within_studies(design @ x) + x, dtype=float)
    solution = scales * cg(normal, within_studies(response - inputs @ means), rtol=1e-12)[0]
    return solution[: len(deviations)], means + solution[len(deviations) :]
