"""Resuming, mixed precision, flips and the cache of frozen features."""

import signal

import keras
import numpy as np
import pytest
from keras import layers

from keras_tricks import finetune, resume
from keras_tricks._core.inference.predictors import OnnxPredictor
from keras_tricks._training import fit
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune import fine_tuning, frozen_layers, trainer
from keras_tricks.finetune.frozen_backbone import FrozenBackbone
from keras_tricks.finetune.probe_stage import ProbeStage
from keras_tricks.finetune.trainer import BestWeightsTracker, FineTuningConfig, ValidationResult
from keras_tricks.metrics.scores import get_scorer
from keras_tricks.resume import storage
from keras_tricks.tasks import Classification
from tests.support.backbones import create_backbone


class KilledError(Exception):
    pass


@pytest.fixture
def tune(digits):
    """Return a function from a backbone, a strategy and fields of `FineTuningConfig` to a `FineTuned`."""
    (x, y), (x_val, y_val) = digits

    def run(backbone, strategy="top", validation_count=200, **fields):
        fields = {"scaling": "none", "epochs": 3, "precision": "float32", "verbose": False} | fields
        config = FineTuningConfig(scorer=get_scorer("log_likelihood"), seed=0, strategy=strategy, **fields)
        training = ImageDataset.from_arrays(x[:128], y[:128])
        validation = ImageDataset.from_arrays(x_val[:validation_count], y_val[:validation_count])
        task = Classification.from_class_count(10)
        stage = ProbeStage(FrozenBackbone(backbone, training, task, config), training, validation, task, config)
        return fine_tuning.complete_stages(stage, task, config)

    return run


def inject_scores(monkeypatch, scores):
    """Replace the validation score of each epoch. An exception among them is raised, and a function is called."""
    remaining_scores = iter(scores)

    def evaluate(*_):
        if isinstance(score := next(remaining_scores), Exception):
            raise score
        return ValidationResult(score() if callable(score) else score, 0)

    monkeypatch.setattr(trainer, "evaluate_predictions", evaluate)


def assert_same_weights(actual, expected):
    for actual_weight, expected_weight in zip(actual.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(actual_weight, expected_weight)


@pytest.mark.parametrize(
    ("strategy", "scores"), [("top", [1, 2, 3]), ("all", [3, 2, 1])], ids=["last epoch is best", "first epoch is best"]
)
def test_resumed_run_equals_uninterrupted_run(tune, strategy, scores, tmp_path, monkeypatch):
    backbone = create_backbone(layers.Dropout(0.2))
    inject_scores(monkeypatch, [*scores, *scores[:2], KilledError(), scores[2]])
    expected = tune(backbone, strategy, uses_flips=True)
    with pytest.raises(KilledError):
        tune(backbone, strategy, uses_flips=True, resume_directory=tmp_path)
    actual = tune(backbone, strategy, resume_directory=tmp_path)
    assert_same_weights(actual.model, expected.model)
    assert (actual.history["val_loss"], actual.reason) == (expected.history["val_loss"], expected.reason)
    assert (actual.uses_flips, actual.score) == (True, 3)
    assert actual.resumed_seconds > expected.resumed_seconds == 0


@pytest.mark.any_backend
def test_interrupted_run_keeps_best_epoch_and_rejects_other_runs(tune, tmp_path, monkeypatch):
    backbone, fields = create_backbone(), {"resume_directory": tmp_path, "callbacks": [keras.callbacks.Callback()]}
    inject_scores(monkeypatch, [lambda: signal.raise_signal(signal.SIGINT) or 1])
    interrupted = tune(backbone, handles_interrupt=True, **fields)
    assert (interrupted.was_interrupted, interrupted.history["val_score"]) == (True, [1])
    state = storage.read_state(tmp_path)
    assert [weight.shape for weight in state["model"]] == [(3, 3, 8, 6), (6,), (6, 10), (10,)]  # No frozen weights.
    assert state["callbacks"]["keras_tricks.BestWeightsTracker 1"]["weights"] is None  # They are the model's.
    with pytest.raises(resume.OtherRunError, match="strategy='top'"):
        tune(backbone, "all", **fields)
    with pytest.raises(resume.OtherRunError, match="different backbone"):
        tune(create_backbone(layers.Dense(6)), **fields)
    with pytest.raises(resume.OtherRunError, match="validation labels"):
        tune(backbone, validation_count=100, **fields)
    assert_same_weights(tune(backbone, epochs=1, **fields).model, interrupted.model)


@pytest.mark.any_backend
def test_frozen_layers_run_once_for_each_view(tune, monkeypatch):
    image_counts, split_model = [], frozen_layers.split_model

    def split_and_count(*args):
        split = split_model(*args)
        predictor = split.cache._predictor
        assert isinstance(predictor, OnnxPredictor)
        split.cache._predictor = lambda images: image_counts.append(len(images)) or predictor(images)
        return split

    monkeypatch.setattr(frozen_layers, "split_model", split_and_count)
    monkeypatch.setattr(trainer, "CACHED_VIEW_COUNT", 2)
    backbone = create_backbone()
    cached = tune(backbone, epochs=5)
    assert sum(image_counts) == 2 * 128 + 200
    monkeypatch.setattr(frozen_layers, "get_memory_limit", lambda: 0)
    assert_same_weights(tune(backbone, epochs=5).model, cached.model)
    assert sum(image_counts) >= 2 * 128 + 200 + 5 * (128 + 200)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_and_returns_float32(tune, digits, precision, monkeypatch):
    dtypes, on_epoch_end = [], BestWeightsTracker.on_epoch_end

    def record_dtypes(self, *args):
        dtypes.append([layer.compute_dtype for layer in self.model.layers if layer.weights])
        on_epoch_end(self, *args)

    monkeypatch.setattr(BestWeightsTracker, "on_epoch_end", record_dtypes)
    monkeypatch.setattr(fit, "select_precision", lambda: precision)
    result, (x_val, y_val) = tune(create_backbone(), "all", precision="auto", epochs=5), digits[1]
    assert dtypes == 5 * [[precision.removeprefix("mixed_")] * 3 + ["float32"]]
    assert {layer.dtype_policy.name for layer in result.model.layers} == {"float32"}
    probabilities = keras.ops.convert_to_numpy(result.model(x_val))
    assert result.score == pytest.approx(np.log(probabilities[np.arange(200), y_val]).mean(), abs=1e-5)


@pytest.mark.any_backend
def test_float16_overflow_falls_back_to_float32(tune):
    backbone = create_backbone(layers.Rescaling(1e8), layers.ReLU(), layers.Rescaling(1e-8))
    result = tune(backbone, precision="mixed_float16", epochs=1)
    assert "float32, since under mixed_float16 the activations overflow" in result.reason
    assert np.isfinite(result.history["loss"]).all()


@pytest.mark.any_backend
def test_digits_are_not_flipped(tune):
    result = tune(create_backbone(layers.Flatten()), epochs=1)
    assert not result.uses_flips
    assert [type(transform).__name__ for transform in result.policy.transforms] == ["RandomCrop"]
    assert result.excluded_augmentations["mirroring"].startswith(("it turns", "it hides"))
    assert result.excluded_augmentations["mirroring"] in result.reason


@pytest.mark.any_backend
def test_auto_tunes_top_layers_without_time_for_all_and_repeats_that_on_resume(digits, tmp_path, monkeypatch):
    """A forward pass takes a second, so 1,000 seconds suffice for ten steps on the top layers, but for no epoch."""
    monkeypatch.setattr(fine_tuning, "select_strategy", lambda *_: ("all", ""))
    monkeypatch.setattr(ProbeStage, "estimate_prediction_seconds", lambda _, image_count: image_count)
    backbone, arguments = create_backbone(), {"epochs": 1, "batch_size": 16, "scaling": "none", "verbose": False}
    first, second = (
        finetune.fine_tune(backbone, *digits[0], seconds=seconds, resume_directory=tmp_path, **arguments)
        for seconds in (1000, 10**6)
    )
    assert "Tuned the top layers" in first.reason
    assert "Tuned the top layers" in second.reason
    assert second.history == first.history
