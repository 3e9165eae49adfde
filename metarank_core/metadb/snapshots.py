"""Numbered snapshots. The highest number is current, and one conditional write claims it."""

import difflib
import random
import re
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import count
from typing import Literal, NoReturn

from pydantic import ConfigDict, Field

from metarank_core.errors import InputError
from metarank_core.metadb.checksummed import UnknownRecord, read_record, with_checksum
from metarank_core.metadb.keys import SNAPSHOTS, snapshot_paths
from metarank_core.metadb.records import Record
from metarank_core.metadb.store import FORMAT, Store, StoreError

MAX_ATTEMPTS = 100


class _PassedOn(Record):
    """Goes from one snapshot to the next, with any fields that only a later version knows."""

    model_config = ConfigDict(extra="allow")


class DatasetEntry(_PassedOn):
    """One version of a dataset."""

    key: str
    name: str
    origin: Literal["own", "imported", "starter"] = "own"
    # The content key and the number of pictures of each split.
    splits: dict[str, str] = {}
    sizes: dict[str, int] = {}
    # Whether its pictures are in the store and a refresh works on it: true of a name's latest registered version.
    active: bool = False
    # Other names that the same pictures were registered under.
    aliases: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def without(self, name: str) -> DatasetEntry:
        """With the name given up. If that is its only one, it becomes an earlier version under that name."""
        if others := [other for other in self.names if other != name]:
            return self.model_copy(update={"name": others[0], "aliases": tuple(others[1:])})
        return self.model_copy(update={"active": False})


class Catalogue(_PassedOn):
    datasets: dict[str, DatasetEntry] = {}
    # Results that a rollback or a removal took out, and that a refresh must not bring back.
    excluded: tuple[str, ...] = ()
    # The snapshot whose history answers recommendations in place of the current one.
    pin: int | None = None

    def active(self) -> list[DatasetEntry]:
        return sorted((entry for entry in self.datasets.values() if entry.active), key=lambda entry: entry.name)

    def names(self) -> list[str]:
        return sorted({entry.name for entry in self.datasets.values()})

    def find(self, name: str) -> DatasetEntry | None:
        """The latest registered version of a dataset."""
        return next((entry for entry in self.active() if name in entry.names), None)

    def refuse(self, name: str, *, registered: bool = False) -> NoReturn:
        entries = self.active() if registered else self.datasets.values()
        nearest = difflib.get_close_matches(name, {each for entry in entries for each in entry.names})
        hint = f"Did you mean {', '.join(nearest)}?" if nearest else "`metarank status` lists them."
        raise InputError(f"The store has no {'registered ' * registered}dataset named {name!r}. {hint}")


class Snapshot(_PassedOn):
    """Number 0 is the empty store."""

    number: int = 0
    format: int = 1
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    reason: str = "empty"
    writer: str = ""
    catalogue: Catalogue = Catalogue()
    # Where each Parquet table is.
    tables: dict[str, str] = {}

    def changed(self, reason: str, tables: dict[str, str] | None = None, **catalogue: object) -> Snapshot:
        changes = {
            "created": datetime.now(UTC),
            "reason": reason,
            "catalogue": self.catalogue.model_copy(update=catalogue),
            "tables": self.tables if tables is None else tables,
        }
        return self.model_copy(update=changes)


def snapshot_numbers(store: Store) -> list[int]:
    names = (re.fullmatch(rf"{SNAPSHOTS}/(\d+)(\.spare)?\.json", path) for path in store.list(SNAPSHOTS))
    return sorted({int(name[1]) for name in names if name})


def read_snapshot(store: Store, number: int) -> Snapshot:
    if snapshot := _intact(store, number):
        return snapshot
    numbers = snapshot_numbers(store)
    if number in numbers:
        raise InputError(f"Snapshot {number} is damaged. `metarank snapshots` lists the others.")
    raise InputError(
        f"There is no snapshot {number}: " + (f"the latest is {numbers[-1]}." if numbers else "the store has none.")
    )


def all_snapshots(store: Store) -> list[Snapshot]:
    return [snapshot for number in snapshot_numbers(store) if (snapshot := _intact(store, number))]


def current_snapshot(store: Store) -> Snapshot:
    return _latest_intact(store, snapshot_numbers(store))


def answering_snapshot(store: Store, number: int | None = None) -> Snapshot:
    """The snapshot to learn from: the one asked for, else the pinned one, else the current one."""
    if number is not None:
        return read_snapshot(store, number)
    current = current_snapshot(store)
    return read_snapshot(store, current.catalogue.pin) if current.catalogue.pin else current


def commit(store: Store, change: Callable[[Snapshot], Snapshot]) -> Snapshot:
    """Apply `change` to the current snapshot, again after each lost race. A change of nothing commits nothing."""
    for attempt in count(1):
        numbers = snapshot_numbers(store)
        current = _latest_intact(store, numbers)
        changed = change(current)
        if (changed.catalogue, changed.tables) == (current.catalogue, current.tables):
            return current
        number = max(numbers, default=0) + 1
        snapshot = changed.model_copy(update={"number": number, "format": FORMAT, "writer": uuid.uuid4().hex})
        first, spare = snapshot_paths(number)
        if store.create(first, with_checksum(snapshot)):
            # The catalogue is the one thing that cannot be computed again.
            store.write(spare, with_checksum(snapshot))
            return snapshot
        if attempt == MAX_ATTEMPTS:
            break
        time.sleep(random.uniform(0, 0.05 * attempt))
    raise StoreError(f"Other writers took the next snapshot of {store.url} {MAX_ATTEMPTS} times in a row.")


def _intact(store: Store, number: int) -> Snapshot | None:
    snapshot = next(filter(None, (read_record(store, path, Snapshot) for path in snapshot_paths(number))), None)
    if snapshot and snapshot.format > FORMAT:
        raise UnknownRecord(f"Snapshot {number} of {store.url} has format {snapshot.format}. Upgrade MetaRank.")
    return snapshot


def _latest_intact(store: Store, numbers: list[int]) -> Snapshot:
    return next(filter(None, (_intact(store, number) for number in reversed(numbers))), Snapshot())
