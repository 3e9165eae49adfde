"""The paper's equations as slow loops over plain lists, to check the vectorised ones against."""

import math
import statistics
from itertools import combinations

import numpy as np


def sign(value):
    return 0 if math.isnan(value) else int(value > 0) - int(value < 0)


def weighted_tau(scores, accuracies):
    def one_way(first, second):
        order = sorted(range(len(first)), key=lambda i: (-first[i], -second[i]))
        above = left = right = 0
        for i, j in combinations(range(len(first)), 2):
            weight = 1 / (order.index(i) + 1) + 1 / (order.index(j) + 1)
            above += weight * sign(first[i] - first[j]) * sign(second[i] - second[j])
            left += weight * sign(first[i] - first[j]) ** 2
            right += weight * sign(second[i] - second[j]) ** 2
        return above / math.sqrt(left * right)

    return (one_way(scores, accuracies) + one_way(accuracies, scores)) / 2


def dot(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


def unit(vector):
    return [value / max(math.sqrt(dot(vector, vector)), 1e-12) for value in vector]


def direction(vector, training):
    columns = list(zip(*training, strict=True))
    pairs = zip(vector, columns, strict=True)
    return unit([(value - statistics.mean(column)) / statistics.pstdev(column) for value, column in pairs])


def median_distance(vectors):
    distances = [1 - dot(first, second) for first, second in combinations(vectors, 2)]
    return statistics.median(distance for distance in distances if distance > 1e-12)


def kernel(first, second, width):
    return math.exp(-(1 - dot(first, second)) / width)


def signs(scores):
    return [sign(scores[i] - scores[j]) for i, j in combinations(range(len(scores)), 2)]


def metarank(meta, scores, accuracies, target_meta, target_scores, budget):
    """`scores` is {(dataset, metric): vector}. Returns Eq. 3's weights and utilities, and Eq. 8's terms."""
    utility = {}
    for (dataset, metric), vector in scores.items():
        known = [i for i, score in enumerate(vector) if not math.isnan(score)]
        utility[dataset, metric] = weighted_tau([vector[i] for i in known], [accuracies[dataset][i] for i in known])
    c = {dataset: direction(vector, meta.values()) for dataset, vector in meta.items()}
    c_target, h_c = direction(target_meta, meta.values()), median_distance(c.values())
    k_c = {dataset: kernel(c_target, c[dataset], h_c) for dataset in c}
    beta = {dataset: k_c[dataset] / sum(k_c.values()) for dataset in c}
    retrieved = {}
    for metric in target_scores:
        having = [dataset for dataset in c if (dataset, metric) in utility]
        retrieved[metric] = sum(beta[d] * utility[d, metric] for d in having) / sum(beta[d] for d in having)

    phi = {row: unit(signs(vector)) for row, vector in scores.items()}
    h_pi = median_distance(phi.values())
    gram = [[kernel(c[a[0]], c[b[0]], h_c) * kernel(phi[a], phi[b], h_pi) for b in phi] for a in phi]
    alpha = np.linalg.inv(np.array(gram) + np.eye(len(phi)) / len(c)) @ [utility[row] for row in phi]
    terms = {
        metric: {
            row: coefficient * k_c[row[0]] * kernel(unit(signs(target_scores[metric])), phi[row], h_pi)
            for row, coefficient in zip(phi, alpha, strict=True)
        }
        for metric in sorted(retrieved, key=retrieved.get, reverse=True)[:budget]
    }
    return beta, retrieved, terms
