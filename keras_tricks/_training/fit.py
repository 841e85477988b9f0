"""The one path to `model.compile` and `model.fit`, for fine-tuning and for training from scratch.

It has two steps, because the recipe compiles once and then fits every fold and ensemble member.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_tricks import resume
from keras_tricks._core import backend, console
from keras_tricks._training.callbacks import InterruptHandler, ProgressLogger
from keras_tricks._training.single_stream import convert_to_single_stream
from keras_tricks.augment import Augment, AugmentedModel
from keras_tricks.callbacks import LearningRateSchedule, TimeBudget
from keras_tricks.tasks import Task

MIN_BUDGET_SECONDS = 1e-3  # `TimeBudget` needs a positive budget. With this one, it takes a single step.


class FitSummary(NamedTuple):
    """The result of `fit_model`.

    Attributes:
        history: The logs of each epoch, including those before a resume.
        resumed_seconds: The time spent before a resume.
        was_interrupted: Whether Ctrl-C ended training.
    """

    history: dict[str, list[float]]
    resumed_seconds: float
    was_interrupted: bool


def select_precision() -> str:
    """Return the fastest dtype policy for training. It is not timed, so that a seeded run is reproducible."""
    if backend.has_accelerator():
        return "mixed_float16"
    return "mixed_bfloat16" if backend.has_fast_cpu_bfloat16() else "float32"


def compile_model(
    network: keras.Model,
    task: Task,
    optimizer: keras.Optimizer,
    *,
    loss: Any = None,
    extra_metrics: Sequence[keras.metrics.Metric] = (),
    precision: str = "float32",
    in_step_policy: Augment | None = None,
) -> keras.Model:
    """Compile `network` for `task`, and return the model to pass to `fit_model`.

    Args:
        network: A model that ends in the task's head.
        task: Provides the metrics and the default loss.
        optimizer: The optimizer, without loss scaling.
        loss: Replaces the task's loss.
        extra_metrics: They follow the task's metrics.
        precision: The dtype policy of the network's layers. `"mixed_float16"` adds loss scaling.
        in_step_policy: Augmentation to run inside the training step. The result then wraps `network`.
    """
    model = network if in_step_policy is None else AugmentedModel(network, in_step_policy)
    if precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, loss or task.create_loss(), metrics=[*task.create_metrics(), *extra_metrics])
    return model


def fit_model(
    model: keras.Model,
    data: Mapping[str, Any],
    *,
    epochs: int,
    schedule: LearningRateSchedule,
    seconds: float | None = None,
    validation_callback: keras.callbacks.Callback | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    resume_directory: Path | None = None,
    constant_weights: Sequence[keras.Variable] = (),
    handles_interrupt: bool = False,
    start_time: float | None = None,
    verbose: bool = False,
    logs_epochs: bool = True,
) -> FitSummary:
    """Fit a result of `compile_model`.

    Args:
        model: The compiled model.
        data: The data arguments of `model.fit`.
        epochs: The maximum number of epochs.
        schedule: It precedes `callbacks`, unless it is one of them.
        seconds: A time budget, which `schedule` then follows.
        validation_callback: Adds validation results to the logs. It precedes all other callbacks.
        callbacks: They follow the time budget, and so can see whether an epoch is the last.
        resume_directory: Where to store the state after each epoch, and to resume from.
        constant_weights: Weights that the stored state omits.
        handles_interrupt: Whether Ctrl-C makes this function return before the next step.
        start_time: The `time.monotonic()` from which elapsed time is counted. Defaults to now.
        verbose: Whether to show a progress bar.
        logs_epochs: Whether `verbose` also prints the epochs' logs.
    """
    start_time = time.monotonic() if start_time is None else start_time
    interrupt_handler, history = InterruptHandler(), keras.callbacks.History()
    leading_callbacks = [
        interrupt_handler if handles_interrupt else None,
        validation_callback,
        None if seconds is None else TimeBudget(max(seconds, MIN_BUDGET_SECONDS)),
        None if schedule in callbacks else schedule,
    ]
    with (
        console.show_progress_bar("Training", 1, verbose) as advance_bar,
        interrupt_handler.defer_interrupts() if handles_interrupt else contextlib.nullcontext(),
    ):
        logger = ProgressLogger(schedule, advance_bar, start_time, verbose and logs_epochs)
        all_callbacks = [*filter(None, leading_callbacks), *callbacks, logger, history]
        fit_arguments = {**data, "epochs": epochs, "callbacks": all_callbacks, "verbose": 0}
        if resume_directory is None:
            model.fit(**convert_to_single_stream(fit_arguments))
        else:
            resume.fit(resume_directory, model, constant_weights=constant_weights, **fit_arguments)
    return FitSummary(dict(history.history), logger.resumed_seconds, interrupt_handler.was_interrupted)
