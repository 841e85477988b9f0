"""`TrainConfig`: the arguments of a training run, other than its data."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_tricks._core.validation import (
    create_argument_error,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_seed,
)
from keras_tricks.augment import Augment
from keras_tricks.augment.policy import validate_policy
from keras_tricks.data.images.preparation import PREPARATION_VERSION, Preparation, get_default_fit
from keras_tricks.finetune import STRATEGIES
from keras_tricks.recipes import resume_state

type Backbone = keras.Model | str | os.PathLike[str] | None

AUTO_BACKBONE = "auto"
MAX_ENSEMBLE_SIZE = 100  # Members. All of them stay in memory and go into one `model.keras`.
MAX_LOADING_FRACTION = 0.5  # Of `seconds`. Slower reading exceeds the budget, so that the model is still trained.
DEFAULT_TRIAL_COUNT = 16  # Eight short trials and eight full ones.


@dataclasses.dataclass(kw_only=True)
class TrainConfig:
    """The arguments of `train`, validated on construction. Each is documented there, but one.

    Attributes:
        loading_seconds: The time that the command has spent on reading the images, which counts toward `seconds`.
    """

    epochs: int | None = None
    seconds: float | None = None
    class_names: Sequence[str] | None = None
    backbone: Backbone = AUTO_BACKBONE
    strategy: str = "auto"
    resolution: int | None = None
    cache: bool = True
    ensemble: int = 1
    augment: Augment | None = None
    refit: bool = False
    seed: int | None = None
    verbose: bool = True
    resume_directory: str | os.PathLike[str] | None = None
    fit: str | Preparation | None = None
    loading_seconds: float = 0

    def __post_init__(self) -> None:
        self.epochs = None if self.epochs is None else validate_integer("epochs", self.epochs)
        self.seconds = None if self.seconds is None else validate_positive("seconds", self.seconds)
        self.ensemble = validate_integer("ensemble", self.ensemble)
        if self.ensemble > MAX_ENSEMBLE_SIZE:
            raise create_argument_error("ensemble", f"at most {MAX_ENSEMBLE_SIZE}", self.ensemble)
        self.strategy = validate_choice("strategy", self.strategy, STRATEGIES)
        self.resolution = None if self.resolution is None else validate_integer("resolution", self.resolution)
        if self.backbone is None and self.strategy != "auto":
            raise ValueError(f"A strategy needs a backbone. Received: strategy={self.strategy!r}, backbone=None")
        self.seed = validate_seed(self.seed)
        self.refit = bool(self.refit)
        if self.fit is None and self.resume_directory is not None:
            version = resume_state.read_preparation_version(Path(self.resume_directory))
            if version != PREPARATION_VERSION:  # A stored run keeps the default that it was started with.
                self.fit = get_default_fit(version)

    @property
    def seconds_per_member(self) -> float | None:
        """The time budget for all folds of one ensemble member."""
        return None if self.seconds is None else self.seconds / self.ensemble

    def compute_start_time(self) -> float:
        """Return the `time.monotonic()` from which a run that begins now counts its time."""
        return time.monotonic() - min(self.loading_seconds, MAX_LOADING_FRACTION * (self.seconds or math.inf))

    def compute_deadline(self, start_time: float) -> float:
        return start_time + (self.seconds or math.inf)

    def validate_augmentation(self, image_size: tuple[int, ...]) -> None:
        """Raise `ValueError` unless `augment` is None, or is channels-last and preserves `image_size`."""
        if self.augment is None:
            return
        pipeline = validate_policy("augment", self.augment).pipeline
        output_sizes = {transform.output_size for transform in pipeline.transforms}
        if pipeline.data_format != "channels_last" or not output_sizes <= {None, image_size}:
            raise create_argument_error(
                "augment", f"channels last, and keep the size {image_size}", pipeline.transforms
            )


@dataclasses.dataclass(kw_only=True)
class SearchConfig:
    """The arguments that `tune` adds to those of `train`. Each is documented there."""

    trials: int | None = None
    workers: int | None = None
    listen: str | None = None

    def __post_init__(self) -> None:
        self.trials = None if self.trials is None else validate_integer("trials", self.trials)

    def get_max_trials(self, seconds: float | None) -> int | None:
        """Return the number of trials, or None if the time budget `seconds` ends the search."""
        return None if seconds else self.trials or DEFAULT_TRIAL_COUNT
