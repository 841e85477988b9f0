"""Runs a model in ONNX Runtime on a CPU, where it is several times faster than Keras, and otherwise in Keras."""

import contextlib
import math
import os
from collections.abc import Callable

import keras
import numpy as np
from keras import tree

from keras_tricks._core import backend, parallel
from keras_tricks._core.data_adapter import predict_batch

type Predictor = Callable[[np.ndarray], list[np.ndarray]]  # From a batch to the model's flattened outputs.

MAX_CHUNK_VALUES = 1 << 15  # Input values in one run of a thread, so that its activations stay in the core's cache.


def create_predictor(model: keras.Model) -> Predictor:
    """Return the fastest inference pass of a model with one input. Create a new one after the weights change."""
    return create_onnx_predictor(model) or KerasPredictor(model)


def create_onnx_predictor(model: keras.Model) -> Predictor | None:
    """Return None if there is an accelerator or a distribution, or if `onnx_translation` does not support `model`."""
    if not backend.has_accelerator() and keras.distribution.distribution() is None:
        from keras_tricks._core.inference import onnx_graph, onnx_translation

        with contextlib.suppress(onnx_graph.UnsupportedModelError):
            return OnnxPredictor(onnx_translation.translate_model(model))
    return None


class OnnxPredictor:
    """Each core runs its own images, which scales better than dividing each operation among the cores."""

    def __init__(self, serialized_model: bytes) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # By default it uploads usage events.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3  # Errors only.
        self._session = onnxruntime.InferenceSession(serialized_model, options, ["CPUExecutionProvider"])
        (self._input,) = self._session.get_inputs()

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        sample_shape = self._input.shape[1:]
        outputs_by_start: dict[int, list[np.ndarray]] = {}

        def predict_chunk(chunk: slice) -> None:
            inputs = np.ascontiguousarray(_add_channel_axis(images[chunk], len(sample_shape) + 1), "float32")
            outputs_by_start[chunk.start] = self._session.run(None, {self._input.name: inputs})

        parallel.for_each_chunk(predict_chunk, len(images), math.ceil(MAX_CHUNK_VALUES / math.prod(sample_shape)))
        chunks = (outputs_by_start[start] for start in sorted(outputs_by_start))
        return [np.concatenate(output_chunks) for output_chunks in zip(*chunks, strict=True)]


class KerasPredictor:
    """Pads each batch to the size of the largest so far, because another size would be compiled again."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._batch_size = model, 0

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        distribution = keras.distribution.distribution()
        device_count = 1 if distribution is None else math.prod(distribution.device_mesh.shape)
        self._batch_size = max(self._batch_size, math.ceil(len(images) / device_count) * device_count)
        model_input = self._model.inputs[0]
        padded = _add_channel_axis(np.resize(images, (self._batch_size, *images.shape[1:])), len(model_input.shape))
        outputs = tree.flatten(predict_batch(self._model, padded.astype(model_input.dtype, copy=False)))
        if any(len(output) != len(padded) for output in outputs):
            raise ValueError("The model must output one row of features for each image, but it changes the batch size.")
        return [output[: len(images)] for output in outputs]


def _add_channel_axis(images: np.ndarray, rank: int) -> np.ndarray:
    return images.reshape(*images.shape, *[1] * (rank - images.ndim))
