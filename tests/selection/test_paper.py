from dataclasses import replace

import numpy as np
import pytest

from metarank_core.samples import IMPORTED, PROBE, QUICK_PROBE
from metarank_core.selection.history_arrays import candidates_of, history_arrays
from metarank_core.selection.paper import method as paper
from tests.selection import literal
from tests.selection.synthetic import accuracies_of, copied, make_history, target_of, without

MODELS = [f"m{i}" for i in range(6)]


def fit(history):
    return paper.PaperRanker.fit(history_arrays(history))


def choose(ranker, target):
    return ranker.choose(candidates_of(target))


def vectors(scores, by):
    scores = scores[~scores["metric"].isin([PROBE, QUICK_PROBE])]
    table = scores.pivot(index=by, columns="model", values="score").reindex(columns=MODELS)
    return dict(zip(table.index, table.to_numpy().tolist(), strict=True))


def logged(meta):
    return [np.log(meta["classes"]), np.log(meta["train_size"]), meta["edges"]]


@pytest.mark.parametrize("ragged", [False, True])
def test_the_whole_method_matches_its_transcription(ragged, monkeypatch):
    monkeypatch.setattr(paper, "RETRIEVED_METRICS", 3)
    full = make_history(8)
    if ragged:
        headless = (full.scores["metric"] == "sharp") & (full.scores["model"] == "m4")
        unscored = (full.scores["metric"] == "prior") & (full.scores["dataset"] == "d03")
        full = replace(full, scores=full.scores[~headless & ~unscored])
    history, target = without(full, "dataset", "d00"), target_of(full, "d00")
    if ragged:
        target = replace(target, models=target.models.drop("m1"), scores=target.scores.query("model != 'm1'"))
    past = sorted(set(history.accuracies["dataset"]))
    weights, retrieved, terms = literal.metarank(
        meta={key: logged(history.meta_features.loc[key]) for key in past},
        scores=vectors(history.scores, ["dataset", "metric"]),
        accuracies={key: accuracies_of(history, key).tolist() for key in past},
        target_meta=logged(target.meta_features),
        target_scores=vectors(target.scores, "metric"),
        budget=3,
    )
    reranked = {metric: sum(by_row.values()) for metric, by_row in terms.items()}

    fitted = fit(history)
    choice = choose(fitted, target)
    assert fitted.at(128).retrieve(target.meta_features) == list(terms)
    assert {metric.name: metric.utility for metric in choice.ranking} == pytest.approx(retrieved | reranked)
    assert [metric.name for metric in choice.ranking if metric.reranked] == sorted(terms, key=reranked.get)[::-1]
    assert choice.metric == choice.ranking[0].name
    assert {past.dataset: past.weight for past in choice.evidence} == pytest.approx(weights)
    split = {(past.dataset, metric): term for past in choice.evidence for metric, term in past.terms.items()}
    assert split == pytest.approx(terms[choice.metric])
    assert sum(past.contribution for past in choice.evidence) == pytest.approx(choice.ranking[0].utility)


def test_a_model_that_the_history_lacks_is_scored_but_changes_no_utility():
    full = make_history()
    fitted, target = fit(without(without(full, "dataset", "d00"), "model", "m5")), target_of(full, "d00")
    with_it = choose(fitted, target)
    assert with_it.ranking == choose(fitted, replace(target, models=target.models.drop("m5"))).ranking
    assert "m5" in with_it.scores


def test_a_metric_that_the_target_lacks_is_never_chosen():
    history = make_history()
    fitted, target = fit(history), target_of(history, "d00")
    favourite = choose(fitted, target).metric
    choice = choose(fitted, replace(target, scores=target.scores[target.scores["metric"] != favourite]))
    assert (choice.ranking[-1].name, choice.ranking[-1].reranked) == (favourite, False)


def test_copies_of_a_dataset_share_its_weight():
    history = make_history()
    target = target_of(make_history(seed=1), "d00")
    once = {past.dataset: past.weight for past in choose(fit(history), target).evidence}
    often = choose(fit(copied(history, "d03", 4)), target).evidence
    assert sum(past.weight for past in often if past.name == "d03") == pytest.approx(once["d03"], rel=0.1)


def test_a_long_history_is_fitted_at_the_first_sample_only(monkeypatch):
    monkeypatch.setattr(paper, "MAX_ROWS_AT_EVERY_SIZE", 10)
    assert list(fit(make_history(samples=(64, 128, 256))).by_sample) == [128]


def test_a_ragged_history_gets_the_products_of_all_pairs():
    random = np.random.default_rng(0)
    row_dataset = np.repeat(np.arange(5), 3)
    ranks = np.where((random.random((5, 40)) < 0.3)[row_dataset], random.integers(0, 9, (15, 40)), np.nan)
    signs = paper.equations.pairwise_signs(ranks)
    np.testing.assert_array_equal(paper._agreements(ranks, row_dataset), signs @ signs.T)


def test_imported_scores_never_stand_in_for_ours():
    history = make_history()
    fitted = fit(replace(history, scores=history.scores.assign(sample=IMPORTED)))
    target = target_of(history, "d00")
    assert choose(fitted, target) is None
