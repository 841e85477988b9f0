"""The default augmentation for tuning, and the test of whether it may include horizontal flips."""

from collections.abc import Sequence

import numpy as np

from keras_tricks._core.inference import Predictor
from keras_tricks._training import invariance_check
from keras_tricks._training.invariance_check import InvarianceResult, PairedPredictions
from keras_tricks.augment import Augment, RandomCrop, RandomFlip
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.tasks import Classification

SHIFT_DIVISOR = 14  # The default augmentation shifts by up to a side divided by this: 2 pixels at 28.


def is_image_shape(shape: Sequence[int]) -> bool:
    """Other samples, such as vectors, are not augmented."""
    return len(shape) == 3 or (len(shape) == 2 and shape[-1] > 4)


def create_shift_transform(image_size: Sequence[int]) -> RandomCrop:
    """Return small random shifts, which preserve labels and do not depend on the value range."""
    height, width = image_size
    return RandomCrop((height, width), padding=(height // SHIFT_DIVISOR, width // SHIFT_DIVISOR))


def create_policy(image_shape: Sequence[int], flip_probability: float) -> Augment:
    data_format = _infer_data_format(image_shape)
    shift = create_shift_transform(image_shape[1:] if data_format == "channels_first" else image_shape[:2])
    return Augment([shift, *[RandomFlip(p=flip_probability)] * bool(flip_probability)], data_format=data_format)


def create_epoch_policies(image_shape: Sequence[int], uses_flips: bool) -> list[Augment]:
    """Return the policies that `Batches` alternates between, so that two epochs show both orientations of an image."""
    return [create_policy(image_shape, probability) for probability in ((1, 0) if uses_flips else (0,))]


def check_flip_invariance(
    predict: Predictor, training: ImageDataset, validation: ImageDataset, task: Classification, batch_size: int
) -> InvarianceResult:
    """Compare the predictions for flipped and unflipped images, of a model that was fitted to unflipped ones."""
    class_counts = task.count_classes(training.selected_targets)
    width_axis = 3 if _infer_data_format(training.image_shape) == "channels_first" else 2

    def predict_pair(sample: ImageDataset) -> PairedPredictions:
        batches = (sample.read_images(slice(start, start + batch_size)) for start in range(0, len(sample), batch_size))
        pairs = [predict(images) + predict(np.flip(images, width_axis)) for images in batches]
        original, flipped = (
            invariance_check.remove_class_priors(np.concatenate(view), class_counts)
            for view in zip(*pairs, strict=True)
        )
        return PairedPredictions(sample.selected_targets, original, flipped)

    validation_pair, training_pair = map(predict_pair, invariance_check.select_samples(validation, training))
    return invariance_check.check_invariance(validation_pair, training_pair, task.class_names)


def _infer_data_format(image_shape: Sequence[int]) -> str:
    return "channels_first" if len(image_shape) == 3 and image_shape[0] <= 4 < image_shape[2] else "channels_last"
