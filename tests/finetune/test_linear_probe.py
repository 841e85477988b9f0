import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune.linear_probe import LinearProbe
from keras_tricks.finetune.logistic_regression import LogisticRegressionSolver
from keras_tricks.metrics.scores import compute_accuracy

pytestmark = pytest.mark.any_backend


def create_blobs(class_counts, distance, seed=0):
    """Return samples of unit Gaussians whose means lie on the axes, and their labels."""
    labels = np.repeat(np.arange(len(class_counts)), class_counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 8))
    return (noise + distance * np.eye(8)[labels]).astype("float32"), labels


def create_probe(x, y, class_count):
    return LinearProbe(x, ImageDataset.from_arrays(x, y), class_count, seed=0)


@pytest.mark.parametrize("row_count", [40, 300], ids=["wide", "tall"])
def test_solver_matches_scikit_learn(digits, row_count):
    (images, labels), _ = digits
    x, y = images[:row_count].reshape(row_count, -1).astype("float32"), np.unique_inverse(labels[:row_count])[1]
    solver, sample_weights = LogisticRegressionSolver(x), 1.0 + y % 3
    weights = solver.fold_standardization(solver.solve(y, sample_weights, penalty=0.25))
    standardized = (x - solver.mean) / solver.scale
    reference = LogisticRegression(alpha=0.25, tol=1e-8, max_iter=1000).fit(standardized, y, sample_weights)
    np.testing.assert_allclose(weights.predict_probabilities(x), reference.predict_proba(standardized), atol=0.03)


def test_probabilities_match_true_posterior():
    x, _ = create_blobs([500] * 3, 1.5, seed=1)
    weights = create_probe(*create_blobs([300] * 3, 1.5), 3).fit_weights()
    assert np.abs(weights.predict_probabilities(x) - softmax(1.5 * x[:, :3], axis=1)).mean() < 0.04


def test_confidence_is_bounded_on_few_separable_samples():
    x, y = create_blobs([10, 10], 20)
    confidence = create_probe(x, y, 2).fit_weights().predict_probabilities(x)[np.arange(20), y]
    assert 0.8 < confidence.min() <= confidence.max() < 0.99


@pytest.mark.parametrize("class_counts", [[30, 0, 30, 1], [1, 1, 0, 1]])
def test_singleton_and_empty_classes(class_counts):
    x, y = create_blobs(class_counts, 12)
    probe = create_probe(x, y, 4)
    probabilities = probe.fit_weights().predict_probabilities(x)
    assert probabilities.argmax(axis=1).tolist() == y.tolist()
    assert probabilities[:, class_counts.index(0)].max() < 1e-6
    assert np.isnan(probe.compute_score(compute_accuracy)) == (max(class_counts) == 1)


def test_expired_deadline_gives_usable_probe():
    generator = np.random.default_rng(0)
    y = np.repeat(np.arange(30), generator.integers(8, 24, 30))
    x = (np.eye(30)[y] + generator.normal(0, 0.1, (len(y), 30))).astype("float32")  # Classes are 14 sigma apart.
    probe = LinearProbe(x, ImageDataset.from_arrays(x, y), 30, seed=0, deadline=0)
    assert (probe.fit_weights().compute_logits(x).argmax(axis=1) == y).all()
