"""Does a trained model's folder alone give the reported figure, and how fast is `predict`?

    python -m benchmarks.predicting DATASET.zip [--budget 60] [--output FOLDER]

The zip holds `train/CLASS/*` and `test/CLASS/*`. Extraction is the same network on pictures that are decoded already.
"""

import argparse
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from metarank_core import load, train
from metarank_core.features.extractor import Extractor
from metarank_core.features.onnx_session import onnx_session

BATCH = 16


def main(archive: Path, budget: float, output: Path | None, scratch: Path) -> None:
    with zipfile.ZipFile(archive) as source:
        source.extractall(scratch / "data")
    data, output = scratch / "data", output or scratch / "model"
    result = train(data, budget=budget, output=output, onnx=True, store=str(scratch / "store"))
    print(f"reported: {result.accuracy}% on {result.judged_pictures} pictures ({result.kind}), in {result.seconds} s")

    paths = sorted((data / "test").glob("*/*"))
    images, model = [Image.open(path).convert("RGB") for path in paths], load(output)
    network = timm.create_model(f"local-dir:{output}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batches = torch.stack([transform(image) for image in images]).split(BATCH)
    session = onnx_session(result.onnx)

    def labels(run: Callable[[torch.Tensor], np.ndarray]) -> list[str]:
        return [model.classes[number] for batch in batches for number in run(batch).argmax(1)]

    def predicted() -> list[str]:
        return [each.label for each in sorted(model.predict(data / "test"), key=lambda each: Path(each.path))]

    ways: dict[str, Callable[[], Sequence[str]]] = {
        "predict": predicted,
        "timm": lambda: labels(lambda batch: network(batch).numpy()),
        "ONNX Runtime": lambda: labels(lambda batch: session.run(None, {"pixels": batch.numpy()})[0]),
    }
    for name, classify in ways.items():
        began, found = time.monotonic(), classify()
        right = np.mean([label == path.parent.name for label, path in zip(found, paths, strict=True)])
        print(f"{name}: {100 * right:.2f}%, {len(paths) / (time.monotonic() - began):.1f} pictures a second")
    began = time.monotonic()
    Extractor(model.spec)(images)
    print(f"extraction: {len(paths) / (time.monotonic() - began):.1f} pictures a second")
    print(f"evaluate: {model.evaluate(data, store=str(scratch / 'store')).accuracy}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--output", type=Path, help="Keep the model here.")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), scratch=Path(scratch))
