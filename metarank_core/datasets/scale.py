"""The intensity scale of a dataset's images of more than 8 bits."""

from collections.abc import Iterable
from itertools import islice

from metarank_core.datasets.decoding import IntensityScale, intensity_range
from metarank_core.datasets.names import EIGHT_BIT_EXTENSIONS, extension
from metarank_core.datasets.order import content_order, reader_threads
from metarank_core.datasets.pictures import Files, Picture, UnreadablePicture

_SCALE_SAMPLE_SIZE = 32


def find_scale(dataset: Files, training: Iterable[Picture]) -> IntensityScale | None:
    """The scale that holds the deep pictures among the first few training pictures in content order."""

    def range_of(picture: Picture) -> IntensityScale | None:
        try:
            return intensity_range(dataset.read(picture))
        except UnreadablePicture:
            return None

    candidates = (picture for picture in training if extension(picture.path) not in EIGHT_BIT_EXTENSIONS)
    with reader_threads() as threads:
        found = threads.map(range_of, islice(content_order(dataset, candidates), _SCALE_SAMPLE_SIZE))
        ranges = [each for each in found if each]
    return IntensityScale.holding(ranges) if ranges else None
