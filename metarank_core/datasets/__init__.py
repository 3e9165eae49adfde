"""Reading and checking pictures.

Only listing is exported here, because it needs no numerical library. Import `decoding`, `sampling`,
`health`, `packs` and `splitting` by their own paths.
"""

from metarank_core.datasets.dataset import SPLITS, Dataset, ReadOptions
from metarank_core.datasets.opening import list_pictures, open_dataset
from metarank_core.datasets.pictures import Picture, Skipped, UnreadablePicture

__all__ = [
    "SPLITS",
    "Dataset",
    "Picture",
    "ReadOptions",
    "Skipped",
    "UnreadablePicture",
    "list_pictures",
    "open_dataset",
]
