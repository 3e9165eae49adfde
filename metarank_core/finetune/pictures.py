"""A split's pictures, decoded once and kept as near to the processor as they fit."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.sampling import WORKING_SIDE
from metarank_core.features.pixels import centre_crop
from metarank_core.recipe import Recipe, View
from metarank_core.zoo.spec import ModelSpec, Preprocessing

# The share of the central square that a recipe's run is judged on, where the view is a crop.
EVALUATION_CROP = 0.875
MAX_HOST_BYTES = 2**30
DECODED_AT_ONCE = 256


def as_used(spec: ModelSpec, recipe: Recipe, view: View) -> ModelSpec:
    """The model as it sees images once the recipe has trained it."""
    if recipe.size or recipe.head == "fitted":
        return spec.resized(view, recipe.size or spec.preprocessing.size)
    changes = {"squash": view == "whole", "crop": 1.0 if view == "whole" else EVALUATION_CROP}
    return spec.model_copy(update={"preprocessing": spec.preprocessing.model_copy(update=changes)})


def as_trained(used: ModelSpec, recipe: Recipe) -> ModelSpec:
    """The model as it sees its random crops, which are taken from images of the size at which it is used."""
    seen = used.preprocessing
    size = min(used.nearest_size(recipe.training_size or seen.size), seen.size)
    smaller = seen.model_copy(update={"size": size, "crop": seen.crop * size / seen.size})
    return used if size == seen.size else used.model_copy(update={"preprocessing": smaller})


def square_of(preprocessing: Preprocessing) -> Preprocessing:
    """The view from which random crops are taken."""
    return preprocessing.model_copy(update={"size": round(preprocessing.size / preprocessing.crop), "crop": 1.0})


def decoding_side(preprocessing: Preprocessing) -> int:
    return max(WORKING_SIDE, square_of(preprocessing).size * 3 // 2)


def room_on(device: torch.device) -> int:
    """The bytes that one split may take; the rest of a GPU is for training."""
    return torch.cuda.mem_get_info(device)[0] // 8 if device.type == "cuda" else MAX_HOST_BYTES


class DecodedPictures:
    """On the device if they fit, and otherwise in a temporary file. Each is decoded when it is first needed."""

    def __init__(
        self,
        dataset: Dataset,
        pictures: Sequence[Picture],
        classes: Sequence[str],
        preprocessing: Preprocessing,
        device: torch.device,
    ) -> None:
        self._dataset, self._pictures, self._preprocessing, self._device = dataset, pictures, preprocessing, device
        self.labels = torch.from_numpy(labels_of(pictures, classes))
        self._decoded = torch.zeros(len(pictures), dtype=torch.bool)
        shape = (len(pictures), preprocessing.size, preprocessing.size, 3)
        if np.prod(shape) <= room_on(device):
            self._pixels = torch.empty(shape, dtype=torch.uint8, device=device)
        else:
            with tempfile.TemporaryFile() as file:
                self._pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))

    def __len__(self) -> int:
        return len(self._pictures)

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        """Bytes of shape (rows, 3, side, side), on the device."""
        if not self._decoded[rows].all():
            self._decode(rows[~self._decoded[rows]].unique())
        placed = rows.to(self._pixels.device, non_blocking=self._pixels.is_cuda)
        return self._pixels[placed].to(self._device).permute(0, 3, 1, 2)

    def _decode(self, rows: torch.Tensor) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for part in rows.split(DECODED_AT_ONCE):
                squares = np.stack(list(pool.map(self._decode_one, part.tolist())))
                self._pixels[part] = torch.from_numpy(squares).to(self._pixels.device)
                self._decoded[part] = True
        if self._pixels.is_cuda:
            # Runs on other streams read these rows too.
            torch.cuda.current_stream(self._device).synchronize()

    def _decode_one(self, row: int) -> np.ndarray:
        image = self._dataset.decode(self._pictures[row], decoding_side(self._preprocessing))
        return centre_crop(image, self._preprocessing)


def labels_of(pictures: Sequence[Picture], classes: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[picture.label] for picture in pictures], dtype=np.int64)
