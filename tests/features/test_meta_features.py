import numpy as np
import pytest

from metarank_core.datasets import open_dataset
from metarank_core.features import meta
from metarank_core.features.outputs import Outputs
from metarank_core.features.pool import ExtractorPool
from metarank_core.ranking.scoring import Scorer
from tests.support import write_shapes


def test_sizes_and_balance():
    assert meta.size_features([10, 10, 10], 0.5) == pytest.approx({"train_size": 15, "classes": 3, "balance": 1})
    assert meta.size_features([30, 10])["balance"] == pytest.approx(0.811278)


def test_geometry_is_the_share_of_variance_between_classes_and_the_participation_ratio():
    features = np.array([[-2, -1], [-2, 1], [2, -1], [2, 1]], dtype=np.float32)
    geometry = meta.geometry_features(Outputs(features), ["a", "a", "b", "b"])
    assert geometry["encoder_separation"] == pytest.approx(4 / 5)
    assert geometry["encoder_dimension"] == pytest.approx(25 / 17)


def test_task2vec_puts_a_task_nearer_to_its_like_than_to_another(tmp_path, store):
    def embedding(folder):
        with open_dataset(folder) as dataset:
            features = Scorer(store, dataset, ExtractorPool("auto")).task_embedding()
        values = np.array([value for name, value in features.items() if name.startswith("task2vec:")])
        return values - values.mean()

    first, like = (embedding(write_shapes(tmp_path / str(seed), seed=seed, test=0)) for seed in (1, 2))
    other = embedding(write_shapes(tmp_path / "other", classes=("disc", "square"), test=0))
    assert first.shape == (288,)
    assert np.linalg.norm(first - like) < np.linalg.norm(first - other)
