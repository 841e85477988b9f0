"""Writes `runs/runs.tar.xz`. It runs at commit 7045b68: `python write_runs.py OUTPUT_DIRECTORY`.

The archive holds a finished run, a tuned run, an interrupted run and an interrupted search, the images that they were
trained on, and in `expected.json` the probabilities that each model gave for the files in `probes/`.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from keras_tricks._core import progress
from keras_tricks.recipes import prediction
from keras_tricks.recipes.quick import plan
from keras_tricks_cli.main import main

COMMANDS = {
    "finished": "train split --epochs 3 --size 12 --fit pad --seed 0",
    "tuned": "tune split --trials 2 --epochs 2 --size 12 --seed 0",
    "unfinished": "train photos --epochs 3 --size 12",
    "unfinished_search": "tune split --trials 3 --epochs 2 --size 12 --seed 0",
}
INTERRUPT_AFTER = {"unfinished": "epoch   2", "unfinished_search": "Trial "}


def write_images():
    generator = np.random.default_rng(0)
    stripes = np.broadcast_to((np.arange(20) // 3 % 2 * 120)[:, None, None], (20, 20, 3))
    for index in range(24):
        label = ("horizontal", "vertical")[index % 2]
        background = generator.integers(0, 130, (4, 4, 3)).repeat(5, axis=0).repeat(5, axis=1)
        pixels = ((stripes.swapaxes(0, 1) if index % 2 else stripes) + background).astype("uint8")[:16]
        for directory in (Path("photos", label), Path("split", "train" if index < 16 else "val", label)):
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / f"{index:02}.png")
    Path("probes").mkdir()
    Image.fromarray(pixels).save("probes/photo.jpg")
    Image.fromarray(pixels[..., 0].astype("uint16") * 16).save("probes/12_bit.png")
    Image.fromarray(pixels[..., 0].astype("int32")).save("probes/int32.tif")
    Image.fromarray(np.dstack([np.full_like(pixels, 255), pixels[..., 0]])).save("probes/white_icon.png")
    for name in ("12_bit.png", "white_icon.png"):
        shutil.copy(Path("probes", name), "photos/vertical")
    for path in sorted(Path("photos/horizontal").iterdir())[:6]:
        Image.open(path).save(path.with_suffix(".jpg"), quality=95)  # Near-duplicates.


def write_run(name):
    def interrupt(line):
        if line.startswith(INTERRUPT_AFTER.get(name, "\0")):
            signal.raise_signal(signal.SIGINT)

    with mock.patch.object(progress, "say", interrupt):
        assert main([*COMMANDS[name].split(), "--out", name]) == (130 if name in INTERRUPT_AFTER else 0)
    Path(name, "report.html").write_text("Omitted for its size.")
    predictions = prediction.predict(Path(name), [Path("probes")])
    rows = zip(predictions.paths, predictions.probabilities, strict=True)
    return {"command": COMMANDS[name], "probabilities": {path.as_posix(): row.tolist() for path, row in rows}}


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    plan._WIDTHS, plan._WIDTH_FOR_DETAIL = (4,), 4  # For small files.
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_images()
        Path("expected.json").write_text(json.dumps({name: write_run(name) for name in COMMANDS}, indent=1))
        shutil.make_archive(str(output_directory / "runs"), "xztar")
