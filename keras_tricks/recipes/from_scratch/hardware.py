"""Detects the precision that the hardware supports, and measures its training speed."""

import time
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tricks._core import backend
from keras_tricks._training import fit
from keras_tricks.callbacks.base import Callback
from keras_tricks.data import Batches

# A training step's FLOPS, relative to those of one eager convolution.
CPU_EFFICIENCY_BY_BACKEND = {"tensorflow": 1.15, "torch": 0.7, "jax": 0.5}
ACCELERATOR_EFFICIENCY = 0.5
BENCHMARK_CHANNELS, BENCHMARK_REPEATS = 64, 12
MIN_TIMED_STEPS, MAX_WARMUP_STEPS = 2, 10  # The first step compiles, and is not timed.
MAX_TIMING_FRACTION = 0.01  # Of the time budget.
MAX_RECOMPILATION_FRACTION = 0.1  # Of the time budget.
MAX_SPEED_ERROR_FACTOR = 1.5  # Within this factor, the neighboring network width is about as good.


class HardwareProfile(NamedTuple):
    """The settings that depend on the hardware. The field names are keys of `Run.settings`.

    Attributes:
        precision: A Keras dtype policy.
        augments_in_step: Whether a user's policy runs inside the training step instead of on the host.
    """

    precision: str
    augments_in_step: bool

    @classmethod
    def detect(cls) -> HardwareProfile:
        """Use the hardware's features and no timing, so that a seeded run is reproducible."""
        return cls(fit.select_precision(), augments_in_step=backend.has_accelerator())

    def measure_flops(self) -> float:
        """Estimate the training FLOPs per second from the best time of one convolution."""
        dtype, has_accelerator = keras.DTypePolicy(self.precision).compute_dtype, backend.has_accelerator()
        shape = (2048 if has_accelerator else 128, 12, 12, BENCHMARK_CHANNELS)
        inputs = keras.ops.ones(shape, dtype)
        kernel = keras.ops.ones((3, 3, BENCHMARK_CHANNELS, BENCHMARK_CHANNELS), dtype)
        durations = []
        for _ in range(BENCHMARK_REPEATS):
            start_time = time.perf_counter()
            outputs = keras.ops.conv(inputs, kernel, 1, "same", "channels_last")
            backend.to_numpy(backend.upcast_to_float32(outputs[0, 0, 0]))  # Waits for an accelerator.
            durations.append(time.perf_counter() - start_time)
        efficiency = ACCELERATOR_EFFICIENCY if has_accelerator else CPU_EFFICIENCY_BY_BACKEND[backend.NAME]
        return float(efficiency * 2 * 9 * BENCHMARK_CHANNELS * np.prod(shape) / min(durations))


class StepTiming(NamedTuple):
    """The median time of a step, and the time of the whole warm-up, which includes compilation."""

    step_seconds: float
    total_seconds: float


def measure_step_time(model: keras.Model, batches: Batches, budget_seconds: float | None) -> StepTiming:
    """Compile the training step and time a few steps, or run only one if there is no budget.

    It calls `fit`, because `train_on_batch` is compiled separately.
    """
    start_time, timer = time.perf_counter(), _StepTimer(budget_seconds and budget_seconds * MAX_TIMING_FRACTION)
    model.fit(batches, callbacks=[timer], shuffle=False, verbose=0)
    durations = np.diff(timer.end_times if budget_seconds else [start_time, *timer.end_times])
    return StepTiming(float(np.median(durations)), time.perf_counter() - start_time)


def should_reconfigure(timing: StepTiming, speed_ratio: float, budget_seconds: float) -> bool:
    """Whether the measured speed over the estimated one is far from 1, and a second compilation is affordable."""
    is_inaccurate = max(speed_ratio, 1 / speed_ratio) > MAX_SPEED_ERROR_FACTOR
    return is_inaccurate and timing.total_seconds < MAX_RECOMPILATION_FRACTION * budget_seconds


class _StepTimer(Callback):
    def __init__(self, max_seconds: float | None) -> None:
        super().__init__()
        self._max_seconds = max_seconds
        self.end_times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for an accelerator, which runs asynchronously.
        self.end_times.append(time.perf_counter())
        elapsed_seconds = self.end_times[-1] - self.end_times[0]
        if self._max_seconds is None or (batch >= MIN_TIMED_STEPS and elapsed_seconds > self._max_seconds):
            self.stop_training()
