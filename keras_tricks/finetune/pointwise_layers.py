"""Runs pointwise layers as one matrix product, whose gradient TensorFlow computes several times faster on a CPU.

Otherwise it differentiates a dense layer separately for each image, and a 1×1 `Conv2D` as a general convolution.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, ops

from keras_tricks._core import backend
from keras_tricks._core.backend import Tensor
from keras_tricks._core.model.hooks import get_all_layers, hook_calls, override_attribute

PROJECTION_EQUATIONS = ("abc,cde->abde", "abcd,cde->abe")  # Those inside `MultiHeadAttention`.


@contextlib.contextmanager
def use_matrix_products(model: keras.Model) -> Iterator[None]:
    """Override the methods of the model's pointwise layers inside the block, where that is faster."""
    is_faster = backend.NAME == "tensorflow" and not backend.has_accelerator()
    all_layers = get_all_layers(model) if is_faster else []
    with (
        hook_calls([layer for layer in all_layers if type(layer) is layers.Dense], _call_dense),
        hook_calls(filter(_is_token_projection, all_layers), _call_token_projection),
        contextlib.ExitStack() as stack,
    ):
        for layer in filter(_is_pointwise_convolution, all_layers):
            stack.enter_context(override_attribute(layer, "convolution_op", _convolve_pointwise))
        yield


def _is_token_projection(layer: keras.Layer) -> bool:
    return type(layer) is layers.EinsumDense and layer.equation in PROJECTION_EQUATIONS


def _is_pointwise_convolution(layer: keras.Layer) -> bool:
    is_convolution = type(layer) is layers.Conv2D and layer.data_format == "channels_last"
    return is_convolution and {*layer.kernel_size, *layer.strides, layer.groups} == {1}


def _call_dense(_: keras.Layer, call: Callable[..., Tensor], inputs: Tensor, **kwargs: Any) -> Tensor:
    return _apply_to_rows(lambda rows: call(rows, **kwargs), inputs)


def _call_token_projection(layer: layers.EinsumDense, _: Any, inputs: Tensor, training: bool | None = None) -> Tensor:
    row_rank = len(inputs.shape) - 2
    row_size, output_shape = math.prod(layer.kernel.shape[:row_rank]), layer.kernel.shape[row_rank:]
    rows = ops.matmul(ops.reshape(inputs, (-1, row_size)), ops.reshape(layer.kernel, (row_size, -1)))
    outputs = ops.reshape(rows, (*ops.shape(inputs)[:2], *output_shape))
    return layer.activation(outputs if layer.bias is None else ops.add(outputs, layer.bias))


def _convolve_pointwise(inputs: Tensor, kernel: Tensor) -> Tensor:
    return _apply_to_rows(lambda rows: ops.matmul(rows, ops.reshape(kernel, kernel.shape[2:])), inputs)


def _apply_to_rows(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Call `function` with all axes but the last merged into one."""
    shape = ops.shape(inputs)
    rows = function(ops.reshape(inputs, (-1, shape[-1])))
    return ops.reshape(rows, (*shape[:-1], rows.shape[-1]))
