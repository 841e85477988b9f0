"""Turns the `backbone` argument of a recipe into a model, or into the decision to train from scratch."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tricks._core import console
from keras_tricks.data import data_warning
from keras_tricks.finetune import backbones
from keras_tricks.finetune.saving import verify_save_and_load
from keras_tricks.recipes import relative_paths, resume_state
from keras_tricks.recipes.backbone_selection import BackboneChoice, Workload, select_backbone
from keras_tricks.recipes.config import AUTO_BACKBONE, TrainConfig
from keras_tricks.recipes.pretrained import SharedBackbone
from keras_tricks.recipes.splitting import Splits
from keras_tricks.recipes.trainer import TrainingSetup
from keras_tricks.resume import run_status
from keras_tricks.tasks import Task

CHOICE_KEY = "backbone_choice"  # In the arguments of a resume state, and in the notes of a chief.
MAX_OVERRUN_FACTOR = 1.5  # Of the time budget, without a warning.
# By the strategy that `train` would use.
SEARCHED_STRATEGIES = {"auto": ("auto", "all", "top"), "probe": ("probe", "top"), "top": ("top", "probe")}


class LoadedBackbone(NamedTuple):
    """The result of `load_backbone`.

    Attributes:
        shared: The backbone, or None to train from scratch.
        name: It has no absolute path, so that it can be stored.
        choice: What `"auto"` chose, or None for another argument.
        warnings: For `Run.warnings`.
        download_seconds: The time of downloads, which no budget counts.
    """

    shared: SharedBackbone | None
    name: str | None
    choice: BackboneChoice | None
    warnings: list[str]
    download_seconds: float

    @property
    def request_arguments(self) -> dict[str, Any]:
        """The JSON values that must be equal for a run to be resumed."""
        strategy = None if self.shared is None else self.shared.strategy
        return {"backbone": self.name, "strategy": strategy, CHOICE_KEY: self.choice and self.choice._asdict()}

    def announce(self, setup: TrainingSetup) -> None:
        """Print what `"auto"` chose, and add the warnings to `setup`."""
        setup.warnings.extend(self.warnings)
        if setup.verbose and self.choice:
            console.log_info(self.choice.reason)

    def check_budget(self, setup: TrainingSetup, seconds: float | None, start_time: float) -> None:
        """Warn if the fixed costs of a backbone have far exceeded the time budget."""
        elapsed_seconds = time.monotonic() - start_time
        if self.shared is not None and seconds is not None and elapsed_seconds > MAX_OVERRUN_FACTOR * seconds:
            message = (
                f"The run took {elapsed_seconds:.1f} s, because a budget of {seconds:g} s is too short for a backbone "
                "on these images. Increase --minutes (seconds=) for a better model."
            )
            setup.warnings.append(message)
            data_warning.issue_warning(message)

    @property
    def settings(self) -> dict[str, Any]:
        """The entries of `Run.settings`."""
        settings: dict[str, Any] = {"backbone": self.name}
        if self.choice is not None:
            settings |= {"backbone_reason": self.choice.reason}
            settings |= {"backbone_resolution": self.choice.resolution} if self.choice.name else {}
        return settings


def load_backbone(
    splits: Splits,
    task: Task,
    config: TrainConfig,
    seconds: float | None,
    *,
    is_search: bool = False,
    earlier_arguments: Mapping[str, Any] | None = None,
) -> LoadedBackbone:
    """Load `config.backbone` for the training images, and verify that it can be saved.

    Args:
        splits: The encoded splits.
        task: Their task.
        config: The recipe's arguments.
        seconds: The time for which `"auto"` plans.
        is_search: Whether trials will search the strategy, unless `config` sets one.
        earlier_arguments: The `request_arguments` whose choice `"auto"` must repeat, because it depends on timings.
            By default those in `config.resume_directory`, if any.
    """
    source, resolution, strategy, choice = config.backbone, config.resolution, config.strategy, None
    warnings, download_timer = list[str](), _DownloadTimer()
    if isinstance(source, str) and source == AUTO_BACKBONE:
        if earlier_arguments is None and config.resume_directory is not None:
            earlier_arguments = resume_state.read_arguments(Path(config.resume_directory))
        choice = _get_earlier_choice(earlier_arguments or {})
        if choice is None:
            workload = _describe_workload(splits, task, config, seconds, is_search)
            choice, warnings = _select_available_backbone(workload, download_timer)
        source, resolution = choice.name, choice.resolution
        strategy = choice.strategy if strategy == "auto" else strategy
    if source is None:
        return LoadedBackbone(None, None, choice, warnings, download_timer.seconds)

    image_shape = splits["train"].image_shape
    name = relative_paths.shorten_model_path(source.name if isinstance(source, keras.Model) else str(source))
    is_short_name = isinstance(source, str) and bool(backbones.find_repositories(source))
    if is_short_name:
        download_timer.download_weights(str(source))
    if resolution is None:
        model = backbones.load_backbone(source, image_shape)
    else:
        model = backbones.load_backbone_near_size(source, image_shape, resolution)
    if not is_short_name:  # Those have only built-in layers, and the check takes seconds.
        verify_save_and_load(model, str(name))
    if isinstance(source, (str, os.PathLike)) and run_status.is_unfinished(source):
        warnings.append(f"The backbone {name} is unfinished: its training was interrupted.")
    shared = SharedBackbone(model, strategy, config.cache)
    if is_search and config.strategy == "auto":
        shared.searched_strategies = SEARCHED_STRATEGIES[strategy]
    return LoadedBackbone(shared, name, choice, warnings, download_timer.seconds)


class _DownloadTimer:
    seconds = 0.0

    def download_weights(self, name: str) -> None:
        start_time = time.monotonic()
        try:
            backbones.download_weights(name)
        finally:
            self.seconds += time.monotonic() - start_time


def _get_earlier_choice(arguments: Mapping[str, Any]) -> BackboneChoice | None:
    if arguments.get(CHOICE_KEY):
        return BackboneChoice(**arguments[CHOICE_KEY])
    if CHOICE_KEY not in arguments and arguments.get("backbone", AUTO_BACKBONE) is None:  # From before "auto".
        return BackboneChoice(None, "Training from scratch, as this run was started.")
    return None


def _describe_workload(
    splits: Splits, task: Task, config: TrainConfig, seconds: float | None, is_search: bool
) -> Workload:
    has_tuning_arguments = not is_search and (bool(config.epochs or config.augment) or config.ensemble > 1)
    return Workload(
        image_shape=splits["train"].image_shape,
        class_sizes=np.unique_counts(task.get_strata(splits["train"].targets)).counts.tolist(),
        evaluation_count=sum(len(split) for name, split in splits.items() if name != "train"),
        seconds=seconds,
        resolution=config.resolution,
        requests_tuning=has_tuning_arguments if config.strategy == "auto" else config.strategy != "probe",
    )


def _select_available_backbone(workload: Workload, timer: _DownloadTimer) -> tuple[BackboneChoice, list[str]]:
    """Return the best choice whose weights are cached or can be downloaded, and a warning if a download failed."""
    error_by_name: dict[str, OSError] = {}
    while (choice := select_backbone(workload, error_by_name)) and choice.name:
        try:
            timer.download_weights(choice.name)
            break
        except OSError as error:
            error_by_name[choice.name] = error
    if choice and not error_by_name:
        return choice, []
    choice = choice or BackboneChoice(None, "Training from scratch, because no pretrained weights are available.")
    outcome = f"{choice.name} is used instead" if choice.name else "training from scratch is usually far less accurate"
    first_error = str(next(iter(error_by_name.values()))).rstrip(".")
    warning = f"The best backbone needs a download, which failed, and {outcome}. Check the connection. {first_error}."
    data_warning.issue_warning(warning)
    if choice.name:
        choice = choice._replace(reason=f"{choice.reason} Only downloaded weights were candidates.")
    return choice, [warning]
