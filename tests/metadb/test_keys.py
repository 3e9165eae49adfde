"""Where a key changes, every user repeats that work; where a field is taken for damage, they lose data."""

import json

import pytest

from metarank_core.errors import InputError
from metarank_core.jobs.history import curate
from metarank_core.keys import content_key, named_key
from metarank_core.metadb import keys
from metarank_core.metadb.checksummed import read_record, write_record
from metarank_core.metadb.commits import gather, gathered_results
from metarank_core.metadb.records import Accuracy, Description, Failure, Imported, ImportedAccuracy, Provenance, Scores
from metarank_core.metadb.register import register
from metarank_core.metadb.snapshots import DatasetEntry, commit, current_snapshot
from metarank_core.recipe import Recipe, Training
from metarank_core.zoo.spec import ModelSpec, Preprocessing

GOLDEN = [
    # These three are what the first release made.
    "results/d/3a6c483787963851df7515eeff526969/accuracy-f8b51c403b27ad2d3294e544028040a7.json",
    "results/d/3a6c483787963851df7515eeff526969/accuracy-b9154873290045c66fd902946634a634.json",
    "results/d/imported-2ad58285b17143fadfe1ee3eb91775c2.json",
    "results/d/3a6c483787963851df7515eeff526969/scores-bf4803eb36a3d94099e5facc97ea94ad.json",
    "results/d/description-2.json",
]
KEYED = (Recipe, Training, Preprocessing, ModelSpec, Imported, ImportedAccuracy)


def results(classes=KEYED):
    recipe, training, preprocessing, spec, imported, row = classes
    pixels = preprocessing(size=224, crop=0.875, interpolation="bicubic", mean=(0.5,) * 3, std=(0.25,) * 3)
    model = spec(name="net", identity="net.tag", source="net.tag", learning_rates=(1e-4, 1e-3), preprocessing=pixels)
    outcome = {"accuracy": 90, "learning_rate": 1e-3, "validation": {}, "test_size": 10, "seconds": 1}
    made = Provenance(program="a test")
    accuracies = {
        keys.accuracy_path("d", model, each, "auto"): Accuracy(
            dataset="d", model=model, training=each, provenance=made, **outcome
        )
        for each in (
            training.of("default", recipe(), "accuracy", 1000),
            training.of("quick", recipe(steps=6, flip=True), "macro_f1", 1000, 3),
        )
    }
    rows = (row(model="net", recipe="imported", objective="accuracy", accuracy=90.5),)
    past = imported(dataset="d", accuracies=rows, scores={"net": {"logme": 1.5}}, meta_features={"classes": 3})
    return accuracies | {
        keys.imported_path(past): past,
        keys.scores_path("d", model, {"logme": 1}, "auto"): Scores(
            dataset="d", model=model, by_sample={64: {"logme": 1}}
        ),
        keys.description_path("d"): Description(
            dataset="d", signature="s", fingerprints=(), blocks=(), meta_features={}
        ),
    }


def with_a_field(kind):
    """The class as a later version might define it, with any records in it serialised as they then are."""
    nested = {
        name: with_a_field(field.annotation) for name, field in kind.model_fields.items() if field.annotation in KEYED
    }
    return LATER.setdefault(
        kind,
        type(kind.__name__, (kind,), {"__annotations__": {"added": int, **nested}, "added": 7, "__module__": __name__}),
    )


LATER = {}


def test_the_keys_are_the_golden_ones():
    assert list(results()) == GOLDEN
    assert Training.of("quick", Recipe(steps=6, flip=True), "macro_f1", 1000, 3).label == "quick@3fc9ea, 3 steps"


def test_a_field_with_a_default_changes_no_key():
    assert list(results([with_a_field(kind) for kind in KEYED])) == GOLDEN
    assert named_key(sample="s", added=None) == named_key(sample="s")


def test_every_value_that_is_chosen_changes_the_key():
    model = results()[GOLDEN[0]].model
    changes = {"batch_size": 8, "learning_rates": (0.1,), "head_rate": 1, "weight_decay": 0, "warm_up": 0, "seed": 1}
    recipes = [Recipe(), with_a_field(Recipe)(added=8), *(Recipe(**{name: value}) for name, value in changes.items())]
    trainings = [Training.of("default", recipe, "accuracy", 1000) for recipe in recipes]
    trainings.append(Training.of("default", Recipe(), "accuracy", 1000, view="crop"))
    assert trainings[0].label == "default"
    assert len({each.label for each in trainings}) == len(trainings)
    assert len({keys.accuracy_path("d", model, each, "auto") for each in trainings}) == len(trainings)
    assert keys.scores_path("d", model, {"logme": 1}, "auto", "crop") not in GOLDEN


def rewrite(store, path, change):
    """As a later version would have written the object."""
    record = json.loads(store.read(path))["record"]
    change(record)
    store.write(path, json.dumps({"checksum": content_key(record), "record": record}).encode())


def records_in(record):
    """The record and those nested in it."""
    yield record
    for name in ("model", "preprocessing", "training", "recipe", "provenance", "catalogue"):
        if isinstance(record.get(name), dict):
            yield from records_in(record[name])
    yield from (*record.get("accuracies", ()), *record.get("datasets", {}).values())


def add_a_field(record):
    for each in records_in(record):
        each["added"] = 7


@pytest.fixture
def head(store):
    entry = DatasetEntry(key="d", name="pets", active=True)
    return keys.snapshot_paths(commit(store, lambda current: current.changed("register", datasets={"d": entry})).number)


def test_a_field_in_every_stored_record_loses_no_data(store, head):
    failure = keys.failure_path("d", None)
    for path, record in (results() | {failure: Failure(dataset="pets", model=None, reason="why")}).items():
        write_record(store, path, record)
        rewrite(store, path, add_a_field)
    for path in head:
        rewrite(store, path, add_a_field)
    gather(store)
    latest = curate.pin(store, 1)
    assert gathered_results(store, latest) == set(GOLDEN)
    assert read_record(store, failure, Failure).reason == "why"
    passed_on = json.loads(store.read(keys.snapshot_paths(latest.number)[0]))["record"]
    assert [each["added"] for each in records_in(passed_on)] == [7] * 3


def test_registering_keeps_the_datasets_of_a_snapshot_with_an_unknown_field(store, head, shapes):
    for path in head:
        rewrite(store, path, add_a_field)
    register(store, shapes)
    assert current_snapshot(store).catalogue.names() == ["pets", "shapes"]


@pytest.mark.parametrize("change", [{"format": 3}, {"catalogue": {"datasets": ["in", "a", "list"]}}])
def test_nothing_is_committed_over_a_snapshot_that_cannot_be_understood(store, head, shapes, change):
    for path in head:
        rewrite(store, path, lambda record: record.update(change))
    with pytest.raises(InputError, match="Upgrade"):
        register(store, shapes)
    assert store.list(keys.SNAPSHOTS).keys() == set(head)
