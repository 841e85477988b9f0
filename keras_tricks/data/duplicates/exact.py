"""Finds identical images by their hashes, with memory that does not grow with the image size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

_HASH_BYTES = 16  # Of XXH3: enough to rule out accidental collisions.
_SAMPLED_VALUE_COUNT = 32  # A multiple of 8, so that the values of any dtype can be viewed as uint64.


def find_first_occurrences(images: np.ndarray) -> np.ndarray:
    """Return for each image the index of the first identical one."""
    first_occurrences, candidates = np.arange(len(images)), _find_duplicate_candidates(images)
    hashes = _hash_arrays(images[index] for index in candidates.tolist())
    _, first_positions, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    first_occurrences[candidates] = candidates[first_positions[inverse]]
    return first_occurrences


def compute_image_hashes(images: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Return a hash of each image, after casting it to `dtype`."""
    return _hash_arrays(np.asarray(image, dtype) for image in np.asarray(images))


def match_hashes(references: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `queries` that occur in `references`, and for each the index of its first match."""
    order = np.argsort(references, kind="stable")
    nearest = order[np.searchsorted(references, queries, sorter=order).clip(max=len(references) - 1)]
    query_indices = np.flatnonzero(references[nearest] == queries)
    return query_indices, nearest[query_indices]


def _find_duplicate_candidates(images: np.ndarray) -> np.ndarray:
    """Return the indices of the images that equal another in a few sampled values. Only those need to be hashed."""
    if images.ndim < 2 or not images.size or images.dtype.hasobject:
        return np.arange(len(images))
    middle_rows = images[:, images.shape[1] // 2] if images.ndim > 2 else images  # Seldom all background.
    flat_indices = np.linspace(0, middle_rows[0].size - 1, _SAMPLED_VALUE_COUNT, dtype=int)
    coordinates: Any = np.unravel_index(flat_indices, middle_rows.shape[1:])
    words = np.ascontiguousarray(middle_rows[(slice(None), *coordinates)]).view("uint64")
    keys = words @ (np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype="uint64") | 1)
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.flatnonzero(counts[inverse] > 1)


def _hash_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
    hashes = bytearray()
    for array in arrays:
        hashes += xxhash.xxh3_128_digest(array.tobytes())
    return np.frombuffer(hashes, f"S{_HASH_BYTES}")
