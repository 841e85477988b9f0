import functools
import inspect
import json
import sys
import types

import keras
import numpy as np
import pytest
from keras import layers

from keras_tricks import finetune, recipes
from keras_tricks.finetune import backbone_specs
from tests.support.arrays import create_random_images
from tests.support.processes import ROOT

pytestmark = pytest.mark.any_backend

NAME_BY_MODULE = {
    getattr(keras.applications, name).__module__: name for name in backbone_specs.list_application_names()
}


def patch_application(monkeypatch, name, build):
    """Replace a network of `keras.applications`, which would take seconds to build."""
    monkeypatch.setattr(keras.applications, name, functools.wraps(getattr(keras.applications, name))(build))


def create_identity_network(include_top, weights, input_shape):
    return keras.Sequential([keras.Input(input_shape), layers.Flatten()])


def compute_features(backbone, images):
    return keras.ops.convert_to_numpy(backbone(images))


def test_all_applications_are_supported():
    assert backbone_specs.list_application_names() == [
        name for name, _ in inspect.getmembers(keras.applications, inspect.isfunction)
    ]


@pytest.mark.parametrize(("module", "name"), NAME_BY_MODULE.items(), ids=NAME_BY_MODULE.values())
def test_scaling_matches_preprocess_input(monkeypatch, module, name):
    patch_application(monkeypatch, name, create_identity_network)
    images = create_random_images((2, 4, 4, 3))
    expected = sys.modules[module].preprocess_input(images.astype("float32"))
    backbone = finetune.load_backbone(name.upper(), (4, 4, 3), resolution=4)
    np.testing.assert_allclose(compute_features(backbone, images), expected.reshape(2, -1), atol=1e-4)


@pytest.mark.parametrize(("shape", "side"), [((28, 28), 128), ((4, 4, 1), 32), ((300, 400, 3), 224)])
def test_images_are_resized_and_converted_to_rgb(monkeypatch, shape, side):
    patch_application(monkeypatch, "MobileNet", create_identity_network)
    features = compute_features(finetune.load_backbone("mobilenet", shape), np.full((1, *shape), 255, "uint8"))
    np.testing.assert_allclose(features, np.ones((1, side * side * 3)), atol=1e-5)


def test_failed_download_raises_os_error(monkeypatch):
    def fail_download(**arguments):
        raise Exception("URL fetch failure on the weights: None -- no route")

    patch_application(monkeypatch, "Xception", fail_download)
    assert finetune.preferred_size("xception") == (299, 299)
    with pytest.raises(OSError, match="weights of Xception could not be downloaded"):
        finetune.load_backbone("xception", (32, 32, 3))


def test_unknown_name_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(ValueError, match="Did you mean ResNet50"):
        finetune.load_backbone("resnt50", (32, 32, 3))
    with pytest.raises(ImportError, match=r"not installed.*keras-tricks\[hub\]"):
        finetune.load_backbone("kaggle://some/model", (32, 32, 3))
    with pytest.raises(FileNotFoundError, match=r"absent\.keras"):
        finetune.load_backbone("absent.keras", (32, 32, 3))


def test_broken_keras_hub_raises_import_error(monkeypatch, tmp_path):
    (tmp_path / "keras_hub.py").write_text("from keras import something_private")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "keras_hub", raising=False)
    with pytest.raises(ImportError, match=f"does not import on Keras {keras.__version__}"):
        finetune.preferred_size("kaggle://some/model")


def test_preset_uses_converter_scaling(monkeypatch):
    def create_namespace(name, loaded):
        return types.SimpleNamespace(**{name: types.SimpleNamespace(from_preset=lambda preset: loaded)})

    converter = types.SimpleNamespace(image_size=(8, 8), scale=[1, 2, 3], offset=[0, -1, -2])
    network = keras.Sequential([keras.Input((None, None, 3)), layers.Identity()])
    hub = types.SimpleNamespace(
        layers=create_namespace("ImageConverter", converter), models=create_namespace("Backbone", network)
    )
    monkeypatch.setitem(sys.modules, "keras_hub", hub)
    backbone = finetune.load_backbone("kaggle://some/model", (4, 4, 1))
    np.testing.assert_allclose(compute_features(backbone, np.full((1, 4, 4, 1), 10)), [[10, 19, 28]], atol=1e-5)


def test_file_is_loaded_in_safe_mode_without_head(tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), layers.Dense(3, "softmax")])
    model.save(tmp_path / "model.keras")
    assert finetune.preferred_size(tmp_path) == (6, 6)
    red_image = np.broadcast_to([100, 0, 0], (1, 9, 9, 3))
    np.testing.assert_allclose(
        compute_features(finetune.load_backbone(tmp_path, (9, 9, 3)), red_image), [[29.9] * 36], atol=1e-3
    )

    keras.Sequential([keras.Input((6, 6, 1)), layers.Lambda(lambda x: x)]).save(tmp_path / "code.keras")
    with pytest.raises(ValueError, match="safe mode"):
        finetune.load_backbone(tmp_path / "code.keras", (6, 6, 1))


@pytest.mark.parametrize("shape", [(6, 6, 1), (6, 6)])
def test_model_is_copied_and_resized(shape):
    model = keras.Sequential([keras.Input(shape), layers.Flatten(name="images"), layers.Dense(3, "softmax")])
    red_image = np.broadcast_to([100, 0, 0], (1, 9, 9, 3))
    np.testing.assert_allclose(
        compute_features(finetune.load_backbone(model, (9, 9, 3)), red_image), [[29.9] * 36], atol=1e-3
    )
    assert model.layers[0].name == "images"


def test_recipe_resizes_images_for_model(stripes):
    model = keras.Sequential([keras.Input((24, 24, 3)), layers.Flatten()])
    run = recipes.train(*stripes, backbone=model, seed=0, verbose=False)
    assert (run.model.input_shape, run.model.layers[-1].kernel.shape[0]) == ((None, 12, 12, 3), 24 * 24 * 3)


def test_prescaled_images_raise(monkeypatch, digits):
    (x, y), _ = digits
    patch_application(monkeypatch, "MobileNet", create_identity_network)
    named_backbone = finetune.load_backbone("mobilenet", (8, 8, 1), resolution=8)
    for backbone in (named_backbone, finetune.load_backbone(named_backbone, (8, 8, 1))):
        with pytest.raises(ValueError, match=r"raw, from 0 to 255\. Received: values from 0 to 1"):
            finetune.fine_tune(backbone, x / 16, y)
    custom_backbone = finetune.load_backbone(create_identity_network(False, None, (8, 8, 1)), (8, 8, 1))
    assert finetune.fine_tune(custom_backbone, x / 16, y, "probe", seed=0, verbose=False).score > 0.9


def test_recorded_training_argument_is_removed():
    images = keras.Input((4, 4, 1))
    resized = layers.Resizing(2, 2)(images, training=True)  # As Keras 3.15 records it.
    model = keras.Model(images, layers.BatchNormalization(epsilon=0)(resized))
    backbone = finetune.load_backbone(model, (8, 8, 1))
    np.testing.assert_allclose(compute_features(backbone, np.full((2, 8, 8, 1), 10)), [[10], [10]], atol=1e-5)
    assert '"training": true' not in json.dumps(backbone.get_config())


def test_keras_3_15_file_gives_stored_features():
    directory = ROOT / "tests" / "stored" / "v1" / "keras_3_15"
    backbone = finetune.load_backbone(directory / "backbone.keras", (8, 8, 3))
    with np.load(directory / "expected.npz") as expected:
        np.testing.assert_allclose(backbone.predict_on_batch(expected["x"] * 1.0), expected["features"], atol=1e-5)


def test_loaded_file_is_unfrozen(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(2, 3, trainable=False), layers.Conv2D(2, 3)])
    model.save(tmp_path / "model.keras")
    assert len(finetune.load_backbone(tmp_path, (8, 8, 1)).trainable_weights) == 4
