"""Writes `searches/`: interrupted searches, and the results that they gave. It runs at commit 7045b68.

`tests/tuning/test_stored_searches.py` imports the definitions, to resume the same searches.
"""

import contextlib
import json
from pathlib import Path

import keras
import numpy as np

from keras_tricks import recipes, tuning

LEARNING_RATES = [0.1, 0.2, 0.3, 0.4]
X, Y = np.ones((1, 1), "float32"), np.full((1, 1), 100, "float32")
COMPLETED_TRIALS = {"RandomSearch": 2, "Hyperband": 3, "CoarseToFine": 1}
SETTINGS = {
    "RandomSearch": {"max_trials": 3},
    "Hyperband": {"max_epochs": 9},
    "CoarseToFine": {"max_trials": 2},
}


def build_model(hp):
    """One weight from 0 with a gradient of -1: after n epochs, val_loss is 100 - n * learning_rate."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    hp.Fixed("weight_decay", 0.0)
    model.compile(keras.optimizers.SGD(hp.Choice("learning_rate", LEARNING_RATES)), "mae", run_eagerly=True)
    return model


def open_tuner(name, directory):
    settings = SETTINGS[name] | {"seed": 1, "keep_best": 1, "stop_hopeless": False}
    return getattr(tuning, name)(build_model, "val_loss", directory=directory, project_name=name, **settings)


def run_search(tuner, y=Y, **kwargs):
    tuner.search(X, y, validation_data=(X, y), epochs=2, verbose=0, **kwargs)


def get_recipe_arguments():
    y = np.arange(24) % 2
    x = (np.arange(24 * 8 * 8).reshape(24, 8, 8, 1) * 37 % 101 + 150 * y[:, None, None, None]).astype("uint8")
    layers = [keras.Input((8, 8, 1)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(2, 3)]
    backbone = keras.Sequential(layers, name="sequential_1")
    backbone.set_weights([np.linspace(-1, 1, 18).reshape(3, 3, 1, 2), np.zeros(2)])
    settings = {"trials": 1, "epochs": 1, "backbone": backbone, "seed": 0, "verbose": False}
    return {"x": x[:16], "y": y[:16], "validation_data": (x[16:], y[16:])} | settings


def raise_interrupt(*_):
    raise KeyboardInterrupt


def write_search(name, directory):
    tuner = open_tuner(name, directory)

    def interrupt_next_trial():
        return raise_interrupt() if len(tuner.oracle.end_order) == COMPLETED_TRIALS[name] else []

    with contextlib.suppress(KeyboardInterrupt):
        run_search(tuner, callbacks=[interrupt_next_trial])
    return tuner.results().rows()


def write_recipe_search(directory):
    from keras_tricks.recipes import searching

    searching.Search._last_run = raise_interrupt
    try:
        recipes.tune(**get_recipe_arguments(), resume_directory=directory)
    except recipes.Interrupted as interruption:
        return interruption.run.trials.rows()


if __name__ == "__main__":
    root = Path(__file__).with_name("searches")
    rows = {name: write_search(name, root) for name in SETTINGS} | {"recipe": write_recipe_search(root / "recipe")}
    (root / "results.json").write_text(json.dumps(rows, indent=1))
