"""Write docs/reference.md from the code: the Python interface, its results and the settings.

python scripts/build_reference.py
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path

import metarank_core
from metarank_core.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def signature_of(name: str, item: object) -> str:
    """Without annotations, which would bury the names."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(item, annotation_format=Format.STRING).parameters.values()
    ]
    shown = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return name + re.sub(r"<function (\w+) at \w+>", r"\1", shown).replace("<factory>", "...")


def described(name: str) -> Iterator[str]:
    item = getattr(metarank_core, name)
    yield f"### `{name}`"
    if fields := getattr(item, "model_fields", None):
        yield "Fields: " + ", ".join(f"`{field}`" for field in [*fields, *item.model_computed_fields]) + "."
    elif not (isinstance(item, type) and issubclass(item, Exception)):
        yield f"```text\n{signature_of(name, item)}\n```"
    yield inspect.cleandoc(item.__doc__ or "")
    ours = [each for each in getattr(item, "__mro__", ()) if each.__module__.startswith("metarank_core")]
    for method, function in (member for each in reversed(ours) for member in vars(each).items()):
        if inspect.isfunction(function) and function.__doc__ and not method.startswith(("_", "model_")):
            yield f"- `{signature_of(method, function)}`: {' '.join(function.__doc__.split())}"


def settings_table() -> str:
    def default(field: object) -> str:
        return "" if field.default_factory or field.default in (None, (), {}) else f"`{str(field.default).lower()}`"

    rows = (f"| `{name}` | {default(field)} | {field.description} |" for name, field in Settings.model_fields.items())
    return "\n".join(["| setting | default | meaning |", "|---|---|---|", *rows])


def reference() -> str:
    names = sorted((name for name in metarank_core.__all__ if name != "__version__"), key=lambda n: (n[0].isupper(), n))
    blocks = [
        "# Reference",
        "Generated from the code by `scripts/build_reference.py`.",
        "## Settings",
        "[Settings](settings.md) says where they are read from.",
        settings_table(),
        "## Python",
        "Import these from `metarank_core`.",
        *(block for name in names for block in described(name)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
