"""The ONNX nodes for each supported built-in Keras layer and operation, in inference mode."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import activations

from keras_tricks._core import backend
from keras_tricks._core.inference.onnx_graph import RUNTIME_DOMAIN, OnnxGraph, UnsupportedModelError

MAX_INDEX = 2**62  # Slices clip their bounds.


class Call(NamedTuple):
    """One call of a layer or operation. `inputs` are its flattened arguments: ONNX values, or constants."""

    operation: Any
    inputs: list[Any]
    input_shapes: list[tuple[Any, ...]]
    output_shape: tuple[Any, ...]


type Translator = Callable[[OnnxGraph, Call], str]


def find_translator(operation: keras.Operation) -> Translator:
    """Return the translator of a built-in layer or operation, or raise `UnsupportedModelError`."""
    is_layer = isinstance(operation, keras.Layer)
    translator = (_TRANSLATOR_BY_LAYER if is_layer else _TRANSLATOR_BY_OPERATION).get(type(operation).__name__)
    if translator is None or getattr(operation, "data_format", "channels_last") != "channels_last":
        raise UnsupportedModelError(f"{type(operation).__name__} has no translation.")
    if is_layer and operation.dtype_policy.name != "float32":  # This also excludes quantized layers.
        raise UnsupportedModelError(f"{operation.name} has the dtype policy {operation.dtype_policy.name}.")
    return translator


def _require(condition: object, call: Call) -> None:
    if not condition:
        raise UnsupportedModelError(f"The options of {call.operation.name} have no translation.")


def _read_weight(weight: Any, default: Any = None) -> Any:
    return default if weight is None else backend.to_numpy(keras.ops.convert_to_tensor(weight))


def _add_activation(graph: OnnxGraph, x: str, activation: Any) -> str:
    match activation:
        case None | activations.linear:
            return x
        case activations.silu:
            return graph.add_node("Mul", x, graph.add_node("Sigmoid", x))
        case activations.hard_sigmoid:
            return graph.add_node("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        case activations.relu6:
            return graph.add_node("Clip", x, 0.0, 6.0)
        case _ if activation in _OPERATOR_BY_ACTIVATION:
            return graph.add_node(_OPERATOR_BY_ACTIVATION[activation], x)
    raise UnsupportedModelError(f"The activation {activation!r} has no translation.")


def _translate_activation(activation: Any, graph: OnnxGraph, call: Call) -> str:
    return _add_activation(graph, call.inputs[0], activation or call.operation.activation)


def _translate_relu(graph: OnnxGraph, call: Call) -> str:
    layer = call.operation
    _require(not layer.negative_slope and not layer.threshold, call)
    if layer.max_value is None:
        return graph.add_node("Relu", call.inputs[0])
    return graph.add_node("Clip", call.inputs[0], 0.0, float(layer.max_value))


def _compute_pads(call: Call, window_size: Any) -> list[int]:
    """Return the top, left, bottom and right padding. `"same"` puts an odd pixel at the end."""
    layer = call.operation
    lengths = zip(call.input_shapes[0][1:3], call.output_shape[1:3], layer.strides, window_size, strict=True)
    totals = [max((output - 1) * stride + window - length, 0) for length, output, stride, window in lengths]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _translate_convolution(graph: OnnxGraph, call: Call) -> str:
    layer, kernel = call.operation, _read_weight(call.operation.kernel)
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    window_size = (np.array(layer.kernel_size) - 1) * layer.dilation_rate + 1
    outputs = graph.add_channels_first_node(
        "Conv",
        call.inputs[0],
        kernel.transpose(3, 2, 0, 1),
        _read_weight(layer.bias, np.zeros(kernel.shape[-1])),
        kernel_shape=layer.kernel_size,
        strides=layer.strides,
        dilations=layer.dilation_rate,
        pads=_compute_pads(call, window_size.tolist()),
        group=call.input_shapes[0][-1] // kernel.shape[2],
    )
    return _add_activation(graph, outputs, layer.activation)


def _translate_dense(graph: OnnxGraph, call: Call) -> str:
    layer = call.operation
    outputs = graph.add_linear(call.inputs[0], _read_weight(layer.kernel), _read_weight(layer.bias))
    return _add_activation(graph, outputs, layer.activation)


def _translate_attention(graph: OnnxGraph, call: Call) -> str:
    layer, config = call.operation, call.operation.get_config()
    projections = [layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense]
    _require(len(call.inputs) == 2 and {*map(len, [*call.input_shapes, call.output_shape])} == {3}, call)
    _require(len(layer.weights) == sum(len(projection.weights) for projection in projections), call)  # No gate.
    _require(config["attention_axes"] in (None, (1,), [1]) and not config.get("sliding_window"), call)

    def project(x: str, projection: keras.Layer, input_rank: int = 1) -> str:
        kernel, bias = _read_weight(projection.kernel), _read_weight(projection.bias)
        matrix = kernel.reshape(math.prod(kernel.shape[:input_rank]), -1)
        return graph.add_linear(x, matrix, None if bias is None else bias.ravel())

    query, value = call.inputs
    projected = map(project, (query, value, value), projections[:3], strict=True)
    outputs = graph.add_node("MultiHeadAttention", *projected, num_heads=layer.num_heads, domain=RUNTIME_DOMAIN)
    return project(outputs, layer.output_dense, input_rank=2)


def _is_last_axis(axis: Any, rank: int) -> bool:
    return np.ravel(axis).tolist() in ([-1], [rank - 1])


def _translate_batch_normalization(graph: OnnxGraph, call: Call) -> str:
    layer, rank = call.operation, len(call.output_shape)
    _require(rank in (2, 4) and _is_last_axis(layer.axis, rank), call)
    ones = np.ones(call.output_shape[-1])
    weights = [_read_weight(layer.gamma, ones), _read_weight(layer.beta, 0 * ones)]
    statistics = map(_read_weight, (layer.moving_mean, layer.moving_variance))
    add_node = graph.add_channels_first_node if rank == 4 else graph.add_node
    return add_node("BatchNormalization", call.inputs[0], *weights, *statistics, epsilon=float(layer.epsilon))


def _translate_layer_normalization(graph: OnnxGraph, call: Call) -> str:
    layer, ones = call.operation, np.ones(call.output_shape[-1])
    _require(_is_last_axis(layer.axis, len(call.output_shape)) and not layer.rms_scaling, call)
    weights = _read_weight(layer.gamma, ones), _read_weight(layer.beta, 0 * ones)
    return graph.add_node("LayerNormalization", call.inputs[0], *weights, epsilon=float(layer.epsilon))


def _translate_normalization(graph: OnnxGraph, call: Call) -> str:
    layer = call.operation
    _require(not layer.invert, call)
    std = np.sqrt(_read_weight(layer.variance)).clip(min=keras.config.epsilon())
    return graph.add_node("Div", graph.add_node("Sub", call.inputs[0], _read_weight(layer.mean)), std)


def _translate_rescaling(graph: OnnxGraph, call: Call) -> str:
    _require(keras.config.image_data_format() == "channels_last", call)
    scale, offset = (np.asarray(value, "float32") for value in (call.operation.scale, call.operation.offset))
    if len(call.output_shape) == 4 and max(scale.ndim, offset.ndim) <= 1 and call.output_shape[-1] <= 4:
        # Broadcasting along a last axis of a few color channels is slow.
        scaled = graph.add_channels_first_node("Mul", call.inputs[0], scale.reshape(-1, 1, 1))
        return graph.add_channels_first_node("Add", scaled, offset.reshape(-1, 1, 1))
    scaled = graph.add_node("Mul", call.inputs[0], scale)
    return graph.add_node("Add", scaled, offset) if offset.any() else scaled


def _translate_resizing(graph: OnnxGraph, call: Call) -> str:
    layer = call.operation
    _require(layer.interpolation == "bilinear" and len(call.output_shape) == 4, call)
    _require(not (layer.antialias or layer.crop_to_aspect_ratio or layer.pad_to_aspect_ratio), call)
    images = graph.add_node("Transpose", call.inputs[0], perm=(0, 3, 1, 2))
    sizes = graph.add_node("Concat", graph.add_node("Shape", images, end=2), call.output_shape[1:3], axis=0)
    return graph.add_node(
        "Transpose", graph.add_node("Resize", images, "", "", sizes, mode="linear"), perm=(0, 2, 3, 1)
    )


def _translate_zero_padding(graph: OnnxGraph, call: Call) -> str:
    before, after = np.pad(np.reshape(call.operation.padding, (-1, 2)), ((1, 1), (0, 0))).T
    return graph.add_node("Pad", call.inputs[0], [*before, *after])


def _translate_pooling(operator: str, graph: OnnxGraph, call: Call) -> str:
    layer = call.operation
    attributes = {"kernel_shape": layer.pool_size, "strides": layer.strides}
    return graph.add_channels_first_node(
        operator, call.inputs[0], pads=_compute_pads(call, layer.pool_size), **attributes
    )


def _translate_global_pooling(operator: str, graph: OnnxGraph, call: Call) -> str:
    pooled = graph.add_channels_first_node(operator, call.inputs[0])
    return pooled if call.operation.keepdims else graph.add_node("Flatten", pooled)


def _translate_token_pooling(graph: OnnxGraph, call: Call) -> str:
    return graph.add_node("ReduceMean", call.inputs[0], [1], keepdims=call.operation.keepdims)


def _translate_reduction(operator: str, graph: OnnxGraph, call: Call) -> str:
    _require(call.operation.axis is not None, call)
    return graph.add_node(operator, call.inputs[0], np.ravel(call.operation.axis), keepdims=call.operation.keepdims)


def _translate_reshape(graph: OnnxGraph, call: Call) -> str:
    _require(math.prod(call.input_shapes[0][1:]) == math.prod(call.output_shape[1:]), call)
    return graph.add_node("Reshape", call.inputs[0], [0, *call.output_shape[1:]])


def _translate_arithmetic(operator: str, graph: OnnxGraph, call: Call) -> str:
    is_merge_layer = isinstance(call.operation, keras.Layer)  # Those broadcast across ranks by their own rule.
    _require(not is_merge_layer or len({*map(len, call.input_shapes)}) == 1, call)
    operands = [item if isinstance(item, str) else _read_weight(item).astype("float32") for item in call.inputs]
    _require(is_merge_layer or len(operands) == 2, call)  # A list of constants has been flattened.
    return str(functools.reduce(functools.partial(graph.add_node, operator), operands))


def _translate_average(graph: OnnxGraph, call: Call) -> str:
    return graph.add_node("Div", _translate_arithmetic("Add", graph, call), float(len(call.inputs)))


def _translate_concatenation(graph: OnnxGraph, call: Call) -> str:
    _require(all(isinstance(item, str) for item in call.inputs) and call.operation.axis != 0, call)
    return graph.add_node("Concat", *call.inputs, axis=call.operation.axis)


def _gather_indices(graph: OnnxGraph, call: Call, transform: Callable[[np.ndarray], np.ndarray]) -> str:
    axis = call.operation.axis
    _require(isinstance(axis, int) and call.input_shapes[0][axis] is not None, call)
    return graph.add_node("Gather", call.inputs[0], transform(np.arange(call.input_shapes[0][axis])), axis=axis)


def _translate_flip(graph: OnnxGraph, call: Call) -> str:
    return _gather_indices(graph, call, np.flip)


def _translate_repeat(graph: OnnxGraph, call: Call) -> str:
    return _gather_indices(graph, call, functools.partial(np.repeat, repeats=call.operation.repeats))


def _translate_cropping(graph: OnnxGraph, call: Call) -> str:
    starts, ends = np.reshape(call.operation.cropping, (-1, 2)).T
    return graph.add_node("Slice", call.inputs[0], starts, np.where(ends, -ends, MAX_INDEX), np.arange(len(starts)) + 1)


def _translate_identity(graph: OnnxGraph, call: Call) -> str:
    return str(call.inputs[0])


_OPERATOR_BY_ACTIVATION = {
    activations.relu: "Relu",
    activations.gelu: "Gelu",
    activations.sigmoid: "Sigmoid",
    activations.tanh: "Tanh",
    activations.softmax: "Softmax",
    activations.hard_silu: "HardSwish",
}
_SHARED_TRANSLATORS: dict[str, Translator] = {
    "Add": functools.partial(_translate_arithmetic, "Add"),
    "Subtract": functools.partial(_translate_arithmetic, "Sub"),
    "Multiply": functools.partial(_translate_arithmetic, "Mul"),
    "Concatenate": _translate_concatenation,
    "Reshape": _translate_reshape,
}
_TRANSLATOR_BY_LAYER: dict[str, Translator] = _SHARED_TRANSLATORS | {
    "Activation": functools.partial(_translate_activation, None),
    "Average": _translate_average,
    "AveragePooling2D": functools.partial(_translate_pooling, "AveragePool"),
    "BatchNormalization": _translate_batch_normalization,
    "Conv2D": _translate_convolution,
    "Cropping1D": _translate_cropping,
    "Cropping2D": _translate_cropping,
    "Dense": _translate_dense,
    "DepthwiseConv2D": _translate_convolution,
    "Dropout": _translate_identity,
    "Flatten": _translate_reshape,
    "GlobalAveragePooling1D": _translate_token_pooling,
    "GlobalAveragePooling2D": functools.partial(_translate_global_pooling, "GlobalAveragePool"),
    "GlobalMaxPooling2D": functools.partial(_translate_global_pooling, "GlobalMaxPool"),
    "Identity": _translate_identity,
    "LayerNormalization": _translate_layer_normalization,
    "MaxPooling2D": functools.partial(_translate_pooling, "MaxPool"),
    "MultiHeadAttention": _translate_attention,
    "Normalization": _translate_normalization,
    "ReLU": _translate_relu,
    "Rescaling": _translate_rescaling,
    "Resizing": _translate_resizing,
    "SpatialDropout2D": _translate_identity,
    "ZeroPadding1D": _translate_zero_padding,
    "ZeroPadding2D": _translate_zero_padding,
}
_TRANSLATOR_BY_OPERATION: dict[str, Translator] = _SHARED_TRANSLATORS | {
    "Divide": functools.partial(_translate_arithmetic, "Div"),
    "ExpandDims": _translate_reshape,
    "Flip": _translate_flip,
    "HardSigmoid": functools.partial(_translate_activation, activations.hard_sigmoid),
    "HardSilu": functools.partial(_translate_activation, activations.hard_silu),
    "Mean": functools.partial(_translate_reduction, "ReduceMean"),
    "Relu": functools.partial(_translate_activation, activations.relu),
    "Repeat": _translate_repeat,
    "Sigmoid": functools.partial(_translate_activation, activations.sigmoid),
    "Silu": functools.partial(_translate_activation, activations.silu),
    "Squeeze": _translate_reshape,
    "Sum": functools.partial(_translate_reduction, "ReduceSum"),
    "TrueDivide": functools.partial(_translate_arithmetic, "Div"),
}
