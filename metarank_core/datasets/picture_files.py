"""Which files are pictures to classify, and which are masks or something else."""

import re

from metarank_core.datasets import names
from metarank_core.datasets.dataset import Listing, ReadOptions, Skipped, counted
from metarank_core.datasets.sources import Entry
from metarank_core.errors import InputError

# Downloads from several sites share a few numbered names by chance; masks share most.
_MAX_SAME_NAMED_SHARE = 0.1
_MASK_FOLDER = re.compile(r"(.*/)?masks?/(.*)", re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"(.+)[_-]mask(_\d+)?", re.IGNORECASE)


def choose_pictures(entries: list[Entry], options: ReadOptions, listing: Listing) -> tuple[list[Entry], list[Entry]]:
    """The pictures, and the files that are no pictures at all."""
    given = ",".join([options.extensions] if isinstance(options.extensions, str) else options.extensions or ())
    wanted = frozenset(re.findall(r"\w+", given.lower())) or names.PICTURE_EXTENSIONS
    pictures, others = [], []
    by_stem: dict[str, Entry] = {}
    same_named = []
    for entry in entries:
        stem, _, extension = entry.path.rpartition(".")
        if (extension := extension.lower()) in wanted:
            pictures.append(entry)
            if (first := by_stem.setdefault(stem, entry)) is not entry:
                same_named.append(sorted((first.path, entry.path)))
        elif extension in names.PICTURE_EXTENSIONS:
            listing.skipped.append(Skipped(entry.path, "not among --extensions"))
        else:
            others.append(entry)

    if same_named and not given:
        picture, twin = min(same_named)
        cause = (
            f"{counted(len(same_named), 'picture')} share a name with a file of another type, as {picture!r} "
            f"and {twin!r} do. These may be masks. "
            f"To read one type, give --extensions {names.extension(picture)}"
        )
        if len(same_named) > max(1, _MAX_SAME_NAMED_SHARE * len(by_stem)):
            raise InputError(f"{cause}; to read both, list both.")
        listing.warnings.append(f"{cause}.")

    if masks := {entry.path for stem, entry in by_stem.items() if _is_mask(stem, by_stem)}:
        listing.leave_out(sorted(masks), "the mask of another picture")
        pictures = [entry for entry in pictures if entry.path not in masks]
    return pictures, others


def _is_mask(stem: str, stems: dict[str, Entry]) -> bool:
    """`x_mask.png` beside `x.png`, or `masks/x.png` beside `images/x.png`."""
    if "mask" not in stem.lower():
        return False
    if (suffixed := _MASK_SUFFIX.fullmatch(stem)) and suffixed[1] in stems:
        return True
    filed = _MASK_FOLDER.fullmatch(stem)
    return bool(filed and any(f"{filed[1] or ''}{each}/{filed[2]}" in stems for each in ("images", "Images")))
