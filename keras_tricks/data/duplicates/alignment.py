"""Compares two images after aligning them, so that a crop, a shift, a flip or a 90° rotation has no effect.

Coordinates run from -0.5 to 0.5 along each axis, whatever the image's size.
"""

import functools
from typing import NamedTuple

import numpy as np

from keras_tricks._core import parallel

THUMBNAIL_SIZE = 32  # Pixels.
ORIENTATION_COUNT = 8  # The symmetries of a square.
CHUNK_VALUES = 1 << 17  # Keeps temporary arrays within the CPU cache.
MIN_CONTRAST = 1e-4  # Relative to the brightness. Below it, an image counts as constant.

_MIN_IMAGE_SIZE = 16  # Pixels. Below this, distinct images look like duplicates.
_MIN_CACHED_IMAGE_VALUES = 1 << 13  # The thumbnails of smaller images are recomputed for each use.
_CHUNK_THUMBNAILS = 40
_CHUNK_SIZE_FACTOR = 3  # Only one band is converted to floats at a time, so a thread's chunk may be this much larger.
_BAND_ROWS = 4  # Thumbnail rows per matrix product. Each depends on only a few rows of a large image.
_GRID_SIZE, _GRID_EXTENT = 22, 0.84  # Sample points per axis, and the central fraction of the image that they span.
_BLUR_SIGMAS = np.array([0.022, 0.04, 0.08])  # Consecutive pairs give the fine and the coarse band.
_BLUR_SCALES = np.geomspace(0.55, 1.3, 9)  # The blur follows the zoom of a crop in these steps.
_POSITION_COUNT = 257  # Subpixel positions in each table of blur weights.
_COARSE_ITERATIONS, _FINE_ITERATIONS = 2, 2
_MAX_COARSE_DISTANCE = 0.45  # A pair above it is not aligned on the fine band.
_MAX_STEP = 0.1  # The change of a scale or an offset in one iteration.
_EPSILON = 1e-12
_IDENTITY_TRANSFORM = np.array([[[1, 0], [1, 0]]], "float32")


class ImagePairs(NamedTuple):
    """Each query shows at `offset + scale * p` what its reference, after `orient_images`, shows at `p`."""

    queries: np.ndarray
    references: np.ndarray
    orientations: np.ndarray
    transforms: np.ndarray
    """With the shape (pairs, 2, 2): the scale and the offset along y, and along x."""

    def select_rows(self, indices: np.ndarray | slice) -> ImagePairs:
        return ImagePairs(*(array[indices] for array in self))


def is_comparable(x: np.ndarray) -> bool:
    """Return whether `x` contains channels-last images that are large enough to compare."""
    is_images = x.ndim == 3 or (x.ndim == 4 and 0 < x.shape[3] <= 4)
    return is_images and x.dtype.kind in "biuf" and min(x.shape[1:3]) >= _MIN_IMAGE_SIZE


def orient_images(images: np.ndarray, orientation: int) -> np.ndarray:
    """Return square `images` under one of the 8 symmetries of the square. `orientation=0` is the identity."""
    images = images.mT if orientation & 4 else images
    return images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def slice_chunks(count: int, chunk_size: int) -> list[slice]:
    chunk_size = max(chunk_size, 1)
    return [slice(start, start + chunk_size) for start in range(0, count, chunk_size)]


class Thumbnails:
    """Grayscale versions of `x[subset]`, of 32 by 32 pixels. `x` is read in chunks and never copied."""

    def __init__(self, x: np.ndarray, subset: np.ndarray) -> None:
        self._x, self._subset = np.asarray(x), subset
        self._row_weights = _build_resize_matrix(x.shape[1])
        self._column_weights = _build_resize_matrix(x.shape[2]).T.copy()
        self._cache: np.ndarray | None = None
        if x[0].size >= _MIN_CACHED_IMAGE_VALUES:
            self._cache = self._compute_cache()

    def __len__(self) -> int:
        return len(self._subset)

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        if self._cache is None:
            return self._compute_thumbnails(self._subset[indices])
        return self._cache[indices].astype("float32")

    def _compute_cache(self) -> np.ndarray:
        """Return all thumbnails in 8 bits. The rows are resized first, in bands, while channels are interleaved."""
        cache = np.empty((len(self), THUMBNAIL_SIZE, THUMBNAIL_SIZE), "uint8")
        column_weights = self._column_weights.repeat(self._x[0, 0, 0].size, axis=0)
        bands = []
        for output_rows in slice_chunks(THUMBNAIL_SIZE, _BAND_ROWS):
            used_rows = np.flatnonzero(self._row_weights[output_rows].any(axis=0))
            input_rows = slice(used_rows[0], used_rows[-1] + 1)
            bands.append((output_rows, input_rows, self._row_weights[output_rows, input_rows].copy()))

        def compute_chunk(chunk: slice) -> None:
            images = self._read_images(self._subset[chunk])
            images = images.reshape(*images.shape[:2], -1)
            resized = np.empty((len(images), THUMBNAIL_SIZE, images.shape[2]), "float32")
            for output_rows, input_rows, weights in bands:
                np.matmul(weights, images[:, input_rows].astype("float32"), out=resized[:, output_rows])
            cache[chunk] = _quantize_thumbnails(resized @ column_weights)

        parallel.for_each_chunk(compute_chunk, len(self), max(_CHUNK_SIZE_FACTOR * CHUNK_VALUES // self._x[0].size, 1))
        return cache

    def _read_images(self, indices: np.ndarray) -> np.ndarray:
        """Return a copy with a channel axis. An image with NaN or infinity becomes constant, and so matches nothing."""
        images = self._x[indices].reshape(-1, *self._x.shape[1:3], self._x[0, 0, 0].size)
        if images.dtype.kind == "f":
            images[~np.isfinite(images).all(axis=(1, 2, 3))] = 0
        return np.asarray(images)

    def _compute_thumbnails(self, indices: np.ndarray) -> np.ndarray:
        thumbnails = np.empty((len(indices), THUMBNAIL_SIZE, THUMBNAIL_SIZE), "float32")
        for chunk in slice_chunks(len(indices), CHUNK_VALUES // self._x[0].size):
            images = self._read_images(indices[chunk])
            gray = images[..., 0].astype("float32")
            for channel in range(1, images.shape[3]):
                gray += images[..., channel]
            is_resized = gray.shape[1:] != thumbnails.shape[1:]
            thumbnails[chunk] = self._row_weights @ gray @ self._column_weights if is_resized else gray
        return thumbnails


def compute_distances(queries: Thumbnails, references: Thumbnails, pairs: ImagePairs) -> np.ndarray:
    """Return for each pair 1 minus the correlation of the two images' detail, after refining their alignment.

    Detail is a difference of Gaussians, which drops both compression noise and lighting. The alignment is
    Lucas-Kanade in its inverse compositional form (Baker and Matthews 2004), first on coarse detail, then on fine.
    """
    distances = np.ones(len(pairs.queries), "float32")
    for chunk in slice_chunks(len(distances), _CHUNK_THUMBNAILS):
        query, reference = queries[pairs.queries[chunk]], references[pairs.references[chunk]]
        for orientation in range(1, ORIENTATION_COUNT):
            is_selected = pairs.orientations[chunk] == orientation
            reference[is_selected] = orient_images(reference[is_selected], orientation)
        transforms, coarse_distances = _align_images(query, reference, pairs.transforms[chunk], 1, _COARSE_ITERATIONS)
        close_rows = np.flatnonzero(coarse_distances < _MAX_COARSE_DISTANCE)
        distances[chunk] = np.maximum(coarse_distances, _MAX_COARSE_DISTANCE)
        if len(close_rows):
            _, distances[chunk][close_rows] = _align_images(
                query[close_rows], reference[close_rows], transforms[close_rows], 0, _FINE_ITERATIONS
            )
    return distances


def compute_unaligned_distances(thumbnails: Thumbnails, queries: np.ndarray, reference: int) -> np.ndarray:
    """Return the minimum distance of each query to one reference, over all orientations and without a known crop."""
    pair_count = len(queries) * ORIENTATION_COUNT
    transforms = np.broadcast_to(_IDENTITY_TRANSFORM, (pair_count, 2, 2))
    orientations = np.arange(pair_count) % ORIENTATION_COUNT
    pairs = ImagePairs(queries.repeat(ORIENTATION_COUNT), np.full(pair_count, reference), orientations, transforms)
    return np.asarray(compute_distances(thumbnails, thumbnails, pairs).reshape(len(queries), -1).min(axis=1))


def _quantize_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return each thumbnail stretched to 0-255 and rounded, or zeros if it is constant."""
    minimum, maximum = thumbnails.min(axis=(1, 2), keepdims=True), thumbnails.max(axis=(1, 2), keepdims=True)
    value_range = np.where(maximum - minimum > MIN_CONTRAST * np.abs(maximum), maximum - minimum, np.inf)
    return np.asarray(np.rint(255 * (thumbnails - minimum) / value_range))


def _align_images(
    query: np.ndarray, reference: np.ndarray, transforms: np.ndarray, band: int, iteration_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the refined transforms, and the minimum distance over all iterations."""
    grid = np.linspace(-_GRID_EXTENT / 2, _GRID_EXTENT / 2, _GRID_SIZE // (band + 1) + 3 * band, dtype="float32")
    template = _sample_band(reference, _IDENTITY_TRANSFORM, grid, band)
    gradient_y, gradient_x = np.gradient(template, grid[1] - grid[0], axis=(1, 2))
    jacobian = np.stack([gradient_y * grid[:, None], gradient_y, gradient_x * grid, gradient_x, template], axis=1)
    jacobian = jacobian.reshape(len(query), 5, -1)
    template = template.reshape(len(query), -1)
    hessian = jacobian @ jacobian.mT
    hessian += (1e-4 * np.trace(hessian, axis1=1, axis2=2)[:, None, None] + _EPSILON) * np.eye(5, dtype="float32")
    transforms, distances = transforms.copy(), np.ones(len(query), "float32")
    for iteration in range(iteration_count + 1):
        warped = _sample_band(query, transforms, grid, band).reshape(len(query), -1)
        distances = np.minimum(distances, 1 - _correlate_rows(template, warped))
        if iteration < iteration_count:
            # The last coefficient is the contrast of `warped` against `template`.
            coefficients = np.linalg.solve(hessian, jacobian @ warped[..., None])[..., 0]
            steps = (coefficients[:, :4] / np.maximum(coefficients[:, 4:], 0.1)).clip(-_MAX_STEP, _MAX_STEP)
            transforms[..., 0] /= 1 + steps[:, ::2]
            transforms[..., 1] -= transforms[..., 0] * steps[:, 1::2]
    return transforms, distances


def _correlate_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate rows of unit norm. Large values are compressed, so that one strong edge does not dominate."""
    knee = first.shape[1] ** -0.5  # The root mean square.
    first, second = (_normalize_rows(rows / (np.abs(rows) + knee)) for rows in (first, second))
    return np.asarray(np.vecdot(first, second))


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.sqrt(np.vecdot(rows, rows) + _EPSILON)[:, None])


def _sample_band(thumbnails: np.ndarray, transforms: np.ndarray, grid: np.ndarray, band: int) -> np.ndarray:
    """Return a difference of Gaussians at the transformed `grid`, with a norm of 1."""
    positions = (transforms[..., :1] * grid + transforms[..., 1:] + 0.5) * (_POSITION_COUNT - 1)
    scale_indices = np.searchsorted(_BLUR_SCALES[:-1] * 1.055, transforms[..., :1])
    rows = scale_indices * _POSITION_COUNT + np.rint(positions).clip(0, _POSITION_COUNT - 1).astype(int)
    tables = map(_build_blur_table, _BLUR_SIGMAS[band : band + 2])
    fine, coarse = (table.take(rows[:, 0], axis=0) @ thumbnails @ table.take(rows[:, 1], axis=0).mT for table in tables)
    return _normalize_rows((fine - coarse).reshape(len(fine), -1)).reshape(fine.shape)


@functools.cache
def _build_blur_table(sigma: float) -> np.ndarray:
    """Return a row of Gaussian weights for each of `_BLUR_SCALES` and each of `_POSITION_COUNT` positions."""
    offsets = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE - np.linspace(0, 1, _POSITION_COUNT)[:, None]
    # Rounding removes subnormal numbers, which would slow the products down.
    weights = np.concatenate([np.exp(-0.5 * (offsets / (scale * sigma)) ** 2).round(6) for scale in _BLUR_SCALES])
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), "float32")


def _build_resize_matrix(length: int) -> np.ndarray:
    """Return the weights of bilinear resizing from `length` to `THUMBNAIL_SIZE`, with antialiasing."""
    offsets = (np.arange(length) + 0.5) / length - (np.arange(THUMBNAIL_SIZE)[:, None] + 0.5) / THUMBNAIL_SIZE
    weights = np.maximum(1 - np.abs(offsets) * min(length, THUMBNAIL_SIZE), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), "float32")
