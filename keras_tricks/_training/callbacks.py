"""The callbacks that `fit_model` adds: progress output, and Ctrl-C handling."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from keras_tricks._core import console
from keras_tricks.callbacks import LearningRateSchedule
from keras_tricks.callbacks.base import Callback

MAX_LINE_COUNT = 40  # A run of more epochs prints only some of them.


class ProgressLogger(Callback):
    """Prints the epochs' logs and advances a progress bar. Keras's own bar cannot follow a time budget.

    Attributes:
        resumed_seconds: The time spent in the complete epochs before a resume.
    """

    state_key = "Display"  # Its name in stored resume states.

    def __init__(
        self, schedule: LearningRateSchedule, advance_bar: Callable[[float], None], start_time: float, verbose: bool
    ) -> None:
        super().__init__()
        self._schedule, self._advance_bar, self._start_time, self._verbose = schedule, advance_bar, start_time, verbose
        self._shown_progress, self._last_line_index, self._epoch_count = 0.0, -1, 0
        self.resumed_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self._start_time

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._advance_bar(self._schedule.progress - self._shown_progress)
        self._shown_progress = self._schedule.progress

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch_count = epoch + 1
        line_index = MAX_LINE_COUNT if self.model.stop_training else int(self._schedule.progress * MAX_LINE_COUNT)
        if self._verbose and (line_index > self._last_line_index or self._epoch_count == self.params["epochs"]):
            self._last_line_index = line_index
            console.log_info(f"epoch {self._epoch_count:3}  {self.elapsed_seconds:5.0f} s  {_format_logs(logs)}")

    def get_state(self) -> dict[str, Any]:
        return {"seconds": self.elapsed_seconds, "epochs": self._epoch_count}

    def set_state(self, state: dict[str, Any]) -> None:
        self.resumed_seconds, self._epoch_count = state["seconds"], state["epochs"]
        self._start_time = monotonic() - self.resumed_seconds
        if self._verbose and self._epoch_count:
            console.log_info(f"Resuming after epoch {self._epoch_count}.")


def _format_logs(logs: dict[str, float]) -> str:
    text = f"loss {logs['loss']:.3f}  accuracy {logs['accuracy']:6.1%}"
    if "val_score" in logs:
        return f"{text}  validation score {logs['val_score']:.4g}"
    return f"{text}  validation {logs['val_accuracy']:6.1%}" if "val_accuracy" in logs else text


class _AbortFit(BaseException):
    """Leaves `fit` before a step, without validation and without storing the incomplete epoch."""


class InterruptHandler(Callback):
    """Defers Ctrl-C until the next step begins, when the weights are consistent."""

    def __init__(self) -> None:
        super().__init__()
        self.was_interrupted = False

    @contextlib.contextmanager
    def defer_interrupts(self) -> Iterator[None]:
        """Make the first Ctrl-C end the block without an exception. A second one raises `KeyboardInterrupt`."""
        can_handle_signal = threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if can_handle_signal:
            signal.signal(signal.SIGINT, self._handle_signal)
        try:
            with contextlib.suppress(_AbortFit):
                yield
        finally:
            if can_handle_signal:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.was_interrupted:
            raise _AbortFit

    def _handle_signal(self, *_: Any) -> None:
        self.was_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
