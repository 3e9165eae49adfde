import pytest

from metarank_core.datasets import copies, open_dataset
from metarank_core.datasets.health import inspect_dataset
from metarank_core.datasets.packs import write_packs
from metarank_core.datasets.sampling import Sampler
from metarank_core.datasets.splitting import training_splits
from metarank_core.errors import InputError
from metarank_core.jobs.recommend.demo import demo_dataset
from tests.datasets.builders import encoded, folders, in_memory, jpeg, scene


def test_a_clean_dataset_has_no_findings():
    calls = []
    dataset = in_memory(folders({"train/a": 5, "train/b": 5, "test/a": 1, "test/b": 1}))
    found = inspect_dataset(dataset, lambda done, total: calls.append((done, total)))
    assert found.splits == {"train": {"a": 5, "b": 5}, "test": {"a": 1, "b": 1}}
    assert found.read == 12
    assert found.warnings == found.skipped == found.duplicates == found.leaks == found.conflicts == []
    assert calls == [(done, 12) for done in range(1, 13)]


@pytest.mark.parametrize("exhaustive_up_to", [4096, 8])
def test_every_finding(monkeypatch, exhaustive_up_to):
    monkeypatch.setattr(copies, "_EXHAUSTIVE_UP_TO", exhaustive_up_to)
    files = folders({"train/a": 20, "train/b": 2, "train/c": 1}) | {
        "train/a/again.jpg": encoded(scene(0), quality=70),
        "test/a/leak.jpg": encoded(scene(9).rotate(90), "PNG"),
        "train/b/conflict.jpg": jpeg(2),
        "train/d/empty.jpg": b"",
    }
    found = inspect_dataset(in_memory(files))
    assert found.classes == ["a", "b", "c"]
    assert found.splits["train"] == {"a": 21, "b": 3, "c": 1}
    assert found.skipped == [("train/d/empty.jpg", "an empty file")]
    assert found.leaks == [("test/a/leak.jpg", "train/a/9.jpg")]
    assert found.conflicts == [("train/a/2.jpg", "train/b/conflict.jpg")]
    assert found.duplicates == [("train/a/0.jpg", "train/a/again.jpg"), *found.conflicts]
    assert "leak" in found.warnings[0]
    for words in ("imbalanced", "fewer than 5", "'c'", "'d'", "unreadable", "duplicates", "leak", "conflicting"):
        assert words in " ".join(found.warnings)


def test_leaks_between_samples_come_first_and_nothing_is_claimed_of_the_rest():
    files = folders({"train/a": 6, "train/b": 6, "train/lone": 1}) | folders({"test/a": 4, "test/b": 4}, 50)
    dataset = in_memory(files | {"test/a/leak.jpg": encoded(scene(0), quality=70)})
    train = Sampler(dataset)
    sample = train.take(12)
    assert (train.findings().leaks, train.findings().read) == ([], 12)
    for test in (Sampler(dataset, "test", avoid=sample), Sampler(dataset, "test")):
        test.take(9)
        found = train.findings(test)
        assert (found.leaks, found.read) == ([("test/a/leak.jpg", "train/a/0.jpg")], 21)
        assert found.warnings[0].startswith("Found 2 images among the 21 that were read with a copy in another split")


def sampled_sizes(dataset, folder):
    samplers = [Sampler(dataset, split) for split in dataset.splits]
    for sampler in samplers:
        sampler.take(100)
    return {split: sum(counts.values()) for split, counts in Sampler.findings(*samplers).splits.items()}


@pytest.mark.parametrize(
    "sizes",
    [
        sampled_sizes,
        lambda dataset, folder: {split: sum(each.values()) for split, each in inspect_dataset(dataset).splits.items()},
        lambda dataset, folder: {
            split: sum(each.counts.values()) for split, each in write_packs(dataset, folder).items()
        },
        lambda dataset, folder: training_splits(dataset).sizes,
    ],
    ids=["sample", "inspect", "pack", "fine-tune"],
)
def test_every_reader_has_the_same_counts_and_the_same_rule_for_unreadable_files(sizes, tmp_path):
    files = folders({"train/a": 17, "train/b": 17, "test/a": 2, "test/b": 2}) | {"test/a/x": b"", "test/b/x": b""}
    assert sizes(in_memory(files), tmp_path) == {"train": 34, "test": 4}
    with pytest.raises(InputError, match="unreadable: at least 14 of 54"):
        sizes(in_memory(files | {f"train/a/x{i}": b"" for i in range(14)}), tmp_path)


def test_a_count_is_that_of_the_images_that_it_lists(opened):
    files = {f"{label}/{seed}-{copy}.jpg": jpeg(seed) for label in "ab" for seed in range(3) for copy in range(2)}
    (warning,) = (each for each in inspect_dataset(opened(files)).warnings if "conflicting" in each)
    assert warning.startswith("Found 12 images") and warning.endswith("and 9 more.")


def test_the_demo_is_clean():
    with open_dataset(demo_dataset()) as dataset:
        assert inspect_dataset(dataset).warnings == []
        sampler = Sampler(dataset)
        assert len(sampler.take(1024)) == 400
        assert sampler.findings().warnings == []
