"""Copy a dataset into the store, and open the copy."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from metarank_core.datasets import Dataset, ReadOptions, Skipped, open_dataset
from metarank_core.datasets.packs import DamagedPack, open_packs, write_packs
from metarank_core.datasets.sampling import Sampler
from metarank_core.errors import InputError
from metarank_core.files import PARTIAL_SUFFIX, scratch_folder
from metarank_core.metadb.keys import FAILURES, PICTURES, dataset_key, dataset_of, pack_path
from metarank_core.metadb.snapshots import Catalogue, DatasetEntry, Snapshot, commit
from metarank_core.metadb.store import Store
from metarank_core.progress import Progress, silent
from metarank_core.samples import SAMPLE_SIZES
from metarank_core.settings import downloads_folder

LONGEST_NAME = 200
# A copy into the store that has not grown for this long was killed.
ABANDONED = timedelta(minutes=10)


@dataclass(frozen=True)
class Registration:
    name: str
    key: str
    sizes: dict[str, int]
    # False if this very version was registered already.
    new: bool
    skipped: list[Skipped]
    warnings: list[str]
    snapshot: int
    # The key of the other pictures that had this name until now.
    replaced: str | None = None


def register(
    store: Store,
    data: str | Path,
    name: str | None = None,
    options: ReadOptions | None = None,
    progress: Progress = silent,
) -> Registration:
    """Other pictures under a name that is taken become its next version. The same pictures can have several names."""
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise InputError(f"A dataset's name is 1 to {LONGEST_NAME} printable characters, and {name!r} is not.")
    with open_dataset(data, options or ReadOptions()) as dataset, scratch_folder() as folder:
        entry, packs, unreadable = pack(dataset, folder, progress)
        _store_packs(store, entry, packs)

    before, chosen = Catalogue(), entry.name

    def add(current: Snapshot) -> Snapshot:
        nonlocal before, chosen
        before = current.catalogue
        known = before.datasets.get(entry.key)
        chosen = name.strip() if name else known.name if known else entry.name
        # A dataset that comes back also gets back its results.
        returning = not (known and known.active)
        return current.changed(
            f"register {chosen}",
            datasets=_with_name(before, entry, chosen),
            excluded=tuple(path for path in before.excluded if not (returning and dataset_of(path) == entry.key)),
        )

    snapshot = commit(store, add)
    known, holder, warnings = before.datasets.get(entry.key), before.find(chosen), list(dataset.warnings)
    replaced = holder.key if holder and holder.key != entry.key else None
    if replaced:
        warnings.append(
            f"These pictures replace others under the name {chosen}, whose results stay in the history. "
            "To go on refreshing those too, register them again with another --name."
        )
    if others := [other for other in snapshot.catalogue.datasets[entry.key].names if other != chosen]:
        warnings.append(f"The same pictures are also named {', '.join(others)}, and count once.")
    return Registration(
        name=chosen,
        key=entry.key,
        sizes=entry.sizes,
        new=not (known and known.active),
        skipped=[*dataset.skipped, *unreadable],
        warnings=warnings,
        snapshot=snapshot.number,
        replaced=replaced,
    )


def _with_name(catalogue: Catalogue, entry: DatasetEntry, name: str) -> dict[str, DatasetEntry]:
    """The datasets, once `name` stands for these pictures. They keep each earlier name that no others have taken."""
    known = catalogue.datasets.get(entry.key, entry)
    earlier = known.names if entry.key in catalogue.datasets else ()
    kept = [each for each in earlier if known.active or not catalogue.find(each)]
    first, *aliases = dict.fromkeys([*kept, name] if known.active else [name, *kept])
    facts = {"origin": "own", "splits": entry.splits, "sizes": entry.sizes, "active": True}
    datasets = {key: each.without(name) if name in each.names else each for key, each in catalogue.datasets.items()}
    return datasets | {entry.key: known.model_copy(update={**facts, "name": first, "aliases": tuple(aliases)})}


def _store_packs(store: Store, entry: DatasetEntry, packs: dict[str, Path]) -> None:
    for path, listed in store.list(PICTURES).items():
        if path.endswith(PARTIAL_SUFFIX) and datetime.now(UTC) - listed.modified > ABANDONED:
            store.delete(path)
    missing = [split for split, key in entry.splits.items() if not _holds_pack(store, key)]
    for split in missing:
        store.upload(packs[split], pack_path(entry.splits[split]))
    # Pairs that failed for want of these pictures need not wait.
    for path in store.list(f"{FAILURES}/{entry.key}") if missing else ():
        store.delete(path)


def _holds_pack(store: Store, key: str) -> bool:
    """Whether the store has these pictures intact. Only a damaged pack is ever replaced."""
    path = pack_path(key)
    if store.exists(path):
        with scratch_folder() as folder, suppress(DamagedPack):
            with open_packs({"train": store.local_file(path, folder)}, key) as stored:
                for picture in stored.splits["train"]:
                    stored.read(picture)
            return True
    return False


def pack(
    dataset: Dataset, folder: Path, progress: Progress = silent
) -> tuple[DatasetEntry, dict[str, Path], list[Skipped]]:
    """Read every picture into a pack for each split, in `folder`. Also gives the files that could not be read."""
    Sampler(dataset).take(SAMPLE_SIZES[0])  # refuses at once what could never be scored
    summaries = write_packs(dataset, folder, partial(progress, "Reading pictures"))
    packs = {split: folder / split for split in summaries}
    splits = {split: summary.key for split, summary in summaries.items()}
    sizes = {split: sum(summary.counts.values()) for split, summary in summaries.items()}
    entry = DatasetEntry(key=dataset_key(splits), name=dataset.name, splits=splits, sizes=sizes)
    return entry, packs, [skipped for summary in summaries.values() for skipped in summary.skipped]


def open_registered(store: Store, entry: DatasetEntry) -> Dataset:
    files = {split: store.local_file(pack_path(key), downloads_folder()) for split, key in entry.splits.items()}
    try:
        return open_packs(files, entry.name)
    except FileNotFoundError as error:
        raise DamagedPack(f"The pictures of {entry.name} are not in the store. Register it again.") from error


def forget_download(entry: DatasetEntry) -> None:
    """So that a damaged pack is fetched again once it has been mended."""
    for key in entry.splits.values():
        (downloads_folder() / pack_path(key)).unlink(missing_ok=True)
