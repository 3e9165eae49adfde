"""Labels from the names of the image files."""

import re

from metarank_core.datasets import names
from metarank_core.datasets.dataset import SPLITS, Listing, ReadOptions
from metarank_core.datasets.groups import captured
from metarank_core.datasets.pictures import Entry, Picture
from metarank_core.errors import InputError


def read_file_names(pictures: list[Entry], options: ReadOptions) -> Listing:
    assert options.label_by is not None
    if options.labels or options.label_column or options.class_depth:
        raise InputError("--label-by cannot be combined with --labels, --label-column or --class-depth.")
    try:
        pattern = re.compile(options.label_by)
    except re.error as error:
        raise InputError(f"--label-by {options.label_by!r} is no regular expression: {error}.") from error
    source = f"the pattern {options.label_by!r}"
    listing = Listing(f"of images labelled by {source}", labelled_by=f"the names, by {source},")
    unlabelled = []
    for path, size, etag in pictures:
        folder, _, name = path.rpartition("/")
        label = names.clean(captured(pattern, name) or captured(pattern, path))
        split = names.split_in_path(folder) or "train"
        if label and split in SPLITS:
            listing.splits.setdefault(split, []).append(Picture(path, label, size, etag))
        else:
            unlabelled.append(path)
    if not listing.splits:
        raise InputError(f"--label-by {options.label_by!r} matches no image's name or path, such as {unlabelled[0]!r}.")
    listing.leave_out(sorted(unlabelled), "not labelled by --label-by")
    return listing
