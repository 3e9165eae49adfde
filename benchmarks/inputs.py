"""Inputs for the benchmarks, made in a scratch folder."""

import io
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image


def unpacked(archive: Path, scratch: Path, pictures: int | None = None) -> Path:
    """A suite dataset's training split, or that many of its pictures, spread evenly."""
    folder = scratch / f"{archive.stem}-{pictures or 'all'}"
    with zipfile.ZipFile(archive) as source:
        names = sorted(name for name in source.namelist() if name.startswith("train/") and not name.endswith("/"))
        source.extractall(
            folder, [names[int(place)] for place in np.linspace(0, len(names) - 1, pictures or len(names))]
        )
    return folder


def enlarged(archive: Path, scratch: Path, pictures: int) -> Path:
    """As 12-megapixel JPEGs, with a camera's grain so that they are as large and as slow to decode."""
    folder = unpacked(archive, scratch / "large", pictures)
    grain = np.random.default_rng(0).integers(0, 14, (3000, 4000, 1), dtype=np.uint8)
    for path in sorted(folder.rglob("*.jpg")):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR))
        Image.fromarray(np.minimum(pixels, 241) + grain).save(path, quality=90)
    return folder


def generated(scratch: Path, pictures: int, classes: int) -> Path:
    """Distinct blotches, half of each shared by its class."""
    folder, random = scratch / f"generated-{pictures}", np.random.default_rng(0)
    patterns = random.integers(0, 128, (classes, 8, 8, 3), dtype=np.uint8)
    for label, pattern in enumerate(patterns):
        (folder / "train" / str(label)).mkdir(parents=True)
        for number in range(pictures // classes):
            file = io.BytesIO()
            Image.fromarray(pattern + random.integers(0, 128, (8, 8, 3), dtype=np.uint8)).resize((64, 64)).save(
                file, "JPEG"
            )
            (folder / "train" / str(label) / f"{number}.jpg").write_bytes(file.getvalue())
    return folder
