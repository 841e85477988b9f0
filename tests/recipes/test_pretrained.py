"""The recipe with a backbone."""

import time

import keras
import numpy as np
import pytest
from keras import layers

from keras_tricks import recipes
from keras_tricks.finetune import features, fine_tuning, probe_stage, trainer
from keras_tricks.recipes import run_directory
from tests.support.arrays import create_random_images, to_numpy
from tests.support.processes import ROOT

pytestmark = pytest.mark.any_backend


def create_edge_backbone():
    """Its last layer takes differences of neighboring pixels, so only its first layer encodes brightness."""
    first = layers.Conv2D(2, 1, kernel_initializer=keras.initializers.Constant(0.01))
    model = keras.Sequential([keras.Input((4, 4, 1)), first, last := layers.Conv2D(2, 2, strides=2)])
    last.kernel.assign(np.reshape([1, -1, 1, -1], (2, 2, 1, 1)) * np.ones((2, 2), "float32"))
    return model


def create_brightness_data(count):
    y = np.arange(count) % 2
    return (create_random_images((count, 4, 4, 1)) // 2 + 127 * y[:, None, None, None]).astype("uint8"), y


def test_refit_uses_selected_intermediate_layer():
    x, y = create_brightness_data(200)
    run = recipes.train(x, y, backbone=create_edge_backbone(), refit=True, seed=0, verbose=False)
    assert run.scores["validation"].value == 1
    assert (to_numpy(run.model(x)).argmax(axis=1) == y).all()


def test_refit_tunes_on_all_images(monkeypatch):
    dataset_sizes, create_fit_data = [], trainer.create_fit_data
    monkeypatch.setattr(fine_tuning, "select_strategy", lambda *_: ("all", ""))
    monkeypatch.setattr(
        trainer,
        "create_fit_data",
        lambda dataset, *args: dataset_sizes.append(len(dataset)) or create_fit_data(dataset, *args),
    )
    for module in (probe_stage, trainer):  # Each epoch beats the probe.
        monkeypatch.setattr(module, "evaluate_predictions", lambda *_: trainer.ValidationResult(len(dataset_sizes), 0))
    run = recipes.train(
        *create_brightness_data(200), backbone=create_edge_backbone(), refit=True, epochs=1, verbose=False
    )
    assert (dataset_sizes, run.settings["strategy"], run.settings["training_images"]) == ([180, 200], "all", 200)


def test_large_ensemble_probe_uses_all_images(monkeypatch):
    clock, predict = [0.0], features.FeatureExtractor._predict_batch

    def predict_slowly(self, images):
        clock[0] += len(images) / 10
        return predict(self, images)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(features.FeatureExtractor, "_predict_batch", predict_slowly)
    monkeypatch.setattr(features, "MAX_BATCH_SIZE", 16)
    backbone, (x, y) = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten()]), create_brightness_data(140)
    validation = x[100:], y[100:]
    run = recipes.train(x[:100], y[:100], validation_data=validation, backbone=backbone, ensemble=100, seconds=100)
    assert run.settings["training_images"] == 100


class UnregisteredLayer(keras.Layer):
    def call(self, x):
        return x


@keras.saving.register_keras_serializable("tests")
class IncompleteConfigLayer(keras.Layer):
    def __init__(self, factor=1, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (UnregisteredLayer, "cannot be saved and loaded.*register_keras_serializable"),
        (lambda: layers.Lambda(lambda x: x), "cannot be saved and loaded.*Lambda"),
        (lambda: IncompleteConfigLayer(factor=2), "gives other features after it is saved"),
    ],
)
@pytest.mark.parametrize("recipe", [recipes.train, recipes.tune])
def test_unsavable_backbone_raises_before_training(recipe, create_layer, message, monkeypatch):
    monkeypatch.setattr(fine_tuning, "complete_stages", lambda *_, **__: pytest.fail("Training has started."))
    with pytest.raises(ValueError, match=message):
        recipe(*create_brightness_data(40), backbone=keras.Sequential([keras.Input((4, 4, 1)), create_layer()]))


def test_augmentation_layers_do_not_affect_score():
    x, y = create_random_images((120, 4, 4, 1)) // 2, np.arange(120) % 2
    x[y == 0, :, :2] += 127
    x[y == 1, :, 2:] += 127
    backbone = keras.Sequential([keras.Input((4, 4, 1)), layers.RandomFlip("horizontal"), layers.Flatten()])
    run = recipes.train(x[:80], y[:80], validation_data=(x[80:], y[80:]), backbone=backbone, seed=0, verbose=False)
    assert run.scores["validation"].value == np.mean(run.model.predict_on_batch(x[80:]).argmax(axis=1) == y[80:]) == 1


def test_keras_3_15_run_gives_stored_predictions():
    directory = ROOT / "tests" / "stored" / "v1" / "keras_3_15"
    with np.load(directory / "expected.npz") as expected:
        probabilities = run_directory.load_run(directory / "run").model.predict_on_batch(
            expected["x"].astype("float32")
        )
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
