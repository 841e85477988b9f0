"""Writes interrupted `resume.fit` states, and the weights of the uninterrupted fits. It runs at commit 7045b68."""

import json
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_tricks import augment, callbacks, resume
from keras_tricks.data import Batches
from keras_tricks.optimizers import Muon

DIRECTORY = Path(__file__).parent / "resume"
KINDS = ("arrays", "batches", "ema")
X = (np.arange(24 * 16).reshape(24, 4, 4, 1) * 37 % 251).astype("uint8")
Y = np.arange(24) % 3


class SimulatedInterruptError(Exception):
    pass


def raise_in_third_epoch(epoch, logs):
    if epoch == 2:
        raise SimulatedInterruptError


def run_fit(kind, directory, extra_callbacks=(), y=Y):
    """Return the final weights as one list. They do not depend on the backend's random numbers."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(4, "tanh")]
    model = keras.Sequential([keras.Input(X.shape[1:]), *hidden, layers.Dense(3, "softmax")])
    model.set_weights([np.sin(np.arange(each.size) ** 2).reshape(each.shape) / 3 for each in model.get_weights()])
    optimizer = Muon(0.02) if kind == "batches" else keras.optimizers.Adam(0.01, use_ema=kind == "ema")
    model.compile(optimizer, "sparse_categorical_crossentropy")
    fit_callbacks = [callbacks.LearningRateSchedule("cosine"), callbacks.Monitor(), *extra_callbacks]
    stopping = callbacks.EarlyStopping("loss", restore_best_weights=False)
    fit_callbacks.append(keras.callbacks.SwapEMAWeights(swap_on_epoch=True) if kind == "ema" else stopping)
    data = {"x": X, "y": y, "batch_size": 8, "validation_split": 0.25}
    if kind == "batches":
        data = {"x": Batches(X, y, 8, augment.Augment([augment.RandomFlip()]), seed=1), "steps_per_epoch": 2}
    resume.fit(directory, model, **data, epochs=4, callbacks=fit_callbacks, verbose=0)
    return np.concatenate([each.ravel() for each in model.get_weights()]).tolist()


def write_states():
    expected = {}
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as temporary:
            expected[kind] = run_fit(kind, Path(temporary, "uninterrupted"))
            try:
                run_fit(kind, temporary, [keras.callbacks.LambdaCallback(on_epoch_begin=raise_in_third_epoch)])
            except SimulatedInterruptError:
                (DIRECTORY / kind).mkdir(parents=True, exist_ok=True)
                shutil.copy(Path(temporary, "state.npz"), DIRECTORY / kind)
    (DIRECTORY / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_states()
