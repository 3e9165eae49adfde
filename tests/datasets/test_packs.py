import pytest

from metarank_core.datasets.packs import DamagedPack, open_packs, split_key, write_pack
from metarank_core.datasets.sampling import Sampler
from metarank_core.datasets.splitting import training_splits
from metarank_core.errors import InputError
from tests.datasets.builders import folders, in_memory, jpeg

FILES = folders({"train/<script>": 20, "train/..": 17, "train/=1+1": 12})


def test_a_pack_gives_the_samples_and_splits_of_its_source(tmp_path):
    reads = []
    source = in_memory(FILES | {f"train/=1+1/empty{i}.jpg": b"" for i in range(5)}, reads)
    summary = write_pack(source, "train", tmp_path / "pack")
    assert len(reads) == len(set(reads)) == 54
    assert summary.counts == {"..": 17, "<script>": 20, "=1+1": 12}
    assert [path.name for path in tmp_path.iterdir()] == ["pack"]
    with open_packs({"train": tmp_path / "pack"}, "../x") as pack:
        assert pack.skipped == summary.skipped
        assert split_key(pack, "train") == split_key(source, "train") == summary.key
        assert Sampler(pack).take(32).key == Sampler(source).take(32).key
        assert [each.path for each in training_splits(pack).test] == [
            each.path for each in training_splits(source).test
        ]


def test_the_key_follows_pictures_and_labels_only():
    def key(files):
        return split_key(in_memory(files), "train")

    assert key({path.replace(".jpg", "x.jpeg"): data for path, data in reversed(FILES.items())}) == key(FILES)
    assert key({path.replace("=1+1", "2"): data for path, data in FILES.items()}) != key(FILES)
    assert key(FILES | {"train/../0.jpg": jpeg(999)}) != key(FILES)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[1:],
        lambda data: data[:500] + bytes(9) + data[509:],
        lambda data: data.replace(b"=1+1", b"=1+2"),
    ],
    ids=["empty", "end", "start", "picture", "index"],
)
def test_damage_is_noticed(tmp_path, damage):
    write_pack(in_memory(FILES), "train", file := tmp_path / "pack")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DamagedPack), open_packs({"train": file}, "pets") as pack:
        Sampler(pack).take(64)


def test_a_refused_split_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match="unreadable"):
        write_pack(in_memory(dict.fromkeys(FILES, b"")), "train", tmp_path / "pack")
    assert list(tmp_path.iterdir()) == []
