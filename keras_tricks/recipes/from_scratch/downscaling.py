"""Reduces large images to the network's working resolution: once for training, and in the model for inference."""

import dataclasses
import math
import tempfile

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks.data.dataset import ImageDataset

CHUNK_VALUES = 1 << 21  # Pixel values that are resized at once.
MAX_IN_MEMORY_BYTES = 1 << 30  # A larger result is written to a temporary file.


def compute_downscaled_shape(image_shape: tuple[int, ...], factor: int) -> tuple[int, ...]:
    """Divide the height and the width by `factor`, rounding up."""
    height, width, channels = image_shape
    return math.ceil(height / factor), math.ceil(width / factor), channels


def create_downscaling_layers(image_shape: tuple[int, ...], target_shape: tuple[int, ...]) -> list[keras.Layer]:
    """Return bilinear resizings by at most 2× each, so that every pixel contributes. Equal shapes need none.

    TFLite cannot convert antialiased `Resizing`, and TensorFlow's average pooling is several times slower on a CPU.
    """
    size, resizing_layers = image_shape[:2], []
    while size != target_shape[:2]:
        size = tuple(max(math.ceil(side / 2), target) for side, target in zip(size, target_shape[:2], strict=True))
        resizing_layers.append(keras.layers.Resizing(size[0], size[1], data_format="channels_last", dtype="float32"))
    return resizing_layers


def downscale_images(images: np.ndarray, target_shape: tuple[int, ...]) -> np.ndarray:
    """Apply `create_downscaling_layers`. The result is rounded to uint8 for uint8 images, and is otherwise float32."""
    if not (resizing_layers := create_downscaling_layers(images.shape[1:], target_shape)):
        return images
    is_uint8, chunk_size = images.dtype == np.uint8, max(CHUNK_VALUES // math.prod(images.shape[1:]), 1)
    downscaled = _allocate_array((len(images), *target_shape), np.dtype("uint8" if is_uint8 else "float32"))
    for start in range(0, len(images), chunk_size):
        pixels = np.array(images[start : start + chunk_size], "float32")
        for layer in resizing_layers:
            pixels = layer(pixels)
        pixels = backend.to_numpy(pixels)
        downscaled[start : start + chunk_size] = np.rint(pixels) if is_uint8 else pixels
    return downscaled


class DatasetDownscaler:
    """Downscales each array of images once, however many folds and ensemble members select from it."""

    def __init__(self, target_shape: tuple[int, ...]) -> None:
        self._target_shape = target_shape
        # Each entry keeps its source array, so that no other array gets the same ID.
        self._arrays_by_id: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def downscale_dataset(self, dataset: ImageDataset) -> ImageDataset:
        """Return the same selection at the working resolution."""
        if (array_id := id(dataset.images)) not in self._arrays_by_id:
            self._arrays_by_id[array_id] = dataset.images, downscale_images(dataset.images, self._target_shape)
        return dataclasses.replace(dataset, images=self._arrays_by_id[array_id][1])


def _allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    try:
        with tempfile.TemporaryFile() as file:
            # On a full disk, `write` raises OSError, where a write through a memory map would be a SIGBUS.
            for start in range(0, byte_count, CHUNK_VALUES):
                file.write(bytes(min(CHUNK_VALUES, byte_count - start)))
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)
    except OSError as error:
        raise OSError(
            f"The downscaled images need {math.ceil(byte_count / 1e6):,} MB in the temporary directory "
            f"{tempfile.gettempdir()}: {error.strerror or error}. Free some space, or set TMPDIR to another directory."
        ) from error
