"""What the UI shows of each run, as Markdown in which users' names stay text."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort

from metarank_core.errors import InputError
from metarank_core.jobs.inbox.arrivals import Receipt
from metarank_core.jobs.inbox.attempts import Job, Problem
from metarank_core.jobs.refresh.work import Work
from metarank_core.keys import content_key
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.records import Failure
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.ranking import wording
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.recipe import Objective
from metarank_core.selection.backtest.folds import utilities
from metarank_core.selection.backtest.results import Backtest
from metarank_flows.caller import RefreshSummary

MAX_ROWS = 500
METHODS = {
    "fused": "Scores and history together, as recommendations are",
    "static": "History alone: one order for every dataset",
    "metarank": "One chosen metric, as in the MetaRank paper",
}
# A word, with punctuation that means nothing to Markdown or to a browser.
_PLAIN = re.compile(r"(?!.*www\.)[(']?[^\W_](?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[,;.()%'-])*:?", re.IGNORECASE)


def publish_ranking(result: Recommendation, location: str) -> None:
    header, rows = wording.table(result)
    publish(
        artifact_key("ranking", result.dataset),
        f"Ranking for {result.dataset}",
        f"### {text(wording.headline(result))}",
        " ".join(map(text, wording.summary(result))),
        bullets(wording.cautions(result)),
        table([heading.removeprefix(">") for heading in header], rows),
        text(wording.legend(result)),
        f"From snapshot {result.snapshot}. Stored as {text(location)}.",
    )


def publish_receipt(receipt: Receipt) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in receipt.sizes.items())
    publish(
        artifact_key("upload", receipt.arrival),
        f"What was read from {receipt.arrival}",
        f"Registered as **{text(receipt.dataset)}**. Pictures: {text(sizes)}.",
        bullets(receipt.warnings),
        f"[Its ranking](/artifacts/key/{artifact_key('ranking', receipt.dataset)}) follows in a few minutes.",
    )


def publish_problem(store: Store, job: Job, error: InputError) -> None:
    remedy = "Upload or register a corrected version. If the cause lay elsewhere, retry this run."
    stored = f"Stored as {text(store.url_of(job.problem_path))}."
    publish(artifact_key("problem", job.name), f"Problem with {job.name}", text(error), remedy, stored)


def publish_open_problems(key: str, url: str, problems: Sequence[Problem]) -> None:
    """Unless the UI shows these very problems already."""
    rows = sorted((problem.name, problem.reason) for problem in problems)
    page = table(["Upload or dataset", "Problem"], rows) if rows else "No upload or dataset has a problem."
    with get_client(sync_client=True) as client:
        wanted = ArtifactFilter.model_validate({"key": {"any_": [key]}})
        shown = client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1)
    if [artifact.data for artifact in shown] != [page]:
        publish(key, f"Open problems in {url}: {len(rows) or 'none'}", page)


def publish_refresh(url: str, summary: RefreshSummary, computed: Sequence[Work]) -> None:
    rows = [
        (
            work.dataset.name,
            work.model.name,
            ", ".join("fine-tuning" if kind == "accuracy" else kind for kind in work.paths),
        )
        for work in computed
        if work.model
    ]
    publish(
        "summary",
        f"Refresh of {url}",
        text(summary) + (f" Snapshot {summary.snapshot} is current." if summary.snapshot else ""),
        bullets(summary.notes),
        table(["Dataset", "Model", "Computed"], sorted(rows)) if rows else "",
    )


def publish_failures(failures: Sequence[Failure]) -> None:
    rows = [(failure.dataset, failure.model or "(its description)", failure.reason) for failure in failures]
    publish(
        "failures",
        "What failed",
        "A later refresh tries these again. The logs of their task runs have the tracebacks.",
        table(["Dataset", "Model", "Cause"], rows),
    )


def publish_utilities(store: Store, snapshot: Snapshot, objective: Objective) -> None:
    title = f"Utilities in snapshot {snapshot.number}"
    rows = utilities(Knowledge.of(store, snapshot, starter=False).history(objective))
    if rows.empty:
        publish("utilities", title, "None yet: a utility needs two models with different results on one dataset.")
        return
    largest = rows[rows["sample"] == rows.groupby("dataset")["sample"].transform("max")]
    wide = largest.pivot(index="dataset", columns="metric", values="utility")
    wide = wide.rename(index=lambda key: snapshot.catalogue.datasets[key].name).sort_index()
    publish(
        "utilities",
        title,
        "How well each metric ordered the models (weighted Kendall tau), on each dataset's largest sample.",
        table(["Dataset", *wide.columns], wide.itertuples(name=None)),
    )


def publish_backtest(snapshot: Snapshot, backtest: Backtest | str) -> None:
    """A string says why there is none."""
    title = f"Back-test of snapshot {snapshot.number}"
    if isinstance(backtest, str):
        publish("backtest", title, text(backtest))
        return
    rows = [(words, each.regret, each.tau) for name, words in METHODS.items() if (each := backtest.methods.get(name))]
    publish(
        "backtest",
        title,
        f"Each of {len({each.family for each in backtest.datasets}):,} datasets was hidden in turn, and its models "
        "were ranked from the history of the others.",
        table(["Ranked by", "Points lost", "Agreement"], rows),
        bullets(
            [
                "Points lost: how far the top model fell short of the best one, on average. Lower is better.",
                "Agreement: weighted Kendall tau with the true order, from 0 (chance) to 1 (the same order).",
            ]
        ),
        "`metarank backtest` compares every method, with standard errors.",
    )


def text(value: object) -> str:
    """Anything but a plain word becomes code, the one place where a renderer makes no links."""
    words = "".join(each if each.isprintable() else " " for each in str(value)).split()
    # A bar would end a table's cell even within code.
    return " ".join(word if _PLAIN.fullmatch(word) else "&#124;".join(map(_code, word.split("|"))) for word in words)


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 2) -> str:
    """Every cell is escaped here. Fractions are rounded, and None and NaN are left blank."""
    listed = list(rows)
    cells = [[_cell(value, digits) for value in row] for row in [header, *listed[:MAX_ROWS]]]
    lines = [f"| {' | '.join(row)} |" for row in [cells[0], ["---"] * len(header), *cells[1:]]]
    rest = f"\n\nAnd {len(listed) - MAX_ROWS:,} more." if len(listed) > MAX_ROWS else ""
    return "\n".join(lines) + rest


def artifact_key(*names: str) -> str:
    """Lower-case letters, digits and dashes. Names that differ only in other characters get different keys."""
    joined = "-".join(names)
    key = re.sub(r"[^a-z0-9]+", "-", joined.lower())[:80].strip("-")
    return key if key and key == joined else f"{key}-{content_key(names)[:6]}".lstrip("-")


def publish(key: str, title: str, *blocks: str) -> None:
    """An artifact of the current run. `title` is escaped here; `blocks` are Markdown already."""
    create_markdown_artifact("\n\n".join(filter(None, blocks)), key=key, description=text(title))


def _code(words: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", words)), default=0))
    return words and f"{fence} {words} {fence}"


def _cell(value: object, digits: int) -> str:
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, Real):
        return "" if math.isnan(value) else f"{value:.{digits}f}"
    return "" if value is None else text(value)
