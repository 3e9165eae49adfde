"""The commit that a benchmark measures, by which it keys what it saves."""

import subprocess
from functools import cache
from pathlib import Path

from metarank_core.keys import digest

MEASURED = ("metarank_core", "cli", "benchmarks", "pyproject.toml")


@cache
def measured_commit() -> str:
    """Uncommitted changes to the measured code add their digest."""

    def git(*arguments: str) -> bytes:
        return subprocess.check_output(["git", *arguments], cwd=Path(__file__).parents[1])

    commit = "commit-" + git("rev-parse", "--short=10", "HEAD").decode().strip()
    changes = git("diff", "HEAD", "--", *MEASURED)
    return f"{commit}+{digest(changes)[:8]}" if changes else commit
