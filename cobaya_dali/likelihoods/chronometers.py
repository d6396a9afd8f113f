"""Measurements of the Hubble rate from cosmic chronometers."""

from typing import Any

from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.io.tables.columns import (
    HUBBLE_RATE_COLUMN,
    HUBBLE_RATE_ERROR_COLUMN,
    REDSHIFT_COLUMN,
    find_column_indices,
)
from cobaya_dali.io.tables.table import read_table
from cobaya_dali.likelihoods.common.package_data import PACKAGE_DATA_DIRECTORY
from cobaya_dali.likelihoods.measured_probe import MeasuredProbe
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian


class Chronometers(MeasuredProbe):
    """Independent measurements of H(z); by default the 31 that Ryan et al. (2022) use."""

    @convert_to_logged_error
    def initialize(self) -> None:
        table = read_table(self.data_file or PACKAGE_DATA_DIRECTORY / "chronometers.txt")
        z_index, rate_index, error_index = find_column_indices(
            table, REDSHIFT_COLUMN, HUBBLE_RATE_COLUMN, HUBBLE_RATE_ERROR_COLUMN
        )
        self._redshifts = table.get_numeric_column(z_index)
        table.require_rows(self._redshifts >= 0, "the redshift is negative")
        rates = table.get_positive_column(rate_index, "Hubble rate")
        errors = table.get_positive_column(error_index, "error")
        # Either condition indicates that the columns are in another order.
        if (errors > rates).mean() > 0.5 or (self._redshifts > rates).any():
            table.raise_row_error(
                0, "the rates are below their errors or redshifts; name the columns"
            )
        self._gaussian = Gaussian(rates, errors)

    def get_requirements(self) -> dict[str, Any]:
        return {"Hubble": {"z": self._redshifts}}

    def observables(self, **params: float) -> Array:
        """Return H(z) in km/s/Mpc for each row."""
        return self.provider.get_Hubble(self._redshifts)
