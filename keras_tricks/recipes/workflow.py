"""Loads data, trains and saves in one locked output directory, resuming the unfinished run that it holds."""

import contextlib
import dataclasses
import functools
import itertools
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_tricks.data.images import preparation
from keras_tricks.data.loading import LoadedData
from keras_tricks.recipes import resume_state, run_directory
from keras_tricks.recipes.config import TrainConfig
from keras_tricks.recipes.relative_paths import PathRewriter
from keras_tricks.recipes.run import Interrupted, Run
from keras_tricks.recipes.splitting import Splits
from keras_tricks.resume.storage import DirectoryLockedError, OtherRunError

STATE_DIRECTORY = ".keras-tricks-unfinished"  # Inside the output directory, until the run is finished.


class SavedRun(NamedTuple):
    """The result of a `Workflow`.

    Attributes:
        run: The run, which may be unfinished.
        directory: Where the run's files are.
        output_directory: Differs from `directory` if it holds a finished run that the unfinished `run` did not replace.
    """

    run: Run
    directory: Path
    output_directory: Path


@dataclasses.dataclass
class Workflow:
    """One invocation of `keras-tricks train` or `tune`.

    Args:
        load_data: Loads the data with the given version of the image preparation.
        recipe: `training.run_training`, or `tuning.run_tuning` with its `search_config` bound.
        config: The recipe's config. The workflow sets its `class_names` and `resume_directory`.
        file_names: The files that the recipe's result writes.
        data_path: The data directory or file. Stored paths are relative to it.
        labels_path: The CSV file of labels, if that is not `data_path`.
        overwrite: Whether to replace a finished run, another run's resume state, or damaged resume state.
    """

    load_data: Callable[[int], LoadedData]
    recipe: Callable[[Splits, TrainConfig], Run]
    config: TrainConfig
    file_names: Sequence[str]
    data_path: Path | None
    labels_path: Path | None
    overwrite: bool

    def __post_init__(self) -> None:
        self.load_data = functools.lru_cache(maxsize=1)(self.load_data)
        self._start_time = time.monotonic()

    def run_in_directory(self, output_directory: Path) -> SavedRun:
        """Lock `output_directory` from before the data is loaded until the last file is written."""
        with run_directory.acquire_lock(output_directory):
            self._validate_output(output_directory, self.overwrite)
            run = self._train_or_resume(output_directory, (resume_state.DamagedStateError, OtherRunError))
            return self._save_run(run, output_directory, self.overwrite)

    def run_in_default_directory(self, parent_directory: Path) -> SavedRun:
        """Resume this run if it is in `parent_directory`, or else use a new directory there, named after the data."""
        name = "sample" if self.data_path is None else self.data_path.resolve().stem or "run"
        with run_directory.create_directory_provisionally(parent_directory):
            for directory in _list_numbered_directories(parent_directory, name):
                if saved_run := self._resume_if_same_run(directory):
                    return saved_run
            self.load_data(preparation.PREPARATION_VERSION)  # First, so that invalid data creates no directory.
            with _claim_new_directory(parent_directory, name) as directory:
                return self._save_run(self._train_or_resume(directory, ()), directory, overwrite=False)

    def _resume_if_same_run(self, directory: Path) -> SavedRun | None:
        if not _is_resumable(directory):
            return None
        # Before the lock, so that a command for which this is the same run is not locked out while the data loads.
        self.load_data(resume_state.read_preparation_version(directory / STATE_DIRECTORY))
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(run_directory.acquire_lock(directory))
                if not _is_resumable(directory):  # Another process has finished it in the meantime.
                    return None
                self._validate_output(directory, overwrite=False)
                run = self._train_or_resume(directory, (resume_state.DamagedStateError,))
            except OtherRunError, FileExistsError:
                return None
            return self._save_run(run, directory, overwrite=False)

    def _validate_output(self, directory: Path, overwrite: bool) -> None:
        for input_path, name in itertools.product(filter(None, (self.data_path, self.labels_path)), self.file_names):
            if input_path.resolve() == (directory / name).resolve():
                raise FileExistsError(f"The run's {name} would replace its input {input_path}. Choose another --out.")
        is_resuming = resume_state.has_state(directory / STATE_DIRECTORY)
        run_directory.validate_replacement(directory, self.file_names, overwrite, is_resuming)

    def _train_or_resume(self, directory: Path, clearable_errors: tuple[type[ValueError], ...]) -> Run:
        """Train or resume. With `overwrite`, resume state that raises one of `clearable_errors` is deleted."""
        state_directory = directory / STATE_DIRECTORY
        try:
            return self._call_recipe(state_directory)
        except DirectoryLockedError:
            raise
        except clearable_errors as error:
            if not self.overwrite:
                raise type(error)(f"{error} With --overwrite, this command replaces it.") from error
        shutil.rmtree(state_directory)
        return self._call_recipe(state_directory)

    def _call_recipe(self, state_directory: Path) -> Run:
        data = self.load_data(resume_state.read_preparation_version(state_directory))
        data_path = self.data_path or Path()
        if data_path.is_file():
            rewriter = PathRewriter(data_path.parent, data_path)
        else:
            rewriter = PathRewriter(data_path, self.labels_path)
        splits = {
            name: dataclasses.replace(split, paths=split.paths and list(map(rewriter.rewrite_path, split.paths)))
            for name, split in data.splits.items()
        }
        config = dataclasses.replace(
            self.config,
            class_names=data.class_names,
            resume_directory=state_directory,
            loading_seconds=time.monotonic() - self._start_time,
        )
        try:
            run = self.recipe(splits, config)
        except Interrupted as interrupted:
            run = interrupted.run
        skipped = {
            Path(rewriter.rewrite_path(path)): rewriter.rewrite_message(reason) for path, reason in data.skipped.items()
        }
        warnings = list(map(rewriter.rewrite_message, [*data.warnings, *run.warnings]))
        return dataclasses.replace(run, skipped=skipped, warnings=warnings)

    def _save_run(self, run: Run, directory: Path, overwrite: bool) -> SavedRun:
        fallback_directory = directory / STATE_DIRECTORY / "run"
        if not run.finished and run_directory.holds_finished_run(directory):
            return SavedRun(run, run.save(fallback_directory, overwrite=True), directory)
        try:
            self._validate_output(directory, overwrite)  # A file may have been created during training.
        except FileExistsError as error:
            run.save(fallback_directory, overwrite=True)
            raise FileExistsError(f"{error} This run's files are in {fallback_directory}.") from error
        run.write_files(directory)
        if run.finished:
            shutil.rmtree(directory / STATE_DIRECTORY)
        return SavedRun(run, directory, directory)


def _is_resumable(directory: Path) -> bool:
    return resume_state.has_state(directory / STATE_DIRECTORY) and not run_directory.holds_finished_run(directory)


def _list_numbered_directories(parent_directory: Path, name: str) -> list[Path]:
    """Return those of `name`, `name-2`, `name-3` and so on that exist in `parent_directory`, in that order."""
    pattern = re.compile(rf"{re.escape(name)}(-\d+)?")
    matches = (path for path in parent_directory.iterdir() if pattern.fullmatch(path.name) and path.is_dir())
    return sorted(matches, key=lambda path: (len(path.name), path.name))


@contextlib.contextmanager
def _claim_new_directory(parent_directory: Path, name: str) -> Iterator[Path]:
    """Create and lock the first of `name`, `name-2`, `name-3` and so on that is not in `parent_directory`."""
    for number in itertools.count(1):
        directory = parent_directory / (name if number == 1 else f"{name}-{number}")
        with contextlib.ExitStack() as stack:
            if directory.exists(follow_symlinks=False):
                continue
            try:
                stack.enter_context(run_directory.acquire_lock(directory))
            except DirectoryLockedError:
                continue
            if all(path.name == run_directory.LOCK_FILE for path in directory.iterdir()):
                yield directory
                return
