"""Whether labels are classes. Several labels for an image, or a measurement, are never learnt as if they were."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from metarank_core.datasets.dataset import Listing, ReadOptions, counted, some
from metarank_core.errors import InputError
from metarank_core.tables import number_in

SINGLE_LABEL = "single-label"
_UNSUPPORTED = ("multi-label", "regression")
# Up to this share of the images, or one image, may have several labels by a slip.
_MAX_SLIPS = 0.01
# These seldom stand in a class's name.
_LIST_SEPARATORS = "|;,"
# These often do.
_WORD_SEPARATORS = "+&/ "
# A column of numbers may have a few words in it, such as "unknown".
_MIN_NUMERIC_SHARE = 0.9
# Fewer distinct whole numbers than this are classes, however few images each has.
_MIN_MEASUREMENTS = 20
_CURRENCY_OR_UNIT = re.compile(r"^[$\u20ac\u00a3] ?|(?<=\d) ?([$\u20ac\u00a3]|[kmc]?[gml]|lbs?)$")


def check_task_option(options: ReadOptions) -> None:
    if options.task in _UNSUPPORTED:
        raise InputError(f"--task {options.task} is not supported yet. MetaRank learns one class for each image.")
    if options.task not in (None, SINGLE_LABEL):
        raise InputError(f"--task is {SINGLE_LABEL}, not {options.task!r}.")


def check_single_label(source: str, evidence: str, found: int, total: int, options: ReadOptions) -> None:
    """`found` of `total` images have the `evidence`, such as "several labels"."""
    if options.task != SINGLE_LABEL and found > max(1, _MAX_SLIPS * total):
        raise multi_label_refusal(source, f"{found:,} of {total:,} images have {evidence}")


def multi_label_refusal(source: str, evidence: str) -> InputError:
    return InputError(
        f"The labels in {source} are multi-label: {evidence}. MetaRank learns one class for each image, and not yet "
        "several. Choose one column with --label-column, or give each image one class, such as 'healthy' for none. "
        f"--task {SINGLE_LABEL} takes a cell's text for one class, and drops rows with several labels or none."
    )


def check_classes(listing: Listing, options: ReadOptions) -> None:
    """Refuse a column of measurements or of joined labels. Exclude the odd image whose labels are joined."""
    if not listing.labelled_by or options.task == SINGLE_LABEL:
        return
    pictures = [picture for pictures in listing.splits.values() for picture in pictures]
    labels = sorted({picture.label for picture in pictures})
    numbers = [number for label in labels if (number := number_in(_CURRENCY_OR_UNIT.sub("", label))) is not None]
    if numbers and len(numbers) >= _MIN_NUMERIC_SHARE * len(labels):
        _check_numbers(listing, labels, numbers, len(pictures))
        return
    joined = _joined(labels)
    several = {picture.path for picture in pictures if picture.label in joined}
    evidence = f"several labels, such as {some(sorted(joined), 2)}"
    check_single_label(listing.labelled_by, evidence, len(several), len(pictures), options)
    listing.leave_out(sorted(several), "multi-label")
    for split in listing.splits.values():
        split[:] = [picture for picture in split if picture.path not in several]


def _check_numbers(listing: Listing, labels: Sequence[str], numbers: Sequence[float], images: int) -> None:
    has_fractions = not all(number.is_integer() for number in numbers)
    is_mostly_unique = len(numbers) >= _MIN_MEASUREMENTS and 2 * len(numbers) > images
    if has_fractions or is_mostly_unique:
        raise InputError(
            f"The labels in {listing.labelled_by} are measurements: {some(labels)}. That is regression, which MetaRank "
            f"does not support yet. If each number is a class, give --task {SINGLE_LABEL}."
        )
    if len(numbers) > 2:
        listing.warnings.append(
            f"The whole numbers in {listing.labelled_by} are read as {counted(len(labels), 'class')} without an order, "
            f"not as grades or counts. --task {SINGLE_LABEL} confirms that."
        )


def _joined(labels: Collection[str]) -> set[str]:
    """The labels that are lists. A separator counts if most labels that have it combine what others have too."""
    for separator in _LIST_SEPARATORS + _WORD_SEPARATORS:
        parts = {label: tuple(filter(None, map(str.strip, label.split(separator)))) for label in labels}
        joined = {label for label in labels if len(parts[label]) > 1}
        if joined and 2 * _count_lists(list(parts.values()), separator) > len(joined):
            return joined
    return set()


def _count_lists(labels: Sequence[tuple[str, ...]], separator: str) -> int:
    """In a class such as `animal|cat`, each part always follows the same one, and none stands alone."""
    are_ids = separator == " " and all(part.isdecimal() for parts in labels for part in parts)
    if are_ids:
        return sum(len(parts) > 1 for parts in labels)
    if separator in _WORD_SEPARATORS:
        return _count_word_lists(labels)
    alone = {parts[0] for parts in labels if len(parts) == 1}
    contexts = defaultdict(set)
    for parts in labels:
        for place, part in enumerate(parts):
            # After a comma, as in `Chicago, IL`, one part may follow many.
            contexts[part].add(place if separator == "," else parts[:place])
    return sum(any(part in alone or len(contexts[part]) > 1 for part in parts) for parts in labels if len(parts) > 1)


def _count_word_lists(labels: Sequence[tuple[str, ...]]) -> int:
    """`apple scab` is a class, also beside `apple`. It is a list if `scab` comes without `apple` too, or before it."""
    spellings = defaultdict(list)
    holders = defaultdict(list)
    for parts in labels:
        spellings[frozenset(parts)].append(parts)
        for part in parts:
            holders[part].append(frozenset(parts))

    def is_list(words: frozenset[str]) -> bool:
        extras = (word for word in words if words - {word} in spellings)
        return len(spellings[words]) > 1 or any(not words <= other for word in extras for other in holders[word])

    return sum(is_list(frozenset(parts)) for parts in labels if len(parts) > 1)
