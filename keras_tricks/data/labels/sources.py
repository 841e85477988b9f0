"""Selects the source of the classes: a label file or a pattern for file names."""

from pathlib import Path

from keras_tricks.data.labels.label_csv import ColumnNames, read_csv_listings
from keras_tricks.data.labels.label_pattern import PATTERN_OPTION, LabelPattern, list_files_by_pattern
from keras_tricks.data.labels.listing import Listing


def read_labeled_listings(
    path: Path, labels: Path | None, label_pattern: LabelPattern | None, columns: ColumnNames, by_split: bool
) -> dict[str, Listing] | None:
    """Return a listing for each split, or None if there is neither a label file nor a `label_pattern`.

    The other arguments are those of `read_csv_listings`.
    """
    if label_pattern is not None and (labels is not None or path.is_file()):
        raise ValueError(
            f"{PATTERN_OPTION} takes the classes from the file names in a directory, so it cannot be combined with "
            f"{labels or path}. Pass only one source of classes."
        )
    listings = read_csv_listings(path, labels, columns, by_split)
    if label_pattern is None:
        return listings
    listings = list_files_by_pattern(path, label_pattern)
    if len(listings) > 1 and not by_split:
        raise ValueError(f"{path} contains the splits {list(listings)}. Pass one as split=, or pass its directory.")
    return listings
