"""`fine_tune`: validates its arguments, selects a strategy, and runs the probe stage and the tuning stage."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_tricks._core import atomic_write, console, seeding
from keras_tricks._core.fit.context import flatten_callbacks
from keras_tricks._core.validation import create_argument_error, validate_choice, validate_integer, validate_positive
from keras_tricks.augment import Augment
from keras_tricks.augment.policy import validate_policy
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.splitting import cluster_duplicates
from keras_tricks.finetune import trainer, tuning_plan, tuning_stage
from keras_tricks.finetune.frozen_backbone import FrozenBackbone
from keras_tricks.finetune.probe_stage import FittedProbe, ProbeCandidate, ProbeStage
from keras_tricks.finetune.scaling import SCALINGS
from keras_tricks.finetune.trainer import FineTuningConfig
from keras_tricks.metrics.scores import Scorer, get_scorer
from keras_tricks.tasks import Classification, Task
from keras_tricks.tasks.classification import infer_class_count

STRATEGIES = ("auto", "probe", "top", "all")
"""The values of `fine_tune`'s `strategy`."""

MIN_IMAGES_FOR_TUNING, MIN_IMAGES_PER_CLASS_FOR_TUNING = 1500, 50  # With fewer, tuning rarely beats a probe.
MIN_ACCURACY_FOR_SIMILARITY = 0.7  # Chance-adjusted balanced accuracy of the probe on the top features.


@dataclasses.dataclass
class FineTuned:
    """The result of `fine_tune`.

    Attributes:
        model: An uncompiled model that takes images like `x` and ends in a softmax `Dense`. It adds only built-in
            Keras layers to the backbone's.
        strategy: What produced the model: `"probe"`, `"top"` or `"all"`. It is `"probe"` if tuning gained nothing.
        reason: The evidence for the scaling, the strategy and the selected epoch.
        probe_score: The linear probe's score on the validation images, or its cross-validated score without any.
        score: The model's score on the same images, or NaN after tuning with `hold_out=False`. Both scores were used
            for selection, so they are biased upward.
        history: The logs of each tuning epoch. It is empty if no layer was tuned.
        images: The number of training images.
        layer: The name of the layer whose features the head reads.
        scaling: The input scaling that the model applies before the backbone.
        policy: The augmentation that tuning applied, or None.
        excluded_augmentations: The evidence against each default augmentation that was not applied.
        uses_flips: Whether the default augmentation included horizontal flips.
        resumed_seconds: The time spent on tuning before a resume.
        was_interrupted: Whether Ctrl-C ended tuning. Only the recipes handle it.

    Examples:
        >>> x = np.random.default_rng(0).integers(0, 100, (20, 4, 4, 1))
        >>> y = np.arange(20) % 2
        >>> x[y == 1] += 150
        >>> backbone = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(name="pixels")])
        >>> result = finetune.fine_tune(backbone, x, y, seed=0, verbose=False)
        >>> result.images, result.layer, result.scaling
        (20, 'pixels', 'none')
    """

    model: keras.Model
    strategy: str
    reason: str
    probe_score: float
    score: float
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict, repr=False)
    images: int = dataclasses.field(default=0, repr=False)
    layer: str = dataclasses.field(default="", repr=False)
    scaling: str = "none"
    policy: Augment | None = dataclasses.field(default=None, repr=False)
    excluded_augmentations: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    uses_flips: bool = dataclasses.field(default=False, repr=False)
    resumed_seconds: float = dataclasses.field(default=0, repr=False)
    was_interrupted: bool = dataclasses.field(default=False, repr=False)


def fine_tune(
    backbone: keras.Model,
    x: Any,
    y: Any,
    strategy: str = "auto",
    *,
    validation_data: tuple[Any, ...] | None = None,
    hold_out: bool = True,
    subset: Any = None,
    groups: Any = None,
    num_classes: int | None = None,
    scaling: str = "auto",
    metric: str | Scorer = "accuracy",
    augment: Augment | None = None,
    epochs: int | None = None,
    seconds: float | None = None,
    batch_size: int = 32,
    rate_factor: float = 1.0,
    callbacks: Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None = None,
    precision: str = "auto",
    resume_directory: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    verbose: bool = True,
) -> FineTuned:
    """Train a classifier on a copy of a pretrained backbone: a linear probe first, then optionally its layers.

    Tuning starts from the probe's weights, and the probe is returned unless an epoch beats it on the validation data.
    It uses Adam with a warm-up and linear decay. A layer's peak learning rate is
    `rate_factor * 0.01 * rms(weights) * 0.2 ** (1 - depth)`, rounded to a power of two, with `depth` from 0 at the
    input to 1 at the head. Batch normalization stays frozen. So do the layers that you froze, unless you froze all.

    Args:
        backbone: Any model with one input. Its classifier is removed, feature maps and tokens are averaged, and
            several outputs are concatenated. Of a dict of outputs, `"pooled_output"` is preferred.
        x: The images. A memory map is not copied.
        y: A class index or a one-hot vector for each image.
        strategy: `"probe"` fits logistic regression to features that are computed once. `"top"` then trains the last
            quarter of the layers, and `"all"` every layer. `"auto"` selects by the size of the data set and by the
            accuracy of probes on the last three stages.
        validation_data: `(x_val, y_val)` or `(x_val, y_val, indices)`. By default, tuning holds out a tenth of each
            class, and a probe is cross-validated and then fitted to all images.
        hold_out: If False, tuning without `validation_data` trains on every image and keeps its last epoch without
            validation. Use it for a final run with a strategy that is already validated.
        subset: The indices of the images to train on. Defaults to all.
        groups: One value for each image of `x`, such as its patient. No split divides a group or near-duplicates.
        num_classes: The number of outputs. By default it is inferred from the labels.
        scaling: The input that the backbone expects: `"0..255"`, `"0..1"`, `"-1..1"`, `"imagenet"` or `"caffe"`, or
            `"none"` for unchanged images. `"auto"` compares them with probes on up to 320 images of the ten largest
            classes, unless the backbone scales its own input.
        metric: Selects between the probe and the epochs, and does not change the loss: `"accuracy"`,
            `"balanced_accuracy"`, `"log_likelihood"`, or a function of labels and probabilities to maximize.
        augment: The policy for tuning. Defaults to shifts of up to 1/14 of each side, and horizontal flips if the
            probe's predictions on flipped validation images show that they preserve the labels.
        epochs: The number of tuning epochs. Defaults to 5 to 12, more for fewer images, or up to 50 with `seconds`.
        seconds: A time budget for the whole call. If it does not cover the features of all images, fewer images are
            used. Copying the backbone, and a probe on a few images for each scaling, run even if they exceed it.
        batch_size: For tuning.
        rate_factor: Multiplies every learning rate.
        callbacks: For tuning. A `LearningRateSchedule` replaces the default one. A callback that may access the model
            disables the cache of the frozen layers' output.
        precision: The dtype policy during tuning: `"float32"`, `"mixed_float16"` or `"mixed_bfloat16"`. `"auto"` is
            mixed on a GPU, and on a CPU with bfloat16 instructions. The returned model has the backbone's own policy.
        resume_directory: Where the state of tuning is stored after each epoch. The same call then resumes from it.
        seed: Makes a run without `seconds` reproducible. It is set as Keras's global seed. With `resume_directory` it
            defaults to 0, so that each call draws the same validation images.
        verbose: Whether to show progress and the reasons for each selection.

    Returns:
        A `FineTuned` with the model, its scores and the strategy that produced it.

    Raises:
        ValueError: If an argument is invalid, or the images are already scaled for a backbone that scales its input.
        OtherRunError: If `resume_directory` holds a run with another backbone, strategy, learning rate or data.

    Examples:
        >>> x = np.random.default_rng(0).integers(0, 100, (20, 4, 4, 1))
        >>> y = np.arange(20) % 2
        >>> x[y == 1] += 150
        >>> backbone = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten()])
        >>> result = finetune.fine_tune(backbone, x, y, seed=0, verbose=False)
        >>> result.strategy, result.score, result.model.output_shape
        ('probe', 1.0, (None, 2))

    References:
        Kumar et al. 2022, "Fine-Tuning can Distort Pretrained Features and Underperform Out-of-Distribution",
        arXiv:2202.10054.
    """
    deadline = time.monotonic() + (math.inf if seconds is None else validate_positive("seconds", seconds))
    if not isinstance(backbone, keras.Model):
        raise create_argument_error("backbone", "a Keras model, such as `finetune.load_backbone` returns", backbone)
    if resume_directory is not None:
        if not isinstance(resume_directory, (str, os.PathLike)):
            raise create_argument_error("resume_directory", "a path", resume_directory)
        atomic_write.ensure_writable_directory(Path(resume_directory))
        seed = 0 if seed is None else seed
    config = FineTuningConfig(
        strategy=validate_choice("strategy", strategy, STRATEGIES),
        scaling=validate_choice("scaling", scaling, ("auto", "none", *SCALINGS)),
        rate_factor=validate_positive("rate_factor", rate_factor),
        scorer=get_scorer(metric),
        hold_out=hold_out,
        policy=None if augment is None else validate_policy("augment", augment),
        epochs=None if epochs is None else validate_integer("epochs", epochs),
        batch_size=validate_integer("batch_size", batch_size),
        precision=validate_choice("precision", precision, trainer.PRECISIONS),
        resume_directory=None if resume_directory is None else Path(resume_directory),
        deadline=deadline,
        callbacks=flatten_callbacks(callbacks),
        seed=seeding.resolve_seed(seed),
        sets_global_seed=seed is not None,
        verbose=bool(verbose),
    )
    training, class_count = create_labeled_dataset(x, y, subset, groups)
    raise_if_single_class(training)
    validation = None
    if validation_data is not None:
        validation, validation_class_count = _create_validation_dataset(validation_data, training.image_shape)
        class_count = max(class_count, validation_class_count)
    if num_classes is not None:
        class_count = validate_integer("num_classes", num_classes, minimum=class_count)
    task = Classification.from_class_count(class_count)
    if config.policy is not None:
        trainer.create_fit_data(training, config)  # Raises now for a policy that `Batches` does not support.
    frozen_backbone = FrozenBackbone(backbone, training, task, config)
    return complete_stages(
        ProbeStage(frozen_backbone, assign_clusters(training, task), validation, task, config), task, config
    )


def complete_stages(stage: ProbeStage, task: Task, config: FineTuningConfig) -> FineTuned:
    """Select the strategy if it is "auto", and return the probe of `stage` or the result of tuning."""
    if config.sets_global_seed:  # For the backbone's dropout.
        keras.utils.set_random_seed(config.seed % 2**32)
    training = stage.training
    strategy, reasons = config.strategy, list(stage.notes)
    if strategy == "auto":
        class_count = len(np.unique(task.get_strata(training.selected_targets)))
        strategy, reason = select_strategy(stage.top_candidate, stage.best_candidate, len(training), class_count)
        reasons.append(reason)
        if strategy == "all" and not tuning_stage.has_time_for_all_layers(stage, config):
            strategy = "top"
            reasons.append("The time budget is too short to tune all layers.")
        strategy = tuning_plan.read_strategy(config.resume_directory) or strategy  # Timing may differ after a resume.
    if config.verbose and reasons:
        console.log_info(" ".join(reasons))
    result = _run_strategy(strategy, stage, task, config)
    if config.verbose:
        console.log_info(result.reason)
    return dataclasses.replace(result, reason=" ".join([*reasons, result.reason]), scaling=stage.scaling)


def select_strategy(top: ProbeCandidate, best: ProbeCandidate, image_count: int, class_count: int) -> tuple[str, str]:
    """Return a strategy and the reason, from the size of the data set and its similarity to the pretraining data.

    The data is similar if the last features, which are the most specialized, separate its classes well, and no
    intermediate features separate them better.
    """
    is_large = image_count >= max(MIN_IMAGES_FOR_TUNING, MIN_IMAGES_PER_CLASS_FOR_TUNING * class_count)
    size = f"{image_count:,} images of {class_count} classes are a {'large' if is_large else 'small'} data set"
    accuracy = top.probe.adjusted_accuracy
    if math.isnan(accuracy):
        return "probe", f"{size}, with too few different images to cross-validate the backbone's features."
    is_similar = accuracy >= MIN_ACCURACY_FOR_SIMILARITY and best is top
    evidence = f"the top features have a cross-validated, chance-adjusted accuracy of {max(accuracy, 0):.0%}"
    if best is not top:
        evidence += f", and those of {best.endpoint.name} a higher likelihood"
    reason = f"{size}, {'similar to' if is_similar else 'different from'} the pretraining data: {evidence}."
    if not is_large:
        return "probe", reason
    return "top" if is_similar else "all", reason


def create_labeled_dataset(x: Any, y: Any, subset: Any = None, groups: Any = None) -> tuple[ImageDataset, int]:
    """Return a data set whose targets are class indices, and the number of classes that its labels imply."""
    dataset = ImageDataset.from_arrays(x, y, subset, groups=groups)
    class_count = infer_class_count(dataset.targets)
    targets = Classification.from_class_count(class_count).encode_targets(dataset.targets)
    return dataclasses.replace(dataset, targets=targets), class_count


def raise_if_single_class(dataset: ImageDataset) -> None:
    if len(classes := np.unique(dataset.selected_targets)) < 2:
        raise ValueError(f"A classifier needs images of two or more classes. Received: only class {classes[0]}")


def assign_clusters(dataset: ImageDataset, task: Task) -> ImageDataset:
    """Return `dataset` with the clusters of its near-duplicates, limited so that they do not link all groups."""
    clusters = cluster_duplicates(dataset.images, task.get_strata(dataset.targets), dataset.indices, dataset.groups)
    return dataclasses.replace(dataset, clusters=clusters)


def _create_validation_dataset(validation_data: Any, image_shape: tuple[int, ...]) -> tuple[ImageDataset, int]:
    if not isinstance(validation_data, (tuple, list)) or len(validation_data) not in (2, 3):
        raise ValueError(f"`validation_data` must be (x_val, y_val). Received: a {type(validation_data).__name__}")
    validation, class_count = create_labeled_dataset(*validation_data)
    if validation.image_shape != image_shape:
        raise ValueError(f"Validation images must have the shape {image_shape}. Received: {validation.images.shape}")
    return validation, class_count


def _run_strategy(strategy: str, stage: ProbeStage, task: Task, config: FineTuningConfig) -> FineTuned:
    if strategy == "probe":
        skip_reason = "A linear probe has no epochs. " if config.epochs else ""
    elif not tuning_stage.has_time_to_tune(strategy, stage, config):
        skip_reason = "No time was left to tune layers. "
    else:
        if config.hold_out:
            stage.split_off_validation()
        if stage.validation is not None or not config.hold_out:
            stage.copy_backbone()
            return _create_tuned_result(strategy, stage, tuning_stage.tune_layers(strategy, stage, task, config))
        skip_reason = "Tuning needs validation images, but no class has two different images. "
    fitted = stage.fit_best_probe()
    reason = f"{skip_reason}Fitted a linear classifier to the features of {fitted.endpoint.name}."
    return _create_probe_result(stage, fitted, reason, history={})


def _create_tuned_result(strategy: str, stage: ProbeStage, tuned: tuning_stage.TuningResult) -> FineTuned:
    baseline = stage.fit_best_probe()
    if tuned.model is None:
        result = _create_probe_result(stage, baseline, tuned.reason, tuned.history)
    else:
        result = FineTuned(
            model=tuned.model,
            strategy=strategy,
            reason=tuned.reason,
            probe_score=baseline.result.score,
            score=tuned.score,
            history=tuned.history,
            images=len(stage.training),
            layer=stage.top_candidate.endpoint.name,
        )
    return dataclasses.replace(
        result,
        policy=tuned.policy,
        excluded_augmentations=tuned.excluded_augmentations,
        uses_flips=tuned.uses_flips,
        resumed_seconds=tuned.resumed_seconds,
        was_interrupted=tuned.was_interrupted,
    )


def _create_probe_result(
    stage: ProbeStage, fitted: FittedProbe, reason: str, history: dict[str, list[float]]
) -> FineTuned:
    model, score = stage.create_model(fitted), fitted.result.score
    return FineTuned(model, "probe", reason, score, score, history, fitted.image_count, fitted.endpoint.name)
