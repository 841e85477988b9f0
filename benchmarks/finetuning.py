"""Fine-tuning a pretrained ResNet-18, against training from scratch and against `fit` over a frozen backbone.

    python benchmarks/finetuning.py strategies cifar.npz --images 500 --epochs 3
    python benchmarks/finetuning.py probe cifar.npz --images 1000
    python benchmarks/finetuning.py resolution cifar.npz --images 1200
    python benchmarks/finetuning.py tail cifar.npz --images 1000

The file holds shuffled `x`, `y`, `x_test` and `y_test`. All but `tail` need the extra `hub`.
"""

import argparse

import keras
import numpy as np
from npz_data import load_split
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from timing import time_call

from keras_tricks import augment, callbacks, data, finetune, recipes

TEST_COUNT = 2000


def print_result(name, model, seconds, test, note=""):
    x_test, y_test = test
    model.predict(x_test[:100], batch_size=100, verbose=0)
    probabilities, prediction_seconds = time_call(model.predict, x_test, batch_size=100, verbose=0)
    accuracy, milliseconds_per_image = (
        accuracy_score(y_test, probabilities.argmax(axis=1)),
        1000 * prediction_seconds / len(x_test),
    )
    print(f"{name:14} {accuracy:6.1%} {seconds:6.1f} s {milliseconds_per_image:5.2f} ms per image  {note}", flush=True)


def compare_strategies(x, y, test, options):
    x, y = x[: options.images], y[: options.images]
    backbone = finetune.load_backbone(options.backbone, x.shape[1:], options.resolution)
    run, seconds = time_call(recipes.train, x, y, backbone=None, seconds=options.scratch_seconds, seed=0, verbose=False)
    print_result("from scratch", run.model, seconds, test)
    for strategy in ("probe", "top", "all", "auto"):
        result, seconds = time_call(
            finetune.fine_tune, backbone, x, y, strategy, epochs=options.epochs, seed=0, verbose=False
        )
        print_result(strategy, result.model, seconds, test, result.reason)


def compare_probe_with_fit(x, y, test, options):
    """The probe runs first, so its time includes all lazy loading."""
    x, y = x[: options.images], y[: options.images]
    backbone = finetune.load_backbone(options.backbone, x.shape[1:], options.resolution)
    result, probe_seconds = time_call(finetune.fine_tune, backbone, x, y, "probe", seed=0, verbose=False)
    print_result("probe", result.model, probe_seconds, test)
    backbone.trainable = False
    model = keras.Sequential([backbone, keras.layers.Dense(int(y.max()) + 1, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    _, fit_seconds = time_call(model.fit, x, y, epochs=20, verbose=0)
    print_result("20 epochs", model, fit_seconds, test, f"{fit_seconds / probe_seconds:.1f}× as long")


def compare_resolutions(x, y, test, options):
    """This selects a default, so it is scored on validation images, not on the test split."""
    x, (y, y_val) = x[: options.images], np.array_split(y[: options.images], 2)
    for size in (32, 64, 96, 128, 224):
        features = finetune.load_backbone(options.backbone, x.shape[1:], size).predict(x, verbose=0)
        training_features, validation_features = np.array_split((features - features.mean(axis=0)) / features.std(), 2)
        probes = [LogisticRegression(alpha=1 / strength, max_iter=300) for strength in (0.003, 0.03, 0.3)]
        scores = [probe.fit(training_features, y).score(validation_features, y_val) for probe in probes]
        print(f"{size:3} px {max(scores):.1%}", flush=True)


def compare_long_tail_remedies(x, y, test, options):
    """Train `convnet` on a 50:1 long tail whose largest class has `--images` images."""
    counts = np.geomspace(options.images, options.images / 50, y.max() + 1).round().astype(int)
    subset = np.sort(np.concatenate([np.flatnonzero(y == label)[:count] for label, count in enumerate(counts)]))
    keras.utils.set_random_seed(0)
    model = recipes.convnet(x.shape[1:], len(counts))
    model.compile(keras.optimizers.AdamW(4e-3, weight_decay=0.05), "sparse_categorical_crossentropy")
    batches = data.Batches(x, y, 64, augment.Augment([augment.RandomCrop(x.shape[1:3], padding=2)]), subset=subset)
    model.fit(batches, epochs=options.epochs, callbacks=[callbacks.LearningRateSchedule("cosine")], verbose=0)
    unadjusted = model.predict(test[0], verbose=0)
    rebalanced = finetune.rebalance_head(model, x, y, subset=subset, seed=0).predict(test[0], verbose=0)
    for name, probabilities in {
        "as trained": unadjusted,
        "logit adjustment": unadjusted / counts,
        "rebalanced": rebalanced,
    }.items():
        score = balanced_accuracy_score(test[1], probabilities.argmax(axis=1))
        print(f"{name:16} {score:.1%} from {len(subset)} images")


def main():
    benchmarks = {
        "strategies": compare_strategies,
        "probe": compare_probe_with_fit,
        "resolution": compare_resolutions,
        "tail": compare_long_tail_remedies,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("file")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--scratch-seconds", type=float, help="by default the recipe's own number of epochs")
    parser.add_argument("--backbone", default="hf://timm/resnet18.a1_in1k")
    parser.add_argument("--resolution", type=int, default=64)
    options = parser.parse_args()
    test = tuple(array[:TEST_COUNT] for array in load_split(options.file, "test"))
    benchmarks[options.benchmark](*load_split(options.file), test, options)


if __name__ == "__main__":
    main()
