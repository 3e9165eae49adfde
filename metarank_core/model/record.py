"""What a folder's `metarank.json` says of the model in it."""

from typing import Any, Literal

from metarank_core.recipe import Objective
from metarank_core.results import Part
from metarank_core.trial import Kind
from metarank_core.zoo.spec import Preprocessing


class FrozenNetwork(Part):
    model: str
    source: str
    licence: str
    preprocessing: Preprocessing
    int8: bool


class Blend(Part):
    """The model's logits are a weighted sum of a fine-tuned network's and a classifier's."""

    network_weight: float
    classifier_weight: float
    # Whose features the classifier takes. Without one, it takes the depths of the fine-tuned network.
    frozen: FrozenNetwork | None


class ModelRecord(Part):
    # Format 1 has no checksums.
    format: Literal[1, 2] = 2
    model: str
    source: str
    licence: str
    kind: Kind
    classes: list[str]
    preprocessing: Preprocessing
    # Larger images are first shrunk to this shorter side.
    decoding_side: int
    # The stored values that are black and white, in images of more than 8 bits.
    scale: tuple[float, float] | None
    # Whether it is a torch module of the user's, whose code the folder does not hold.
    needs_module: bool = False
    # Whether it was fitted and tested in int8, and so predicts in that where it can.
    int8: bool = False
    blend: Blend | None = None
    objective: Objective
    recipe: dict[str, Any]
    version: str
    # By file name.
    checksums: dict[str, str] = {}

    @property
    def input_steps(self) -> list[str]:
        """From an image file to the network's input, for a user who does without our decoder."""
        seen = self.preprocessing
        steps = ["Turn the image upright by its EXIF orientation."]
        if self.scale:
            black, white = self.scale
            steps.append(f"If it has more than 8 bits, map {black:g} to 0 and {white:g} to 255, clip and round.")
        steps.append("Put any transparency on white, and convert to sRGB.")
        steps.append(f"If the shorter side is over {self.decoding_side} pixels, shrink it to that (bicubic).")
        resized = int(seen.size / seen.crop)
        target = f"to {resized} x {resized}" if seen.squash else f"the shorter side to {resized}"
        steps.append(f"Resize {target} ({seen.interpolation}), and take the central {seen.size} x {seen.size} pixels.")
        if seen.shape[0] == 1:
            steps.append("Convert to one grey channel, as Pillow's mode L does.")
        steps.append(f"Divide by 255, subtract {list(seen.mean)} and divide by {list(seen.std)}.")
        return steps
