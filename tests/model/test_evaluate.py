"""Only images that the model was not trained on count, and any part of a dataset can be evaluated."""

import shutil

import pytest
from PIL import Image

from metarank_core import InputError, load
from tests.finetune.parts import untrained
from tests.model.parts import save_model
from tests.support import write_shapes


def test_the_training_folder_is_refused_however_it_is_packed(tmp_path):
    shapes = write_shapes(tmp_path / "shapes", train=4, test=1)
    save_model(untrained("test_resnet"), "frozen", shapes, tmp_path / "model")
    model = load(tmp_path / "model")
    renamed = shutil.copytree(shapes / "train", tmp_path / "other")
    for file in renamed.rglob("*.png"):
        file.rename(file.with_name(f"new-{file.name}"))
    for data in (shapes / "train", renamed, shutil.make_archive(tmp_path / "packed", "zip", renamed)):
        with pytest.raises(InputError, match="trained on all 12 of these images"):
            model.evaluate(data)


def test_training_images_and_their_copies_are_excluded_and_new_ones_count(shapes, tmp_path):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    Image.new("RGB", (64, 64)).save(blank := data / "disc/blank.png")
    save_model(untrained("test_resnet"), "frozen", data, tmp_path / "model")
    blank.unlink()
    model = load(tmp_path / "model")
    before = model.evaluate(data)
    assert (before.pictures, before.excluded) == (7, 29)

    for file in list(data.rglob("*.png")):
        Image.open(file).resize((90, 90)).save(file.with_name(f"copy-{file.stem}.jpg"), quality=80)
        file.unlink()
    shutil.copytree(write_shapes(tmp_path / "new", train=20, test=0, seed=5), data, dirs_exist_ok=True)
    after = model.evaluate(data)
    assert (after.pictures, after.excluded) == (67, 29)
    assert after.notes == ["Excluded 29 training images, and evaluated the other 67."]


@pytest.mark.parametrize(
    ("layout", "images"),
    [
        ({"": "disc"}, 6),
        ({"disc": "disc"}, 6),
        ({"DISC": "disc", "Square": "square"}, 12),
        ({"test/disc": "disc"}, 6),
        ({"test/disc": "disc", "val/square": "square"}, 6),
        ({"val/disc": "disc", "val/square": "square", "train/stripes": "stripes"}, 12),
        ({"disc/test": "disc", "disc/val": "square"}, 6),
        ({"train/disc": "disc", "train/square": "square", "test": "stripes"}, 12),
        ({"disc": "disc", "unknown": "square"}, 6),
    ],
)
def test_any_part_of_the_classes_and_splits_is_evaluated(layout, images, model, shapes, tmp_path):
    data = tmp_path / ("disc" if "" in layout else "data")
    for folder, label in layout.items():
        shutil.copytree(shapes / "test" / label, data / folder)
    found = model.evaluate(data)
    assert (found.pictures, found.per_class["disc"].pictures) == (images, 6)


def test_a_table_of_one_class_is_evaluated(model, shapes, tmp_path):
    data = shutil.copytree(shapes / "test/disc", tmp_path / "data")
    (data / "test.csv").write_text("file,label\n000.png,Disc\n001.png,Disc\n")
    assert model.evaluate(data).per_class["disc"].pictures == 2
