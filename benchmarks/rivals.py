"""What people train without MetaRank. It imports nothing of ours, so that it runs in any environment.

    python benchmarks/rivals.py logistic|timm|autogluon FOLDER SECONDS

FOLDER holds `train/CLASS/*` and `test/CLASS/*`. Training ends after SECONDS, and testing comes on top.
"""

import json
import math
import sys
import time
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

DINOV2, RESNET = "vit_small_patch14_dinov2.lvd142m", "resnet50.a1_in1k"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def outputs(network: torch.nn.Module, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    config = timm.data.resolve_model_data_config(network) | {"input_size": 224}
    pictures = ImageFolder(folder, timm.data.create_transform(**config))
    batches = [network.eval()(pixels.to(DEVICE)).cpu() for pixels, _ in DataLoader(pictures, 32)]
    return torch.cat(batches), torch.tensor(pictures.targets)


def logistic(folder: Path, seconds: float) -> tuple[str, float]:
    """It takes the time that it takes."""
    from sklearn.linear_model import LogisticRegression

    network = timm.create_model(DINOV2, pretrained=True, img_size=224).to(DEVICE)
    train, test = ([part.numpy() for part in outputs(network, folder / split)] for split in ("train", "test"))
    return DINOV2, LogisticRegression(max_iter=1000).fit(*train).score(*test)


def timm_loop(folder: Path, seconds: float) -> tuple[str, float]:
    """The usual choice of model at its best rate on the suite, with a cosine schedule over the time."""
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    augment = transforms.Compose([transforms.RandomResizedCrop(224, (0.5, 1)), transforms.ToTensor(), normalise])
    pictures = ImageFolder(folder / "train", augment)
    network = timm.create_model(RESNET, pretrained=True, num_classes=len(pictures.classes)).to(DEVICE).train()
    optimiser, began = torch.optim.AdamW(network.parameters(), weight_decay=0.01), time.monotonic()
    for pixels, labels in chain.from_iterable(repeat(DataLoader(pictures, 32, shuffle=True, drop_last=True))):
        if (share := (time.monotonic() - began) / seconds) > 1:
            break
        optimiser.param_groups[0]["lr"] = 1.5e-3 * math.cos(share * math.pi / 2) ** 2
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(pixels.to(DEVICE)), labels.to(DEVICE)).backward()
        optimiser.step()
    logits, labels = outputs(network, folder / "test")
    return RESNET, (logits.argmax(1) == labels).float().mean().item()


def autogluon(folder: Path, seconds: float) -> tuple[str, float]:
    import pandas as pd
    from autogluon.multimodal import MultiModalPredictor
    from autogluon.multimodal.models import timm_image

    # It has no option to shrink a transformer, and DINOv2's own 518 pixels would take six times as long.
    timm_image.create_model = partial(
        timm.create_model, img_size=224, pretrained_cfg_overlay={"input_size": (3, 224, 224)}
    )

    train, test = (
        pd.DataFrame(ImageFolder(folder / split).samples, columns=["image", "label"]) for split in ("train", "test")
    )
    choices = {"model.timm_image.checkpoint_name": DINOV2}
    predictor = MultiModalPredictor(label="label", problem_type="classification")
    predictor.fit(train, time_limit=seconds, hyperparameters=choices)
    return DINOV2, (predictor.predict(test) == test["label"]).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    method = {"logistic": logistic, "timm": timm_loop, "autogluon": autogluon}[sys.argv[1]]
    model, accuracy = method(Path(sys.argv[2]), float(sys.argv[3]))
    print("\n" + json.dumps({"model": model, "accuracy": round(100 * float(accuracy), 2)}))
