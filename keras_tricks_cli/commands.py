"""The commands. Each passes its arguments to the library, prints the result, and returns the exit status."""

import csv
import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_tricks_cli import terminal

if TYPE_CHECKING:  # At run time, `keras_tricks` is imported after `terminal.import_keras_quietly`.
    from keras_tricks.data.loading import LoadedData
    from keras_tricks.recipes import Run
    from keras_tricks.recipes.config import TrainConfig
    from keras_tricks.recipes.splitting import Splits

DEFAULT_PARENT_DIRECTORY = Path("runs")
MAX_LISTED_SKIPPED_FILES = 20  # Lines on stderr. `run.json` lists them all.
DEFAULT_PHOTOGRAPH_SIDE = 224  # Pixels, unless a backbone was trained on another size.
MIN_BACKBONE_SIDE = 64  # Pixels. Images of a smaller --size are upscaled for a backbone.


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The arguments that `train` and `tune` share. `parser._add_run_arguments` describes each."""

    data: Path | None
    labels: Path | None
    label_pattern: str | None
    label_column: str | None
    group_column: str | None
    split_column: str | None
    output_directory: Path | None
    backbone: str | None
    strategy: str
    size: int | None
    fit: str | None
    cache: bool
    refit: bool
    seed: int | None
    overwrite: bool

    def validate_data_path(self) -> None:
        """Report a mistyped path before the seconds that importing Keras takes."""
        if self.data is not None and not self.data.exists():
            raise FileNotFoundError(f"{self.data} does not exist.")

    def create_config(self, epochs: int | None, minutes: float | None, ensemble: int = 1) -> "TrainConfig":
        from keras_tricks.recipes.config import TrainConfig

        return TrainConfig(
            epochs=epochs,
            seconds=minutes and minutes * 60,
            ensemble=ensemble,
            backbone=self.backbone,
            strategy=self.strategy,
            resolution=self.size if self.size and self.size >= MIN_BACKBONE_SIDE else None,
            cache=self.cache,
            refit=self.refit,
            seed=self.seed,
            fit=self.fit,
        )

    def load_data(self, preparation_version: int) -> "LoadedData":
        from keras_tricks import finetune
        from keras_tricks.data import loading

        max_size: int | None = DEFAULT_PHOTOGRAPH_SIDE
        if self.backbone is not None and self.backbone != "auto":
            max_size = max(finetune.preferred_size(self.backbone) or [DEFAULT_PHOTOGRAPH_SIDE])
        elif preparation_version == 1:  # Such a run was started from scratch, with the size of `load_folder`.
            max_size = None
        data = loading.load_data(
            self.data,
            self.size,
            verbose=True,
            fit=self.fit,
            cache=self.cache,
            labels=self.labels,
            label_pattern=self.label_pattern,
            label_column=self.label_column,
            group_column=self.group_column,
            split_column=self.split_column,
            version=preparation_version,
            max_default_size=max_size,
        )
        terminal.log_skipped_files(data.skipped, MAX_LISTED_SKIPPED_FILES)
        return data


def run_train(epochs: int | None, minutes: float | None, ensemble: int, **run_arguments: Any) -> int:
    options = RunOptions(**run_arguments)
    options.validate_data_path()
    terminal.import_keras_quietly()
    from keras_tricks.recipes import Run, training

    config = options.create_config(epochs, minutes, ensemble)
    return _run_workflow(options, training.run_training, config, Run.file_names)


def run_tune(
    trials: int | None,
    minutes: float | None,
    epochs: int | None,
    workers: int | None,
    listen: str | None,
    join: str | None,
    **run_arguments: Any,
) -> int:
    options = RunOptions(**run_arguments)
    if workers == 0 and not listen:
        raise ValueError("--workers 0 runs no trials on this machine, so it needs --listen.")
    chief_arguments = {
        "--trials": trials,
        "--minutes": minutes,
        "--epochs": epochs,
        "--out": options.output_directory,
        "--seed": options.seed,
    }
    if join and (conflicts := [name for name, value in chief_arguments.items() if value is not None]):
        raise ValueError(f"With --join, the chief sets {' and '.join(conflicts)}. Omit that here.")
    options.validate_data_path()
    terminal.import_keras_quietly()
    if join:
        return _join_search(options, join, workers)
    from keras_tricks.recipes import TunedRun, tuning
    from keras_tricks.recipes.config import SearchConfig

    search_config = SearchConfig(trials=trials, workers=workers, listen=listen)
    run_recipe = functools.partial(tuning.run_tuning, search_config=search_config)
    return _run_workflow(options, run_recipe, options.create_config(epochs, minutes), TunedRun.file_names)


def run_predict(run_directory: Path, paths: Sequence[Path], csv_path: Path | None, all_classes: bool) -> int:
    """The exit status is 1 if any file could not be read."""
    terminal.import_keras_quietly()
    from keras_tricks.recipes import inference

    if csv_path is not None:
        inference.validate_csv_path(csv_path)
    with terminal.log_data_warnings():
        predictions = inference.predict_files(run_directory, paths)
    terminal.log_skipped_files(predictions.skipped)
    if not predictions.paths:
        return 1
    if csv_path is None:
        terminal.use_utf8_if_redirected()
        rows = (map(terminal.escape_unprintable, row) for row in predictions.iter_rows(all_classes))
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    else:
        predictions.write_csv(csv_path, all_classes)
        _print_line(f"Wrote {len(predictions.paths):,} predictions to {csv_path}")
    return 1 if predictions.skipped else 0


def run_export(
    run_directory: Path, format: str | None, output_path: Path | None, image_paths: Sequence[Path], overwrite: bool
) -> int:
    if "keras" not in sys.modules:  # A run loads on any backend, and the others would have to start TensorFlow too.
        os.environ["KERAS_BACKEND"] = "tensorflow"
    terminal.import_keras_quietly()
    from keras_tricks.recipes import export_run

    if output_path is None:
        named_directory = run_directory.resolve() if run_directory.name in ("", "..") else run_directory
        output_path = named_directory.parent / f"{named_directory.name}-{format or 'savedmodel'}"
    with terminal.log_data_warnings(deferred=True), terminal.suppress_native_logs():
        exported = export_run(run_directory, output_path, format, pictures=image_paths, overwrite=overwrite)
    _print_line(
        f"Verified against model.keras on {exported.examples:,} images: "
        f"no probability differs by more than {exported.largest_difference:.1e}"
    )
    artifact_names = " and ".join(path.name for path in (exported.description, exported.script) if path)
    _print_line(f"Wrote {exported.model} ({exported.format}), with {artifact_names}")
    if exported.script:
        _print_line(f"To predict: python {shlex.quote(str(exported.script))} IMAGE...")
    return 0


def run_diagnose(history_path: Path, num_classes: int | None) -> int:
    """The exit status is 0 whatever is found, since findings are advice."""
    terminal.import_keras_quietly()
    from keras_tricks.diagnostics import diagnose

    with terminal.log_data_warnings():
        print(diagnose(history_path, num_classes=num_classes))
    return 0


def _run_workflow(
    options: RunOptions,
    run_recipe: Callable[["Splits", "TrainConfig"], "Run"],
    config: "TrainConfig",
    file_names: Sequence[str],
) -> int:
    from keras_tricks.recipes.workflow import Workflow

    workflow = Workflow(
        options.load_data, run_recipe, config, file_names, options.data, options.labels, options.overwrite
    )
    with terminal.log_data_warnings():
        if options.output_directory is None:
            saved = workflow.run_in_default_directory(DEFAULT_PARENT_DIRECTORY)
        else:
            saved = workflow.run_in_directory(options.output_directory)
    _print_run_summary(saved.run, saved.directory)
    if saved.run.finished:
        return 0
    message = "interrupted. The saved model is unfinished. Run the same command again to resume."
    if saved.directory != saved.output_directory:
        message += f" Until then, {saved.output_directory} keeps its finished run."
    raise KeyboardInterrupt(message)


def _join_search(options: RunOptions, address: str, worker_count: int | None) -> int:
    from keras_tricks.data.images import preparation
    from keras_tricks.recipes import tuning

    with terminal.log_data_warnings():
        data = options.load_data(preparation.PREPARATION_VERSION)
        splits = {name: split for name, split in data.splits.items() if name != "test"}
        config = dataclasses.replace(options.create_config(None, None), class_names=data.class_names)
        tuning.run_worker(address, splits, config, worker_count)
    print("The search has ended. The chief has its results.")
    return 0


def _print_run_summary(run: "Run", directory: Path) -> None:
    from keras_tricks.recipes.run import create_headlines, describe_training, list_decisions

    print(f"\n{describe_training(run)}")
    if run.skipped:
        print(f"Skipped: {len(run.skipped):,}, listed in run.json")
    for label, value, detail in create_headlines(run):
        print(f"{label.capitalize()}: {value} ({detail})")
    for sentence in list_decisions(run):
        _print_line(sentence)
    if run.findings:
        print(f"\n{run.findings}\n")
    _print_line(f"Wrote {', '.join(run.file_names)} to {directory}")


def _print_line(text: str) -> None:
    print(terminal.escape_unprintable(text))
