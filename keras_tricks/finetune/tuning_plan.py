"""What the tuning stage decides before its first step. It is stored, since a time budget makes it depend on timing."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash

from keras_tricks._core import backend, fingerprint
from keras_tricks._training.invariance_check import InvarianceResult
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.finetune.trainer import ValidationResult
from keras_tricks.resume import OtherRunError, storage

PLAN_DIRECTORY = "plan"  # Inside the resume directory.


class TuningPlan(NamedTuple):
    """The starting point of tuning.

    Attributes:
        training: The images to train on.
        validation: The images that select the epoch, if any.
        head_weights: The initial weights of the head.
        baseline: The result of the best probe on `validation`.
        flip_result: Whether the default policy includes horizontal flips, and the reason if it does not.
    """

    training: ImageDataset
    validation: ImageDataset | None
    head_weights: list[np.ndarray]
    baseline: ValidationResult
    flip_result: InvarianceResult = InvarianceResult(None)


def has_plan(resume_directory: Path | None) -> bool:
    return resume_directory is not None and (resume_directory / PLAN_DIRECTORY / storage.STATE_FILENAME).exists()


def read_strategy(resume_directory: Path | None) -> str | None:
    """Return the strategy of the stored plan, if there is one."""
    state = None if resume_directory is None else storage.read_state(resume_directory / PLAN_DIRECTORY)
    return None if state is None else str(state["strategy"])


def save_plan(plan: TuningPlan, model: keras.Model, strategy: str, resume_directory: Path) -> None:
    """Store `plan`, with what identifies the run. `model` must still have the backbone's original weights."""
    state = {
        "strategy": strategy,
        "backbone": _hash_backbone(model),
        "fingerprints": _compute_fingerprints(plan),
        "training": plan.training.indices,
        "validation": None if plan.validation is None else plan.validation.indices,
        "head": plan.head_weights,
        "baseline": plan.baseline,
        "flip": plan.flip_result,
    }
    with storage.lock_directory(resume_directory):
        (resume_directory / PLAN_DIRECTORY).mkdir(exist_ok=True)
        storage.write_state(resume_directory / PLAN_DIRECTORY, state)


def load_plan(current: TuningPlan, model: keras.Model, strategy: str, resume_directory: Path) -> TuningPlan:
    """Return the stored plan, on the arrays of `current`.

    Raises:
        OtherRunError: If it has another strategy, another backbone or other data.
    """
    state = storage.read_state(resume_directory / PLAN_DIRECTORY)
    assert state is not None
    if difference := _find_difference(state, current, model, strategy):
        raise OtherRunError(
            f"{resume_directory} holds a run with {difference}. "
            "Choose another `resume_directory`, or delete this one to start again."
        )
    return TuningPlan(
        training=current.training.with_indices(state["training"]),
        validation=current.validation and dataclasses.replace(current.validation, indices=state["validation"]),
        head_weights=state["head"],
        baseline=ValidationResult(*state["baseline"]),
        flip_result=InvarianceResult(*state["flip"]),
    )


def _find_difference(state: dict[str, Any], current: TuningPlan, model: keras.Model, strategy: str) -> str | None:
    if state["strategy"] != strategy:
        return f"strategy={state['strategy']!r}, and this one has {strategy!r}"
    if state["backbone"] != _hash_backbone(model):
        return "a different backbone: its weights differ"
    if (state["validation"] is None) != (current.validation is None):
        return "different data: only one of the two has validation images"
    if difference := fingerprint.find_difference(state["fingerprints"], _compute_fingerprints(current)):
        return f"different data: {difference}"
    if np.array_equal(state["training"], current.training.indices):
        return None
    # A holdout set is drawn from the images whose features the time budget covered, so it may differ between calls.
    if current.validation is not None and current.validation.images is current.training.images:
        stored_indices = np.union1d(state["training"], state["validation"])
        if np.array_equal(stored_indices, np.union1d(current.training.indices, current.validation.indices)):
            return None
    return "different data: the selected training images differ"


def _compute_fingerprints(plan: TuningPlan) -> dict[str, fingerprint.Fingerprint]:
    splits = {"training": plan.training, "validation": plan.validation}
    return {
        name: fingerprint.compute_fingerprint(split.images, split.targets) for name, split in splits.items() if split
    }


def _hash_backbone(model: keras.Model) -> str:
    digest = xxhash.xxh3_128()
    for layer in model.layers[:-1]:
        for weight in layer.weights:
            digest.update(backend.to_numpy(weight.value).tobytes())
    return digest.hexdigest()
