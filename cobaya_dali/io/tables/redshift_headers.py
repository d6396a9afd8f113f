"""Infer the role of each column of an n(z) table from its name.

Patterns match whole column names, in lower case and without spaces, underscores or periods.
"""

import re

from cobaya_dali.io.tables.columns import REDSHIFT_COLUMN
from cobaya_dali.io.tables.headers import find_header, matches_name, normalize_header
from cobaya_dali.io.tables.table import Table


def _build_redshift_pattern(qualifiers: str) -> str:
    """Return the pattern of a redshift with one of `qualifiers`, such as z_low or binstart."""
    noun = r"(z|redshift|bin|edge)s?"
    return rf"({noun}){{1,3}}({qualifiers})({noun})?|({qualifiers})({noun}){{0,3}}"


LOWER_EDGE_PATTERN = (
    _build_redshift_pattern(r"min(imum)?|lo(w(er)?)?|l|start|left|inf|from") + "|z1"
)
UPPER_EDGE_PATTERN = (
    _build_redshift_pattern(r"max(imum)?|hi(gh(er)?)?|h|u(p(per)?)?|end|stop|right|sup") + "|z2"
)
_CENTER_PATTERN = (
    _build_redshift_pattern(r"mid(dle|point)?|c(en(t(re|er|ral)?)?)?|ctr|mean|true|grid")
    + f"|{REDSHIFT_COLUMN.pattern}"
)
# The name pattern for each role that a column of redshifts can have in a row's interval.
_ROLE_PATTERNS = {
    "lower_edge": LOWER_EDGE_PATTERN,
    "center": _CENTER_PATTERN,
    "upper_edge": UPPER_EDGE_PATTERN,
}
# Quantities that surveys tabulate in addition to n(z), or instead of it.
_OTHER_QUANTITY_PATTERN = (
    r".*(err|sig|std|unc|cum|cdf|tot|sum|comb|bias|log|edge).*|.*(all|var(iance)?|cov)[\d()z]*"
    r"|(ln|all|var|cov|delta).*|(b|e|dn|sd|rms|index|row|id|chi)(\(z\))?\d*(\(z\))?"
)
_DISTRIBUTION_PATTERN = (
    r"(n|p|nz|pz|nofz|pdf|bin|dn/?dz|density|counts?|weights?|hist(ogram)?)(\(z\))?"
)
# Bins may be named after their tracers instead of being numbered.
_TRACER_PATTERN = r"bgs|lrg|elg|qso|lbg|lae|lowz|cmass|red|blue|redmagic|maglim"
_NUMBERED_NAME_PATTERN = r"\D+\d.*"
_BIN_NUMBER_PATTERN = r"\d+(?:\.\d+)?"


def find_distribution_header(table: Table) -> list[str]:
    """Return one name for each column, or an empty list if the table has no header."""
    patterns = [
        "|".join(_ROLE_PATTERNS.values()),
        _DISTRIBUTION_PATTERN,
        _TRACER_PATTERN,
        _OTHER_QUANTITY_PATTERN,
        _NUMBERED_NAME_PATTERN,
    ]
    return find_header(table, patterns)


def find_redshift_columns(table: Table, names: list[str]) -> dict[str, int]:
    """Return the index of each redshift column by its role: lower_edge, center or upper_edge."""
    columns = {}
    for role, pattern in _ROLE_PATTERNS.items():
        indices = [index for index, name in enumerate(names) if matches_name(name, pattern)]
        if len(indices) > 1:
            quoted_names = " or ".join(f"'{names[index]}'" for index in indices)
            table.raise_row_error(0, f"the redshift could be {quoted_names}; keep one")
        if indices:
            columns[role] = indices[0]
    if not columns:
        quoted_names = " or ".join(f"'{name}'" for name in names if name)
        table.raise_row_error(
            0,
            f"the redshift is not understood from {quoted_names}; name its column z, or z_low if "
            "it is the lower edge of each row's interval",
        )
    return columns


def order_bin_columns(table: Table, names: list[str], columns: list[int]) -> list[int]:
    """Return `columns` sorted by bin number, and reject a name that is not that of a bin.

    The names of several bins must differ only in their numbers, or else all be tracers. That rule
    excludes errors, totals and other quantities, whatever they are called.
    """
    for column in columns:
        if matches_name(names[column], _OTHER_QUANTITY_PATTERN):
            table.raise_row_error(
                0, f"the column '{names[column]}' is no bin's n(z); remove or convert it"
            )
    if len(columns) < 2 or all(matches_name(names[column], _TRACER_PATTERN) for column in columns):
        return columns

    normalized_names = [normalize_header(names[column]) for column in columns]
    stems = [re.sub(rf"{_BIN_NUMBER_PATTERN}|[\s_]", "", name) for name in normalized_names]
    bin_numbers = [re.findall(_BIN_NUMBER_PATTERN, name) for name in normalized_names]
    for stem, numbers in zip(stems, bin_numbers):
        if stem != stems[0] or not numbers or bin_numbers.count(numbers) != 1:
            quoted_names = ", ".join(f"'{names[column]}'" for column in columns)
            table.raise_row_error(
                0,
                f"the columns {quoted_names} may not all be bins; remove any that is not, and "
                "name the bins n_1, n_2 and so on",
            )
    sort_keys = {column: list(map(float, numbers)) for column, numbers in zip(columns, bin_numbers)}
    return sorted(columns, key=lambda column: sort_keys[column])
