"""The first stage: fits linear probes to the features of a frozen backbone."""

import math
import time
from typing import NamedTuple

import keras
import numpy as np

from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.splitting import split_clusters
from keras_tricks.finetune.features import FeatureEndpoint
from keras_tricks.finetune.frozen_backbone import FrozenBackbone, attach_head
from keras_tricks.finetune.linear_probe import LinearProbe
from keras_tricks.finetune.logistic_regression import LinearWeights
from keras_tricks.finetune.trainer import FineTuningConfig, ValidationResult, evaluate_predictions
from keras_tricks.tasks import Task

FEATURE_TIME_FRACTIONS = {"auto": 0.7, "probe": 0.8, "top": 0.3, "all": 0.3}  # Of a time budget, by strategy.
MAX_VALIDATION_TIME_FRACTION = 0.3  # Of the time for features.


class ProbeCandidate(NamedTuple):
    """A cross-validated probe on the endpoint at `endpoint_index`."""

    endpoint_index: int
    endpoint: FeatureEndpoint
    probe: LinearProbe


class FittedProbe(NamedTuple):
    """The weights of a head on `endpoint`, fitted to `image_count` images."""

    candidate: ProbeCandidate
    endpoint: FeatureEndpoint
    weights: LinearWeights
    result: ValidationResult
    image_count: int


class ProbeStage:
    """Runs the feature extraction and the cross-validation on construction.

    Attributes:
        graph: The backbone, with its input scaling. It is shared until `copy_backbone` is called.
        scaling: The name of that scaling.
        training: The images for the second stage.
        validation: The validation images whose features were computed, if any.
        top_candidate: The probe on the last features.
        best_candidate: The same, unless the strategy "auto" found a significantly better intermediate endpoint.
        notes: Sentences for `FineTuned.reason`.
    """

    def __init__(
        self,
        backbone: FrozenBackbone,
        training: ImageDataset,
        validation: ImageDataset | None,
        task: Task,
        config: FineTuningConfig,
    ) -> None:
        self.training, self.validation, self._task, self._config = training, validation, task, config
        self._backbone, self.graph, self.scaling = backbone, backbone.graph, backbone.scaling
        self.notes = list(backbone.notes)
        self._fit_rows: np.ndarray | None = None
        self._fitted_probes: dict[int, FittedProbe] = {}

        start_time = time.monotonic()
        seconds = FEATURE_TIME_FRACTIONS[config.strategy] * (config.deadline - start_time)
        if validation is not None:
            deadline = start_time + MAX_VALIDATION_TIME_FRACTION * seconds
            self.validation, self._validation_features = self._extract_features(validation, deadline, "validation")
        self._probed, self._features = self._extract_features(training, start_time + seconds, "training")
        if self._features[0].min() >= 0 and np.allclose(self._features[0].sum(axis=1), 1, atol=1e-3):
            self.notes.append("The backbone's classifier could not be removed: pass the layers below it instead.")

        top_count = backbone.top_endpoint_count
        candidates = self._cross_validate_probes(backbone.endpoints[: None if config.strategy == "auto" else top_count])
        self.top_candidate = _select_candidate(candidates[:top_count])
        self.best_candidate = _select_candidate([self.top_candidate, *candidates[top_count:]])

    def estimate_prediction_seconds(self, image_count: int) -> float:
        return self._backbone.estimate_prediction_seconds(image_count)

    def copy_backbone(self) -> None:
        """Give `graph` weights of its own, which may then be tuned. Call it before `fit_probe`."""
        self.graph, endpoints = self._backbone.copy_graph()
        self.top_candidate, self.best_candidate = (
            candidate._replace(endpoint=endpoints[candidate.endpoint_index])
            for candidate in (self.top_candidate, self.best_candidate)
        )

    def split_off_validation(self) -> None:
        """Move images from `training` to `validation`, if there are none yet and a split is possible."""
        if self.validation is not None or not self.top_candidate.probe.is_validated:
            return
        probed = self._probed
        strata = self._task.get_strata(probed.selected_targets)
        self._fit_rows, validation_rows = split_clusters(
            probed.selected_clusters, strata, groups=probed.selected_groups, seed=self._config.seed
        )
        self.validation = probed.select_positions(validation_rows)
        self._validation_features = [matrix[validation_rows] for matrix in self._features]
        self.training = self.training.exclude_related(self.validation)  # Also those without features.

    def fit_probe(self, candidate: ProbeCandidate) -> FittedProbe:
        """Fit and evaluate a candidate's weights. The result is cached, so call `split_off_validation` first."""
        index, endpoint, probe = candidate
        if index not in self._fitted_probes:
            weights, scorer = probe.fit_weights(self._fit_rows), self._config.scorer
            if self.validation is None:
                result = ValidationResult(probe.compute_score(scorer), math.nan)
            else:
                predictions = weights.predict_probabilities(self._validation_features[index])
                result = evaluate_predictions(self._task, scorer, self.validation.selected_targets, predictions)
            image_count = len(self._probed if self._fit_rows is None else self._fit_rows)
            self._fitted_probes[index] = FittedProbe(candidate, endpoint, weights, result, image_count)
        return self._fitted_probes[index]

    def fit_best_probe(self) -> FittedProbe:
        """An intermediate endpoint that won the cross-validation must also win on the validation images."""
        candidates = [self.best_candidate] if self.validation is None else [self.best_candidate, self.top_candidate]
        return max(map(self.fit_probe, candidates), key=lambda fitted: fitted.result)

    def create_model(self, fitted: FittedProbe) -> keras.Model:
        """Return the backbone up to the probe's endpoint, followed by a head with the probe's weights."""
        return attach_head(self.graph, fitted.endpoint.vector, self._task, fitted.weights)

    def _extract_features(
        self, dataset: ImageDataset, deadline: float, split_name: str
    ) -> tuple[ImageDataset, list[np.ndarray]]:
        """Return the images that were reached before `deadline`, and their features at each endpoint."""
        selection, matrices = self._backbone.get_features(dataset, deadline)
        if len(selection) < len(dataset):
            self.notes.append(
                f"The time budget covered the features of {len(selection):,} of {len(dataset):,} {split_name} images."
            )
        return selection, matrices

    def _cross_validate_probes(self, endpoints: list[FeatureEndpoint]) -> list[ProbeCandidate]:
        """After the deadline, all endpoints but the first are skipped."""
        config, candidates = self._config, []
        for index, (endpoint, matrix) in enumerate(zip(endpoints, self._features, strict=False)):
            if index == 0 or time.monotonic() < config.deadline:
                probe = LinearProbe(
                    matrix,
                    self._probed,
                    self._task.output_count,
                    config.seed,
                    deadline=config.deadline,
                    block_widths=endpoint.block_widths,
                )
                candidates.append(ProbeCandidate(index, endpoint, probe))
        return candidates


def _select_candidate(candidates: list[ProbeCandidate]) -> ProbeCandidate:
    """Return the first, unless a later one is significantly better."""
    best = candidates[0]
    for candidate in candidates[1:]:
        best = candidate if candidate.probe.is_significantly_better(best.probe) else best
    return best
