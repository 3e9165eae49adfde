"""The real `metarank train` command, beside what people do without it. Run it alone on a quiet machine.

    python -m benchmarks.training SUITE suite       # every dataset, with --budget 2m
    python -m benchmarks.training SUITE hard        # the six that need fine-tuning, with --budget 5m
    python -m benchmarks.training SUITE curve       # accuracy against time, as a table and a chart
    python -m benchmarks.training SUITE deadlines   # a busy machine, 12-megapixel photos and 100,000 pictures

Each run is appended to --results and is never repeated, so the benchmark can be stopped and started again.
For `curve`, --autogluon names the Python of an environment that has autogluon.multimodal.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.inputs import enlarged, generated

HARD = "grocery,gtsrb,sign_digits,brain_mri,cifar100,eurosat"
CURVE, CURVE_BUDGETS, RIVAL_BUDGETS = "sign_digits,birds,trashnet", (30, 60, 120), (120,)
RIVALS = str(Path(__file__).with_name("rivals.py"))
COLOURS = {"metarank": "#1f5fd1", "logistic": "#a15c00", "timm": "#5d6778", "autogluon": "#1a7f4b"}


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


def rival(python: str, method: str, archive: Path, budget: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive) as source:
        source.extractall(folder)
        return timed([python, RIVALS, method, folder, str(budget)])


def recorded(results: Path, method: str, dataset: str, budget: int, run: Callable[[], dict[str, object]]) -> pd.Series:
    known = pd.read_csv(results).to_dict("records") if results.exists() else []
    key = {"method": method, "dataset": dataset, "budget": budget}
    if not (row := next((row for row in known if key.items() <= row.items()), None)):
        row = key | run()
        pd.DataFrame([row]).to_csv(results, mode="a", header=not known, index=False)
        print(*row.values(), flush=True)
    return pd.Series(row)


def against_frozen(suite: Path, results: Path, datasets: str | None, budget: int) -> None:
    frozen = pd.read_csv(suite / "frozen.csv", index_col="dataset")
    names = datasets.split(",") if datasets else frozen.index
    rows = [
        recorded(results, "metarank", name, budget, partial(metarank, suite / f"{name}.zip", budget)) for name in names
    ]
    table = pd.DataFrame(rows).set_index("dataset")[["kind", "size", "seconds", "accuracy"]].join(frozen)
    table["lead"] = table["accuracy"] - table["frozen_last_layer"]
    print(table.round(1).to_string(), table.mean(numeric_only=True).round(1).to_string(), sep="\n\n")
    print("More than 1.5 below the frozen last layer:", ", ".join(table.index[table["lead"] < -1.5]) or "none")
    print("Ours is on the whole test split, and the recorded figures are on at most 300 of its pictures.")


def curve(suite: Path, results: Path, datasets: str, autogluon: str | None) -> None:
    rows = []
    for name in datasets.split(","):
        archive = suite / f"{name}.zip"
        rows.append(recorded(results, "logistic", name, 0, partial(rival, sys.executable, "logistic", archive, 0)))
        rows += (recorded(results, "metarank", name, each, partial(metarank, archive, each)) for each in CURVE_BUDGETS)
        for method, python in {"timm": sys.executable, **({"autogluon": autogluon} if autogluon else {})}.items():
            rows += (
                recorded(results, method, name, each, partial(rival, python, method, archive, each))
                for each in RIVAL_BUDGETS
            )
    table = pd.DataFrame(rows)[["dataset", "method", "seconds", "accuracy"]]
    ours = table[table["method"] == "metarank"]
    table["share_of_its_time_to_match_it"] = [
        ours.loc[(ours["dataset"] == row.dataset) & (ours["accuracy"] >= row.accuracy), "seconds"].min() / row.seconds
        if row.method != "metarank"
        else ""
        for row in table.itertuples()
    ]
    print(table.to_string(index=False, na_rep="never", float_format="{:.2f}".format))
    results.with_suffix(".svg").write_text(chart(table), encoding="utf-8")


def chart(table: pd.DataFrame) -> str:
    """A panel for each dataset."""
    longest, parts = 60 * math.ceil(table["seconds"].max() / 60), []
    for panel, (dataset, rows) in enumerate(table.groupby("dataset")):
        left, lowest = 300 * panel + 40, min(90, 10 * math.floor(rows["accuracy"].min() / 10))
        parts.append(f'<text x="{left}" y="16" font-weight="bold">{dataset}: test accuracy, %</text>')
        for tick in range(lowest, 101, 10):
            y = 220 - 190 * (tick - lowest) / (100 - lowest)
            parts.append(
                f'<path d="M{left} {y:.0f}h240" stroke="#ddd"/><text x="{left - 26}" y="{y + 4:.0f}">{tick}</text>'
            )
        parts += (f'<text x="{left + 120 * half - 12}" y="238">{longest * half // 2} s</text>' for half in range(3))
        for method, runs in rows.sort_values("seconds").groupby("method"):
            xs, ys = left + 240 * runs["seconds"] / longest, 220 - 190 * (runs["accuracy"] - lowest) / (100 - lowest)
            points, colour = [(round(x), round(y)) for x, y in zip(xs, ys, strict=True)], COLOURS[method]
            parts.append(
                f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" stroke="{colour}"/>'
            )
            parts += (f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points)
    for place, method in enumerate(table["method"].unique()):
        parts.append(f'<text x="{14 + 72 * place}" y="262" fill="{COLOURS[method]}">● {method}</text>')
    size = f'width="{300 * table["dataset"].nunique()}" height="272"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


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
        table = pd.DataFrame([recorded(results, "metarank", name, budget, run) for name, run in cases.items()])
    print(table[["dataset", "budget", "seconds", "gigabytes", "accuracy", "model", "kind"]].to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=lambda path: Path(path).absolute())
    parser.add_argument("part", choices=["suite", "hard", "curve", "deadlines"])
    parser.add_argument("--results", type=Path, default=Path("training.csv"))
    parser.add_argument("--datasets", help="With commas, in place of the part's own.")
    parser.add_argument("--budget", type=int, help="In seconds, in place of the part's own.")
    parser.add_argument("--autogluon", metavar="PYTHON")
    asked = parser.parse_args()
    if asked.part == "suite":
        against_frozen(asked.suite, asked.results, asked.datasets, asked.budget or 120)
    elif asked.part == "hard":
        against_frozen(asked.suite, asked.results, asked.datasets or HARD, asked.budget or 300)
    elif asked.part == "curve":
        curve(asked.suite, asked.results, asked.datasets or CURVE, asked.autogluon)
    else:
        deadlines(asked.suite, asked.results, asked.budget or 120)


if __name__ == "__main__":
    main()
