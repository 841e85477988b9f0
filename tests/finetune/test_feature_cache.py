import math

import keras
import numpy as np
import pytest
from keras import layers

from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import feature_cache
from tests.support.arrays import create_random_images

pytestmark = pytest.mark.any_backend
IMAGES = create_random_images((40, 2, 2, 1))


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_TRICKS_CACHE", str(tmp_path / "cache"))


def create_model(weight=2.0, factor=1.0):
    images = keras.Input((2, 2, 1))
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(weight))
    return keras.Model(images, [pixels := layers.Flatten()(images), dense(pixels * factor)])


def get_sums(images=IMAGES, uses_disk=True, deadline=math.inf, **model_arguments):
    cache = feature_cache.FeatureCache(create_model(**model_arguments), None, uses_disk, verbose=False)
    _, (_, sums) = cache.get_features(ImageDataset.from_arrays(images, np.zeros(len(images))), deadline)
    return sums[:, 0]


def test_later_run_computes_only_new_images(predicted_counts):
    get_sums(IMAGES[:30])
    np.testing.assert_array_equal(get_sums(IMAGES[::-1]), 2 * IMAGES[::-1].sum(axis=(1, 2, 3)))
    assert predicted_counts == [30, 10]


@pytest.mark.parametrize(("model_arguments", "expected_factor"), [({"weight": 3.0}, 3), ({"factor": 4.0}, 8)])
def test_other_model_gets_own_features(model_arguments, expected_factor):
    get_sums()
    np.testing.assert_array_equal(get_sums(**model_arguments), expected_factor * IMAGES.sum(axis=(1, 2, 3)))


def test_cached_features_ignore_deadline():
    get_sums(IMAGES[20:])
    np.testing.assert_array_equal(get_sums(deadline=0), 2 * IMAGES[20:].sum(axis=(1, 2, 3)))


@pytest.mark.parametrize("damage", ["header", "value"])
def test_damaged_database_is_recomputed(damage, tmp_path, predicted_counts):
    expected = get_sums()
    (path,) = tmp_path.rglob(feature_cache.DATABASE_FILE)
    contents = path.read_bytes()
    pattern = contents[:16] if damage == "header" else IMAGES[0].astype("<f4").tobytes()
    path.write_bytes(contents.replace(pattern, bytes(16)))
    for _ in range(2):
        np.testing.assert_array_equal(get_sums(), expected)
    assert predicted_counts == [40, 40 if damage == "header" else 1]


def test_memory_only_cache_writes_nothing(tmp_path):
    get_sums(uses_disk=False)
    assert not list(tmp_path.iterdir())


def test_features_of_user_code_are_not_stored(tmp_path):
    model = keras.Model(images := keras.Input((2, 2, 1)), layers.Activation(lambda x: x)(layers.Flatten()(images)))
    cache = feature_cache.FeatureCache(model, None, uses_disk=True, verbose=False)
    cache.get_features(ImageDataset.from_arrays(IMAGES, np.zeros(len(IMAGES))))
    assert not list(tmp_path.iterdir())


def test_unwritable_cache_is_not_needed(tmp_path):
    (tmp_path / "cache").touch()
    assert len(get_sums()) == len(IMAGES)
