"""Fixtures for every test. None of them touches the user's settings, store, cache or cloud account."""

import os
import uuid

import pytest
import s3fs
from hypothesis import settings

from metarank_core.metadb.store import Store
from metarank_core.zoo import hub  # noqa: F401  (it limits the timeouts of tests that download through timm)
from tests.support import TINY_ZOO, S3Server, write_shapes

# Some tests import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "metarank.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("METARANK_", "PREFECT_", "AWS_"))]:
            patch.delenv(name)
        for name, value in {
            "METARANK_SETTINGS": home / "metarank.toml",
            "METARANK_STORE": home / "store",
            "METARANK_CACHE": home / "cache",
            "PREFECT_HOME": home / "prefect",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small dataset that a pretrained model can learn. Tests must not change it."""
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def tiny_zoo(tmp_path_factory):
    """Two models with real weights, named `mobilenet` and `resnet`, on pictures small enough to be quick."""
    path = tmp_path_factory.mktemp("zoo") / "zoo.toml"
    path.write_text(TINY_ZOO)
    return str(path)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory, isolated):
    """A real S3 server on loopback. This process and its children find it through their environment."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server


@pytest.fixture
def s3_url(s3_server):
    """An empty prefix in the server's bucket."""
    return f"s3://{s3_server.bucket}/{uuid.uuid4().hex[:8]}"
