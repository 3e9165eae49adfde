"""Saved models of both kinds, made as `train` makes them but without its planning."""

from contextlib import closing

import torch

from metarank_core.datasets import open_dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.features.pixels import stack_crops
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.trainer import Trainer
from metarank_core.progress import silent
from metarank_core.recipe import Recipe
from metarank_core.settings import load_settings
from metarank_core.trials.frozen import FrozenModel, views_in
from metarank_core.trials.reading import ShrunkCopies
from metarank_core.trials.result import Trial
from metarank_core.trials.trials import Candidate, Trials

CPU = torch.device("cpu")
SIDE = 96


def save_model(spec, kind, data, output, pictures=()):
    """Gives the model's logits for the pictures, from before it was saved."""
    output.mkdir(parents=True, exist_ok=True)
    with open_dataset(data) as dataset, closing(ShrunkCopies(dataset, SIDE)) as copies:
        splits = training_splits(dataset)
        settings = load_settings(precision="float32", device="cpu")
        trials = Trials(TrainingData(dataset, splits, "whole", CPU), output, copies, settings, silent)
        images = [dataset.decode(picture, SIDE) for picture in splits.test if picture.path in pictures]
        trial = Trial(model=spec.name, kind=kind, size=spec.preprocessing.size)
        if kind == "frozen":
            extraction = trials.extraction(spec)
            extraction.extend(len(trials.pictures), float("inf"))
            rows = trials.rows(extraction)
            model = FrozenModel.fit(spec, rows, (0, len(rows.views) - 1))
            logits = images and model.classifier.logits(views_in(extraction._extractor(images)))
        else:
            model = Trainer.of(spec, len(splits.classes), Recipe(), "float32", CPU)
            generator = torch.Generator().manual_seed(0)
            for weights in model.network.parameters():
                weights.data += 0.01 * torch.randn(weights.shape, generator=generator)
            model.network.eval()
            logits = images and model._logits(stack_crops(images, spec.preprocessing)).detach().numpy()
        trials.keep(Candidate(spec, trial, None, ()), model.save)
    return logits
