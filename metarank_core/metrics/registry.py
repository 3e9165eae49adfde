"""Which metrics exist: the built-in ones, installed entry points, and those registered from Python."""

import difflib
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, overload

from metarank_core.errors import InputError
from metarank_core.metrics import builtin
from metarank_core.metrics.descriptor import Metric, MetricFunction, summary_of

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "metarank.metrics"
# Names become column names and parts of paths in the store.
VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


_registered: dict[str, Metric] = {}


def available_metrics() -> dict[str, Metric]:
    """Built-in metrics, then entry points, then those registered from Python."""
    installed = [_installed_metric(entry_point) for entry_point in _entry_points()]
    return _by_name([*builtin_metrics().values(), *installed, *_registered.values()])


def select_metrics(names: Sequence[str] | None) -> list[Metric]:
    """The named metrics in the order given, or all of them for None."""
    if names is None:
        return list(available_metrics().values())
    wanted = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    # Looking for entry points reads the metadata of every installed package.
    known = builtin_metrics() if set(wanted) <= builtin_metrics().keys() else available_metrics()
    for name in wanted:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known)
            hint = f"Did you mean {' or '.join(nearest)}?" if nearest else f"Choose from {', '.join(known)}."
            raise InputError(f"There is no metric named {name!r}. {hint}")
    return [known[name] for name in wanted]


@cache
def builtin_metrics() -> dict[str, Metric]:
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    ]
    return _by_name(value for module in modules for value in vars(module).values() if isinstance(value, Metric))


@overload
def register_metric[Function: MetricFunction](
    function: Function, *, name: str | None = None, version: int = 1, needs_logits: bool = False
) -> Function: ...


@overload
def register_metric[Function: MetricFunction](
    *, name: str | None = None, version: int = 1, needs_logits: bool = False
) -> Callable[[Function], Function]: ...


def register_metric[Function: MetricFunction](
    function: Function | None = None, *, name: str | None = None, version: int = 1, needs_logits: bool = False
) -> Function | Callable[[Function], Function]:
    """Add a function from `Statistics` to a float, and return it. Also a decorator, bare or with options."""

    def register(function: Function) -> Function:
        _register(_describe(function, name, version, needs_logits))
        return function

    return register if function is None else register(function)


def unregister_metric(name: str) -> None:
    """Forget a metric that was registered from Python, so that its name can be used again."""
    if _registered.pop(name, None) is None:
        raise InputError(f"No metric named {name!r} was registered from Python.")


def load_metric(source: str, *, name: str | None = None, version: int = 1, needs_logits: bool = False) -> Metric:
    """Make a user's metric available in this process, from its `Metric.source`.

    A decorator or an entry point describes the metric here as it did there. A `register_metric` call in
    another module does not run here, so pass on the `name`, `version` and `needs_logits` that it gave.
    """
    remedy = "It must be installed on the workers, as a top-level function of a module that they can import."
    if source.partition(":")[0] in ("__main__", "__mp_main__"):
        raise InputError(f"The metric {source} is defined in a script or notebook. {remedy}")
    try:
        function = pkgutil.resolve_name(source)
    except Exception as error:
        raise InputError(f"The metric {source} cannot be loaded ({error}). {remedy}") from error
    for known in available_metrics().values():
        if known.function is function and name in (None, known.name):
            if name is not None and known.version != version:
                raise InputError(
                    f"The metric {name} is at version {known.version} here. "
                    f"Version {version} must be installed on the workers."
                )
            return known
    return _register(_describe(function, name, version, needs_logits, source))


def _describe(
    function: MetricFunction,
    name: str | None,
    version: int = 1,
    needs_logits: bool = False,
    source: str | None = None,
) -> Metric:
    if not callable(function):
        raise InputError(f"A metric must be a function, not {function!r}.")
    name = getattr(function, "__name__", "") if name is None else name
    if not VALID_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a metric. Give it a `name`: a letter, then letters, digits, _ or -.")
    if not isinstance(version, int):
        raise InputError(f"The version of the metric {name} must be a whole number, not {version!r}.")
    # Code that was run by `exec` has no module.
    module = getattr(function, "__module__", None) or "__main__"
    return Metric(
        name=name,
        version=version,
        summary=summary_of(function) or "A metric of your own.",
        parts=(name,),
        needs_logits=needs_logits,
        function=function,
        source=source or f"{module}:{getattr(function, '__qualname__', '<unnamed>')}",
    )


def _register(metric: Metric) -> Metric:
    _by_name([*builtin_metrics().values(), *_registered.values(), metric])
    # Entry points are not loaded for this check: the caller may be one of them, half imported.
    package = re.split("[.:]", metric.source or "")[0]
    for entry_point in _entry_points():
        if entry_point.name == metric.name and entry_point.module.partition(".")[0] != package:
            raise InputError(f"The metric name {metric.name!r} is already taken by {entry_point.value}.")
    _registered[metric.name] = metric
    return metric


@cache
def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name)


def _installed_metric(entry_point: EntryPoint) -> Metric:
    try:
        function = entry_point.load()
    except Exception as error:
        raise InputError(
            f"The installed metric {entry_point.name} ({entry_point.value}) cannot be loaded: {error}. "
            "Repair or uninstall its package."
        ) from error
    decorated = (metric for metric in _registered.values() if metric.function is function)
    return next(decorated, None) or _describe(function, entry_point.name, source=entry_point.value)


def _by_name(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """Refuses two different metrics that would share a name or a stored column."""
    owners: dict[str, Metric] = {}
    for metric in metrics:
        for name in (metric.name, *metric.parts):
            owner = owners.setdefault(name, metric)
            if owner != metric:
                holder = owner.source or f"the built-in metric {owner.name}"
                raise InputError(f"The metric name {name!r} is already taken by {holder}.")
    return {metric.name: metric for metric in owners.values()}
