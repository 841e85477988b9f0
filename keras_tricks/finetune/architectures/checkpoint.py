"""Creates Keras layers from the tensors of a PyTorch checkpoint."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers

BATCH_NORM_EPSILON, LAYER_NORM_EPSILON = 1e-5, 1e-6  # Those of all supported architectures.


class Checkpoint:
    """Each `apply_*` method calls a new layer with the weights of the PyTorch module at `path`.

    Args:
        tensors: PyTorch's state dict.
        prefix: Begins the name of each layer.
    """

    def __init__(self, tensors: Mapping[str, np.ndarray], prefix: str) -> None:
        self.tensors, self.prefix = tensors, prefix

    def has_module(self, path: str) -> bool:
        return any(key.startswith(f"{path}.") for key in self.tensors)

    def iter_children(self, path: str) -> Iterator[str]:
        """Yield the paths of the modules in the sequential container at `path`."""
        return itertools.takewhile(self.has_module, (f"{path}.{index}" for index in itertools.count()))

    def create_name(self, path: str) -> str:
        return f"{self.prefix}.{path}".replace(".", "_")

    def apply_layer(
        self,
        layer_class: type[keras.Layer],
        path: str,
        *inputs: Any,
        weights: Sequence[np.ndarray] = (),
        **arguments: Any,
    ) -> KerasTensor:
        layer = layer_class(name=self.create_name(path), **arguments)
        outputs = layer(*inputs)
        for variable, value in zip(layer.weights, weights, strict=True):
            variable.assign(np.reshape(value, variable.shape))
        return outputs

    def apply_convolution(
        self, x: KerasTensor, path: str, stride: int = 1, activation: str | None = None, padded: bool = True
    ) -> KerasTensor:
        """PyTorch pads symmetrically. With a stride, Keras's `"same"` would shift the window by a pixel."""
        kernel, *bias = self._get_weights(path)
        filter_count, group_width, size, _ = kernel.shape
        if padded and stride > 1:
            x = self.apply_layer(layers.ZeroPadding2D, f"{path}.padding", x, padding=size // 2)
        is_depthwise = group_width == 1 and filter_count == x.shape[-1]
        return self.apply_layer(
            layers.DepthwiseConv2D if is_depthwise else layers.Conv2D,
            path,
            x,
            weights=[kernel.transpose(2, 3, 1, 0), *bias],
            kernel_size=size,
            strides=stride,
            padding="same" if padded and stride == 1 else "valid",
            activation=activation,
            use_bias=bool(bias),
            **(
                {"depthwise_initializer": "zeros"}
                if is_depthwise
                else _create_kernel_arguments("filters", filter_count)
            ),
        )

    def apply_dense(self, x: KerasTensor, path: str, activation: str | None = None) -> KerasTensor:
        kernel, bias = self._get_weights(path)
        arguments = _create_kernel_arguments("units", len(kernel))
        return self.apply_layer(layers.Dense, path, x, weights=[kernel.T, bias], activation=activation, **arguments)

    def apply_batch_norm(self, x: KerasTensor, path: str, activation: str | None = None) -> KerasTensor:
        weights = self._get_weights(path, ("weight", "bias", "running_mean", "running_var"))
        x = self.apply_layer(layers.BatchNormalization, path, x, weights=weights, epsilon=BATCH_NORM_EPSILON)
        return (
            self.apply_layer(layers.Activation, f"{path}.{activation}", x, activation=activation) if activation else x
        )

    def apply_layer_norm(self, x: KerasTensor, path: str) -> KerasTensor:
        weights = self._get_weights(path)
        return self.apply_layer(layers.LayerNormalization, path, x, weights=weights, epsilon=LAYER_NORM_EPSILON)

    def add_residual(self, shortcut: KerasTensor, x: KerasTensor, path: str, scale_key: str = "") -> KerasTensor:
        """Return `shortcut + x`. The LayerScale at `scale_key` becomes a constant, since Keras has no such layer."""
        if scale_key:
            x = self.apply_layer(layers.Rescaling, scale_key, x, scale=self.tensors[scale_key].tolist())
        return self.apply_layer(layers.Add, f"{path}.add", [shortcut, x])

    def _get_weights(self, path: str, names: Sequence[str] = ("weight", "bias")) -> list[np.ndarray]:
        return [self.tensors[key] for name in names if (key := f"{path}.{name}") in self.tensors or name != "bias"]


def _create_kernel_arguments(width_argument: str, width: int) -> dict[str, Any]:
    """Drawing random weights would be wasted, and on JAX it is compiled for each shape."""
    return {width_argument: width, "kernel_initializer": "zeros"}
