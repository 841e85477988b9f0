"""Locates, locks and evicts the entries of the cache of images and features. Each entry is one directory."""

import contextlib
import errno
import hashlib
import os
import shutil
import weakref
from collections.abc import Container
from pathlib import Path

import filelock
import numpy as np
import platformdirs

DIRECTORY_VARIABLE, LIMIT_VARIABLE = "KERAS_TRICKS_CACHE", "KERAS_TRICKS_CACHE_GB"
INDEX_FILE, LOCK_FILE = "index.json", "writer.lock"
_DEFAULT_LIMIT_GB = 10
_ENTRY_PREFIX, _ENTRY_HEX_DIGITS = "pictures-", 32  # Existing caches have these names.

# The entries that this process has mapped, so that a validation split or features do not evict their training split.
memmap_by_entry: weakref.WeakValueDictionary[Path, np.ndarray] = weakref.WeakValueDictionary()


def get_entry_directory(identity: object) -> Path:
    """Return the entry for one set of files and one preparation. The `repr` of `identity` must be stable."""
    root = os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_cache_dir("keras-tricks", appauthor=False)
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
    return Path(os.path.expanduser(root), _ENTRY_PREFIX + digest[:_ENTRY_HEX_DIGITS]).absolute()


def create_writer_lock(entry: Path) -> filelock.BaseFileLock:
    entry.mkdir(mode=0o700, parents=True, exist_ok=True)  # The images may be private.
    return filelock.FileLock(entry / LOCK_FILE)


def update_access_time(entry: Path) -> None:
    with contextlib.suppress(OSError):  # A read-only cache can still be read.
        os.utime(entry)


def remove_stale_files(entry: Path, current_names: Container[str]) -> None:
    """Remove earlier versions and the partial files of killed writers. Existing memory maps stay valid."""
    for path in entry.iterdir():
        if path.name not in current_names and path.name not in (INDEX_FILE, LOCK_FILE):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def evict_entries(entry: Path, required_bytes: int) -> None:
    """Remove the least recently used other entries until `required_bytes` fit the cache limit and the disk.

    Raises:
        OSError: If the disk has too little free space even so.
    """
    candidates = []
    # The pattern is strict, because the directory may also contain the user's own files.
    for other in entry.parent.glob(_ENTRY_PREFIX + "[0-9a-f]" * _ENTRY_HEX_DIGITS):
        with contextlib.suppress(OSError):  # Another process may be removing it.
            if other != entry:
                entry_bytes = sum(path.stat().st_size for path in other.rglob("*"))
                candidates.append((other.stat().st_mtime_ns, entry_bytes, other))
    evictable_bytes = sum(entry_bytes for _, entry_bytes, other in candidates if other not in memmap_by_entry)
    if required_bytes > _get_free_bytes(entry) + evictable_bytes:
        candidates = []  # Evicting them would not free enough.
    used_bytes = sum(entry_bytes for _, entry_bytes, _ in candidates)
    excess_bytes = max(used_bytes + required_bytes - get_limit_bytes(), required_bytes - _get_free_bytes(entry))
    for _, entry_bytes, other in sorted(candidates):
        if excess_bytes > 0 and other not in memmap_by_entry:
            # The lock raises if another process is writing the entry.
            with contextlib.suppress(OSError), filelock.FileLock(other / LOCK_FILE, blocking=False):
                shutil.rmtree(other, ignore_errors=True)
                excess_bytes -= entry_bytes
    if required_bytes > (free_bytes := _get_free_bytes(entry)):
        raise OSError(
            errno.ENOSPC, f"they need {required_bytes / 1e6:,.0f} MB, and {free_bytes / 1e6:,.0f} MB are free"
        )


def _get_free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free


def get_limit_bytes() -> float:
    limit_gb = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(limit_gb) >= 0:
            return float(limit_gb) * 1e9
    raise ValueError(f"{LIMIT_VARIABLE} must be a number of gigabytes, at least 0. Received: {limit_gb!r}")
