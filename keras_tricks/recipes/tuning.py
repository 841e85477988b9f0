"""`tune`: a hyperparameter search around the settings of `train`, followed by a run with the best trial's."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from keras_tricks._core import console
from keras_tricks._core.plotting import render_png
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.diagnostics.reporting import Section
from keras_tricks.recipes import evaluation, run_directory, splitting
from keras_tricks.recipes.backbone_loading import load_backbone
from keras_tricks.recipes.config import AUTO_BACKBONE, Backbone, SearchConfig, TrainConfig
from keras_tricks.recipes.run import Interrupted, Run

if TYPE_CHECKING:  # These modules import KerasTuner, which `import keras_tricks` must not.
    from keras_tricks.tuning.coarse_to_fine import Stage
    from keras_tricks.tuning.results import Results

FEATURE_TIME_FRACTION = 0.5  # Of `seconds`, at most, for a backbone's features.
MAX_LISTED_TRIALS = 30  # Rows in the terminal and the report. `trials.csv` has all trials.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TunedRun(Run):
    """A `Run` with the best trial's settings, and the results of the search. `tune` returns it.

    `save` also writes `trials.csv`, and adds the search to `run.json` and `report.html`.

    Attributes:
        trials: The results of all trials, best first.
        verdict: A sentence that compares the best trial with the default settings of `train`.

    Examples:
        >>> recipes.TunedRun.file_names
        ('trials.csv', 'model.keras', 'history.csv', 'report.html', 'sample.npz', 'run.json')
    """

    file_names: ClassVar[tuple[str, ...]] = run_directory.TUNED_RUN_FILES

    trials: "Results" = dataclasses.field(repr=False)
    verdict: str

    def _write_staged_files(self, directory: Path) -> None:
        self.trials.to_csv(directory / run_directory.TRIALS_FILE)
        super()._write_staged_files(directory)

    def _create_metadata(self) -> dict[str, Any]:
        return super()._create_metadata() | {"trials": self.trials.rows(), "verdict": self.verdict}


def tune(
    x: Any,
    y: Any,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    epochs: int | None = None,
    validation_data: tuple[Any, Any] | None = None,
    class_names: Sequence[str] | None = None,
    backbone: Backbone = AUTO_BACKBONE,
    strategy: str = "auto",
    resolution: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    listen: str | None = None,
    test_data: tuple[Any, Any] | None = None,
    groups: Any = None,
    refit: bool = False,
    verbose: bool = True,
    resume_directory: str | os.PathLike[str] | None = None,
    fit: str | Preparation | None = None,
    files: Mapping[str, Sequence[str]] | None = None,
    cache: bool = True,
) -> TunedRun:
    """Search the hyperparameters of `train` with `tuning.CoarseToFine`, then train with the best trial's.

    | Hyperparameter | Initial range | In `train` | Meaning |
    |---|---|---|---|
    | `rate_factor` | 0.25 to 4; 0.1 to 10 with a backbone | 1 | Multiplies the peak learning rate |
    | `augmentation` | 0 to 1 | 0 | At 1, adds 15° rotation, 15% shift and zoom, and erasing in half of the images |
    | `smoothing_factor` | 0 to 2 | 1 | From scratch only: multiplies the label smoothing |
    | `strategy` | `auto`, `all`, `top` | `auto` | With a backbone only: which layers `fine_tune` trains |

    On a CPU, the automatic backbone's strategies are `probe` and `top`.
    Flips and color jitter are not searched: as in `train`, a trial uses them only if they are label-preserving.
    The objective is validation accuracy, or balanced accuracy for imbalanced classes. Where `train` would
    cross-validate, every trial does.

    Args:
        x: Raw 0-255 images, channels last.
        y: A class index, a class name or a one-hot vector for each image.
        trials: The number of trials. By default 16, of which 8 are short. The final run is additional, and is as
            long as a full trial.
        seconds: A time budget for the whole call, instead of `trials`. The search gets a third of it, and is
            skipped if `seconds` is below 15.
        epochs: The epochs of a full trial. By default they start at those of `train`, and grow up to fourfold while
            the best trial still improves. With `seconds`, a trial is planned for an eighth of the search's time,
            and stopped after a quarter.
        validation_data: `(x_val, y_val)`, which selects the best trial. By default as in `train`.
        class_names: As in `train`.
        backbone: As in `train`. With `seconds`, `"auto"` gives the features at most half of the time.
        strategy: As in `train`. Unless it is `"auto"`, it is not searched.
        resolution: As in `train`.
        seed: Makes a search with a fixed number of trials in one process reproducible.
        workers: The number of worker processes. By default this process runs the trials.
        listen: A `"HOST:PORT"` at which workers with the search's token can connect, with `recipes.tuning.join`.
            See `tuning.workers.search`.
        test_data: As in `train`. Only the final model is scored on it.
        groups: As in `train`.
        refit: As in `train`. It applies to the final run.
        verbose: Whether to print progress.
        resume_directory: Where to store the search, so that the same call resumes after an interruption.
        fit: As in `train`.
        files: As in `train`.
        cache: As in `train`.

    Returns:
        The final run, with the results of all trials.

    Raises:
        Interrupted: After Ctrl-C, if a trial has finished. Its `run` has the best trial's model, which with
            cross-validation is that of the first fold.
        resume.OtherRunError: If `resume_directory` is in use, or holds a search with other arguments or data.

    Examples:
        >>> x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), "uint8"), np.arange(24) % 2
        >>> backbone = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
        >>> validation = x[16:], y[16:]
        >>> run = recipes.tune(x[:16], y[:16], trials=1, validation_data=validation, backbone=backbone, verbose=False)
        >>> len(run.trials), run.settings["best_trial"]
        (1, '0')
    """
    if trials is not None and seconds is not None:
        raise ValueError(f"Pass `trials` or `seconds`, not both. Received: trials={trials}, seconds={seconds}")
    config = TrainConfig(
        epochs=epochs,
        seconds=seconds,
        class_names=class_names,
        backbone=backbone,
        strategy=strategy,
        resolution=resolution,
        cache=cache,
        refit=refit,
        seed=seed,
        verbose=verbose,
        resume_directory=resume_directory,
        fit=fit,
    )
    splits = splitting.create_splits(
        x, y, validation_data=validation_data, test_data=test_data, groups=groups, files=files
    )
    return run_tuning(splits, config, SearchConfig(trials=trials, workers=workers, listen=listen))


def join(
    address: str,
    x: Any,
    y: Any,
    *,
    backbone: Backbone = AUTO_BACKBONE,
    strategy: str = "auto",
    resolution: int | None = None,
    workers: int | None = None,
    validation_data: tuple[Any, Any] | None = None,
    class_names: Sequence[str] | None = None,
    groups: Any = None,
    verbose: bool = True,
) -> None:
    """Run trials for the `tune` call that listens at `address`, until its search ends.

    The chief rejects a worker with other data or another backbone, and supplies the seed. On another machine than
    the chief's, set `KERAS_TRICKS_TOKEN` to the search's token.

    Args:
        address: The chief's `listen` argument, as `"HOST:PORT"`.
        x: The chief's images.
        y: The chief's labels.
        backbone: As passed to the chief.
        strategy: As passed to the chief.
        resolution: As passed to the chief.
        workers: The number of worker processes. By default this process runs the trials.
        validation_data: As passed to the chief.
        class_names: As passed to the chief.
        groups: As passed to the chief.
        verbose: Whether to print progress.
    """
    splits = splitting.create_splits(x, y, validation_data=validation_data, groups=groups)
    config = TrainConfig(
        backbone=backbone, strategy=strategy, resolution=resolution, class_names=class_names, verbose=verbose
    )
    run_worker(address, splits, config, workers)


def run_tuning(splits: splitting.Splits, config: TrainConfig, search_config: SearchConfig) -> TunedRun:
    """Run the stages of `training.run_training`, with a search before the folds are fitted."""
    from keras_tricks.recipes.search import open_search  # Imports KerasTuner.

    start_time = config.compute_start_time()
    max_trials = search_config.get_max_trials(config.seconds)
    task, splits = splitting.encode_splits(splits, config)
    with run_directory.acquire_lock(config.resume_directory):
        feature_seconds = config.seconds and config.seconds * FEATURE_TIME_FRACTION
        backbone = load_backbone(splits, task, config, feature_seconds, is_search=True)
        start_time += backbone.download_seconds
        recipe_arguments = {
            "recipe": "tune",
            "trials": max_trials,
            "seconds": config.seconds,
            "epochs": config.epochs,
            **backbone.request_arguments,
        }
        setup = splitting.prepare_splits(splits, task, config, recipe_arguments)
        if config.verbose:
            splitting.log_data_summary(setup)
        backbone.announce(setup)
        with open_search(setup, backbone, config, max_trials) as search:
            if backbone.shared is not None:
                backbone.shared.compute_features(setup, start_time + (feature_seconds or math.inf))
            result = search.run(search_config.workers, search_config.listen, start_time)
            trials = search.tuner.results()

    verdict = compare_with_baseline(trials, search.tuner.baseline)
    recipe_settings = {"budget_seconds": config.seconds, **backbone.settings, **search.get_best_settings()}
    sections = _create_report_sections(trials, search.tuner.stages, verdict)
    run = evaluation.calibrate_and_evaluate(setup, result, recipe_settings, sections)
    tuned_run = TunedRun(**vars(run), trials=trials, verdict=verdict)
    if config.verbose and trials:
        console.log_info(f"\n{trials.summary(MAX_LISTED_TRIALS)}\n{verdict}")
    if not tuned_run.finished:
        raise Interrupted(tuned_run)
    return tuned_run


def run_worker(address: str, splits: splitting.Splits, config: TrainConfig, worker_count: int | None) -> None:
    """Implement `join`: split the data with the chief's seed, and run its trials."""
    from keras_tricks.recipes import search  # Imports KerasTuner.

    task, splits = splitting.encode_splits(splits, config)
    seed, trial_config, chief_arguments = search.fetch_chief_settings(address)
    backbone = load_backbone(splits, task, config, None, is_search=True, earlier_arguments=chief_arguments)
    setup = splitting.prepare_splits(splits, task, dataclasses.replace(config, seed=seed), backbone.request_arguments)
    search.join_search(address, setup, backbone.shared, trial_config, worker_count)


def compare_with_baseline(trials: "Results", baseline: Mapping[str, Any]) -> str:
    """Return `TunedRun.verdict`. `baseline` holds the hyperparameter values that `train` uses."""
    if not trials or trials[0].score is None:
        return "No trial ended with a score, so the run has `train`'s own settings."
    best = trials[0]
    baseline_trials = [trial for trial in trials if trial.values == baseline and trial.score is not None]
    if not baseline_trials:
        return f"Trial {best.trial_id} won. No trial with `train`'s own settings has a score to compare it with."
    if baseline_trials[0] is best:
        return f"`train`'s own settings won (trial {best.trial_id}), so the search found nothing better."
    baseline_name = f"`train`'s own settings (trial {baseline_trials[0].trial_id})"
    if trials.standing(baseline_trials[0]) == "tied":
        return f"The winner, trial {best.trial_id}, is tied with {baseline_name}, so the search showed no gain."
    trained_longer = 0 < max(trial.epochs for trial in baseline_trials) < best.epochs
    return f"The winner, trial {best.trial_id}, beat {baseline_name}{', but with more epochs' * trained_longer}."


def _create_report_sections(trials: "Results", stages: Sequence["Stage"], verdict: str) -> list[Section]:
    if not trials:
        return []
    stage_rows = [
        (
            stage.kind,
            stage.epochs,
            ", ".join(f"{name} {value_range}" for name, value_range in stage.ranges.items()),
            " ".join(stage.reasons),
        )
        for stage in stages
    ]
    sentences = [
        f"The best of {len(trials)} trials come first. {run_directory.TRIALS_FILE} lists them all.",
        trials.note,
        verdict,
        *(f"Note that {edge}" for edge in trials.edges),
    ]
    plots = {"The score against each hyperparameter": render_png(trials.plot())}
    return [
        Section("The search", header=("Stage", "Epochs", "Ranges", "Reason"), rows=stage_rows),
        Section("The trials", " ".join(sentences), *trials.table(MAX_LISTED_TRIALS), plots),
    ]
