"""The interface between `cross_validation.fit_folds` and the trainers, which fit one model at a time."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_tricks._training.prediction import predict_dataset
from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.tasks import Classification

MAX_FOLD_COUNT = 5  # Each fold costs a model, and five already train on 80% of the images.

type Fold = tuple[ImageDataset, ImageDataset]  # The training set and the validation set.


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSetup:
    """What all models of a run share. `splitting.prepare_splits` creates it.

    Attributes:
        folds: One fold for a holdout split, or several for cross-validation.
        refit_dataset: The training set of the final model, or None if the only fold's model is final.
        test: The test set. It is only scored, and selects nothing.
        task: The classes and the metric.
        seed: The run's seed, which is drawn at random if the user passed none.
        preparation: How image files are converted to the model's input.
        warnings: The warnings to store with the run. Later stages append to it.
        verbose: Whether to print progress.
        resume_directory: Where the state of an unfinished run is stored.
    """

    folds: list[Fold]
    refit_dataset: ImageDataset | None
    test: ImageDataset | None
    task: Classification
    seed: int
    preparation: Preparation
    warnings: list[str]
    verbose: bool
    resume_directory: Path | None

    @property
    def training(self) -> ImageDataset:
        """The first fold's training set."""
        return self.folds[0][0]

    @property
    def validation(self) -> ImageDataset:
        """The first fold's validation set."""
        return self.folds[0][1]

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.training.image_shape


class FitConfig(NamedTuple):
    """The settings of one call to `Trainer.fit`.

    Attributes:
        seed: This model's seed.
        seconds: This model's time budget, if the run has one.
        resume_directory: Where this model's checkpoint is stored.
        is_first_fold: Whether the model belongs to the first fold, whose curves are reported.
    """

    seed: int
    seconds: float | None
    resume_directory: Path | None
    is_first_fold: bool


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """The result of `Trainer.fit`.

    Attributes:
        model: A functional model of built-in Keras layers, whose last layer is the task's head.
        history: The logs of each epoch. Empty for a linear probe.
        settings: What the trainer chose, for `run.json` and the report.
        policy: The augmentation that was applied.
        excluded_augmentations: The reason for each augmentation that was not applied.
        used_validation: Whether the validation set influenced any choice, which biases its score upward.
        resumed_seconds: The time spent on this model before the run was resumed.
        finished: False if Ctrl-C interrupted training.
        predictor: A faster way to the model's predictions, such as from cached features.
    """

    model: keras.Model
    history: dict[str, list[float]]
    settings: dict[str, Any]
    policy: Augment | None = None
    excluded_augmentations: dict[str, str] = dataclasses.field(default_factory=dict)
    used_validation: bool = True
    resumed_seconds: float = 0
    finished: bool = True
    predictor: Callable[[ImageDataset], np.ndarray] | None = None

    def predict(self, dataset: ImageDataset) -> np.ndarray:
        """Return the predictions of the model with its current head."""
        return predict_dataset(self.model, dataset) if self.predictor is None else self.predictor(dataset)


class Trainer(Protocol):
    """Implemented by `FromScratchTrainer` and `PretrainedTrainer`."""

    def fit(self, training: ImageDataset, validation: ImageDataset | None, config: FitConfig) -> FitResult:
        """Train a new model. `validation` is None for the final refit."""

    def estimate_evaluation_seconds(self, image_count: int) -> float:
        """Return the time that one model needs to predict on `image_count` images."""

    def estimate_min_seconds(self, image_count: int) -> float:
        """Return the minimum training time on `image_count` images for a model that improves an ensemble."""
