"""Splits the lines of a whitespace-separated label file into cells. Paths and classes may contain spaces."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_tricks.data.images.discovery import has_image_suffix
from keras_tricks.data.labels.split_column import parse_exact_split_name

type FileLocator = Callable[[str], str | None]  # Maps a cell to the existing file that it names.

_TOKEN = re.compile(r""""[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")
_PATH_WORD = re.compile(r"(image|img|file|path|name|id)\w*", re.IGNORECASE)
_CLASS_WORD = re.compile(r"(label|class|category|target)([_-]?(name|id))?", re.IGNORECASE)
_MAX_PATH_TOKENS = 8  # Bounds the `stat` calls for a line whose path has no suffix.
_SAMPLED_LINE_COUNT = 100  # They determine the position of the path.


class _DataLine(NamedTuple):
    path: str
    values: list[str]
    """The tokens before and after the path."""
    path_index: int


def split_list_lines(file: Path, lines: Sequence[str], locate_file: FileLocator) -> dict[int, list[str]]:
    """Return the header and the data rows by line number, with equal lengths. It is empty if no line names an image.

    Lines that begin with `#` are comments, one of which may be the header.
    """
    tokens_by_line = {number: list(_TOKEN.finditer(line)) for number, line in enumerate(lines, 1) if line.strip()}
    default_index = _find_path_index(list(tokens_by_line.values()), locate_file)
    if default_index is None:
        return {}
    data_by_line: dict[int, _DataLine] = {}
    words_by_title_line = {}
    for number, tokens in tokens_by_line.items():
        data = _parse_line(tokens, default_index, locate_file)
        is_comment = tokens[0][0].startswith("#") and not (data.path[:1] == "#" and locate_file(data.path))
        if not is_comment and (data_by_line or has_image_suffix(data.path) or locate_file(data.path)):
            data_by_line[number] = data
        elif not data_by_line:
            words = list(map(_unquote, _TOKEN.findall(lines[number - 1].strip().lstrip("#"))))
            if _is_header(words) or not (is_comment or any(map(_NUMBER.fullmatch, words))):
                words_by_title_line[number] = words
    if not data_by_line:
        return {}
    header_line = max(words_by_title_line, key=lambda line: (_is_header(words_by_title_line[line]), line), default=0)
    header = words_by_title_line.get(header_line, [])

    value_rows = {
        number: data.values
        for number, data in data_by_line.items()
        if data.values and (has_image_suffix(data.path) or locate_file(data.path))
    }
    cells_by_line = _group_values(file, value_rows, header if _is_header(header) else [])
    value_count = max(map(len, cells_by_line.values()), default=0)
    path_index = min((data_by_line[number].path_index for number in value_rows), default=0)
    path_index = min(path_index, value_count)  # Several words before the path may be one cell.
    row_by_line = {}
    if len(header) > value_count:
        row_by_line[header_line] = [*header[:value_count], " ".join(header[value_count:])]
    for number, data in data_by_line.items():
        cells = cells_by_line.get(number, [""] * value_count)
        row_by_line[number] = [*cells[:path_index], data.path, *cells[path_index:]]
    return row_by_line


def _find_path_index(token_rows: list[list[re.Match[str]]], locate_file: FileLocator) -> int | None:
    """Return the index of the token at which most paths begin, or None if no sampled line names a file."""
    sample = token_rows[:: max(1, len(token_rows) // _SAMPLED_LINE_COUNT)]
    file_counts = [
        len({locate_file(_parse_line(tokens, index, locate_file).path) for tokens in sample} - {None})
        for index in range(_MAX_PATH_TOKENS)
    ]
    return file_counts.index(max(file_counts)) if any(file_counts) else None


def _parse_line(tokens: list[re.Match[str]], default_index: int, locate_file: FileLocator) -> _DataLine:
    """Separate the path from the other tokens. It ends with an image suffix, or else where it names a file."""
    words = [_unquote(token[0]) for token in tokens]

    def join_tokens(start: int, stop: int) -> str:
        return _unquote(tokens[0].string[tokens[start].start() : tokens[stop - 1].end()])

    start = min(default_index, len(tokens) - 1)
    if stops := [index + 1 for index, word in enumerate(words) if has_image_suffix(word)]:
        default_span = min(start, stops[0] - 1), stops[0]
        spans = [(first, stop) for stop in stops for first in range(stop)]
    else:
        default_span = start, start + 1
        spans = [(start, stop) for stop in range(start + 1, min(start + _MAX_PATH_TOKENS, len(tokens)) + 1)]
    start, stop = next((span for span in spans if locate_file(join_tokens(*span))), default_span)
    # A trailing comment. Directly after a leading path, `#` is a class.
    comment_indices = (index for index in range(stop + (start == 0), len(tokens)) if tokens[index][0] == "#")
    return _DataLine(join_tokens(start, stop), words[:start] + words[stop : next(comment_indices, None)], start)


def _group_values(file: Path, value_rows: dict[int, list[str]], header: list[str]) -> dict[int, list[str]]:
    """Return equally many cells for each row. If the token counts vary, one cell is a class name with spaces."""
    rows = list(value_rows.values())
    min_count, max_count = min(map(len, rows), default=0), max(map(len, rows), default=0)
    is_numeric = all(_NUMBER.fullmatch(value) for row in rows for value in row)
    if len(header) == 2 and not is_numeric:
        return {line: [" ".join(row)] for line, row in value_rows.items()}
    if min_count == max_count:
        return value_rows

    def is_separate_column(index: int) -> bool:
        values = {row[index] for row in rows}
        return all(map(_NUMBER.fullmatch, values)) or all(map(parse_exact_split_name, values))

    leading_count = trailing_count = 0
    while leading_count + 1 < min_count and is_separate_column(leading_count):
        leading_count += 1
    while leading_count + trailing_count + 1 < min_count and is_separate_column(-trailing_count - 1):
        trailing_count += 1
    if is_numeric or len(header) > leading_count + trailing_count + 2:
        short_line, long_line = (select(value_rows, key=lambda line: len(value_rows[line])) for select in (min, max))
        raise ValueError(
            f"{file} has {min_count + 1} values in line {short_line} and {max_count + 1} in line {long_line}, so its "
            "columns are ambiguous. Give each image one class, and quote the values that contain spaces or are empty."
        )
    cells_by_line = {}
    for line, row in value_rows.items():
        stop = len(row) - trailing_count
        cells_by_line[line] = [*row[:leading_count], " ".join(row[leading_count:stop]), *row[stop:]]
    return cells_by_line


def _is_header(words: list[str]) -> bool:
    """Return whether `words` are certainly column names, and not a title or a comment."""
    return any(map(_CLASS_WORD.fullmatch, words)) and any(map(_PATH_WORD.fullmatch, words[:2]))


def _unquote(token: str) -> str:
    return token[1:-1].strip() if len(token) > 1 and token[0] == token[-1] and token[0] in "\"'" else token
