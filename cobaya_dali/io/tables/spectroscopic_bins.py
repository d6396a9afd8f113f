"""Read the table of a spectroscopic survey's redshift bins."""

from pathlib import Path

import numpy as np

from cobaya_dali.io.tables.columns import ColumnSpec, build_unit_pattern, find_column_indices
from cobaya_dali.io.tables.redshift_headers import LOWER_EDGE_PATTERN, UPPER_EDGE_PATTERN
from cobaya_dali.io.tables.table import read_table
from cobaya_dali.numerics.arrays import Array

# The upper limit on the redshifts of any galaxy sample.
MAX_GALAXY_REDSHIFT = 10

_PER_SQUARE_DEGREE = r"(1?/|per)(sq)?deg(\^?2)?|deg\^?-2"
_NUMBER_DENSITY = r"dn/\(?dz(/?d?omega|/?(sq)?deg(\^?2)?)?\)?|dndz(domega)?|dn/\(?domegadz\)?"
_COLUMN_SPECS = (
    ColumnSpec("lower redshift", "z_min", (LOWER_EDGE_PATTERN,)),
    ColumnSpec("upper redshift", "z_max", (UPPER_EDGE_PATTERN,)),
    ColumnSpec(
        "number of galaxies",
        "dN/dz [1/deg^2]",
        (build_unit_pattern(_NUMBER_DENSITY, _PER_SQUARE_DEGREE),),
    ),
    ColumnSpec("bias", "b", (r"(galaxy|linear)?b(ias|g|1)?(\(z\))?",)),
)


def read_spectroscopic_bins(path: str | Path) -> Array:
    """Return each bin's lower and upper redshift, dN/dz per deg^2 and bias, (bin_count, 4)."""
    table = read_table(path)
    columns = find_column_indices(table, *_COLUMN_SPECS)
    return np.column_stack([table.get_numeric_column(column) for column in columns])
