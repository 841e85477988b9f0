"""A linear classifier on frozen features, with its penalty and temperature selected by cross-validation."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.splitting import split_clusters
from keras_tricks.finetune.logistic_regression import LinearWeights, LogisticRegressionSolver, log_softmax
from keras_tricks.metrics.scores import Scorer, compute_balanced_accuracy

DEFAULT_PENALTY = 0.25  # The search starts here, so it is also the result without validation images or time.
WEAKER_PENALTIES, STRONGER_PENALTIES = (
    DEFAULT_PENALTY / 4.0 ** np.arange(1, 6),
    DEFAULT_PENALTY * 4.0 ** np.arange(1, 4),
)
VALIDATION_FRACTION = 0.2  # Of each class, in each random split.
MAX_SPLIT_COUNT = 5
TARGET_VALIDATION_COUNT = 400  # Predictions over all splits. More would not change the selection.
ABSENT_CLASS_LOGIT = -30.0  # For a class without images. The other logits average about 0.

type _Split = tuple[np.ndarray, np.ndarray]


class ProbeHyperparameters(NamedTuple):
    """What cross-validation selects."""

    penalty: float
    inverse_temperature: float


class _PenaltyResult(NamedTuple):
    """The validation results of one penalty, with a row for each validation image of each split."""

    penalty: float
    inverse_temperature: float
    logits: np.ndarray
    log_likelihoods: np.ndarray


class LinearProbe:
    """Cross-validates logistic regression on construction. `fit_weights` then fits the selected model.

    Args:
        features: A row for each selected image of `dataset`.
        dataset: Provides the class indices, and the groups and clusters that no split divides.
        class_count: The number of classes, including those without images.
        seed: For the splits.
        balanced: Whether all classes have the same total weight.
        use_bias: Whether the classifier has a bias.
        deadline: The `time.monotonic()` at which the search for the penalty stops.
        block_widths: The lengths of the vectors that `features` concatenates, which get equal weight.
        hyperparameters: Those of an earlier probe, to use without cross-validation.

    Attributes:
        hyperparameters: The selected ones.
        validation_labels: Of the validation images of all splits. Empty if no class has two different images.
        validation_probabilities: The calibrated predictions for those images.
    """

    def __init__(
        self,
        features: np.ndarray,
        dataset: ImageDataset,
        class_count: int,
        seed: int,
        *,
        balanced: bool = False,
        use_bias: bool = True,
        deadline: float = math.inf,
        block_widths: Sequence[int] = (),
        hyperparameters: ProbeHyperparameters | None = None,
    ) -> None:
        labels = dataset.selected_targets
        self._present_classes, self._compact_labels = np.unique(labels, return_inverse=True)
        self._class_count, self._balanced = class_count, balanced
        self._solver = LogisticRegressionSolver(features, use_bias, block_widths)
        splits = [] if hyperparameters else self._create_splits(dataset, seed)
        self._best = self._select_penalty(splits, deadline)
        self.hyperparameters = hyperparameters or ProbeHyperparameters(*self._best[:2])
        self.validation_labels = labels[_concatenate_validation_rows(splits)] if splits else labels[:0]
        self.validation_probabilities = np.zeros((len(self.validation_labels), class_count), "float32")
        calibrated_logits = self._best.logits * self._best.inverse_temperature
        self.validation_probabilities[:, self._present_classes] = np.exp(log_softmax(calibrated_logits))

    @property
    def is_validated(self) -> bool:
        return len(self.validation_labels) > 0

    @property
    def adjusted_accuracy(self) -> float:
        """Balanced accuracy under equal priors, rescaled so that chance is 0 and perfect is 1. NaN if unknown."""
        if (class_count := len(np.unique(self.validation_labels))) < 2:
            return math.nan
        priors = np.ones(self._class_count)
        priors[self._present_classes] = 1 if self._balanced else np.bincount(self._compact_labels)
        accuracy = compute_balanced_accuracy(self.validation_labels, self.validation_probabilities / priors)
        return (accuracy * class_count - 1) / (class_count - 1)

    @property
    def log_likelihood(self) -> float:
        """The mean over the validation images, or NaN if there are none."""
        return float(self._best.log_likelihoods.mean()) if self.is_validated else math.nan

    def fit_weights(self, rows: np.ndarray | None = None) -> LinearWeights:
        """Return calibrated weights from `rows`, by default all. The rows must include every present class."""
        sample_weights = self._compute_sample_weights(np.arange(len(self._compact_labels)) if rows is None else rows)
        solution = self._solver.solve(self._compact_labels, sample_weights, self.hyperparameters.penalty)
        compact = self._solver.fold_standardization(solution)
        kernel = np.zeros((len(compact.kernel), self._class_count), "float32")
        bias = np.full(self._class_count, ABSENT_CLASS_LOGIT, "float32")
        kernel[:, self._present_classes] = compact.kernel * self.hyperparameters.inverse_temperature
        bias[self._present_classes] = compact.bias * self.hyperparameters.inverse_temperature
        return LinearWeights(kernel, bias)

    def compute_score(self, scorer: Scorer) -> float:
        """Return the cross-validated score, or NaN without validation images."""
        return scorer(self.validation_labels, self.validation_probabilities) if self.is_validated else math.nan

    def is_significantly_better(self, other: LinearProbe, standard_errors: float = 1, min_gain: float = 0) -> bool:
        """Whether the log-likelihood is higher by `standard_errors` of the paired differences, and by `min_gain`."""
        gain = self.log_likelihood - other.log_likelihood
        if not np.array_equal(self.validation_labels, other.validation_labels) or not self.is_validated:
            return gain > min_gain
        differences = self._best.log_likelihoods - other._best.log_likelihoods
        standard_error = np.std(differences) / math.sqrt(len(differences))
        return bool(gain > max(standard_errors * standard_error, min_gain))

    def _create_splits(self, dataset: ImageDataset, seed: int) -> list[_Split]:
        split_count = min(math.ceil(TARGET_VALIDATION_COUNT / VALIDATION_FRACTION / len(dataset)), MAX_SPLIT_COUNT)
        clusters, groups = dataset.selected_clusters, dataset.selected_groups
        with contextlib.suppress(ValueError):  # No class has two different images.
            return [
                split_clusters(clusters, self._compact_labels, VALIDATION_FRACTION, groups, seed + index)
                for index in range(split_count)
            ]
        return []

    def _compute_sample_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return a weight for every sample, which is 0 outside `rows`."""
        labels, sample_weights = self._compact_labels[rows], np.zeros(len(self._compact_labels))
        class_counts = np.bincount(labels)
        sample_weights[rows] = (class_counts.mean() / class_counts)[labels] if self._balanced else 1
        return sample_weights

    def _select_penalty(self, splits: list[_Split], deadline: float) -> _PenaltyResult:
        """Follow the regularization path from the default penalty, in the direction that raises the log-likelihood."""
        if not splits:
            return _PenaltyResult(DEFAULT_PENALTY, 1.0, np.zeros((0, len(self._present_classes))), np.zeros(0))
        best, solutions = self._validate_penalty(DEFAULT_PENALTY, splits, [None] * len(splits))
        for penalties in (WEAKER_PENALTIES, STRONGER_PENALTIES):
            for penalty in penalties:
                if time.monotonic() > deadline:
                    return best
                result, new_solutions = self._validate_penalty(penalty, splits, solutions)
                if result.log_likelihoods.mean() <= best.log_likelihoods.mean():
                    break
                best, solutions = result, new_solutions
            if best.penalty != DEFAULT_PENALTY:
                break
        return best

    def _validate_penalty(
        self, penalty: float, splits: list[_Split], initial_solutions: Sequence[LinearWeights | None]
    ) -> tuple[_PenaltyResult, list[LinearWeights]]:
        """Return the result on all splits, and each split's solution for a warm start."""
        solutions, logits = [], []
        for (training_rows, validation_rows), initial_solution in zip(splits, initial_solutions, strict=True):
            sample_weights = self._compute_sample_weights(training_rows)
            solutions.append(self._solver.solve(self._compact_labels, sample_weights, penalty, initial_solution))
            logits.append(solutions[-1].compute_logits(self._solver.standardized_features[validation_rows]))
        return self._fit_temperature(penalty, np.concatenate(logits), _concatenate_validation_rows(splits)), solutions

    def _fit_temperature(self, penalty: float, logits: np.ndarray, rows: np.ndarray) -> _PenaltyResult:
        """As in Platt scaling, n correct predictions out of n support a confidence of at most (n + 1) / (n + 2)."""
        from scipy.optimize import minimize_scalar

        labels, smoothing = self._compact_labels[rows], 1 / (len(np.unique(rows)) + 2)
        soft_targets = np.full(logits.shape, smoothing / (logits.shape[1] - 1), "float32")
        soft_targets[np.arange(len(labels)), labels] = 1 - smoothing
        weights = 1 / np.bincount(labels)[labels] if self._balanced else np.ones(len(labels))

        def compute_log_likelihoods(log_scale: float) -> np.ndarray:
            log_probabilities = log_softmax(logits * math.exp(log_scale))
            return np.asarray((soft_targets * log_probabilities).sum(axis=1) * weights / weights.mean())

        optimum = minimize_scalar(
            lambda log_scale: -compute_log_likelihoods(log_scale).mean(), bounds=(-2, 3), options={"xatol": 0.02}
        )
        return _PenaltyResult(float(penalty), math.exp(optimum.x), logits, compute_log_likelihoods(optimum.x))


def _concatenate_validation_rows(splits: list[_Split]) -> np.ndarray:
    return np.concatenate([validation_rows for _, validation_rows in splits])
