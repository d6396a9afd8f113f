"""Find the line above a table that holds its column names, and distinguish it from free text.

A `patterns` argument is a sequence of regular expressions for the expected column names, in the
form that `matches_name` takes. The first is that of the abscissa: the redshift or the multipole.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cobaya_dali.io.tables.lines import SEPARATORS, TYPOGRAPHY_TO_ASCII, split_cells, strip_markup
from cobaya_dali.io.tables.table import Table

# Words that occur in sentences, but not as column names.
_STOP_WORD = r"an|and|are|as|at|by|for|in|is|not|of|on|the|then|to|versus|vs\.?|was|were|with"
# Names of annotation columns, which a header may keep after the columns have been deleted.
_ANNOTATION_NAME = r"(ref(erence)?s?|source|survey|method|notes?)?"
# Text in square or round brackets.
_BRACKETED = r"\[[^]]*]|\([^)]*\)"
# The units that identify a line of units below the column names.
_UNIT = r"\\?%|\b(per ?cent|mas|arc(sec|min)|deg|[mg]pc|(k?m|1)/s\S*|\w?k\^?2)\b"
# Font and spacing commands of LaTeX and Markdown.
_FONT_MARKUP = r"\\(mathrm|mathbf|textbf|textrm|text|rm|left|right|[,;!])|[\\{}]|^\*\*|\*\*$"
# Converts symbols to the spelling that the patterns use.
_SYMBOLS_TO_ASCII = str.maketrans(
    {"[": "(", "]": ")", "\N{MINUS SIGN}": "-", "\N{GREEK SMALL LETTER SIGMA}": "sigma"}
    | dict(zip("θδρμπφκ⊥∥", ["theta", "delta", "rho", "mu", "pi", "phi", "kappa", "perp", "par"]))
    | {"\N{GREEK SMALL LETTER ALPHA}": "alpha"}
)


class _HeaderRank(NamedTuple):
    """The criteria by which candidate headers are ranked, in order of precedence."""

    is_uncommented: bool
    known_name_count: int
    fits_columns: bool
    line_index: int


def normalize_header(name: str) -> str:
    """Return a column name in lower case without markup. Units, powers and brackets are kept."""
    text = unicodedata.normalize("NFKC", name).lower().translate(_SYMBOLS_TO_ASCII)
    return re.sub(_FONT_MARKUP, "", text)


def matches_name(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches all of a normalized name, ignoring spaces, "_" and "."."""
    return bool(re.fullmatch(pattern, re.sub(r"[\s_.]", "", normalize_header(name))))


def is_known_quantity(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` is an expected quantity or a function of one, as log10(H) is."""
    match = re.match(r"(log|ln|sqrt|[\W\d_])*([a-z]*)", normalize_header(name))
    return any(
        matches_name(name, pattern) or (match and matches_name(match[2], pattern))
        for pattern in patterns
    )


def generate_header_splits(line: str) -> Iterator[list[str]]:
    """Yield each plausible way to split a line, which may be a comment, into column names."""
    uncommented = re.sub(
        r'^("?)\s*(#[# ]*|%+|!+|//+) *', r"\1", line.translate(TYPOGRAPHY_TO_ASCII)
    )
    # Remove a leading label such as "Columns:", a trailing attribution, and column numbers.
    text = re.sub(
        r"^(columns?|cols?|format|data|names|parameters)\s*[:=]|\s+from\s.*|\b\d+:(?=\w)",
        "",
        strip_markup(uncommented),
        flags=re.I,
    )
    # The default column numbers of pandas are not names.
    if not re.search(r"[^\d\s,;]", text):
        return
    if re.fullmatch(r"(\s*\[[^]]*])+\s*", text):
        yield re.findall(r"\[([^]]*)]", text)
    for separator in SEPARATORS:
        if separator in text:
            names = split_cells(text, separator)
            yield names
            yield list(filter(None, names))
    yield re.split(r"\s{2,}(?![\s[(])", text.strip())
    # Brackets and operators belong to the preceding name.
    unquoted = re.sub("[\"']", "", text)
    yield re.findall(rf"(?:\s*(?:{_BRACKETED})|\s*[/=]\s*|\s+\*\s+|\S)+", unquoted)


def find_header(table: Table, patterns: Sequence[str]) -> list[str]:
    """Return a name for each column, including its unit, or an empty list if there is no header.

    An uncommented line is preferred, then the line with the most known names, then one with a name
    for each column, then the line nearest to the data.
    """
    candidates = list(_generate_candidates(table, patterns))
    if not candidates:
        return []
    rank, names = max(candidates, key=lambda candidate: candidate[0])
    names += [""] * (table.column_count - len(names))
    for line in table.preamble[rank.line_index + 1 :]:
        names = _append_units(table, names, line)
    return names


def _generate_candidates(
    table: Table, patterns: Sequence[str]
) -> Iterator[tuple[_HeaderRank, list[str]]]:
    """Yield the rank and the column names of each split of a preamble line that may be a header."""
    for line_index, line in enumerate(table.preamble):
        is_uncommented = bool(strip_markup(line))
        is_delimited = is_uncommented and table.separator != " " and table.separator in line
        for names in generate_header_splits(line):
            aligned_names = _align_names(table, names, patterns)
            fits_columns = table.numeric_columns.stop <= len(aligned_names) <= table.column_count
            if fits_columns:
                if not _is_header(names, patterns, is_uncommented, is_delimited):
                    continue
            elif _starts_like_header(names, patterns):
                # Surplus words are kept in the last name, so that the caller can reject them.
                last_column = table.column_count - 1
                aligned_names[last_column:] = [" ".join(aligned_names[last_column:])]
            else:
                continue
            known_count = sum(is_known_quantity(name, patterns) for name in aligned_names)
            yield _HeaderRank(is_uncommented, known_count, fits_columns, line_index), aligned_names


def _align_names(table: Table, names: list[str], patterns: Sequence[str]) -> list[str]:
    """Match `names` to the table's columns, by inserting, dropping and joining names.

    Row labels, an index, empty columns and errors after a plus-minus sign may all lack a name.
    """
    aligned = [part.strip() for name in names for part in name.split("±")]
    numeric_columns = table.numeric_columns
    has_extra_name = len(aligned) == table.column_count + 1
    if has_extra_name and aligned[0].isupper() and matches_name(aligned[1], patterns[0]):
        # Moresco's tables have the tag CC before their column names.
        return aligned[1:]

    missing_count = numeric_columns.stop - len(aligned) - len(table.plus_minus_columns)
    if 0 < missing_count <= max(numeric_columns.start, table.has_row_counter):
        aligned = [""] * missing_count + aligned
    for column in table.plus_minus_columns:
        name = aligned[column] if column < len(aligned) else ""
        if not is_known_quantity(name, patterns):
            aligned.insert(column, "error")
    for column in range(numeric_columns.stop):
        if len(aligned) < numeric_columns.stop and not any(table.get_text_column(column)):
            aligned.insert(column, "")
    while len(aligned) > table.column_count and matches_name(aligned[-1], _ANNOTATION_NAME):
        aligned.pop()

    # Whitespace also separates the words of one name, such as "Hubble parameter".
    for index in reversed(range(1, len(aligned))):
        joined = f"{aligned[index - 1]} {aligned[index]}"
        is_one_name = any(
            matches_name(aligned[index - 1], pattern) and matches_name(joined, pattern)
            for pattern in patterns
        )
        has_surplus = len(aligned) > table.column_count
        if has_surplus and is_one_name and matches_name(aligned[0], patterns[0]):
            aligned[index - 1 : index + 1] = [joined]
    return aligned


def _is_header(
    names: list[str], patterns: Sequence[str], is_uncommented: bool, is_delimited: bool
) -> bool:
    """Distinguish column names from free text that happens to have one word for each column.

    `is_delimited` means that the line uses the same explicit separator as the data.
    """
    if any(re.fullmatch(_STOP_WORD, name.strip()) for name in names):
        return False
    if is_delimited and sum(map(bool, names)) > 1:
        return True
    if "and" in " ".join(names[:2]).split():
        return False
    # A short symbol for the abscissa, such as z or ell, does not start a sentence.
    if matches_name(names[0], patterns[0]) and len(names[0]) <= len("ells"):
        return True
    unknown_names = [name for name in names if not is_known_quantity(name, patterns)]
    known_count = len(names) - len(unknown_names)
    if any(re.search(r"[a-z]{4}", name) for name in unknown_names):
        return known_count > 1 and any(is_known_quantity(name, patterns[:1]) for name in names)
    return known_count >= (1 if is_uncommented else 2)


def _starts_like_header(names: list[str], patterns: Sequence[str]) -> bool:
    """Recognize a header with too many or too few names for the columns by its first names."""
    words = " ".join(names).split()
    if len(names) < 2 or "and" in words or not matches_name(names[0], patterns[0]):
        return False
    is_known = [is_known_quantity(name, patterns) for name in names[1:]]
    if any(re.fullmatch(_STOP_WORD, word) for word in words):
        return is_known[0] and sum(is_known) >= min(2, len(is_known))
    return any(is_known)


def _append_units(table: Table, names: list[str], line: str) -> list[str]:
    """Append each unit in `line` to its column's name, if `line` holds nothing but units."""
    for units in (*generate_header_splits(line), re.findall(rf"{_BRACKETED}|[^\s#]+", line)):
        has_only_units = all(
            re.fullmatch(rf"{_BRACKETED}|-*|{_UNIT}", unit.strip(), re.I) for unit in units
        )
        if has_only_units and re.search(_UNIT, " ".join(units), re.I):
            # Whitespace cannot mark the abscissa's missing unit, so align the units to the right.
            leading_blanks = [""] * (table.numeric_columns.stop - len(units))
            padded_units = leading_blanks + units + [""] * table.column_count
            return [f"{name} {unit.strip('- ')}".strip() for name, unit in zip(names, padded_units)]
    return names
