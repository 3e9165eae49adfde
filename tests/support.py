"""Pictures, programs and servers that tests make for themselves."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import s3fs
from PIL import Image, ImageDraw

ROOT = Path(__file__).parents[1]
METARANK = str(Path(sys.executable).with_name("metarank"))

TINY_ZOO = """
[[models]]
model = "mobilenetv3_small_100.lamb_in1k"
name = "mobilenet"
size = 48
learning_rates = [2e-4, 7e-4]

[[models]]
model = "resnet18.a1_in1k"
name = "resnet"
size = 32
learning_rates = [6e-4, 2e-3]
"""


def write_shapes(folder, classes=("disc", "square", "stripes"), train=12, test=6, seed=0):
    """Up to three classes of shapes on blotchy backgrounds. With `test=0` there are no split folders."""
    random = np.random.default_rng(seed)
    for split, count in {"train": train, "test": test}.items() if test else [("", train)]:
        for kind, label in enumerate(classes):
            (folder / split / label).mkdir(parents=True)
            for number in range(count):
                blotches = random.integers(0, 140, (5, 5, 3), dtype=np.uint8)
                image = Image.fromarray(blotches).resize((64, 64), Image.Resampling.BICUBIC)
                left, top = random.integers(4, 20, 2).tolist()
                side, colour = int(random.integers(28, 40)), tuple(random.integers(170, 256, 3).tolist())
                draw = ImageDraw.Draw(image)
                if kind < 2:
                    (draw.ellipse, draw.rectangle)[kind]((left, top, left + side, top + side), fill=colour)
                else:
                    for y in range(top, top + side, 10):
                        draw.rectangle((left, y, left + side, y + 3), fill=colour)
                image.save(folder / split / label / f"{number:03d}.png")
    return folder


def program(name):
    """A program that scripts/test installs. Without it a test is skipped, except in CI, where it fails."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def free_ports(count=1):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.1)
    return result


class S3Server:
    """SeaweedFS with one bucket. It can be stopped and started again with its data."""

    bucket = "team"

    def __init__(self, folder):
        self._folder, self._ports = folder, free_ports(8)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports[0]}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def start(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = [
            *(program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self._folder}"),
            *("-volume.max=50", "-master.volumeSizeLimitMB=128", "-volume.preStopSeconds=0"),
            *(f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)),
            *("-master.telemetry=false", "-s3.port.iceberg=0"),
        ]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | self.environment, stdout=log, stderr=log, cwd=self._folder
            )
        wait_until(self._accepts_writes, "the S3 server")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _accepts_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        endpoint, key, secret, _ = self.environment.values()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self._ports[0])).close()
            filesystem = s3fs.S3FileSystem(endpoint_url=endpoint, key=key, secret=secret, skip_instance_cache=True)
            filesystem.makedirs(self.bucket, exist_ok=True)
            filesystem.pipe_file(f"{self.bucket}/ready", b"ready")
            return True
        return False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
