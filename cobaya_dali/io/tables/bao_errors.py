"""Read the table of forecast errors of an anisotropic BAO survey."""

from pathlib import Path

import numpy as np

from cobaya_dali.io.tables.columns import (
    REDSHIFT_COLUMN,
    SIGMA_PATTERN,
    ColumnSpec,
    build_unit_pattern,
    find_column_indices,
    find_column_names,
)
from cobaya_dali.io.tables.headers import matches_name
from cobaya_dali.io.tables.table import read_table
from cobaya_dali.numerics.arrays import Array

# Cosmic variance keeps any survey's largest error above this, so smaller values are fractions.
MIN_LARGEST_ERROR_PERCENT = 0.1


def _build_relative_error_pattern(quantity_pattern: str) -> str:
    """Return the pattern of names such as DM, err_DM/rd and sigma(DM/rd)/(DM/rd) [%]."""
    quantity = rf"({quantity_pattern}|\(({quantity_pattern})\))"
    error = rf"({SIGMA_PATTERN}|d|delta)?(ln)?{quantity}(/{quantity})?({SIGMA_PATTERN})?"
    return build_unit_pattern(error, "%|percent|pct")


_SOUND_HORIZON = r"(r[sd]|rdrag|s)"
_OVER_SOUND_HORIZON = rf"((/|over)?{_SOUND_HORIZON})?"
_TRANSVERSE_ERROR = _build_relative_error_pattern(
    rf"d[am]{_OVER_SOUND_HORIZON}|(alpha|a)?(perp|trans(verse)?)"
)
_RADIAL_ERROR = _build_relative_error_pattern(
    rf"dh{_OVER_SOUND_HORIZON}|(alpha|a)?(par(allel)?|radial|los)"
)
_HUBBLE_RATE_ERROR = _build_relative_error_pattern(rf"h(z|\(z\))?(\*?{_SOUND_HORIZON})?")
_CORRELATION = r"(r|rho|corr(elation)?)(coeff?(icient)?|off|\(?d?[am],?d?h\)?)?"
_COLUMN_SPECS = (
    REDSHIFT_COLUMN,
    ColumnSpec("D_M error", "sigma_DM [%]", (_TRANSVERSE_ERROR,)),
    ColumnSpec("D_H error", "sigma_DH [%]", (f"{_RADIAL_ERROR}|{_HUBBLE_RATE_ERROR}",)),
    ColumnSpec("correlation", "rho", (_CORRELATION,)),
)


def read_bao_errors(path: str | Path) -> tuple[Array, Array, Array]:
    """Read a table of redshifts, errors of D_M and D_H in per cent, and their correlations.

    Returns
    -------
    redshifts : (bin_count,) array
    relative_errors : (2, bin_count) array
        The errors of D_M and D_H, as fractions.
    correlations : (bin_count,) array
        The correlation coefficient of D_M and D_H.
    """
    table = read_table(path)
    redshift_column, transverse_column, radial_column, correlation_column = find_column_indices(
        table, *_COLUMN_SPECS
    )
    percent_errors = np.array(
        [
            table.get_positive_column(column, "error")
            for column in (transverse_column, radial_column)
        ]
    )
    if percent_errors.max() < MIN_LARGEST_ERROR_PERCENT:
        table.raise_row_error(0, "the errors look like fractions, but should be in per cent")
    correlations = table.get_numeric_column(correlation_column)
    table.require_rows(np.abs(correlations) < 1, "the correlation must lie between -1 and 1")
    names = find_column_names(table, *_COLUMN_SPECS)
    # D_H = c / H has the same relative error as H, and the opposite correlation with D_M.
    if names and not matches_name(names[radial_column], _RADIAL_ERROR):
        correlations = -correlations
    redshifts = table.get_positive_column(redshift_column, "redshift")
    return redshifts, percent_errors / 100, correlations
