"""The resume state of an unfinished run: it is resumed only with the same arguments and data, and only if intact."""

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_tricks._core import atomic_write, fingerprint
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.images import preparation
from keras_tricks.recipes import relative_paths
from keras_tricks.recipes.from_scratch import auto_config
from keras_tricks.resume import OtherRunError, storage

# The version in `request.json` applies to the whole directory. Version 1 has no fingerprints, uses version 1 of the
# image preparation, and splits without grouping near-duplicates.
FORMAT_VERSION = 2
REQUEST_FILE = "request.json"


class DamagedStateError(ValueError):
    """A file of the resume state cannot be read."""


class Request(NamedTuple):
    """The contents of `request.json`.

    Attributes:
        arguments: The recipe's arguments, as JSON values.
        seed: The seed in use, which was drawn at random unless `arguments` has one.
        fingerprints: The fingerprint of each split.
        format_version: The `FORMAT_VERSION` of the release that started the run.
    """

    arguments: dict[str, Any]
    seed: int
    fingerprints: Mapping[str, fingerprint.Fingerprint]
    format_version: int = FORMAT_VERSION


def compute_fingerprints(splits: Mapping[str, ImageDataset]) -> dict[str, fingerprint.Fingerprint]:
    """Return a fingerprint of each split that does not depend on the location of its files."""
    paths = relative_paths.strip_common_directory({name: split.paths or () for name, split in splits.items()})
    fingerprints = {}
    for name, split in splits.items():
        # Groups determine the folds. Their names may be paths, so only the partition counts.
        group_indices = None if split.groups is None else np.unique(split.groups, return_inverse=True)[1]
        fingerprints[name] = fingerprint.compute_fingerprint(split.images, split.targets, paths=paths[name])
        fingerprints[name]["groups"] = fingerprint.compute_fingerprint(y=group_indices)["labels"]
    return fingerprints


def has_state(directory: Path) -> bool:
    return (directory / REQUEST_FILE).is_file()


def read_arguments(directory: Path) -> dict[str, Any]:
    """Return the arguments of the run in `directory`, or {} if it holds none that can be read."""
    with contextlib.suppress(OtherRunError, DamagedStateError):  # `read_matching_request` reports these.
        if has_state(directory):
            return _read_request(directory).arguments
    return {}


def read_preparation_version(directory: Path) -> int:
    """Return the version of the image preparation that the run in `directory` needs, or that a new run gets."""
    arguments, current_version = read_arguments(directory), preparation.PREPARATION_VERSION
    version = arguments.get("preparation_version", 1) if arguments else current_version
    return int(version) if version in range(1, current_version) else current_version


def read_matching_request(directory: Path, request: Request) -> Request | None:
    """Return the request that is stored in `directory`, or None if it holds no run.

    Raises:
        OtherRunError: If its arguments or data differ from those of `request`.
        DamagedStateError: If any file of the state cannot be read.
    """
    if not (directory / REQUEST_FILE).exists():
        if any(_iter_state_files(directory)):
            raise DamagedStateError(f"The resume state is damaged: {directory / REQUEST_FILE} is missing.")
        return None
    stored = _read_request(directory)
    for name, value in request.arguments.items():
        if name != "preparation_version" and (stored_value := stored.arguments.get(name, value)) != value:
            raise OtherRunError(f"{directory} holds a run with {name}={stored_value!r}, and this one has {value!r}.")
    if stored.fingerprints and set(stored.fingerprints) != set(request.fingerprints):
        difference: str | None = f"its splits were {list(stored.fingerprints)}, not {list(request.fingerprints)}"
    else:
        with _convert_read_errors(directory, directory / REQUEST_FILE):
            difference = fingerprint.find_difference(stored.fingerprints, request.fingerprints)
    if difference:
        raise OtherRunError(f"{directory} holds a run on other data: {difference}.")
    for path, validate in _iter_state_files(directory):
        with _convert_read_errors(directory, path):
            validate(path)
    return stored


def write_request(directory: Path, request: Request) -> None:
    contents = {"format_version": request.format_version, "request": request.arguments, "seed": request.seed}
    with atomic_write.stage_files(directory, [REQUEST_FILE]) as staging:
        text = json.dumps(contents | {"fingerprints": request.fingerprints})
        (staging / REQUEST_FILE).write_text(text, encoding="utf-8")


def _read_request(directory: Path) -> Request:
    with _convert_read_errors(directory, directory / REQUEST_FILE):
        stored = json.loads((directory / REQUEST_FILE).read_bytes())
        if (version := stored.get("format_version", 1)) in range(1, FORMAT_VERSION + 1):
            arguments = dict(stored["request"])
            if "backbone" in arguments:  # Version 1 stored absolute paths.
                arguments["backbone"] = relative_paths.shorten_model_path(arguments["backbone"])
            return Request(arguments, int(stored["seed"]), dict(stored["fingerprints"] if version > 1 else {}), version)
    raise OtherRunError(f"{directory} has the format version {version}. Upgrade keras-tricks to resume it.")


@contextlib.contextmanager
def _convert_read_errors(directory: Path, path: Path) -> Iterator[None]:
    """Convert the errors of reading `path`, which depend on where it is damaged, into `DamagedStateError`."""
    try:
        yield
    except PermissionError, MemoryError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise DamagedStateError(
            f"{path} is damaged ({type(cause).__name__}: {cause}), so the run cannot be resumed. "
            f"Delete {directory} to restart it."
        ) from error


def _iter_state_files(directory: Path) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Yield each file that resuming reads, with the function that validates it."""
    validators = {
        "plan.json": _validate_network_config,
        f"round-*/{storage.STATE_FILENAME}": _validate_checkpoint,
        f"round-*/plan/{storage.STATE_FILENAME}": _validate_checkpoint,
        "terms.json": _validate_trial_config,
        "search/oracle.json": _validate_oracle,
        "search/tuner*.json": _validate_json_object,
        "search/trial_*/trial.json": _validate_trial,
        "search/trial_*/model.keras": _validate_archive,
    }
    for pattern, validate in validators.items():
        for path in sorted(directory.glob(pattern)):
            yield path, validate


def _validate_json_object(path: Path, *required_keys: str) -> None:
    contents = json.loads(path.read_bytes())
    if not isinstance(contents, dict):
        raise TypeError(f"expected a JSON object, received {type(contents).__name__}")
    if missing_keys := [key for key in required_keys if key not in contents]:
        raise KeyError(missing_keys[0])


def _validate_network_config(path: Path) -> None:
    config = auto_config.load_config(path.parent)
    assert config is not None
    for field in dataclasses.fields(config):
        if field.type in (int, float) and not isinstance(value := getattr(config, field.name), (int, field.type)):
            raise TypeError(f"{field.name}={value!r}")


def _validate_checkpoint(path: Path) -> None:
    storage.read_state(path.parent)


def _validate_trial_config(path: Path) -> None:
    _validate_json_object(path, "terms")


def _validate_oracle(path: Path) -> None:
    _validate_json_object(path, "hyperparameters", "ongoing_trials", "start_order", "end_order")
    for trial_id in json.loads(path.read_bytes())["start_order"]:
        (path.parent / f"trial_{trial_id}" / "trial.json").stat()


def _validate_trial(path: Path) -> None:
    _validate_json_object(path, "trial_id", "hyperparameters", "metrics", "score", "status")


def _validate_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if (name := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"bad checksum for {name}")
