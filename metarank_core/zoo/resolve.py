"""Turn what a user asked for into specs. Published timm models, and those seen before, need neither torch nor timm."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from metarank_core.errors import InputError
from metarank_core.files import atomic_write
from metarank_core.keys import content_key, file_digest
from metarank_core.settings import cache_folder
from metarank_core.version import code_key
from metarank_core.zoo import catalogue, hub
from metarank_core.zoo.entries import ZooEntry, is_model_folder, parse_entries
from metarank_core.zoo.shortlist import Limits, shortlist
from metarank_core.zoo.spec import HUB_PREFIX, LOCAL_PREFIX, ModelSpec, Preprocessing

MAX_MODELS = 2_000

# Names with commas, a list of names, specs and torch modules, or modules by name.
Models = str | Path | Sequence[Any] | Mapping[str, Any]


@cache
def default_zoo() -> dict[str, ModelSpec]:
    return {name: catalogue.published(name) for name in catalogue.DEFAULT_RATES}


def resolve_models(
    models: Models = (), limits: Limits | None = None, *, device: str = "auto", budget: float | None = None
) -> list[ModelSpec]:
    """The candidates, each once, in the order of the request.

    No request, or the word `default`, stands for the default zoo. `auto` stands for the catalogue's shortlist, which
    alone depends on the limits, the device and the budget in seconds.
    """
    if isinstance(models, Path) or (isinstance(models, str) and models and is_model_folder(models)):
        models = [models]
    if isinstance(models, str):
        models = [name.strip() for name in models.split(",") if name.strip()]
    named = models.items() if isinstance(models, Mapping) else [(None, request) for request in models or ["default"]]
    distinct: dict[str, ModelSpec] = {}
    for name, request in named:
        text = str(request.expanduser().absolute()) if isinstance(request, Path) and request.is_dir() else request
        for item in parse_entries(str(text)) if isinstance(request, str | Path) else [request]:
            automatic = isinstance(item, ZooEntry) and item.model == "auto"
            for spec in shortlist(limits, device, budget) if automatic else _specs_of(item):
                distinct.setdefault(spec.key, spec.model_copy(update={"name": name}) if name else spec)
    causes = [spec.unavailable for spec in distinct.values() if spec.unavailable]
    if causes and len(causes) == len(distinct):
        raise hub.ModelUnavailable(" ".join(cause for cause, _ in causes), any(passing for _, passing in causes))
    names = Counter(spec.name for spec in distinct.values())
    return [
        spec if names[spec.name] == 1 else spec.model_copy(update={"name": f"{spec.name}@{spec.key[:6]}"})
        for spec in distinct.values()
    ]


def _specs_of(item: Any) -> list[ModelSpec]:
    if isinstance(item, ModelSpec):
        return [item]
    if not isinstance(item, ZooEntry):
        from metarank_core.zoo.modules import from_module

        return [from_module(item)]
    if item.model == "default":
        return list(default_zoo().values())
    wild = not item.checkpoint and any(wildcard in item.model for wildcard in "*?[")
    entries = [item.model_copy(update={"model": name}) for name in _matching(item.model)] if wild else [item]
    specs = list(map(_described, entries))
    if usable := [spec for spec in specs if not catalogue.problem_of(spec)]:
        return usable
    raise InputError(f"{item.model} cannot be used: {catalogue.problem_of(specs[0])}.")


def _matching(pattern: str) -> list[str]:
    names = (
        catalogue.names_matching(pattern) if _catalogue_is_current() else import_module("timm").list_pretrained(pattern)
    )
    if not names:
        raise InputError(f"No pretrained timm model matches {pattern!r}.")
    if len(names) > MAX_MODELS:
        raise InputError(f"{pattern!r} matches {len(names):,} models; the limit is {MAX_MODELS:,}.")
    return names


@cache
def _catalogue_is_current() -> bool:
    """Another version of timm has other models, and may have other default tags."""
    return version("timm") == catalogue.TIMM_VERSION


def _described(entry: ZooEntry) -> ModelSpec:
    name = catalogue.default_tags().get(entry.model, entry.model) if _catalogue_is_current() else entry.model
    if name in catalogue.rows() and not entry.checkpoint:
        spec = catalogue.published(name)
        # Only timm can tell whether a size that the catalogue does not vouch for is too small.
        if not entry.size or (spec.min_size and entry.size >= spec.min_size):
            return entry.applied_to(spec)
    if entry.model.startswith(LOCAL_PREFIX):
        folder = Path(entry.model.removeprefix(LOCAL_PREFIX))
        return _remembered(entry, _library_of(str(folder), folder / "config.json"), sorted(folder.glob("*config.json")))
    if entry.model.startswith(HUB_PREFIX):
        return _from_hub(entry)
    spec = _remembered(entry, "timm")
    return entry.applied_to(default_zoo()[spec.identity]) if spec.identity in default_zoo() else spec


def _from_hub(entry: ZooEntry) -> ModelSpec:
    """A wrong name is refused. A repository that is withheld fails when it is run, so that the others are ranked."""
    request = entry.model.removeprefix(HUB_PREFIX)
    name = entry.name or (entry.checkpoint and Path(entry.checkpoint).stem)
    try:
        pinned, config = hub.pinned(request)
        library = _library_of(request, config)
        name = name or (entry.model if library == "timm" else request)
        return _remembered(entry.model_copy(update={"model": HUB_PREFIX + pinned, "name": name}), library)
    except hub.NoSuchModel:
        raise
    except hub.ModelUnavailable as error:
        unknown = Preprocessing(size=224, crop=1, interpolation="bicubic", mean=(), std=())
        cause = (str(error), error.temporary)
        return ModelSpec(
            name=name or request, identity=entry.model, source=entry.model, preprocessing=unknown, unavailable=cause
        )


def _remembered(entry: ZooEntry, library: str, configs: Sequence[Path] = ()) -> ModelSpec:
    """As the model's library describes it, now or earlier."""
    stat = Path(entry.checkpoint).stat() if entry.checkpoint else None
    files = [stat and (stat.st_size, stat.st_ctime_ns), *map(file_digest, configs)]
    key = content_key(entry.model_dump(), files, version(library), code_key())
    remembered = cache_folder() / "models" / f"{key}.json"
    with suppress(OSError, ValueError):
        spec = ModelSpec.model_validate_json(remembered.read_bytes())
        return spec.model_copy(update={"checkpoint": entry.checkpoint})
    spec = import_module(f"metarank_core.zoo.{library}_backbone").describe(entry)
    with suppress(OSError), atomic_write(remembered) as partial:
        partial.write_text(spec.model_dump_json(), encoding="utf-8")
    return spec


def _library_of(name: str, config: Path) -> str:
    fields: set[str] = set()
    with suppress(ValueError, TypeError):
        fields = set(json.loads(config.read_bytes()))
    if "architecture" in fields:
        return "timm"
    if "model_type" not in fields:
        raise InputError(f"The config.json of {name} is neither timm's nor that of Transformers.")
    check_transformers_installed(name)
    return "transformers"


def check_transformers_installed(name: str) -> None:
    if not find_spec("transformers"):
        raise InputError(f"{name} is a Transformers model, which needs the extra `hub`: pip install transformers")
