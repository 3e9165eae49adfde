"""Stored objects carry a checksum, so that a damaged one reads as missing and is made again.

Only a bad checksum is damage. An intact record may hold fields of a later version, which are kept.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from metarank_core.errors import InputError
from metarank_core.keys import content_key, digest
from metarank_core.metadb.keys import is_cache
from metarank_core.metadb.records import AnyResult, Result
from metarank_core.metadb.store import Store

if TYPE_CHECKING:
    from numpy.typing import NDArray


class UnknownRecord(InputError):
    """An object is intact, but this version cannot understand it."""


def with_checksum(record: BaseModel) -> bytes:
    content = json.loads(record.model_dump_json())
    return json.dumps({"checksum": content_key(content), "record": content}, separators=(",", ":")).encode()


def write_record(store: Store, path: str, record: BaseModel) -> None:
    store.write(path, with_checksum(record))


def read_record[Model: BaseModel](store: Store, path: str, kind: type[Model]) -> Model | None:
    try:
        stored = json.loads(store.read(path) or b"")
        if content_key(stored["record"]) != stored["checksum"]:
            return None
    except ValueError, LookupError, TypeError:
        return None
    try:
        return kind.model_validate(stored["record"], extra=None if is_cache(path) else "allow")
    except ValidationError as error:
        if is_cache(path):
            return None
        raise UnknownRecord(
            f"{store.url_of(path)} is intact, but this version of MetaRank cannot understand it. Upgrade MetaRank."
        ) from error


def read_result(store: Store, path: str) -> Result | None:
    record = read_record(store, path, AnyResult)
    return record.root if record else None


def write_result(store: Store, path: str, result: Result) -> Result:
    """The result that the store then holds: only a damaged one is ever replaced."""
    if store.create(path, with_checksum(result)):
        return result
    if first := read_result(store, path):
        return first
    write_record(store, path, result)
    return result


def write_arrays(store: Store, path: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    import numpy as np
    from safetensors.numpy import save

    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    store.write(path, save({**arrays, "checksum": np.frombuffer(_checksum(arrays), np.uint8)}))


def read_arrays(store: Store, path: str) -> dict[str, NDArray[Any]] | None:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        arrays = load(store.read(path) or b"")
        return arrays if arrays.pop("checksum").tobytes() == _checksum(arrays) else None
    except SafetensorError, KeyError:
        return None


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    return content_key({name: (array.shape, digest(array.tobytes())) for name, array in arrays.items()}).encode()
