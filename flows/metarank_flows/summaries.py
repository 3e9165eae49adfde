"""What the flows return."""

from dataclasses import dataclass

from metarank_core.metadb.records import Failure


@dataclass(frozen=True)
class RefreshSummary:
    # Counts of pairs.
    computed: int
    reused: int
    failed: int
    # Of those pairs, and of datasets that could not be described.
    failures: list[Failure]
    # None until the store's first commit.
    snapshot: int | None


@dataclass(frozen=True)
class FitSummary:
    snapshot: int | None
    # The key of the stored selector.
    selector: str
    # How many datasets it learned from.
    datasets: int


class IncompleteRefresh(Exception):
    """A refresh ran to its end, but some of its work failed."""

    def __init__(self, summary: RefreshSummary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        summary = self.summary
        undescribed = len(summary.failures) - summary.failed
        return f"Pairs: {summary.failed} failed, {summary.computed} computed, {summary.reused} reused." + (
            f" Datasets that could not be described: {undescribed}." if undescribed else ""
        )
