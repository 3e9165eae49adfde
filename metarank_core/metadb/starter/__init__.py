"""The history that ships with the package: a snapshot's tables, built by scripts/build_starter.py."""

from pathlib import Path

from metarank_core.keys import content_key, file_digest
from metarank_core.metadb.snapshots import Catalogue

STARTER = Path(__file__).parent


def starter_catalogue() -> Catalogue:
    return Catalogue.model_validate_json((STARTER / "catalogue.json").read_bytes())


def starter_key() -> str:
    return content_key([file_digest(table) for table in sorted(STARTER.glob("*.parquet"))])
