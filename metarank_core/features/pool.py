"""Extractors that stay loaded for as long as there is room."""

from typing import TYPE_CHECKING

from metarank_core.keys import content_key
from metarank_core.settings import Precision
from metarank_core.zoo.hub import weights_revision
from metarank_core.zoo.spec import ModelSpec

if TYPE_CHECKING:
    from metarank_core.features.extractor import Extractor

MAX_PARAMETERS = 300_000_000


class ExtractorPool:
    """torch is imported only when it is needed."""

    def __init__(self, precision: Precision, device: str = "auto", int8: bool = True) -> None:
        self.precision, self._device, self._int8 = precision, device, int8
        self._loaded: dict[str, Extractor] = {}

    @property
    def device_name(self) -> str:
        from metarank_core.features.device import device_name, working_device

        return device_name(working_device(self._device))

    @property
    def arithmetic(self) -> str:
        """What the precision setting comes to on this machine."""
        from metarank_core.features.device import uses_bfloat16, working_device
        from metarank_core.features.speedups import uses_int8

        device = working_device(self._device)
        floats = "bfloat16" if uses_bfloat16(self.precision, device) else "float32"
        return f"int8 and {floats}" if self._int8 and uses_int8(self.precision, device) else floats

    def made_with(self, spec: ModelSpec) -> str:
        """What decides a model's features besides its spec and the pictures."""
        return content_key(self.precision, self.arithmetic, weights_revision(spec))

    def get(self, spec: ModelSpec) -> Extractor:
        from metarank_core.features.extractor import Extractor

        extractor = self._loaded.pop(spec.key, None) or Extractor(spec, self.precision, self._device, int8=self._int8)
        self._loaded[spec.key] = extractor
        while (
            len(self._loaded) > 1 and sum(each.spec.parameters or 0 for each in self._loaded.values()) > MAX_PARAMETERS
        ):
            del self._loaded[next(iter(self._loaded))]
        return extractor
