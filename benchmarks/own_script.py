"""What an engineer would write in place of `train`, with the same weights, precision and time.

python benchmarks/own_script.py frozen|resnet18|efficientnet DATA SECONDS

`frozen` is DINOv2-S at 224 pixels with logistic regression. It takes as long as all the images need. The others are
fine-tuned with flips for the whole time: starting, decoding and the test come on top of that.
"""

import json
import math
import sys
import time

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from metarank_core.datasets import Dataset, open_dataset
from metarank_core.datasets.reading import reader_threads
from metarank_core.features.device import uses_bfloat16, working_device
from metarank_core.features.memory import own_process, reusing_memory
from metarank_core.zoo import hub  # noqa: F401  (it limits the timeouts of timm's downloads)

MODELS = {
    "frozen": ("vit_small_patch14_dinov2.lvd142m", 224),
    "resnet18": ("resnet18.a1_in1k", 112),
    "efficientnet": ("efficientnet_b0.ra_in1k", 192),
}
BATCH = 32
RATE = 2e-3
DEVICE = working_device()


def decoded(dataset: Dataset, split: str, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    pictures = dataset.splits[split]
    with reader_threads() as threads:
        images = list(threads.map(lambda each: np.asarray(dataset.decode(each, size).resize((size, size))), pictures))
    labels = [dataset.classes.index(picture.label) for picture in pictures]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def forward(network: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    mean, deviation = (torch.tensor(network.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=uses_bfloat16("auto", DEVICE)):
        return network(((pixels / 255 - mean) / deviation).to(DEVICE)).float()


@torch.no_grad()
def outputs(network: torch.nn.Module, pixels: torch.Tensor) -> np.ndarray:
    return torch.cat([forward(network.eval(), batch).cpu() for batch in pixels.split(BATCH)]).numpy()


def fine_tune(network: torch.nn.Module, pixels: torch.Tensor, labels: torch.Tensor, deadline: float) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), RATE, fused=True)
    began = time.monotonic()
    while True:
        for rows in torch.randperm(len(labels))[: len(labels) // BATCH * BATCH].split(BATCH):
            if (share := (time.monotonic() - began) / (deadline - began)) >= 1:
                return
            optimiser.param_groups[0]["lr"] = RATE * min(share / 0.05, math.cos(share * math.pi / 2) ** 2)
            batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, pixels[rows].flip(3), pixels[rows])
            optimiser.zero_grad()
            functional.cross_entropy(forward(network, batch), labels[rows].to(DEVICE)).backward()
            optimiser.step()


def main(script: str, data: str, seconds: str) -> None:
    name, size = MODELS[script]
    with open_dataset(data) as dataset:
        pixels, labels = decoded(dataset, "train", size)
        options = {"img_size": size} if script == "frozen" else {"num_classes": len(dataset.classes)}
        network = timm.create_model(name, pretrained=True, **options).to(DEVICE, memory_format=torch.channels_last)
        if script == "frozen":
            head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
            head.fit(outputs(network, pixels), labels)
        else:
            fine_tune(network, pixels, labels, time.monotonic() + float(seconds))
        pixels, labels = decoded(dataset, "test", size)
    found = outputs(network, pixels)
    predictions = head.predict(found) if script == "frozen" else found.argmax(axis=1)
    accuracy = round(100 * float(np.mean(predictions == labels.numpy())), 2)
    print(json.dumps({"accuracy": accuracy, "model": name, "size": size, "judged_pictures": len(labels)}))


if __name__ == "__main__":
    own_process()
    with reusing_memory():
        main(*sys.argv[1:])
