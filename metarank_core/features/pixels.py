"""From decoded pictures to a network's input."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from metarank_core.zoo.spec import Preprocessing

# The shares of red, green and blue in grey, by ITU-R 601 as in Pillow.
LUMA = (0.299, 0.587, 0.114)


def centre_crop(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """timm's evaluation transform (resize, then crop the centre) in one pass that resizes only what is kept."""
    size = preprocessing.size
    resized = int(size / preprocessing.crop)
    edges = []
    for side in image.size:
        scaled = resized if preprocessing.squash else int(resized * side / min(image.size))
        start = round((scaled - size) / 2)
        edges.append((max(0, start * side / scaled), min(side, (start + size) * side / scaled)))
    (left, right), (top, bottom) = edges
    method = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(image.resize((size, size), method, box=(left, top, right, bottom)))


def stack_crops(images: Sequence[Image.Image], preprocessing: Preprocessing) -> torch.Tensor:
    """Bytes of shape (pictures, 3, size, size), channels last in memory."""
    return torch.from_numpy(np.stack([centre_crop(image, preprocessing) for image in images])).permute(0, 3, 1, 2)


class Normalise(torch.nn.Module):
    """Maps pixel values of 0 to 255 to the model's own mean and deviation, in grey if it has one channel."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.scale.shape[1] == 1:
            red, green, blue = pixels.float().split(1, dim=1)
            pixels = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
        return torch.addcmul(self.shift, pixels.float(), self.scale).contiguous(memory_format=torch.channels_last)
