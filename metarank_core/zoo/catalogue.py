"""What is known of timm's published models without building them: facts, costs, and a prior on how they transfer."""

import csv
import json
import math
import os
import re
from fnmatch import filter as matching
from functools import cache
from pathlib import Path
from typing import NamedTuple

from metarank_core.recipe import Recipe
from metarank_core.zoo import hub
from metarank_core.zoo.spec import ModelSpec, Preprocessing, pretraining_of

CATALOGUE = Path(__file__).with_name("catalogue.csv")
FAMILY_CHECKS = Path(__file__).with_name("families.json")
TIMM_VERSION = "1.1.0"

# The default models, with the learning rates at which their history was measured.
DEFAULT_RATES = {
    "convnext_tiny.in12k_ft_in1k": (4e-5, 1.5e-4),
    "densenet121.tv_in1k": (1.5e-4, 5e-4),
    "efficientnet_b0.ra_in1k": (4e-4, 1.3e-3),
    "mobilenetv3_small_100.lamb_in1k": (2e-4, 7e-4),
    "resnet18.a1_in1k": (6e-4, 2e-3),
    "resnet34.a1_in1k": (5e-4, 1.5e-3),
    "resnet50.a1_in1k": (5e-4, 1.5e-3),
    "vit_small_patch14_dinov2.lvd142m": (6e-6, 2e-5),
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": (5e-5, 1.8e-4),
}
BYTES_PER_PARAMETER = 4
# Assumed, not measured: what a model loses, in standard deviations, when it runs at half of its `full_size`.
LOSS_PER_HALVING = 0.5
SIZE_WORDS = re.compile(
    r"_(atto|femto|pico|nano|zepto|x+s?|x*tiny|x*small|medium|base|x*large|huge|giant(opt)?|gigantic|enormous|so\d+m|plus"
    r"|patch\d+|reg\d|gap|qkvb|quickgelu|map|[a-z]?\d+[a-z]?)(?=_|$)|(?<=[a-uw-z])\d+"
)


class Prior(NamedTuple):
    """In standard deviations among all of timm's models. It says what to try, and is no forecast of accuracy."""

    mean: float
    deviation: float


@cache
def rows() -> dict[str, dict[str, str]]:
    """By name, in timm's order."""
    with CATALOGUE.open(encoding="utf-8", newline="") as file:
        return {row["name"]: row for row in csv.DictReader(line for line in file if not line.startswith("#"))}


@cache
def family_problems() -> dict[str, str | None]:
    """For each family that was checked, why it cannot be used, or None. These are timm's modules, such as `deit`."""
    return {family: check["problem"] for family, check in json.loads(FAMILY_CHECKS.read_bytes()).items()}


@cache
def default_tags() -> dict[str, str]:
    """The full name that each architecture's name stands for."""
    return {name.partition(".")[0]: name for name, row in rows().items() if row["default"]}


def names_matching(pattern: str) -> list[str]:
    """As in timm, a pattern without a tag matches every tag."""
    found = {*matching(rows(), pattern), *([] if "." in pattern else matching(rows(), f"{pattern}.*"))}
    return [name for name in rows() if name in found]


@cache
def published(name: str) -> ModelSpec:
    row = rows()[name]
    view = {key: row[key] for key in ("size", "crop", "interpolation")}
    view |= {"squash": row["squash"] or "0"}
    return ModelSpec(
        name=name,
        identity=name,
        source=name,
        architecture=name.partition(".")[0],
        family=row["family"],
        pretraining=pretraining_of(name),
        parameters=int(row["parameters"]),
        licence=row["licence"],
        location=row["location"] or None,
        preprocessing=Preprocessing.model_validate(view | {"mean": row["mean"].split(), "std": row["std"].split()}),
        learning_rates=DEFAULT_RATES.get(name, ()),
        min_size=int(row["min_size"]) if row["min_size"] else None,
        size_step=int(row["size_step"]),
    )


def problem_of(spec: ModelSpec) -> str | None:
    """Why the model's family cannot be used, if it failed its check."""
    module = (_row_of_architecture(spec) or {}).get("module", "")
    problem = family_problems().get(module)
    return problem and f"it is of timm's family {module}, and {problem}"


def series_of(architecture: str) -> str:
    """The name without its sizes: `vit_dinov3` for `vit_base_patch16_dinov3`."""
    return SIZE_WORDS.sub("", architecture)


def prior(spec: ModelSpec) -> Prior | None:
    """How well the model is expected to transfer, if the catalogue has these very weights."""
    repository, _ = hub.repository_of(spec) or ("", None)
    row = None if spec.weights else rows().get(spec.source) or rows().get(repository.removeprefix("timm/"))
    if row is None:
        return None
    halvings = max(0.0, math.log2(int(row["full_size"]) / max(spec.preprocessing.size, int(row["size"]))))
    return Prior(float(row["prior"]) - LOSS_PER_HALVING * halvings, float(row["deviation"]))


def gmacs(spec: ModelSpec) -> float | None:
    """About how many billion multiply-adds one picture takes, at the spec's size."""
    row = _row_of_architecture(spec)
    return float(row["gmacs"]) * (spec.preprocessing.size / int(row["size"])) ** 2 if row and row["gmacs"] else None


def download_bytes(spec: ModelSpec) -> int:
    """About how much running the model would download: 0 when its weights are on disk."""
    if pinned := hub.repository_of(spec):
        on_disk = hub.cached_file(pinned[0], hub.WEIGHT_FILES, pinned[1]) is not None
    else:
        home = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
        on_disk = not spec.location or Path(home, "hub", "checkpoints", Path(spec.location).name).expanduser().exists()
    return 0 if on_disk else BYTES_PER_PARAMETER * (spec.parameters or 0)


def kin_learning_rates(spec: ModelSpec) -> tuple[float, ...]:
    """The model's own rates, or those of the most similar default model.

    Networks with batch norm take high rates at any size. Others take lower ones, the more so the larger they are,
    and lowest after pretraining without class labels.
    """
    if spec.learning_rates:
        return spec.learning_rates
    batch_norm, parameters = has_batch_norm(spec), spec.parameters or 25_000_000

    def distance(kin: ModelSpec) -> tuple[bool, bool, bool, float]:
        return (
            has_batch_norm(kin) != batch_norm,
            _without_labels(kin) != _without_labels(spec),
            kin.family != spec.family,
            abs(math.log((kin.parameters or 1) / parameters)),
        )

    kin = min(map(published, DEFAULT_RATES), key=distance)
    scale = 1 if batch_norm else min(1, math.sqrt((kin.parameters or 1) / parameters))
    return tuple(float(f"{rate * scale:.2g}") for rate in kin.learning_rates)


def recipe_for(spec: ModelSpec, recipe: Recipe) -> Recipe:
    """With the batch size that it gives this model."""
    size = recipe.batch_norm_batch_size
    return recipe.model_copy(update={"batch_size": size}) if size and has_batch_norm(spec) else recipe


def is_listed_with_batch_norm(identity: str) -> bool:
    """For a model that is known only by its name in a history."""
    name = identity if identity in rows() else default_tags().get(identity.partition("@")[0])
    return bool(name and rows()[name]["batch_norm"])


def _row_of_architecture(spec: ModelSpec) -> dict[str, str] | None:
    return rows().get(spec.source) or rows().get(default_tags().get(spec.architecture, ""))


def has_batch_norm(spec: ModelSpec) -> bool:
    if spec.module is not None:
        return any("BatchNorm" in type(layer).__name__ for layer in spec.module.modules())
    if row := _row_of_architecture(spec):
        return bool(row["batch_norm"])
    family = [bool(row["batch_norm"]) for row in rows().values() if row["family"] == spec.family]
    return sum(family) > len(family) / 2


def _without_labels(spec: ModelSpec) -> bool:
    return pretraining_of(f"{spec.architecture} {spec.source}") in ("self-supervised", "image-text")
