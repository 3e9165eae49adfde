"""The fused ranker's score of each model, also of those that it knows nothing about."""

from collections.abc import Iterable, Mapping

import pandas as pd

from metarank_core.samples import FIRST_SAMPLE, QUICK_PROBE
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history import Target
from metarank_core.selection.history_arrays import candidates_of
from metarank_core.zoo.catalogue import rows
from metarank_core.zoo.spec import ModelFacts

# The ranker's score for a unit of the catalogue's prior, as among the nine default models.
PRIOR_SLOPE = 2.0


def model_scores(ranker: FusedRanker, facts: pd.DataFrame, probes: Mapping[str, float]) -> dict[str, float]:
    """`facts` are by identity. The catalogue places a model that has neither a history nor a probe."""
    measured = [(model, FIRST_SAMPLE, QUICK_PROBE, probe) for model, probe in probes.items()]
    table = pd.DataFrame(measured, columns=["model", "sample", "metric", "score"])
    candidates = candidates_of(Target({}, table, facts.astype({"parameters": float})))
    scores = dict(zip(candidates.zoo.names, ranker.predict(candidates).tolist(), strict=True))
    priors = {model: PRIOR_SLOPE * float(rows()[model]["prior"]) for model in scores if model in rows()}
    known = [model for model in priors if model in probes or model in ranker.models]
    offset = 0.0
    if known:
        best = max(known, key=scores.__getitem__)
        offset = scores[best] - priors[best]
    scores |= {model: offset + prior for model, prior in priors.items() if model not in known}
    if not probes:
        return scores
    # Probes also raise all scores on an easy dataset, which says nothing about the models.
    best = max(probes, key=scores.__getitem__)
    shift = model_scores(ranker, facts, {})[best] - scores[best]
    return {model: score + shift for model, score in scores.items()}


def facts_of(models: Iterable[ModelFacts]) -> pd.DataFrame:
    facts = {model.identity: (model.pretraining, model.parameters) for model in models}
    return pd.DataFrame.from_dict(facts, "index", columns=["pretraining", "parameters"])
