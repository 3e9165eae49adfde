"""Notice what lands in the store's inbox, register it, and store its answer. All that must last is in the store."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from metarank_core.datasets.names import clean, is_clutter
from metarank_core.errors import InputError, listed
from metarank_core.jobs.inbox.attempts import Job, without_key
from metarank_core.keys import content_key
from metarank_core.metadb.keys import (
    ARRIVALS,
    ATTEMPTS,
    INBOX,
    PROBLEMS,
    RECOMMENDATIONS,
    attempt_path,
    inbox_path,
    job_path,
    selector_path,
)
from metarank_core.metadb.records import Record
from metarank_core.metadb.snapshots import (
    DatasetEntry,
    Snapshot,
    answering_snapshot,
    current_snapshot,
    snapshot_numbers,
)
from metarank_core.metadb.store import Store
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.settings import Settings
from metarank_core.zoo.spec import ModelSpec

# What browsers, FTP clients and Hadoop call a file until it is whole.
UNFINISHED = (".part", ".partial", ".filepart", ".crdownload", ".download", ".uploading", ".tmp", "._copying_")


@dataclass(frozen=True)
class Arrival:
    """A file or a folder at the top of the inbox."""

    name: str
    # Changes with any file that would be read.
    version: str
    # Changes with hidden files too, which is where rsync keeps what it is still copying.
    activity: str
    unfinished: str | None

    @property
    def job(self) -> Job:
        return Job(clean(self.name), self.version, ARRIVALS)


class Receipt(Record):
    """Which dataset an upload became. It also keeps a dataset that was removed from coming back."""

    arrival: str
    dataset: str
    key: str
    sizes: dict[str, int]
    skipped: int
    warnings: list[str]


def list_inbox(store: Store) -> list[Arrival]:
    files = defaultdict(list)
    for path, file in sorted(store.list(INBOX).items()):
        inside = path.removeprefix(INBOX).removeprefix("/")
        name = inside.partition("/")[0]
        # A key that ends in a slash is how consoles mark an empty folder.
        if name and not (inside.endswith("/") or is_clutter(name) or name.lower().endswith(UNFINISHED)):
            files[name].append((inside, file.size, file.modified.isoformat()))
    arrivals = []
    for name, every in files.items():
        if visible := [each for each in every if not any(map(is_clutter, each[0].split("/")))]:
            unfinished = next((path for path, _, _ in visible if path.lower().endswith(UNFINISHED)), None)
            arrivals.append(Arrival(name, content_key(visible), content_key(every), unfinished))
    return arrivals


def admit(settings: Settings, arrival: Arrival) -> Receipt:
    from metarank_core.metadb.register import register

    if arrival.unfinished:
        raise InputError(f"The upload of {clean(arrival.unfinished)} has not finished.")
    store = Store(settings.store, settings.outage_seconds)
    location = store.url_of(inbox_path(arrival.name))
    if "://" in location and ("::" in arrival.name or "?" in arrival.name):
        raise InputError(f"{arrival.job.name} has '::' or '?' in its name, which a URL cannot hold. Rename it.")
    registration = register(store, location)
    skipped = [f"{clean(each.path)} ({each.reason})" for each in registration.skipped]
    left_out = [f"Files that were left out: {listed(skipped)}."] if skipped else []
    receipt = Receipt(
        arrival=arrival.job.name,
        dataset=registration.name,
        key=registration.key,
        sizes=registration.sizes,
        skipped=len(skipped),
        warnings=[*left_out, *registration.warnings],
    )
    store.create(arrival.job.outcome_path, receipt.model_dump_json(indent=2).encode())
    return receipt


def answer_job(entry: DatasetEntry) -> Job:
    return Job(entry.name, entry.key, RECOMMENDATIONS)


def answer_registered(settings: Settings, entry: DatasetEntry, specs: Sequence[ModelSpec]) -> Recommendation:
    from metarank_core.datasets.packs import DamagedPack
    from metarank_core.metadb.register import forget_download, open_registered
    from metarank_core.metadb.weights import with_shared_weights
    from metarank_core.ranking.answer import answer
    from metarank_core.ranking.request import Request

    store = Store(settings.store, settings.outage_seconds)
    local = [with_shared_weights(store, spec) for spec in specs]
    try:
        with open_registered(store, entry) as dataset:
            return answer(store, answering_snapshot(store), dataset, local, Request(), settings)
    except DamagedPack:
        forget_download(entry)
        raise


def store_answer(store: Store, entry: DatasetEntry, answer: Recommendation) -> Recommendation:
    """With what was found in the upload, which the stored pictures no longer show."""
    found = dict.fromkeys([*_upload_warnings(store, entry), *answer.health.warnings])
    answer = answer.model_copy(update={"health": answer.health.model_copy(update={"warnings": list(found)})})
    store.write(answer_job(entry).outcome_path, answer.model_dump_json(indent=2).encode())
    return answer


def _upload_warnings(store: Store, entry: DatasetEntry) -> list[str]:
    # An upload's name begins with its dataset's.
    prefixes = tuple(without_key(job_path(ARRIVALS, name, "")) for name in entry.names)
    receipts = sorted((each.modified, path) for path, each in store.list(ARRIVALS).items() if path.startswith(prefixes))
    for _, path in reversed(receipts):
        with suppress(ValueError):
            if (receipt := Receipt.model_validate_json(store.read(path) or b"")).key == entry.key:
                return receipt.warnings
    return []


@dataclass(frozen=True)
class Owed:
    arrivals: list[Arrival]
    unanswered: list[DatasetEntry]
    # The number of the current snapshot, if no selector is fitted to it.
    unfitted: int | None
    # Whether something else will be owed if it stays as it is.
    settling: bool
    # The paths of the problems whose upload or dataset is still there.
    problems: frozenset[str] = frozenset()


class Watcher:
    """Stillness is timed on the watcher's own clock: a file's time may be years old, or from a clock that is wrong."""

    def __init__(self, store: Store, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._settings, self._clock = store, settings, clock
        self._snapshot = Snapshot()
        self._fitted = 0
        self._first_seen: dict[str, float] = {}

    def look(self) -> Owed:
        """With nothing new this is six listings, however many datasets there are."""
        began = self._clock()
        if max(snapshot_numbers(self._store), default=0) != self._snapshot.number:
            self._snapshot = current_snapshot(self._store)
        inbox, active = list_inbox(self._store), self._snapshot.catalogue.active()
        receipts, answers, problems, attempts = map(self._store.list, (ARRIVALS, RECOMMENDATIONS, PROBLEMS, ATTEMPTS))

        answered: defaultdict[str, dict[str, datetime]] = defaultdict(dict)
        for entry in self._snapshot.catalogue.datasets.values():
            if file := answers.get(answer_job(entry).outcome_path):
                answered[entry.name][entry.key] = file.modified

        def needs_answer(entry: DatasetEntry) -> bool:
            """Also if its answer is incomplete, or if an earlier version is back and its answer is not the newest."""
            times = answered[entry.name]
            is_current = entry.key in times and times[entry.key] == max(times.values())
            is_owed = not is_current or attempt_path(entry.key, 1) in attempts
            return is_owed and answer_job(entry).problem_path not in problems

        unread = (each for each in inbox if each.job.outcome_path not in receipts)
        arrivals = {each.activity: each for each in unread if each.job.problem_path not in problems}
        # A snapshot waits as well, because a refresh announces its own.
        snapshots = {f"snapshot {self._snapshot.number}"} if self._lacks_selector() else set()
        self._first_seen = {key: self._first_seen.get(key, self._clock()) for key in {*arrivals, *snapshots}}
        settled = {key for key, seen in self._first_seen.items() if began - seen >= self._settings.settle_seconds}
        names = {without_key(job.problem_path) for job in (*(each.job for each in inbox), *map(answer_job, active))}
        return Owed(
            arrivals=[arrival for key, arrival in arrivals.items() if key in settled],
            unanswered=list(filter(needs_answer, active)),
            unfitted=self._snapshot.number if snapshots & settled else None,
            settling=len(settled) < len(self._first_seen),
            problems=frozenset(path for path in problems if without_key(path) in names),
        )

    def _lacks_selector(self) -> bool:
        if self._snapshot.tables and self._fitted != self._snapshot.number:
            from metarank_core.metadb.selectors import selector_key

            key = selector_key(self._snapshot, self._settings.objective, starter=self._settings.starter)
            if not self._store.exists(selector_path(key)):
                return True
            self._fitted = self._snapshot.number
        return False
