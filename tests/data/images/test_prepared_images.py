import copy
import json
import pickle

import keras
import numpy as np
import pytest

from keras_tricks.data import load_folder
from keras_tricks.data.images.preparation import Preparation
from keras_tricks.data.images.prepared_images import attach_preparation, get_preparation, resolve_preparation

PADDED = Preparation((12, 12), "pad")
OPERATIONS = {
    "slice": lambda x: x[2:8],
    "indices": lambda x: x[[3, 1]],
    "mask": lambda x: x[np.arange(10) > 4],
    "take": lambda x: np.take(x, [3, 1], axis=0),
    "copy": lambda x: x.copy(),
    "np.copy": np.copy,
    "deepcopy": copy.deepcopy,
    "astype": lambda x: x.astype("float32"),
    "arithmetic": lambda x: x / 255,
    "asarray": np.asarray,
    "asarray of indices": lambda x: np.asarray(x[[3, 1]][[1]]),
    "concatenate": lambda x: np.concatenate([x[:2], x[[5]]]),
    "stack": lambda x: np.stack([x[0], x[4]]),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


@pytest.fixture(scope="module", params=[True, False], ids=["cached", "in memory"])
def padded_images(request, tmp_path_factory, write_image_directory):
    directory = write_image_directory(tmp_path_factory.mktemp("photos"), subset=slice(10))
    return load_folder(directory, fit="pad", cache=request.param).images


@pytest.mark.any_backend
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_preparation_survives_array_operations(padded_images, operation):
    result = operation(padded_images)
    assert resolve_preparation(result, None, (12, 12, 3)) == PADDED
    np.testing.assert_array_equal(result, operation(np.array(padded_images)))


@pytest.mark.any_backend
def test_reductions_return_plain_numpy_types(padded_images):
    assert type(padded_images.max()) is np.uint8
    assert type(padded_images.mean(axis=(1, 2))) is np.ndarray
    assert not isinstance(padded_images[[0]], np.memmap)


def test_keras_accepts_prepared_images(padded_images):
    model = keras.Sequential([keras.Input((12, 12, 3)), keras.layers.GlobalMaxPooling2D()])
    expected = np.array(padded_images).max(axis=(1, 2))
    np.testing.assert_array_equal(model.predict(padded_images, verbose=0), expected)
    np.testing.assert_array_equal(model.predict_on_batch(padded_images[[1, 2]]), expected[1:3])
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(model(padded_images[:2])), expected[:2])


@pytest.mark.any_backend
def test_plain_arrays_use_the_fit_argument():
    x = np.zeros((2, 4, 6, 1))
    assert get_preparation(x) is None
    assert resolve_preparation(x, None, (4, 6, 1)) == Preparation((4, 6), "stretch", 1)
    assert resolve_preparation(x, "crop", (4, 6, 1)).fit == "crop"


@pytest.mark.any_backend
def test_conflicting_preparations_raise():
    x = attach_preparation(np.zeros((2, 4, 4, 3)), Preparation((4, 4), "pad", white_levels={"uint16": 4095}))
    with pytest.raises(ValueError, match=r"loaded with fit='pad'.*Received: fit='crop'"):
        resolve_preparation(x, "crop", (4, 4, 3))
    for other in Preparation((4, 4)), Preparation((4, 4), "pad", white_levels={"uint16": 1023}):
        with pytest.raises(ValueError, match="`test_data` must be prepared like"):
            resolve_preparation(x, None, (4, 4, 3), test_data=attach_preparation(x, other))


@pytest.mark.any_backend
def test_preparation_round_trips_through_json():
    preparation = Preparation((4, 6), "pad", 1, white_levels={"uint16": 4095})
    assert Preparation.from_json(json.loads(json.dumps(preparation.to_json()))) == preparation
    assert Preparation.from_json({"height": 4, "width": 6, "channels": 1, "fit": "pad"}).version == 1
    with pytest.raises(ValueError, match="Upgrade keras-tricks"):
        Preparation.from_json(preparation.to_json() | {"version": 99})
