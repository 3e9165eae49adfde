"""A folder holds the old model or the new one, whatever stops a run, and damage to it is named."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from metarank_core import InputError, load
from metarank_core.model.folder import claimed, read_record, replace_model
from metarank_core.zoo.resolve import resolve_models
from tests.finetune.parts import untrained
from tests.model.parts import save_model


@pytest.mark.parametrize("name", ["model.safetensors", "classifier.safetensors", "config.json"])
@pytest.mark.parametrize("damage", ["zeros", "cut", "missing"])
def test_a_damaged_file_is_named(name, damage, own_folder):
    file = own_folder / name
    data = file.read_bytes()
    file.write_bytes(data[:-100] + bytes(100) * (damage == "zeros"))
    if damage == "missing":
        file.unlink()
    with pytest.raises(InputError, match=name):
        load(own_folder)


@pytest.mark.parametrize("name", ["model.safetensors", "classifier.safetensors"])
def test_weights_that_are_not_numbers_are_refused_without_checksums_too(name, own_folder):
    record = json.loads((own_folder / "metarank.json").read_text())
    (own_folder / "metarank.json").write_text(json.dumps(record | {"format": 1, "checksums": {}}))
    arrays = load_file(own_folder / name)
    arrays["bias" if "bias" in arrays else "fc.bias"] *= np.nan
    save_file(arrays, own_folder / name)
    with pytest.raises(InputError, match="not finite"):
        load(own_folder)


def test_cut_splits_stop_an_evaluation_but_no_prediction(own_folder, shapes):
    splits = own_folder / "splits.csv"
    splits.write_bytes(splits.read_bytes()[:900])
    model = load(own_folder)
    assert len(model.predict(shapes / "test")) == 18
    with pytest.raises(InputError, match=r"splits\.csv is damaged"):
        model.evaluate(shapes)


def test_a_kill_at_any_rename_leaves_the_old_model_or_the_new(own_folder, shapes, tmp_path, monkeypatch):
    new = tmp_path / "new"
    save_model(untrained("test_efficientnet"), "finetuned", shapes, new)
    image = (shapes / "test/disc/000.png").read_bytes()
    expected = {model.record.kind: model.logits([image]) for model in map(load, (own_folder, new))}
    numbers, rename = count(), Path.replace

    def snapshot_and_rename(source, target):
        shutil.copytree(own_folder, tmp_path / f"killed/{next(numbers)}")
        return rename(source, target)

    def save(staging):
        for name in read_record(new).checksums:
            shutil.copy(new / name, staging)

    monkeypatch.setattr(Path, "replace", snapshot_and_rename)
    replace_model(own_folder, read_record(new), save)
    models = [load(folder) for folder in (*(tmp_path / "killed").iterdir(), own_folder)]
    assert len(models) > 4 and {model.record.kind for model in models} == {"frozen", "finetuned"}
    for model in models:
        np.testing.assert_array_equal(model.logits([image]), expected[model.record.kind])
    assert {file.name for file in own_folder.iterdir()} == {file.name for file in new.iterdir()}


def test_a_full_disk_leaves_the_earlier_model_or_nothing(own_folder, tmp_path):
    def fill(staging):
        (staging / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    record = read_record(own_folder)
    with pytest.raises(OSError, match="No space"):
        replace_model(own_folder, record, fill)
    assert load(own_folder).record == record
    with pytest.raises(OSError, match="No space"), claimed(tmp_path / "first", "") as folder:
        replace_model(folder, record, fill)
    assert not (tmp_path / "first").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_killed_before_its_first_model_can_be_repeated(stop, tmp_path):
    program = f"""
import os, pathlib
from metarank_core.model.folder import claimed, replace_model
with claimed(pathlib.Path({str(tmp_path)!r}), "") as folder:
    replace_model(folder, None, lambda staging: ((staging / "config.json").touch(), os.kill(os.getpid(), {stop:d})))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -stop
    assert any(tmp_path.iterdir())
    with claimed(tmp_path, "") as folder:
        assert folder == tmp_path
    assert not any(tmp_path.iterdir())


def test_two_runs_on_datasets_of_one_name_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claimed(None, "photos-model") as first, claimed(None, "photos-model") as second:
        assert (first.name, second.name) == ("photos-model", "photos-model-2")
        with pytest.raises(InputError, match="not an empty folder"), claimed(first, ""):
            pass
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["runs/seed=1", "a=b/model", "model.pt", "m.toml", "a,b", "resnet18*"])
def test_a_path_is_a_path(name, saved_folder, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_folder, name)
    assert load(name).record == model.record
    assert resolve_models(name)[0].checkpoint == str(tmp_path / name / "model.safetensors")


def test_an_output_folder_does_not_hide_the_published_model_of_its_name(saved_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved_folder, "resnet18")
    assert resolve_models("resnet18")[0].identity == "resnet18.a1_in1k"
    assert (
        resolve_models("./resnet18")[0].architecture
        == resolve_models([Path("resnet18")])[0].architecture
        == "test_resnet"
    )
