"""Does `train` keep to its budget on a busy machine, on 12-megapixel photos and on 100,000 images?

python -m benchmarks.deadlines SUITE [--budget 120]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.inputs import enlarged, generated
from benchmarks.training import trained


@contextmanager
def every_core_busy() -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def main(suite: Path, budget: int) -> None:
    def report(case: str, data: Path) -> None:
        command = [sys.executable, "-m", "metarank_cli", "train", str(data), "--budget", f"{budget}s", "--json"]
        print(case, *trained(command).items(), flush=True)

    with every_core_busy():
        report("gtsrb, every core busy", suite / "gtsrb.zip")
    with tempfile.TemporaryDirectory() as scratch:
        report("600 photos of 12 megapixels", enlarged(suite / "trashnet.zip", Path(scratch), 600))
        report("100,000 generated", generated(Path(scratch), 100_000, 100))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=lambda path: Path(path).absolute())
    parser.add_argument("--budget", type=int, default=120)
    main(**vars(parser.parse_args()))
