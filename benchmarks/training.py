"""The real `metarank train` command, beside another version and beside short scripts. Run it on a quiet machine.

    python -m benchmarks.training DATA... --budgets 60,120
    python -m benchmarks.training DATA... --budgets 120 --python OTHER/bin/python    # another version's environment
    python -m benchmarks.training DATA... --budgets 180 --script frozen              # or resnet18, efficientnet
    python -m benchmarks.training DATA... --budgets 15,60,180 --max-params 6M
    python -m benchmarks.training DATA... --budgets 60 --forecast                    # with what `recommend` expects

Each run is appended to --results, and is not repeated for the same code. So the benchmark can be stopped and started
again. `train` forgets a dataset that its history has, so a starter dataset is as new to it as any other.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.commit import measured_commit

FACTS = ("accuracy", "low", "high", "model", "kind", "size", "judged_pictures", "trained_on")


def timed(command: list[str]) -> tuple[dict[str, Any], float, float]:
    """The JSON object that it ends by printing, its seconds and its gigabytes. Every run starts on an empty store."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as printed:
        environment = os.environ | {"METARANK_STORE": f"{scratch}/store"}
        began = time.monotonic()
        process = subprocess.Popen(command, stdout=printed, cwd=scratch, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        if status:
            raise SystemExit(f"{' '.join(command)} failed.")
        printed.seek(0)
        text = printed.read()
    return json.loads(text[text.rfind("\n{") + 1 :]), round(seconds, 1), round(usage.ru_maxrss / 2**20, 2)


def trained(command: list[str]) -> dict[str, object]:
    result, seconds, gigabytes = timed(command)
    trials = ["{model:.12} {kind} {size}: {validation} ({note})".format(**each) for each in result.get("trials", ())]
    facts = {name: result.get(name) for name in FACTS}
    return facts | {"seconds": seconds, "gigabytes": gigabytes, "trials": "; ".join(trials)}


def recorded(results: Path, key: dict[str, object], run: Any) -> dict[str, object]:
    known = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    if not (row := next((row for row in known if key.items() <= row.items()), None)):
        row = key | run()
        with results.open("a") as file:
            print(json.dumps(row), file=file)
        print(*row.values(), flush=True)
    return row


def measured(data: Path, budget: int, asked: argparse.Namespace) -> dict[str, object]:
    options = [str(data), "--budget", f"{budget}s", "--json"]
    if asked.max_params:
        options += ["--max-params", asked.max_params]
    metarank = [asked.python or sys.executable, "-m", "metarank_cli"]
    script = [sys.executable, str(Path(__file__).with_name("own_script.py")), str(asked.script), str(data), str(budget)]
    code = asked.script or asked.python or measured_commit()
    key = {"code": code, "dataset": data.stem, "budget": budget, "max_params": asked.max_params}
    command = script if asked.script else [*metarank, "train", *options]
    row = recorded(asked.results, key, lambda: trained(command))
    if asked.forecast:
        command = [*metarank, "recommend", *options]
        key["code"] = f"{code} forecast"
        forecast = recorded(asked.results, key, lambda: timed(command)[0]["trained"])
        row["error"] = abs(forecast["expected"] - row["accuracy"])
        row["width"] = forecast["high"] - forecast["low"]
        row["covered"] = float(forecast["low"] <= row["accuracy"] <= forecast["high"])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=lambda path: Path(path).absolute())
    parser.add_argument("--budgets", default="120", help="In seconds, with commas.")
    parser.add_argument("--max-params")
    parser.add_argument("--python")
    parser.add_argument("--script", choices=["frozen", "resnet18", "efficientnet"])
    parser.add_argument("--forecast", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("training.jsonl"))
    asked = parser.parse_args()
    rows = [measured(data, int(budget), asked) for budget in asked.budgets.split(",") for data in asked.data]
    table = pd.DataFrame(rows).drop(columns=["code", "max_params", "trials"]).set_index(["budget", "dataset"])
    means = table.groupby("budget").mean(numeric_only=True)
    print(table.round(1).to_string(), means.round(2).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
