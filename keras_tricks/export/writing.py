"""Converts a model in a temporary directory, verifies it, and only then copies it to the output directory."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_tricks._core import atomic_write
from keras_tricks._core.model.preprocessing import include_preprocessing
from keras_tricks._core.validation import create_argument_error
from keras_tricks._version import __version__
from keras_tricks.augment import AugmentedModel
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.export import conversion, formats, verification
from keras_tricks.export.destination import MANIFEST_FILE, SCRIPT_FILE, Destination
from keras_tricks.export.manifest import describe_task, hash_script, hash_weights
from keras_tricks.export.script import render_script
from keras_tricks.export.signature import Signature, sample_examples

FORMAT_VERSION = 1  # Of the manifest's schema.


@dataclasses.dataclass(frozen=True)
class Export:
    """The files and the verification result of an export.

    Attributes:
        format: `"savedmodel"`, `"tflite"` or `"onnx"`.
        model: The path that the runtime loads: a file, or the directory of a SavedModel.
        description: The path of the manifest, `export.json`.
        script: The path of `predict.py`. None unless the model maps one image to one vector.
        examples: The number of examples used for verification.
        largest_difference: The maximum absolute difference from `model.predict` on those examples.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> result = export.write(model, "regressor", np.ones((4, 2)))
        >>> result.format, result.examples, result.script
        ('savedmodel', 4, None)
    """

    format: str
    model: Path
    description: Path
    script: Path | None
    examples: int
    largest_difference: float


def write(
    model: keras.Model,
    path: str | os.PathLike[str],
    x: Any,
    format: str | None = None,
    *,
    class_names: Sequence[str] | None = None,
    fit: str | Preparation | None = None,
    value_range: Sequence[float] | None = (0, 255),
    overwrite: bool = False,
    finished: bool = True,
) -> Export:
    """Export a model for serving, with a manifest (`export.json`) and an inference script (`predict.py`).

    The exported model computes in float32, has batch normalization folded, includes a keras-hub task's
    preprocessor, and rejects inputs whose shape differs from that of `x`.

    It is verified in its own runtime against `model.predict(x)`, in batches and on a single example. Nothing is
    written if an output differs by more than 0.5% of the largest output (5% for a mixed-precision model), or if
    two calls disagree. A full disk leaves an existing export intact.

    A single output is named `probabilities`, `logits` or `outputs`, depending on the last activation and the
    compiled loss. Multiple inputs or outputs keep their names, in lowercase and with `_` for other characters.

    Args:
        model: A built model, on any backend. It is not modified.
        path: The output directory, or a file that ends in `.tflite` or `.onnx`.
        x: Representative inputs, as `model.predict` takes them. Up to 256 are used.
        format: `"savedmodel"`, `"tflite"` or `"onnx"`. Inferred from the suffix of `path`, or else `"savedmodel"`.
        class_names: Class names in label order, or the names of a regressor's outputs. Defaults to the indices.
            A classifier's single output is the score of the second of two classes.
        fit: How the images were resized: `"crop"`, `"pad"`, `"stretch"`, or the `preparation` of `load_folder`'s
            result. Defaults to the preparation that `x` was loaded with, or else `"stretch"`.
        value_range: The values of black and white in `x`. With None, no `predict.py` is written.
        overwrite: Whether to replace existing files. Otherwise an export's directory accepts only another format of
            the same model (equal weights and predictions), and `predict.py` then runs the newer one.
        finished: False records in the manifest that training was interrupted.

    Returns:
        The paths of the written files and the verification result.

    Raises:
        ValueError: If an argument is invalid, `x` does not match `value_range`, or conversion or verification fails.
        FileExistsError: If files would be replaced and `overwrite` is False.
        ImportError: If a package that `format` requires is not installed.

    Examples:
        >>> layers = [keras.Input((4, 4, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]
        >>> images = np.zeros((2, 4, 4, 3), "uint8")
        >>> result = export.write(keras.Sequential(layers), "served", images, class_names=["cat", "dog"])
        >>> result.description.name, result.script.name
        ('export.json', 'predict.py')
    """
    if not isinstance(model, keras.Model):
        raise create_argument_error("model", "a Keras model", model)
    if not model.built:
        raise ValueError(f"The model {model.name!r} has no weights yet. Train it first.")
    original_model = model
    if isinstance(model, AugmentedModel):
        model = model.for_inference()
    export_format = formats.resolve_format(format, Path(path))
    destination = Destination.from_path(Path(path), export_format)
    examples = sample_examples(model, x)
    first_input = keras.tree.flatten(examples)[0]
    signature = Signature.from_model(model, examples, is_classifier=class_names is not None)
    task_entries = describe_task(original_model, signature, x, first_input, class_names, fit, value_range)
    preparation = task_entries["preparation"]
    manifest = {"format_version": FORMAT_VERSION, "format": export_format.name, "model": destination.model_name}
    manifest |= signature.to_json() | task_entries
    manifest["weights_sha256"] = hash_weights(model)
    if not finished:
        manifest["finished"] = False
    if not overwrite:
        destination.raise_if_occupied(manifest)
    expected = verification.compute_expected_outputs(original_model, examples)
    model = include_preprocessing(model)

    with contextlib.ExitStack() as stack:
        with _wrap_os_errors(f"the temporary directory {tempfile.gettempdir()} (set TMPDIR to change it)"):
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model_path = temporary_directory / destination.model_name
            signature, difference = _convert_and_verify(model, signature, export_format, model_path, examples, expected)
            manifest |= signature.to_json()
            if preparation:
                script = render_script(export_format, signature, task_entries["task"]).encode()
                (temporary_directory / SCRIPT_FILE).write_bytes(script)
                manifest["script_sha256"] = hash_script(script)
            manifest["check"] = {"examples": len(first_input), "largest_difference": difference}
            manifest["versions"] = {"keras-tricks": __version__, "keras": keras.version()}
            (temporary_directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        if not overwrite:
            destination.raise_if_occupied(
                manifest,
                lambda *existing: verification.has_same_outputs(
                    model_path, export_format, signature, examples, *existing
                ),
            )
        atomic_write.ensure_writable_directory(destination.directory)
        with _wrap_os_errors(str(destination.directory)):
            destination.commit_files(temporary_directory)
    output_directory = destination.directory
    script_path = output_directory / SCRIPT_FILE if preparation else None
    return Export(
        export_format.name,
        output_directory / destination.model_name,
        output_directory / MANIFEST_FILE,
        script_path,
        len(first_input),
        difference,
    )


def _convert_and_verify(
    model: keras.Model,
    signature: Signature,
    format: formats.ExportFormat,
    path: Path,
    examples: Any,
    expected: verification.Outputs,
) -> tuple[Signature, float]:
    """Return the written signature and the maximum difference. Retry with batch size 1 for TFLite."""
    try:
        conversion.convert_model(model, signature, format, path)
        return signature, verification.verify_export(path, format, model, signature, examples, expected)
    except ValueError:
        if format.supports_dynamic_batch or signature.batch_size:
            raise
    return _convert_and_verify(model, dataclasses.replace(signature, batch_size=1), format, path, examples, expected)


@contextlib.contextmanager
def _wrap_os_errors(directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        wrapped_error = OSError(f"Cannot write the export to {directory}: {error.strerror or error}")
        wrapped_error.errno = error.errno
        raise wrapped_error from error
