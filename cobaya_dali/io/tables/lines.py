"""Read the lines of a text table, detect which of them hold data, and split them into cells."""

import csv
import re
from pathlib import Path

from cobaya_dali.errors import InputError

# Size limit for a text file, whose lines are all held in memory.
MAX_FILE_BYTES = 500 * 2**20
# Cell separators other than whitespace, in order of precedence.
SEPARATORS = "&|;\t,"
# A number with a decimal point or a decimal comma. Fortran writes exponents as in 1D-3.
NUMBER_PATTERN = re.compile(r"[-+]?((\d+([.,]\d+|\.)?|[.,]\d+)([ed][-+]?\d+)?|inf(inity)?)", re.I)
# The spellings of a missing value.
_MISSING_VALUE = r"[-+]?nan|n/?a|null|none|missing|\?|-{1,2}|\.{3}|#[a-z].+"
# A token that is meant as a number, even if malformed: 0.05*, 69(12) or n/a, but not 100*theta_s.
NUMERIC_TOKEN_PATTERN = re.compile(
    rf"{NUMBER_PATTERN.pattern}|{_MISSING_VALUE}|[-+<>~]?(\d*\.\d.*|\d[^a-z]*([a-z][^a-z]*)?)", re.I
)
# The start of a cell that holds several numbers, because it was split at the wrong separator.
_JOINED_NUMBERS_PATTERN = re.compile(
    rf"({NUMBER_PATTERN.pattern})[\s{SEPARATORS}]+([-+]?\.?\d|$)", re.I
)
# A comment. Neither a spreadsheet's #N/A nor a name such as "Field #3" starts one.
_COMMENT_PATTERN = re.compile(
    r'^[\s"]*(%|!|//|#(?!N/A|NAME\?|[A-Z/0]+!)).*|#(?!\d|N/A|NAME\?|[A-Z/0]+!).*'
)
# Row terminators, rules, environment commands and borders of LaTeX and Markdown tables.
_MARKUP_PATTERN = re.compile(
    r"\\\\(\s|\[|%|\\|$).*|\\(hline|toprule|midrule|bottomrule)"
    r"|^(?=.*([-=]{3}|-[|:,;\s]+-))[-=+|:,;\s]*$"
    r"|^\s*\\(begin|end|caption|label|centering|cline|vspace|setlength|renewcommand)\b[^&]*$"
    r"|^\s*\||\|\s*$"
)
# The spellings of a plus-minus sign.
_PLUS_MINUS_PATTERN = re.compile(r" *(\N{PLUS-MINUS SIGN}|\+/?-|\\pm) *")
# Dates, years, and the numbers of tables and preprints, none of which count as data.
_CITATION_PATTERN = re.compile(
    r"\b\d{1,4}([-/.])\d\d?\1\d{2,4}\b([ T]\d\d:[\d:]+)?|(?<=[ (])(19|20)\d\d\b(?!\.\d)"
    r"|\b(table|arxiv)\W*[\d.]+",
    re.I,
)
# Converts typographic characters to ASCII, and drops the delimiters of LaTeX's math mode.
TYPOGRAPHY_TO_ASCII = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "$": None})


def read_lines(path: str | Path, max_bytes: int = -1) -> list[str]:
    """Read the lines of a UTF-8 file, without their terminators.

    If `max_bytes` is positive, stop after the line that reaches that offset.
    """
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for text files.")
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            lines = stream.readlines(max_bytes)
    except OSError as error:
        raise InputError(f"Cannot read {path.absolute()}: {error.strerror}.") from error
    if any("\0" in line for line in lines):
        raise InputError(f"{path} is not UTF-8 text. Save it as plain text or CSV, in UTF-8.")
    return [line.rstrip("\n") for line in lines]


def strip_markup(line: str) -> str:
    """Remove a line's comment and its LaTeX or Markdown markup, and normalize plus-minus signs.

    The result is empty if only separators remain.
    """
    text = _COMMENT_PATTERN.sub("", line).translate(TYPOGRAPHY_TO_ASCII)
    text = _MARKUP_PATTERN.sub("", text)
    # Quotation marks are not stripped, because pandas writes a lone missing value as "".
    if not text.strip(SEPARATORS + " "):
        return ""
    return _PLUS_MINUS_PATTERN.sub("±", text)


def is_data_line(text: str) -> bool:
    """Return whether `text` is a data line, possibly malformed, rather than a caption or footer.

    A data line starts with a decimal number, or has two adjacent numeric tokens, three in total,
    or at least as many numeric tokens as words.
    """
    text = _CITATION_PATTERN.sub(" cited ", text)
    text = re.sub(r"\\[a-z]+\{", " ", text)
    # One character for each token: "n" for a numeric token and "w" for a word.
    token_types = ""
    for token in re.split(rf'[\s{SEPARATORS}=±"]+', text):
        unprefixed = re.sub(r"^\W+", "", token)
        if NUMERIC_TOKEN_PATTERN.fullmatch(token) or NUMERIC_TOKEN_PATTERN.fullmatch(unprefixed):
            token_types += "n"
        elif re.search(r"\w", token):
            token_types += "w"
    numeric_count = token_types.count("n")
    word_count = token_types.count("w")
    if not word_count:
        return numeric_count > 0 or text == '""'
    if not numeric_count or not re.search(r"\d", text):
        return False
    starts_with_decimal = bool(re.match(r"\W*\d*\.\d", text))
    return starts_with_decimal or "nn" in token_types or numeric_count >= min(word_count, 3)


def split_cells(text: str, separator: str) -> list[str]:
    """Split a line into cells. A space as the `separator` stands for any run of whitespace."""
    if separator == " ":
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', text)]
    # An unmatched quotation mark would merge all the cells after it.
    if text.count('"') % 2:
        text = text.replace('"', "")
    reader = csv.reader([text], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def detect_separator(text: str) -> str:
    """Return the first of `SEPARATORS` that isolates a number and leaves no two in one cell.

    If none does, return a space.
    """
    for separator in SEPARATORS:
        if separator not in text:
            continue
        cells = split_cells(text.replace("±", separator), separator)
        text_cells = [cell for cell in cells if not NUMBER_PATTERN.fullmatch(cell)]
        has_number = len(text_cells) < len(cells)
        if has_number and not any(_JOINED_NUMBERS_PATTERN.match(cell) for cell in text_cells):
            return separator
    return " "
