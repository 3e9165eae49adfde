import shutil

import pytest

from metarank_core import load
from tests.finetune.parts import untrained
from tests.model.parts import save_model


@pytest.fixture(scope="session")
def saved_folder(shapes, tmp_path_factory):
    """A frozen model of `shapes`. Tests must not change it."""
    output = tmp_path_factory.mktemp("saved") / "model"
    save_model(untrained("test_resnet"), "frozen", shapes, output)
    return output


@pytest.fixture(scope="session")
def model(saved_folder):
    return load(saved_folder, precision="float32")


@pytest.fixture
def own_folder(saved_folder, tmp_path):
    return shutil.copytree(saved_folder, tmp_path / "model")
