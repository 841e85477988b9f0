"""Finds the columns of a label CSV that assign rows to the train, validation and test splits, by their values."""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_tricks.data.csv_reader import find_missing_values
from keras_tricks.data.data_warning import format_truncated_list

SPLIT_OPTION = "--split-column (split_column=)"

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(
        ("val", "valid", "validation", "validate", "dev", "development", "eval", "evaluation"), "validation"
    ),
    **dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), "test"),
}
_SPLIT_BY_ABBREVIATION = {"tr": "train", "va": "validation", "vl": "validation", "te": "test", "ts": "test"}
# Words that may surround a split name, as in `is_valid` or `PublicTest`.
_QUALIFIERS = "is|in|for|used?|flag|public|private|sub|sets?|data|images?|imgs?|split"
_SPLIT_NAME = re.compile(rf"(?:{_QUALIFIERS})*({'|'.join(_SPLIT_BY_WORD)})(?:{_QUALIFIERS})*")
# Headers that always denote splits, and headers that do so only if a value names a split.
_DEFINITE_HEADER = re.compile(r"(data(set)?)?(split|partition|train(val(id)?)?(or)?test)(name|type|id)?")
_POSSIBLE_HEADER = re.compile(r"(sub|data)?sets?|k?fold|phase|usage|stage|mode")
# As pandas and spreadsheets in several languages write them.
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "x", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "f", "no", "n", "", "0", "0.0", "0,0", "falsch", "faux", "falso"), False),
}
_FOLD_NUMBER = re.compile(r"(fold)?[ _-]*\d+(\.0)?", re.IGNORECASE)
_MAX_SPLIT_COUNT = 3  # Train, validation and test.


class SplitAssignment(NamedTuple):
    columns: set[int]
    """The indices of the columns that describe the splits, and so contain neither labels nor groups."""
    split_by_line: dict[int, str]
    """`"train"`, `"validation"` or `"test"` for each row. Empty if the file has no split column."""


def assign_splits(
    csv_file: Path,
    header: Sequence[str] | None,
    rows: Mapping[int, Sequence[str]],
    excluded_columns: Collection[int],
    split_column: str | None,
) -> SplitAssignment:
    """Return the split of each row, from the column named `split_column`, or by default from the cells' values.

    An empty `split_column` disables the splits. `rows` are the rows that name an image, by line number.

    Raises:
        ValueError: If a column may or may not assign splits, or if two columns assign different ones.
    """
    if not isinstance(split_column, str | None):
        raise ValueError(f'`split_column` must be a header, or "" for none. Received: split_column={split_column!r}')
    if split_column == "":
        return SplitAssignment(set(), {})
    columns = [
        _Column(csv_file, index, header[index] if header else "", dict(zip(rows, cells, strict=True)))
        for index, cells in enumerate(zip(*rows.values(), strict=True))
        if index not in excluded_columns
    ]
    if split_column is None:
        split_columns = [column for column in columns if column.detect_splits()]
    else:
        split_columns = [column for column in columns if column.name.casefold() == split_column.casefold()]
        if len(split_columns) != 1:
            names = [column.name for column in columns if column.name]
            raise ValueError(
                f'{SPLIT_OPTION} must be one of the headers {names} of {csv_file}, or "" for no splits. '
                f"Received: split_column={split_column!r}"
            )
    flag_columns = [column for column in split_columns if column.flagged_split]
    assignments = [column.parse_splits() for column in split_columns if not column.flagged_split]
    if flag_columns:
        assignments.append({line: _combine_flags(flag_columns, line) for line in rows})
    assignments = [splits for splits in assignments if set(splits.values()) != {"train"}]
    if any(splits != assignments[0] for splits in assignments):
        raise ValueError(
            f"The columns {', '.join(column.title for column in split_columns)} of {csv_file} assign different splits. "
            f'Pass one of them as {SPLIT_OPTION}, or "" for no splits.'
        )
    return SplitAssignment({column.index for column in split_columns}, assignments[0] if assignments else {})


def is_split_header(name: str) -> bool:
    """Return whether a column with this header can contain nothing but splits."""
    return bool(_DEFINITE_HEADER.fullmatch(_extract_letters(name)))


class _Column:
    """A column that may assign splits."""

    def __init__(self, csv_file: Path, index: int, name: str, cell_by_line: dict[int, str]) -> None:
        self.csv_file, self.index, self.name, self.cell_by_line = csv_file, index, name, cell_by_line
        self.title = repr(name) if name else str(index + 1)
        self.values = set(cell_by_line.values())
        self.values -= find_missing_values(self.values)

    @functools.cached_property
    def flagged_split(self) -> str | None:
        """The split that a true cell stands for, in a Boolean column such as `is_valid`."""
        split = parse_exact_split_name(self.name)
        return split if split and all(value.lower() in _BOOLEANS for value in self.values) else None

    def is_true(self, line: int) -> bool:
        return _BOOLEANS.get(self.cell_by_line[line].lower(), False)

    def detect_splits(self) -> bool:
        """Return whether the column assigns splits, and raise if that is ambiguous."""
        if self.flagged_split:
            # `is_valid` may mean that the record is valid, and `train` may be one class of a one-hot table.
            true_fraction = sum(map(self.is_true, self.cell_by_line)) / len(self.cell_by_line)
            is_plausible = {"train": true_fraction >= 0.25, "validation": true_fraction <= 0.5, "test": True}
            if not is_plausible[self.flagged_split]:
                raise self._build_ambiguity_error(f"it is true in {true_fraction:.0%} of the rows")
            return True
        if is_split_header(self.name) or _POSSIBLE_HEADER.fullmatch(_extract_letters(self.name)):
            if any(map(_parse_split_name, self.values)):
                return True
            if is_split_header(self.name) and 1 < len(self.values) <= _MAX_SPLIT_COUNT:
                raise ValueError(
                    f"The column {self.title} of {self.csv_file} contains {self._format_values()}, which name no "
                    f'split. Replace them with train, val and test, or pass "" as {SPLIT_OPTION} for no splits.'
                )
            return False
        if all(map(_parse_split_name, self.values)):
            splits = set(map(_parse_split_name, self.values))
            if "train" in splits and (len(splits) > 1 or len(self.values) == 1):
                return True
            if {_extract_letters(value)[:3] for value in self.values} == {
                "dev",
                "eva",
            }:  # Either may be the test split.
                raise self._build_ambiguity_error(f"it contains {self._format_values()}")
        splits = set(map(parse_exact_split_name, self.values))
        if "test" in splits or {"train", "validation"} <= splits:
            raise self._build_ambiguity_error(f"it contains {self._format_values()}")
        return False

    def parse_splits(self) -> dict[int, str]:
        """Return each row's split. If no cell says train, the empty cells and the fold numbers stand for it."""
        split_by_value = {value: _parse_split_name(value) for value in self.values}
        is_train_implicit = any(split_by_value.values()) and "train" not in split_by_value.values()
        split_by_line = {}
        for line, cell in self.cell_by_line.items():
            split = split_by_value.get(cell)
            if split is None and not (is_train_implicit and (cell not in self.values or _FOLD_NUMBER.fullmatch(cell))):
                raise ValueError(
                    f"{self.csv_file}, line {line}: the split in column {self.title} must be train, val or test. "
                    f'Correct the cell, or pass another header or "" as {SPLIT_OPTION}. Received: {cell!r}'
                )
            split_by_line[line] = split or "train"
        return split_by_line

    def _format_values(self) -> str:
        values = sorted(self.values, key=lambda value: (not _parse_split_name(value), value))
        return format_truncated_list([repr(value) for value in values])

    def _build_ambiguity_error(self, reason: str) -> ValueError:
        return ValueError(
            f"The column {self.title} of {self.csv_file} may or may not assign train, validation and test "
            f'splits: {reason}. Pass its header as {SPLIT_OPTION} if it does, or "" for no splits.'
        )


def _combine_flags(flag_columns: Sequence[_Column], line: int) -> str:
    true_splits = {column.flagged_split for column in flag_columns if column.is_true(line)}
    default = "test" if any(column.flagged_split == "train" for column in flag_columns) else "train"
    return next((split for split in ("test", "validation", "train") if split in true_splits), default)


def _extract_letters(text: str) -> str:
    return re.sub(r"[\W\d_]", "", unicodedata.normalize("NFKC", text).lower())


def parse_exact_split_name(text: str) -> str | None:
    """Return the split for `test`, `PublicTest`, `val_2` or `is_train`, and None for `blood test`."""
    match = _SPLIT_NAME.fullmatch(_extract_letters(text))
    return _SPLIT_BY_WORD[match[1]] if match else None


def _parse_split_name(text: str) -> str | None:
    """Like `parse_exact_split_name`, but any other words are allowed, as in `seg_train` and `ExternalTest`."""
    splits = set(map(parse_exact_split_name, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text))) - {None}
    return (
        _SPLIT_BY_ABBREVIATION.get(text.lower())
        or parse_exact_split_name(text)
        or (splits.pop() if len(splits) == 1 else None)
    )
