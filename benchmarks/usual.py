"""The baselines: what people write without MetaRank. `DATA` is a folder with `train/CLASS/*`.

python -m benchmarks.usual DATA    # each model in turn on every training picture, then LogME
"""

import sys
import time
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from metarank_core.metrics import score_parts
from metarank_core.zoo.resolve import default_zoo

BATCH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOADERS = 8 if DEVICE == "cuda" else 2


def network_of(name: str, **options: int) -> torch.nn.Module:
    return timm.create_model(name, pretrained=True, **({"img_size": 224} if "dinov2" in name else {}), **options).to(
        DEVICE
    )


@torch.no_grad()
def features_of(name: str, data: Path) -> tuple[np.ndarray, list[int]]:
    """timm's transform, float32, batches of 32."""
    network = network_of(name).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network) | {"input_size": 224})
    pictures = ImageFolder(data / "train", transform)
    batches = [
        network.forward_head(network.forward_features(pixels.to(DEVICE)), pre_logits=True).cpu()
        for pixels, _ in DataLoader(pictures, BATCH)
    ]
    return torch.cat(batches).numpy(), pictures.targets


def training_rate(name: str, data: Path, steps: int) -> float:
    """Pictures a second in a DataLoader loop, after a step of warming up. It uses autocast on a GPU."""
    config = default_zoo()[name].preprocessing
    crop = transforms.RandomResizedCrop(224, (0.5, 1))
    pictures = ImageFolder(
        data / "train", transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize(config.mean, config.std)])
    )
    loader = DataLoader(pictures, BATCH, shuffle=True, drop_last=True, num_workers=LOADERS, persistent_workers=True)
    batches: Iterator[list[torch.Tensor]] = chain.from_iterable(repeat(loader))
    network = network_of(name, num_classes=len(pictures.classes)).train()
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4, weight_decay=0.01)
    for count in (1, steps):
        began = time.perf_counter()
        for pixels, labels in islice(batches, count):
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = torch.nn.functional.cross_entropy(network(pixels.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimiser.step()
        loss.item()
    return steps * BATCH / (time.perf_counter() - began)


if __name__ == "__main__":
    scores = {
        name: score_parts(*features_of(name, Path(sys.argv[1])), metrics=["logme"])["logme"] for name in default_zoo()
    }
    print(sorted(scores, key=scores.__getitem__, reverse=True))
