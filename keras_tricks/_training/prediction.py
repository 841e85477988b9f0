"""Predictions for an `ImageDataset`, without the start-up cost of `model.predict`."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks._core.backend import Tensor
from keras_tricks._core.inference import create_onnx_predictor
from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset

MAX_BATCH_VALUES = 1 << 21  # Pixel values in a batch, which bounds the memory of the activations.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 128
MIN_BATCHES_FOR_TRACING = 5  # With fewer batches, tracing takes longer than it saves.

type ForwardFunction = Callable[[np.ndarray], Tensor]


def create_forward_function(model: keras.Model) -> ForwardFunction:
    """Return the model's inference call: traced on TensorFlow, and eager on JAX, which compiles too slowly."""
    forward: ForwardFunction = functools.partial(model, training=False)
    if backend.NAME == "tensorflow":
        import tensorflow as tf

        forward = tf.function(
            lambda images: model(images, training=False), [tf.TensorSpec(model.input_shape)], autograph=False
        )
    return forward


def predict_dataset(
    model: keras.Model | ForwardFunction, dataset: ImageDataset, policy: Augment | None = None
) -> np.ndarray:
    """Return a row of float32 outputs for each selected image, after applying `policy`."""
    batch_size = min(max(MAX_BATCH_VALUES // math.prod(dataset.image_shape), MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    batches = dataset.create_evaluation_batches(batch_size, policy)
    forward = model
    if isinstance(model, keras.Model):
        if predictor := create_onnx_predictor(model):
            return np.concatenate([predictor(images)[0] for images, _ in batches])
        should_trace = len(batches) >= MIN_BATCHES_FOR_TRACING
        forward = create_forward_function(model) if should_trace else functools.partial(model, training=False)
    predictions = []
    for images, _ in batches:
        # JAX compiles each operation again for a smaller last batch.
        padded = np.resize(images, (batch_size, *images.shape[1:])) if backend.NAME == "jax" else images
        with backend.disable_gradients():
            predictions.append(backend.to_numpy(backend.upcast_to_float32(forward(padded)))[: len(images)])
    return np.concatenate(predictions)
