"""Small seeded inputs for the tests of the metrics."""

import numpy as np


def clusters(sizes=(20, 14, 9, 17), width=24, separation=1.0, seed=0):
    """Features, labels and logits of Gaussian classes. Only the separation makes them informative."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)

    def draw(columns):
        centres = separation * random.normal(size=(len(sizes), columns))
        return centres[labels] + random.normal(size=(len(labels), columns))

    return draw(width), labels, draw(7)
