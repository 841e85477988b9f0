"""The search of `tune`: its budget, its resume state, its workers, and the final run with the best trial's values."""

import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_tricks._core import atomic_write, console
from keras_tricks._core.fingerprint import Fingerprint, compute_fingerprint, find_difference
from keras_tricks.data import data_warning
from keras_tricks.recipes import cross_validation
from keras_tricks.recipes.backbone_loading import LoadedBackbone
from keras_tricks.recipes.config import TrainConfig
from keras_tricks.recipes.cross_validation import CrossValidationResult
from keras_tricks.recipes.from_scratch import auto_config
from keras_tricks.recipes.from_scratch.hardware import HardwareProfile
from keras_tricks.recipes.pretrained import SharedBackbone
from keras_tricks.recipes.recipe_tuner import RecipeTuner, TrialConfig, create_trainer
from keras_tricks.recipes.trainer import FitResult, TrainingSetup
from keras_tricks.resume import OtherRunError
from keras_tricks.tuning import workers
from keras_tricks.tuning.fingerprints import compute_digest, find_differing_keys
from keras_tricks.tuning.trial_records import EPOCHS_KEY, TrialResult

SEARCH_TIME_FRACTION = 1 / 3  # Of `seconds`. A longer final run gains more than additional trials do.
PLANNED_TRIAL_COUNT = 8  # The number of full trials that the search's time is planned for.
MAX_TRIAL_TIME_FRACTION = 1 / 4  # Of the search's time, however slow a trial's epochs are.
MIN_SEARCH_SECONDS = 5  # A shorter search is skipped, and the final run gets its time.
MAX_EPOCH_GROWTH_FACTOR = 4  # Without `seconds` or `epochs`, a trial may grow to this multiple of its epochs.
BACKBONE_TRIAL_EPOCHS = 8  # The default for a full trial with a backbone.
TRIAL_CONFIG_FILE = "terms.json"
SEARCH_ENDED_FILE = "search-ended"  # A marker, so that a resumed final run keeps the same best trial.


class Search:
    """Runs the trials, and then the final run. Create it with `open_search`."""

    def __init__(
        self,
        setup: TrainingSetup,
        loaded_backbone: LoadedBackbone,
        config: TrainConfig,
        max_trials: int | None,
        directory: Path,
    ) -> None:
        backbone, self._backbone_arguments = loaded_backbone.shared, loaded_backbone.request_arguments
        self._setup, self._backbone, self._seconds, self._directory = setup, backbone, config.seconds, directory
        search_seconds = config.seconds and config.seconds * SEARCH_TIME_FRACTION
        new_trial_config = _create_trial_config(setup, backbone, config.epochs, search_seconds)
        self._trial_config = _load_or_store_trial_config(directory, new_trial_config, setup, backbone)
        growth_factor = 1 if config.epochs or config.seconds else MAX_EPOCH_GROWTH_FACTOR
        self.tuner = RecipeTuner(
            setup,
            backbone,
            self._trial_config,
            directory=directory,
            after_trial=self._stop_if_no_trial_fits,
            max_trials=max_trials,
            max_seconds=search_seconds,
            max_epochs=self._trial_config.epochs * growth_factor,
        )

    def run(self, worker_count: int | None, listen: str | None, start_time: float) -> CrossValidationResult:
        """Return the final run's result, or after Ctrl-C the best trial's, marked as unfinished."""
        start_time -= self.tuner.oracle.elapsed_seconds
        try:
            if not (self._directory / SEARCH_ENDED_FILE).exists():
                self._run_trials(worker_count, listen)
                (self._directory / SEARCH_ENDED_FILE).touch()
            result = self._fit_final_model(start_time)
        except KeyboardInterrupt:
            if not self.tuner.oracle.get_best_trials():
                raise
            return self._load_best_trial(start_time)
        if not result.first_fit.finished and self.tuner.oracle.get_best_trials():
            return self._load_best_trial(start_time)
        return result

    def get_best_settings(self) -> dict[str, Any]:
        """Return the search's entries of `Run.settings`."""
        settings: dict[str, Any] = {"trials": len(self.tuner.oracle.end_order)}
        for trial in self.tuner.oracle.get_best_trials():
            settings |= {"best_trial": trial.trial_id} | TrialResult.from_trial(trial).values
            settings["augmentation_strength"] = settings.pop("augmentation")  # That key lists the transforms.
        return settings

    def _run_trials(self, worker_count: int | None, listen: str | None) -> None:
        if self.tuner.budget_seconds and self.tuner.budget_seconds < MIN_SEARCH_SECONDS:
            return
        digests = _compute_digests(self._setup, self._backbone) if listen else {}
        search_arguments = _create_search_arguments(self._setup, self._trial_config, digests)
        if worker_count is None and listen is None:
            self.tuner.search(**search_arguments)
        else:
            notes = {
                "seed": self._setup.seed,
                "terms": self._trial_config.to_json(),
                "backbone": self._backbone_arguments,
            }
            workers.search(self.tuner, workers=worker_count, listen=listen, notes=notes, **search_arguments)

    def _stop_if_no_trial_fits(self, latest_trial: TrialResult) -> None:
        """End the search if a full trial would exceed its deadline, which leaves that time to the final run."""
        config = self._trial_config
        trial_seconds = latest_trial.seconds / max(latest_trial.epochs, 1) * (config.epochs + 1)
        if config.max_seconds and time.time() + min(trial_seconds, config.max_seconds) > self.tuner.deadline:
            self.tuner.oracle.deadline = time.time()

    def _fit_final_model(self, start_time: float) -> CrossValidationResult:
        setup, values, epochs = self._setup, self.tuner.baseline, self._trial_config.epochs
        if best_trials := self.tuner.oracle.get_best_trials():
            (best_trial,) = best_trials
            values, epochs = (
                TrialResult.from_trial(best_trial).values,
                max(epochs, best_trial.hyperparameters[EPOCHS_KEY]),
            )
            if setup.verbose:
                console.log_info(f"The final run, with the settings of trial {best_trial.trial_id}")
        else:
            message = "No trial ended with a score, so this run has the default settings."
            setup.warnings.append(message)
            data_warning.issue_warning(message)
        if self._seconds is None:
            trainer = create_trainer(setup, self._backbone, values, epochs, None)
        else:
            remaining_seconds = max(start_time + self._seconds - time.monotonic(), cross_validation.MIN_SECONDS)
            trainer = create_trainer(setup, self._backbone, values, None, remaining_seconds)
        return cross_validation.fit_folds(setup, trainer, 1, self._seconds, start_time)

    def _load_best_trial(self, start_time: float) -> CrossValidationResult:
        (trial,) = self.tuner.oracle.get_best_trials()
        member = FitResult(self.tuner.load_model(trial), TrialResult.from_trial(trial).history, {}, finished=False)
        return cross_validation.create_first_fold_result(self._setup, [member], start_time)


@contextlib.contextmanager
def open_search(
    setup: TrainingSetup, backbone: LoadedBackbone, config: TrainConfig, max_trials: int | None
) -> Iterator[Search]:
    """Yield a search in `setup.resume_directory`, whose lock the caller holds, or else in a temporary directory."""
    with contextlib.ExitStack() as stack:
        directory = setup.resume_directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield Search(setup, backbone, config, max_trials, directory)


def fetch_chief_settings(address: str) -> tuple[int, TrialConfig, dict[str, Any]]:
    """Return the seed, the trial config and the backbone's `request_arguments` of the chief at `address`."""
    notes = workers.notes_of(address)
    if not {"seed", "terms", "backbone"} <= notes.keys():
        raise ValueError(f"The search at {address} was not started by `tune`.")
    return notes["seed"], TrialConfig.from_json(notes["terms"]), notes["backbone"]


def join_search(
    address: str,
    setup: TrainingSetup,
    backbone: SharedBackbone | None,
    trial_config: TrialConfig,
    worker_count: int | None,
) -> None:
    """Run trials for the chief at `address` until its search ends."""
    with tempfile.TemporaryDirectory() as directory:
        tuner = RecipeTuner(setup, backbone, trial_config, directory=directory)
        search_arguments = _create_search_arguments(setup, trial_config, _compute_digests(setup, backbone))
        workers.search(tuner, workers=worker_count, join=address, **search_arguments)


def _create_trial_config(
    setup: TrainingSetup, backbone: SharedBackbone | None, epochs: int | None, search_seconds: float | None
) -> TrialConfig:
    """With `search_seconds`, size the network as `train` would for one trial's part of that time."""
    max_seconds = search_seconds and search_seconds * MAX_TRIAL_TIME_FRACTION
    if backbone is not None:
        return TrialConfig(epochs or BACKBONE_TRIAL_EPOCHS, max_seconds, {})
    if epochs or not search_seconds:
        return TrialConfig(epochs or auto_config.compute_default_epochs(len(setup.training)), max_seconds, {})
    image_count = min(len(training) for training, _ in setup.folds)
    flops = search_seconds / PLANNED_TRIAL_COUNT / len(setup.folds) * HardwareProfile.detect().measure_flops()
    network_config = auto_config.configure_for_flops(setup.image_shape, setup.task.output_count, image_count, flops)
    network_settings = dataclasses.asdict(network_config)
    del network_settings["is_smooth"]  # The trainer measures it on the images.
    return TrialConfig(max(round(network_config.expected_epochs), 1), max_seconds, network_settings)


def _create_search_arguments(
    setup: TrainingSetup, trial_config: TrialConfig, digests: Mapping[str, str]
) -> dict[str, Any]:
    """Return the keywords of `tuner.search`. A chief rejects a worker whose keywords differ."""
    return {**digests, "epochs": trial_config.epochs} | ({} if setup.verbose else {"verbose": 0})


def _list_fold_indices(setup: TrainingSetup) -> list[tuple[Any, ...]]:
    return [(training.indices, validation.indices, validation.selected_groups) for training, validation in setup.folds]


def _compute_digests(setup: TrainingSetup, backbone: SharedBackbone | None) -> dict[str, str]:
    """Return exact digests for joining workers. They omit the test set and the paths, which may differ by machine."""
    datasets = [setup.training] if setup.training.images is setup.validation.images else setup.folds[0]
    values = {
        "images": [dataset.images for dataset in datasets],
        "labels": [dataset.targets for dataset in datasets],
        "split": _list_fold_indices(setup),
        "backbone": backbone and backbone.model,
    }
    return {name: compute_digest(value) for name, value in values.items()}


def _compute_fingerprints(setup: TrainingSetup) -> dict[str, Fingerprint]:
    """Return fingerprints of the data that determines a trial's score, which excludes the test set."""
    fingerprints = {"training": compute_fingerprint(setup.training.images, setup.training.targets)}
    if setup.validation.images is not setup.training.images:
        fingerprints["validation"] = compute_fingerprint(setup.validation.images, setup.validation.targets)
    return fingerprints | {"fold": compute_fingerprint(subset=_list_fold_indices(setup))}


def _load_or_store_trial_config(
    directory: Path, new_config: TrialConfig, setup: TrainingSetup, backbone: SharedBackbone | None
) -> TrialConfig:
    """Return the trial config of the search in `directory`, which is `new_config` for a new search.

    Raises:
        OtherRunError: If that search has other data or another backbone, or its config is damaged.
    """
    path, fingerprints = directory / TRIAL_CONFIG_FILE, _compute_fingerprints(setup)
    backbone_digest = compute_digest(backbone and backbone.model)
    if not path.exists():
        contents = {
            "terms": new_config.to_json(),
            "fingerprints": fingerprints,
            "digests": {"backbone": backbone_digest},
        }
        with atomic_write.stage_files(directory, [TRIAL_CONFIG_FILE]) as staging_directory:
            (staging_directory / TRIAL_CONFIG_FILE).write_text(json.dumps(contents))
    try:
        stored = json.loads(path.read_text())
        stored_config, stored_backbone_digest = TrialConfig.from_json(stored["terms"]), stored["digests"]["backbone"]
    except (ValueError, KeyError, TypeError) as error:
        raise OtherRunError(f"{path} is damaged, so the search cannot be resumed.") from error
    if stored_backbone_digest != backbone_digest:
        raise OtherRunError(f"{directory} holds a search on other backbone weights.")
    if "fingerprints" in stored:
        difference = find_difference(stored["fingerprints"], fingerprints)
    else:  # Earlier releases stored exact digests of the data.
        differing_names = find_differing_keys(stored["digests"], _compute_digests(setup, backbone))
        difference = f"the digests of its {' and '.join(differing_names)} differ" if differing_names else None
    if difference:
        raise OtherRunError(f"{directory} holds a search on other data: {difference}.")
    return stored_config
