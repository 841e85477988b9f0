"""Reads CSV files as spreadsheets save them: with an unknown encoding and delimiter, titles and missing values."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from keras_tricks.data.data_warning import issue_warning

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_UNICODE_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_SNIFFED_LINE_COUNT = 50  # The last data lines, from which the delimiter is detected.
# What pandas, R, SQL exports and spreadsheets in several languages write for a missing value or a failed formula.
_MISSING_VALUE = re.compile(
    r"|NA|\\N|NaT|(?i:n/a|n\.a\.?|[+-]?nan|[(<\[]?null[)>\]]?|[(<\[](na|none|blank|empty|missing)[)>\]]"
    r"|#(n/?a|n/a n/a|nv|n/[bd]|name\?)|#[\w/]+!|-?1\.#(ind|qnan))"
)
_MISSING_VALUE_OR_SYMBOL = re.compile(r"[-\N{EN DASH}\N{EM DASH}]+|\?+|\.|[Nn]a")
_MAX_SYMBOL_LENGTH = 2  # Characters, as in the syllable `ka`.


def read_lines(file: Path) -> list[str]:
    """Return the decoded lines of `file`, with normalized line endings."""
    return io.StringIO(_read_text(file), newline=None).readlines()


def read_rows(file: Path, data_line_pattern: re.Pattern[str]) -> dict[int, list[str]]:
    """Return the result of `parse_rows` for the lines of `file`."""
    return parse_rows(file, read_lines(file), data_line_pattern)


def parse_rows(file: Path, lines: list[str], data_line_pattern: re.Pattern[str]) -> dict[int, list[str]]:
    """Return the non-empty rows by line number, padded to equal length.

    The delimiter is detected from the lines that match `data_line_pattern`, so that a title does not affect it.
    """
    data_lines = [line for line in lines if data_line_pattern.search(line)] or [line for line in lines if line.strip()]
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]  # In a tie, the comma is the most likely to be part of a value.
    try:
        delimiter = sniffer.sniff("".join(data_lines[-_SNIFFED_LINE_COUNT:]), ",;\t|").delimiter
    except csv.Error:  # The rows have unequal lengths. If a comma is wrong, the caller will find no valid column.
        delimiter = ","
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    row_by_line, line_number = {}, 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                row_by_line[line_number] = cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file}, line {line_number}, is not valid CSV: {error}. Is a quote left open?") from error
    column_count = max(map(len, row_by_line.values()), default=0)
    return {line: cells + [""] * (column_count - len(cells)) for line, cells in row_by_line.items()}


def find_missing_values(values: Collection[str]) -> set[str]:
    """Return those of a column's distinct `values` that stand for a missing value.

    `-`, `?` and `na` are ordinary values in a column of other symbols, such as `+` or `ka`. Python's `None` is a
    missing value, as in pandas, and `none` is not.
    """
    missing = {value for value in values if is_missing_value(value) or value == "None"}
    symbols = set(filter(_MISSING_VALUE_OR_SYMBOL.fullmatch, values))
    other_values = (value for value in values if value not in missing and value not in symbols)
    has_other_symbols = any(len(value) <= _MAX_SYMBOL_LENGTH and _is_symbol(value) for value in other_values)
    return missing if has_other_symbols else missing | symbols


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` stands for a missing value, regardless of the other values in its column."""
    return bool(_MISSING_VALUE.fullmatch(cell))


def _is_symbol(value: str) -> bool:
    return value.isalpha() or not value.isalnum()


def _read_text(file: Path) -> str:
    import charset_normalizer

    # If all code pages were candidates, a short file would be misdetected and its names corrupted.
    matches = charset_normalizer.from_path(file, cp_isolation=[*_UNICODE_ENCODINGS, "cp1252"], threshold=math.inf)
    # Text is rarely valid UTF-8 by accident, so Unicode takes precedence.
    best_match = min(matches, key=lambda match: match.encoding not in _UNICODE_ENCODINGS, default=None)
    if best_match is None or zipfile.is_zipfile(file):
        raise ValueError(f"{file} is not text in a known encoding. In a spreadsheet, save it as CSV UTF-8.")
    if best_match.encoding not in _UNICODE_ENCODINGS:
        issue_warning(f"{file} is read as Windows-1252. If its names are decoded incorrectly, save it as CSV UTF-8.")
    return str(best_match)
