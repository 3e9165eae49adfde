"""The sample sizes and resolutions at which scores are kept, so that like is compared with like."""

import math
from collections.abc import Iterable

# A dataset with fewer pictures than a size is scored whole at that size.
SAMPLE_SIZES = (64, 128, 256, 512, 1024)

# Every candidate is scored on this many pictures. The favourite is then measured on more.
FIRST_SAMPLE = 128

# The held-out images that a recommendation, or a trial that teaches the planner, is evaluated on.
HELD_OUT_SAMPLE = 300

# A class enters a sample with this many pictures.
OPENING_SIZE = 4

# Stands for the size of imported scores, which come from other code and unknown pictures.
IMPORTED = 0

# Metrics are computed at each model's own resolution. The default ranking's shortcut is one probe at this many pixels
# a side, which takes a third of the time.
QUICK_SIDE = 128
PROBE = "depth_probe"
QUICK_PREFIX = f"{QUICK_SIDE}px:"
QUICK_PROBE = QUICK_PREFIX + PROBE


def nearest_sample(sizes: Iterable[int], sample: int) -> int | None:
    """Imported scores and our own never stand in for each other."""
    alike = (size for size in sizes if (size == IMPORTED) == (sample == IMPORTED))
    return min(alike, key=lambda size: (abs(math.log((size + 1) / (sample + 1))), size), default=None)
