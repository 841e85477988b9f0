"""Loads the command line's DATA: class or split directories, a CSV file, an `.npz` file or the bundled sample."""

import dataclasses
import io
import lzma
import zipfile
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from keras_tricks._core.image_format import to_channels_last_array
from keras_tricks.augment import Augment, Resize
from keras_tricks.augment.targets import is_scalar_per_sample
from keras_tricks.data.dataset import ImageDataset
from keras_tricks.data.image_folder import Folder, create_preparation, decode_listing, warn_if_files_are_incomplete
from keras_tricks.data.images import memory_limits
from keras_tricks.data.images.preparation import PREPARATION_VERSION, compute_contained_size, get_default_fit
from keras_tricks.data.labels.label_csv import ColumnNames
from keras_tricks.data.labels.label_pattern import validate_captured_classes
from keras_tricks.data.labels.listing import list_split_directories
from keras_tricks.data.labels.sources import read_labeled_listings
from keras_tricks.data.splitting import LabeledArrays

SAMPLE_CLASS_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
"""The class name for each label of `load_sample`."""

_RESIZING_BYTES_PER_VALUE = 9  # The float32 result, its rounded copy, and the uint8 result.


@dataclasses.dataclass(frozen=True)
class LoadedData:
    """The result of `load_data`.

    Attributes:
        splits: `"train"`, and also `"validation"` and `"test"` if the data has them.
        class_names: None if the targets of an `.npz` file are not integers.
        skipped: The cause for each file or directory that was not loaded.
        warnings: The messages about partially read files, which have already been issued as `DataWarning`s.
    """

    splits: dict[str, ImageDataset]
    class_names: Sequence[str] | None = None
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)


def load_sample() -> tuple[LabeledArrays, LabeledArrays]:
    """Load the sample of Fashion-MNIST that is bundled with the package. It needs no network access.

    The images are the first of each class in the training and test sets of Fashion-MNIST, by Zalando Research
    (MIT license). `SAMPLE_CLASS_NAMES` names the ten classes, which are equally frequent.

    Returns:
        `(x, y), (x_val, y_val)`: 6,000 and 1,000 uint8 images of shape `(28, 28, 1)`, with integer labels.

    Examples:
        >>> (x, y), (x_val, y_val) = data.load_sample()
        >>> x.shape, data.SAMPLE_CLASS_NAMES[y[0]]
        ((6000, 28, 28, 1), 'Ankle boot')

    References:
        Xiao, Rasul and Vollgraf (2017), [Fashion-MNIST: a Novel Image Dataset for Benchmarking Machine Learning
        Algorithms](https://arxiv.org/abs/1708.07747).
    """
    compressed = resources.files("keras_tricks.data").joinpath("fashion_mnist", "sample.npz.xz").read_bytes()
    with np.load(io.BytesIO(lzma.decompress(compressed))) as arrays:
        return (arrays["x"], arrays["y"]), (arrays["x_val"], arrays["y_val"])


def load_data(
    path: Path | None,
    size: int | None,
    verbose: bool = False,
    *,
    fit: str | None = None,
    labels: Path | None = None,
    label_pattern: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    cache: bool = True,
    max_default_size: int | None = None,
    version: int = PREPARATION_VERSION,
) -> LoadedData:
    """Load all splits of `path`, or the bundled sample if it is None.

    Without `size`, image files keep their median shorter side up to `max_default_size`. `version` is that of the
    `Preparation`, and determines the default `fit`. The other arguments are those of `load_folder`.
    """
    if size is not None and version == PREPARATION_VERSION:  # A run of an earlier version has trained at this size.
        memory_limits.validate_training_size(size)
    fit = fit or get_default_fit(version)
    if path is None:
        if labels or label_pattern is not None or label_column or group_column or split_column:
            raise ValueError(
                "--labels, --label-pattern, --label-column, --group-column and --split-column need DATA: the directory "
                "of the images, or the CSV file itself."
            )
        training, validation = (_resize_dataset(ImageDataset.from_arrays(x, y), size, fit) for x, y in load_sample())
        return LoadedData({"train": training, "validation": validation}, SAMPLE_CLASS_NAMES)

    columns = ColumnNames(label_column, group_column, split_column)
    listings = read_labeled_listings(path, labels, label_pattern, columns, by_split=True)
    if listings is None and path.is_file():
        dataset, class_names = _read_npz(path, reads_groups=group_column is None)
        return LoadedData({"train": _resize_dataset(dataset, size, fit)}, class_names)

    listings = listings or list_split_directories(path)
    if label_pattern is not None:
        validate_captured_classes(listings["train"])
    preparation = create_preparation(listings["train"], size, fit, max_default_size, version)
    reference = decode_listing(listings.pop("train"), preparation, None, verbose, cache, is_training_set=True)
    result_by_split = {"train": reference} | {
        split: decode_listing(
            listing, reference.preparation, reference.class_names, verbose, cache, is_training_set=False
        )
        for split, listing in listings.items()
    }
    return LoadedData(
        {split: _convert_to_dataset(result) for split, result in result_by_split.items()},
        reference.class_names,
        {file: cause for result in result_by_split.values() for file, cause in result.skipped.items()},
        warn_if_files_are_incomplete(result_by_split.values()),
    )


def _convert_to_dataset(result: Folder) -> ImageDataset:
    return ImageDataset.from_arrays(
        result.images, result.labels, groups=result.groups, paths=result.files, preparation=result.preparation
    )


def _read_npz(path: Path, reads_groups: bool) -> tuple[ImageDataset, list[str] | None]:
    """Return the arrays `x`, `y` and `groups` as a data set, and the class names if `y` contains integers."""
    if not zipfile.is_zipfile(path) or path.suffix.lower() in (".zip", ".xlsx", ".ods"):
        raise ValueError(
            f"{path} is neither a directory nor an .npz or .csv file. Unpack an archive, and save a spreadsheet as CSV."
        )
    with np.load(path) as arrays:
        if not {"x", "y"} <= set(arrays):
            raise ValueError(f"{path} must be an .npz file with the arrays x and y. Received: {list(arrays)[:5]}")
        try:
            x, y = arrays["x"], arrays["y"]
            groups = arrays["groups"].reshape(-1) if reads_groups and "groups" in arrays else None
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(
                f"{path} cannot be read as arrays of numbers or text. If y or groups has the dtype object, "
                f"save y.astype(str) or groups.astype(str). ({error})"
            ) from error
    if groups is not None and groups.shape != x.shape[:1]:
        raise ValueError(f"In {path}, groups must have one value for each image. Received: {len(groups)}")
    class_names = None
    if y.dtype.kind in "iu" and is_scalar_per_sample(y.shape):  # Integers such as years, or -1 and 1, are class names.
        class_values, y = np.unique(y.reshape(-1), return_inverse=True)
        class_names = [str(value) for value in class_values]
    return ImageDataset.from_arrays(x, y, groups=groups), class_names


def _resize_dataset(dataset: ImageDataset, size: int | None, fit: str) -> ImageDataset:
    if size is None:
        return dataset
    images = to_channels_last_array(dataset.images, "channels_last")
    memory_limits.validate_array_size((len(images), size, size, images.shape[3]), _RESIZING_BYTES_PER_VALUE)
    height, width = images.shape[1:3]
    content_size = compute_contained_size((height, width), (size, size)) if fit == "pad" else (size, size)
    policy = Augment([Resize(content_size, crop_to_aspect_ratio=fit == "crop")], data_format="channels_last")
    resized = policy.on_host(images)
    if fit == "pad":
        padding = [((size - side) // 2, (size - side + 1) // 2) for side in content_size]
        resized = np.pad(resized, [(0, 0), *padding, (0, 0)])
    return dataclasses.replace(dataset, images=resized.round().astype("uint8") if images.dtype == np.uint8 else resized)
