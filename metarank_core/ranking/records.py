"""What a history keeps of a scoring."""

from collections.abc import Sequence

from metarank_core.features.device import working_device
from metarank_core.features.pool import ExtractorPool
from metarank_core.metadb.records import Provenance, Scores
from metarank_core.ranking.scoring import Scorer
from metarank_core.settings import Precision
from metarank_core.zoo.spec import ModelSpec


def scoring_provenance(precision: Precision, device: str = "auto") -> Provenance:
    return Provenance.here(str(working_device(device)), ExtractorPool(precision, device).arithmetic, precision)


def scores_record(
    scorer: Scorer, dataset: str, spec: ModelSpec, metrics: Sequence[str], provenance: Provenance, view: str = "auto"
) -> Scores:
    return scorer.record(dataset, spec, metrics).model_copy(update={"view": view, "provenance": provenance})
