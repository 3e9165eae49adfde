"""The sentences and the table of a recommendation, for the terminal, the report, notebooks and the Prefect UI."""

from typing import TYPE_CHECKING

from metarank_core.errors import listed

if TYPE_CHECKING:
    from metarank_core.ranking.request import Limits
    from metarank_core.ranking.result import Findings, Health, RankedModel, Verification

OBJECTIVES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "macro_f1": "macro F1"}
VIEWS = {"whole": "the whole of each picture", "crop": "the central square of each picture"}
# Points below which fine-tuning, or twice the pictures, is not worth the trouble.
WORTHWHILE = 1.5


def headline(result: Findings) -> str:
    if result.verification and result.verification.winner:
        how = " without fine-tuning" if result.verification.frozen else ", which won the fine-tuning"
        return f"Use {result.verification.winner}{how}"
    if not result.beats_guessing:
        return "No model beats guessing; check the labels"
    return "The models tie" if result.tied else f"Use {result.best.name}"


def summary(result: Findings) -> list[str]:
    """What to expect, and what to do about it."""
    sentences: list[str | None] = [_expectation(result), _frozen(result)]
    if result.beats_guessing:
        sentences += [_trained(result), _more_pictures(result), _cost_of_limits(result), _rivals(result)]
    return [sentence for sentence in sentences if sentence]


def cautions(result: Findings) -> list[str]:
    """What is wrong with the data, or was with the run."""
    frozen, found = result.frozen, [*result.health.warnings]
    if frozen.held_out_differs:
        found.append(
            f"The {frozen.judged_on} pictures score {frozen.accuracy:.0f}%, but training pictures that were left out "
            f"score {frozen.left_out_accuracy:.0f}%. Either the two differ in source or labelling, or training "
            "pictures resemble one another more than new ones will, as several of one object or patient do."
        )
    if suspects := [each.path for each in result.mislabelled]:
        found.append(f"Some pictures may be mislabelled, such as {listed(suspects[:2])}.")
    found += [f"{failure.name} failed: {failure.reason}" for failure in result.failed]
    return [
        *found,
        *filter(None, [result.unfamiliar]),
        *result.notes,
        *(result.verification.notes if result.verification else ()),
    ]


def table(result: Findings) -> tuple[list[str], list[list[str]]]:
    """The header and a row for each model, those over the limits last. A heading that starts with > is numeric."""
    models = [*result.models, *result.over_limits]
    columns = 6 if any(model.latency_ms for model in models) else 5
    header = ["model", f">expected {OBJECTIVES[result.objective]}", ">likely range", ">chance to win", ">size", ">ms"]
    return header[:columns], [cells(model)[:columns] for model in models]


def cells(model: RankedModel) -> list[str]:
    return [
        model.name + (" *" if model.on_front else "") + ("" if model.pictures else " (not run)"),
        f"{model.expected_accuracy:.1f}%",
        "measured" if model.measured else f"{model.low:.0f} to {model.high:.0f}",
        "ruled out" if model.over_limit else f"{model.chance_best:.0%}",
        millions(model.parameters),
        f"{model.latency_ms:.1f}" if model.latency_ms else "-",
    ]


def verification_table(verification: Verification) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            run.name,
            "-" if run.accuracy is None else f"{run.accuracy:.1f}%",
            str(run.steps),
            run.reason or ("winner" if run.name == verification.winner and not verification.frozen else run.status),
        ]
        for run in verification.runs
    ]
    return ["fine-tuned", f">test {OBJECTIVES[verification.objective]}", ">steps", "outcome"], rows


def legend(result: Findings) -> str:
    models = [*result.models, *result.over_limits]
    parts = [
        f"After fine-tuning with the recipe '{result.recipe}'.",
        result.method != "fused" and f"The order is by {result.method}.",
        result.view and f"The models saw {VIEWS[result.view]}, on {result.device}.",
        any(model.on_front for model in models) and "* No cheaper model is expected to do as well.",
        not all(model.pictures for model in models) and "Models that were unlikely to matter were not run.",
    ]
    return " ".join(part for part in parts if part)


def size_of(health: Health) -> str:
    return f"{len(health.classes):,} classes, {sum(health.splits['train'].values()):,} training pictures"


def millions(parameters: float | None) -> str:
    return f"{parameters / 1e6:.1f}M" if parameters else "-"


def named_limits(limits: Limits) -> str:
    parts = [
        limits.max_parameters and f"at most {limits.max_parameters / 1e6:g}M parameters",
        limits.max_latency_ms and f"at most {limits.max_latency_ms:g} ms a picture",
        limits.licences and f"licence {' or '.join(limits.licences)}",
    ]
    return ", ".join(part for part in parts if part)


def percent(value: float) -> str:
    return f"{value:.1f}%" if 98.5 < value < 100 or value < 1.5 else f"{value:.0f}%"


def _expectation(result: Findings) -> str:
    best, guessing = result.best, f"Guessing scores {percent(result.baseline)}."
    if not (result.beats_guessing or best.measured):
        return f"{guessing} Nothing that the models see tells the classes apart, so fine-tuning is unlikely to help."
    figure = percent(best.expected_accuracy)
    plain = result.objective == "accuracy"
    if best.measured:
        return f"Fine-tuned on these pictures, it reached {figure} {OBJECTIVES[result.objective]}. {guessing}"
    claim = (
        f"get about {figure} of new pictures right" if plain else f"reach about {figure} {OBJECTIVES[result.objective]}"
    )
    return f"Once fine-tuned, it should {claim} (probably {percent(best.low)} to {percent(best.high)}). {guessing}"


def _frozen(result: Findings) -> str:
    frozen = result.frozen
    pictures = (
        "training pictures that it had not seen" if frozen.judged_on == "train" else f"{frozen.judged_on} pictures"
    )
    name = "it" if frozen.model == result.best.name and result.beats_guessing else frozen.model
    measured = f"Without fine-tuning, {name} scored {percent(frozen.accuracy)} on {frozen.judged_pictures:,} {pictures}"
    if not result.beats_guessing or result.unfamiliar:
        return f"{measured}."
    gain = result.fine_tuning_gain
    verdict = f"should add about {gain:.0f} points" if gain >= WORTHWHILE else "is unlikely to add much"
    return f"{measured}. The figures build on that: fine-tuning {verdict}."


def _trained(result: Findings) -> str | None:
    if not (trained := result.trained):
        return None
    time = f"{trained.budget / 60:g} minutes" if trained.budget >= 120 else f"{trained.budget:g} seconds"
    other = "" if trained.model == result.best.name else f", most likely with {trained.model}"
    return (
        f"In {time} on this machine, `train` should reach about {percent(trained.expected)} "
        f"(probably {percent(trained.low)} to {percent(trained.high)}){other}."
    )


def _more_pictures(result: Findings) -> str | None:
    curve = sorted(result.frozen.learning_curve.items())
    if len(curve) < 2:
        return None
    (fewer, before), (more, after) = curve[-2:]
    change = f"going from {fewer:,} to {more:,} took it from {percent(before)} to {percent(after)}"
    helps = min(after - before, 100 - after) >= WORTHWHILE
    if helps and more < sum(result.health.splits["train"].values()) / 2:
        return f"It was measured with only a part of your pictures, and more help: {change}."
    if helps:
        return f"More labelled pictures would help: on left-out training pictures, {change}."
    return "More labelled pictures of the same kind would add little."


def _cost_of_limits(result: Findings) -> str | None:
    if not result.over_limits:
        return None
    limit, best = named_limits(result.limits), max(result.over_limits, key=lambda model: model.expected_accuracy)
    if not result.given_up:
        return f"Your limit ({limit}) costs nothing: no model beyond it is expected to do better."
    return f"Your limit ({limit}) costs {result.given_up:.1f} points against {best.name}, which has {best.over_limit}."


def _rivals(result: Findings) -> str | None:
    others = [name for name in result.shortlist if name != result.best.name]
    return f"{listed(others, 2)} could turn out as good." if others and not result.tied else None
