"""How a dataset was read."""

from metarank_cli.terminal import print_table, say
from metarank_core.ranking import wording
from metarank_core.ranking.result import Health

MAX_CLASSES = 20
MAX_SKIPPED = 10


def show_health(health: Health) -> None:
    say(f"{health.name}: {wording.size_of(health)}", "bold")
    say(health.layout)
    sizes = health.splits["train"]
    classes = sorted(
        {name for counts in health.splits.values() for name in counts}, key=lambda name: (-sizes.get(name, 0), name)
    )
    rows = [[name, *(f"{counts.get(name, 0):,}" for counts in health.splits.values())] for name in classes]
    if len(rows) > MAX_CLASSES:
        rows[MAX_CLASSES // 2 : -MAX_CLASSES // 2] = [[f"({len(rows) - MAX_CLASSES:,} more)"]]
    rows.append(["all", *(f"{sum(counts.values()):,}" for counts in health.splits.values())])
    print_table(["class", *(f">{split}" for split in health.splits)], rows, [None] * (len(rows) - 1) + ["bold"])
    for skipped in health.skipped[:MAX_SKIPPED]:
        say(f"Left out {skipped.path}: {skipped.reason}", "dim")
    if len(health.skipped) > MAX_SKIPPED:
        say(f"--json lists {len(health.skipped) - MAX_SKIPPED:,} more files that were left out.", "dim")
    for warning in health.warnings:
        say(f"! {warning}", "yellow")
    if not health.warnings:
        say("No unreadable pictures, duplicates, leaks or conflicting labels were found.", "green")
