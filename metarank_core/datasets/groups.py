"""Groups of pictures, such as a patient's or a video's, that must stay on one side of every split."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from metarank_core.datasets.dataset import Listing, ReadOptions, counted, some
from metarank_core.datasets.pictures import Picture
from metarank_core.errors import InputError
from metarank_core.tables import column_name

_NO_COLUMN = "none"
# The widest kind first: a patient has studies, and a study has series. Some words are groups only with "id".
_EVIDENT_COLUMNS = [
    re.compile(rf"{word}(_?(u?id|instance_?uid|no|nr|num|number|name|code)){'?' if alone else ''}")
    for alone, words in (
        (True, "group patient participant"),
        (False, "subject person individual animal plant case study lesion specimen slide series scan session"),
        (True, "video clip"),
        (False, "sequence seq track product"),
    )
    for word in words.split()
]


def check_group_options(options: ReadOptions) -> None:
    if options.group_by is None:
        return
    if given_column(options):
        raise InputError("Give either --group-column or --group-by, not both.")
    try:
        re.compile(options.group_by)
    except re.error as error:
        raise InputError(f"--group-by {options.group_by!r} is no regular expression: {error}.") from error


def given_column(options: ReadOptions) -> str | None:
    return None if column_name(options.group_column or _NO_COLUMN) == _NO_COLUMN else options.group_column


def group_columns(columns: Iterable[str], options: ReadOptions) -> list[str]:
    """The column that was asked for, then those that are evidently of groups. None of them is a label by chance."""
    by_name = {column_name(column): column for column in columns}
    by_name.pop(column_name(options.label_column or ""), None)
    given = [by_name.pop(name)] if (name := column_name(given_column(options) or "")) in by_name else []
    return given + [
        column for pattern in _EVIDENT_COLUMNS for name, column in by_name.items() if pattern.fullmatch(name)
    ]


def group_column(columns: Iterable[str], options: ReadOptions) -> str | None:
    """The one of `columns` to group by."""
    found = group_columns(columns, options)
    if given := given_column(options):
        found = [column for column in found if column_name(column) == column_name(given)]
    elif options.group_column is not None or options.group_by is not None:
        return None
    return found[0] if found else None


def regroup(listing: Listing, group_of: Callable[[Picture], str], grouped_by: str) -> None:
    listing.grouped_by = grouped_by
    for pictures in listing.splits.values():
        pictures[:] = [picture._replace(group=group_of(picture)) for picture in pictures]


def settle_groups(listing: Listing, options: ReadOptions) -> None:
    """Apply --group-by, give up an evident column that cannot divide the data, and say what is used."""
    if options.group_by is not None:
        pattern = re.compile(options.group_by)
        regroup(listing, lambda picture: captured(pattern, picture.path), f"the pattern {options.group_by!r}")
    stated = options.group_by is not None or given_column(options)
    if not (stated or listing.grouped_by):
        return
    pictures = [picture for pictures in listing.splits.values() for picture in pictures]
    sizes = Counter(picture.group for picture in pictures if picture.group)
    if stated and not sizes and pictures:
        raise InputError(
            f"--group-by {options.group_by!r} matches no picture's path, such as {pictures[0].path!r}."
            if options.group_by is not None
            else f"No table gives the pictures a group in a column {options.group_column!r}. Check --group-column."
        )
    per_class = Counter(label for label, _ in {(each.label, each.group or each.path) for each in pictures})
    if not stated and max(sizes.values(), default=1) == 1:
        regroup(listing, lambda _: "", "")
    elif not stated and 2 * list(per_class.values()).count(1) > len(per_class):
        listing.warnings.append(
            f"Pictures are not grouped by {listing.grouped_by}, as most classes have only one group. "
            "Accuracy on new groups may be far lower than any figure given."
        )
        regroup(listing, lambda _: "", "")
    else:
        alone = sorted(picture.path for picture in pictures if not picture.group)
        listing.warnings.append(
            f"Pictures are grouped by {listing.grouped_by}, and each of the {counted(len(sizes), 'group')} stays on "
            "one side of every split."
            + ("" if stated else f" `--group-column {_NO_COLUMN}` ignores it.")
            + (f" Without a group: {some(alone)}." if alone else "")
        )


def captured(pattern: re.Pattern[str], path: str) -> str:
    """What the pattern's brackets capture or, without any, all that it matches."""
    if not (match := pattern.search(path)):
        return ""
    return "/".join(filter(None, match.groups())) or match[0]
