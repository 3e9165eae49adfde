"""Fill the report's template."""

import base64
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from metarank_cli.report import charts
from metarank_core.datasets import Dataset, UnreadablePicture
from metarank_core.datasets.sampling import Sampler
from metarank_core.files import atomic_write
from metarank_core.ranking import wording
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.samples import SAMPLE_SIZES
from metarank_core.version import __version__

THUMBNAIL = 96
SHOWN_CLASSES, PICTURES_OF_A_CLASS, SHOWN_GROUPS = 12, 4, 3


def write_report(path: Path, result: Recommendation, dataset: Dataset, steps: Mapping[str, str]) -> None:
    models, health = [*result.models, *result.over_limits], result.health
    kinds = {"In two splits": health.leaks, "Conflicting labels": health.conflicts, "Duplicates": health.duplicates}
    faults = {
        group[:PICTURES_OF_A_CLASS]: kind for kind, groups in reversed(kinds.items()) for group in groups[:SHOWN_GROUPS]
    }
    write_page(
        path,
        "report.html",
        result=result,
        models=models,
        scale=charts.Scale.of_percentages([end for model in models for end in (model.low, model.high)]),
        chart=charts.cost_chart(models, result.limits),
        classes=_class_pictures(dataset),
        faults=faults,
        pictures=thumbnails(
            dataset, [*(path for group in faults for path in group), *(each.path for each in result.mislabelled)]
        ),
        steps=steps,
    )


def write_page(path: Path, template: str, **values: object) -> None:
    """A template that extends base.html."""
    loader = PackageLoader(__package__, ".")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template(template).render(
        values, wording=wording, charts=charts, made=date.today(), version=__version__
    )
    with atomic_write(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


def thumbnails(dataset: Dataset, paths: Iterable[str]) -> dict[str, str]:
    """Data URLs by path, for the pictures that can be read."""
    wanted, found = set(paths), {}
    for picture in (picture for split in dataset.splits.values() for picture in split if picture.path in wanted):
        with suppress(UnreadablePicture):
            found[picture.path] = _data_url(dataset.decode(picture, 2 * THUMBNAIL))
    return found


def _class_pictures(dataset: Dataset) -> dict[str, list[str]]:
    sample = Sampler(dataset).take(SAMPLE_SIZES[0])
    images: dict[str, list[Image.Image]] = {}
    for label, image in zip(sample.labels, sample.images, strict=True):
        images.setdefault(label, []).append(image)
    return {
        label: list(map(_data_url, images[label][:PICTURES_OF_A_CLASS])) for label in sorted(images)[:SHOWN_CLASSES]
    }


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    ImageOps.pad(image, (THUMBNAIL, THUMBNAIL), color="#888").save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
