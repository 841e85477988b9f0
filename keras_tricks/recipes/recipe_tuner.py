"""The tuner behind `tune`: its search space, and a trial as one call to `cross_validation.fit_folds`."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import keras_tuner
import numpy as np
from keras_tuner.engine.trial import Trial

from keras_tricks._core import atomic_write
from keras_tricks.augment import Augment
from keras_tricks.finetune.default_policy import create_shift_transform
from keras_tricks.recipes import cross_validation
from keras_tricks.recipes.from_scratch.auto_config import HyperparameterOverrides
from keras_tricks.recipes.from_scratch.trainer import FromScratchTrainer
from keras_tricks.recipes.pretrained import PretrainedTrainer, SharedBackbone
from keras_tricks.recipes.run_directory import MODEL_FILE
from keras_tricks.recipes.trainer import Trainer, TrainingSetup
from keras_tricks.tuning import space, trial_records
from keras_tricks.tuning.coarse_to_fine import CoarseToFine
from keras_tricks.tuning.trial_records import EPOCHS_KEY

# The initial range of `rate_factor` is from the reciprocal of these to these. Backbones vary more.
MAX_RATE_FACTOR_FROM_SCRATCH, MAX_RATE_FACTOR_WITH_BACKBONE = 4, 10
SCORE_TOLERANCE = 1e-6  # Scores that come from a chief have been rounded.


class TrialConfig(NamedTuple):
    """What all trials of a search share, on every machine and after resuming.

    Attributes:
        epochs: The epochs of a full trial.
        max_seconds: The time limit of one trial.
        network_settings: Keywords for `FromScratchTrainer`, if a measurement of speed has sized the network.
    """

    epochs: int
    max_seconds: float | None
    network_settings: dict[str, Any]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["epochs"], stored["most_seconds"], stored["plan"])

    def to_json(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "most_seconds": self.max_seconds, "plan": self.network_settings}


class RecipeTuner(CoarseToFine):
    """A trial trains on every fold, and is scored as in `train`. The best trial's first-fold model is stored.

    Args:
        setup: The folds. Trials do not refit, and never see the test set.
        backbone: The backbone to fine-tune, or None to train from scratch.
        trial_config: The settings that all trials share.
        **kwargs: Arguments of `CoarseToFine`.
    """

    def __init__(
        self, setup: TrainingSetup, backbone: SharedBackbone | None, trial_config: TrialConfig, **kwargs: Any
    ) -> None:
        self._setup = dataclasses.replace(setup, refit_dataset=None, test=None, verbose=False, resume_directory=None)
        self._backbone, self._trial_config = backbone, trial_config
        search_space = _create_search_space(backbone)
        default_values = HyperparameterOverrides()._asdict() | {"strategy": backbone and backbone.strategy}
        self.baseline = {parameter.name: default_values[parameter.name] for parameter in search_space.space}
        super().__init__(
            None,
            keras_tuner.Objective(f"val_{setup.task.metric}", "max"),
            hyperparameters=search_space,
            seed=setup.seed,
            project_name="search",
            baseline=self.baseline,
            rate="rate_factor",
            **kwargs,
        )

    def on_search_begin(self) -> None:
        """Compile the network in each process that runs trials, so that no trial's time includes the compilation."""
        if self._backbone is None:
            config = self._trial_config
            self._shared_trainer = FromScratchTrainer(self._setup, None, config.epochs, None, **config.network_settings)

    def run_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> list[Any]:
        values, epochs = trial_records.TrialResult.from_trial(trial).values, trial.hyperparameters[EPOCHS_KEY]
        if self._backbone is None:
            self._shared_trainer.set_overrides(HyperparameterOverrides(**values), epochs)
            trainer: Trainer = self._shared_trainer
        else:
            trainer = create_trainer(self._setup, self._backbone, values, epochs, None)
        seconds = self._trial_config.max_seconds
        if seconds:
            seconds = min(seconds, max(self.deadline - time.time(), cross_validation.MIN_SECONDS))
        result = cross_validation.fit_folds(self._setup, trainer, 1, seconds, time.monotonic())
        if not result.first_fit.finished:
            raise KeyboardInterrupt
        self._report_history(trial, result.first_fit.history)
        if not np.isfinite(result.predictions).all():
            return [math.nan]
        score = self._setup.task.compute_score(
            result.validation.selected_targets, result.predictions[0], groups=result.validation.selected_groups
        )
        attributes = {trial_records.ATTRIBUTE_PREFIX + name: getattr(score, name) for name in ("low", "high", "images")}
        self.oracle.update_trial(trial.trial_id, attributes)
        if all(score.value > best.score - SCORE_TOLERANCE for best in self.oracle.get_best_trials()):
            with atomic_write.stage_files(self._get_model_path(trial).parent, [MODEL_FILE]) as staging_directory:
                result.first_fit.model.save(staging_directory / MODEL_FILE)
        return [score.value]

    def load_model(self, trial: Trial) -> keras.Model:
        return keras.saving.load_model(self._get_model_path(trial))

    def _report_history(self, trial: Trial, history: Mapping[str, list[float]]) -> None:
        for epoch, row in enumerate(zip(*history.values(), strict=True)):
            logs = {trial_records.HISTORY_PREFIX + name: value for name, value in zip(history, row, strict=True)}
            self.oracle.update_trial(trial.trial_id, logs, step=epoch)

    def _remove_unused_checkpoints(self) -> None:
        if not self._is_worker():
            for trial in self.oracle.get_best_trials(len(self.oracle.trials))[1:]:
                self._get_model_path(trial).unlink(missing_ok=True)

    def _get_model_path(self, trial: Trial) -> Path:
        return Path(self.get_trial_dir(trial.trial_id), MODEL_FILE)


def create_trainer(
    setup: TrainingSetup,
    backbone: SharedBackbone | None,
    values: Mapping[str, Any],
    epochs: int | None,
    seconds: float | None,
) -> Trainer:
    """Return the trainer that `train` would use, with a trial's hyperparameter `values`."""
    if backbone is None:
        trainer = FromScratchTrainer(setup, None, epochs, seconds)
        trainer.set_overrides(HyperparameterOverrides(**values))
        return trainer
    fine_tune_arguments, policy = dict(values), None
    if transforms := HyperparameterOverrides(augmentation=fine_tune_arguments.pop("augmentation")).create_transforms():
        policy = Augment([*transforms, create_shift_transform(setup.image_shape[:2])], data_format="channels_last")
    return PretrainedTrainer(setup, backbone, policy, epochs, fine_tune_arguments)


def _create_search_space(backbone: SharedBackbone | None) -> keras_tuner.HyperParameters:
    search_space = keras_tuner.HyperParameters()
    max_rate_factor = MAX_RATE_FACTOR_FROM_SCRATCH if backbone is None else MAX_RATE_FACTOR_WITH_BACKBONE
    space.learning_rate(search_space, 1 / max_rate_factor, max_rate_factor, name="rate_factor")
    search_space.Float("augmentation", 0, 1)
    if backbone is None:
        search_space.Float("smoothing_factor", 0, 2)
    elif backbone.searched_strategies:
        search_space.Choice("strategy", list(backbone.searched_strategies))
    return search_space
