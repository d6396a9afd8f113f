"""The theory's standard products that the galaxy surveys read, in Mpc and with c = 1."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.standard_products import TOTAL_MATTER_PAIR
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.limber import LAST_SCATTERING_REDSHIFT, TabulatedCosmology
from cobaya_dali.physics.galaxies.power import PowerSpectrum
from cobaya_dali.physics.galaxies.redshift_grid import THEORY_SPACING, compute_theory_redshifts
from cobaya_dali.physics.galaxies.redshift_space import ShellCosmology

# The largest wavenumber in 1/Mpc that a photometric survey requests. P is a power law beyond it.
PHOTOMETRIC_K_MAX = 30.0
# The same for a spectroscopic survey. It is the upper limit of the integral over `DISPLACEMENT_K`.
SPECTROSCOPIC_K_MAX = 5.0
# CAMB's `k_per_logint`. Empirical: with its default, a photometric chi-square has noise of 0.3.
K_PER_LOGINT = 20
# Gauss-Legendre nodes for a bin's volume. The count is odd, so one node is at the bin's center.
VOLUME_NODE_COUNT = 5
# Cobaya's variable pair for cold dark matter and baryons, which galaxies trace.
CDM_BARYON_PAIR = ("delta_nonu", "delta_nonu")
# In ln(1 + z). A spline through linear spectra at this spacing gives the growth rate to 0.1%.
LINEAR_POWER_SPACING = 2 * THEORY_SPACING


class LatestResultCache[Value]:
    """A cache of one value, whose key is a sequence of arrays such as a theory's products."""

    def __init__(self) -> None:
        self._key: Sequence[Any] = ()

    def get_or_compute(self, key: Sequence[Any], compute: Callable[[], Value]) -> Value:
        """Return the cached value if the previous call had an equal `key`, or else `compute()`."""
        if not self._key or not all(map(np.array_equal, key, self._key)):
            self._value = compute()
            self._key = [np.copy(array) for array in key]
        return self._value


class PhotometricProducts:
    """The products that Limber's integrals need at the redshifts `z`, which start at zero."""

    def __init__(
        self, z: Array, *, needs_linear_power: bool, has_cmb_lensing: bool, has_lenses: bool
    ) -> None:
        self._z = z
        self._needs_linear_power = needs_linear_power
        self._variable_pairs = [TOTAL_MATTER_PAIR]
        if has_lenses:
            self._variable_pairs.append(CDM_BARYON_PAIR)
        self._radial_z = np.append(z, LAST_SCATTERING_REDSHIFT) if has_cmb_lensing else z

    def get_requirements(self) -> list[tuple[str, Any]]:
        """Return Cobaya's requirements as (name, options) pairs, since `Pk_grid` may repeat."""
        z = self._z
        power_options = {"z": z, "k_max": PHOTOMETRIC_K_MAX}
        requirements: list[tuple[str, Any]] = [
            ("Hubble", {"z": z}),
            ("angular_diameter_distance", {"z": z}),
            ("comoving_radial_distance", {"z": self._radial_z}),
            ("sigma8_z", {"z": z}),
            ("omegam", None),
            ("Pk_grid", power_options | {"nonlinear": True, "vars_pairs": self._variable_pairs}),
        ]
        if self._needs_linear_power:
            requirements.append(("Pk_grid", power_options | {"nonlinear": False}))
        return requirements

    def read_arrays(self, provider: Any) -> list[Any]:
        """Return the provider's current arrays, in the order that `build_cosmology` takes."""
        z = self._z
        return [
            provider.get_Hubble(z, units="1/Mpc"),
            provider.get_comoving_radial_distance(self._radial_z),
            provider.get_angular_diameter_distance(z),
            provider.get_sigma8_z(z),
            # provider.get_param would prefer a user's parameter, which may exclude neutrinos.
            provider.requirement_providers["omegam"].get_param("omegam"),
            *(array for pair in self._variable_pairs for array in provider.get_Pk_grid(pair)),
        ]

    def build_cosmology(self, arrays: Sequence[Any]) -> TabulatedCosmology:
        """Convert the result of `read_arrays`."""
        z = self._z
        hubble_rate, radial_distance, angular_distance, sigma8, omega_matter, *grids = arrays
        # Each power spectrum is the three arrays (k, z, P).
        matter_grid = grids[:3]
        cb_grid = grids[3:]
        has_cmb_lensing = len(radial_distance) > len(z)
        return TabulatedCosmology(
            hubble_rate=hubble_rate,
            radial_distance=radial_distance[: len(z)],
            transverse_distance=(1 + z) * angular_distance,
            growth_factor=sigma8 / sigma8[0],
            omega_matter=omega_matter,
            matter_power=PowerSpectrum.from_theory_grid(z, *matter_grid),
            cb_power=PowerSpectrum.from_theory_grid(z, *cb_grid) if cb_grid else None,
            last_scattering_distance=radial_distance[-1] if has_cmb_lensing else None,
        )

    def read_linear_power(self, provider: Any) -> PowerSpectrum:
        """Return the provider's current linear spectrum of all matter."""
        return PowerSpectrum.from_theory_grid(self._z, *provider.get_Pk_grid(nonlinear=False))


class SpectroscopicProducts:
    """The products that a spectroscopic survey needs for bins from `z_min` to `z_max`, (b,)."""

    def __init__(self, z_min: Array, z_max: Array) -> None:
        unit_nodes, unit_weights = np.polynomial.legendre.leggauss(VOLUME_NODE_COUNT)
        half_widths = (z_max - z_min)[:, None] / 2
        self._z = (z_min + z_max) / 2
        self._nodes = self._z[:, None] + half_widths * unit_nodes
        self._weights = half_widths * unit_weights
        # The last redshift gives the Hubble constant.
        self._background_z = np.append(self._nodes, 0.0)
        self._power_z = compute_theory_redshifts(z_max.max(), LINEAR_POWER_SPACING)

    def get_requirements(self) -> dict[str, Any]:
        """Return Cobaya's requirements."""
        return {
            "Hubble": {"z": self._background_z},
            "angular_diameter_distance": {"z": self._background_z},
            "Pk_grid": {
                "z": self._power_z,
                "k_max": SPECTROSCOPIC_K_MAX,
                "nonlinear": False,
                "vars_pairs": [CDM_BARYON_PAIR],
            },
        }

    def read_arrays(self, provider: Any) -> list[Any]:
        """Return the provider's current arrays, in the order that `build_cosmology` takes."""
        return [
            provider.get_Hubble(self._background_z, units="1/Mpc"),
            provider.get_angular_diameter_distance(self._background_z),
            *provider.get_Pk_grid(CDM_BARYON_PAIR, nonlinear=False),
        ]

    def build_cosmology(self, arrays: Sequence[Any]) -> ShellCosmology:
        """Convert the result of `read_arrays`."""
        hubble_rates, angular_distances, *power_grid = arrays
        node_rates = hubble_rates[:-1].reshape(self._nodes.shape)
        node_distances = (1 + self._nodes) * angular_distances[:-1].reshape(self._nodes.shape)
        center_index = VOLUME_NODE_COUNT // 2
        return ShellCosmology(
            z=self._z,
            hubble_rate=node_rates[:, center_index],
            transverse_distance=node_distances[:, center_index],
            volumes=4 * np.pi * (self._weights * node_distances**2 / node_rates).sum(axis=1),
            hubble_constant=hubble_rates[-1],
            linear_power=PowerSpectrum.from_theory_grid(self._power_z, *power_grid),
        )
