"""Read CMB and lensing noise spectra from tables."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.columns import ColumnSpec, find_named_column
from cobaya_dali.io.tables.headers import find_header, matches_name, normalize_header
from cobaya_dali.io.tables.table import Table, read_table
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.cmb.instrument import LENSING_CONVENTIONS, UNMEASURED_NOISE

_MULTIPOLE_COLUMN = ColumnSpec(
    "multipole", "ell", (r"(l|ells?|multipoles?(l|ell)?)(eff|mean|cent(er|re))?",)
)
# Common names of a noise column, by which a header is recognized.
_COMMON_NOISE_NAME = r"[ncd](l|ell)?|noise|tt|ee|bb|mv"
# Subscripts and superscripts that identify a spectrum.
_SPECTRUM = r"tt|te|ee|bb|eb|tb|mv|pol|all|l|ell|\d+ghz|kk|dd|pp|(kappa|phi){1,2}"
# Any name is accepted for a curve, unless it implies another unit or a function of the noise.
_CURVE_NAME = (
    r"(?!ln|d(l|ell|tt|ee|bb)|10\^|\d+e-?\d|.*(log|sqrt|inv|arcmin|[mnu]k|k\^?2))"
    rf"[a-z\d]([a-z\d+-]|\^({_SPECTRUM})|\(({_SPECTRUM})\))*"
)
# The expected unit, uK^2, at the end of a name.
_UNIT_SUFFIX = r"(\bin )?\(?(m?u|micro) ?k\^?2\)?\s*$"
_ELL_FACTOR = r"(l\*?\(l\+1\)|ell\*?\(ell\+1\))"
_OVER_TWO_PI = r"/(2\*?pi|\(2\*?pi\))"
# Names of D_l = l(l+1) N_l / 2 pi.
_NAME_WITH_ELL_FACTOR = (
    rf"d(l|ell|tt|ee|bb)\^?({_SPECTRUM})?"
    rf"|{_ELL_FACTOR}\*?{_CURVE_NAME}{_OVER_TWO_PI}|{_ELL_FACTOR}{_OVER_TWO_PI}\*?{_CURVE_NAME}"
)
# The parts of a name that imply each lensing convention.
_CONVENTION_PATTERNS = {
    "convergence": r"kk|kappa",
    "deflection": r"(?<!a)dd",
    "potential": r"pp\b|phi",
}


@dataclass(frozen=True)
class NoiseCurve:
    """A noise spectrum that was read from the file `source`.

    Attributes
    ----------
    ell : (row_count,) array
        Increasing multipoles, of at least 2.
    noise : (row_count,) array
        N_l in uK^2, or that of the lensing potential. It is infinite where nothing is measured.
    """

    source: Path
    ell: Array
    noise: Array

    def require_multipole_range(self, lmin: int, lmax: int, option: str) -> None:
        """Raise InputError unless the curve covers the range that the option `option` requests."""
        if lmin < self.ell[0] or lmax > self.ell[-1]:
            raise InputError(
                f"{self.source} covers l = {self.ell[0]:g} to {self.ell[-1]:g}, but {option} "
                f"asks for {lmin} to {lmax}. Narrow that range, or use a longer curve."
            )

    def interpolate_noise(self, lmax: int) -> Array:
        """Return N_l for l = 0 to `lmax`, (lmax + 1,), by linear interpolation of ln N_l.

        It is `UNMEASURED_NOISE` outside the curve, and in any interval with an unmeasured end.
        """
        ell = np.arange(lmax + 1)
        log_noise = np.log(self.noise.clip(1e-300, UNMEASURED_NOISE))
        is_unmeasured = (
            np.interp(ell, self.ell, self.noise >= UNMEASURED_NOISE, left=1, right=1) > 0
        )
        return np.where(
            is_unmeasured, UNMEASURED_NOISE, np.exp(np.interp(ell, self.ell, log_noise))
        )


def read_noise_curve(request: Any, option: str, *, lensing: bool) -> NoiseCurve:
    """Read the noise curve that the user's input describes.

    Parameters
    ----------
    request : mapping
        It has `file`, `column`, optionally `ell_factor`, and `convention` if `lensing` is true.
    option : str
        The name of the option that holds `request`, for error messages.
    """
    required_keys = ["file", "column", "convention"] if lensing else ["file", "column"]
    request = options.parse_mapping(
        request, [*required_keys, "ell_factor"], option, required=required_keys
    )
    table = read_table(str(request["file"]))
    has_ell_factor = options.parse_boolean(request.get("ell_factor", False), f"{option}.ell_factor")
    convention = None
    if lensing:
        convention = options.parse_choice(
            request["convention"], LENSING_CONVENTIONS, f"{option}.convention"
        )

    names = find_header(table, [_MULTIPOLE_COLUMN.pattern, _COMMON_NOISE_NAME])
    if names:
        ell_column = find_named_column(table, names, _MULTIPOLE_COLUMN)
    else:
        ell_column = _infer_multipole_column(table)
    noise_column = _find_noise_column(
        table, names, ell_column, request["column"], f"{option}.column"
    )
    if names and names[noise_column]:
        _require_consistent_name(table, names[noise_column], has_ell_factor, convention)

    ell, noise = _extract_curve(table, ell_column, noise_column)
    if has_ell_factor:
        noise = noise * 2 * np.pi / (ell * (ell + 1))
    if convention is not None:
        noise = noise / LENSING_CONVENTIONS[convention](ell)
    return NoiseCurve(table.path, ell, noise)


def _extract_curve(table: Table, ell_column: int, noise_column: int) -> tuple[Array, Array]:
    """Return the validated multipoles and noise values of the rows with l >= 2."""
    ell = table.get_numeric_column(ell_column)
    table.require_rows(ell >= 0, "a multipole is negative")
    table.require_rows(np.diff(ell, prepend=-1) > 0, "multipoles must increase, with none repeated")
    # Rows for l = 0 and 1 often hold placeholders.
    is_used = ell >= 2
    if not is_used.any():
        table.raise_row_error(
            0, "no multipole is 2 or more; the first column must be the multipole"
        )
    noise = table.get_numeric_column(noise_column, is_used, allow_infinite=True)
    table.require_rows(
        (noise >= 0) | ~is_used, f"the noise in column {noise_column + 1} is negative"
    )
    noise = noise[is_used]
    # Zeros among nonzero values are padding. Only a curve that is zero throughout means no noise.
    return ell[is_used], np.where((noise == 0) & noise.any(), np.inf, noise)


def _infer_multipole_column(table: Table) -> int:
    """Return the first numeric column, or the second if multipoles follow a row counter."""
    if table.has_row_counter and table.column_count > 2:
        second_column = table.values[:, 1]
        is_increasing = (np.diff(second_column) > 0).all()
        # The center of a band is an integer or a half-integer.
        if is_increasing and (second_column == np.round(2 * second_column) / 2).all():
            return 1
    return table.numeric_columns.start


def _find_noise_column(
    table: Table, names: list[str], ell_column: int, selector: Any, option: str
) -> int:
    """Return the index of the column that `selector` identifies.

    `selector` is a column name, or a one-based number in which the multipole counts as 1.
    """
    if isinstance(selector, str) and not selector.isdigit():
        # The selector may omit the unit, which is validated regardless.
        indices = [
            index
            for index, name in enumerate(names)
            if selector in (name, re.sub(r"\s*[(\[].*", "", name))
        ]
        if len(indices) != 1:
            raise InputError(f"{option}: {table.path} has no single column titled '{selector}'.")
        return indices[0]

    number = options.parse_integer(selector, f"{option} (1 is the multipole)", minimum=2)
    nonempty_columns = [
        column for column in range(table.column_count) if any(table.get_text_column(column))
    ]
    # If an index column precedes the multipole, the user may or may not have counted it.
    leading_count = sum(column < ell_column for column in nonempty_columns)
    positions = {number - 1, number - 1 + leading_count}
    candidates = {
        nonempty_columns[position] for position in positions if position < len(nonempty_columns)
    }
    candidates.discard(ell_column)
    if len(candidates) > 1:
        raise InputError(
            f"{option}: the multipole is column {ell_column + 1} of {table.path}, so {number} is "
            "ambiguous. Give the column's name, or save the table without its index."
        )
    if not candidates:
        table.raise_row_error(
            0, f"column {number} is needed, but there are only {len(nonempty_columns)}"
        )
    return candidates.pop()


def _require_consistent_name(
    table: Table, name: str, has_ell_factor: bool, convention: str | None
) -> None:
    """Reject a column name that implies a unit, factor or convention other than the options'."""
    symbol, *definitions = re.sub(_UNIT_SUFFIX, "", normalize_header(name)).split("=")
    if any(matches_name(text, _NAME_WITH_ELL_FACTOR) for text in (symbol, *definitions)):
        if not has_ell_factor:
            table.raise_row_error(0, f"'{name}' includes l(l+1) / 2 pi, so give ell_factor: true")
    elif not matches_name(symbol, _CURVE_NAME):
        table.raise_row_error(
            0,
            f"the column name '{name}' is not understood; give N_l, or l(l+1)N_l/2pi with "
            "ell_factor, in uK^2 or in the lensing convention that you name",
        )
    for implied_convention, pattern in _CONVENTION_PATTERNS.items():
        if convention not in (None, implied_convention) and re.search(pattern, symbol):
            table.raise_row_error(
                0,
                f"'{name}' is a spectrum of the {implied_convention}, but the convention is "
                f"{convention}",
            )
