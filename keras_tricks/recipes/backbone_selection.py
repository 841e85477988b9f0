"""`backbone="auto"`: chooses between training from scratch and pretrained backbones, and their resolution."""

import math
import statistics
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_tricks._core import backend, parallel
from keras_tricks._core.inference import create_predictor
from keras_tricks.finetune.backbones import MAX_UPSCALING_FACTOR
from keras_tricks.recipes.pretrained import MIN_FEATURE_SECONDS

MIN_SIDE = 32  # Pixels. In smaller images, a network for photographs finds nothing that it knows.
MIN_PHOTOGRAPH_SIDE = 64  # Below it, a backbone is chosen only for a small data set.
SMALL_DATASET_SIZE, SMALL_CLASS_SIZE = 2000, 200  # Images in total, and per class.
REFERENCE_SIDE = 224  # Pixels, for `Candidate.seconds_per_image`.
# Without a budget, the features may take this long on the reference CPU. No clock is read, so a seed fixes the result.
DEFAULT_REFERENCE_SECONDS = 900.0
ACCELERATOR_SPEEDUP = 30  # Assumed for that purpose.
# Loading one network and preparing it for inference, and saving it afterward. An accelerator also compiles it.
CPU_STARTUP_SECONDS, ACCELERATOR_STARTUP_SECONDS = 5, 15
FEATURE_TIME_FRACTION = 0.9  # Of the rest of a budget. The linear probes get the remainder.
TUNING_FEATURE_TIME_FRACTION = 0.35  # The same, if the user has asked for tuning.
LEARNING_CURVE_CLASS_SIZE = 8  # A probe's error rate is about proportional to 1 + this / (images per class).
MIN_IMAGE_FRACTION = 0.25  # Under a time budget, a better backbone may be trained on this part of the images.
MIN_PASSES_FOR_TUNING = 20  # This many times one pass of features allows a few epochs on the top layers in each fold.
REFERENCE_BENCHMARK_SECONDS = 0.0024  # For each image of `measure_relative_speed`, on the reference CPU.
BENCHMARK_SIDE, BENCHMARK_WIDTH, BENCHMARK_DEPTH, BENCHMARK_REPEATS = 28, 256, 4, 5


class Candidate(NamedTuple):
    """A backbone at one resolution.

    Attributes:
        name: For `finetune.load_backbone`.
        side: The resolution.
        relative_error: The error rate of its linear probe on validation photographs, relative to the best one's.
    """

    name: str
    side: int
    relative_error: float

    @property
    def seconds_per_image(self) -> float:
        """On the reference CPU: two cores of a 2 GHz Xeon."""
        return sum(SECONDS_BY_NETWORK[name] for name in self.name.split("+")) * (self.side / REFERENCE_SIDE) ** 2


SECONDS_BY_NETWORK = {"dinov2-small": 0.083, "efficientnet-b0": 0.013, "mobilenetv3-large": 0.0075}
CANDIDATES = (
    Candidate("dinov2-small+efficientnet-b0", 224, 1.0),
    Candidate("dinov2-small+efficientnet-b0", 168, 1.2),
    Candidate("dinov2-small+efficientnet-b0", 140, 1.35),
    Candidate("efficientnet-b0", 224, 1.6),
    Candidate("mobilenetv3-large", 224, 1.7),
    Candidate("mobilenetv3-large", 160, 2.2),
    Candidate("mobilenetv3-large", 128, 2.7),
    Candidate("mobilenetv3-large", 96, 3.5),
)


class BackboneChoice(NamedTuple):
    """The result of `select_backbone`. Resume states store its fields.

    Attributes:
        name: For `finetune.load_backbone`, or None to train from scratch.
        reason: Sentences for the user.
        resolution: The backbone's height and width.
        strategy: For `finetune.fine_tune`.
    """

    name: str | None
    reason: str
    resolution: int | None = None
    strategy: str = "auto"


class Workload(NamedTuple):
    """What the choice depends on.

    Attributes:
        image_shape: The height, width and channels.
        class_sizes: The number of training images of each class that has any.
        evaluation_count: The number of other images, which must all be predicted.
        seconds: What remains of the time budget, if there is one.
        resolution: The user's choice, if any.
        requests_tuning: Whether the user has set something that only affects tuned layers, such as `epochs`.
    """

    image_shape: tuple[int, ...]
    class_sizes: Sequence[int]
    evaluation_count: int = 0
    seconds: float | None = None
    resolution: int | None = None
    requests_tuning: bool = False

    @property
    def training_count(self) -> int:
        return sum(self.class_sizes)


def select_backbone(workload: Workload, unavailable_names: Collection[str] = ()) -> BackboneChoice | None:
    """Return the choice with the lowest expected error, or None if it needs a backbone and all are unavailable."""
    if reason := _find_reason_against_backbones(workload):
        return BackboneChoice(None, f"Training from scratch, because {reason}.")
    max_side = workload.resolution or MAX_UPSCALING_FACTOR * min(workload.image_shape[:2])
    candidates = [
        candidate._replace(side=workload.resolution or min(candidate.side, max_side))
        for candidate in CANDIDATES
        if candidate.name not in unavailable_names
    ]
    if not candidates:
        return None
    has_accelerator = backend.has_accelerator()
    if workload.seconds is None:
        speed, seconds = ACCELERATOR_SPEEDUP if has_accelerator else 1.0, DEFAULT_REFERENCE_SECONDS
    else:
        speed, seconds = measure_relative_speed(), workload.seconds
    is_time_shared = workload.requests_tuning and workload.seconds is not None
    time_fraction = TUNING_FEATURE_TIME_FRACTION if is_time_shared else FEATURE_TIME_FRACTION

    def count_affordable_images(candidate: Candidate) -> float:
        startup_seconds = ACCELERATOR_STARTUP_SECONDS if has_accelerator else CPU_STARTUP_SECONDS
        network_count = len(candidate.name.split("+"))
        feature_seconds = time_fraction * (seconds - startup_seconds * network_count)
        feature_seconds = max(feature_seconds, MIN_FEATURE_SECONDS if network_count == 1 else 0)
        # Without a budget nothing is skipped, and the size of the test set must not influence the choice.
        evaluation_count = 0 if workload.seconds is None else workload.evaluation_count
        return feature_seconds * speed / candidate.seconds_per_image - evaluation_count

    def estimate_error(candidate: Candidate) -> float:
        fraction = min(count_affordable_images(candidate) / workload.training_count, 1)
        if fraction < (1 if workload.seconds is None else MIN_IMAGE_FRACTION):
            return math.inf
        class_size = fraction * statistics.harmonic_mean(workload.class_sizes)
        return candidate.relative_error * (1 + LEARNING_CURVE_CLASS_SIZE / class_size)

    best = min(candidates, key=lambda candidate: (estimate_error(candidate), candidate.seconds_per_image))
    pass_count = count_affordable_images(best) / workload.training_count
    may_tune = workload.requests_tuning or (
        pass_count >= MIN_PASSES_FOR_TUNING and (has_accelerator or workload.seconds is not None)
    )
    evidence = _describe_evidence(workload, best.name == candidates[0].name and best.side == candidates[0].side)
    reason = f"Chose the pretrained backbone {best.name} at {best.side} px: {evidence}."
    # A CPU would not get far with all layers, so `fine_tune` must not select that.
    strategy = ("auto" if has_accelerator else "top") if may_tune else "probe"
    if not may_tune:
        reason += " Its layers stay frozen, since tuning them (--strategy top) takes many times as long."
    return BackboneChoice(best.name, reason, best.side, strategy)


def measure_relative_speed() -> float:
    """Return this machine's speed of inference over the reference CPU's, from a few convolutions."""
    images = keras.Input((BENCHMARK_SIDE, BENCHMARK_SIDE, BENCHMARK_WIDTH))
    convolution, x = keras.layers.Conv2D(BENCHMARK_WIDTH, 1, activation="relu", kernel_initializer="zeros"), images
    for _ in range(BENCHMARK_DEPTH):
        x = convolution(x)
    predict = create_predictor(keras.Model(images, keras.layers.GlobalAveragePooling2D()(x)))
    batch = np.ones((64 if backend.has_accelerator() else 4 * parallel.get_cpu_count(), *images.shape[1:]), "float32")
    durations = []
    for _ in range(BENCHMARK_REPEATS):
        start_time = time.perf_counter()
        predict(batch)
        durations.append(time.perf_counter() - start_time)
    return REFERENCE_BENCHMARK_SECONDS * len(batch) / statistics.median(durations)


def _find_reason_against_backbones(workload: Workload) -> str | None:
    height, width, channel_count = workload.image_shape
    if channel_count not in (1, 3):
        return f"pretrained backbones take 1 or 3 channels, and the images have {channel_count}"
    if min(height, width) < MIN_SIDE:
        return f"images of {height}×{width} px are too small for a pretrained backbone"
    is_small = workload.training_count < max(SMALL_DATASET_SIZE, SMALL_CLASS_SIZE * len(workload.class_sizes))
    if min(height, width) < MIN_PHOTOGRAPH_SIDE and not is_small:
        return f"{workload.training_count:,} images of {height}×{width} px are enough for a small network"
    return None


def _describe_evidence(workload: Workload, is_most_accurate: bool) -> str:
    if is_most_accurate:
        return "it is the most accurate candidate"
    images = f"{workload.training_count:,} images"
    if workload.seconds is None:
        return f"a more accurate one would take long on {images}, unless a time budget allows it"
    return f"at this machine's measured speed, a more accurate one does not fit {images} into {workload.seconds:.0f} s"
