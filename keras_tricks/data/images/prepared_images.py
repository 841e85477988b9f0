"""Arrays that carry their `Preparation` from `load_folder` to a run or an export."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_tricks.data.images.preparation import DEFAULT_FIT, Preparation


class PreparedImages(np.ndarray):
    """An array whose `preparation` survives indexing, arithmetic, `copy`, `astype`, pickling and `np.concatenate`."""

    preparation: Preparation | None

    def __array_finalize__(self, source: Any) -> None:
        super().__array_finalize__(source)
        self.preparation = getattr(source, "preparation", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if return_scalar:
            return array[()]
        return attach_preparation(np.asarray(array), self.preparation if array.shape == self.shape else None)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        if function not in (np.concatenate, np.stack, np.vstack, np.copy):
            return result
        arrays = args[0] if args and isinstance(args[0], list | tuple) else [self]
        preparations = {get_preparation(array) for array in arrays} - {None}
        return attach_preparation(result, self.preparation) if len(preparations) == 1 else np.asarray(result)

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if isinstance(result, np.ndarray) and not np.may_share_memory(result, self):  # A copy is not a memory map.
            return attach_preparation(np.asarray(result), self.preparation)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return attach_preparation, (np.asarray(self), self.preparation)


class PreparedMemmap(PreparedImages, np.memmap):
    """`PreparedImages` that are backed by a file."""


def attach_preparation(images: np.ndarray, preparation: Preparation | None) -> np.ndarray:
    """Return a view of `images` that carries `preparation`, or `images` itself for None."""
    if preparation is None:
        return images
    prepared = images.view(PreparedMemmap if isinstance(images, np.memmap) else PreparedImages)
    prepared.preparation = preparation
    return prepared.view()  # NumPy keeps a view of a view in the `base` of `np.asarray`'s result.


def get_preparation(images: Any) -> Preparation | None:
    """Return the preparation of `images`, or of the array that it is a view of."""
    while isinstance(images, np.ndarray):
        if isinstance(images, PreparedImages):
            return images.preparation
        images = images.base
    return None


def resolve_preparation(
    images: Any, fit: str | Preparation | None, image_shape: Sequence[int], **other_images: Any
) -> Preparation:
    """Return the preparation to store with a model that is trained on `images`.

    Args:
        images: The array as the user passed it.
        fit: The user's argument. None takes the preparation of `images`, or `DEFAULT_FIT` if they carry none.
        image_shape: Height, width and channels of the model's input.
        **other_images: By argument name, images that must be prepared like `images`, or None.
    """
    height, width, channels = image_shape
    attached = get_preparation(images)
    if isinstance(fit, Preparation):
        preparation = fit
    else:
        preparation = attached or Preparation((height, width), DEFAULT_FIT if fit is None else fit)
        if fit not in (None, preparation.fit):
            raise ValueError(
                f"The images were loaded with fit={preparation.fit!r}. Omit `fit`, or pass the same value to "
                f"`load_folder`. Received: fit={fit!r}"
            )
    for name, other in other_images.items():
        received = get_preparation(other)
        if attached and received and not _is_compatible(attached, received):
            raise ValueError(
                f"`{name}` must be prepared like the training images: load it with "
                f"`load_folder(..., preparation=training.preparation)`. Expected: {attached}. Received: {received}"
            )
    return dataclasses.replace(preparation, size=(height, width), channels=channels)


def _is_compatible(training: Preparation, other: Preparation) -> bool:
    has_same_levels = all(training.white_levels.get(key, level) == level for key, level in other.white_levels.items())
    return has_same_levels and (training.fit, training.version) == (other.fit, other.version)
