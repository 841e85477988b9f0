"""Fits each fold, the final refit and each ensemble member, and divides the time budget among them.

A *round* is one fold, or the final refit. Every round trains one model per ensemble member.
"""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_tricks._core import console, seeding
from keras_tricks.data import data_warning
from keras_tricks.data.dataset import ImageDataset, concatenate_selections
from keras_tricks.recipes.trainer import MAX_FOLD_COUNT, FitConfig, FitResult, Trainer, TrainingSetup

MAX_EVALUATION_FRACTION = 0.25  # Upper bound on the part of `seconds` that is reserved for evaluation.
# A model keeps this fraction of its initial allocation however long earlier models took. Exceeding the budget is
# better than returning an untrained model.
MIN_ALLOCATION_FRACTION = 0.5
MIN_SECONDS = 1e-3  # Replaces a remaining time of zero or less, which trainers reject.


class CrossValidationResult(NamedTuple):
    """The result of `fit_folds`.

    Attributes:
        members: The last round's models, which the run returns. Their heads have been adjusted for the task.
        training: The training set of `members`.
        first_fit: The first member of the first fold, whose curves are reported.
        validation: The validation sets of all folds, concatenated.
        predictions: For each member, its out-of-fold predictions for `validation`.
        fold_count: The number of folds behind `predictions`.
        is_refitted: Whether `members` come from the final refit.
        start_time: The `time.monotonic()` at which the run would have started, had it never been interrupted.
    """

    members: list[FitResult]
    training: ImageDataset
    first_fit: FitResult
    validation: ImageDataset
    predictions: list[np.ndarray]
    fold_count: int
    is_refitted: bool
    start_time: float


def compute_fold_time_fractions(setup: TrainingSetup) -> list[float]:
    """Return the fraction of the time budget for each fold, followed by the final refit's if there is one.

    With one fold or five, time is proportional to the number of training images, so all models get about the same
    epochs and the validation score is valid for the final model. Two to four folds mean that time limits a model
    (see `splitting.select_fold_count`), so the final model gets half of it.
    """
    weights = [float(len(training)) for training, _ in setup.folds]
    if setup.refit_dataset:
        weights.append(len(setup.refit_dataset) if len(setup.folds) in (1, MAX_FOLD_COUNT) else sum(weights))
    return [weight / sum(weights) for weight in weights]


class TimeBudgetAllocator:
    """Allocates to each model its fraction of the remaining time, so later models absorb earlier models' errors.

    Args:
        setup: The folds, from which `compute_fold_time_fractions` derives each round's fraction.
        trainer: Estimates the time for evaluation, and the minimum useful training time.
        seconds: The budget of the whole run, or None for no limit.
        start_time: The `time.monotonic()` from which `seconds` counts.
    """

    def __init__(self, setup: TrainingSetup, trainer: Trainer, seconds: float | None, start_time: float) -> None:
        self._setup, self._trainer, self._seconds = setup, trainer, seconds
        self._round_fractions = compute_fold_time_fractions(setup)
        self._initial_training_seconds: float | None = None
        self._overrun_seconds: list[float] = []
        self.start_time = start_time

    def allocate_seconds(self, round_index: int, member_index: int, member_count: int) -> float | None:
        """Return the time budget of the model that is trained next."""
        if self._seconds is None:
            return None
        evaluation_seconds = member_count * self._estimate_evaluation_seconds(round_index)
        reserved_seconds = min(evaluation_seconds, MAX_EVALUATION_FRACTION * self._seconds)
        training_seconds = self.start_time + self._seconds - time.monotonic() - reserved_seconds
        if self._initial_training_seconds is None:
            self._initial_training_seconds = max(training_seconds, MIN_SECONDS)
        model_fraction = self._round_fractions[round_index] / member_count
        remaining_fraction = sum(self._round_fractions[round_index:]) - member_index * model_fraction
        return max(
            training_seconds * model_fraction / remaining_fraction,
            MIN_ALLOCATION_FRACTION * self._initial_training_seconds * model_fraction,
        )

    def record_overrun(self, seconds: float) -> None:
        """Record by how much a member of the first round exceeded its allocation."""
        self._overrun_seconds.append(max(seconds, 0))

    def limit_member_count(self, max_count: int, trained_count: int) -> int:
        """Return how many members, up to `max_count`, the budget can train in every round.

        Args:
            max_count: The upper bound.
            trained_count: The number of finished members in the first round.
        """
        if self._seconds is None or max_count <= max(trained_count, 1):
            return max_count
        # The first member's overrun includes one-time tracing, so it predicts nothing by itself.
        overrun_seconds = min(self._overrun_seconds) if len(self._overrun_seconds) > 1 else 0
        # Rounds get fixed fractions, so the round with the highest demand determines a member's total.
        member_seconds = max(
            (self._trainer.estimate_min_seconds(len(training)) + overrun_seconds) / fraction
            for (training, _), fraction in zip(_list_rounds(self._setup), self._round_fractions, strict=True)
        )
        remaining_seconds = self.start_time + self._seconds - time.monotonic()
        available_seconds = remaining_seconds + trained_count * self._round_fractions[0] * member_seconds
        affordable_count = int(available_seconds / (member_seconds + self._estimate_evaluation_seconds(0)))
        # A resumed run keeps the members that it has started.
        directory = self._setup.resume_directory
        started_count = len(list(directory.glob("round-1-member-*"))) if directory else 0
        return min(max_count, max(affordable_count, trained_count, started_count, 1))

    def _estimate_evaluation_seconds(self, round_index: int) -> float:
        """Return the time to evaluate one member in this round and all later ones, and on the test set."""
        datasets = [*(validation for _, validation in self._setup.folds[round_index:]), self._setup.test]
        return sum(self._trainer.estimate_evaluation_seconds(len(dataset)) for dataset in datasets if dataset)


def fit_folds(
    setup: TrainingSetup, trainer: Trainer, member_count: int, seconds: float | None, start_time: float
) -> CrossValidationResult:
    """Train `member_count` models in each round, or as many as `seconds` allows, and predict out of fold.

    After Ctrl-C the result holds the first round's models, marked as unfinished, since only they can be scored on
    images that they have not seen. A partly trained model is returned only if there is no other.
    """
    rounds = _list_rounds(setup)
    seeds = iter([setup.seed, *seeding.spawn_seeds(setup.seed, len(rounds) * member_count - 1)])
    allocator = TimeBudgetAllocator(setup, trainer, seconds, start_time)
    requested_count, member_count = member_count, allocator.limit_member_count(member_count, trained_count=0)
    first_members: list[FitResult] = []
    fold_predictions: list[list[np.ndarray]] = []
    for round_index, (training, validation) in enumerate(rounds):
        is_first_round = round_index == 0
        members = first_members if is_first_round else []
        while (member_index := len(members)) < member_count:
            _log_model_start(setup, round_index, member_index, member_count)
            checkpoint_name = f"round-{round_index + 1}-member-{member_index + 1}"
            config = FitConfig(
                seed=next(seeds),
                seconds=allocator.allocate_seconds(round_index, member_index, member_count),
                resume_directory=setup.resume_directory and setup.resume_directory / checkpoint_name,
                is_first_fold=is_first_round,
            )
            fit_start_time = time.monotonic()
            try:
                member = trainer.fit(training, validation, config)
            except KeyboardInterrupt:  # Raised outside the training steps, where a backbone spends most of its time.
                if not first_members:
                    raise
                return _create_unfinished_result(setup, first_members, allocator.start_time)
            allocator.start_time -= member.resumed_seconds
            setup.task.adjust_head(member.model, training.selected_targets)
            if not member.finished:
                return _create_unfinished_result(setup, first_members or [member], allocator.start_time)
            members.append(member)
            if is_first_round and member_index == 0 and requested_count > 1 and not member.history:
                member_count = requested_count = 1
                if setup.verbose:
                    console.log_info("A linear probe is deterministic, so only one ensemble member is trained.")
            elif is_first_round and config.seconds:
                allocator.record_overrun(time.monotonic() - fit_start_time - config.seconds)
                member_count = allocator.limit_member_count(member_count, trained_count=len(members))
        if is_first_round and member_count < requested_count:
            _warn_of_smaller_ensemble(setup, member_count, requested_count)
        if validation:
            fold_predictions.append([member.predict(validation) for member in members])
    return CrossValidationResult(
        members=members,
        training=rounds[-1][0],
        first_fit=first_members[0],
        validation=concatenate_selections([validation for _, validation in setup.folds]),
        predictions=[np.concatenate(by_fold) for by_fold in zip(*fold_predictions, strict=True)],
        fold_count=len(setup.folds),
        is_refitted=setup.refit_dataset is not None,
        start_time=allocator.start_time,
    )


def create_first_fold_result(
    setup: TrainingSetup, members: Sequence[FitResult], start_time: float
) -> CrossValidationResult:
    """Return the result for `members` of the first fold alone. Their heads must have been adjusted already."""
    return CrossValidationResult(
        members=list(members),
        training=setup.training,
        first_fit=members[0],
        validation=setup.validation,
        predictions=[member.predict(setup.validation) for member in members],
        fold_count=1,
        is_refitted=False,
        start_time=start_time,
    )


def _create_unfinished_result(
    setup: TrainingSetup, members: Sequence[FitResult], start_time: float
) -> CrossValidationResult:
    unfinished_members = [dataclasses.replace(member, finished=False) for member in members]
    return create_first_fold_result(setup, unfinished_members, start_time)


def _list_rounds(setup: TrainingSetup) -> list[tuple[ImageDataset, ImageDataset | None]]:
    """Return the training set and the validation set of each round. The final refit has no validation set."""
    return [*setup.folds, *([(setup.refit_dataset, None)] if setup.refit_dataset else [])]


def _log_model_start(setup: TrainingSetup, round_index: int, member_index: int, member_count: int) -> None:
    parts = []
    if round_index == len(setup.folds):
        parts.append("the final model, on all images")
    elif len(setup.folds) > 1:
        parts.append(f"fold {round_index + 1} of {len(setup.folds)}")
    if member_count > 1:
        parts.append(f"member {member_index + 1} of {member_count}")
    if setup.verbose and parts:
        console.log_info(", ".join(parts).capitalize())


def _warn_of_smaller_ensemble(setup: TrainingSetup, member_count: int, requested_count: int) -> None:
    message = (
        f"The time budget is enough to train {member_count} of the {requested_count} requested ensemble members. "
        "Increase --minutes (seconds=) for more."
    )
    setup.warnings.append(message)
    data_warning.issue_warning(message)
