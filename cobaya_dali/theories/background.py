"""A Cobaya theory for the late-time expansion history."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from cobaya.theory import Theory

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_errors import (
    convert_to_logged_error,
    require_no_shadowed_option,
)
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.background import SPEED_OF_LIGHT, Cosmology, RedshiftGrid
from cobaya_dali.version import __version__

# The factor that converts H from km/s/Mpc to each unit that Cobaya supports.
HUBBLE_UNITS = {"km/s/Mpc": 1.0, "1/Mpc": 1 / SPEED_OF_LIGHT}


class Background(Theory):
    """Computes H(z), distances and rdrag from H0, omegam and optionally omk, w, wa and ombh2."""

    ombh2: float

    @convert_to_logged_error
    def initialize(self) -> None:
        self.ombh2 = options.parse_number(self.ombh2, "ombh2", above=0)
        self._redshifts = RedshiftGrid(np.empty(0))
        self._needs_distances = False
        self._requested: dict[str, dict[str, Array]] = {}

    def get_version(self) -> str:
        return __version__

    def get_requirements(self) -> list[str]:
        return ["H0", "omegam"]

    def get_can_support_params(self) -> list[str]:
        return ["omk", "w", "wa", "ombh2"]

    def initialize_with_provider(self, provider: Any) -> None:
        super().initialize_with_provider(provider)
        require_no_shadowed_option(self, provider)

    def get_can_provide_params(self) -> list[str]:
        return ["rdrag", "omegal"]

    def must_provide(self, **requirements: Any) -> None:
        super().must_provide(**requirements)
        for name, request in requirements.items():
            if isinstance(request, Mapping):
                self._redshifts = RedshiftGrid(np.union1d(self._redshifts.z, request["z"]))
                self._needs_distances |= name != "Hubble"
                previous_z = self._requested.get(name, request)["z"]
                self._requested[name] = {"z": np.union1d(previous_z, request["z"])}

    def requested(self) -> dict[str, dict[str, Array]]:
        """Return the requested redshifts of each product, as Cobaya's Boltzmann codes do."""
        return self._requested

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        ombh2 = params.pop("ombh2", self.ombh2)
        cosmology = Cosmology(**params)
        if ombh2 <= 0 or not cosmology.has_big_bang():
            return False
        state["Hubble"] = cosmology.compute_hubble_rate(self._redshifts)
        if self._needs_distances:
            state["radial"] = cosmology.compute_comoving_distance(self._redshifts)
            transverse_distance = cosmology.compute_transverse_distance(state["radial"])
            state["angular"] = transverse_distance / (1 + self._redshifts.z)
        state["derived"] = {
            "rdrag": cosmology.compute_sound_horizon(ombh2),
            "omegal": cosmology.omegal,
        }
        return True

    def get_Hubble(self, z: Any, units: str = "km/s/Mpc") -> Array:
        """Return H(z), in km/s/Mpc or 1/Mpc."""
        return self._get_at_redshifts("Hubble", z) * HUBBLE_UNITS[units]

    def get_angular_diameter_distance(self, z: Any) -> Array:
        """Return D_A(z), in Mpc."""
        return self._get_at_redshifts("angular", z)

    def get_comoving_radial_distance(self, z: Any) -> Array:
        """Return chi(z), in Mpc."""
        return self._get_at_redshifts("radial", z)

    @convert_to_logged_error
    def _get_at_redshifts(self, quantity: str, z: Any) -> Array:
        """Look up `quantity` at redshifts `z`, each of which must have been requested."""
        grid = self._redshifts.z
        indices = np.atleast_1d(grid.searchsorted(z))
        if (grid.take(indices, mode="clip") != z).any():
            raise InputError(f"z = {z} was not requested: list it in get_requirements.")
        return self.current_state[quantity][indices]
