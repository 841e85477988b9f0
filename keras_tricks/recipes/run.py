"""`Run`: the result of a recipe, its files, and its summary for the terminal and the report."""

import csv
import dataclasses
import json
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks._version import __version__
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.diagnostics import Findings, reporting
from keras_tricks.diagnostics.reporting import Evaluation, Headline, ReportContents, Section
from keras_tricks.metrics.scores import Score
from keras_tricks.recipes import run_directory
from keras_tricks.tasks.imbalance import describe_imbalance

UNFINISHED_WARNING = "This model is unfinished: its training was interrupted. The same command resumes it."


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A trained model with its scores, curves and settings. `train` returns it.

    Attributes:
        model: Maps raw 0-255 images to probabilities. It is uncompiled, and has only built-in Keras layers.
        history: The logs of each epoch. With cross-validation, a refit or an ensemble, those of the first model.
        class_names: The classes, in the order of the model's outputs.
        scores: The score for `"validation"`, and for `"test"` if there was test data. The metric is accuracy, or
            balanced accuracy if the classes are imbalanced.
        scored: A sentence that states which model each score describes.
        member_scores: For an ensemble, the `scores` of each member alone. Otherwise empty.
        findings: Problems that the curves and the validation predictions indicate, each with advice.
        evaluation: The confusion counts, per-class scores and most confident errors on the validation images.
        settings: What the recipe chose, such as the number of folds, the network's width and the seed.
        seconds: The wall time, including the time before an interruption.
        temperature: The calibration temperature, by which the model's logits have been divided.
        priors: The class distribution that the model's probabilities assume.
        augmented_batch: An image grid of training images under the augmentation policy, or None without a policy.
        sample: Up to 32 validation images, on which `export_run` verifies an export.
        finished: False if Ctrl-C interrupted training.
        warnings: Warnings about the data, such as images that two splits share or classes that a split lacks.
        left_out: The evidence against each augmentation that was excluded because it might change a label.
        skipped: The reason for each file that the `keras-tricks` command could not use.
        imbalance: None, or for imbalanced classes the `"ratio"` of the largest class to the smallest, the
            `"remedy"`, and the plain `"accuracy"` of each split.
        sections: Additional sections of the report.
        preparation: How image files are converted to the model's input.
        file_names: The files that `save` writes.

    Examples:
        >>> x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), "uint8"), np.arange(24) % 2
        >>> backbone = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
        >>> run = recipes.train(x[:16], y[:16], validation_data=(x[16:], y[16:]), backbone=backbone, verbose=False)
        >>> run.scores["validation"].images
        8
        >>> sorted(path.name for path in run.save("runs/first").iterdir())
        ['history.csv', 'model.keras', 'report.html', 'run.json', 'sample.npz']
    """

    file_names: ClassVar[tuple[str, ...]] = run_directory.RUN_FILES

    model: keras.Model
    history: dict[str, list[float]] = dataclasses.field(repr=False)
    class_names: list[str]
    scores: dict[str, Score]
    scored: str
    member_scores: list[dict[str, Score]] = dataclasses.field(repr=False)
    findings: Findings = dataclasses.field(repr=False)
    evaluation: Evaluation = dataclasses.field(repr=False)
    settings: dict[str, Any] = dataclasses.field(repr=False)
    seconds: float
    temperature: float
    priors: list[float] = dataclasses.field(repr=False)
    augmented_batch: np.ndarray | None = dataclasses.field(repr=False)
    sample: np.ndarray = dataclasses.field(repr=False)
    finished: bool = True
    warnings: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict, repr=False)
    imbalance: dict[str, Any] | None = None
    sections: Sequence[Section] = dataclasses.field(default=(), repr=False)
    preparation: Preparation | None = dataclasses.field(default=None, repr=False)

    def save(self, directory: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the files in `file_names` atomically: all of them, or none.

        Args:
            directory: The output directory. It is created if necessary.
            overwrite: Whether to replace an existing run. An unfinished run never replaces a finished one.

        Returns:
            `directory`.

        Raises:
            FileExistsError: If `directory` holds a file that may not be replaced.
            resume.OtherRunError: If another process is training in `directory`.
        """
        directory = Path(directory)
        with run_directory.acquire_lock(directory):
            if not self.finished and run_directory.holds_finished_run(directory):
                raise FileExistsError(
                    f"{directory} already holds a finished run, and this run is unfinished. Choose another directory."
                )
            run_directory.validate_replacement(directory, self.file_names, overwrite)
            self.write_files(directory)
        return directory

    def write_files(self, directory: Path) -> None:
        """Write the files like `save`, for a caller that holds the lock and has validated the replacement.

        Args:
            directory: The output directory, which must exist.
        """
        with run_directory.replace_files(directory, self.file_names) as staging_directory:
            self._write_staged_files(staging_directory)

    def get_preparation(self) -> Preparation:
        """Return how image files are converted to the model's input.

        Returns:
            `preparation`, or if that is None the default for the model's input shape.
        """
        _, height, width, channels = self.model.input_shape
        return self.preparation or Preparation((height, width), self.settings["fit"], channels)

    def _write_staged_files(self, directory: Path) -> None:
        metadata = self._create_metadata()
        self.model.save(directory / run_directory.MODEL_FILE)
        with (directory / run_directory.HISTORY_FILE).open("w", newline="", encoding="utf-8") as file:
            rows = ((epoch, *values) for epoch, values in enumerate(zip(*self.history.values(), strict=True)))
            csv.writer(file).writerows([("epoch", *self.history), *rows])
        html = reporting.render_page(_create_report_contents(self, metadata["versions"]))
        (directory / run_directory.REPORT_FILE).write_text(html, encoding="utf-8", errors="backslashreplace")
        np.savez_compressed(directory / run_directory.SAMPLE_FILE, x=self.sample)
        metadata_json = json.dumps(metadata, indent=2, default=Score.to_json)
        (directory / run_directory.METADATA_FILE).write_text(metadata_json + "\n", encoding="utf-8")

    def _create_metadata(self) -> dict[str, Any]:
        """Return the contents of `run.json`."""
        return {
            "format_version": run_directory.FORMAT_VERSION,
            "finished": self.finished,
            "classes": self.class_names,
            "preparation": self.get_preparation().to_json(),
            "scores": self.scores,
            "scored": self.scored,
            "member_scores": self.member_scores,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "imbalance": self.imbalance,
            "temperature": self.temperature,
            "priors": self.priors,
            "left_out": self.left_out,
            "seconds": round(self.seconds, 1),
            "settings": self.settings,
            "versions": {
                "keras-tricks": __version__,
                "keras": keras.version(),
                backend.NAME: sys.modules[backend.NAME].__version__,
                "python": platform.python_version(),
            },
            "warnings": self.warnings,
            "skipped": {str(path): reason for path, reason in self.skipped.items()},
        }


class Interrupted(KeyboardInterrupt):
    """Raised by `train` and `tune` after Ctrl-C, with the model so far.

    Args:
        run: The unfinished run.

    Attributes:
        run: The model so far, with its scores. Its `finished` is False.

    Examples:
        >>> def train_and_save(x, y):
        ...     try:
        ...         run = recipes.train(x, y, seconds=600, resume_directory="state")
        ...     except recipes.Interrupted as interrupted:
        ...         run = interrupted.run
        ...     run.save("runs/first", overwrite=True)
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run


def describe_training(run: Run) -> str:
    """Return a sentence with the number of training images and the wall time."""
    ensemble_clause = f"an ensemble of {len(run.member_scores)} " if run.member_scores else ""
    return f"Trained {ensemble_clause}on {run.settings['training_images']:,} images in {run.seconds:.0f} s."


def create_headlines(run: Run) -> list[Headline]:
    """Return the scores to show first, in the terminal and in the report."""
    headlines = []
    for split_name, score in run.scores.items():
        headlines.append(Headline.from_score(split_name, score))
        if run.imbalance:
            headlines.append(Headline.from_score(split_name, run.imbalance["accuracy"][split_name]))
        # A refit trains new members, which have no validation score of their own.
        if run.member_scores and (split_name == "validation" or not run.settings["refitted"]):
            best_scores = max(run.member_scores, key=lambda scores: scores["validation"].value)
            headline = Headline.from_score(split_name, best_scores[split_name])
            headlines.append(headline._replace(label=f"{headline.label} of the member that was best on validation"))
    return headlines


def list_decisions(run: Run) -> list[str]:
    """Return sentences on the backbone, the excluded augmentations, class imbalance, and what was scored."""
    sentences = [reason] if (reason := run.settings.get("backbone_reason")) else []
    sentences += [f"Excluded {augmentation}: {reason}." for augmentation, reason in run.left_out.items()]
    if run.imbalance:
        sentences.append(describe_imbalance(run.imbalance))
    return [*sentences, run.scored]


def _create_report_contents(run: Run, versions: dict[str, Any]) -> ReportContents:
    notes = [describe_training(run), *list_decisions(run)]
    if run.settings["refitted"] and run.history:
        source = "the first fold's" if run.settings["folds"] > 1 else "the earlier model's"
        notes.append(f"The curves are {source}, and not the saved model's.")
    if run.member_scores and run.history:
        notes.append("The curves are the first member's.")
    if run.history and "label_smoothing" in run.settings:
        notes.append("The curves are measured without TTA and calibration, and the loss includes label smoothing.")
    if run.skipped:
        notes.append(f"Skipped: {len(run.skipped):,}, listed in run.json.")
    return ReportContents(
        title="Training report" if run.finished else "Training report (unfinished run)",
        history=run.history,
        findings=[finding for finding in run.findings if finding not in run.evaluation.findings],
        headlines=create_headlines(run),
        warnings=run.warnings if run.finished else [UNFINISHED_WARNING, *run.warnings],
        notes=notes,
        augmented_batch=run.augmented_batch,
        evaluation=run.evaluation,
        sections=run.sections,
        settings=run.settings | versions,
    )
