"""Content keys: equal content has an equal key, on every machine."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel

KEY_LENGTH = 32


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:KEY_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def content_key(*parts: object) -> str:
    """The key of any values that JSON can hold."""
    return digest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def named_key(**fields: object) -> str:
    """A field that is None is left out, so one can be added without changing the keys that exist."""
    return content_key({name: value for name, value in fields.items() if value is not None})


def keyed_fields(record: BaseModel, *names: str) -> dict[str, Any]:
    """The named fields, and any other that differs from its default: adding a field with a default changes no key."""
    return record.model_dump(exclude_defaults=True) | record.model_dump(include=set(names))
