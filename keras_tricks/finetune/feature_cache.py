"""Stores the features of each image in memory and on disk, so that a backbone computes them only once."""

import contextlib
import json
import math
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import xxhash

from keras_tricks._core import backend, console
from keras_tricks._core.model.clone import collect_custom_objects
from keras_tricks.augment import Augment
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.images import cache_directory
from keras_tricks.finetune.features import FeatureExtractor

FORMAT_VERSION = 1  # Part of each entry's identity.
DATABASE_FILE = "features.sqlite"
BLOCK_SIZE = 256  # Images between two writes, which is the most that a killed run loses.
# Keys of a model's config that do not affect its outputs, and those whose values refer to layers by name.
IGNORED_KEYS = ("name", "shared_object_id", "trainable")
REFERENCE_KEYS = ("keras_history", "input_layers", "output_layers")


class FeatureCache:
    """Finds features by the pixels of their image, so folds, splits and later runs share them.

    Args:
        model: A flat functional model whose outputs are vectors. Its weights must not change.
        policy: Its evaluation transforms are applied first.
        uses_disk: Whether to also use the user's cache directory. Only memory is used if that is not writable, or if
            the model has the user's own layers or functions, whose code may change.
        verbose: Whether to show a progress bar.

    Attributes:
        extractor: Computes the features that are not cached.
    """

    def __init__(self, model: keras.Model, policy: Augment | None, uses_disk: bool, verbose: bool) -> None:
        self.extractor = FeatureExtractor(model, policy)
        self._policy, self._verbose = policy, verbose
        self._widths = [output.shape[-1] for output in model.outputs]
        self._row_by_key: dict[bytes, np.ndarray] = {}
        # Holding each array of images keeps its ID unique.
        self._keys_by_array_id: dict[int, tuple[np.ndarray, dict[int, bytes]]] = {}
        self._entry: Path | None = None
        if uses_disk and all(
            item.__module__.startswith("keras_hub.") for item in collect_custom_objects(model).values()
        ):
            # An accelerator multiplies with less precision.
            identity = (
                "features",
                FORMAT_VERSION,
                keras.version(),
                compute_model_digest(model),
                backend.has_accelerator(),
            )
            self._entry = cache_directory.get_entry_directory(identity)

    def get_features(
        self, dataset: ImageDataset, deadline: float = math.inf, min_image_count: int = 0
    ) -> tuple[ImageDataset, list[np.ndarray]]:
        """Return the images whose features are cached or computed before `deadline`, and a matrix for each output.

        Features are computed in the order of `dataset`, and for its first `min_image_count` images in any case.
        """
        keys = self._get_keys(dataset)
        self._read_rows(set(keys) - self._row_by_key.keys())
        missing = np.flatnonzero([key not in self._row_by_key for key in keys])
        with console.show_progress_bar("Computing features", len(missing), self._verbose) as advance_bar:
            for start in range(0, len(missing), BLOCK_SIZE):
                positions = missing[start : start + BLOCK_SIZE]
                required_count = int(np.sum(positions < min_image_count))
                if not required_count and time.monotonic() >= deadline:
                    break
                block = dataset.select_positions(positions)
                matrices = self.extractor.extract_features(block, deadline, required_count, on_progress=advance_bar)
                rows = np.hstack(matrices) if matrices else ()
                self._write_rows({keys[position]: row for position, row in zip(positions, rows, strict=False)})
        is_available = np.array([key in self._row_by_key for key in keys], bool)
        available_rows = [self._row_by_key[key] for key in keys if key in self._row_by_key]
        matrix = np.array(available_rows, "float32").reshape(-1, sum(self._widths))
        return dataset.select_positions(is_available), np.split(matrix, np.cumsum(self._widths[:-1], dtype=int), axis=1)

    def _get_keys(self, dataset: ImageDataset) -> list[bytes]:
        _, key_by_index = self._keys_by_array_id.setdefault(id(dataset.images), (dataset.images, {}))
        for index in set(dataset.indices.tolist()) - key_by_index.keys():
            images = dataset.images[index : index + 1]
            images = images if self._policy is None else self._policy.on_host(images, training=False)
            hasher = xxhash.xxh3_128(f"{images.dtype} {images.shape}".encode())
            hasher.update(np.ascontiguousarray(images).data)
            key_by_index[index] = hasher.digest()
        return [key_by_index[index] for index in dataset.indices.tolist()]

    def _read_rows(self, keys: set[bytes]) -> None:
        if not keys or self._entry is None:
            return
        with contextlib.suppress(OSError, sqlite3.Error), _open_database(self._entry) as database:
            for key in keys:
                for checksum, values in database.execute("SELECT checksum, features FROM rows WHERE key = ?", [key]):
                    if isinstance(values, bytes) and checksum == xxhash.xxh3_64_digest(key + values):
                        self._row_by_key[key] = np.frombuffer(values, "<f4")

    def _write_rows(self, row_by_key: dict[bytes, np.ndarray]) -> None:
        self._row_by_key |= row_by_key
        if self._entry is None:
            return
        values_by_key = {key: row.astype("<f4").tobytes() for key, row in row_by_key.items()}
        records = [(key, xxhash.xxh3_64_digest(key + values), values) for key, values in values_by_key.items()]
        with contextlib.suppress(OSError, sqlite3.Error), _open_database(self._entry) as database:
            cache_directory.evict_entries(self._entry, sum(map(len, values_by_key.values())))
            database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", records)


def compute_model_digest(model: keras.Model) -> str:
    """Return a digest of the graph and the weights. It ignores layer names, which Keras numbers by process."""
    config = keras.saving.serialize_keras_object(model)["config"]
    index_by_name = {layer["name"]: index for index, layer in enumerate(config["layers"])}

    def replace_names(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: replace_names(item, name) for name, item in value.items() if name not in IGNORED_KEYS}
        if isinstance(value, (list, tuple)):
            return [replace_names(item, key) for item in value]
        return index_by_name.get(value, value) if key in REFERENCE_KEYS and isinstance(value, str) else value

    hasher = xxhash.xxh3_128(json.dumps(replace_names(config), default=repr).encode())
    for weight in model.weights:
        hasher.update(np.ascontiguousarray(backend.to_numpy(weight.value)).view("uint8").data)
    return hasher.hexdigest()


@contextlib.contextmanager
def _open_database(entry: Path) -> Iterator[sqlite3.Connection]:
    """Yield a transaction. A database that is damaged, or by itself exceeds the cache limit, is deleted."""
    entry.mkdir(mode=0o700, parents=True, exist_ok=True)  # Features reveal what the images show.
    cache_directory.update_access_time(entry)
    path = entry / DATABASE_FILE
    if path.exists() and path.stat().st_size > cache_directory.get_limit_bytes():
        path.unlink()
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, checksum BLOB, features BLOB)")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            path.unlink()
        raise
