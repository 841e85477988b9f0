import json
import re
import runpy
import time
import types

import keras
import numpy as np
import pytest
from keras import layers
from scipy import ndimage

from keras_tricks import data, finetune
from keras_tricks.finetune import features, fine_tuning
from keras_tricks.finetune.probe_stage import ProbeCandidate
from tests.support.backbones import create_backbone, create_identity_backbone
from tests.support.processes import ROOT


def run_fine_tune(*args, **kwargs):
    return finetune.fine_tune(*args, seed=0, verbose=False, **kwargs)


def list_changed_layers(original, tuned):
    return [
        name
        for name in ("first", "norm", "last")
        if not all(map(np.array_equal, original.get_layer(name).get_weights(), tuned.get_layer(name).get_weights()))
    ]


def create_near_duplicates(scene_indices):
    generator = np.random.default_rng(0)
    scenes = ndimage.gaussian_filter(generator.normal(128, 300, (scene_indices.max() + 1, 16, 16, 1)), (0, 1.5, 1.5, 0))
    noise = generator.normal(0, 1, (len(scene_indices), 16, 16, 1))
    return (scenes[scene_indices] + noise).clip(0, 255).astype("uint8")


@pytest.mark.parametrize(
    ("strategy", "expected_layers"),
    [pytest.param("top", ["last"], marks=pytest.mark.any_backend), ("all", ["first", "last"])],
)
def test_strategy_trains_its_layers_on_a_copy(digits, strategy, expected_layers):
    (x, y), (x_val, y_val) = digits
    backbone = create_backbone()
    backbone.trainable = False
    original_weights = backbone.get_weights()
    result = run_fine_tune(backbone, x, y, strategy, validation_data=(x_val, y_val), epochs=5, metric="log_likelihood")
    assert (result.strategy, list_changed_layers(backbone, result.model)) == (strategy, expected_layers)
    assert all(map(np.array_equal, original_weights, backbone.get_weights(), strict=True))
    assert not backbone.trainable_weights
    probabilities = keras.ops.convert_to_numpy(result.model(x_val))
    log_likelihood = np.log(probabilities[np.arange(200), y_val]).mean()
    assert result.probe_score < result.score == pytest.approx(log_likelihood, abs=1e-4)
    assert result.score == max(result.history["val_score"])
    config = json.dumps(keras.saving.serialize_keras_object(result.model))
    assert set(re.findall(r'"module": "(\w+)', config)) == {"keras"}


@pytest.mark.any_backend
def test_harmful_tuning_returns_probe(digits, capsys):
    (x, y), (x_val, y_val) = digits
    callbacks = keras.callbacks.CallbackList([history := keras.callbacks.History()])
    backbone = create_backbone(layers.Flatten())
    result = finetune.fine_tune(
        backbone, x, y, "all", validation_data=(x_val, y_val), epochs=1, rate_factor=1e4, callbacks=callbacks, seed=0
    )
    assert history.epoch == [0]
    assert re.search(r"epoch +1 .* validation score", capsys.readouterr().out)
    assert (result.strategy, list_changed_layers(backbone, result.model)) == ("probe", [])
    assert result.score == np.mean(np.argmax(result.model(x_val), axis=1) == y_val) > 0.8


@pytest.mark.any_backend
def test_auto_selects_intermediate_endpoint(digits):
    (x, y), (x_val, y_val) = digits
    result = run_fine_tune(create_backbone(), x, np.eye(10)[y])
    assert re.search("small data set, different .* linear classifier to the features of norm", result.reason)
    assert np.mean(np.argmax(result.model(x_val), axis=1) == y_val) > 0.85


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("image_count", "accuracy", "expected"),
    [(200, 0.9, "probe"), (200, 0.2, "probe"), (5000, 0.9, "top"), (5000, 0.2, "all")],
)
def test_strategy_follows_size_and_similarity(image_count, accuracy, expected):
    top = ProbeCandidate(0, None, types.SimpleNamespace(adjusted_accuracy=accuracy))
    assert fine_tuning.select_strategy(top, top, image_count, 10)[0] == expected


@pytest.mark.any_backend
def test_budget_limits_feature_extraction_to_subset(digits, monkeypatch):
    batches = []

    def predict_batch(self, images):
        batches.append(images)
        return [images.reshape(len(images), -1)]

    monkeypatch.setattr(time, "monotonic", lambda: len(batches))  # One second for each batch.
    monkeypatch.setattr(features.FeatureExtractor, "_predict_batch", predict_batch)
    monkeypatch.setattr(features, "MAX_BATCH_SIZE", 20)
    (x, y), _ = digits
    x = np.concatenate([x, np.full_like(x, 99)])
    result = run_fine_tune(create_identity_backbone(), x, np.tile(y, 2), "all", subset=np.arange(300), seconds=20)
    assert len(batches) <= 20
    assert np.max(batches) == 16
    assert re.search(r"features of \d+ of 300 training images. No time was left", result.reason)


@pytest.mark.any_backend
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy": "best"}, "strategy='best'"),
        ({"precision": "float8"}, "precision='float8'"),
        ({"resume_directory": True}, "resume_directory=True"),
        ({"y": np.zeros(300)}, "two or more classes"),
        ({"y": np.arange(300) / 7}, "(whole numbers|integers) from 0"),
        ({"y": np.array(["cat", "dog"] * 150)}, "labels must be numbers"),
        ({"y": np.arange(5)}, "one label for each image"),
        ({"x": np.zeros((300, 9, 9, 1))}, "load_backbone"),
        ({"x": np.full((300, 8, 8, 1), np.nan)}, "NaN"),
        ({"validation_data": (np.zeros((2, 9, 9, 1)), [0, 1])}, "Validation images"),
    ],
)
def test_invalid_argument_raises(digits, overrides, message):
    (x, y), _ = digits
    with pytest.raises(ValueError, match=message):
        run_fine_tune(create_identity_backbone(), **{"x": x, "y": y} | overrides)


@pytest.mark.any_backend
@pytest.mark.slow
def test_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "fine_tune_a_backbone.py"))["main"](image_count=64, epochs=1)
    assert float(re.search(r"new classes: ([\d.]+)%", capsys.readouterr().out)[1]) > 70


@pytest.mark.any_backend
def test_groups_prevent_leakage():
    """The labels are random, so only leakage can exceed chance accuracy."""
    generator, groups = np.random.default_rng(0), np.arange(400) // 5
    x = generator.normal(size=(80, 100))[groups] + generator.normal(0, 0.01, (400, 100))
    x, y = x.reshape(-1, 10, 10, 1), groups % 4
    backbone = keras.Sequential([keras.Input((10, 10, 1)), layers.Conv2D(100, 10, activation="tanh")])
    assert run_fine_tune(backbone, x, y, "probe").probe_score > 0.9
    assert run_fine_tune(backbone, x, y, "probe", groups=groups).probe_score < 0.6
    assert run_fine_tune(backbone, x, y, "top", groups=groups, epochs=1).probe_score < 0.6


@pytest.mark.any_backend
def test_near_duplicates_do_not_leak():
    """The labels are random, so only leakage can exceed chance accuracy."""
    scene_indices = np.arange(240) // 4
    x, y = create_near_duplicates(scene_indices), scene_indices % 4
    assert run_fine_tune(create_identity_backbone((16, 16, 1)), x, y, "probe").probe_score < 0.6


@pytest.mark.any_backend
def test_near_duplicates_do_not_link_all_groups():
    """Each group shares a scene with the next. Joined into one, they would leave nothing to validate on."""
    scene_indices, groups = (np.arange(120) + 1) // 2, np.arange(120) // 6
    x, y = create_near_duplicates(scene_indices), scene_indices % 2
    with pytest.warns(data.DataWarning, match="groups"):
        result = run_fine_tune(create_identity_backbone((16, 16, 1)), x, y, "probe", groups=groups)
    assert np.isfinite(result.probe_score)
