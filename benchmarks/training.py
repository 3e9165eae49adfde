"""The real `metarank train` command, beside full fine-tuning. Run it alone on a quiet machine.

    python -m benchmarks.training SUITE suite       # every dataset, with --budget 2m
    python -m benchmarks.training SUITE hard        # the six that need fine-tuning, with --budget 5m
    python -m benchmarks.training SUITE deadlines   # a busy machine, 12-megapixel photos and 100,000 pictures

Each run is appended to --results under its commit, and is not repeated for that commit. So the benchmark can be
stopped and started again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.commit import measured_commit
from benchmarks.inputs import enlarged, generated

HARD = "grocery,gtsrb,sign_digits,brain_mri,cifar100,eurosat"
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
RESNET = "resnet50.a1_in1k"


def timed(command: list[str]) -> dict[str, object]:
    """Of a command that ends by printing a JSON object. An empty store makes every run a first one."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as printed:
        began, environment = time.monotonic(), os.environ | {"METARANK_STORE": f"{scratch}/store"}
        process = subprocess.Popen(command, stdout=printed, cwd=scratch, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        if status:
            raise SystemExit(f"{' '.join(command)} failed.")
        printed.seek(0)
        text = printed.read()
    result = json.loads(text[text.rfind("\n{") + 1 :])
    facts = {name: result.get(name) for name in ("accuracy", "model", "kind", "size", "judged_pictures")}
    trials = "; ".join("{kind} {size}: {validation} ({note})".format(**each) for each in result.get("trials", ()))
    return facts | {"seconds": round(seconds, 1), "gigabytes": round(usage.ru_maxrss / 2**20, 2), "trials": trials}


def metarank(data: Path, budget: int) -> dict[str, object]:
    return timed([sys.executable, "-m", "metarank_cli", "train", str(data), "--budget", f"{budget}s", "--json"])


def recorded(results: Path, dataset: str, budget: int, run: Callable[[], dict[str, object]]) -> pd.Series:
    known = pd.read_csv(results).to_dict("records") if results.exists() else []
    key = {"commit": measured_commit(), "dataset": dataset, "budget": budget}
    if not (row := next((row for row in known if key.items() <= row.items()), None)):
        row = key | run()
        pd.DataFrame([row]).to_csv(results, mode="a", header=not known, index=False)
        print(*row.values(), flush=True)
    return pd.Series(row)


def against_fine_tuning(suite: Path, results: Path, datasets: str | None, budget: int) -> None:
    """The suite's recorded runs are on the whole test split, as ours are if the budget allows it."""
    runs = pd.read_csv(suite / "runs.csv")
    better_rate = runs.pivot_table("accuracy", "dataset", "model", aggfunc="max")
    names = datasets.split(",") if datasets else better_rate.index
    rows = [recorded(results, name, budget, partial(metarank, suite / f"{name}.zip", budget)) for name in names]
    columns = ["kind", "size", "seconds", "gigabytes", "judged_pictures", "accuracy"]
    table = pd.DataFrame(rows).set_index("dataset")[columns]
    table["test_size"] = runs.groupby("dataset")["test_size"].first()
    table["dinov2"] = better_rate[DINOV2]
    table["resnet50"] = better_rate[RESNET]
    table["best_of_18"] = better_rate.max(axis=1)
    print(table.round(1).to_string(), table.mean(numeric_only=True).round(1).to_string(), sep="\n\n")
    print("\nOn at most 300 test images of each dataset, and so not to be compared with the above:")
    print(pd.read_csv(suite / "frozen.csv", index_col="dataset").loc[names].mean().round(1).to_string())


@contextmanager
def every_core_busy() -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def deadlines(suite: Path, results: Path, budget: int) -> None:
    def busy() -> dict[str, object]:
        with every_core_busy():
            return metarank(suite / "gtsrb.zip", budget)

    with tempfile.TemporaryDirectory() as scratch:
        cases = {
            "gtsrb, every core busy": busy,
            "600 photos of 12 megapixels": lambda: metarank(
                enlarged(suite / "trashnet.zip", Path(scratch), 600), budget
            ),
            "100,000 generated": lambda: metarank(generated(Path(scratch), 100_000, 100), budget),
        }
        table = pd.DataFrame([recorded(results, name, budget, run) for name, run in cases.items()])
    print(table[["dataset", "budget", "seconds", "gigabytes", "accuracy", "model", "kind"]].to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=lambda path: Path(path).absolute())
    parser.add_argument("part", choices=["suite", "hard", "deadlines"])
    parser.add_argument("--results", type=Path, default=Path("training.csv"))
    parser.add_argument("--datasets", help="With commas, in place of the part's own.")
    parser.add_argument("--budget", type=int, help="In seconds, in place of the part's own.")
    asked = parser.parse_args()
    if asked.part == "suite":
        against_fine_tuning(asked.suite, asked.results, asked.datasets, asked.budget or 120)
    elif asked.part == "hard":
        against_fine_tuning(asked.suite, asked.results, asked.datasets or HARD, asked.budget or 300)
    else:
        deadlines(asked.suite, asked.results, asked.budget or 120)


if __name__ == "__main__":
    main()
