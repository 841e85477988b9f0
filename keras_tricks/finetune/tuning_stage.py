"""The second stage: tunes layers of the backbone, and compares the result with the linear probe."""

import dataclasses
import math
import time

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks._core.inference import create_predictor
from keras_tricks._training import fit, invariance_check
from keras_tricks._training.invariance_check import InvarianceResult
from keras_tricks.augment import Augment
from keras_tricks.callbacks import LearningRateSchedule
from keras_tricks.finetune import default_policy, frozen_layers, mixed_precision, trainer, tuning_plan, unfreezing
from keras_tricks.finetune.probe_stage import ProbeStage
from keras_tricks.finetune.trainer import FineTuningConfig
from keras_tricks.finetune.tuning_plan import TuningPlan
from keras_tricks.tasks import Classification, Task

FORWARD_PASSES_PER_STEP = 3  # A training step costs about as much as this many predictions.
CPU_PASSES_PER_FULL_STEP = 10  # The same through all layers on a CPU, where predictions run in a faster runtime.
MIN_EPOCHS_FOR_ALL_LAYERS = 3  # If the deadline allows fewer, the strategy "auto" tunes only the top layers.
MIN_TUNING_STEPS = 10  # If the deadline allows fewer, the probe is returned.
MAX_FLIP_CHECK_TIME_FRACTION = 0.2  # Of the remaining time. With less time, tuning ends before an image repeats.
# These read only the logs and the optimizer. Any other callback may save or call the model, and gets the whole one.
CALLBACKS_WITHOUT_MODEL_ACCESS = (
    LearningRateSchedule,
    keras.callbacks.CSVLogger,
    keras.callbacks.EarlyStopping,
    keras.callbacks.History,
    keras.callbacks.TerminateOnNaN,
)


@dataclasses.dataclass(frozen=True, eq=False)
class TuningResult:
    """The result of `tune_layers`.

    Attributes:
        model: The tuned model on the top endpoint, or None if no epoch beat the best probe.
        reason: Sentences for `FineTuned.reason`.
        score: The model's validation score, or NaN without validation images.
        history: The logs of each epoch.
        policy: The augmentation that was applied.
        excluded_augmentations: The reason for each default augmentation that was not applied.
        resumed_seconds: The time spent on tuning before a resume.
        was_interrupted: Whether Ctrl-C ended training.
        uses_flips: Whether the default policy included horizontal flips.
    """

    model: keras.Model | None
    reason: str
    score: float
    history: dict[str, list[float]]
    policy: Augment | None = None
    excluded_augmentations: dict[str, str] = dataclasses.field(default_factory=dict)
    resumed_seconds: float = 0
    was_interrupted: bool = False
    uses_flips: bool = False


def has_time_to_tune(strategy: str, stage: ProbeStage, config: FineTuningConfig) -> bool:
    """A run that has started tuning is resumed even without time, since its best epoch is stored."""
    has_time = _has_time_to_train(strategy, MIN_TUNING_STEPS * config.batch_size, stage, config)
    return has_time or tuning_plan.has_plan(config.resume_directory)


def has_time_for_all_layers(stage: ProbeStage, config: FineTuningConfig) -> bool:
    """Whether "all" would get enough epochs to be preferred to "top"."""
    return _has_time_to_train("all", MIN_EPOCHS_FOR_ALL_LAYERS * len(stage.training), stage, config)


def tune_layers(strategy: str, stage: ProbeStage, task: Task, config: FineTuningConfig) -> TuningResult:
    """Train with the strategy "top" or "all", starting from the probe on the top features."""
    initial = stage.fit_probe(stage.top_candidate)
    model, nodes = stage.create_model(initial), stage.graph.find_ancestors(initial.endpoint.vector)
    plan = _create_or_load_plan(model, strategy, stage, task, config)
    head, is_image = model.layers[-1], default_policy.is_image_shape(plan.training.image_shape)
    head.set_weights(plan.head_weights)
    trainable_layers = unfreezing.unfreeze_layers(nodes, strategy)
    precision, precision_note = _select_precision(model, plan, config)
    config = dataclasses.replace(
        config,
        epochs=config.epochs or trainer.compute_default_epochs(len(plan.training), config.deadline),
        precision=precision,
        uses_flips=bool(plan.flip_result.is_invariant),
    )
    can_split = is_image and all(type(callback) in CALLBACKS_WITHOUT_MODEL_ACCESS for callback in config.callbacks)
    split = frozen_layers.split_model(model, stage.graph) if can_split else None
    cache, trained_model = split or (None, model)
    tracker = trainer.BestWeightsTracker(trained_model, plan.validation, task, config, plan.baseline, cache)
    summary = trainer.train_layers(
        trained_model,
        unfreezing.create_optimizer([*trainable_layers, unfreezing.LayerDepth(head, 1.0)], config.rate_factor),
        trainer.create_fit_data(plan.training, config, cache),
        task,
        config,
        tracker,
        reserved_seconds=stage.estimate_prediction_seconds(len(plan.validation or ())),
    )

    sentences = [_describe_outcome(strategy, stage, plan, tracker, len(trainable_layers)), precision_note]
    if flip_reason := plan.flip_result.reason:
        sentences.append(f"Horizontal flipping was left out: {flip_reason}.")
    policy = config.policy
    if policy is None and is_image:
        policy = default_policy.create_policy(plan.training.image_shape, 0.5 if config.uses_flips else 0)
    return TuningResult(
        # The same layers, without the optimizer.
        model=stage.graph.create_model(model.output, model.name) if tracker.best_epoch else None,
        reason=" ".join(filter(None, sentences)),
        score=tracker.best_result.score if plan.validation else math.nan,
        history=summary.history,
        policy=policy,
        excluded_augmentations={invariance_check.FLIP_NAME: flip_reason} if flip_reason else {},
        resumed_seconds=summary.resumed_seconds,
        was_interrupted=summary.was_interrupted,
        uses_flips=bool(config.uses_flips),
    )


def _has_time_to_train(strategy: str, image_count: int, stage: ProbeStage, config: FineTuningConfig) -> bool:
    validation_count = len(stage.validation) if stage.validation else len(stage.training) // 10
    is_slow = strategy == "all" and not backend.has_accelerator()
    pass_count = 2 * validation_count + image_count * (CPU_PASSES_PER_FULL_STEP if is_slow else FORWARD_PASSES_PER_STEP)
    return time.monotonic() + stage.estimate_prediction_seconds(pass_count) <= config.deadline


def _create_or_load_plan(
    model: keras.Model, strategy: str, stage: ProbeStage, task: Task, config: FineTuningConfig
) -> TuningPlan:
    plan = TuningPlan(stage.training, stage.validation, model.layers[-1].get_weights(), stage.fit_best_probe().result)
    directory = config.resume_directory
    if directory is not None and tuning_plan.has_plan(directory):
        return tuning_plan.load_plan(plan, model, strategy, directory)
    plan = plan._replace(flip_result=_check_flips(model, stage, task, config))
    if directory is not None:
        tuning_plan.save_plan(plan, model, strategy, directory)
    return plan


def _check_flips(model: keras.Model, stage: ProbeStage, task: Task, config: FineTuningConfig) -> InvarianceResult:
    """`model` is the probe. Without the default policy there is nothing to decide, and so no reason."""
    if config.policy is not None or not default_policy.is_image_shape(stage.training.image_shape):
        return InvarianceResult(None)
    if config.uses_flips is not None:
        reason = "" if config.uses_flips else "it was not shown to preserve the labels in every fold"
        return InvarianceResult(config.uses_flips, reason)
    if stage.validation is None or not isinstance(task, Classification):
        return InvarianceResult(None, "there are no validation images to test whether it preserves the labels")
    samples = invariance_check.select_samples(stage.validation, stage.training)
    check_seconds = stage.estimate_prediction_seconds(2 * sum(map(len, samples)))
    if check_seconds > MAX_FLIP_CHECK_TIME_FRACTION * (config.deadline - time.monotonic()):
        return InvarianceResult(None, "the time budget is too short to test whether it preserves the labels")
    return default_policy.check_flip_invariance(
        create_predictor(model), stage.training, stage.validation, task, config.batch_size
    )


def _select_precision(model: keras.Model, plan: TuningPlan, config: FineTuningConfig) -> tuple[str, str]:
    """Return a dtype policy, and a sentence if it is not the requested one."""
    precision = fit.select_precision() if config.precision == "auto" else config.precision
    images = plan.training.read_images(slice(2))
    images = images if config.policy is None else config.policy.on_host(images, training=False)
    if problem := mixed_precision.find_precision_problem(model, precision, np.asarray(images, model.input.dtype)):
        return "float32", f"The precision is float32, since under {precision} {problem}."
    return precision, ""


def _describe_outcome(
    strategy: str, stage: ProbeStage, plan: TuningPlan, tracker: trainer.BestWeightsTracker, layer_count: int
) -> str:
    action = "Tuned the top layers" if strategy == "top" else "Tuned all layers"
    if not tracker.best_epoch:
        layer_name = stage.fit_best_probe().endpoint.name
        return f"{action}, but no epoch beat the linear classifier on {layer_name}, which is returned."
    outcome = "is returned without a score, since there are no validation images."
    if plan.validation is not None:
        outcome = (
            f"scores {tracker.best_result.score:.4g} on {len(plan.validation):,} validation images, against "
            f"{plan.baseline.score:.4g} for a linear classifier. Both scores were used for selection."
        )
    return f"{action} ({layer_count} with weights): epoch {tracker.best_epoch} {outcome}"
