"""Every path in a store, and the keys that they are made of.

A key names its fields, so a field that is added with a default changes none. tests/metadb/test_keys.py holds golden
keys: where one changes, every user repeats that work.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from metarank_core.datasets.own_files import STORE_MARKER
from metarank_core.files import slug
from metarank_core.keys import content_key, keyed_fields, named_key

if TYPE_CHECKING:
    from metarank_core.metadb.records import Imported, StoredTrial
    from metarank_core.recipe import Training
    from metarank_core.zoo.spec import ModelSpec

FORMAT_PATH = STORE_MARKER
SNAPSHOTS = "snapshots"
TABLES = "tables"
RESULTS = "results"
FAILURES = "failures"
PICTURES = "pictures"
WEIGHTS = "weights"

SELECTORS = "selectors"
FEATURES = "cache/features"
SCORES = "cache/scores"
ANSWERS = "cache/answers"
CHECKPOINTS = "cache/checkpoints"
CACHES = (SELECTORS, FEATURES, SCORES, ANSWERS, CHECKPOINTS)

INBOX = "inbox"
ARRIVALS = "arrivals"
RECOMMENDATIONS = "recommendations"
PROBLEMS = "problems"
ATTEMPTS = "attempts"

# Raise one of these when its results change meaning; they are then computed again.
DESCRIPTION_VERSION = 2
FEATURES_VERSION = 2
FINETUNE_VERSION = 1
SCORES_VERSION = 3


def snapshot_paths(number: int) -> tuple[str, str]:
    """The snapshot and its spare copy."""
    return f"{SNAPSHOTS}/{number:08d}.json", f"{SNAPSHOTS}/{number:08d}.spare.json"


def table_path(name: str, digest: str) -> str:
    return f"{TABLES}/{name}-{digest}.parquet"


def dataset_key(splits: Mapping[str, str]) -> str:
    """From the key of each split's pictures."""
    return content_key(splits)


def imported_key(name: str) -> str:
    """For a dataset that is known only by its name."""
    return content_key("imported", name)


def pack_path(split_key: str) -> str:
    return f"{PICTURES}/{split_key}.pack"


def weights_path(model: ModelSpec) -> str:
    return f"{WEIGHTS}/{model.weights}"


def description_path(dataset: str) -> str:
    return f"{RESULTS}/{dataset}/description-{DESCRIPTION_VERSION}.json"


def scores_path(dataset: str, model: ModelSpec, metrics: Mapping[str, int], precision: str, view: str = "auto") -> str:
    """`metrics` holds each metric's version."""
    key = named_key(metrics=metrics, precision=precision, view=view, version=SCORES_VERSION)
    return f"{RESULTS}/{dataset}/{model.key}/scores-{key}.json"


def accuracy_path(dataset: str, model: ModelSpec, training: Training, precision: str) -> str:
    key = content_key(training.key_fields(), model.learning_rates, precision, FINETUNE_VERSION)
    kind = "trial" if training.recipe.head == "fitted" else "accuracy"
    return f"{RESULTS}/{dataset}/{model.key}/{kind}-{key}.json"


def planned_trial_path(record: StoredTrial) -> str:
    """For a trial that a clock has shaped, and which is therefore known by its result."""
    return f"{RESULTS}/{record.dataset}/{record.model.key}/trial-{content_key(record.trial.model_dump())}.json"


def imported_path(record: Imported) -> str:
    fields = keyed_fields(record, "kind", "dataset", "scores", "meta_features")
    fields["accuracies"] = [keyed_fields(row, "model", "recipe", "objective", "accuracy") for row in record.accuracies]
    return f"{RESULTS}/{record.dataset}/imported-{content_key(fields)}.json"


def repeat_path(path: str, mark: str) -> str:
    """Where a result goes that was computed again, since a stored one never changes."""
    return f"{path.removesuffix('.json')}.{mark}.json"


def first_path(path: str) -> str:
    """The path that a result and its repeats stand for."""
    return f"{path.partition('.')[0]}.json"


def failure_path(dataset: str, model: ModelSpec | None) -> str:
    return f"{FAILURES}/{dataset}/{model.key if model else 'description'}.json"


def dataset_of(path: str) -> str:
    """The key of the dataset that a result or a failure belongs to."""
    return path.split("/")[1]


def pair_and_kind(path: str) -> tuple[str, str]:
    """What the results of one (dataset, model) pair share, and which kind of result this is."""
    pair, _, name = path.rpartition("/")
    return pair, name.partition("-")[0]


def block_key(digests: Sequence[str], arithmetic: str, **others: object) -> str:
    """For pictures that go through a network together. `others` is whatever else decides their pixels."""
    return named_key(digests=digests, arithmetic=arithmetic, version=FEATURES_VERSION, **others)


def features_path(model: ModelSpec, block: str) -> str:
    return f"{FEATURES}/{model.key}/{block}.safetensors"


def sample_scores_path(model: ModelSpec, **fields: object) -> str:
    return f"{SCORES}/{model.key}/{named_key(version=FEATURES_VERSION, **fields)}.json"


def answer_path(**fields: object) -> str:
    return f"{ANSWERS}/{named_key(**fields)}.json"


def checkpoint_path(result_path: str) -> str:
    """Where a long fine-tuning keeps its progress until its result exists."""
    return f"{CHECKPOINTS}/{content_key(result_path)}.safetensors"


def selector_path(key: str) -> str:
    return f"{SELECTORS}/{key}.safetensors"


def is_cache(path: str) -> bool:
    """Whether the object only saves time."""
    return path.startswith(CACHES)


def inbox_path(name: str) -> str:
    return f"{INBOX}/{name}"


def job_path(folder: str, name: str, key: str) -> str:
    """A file for people to read, in ARRIVALS, RECOMMENDATIONS or PROBLEMS."""
    return f"{folder}/{slug(name)}-{key}.json"


def attempt_path(key: str, number: int) -> str:
    return f"{ATTEMPTS}/{key}-{number}"
