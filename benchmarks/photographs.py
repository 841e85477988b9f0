"""From image files to a trained model: `keras-tricks train` against linear probes with timm and scikit-learn.

    python benchmarks/photographs.py pets --peer mobilenetv3_large_100.ra_in1k --budget 0.5
    python benchmarks/photographs.py plantdoc --peer vit_small_patch14_dinov2.lvd142m

DIRECTORY holds train/ and test/. `--budget` is a fraction of the peer's time, and without it the command has its
defaults. Each side runs in a new process, and ours with an empty cache. Imports, downloads and the test predictions are
timed apart from training. It needs `pip install torch timm`.
"""

import argparse
import csv
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from timing import time_call

PEER_SIDE = 224


class Result(NamedTuple):
    accuracy: float
    training_seconds: float
    prediction_seconds: float


def run_peer(directory, model_name):
    """What an expert writes by hand: one pass of features, then logistic regression."""
    import timm
    import torch
    import torchvision
    from sklearn.linear_model import LogisticRegression

    timm.create_model(model_name, pretrained=True)  # The download.

    def extract_features(model, split):
        config = timm.data.resolve_model_data_config(model) | {"input_size": (3, PEER_SIDE, PEER_SIDE)}
        dataset = torchvision.datasets.ImageFolder(directory / split, timm.data.create_transform(**config))
        with torch.inference_mode():
            batches = torch.utils.data.DataLoader(dataset, batch_size=8)
            features = torch.cat([model(images.to(memory_format=torch.channels_last)) for images, _ in batches])
        # By name, since the indices differ if a split lacks a class.
        return torch.nn.functional.normalize(features).numpy(), [dataset.classes[index] for index in dataset.targets]

    def train_probe():
        size_argument = {"img_size": PEER_SIDE} if model_name.startswith("vit") else {}
        model = timm.create_model(model_name, pretrained=True, num_classes=0, **size_argument)
        model = model.eval().to(memory_format=torch.channels_last)
        return model, LogisticRegression(alpha=1 / 30, max_iter=300).fit(*extract_features(model, "train"))

    read_files(directory / "train")
    (model, classifier), training_seconds = time_call(train_probe)
    read_files(directory / "test")
    accuracy, prediction_seconds = time_call(lambda: classifier.score(*extract_features(model, "test")))
    return Result(accuracy, training_seconds, prediction_seconds)


def run_commands(directory, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERAS_TRICKS_CACHE"] = f"{scratch}/cache"
        import keras_tricks.recipes  # noqa: F401
        from keras_tricks_cli.main import main

        run, table = f"{scratch}/run", f"{scratch}/predictions.csv"
        read_files(directory / "train")
        _, training_seconds = time_call(main, ["train", str(directory / "train"), "--out", run, *arguments])
        read_files(directory / "test")
        _, prediction_seconds = time_call(main, ["predict", run, str(directory / "test"), "--csv", table])
        with open(table, newline="", encoding="utf-8") as file:
            is_correct = [Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(file)]
    return Result(sum(is_correct) / len(is_correct), training_seconds, prediction_seconds)


def read_files(directory):
    """Fill the operating system's file cache, so that neither side waits for the disk."""
    for path in directory.glob("*/*"):
        path.read_bytes()


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer", default="vit_small_patch14_dinov2.lvd142m", help="a timm model")
    parser.add_argument("--budget", type=float)
    options = parser.parse_args()
    peer = run_in_new_process(run_peer, options.directory, options.peer)
    budget = [] if options.budget is None else ["--minutes", str(options.budget * peer.training_seconds / 60)]
    ours = run_in_new_process(run_commands, options.directory, ["--seed", "0", *budget])
    for name, result in ((options.peer, peer), ("keras-tricks", ours)):
        print(
            f"{name:36} {result.accuracy:6.1%}  training {result.training_seconds:6.1f} s "
            f"({result.training_seconds / peer.training_seconds:.2f}×)  prediction {result.prediction_seconds:6.1f} s "
            f"({result.prediction_seconds / peer.prediction_seconds:.2f}×)"
        )


if __name__ == "__main__":
    main()
