"""Writes `export/`. It runs at commit 7045b68: `python write_export.py`."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from keras_tricks import export

directory = Path(__file__).parent / "export"
images = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), "uint8")
keras.utils.set_random_seed(0)
layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
model = keras.Sequential([keras.Input((6, 8, 3)), *layers])
export.write(model, directory / "served/model.tflite", images, class_names=["a", "b", "c"])
np.savez(directory / "weights.npz", *model.get_weights())
Image.fromarray(np.concatenate(images)).save(directory / "image.png")
command = [sys.executable, "served/predict.py", "image.png"]
(directory / "expected.csv").write_bytes(subprocess.check_output(command, cwd=directory))
