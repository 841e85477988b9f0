"""Multinomial logistic regression along a regularization path.

A network's features are strongly correlated, which costs scikit-learn's solver hundreds of iterations. Here L-BFGS
is preconditioned by whitening the leading principal components, and needs a few dozen.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_PCA_SAMPLES = 384  # Rows from which the preconditioner is estimated.
MIN_RELATIVE_EIGENVALUE = 1e-6  # Smaller components are rounding noise.
MIN_LOG_PROBABILITY = -30  # Smaller probabilities lead to subnormal numbers, which are slow.
LBFGS_OPTIONS = {"maxiter": 100, "ftol": 1e-4, "maxcor": 5}


class LinearWeights(NamedTuple):
    """The weights of a softmax `Dense` layer."""

    kernel: np.ndarray
    bias: np.ndarray

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(features @ self.kernel + self.bias)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(log_softmax(self.compute_logits(features))))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


class LogisticRegressionSolver:
    """Minimizes `sum(sample_weight * cross_entropy) + penalty / 2 * |kernel|²` on features of about unit length.

    Args:
        features: A row for each sample.
        use_bias: Without a bias, the features are not centered.
        block_widths: The lengths of the vectors that each row concatenates. All get the same total variance.

    Attributes:
        mean: Subtracted from the features to standardize them.
        scale: The divisor of the centered features.
        standardized_features: The result.
    """

    def __init__(self, features: np.ndarray, use_bias: bool = True, block_widths: Sequence[int] = ()) -> None:
        self._use_bias = use_bias
        self.mean = features.mean(axis=0, dtype="float64").astype("float32") * use_bias
        centered = features - self.mean
        variance = np.einsum("ni,ni->i", centered, centered) / len(features)
        # Shrunk halfway to the mean variance, so that the noise of an almost dead unit is not amplified.
        blocks = np.split(variance, np.cumsum(block_widths[:-1], dtype=int))
        shrunk_variances = [(block + (block.mean() or 1)) / 2 * len(block) * len(blocks) for block in blocks]
        self.scale = np.sqrt(np.concatenate(shrunk_variances))
        centered /= self.scale
        self.standardized_features = centered
        self._components, self._variances = _compute_principal_components(centered)

    def solve(
        self,
        labels: np.ndarray,
        sample_weights: np.ndarray,
        penalty: float,
        initial_weights: LinearWeights | None = None,
    ) -> LinearWeights:
        """Return weights for the standardized features. Each class up to `labels.max()` needs a positive weight."""
        from scipy.optimize import minimize

        features, class_count = self.standardized_features, int(labels.max()) + 1
        row_indices, feature_count = np.arange(len(labels)), features.shape[1]
        normalized_weights = (sample_weights / sample_weights.sum()).astype("float32")
        weight_decay = float(penalty / sample_weights.sum())
        log_priors = np.log(np.bincount(labels, normalized_weights)).astype("float32") * self._use_bias
        origin = initial_weights or LinearWeights(np.zeros((feature_count, class_count), "float32"), log_priors)

        curvature = 0.25 / class_count  # Approximates that of the cross-entropy once most samples are correct.
        base_scale = float((curvature * min(self._variances, default=0) + weight_decay) ** -0.5)
        extra_scales = ((curvature * self._variances + weight_decay) ** -0.5 - base_scale).astype("float32")[:, None]
        bias_scale = curvature**-0.5 * self._use_bias

        def precondition(kernel: np.ndarray) -> np.ndarray:
            return np.asarray(base_scale * kernel + self._components @ (extra_scales * (self._components.T @ kernel)))

        def decode_parameters(parameters: np.ndarray) -> LinearWeights:
            offsets = parameters.astype("float32").reshape(feature_count + 1, class_count)
            return LinearWeights(origin.kernel + precondition(offsets[:-1]), origin.bias + bias_scale * offsets[-1])

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            weights = decode_parameters(parameters)
            log_probabilities = log_softmax(weights.compute_logits(features))
            log_likelihood = log_probabilities[row_indices, labels] @ normalized_weights.astype(float)
            loss = weight_decay / 2 * np.square(weights.kernel, dtype="float64").sum() - log_likelihood
            residuals = np.exp(np.maximum(log_probabilities, MIN_LOG_PROBABILITY))
            residuals[row_indices, labels] -= 1
            residuals *= normalized_weights[:, None]
            kernel_gradient = precondition((residuals.T @ features).T + weight_decay * weights.kernel)
            return float(loss), np.vstack([kernel_gradient, bias_scale * residuals.sum(axis=0)]).ravel().astype(float)

        zeros = np.zeros((feature_count + 1) * class_count)
        result = minimize(compute_loss_and_gradient, zeros, jac=True, method="L-BFGS-B", options=dict(LBFGS_OPTIONS))
        return decode_parameters(result.x)

    def fold_standardization(self, weights: LinearWeights) -> LinearWeights:
        """Convert a result of `solve` to weights for the original features."""
        kernel = weights.kernel / self.scale[:, None]
        return LinearWeights(kernel, weights.bias - self.mean @ kernel)


def _compute_principal_components(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the components of a sample of the rows as columns, and their variances."""
    sample = features[:: math.ceil(len(features) / MAX_PCA_SAMPLES)].astype("float64")
    is_wide = sample.shape[1] > len(sample)
    eigenvalues, eigenvectors = np.linalg.eigh(sample @ sample.T if is_wide else sample.T @ sample)
    is_significant = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    eigenvalues, eigenvectors = eigenvalues[is_significant], eigenvectors[:, is_significant]
    components = sample.T @ eigenvectors / np.sqrt(eigenvalues) if is_wide else eigenvectors
    return components.astype("float32"), eigenvalues / len(sample)
