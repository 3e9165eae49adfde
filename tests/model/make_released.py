"""Wrote released.zip. It runs only on MetaRank 0.2.0 (commit 67cad23), and the archive is never written again.

python make_released.py FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

import timm
import torch
from PIL import Image

from metarank_core import from_module, load, train
from metarank_core.jobs.history.register import register
from metarank_core.jobs.refresh.plan import plan_refresh
from metarank_core.jobs.refresh.worker import Worker
from metarank_core.jobs.train import search, tuning
from metarank_core.metadb.commits import gather
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings
from metarank_core.zoo import timm_backbone
from metarank_core.zoo.resolve import resolve_models
from tests.support import TINY_ZOO, write_shapes
from tests.zoo.support import tiny_transformer

os.chdir(sys.argv[1])
Path("zoo.toml").write_text(TINY_ZOO)
data = write_shapes(Path("released/shapes"), train=8, test=2)

store = Store(str(Path("released/store").absolute()))
register(store, data)
worker = Worker()
for work in plan_refresh(store, load_settings(store=store.url, models="zoo.toml", steps=1, starter=False)).work:
    assert worker.do(work).failure is None
gather(store)
shutil.rmtree("released/store/cache")


def write_coarsely(folder, weights, config, write=timm_backbone.write_model):
    """Few distinct values keep the archive small."""
    write(folder, {name: (each * 16).round() / 16 if each.ndim > 1 else each for name, each in weights.items()}, config)


timm_backbone.write_model = write_coarsely
tuning.MAX_EPOCHS = 6
search.MIN_HEADROOM = -10
torch.manual_seed(0)
specs = {
    "timm": from_module(timm.create_model("test_efficientnet", num_classes=3), size=32),
    "resnet": resolve_models([tiny_transformer("resnet", Path("resnet"))])[0],
    "dinov2": resolve_models([tiny_transformer("dinov2", Path("dinov2"))])[0],
}
images = [Image.open(file) for file in sorted(data.glob("test/*/*.png"))]
logits = {}
for name, spec in specs.items():
    for kind in ("frozen", "finetuned"):
        search.should_replace = lambda *_, kind=kind: kind == "finetuned"
        output = f"released/{name}-{kind}"
        # That version could write this one, from data without splits, but not predict with it.
        crashes = (name, kind) == ("dinov2", "frozen")
        options = {"output": output, "budget": 600, "view": "whole", "precision": "float32"}
        assert train(data / "train" if crashes else data, [spec], **options).kind == kind
        if not crashes:
            logits[f"{name}-{kind}"] = load(output, precision="float32").logits(images).tolist()
Path("released/logits.json").write_text(json.dumps(logits))
for result in Path("released").glob("*/result.json"):
    result.write_text(result.read_text().replace(f"{Path.cwd()}/", ""))
shutil.make_archive("released", "zip", "released")
