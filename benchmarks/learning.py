"""Does fine-tuning reach the suite's recorded accuracies?

python -m benchmarks.learning SUITE [--datasets sign_digits,eurosat] [--model NAME]
"""

import argparse
from pathlib import Path

import pandas as pd

from metarank_core.datasets import open_dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.settings import load_settings
from metarank_core.trials.data import TrialData
from metarank_core.trials.opening import side_for
from metarank_core.trials.running import run_trial
from metarank_core.zoo.resolve import resolve_models


def main(suite: Path, datasets: str, model: str) -> None:
    recorded = pd.read_csv(suite / "runs.csv").set_index(["dataset", "model"]).sort_index()["accuracy"]
    (spec,), settings = resolve_models(model), load_settings()
    for name in datasets.split(","):
        with open_dataset(suite / f"{name}.zip") as dataset:
            training = settings.training(len(dataset.splits["train"]))
            # The suite's runs saw the central square.
            options = {"objective": "accuracy", "precision": settings.precision, "device": settings.device}
            data = TrialData(dataset, training_splits(dataset), "crop", side_for([spec]), **options)
            candidate = run_trial(spec, training, data)
            accuracy = candidate.test().value("accuracy")
        runs = " and ".join(f"{accuracy:.1f}" for accuracy in recorded[name, spec.name])
        trial = candidate.trial
        rate = trial.recipe["learning_rate"]
        print(f"{name}: {accuracy:.1f} at rate {rate:g}, in {trial.seconds:.0f} s; recorded {runs}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--datasets", default="sign_digits,eurosat")
    parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
    main(**vars(parser.parse_args()))
