"""Histories drawn from a known world, in which scores and meta-features both carry signal."""

from dataclasses import replace

import numpy as np
import pandas as pd

from metarank_core.metrics.frozen import Frozen
from metarank_core.samples import QUICK_PROBE
from metarank_core.selection.history import History, Target
from metarank_core.selection.history_arrays import history_arrays
from metarank_core.selection.selector import Selector

FACTS = ["architecture", "family", "pretraining", "parameters"]


def expit(values):
    return 1 / (1 + np.exp(-values))


def make_history(datasets=16, models=6, samples=(128,), seed=0, quality=None, prefix="d", **columns):
    """`depth_probe` and `sharp` follow accuracy, `prior` knows only the model, and `noise` knows nothing."""
    random = np.random.default_rng(seed)
    keys, names = [f"{prefix}{i:02}" for i in range(datasets)], [f"m{i}" for i in range(models)]
    quality = np.linspace(-0.5, 0.5, models) if quality is None else np.asarray(quality)
    level = random.normal(1.2, 0.8, datasets)[:, None]
    fit = random.normal(0, 0.25, (datasets, models))
    logits = level + quality + fit + random.normal(0, 0.05, fit.shape)
    pairs = pd.MultiIndex.from_product([keys, names], names=["dataset", "model"]).to_frame(index=False)
    scores = []
    for sample in samples:
        blur = random.normal(0, 1.5 / np.sqrt(sample), (2, *fit.shape))
        by_metric = {
            "depth_probe": expit(level - 0.5 + random.normal(0, 0.2, level.shape) + quality + fit + blur[0]),
            "sharp": 100 * (quality + fit + blur[1]),
            "prior": quality + random.normal(0, 0.02, fit.shape),
            "noise": random.normal(size=fit.shape),
        }
        by_metric[QUICK_PROBE] = by_metric["depth_probe"]
        scores += [pairs.assign(sample=sample, metric=name, score=v.ravel()) for name, v in by_metric.items()]
    # Fine-tuning adds half a logit, and held-out pictures differ from left-out ones by dataset.
    held_out = logits - 0.5 + random.normal(0, 0.3, level.shape)
    left_out = held_out + random.normal(0, 0.5, level.shape)
    frozen = {"left_out": expit(left_out).ravel(), "held_out": expit(held_out).ravel()}
    frozen |= {"high": 1.0, "picture_share": 1.0, "class_share": 1.0, "baseline": 0.0}
    meta = {
        "classes": random.integers(2, 30, datasets),
        "train_size": random.integers(300, 3000, datasets),
        "edges": random.random(datasets),
    }
    return History(
        datasets=pd.DataFrame({"name": keys, "family": keys, "origin": columns.get("origin", "own")}, keys),
        meta_features=pd.DataFrame(meta, keys, dtype=float),
        accuracies=pairs.assign(
            recipe=columns.get("recipe", "default"),
            accuracy=100 * expit(logits).ravel(),
            weight=columns.get("weight", 1.0),
            seconds=np.nan,
        ),
        scores=pd.concat(scores, ignore_index=True),
        models=pd.DataFrame(index=names, columns=FACTS),
        frozen=pairs.assign(**frozen).melt(["dataset", "model"], var_name="figure"),
    )


def joined(*histories):
    tables = {name: pd.concat([vars(history)[name] for history in histories]) for name in vars(histories[0])}
    return History(**tables | {"models": tables["models"].groupby(level=0).first()})


def copied(history, key, copies):
    """With more versions of one dataset, in its family."""
    versions = [
        History(
            datasets=history.datasets.loc[[key]].rename({key: f"{key}v{i}"}),
            meta_features=history.meta_features.loc[[key]].rename({key: f"{key}v{i}"}),
            accuracies=history.accuracies[history.accuracies["dataset"] == key].assign(dataset=f"{key}v{i}"),
            scores=history.scores[history.scores["dataset"] == key].assign(dataset=f"{key}v{i}"),
            models=history.models,
            frozen=history.frozen[history.frozen["dataset"] == key].assign(dataset=f"{key}v{i}"),
        )
        for i in range(copies)
    ]
    return joined(history, *versions)


def without(history, column, *values):
    """Without the scores and accuracies of some datasets or models."""
    accuracies, scores = (rows[~rows[column].isin(values)] for rows in (history.accuracies, history.scores))
    return replace(history, accuracies=accuracies, scores=scores)


def target_of(history, key, sample=None):
    scores = history.scores[history.scores["dataset"] == key].drop(columns="dataset")
    if sample is not None:
        scores = scores[scores["sample"] == sample]
    return Target(history.meta_features.loc[key].dropna().to_dict(), scores, history.models)


def fitted(history):
    return Selector.fit(history_arrays(history))


def frozen_of(history, key, model):
    return Frozen.of(history_arrays(history).frozen[key, model])


def accuracies_of(history, key):
    return history.accuracies[history.accuracies["dataset"] == key].set_index("model")["accuracy"]


def empty_history():
    full = make_history(1)
    return History(**{name: table.iloc[:0] for name, table in vars(full).items()})
