"""Content keys: equal content has an equal key, on every machine."""

import hashlib
import json
from pathlib import Path

KEY_LENGTH = 32


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:KEY_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:KEY_LENGTH]


def content_key(*parts: object) -> str:
    """The key of any values that JSON can hold."""
    return digest(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())
