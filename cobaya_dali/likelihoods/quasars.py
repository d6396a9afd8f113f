"""The angular sizes of quasars, as standard rulers."""

import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from cobaya.log import get_logger

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_errors import convert_to_logged_error
from cobaya_dali.errors import ForecastError, InputError
from cobaya_dali.io.atomic import open_atomically
from cobaya_dali.io.tables.columns import (
    ANGULAR_SIZE_COLUMN,
    ANGULAR_SIZE_ERROR_COLUMN,
    LUMINOSITY_COLUMN,
    REDSHIFT_COLUMN,
    find_column_indices,
    find_column_names,
    find_named_column,
)
from cobaya_dali.io.tables.headers import is_known_quantity
from cobaya_dali.io.tables.table import read_table
from cobaya_dali.likelihoods.measured_probe import MeasuredProbe
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian

# The table has no licence, so it is downloaded rather than distributed.
CATALOG_URL = (
    "https://raw.githubusercontent.com/JingZhaoQi/qcosmc/"
    "2d2e3b2460ad4989d7bafe5ec3a7d25bdbf7d634/data/quasar.txt"
)
# The full catalog has this many columns, of which the last is the luminosity.
CATALOG_COLUMN_COUNT = 6
DOWNLOAD_TIMEOUT_SECONDS = 60
# The angle that 1 pc subtends at 1 Mpc.
MILLIARCSECONDS_PER_PC_PER_MPC = np.degrees(1e-6) * 3.6e6


class Quasars(MeasuredProbe):
    """theta = ruler / D_A for the 120 intermediate-luminosity quasars of Cao et al. (2017)."""

    ruler_pc: float
    systematic_fraction: float

    @convert_to_logged_error
    def initialize(self) -> None:
        if self.data_file is None and not self.is_installed(path=self.packages_path):
            raise InputError(
                "The quasar table is not installed. Run `cobaya-install cobaya_dali.Quasars -p "
                "PACKAGES` and set packages_path, or give data_file."
            )
        self.ruler_pc = options.parse_number(self.ruler_pc, "ruler_pc", above=0)
        systematic_fraction = options.parse_number(
            self.systematic_fraction, "systematic_fraction", minimum=0
        )
        path = self.data_file or _get_catalog_path(self.packages_path)
        self._redshifts, sizes, errors = _read_quasars(path)
        self._gaussian = Gaussian(sizes, errors + systematic_fraction * sizes)

    def get_requirements(self) -> dict[str, Any]:
        return {"angular_diameter_distance": {"z": self._redshifts}}

    def get_can_support_params(self) -> list[str]:
        return ["ruler_pc"]

    def observables(self, **params: float) -> Array:
        """Return the angular size of each quasar in milliarcseconds."""
        distances = self.provider.get_angular_diameter_distance(self._redshifts)
        return MILLIARCSECONDS_PER_PC_PER_MPC * params.get("ruler_pc", self.ruler_pc) / distances

    @classmethod
    def is_installed(cls, path: str | None = None, data: bool = True, **_: Any) -> bool:
        """Tell cobaya-install whether the catalog is under the packages directory `path`."""
        return not data or (path is not None and _get_catalog_path(path).is_file())

    @classmethod
    def install(cls, path: str, data: bool = True, **_: Any) -> bool:
        """Download the catalog for cobaya-install, and keep it only if it can be parsed."""
        if not data:
            return True
        catalog_path = _get_catalog_path(path)
        download_path = catalog_path.with_suffix(".download")
        try:
            with (
                urllib.request.urlopen(CATALOG_URL, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response,
                open_atomically(download_path) as file,
            ):
                file.write(response.read())
            _read_quasars(download_path)
        except (OSError, ForecastError) as error:
            get_logger("quasars").error("Could not fetch %s: %s", CATALOG_URL, error)
            download_path.unlink(missing_ok=True)
            return False
        download_path.replace(catalog_path)
        return True


def _get_catalog_path(packages_path: str) -> Path:
    return Path(packages_path) / "data" / "cobaya_dali" / "quasar.txt"


def _read_quasars(path: str | Path) -> tuple[Array, Array, Array]:
    """Return redshifts, angular sizes and statistical errors, the last two in milliarcseconds.

    From the full catalog, only the quasars of intermediate luminosity are selected.
    """
    table = read_table(path)
    columns = (REDSHIFT_COLUMN, ANGULAR_SIZE_COLUMN, ANGULAR_SIZE_ERROR_COLUMN)
    column_names = find_column_names(table, *columns)
    is_catalog = (
        len(table.data_columns) == CATALOG_COLUMN_COUNT
        and table.data_columns[-1] in table.numeric_columns
    )
    if is_catalog and not column_names:
        column_indices = table.data_columns[:3]
    else:
        column_indices = find_column_indices(table, *columns)
        is_catalog = is_catalog and any(
            is_known_quantity(name, LUMINOSITY_COLUMN.name_patterns) for name in column_names
        )
    is_selected = np.ones(len(table), dtype=bool)
    if is_catalog:
        if column_names:
            luminosity_index = find_named_column(table, column_names, LUMINOSITY_COLUMN)
        else:
            luminosity_index = table.data_columns[-1]
        luminosity = table.get_numeric_column(luminosity_index)
        is_selected = (luminosity > 1) & (luminosity < 10)
        table.require_rows(np.array([is_selected.any()]), "no luminosity lies between 1 and 10")
    z, sizes, errors = (table.get_numeric_column(index, is_selected) for index in column_indices)
    is_positive = (z > 0) & (sizes > 0)
    table.require_rows(is_positive | ~is_selected, "the redshift and the size must be positive")
    table.require_rows((errors >= 0) | ~is_selected, "the error is negative")
    return z[is_selected], sizes[is_selected], errors[is_selected]
