"""Trains the unfrozen layers of a backbone and its head, and keeps the weights of the best epoch."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tricks._core.inference import create_predictor
from keras_tricks._core.model.hooks import get_all_layers
from keras_tricks._core.model.state import assign_variables, snapshot_variables
from keras_tricks._training import fit
from keras_tricks.augment import Augment
from keras_tricks.callbacks import LearningRateSchedule
from keras_tricks.callbacks.base import Callback, Logs
from keras_tricks.data import Batches
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import default_policy, mixed_precision, pointwise_layers
from keras_tricks.finetune.frozen_layers import ActivationCache, FeatureBatches
from keras_tricks.metrics.scores import Scorer
from keras_tricks.schedules import Linear
from keras_tricks.tasks import Task

PRECISIONS = ("auto", "float32", "mixed_float16", "mixed_bfloat16")
DEFAULT_IMAGES_SEEN = 20_000  # Summed over all epochs. It sets the default number of epochs.
MIN_EPOCHS, MAX_EPOCHS = 5, 12  # Bounds on that default.
MAX_EPOCHS_WITH_DEADLINE = 50
WARMUP_FRACTION = 0.1  # Of all steps.
CACHED_VIEW_COUNT = 4  # Augmented versions of each image whose frozen features are cached. Even, for the flips.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuningConfig:
    """The validated arguments of `fine_tune`.

    Attributes:
        deadline: A `time.monotonic()`.
        uses_flips: Whether the default policy includes horizontal flips. None tests it on the validation images.
        handles_interrupt: Whether Ctrl-C ends tuning with the best epoch so far, instead of raising.
    """

    scorer: Scorer
    seed: int
    strategy: str = "auto"
    scaling: str = "auto"
    hold_out: bool = True
    policy: Augment | None = None
    epochs: int | None = None
    deadline: float = math.inf
    batch_size: int = 32
    rate_factor: float = 1.0
    precision: str = "auto"
    uses_flips: bool | None = None
    resume_directory: Path | None = None
    handles_interrupt: bool = False
    callbacks: Sequence[keras.callbacks.Callback] = ()
    sets_global_seed: bool = True
    verbose: bool = True


class ValidationResult(NamedTuple):
    """Compares as a tuple, so the loss breaks a tie in the score. Higher is better."""

    score: float
    negative_loss: float


def evaluate_predictions(task: Task, scorer: Scorer, targets: np.ndarray, predictions: np.ndarray) -> ValidationResult:
    return ValidationResult(scorer(targets, predictions), -task.compute_logs(targets, predictions)["loss"])


class BestWeightsTracker(Callback):
    """Validates in float32 after each epoch, and stores the best weights, if any are better than `baseline`.

    Without `validation`, it stores the weights of the last epoch whose loss is finite.

    Args:
        model: The model to be trained, before its precision is set.
        validation: The validation images.
        task: Computes the logs.
        config: Provides the scorer and the policy.
        baseline: The result to beat.
        cache: Computes the model's input from the images, if the model is the top of a `SplitModel`.

    Attributes:
        best_result: The validation result of the stored weights.
        best_epoch: Their epoch, counted from 1. It is 0 if there are none.
    """

    def __init__(
        self,
        model: keras.Model,
        validation: ImageDataset | None,
        task: Task,
        config: FineTuningConfig,
        baseline: ValidationResult,
        cache: ActivationCache | None = None,
    ) -> None:
        super().__init__()
        self._validation, self._task, self._config, self._cache = validation, task, config, cache
        self.best_result, self.best_epoch = baseline, 0
        self._best_weights, self._is_latest_best = snapshot_variables(model.trainable_weights), False
        self._float32_layers = mixed_precision.list_castable_layers(model)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs, self._is_latest_best = {} if logs is None else logs, False
        if self._validation is None:
            if math.isfinite(logs["loss"]):
                self._store_weights(self.best_result, epoch)
            return
        with mixed_precision.use_precision(self._float32_layers, "float32"):
            targets, predictions = self._validation.selected_targets, self._predict_dataset(self._validation)
        validation_logs = self._task.compute_logs(targets, predictions)
        if np.isfinite(predictions).all():
            result = evaluate_predictions(self._task, self._config.scorer, targets, predictions)
            validation_logs["score"] = result.score
            if result > self.best_result:
                self._store_weights(result, epoch)
        else:
            self.stop_training()
            validation_logs = dict.fromkeys([*validation_logs, "score"], math.nan)
        logs.update({f"val_{name}": value for name, value in validation_logs.items()})

    def restore_weights(self, model: keras.Model) -> None:
        """Assign the best weights, or the initial ones if there are none."""
        assign_variables(model.trainable_weights, self._best_weights)

    def get_state(self) -> dict[str, Any]:
        """A resumed run has the initial weights anyway, and the checkpoint has the latest, so neither are repeated."""
        weights = self._best_weights if self.best_epoch and not self._is_latest_best else None
        return {"result": self.best_result, "epoch": self.best_epoch, "weights": weights}

    def set_state(self, state: dict[str, Any]) -> None:
        self.best_result, self.best_epoch = ValidationResult(*state["result"]), state["epoch"]
        if self.best_epoch:
            self._best_weights = state["weights"] or snapshot_variables(self.model.trainable_weights)

    def _store_weights(self, result: ValidationResult, epoch: int) -> None:
        self.best_result, self.best_epoch, self._is_latest_best = result, epoch + 1, True
        self._best_weights = snapshot_variables(self.model.trainable_weights)

    def _predict_dataset(self, dataset: ImageDataset) -> np.ndarray:
        predict, policy, batch_size = create_predictor(self.model), self._config.policy, self._config.batch_size
        predictions: list[np.ndarray] = []

        def read_batch(start: int) -> tuple[np.ndarray]:
            images = dataset.read_images(slice(start, start + batch_size))
            return (images if policy is None else policy.on_host(images, training=False),)

        for start in range(0, len(dataset), batch_size):
            read = functools.partial(read_batch, start)
            batch = read() if self._cache is None else self._cache.get_batch(("validation", start), read)
            predictions += predict(*batch)
        return np.concatenate(predictions)


def train_layers(
    model: keras.Model,
    optimizer: keras.Optimizer,
    fit_data: dict[str, Any],
    task: Task,
    config: FineTuningConfig,
    tracker: BestWeightsTracker,
    reserved_seconds: float,
) -> fit.FitSummary:
    """Train `model` under `config.precision`, which must not be "auto", and restore the best weights.

    With a deadline, `reserved_seconds` are left for the last validation.
    """
    seconds = config.deadline - time.monotonic() - reserved_seconds if math.isfinite(config.deadline) else None
    schedules = [callback for callback in config.callbacks if isinstance(callback, LearningRateSchedule)]
    assert config.epochs is not None
    with (
        mixed_precision.use_precision(mixed_precision.list_castable_layers(model), config.precision),
        pointwise_layers.use_matrix_products(model),
    ):
        fit.compile_model(model, task, optimizer, precision=config.precision)
        summary = fit.fit_model(
            model,
            fit_data,
            epochs=config.epochs,
            schedule=schedules[0] if schedules else LearningRateSchedule(Linear(WARMUP_FRACTION)),
            seconds=seconds,
            validation_callback=tracker,
            callbacks=config.callbacks,
            resume_directory=config.resume_directory,
            constant_weights=_list_constant_weights(model),
            handles_interrupt=config.handles_interrupt,
            verbose=config.verbose,
        )
    tracker.restore_weights(model)
    return summary


def compute_default_epochs(image_count: int, deadline: float) -> int:
    if math.isfinite(deadline):
        return MAX_EPOCHS_WITH_DEADLINE
    return min(max(round(DEFAULT_IMAGES_SEEN / image_count), MIN_EPOCHS), MAX_EPOCHS)


def create_fit_data(
    training: ImageDataset, config: FineTuningConfig, cache: ActivationCache | None = None
) -> dict[str, Any]:
    """Return the data arguments of `fit`. With `cache`, they are for the top of a `SplitModel`."""
    if not default_policy.is_image_shape(training.image_shape):
        return {"x": training.read_images(slice(None)), "y": training.selected_targets, "batch_size": config.batch_size}
    policies = config.policy or default_policy.create_epoch_policies(training.image_shape, bool(config.uses_flips))
    arguments = training.images, training.targets, config.batch_size, policies
    if cache is None:
        return {"x": Batches(*arguments, seed=config.seed, subset=training.indices), "shuffle": False}
    view_count = CACHED_VIEW_COUNT if config.policy is None else None  # A user's policy is sampled in each epoch.
    batches = FeatureBatches(cache, view_count, *arguments, seed=config.seed, subset=training.indices)
    return {"x": batches, "shuffle": False}


def _list_constant_weights(model: keras.Model) -> list[keras.Variable]:
    """Return the weights of frozen built-in layers. A custom layer may update its state even when it is frozen."""
    leaf_layers = [layer for layer in get_all_layers(model) if len(get_all_layers(layer)) == 1]
    constant_layers = (
        layer for layer in leaf_layers if not layer.trainable and type(layer).__module__.startswith("keras.")
    )
    return [weight for layer in constant_layers for weight in layer.weights]
