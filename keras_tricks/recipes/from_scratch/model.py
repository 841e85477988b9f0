"""The recipe's network: its dimensions and cost, its training and inference forms, and its initialization.

The design follows airbench (Jordan 2024, arXiv:2404.00498).
"""

import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_tricks import layers as fast_layers
from keras_tricks._core import backend
from keras_tricks._training.single_stream import SingleStreamModel
from keras_tricks.initializers import whiten_patches
from keras_tricks.recipes.from_scratch.downscaling import create_downscaling_layers
from keras_tricks.tasks import Task

MAX_FINAL_MAP_SIDE = 4  # Pixels. Stages are added until the feature map is this small.
MIN_STRIDED_SIDE = 20  # Pixels. A smaller image cannot afford a crop or a strided stem.
MIN_FILTERS = 24  # In an early stage.
SIMD_WIDTH = 16  # Channels that a CPU processes at once.
FLOPS_PER_VALUE = 400  # Pooling, normalization and activation are memory-bound, and take as long as this many FLOPs.
SMOOTH_PATCH_SIDE, SMOOTH_COMPONENT_COUNT = 4, 12  # In photographs, 12 principal components explain a 4×4 patch.
MIN_EXPLAINED_VARIANCE, MIN_EXPLAINED_COLOR = 0.93, 0.5  # Fractions that those components must retain.
FEATURE_SCALE, EXPANDED_FEATURE_SCALE = 0.15, 0.5  # They size the head's updates. A mean is smaller than a maximum.
EXPANSION_RATIO = 4  # The filters of the 1×1 expansion, relative to those of the last stage.
WHITENING_EPSILON = 0.01  # Added to the eigenvalues, so that noise is not amplified.
FLIPPED_VIEW_INDICES = (1, 2)  # These crops lie in opposite corners.
CHANNELS_LAST: Any = {"data_format": "channels_last"}


class Stage(NamedTuple):
    filters: int
    convolution_count: int


class NetworkSpec(NamedTuple):
    """The dimensions of a network, and an estimate of its cost.

    Attributes:
        image_shape: Height, width and channels, before cropping.
        output_count: The units of the head.
        width: The filters of the stage before the last.
        downscale_factor: The side of the average pooling that precedes the stem.
        is_smooth: If False, the stem takes 2×2 patches and keeps all their components.
        aligns_crop: Whether the crop is a multiple of the stem's stride. Otherwise the stem ignores the remainder.
        expands_features: Whether a wide 1×1 convolution with average pooling replaces the last 3×3 convolution and
            max pooling, which gives the head more features.
    """

    image_shape: tuple[int, ...]
    output_count: int
    width: int
    downscale_factor: int
    is_smooth: bool = True
    aligns_crop: bool = True
    expands_features: bool = False

    @property
    def resolution(self) -> tuple[int, ...]:
        """The height and width of a whole image at the scale at which the stem sees it."""
        return tuple(side // self.downscale_factor for side in self.image_shape[:2])

    @property
    def is_tiny(self) -> bool:
        """Such an image is neither cropped nor halved by the stem, and every convolution pads it."""
        return min(self.resolution) < MIN_STRIDED_SIDE

    @property
    def crop_margin(self) -> tuple[int, ...]:
        """The rows and columns that a crop omits. Cropping shifts the images without padding, and saves work."""
        if self.is_tiny:
            return 0, 0
        stride = 2 * self.downscale_factor
        return tuple(
            stride * round(side / self.downscale_factor / 32) + (side % stride if self.aligns_crop else 0)
            for side in self.image_shape[:2]
        )

    @property
    def crop_size(self) -> tuple[int, int]:
        return self.image_shape[0] - self.crop_margin[0], self.image_shape[1] - self.crop_margin[1]

    @property
    def stem_kernel_size(self) -> tuple[int, ...]:
        patch_side = SMOOTH_PATCH_SIDE if self.is_smooth and not self.is_tiny else 2
        return tuple(min(patch_side, side // self.downscale_factor) for side in self.crop_size)

    @property
    def stem_filters(self) -> int:
        """Each principal component of a patch and its negative, so that the ReLU loses no information."""
        if SMOOTH_PATCH_SIDE in self.stem_kernel_size:
            return 2 * SMOOTH_COMPONENT_COUNT
        return 2 * math.prod(self.stem_kernel_size) * self.image_shape[2]

    @property
    def stages(self) -> list[Stage]:
        stage_count = max(2, math.ceil(math.log2(max(self._first_map_size) / MAX_FINAL_MAP_SIDE)))
        min_filters = min(self.width, MIN_FILTERS)
        early_stages = [Stage(max(self.width >> shift, min_filters), 1) for shift in range(stage_count - 2, 0, -1)]
        last_filters = max(self.width * 5 / 3, min(self.output_count, 3 * self.width))
        last_stage = Stage(32 * math.ceil(last_filters / 32), 1 if self.expands_features else 2)
        return [*early_stages, Stage(self.width, 2), last_stage]

    @property
    def feature_count(self) -> int:
        """The inputs of the head."""
        return self.stages[-1].filters * (EXPANSION_RATIO if self.expands_features else 1)

    @property
    def flops_per_image(self) -> float:
        """For training: a forward pass, and two passes of the same cost for the gradients."""
        input_values = math.prod(self.image_shape) * (0.5 + 1.5 / self.downscale_factor**2)
        stem_values = math.prod(self._first_map_size) * self.stem_filters
        return (input_values + stem_values) * FLOPS_PER_VALUE + sum(self._iter_layer_flops())

    def estimate_step_flops(self, batch_size: int) -> float:
        """Include the overhead of any step: Python, the optimizer, and reordering the kernels."""
        return batch_size * self.flops_per_image + 1.2e9 + 1.5e9 * (self.width / 64) ** 2

    def _iter_layer_flops(self) -> Iterator[float]:
        map_size, channels, pass_count = self._first_map_size, self.stem_filters, 2  # The stem needs no gradient.
        for filters, convolution_count in self.stages:
            for index in range(convolution_count):
                flops_per_output = pass_count * 18 * _round_up_to_simd_width(channels) + FLOPS_PER_VALUE
                yield math.prod(map_size) * _round_up_to_simd_width(filters) * flops_per_output
                if index == 0:
                    map_size = [math.ceil(side / 2) for side in map_size]
                channels, pass_count = filters, 3
        if self.expands_features:
            yield math.prod(map_size) * self.feature_count * (pass_count * 2 * channels + FLOPS_PER_VALUE)
        yield pass_count * 2 * self.feature_count * self.output_count

    @property
    def _first_map_size(self) -> list[int]:
        sides = [side // self.downscale_factor for side in self.crop_size]
        return sides if self.is_tiny else [(side - self.stem_kernel_size[0]) // 2 - 1 for side in sides]


class _PointwiseConv2D(layers.Conv2D):
    """A 1×1 convolution as one matrix product, whose gradient TensorFlow computes faster on a CPU."""

    def convolution_op(self, inputs: backend.Tensor, kernel: backend.Tensor) -> backend.Tensor:
        channels, filters = kernel.shape[2:]
        rows = keras.ops.matmul(keras.ops.reshape(inputs, (-1, channels)), keras.ops.reshape(kernel, (channels, -1)))
        return keras.ops.reshape(rows, (-1, *inputs.shape[1:3], filters))


def build_training_model(spec: NetworkSpec, task: Task, precision: str) -> keras.Model:
    """Return a model from crops to predictions. Call `reinitialize_weights` before training it."""
    crops = keras.Input((*spec.crop_size, spec.image_shape[2]))
    features = _apply_trunk(crops, spec, fast_layers, precision, keras.constraints.UnitNorm(axis=[0, 1, 2]))
    return SingleStreamModel(crops, task.create_head(kernel_initializer="zeros")(features))


def build_inference_model(
    trained_model: keras.Model,
    spec: NetworkSpec,
    task: Task,
    uses_flips: bool,
    source_size: tuple[int, ...] | None = None,
    input_shape: tuple[int, ...] | None = None,
) -> keras.Model:
    """Return a float32 copy in built-in layers, which averages the logits of several views of an image.

    Images of a larger `input_shape` are first downscaled to the spec's `image_shape`, and then resized to
    `source_size` if there is one. The views are the four corner crops, or the whole image if it has the size of a
    crop. With `uses_flips`, half of them are flipped horizontally.
    """
    crops = keras.Input(trained_model.input_shape[1:])
    images = inputs = keras.Input(input_shape or spec.image_shape, name="images")
    for layer in create_downscaling_layers(input_shape or spec.image_shape, spec.image_shape):
        images = layer(images)
    trunk = keras.Model(crops, _apply_trunk(crops, spec, layers, "float32", None), name="features")
    height, width = source_size or spec.image_shape[:2]
    if (height, width) != spec.image_shape[:2]:
        images = layers.Resizing(height, width, dtype="float32", **CHANNELS_LAST)(images)
    views, rows, columns = [images] * (1 + uses_flips), height - spec.crop_size[0], width - spec.crop_size[1]
    if rows or columns:
        croppings = itertools.product(((0, rows), (rows, 0)), ((0, columns), (columns, 0)))
        views = [layers.Cropping2D(cropping, dtype="float32", **CHANNELS_LAST)(images) for cropping in croppings]
    view_features = [
        trunk(keras.ops.flip(view, 2) if uses_flips and index in FLIPPED_VIEW_INDICES else view)
        for index, view in enumerate(views)
    ]
    features = layers.Average(dtype="float32")(view_features) if len(views) > 1 else view_features[0]
    model = keras.Model(inputs, task.create_head(kernel_initializer="zeros")(features), name="convnet")
    model.set_weights(trained_model.get_weights())
    return model


def reinitialize_weights(model: keras.Model, sample_images: np.ndarray, head_bias: np.ndarray, seed: int) -> None:
    """Make the stem whiten `sample_images`, the convolutions start as the identity, and the head a constant."""
    generator = np.random.default_rng(seed)
    stem, *convolutions = (layer for layer in model.layers if isinstance(layer, layers.Conv2D))
    pixels = sample_images.astype("float32")
    for layer in model.layers[1 : model.layers.index(stem)]:
        pixels = layer(pixels)
    pixels = backend.to_numpy(backend.upcast_to_float32(pixels))
    dither = (generator.random(pixels.shape, "float32") - 0.5) / 64  # Gives even blank images a full-rank covariance.
    whiten_patches(stem, pixels + dither, WHITENING_EPSILON, directions=stem.filters // 2)
    for convolution in convolutions:
        side, _, input_channels, filters = convolution.kernel.shape
        kernel = generator.standard_normal(convolution.kernel.shape, "float32") / math.sqrt(side**2 * input_channels)
        identity_channels = range(min(input_channels, filters))
        kernel[..., identity_channels] = 0
        kernel[side // 2, side // 2, identity_channels, identity_channels] = 1
        convolution.kernel.assign(kernel)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):  # Beta, moving mean and moving variance.
            layer.set_weights([np.full(layer.beta.shape, value, "float32") for value in (0, 0, 1)])
    head = model.layers[-1]
    head.set_weights([np.zeros(head.kernel.shape, "float32"), head_bias])


def has_smooth_patches(images: np.ndarray, downscale_factor: int) -> bool:
    """Whether the leading principal components of the patches retain nearly all variance, and even a faint color."""
    image_count, *sides, channels = images.shape
    patch_side, patch_area = SMOOTH_PATCH_SIDE, SMOOTH_PATCH_SIDE**2
    rows, columns = (side // (downscale_factor * patch_side) for side in sides)
    if not rows * columns or channels > SMOOTH_COMPONENT_COUNT:
        return False
    tiled = images[:, : rows * patch_side * downscale_factor, : columns * patch_side * downscale_factor].reshape(
        image_count, rows, patch_side, downscale_factor, columns, patch_side, downscale_factor, channels
    )
    patches = tiled.mean(axis=(3, 6)).swapaxes(2, 3).reshape(-1, patch_area, channels)
    variances, components = np.linalg.eigh(np.cov(patches.reshape(len(patches), -1), rowvar=False, bias=True))
    color_variances, color_axes = np.linalg.eigh(np.atleast_2d(np.cov(patches.mean(axis=1), rowvar=False, bias=True)))
    uniform_patches = np.tile(color_axes[:, color_variances > 1e-6], (patch_area, 1)) / patch_side
    explained_color = np.sum((components[:, -SMOOTH_COMPONENT_COUNT:].T @ uniform_patches) ** 2, axis=0)
    explains_variance = variances[-SMOOTH_COMPONENT_COUNT:].sum() >= MIN_EXPLAINED_VARIANCE * variances.sum()
    return bool(explains_variance and np.all(explained_color >= MIN_EXPLAINED_COLOR))


def _apply_trunk(
    x: keras.KerasTensor,
    spec: NetworkSpec,
    layer_module: ModuleType,
    precision: str,
    kernel_constraint: keras.constraints.Constraint | None,
) -> keras.KerasTensor:
    """Map crops to feature vectors. `layer_module` provides `Conv2D` and `BatchNormalization`."""
    map_options = CHANNELS_LAST | {"dtype": precision}
    conv_options = map_options | {"kernel_initializer": "zeros"}
    if spec.downscale_factor > 1:
        x = layers.AveragePooling2D(spec.downscale_factor, dtype="float32", **CHANNELS_LAST)(x)
    x = layers.Rescaling(1 / 64, offset=-2, dtype=precision)(x)
    stride, padding = (1, "same") if spec.is_tiny else (2, "valid")
    stem_options = conv_options | {"activation": "relu", "trainable": False}
    x = layers.Conv2D(spec.stem_filters, spec.stem_kernel_size, stride, **stem_options)(x)
    stage_options = conv_options | {"use_bias": False, "kernel_constraint": kernel_constraint}

    def normalize_and_activate(x: keras.KerasTensor) -> keras.KerasTensor:
        x = layer_module.BatchNormalization(momentum=0.8, epsilon=1e-4, scale=False, dtype=precision)(x)
        return layers.LeakyReLU(0.1, dtype=precision)(x)

    for filters, convolution_count in spec.stages:
        for index in range(convolution_count):
            x = layer_module.Conv2D(filters, 3, padding=padding, **stage_options)(x)
            if index == 0:  # Before the normalization, which then processes a quarter of the values.
                x = layers.MaxPooling2D(2, padding="same", **map_options)(x)
            x, padding = normalize_and_activate(x), "same"
    if spec.expands_features:
        expansion_class = layers.Conv2D if layer_module is layers else _PointwiseConv2D
        x = normalize_and_activate(expansion_class(spec.feature_count, 1, **stage_options)(x))
        x = layers.GlobalAveragePooling2D(**map_options)(x)
        return layers.Rescaling(EXPANDED_FEATURE_SCALE, dtype="float32")(x)
    return layers.Rescaling(FEATURE_SCALE, dtype="float32")(layers.GlobalMaxPooling2D(**map_options)(x))


def _round_up_to_simd_width(channels: int) -> int:
    return SIMD_WIDTH * math.ceil(channels / SIMD_WIDTH)
