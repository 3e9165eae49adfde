"""Measure what the refresh flow adds to the work itself.

    python -m benchmarks.flows overhead DATASET.zip ... [--models NAMES] [--steps N]
    python -m benchmarks.flows idle [--datasets 200] [--models 50]
    python -m benchmarks.flows memory [--datasets 20] [--models 100]

`overhead` times the flow against a plain loop over the same pairs. `idle` counts the S3 requests of a refresh with
nothing to do, against asking for each result. `memory` follows the flow and the scheduler through many tiny pairs.
Servers are started on loopback, as in the tests.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.metadb.checksummed import write_record
from metarank_core.metadb.commits import gather
from metarank_core.metadb.register import register
from metarank_core.metadb.store import Store
from metarank_core.settings import Settings, load_settings
from metarank_flows.cluster import local_cluster
from metarank_flows.launch import run_refresh
from metarank_flows.server import connected
from tests.flows.support import fill_with_finished_pairs, s3_requests, separate_cluster
from tests.support import S3Server, write_shapes

SMALL_MODELS = "mobilenetv3_small_100.lamb_in1k,resnet18.a1_in1k"
# A network that timm keeps for its own tests.
TINY_ARCHITECTURE = "test_resnet"


def overhead(folder: Path, arguments: argparse.Namespace) -> None:
    from metarank_core.jobs.refresh.worker import Worker

    def prepared(name: str, datasets: list[Path], **changes: object) -> Settings:
        chosen = {"store": str(folder / name), "models": arguments.models, "steps": arguments.steps}
        settings = load_settings(**chosen | changes)
        for dataset in datasets:
            register(Store(settings.store), dataset)
        return settings

    def loop(settings: Settings) -> None:
        store = Store(settings.store)
        for work in plan_refresh(store, settings).work:
            if failure := worker.do(work).failure:
                raise SystemExit(failure)
        gather(store)

    def flow(settings: Settings) -> None:
        if failures := run_refresh(settings).failures:
            raise SystemExit(failures[0].reason)

    # Both sides first import torch and load the models, on other pictures.
    worker, warm_up = (
        Worker(),
        [write_shapes(folder / f"shapes{seed}", train=6, test=2, seed=seed) for seed in (0, 1)],
    )
    loop(prepared("warm loop", warm_up, steps=1))
    settings, began = prepared("loop", arguments.datasets), time.perf_counter()
    pairs = sum(work.model is not None for work in plan_refresh(Store(settings.store), settings).work)
    loop(settings)
    baseline = time.perf_counter() - began
    print(f"plain loop on all cores: {baseline:.1f} s for {pairs} pairs")
    with connected():
        for name, workers in ("one worker", 1), ("the default cluster", None):
            with local_cluster(workers) as address:
                flow(prepared(f"warm {name}", warm_up, steps=1, scheduler=address))
                settings, began = prepared(name, arguments.datasets, scheduler=address), time.perf_counter()
                flow(settings)
                seconds = time.perf_counter() - began
            print(f"flow on {name}: {seconds:.1f} s, {seconds / baseline - 1:+.1%} (target: at most +10%)")


def idle(folder: Path, arguments: argparse.Namespace) -> None:
    with S3Server(folder) as server:
        os.environ.update(server.environment)
        zoo = zoo_file(folder, [f'model = "resnet18.a1_in1k"\nsize = {32 + n}' for n in range(arguments.models)])
        settings = load_settings(store=f"s3://{server.bucket}/idle", models=zoo)
        store, results = Store(settings.store), fill_with_finished_pairs(settings, arguments.datasets)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda path: write_record(store, path, results[path]), results))
            with s3_requests(settings.store) as sent:
                began, summary = time.perf_counter(), run_refresh(settings)
            print(f"refresh of {summary.reused:,} pairs: {len(sent)} requests, {time.perf_counter() - began:.1f} s")
            with s3_requests(settings.store) as sent:
                began, found = time.perf_counter(), sum(pool.map(store.exists, results))
            print(f"asking for each of {found:,} results: {len(sent):,} requests, {time.perf_counter() - began:.1f} s")


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    settings = load_settings(
        store=str(folder / "store"),
        models=tiny_models(folder, arguments.models),
        recipe="tiny",
        recipes={"tiny": {"steps": 1, "batch_size": 2, "learning_rates": [1e-3]}},
    )
    for seed in range(arguments.datasets):
        register(Store(settings.store), write_shapes(folder / f"shapes{seed}", ("disc", "square"), 4, 2, seed))
    with connected(), separate_cluster(folder / "cluster") as cluster:
        samples: list[list[int]] = []

        def sample(stage: str, done: int, total: int) -> None:
            samples.append([process.memory_info().rss for process in (psutil.Process(), cluster.scheduler)])

        began = time.perf_counter()
        summary = run_refresh(settings.model_copy(update={"scheduler": cluster.address}), sample)
        print(f"{summary.computed:,} pairs computed and {summary.failed} failed in {time.perf_counter() - began:.0f} s")
    tenth = max(1, len(samples) // 10)
    for name, sizes in zip(("flow", "scheduler"), zip(*samples, strict=True), strict=True):
        peaks = [max(sizes[start : start + tenth]) / 1e6 for start in (0, len(sizes) // 2, len(sizes) - tenth)]
        print(
            "{}: at most {:.0f} MB in the first tenth, {:.0f} MB half-way and {:.0f} MB in the last".format(
                name, *peaks
            )
        )


def tiny_models(folder: Path, count: int) -> str:
    import timm
    from safetensors.torch import save_file

    for number in range(count):
        save_file(timm.create_model(TINY_ARCHITECTURE, num_classes=4).state_dict(), folder / f"{number}.safetensors")
    entry = f'model = "{TINY_ARCHITECTURE}"\nsize = 32\n'
    return zoo_file(folder, [f'{entry}checkpoint = "{number}.safetensors"' for number in range(count)])


def zoo_file(folder: Path, entries: list[str]) -> str:
    path = folder / "zoo.toml"
    path.write_text("".join(f"[[models]]\n{entry}\n" for entry in entries))
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("overhead")
    command.add_argument("datasets", type=Path, nargs="+")
    command.add_argument("--models", default=SMALL_MODELS)
    command.add_argument("--steps", type=int, default=5)
    command.set_defaults(run=overhead)
    for run, datasets, models in (idle, 200, 50), (memory, 20, 100):
        command = commands.add_parser(run.__name__)
        command.add_argument("--datasets", type=int, default=datasets)
        command.add_argument("--models", type=int, default=models)
        command.set_defaults(run=run)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.run(Path(folder), arguments)


if __name__ == "__main__":
    main()
