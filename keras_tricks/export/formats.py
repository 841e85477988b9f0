"""The export formats: how each is written, and how its runtime loads it."""

import importlib.util
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_tricks._core.validation import validate_choice

# `model.export` with the input signature bound.
ExportFunction = Callable[..., None]
# Maps inputs, passed as keyword arguments, to outputs by name.
ServingFunction = Callable[..., dict[str, Any]]


class ExportFormat(NamedTuple):
    """A file format and its runtime.

    Attributes:
        name: The value of the `format` argument.
        suffix: The model file's suffix. Empty if the model is a directory.
        runtime: The package that `predict.py` requires.
        write: Writes the model to a path.
        open: Loads the model. Its source is embedded in `predict.py`, so it must contain its own imports.
        validates_shapes: Whether every API of the runtime rejects an input of another shape.
        required_packages: Optional dependencies that the export requires.
        supports_dynamic_batch: False if some models convert only with a fixed batch size.
    """

    name: str
    suffix: str
    runtime: str
    write: Callable[[ExportFunction, str], None]
    open: Callable[[str], ServingFunction]
    validates_shapes: bool = False
    required_packages: tuple[str, ...] = ()
    supports_dynamic_batch: bool = True


def write_savedmodel(export: ExportFunction, path: str) -> None:
    export(path, format="tf_saved_model")


def write_tflite(export: ExportFunction, path: str) -> None:
    import tensorflow as tf

    # Keras also allows TensorFlow Select ops by default, which LiteRT cannot run.
    export(path, format="litert", target_spec={"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]})


def write_onnx(export: ExportFunction, path: str) -> None:
    """Convert via a SavedModel: Keras's `format="onnx"` turns the statistics of a `Normalization` into inputs."""
    import tensorflow as tf
    from tf2onnx import convert, handler, tf_loader

    handler.tf_op(["Erfc", "Expm1"])(_MissingOpHandler)
    with tempfile.TemporaryDirectory() as directory:
        was_eager = tf.config.functions_run_eagerly()
        # This inlines the XLA functions around grouped and channels-first convolutions, which tf2onnx cannot parse.
        tf.config.run_functions_eagerly(True)
        try:
            write_savedmodel(export, directory)
        finally:
            tf.config.run_functions_eagerly(was_eager)
        graph, inputs, outputs, tensor_names = tf_loader.from_saved_model(
            directory, None, None, "serve", ["serving_default"], return_tensors_to_rename=True
        )
    convert.from_graph_def(graph, "model", inputs, outputs, tensors_to_rename=tensor_names, output_path=path)


class _MissingOpHandler:
    """A tf2onnx handler for the ops behind GELU and CELU: `Erfc = 1 - erf(x)` and `Expm1 = exp(x) - 1`."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(f"{node.name}/one", np.array(1, "float32")).output[0]
        base_output = graph.make_node("Erf" if node.type == "Erfc" else "Exp", node.input).output[0]
        graph.replace_inputs(node, [one, base_output] if node.type == "Erfc" else [base_output, one])
        node.type = "Sub"


def open_savedmodel(path: str) -> ServingFunction:
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return lambda **inputs: model.signatures["serving_default"](**inputs)


def open_tflite(path: str) -> ServingFunction:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        import tensorflow as tf

        Interpreter = tf.lite.Interpreter
    runner: ServingFunction = Interpreter(model_path=path).get_signature_runner()
    return runner


def open_onnx(path: str) -> ServingFunction:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # By default it uploads usage events.
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    output_names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(output_names, session.run(output_names, inputs), strict=True))


FORMATS: Mapping[str, ExportFormat] = {
    format.name: format
    for format in (
        ExportFormat("savedmodel", "", "tensorflow", write_savedmodel, open_savedmodel),
        ExportFormat("tflite", ".tflite", "ai-edge-litert", write_tflite, open_tflite, supports_dynamic_batch=False),
        ExportFormat(
            "onnx",
            ".onnx",
            "onnxruntime",
            write_onnx,
            open_onnx,
            validates_shapes=True,
            required_packages=("tf2onnx",),
        ),
    )
}


def resolve_format(name: str | None, path: Path) -> ExportFormat:
    """Return the format for `name` or the suffix of `path`. Raise `ImportError` if a required package is missing."""
    name_by_suffix = {format.suffix: format.name for format in FORMATS.values() if format.suffix}
    inferred_name = name_by_suffix.get(path.suffix)
    format = FORMATS[validate_choice("format", name or inferred_name or "savedmodel", list(FORMATS))]
    if inferred_name not in (None, format.name):
        raise ValueError(f"format={format.name!r} does not match the suffix {path.suffix}. Received: path={path}")
    if missing_packages := [package for package in format.required_packages if not importlib.util.find_spec(package)]:
        raise ImportError(
            f"The format {format.name} requires {' and '.join(missing_packages)}: "
            f"pip install 'keras-tricks[{format.name}]'"
        )
    return format
