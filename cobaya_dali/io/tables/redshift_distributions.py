"""Read the redshift distributions n(z) of tomographic bins from a text table."""

from pathlib import Path

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.ndimage import find_objects, label
from scipy.optimize import nnls

from cobaya_dali.io.tables.redshift_headers import (
    find_distribution_header,
    find_redshift_columns,
    order_bin_columns,
)
from cobaya_dali.io.tables.spectroscopic_bins import MAX_GALAXY_REDSHIFT
from cobaya_dali.io.tables.table import Table, read_table
from cobaya_dali.numerics.arrays import Array

# Cubic interpolation needs four points.
MIN_ROW_COUNT = 4
# The most negative n(z) that is accepted, as a fraction of the peak. Calibrated distributions have
# noisy tails: those of DES Y3 reach -0.24% of the peak.
MAX_NEGATIVE_FRACTION = 0.05
# Rounded edges may differ from those of the adjacent rows by this fraction of a row's width.
EDGE_TOLERANCE = 0.1
# A histogram's step from zero is spread over this fraction of a row's width.
STEP_WIDTH_FRACTION = 1e-6
# A column that the others reproduce to this relative residual is their sum, up to rounding.
SUM_TOLERANCE = 2e-3
# A distribution falls below this fraction of its peak somewhere, whereas a galaxy bias does not.
MAX_TAIL_FRACTION = 0.1
# The peaks of two bins are further apart than this fraction of their width, even with 30 bins.
MIN_PEAK_SEPARATION = 0.2


def read_redshift_distributions(path: str | Path) -> tuple[Array, Array]:
    """Read a table of n(z) at points, or of histograms whose intervals have one or both edges.

    Returns
    -------
    redshifts : (redshift_count,) array
        Increasing values.
    densities : (bin_count, redshift_count) array
        The unnormalized n(z) of each bin.
    """
    table = read_table(path)
    names = find_distribution_header(table)
    if names:
        redshift_columns = find_redshift_columns(table, names)
    else:
        redshift_columns = _infer_redshift_columns(table)
    bin_columns = [
        column
        for column in range(table.data_columns[0], table.column_count)
        if column not in redshift_columns.values() and _is_value_column(table, names, column)
    ]
    if not bin_columns or len(table) < MIN_ROW_COUNT:
        table.raise_row_error(
            0, f"give {MIN_ROW_COUNT} or more rows of z, with one column for each bin's n(z)"
        )
    if names:
        bin_columns = order_bin_columns(table, names, bin_columns)

    redshifts = {role: _read_redshifts(table, column) for role, column in redshift_columns.items()}
    densities = np.array([_read_density(table, column) for column in bin_columns])
    _require_no_total(table, bin_columns, densities)
    if not names:
        _require_distinct_peaks(table, bin_columns, densities)
    if redshifts.keys() == {"center"}:
        return redshifts["center"], densities
    return _sample_histogram(_build_edges(table, redshifts), densities)


def _is_value_column(table: Table, names: list[str], column: int) -> bool:
    """Return whether a column holds numbers, or has a numbered name that implies it should."""
    is_numbered = bool(names) and any(character.isdigit() for character in names[column])
    return is_numbered or not np.isnan(table.values[:, column]).all()


def _infer_redshift_columns(table: Table) -> dict[str, int]:
    """Return the indices of the redshift columns of a table without a header, by role.

    They are the first column, and those after it that exceed it by about a row's spacing or less.
    """
    first_column, *other_columns = table.data_columns
    redshifts = table.get_numeric_column(first_column)
    max_offset = (1 + EDGE_TOLERANCE) * np.diff(redshifts).max(initial=0)
    columns = [first_column]
    for column in other_columns[:2]:
        values = table.values[:, column]
        if not ((values > redshifts) & (values - redshifts <= max_offset)).all():
            break
        columns.append(column)
    roles_by_count = {
        1: ["center"],
        2: ["lower_edge", "upper_edge"],
        3: ["lower_edge", "center", "upper_edge"],
    }
    return dict(zip(roles_by_count[len(columns)], columns))


def _read_redshifts(table: Table, column: int) -> Array:
    """Return one column of redshifts, which must be in range and increasing."""
    redshifts = table.get_numeric_column(column)
    is_in_range = (redshifts >= 0) & (redshifts <= MAX_GALAXY_REDSHIFT)
    table.require_rows(is_in_range, f"the redshift must lie in 0 to {MAX_GALAXY_REDSHIFT}")
    table.require_rows(np.diff(redshifts, prepend=-1) > 0, "redshifts must increase")
    return redshifts


def _read_density(table: Table, column: int) -> Array:
    """Return one bin's n(z). Small negative values are kept, since they affect its mean."""
    density = table.get_numeric_column(column)
    table.require_rows(
        density >= -MAX_NEGATIVE_FRACTION * density.max(),
        f"n(z) in column {column + 1} is negative by over {MAX_NEGATIVE_FRACTION:.0%} of its peak",
    )
    if density.sum() <= 0:
        table.raise_row_error(0, f"the bin in column {column + 1} holds no galaxies")
    return density


def _require_no_total(table: Table, columns: list[int], densities: Array) -> None:
    """Reject a column that is a weighted sum of two or more others."""
    if len(densities) < 3:
        return
    normalized = densities / np.linalg.norm(densities, axis=1, keepdims=True)
    for index, column in enumerate(columns):
        weights, residual = nnls(np.delete(normalized, index, axis=0).T, normalized[index])
        if residual < SUM_TOLERANCE and (weights > SUM_TOLERANCE).sum() > 1:
            table.raise_row_error(
                0, f"column {column + 1} is the sum of the others, and not a bin; remove it"
            )


def _require_distinct_peaks(table: Table, columns: list[int], densities: Array) -> None:
    """Reject an unnamed column that has no peak, like a bias, or shares a peak, like an error."""
    if len(densities) < 2:
        return
    remedy = "remove it if it is not a bin, or else add the header 'z n_1 n_2 ...'"
    row_indices = np.arange(densities.shape[1])
    # The fourth power concentrates the weights near each peak.
    weights = densities**4 / (densities**4).sum(axis=1, keepdims=True)
    peaks = weights @ row_indices
    widths = np.sqrt((weights * (row_indices - peaks[:, None]) ** 2).sum(axis=1))
    for index, (column, density) in enumerate(zip(columns, densities)):
        if density.min() > MAX_TAIL_FRACTION * density.max() or density[-1] == density.max():
            table.raise_row_error(
                0, f"column {column + 1} does not fall off as an n(z) does; {remedy}"
            )
        separations = np.abs(peaks[:index] - peaks[index])
        is_coincident = separations <= MIN_PEAK_SEPARATION * widths[index]
        if is_coincident.any():
            other_column = columns[is_coincident.argmax()]
            table.raise_row_error(
                0, f"column {column + 1} peaks where column {other_column + 1} does; {remedy}"
            )


def _build_edges(table: Table, redshifts: dict[str, Array]) -> Array:
    """Return the edges of contiguous intervals, (row_count + 1,), from the columns by role.

    A missing outer edge is extrapolated. Every column is validated against the result.
    """
    centers = redshifts.get("center")
    if "lower_edge" in redshifts:
        lower = redshifts["lower_edge"]
        if "upper_edge" in redshifts:
            last_edge = redshifts["upper_edge"][-1]
        elif centers is None:
            last_edge = 2 * lower[-1] - lower[-2]
        else:
            last_edge = 2 * centers[-1] - lower[-1]
        edges = np.append(lower, last_edge)
    else:
        upper = redshifts["upper_edge"]
        first_edge = 2 * upper[0] - upper[1] if centers is None else 2 * centers[0] - upper[0]
        edges = np.append(max(first_edge, 0), upper)

    widths = np.diff(edges)
    is_consistent = widths > 0
    expected = {"center": edges[:-1] + widths / 2, "upper_edge": edges[1:]}
    for role in expected.keys() & redshifts.keys():
        is_consistent &= np.abs(redshifts[role] - expected[role]) <= EDGE_TOLERANCE * widths
    table.require_rows(
        is_consistent,
        "the columns of redshifts must be the edges and centres of adjoining intervals; keep "
        "only the centres if they are not",
    )
    return edges


def _sample_histogram(edges: Array, histograms: Array) -> tuple[Array, Array]:
    """Convert histograms, (bin_count, row_count), to n(z) at three redshifts in each interval.

    Each value is placed at its interval's center and interpolated. Next to an empty interval, and
    at the table's ends, it also extends to the edge, so that a top hat is exact.
    """
    widths = np.diff(edges)
    centers = edges[:-1] + widths / 2
    inner_edges = np.concatenate(
        [edges[:-1] + STEP_WIDTH_FRACTION * widths, edges[1:] - STEP_WIDTH_FRACTION * widths]
    )
    redshifts = np.sort(np.concatenate([centers, inner_edges]))
    densities = np.zeros((len(histograms), len(centers), 3))
    for density, histogram in zip(densities, histograms):
        segment_labels, _ = label(histogram)
        for (segment,) in find_objects(segment_labels):
            nodes = np.concatenate(
                [[edges[segment.start]], centers[segment], [edges[segment.stop]]]
            )
            interpolant = PchipInterpolator(nodes, np.pad(histogram[segment], 1, mode="edge"))
            density[segment] = interpolant(redshifts.reshape(-1, 3)[segment])
    return redshifts, densities.reshape(len(histograms), -1)
