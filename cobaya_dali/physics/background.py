"""The expansion history of a universe of matter, curvature and dark energy.

Equation numbers refer to Ryan et al. (2022), arXiv:2211.06534.
"""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array

# In km/s; exact by the definition of the metre.
SPEED_OF_LIGHT = 299792.458
# Omega_nu, as in Ryan et al. (2022).
NEUTRINO_DENSITY = 0.0014

# The Gauss-Legendre rule on [-1, 1] for the distance integral.
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(20)
# The values of ln(1 + z) at which `Cosmology.has_big_bang` tests the sign of H^2.
_BIG_BANG_TEST_GRID = np.linspace(0, np.log(1e5), 300)


class RedshiftGrid:
    """Redshifts, with the quadrature in x = ln(1 + z) that integrates from 0 to each.

    Attributes
    ----------
    z, log1p_z : (redshift_count,) arrays
        The redshifts, and ln(1 + z).
    nodes, weights : (redshift_count, node_count) arrays
        Values of x, and weights that include the Jacobian dz / dx.
    """

    def __init__(self, z: Array) -> None:
        self.z = z
        self.log1p_z = np.log1p(z)
        self.nodes = np.outer(self.log1p_z, (_QUADRATURE_NODES + 1) / 2)
        self.weights = np.outer(self.log1p_z, _QUADRATURE_WEIGHTS / 2) * np.exp(self.nodes)


@dataclass(frozen=True)
class Cosmology:
    """The background of Eqs. 14-16, with the equation of state w(a) = w + wa (1 - a).

    `H0` is in km/s/Mpc. `omegam` and `omk` are today's density parameters of matter and curvature.
    """

    H0: float
    omegam: float
    omk: float = 0.0
    w: float = -1.0
    wa: float = 0.0

    @property
    def omegal(self) -> float:
        """Today's density parameter of dark energy."""
        return 1 - self.omegam - self.omk

    def compute_squared_rate(self, log1p_z: Array) -> Array:
        """Return (H / H0)^2 at `log1p_z` = ln(1 + z), which may have any shape.

        (H / H0)^2 = omegam (1 + z)^3 + omk (1 + z)^2
                     + omegal (1 + z)^(3 (1 + w + wa)) exp(-3 wa z / (1 + z))
        """
        one_plus_z = np.exp(log1p_z)
        dark_energy: float | Array = self.omegal
        if self.w != -1 or self.wa:
            exponent = (1 + self.w + self.wa) * log1p_z + self.wa * (1 / one_plus_z - 1)
            dark_energy = dark_energy * np.exp(3 * exponent)
        return (self.omegam * one_plus_z + self.omk) * one_plus_z * one_plus_z + dark_energy

    def has_big_bang(self) -> bool:
        """Return whether H0 is positive and H^2 stays positive up to z = 10^5."""
        if self.H0 <= 0:
            return False
        if min(self.omegam, self.omk, self.omegal) >= 0:
            return True
        return self.compute_squared_rate(_BIG_BANG_TEST_GRID).min() > 0

    def compute_hubble_rate(self, redshifts: RedshiftGrid) -> Array:
        """Return H(z) in km/s/Mpc, with shape (redshift_count,)."""
        return self.H0 * np.sqrt(self.compute_squared_rate(redshifts.log1p_z))

    def compute_comoving_distance(self, redshifts: RedshiftGrid) -> Array:
        """Return the radial distance chi = int_0^z c dz / H in Mpc, (redshift_count,)."""
        integrand = redshifts.weights / np.sqrt(self.compute_squared_rate(redshifts.nodes))
        return SPEED_OF_LIGHT / self.H0 * integrand.sum(axis=1)

    def compute_transverse_distance(self, radial_distance: Array) -> Array:
        """Return D_M in Mpc from the radial comoving distance chi in Mpc.

        With R = c / (H0 sqrt|omk|), D_M is R sinh(chi / R) if omk > 0, R sin(chi / R) if omk < 0.
        """
        if not self.omk:
            return radial_distance
        curvature_radius = SPEED_OF_LIGHT / self.H0 / np.sqrt(abs(self.omk))
        sine = np.sinh if self.omk > 0 else np.sin
        return curvature_radius * sine(radial_distance / curvature_radius)

    def compute_sound_horizon(self, ombh2: float) -> float:
        """Return r_s at the drag epoch in Mpc, from the fit of Aubourg et al. (2015), Eq. 16.

        The result is NaN if `omegam` does not exceed the neutrino density.
        """
        h_squared = (self.H0 / 100) ** 2
        cold_density = (self.omegam - NEUTRINO_DENSITY) * h_squared
        if cold_density <= 0:
            return np.nan
        neutrino_factor = np.exp(-72.3 * (NEUTRINO_DENSITY * h_squared + 0.0006) ** 2)
        return float(55.154 * neutrino_factor / (ombh2**0.12807 * cold_density**0.25351))


def compute_volume_distance(z: Array, angular_distance: Array, hubble_rate: Array) -> Array:
    """Return D_V = [c z (1 + z)^2 D_A^2 / H]^(1/3) in Mpc (Eq. 28).

    `angular_distance` is D_A in Mpc, and `hubble_rate` is H in km/s/Mpc.
    """
    return np.cbrt(SPEED_OF_LIGHT * z * ((1 + z) * angular_distance) ** 2 / hubble_rate)
