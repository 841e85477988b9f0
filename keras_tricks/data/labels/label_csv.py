"""Reads a CSV file or a list of image paths and classes. The path column is detected, so a header is optional."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_tricks._core.validation import create_argument_error
from keras_tricks.data import csv_reader
from keras_tricks.data.data_warning import format_truncated_list, issue_warning
from keras_tricks.data.images.discovery import IMAGE_SUFFIXES, find_image_files, has_image_suffix
from keras_tricks.data.labels.group_column import (
    find_group_column,
    is_group_header,
    parse_groups,
    warn_if_splits_share_groups,
)
from keras_tricks.data.labels.label_list import FileLocator, split_list_lines
from keras_tricks.data.labels.listing import Listing, normalize_class_name, warn_if_class_names_are_similar
from keras_tricks.data.labels.split_column import SPLIT_OPTION, assign_splits, is_split_header

_CLASS_HEADER = re.compile(r"(labels?|class(es)?|category|target)([ _-]?name)?", re.IGNORECASE)
_CLASS_ID_HEADER = re.compile(r"(label|class|category|target)[ _-]?(id|idx|index)", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)), re.IGNORECASE)
_IMPLICIT_SUFFIXES = ("", ".jpg", ".png", ".jpeg", ".JPG", ".tif")  # Tried in this order for an ID without a suffix.
_SAMPLED_ROW_COUNT = 100  # Detecting the path column costs several `stat` calls per cell.


class ColumnNames(NamedTuple):
    """The headers that the user passed. None detects a column, and `""` disables groups or splits."""

    label: str | None = None
    group: str | None = None
    split: str | None = None


class _Record(NamedTuple):
    """A data row of the CSV file."""

    line: int
    path_cell: str
    file: str | None
    """None if the row names no image, like a row of totals."""
    label: str
    is_unlabeled: bool
    group: str | None
    """None without a group column, and empty for a missing value."""
    split: str | None
    """None without a split column."""


def read_csv_listings(
    path: Path, labels: Path | None, columns: ColumnNames, by_split: bool
) -> dict[str, Listing] | None:
    """Return a listing for each split, or None if neither `path` nor `labels` is a CSV file.

    Args:
        path: The CSV file, or the directory of the images.
        labels: The CSV file, if `path` is a directory.
        columns: The headers of the label, group and split columns.
        by_split: If False, the only listing is `"train"`. It includes the validation rows and skips the test rows,
            unless the file has no others.
    """
    if not isinstance(columns.group, str | None):
        raise create_argument_error("group_column", 'a column\'s header, or "" for no groups', columns.group)
    if labels is not None:
        if not path.is_dir():
            raise NotADirectoryError(f"With --labels (labels=), {path} must be the directory of the images.")
        if not labels.is_file():
            raise FileNotFoundError(f"The --labels (labels=) file {labels} does not exist.")
        return _read_label_csv(labels, path, columns, by_split)
    if path.is_file() and path.suffix.lower() in csv_reader.CSV_SUFFIXES:
        return _read_label_csv(path, None, columns, by_split)
    for kind, name in {"label": columns.label, "group": columns.group or None, "split": columns.split or None}.items():
        if name is not None:
            raise ValueError(f"--{kind}-column ({kind}_column=) needs a CSV file of labels. Received: {path}")
    return None


def _read_label_csv(
    csv_file: Path, image_directory: Path | None, columns: ColumnNames, by_split: bool
) -> dict[str, Listing]:
    """Paths are relative to `image_directory`, or else to the directory of `csv_file`."""
    base_directories = [str(base) for base in (image_directory, csv_file.parent) if base is not None]
    records, label_index = _parse_records(csv_file, base_directories, columns)
    test_files = {record.file for record in records if record.split == "test"}
    skips_test_files = not by_split and len(test_files) < len({record.file for record in records} - {None})
    selected, skipped = _select_records(csv_file, records, test_files if skips_test_files else set())

    listing_by_split: dict[str, Listing] = {}
    listed_pairs = set()
    for file, record in selected:
        split = "train" if not by_split else "test" if file in test_files else record.split or "train"
        if (split, file) in listed_pairs:
            continue
        listed_pairs.add((split, file))
        if split not in listing_by_split:
            cache_key = f"{split} {label_index} {os.path.realpath(base_directories[0])}"
            listing_by_split[split] = Listing(csv_file, cache_key)
        listing_by_split[split].files_by_class.setdefault(record.label, []).append(file)
        if record.group is not None:
            listing_by_split[split].group_by_file[file] = record.group or file
    if "train" not in listing_by_split:
        has_splits = any(record.split for record in records)
        advice = f' To ignore its splits, pass "" as {SPLIT_OPTION}.' if has_splits else ""
        raise ValueError(f"{csv_file} lists no image with a class to train on.{advice}")
    if image_directory is not None:
        listed_files = {os.path.abspath(file) for file in [*(file for file, _ in selected), *map(str, skipped)]}
        for file in find_image_files(image_directory):
            if os.path.abspath(file) not in listed_files:
                skipped[Path(file)] = f"it is not in {csv_file}"
    listing_by_split["train"].skipped.update(skipped)
    if skips_test_files and test_files:
        issue_warning(
            f"{csv_file} assigns {len(test_files):,} of its images to the test split, so they are not loaded. "
            'Pass split="test" to load them, or split_column="" to load all rows.'
        )
    warn_if_class_names_are_similar(csv_file, sorted({record.label for _, record in selected}))
    warn_if_splits_share_groups(csv_file, listing_by_split)
    return listing_by_split


def _parse_records(csv_file: Path, base_directories: Sequence[str], columns: ColumnNames) -> tuple[list[_Record], int]:
    """Detect the columns, and return the data rows and the index of the label column."""

    @functools.cache
    def locate_file(cell: str) -> str | None:
        return next(filter(os.path.isfile, _iterate_candidate_paths(cell, base_directories)), None)

    row_by_line = _read_rows(csv_file, locate_file)
    if len(row_by_line) < 2:
        raise ValueError(f"{csv_file} is empty, or has only one row.")
    path_index = _find_path_column(csv_file, list(row_by_line.values()), locate_file, base_directories[0])
    header, row_by_line = _separate_header(row_by_line, path_index, locate_file)
    if header is None and any(columns):  # Without a header, the options take column numbers.
        header = [str(index + 1) for index in range(max(map(len, row_by_line.values())))]
    file_by_line = {
        line: locate_file(row[path_index]) or next(_iterate_candidate_paths(row[path_index], base_directories))
        for line, row in row_by_line.items()
        if locate_file(row[path_index]) or has_image_suffix(row[path_index])
    }
    image_row_by_line = {line: row_by_line[line] for line in file_by_line}
    image_rows = list(image_row_by_line.values())

    reserved_columns = _find_reserved_columns(header, image_rows, path_index, columns)
    splits = assign_splits(csv_file, header, image_row_by_line, reserved_columns, columns.split)
    label_index = _find_label_column(csv_file, header, row_by_line, path_index, splits.columns, columns)
    group_headers = ["" if index in splits.columns else name for index, name in enumerate(header or ())]
    group_index = find_group_column(csv_file, group_headers, image_rows, path_index, label_index, columns.group)
    missing_labels = _find_missing_labels(csv_file, [row[label_index] for row in image_rows])
    group_by_cell = {} if group_index is None else parse_groups(row[group_index] for row in image_rows)

    records = []
    for line, row in row_by_line.items():
        file, label = file_by_line.get(line), normalize_class_name(row[label_index])
        group = None if group_index is None else group_by_cell.get(row[group_index])
        split = splits.split_by_line.get(line)
        records.append(_Record(line, row[path_index], file, label, label in missing_labels, group, split))
    return records, label_index


def _read_rows(file: Path, locate_file: FileLocator) -> dict[int, list[str]]:
    """Return the rows of `file` as CSV, or as a whitespace-separated list if that labels more of its images."""

    def count_labeled_rows(row_by_line: dict[int, list[str]], line_numbers: list[int]) -> int:
        rows = (list(filter(None, row_by_line.get(number, ()))) for number in line_numbers)
        return sum(len(row) > 1 and any(map(locate_file, row)) for row in rows)

    lines = csv_reader.read_lines(file)
    csv_rows = csv_reader.parse_rows(file, lines, _IMAGE_SUFFIX)
    sampled_lines = list(csv_rows)[:: max(1, len(csv_rows) // _SAMPLED_ROW_COUNT)]
    csv_count = count_labeled_rows(csv_rows, sampled_lines)
    has_tab_runs = any("\t\t" in line.strip() for line in lines)  # In two columns, they only align the values.
    if has_tab_runs and all(sum(map(bool, row)) <= 2 for row in csv_rows.values()):
        csv_count = 0
    # A line of a list has whitespace after its path, and is one cell of CSV unless a value contains a delimiter.
    if csv_count and all(sum(map(bool, row)) > 1 or len(" ".join(row).split()) < 2 for row in csv_rows.values()):
        return csv_rows
    try:
        list_rows = split_list_lines(file, lines, locate_file)
    except ValueError:
        if not csv_count:
            raise
        return csv_rows
    return list_rows if count_labeled_rows(list_rows, sampled_lines) > csv_count else csv_rows


def _select_records(
    csv_file: Path, records: Sequence[_Record], excluded_test_files: set[str | None]
) -> tuple[list[tuple[str, _Record]], dict[Path, str]]:
    """Return the labeled records with their files, and the cause for each skipped file or row."""
    selected = []
    skipped: dict[Path, str] = {}
    first_record_by_file: dict[str, _Record] = {}
    for record in records:
        file, line = record.file, record.line
        if "\n" in record.path_cell + record.label:
            raise ValueError(f"{csv_file}, line {line}, has a path or a class of several lines. Is a quote left open?")
        if file is None:
            skipped[Path(f"{csv_file}, line {line}")] = f"{record.path_cell!r} names no file"
        elif file in excluded_test_files:
            skipped[Path(file)] = f"{csv_file} assigns it to the test split"
        elif record.is_unlabeled:
            if file not in first_record_by_file:
                detail = f": it is unlabeled ({record.label!r})" if record.label else ""
                skipped[Path(file)] = f"line {line} of {csv_file} gives it no class{detail}"
        else:
            _raise_if_records_conflict(csv_file, first_record_by_file.setdefault(file, record), record)
            if skipped:
                skipped.pop(Path(file), None)  # An earlier row may have listed it without a label.
            selected.append((file, record))
    return selected, skipped


def _raise_if_records_conflict(csv_file: Path, first: _Record, second: _Record) -> None:
    for kind, first_value, second_value in (("class", first.label, second.label), ("group", first.group, second.group)):
        if first_value != second_value:
            raise ValueError(
                f"{csv_file} gives {second.path_cell} the {kind} {first_value!r} in line {first.line}, and "
                f"{second_value!r} in line {second.line}. An image can have only one."
            )


def _iterate_candidate_paths(cell: str, base_directories: Sequence[str]) -> Iterator[str]:
    """Yield the paths that `cell` may denote. It may come from another operating system, or lack the suffix."""
    posix_path = cell.replace("\\", "/")
    variants = posix_path, cell, unicodedata.normalize("NFC", posix_path), unicodedata.normalize("NFD", posix_path)
    for suffix in ("",) if has_image_suffix(cell) else _IMPLICIT_SUFFIXES:
        for base_directory in base_directories:
            for variant in dict.fromkeys(variants):
                yield os.path.normpath(os.path.join(base_directory, variant + suffix))


def _find_path_column(csv_file: Path, rows: list[list[str]], locate_file: FileLocator, base_directory: str) -> int:
    sampled_rows = rows[:: max(1, len(rows) // _SAMPLED_ROW_COUNT)]
    path_cells_by_column = [
        [cell for cell in set(column) if cell and locate_file(cell)] for column in zip(*sampled_rows, strict=True)
    ]
    if not any(path_cells_by_column):
        example = next((cell for row in sampled_rows for cell in row if _IMAGE_SUFFIX.search(cell)), None)
        raise ValueError(
            f"{csv_file} needs a column of paths and one of classes, and no column names files in "
            f"{Path(base_directory).absolute()}"
            + (f", where {example!r} does not exist" if example else "")
            + f". If the images are elsewhere, pass their directory and --labels {csv_file} (labels=)."
        )
    # A row number or a class such as 1 may match 1.jpg by chance, so cells with a suffix take precedence.
    scores = [(sum(map(has_image_suffix, cells)), len(cells)) for cells in path_cells_by_column]
    best_indices = [index for index, score in enumerate(scores) if score == max(scores)]
    if len({tuple(sorted(map(str, map(locate_file, path_cells_by_column[index])))) for index in best_indices}) > 1:
        raise ValueError(
            f"In {csv_file}, columns {best_indices[0] + 1} and {best_indices[1] + 1} both name files. "
            "Remove one of them."
        )
    return best_indices[0]


def _separate_header(
    row_by_line: dict[int, list[str]], path_index: int, locate_file: FileLocator
) -> tuple[list[str] | None, dict[int, list[str]]]:
    """Return the header and the data rows. A title, a header and IDs of missing files may precede the first image."""
    first_image_line = next(
        line for line, row in row_by_line.items() if locate_file(row[path_index]) or has_image_suffix(row[path_index])
    )
    candidate_lines = [
        line
        for line, row in row_by_line.items()
        if line < first_image_line and row[path_index] and sum(map(bool, row)) > 1
    ]
    class_header_lines = [line for line in candidate_lines if any(map(_CLASS_HEADER.fullmatch, row_by_line[line]))]
    header_line = max(class_header_lines or candidate_lines, default=first_image_line - 1)
    header = row_by_line[header_line] if candidate_lines else None
    return header, {line: row for line, row in row_by_line.items() if line > header_line and row != header}


def _find_reserved_columns(
    header: list[str] | None, rows: list[list[str]], path_index: int, columns: ColumnNames
) -> set[int]:
    """Return the indices of the columns that cannot assign splits: a class may be named `train` or `test`."""
    requested_names = {name.casefold() for name in (columns.label, columns.group) if name}
    reserved = {path_index} | {index for index, name in enumerate(header or ()) if name.casefold() in requested_names}
    if columns.label is not None:
        return reserved
    class_columns = {index for index, name in enumerate(header or ()) if _CLASS_HEADER.fullmatch(name)}
    cells_by_column = enumerate(zip(*rows, strict=True))
    remaining = {index for index, cells in cells_by_column if any(cells) and (not header or header[index])} - reserved
    is_only_column = len(remaining) == 1 and not is_split_header(header[min(remaining)] if header else "")
    return reserved | (remaining if is_only_column else class_columns)


def _find_label_column(
    csv_file: Path,
    header: list[str] | None,
    row_by_line: dict[int, list[str]],
    path_index: int,
    split_indices: set[int],
    columns: ColumnNames,
) -> int:
    cells_by_column = list(zip(*row_by_line.values(), strict=True))
    excluded_indices = {path_index, *split_indices}
    candidates = [index for index, cells in enumerate(cells_by_column) if index not in excluded_indices and any(cells)]
    if not candidates:
        raise ValueError(f"{csv_file} has a column of paths, but no column of classes.")
    if header is None:
        return _select_unnamed_column(csv_file, cells_by_column, path_index, candidates)
    header_width = max(index for index, name in enumerate(header) if name) + 1
    if line := next((line for line, row in row_by_line.items() if any(row[header_width:])), None):
        raise ValueError(
            f"{csv_file}, line {line}, has more cells than the header. Quote the values that contain a delimiter."
        )
    candidates = [index for index in candidates if header[index]]  # pandas writes its index column without a name.
    if columns.label is not None:
        matches = [index for index in candidates if header[index].casefold() == columns.label.casefold()]
    else:
        matches = [index for index in candidates if not is_group_header(header[index], columns.group)]
        matches = (
            [index for index in matches if _CLASS_HEADER.fullmatch(header[index])]
            or [index for index in matches if _CLASS_ID_HEADER.fullmatch(header[index])]
            or matches
        )
    if len(matches) != 1:
        raise ValueError(
            f"Which column of {csv_file} contains the classes? Pass one of {[header[index] for index in candidates]} "
            "as --label-column (label_column=)." + (f" Received: {columns.label!r}" if columns.label else "")
        )
    return matches[0]


def _select_unnamed_column(
    csv_file: Path, cells_by_column: Sequence[Sequence[str]], path_index: int, candidates: list[int]
) -> int:
    """Return the only candidate, or the first one if its values correspond one-to-one to the paths without digits."""
    if len(candidates) == 1:
        return candidates[0]
    descriptions = []
    for index in candidates:
        values = list(dict.fromkeys(cells_by_column[index]))
        descriptions.append(f"{index + 1} ({len(values):,} distinct, such as {' and '.join(map(repr, values[:2]))})")
    advice = f"a column number as --label-column (label_column=): {format_truncated_list(descriptions)}."
    labels, names = cells_by_column[candidates[0]], [re.sub(r"\d+", "", path) for path in cells_by_column[path_index]]
    pair_count = len(set(zip(labels, names, strict=True)))
    if not 1 < pair_count == len(set(labels)) == len(set(names)) <= len(labels) // 2:
        raise ValueError(f"{csv_file} has no header that identifies the class column. Pass {advice}")
    issue_warning(
        f"{csv_file} has no header. Column {candidates[0] + 1} is used as the class, because it matches the file "
        f"names. To choose, pass {advice}"
    )
    return candidates[0]


def _find_missing_labels(csv_file: Path, cells: Sequence[str]) -> set[str]:
    """Return the label values that mean unlabeled, and warn about those that could also be class names."""
    counts = collections.Counter(cells)
    missing_values = csv_reader.find_missing_values(counts)
    if ambiguous_values := [value for value in sorted(missing_values) if not csv_reader.is_missing_value(value)]:
        summary = format_truncated_list([f"{value!r} ({counts[value]:,})" for value in ambiguous_values])
        issue_warning(
            f"In {csv_file}, the rows with these labels are skipped as unlabeled: {summary}. "
            "If one is a class, rename it."
        )
    return missing_values
