"""Small models and runs, for the tests of fine-tuning and of training."""

from types import SimpleNamespace

import timm
import torch
from torch import nn

from metarank_core import from_module
from metarank_core.datasets import open_dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.features.device import working_device
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.run import Run
from metarank_core.recipe import Recipe, Training


def data_of(folder, view="crop", device="auto"):
    dataset = open_dataset(folder)
    return TrainingData(dataset, training_splits(dataset), view, working_device(device))


def training(steps, objective="accuracy", **recipe):
    return Training.of("test", Recipe(steps=steps, batch_size=16, **recipe), objective, 36)


def swept(spec, data, training, cache=None, precision="float32"):
    run = Run.start(spec, data, training, precision, cache)
    run.train()
    return run, outcome_of(run)


def outcome_of(run):
    validation = run.validate()
    rate = next(iter(validation))
    run.trainers = {rate: run.trainers[rate]}
    return SimpleNamespace(validation=validation, rate=rate, test=trainer_of(run).evaluate(run.pictures["test"]))


def trainer_of(run):
    return next(iter(run.trainers.values()))


def weights_of(sweep):
    return {name: value.cpu().clone() for name, value in trainer_of(sweep).network.state_dict().items()}


def untrained(architecture, size=32, **options):
    torch.manual_seed(0)
    return from_module(timm.create_model(architecture, **options), size=size)


class Colours(nn.Linear):
    """Sees only a picture's mean colour. Before each step, `fault` is called with the pixels."""

    fault = None

    def forward(self, pixels):
        if self.fault and self.training:
            self.fault(pixels)
        return super().forward(pixels.mean((2, 3))).tanh()


def colour_model(name, fault=None):
    torch.manual_seed(len(name))
    module = Colours(3, 8)
    module.fault = fault
    return from_module(module, name, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), size=16)
