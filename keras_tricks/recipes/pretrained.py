"""The recipe with a backbone: a probe or tuned layers for each fold, whose choices the final model repeats."""

import collections
import dataclasses
import functools
import math
import time
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import fine_tuning
from keras_tricks.finetune.frozen_backbone import FrozenBackbone, attach_head
from keras_tricks.finetune.linear_probe import LinearProbe, ProbeHyperparameters
from keras_tricks.finetune.probe_stage import ProbeStage
from keras_tricks.finetune.trainer import FineTuningConfig
from keras_tricks.metrics.scores import get_scorer
from keras_tricks.recipes.trainer import FitConfig, FitResult, TrainingSetup

MIN_PASS_COUNT = 7  # Forward passes over the images for a useful member, which are two epochs of tuning.
FEATURE_TIME_FRACTIONS = {"probe": 0.96, "auto": 0.85, "top": 0.4, "all": 0.4}  # Of the remaining time, by strategy.
FINISHING_SECONDS, MAX_FINISHING_FRACTION = 3, 0.2  # Also reserved, for the probes and for writing the run.
MIN_FEATURE_SECONDS = 2  # Loading a backbone takes longer, so a budget is not kept by saving these.
MAX_TEST_TIME_FRACTION = 0.6  # Of the time for features.


@dataclasses.dataclass(eq=False)
class SharedBackbone:
    """A run's backbone, whose features all folds, ensemble members and trials of a process share.

    Attributes:
        model: A result of `finetune.load_backbone`.
        strategy: For `finetune.fine_tune`.
        uses_disk_cache: Whether the features are also shared with other processes and later runs.
        searched_strategies: Those that a search tries in place of `strategy`, if any.
    """

    model: keras.Model
    strategy: str = "auto"
    uses_disk_cache: bool = True
    searched_strategies: tuple[str, ...] = ()
    _frozen: FrozenBackbone | None = dataclasses.field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process reads the features from the disk."""
        return vars(self) | {"_frozen": None}

    def get_frozen(self, setup: TrainingSetup, deadline: float = math.inf) -> FrozenBackbone:
        """Return the frozen backbone. The first call selects its input scaling, in a part of the time to `deadline`."""
        if self._frozen is None:
            config = _create_config(setup, seed=setup.seed, strategy=self.strategy, deadline=deadline)
            self._frozen = FrozenBackbone(
                self.model, setup.training, setup.task, config, is_owned=True, uses_disk_cache=self.uses_disk_cache
            )
        return self._frozen

    def compute_features(self, setup: TrainingSetup, deadline: float) -> TrainingSetup:
        """Compute the features for all folds at once, and leave time before `deadline` for the rest of the run.

        Returns:
            `setup`. If the time did not cover all images, cross-validation uses only those that it did.
        """
        frozen, is_cross_validation = self.get_frozen(setup, deadline), len(setup.folds) > 1
        dataset = setup.refit_dataset or setup.training
        seconds = FEATURE_TIME_FRACTIONS[self.strategy] * (deadline - (start_time := time.monotonic()))
        seconds -= min(FINISHING_SECONDS, MAX_FINISHING_FRACTION * seconds)
        if not is_cross_validation:
            frozen.get_features(setup.validation)
        if setup.test and math.isfinite(seconds):
            seconds -= min(frozen.estimate_prediction_seconds(len(setup.test)), MAX_TEST_TIME_FRACTION * seconds)
        covered, _ = frozen.get_features(dataset, start_time + max(seconds, MIN_FEATURE_SECONDS))
        if not is_cross_validation or len(covered) == len(dataset):
            return setup
        folds = [
            (training, validation.select_positions(np.isin(validation.indices, covered.indices)))
            for training, validation in setup.folds
        ]
        return dataclasses.replace(
            setup, folds=[fold if len(fold[1]) else whole for fold, whole in zip(folds, setup.folds, strict=True)]
        )


class _ProbeChoice(NamedTuple):
    endpoint_index: int
    hyperparameters: ProbeHyperparameters


class PretrainedTrainer:
    """The `Trainer` with a backbone.

    Args:
        setup: The data and the task.
        backbone: The backbone and its features.
        policy: Replaces the default augmentation.
        epochs: Of each model whose layers are tuned.
        settings: Further fields of `FineTuningConfig`, such as the hyperparameters of a trial.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        backbone: SharedBackbone,
        policy: Augment | None,
        epochs: int | None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._setup, self._frozen = setup, backbone.get_frozen(setup)
        self._settings = {"strategy": backbone.strategy, "policy": policy, "epochs": epochs, **(settings or {})}
        self._results: list[tuple[fine_tuning.FineTuned, _ProbeChoice]] = []  # Of the folds, without their models.
        # The members of an ensemble share the clusters of their fold.
        self._assign_clusters = functools.lru_cache(1)(functools.partial(fine_tuning.assign_clusters, task=setup.task))

    def estimate_evaluation_seconds(self, image_count: int) -> float:
        return self._frozen.estimate_prediction_seconds(image_count)

    def estimate_min_seconds(self, image_count: int) -> float:
        return self._frozen.estimate_prediction_seconds(MIN_PASS_COUNT * image_count)

    def fit(self, training: ImageDataset, validation: ImageDataset | None, config: FitConfig) -> FitResult:
        deadline = time.monotonic() + (math.inf if config.seconds is None else config.seconds)
        settings = self._settings
        if self._results and not config.is_first_fold:
            strategy = collections.Counter(result.strategy for result, _ in self._results).most_common(1)[0][0]
            has_tuned = any(result.history for result, _ in self._results)
            if strategy == "probe" and (validation is None or not has_tuned):
                return self._repeat_probe(training, deadline)
            if validation is None:  # Repeat what most folds selected.
                uses_flips = all(result.uses_flips for result, _ in self._results if result.history)
                settings = settings | {"strategy": strategy, "hold_out": False, "uses_flips": uses_flips}

        task = self._setup.task
        fine_tuning_config = _create_config(
            self._setup,
            seed=config.seed,
            deadline=deadline,
            resume_directory=config.resume_directory,
            handles_interrupt=True,
            **settings,
        )
        if training.clusters is None:
            training = self._assign_clusters(training)
        stage = ProbeStage(self._frozen, training, validation, task, fine_tuning_config)
        result = fine_tuning.complete_stages(stage, task, fine_tuning_config)
        candidate = stage.fit_best_probe().candidate
        choice = _ProbeChoice(candidate.endpoint_index, candidate.probe.hyperparameters)
        self._results.append((dataclasses.replace(result, model=None), choice))
        return self._create_fit_result(result, choice)

    def _repeat_probe(self, training: ImageDataset, deadline: float) -> FitResult:
        """Fit the first probe's endpoint and penalty to other images. Selecting them again would rarely change them."""
        first_result, choice = next(entry for entry in self._results if entry[0].strategy == "probe")
        endpoint, task = self._frozen.endpoints[choice.endpoint_index], self._setup.task
        # With a budget, the features that there was time for have been computed.
        covered, matrices = self._frozen.get_features(training, -math.inf if math.isfinite(deadline) else math.inf)
        probe = LinearProbe(
            matrices[choice.endpoint_index],
            covered,
            task.output_count,
            self._setup.seed,
            block_widths=endpoint.block_widths,
            hyperparameters=choice.hyperparameters,
        )
        model = attach_head(self._frozen.graph, endpoint.vector, task, probe.fit_weights())
        result = fine_tuning.FineTuned(model, "probe", first_result.reason, math.nan, math.nan, images=len(covered))
        return self._create_fit_result(result, choice)

    def _create_fit_result(self, result: fine_tuning.FineTuned, choice: _ProbeChoice) -> FitResult:
        predictor = None
        if result.strategy == "probe":
            predictor = functools.partial(self._frozen.predict, result.model.layers[-1], choice.endpoint_index)
        run_settings = {
            "strategy": result.strategy,
            "reason": result.reason,
            "training_images": result.images,
            "input_scaling": self._frozen.scaling,
        }
        return FitResult(
            result.model,
            result.history,
            run_settings,
            result.policy,
            result.excluded_augmentations,
            resumed_seconds=result.resumed_seconds,
            finished=not result.was_interrupted,
            predictor=predictor,
        )


def _create_config(setup: TrainingSetup, **fields: Any) -> FineTuningConfig:
    return FineTuningConfig(scorer=get_scorer(setup.task.metric), verbose=setup.verbose, **fields)
