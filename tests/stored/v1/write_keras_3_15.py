"""Writes `keras_3_15/`. It runs at commit 7045b68, on Keras 3.15.1.

Keras 3.15 records `training=True` in a graph, and overrides it in `predict`. Keras 3.16 obeys it.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_tricks import recipes

directory = Path(sys.argv[1])
directory.mkdir(parents=True)
keras.utils.set_random_seed(0)
y = np.arange(240) % 2
x = (np.random.default_rng(0).integers(0, 128, (240, 8, 8, 3)) + 100 * y[:, None, None, None]).astype("uint8")

base = keras.Sequential([keras.Input((6, 6, 3)), layers.Conv2D(3, 3), layers.BatchNormalization(), layers.ReLU()])
images = keras.Input((8, 8, 3))
scaled = layers.Rescaling(1 / 255)(layers.Resizing(6, 6)(images))  # Resizing's default is recorded too.
backbone = keras.Model(images, layers.GlobalAveragePooling2D()(base(scaled, training=True)))
backbone.save(directory / "backbone.keras")

run = recipes.train(x, y, backbone=directory / "backbone.keras", seed=0, verbose=False)
features, probabilities = (model.predict(x[:6].astype("float32"), verbose=0) for model in (backbone, run.model))
np.savez_compressed(directory / "expected.npz", x=x[:6], features=features, probabilities=probabilities)
run.settings["backbone"] = "backbone.keras"
run.save(directory / "run")
(directory / "run" / "report.html").unlink()
