"""The ways in which users name models: in a list, or in a zoo file."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from metarank_core.errors import InputError, explain_invalid
from metarank_core.settings import read_toml
from metarank_core.zoo import catalogue
from metarank_core.zoo.spec import HUB_PREFIX, LOCAL_PREFIX, ModelSpec

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")


class ZooEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    checkpoint: str | None = None
    name: str | None = None
    size: int | None = Field(default=None, ge=16, le=2048)
    mean: tuple[float, float, float] | tuple[float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | tuple[PositiveFloat] | None = None
    licence: str | None = None
    learning_rates: tuple[PositiveFloat, ...] = ()

    def applied_to(self, spec: ModelSpec) -> ModelSpec:
        """The model as its publisher describes it, with what this entry states instead."""
        stated = self.model_dump(include={"size", "mean", "std"}, exclude_none=True)
        preprocessing = spec.preprocessing.model_copy(update=stated).with_channels(spec.preprocessing.shape[0])
        changes = self.model_dump(include={"name", "licence", "learning_rates"}, exclude_defaults=True)
        if preprocessing != spec.preprocessing:
            spec = spec.model_copy(update={"preprocessing": preprocessing, "learning_rates": ()}).as_variant()
        return spec.model_copy(update=changes | ({"min_size": None} if self.size else {}))


class ZooFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[str | ZooEntry] = Field(min_length=1)


def parse_entries(request: str) -> list[ZooEntry]:
    if is_model_folder(request) or not request.endswith(".toml"):
        return [_located(_parse(request, Path()), Path())]
    path = Path(request).expanduser()
    try:
        listed = ZooFile.model_validate(read_toml(path)).models
    except ValidationError as error:
        raise explain_invalid(error, f"The zoo file {path}") from error
    return [_located(_parse(item, path.parent) if isinstance(item, str) else item, path.parent) for item in listed]


def is_model_folder(request: str, base: Path = Path()) -> bool:
    # Unlike Path.is_file, it takes a list of names that is too long to be a path.
    return os.path.isfile(base / Path(request.removeprefix(LOCAL_PREFIX)).expanduser() / "config.json")  # noqa: PTH113


def _parse(request: str, base: Path) -> ZooEntry:
    if is_model_folder(request, base):
        return ZooEntry(model=request)
    model, _, checkpoint = request.partition("=")
    # Some of timm's tags are `pt`.
    if not checkpoint and model.lower().endswith(CHECKPOINT_SUFFIXES) and model not in catalogue.rows():
        raise InputError(
            f"A checkpoint needs its architecture, which also decides the preprocessing: write ARCHITECTURE={model}, "
            f"such as resnet50={model}."
        )
    return ZooEntry(model=model.strip(), checkpoint=checkpoint.strip() or None)


def _located(entry: ZooEntry, base: Path) -> ZooEntry:
    """The entry with absolute paths, and with the prefix for a folder or a repository."""
    model = entry.model.replace("hf_hub:", HUB_PREFIX).removeprefix(LOCAL_PREFIX)
    changes = {"model": model}
    folder = (base / Path(model).expanduser()).absolute()
    # After `--output resnet18`, the name still means the published model, and `./resnet18` the folder.
    is_name = entry.model in (*catalogue.default_tags(), *catalogue.rows(), "default", "auto")
    if (folder / "config.json").is_file() and not (is_name and (folder / "metarank.json").exists()):
        changes = {
            "model": f"{LOCAL_PREFIX}{folder}",
            "checkpoint": str(folder / "model.safetensors"),
            "name": entry.name or folder.resolve().name,
        }
    elif (
        model.startswith((".", "/", "~")) or entry.model.startswith(LOCAL_PREFIX) or ("/" in model and folder.exists())
    ):
        raise InputError(f"{folder} is not a model folder: it has no config.json.")
    elif "/" in model and not model.startswith(HUB_PREFIX):
        changes["model"] = HUB_PREFIX + model
    if entry.checkpoint:
        changes["checkpoint"] = str((base / Path(entry.checkpoint).expanduser()).absolute())
    if "checkpoint" in changes and not Path(changes["checkpoint"]).is_file():
        raise InputError(f"The checkpoint {changes['checkpoint']} does not exist.")
    return entry.model_copy(update=changes)
