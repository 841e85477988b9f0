"""Inference with a trained run: predicting on image files, and exporting for serving."""

import csv
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_tricks import export
from keras_tricks._core import atomic_write, console
from keras_tricks._core.inference import create_predictor
from keras_tricks.data import data_warning
from keras_tricks.data.images import decoding, discovery
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.export.signature import MAX_EXAMPLES
from keras_tricks.recipes import run_directory
from keras_tricks.recipes.run import Run
from keras_tricks.resume import run_status
from keras_tricks.tasks import Classification

PREDICTION_BATCH_SIZE = 256  # Images. A block of decoded images may be far larger.
CSV_HEADER = ("path", "label", "probability")
# The numeric cells of a row that `Predictions.iter_rows` yields, joined by commas.
_PROBABILITY_CELLS_PATTERN = re.compile(r"[01]\.\d{4}((,[01]\.\d{6}){2,})?")


class Predictions(NamedTuple):
    """The result of `predict_files`.

    Attributes:
        paths: The files that were read.
        labels: The predicted class name for each path.
        probabilities: One row per path.
        class_names: One name per column of `probabilities`.
        skipped: The reason for each unreadable file or directory.
    """

    paths: list[Path]
    labels: list[str]
    probabilities: np.ndarray
    class_names: list[str]
    skipped: dict[Path, str]

    def iter_rows(self, all_classes: bool) -> Iterator[list[str]]:
        """Yield the CSV header, then one row per path. `all_classes` adds a probability column per class."""
        class_columns = [console.escape_csv_formula(name) for name in self.class_names]
        if not set(class_columns).isdisjoint(CSV_HEADER):  # A class named "label" must not shadow that column.
            class_columns = [f"class {name}" for name in class_columns]
        yield [*CSV_HEADER, *(class_columns if all_classes else ())]
        for path, label, row in zip(self.paths, self.labels, self.probabilities, strict=True):
            class_cells = [f"{probability:.6f}" for probability in row] if all_classes else []
            yield [
                console.escape_csv_formula(str(path), "./"),
                console.escape_csv_formula(label),
                f"{row.max():.4f}",
                *class_cells,
            ]

    def write_csv(self, path: Path, all_classes: bool) -> None:
        """Write the rows to `path` atomically, if `validate_csv_path` allows it."""
        validate_csv_path(path)
        path = path.resolve()
        with (
            atomic_write.stage_files(path.parent, [path.name]) as staging,
            (staging / path.name).open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        ):
            csv.writer(file).writerows(self.iter_rows(all_classes))


def predict_files(directory: Path, paths: Sequence[Path]) -> Predictions:
    """Predict with the run in `directory` on image files, and on the images below directories.

    Entries that are not images are reported with a `DataWarning`.
    """
    files, skipped, ignored = discovery.collect_files(paths)
    run = run_directory.load_run(directory)
    decoder = _create_decoder(files, run.preparation)
    predict, rows = create_predictor(run.model), list[np.ndarray]()
    for images, unreadable in decoder.decode_blocks():
        skipped |= unreadable
        for start in range(0, len(images), PREDICTION_BATCH_SIZE):
            rows.extend(predict(images[start : start + PREDICTION_BATCH_SIZE])[0])
    for path, reason in ignored.items():
        data_warning.issue_warning(f"ignored {path}: {reason}")
    if decoder.warnings_by_file:
        data_warning.issue_warning(data_warning.describe_incomplete_files(decoder.warnings_by_file))
    decoded_paths = [Path(file) for file in files if file not in skipped]
    reasons_by_path = {Path(file): reason for file, reason in skipped.items()}
    probabilities = np.array(rows)
    labels = Classification(run.class_names).decode_predictions(probabilities)
    return Predictions(decoded_paths, labels, probabilities, run.class_names, reasons_by_path)


def validate_csv_path(path: Path) -> None:
    """Raise `OSError` unless `path` is a new file, an empty file, or holds unedited predictions.

    Nothing else is replaced: after the shell expands `--csv *.jpg`, `path` is one of the user's images.
    """
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise OSError(f"Cannot write {path}: --csv must be a file name in an existing directory.")
    if path.exists() and path.stat().st_size and not _is_prediction_csv(path):
        raise FileExistsError(f"{path} exists and holds no predictions, or edited ones. Choose another name for --csv.")


def export_run(
    run: Run | str | os.PathLike[str],
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    pictures: Sequence[str | os.PathLike[str]] = (),
    overwrite: bool = False,
) -> export.Export:
    """Export a run's model for serving, with its class names and its image preparation.

    This is `export.write` with the arguments that the run stores. No image is written to the export.

    Args:
        run: The result of `train` or `tune`, or the directory in which it was saved.
        path: The output directory, or a file name that ends in `.tflite` or `.onnx`.
        format: `"savedmodel"`, `"tflite"` or `"onnx"`. By default the suffix of `path` decides, and
            otherwise it is `"savedmodel"`.
        pictures: Image files or directories on which to verify the export. By default the run's `sample`.
        overwrite: Whether to replace an existing export.

    Returns:
        The paths of the written files, and the result of the verification.

    Raises:
        FileNotFoundError: If `run` is a directory without `run.json` or `model.keras`.
        ValueError: If the run's files are damaged, or none of `pictures` can be read.

    Examples:
        >>> x, y = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), "uint8"), np.arange(24) % 2
        >>> backbone = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
        >>> run = recipes.train(x[:16], y[:16], validation_data=(x[16:], y[16:]), backbone=backbone, verbose=False)
        >>> recipes.export_run(run, "serving").format
        'savedmodel'
    """
    if isinstance(run, Run):
        loaded = run_directory.LoadedRun(run.model, run.class_names, run.get_preparation(), run.finished)
        if not run.finished:
            run_status.warn_unfinished("The run's model")
    else:
        loaded = run_directory.load_run(Path(run))
    if pictures:
        image_paths = [pictures] if isinstance(pictures, (str, os.PathLike)) else pictures
        images = _decode_verification_images(list(map(Path, image_paths)), loaded.preparation)
    else:
        images = run.sample if isinstance(run, Run) else run_directory.read_sample(Path(run), loaded.preparation.shape)
    return export.write(
        loaded.model,
        path,
        images,
        format,
        class_names=loaded.class_names,
        fit=loaded.preparation,
        finished=loaded.finished,
        overwrite=overwrite,
    )


def _create_decoder(files: Sequence[str], preparation: Preparation) -> decoding.Decoder:
    if preparation.channels not in (1, 3):
        raise ValueError(f"The model takes {preparation.channels} channels, but image files decode to 1 or 3.")
    return decoding.Decoder(files, preparation)


def _decode_verification_images(paths: Sequence[Path], preparation: Preparation) -> np.ndarray:
    """Decode an evenly spaced subset of the images in `paths`, as many as an export is verified on."""
    files, _, _ = discovery.collect_files(paths)
    stride = math.ceil(len(files) / MAX_EXAMPLES)
    blocks, errors = zip(*_create_decoder(files[::stride], preparation).decode_blocks(), strict=True)
    images: np.ndarray = np.concatenate(blocks)
    if not len(images):
        file, reason = next(iter(errors[0].items()))
        raise ValueError(f"None of the images can be read. {file}: {reason}")
    return images


def _is_prediction_csv(path: Path) -> bool:
    """Return whether the header and every row have exactly the format of `Predictions.iter_rows`."""
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        if file.read(len(prefix := ",".join(CSV_HEADER))) != prefix:
            return False
        file.seek(0)
        rows, row_count = csv.reader(file), 0
        try:
            header = next(rows)
            for row in rows:
                if len(row) != len(header) or not _PROBABILITY_CELLS_PATTERN.fullmatch(",".join(row[2:])):
                    return False
                row_count += 1
        except csv.Error:
            return False
    return tuple(header[: len(CSV_HEADER)]) == CSV_HEADER and row_count > 0
