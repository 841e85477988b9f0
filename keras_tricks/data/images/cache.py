"""Caches decoded images in a memory map, and decodes only the files that have changed.

An entry consists of an immutable file of raw pixels, and an index that names that file and has a key for each row.
An update writes a new pixel file and commits it by replacing the index, so readers need no lock.
The index contains a checksum of the pixels and of its other fields, which every reader verifies.
"""

import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
import xxhash

from keras_tricks._core import atomic_write
from keras_tricks.data.data_warning import issue_warning
from keras_tricks.data.images import cache_directory, memory_limits
from keras_tricks.data.images.decoding import CacheLookup, Decoder, decode_files
from keras_tricks.data.images.preparation import DecodedImage, Preparation

_FORMAT_VERSION = 2  # Part of each entry's identity. Increment it when the layout of an entry changes.
# The resolution of file timestamps: on most file systems, and on those that store whole seconds.
_FINE_TIMESTAMP_SECONDS, _COARSE_TIMESTAMP_SECONDS = 0.02, 2.0


class DecodedFiles(NamedTuple):
    images: np.ndarray
    """Read-only, with a row for each file that is not in `errors`."""
    errors: dict[str, str]
    warnings_by_file: dict[str, str]
    preparation: Preparation
    """Includes the white levels that were estimated."""


class _CacheContents(NamedTuple):
    pixel_file_name: str
    images: np.ndarray
    row_keys: list[str]
    unreadable_keys: set[str]
    warnings_by_key: dict[str, str]
    preparation: Preparation


def load_cached_images(decoder: Decoder, source: Path, listing_key: str) -> DecodedFiles:
    """Return the pixels of `decoder.files` as a memory map, or in memory if the cache cannot be written.

    Args:
        decoder: Decodes the files that are not cached.
        source: The directory or CSV file that lists the files.
        listing_key: Distinguishes several sets of files from one `source`.
    """
    files, preparation = decoder.files, decoder.preparation
    entry = cache_directory.get_entry_directory(
        (str(source.resolve()), listing_key, preparation, decoder.is_training_set, _FORMAT_VERSION, PIL.__version__)
    )
    keys = _compute_file_keys(files, os.path.join(source if source.is_dir() else source.parent, ""))
    cached = _read_entry(entry)
    if result := _get_result_if_current(cached, files, keys):
        cache_directory.update_access_time(entry)
        return result
    try:
        with cache_directory.create_writer_lock(entry):
            cached = _read_entry(entry, verified=cached)  # Another process may have updated it in the meantime.
            if result := _get_result_if_current(cached, files, keys):
                return result
            cache_directory.remove_stale_files(entry, [cached.pixel_file_name] if cached else [])
            cache_directory.evict_entries(entry, len(files) * math.prod(preparation.shape))
            return _write_entry(entry, decoder, cached, keys)
    except OSError as error:
        problem = f"The images cannot be cached in {entry.parent}: {error.strerror or error}."
    advice = f"Set {cache_directory.DIRECTORY_VARIABLE} to a directory with free space."
    try:
        result = decode_into_memory(decoder, cached, keys, f"{problem} {advice}")
    except MemoryError as error:
        raise MemoryError(f"{problem} {advice}") from error
    issue_warning(f"{problem} They are kept in memory. {advice}")
    return result


def decode_into_memory(
    decoder: Decoder, cached: _CacheContents | None = None, keys: Sequence[str] = (), advice: str = ""
) -> DecodedFiles:
    """Return the pixels of `decoder.files` without writing the cache. `advice` ends the error if they do not fit."""
    shape = (len(decoder.files), *decoder.preparation.shape)
    memory_limits.validate_array_size(shape, advice=advice)
    images, row_count = np.empty(shape, np.uint8), 0
    errors: dict[str, str] = {}
    for block, block_errors in decoder.decode_blocks(_create_lookup(decoder, cached, keys)):
        images[row_count : row_count + len(block)] = block
        row_count += len(block)
        errors |= block_errors
    images.flags.writeable = False  # Like the memory map, so that a program behaves the same without a cache.
    return DecodedFiles(images[:row_count], errors, decoder.warnings_by_file, decoder.preparation)


def _compute_file_keys(files: Sequence[str], path_prefix: str) -> list[str]:
    """Return a key for each file that changes whenever the file does. Unlike mtime, ctime cannot be set back."""
    keys, newest_ctime_ns, now_ns = [], 0, time.time_ns()
    for file in files:
        try:
            status = os.stat(file)
        except OSError:  # Decoding reports the cause.
            keys.append(file)
            continue
        relative_path, ctime_ns = file.removeprefix(path_prefix), status.st_ctime_ns
        keys.append(f"{relative_path} {status.st_size} {status.st_mtime_ns} {ctime_ns} {status.st_ino}")
        if ctime_ns > newest_ctime_ns:
            newest_ctime_ns = ctime_ns
    # A file that is rewritten within the timestamp resolution keeps its key, so wait that long before reading it.
    resolution = _FINE_TIMESTAMP_SECONDS if newest_ctime_ns % 10**9 else _COARSE_TIMESTAMP_SECONDS
    time.sleep(min(max(resolution - (now_ns - newest_ctime_ns) / 1e9, 0), resolution))
    return keys


def _read_entry(entry: Path, verified: _CacheContents | None = None) -> _CacheContents | None:
    """Return None if `entry` is missing or corrupt, and `verified` if the index still names its pixel file."""
    try:
        index = json.loads((entry / cache_directory.INDEX_FILE).read_bytes())
        if verified and index["pixels"] == verified.pixel_file_name:
            return verified
        with (entry / index["pixels"]).open("rb") as pixel_file:  # Pages read through a map count as resident.
            hasher = hashlib.file_digest(pixel_file, xxhash.xxh3_64)
        if index.pop("checksum") != _finish_checksum(hasher, index):
            return None
        preparation = Preparation.from_json(index["preparation"])
        images = _map_pixel_file(entry / index["pixels"], len(index["keys"]), preparation)
        unreadable_keys = set(index["unreadable"])
        return _CacheContents(index["pixels"], images, index["keys"], unreadable_keys, index["warnings"], preparation)
    except OSError, ValueError, KeyError, TypeError:
        return None


def _write_entry(entry: Path, decoder: Decoder, cached: _CacheContents | None, keys: Sequence[str]) -> DecodedFiles:
    pixel_file_name, hasher = f"{uuid.uuid4().hex}.pixels", xxhash.xxh3_64()
    key_by_file = dict(zip(decoder.files, keys, strict=True))
    errors: dict[str, str] = {}
    with atomic_write.stage_files(entry, [pixel_file_name, cache_directory.INDEX_FILE]) as staging_directory:
        # On a full disk, `write` raises OSError, where a write through a memory map would be a SIGBUS.
        with (staging_directory / pixel_file_name).open("wb") as pixel_file:
            for block, block_errors in decoder.decode_blocks(_create_lookup(decoder, cached, keys)):
                pixel_file.write(block.data)
                hasher.update(block.data)
                errors |= block_errors
        row_keys = [key for file, key in key_by_file.items() if file not in errors]
        index = {
            "pixels": pixel_file_name,
            "preparation": decoder.preparation.to_json(),
            "keys": row_keys,
            "unreadable": [key_by_file[file] for file in errors],
            "warnings": {key_by_file[file]: warning for file, warning in decoder.warnings_by_file.items()},
        }
        index["checksum"] = _finish_checksum(hasher, index)
        (staging_directory / cache_directory.INDEX_FILE).write_text(json.dumps(index), encoding="ascii")
    cache_directory.remove_stale_files(entry, [pixel_file_name])
    images = _map_pixel_file(entry / pixel_file_name, len(row_keys), decoder.preparation)
    return DecodedFiles(images, errors, decoder.warnings_by_file, decoder.preparation)


def _finish_checksum(pixel_hasher: Any, index: dict[str, Any]) -> str:
    pixel_hasher.update(json.dumps(index).encode())
    return str(pixel_hasher.hexdigest())


def _map_pixel_file(file: Path, row_count: int, preparation: Preparation) -> np.ndarray:
    """Map `file` read-only. Linux rejects a copy-on-write map that is larger than memory."""
    if not row_count:
        return np.empty((0, *preparation.shape), np.uint8)
    images = np.memmap(file, np.uint8, "r", shape=(row_count, *preparation.shape))
    cache_directory.memmap_by_entry[file.parent] = images
    return images


def _get_result_if_current(cached: _CacheContents | None, files: Sequence[str], keys: list[str]) -> DecodedFiles | None:
    """Return the cached images if no file has changed, and if the unreadable files are still unreadable."""
    if cached is None or [key for key in keys if key not in cached.unreadable_keys] != cached.row_keys:
        return None
    # These are retried on each call, since a network or disk error may have been transient.
    failed_files = [file for file, key in zip(files, keys, strict=True) if key in cached.unreadable_keys]
    errors: dict[str, str] = {}
    for block, block_errors in decode_files(failed_files, cached.preparation) if failed_files else ():
        if len(block):
            return None
        errors |= block_errors
    warnings_by_file = {
        file: cached.warnings_by_key[key]
        for file, key in zip(files, keys, strict=True)
        if key in cached.warnings_by_key
    }
    return DecodedFiles(cached.images, errors, warnings_by_file, cached.preparation)


def _create_lookup(decoder: Decoder, cached: _CacheContents | None, keys: Sequence[str]) -> CacheLookup:
    """Return a lookup of the cached rows. They stay valid unless the changed files alter a white level."""
    if cached is not None and decoder.is_training_set:
        for sample_type in cached.preparation.white_levels:
            decoder.add_white_level(sample_type)
    if cached is None or cached.preparation != decoder.preparation:
        return lambda _: None
    row_by_key, images = {key: row for row, key in enumerate(cached.row_keys)}, np.asarray(cached.images)

    def get_cached_image(file_index: int) -> DecodedImage | None:
        key = keys[file_index]
        return DecodedImage(images[row_by_key[key]], cached.warnings_by_key.get(key, "")) if key in row_by_key else None

    return get_cached_image
