"""Which MetaRank this is."""

from functools import cache
from pathlib import Path

from metarank_core.keys import content_key, file_digest

__version__ = "0.3.0"


@cache
def code_key() -> str:
    """Changes with any of the core's code, so that what is merely cached never outlives an upgrade."""
    return content_key([file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))])
