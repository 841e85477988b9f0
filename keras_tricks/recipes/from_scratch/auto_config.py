"""Selects the network size, resolution, batch size, learning rate and augmentation for the data and the budget."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_tricks._core import atomic_write
from keras_tricks.augment import RandomAffine, RandomCrop, RandomErasing
from keras_tricks.augment.transforms.base import Transform
from keras_tricks.recipes.from_scratch.downscaling import compute_downscaled_shape
from keras_tricks.recipes.from_scratch.model import NetworkSpec

CONFIG_FILE_NAME = "plan.json"
WIDTHS = (16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384)  # Above 64, one in between is no faster than the next.
RESOLUTION_GROWTH_WIDTH = 48  # A network grows to this width before its resolution grows.
MAX_WIDTH_WITHOUT_BUDGET = 96  # Without a time budget, nothing else keeps an epoch short.
MIN_SIDE, MAX_SIDE = 28, 256  # Pixels, after downscaling.
MAX_SIDE_PER_FILTER = 2.5  # The resolution grows to this multiple of the width. Then the width grows first.
BASE_SIDE = 64  # Pixels. A higher resolution needs proportionally more training. With `epochs`, it is the minimum.
MIN_FEATURES_PER_CLASS = 2  # With fewer filters in the last stage, the network expands its features.
DEFAULT_IMAGES_SEEN = 72_000  # Summed over all epochs. It sets the default number of epochs.
MIN_DEFAULT_EPOCHS, MAX_DEFAULT_EPOCHS = 6, 24
MIN_EPOCHS_TO_DELAY_CROPS = 5  # A shorter run cannot spare an epoch without crops.
MIN_EPOCHS, MIN_IMAGES_SEEN, MIN_STEPS = 3, 8000, 40  # See `compute_min_images_seen`.
MIN_EPOCHS_FOR_STRONG_AUGMENTATION = 30  # In a shorter run, strong augmentation only slows learning.
MIN_EPOCHS_FOR_RESIZED_CROPS, MIN_SIDE_FOR_RESIZED_CROPS = 20, 40  # A smaller image has too little detail to enlarge.
LABEL_SMOOTHING, SHORT_RUN_LABEL_SMOOTHING = 0.2, 0.1  # The second is for expanded features in a run that underfits.


@dataclasses.dataclass(frozen=True)
class AutoConfig:
    """The selected hyperparameters. The field names are keys of `plan.json` and of `Run.settings`.

    A default applies to a stored file without that key, so it must not change.

    Attributes:
        width: See `NetworkSpec`.
        shrink: The factor by which the images are downscaled to the working resolution.
        batch_size: Of the training steps.
        peak_learning_rate: Muon's learning rate at the first step.
        expected_epochs: The number of epochs that the budget is estimated to allow.
        label_smoothing: The fraction of each target that is replaced by the class priors.
        is_smooth: See `NetworkSpec`.
        aligns_crop: True in every new config.
        downscales_once: Whether the images are downscaled before training. Otherwise every step pools them, after the
            augmentation.
        expands_features: See `NetworkSpec`.
        mines_hard_examples: Whether `HardExamples` samples the images.
        checks_resized_crops: Whether random resized crops replace the plain ones, if they are label-preserving.
    """

    width: int
    shrink: int
    batch_size: int
    peak_learning_rate: float
    expected_epochs: float
    label_smoothing: float = 0.2
    is_smooth: bool = True
    aligns_crop: bool = False
    downscales_once: bool = False
    expands_features: bool = False
    mines_hard_examples: bool = True
    checks_resized_crops: bool = False

    @property
    def uses_strong_augmentation(self) -> bool:
        return self.expected_epochs >= MIN_EPOCHS_FOR_STRONG_AUGMENTATION

    @property
    def starts_with_crops(self) -> bool:
        """Otherwise training starts on whole images, from which a class in the border is learned much sooner."""
        return self.expected_epochs < MIN_EPOCHS_TO_DELAY_CROPS

    def create_network_spec(self, image_shape: tuple[int, ...], output_count: int) -> NetworkSpec:
        spec = _create_spec(image_shape, output_count, self.width, self.shrink, self.downscales_once)
        return spec._replace(
            is_smooth=self.is_smooth, aligns_crop=self.aligns_crop, expands_features=self.expands_features
        )

    def create_crop(self, spec: NetworkSpec) -> RandomCrop:
        """Return the training crop. With strong augmentation, its padding allows larger shifts."""
        padding = [side // 12 for side in spec.image_shape[:2]] if self.uses_strong_augmentation else 0
        return RandomCrop(spec.crop_size, padding)


class HyperparameterOverrides(NamedTuple):
    """A tuning trial's changes to an `AutoConfig`. They are relative, so they transfer from a short run to a long one.

    Attributes:
        rate_factor: Multiplies the learning rate.
        smoothing_factor: Multiplies the label smoothing.
        augmentation: The strength of additional augmentation, from 0 to 1.
    """

    rate_factor: float = 1.0
    smoothing_factor: float = 1.0
    augmentation: float = 0.0

    def override_config(self, config: AutoConfig) -> AutoConfig:
        return dataclasses.replace(
            config,
            peak_learning_rate=config.peak_learning_rate * self.rate_factor,
            label_smoothing=config.label_smoothing * self.smoothing_factor,
        )

    def create_transforms(self) -> list[Transform]:
        """Return the transforms that precede the recipe's own. Flips and color are left to `AugmentationGate`."""
        if not (strength := self.augmentation):
            return []
        return [
            RandomAffine(degrees=15 * strength, translate=0.15 * strength, scale=0.15 * strength),
            RandomErasing(scale=(0.02, 0.2), p=0.5 * strength),
        ]


class _Candidate(NamedTuple):
    """A network, and the factor by which the images are downscaled, either before it or inside it."""

    spec: NetworkSpec
    shrink: int

    @property
    def mean_side(self) -> float:
        return math.sqrt(math.prod(self.spec.resolution))


def save_config(config: AutoConfig, directory: Path) -> None:
    """Store `config`, which may depend on a timing, so that a resumed run gets the same network."""
    with atomic_write.stage_files(directory, [CONFIG_FILE_NAME]) as staging_directory:
        (staging_directory / CONFIG_FILE_NAME).write_text(json.dumps(dataclasses.asdict(config)))


def load_config(directory: Path | None) -> AutoConfig | None:
    """Return the stored config, if there is one. Its format version is in `request.json`."""
    if directory is None or not (path := directory / CONFIG_FILE_NAME).exists():
        return None
    return AutoConfig(**json.loads(path.read_text()))


def configure_for_epochs(
    image_shape: tuple[int, ...],
    output_count: int,
    image_count: int,
    epochs: int,
    *,
    downscales_once: bool = True,
    keeps_resolution: bool = False,
) -> AutoConfig:
    """Return the config for a fixed number of epochs, which involves no timing.

    With `keeps_resolution`, the images are only downscaled to `MAX_SIDE`. Otherwise the resolution starts at
    `BASE_SIDE`, and grows with the images seen.
    """
    min_factor, max_factor = _compute_factor_range(image_shape, BASE_SIDE)
    factor_range = min_factor, min_factor if keeps_resolution else max_factor
    candidates = [
        candidate
        for candidate in _iter_candidates(image_shape, output_count, factor_range, downscales_once)
        if RESOLUTION_GROWTH_WIDTH <= candidate.spec.width <= MAX_WIDTH_WITHOUT_BUDGET
    ]
    return _configure_largest_network(candidates, image_count, lambda _: image_count * epochs)


def configure_for_flops(
    image_shape: tuple[int, ...],
    output_count: int,
    image_count: int,
    flops: float,
    min_images_seen: int = 0,
    *,
    downscales_once: bool = True,
) -> AutoConfig:
    """Return the config of the largest network that `flops` can train. The smallest gets `min_images_seen` or more."""
    factor_range = _compute_factor_range(image_shape, MIN_SIDE)
    candidates = list(_iter_candidates(image_shape, output_count, factor_range, downscales_once))

    def estimate_images_seen(spec: NetworkSpec) -> float:
        batch_size = _select_batch_size(image_count, flops / spec.flops_per_image)
        images_seen = flops / spec.estimate_step_flops(batch_size) * batch_size
        return max(images_seen, min_images_seen) if spec == candidates[0].spec else images_seen

    return _configure_largest_network(candidates, image_count, estimate_images_seen)


def compute_min_images_seen(image_count: int, batch_size: int = 1) -> int:
    """Return the minimum training, in images, that makes a network worth adding to an ensemble."""
    return max(min(MIN_EPOCHS * image_count, MIN_IMAGES_SEEN), MIN_STEPS * batch_size)


def compute_default_epochs(image_count: int) -> int:
    return min(max(round(DEFAULT_IMAGES_SEEN / image_count), MIN_DEFAULT_EPOCHS), MAX_DEFAULT_EPOCHS)


def _create_spec(
    image_shape: tuple[int, ...], output_count: int, width: int, shrink: int, downscales_once: bool
) -> NetworkSpec:
    if downscales_once:
        return NetworkSpec(compute_downscaled_shape(image_shape, shrink), output_count, width, downscale_factor=1)
    return NetworkSpec(image_shape, output_count, width, downscale_factor=shrink)


def _compute_factor_range(image_shape: tuple[int, ...], min_side: int) -> tuple[int, int]:
    """Return the smallest downscale factor that reaches `MAX_SIDE`, and the largest that keeps `min_side`."""
    min_factor = min(math.ceil(math.sqrt(math.prod(image_shape[:2])) / MAX_SIDE), *image_shape[:2])
    return min_factor, max(min(image_shape[:2]) // min_side, min_factor)


def _iter_candidates(
    image_shape: tuple[int, ...], output_count: int, factor_range: tuple[int, int], downscales_once: bool
) -> Iterator[_Candidate]:
    """Yield networks of increasing cost: first wider, and then at each width up to the resolution that it allows."""
    (min_factor, first_factor), mean_side = factor_range, math.sqrt(math.prod(image_shape[:2]))
    for width in WIDTHS:
        last_factor = first_factor
        if width >= RESOLUTION_GROWTH_WIDTH:
            last_factor = min(max(math.ceil(mean_side / (MAX_SIDE_PER_FILTER * width)), min_factor), first_factor)
        for factor in range(first_factor, last_factor - 1, -1):
            spec = _create_spec(image_shape, output_count, width, factor, downscales_once)
            expands_features = spec.feature_count < MIN_FEATURES_PER_CLASS * output_count
            yield _Candidate(spec._replace(expands_features=expands_features), factor)
        first_factor = last_factor


def _configure_largest_network(
    candidates: list[_Candidate], image_count: int, estimate_images_seen: Callable[[NetworkSpec], float]
) -> AutoConfig:
    def compute_required_images(candidate: _Candidate) -> float:
        """A wider network needs more steps. A small data set saturates it sooner, but less so at higher resolution."""
        epochs, relative_width = 10 if candidate.shrink == candidates[0].shrink else 20, candidate.spec.width / 64
        required_images = min(100_000 * relative_width**2.5, epochs * image_count * relative_width)
        return float(required_images * max(candidate.mean_side / BASE_SIDE, 1))

    affordable = [item for item in candidates if estimate_images_seen(item.spec) >= compute_required_images(item)]
    spec, shrink = affordable[-1] if affordable else candidates[0]
    images_seen = estimate_images_seen(spec)
    batch_size, epochs = _select_batch_size(image_count, images_seen), round(images_seen / image_count, 1)
    learning_rate = 0.13 * math.sqrt(batch_size / 256) * max(images_seen / batch_size / 400, 1) ** -0.4
    is_long_run = epochs >= MIN_EPOCHS_FOR_RESIZED_CROPS
    return AutoConfig(
        width=spec.width,
        shrink=shrink,
        batch_size=batch_size,
        peak_learning_rate=round(learning_rate, 4),
        expected_epochs=epochs,
        label_smoothing=SHORT_RUN_LABEL_SMOOTHING if spec.expands_features and not is_long_run else LABEL_SMOOTHING,
        aligns_crop=True,
        downscales_once=spec.downscale_factor < shrink,
        expands_features=spec.expands_features,
        mines_hard_examples=not spec.expands_features,
        checks_resized_crops=is_long_run and min(spec.resolution) >= MIN_SIDE_FOR_RESIZED_CROPS,
    )


def _select_batch_size(image_count: int, images_seen: float) -> int:
    """Large batches use the processor better, but a short run needs enough steps."""
    target = min(max(math.sqrt(images_seen) * 0.7, 16), 384, max(image_count / 4, 2))
    return min(image_count, int(target) if target < 16 else 16 * round(target / 16))
