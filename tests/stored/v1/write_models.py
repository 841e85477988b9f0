"""Writes `models/`: `.keras` files with every serialized class, and their outputs. It runs at commit 7045b68."""

import json
from pathlib import Path

import albumentations
import keras
import numpy as np

from keras_tricks import augment, constraints, ensemble, initializers, layers, metrics, optimizers, schedules
from keras_tricks.preprocessing import Standardize, Whitening

OUTPUT_DIRECTORY = Path(__file__).parent / "models"
IMAGES = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3)).astype("float32")
LABELS = np.arange(64) % 3


def create_layers_model():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            Whitening("zca", epsilon=100, components=4).adapt(IMAGES),
            Standardize("pixel").adapt(IMAGES / 64 - 2),
            layers.Conv2D(4, 3, padding="same", kernel_initializer=initializers.Dirac()),
            layers.BatchNormalization(momentum=0.5),
            layers.PReLU(),
            layers.DropBlock2D(0.1, 2, seed=0),
            layers.WeightNormalization(keras.layers.Conv2D(4, 1, kernel_initializer=initializers.He(0.1))),
            layers.GroupNormalization(2),
            layers.RReLU(seed=0),
            layers.FractionalMaxPooling2D(1.3, seed=0),
            layers.InstanceNormalization(),
            layers.LeakyReLU(0.1),
            layers.BlurPooling2D(),
            layers.Maxout(2),
            layers.DropPath(0.1, seed=0),
            keras.layers.Flatten(),
            layers.MaxoutDense(4),
            layers.ELU(0.7),
            keras.layers.Dense(
                3, "softmax", kernel_initializer=initializers.Xavier(), kernel_constraint=constraints.MaxNorm(2)
            ),
        ]
    )
    optimizer = optimizers.Muon(schedules.Cosine(warmup=0.1).to_keras(0.02, 4, 2))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=[metrics.BalancedAccuracy()])
    model.fit(IMAGES, LABELS, batch_size=32, shuffle=False, verbose=0)
    return model


def create_classifier(side):
    parts = [keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((side, side, 3)), keras.layers.Rescaling(1 / 255), *parts])


def create_augmented_model():
    transforms = [
        augment.Resize(12),
        augment.RandomResizedCrop(10),
        augment.RandomCrop(9, padding=1),
        augment.CenterCrop(6),
        augment.RandomFlip(),
        augment.RandomAffine(degrees=10),
        augment.ElasticDistortion(strength=0.1, cells=2),
        augment.RandAugment(),
        augment.TrivialAugment(),
        augment.ColorJitter(brightness=0.2, hue=0.05),
        augment.FancyPCA(covariance=np.eye(3) / 4 + 0.1),
        augment.RandomGrayscale(),
        augment.OneOf([augment.Cutout(2), augment.GaussianNoise()]),
        augment.RandomErasing(),
        augment.MixUp(0.2),
        augment.CutMix(),
        augment.Normalize(mean=[100, 110, 120], std=50),
    ]
    return augment.AugmentedModel(create_classifier(6), augment.Augment(transforms, seed=0))


def create_wrappers_model():
    fusion = ensemble.FeatureFusion([create_classifier(4)], num_classes=3, size=8)
    members = ensemble.Ensemble([create_classifier(8), fusion], "geometric", weights=[2, 1])
    return ensemble.TestTimeAugmentation(members, "flip")


def main():
    keras.utils.set_random_seed(0)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    models = {
        "layers": create_layers_model(),
        "augmented": create_augmented_model(),
        "wrappers": create_wrappers_model(),
    }
    arrays = {"images": IMAGES[:4].astype("uint8"), "labels": LABELS[:4]}
    for name, model in models.items():
        arrays[name] = model.predict_on_batch(IMAGES[:4])
        model.save(OUTPUT_DIRECTORY / f"{name}.keras")
    arrays["augmented_images"] = models["augmented"].aug.on_host(IMAGES[:4], LABELS[:4], seed=1, num_classes=3)[0]

    configs = {
        "albumentations": augment.Augment([augment.Albumentations(albumentations.InvertImg(p=1))]),
        "schedules": [
            schedules.Step(every=2),
            schedules.Exponential(0.1),
            schedules.InverseTime(0.1),
            schedules.InverseSqrt(),
            schedules.Linear(),
            schedules.OneCycle(),
            schedules.CosineRestarts(2),
        ],
    }
    arrays["schedules"] = np.array([schedule(3, 8) for schedule in configs["schedules"]])
    (OUTPUT_DIRECTORY / "configs.json").write_text(json.dumps(keras.saving.serialize_keras_object(configs)))
    np.savez_compressed(OUTPUT_DIRECTORY / "expected.npz", **arrays)


if __name__ == "__main__":
    main()
