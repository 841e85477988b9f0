"""Coverage of the recipe's confidence interval, and its calibration, on small imbalanced data.

    python benchmarks/small_data.py cifar.npz

Each subset has four random classes with 400, 150, 40 and 12 images. The true score is the saved model's balanced
accuracy on all the test images of those classes.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

from keras_tricks import recipes
from keras_tricks.metrics.calibration import apply_temperature, compute_calibration_error

CLASS_COUNTS = (400, 150, 40, 12)


def main(data, seeds, epochs):
    arrays = dict(np.load(data))
    y, y_test, rows = arrays["y"].ravel(), arrays["y_test"].ravel(), []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        classes = rng.permutation(np.unique(y))[: len(CLASS_COUNTS)]
        indices = [
            rng.choice(np.flatnonzero(y == label), count, replace=False)
            for label, count in zip(classes, CLASS_COUNTS, strict=True)
        ]
        labels = np.repeat(range(len(CLASS_COUNTS)), CLASS_COUNTS)
        run = recipes.train(
            arrays["x"][np.concatenate(indices)], labels, backbone=None, epochs=epochs, seed=seed, verbose=False
        )
        is_selected = np.isin(y_test, classes)
        test_labels = (y_test[is_selected, None] == classes).argmax(axis=1)
        calibrated = run.model.predict(arrays["x_test"][is_selected], batch_size=500, verbose=0)
        uncalibrated = apply_temperature(calibrated, 1 / run.temperature)
        score = run.scores["validation"]
        true_score = np.mean(
            [np.mean(calibrated[test_labels == label].argmax(axis=1) == label) for label in range(len(CLASS_COUNTS))]
        )
        errors = [compute_calibration_error(test_labels, probabilities) for probabilities in (uncalibrated, calibrated)]
        rows.append([score.low <= true_score <= score.high, score.value, true_score, score.high - score.low, *errors])
        print(
            f"{seed:2} {score.value:.1%} ({score.interval})  test {true_score:.1%}  error {np.round(errors, 3)}",
            flush=True,
        )
    covered, estimates, true_scores, widths, uncalibrated, calibrated = np.array(rows).T
    print(f"Covered in {covered.sum():.0f} of {len(rows)}. The intervals are {100 * widths.mean():.1f} points wide.")
    print(
        f"Out of fold {estimates.mean():.1%}, test {true_scores.mean():.1%}, "
        f"r = {np.corrcoef(estimates, true_scores)[0, 1]:.2f}"
    )
    print(
        f"Calibration error {uncalibrated.mean():.3f} before, {calibrated.mean():.3f} after, "
        f"lower in {np.sum(calibrated < uncalibrated)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="an .npz file with x, y, x_test and y_test")
    parser.add_argument("--subsets", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first subset")
    parser.add_argument("--epochs", type=int, help="by default the recipe's own")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    main(options.data, range(options.seed, options.seed + options.subsets), options.epochs)
