"""Measured baryon acoustic oscillations."""

from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.columns import (
    QUANTITY_COLUMN,
    REDSHIFT_COLUMN,
    SOUND_HORIZON_COLUMN,
    VALUE_COLUMN,
    find_column_indices,
)
from cobaya_dali.io.tables.table import read_numeric_table, read_table
from cobaya_dali.likelihoods.common.package_data import PACKAGE_DATA_DIRECTORY
from cobaya_dali.likelihoods.measured_probe import MeasuredProbe
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.background import SPEED_OF_LIGHT, compute_volume_distance
from cobaya_dali.problem.measurements import Gaussian

# The index of each tabulated quantity in (D_A, D_M, D_V, D_H, H). A name with "rsfid" is scaled
# by the survey's fiducial sound horizon.
QUANTITY_INDICES = {
    "DA_over_rs": 0,
    "DM_over_rs": 1,
    "DV_over_rs": 2,
    "DH_over_rs": 3,
    "DA_rsfid_over_rs": 0,
    "DM_rsfid_over_rs": 1,
    "DV_rsfid_over_rs": 2,
    "H_rs_over_rsfid": 4,
}
DEFAULT_DATA_FILE = PACKAGE_DATA_DIRECTORY / "bao.txt"
DEFAULT_COVARIANCE_FILE = PACKAGE_DATA_DIRECTORY / "bao_covariance.txt"


class BAO(MeasuredProbe):
    """Correlated BAO distances and rates; by default the 11 that Ryan et al. (2022) use."""

    covariance_file: str | None

    @convert_to_logged_error
    def initialize(self) -> None:
        table = read_table(self.data_file or DEFAULT_DATA_FILE)
        columns = (REDSHIFT_COLUMN, VALUE_COLUMN, QUANTITY_COLUMN)
        z_index, value_index, quantity_index = find_column_indices(table, *columns)
        self._redshifts = table.get_positive_column(z_index, "redshift")
        values = table.get_positive_column(value_index, "value")
        quantities = table.get_text_column(quantity_index)
        is_known = np.array([quantity in QUANTITY_INDICES for quantity in quantities])
        table.require_rows(is_known, f"the quantity must be one of {', '.join(QUANTITY_INDICES)}")
        self._quantity_indices = np.array([QUANTITY_INDICES[quantity] for quantity in quantities])

        is_scaled = np.array(["rsfid" in quantity for quantity in quantities])
        self._fiducial_horizons = np.ones(len(quantities))
        if is_scaled.any():
            horizon_index = find_column_indices(table, *columns, SOUND_HORIZON_COLUMN)[-1]
            horizons = table.get_numeric_column(horizon_index, is_scaled)
            self._fiducial_horizons = np.where(is_scaled, horizons, 1.0)
            table.require_rows(self._fiducial_horizons > 0, "the sound horizon must be positive")

        if self.covariance_file is None and self.data_file:
            self._require_default_rows()
        covariance_path = self.covariance_file or DEFAULT_COVARIANCE_FILE
        covariance = read_numeric_table(covariance_path)
        try:
            self._gaussian = Gaussian(values, covariance=covariance)
        except InputError as error:
            raise InputError(f"{covariance_path}: {error}") from error

    def _require_default_rows(self) -> None:
        """Raise an InputError unless the default covariance applies to the rows of `data_file`."""
        table = read_table(DEFAULT_DATA_FILE)
        quantity_indices = [QUANTITY_INDICES[quantity] for quantity in table.get_text_column(2)]
        has_same_redshifts = np.array_equal(table.get_numeric_column(0), self._redshifts)
        if not (has_same_redshifts and np.array_equal(quantity_indices, self._quantity_indices)):
            raise InputError("covariance_file is missing: the default is for the paper's 11 rows.")

    def get_requirements(self) -> dict[str, Any]:
        request = {"z": self._redshifts}
        return {"Hubble": request, "angular_diameter_distance": request, "rdrag": None}

    def observables(self, **params: float) -> Array:
        """Return D r_fid / r_s or H r_s / r_fid for each row, with r_fid = 1 if it is unscaled.

        Distances and sound horizons are in Mpc, and H is in km/s/Mpc.
        """
        z = self._redshifts
        horizon_ratio = self._fiducial_horizons / params["rdrag"]
        angular_distance = self.provider.get_angular_diameter_distance(z)
        hubble_rate = self.provider.get_Hubble(z)
        distances = [
            angular_distance,
            (1 + z) * angular_distance,
            compute_volume_distance(z, angular_distance, hubble_rate),
            SPEED_OF_LIGHT / hubble_rate,
        ]
        scaled_distances = horizon_ratio * np.array(distances)
        quantities = np.array([*scaled_distances, hubble_rate / horizon_ratio])
        return quantities[self._quantity_indices, np.arange(len(z))]
