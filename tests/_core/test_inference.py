"""Each ONNX translation against Keras's own result."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_tricks._core.inference import create_onnx_predictor, create_predictor
from keras_tricks._core.model.state import refresh_normalization_layers
from tests.support.arrays import to_numpy


class ResidualBlock(keras.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(4), layers.Dropout(0.5)

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x, training=True):
        return x + ops.silu(self.dropout(self.dense(x), training=training)) * 2


class CustomDense(layers.Dense):
    def call(self, x):
        return super().call(x) ** 3


def convert_to_tokens(x):
    return layers.Reshape((-1, 4))(x)


SUPPORTED = {
    "strided_same_convolution": lambda x: layers.Conv2D(6, (4, 3), strides=2, padding="same", activation="gelu")(x),
    "dilated_grouped_convolution": lambda x: layers.Conv2D(6, 3, padding="same", dilation_rate=2, groups=2)(x),
    "depthwise_multiplier": lambda x: layers.DepthwiseConv2D(3, depth_multiplier=2, use_bias=False)(x),
    "pooling": lambda x: [pooling(3, 2, "same")(x) for pooling in (layers.MaxPooling2D, layers.AveragePooling2D)],
    "global_pooling": lambda x: [
        layers.GlobalMaxPooling2D()(x),
        x * layers.GlobalAveragePooling2D(keepdims=True)(x),
        layers.GlobalAveragePooling1D()(convert_to_tokens(x)),
    ],
    "activations": lambda x: [
        *(layers.Activation(name)(x) for name in ("relu6", "silu", "hard_silu", "hard_sigmoid", "tanh", "softmax")),
        *(function(x) for function in (ops.relu, ops.sigmoid, ops.hard_sigmoid, ops.hard_silu, layers.ReLU(2))),
    ],
    "normalization": lambda x: [
        layers.BatchNormalization(scale=False)(x),
        layers.BatchNormalization()(layers.Flatten()(x)),
        layers.LayerNormalization(center=False)(x),
        layers.Normalization(axis=(1, 3))(x),
        layers.Rescaling([1, 2, 3, 4], -1)(x),
        layers.Rescaling([1, 2, 3, 4], -1)(convert_to_tokens(x)),
    ],
    "resizing": lambda x: [layers.Resizing(5, 23)(x), layers.Resizing(13, 4)(x)],
    "padding_and_cropping": lambda x: [
        layers.Cropping2D(((0, 3), (1, 0)))(layers.ZeroPadding2D(((1, 2), (3, 0)))(x)),
        layers.Cropping1D((2, 5))(layers.ZeroPadding1D((1, 0))(convert_to_tokens(x))),
    ],
    "merging": lambda x: [
        layers.Average()([x, ops.flip(x, 2), 2 - x]),
        layers.Concatenate(1)([x / 3, layers.Subtract()([x, x * x])]),
        ops.repeat(ops.sum(x, -1, keepdims=True), 3, -1),
        ops.squeeze(ops.expand_dims(ops.mean(x, (1, 2)), 1), 1),
    ],
    "attention": lambda x: layers.MultiHeadAttention(2, 3, output_shape=5)(
        layers.Cropping1D((0, 80))(tokens := convert_to_tokens(x)), tokens
    ),
    "nested_model": lambda x: keras.Sequential([layers.Dense(3, "relu"), layers.Dropout(0.5)])(x),
    "custom_block": lambda x: ResidualBlock()(x),
}
UNSUPPORTED = {
    "unknown_layer": lambda x: layers.PReLU()(x),
    "subclass": lambda x: CustomDense(2)(x),
    "antialiasing": lambda x: layers.Resizing(4, 4, antialias=True)(x),
    "leaky_relu": lambda x: layers.ReLU(negative_slope=0.1)(x),
    "normalization_axis": lambda x: layers.LayerNormalization(axis=(1, 2))(x),
    "causal_mask": lambda x: layers.MultiHeadAttention(1, 2)(t := convert_to_tokens(x), t, use_causal_mask=True),
    "half_precision": lambda x: layers.Dense(2, dtype="mixed_float16")(x),
}


def create_model(apply_layers):
    generator, images = np.random.default_rng(0), keras.Input((9, 10, 4))
    model = keras.Model(images, apply_layers(images))
    for weight in model.weights:
        values = generator.normal(0, 0.5, weight.shape)
        weight.assign(np.abs(values) if "variance" in weight.name else values)
    refresh_normalization_layers(model)
    return model


def assert_matches_keras(predictor, model, tolerance):
    images = np.random.default_rng(1).normal(0, 3, (100, 9, 10, 4)).astype("float32")  # More than one chunk.
    for actual, expected in zip(predictor(images), keras.tree.flatten(model(images, training=False)), strict=True):
        np.testing.assert_allclose(actual, to_numpy(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.any_backend
@pytest.mark.parametrize("name", SUPPORTED)
def test_translation_matches_keras(name):
    model = create_model(SUPPORTED[name])
    assert_matches_keras(create_onnx_predictor(model), model, 1e-3)


@pytest.mark.any_backend
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_model_runs_in_keras(name):
    model = create_model(UNSUPPORTED[name])
    assert create_onnx_predictor(model) is None
    assert_matches_keras(create_predictor(model), model, 1e-2)


def test_translation_reads_weights_of_each_backend():
    model = create_model(lambda x: SUPPORTED["attention"](layers.Normalization()(ResidualBlock()(x))))
    assert_matches_keras(create_onnx_predictor(model), model, 1e-3)
