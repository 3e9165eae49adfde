"""Read a dataset for trials: as much of it as the time allows, in splits that no starting model has learnt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.packs import pack_key
from metarank_core.datasets.splitting import TrainingSplits, training_splits
from metarank_core.finetune.pictures import decoding_side
from metarank_core.progress import Progress
from metarank_core.trials import reading
from metarank_core.trials.earlier import earlier_training
from metarank_core.zoo.spec import ModelSpec

# The largest share of a budget for reading the images.
READING_SHARE = 0.3


class Opened(NamedTuple):
    dataset: Dataset
    splits: TrainingSplits
    # By a starting model.
    learnt: set[Picture]
    caveats: list[str]
    # Whether it has every image, and none was kept from being held out.
    is_whole: bool


def side_for(specs: Sequence[ModelSpec]) -> int:
    """The shorter side to which images are decoded."""
    return max(decoding_side(spec.preprocessing) for spec in specs)


def opened(
    copies: reading.ShrunkCopies,
    pilot: reading.Pilot,
    specs: Sequence[ModelSpec],
    count: float,
    progress: Progress,
    as_refresh: bool = False,
) -> Opened:
    """About `count` of the images. `as_refresh` reads a whole dataset's own files, which decide its splits and key."""
    subset: Dataset = reading.subset_of(copies, pilot, count)
    if as_refresh and subset.picture_count == copies.dataset.picture_count:
        subset = copies.dataset
    earlier = earlier_training(specs, copies.dataset, list(chain(*subset.splits.values())), progress)
    splits = training_splits(subset, progress=partial(progress, "Reading pictures"), learnt=earlier.learnt)
    splits = replace(splits, keys=_original_keys(copies, subset, splits))
    caveats = [*reading.subset_notes(copies.dataset, subset), *earlier.caveats]
    is_whole = subset.picture_count == copies.dataset.picture_count and not earlier.learnt
    return Opened(subset, splits, earlier.learnt, caveats, is_whole)


def _original_keys(copies: reading.ShrunkCopies, subset: Dataset, splits: TrainingSplits) -> dict[str, str]:
    """Those of the user's files, by which the history knows a dataset."""
    digests = {
        picture: copies.original_digests.get(picture.path, each.digest) for picture, each in splits.contents.items()
    }
    return {
        split: pack_key((picture, digests[picture]) for picture in subset.splits[split] if picture in digests)
        for split in splits.keys
    }
