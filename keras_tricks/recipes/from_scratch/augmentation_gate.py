"""Checks during training which augmentations are label-preserving, and enables only those."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_tricks._core.backend import Tensor
from keras_tricks._training.invariance_check import (
    FLIP_NAME,
    NEAR_CHANCE_REASON,
    TRAINING_SAMPLE_SIZE,
    VALIDATION_SAMPLE_SIZE,
    InvarianceResult,
    PairedPredictions,
    check_crop_invariance,
    check_invariance,
    check_zoom_invariance,
    remove_class_priors,
    select_samples,
)
from keras_tricks._training.prediction import ForwardFunction, predict_dataset
from keras_tricks.augment import (
    Augment,
    CenterCrop,
    ColorJitter,
    Cutout,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from keras_tricks.augment.transforms.base import Transform
from keras_tricks.callbacks import LearningRateSchedule
from keras_tricks.callbacks.base import Callback
from keras_tricks.data import Batches
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.recipes.from_scratch.model import NetworkSpec
from keras_tricks.tasks import Classification

# These strings are keys of `Run.left_out` and of stored resume states.
CROP, CUTOUT, FLIP, COLOR_JITTER = "cropping", "cutout", FLIP_NAME, "colour jitter"
RESIZED_CROP = "resized cropping"
MIN_CROP_AREA, MAX_ASPECT_DISTORTION = 0.4, 4 / 3  # Of a resized crop, relative to the image.
MEAN_CROP_SIDE = (1 + math.sqrt(MIN_CROP_AREA)) / 2  # Approximately, relative to the image's side.
FIRST_CHECK_PROGRESS, FIRST_CHECK_STEP = 0.15, 100  # The first check follows whichever comes first.
MAX_PROGRESS_WITHOUT_CROPS = 0.3  # After this fraction of a run, two confused classes no longer delay the crops.
MAX_PROGRESS_FOR_CROP_CHECK = 0.75  # After this fraction of a run, the model could not adapt to another view.
UNDECIDED = InvarianceResult(None)

type InvarianceResults = dict[str, InvarianceResult]


@dataclasses.dataclass(frozen=True)
class PolicyBuilder:
    """Builds the host's augmentation policies from the invariance results so far.

    Args:
        spec: Of the network.
        crop: Brings an image to the network's input size. The alternative is to resize the whole image.
        starts_with_crops: Whether crops are used while their result is undecided.
        first_transforms: They precede the crop, and are not checked.
        value_range: Of the images.
    """

    spec: NetworkSpec
    crop: RandomCrop
    starts_with_crops: bool
    first_transforms: Sequence[Transform] = ()
    value_range: tuple[float, float] = (0, 255)

    def uses_crops(self, results: InvarianceResults) -> bool:
        is_invariant = results[CROP].is_invariant if CROP in results else True
        return self.starts_with_crops if is_invariant is None else is_invariant

    def get_exclusion_reasons(self, results: InvarianceResults) -> dict[str, str]:
        """Return the reason for each augmentation that was checked and is not in use."""
        reasons = {name: result.reason for name, result in results.items() if not result.is_invariant and result.reason}
        return {name: reason for name, reason in reasons.items() if name != CROP or not self.uses_crops(results)}

    def create_transform(self, name: str) -> Transform:
        """Return `CUTOUT`, `COLOR_JITTER`, `FLIP` or the smallest `RESIZED_CROP`, applied to every image."""
        if name == RESIZED_CROP:
            return self._create_resized_crop(max_area=MIN_CROP_AREA)
        if name == CUTOUT:
            return Cutout([math.ceil(side / 4) for side in self.spec.image_shape[:2]])
        return RandomFlip(p=1) if name == FLIP else ColorJitter(0.15, 0.15, saturation=0.2, hue=0.02)

    def list_transforms(self, results: InvarianceResults) -> list[Transform]:
        """Return the training transforms, except the flip."""
        crop = self._create_resized_crop(max_area=1) if is_enabled(results, RESIZED_CROP) else self.crop
        view = crop if self.uses_crops(results) else Resize(self.spec.crop_size)
        # A resumed long run from before cutout was checked has a result for color alone, and keeps its cutout.
        has_cutout = is_enabled(results, CUTOUT) or (COLOR_JITTER in results and CUTOUT not in results)
        names = [CUTOUT] * has_cutout + [COLOR_JITTER] * is_enabled(results, COLOR_JITTER)
        return [*self.first_transforms, view, *map(self.create_transform, names)]

    def create_training_policies(self, results: InvarianceResults) -> list[Augment]:
        """Return the policies that `Batches` alternates between, one for each epoch.

        Epochs that favor each orientation in turn show both sooner, even of images that are sampled twice.
        """
        flips = [[RandomFlip(p=0.75)], [RandomFlip(p=0.25)]] if is_enabled(results, FLIP) else [[]]
        return [
            Augment([*self.list_transforms(results), *flip], self.value_range, data_format="channels_last")
            for flip in flips
        ]

    def compute_view_source_size(self, results: InvarianceResults) -> tuple[int, ...]:
        """Return the size to which evaluation resizes an image, before it crops the network's input from it.

        After resized crops, the model expects their mean magnification, and the blur of their interpolation.
        """
        if not self.uses_crops(results):
            return self.spec.crop_size
        if is_enabled(results, RESIZED_CROP):
            return tuple(round(side / MEAN_CROP_SIDE) for side in self.spec.crop_size)
        return self.spec.image_shape[:2]

    def create_evaluation_view(self, results: InvarianceResults) -> list[Transform]:
        return [Resize(self.compute_view_source_size(results)), CenterCrop(self.spec.crop_size)]

    def _create_resized_crop(self, max_area: float) -> RandomResizedCrop:
        height, width = self.spec.crop_size
        ratios = width / height / MAX_ASPECT_DISTORTION, width / height * MAX_ASPECT_DISTORTION
        return RandomResizedCrop((height, width), (MIN_CROP_AREA, max_area), ratios)


def is_enabled(results: InvarianceResults, name: str) -> bool:
    return name in results and bool(results[name].is_invariant)


def count_check_predictions(results: InvarianceResults, validation: ImageDataset | None) -> int:
    """Return the number of forward passes, in images, of the next check."""
    undecided_count = sum(result.is_invariant is None for result in results.values())
    if not undecided_count or validation is None:
        return 0
    return (1 + undecided_count) * (min(len(validation), VALIDATION_SAMPLE_SIZE) + TRAINING_SAMPLE_SIZE)


class AugmentationGate(Callback):
    """Checks early in the run, and again each time its length has doubled, while a result is undecided.

    The delay costs little, because augmentation matters only once the model has seen each image. This callback must
    follow a `TimeBudget`, to detect the last epoch.

    Args:
        forward: The network's inference call.
        builder: Creates the policies.
        initial_results: For each augmentation that needs a check.
        task: Provides the classes.
        training: The training images.
        validation: The validation images. Without any, nothing is checked.
        training_batches: Their policy follows the results.
        validation_batches: Their view follows the result for crops.

    Attributes:
        results: Those with which this model trains and predicts.
        deferred_results: Those that came too late for this model to adapt. They apply to later models.
    """

    state_key = "Admission"  # Its name in stored resume states.

    def __init__(
        self,
        forward: ForwardFunction,
        builder: PolicyBuilder,
        initial_results: InvarianceResults,
        task: Classification,
        *,
        training: ImageDataset,
        validation: ImageDataset | None,
        training_batches: Batches,
        validation_batches: Batches | None,
    ) -> None:
        super().__init__()
        self._forward, self._builder, self._task = forward, builder, task
        self._training, self._validation = training, validation
        self._training_batches, self._validation_batches = training_batches, validation_batches
        self.results, self._next_check_epoch = dict(initial_results), 0
        self.deferred_results: InvarianceResults = {}
        self._update_policies()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        undecided = [name for name, result in self.results.items() if result.is_invariant is None]
        if not undecided or self._validation is None or not self._is_check_due(epoch + 1):
            return
        self._next_check_epoch = 2 * (epoch + 1)
        samples = select_samples(self._validation, self._training)
        if CROP in undecided:  # First, since it determines the view on which the others are checked.
            undecided.remove(CROP)
            self._check_crops(samples)
        if undecided:
            self._check_transforms(undecided, samples)
        self._update_policies()

    def get_state(self) -> dict[str, Any]:
        results = {name: list(result) for name, result in self.results.items()}
        deferred_results = {name: list(result) for name, result in self.deferred_results.items()}
        return {"next_look": self._next_check_epoch, "verdicts": results, "deferred": deferred_results}

    def set_state(self, state: dict[str, Any]) -> None:
        self._next_check_epoch = state["next_look"]
        self.results = {name: InvarianceResult(*fields) for name, fields in state["verdicts"].items()}
        self.deferred_results = {name: InvarianceResult(*fields) for name, fields in state.get("deferred", {}).items()}
        self._update_policies()

    def _check_crops(self, samples: list[ImageDataset]) -> None:
        """Compare the view that the model has trained on with the same view of images without their border."""
        if self._get_progress() > MAX_PROGRESS_FOR_CROP_CHECK:
            return
        spec, is_cropped = self._builder.spec, self._builder.uses_crops(self.results)
        resize = Augment([Resize(spec.crop_size)], data_format="channels_last")

        def predict_view(images: np.ndarray) -> Tensor:
            view = _crop_corners(images, spec.crop_size) if is_cropped else resize.on_host(images, training=False)
            return self._forward(view)

        def predict_without_border(images: np.ndarray) -> Tensor:
            return predict_view(_erase_border(images, spec.crop_margin))

        validation, training = (
            PairedPredictions(
                sample.selected_targets,
                self._predict_balanced(predict_view, sample),
                self._predict_balanced(predict_without_border, sample),
            )
            for sample in samples
        )
        result = check_crop_invariance(validation, training, self._task.class_names)
        is_overdue = not is_cropped and self._get_progress() >= MAX_PROGRESS_WITHOUT_CROPS
        if result.is_invariant is None and result.reason != NEAR_CHANCE_REASON and is_overdue:
            result = InvarianceResult(True)
        self.results[CROP] = result

    def _check_transforms(self, names: list[str], samples: list[ImageDataset]) -> None:
        view = self._builder.create_evaluation_view(self.results)
        originals = [self._predict_balanced(self._forward, sample, view) for sample in samples]
        for name in names:
            transforms = [*view, self._builder.create_transform(name)]
            validation, training = (
                PairedPredictions(
                    sample.selected_targets, original, self._predict_balanced(self._forward, sample, transforms)
                )
                for sample, original in zip(samples, originals, strict=True)
            )
            check = check_zoom_invariance if name == RESIZED_CROP else check_invariance
            is_too_late = name == RESIZED_CROP and self._get_progress() > MAX_PROGRESS_FOR_CROP_CHECK
            results = self.deferred_results if is_too_late else self.results
            results[name] = check(validation, training, self._task.class_names)

    def _get_progress(self) -> float:
        schedule = self.find_callback(LearningRateSchedule)
        assert schedule is not None
        return 1.0 if self._unsynced_model.stop_training else schedule.progress

    def _is_check_due(self, epoch_count: int) -> bool:
        step_count = epoch_count * len(self._training_batches)
        is_warmed_up = self._get_progress() >= FIRST_CHECK_PROGRESS or step_count >= FIRST_CHECK_STEP
        is_last_epoch = epoch_count == self.params["epochs"] or self._unsynced_model.stop_training
        return bool(is_last_epoch or (is_warmed_up and epoch_count >= self._next_check_epoch))

    def _predict_balanced(
        self, forward: ForwardFunction, sample: ImageDataset, transforms: Sequence[Transform] = ()
    ) -> np.ndarray:
        _ = self.model  # On JAX, this copies the weights back from the compiled step.
        policy = Augment(list(transforms), data_format="channels_last")
        counts = self._task.count_classes(self._training.selected_targets)
        return remove_class_priors(predict_dataset(forward, sample, policy), counts)

    def _update_policies(self) -> None:
        self._training_batches.set_augment(self._builder.create_training_policies(self.results))
        if self._validation_batches is not None:
            view = self._builder.create_evaluation_view(self.results)
            self._validation_batches.set_augment(Augment(view, data_format="channels_last"))


def _erase_border(images: np.ndarray, margin: tuple[int, ...]) -> np.ndarray:
    """Replace what a crop can omit, on all four sides, by a reflection of the interior."""
    (rows, columns), (height, width) = margin, images.shape[1:3]
    interior = images[:, rows : height - rows, columns : width - columns]
    return np.pad(interior, [(0, 0), (rows, rows), (columns, columns), (0, 0)], "symmetric")


def _crop_corners(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop each image to one of the four corners that the inference model averages, in rotation."""
    crops = np.empty((len(images), *size, images.shape[-1]), images.dtype)
    corners = [
        (rows, columns)
        for rows in (slice(size[0]), slice(-size[0], None))
        for columns in (slice(size[1]), slice(-size[1], None))
    ]
    for index, (rows, columns) in enumerate(corners):
        crops[index :: len(corners)] = images[index :: len(corners), rows, columns]
    return crops
