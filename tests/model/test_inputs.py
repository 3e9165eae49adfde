"""One decoder for every way in, from any thread or process."""

import io
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from metarank_core import InputError, load
from tests.datasets.builders import encoded, scene


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(scene(1), exif=exif)


def transparent():
    image = scene(2)
    image.putalpha(scene(3).convert("L"))
    return encoded(image, "PNG")


FILES = {
    "rotated.jpg": rotated,
    "transparent.png": transparent,
    "deep.png": lambda: encoded(Image.fromarray(np.asarray(scene(4).convert("L")).astype(np.uint16) * 16), "PNG"),
    "palette.gif": lambda: encoded(scene(5), "GIF", transparency=3),
    "cmyk.jpg": lambda: encoded(scene(6).convert("CMYK")),
}


def answers(predictions):
    assert predictions
    return [(each.label, pytest.approx(each.confidence, abs=2e-4)) for each in predictions]


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_answer_however_it_is_opened(name, model, tmp_path):
    (file := tmp_path / name).write_bytes(FILES[name]())
    loaded = Image.open(file)
    loaded.load()
    info = dict(loaded.info)
    with file.open("rb") as opened:
        ways = [Image.open(file), loaded, file.read_bytes(), bytearray(file.read_bytes()), opened]
        logits = model.logits(ways)
        assert answers(model.predict(ways)) == answers(model.predict(file)) * len(ways)
    np.testing.assert_allclose(logits, logits[:1].repeat(len(ways), axis=0), atol=1e-4)
    assert loaded.info == info
    if name != "cmyk.jpg":
        assert np.abs(model.logits([np.asarray(loaded.convert("RGB"))]) - logits[0]).max() > 1e-3


def test_arrays_tensors_and_data_frames_are_classified(model, shapes):
    files = sorted((shapes / "test").glob("*/000.png"))
    expected = answers(model.predict(files))
    arrays = np.stack([np.asarray(Image.open(file)) for file in files])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    frame = pd.DataFrame({"note": "x", "file": list(map(str, files))})
    uploads = (io.BytesIO(file.read_bytes()) for file in files)
    deep = arrays.astype(np.uint16) * 257
    for given in (
        arrays,
        arrays / 255,
        arrays.astype(int),
        deep,
        tensors,
        tensors / 255,
        frame,
        frame["file"],
        uploads,
    ):
        assert answers(model.predict(given)) == expected
    for one in (arrays[0], tensors[0], (tensors[0] / 255).requires_grad_(), files[0].read_bytes()):
        assert answers(model.predict(one)) == expected[:1]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (7, "A int is not an image"),
        ([None], "A NoneType is not an image"),
        ({"a.png": 1}, "A dict is not an image"),
        (np.zeros(5), "A float64 is not an image"),
        (np.full((3, 9, 9), -1.0), "before any normalisation"),
        (io.StringIO("text"), "binary mode"),
        (pd.DataFrame({"age": [1]}), "no column of pictures"),
    ],
)
def test_anything_else_is_refused_by_name(given, cause, model):
    with pytest.raises(InputError, match=cause):
        model.predict(given)


def test_bytes_that_are_no_image_are_skipped_with_their_cause(model):
    assert "web page" in model.predict(b"<html>").skipped[0].reason


def test_a_server_can_call_it_from_many_threads_after_its_folder_is_gone(own_folder, model, shapes):
    files = sorted((shapes / "test").glob("*/*.png"))
    cores = torch.get_num_threads()
    served = load(own_folder, precision="float32")
    shutil.rmtree(own_folder)
    with ThreadPoolExecutor(6) as threads:
        found = [predictions[0] for predictions in threads.map(served.predict, files)]
    assert answers(found) == answers(model.predict(files))
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == cores


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_that_has_run_can_be_sent_to_a_process_pool(method, saved_folder, shapes):
    model = load(saved_folder, device="cpu")
    expected = model.predict(shapes / "test/disc")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        found = pool.submit(model.predict, shapes / "test/disc").result(timeout=120)
    assert (answers(found), found.skipped) == (answers(expected), [])
