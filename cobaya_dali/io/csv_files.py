"""Read and write CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cobaya_dali.io.atomic import write_text

# A spreadsheet evaluates a cell that starts with one of these characters as a formula.
FORMULA_PREFIXES = tuple("=+-@\t\r")


def write_csv(rows: Iterable[Iterable[Any]], path: Path) -> None:
    """Write `rows` to `path`, escaping any text that a spreadsheet would evaluate as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_formula(value) for value in row] for row in rows)
    write_text(path, buffer.getvalue())


def read_csv(path: Path) -> list[list[str]]:
    """Return the cells of a file that `write_csv` wrote, with any escapes left in place."""
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value
