"""Pictures a second through the nine default models, beside the usual way.

    python -m benchmarks.networks DATASET.zip extraction
    python -m benchmarks.networks DATASET.zip finetuning [--steps 3]

On a GPU, give --steps 150.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import usual
from benchmarks.inputs import unpacked
from metarank_core import extract_features
from metarank_core.datasets import open_dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.features.device import working_device
from metarank_core.features.memory import own_process
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.run import Run
from metarank_core.recipe import MIN_STEPS, Recipe, Training
from metarank_core.zoo.resolve import default_zoo


def extraction(data: Path) -> None:
    """Both sides include loading the models and decoding the pictures."""
    began = time.perf_counter()
    expected = {name: usual.features_of(name, data)[0] for name in default_zoo()}
    own_process()
    middle = time.perf_counter()
    features = extract_features(data, "default").features
    pictures = len(next(iter(features.values())))
    theirs, ours = pictures / (middle - began), pictures / (time.perf_counter() - middle)
    for name, rows in features.items():
        cosines = torch.cosine_similarity(torch.tensor(rows), torch.tensor(expected[name]))
        print(f"{name}: cosine to float32 {cosines.mean():.4f}, least {cosines.min():.4f}")
    print(f"{ours:.2f} against {theirs:.2f} pictures a second through all nine, {ours / theirs:.1f}x")


def finetuning(data: Path, steps: int) -> None:
    # The baselines come first, since our loop changes how the process allocates memory.
    baselines = {name: usual.training_rate(name, data, steps) for name in default_zoo()}
    own_process()
    training, rates = Training.of("timed", Recipe(steps=steps + 1), "accuracy", 0), {}
    with open_dataset(data) as dataset:
        splits = TrainingData(dataset, training_splits(dataset), "crop", working_device())
        for name, spec in default_zoo().items():
            run = Run.start(spec, splits, training, "auto")
            ticks = []
            run.train(after_step=lambda _share, ticks=ticks: ticks.append(time.perf_counter()))
            rates[name] = steps * len(run.trainers) * usual.BATCH / (time.perf_counter() - ticks[0])
            print(f"{name}: {rates[name]:.1f} against {baselines[name]:.1f}, {rates[name] / baselines[name]:.1f}x")
    print(f"Geometric mean: {statistics.geometric_mean(rates[name] / baselines[name] for name in rates):.1f}x")
    for side, speeds in (("MetaRank", rates), ("the usual loop", baselines)):
        minutes = sum(2 * MIN_STEPS * usual.BATCH / speed for speed in speeds.values()) / 60
        print(f"At these speeds, the default recipe on all nine takes {side} {minutes:.0f} minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("part", choices=["extraction", "finetuning"])
    parser.add_argument("--steps", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if asked.part == "extraction":
            extraction(unpacked(asked.dataset, Path(scratch)))
        else:
            finetuning(unpacked(asked.dataset, Path(scratch)), asked.steps)


if __name__ == "__main__":
    main()
