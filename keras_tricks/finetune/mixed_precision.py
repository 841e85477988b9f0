"""Switches built layers to a mixed-precision policy for the duration of training. Their weights stay float32."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import layers

from keras_tricks._core import backend
from keras_tricks._core.model.hooks import get_all_layers

# They hold float32 constants, or receive raw pixels, of which 16 bits would lose too much.
FLOAT32_LAYER_CLASSES = (layers.InputLayer, layers.Lambda, layers.Normalization, layers.Rescaling, layers.Resizing)


def list_castable_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the float32 layers of a flat model, with their sublayers, that are known to support 16-bit computation.

    That excludes the head, and a user's layers, whose `call` may combine their inputs with float32 tensors.
    """
    nested_layers = map(get_all_layers, model.layers[:-1])
    return [layer for group in nested_layers if all(map(_is_castable, group)) for layer in group]


@contextlib.contextmanager
def use_precision(castable_layers: Sequence[keras.Layer], precision: str) -> Iterator[None]:
    """Set the dtype policy inside the block. A function that was traced under another policy keeps that one."""
    previous_policies = [layer.dtype_policy for layer in castable_layers]
    for layer in castable_layers:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in zip(castable_layers, previous_policies, strict=True):
            layer.dtype_policy = policy


def find_precision_problem(model: keras.Model, precision: str, images: np.ndarray) -> str | None:
    """Return why `model` cannot be trained under `precision`, from a forward pass on `images`, or None."""
    if precision == "float32":
        return None
    try:
        with use_precision(list_castable_layers(model), precision), backend.disable_gradients():
            outputs = backend.to_numpy(model(backend.to_model_input(images), training=False))
    except Exception as error:  # The type of a dtype error depends on the layer and the backend.
        return f"a layer raises {type(error).__name__}"
    return None if np.isfinite(outputs).all() else "the activations overflow"


def _is_castable(layer: keras.Layer) -> bool:
    is_known = type(layer).__module__.startswith(("keras.", "keras_hub."))
    return is_known and layer.dtype_policy.name == "float32" and not isinstance(layer, FLOAT32_LAYER_CLASSES)
