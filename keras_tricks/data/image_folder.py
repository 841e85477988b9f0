"""`load_folder`: decodes labeled image files into one array."""

import contextlib
import dataclasses
import functools
import math
import os
import statistics
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from keras_tricks._core.validation import Size, create_argument_error, validate_choice, validate_size
from keras_tricks.data.data_warning import describe_incomplete_files, format_truncated_list, issue_warning
from keras_tricks.data.images import decoding, memory_limits
from keras_tricks.data.images.cache import decode_into_memory, load_cached_images
from keras_tricks.data.images.discovery import list_subdirectories
from keras_tricks.data.images.image_io import open_image
from keras_tricks.data.images.preparation import DEFAULT_FIT, PREPARATION_VERSION, Preparation
from keras_tricks.data.images.prepared_images import attach_preparation
from keras_tricks.data.images.white_levels import estimate_white_level
from keras_tricks.data.labels.label_csv import ColumnNames
from keras_tricks.data.labels.label_pattern import LabelPattern, list_files_by_pattern, validate_captured_classes
from keras_tricks.data.labels.listing import (
    DIRECTORY_WORDS_BY_SPLIT,
    Listing,
    list_class_directories,
    normalize_class_name,
    parse_split_names,
)
from keras_tricks.data.labels.sources import read_labeled_listings

_MAX_DEFAULT_SIZE = 64  # Pixels. Keeps training from scratch affordable on a CPU.
_MAX_DEFAULT_BYTES = 8 * 10**9  # The default size shrinks for so many images, so that they fit in the cache.
_SIZE_SAMPLE_COUNT = 200  # About this many file headers determine the default size.


@dataclasses.dataclass(frozen=True, eq=False)
class Folder:
    """The result of `load_folder`.

    Attributes:
        images: A read-only uint8 RGB array of shape `(N, height, width, 3)`, normally a memory map.
        labels: For each image, an index into `class_names`.
        class_names: The name of each class.
        files: The path of each image as a string. `paths` has the same as `Path` objects.
        skipped: The cause for each file or directory that was not loaded.
        preparation: The size, fit and white levels with which the files were decoded. Pass it to `load_folder` for
            the validation and test sets.
        groups: The group name of each image, for `split`. None unless a CSV file has a group column. An image without
            a group forms a group of its own.
        incomplete: What was omitted from each partially read file, such as a multi-page TIFF or a clipped image.

    Examples:
        >>> from pathlib import Path
        >>> Path("shapes/square").mkdir(parents=True)
        >>> keras.utils.save_img("shapes/square/0.png", np.zeros((8, 8, 3)), scale=False)
        >>> shapes = data.load_folder("shapes", cache=False)
        >>> shapes.paths[0].name, shapes.class_names[shapes.labels[0]], shapes.skipped
        ('0.png', 'square', {})
    """

    images: np.ndarray = dataclasses.field(repr=False)
    labels: np.ndarray = dataclasses.field(repr=False)
    class_names: list[str]
    files: list[str] = dataclasses.field(repr=False)
    skipped: dict[Path, str]
    preparation: Preparation
    groups: np.ndarray | None = dataclasses.field(default=None, repr=False)
    incomplete: dict[Path, str] = dataclasses.field(default_factory=dict, repr=False)

    @functools.cached_property
    def paths(self) -> list[Path]:
        """The path of each image."""
        return [Path(file) for file in self.files]


def load_folder(
    path: str | os.PathLike[str],
    size: Size | None = None,
    class_names: Sequence[str] | None = None,
    verbose: bool = True,
    *,
    fit: str | None = None,
    labels: str | os.PathLike[str] | None = None,
    label_pattern: LabelPattern | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    split: str | None = None,
    preparation: Preparation | None = None,
    cache: bool = True,
) -> Folder:
    """Decode labeled image files on every core, into a memory map in the user's cache directory.

    A later call decodes only the files that have changed. The format of a file is detected from its content, and
    links are followed. Each image goes through these steps:

    | Step | Rule |
    |---|---|
    | Orientation | The EXIF orientation is applied. Malformed or oversized metadata is ignored |
    | Bit depth | More than 8 bits are scaled by one white level for the data set. A MinIsWhite TIFF is inverted |
    | Transparency | The background is white, or black if 90% of the visible pixels are nearly white |
    | Color | An embedded ICC profile is converted to sRGB. An image without a valid profile counts as sRGB |
    | Size | Antialiased resizing. A large JPEG is decoded at a reduced size, which changes its pixels slightly |

    The white level is the maximum of the smallest of 8, 10, 12, 14 and 16 bits that contains a sample of 256 training
    images, apart from outliers such as hot pixels. 32-bit integer TIFFs have a separate level. Other splits use the
    training set's level, and a warning names images with more than 1% of their values clipped. If the training set
    has no such files, each is read as the first of 8, 12 and 16 bits that contains it.

    Files that are not loaded:

    | Entry | Result |
    |---|---|
    | A corrupt file; float, negative or over 16-bit values; 14 bits or fewer in 16-bit color JPEG 2000 | In `skipped` |
    | An image that has over 175 million pixels, or needs over 1 GiB to decode | In `skipped` |
    | A hidden directory or image, a broken link, an unreadable directory, an image outside the classes | In `skipped` |
    | Any other file, camera raw included | Counted by suffix in `skipped`, as `*.txt` |
    | Metadata such as `.DS_Store`, `._*`, `Thumbs.db`, `__MACOSX` and `.git`; other hidden files | Ignored |

    Args:
        path: A directory with one subdirectory for each class, or a CSV file of paths and classes. The path column
            is the one that names existing files, relative to `path` or to the CSV file. It may contain backslashes,
            and an ID without a suffix matches `.jpg`, `.jpeg`, `.png` and `.tif`.
        size: The height and width, or one number for both. By default the median shorter side, up to 64.
        class_names: The classes and their order, to match another split. By default the sorted names.
        verbose: Whether to show a progress bar in a terminal.
        fit: How an image with another aspect ratio is resized: `"stretch"` (the default) scales each side, `"pad"`
            adds black bars, and `"crop"` keeps the center. `recipes.train` and `export.write` read it from the images.
        labels: A CSV file or a space-separated list with the classes of the images in the directory `path`. Images
            that it does not list are skipped.
        label_pattern: A regular expression that takes the class from the name of each image below `path`, such as
            `r"(.+)_\\d+"` for `cat_12.jpg`. The class is its group named `label`, or else its first group. It is
            searched in the name without the suffix, then with it. Images that it does not match are skipped.
        label_column: The header of the class column, or its number such as `"2"` if there is no header. By default
            `label`, `class`, `category` or `target` in any letter case, or else one of them with `_id`, or else the
            only other column.
            A row is skipped as unlabeled if its label is empty, `NA`,
            `N/A`, `nan`, `NULL`, `\\N` or a spreadsheet error. So is `None`, with a warning, and likewise `-`, `?` and
            `na` unless other classes are symbols such as `+` or `ka`. `none` is a class. Similar names such as `Cat`
            and `cat` stay separate, with a warning.
        group_column: The header of the group column, or `""` for none. By default `group`, `patient`, `subject`,
            `participant` or `burst`, optionally followed by `id` or `number`, or `case_id`, `lesion_id` or
            `person_id`; a warning names it. Letter case, spaces and leading zeros in the values are ignored.
        split_column: The header of the split column, or `""` for none. By default it is detected by its values:
            `train`, `val`, `dev`, `test`, `holdout` and variants such as `PublicTest`, or Booleans under a header
            such as `is_valid`. Fold numbers alone are not splits. A file that any row marks as test is never in
            another split.
        split: `"train"`, `"validation"` or `"test"`, to load one split of a CSV file, or one split directory with
            `label_pattern`. By default a CSV file's training and validation rows are loaded, and a warning counts the
            test rows.
        preparation: The `preparation` of the training set, for further images for the same model. It sets `size`,
            `fit` and the white levels. A `val/` or `test/` beside `train/`, and a `split` of a CSV file, get the
            training set's white levels without it.
        cache: If False, the images stay in memory and nothing is written.

    Returns:
        The images, labels and metadata.

    Raises:
        FileNotFoundError: If `path` or `labels` does not exist.
        ValueError: If a class has no readable image or is not in `class_names`, if the subdirectories of `path` are
            splits, if the images fit neither in the cache nor in memory, if the CSV file is malformed, has ambiguous
            columns, or gives a file two classes or groups, or if `label_pattern` is invalid, matches no file, or
            captures only one class and `class_names` is None.

    Examples:
        >>> from pathlib import Path
        >>> for name in ("cat", "dog"):
        ...     Path("photos", name).mkdir(parents=True)
        ...     keras.utils.save_img(f"photos/{name}/0.png", np.zeros((30, 40, 3)), scale=False)
        >>> photos = data.load_folder("photos", size=16, fit="pad", cache=False)
        >>> photos.images.shape, photos.labels.tolist(), photos.class_names
        ((2, 16, 16, 3), [0, 1], ['cat', 'dog'])
    """
    root = Path(path)
    if split is not None:
        validate_choice("split", split, list(DIRECTORY_WORDS_BY_SPLIT))
    columns = ColumnNames(label_column, group_column, split_column)
    label_file = None if labels is None else Path(labels)
    listings = read_labeled_listings(root, label_file, label_pattern, columns, by_split=split is not None)
    if split is not None and split not in (listings or ()):
        expected = f"one of {list(listings)}" if listings else "None without a CSV file or `label_pattern`"
        raise create_argument_error("split", expected, split)
    listing = listings[split or "train"] if listings else list_class_directories(root)
    if label_pattern is not None and listings and class_names is None:
        validate_captured_classes(listings["train"])
    if split is not None and listings and class_names is None:
        class_names = sorted(listings["train"].files_by_class)
    decode = functools.partial(decode_listing, listing, class_names=class_names, verbose=verbose, cache=cache)

    if preparation is not None:
        _validate_preparation(preparation, size, fit)
        result = decode(preparation, is_training_set=False)
    else:
        preparation = create_preparation(listings["train"] if listings else listing, size, fit or DEFAULT_FIT)
        result = decode(preparation, is_training_set=True)
        if own_levels := result.preparation.white_levels:
            training = listings["train"] if listings else None
            if training is None or (label_pattern is not None and training is listing):
                training = _list_sibling_training_directory(root, label_pattern)
            if training is not None and training is not listing:
                files = training.list_files()
                levels = {key: estimate_white_level(files, key) or level for key, level in own_levels.items()}
                if levels != own_levels:
                    result = decode(dataclasses.replace(preparation, white_levels=levels), is_training_set=False)
    warn_if_files_are_incomplete([result])
    return result


def create_preparation(
    training: Listing,
    size: Size | None,
    fit: str,
    max_default_size: int | None = None,
    version: int = PREPARATION_VERSION,
) -> Preparation:
    """Return a preparation whose size defaults to the images' median shorter side, up to `max_default_size`."""
    if size is None:
        files = training.list_files()
        sampled_files = filter(os.path.isfile, files[:: max(1, len(files) // _SIZE_SAMPLE_COUNT)])
        sides = [side for side in map(_read_shorter_side, sampled_files) if side]
        size = min(statistics.median_low(sides or [_MAX_DEFAULT_SIZE]), max_default_size or _MAX_DEFAULT_SIZE)
        if version == PREPARATION_VERSION:
            size = min(size, max(math.isqrt(_MAX_DEFAULT_BYTES // (3 * len(files) or 1)), _MAX_DEFAULT_SIZE))
    return Preparation(validate_size("size", size), fit, version=version)


def decode_listing(
    listing: Listing,
    preparation: Preparation,
    class_names: Sequence[str] | None,
    verbose: bool,
    cache: bool,
    is_training_set: bool,
) -> Folder:
    """Decode the files of `listing`. A training set adds its white levels to the result's preparation."""
    memory_limits.validate_image_size(preparation.size)
    files_by_class = dict(sorted(listing.files_by_class.items()))
    class_names = list(files_by_class if class_names is None else class_names)
    label_by_name = {normalize_class_name(name): label for label, name in enumerate(class_names)}
    if unknown_names := [repr(name) for name in files_by_class if name not in label_by_name]:
        raise ValueError(
            f"{listing.source} has the class {format_truncated_list(unknown_names)}, which is not among the training "
            f"classes: {format_truncated_list(list(map(repr, class_names)))}. Correct the name, or move its images."
        )
    files = listing.list_files()
    labels = np.repeat([label_by_name[name] for name in files_by_class], list(map(len, files_by_class.values())))
    decoder = decoding.Decoder(files, preparation, is_training_set, verbose)
    images, errors, warnings_by_file, preparation = (
        load_cached_images(decoder, listing.source, listing.cache_key) if cache else decode_into_memory(decoder)
    )
    for name, class_files in files_by_class.items():
        if all(file in errors for file in class_files):
            raise ValueError(
                f"No image of the class {name!r} can be read. If it is not a class, remove it from {listing.source}. "
                f"{class_files[0]}: {errors[class_files[0]]}"
            )
    if errors:
        labels, files = labels[[file not in errors for file in files]], [file for file in files if file not in errors]
    return Folder(
        images=attach_preparation(images, preparation),
        labels=labels,
        class_names=class_names,
        files=files,
        skipped={Path(file): cause for file, cause in errors.items()} | listing.skipped,
        preparation=preparation,
        groups=np.array([listing.group_by_file[file] for file in files]) if listing.group_by_file else None,
        incomplete={Path(file): warning for file, warning in warnings_by_file.items()},
    )


def warn_if_files_are_incomplete(results: Iterable[Folder]) -> list[str]:
    """Issue one warning for all partially read files, and return the issued messages."""
    warnings_by_file = {str(path): warning for result in results for path, warning in result.incomplete.items()}
    if not warnings_by_file:
        return []
    issue_warning(message := describe_incomplete_files(warnings_by_file))
    return [message]


def _validate_preparation(preparation: Preparation, size: Size | None, fit: str | None) -> None:
    if not isinstance(preparation, Preparation):
        raise create_argument_error("preparation", "the `preparation` of a result of `load_folder`", preparation)
    if size is not None and validate_size("size", size) != preparation.size:
        raise create_argument_error("size", f"None or {preparation.size}, as in `preparation`", size)
    if fit not in (None, preparation.fit):
        raise create_argument_error("fit", f"None or {preparation.fit!r}, as in `preparation`", fit)


def _list_sibling_training_directory(root: Path, label_pattern: LabelPattern | None) -> Listing | None:
    """Return the listing of `train/` if `root` is the `val/` or `test/` beside it."""
    root = Path(os.path.abspath(root))
    if parse_split_names(root.name) in (["validation"], ["test"]):
        with contextlib.suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
            for sibling in list_subdirectories(root.parent):
                if parse_split_names(sibling.name) == ["train"]:
                    if label_pattern is None:
                        return list_class_directories(sibling)
                    return list_files_by_pattern(sibling, label_pattern)["train"]
    return None


def _read_shorter_side(file: str) -> int | None:
    """Read only the header, and return None if that fails: decoding reports the cause."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), open_image(file) as image:
        return min(image.size)
    return None
