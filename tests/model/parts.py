"""Saved models of every kind, made as `train` makes them but without its planning."""

from contextlib import closing

import numpy as np
import torch

from metarank_core.datasets import open_dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.features.pixels import stack_crops
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.trainer import Trainer
from metarank_core.metrics.classifier import views_of
from metarank_core.recipe import Recipe
from metarank_core.trial import Trial
from metarank_core.trials.blending import blended
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.data import TrialData
from metarank_core.trials.frozen import FrozenModel
from metarank_core.trials.output import Output
from metarank_core.trials.reading import ShrunkCopies

SIDE = 96


def trial_data(dataset, **options):
    options = {"objective": "accuracy", "precision": "float32", "device": "cpu"} | options
    return TrialData(dataset, training_splits(dataset), "whole", SIDE, **options)


def save_model(spec, kind, data, output, pictures=()):
    """Gives the model's logits for the pictures, from before it was saved."""
    output.mkdir(parents=True, exist_ok=True)
    with open_dataset(data) as dataset, closing(ShrunkCopies(dataset, SIDE)) as copies:
        data = trial_data(dataset)
        images = [dataset.decode(picture, SIDE) for picture in data.splits.test if picture.path in pictures]
        if kind == "blend":
            (first, ours), (second, theirs) = _finetuned(spec, data, images), _frozen(spec, data, images)
            candidate = blended(first, second, data)
            logits = images and candidate.blend.network_weight * ours + candidate.blend.classifier_weight * theirs
        else:
            candidate, logits = (_frozen if kind == "frozen" else _finetuned)(spec, data, images)
        Output(data, output, copies).keep(candidate)
    return logits


def _frozen(spec, data, images):
    extraction = data.frozen_extraction(spec)
    extraction.extend(len(data.pictures))
    rows = data.rows(extraction)
    model = FrozenModel.fit(spec, rows, (0, len(rows.views) - 1))
    outputs = images and extraction.extractor(images)
    logits = images and model.classifier.logits(views_of(outputs.features, outputs.depths))
    return _candidate(spec, "frozen", data, model.save), logits


def _finetuned(spec, data, images):
    trainer = Trainer.of(spec, len(data.splits.classes), Recipe(), "float32", data.device)
    generator = torch.Generator().manual_seed(0)
    for weights in trainer.network.parameters():
        weights.data += 0.01 * torch.randn(weights.shape, generator=generator)
    trainer.network.eval()
    logits = images and trainer._logits(stack_crops(images, spec.preprocessing)).detach().numpy()

    def save(folder, classes):
        trainer.trained_backbone(spec)[0].save(folder, classes, spec.preprocessing)

    return _candidate(spec, "finetuned", data, save), logits


def _candidate(spec, kind, data, save):
    """With made-up held-out predictions, which differ between the kinds."""
    logits = len(kind) / 6 * np.eye(len(data.sizes))[data.labels]
    trial = Trial(model=spec.name, kind=kind, size=spec.preprocessing.size)
    return Candidate(spec, trial, data.pictures, Evaluation.of(logits, data.labels), save, logits=logits)
