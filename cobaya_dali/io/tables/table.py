"""The reader of all text tables. Each data line becomes a row, or an error with its line number."""

import contextlib
import re
from pathlib import Path
from statistics import mode
from typing import NoReturn

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.lines import (
    NUMBER_PATTERN,
    NUMERIC_TOKEN_PATTERN,
    detect_separator,
    is_data_line,
    read_lines,
    split_cells,
    strip_markup,
)
from cobaya_dali.numerics.arrays import Array

# The layout of a large file of plain numbers is inferred from this many leading bytes.
LAYOUT_SAMPLE_BYTES = 2**18
# A number whose comma could be either a decimal mark or a thousands separator.
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Table:
    """The rows of a text file, from its first data line to its last.

    Attributes
    ----------
    cells, values : (row_count, column_count) arrays
        The text of each cell, and its number or NaN.
    line_numbers : list of int
        The one-based line number of each row in the file.
    preamble : list of str
        The lines above the first row.
    separator : str
        The most common cell separator. A space stands for any whitespace.
    numeric_columns : range
        The first contiguous range of columns that hold numbers.
    plus_minus_columns : list of int
        The columns that follow a plus-minus sign in the first row.
    """

    def __init__(self, path: Path, lines: list[str]) -> None:
        self.path = path
        data_lines = _select_data_lines(lines)
        if not data_lines:
            raise InputError(f"{path} holds no rows of numbers.")
        self.line_numbers = list(data_lines)
        self.preamble = lines[: self.line_numbers[0] - 1]

        separators = [detect_separator(line) for line in data_lines.values()]
        self.separator = mode(separators)
        rows = [
            split_cells(line.replace("±", f"{separator}±"), separator)
            for line, separator in zip(data_lines.values(), separators)
        ]
        rows = _align_rows(rows, separators)
        self.plus_minus_columns = [
            column for column, cell in enumerate(rows[0]) if cell.startswith("±")
        ]

        self.column_count = max(map(len, rows))
        self.cells = np.full((len(rows), self.column_count), "", dtype=object)
        for row_cells, row in zip(self.cells, rows):
            row_cells[: len(row)] = [row[0], *(cell.removeprefix("±") for cell in row[1:])]
        self.values = self._parse_values()
        self.numeric_columns = self._find_numeric_columns(np.array([len(row) for row in rows]))

    def _parse_values(self) -> Array:
        """Convert the cells to floats, with NaN for each cell that is not a number."""
        is_number = _match_cells(NUMBER_PATTERN, self.cells)
        tokens = self.cells[is_number]
        comma_tokens = [token for token in tokens if "," in token]
        if comma_tokens:
            has_decimal_points = any("." in token for token in tokens)
            if has_decimal_points or all(map(_AMBIGUOUS_COMMA_PATTERN.fullmatch, comma_tokens)):
                self.raise_row_error(
                    int(np.argwhere(self.cells == comma_tokens[0])[0, 0]),
                    f"the comma in '{comma_tokens[0]}' could mark decimals or thousands "
                    "(write decimals with a point, and no grouping)",
                )
        values = np.full(self.cells.shape, np.nan)
        values[is_number] = [
            float(token.lower().replace("d", "e").replace(",", ".")) for token in tokens
        ]
        return values

    def _find_numeric_columns(self, row_lengths: Array) -> range:
        """Return the columns in which most rows have numbers, and reject a row with more or fewer.

        `row_lengths`, (row_count,), is the number of cells in each row before padding.
        """
        is_numeric = _match_cells(NUMERIC_TOKEN_PATTERN, self.cells)
        is_within_row = np.arange(self.column_count) < row_lengths[:, None]
        is_numeric_or_empty = is_numeric | ((self.cells == "") & is_within_row)
        start = int(np.argmax(is_numeric.mean(axis=0) >= 0.5))
        stop = start + 1
        for column in range(start + 1, self.column_count):
            if is_numeric_or_empty[:, column].mean() < 0.5:
                break
            if is_numeric[:, column].any():
                stop = column + 1

        is_valid = row_lengths >= stop
        if self.separator in " \t":
            is_valid &= is_numeric_or_empty[:, stop - 1]
        if stop < self.column_count:
            is_valid &= np.isnan(self.values[:, stop])
        self.require_rows(
            is_valid,
            f"it does not hold {stop - start} numbers, as most rows do (if it is not data, start "
            "it with #)",
        )
        return range(start, stop)

    def __len__(self) -> int:
        return len(self.cells)

    def raise_row_error(self, row_index: int, reason: str) -> NoReturn:
        """Raise an InputError with the path, the line number of the row, and `reason`."""
        raise InputError(f"{self.path}, line {self.line_numbers[row_index]}: {reason}.")

    def require_rows(self, is_valid: Array, reason: str) -> None:
        """Raise an InputError for the first row in which `is_valid`, (row_count,), is false."""
        if not np.all(is_valid):
            self.raise_row_error(int(np.argmin(is_valid)), reason)

    @property
    def has_row_counter(self) -> bool:
        """Whether the first column counts the rows, starting from 0 or 1."""
        first_column = self.values[:, 0]
        counter = first_column[0] + np.arange(len(self))
        return bool(len(self) > 1 and first_column[0] in (0, 1) and (first_column == counter).all())

    @property
    def has_index_column(self) -> bool:
        """Whether the first column is an index, which the header leaves unnamed as pandas does."""
        uncommented_lines = [text for text in map(strip_markup, self.preamble) if text]
        if not uncommented_lines or self.column_count == 1:
            return False
        first_name, *other_names = split_cells(uncommented_lines[-1], self.separator)
        if len(other_names) == self.column_count - 1:
            return all(other_names) and first_name.lower() in ("", "index", "unnamed: 0")
        return len(other_names) == self.column_count - 2 and self.has_row_counter

    @property
    def data_columns(self) -> list[int]:
        """The indices of the columns that are neither empty nor row labels."""
        start = max(self.numeric_columns.start, self.has_index_column)
        return [column for column in range(start, self.column_count) if any(self.cells[:, column])]

    def get_text_column(self, column: int) -> list[str]:
        """Return the cells of the column with the zero-based index `column`."""
        return list(self.cells[:, column])

    def get_numeric_column(
        self, column: int, row_mask: Array | None = None, allow_infinite: bool = False
    ) -> Array:
        """Return the values of one column, (row_count,), and reject a cell that is not a number.

        If `row_mask`, (row_count,), is given, only the rows in which it is true are validated.
        """
        values = self.values[:, column]
        is_valid = ~np.isnan(values) if allow_infinite else np.isfinite(values)
        if row_mask is not None:
            is_valid |= ~row_mask
        invalid_cell = self.cells[is_valid.argmin(), column]
        description = f"'{invalid_cell}'" if invalid_cell else "the empty cell"
        self.require_rows(is_valid, f"{description} in column {column + 1} is not a finite number")
        return values

    def get_positive_column(self, column: int, quantity: str) -> Array:
        """Return one column of positive numbers. `quantity` names them in the error message."""
        values = self.get_numeric_column(column)
        self.require_rows(values > 0, f"the {quantity} in column {column + 1} must be positive")
        return values

    def to_matrix(self) -> Array:
        """Return the values of the `data_columns`, (row_count, len(data_columns))."""
        columns = self.data_columns or [0]
        return np.column_stack([self.get_numeric_column(column) for column in columns])


def read_table(path: str | Path, max_bytes: int = -1) -> Table:
    """Read a table of any layout. If `max_bytes` is positive, read only its leading rows."""
    return Table(Path(path), read_lines(path, max_bytes))


def read_numeric_table(path: str | Path) -> Array:
    """Return the data columns of a table, (row_count, column_count).

    A large file of plain numbers is parsed by NumPy, so that its cells are never held as text.
    """
    sample = read_table(path, LAYOUT_SAMPLE_BYTES)
    path = Path(path).expanduser()
    if path.stat().st_size <= LAYOUT_SAMPLE_BYTES:
        return sample.to_matrix()
    first_column = sample.data_columns[0]
    label_converters = dict.fromkeys(range(first_column), lambda _: 0)
    # A file that NumPy rejects is either unusual or malformed. The general reader determines which.
    with contextlib.suppress(ValueError):
        values = np.loadtxt(
            path,
            delimiter=None if sample.separator == " " else sample.separator,
            comments=None,
            skiprows=len(sample.preamble),
            converters=label_converters or None,
            ndmin=2,
            encoding="utf-8-sig",
        )[:, first_column:]
        if np.isfinite(values.sum()):
            return values
    return read_table(path).to_matrix()


def _select_data_lines(raw_lines: list[str]) -> dict[int, str]:
    """Return the uncommented lines from the first data line to the last, by line number."""
    lines = {
        number: line for number, line in enumerate(map(strip_markup, raw_lines), start=1) if line
    }
    data_line_numbers = [number for number, line in lines.items() if is_data_line(line)]
    if not data_line_numbers:
        return {}
    if len(data_line_numbers) > 1 and _is_pandas_default_header(lines[data_line_numbers[0]]):
        del data_line_numbers[0]

    first_number = data_line_numbers[0]
    data_line_numbers += [
        number
        for number, line in lines.items()
        if number > first_number and re.match(r"\s*\d", line)
    ]
    middle_line = lines[data_line_numbers[len(data_line_numbers) // 2]]
    middle_cells = split_cells(middle_line, detect_separator(middle_line))
    if sum(bool(NUMERIC_TOKEN_PATTERN.fullmatch(cell)) for cell in middle_cells) == 1:
        # With a single numeric column, no neighbouring cell identifies a malformed value as data.
        data_line_numbers += [
            number
            for number, line in lines.items()
            if number > first_number or re.search(r"(^|\s)\d", line)
        ]

    start = min(data_line_numbers)
    end = max(data_line_numbers)
    # Concatenated files repeat their header.
    header_lines = {line for number, line in lines.items() if number < start}
    return {
        number: line
        for number, line in lines.items()
        if start <= number <= end and line not in header_lines
    }


def _is_pandas_default_header(line: str) -> bool:
    """Return whether `line` is the 0, 1, 2, ... that pandas writes for unnamed columns."""
    names = re.findall(r'[^\s,;"]+', line)
    is_counter = names == [str(index) for index in range(len(names))]
    return is_counter and bool(re.search(r"[,;\t]|^ ", line))


def _align_rows(rows: list[list[str]], separators: list[str]) -> list[list[str]]:
    """Align the rows' columns, by dropping padding tabs and joining labels of several words."""
    if len({len(row) for row in rows}) > 1:
        rows = [
            list(filter(None, row)) if separator == "\t" else row
            for row, separator in zip(rows, separators)
        ]
    label_lengths = [_count_label_cells(row) for row in rows]
    min_label_length = min(filter(None, label_lengths), default=0)
    for row, label_length, separator in zip(rows, label_lengths, separators):
        if separator == " " and label_length > min_label_length:
            joined_count = label_length - min_label_length + 1
            row[:joined_count] = [" ".join(row[:joined_count])]
    return rows


def _count_label_cells(row: list[str]) -> int:
    """Return the number of cells before the first numeric token, or 0 if there is no such token."""
    return next(
        (index for index, cell in enumerate(row) if NUMERIC_TOKEN_PATTERN.fullmatch(cell)), 0
    )


def _match_cells(pattern: re.Pattern[str], cells: Array) -> Array:
    """Return a boolean array that is true where `pattern` matches the whole cell."""
    return np.frompyfunc(pattern.fullmatch, 1, 1)(cells).astype(bool)
