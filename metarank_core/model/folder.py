"""A model's folder. It is claimed before any work, and at every moment holds either no model or a whole one."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from metarank_core.datasets.own_files import RECORD_FILE
from metarank_core.errors import InputError
from metarank_core.keys import file_digest
from metarank_core.model.record import ModelRecord
from metarank_core.zoo.spec import CUSTOM

CARD_FILE = "README.md"
CLASSIFIER_FILE = "classifier.safetensors"
CONFIG_FILE = "config.json"
# Before the names of the files of a blend's frozen network.
FROZEN_PREFIX = "frozen-"
ONNX_FILE = "model.onnx"
SPLITS_FILE = "splits.csv"
WEIGHTS_FILE = "model.safetensors"
# They name the user's images, and no prediction needs them.
PRIVATE_FILES = (SPLITS_FILE, "predictions.csv", "result.json")

_LOCK = ".lock"
# A model that is being written.
_STAGING = ".staging"
# A whole model, whose files are being moved over those of the one before it.
_NEXT = ".next-model"
# Only some models have these.
_OPTIONAL_FILES = (CLASSIFIER_FILE, "preprocessor_config.json")


@contextmanager
def claimed(folder: Path | None, default_name: str) -> Iterator[Path]:
    """The folder, or else the first of `default_name`, `default_name-2` and so on that is free.

    If no model is ever saved, it is left as it was found.
    """
    numbered = (Path(default_name + (f"-{number}" if number > 1 else "")) for number in count(1))
    with ExitStack() as held:
        for candidate in [folder.expanduser()] if folder else numbered:
            try:
                held.enter_context(_locked(candidate))
                break
            except FileExistsError:
                if folder:
                    raise InputError(f"{folder} exists and is not an empty folder; give --output another.") from None
            except OSError as error:
                raise InputError(f"{candidate} cannot be written ({error.strerror}); give --output another.") from error
        try:
            yield candidate.absolute()
        except KeyboardInterrupt as interrupt:
            if path_of(candidate, RECORD_FILE).exists():
                interrupt.add_note(f"The best model so far is in {candidate}.")
            raise


def replace_model(folder: Path, record: ModelRecord, save: Callable[[Path], None]) -> None:
    """One rename decides which model the folder holds. The files move into place after it."""
    staging = folder / _STAGING
    try:
        staging.mkdir()
        save(staging)
        architecture = json.loads((staging / CONFIG_FILE).read_bytes()).get("architecture")
        checksums = {file.name: file_digest(file) for file in sorted(staging.iterdir())}
        record = record.model_copy(update={"checksums": checksums, "needs_module": architecture == CUSTOM})
        (staging / RECORD_FILE).write_text(record.model_dump_json(indent=2), encoding="utf-8")
        # git and the Hugging Face Hub's uploads both follow it.
        (staging / ".gitignore").write_text("".join(f"/{name}\n" for name in PRIVATE_FILES), encoding="utf-8")
        for file in staging.iterdir():
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        staging.replace(folder / _NEXT)
        _move_into_place(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        _move_into_place(folder)


def read_record(folder: Path) -> ModelRecord:
    try:
        return ModelRecord.model_validate_json(path_of(folder, RECORD_FILE).read_bytes())
    except OSError as error:
        raise InputError(f"{folder} is not a folder that `metarank train` wrote: it has no {RECORD_FILE}.") from error
    except ValueError as error:
        raise InputError(f"{folder / RECORD_FILE} is damaged, or needs a later version of MetaRank.") from error


def path_of(folder: Path, name: str) -> Path:
    """Where a file of the current model is, also after a run was killed while it moved them."""
    waiting = folder / _NEXT / name
    return waiting if waiting.exists() else folder / name


def checked(folder: Path, record: ModelRecord, name: str) -> Path:
    """The path of a file that is as training wrote it."""
    path = path_of(folder, name)
    if not path.is_file():
        raise InputError(f"The model in {folder} is incomplete: it has no {name}.")
    if name in record.checksums and file_digest(path) != record.checksums[name]:
        raise InputError(
            f"{path} is damaged or was changed: its checksum differs from that in {RECORD_FILE}. Copy it again."
        )
    return path


def _move_into_place(folder: Path) -> None:
    waiting = folder / _NEXT
    if not waiting.exists():
        return
    for name in set(_OPTIONAL_FILES) - read_record(folder).checksums.keys():
        (folder / name).unlink(missing_ok=True)
    for file in sorted(waiting.iterdir(), key=lambda file: file.name == RECORD_FILE):
        file.replace(folder / file.name)
    waiting.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `FileExistsError` if the folder holds anything, or if a process that still runs has it."""
    from filelock import FileLock, Timeout  # it imports asyncio, which most commands do without

    def check_empty() -> None:
        if any(path.name not in (_LOCK, _STAGING) for path in folder.iterdir()):
            raise FileExistsError

    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    check_empty()
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError from None
    try:
        check_empty()
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        if not existed:
            with suppress(OSError):
                folder.rmdir()
