"""Translates a Keras model to ONNX layer by layer.

This takes a fraction of a second on every backend. Keras's exporters trace through TensorFlow, which for a pretrained
network takes longer than computing the features of a thousand images.
"""

import inspect
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_tricks._core.inference.onnx_graph import INPUT_NAME, OnnxGraph, UnsupportedModelError
from keras_tricks._core.inference.onnx_operations import Call, find_translator
from keras_tricks._core.model.graph import has_graph, infer_output_spec, replay_graph
from keras_tricks._core.model.preprocessing import get_preprocessor

MAX_WEIGHT_COUNT = 400_000_000  # A serialized ONNX model is limited to 2 GB.


def translate_model(model: keras.Model) -> bytes:
    """Return the serialized inference graph of a float32 model with one input of a static shape.

    Raises:
        UnsupportedModelError: If the translation might compute anything else than the model does.
    """
    if not has_graph(model) or len(model.inputs) != 1 or get_preprocessor(model) is not None:
        raise UnsupportedModelError("The model must be a graph with one input and no preprocessor.")
    if model.count_params() > MAX_WEIGHT_COUNT:
        raise UnsupportedModelError(f"The model has more than {MAX_WEIGHT_COUNT:,} weights.")
    inputs, graph = KerasTensor((None, *model.inputs[0].shape[1:]), model.inputs[0].dtype), OnnxGraph()
    translator = _GraphTranslator(graph)
    translator.set_value(inputs, INPUT_NAME)
    outputs = tree.flatten(replay_graph(model, inputs, translator.translate_call))
    return graph.serialize(inputs.shape[1:], list(map(translator.get_value, outputs)))


class _GraphTranslator:
    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._entry_by_id: dict[int, tuple[str, KerasTensor]] = {}  # Holding the tensor keeps its ID unique.

    def get_value(self, tensor: Any) -> str:
        if id(tensor) not in self._entry_by_id:
            raise UnsupportedModelError(f"Expected a symbolic tensor. Received: {tensor!r}")
        return self._entry_by_id[id(tensor)][0]

    def set_value(self, tensor: Any, value: str) -> None:
        is_batch = isinstance(tensor, KerasTensor) and tensor.shape[:1] == (None,) and None not in tensor.shape[1:]
        if not is_batch or tensor.dtype != "float32":
            raise UnsupportedModelError(f"Expected a float32 batch with a static sample shape. Received: {tensor!r}")
        self._entry_by_id[id(tensor)] = value, tensor

    def translate_call(self, operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None and value is not False for value in tree.flatten(kwargs)):
            raise UnsupportedModelError(f"{operation.name} is called with the keywords {list(kwargs)}.")
        if not type(operation).__module__.startswith("keras."):
            return replay_graph(_trace_custom_layer(operation, args), args[0], self.translate_call)
        translate = find_translator(operation)
        outputs = infer_output_spec(operation, *args, **kwargs)
        outputs = KerasTensor(outputs.shape, outputs.dtype) if isinstance(outputs, KerasTensor) else outputs
        arguments = tree.flatten(args)
        values = [self.get_value(item) if isinstance(item, KerasTensor) else item for item in arguments]
        shapes = [tuple(getattr(item, "shape", ())) for item in arguments]
        self.set_value(outputs, "")  # Validates the outputs before `translate` reads their shape.
        self.set_value(outputs, translate(self._graph, Call(operation, values, shapes, tuple(outputs.shape))))
        return outputs


def _trace_custom_layer(layer: keras.Operation, args: tuple[Any, ...]) -> keras.Model:
    """Return the graph of a block that only combines layers and `keras.ops`, such as those of keras-hub."""
    if len(args) != 1 or not isinstance(layer, keras.Layer) or type(layer).__call__ is not keras.Layer.__call__:
        raise UnsupportedModelError(f"{layer.name} is not a plain layer with one argument.")
    try:
        inputs = tree.map_structure(lambda tensor: keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype), args[0])
        kwargs = {"training": False} if "training" in inspect.signature(layer.call).parameters else {}
        return keras.Model(inputs, layer.call(inputs, **kwargs))
    except Exception as error:  # Code that uses the backend directly may raise anything on symbolic tensors.
        raise UnsupportedModelError(f"{layer.name} cannot be called on symbolic tensors.") from error
