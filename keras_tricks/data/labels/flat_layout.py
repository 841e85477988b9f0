"""Recognizes directories whose subdirectories are not classes, and suggests the option that labels their images."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from keras_tricks.data.data_warning import format_truncated_list
from keras_tricks.data.images.discovery import list_subdirectories

_IMAGE_DIRECTORY = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(
    r"annotations?|annos?|labels?|masks?|trimaps?|segmentation\w*|ground[ _-]?truths?|gt", re.IGNORECASE
)
_COMMON_PATTERNS = (r"(.+)_\d+", r"(.+)-\d+", r"(.+)\.\d+", r"(.+) \(?\d+", r"^(\D+)\d+$", r"^\d+[_ -](\D+)$")
_MIN_MATCH_FRACTION = 0.9  # Of the file names, for a pattern to be suggested.


def find_annotated_images(root: Path) -> tuple[Path | None, list[Path]]:
    """Return the image directory and the annotation directories, if `root` has both, such as `images/` and `masks/`."""
    children = list_subdirectories(root)
    images = next((child for child in children if _IMAGE_DIRECTORY.fullmatch(child.name)), None)
    annotations = [child for child in children if _ANNOTATION_DIRECTORY.fullmatch(child.name)]
    return (images, annotations) if images and annotations else (None, [])


def suggest_label_options(directory: Path, files: Sequence[str]) -> str:
    """Return advice on how to label `files`, with a complete command if their names appear to contain classes."""
    stems = [os.path.splitext(os.path.basename(file))[0] for file in files]
    for pattern in _COMMON_PATTERNS:
        labels = [match[1] for match in map(re.compile(pattern).search, stems) if match]
        class_names = sorted(set(labels))
        if len(labels) >= _MIN_MATCH_FRACTION * len(stems) and 2 <= len(class_names) <= len(labels) // 2:
            command = shlex.join(["keras-tricks", "train", str(directory), "--label-pattern", pattern])
            return (
                f"The file names suggest {len(class_names):,} classes ({format_truncated_list(class_names)}). To use "
                f"them, run `{command}` (label_pattern=). For a label file, pass --labels (labels=) instead."
            )
    return (
        "Put the images of each class in a subdirectory, pass a label file as --labels (labels=), or take the classes "
        "from the file names with --label-pattern (label_pattern=)."
    )
