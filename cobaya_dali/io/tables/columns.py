"""Identify the columns of a table: by name if it has a header, and otherwise by position."""

import re
from dataclasses import dataclass

import numpy as np

from cobaya_dali.io.tables.headers import (
    find_header,
    generate_header_splits,
    matches_name,
    normalize_header,
)
from cobaya_dali.io.tables.table import Table

# Trailing integers in this range are taken for the years of citations, and not for data.
_CITATION_YEARS = range(1900, 2100)
# The `quantity` of a column of standard deviations.
_ERROR_QUANTITY = "error"


@dataclass(frozen=True)
class ColumnSpec:
    """The names by which a header may refer to one quantity.

    Attributes
    ----------
    quantity, example_name : str
        The description of the quantity and one valid column name, for error messages.
    name_patterns : tuple of str
        Regular expressions in order of preference. Each matches a whole column name, in lower
        case and without spaces or underscores.
    """

    quantity: str
    example_name: str
    name_patterns: tuple[str, ...]

    @property
    def pattern(self) -> str:
        """A regular expression that matches any of the names."""
        return "|".join(self.name_patterns)


def build_unit_pattern(name_pattern: str, unit_pattern: str) -> str:
    """Return the pattern of a name that is optionally followed by its unit."""
    return rf"({name_pattern})([,/]?(in)?({unit_pattern})|\((in)?({unit_pattern})\))?"


# The spellings of "standard deviation".
SIGMA_PATTERN = r"(1-?sigma)?(sig(ma)?|err(or)?s?|unc(ert(aint(y|ies))?)?|std(dev)?|sd)|1-?sigma"


def _build_error_spec(name: str, unit: str, example_name: str) -> ColumnSpec:
    """Return the specification of the error of a quantity, given the patterns `name` and `unit`.

    A total error is preferred, then an unqualified one. The only partial error that is accepted is
    the statistical one.
    """
    error = (
        rf"({SIGMA_PATTERN})(on|of|in)?({name}|\(({name})\))?"
        rf"|({name})({SIGMA_PATTERN})|(d|delta|e|s)({name})"
    )
    error = build_unit_pattern(rf"({error})(\(1-?sigma\))?", unit)
    total = build_unit_pattern(rf"({error}),?(tot(al)?|\(tot(al)?\))|tot(al)?({error})", unit)
    statistical = total.replace("tot(al)?", "stat(istical)?(only)?")
    return ColumnSpec(_ERROR_QUANTITY, example_name, (total, error, statistical))


_RATE_NAME = r"h(z|\(z\))?(obs|data)?(\(z\))?|hubble(rate|param(eter)?)?(h?\(z\)|h)?|rate|value"
_RATE_UNIT = r"km/?s(ec)?/?mpc|km/\(s\W?mpc\)|km(/s|s\^?-1)(/mpc|mpc\^?-1)"
_SIZE_NAME = r"theta(obs)?(\(z\))?|(angular)?size|value"
_SIZE_UNIT = r"mas|milliarcsec(onds?)?"
_SOUND_HORIZON_NAME = r"(r[sd]|rdrag)([,^]?fid(ucial)?)?|(fiducial)?soundhorizon"

REDSHIFT_COLUMN = ColumnSpec(
    "redshift", "z", (r"z(eff|mean|obs|cmb|cc|mid)?|redshifts?(z|\(z\))?",)
)
HUBBLE_RATE_COLUMN = ColumnSpec(
    "Hubble rate", "H [km/s/Mpc]", (build_unit_pattern(_RATE_NAME, _RATE_UNIT),)
)
HUBBLE_RATE_ERROR_COLUMN = _build_error_spec(_RATE_NAME, _RATE_UNIT, "sigma_H [km/s/Mpc]")
ANGULAR_SIZE_COLUMN = ColumnSpec(
    "size", "theta [mas]", (build_unit_pattern(_SIZE_NAME, _SIZE_UNIT),)
)
ANGULAR_SIZE_ERROR_COLUMN = _build_error_spec(_SIZE_NAME, _SIZE_UNIT, "sigma_theta [mas]")
LUMINOSITY_COLUMN = ColumnSpec(
    "luminosity", "L", (build_unit_pattern(r"l|lum(inosity)?", r"(1e|10\^)27w/hz"),)
)
VALUE_COLUMN = ColumnSpec("value", "value", (r"value(atz)?|val|mean|measurement|data",))
QUANTITY_COLUMN = ColumnSpec("quantity", "quantity", (r"quantity|type|kind|observable",))
SOUND_HORIZON_COLUMN = ColumnSpec(
    "sound horizon", "rs_fid [Mpc]", (build_unit_pattern(_SOUND_HORIZON_NAME, "mpc"),)
)
# Names of variances, weights, logarithms and relative errors.
_NOT_STANDARD_DEVIATION = (
    r"(var(iance)?s?|weights?|(log|ln|1/|rel|frac).*|.*(%|percent).*)|.*sigma(\^|\*\*)?2.*"
    rf"|({SIGMA_PATTERN})(\^|\*\*)?2.*"
)


def find_column_names(table: Table, *specs: ColumnSpec) -> list[str]:
    """Return the name of each column of `table`, or an empty list if it has no header.

    The first of `specs` is the abscissa: the redshift or the multipole.
    """
    return find_header(table, [spec.pattern for spec in specs])


def find_column_indices(table: Table, *specs: ColumnSpec) -> list[int]:
    """Return the index of the column of each of `specs`.

    Without a header, these must be the table's only numeric columns, and in the same order.
    """
    names = find_column_names(table, *specs)
    if names:
        indices = [find_named_column(table, names, spec) for spec in specs]
        last_index = max(index for index, name in enumerate(names) if name)
    else:
        skips_counter = table.has_row_counter and len(table.numeric_columns) == len(specs) + 1
        first_index = 1 if skips_counter else 0
        indices = [index for index in table.data_columns if index >= first_index][: len(specs)]
        last_index = max(indices, default=0)

    # Unnamed extra numbers make the assignment ambiguous, unless they are the years of citations.
    trailing = table.values[:, last_index + 1 : max(table.numeric_columns.stop, last_index + 2)]
    follows_number = ~np.isnan(table.values[:, [last_index]])
    is_extra = ~np.isnan(trailing) & ~np.isin(trailing, _CITATION_YEARS) & follows_number
    if len(indices) < len(specs) or is_extra.any():
        quantities = ", ".join(spec.quantity for spec in specs)
        table.raise_row_error(
            int(is_extra.any(axis=1).argmax()),
            f"there are {table.column_count} columns, but they should be {quantities}, or have a "
            "header that names each",
        )
    return indices


def find_named_column(table: Table, names: list[str], spec: ColumnSpec) -> int:
    """Return the index of the one column whose name matches `spec`.

    Raises InputError, quoting the names, if there is no such column or more than one.
    """
    matching_names: list[str] = []
    for pattern in spec.name_patterns:
        matching_names = [name for name in names if matches_name(name, pattern)]
        if matching_names:
            break
    if not matching_names:
        quoted_names = " or ".join(f"'{name}'" for name in names if name)
        table.raise_row_error(
            0,
            f"the {spec.quantity} is not understood from {quoted_names}; give it a column such as "
            f"'{spec.example_name}', converting the values if necessary",
        )
    if spec.quantity == _ERROR_QUANTITY:
        # A partial error must not be used merely because a fuller one has an unrecognized name.
        is_statistical = "stat" in normalize_header(matching_names[0])
        fuller_error_pattern = "tot|sys|err|sig" if is_statistical else "tot"
        matching_names += [
            name
            for name in names
            if name not in matching_names
            and re.search(fuller_error_pattern, normalize_header(name))
        ]
    if len(matching_names) > 1:
        quoted_names = " or ".join(f"'{name}'" for name in matching_names)
        table.raise_row_error(0, f"the {spec.quantity} could be {quoted_names}; keep one")
    return names.index(matching_names[0])


def require_standard_deviations(table: Table) -> None:
    """Reject a single column of errors whose name implies variances, fractions or logarithms."""
    for line in table.preamble:
        for names in generate_header_splits(line):
            if len(names) != 1:
                continue
            name = names[0]
            name_without_unit = re.sub(r"\s*[(\[].*", "", name)
            is_one_word = len(name_without_unit.split()) == 1
            if is_one_word and matches_name(name, _NOT_STANDARD_DEVIATION):
                table.raise_row_error(
                    0, f"the column name '{name}' is not that of standard deviations"
                )
