"""Reads the class of each image from its file name, with a regular expression."""

import os
import re
from pathlib import Path

from keras_tricks._core.validation import create_argument_error
from keras_tricks.data.data_warning import format_truncated_list
from keras_tricks.data.images.discovery import (
    DirectoryScan,
    list_subdirectories,
    scan_directory,
    scan_entries,
    validate_directory,
)
from keras_tricks.data.labels.flat_layout import find_annotated_images
from keras_tricks.data.labels.listing import (
    DIRECTORY_WORDS_BY_SPLIT,
    Listing,
    normalize_class_name,
    parse_split_names,
    warn_if_class_names_are_similar,
)

type LabelPattern = str | re.Pattern[str]

PATTERN_OPTION = "--label-pattern (label_pattern=)"


def compile_label_pattern(label_pattern: LabelPattern) -> re.Pattern[str]:
    """Return the compiled pattern, or raise `ValueError` if it is invalid or has no capture group."""
    if not isinstance(getattr(label_pattern, "pattern", label_pattern), str):
        raise create_argument_error("label_pattern", "a regular expression", label_pattern)
    try:
        pattern = re.compile(normalize_class_name(label_pattern) if isinstance(label_pattern, str) else label_pattern)
    except (re.PatternError, OverflowError) as error:
        raise ValueError(
            f"{PATTERN_OPTION} is not a valid regular expression: {error}. Received: '{label_pattern}'"
        ) from error
    if not pattern.groups:
        raise ValueError(
            rf"{PATTERN_OPTION} needs a capture group around the class, as in '(.+)_\d+' for cat_12.jpg. "
            f"Received: '{pattern.pattern}'"
        )
    return pattern


def match_label(pattern: re.Pattern[str], file: str) -> str:
    """Search the name of `file` without its suffix, then with it. Return the captured class, or `""` for none."""
    name = normalize_class_name(os.path.basename(file))
    match = pattern.search(os.path.splitext(name)[0]) or pattern.search(name)
    return (match[pattern.groupindex.get("label", 1)] or "").strip() if match else ""


def list_files_by_pattern(root: Path, label_pattern: LabelPattern) -> dict[str, Listing]:
    """Return a listing for each split in `root`. Without split directories, all images below it are for training."""
    pattern = compile_label_pattern(label_pattern)
    validate_directory(root)
    scan_by_split, skipped = _scan_splits(root)
    listing_by_split = {}
    for split, scan in scan_by_split.items():
        listing = Listing(root, cache_key=split if len(scan_by_split) > 1 else "")
        listing.skipped.update({Path(key): cause for key, cause in (scan.errors | scan.describe_ignored(root)).items()})
        for file in scan.files:
            if label := match_label(pattern, file):
                listing.files_by_class.setdefault(label, []).append(file)
            else:
                listing.skipped[Path(file)] = "the label pattern captures no class in its name"
        if listing.files_by_class:
            listing_by_split[split] = listing
        elif not scan.files:
            causes = "".join(f" {path}: {cause}." for path, cause in list(listing.skipped.items())[:1])
            raise ValueError(f"{root} contains no images.{causes}")
        elif split == "test":  # Competitions ship a test directory without labels.
            cause = "the label pattern captures no class in its file names, so it cannot be scored"
            skipped[root / Path(scan.files[0]).relative_to(root).parts[0]] = cause
        else:
            names = format_truncated_list([os.path.basename(file) for file in scan.files])
            raise ValueError(
                f"{PATTERN_OPTION} captures no class in the names of the {split} images in {root}: {names}. "
                f"It is searched in each file name, without the directory. Received: '{pattern.pattern}'"
            )
    listing_by_split["train"].skipped.update(skipped)
    warn_if_class_names_are_similar(root, sorted(listing_by_split["train"].files_by_class))
    return listing_by_split


def validate_captured_classes(training: Listing) -> None:
    """Raise `ValueError` if a pattern captures too little or too much of the names to define a classification task."""
    files, class_names = training.list_files(), sorted(training.files_by_class)
    if len(class_names) == 1:
        problem = f"only the class {class_names[0]!r}"
    elif len(class_names) == len(files) > 2:
        problem = f"another class for each image, such as {class_names[0]!r}"
    else:
        return
    raise ValueError(
        f"{PATTERN_OPTION} captures {problem} in {training.source}. Its first group, or the group named `label`, "
        f"must enclose only the class in names such as {os.path.basename(files[0])}."
    )


def _scan_splits(root: Path) -> tuple[dict[str, DirectoryScan], dict[Path, str]]:
    """Return the files of each split, `"train"` first, and the causes for annotations and images beside `train/`."""
    scan_by_split = {split: DirectoryScan() for split in DIRECTORY_WORDS_BY_SPLIT}
    unassigned = DirectoryScan()
    for directory in map(Path, scan_entries(root, unassigned)):
        splits = parse_split_names(directory.name)
        (scan_by_split[splits[0]] if len(splits) == 1 else unassigned).extend(scan_directory(directory))
    skipped = {}
    for directory in (root, *list_subdirectories(root)):
        for annotations in find_annotated_images(directory)[1] if os.access(directory, os.R_OK) else ():
            skipped[annotations] = "it contains annotations"  # A mask has the name of its image.
            for scan in (unassigned, *scan_by_split.values()):
                scan.files = [file for file in scan.files if not Path(file).is_relative_to(annotations)]
    if scan_by_split["train"].files:
        skipped |= dict.fromkeys(map(Path, unassigned.files), "it is not in a split directory")
        unassigned.files = []
    for split in [split for split, scan in scan_by_split.items() if split != "train" and not scan.files]:
        unassigned.extend(scan_by_split.pop(split))
    scan_by_split["train"].extend(unassigned)
    if not scan_by_split["train"].files and len(scan_by_split) > 1:
        raise ValueError(f"{root} has only {' and '.join(list(scan_by_split)[1:])} images, and none to train on.")
    return scan_by_split, skipped
