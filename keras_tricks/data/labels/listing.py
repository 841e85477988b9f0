"""`Listing`, the files of each class, and how to read it from class directories and split directories."""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from keras_tricks.data.data_warning import format_truncated_list, issue_warning
from keras_tricks.data.images.discovery import (
    DirectoryScan,
    find_image_files,
    is_image_file,
    list_subdirectories,
    scan_directory,
    scan_entries,
)
from keras_tricks.data.labels.flat_layout import find_annotated_images, suggest_label_options

DIRECTORY_WORDS_BY_SPLIT = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}
_OUTSIDE_CLASS_CAUSE = "it is not in a class directory"
_MAX_EXAMPLE_CAUSES = 3  # In the error about a directory without images.


@dataclasses.dataclass(frozen=True)
class Listing:
    """The image files of one split, with their classes and groups.

    Attributes:
        source: The directory or CSV file that lists them.
        cache_key: Distinguishes the listings of one source in the image cache.
        files_by_class: The files of each class name.
        skipped: The cause for each entry that is not used.
        group_by_file: Empty unless a CSV file has a group column.
    """

    source: Path
    cache_key: str = ""
    files_by_class: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict)
    group_by_file: dict[str, str] = dataclasses.field(default_factory=dict)

    def list_files(self) -> list[str]:
        """Return the files in the order of the loaded images: sorted by class name."""
        return [file for _, files in sorted(self.files_by_class.items()) for file in files]


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC. macOS stores é as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def warn_if_class_names_are_similar(source: Path, class_names: Sequence[str]) -> None:
    """This is not an error, since `a` and `A` are different classes in handwriting recognition."""
    names_by_key = collections.defaultdict(list)
    for name in class_names:
        names_by_key[re.sub(r"\.0$|[\s._\0]", "", unicodedata.normalize("NFKC", name).casefold())].append(repr(name))
    if similar_names := [" and ".join(names) for names in names_by_key.values() if len(names) > 1]:
        issue_warning(
            f"In {source}, these similar names count as different classes: {format_truncated_list(similar_names)}."
        )


def parse_split_names(directory_name: str) -> list[str]:
    """Return the splits that `directory_name` mentions, as in `seg_train`, `test set` and `TrainImages`."""
    words = set(re.findall("[a-z]+", re.sub("(?i)(set|data|images|imgs)$", "", directory_name).lower()))
    return [split for split, split_words in DIRECTORY_WORDS_BY_SPLIT.items() if words & split_words]


def list_class_directories(root: Path) -> Listing:
    """Return the listing of `root`, which has one subdirectory for each class."""
    image_directory, annotation_directories = find_annotated_images(root)
    if image_directory is not None:
        advice = f"Did you mean {image_directory}?"
        if not list_subdirectories(image_directory):
            advice = suggest_label_options(image_directory, find_image_files(image_directory))
        raise ValueError(
            f"{root} contains {image_directory.name}/ and {annotation_directories[0].name}/, which are images and "
            f"their annotations, not classes. If they are classes, rename one. {advice}"
        )
    listing, class_directories = Listing(root), []
    root_scan, class_scan = DirectoryScan(), DirectoryScan()
    for directory in sorted(map(Path, scan_entries(root, root_scan))):
        scan = scan_directory(directory)
        if scan.files:
            listing.files_by_class.setdefault(normalize_class_name(directory.name), []).extend(scan.files)
            class_directories.append(directory)
        elif scan.non_images:
            listing.skipped[directory] = f"it contains no images, only {_format_suffix_counts(scan.non_images)}"
            scan.non_images = []
        class_scan.extend(scan)
    listing.skipped.update(_describe_unused_entries(root, root_scan, class_scan))
    if not listing.files_by_class:
        causes = [f" {path}: {cause}." for path, cause in listing.skipped.items() if cause != _OUTSIDE_CLASS_CAUSE]
        raise ValueError(
            f"{root} has no subdirectories with images. {suggest_label_options(root, root_scan.files)}"
            f"{''.join(causes[:_MAX_EXAMPLE_CAUSES])}"
        )
    _validate_class_depth(root, class_directories)
    return listing


def list_split_directories(root: Path) -> dict[str, Listing]:
    """Return a listing for each split in `root`. If `root` has class directories itself, it is the training split."""
    directory_by_split = _find_split_directories(root)
    training_directory = directory_by_split.pop("train")
    training = list_class_directories(training_directory)
    if len(training.files_by_class) == 1:
        class_directory = next(filter(find_image_files, list_subdirectories(training_directory)))
        if list_subdirectories(class_directory):
            raise ValueError(
                f"Training needs at least two classes, and {training_directory} has one subdirectory. "
                f"Did you mean {class_directory}?"
            )
    if training_directory != root:
        split_directories = [training_directory, *directory_by_split.values()]
        training.skipped.update(_describe_entries_beside_splits(root, split_directories))
    if "test" in directory_by_split:  # Competitions ship a test directory without labels.
        test_classes = (normalize_class_name(child.name) for child in list_subdirectories(directory_by_split["test"]))
        if training.files_by_class.keys().isdisjoint(test_classes):
            training.skipped[directory_by_split.pop("test")] = "it has no class directories, so it cannot be scored"
    other_listings = {split: list_class_directories(directory) for split, directory in directory_by_split.items()}
    return {"train": training} | other_listings


def _find_split_directories(root: Path) -> dict[str, Path]:
    children = list_subdirectories(root)
    directory_by_split = {
        split: child
        for split in DIRECTORY_WORDS_BY_SPLIT
        for child in children
        if split in parse_split_names(child.name)
    }
    if "train" not in directory_by_split:
        return {"train": root}
    training_directory, split_directories = directory_by_split["train"], set(directory_by_split.values())
    if not any(map(find_image_files, list_subdirectories(training_directory))):
        if len(split_directories) == len(children) > 1:
            return {"train": training_directory}  # Splits without classes, which `list_class_directories` reports.
        return {"train": root}  # Beside car/ and plane/, a train/ that directly contains images is a class.
    if len(split_directories) < len(directory_by_split):  # One name, such as train_test_data, mentions two splits.
        return {"train": root}
    if others := [child for child in children if child not in split_directories and find_image_files(child)]:
        raise ValueError(
            f"{root} contains {training_directory.name}/ beside {others[0].name}/, so its subdirectories could be "
            f"splits or classes. Move {others[0].name}/ out if it is not a class, or rename "
            f"{training_directory.name}/ if that is a class."
        )
    return directory_by_split


def _describe_entries_beside_splits(root: Path, split_directories: list[Path]) -> dict[Path, str]:
    """Report entries such as a broken link named `val`, which would otherwise be replaced by a random split."""
    root_scan, subdirectory_scan = DirectoryScan(), DirectoryScan()
    for directory in map(Path, scan_entries(root, root_scan)):
        if directory not in split_directories:
            subdirectory_scan.extend(scan_directory(directory))
    return _describe_unused_entries(root, root_scan, subdirectory_scan)


def _describe_unused_entries(root: Path, root_scan: DirectoryScan, subdirectory_scan: DirectoryScan) -> dict[Path, str]:
    """Return the causes for all entries of `root_scan`, and for those of `subdirectory_scan` that are not images."""
    unused = DirectoryScan()
    unused.extend(root_scan)
    unused.extend(subdirectory_scan)
    for file in root_scan.files:
        if is_image_file(file):
            unused.errors[file] = _OUTSIDE_CLASS_CAUSE
        else:
            unused.non_images.append(file)
    return {Path(path): cause for path, cause in (unused.errors | unused.describe_ignored(root)).items()}


def _format_suffix_counts(files: list[str]) -> str:
    counts = collections.Counter(os.path.splitext(file)[1].lower() for file in files)
    return format_truncated_list([f"{count:,} *{suffix}" for suffix, count in counts.most_common()])


def _validate_class_depth(root: Path, class_directories: list[Path]) -> None:
    """Warn or raise if all `class_directories` share subdirectories, which may then be the real classes."""
    if len(class_directories) < 2:
        return
    common_names: set[str] | None = None
    for directory in class_directories:
        names = {child.name for child in list_subdirectories(directory)}
        common_names = names if common_names is None else common_names & names
        if len(common_names) < 2:
            return
    if all(parse_split_names(directory.name) for directory in class_directories):
        raise ValueError(
            f"The subdirectories of {root} are splits, not classes. Load each separately, as in {class_directories[0]}."
        )
    formatted_names = format_truncated_list([repr(name) for name in sorted(common_names or ())])
    issue_warning(
        f"The subdirectories of {root} are used as classes, although each contains {formatted_names}. "
        "If those are the classes, move them up one level."
    )
