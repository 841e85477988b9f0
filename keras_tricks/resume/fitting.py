"""`model.fit` with a checkpoint of the complete training state after each epoch."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_tricks._core import (
    console,
    fingerprint,
)
from keras_tricks._core.fit.context import flatten_callbacks
from keras_tricks._core.fit.learning_rates import raise_if_extra_optimizers
from keras_tricks._core.model.hooks import get_all_layers
from keras_tricks._core.model.preprocessing import preprocess_inputs
from keras_tricks._core.model.state import assign_variables, ensure_built
from keras_tricks._core.seeding import get_random_state, set_random_state
from keras_tricks._core.validation import create_argument_error
from keras_tricks.callbacks.hard_example_mining import bind_batches
from keras_tricks.data import Batches, hub_tasks
from keras_tricks.resume import datasets, identity, storage, training_state


def fit(
    directory: str | os.PathLike[str],
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    constant_weights: Sequence[keras.Variable] = (),
    **fit_arguments: Any,
) -> keras.callbacks.History:
    """Call `model.fit`, and resume from the last complete epoch if the same call was interrupted before.

    | Restored | Details |
    |---|---|
    | Model | Weights, optimizer, `Normalization` statistics and the layers' seeds |
    | Random state | Python's, NumPy's and PyTorch's. Not Keras's global generator, so give layers a `SeedGenerator` |
    | Data order | Of arrays, `Batches` (including `set_augment`), and the batches of a `PyDataset` without workers |
    | Callbacks | This package's, and any with `get_state()` and `set_state(state)` |
    | Keras callbacks | `EarlyStopping`, `ReduceLROnPlateau`, `ModelCheckpoint`, `SwapEMAWeights`, `CSVLogger` |

    A finished run does not train again, and leaves the model as it did the first time. More `epochs` extend it,
    unless a callback stopped it.

    Training and validation data are compared with the stored run, without iterating over them. For arrays, `Batches`
    and a `TensorDataset`, that covers every label, weight and index, and every input up to rounding errors. Above 16
    million input values, only a central strip of each image is compared.

    Args:
        directory: The directory of `state.npz`. Each run needs its own.
        model: A compiled model. It must not have optimizers other than that of `compile`.
        x: As for `model.fit`.
        y: As for `model.fit`.
        constant_weights: Weights that are neither stored nor restored, such as those of a frozen backbone. Training
            must not change them, and each call must pass the same ones with the same values.
        **fit_arguments: As for `model.fit`.

    Returns:
        The history of the whole run, including the epochs before the interruption.

    Raises:
        OtherRunError: `directory` is in use, or holds a run with another model, optimizer, initial learning rate,
            loss, data or `class_weight`.
        OSError: The state cannot be written. The previous state is kept, so the disk needs room for two.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((2, 1)), np.ones(2)
        >>> resume.fit("run", model, x, y, epochs=1, verbose=0).epoch
        [0]
        >>> resume.fit("run", model, x, y, epochs=2, verbose=0).epoch  # Trains only the second epoch.
        [0, 1]
    """
    if not isinstance(directory, (str, os.PathLike)):
        raise create_argument_error("directory", "a path. It comes before the model", directory)
    if not isinstance(model, keras.Model) or not model.compiled:
        raise create_argument_error("model", "a compiled Keras model", model)
    raise_if_extra_optimizers(model, "resume.fit")
    callbacks = _prepare_callbacks(fit_arguments.get("callbacks"))
    bind_batches(callbacks, x)
    fit_arguments |= {"x": x, "y": y}
    dataset = datasets.wrap_dataset(model, fit_arguments)
    _build_variables(model, fit_arguments["x"])
    hub_tasks.enable_py_datasets()
    with storage.lock_directory(Path(directory)):
        checkpointer = _StateCheckpointer(
            Path(directory), model, callbacks, x, dataset, constant_weights, fit_arguments
        )
        fit_arguments |= {"callbacks": [*callbacks, checkpointer], "initial_epoch": checkpointer.initial_epoch}
        history = model.fit(**fit_arguments)
    if dataset is not None and isinstance(x, Batches):
        x.epoch = dataset.get_next_pass(checkpointer.next_epoch)  # A later run on `x` must get new random draws.
    return history


def _prepare_callbacks(callbacks_argument: Any) -> list[keras.callbacks.Callback]:
    """Return a flat list that includes a `History`, so that its state is stored too."""
    callbacks = flatten_callbacks(callbacks_argument)
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks):
        raise ValueError("resume.fit replaces BackupAndRestore. Remove it from `callbacks`.")
    has_history = any(isinstance(callback, keras.callbacks.History) for callback in callbacks)
    return callbacks if has_history else [*callbacks, keras.callbacks.History()]


def _build_variables(model: keras.Model, data: Any) -> None:
    """Build the model and its optimizer. On TensorFlow, `fit` would do so in its first step: too late to restore."""
    with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else contextlib.nullcontext():
        if not model.built:
            if isinstance(data, Iterator):
                raise ValueError("`model` must be built, since a generator cannot be read twice. Add a keras.Input.")
            inputs = keras.utils.unpack_x_y_sample_weight(next(iter(data)))[0]
            inputs = keras.tree.map_structure(np.asarray, inputs)
            ensure_built(model, preprocess_inputs(model, inputs))
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)


def _restore_normalization(
    model: keras.Model, variables: list[keras.Variable], stored_values: list[np.ndarray]
) -> None:
    """Update `Normalization` layers, which copy their variables into constants that compiled steps embed."""
    values_by_id = {id(variable): value for variable, value in zip(variables, stored_values, strict=True)}
    for layer in get_all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            values = [values_by_id[id(variable)] for variable in layer.weights if id(variable) in values_by_id]
            if not all(map(np.array_equal, values, layer.get_weights())):
                assign_variables(layer.weights, values)
                layer.finalize_state()
                model.train_function = model.test_function = model.predict_function = None


class _StateCheckpointer(keras.callbacks.Callback):
    """The last callback: it restores after the others have reset themselves, and saves after they have run."""

    def __init__(
        self,
        directory: Path,
        model: keras.Model,
        callbacks: list[keras.callbacks.Callback],
        x: Any,
        dataset: datasets.ResumableDataset | None,
        constant_weights: Sequence[keras.Variable],
        fit_arguments: dict[str, Any],
    ) -> None:
        super().__init__()
        self._directory, self._dataset = directory, dataset
        self._constant_ids = set(map(id, constant_weights))
        self._callbacks_by_key = training_state.assign_state_keys(callbacks)
        self._ema_swapping = training_state.EmaSwapping(callbacks)
        validation_data = fit_arguments.get("validation_data")
        self._validation_batches = validation_data if isinstance(validation_data, Batches) else None
        splits = {"training": x, "validation": validation_data}
        self._augmentations = {
            name: training_state.AugmentationState(data) for name, data in splits.items() if isinstance(data, Batches)
        }
        if dataset is not None and dataset.source is None and dataset.arrays:
            splits["training"] = dataset.arrays
        # Keras rejects `fit(class_weight=...)` for batches that have weights, so there is at most one of them.
        class_weight = fit_arguments.get("class_weight") or (x.class_weight if isinstance(x, Batches) else None)
        self._identity: dict[str, Any] = {
            "model": identity.describe_model(model),
            "data": [],
            "fingerprints": identity.compute_fingerprints(**splits),
            "class_weight": identity.describe_class_weight(class_weight),
        }
        self._has_finished_an_epoch = False
        self.initial_epoch = self.next_epoch = fit_arguments.get("initial_epoch", 0)
        self._stored_state = state = storage.read_state(directory)
        if state:
            self._raise_if_other_run(state["identity"])
            fingerprints = self._identity["fingerprints"] | state["identity"].get("fingerprints", {})
            self._identity |= state["identity"] | {"fingerprints": fingerprints}
            _restore_normalization(model, self._list_stored_variables(model), state["model"])
            self._has_finished_an_epoch = state.get("has_finished_an_epoch", state["next_epoch"] > self.initial_epoch)
            self.next_epoch = state["next_epoch"]
            self.initial_epoch = max(self.next_epoch, fit_arguments.get("epochs", 1) if state["stopped"] else 0)

    def on_train_begin(self, logs: Any = None) -> None:
        self._ema_swapping.defer_finalization()
        state, self._stored_state = self._stored_state, None
        if not state:
            self._save_state()
            return
        self._restore_state(state)
        if self.params["verbose"] and self.next_epoch:
            status = "resumes after" if self.initial_epoch < self.params["epochs"] else "has already finished, after"
            console.log_info(f"The run in {self._directory} {status} epoch {self.next_epoch}.")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._dataset:
            self._dataset.epoch = epoch

    def on_test_begin(self, logs: Any = None) -> None:
        if self._validation_batches:
            self._validation_batches.epoch = self.next_epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.next_epoch, self._has_finished_an_epoch = epoch + 1, True
        self._save_state()
        if self.next_epoch == self.params["epochs"]:
            self._ema_swapping.finalize(self.next_epoch)

    def _list_stored_variables(self, model: keras.Model) -> list[keras.Variable]:
        return [variable for variable in model.variables if id(variable) not in self._constant_ids]

    def _save_state(self) -> None:
        model = self.model
        state = {
            "identity": self._identity,
            "next_epoch": self.next_epoch,
            "has_finished_an_epoch": self._has_finished_an_epoch,
            "augmentation": {name: augmentation.get_state() for name, augmentation in self._augmentations.items()},
            "stopped": bool(model.stop_training),
            "model": [variable.value for variable in self._list_stored_variables(model)],
            "optimizer": [variable.value for variable in model.optimizer.variables],
            "random": get_random_state(),
            "order": self._dataset and [self._dataset.seed, self._dataset.first_pass],
            "validation_seed": self._validation_batches and self._validation_batches.seed,
            "callbacks": {
                key: training_state.get_callback_state(callback) for key, callback in self._callbacks_by_key.items()
            },
        }
        storage.write_state(self._directory, state)

    def _restore_state(self, state: dict[str, Any]) -> None:
        self._ema_swapping.set_swapped(self._has_finished_an_epoch)
        assign_variables(self._list_stored_variables(self.model), state["model"])
        assign_variables(self.model.optimizer.variables, state["optimizer"])
        set_random_state(state["random"])
        if self._dataset and state["order"]:
            self._dataset.seed, self._dataset.first_pass = state["order"]
        if self._validation_batches and state["validation_seed"] is not None:
            self._validation_batches.seed = state["validation_seed"]
        for name, augmentation in self._augmentations.items():
            augmentation.set_state(state.get("augmentation", {}).get(name))
        if self._has_finished_an_epoch and self.next_epoch >= self.params["epochs"]:
            self._ema_swapping.finalize(self.next_epoch)
        for key, callback in self._callbacks_by_key.items():
            if key in state["callbacks"]:
                training_state.set_callback_state(callback, state["callbacks"][key])

    def _raise_if_other_run(self, stored: dict[str, Any]) -> None:
        current = self._identity
        if "fingerprints" in stored:
            data_difference = fingerprint.find_difference(stored["fingerprints"], current["fingerprints"])
        else:
            summaries = identity.summarize_arrays(self._dataset and self._dataset.arrays)
            data_difference = identity.find_summary_difference(stored["data"], summaries)
        # A state of the first release has no class weights to compare.
        old_weights, new_weights = (
            dict(stored.get("class_weight", current["class_weight"])),
            dict(current["class_weight"]),
        )
        weight_difference = f"it was {old_weights or None}, and is now {new_weights or None}"
        differences = {
            "a different model": identity.find_model_difference(stored["model"], current["model"]),
            "different data": data_difference and f"{data_difference}. If the data is split at random, seed the split",
            "a different `class_weight`": old_weights != new_weights and weight_difference,
        }
        for subject, difference in differences.items():
            if difference:
                raise storage.OtherRunError(
                    f"{self._directory} holds a run with {subject}: {difference}. "
                    "Choose another `directory`, or delete this one to start again."
                )
