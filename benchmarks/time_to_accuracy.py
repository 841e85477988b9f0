"""`recipes.train` against plain Keras: test accuracy within fractions of the baseline's training time T.

    python benchmarks/time_to_accuracy.py cifar.npz --results cifar.json --plot cifar.png

The file holds `x`, `y`, `x_test` and `y_test`. With `--results`, an interrupted command resumes.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import keras_baseline
import numpy as np
from matplotlib.figure import Figure
from npz_data import load_split

from keras_tricks import recipes


def compose_pairs(x, y, count, rng):
    """Concatenate pairs of images. The ordered pair of classes is the label, which a horizontal flip would change."""
    left, right = rng.integers(len(x), size=(2, count))
    return np.concatenate([x[left], x[right]], axis=2), y[left] * (y.max() + 1) + y[right]


def compose_large_images(x, y, count, rng):
    """Enlarge each image threefold, at a random position on a 128 px canvas of its mean color."""
    from PIL import Image

    canvases = np.empty((count, 128, 128, 3), "uint8")
    for canvas, image, (top, left) in zip(canvases, x, rng.integers(33, size=(count, 2)), strict=False):
        canvas[:] = image.mean(axis=(0, 1))
        canvas[top : top + 96, left : left + 96] = Image.fromarray(image).resize((96, 96), Image.Resampling.BICUBIC)
    return canvases, y[:count]


def load_splits(options):
    rng, splits = np.random.default_rng(0), []
    for split, count in (("train", options.images), ("test", 2000 if options.compose else None)):
        x, y = load_split(options.data, split)
        compose = {"pairs": compose_pairs, "large": compose_large_images}.get(options.compose)
        splits.append(compose(x, y, count or len(x), rng) if compose else (x[:count], y[:count]))
    return splits


def plot_results(results, path):
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for kind, label in (("baseline", "Plain Keras"), ("ours", "keras-tricks")):
        points = sorted(summarize_results(results, kind).values())
        axes.plot([point[0] for point in points], [100 * point[1] for point in points], "o-", label=label)
    axes.set(xlabel="Seconds on two CPU cores", ylabel="CIFAR-10 test accuracy (%)", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def summarize_results(results, kind):
    """Return, per setting, the mean seconds, the mean accuracy and the range of the accuracy."""
    points_by_setting = {}
    for key, result in results.items():
        if key.startswith(kind):
            points_by_setting.setdefault(key.rsplit(",", 1)[0], []).append((result["seconds"], result["accuracy"]))
    return {key: (*np.mean(points, axis=0), np.ptp(points, axis=0)[1]) for key, points in points_by_setting.items()}


def main(options):
    (x, y), (x_test, y_test) = load_splits(options)
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}

    def record_run(key, train):
        if key not in results:
            start = time.perf_counter()
            trained = train()
            seconds, model = time.perf_counter() - start, getattr(trained, "model", trained)
            accuracy = np.mean(model.predict(x_test, batch_size=250, verbose=0).argmax(axis=1) == y_test)
            results[key] = {"seconds": seconds, "accuracy": float(accuracy)}
            results[key] |= {name: getattr(trained, name) for name in ("settings", "left_out") if model is not trained}
            print(key, results[key], flush=True)
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))
        return results[key]["seconds"]

    def record_baseline(epochs):
        flips = options.compose != "pairs"  # Flips would change a pair's label.
        return record_run(
            f"baseline, {epochs} epochs, seed 0", lambda: keras_baseline.train_baseline(x, y, epochs, flips=flips)
        )

    baseline_seconds = record_baseline(keras_baseline.EPOCHS)
    for seed in range(options.seeds):
        for divisor in options.divisors:
            budget = {"seconds": baseline_seconds / divisor, "backbone": None, "seed": seed, "verbose": False}
            record_run(f"ours, T/{divisor:g}, seed {seed}", lambda budget=budget: recipes.train(x, y, **budget))
    for epochs in options.shorter:
        record_baseline(epochs)
    for key, (seconds, accuracy, accuracy_range) in (
        summarize_results(results, "baseline") | summarize_results(results, "ours")
    ).items():
        print(f"{key:18} {seconds:6.1f} s  {accuracy:.1%}  (range {100 * accuracy_range:.1f} points)")
    if options.plot:
        plot_results(results, options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, help="the number of training images")
    parser.add_argument("--compose", choices=("pairs", "large"), help="make 100 classes, or images of 128 px")
    parser.add_argument("--divisors", type=float, nargs="*", default=(12, 5), help="the budgets are T divided by these")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shorter", type=int, nargs="*", default=(), help="also train the baseline for these epochs")
    parser.add_argument("--results", type=Path)
    parser.add_argument("--plot", type=Path)
    warnings.simplefilter("ignore")
    main(parser.parse_args())
