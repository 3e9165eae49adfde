"""What we refuse to read. Each limit is far above real use."""

from metarank_core.errors import InputError

MAX_FILES = 5_000_000
MAX_PICTURE_PIXELS = 175_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_UNREADABLE_SHARE = 0.25

MAX_EXPANDED_BYTES = 2**40
MAX_EXPANSION_RATIO = 200
# Below this size any ratio is harmless.
FREE_EXPANSION_BYTES = 256 * 2**20


def check_file_count(count: int, name: str) -> None:
    if count > MAX_FILES:
        raise InputError(f"{name} holds more than the limit of {MAX_FILES:,} files. Use a part of it.")


def check_expansion(packed: int, expanded: int, name: str) -> None:
    allowed = min(MAX_EXPANDED_BYTES, max(FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO * packed))
    if expanded > allowed:
        raise InputError(
            f"{name} expands past the limit for archives ({MAX_EXPANSION_RATIO} times their size, and "
            f"{MAX_EXPANDED_BYTES // 2**30:,} GiB at most). If you trust it, unpack it and give the folder."
        )
