"""Small datasets as {path: bytes}, and the containers that hold them."""

import io
import itertools
import tarfile
import zipfile
from functools import cache

import numpy as np
from PIL import Image

from metarank_core.datasets import Dataset, Picture
from metarank_core.datasets.dataset import Listing, class_sizes
from metarank_core.datasets.packs import pack_key
from metarank_core.datasets.pictures import Source

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def scene(seed, side=96):
    """A picture with shapes at two scales, unlike that of any other seed."""
    random = np.random.default_rng(seed)
    coarse, fine = (
        Image.fromarray(random.integers(0, 220, (cells, cells, 3), dtype=np.uint8)).resize((side, side))
        for cells in (5, 14)
    )
    return Image.blend(coarse, fine, 0.35)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@cache
def jpeg(seed):
    return encoded(scene(seed), quality=92)


def folders(sizes, first_seed=0):
    """Distinct pictures, `sizes[folder]` of them in each folder."""
    seeds = itertools.count(first_seed)
    return {f"{folder}/{i}.jpg": jpeg(next(seeds)) for folder, size in sizes.items() for i in range(size)}


def named(*paths):
    return {path: jpeg(seed) for seed, path in enumerate(paths)}


def write_folder(root, files):
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def write_zip(file, files):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    return file


def write_tar(file, files, compression=""):
    with tarfile.open(file, f"w:{compression}") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file


class Memory(Source):
    def __init__(self, files, reads):
        self.files, self.reads, self.bytes_read = files, reads, 0

    def read(self, file, start=0, end=None):
        self.reads.append(file.path)
        data = self.files[file.path][start:end]
        self.bytes_read += len(data)
        return data


def in_memory(files, reads=None):
    """The dataset of SPLIT/CLASS/[GROUP/]NAME paths, which appends each path that it reads to `reads`."""
    listing = Listing()
    for path, data in files.items():
        split, label, *group, _ = path.split("/")
        listing.splits.setdefault(split, []).append(Picture(path, label, len(data), "", *group))
    return Dataset("memory", listing, Memory(files, [] if reads is None else reads))


def split_key(dataset, split):
    return pack_key((picture, dataset.digest(picture)) for picture in dataset.splits[split])


def counts(dataset):
    return {split: class_sizes(pictures) for split, pictures in dataset.splits.items()}
