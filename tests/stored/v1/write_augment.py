"""Writes `augment/`: models that need `targets` today. It runs at commit 7045b68: `python write_augment.py`."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_tricks import augment, ensemble


def build_regressor():
    model = keras.Sequential([keras.Input((6, 8, 1)), layers.Flatten(), layers.Dense(4)])
    model.compile("sgd", "mse")
    return model


directory = Path(__file__).parent / "augment"
directory.mkdir(exist_ok=True)
images = np.random.default_rng(0).random((2, 6, 8, 1), "float32")
keras.utils.set_random_seed(0)
policy = augment.Augment([augment.RandomFlip()])
models = {
    "segmentation": keras.Sequential([keras.Input((6, 8, 1)), policy, layers.Conv2D(2, 1)]),
    "tta": ensemble.TestTimeAugmentation(build_regressor()),
    "trainer": augment.AugmentedModel(build_regressor(), augment.Augment([augment.RandomCrop((6, 8), 1)])),
}
for name, model in models.items():
    model.save(directory / f"{name}.keras")
np.savez(directory / "expected.npz", images=images, **{name: model.predict(images) for name, model in models.items()})
