import numpy as np
import pytest

from keras_tricks._core import backend
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.recipes.from_scratch import downscaling, model
from keras_tricks.tasks import Classification


@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 0.501), ("float64", 1e-3)])
@pytest.mark.parametrize("max_in_memory_bytes", [0, 1 << 20])
def test_downscaling_by_four_averages_blocks(dtype, tolerance, max_in_memory_bytes, monkeypatch):
    monkeypatch.setattr(downscaling, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    monkeypatch.setattr(downscaling, "CHUNK_VALUES", 2 * 8 * 12 * 3)
    images = np.random.default_rng(0).integers(0, 256, (5, 8, 12, 3)).astype(dtype)
    downscaled = downscaling.downscale_images(images, (2, 3, 3))
    np.testing.assert_allclose(downscaled, images.reshape(5, 2, 4, 3, 4, 3).mean(axis=(2, 4)), atol=tolerance)
    assert isinstance(downscaled, np.memmap) == (max_in_memory_bytes == 0)


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_every_pixel_contributes(factor):
    impulses = np.eye(11 * 13, dtype="float32").reshape(-1, 11, 13, 1)
    downscaled = downscaling.downscale_images(impulses, downscaling.compute_downscaled_shape((11, 13, 1), factor))
    assert np.all(downscaled.sum(axis=(1, 2, 3)) > 0)


def test_folds_share_one_downscaled_array():
    dataset = ImageDataset.from_arrays(np.zeros((4, 8, 8, 1), "uint8"), np.arange(4))
    downscaler = downscaling.DatasetDownscaler((4, 4, 1))
    first, second = (downscaler.downscale_dataset(dataset.select_positions(rows)) for rows in ([0, 1], [2, 3]))
    assert first.images is second.images
    assert (second.image_shape, second.indices.tolist()) == ((4, 4, 1), [2, 3])


def test_inference_model_downscales_as_training_does():
    task, images = Classification.from_class_count(3), np.random.default_rng(0).random((4, 17, 23, 3), "float32") * 255
    spec = model.NetworkSpec((6, 8, 3), task.output_count, width=16, downscale_factor=1, expands_features=True)
    network = model.build_training_model(spec, task, "float32")
    downscaled = downscaling.downscale_images(images, spec.image_shape)
    model.reinitialize_weights(network, downscaled, np.zeros(3, "float32"), seed=0)
    network.layers[-1].kernel.assign(np.random.default_rng(0).normal(size=(spec.feature_count, 3)))
    inference_model = model.build_inference_model(network, spec, task, uses_flips=False, input_shape=(17, 23, 3))
    np.testing.assert_allclose(*map(backend.to_numpy, (inference_model(images), network(downscaled))), atol=1e-5)
