"""What a network gives for some pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Outputs:
    features: NDArray[np.float32]  # (pictures, width)
    logits: NDArray[np.float32] | None = None  # (pictures, source classes), for a model with a head

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        logits = [part.logits for part in parts if part.logits is not None]
        return cls(np.concatenate([part.features for part in parts]), np.concatenate(logits) if logits else None)
