import keras
import numpy as np
import pytest
from scipy import ndimage

from keras_tricks.recipes.from_scratch import model
from keras_tricks.recipes.from_scratch.model import NetworkSpec
from keras_tricks.tasks import Classification

pytestmark = pytest.mark.any_backend
TASK = Classification.from_class_count(3)


@pytest.mark.parametrize(
    ("shape", "downscale_factor"),
    [((1, 1, 1), 1), ((5, 300, 2), 1), ((20, 21, 1), 1), ((131, 97, 4), 3), ((64, 64, 3), 1)],
)
def test_inference_model_averages_logits_of_four_crops(shape, downscale_factor):
    spec = NetworkSpec(shape, TASK.output_count, width=16, downscale_factor=downscale_factor)
    network = model.build_training_model(spec, TASK, "float32")
    x = np.random.default_rng(0).random((4, *shape), "float32") * 255
    model.reinitialize_weights(network, x, np.zeros(3, "float32"), seed=0)
    network.layers[-1].kernel.assign(keras.random.normal(network.layers[-1].kernel.shape, seed=0))
    rows, columns = spec.crop_size
    flipped_views = np.flip([x[:, :rows, -columns:], x[:, -rows:, :columns]], 3)
    views = np.concatenate([x[:, :rows, :columns], x[:, -rows:, -columns:], *flipped_views])
    geometric_mean = np.reshape(network(views), (4, len(x), -1)).prod(axis=0) ** (1 / 4)
    expected = geometric_mean / geometric_mean.sum(axis=1, keepdims=True)
    inference_model = model.build_inference_model(network, spec, TASK, uses_flips=True)
    np.testing.assert_allclose(inference_model(x), expected, atol=1e-5)


@pytest.mark.parametrize(("side", "downscale_factor"), [(33, 1), (100, 3)])
def test_last_row_of_crop_reaches_stem(side, downscale_factor):
    spec = NetworkSpec((side, side, 1), TASK.output_count, width=16, downscale_factor=downscale_factor)
    network = model.build_training_model(spec, TASK, "float32")
    stem = next(layer for layer in network.layers if isinstance(layer, keras.layers.Conv2D))
    stem.kernel.assign(np.ones(stem.kernel.shape))
    crops = np.full((2, *spec.crop_size, 1), 200, "float32")
    crops[1, -1] = 255
    unmarked, marked = keras.Model(network.input, stem.output)(crops)
    assert np.any(marked > unmarked)


def test_noise_with_faint_tint_is_not_smooth():
    generator = np.random.default_rng(0)
    noise = generator.normal(128, 40, (50, 32, 32, 1))
    blurred = ndimage.gaussian_filter(generator.normal(128, 200, (50, 32, 32, 3)), (0, 3, 3, 0))
    assert model.has_smooth_patches(blurred, downscale_factor=1)
    assert not model.has_smooth_patches(noise + generator.normal(0, 2, (50, 1, 1, 3)), downscale_factor=1)


def test_views_are_cropped_from_enlarged_image():
    spec = NetworkSpec((24, 24, 1), TASK.output_count, width=16, downscale_factor=1)
    network = model.build_training_model(spec, TASK, "float32")
    x = np.random.default_rng(0).random((4, 24, 24, 1), "float32") * 255
    model.reinitialize_weights(network, x, np.zeros(3, "float32"), seed=0)
    network.layers[-1].kernel.assign(keras.random.normal(network.layers[-1].kernel.shape, seed=0))
    enlarged = ndimage.zoom(x, (1, 27 / 24, 27 / 24, 1), order=1, mode="nearest", grid_mode=True)
    views = np.concatenate([enlarged[:, top : top + 22, left : left + 22] for top in (0, 5) for left in (0, 5)])
    geometric_mean = np.reshape(network(views), (4, len(x), -1)).prod(axis=0) ** (1 / 4)
    inference_model = model.build_inference_model(network, spec, TASK, uses_flips=False, source_size=(27, 27))
    np.testing.assert_allclose(inference_model(x), geometric_mean / geometric_mean.sum(axis=1)[:, None], atol=1e-4)
