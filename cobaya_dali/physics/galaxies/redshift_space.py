"""The observed power spectrum of a spectroscopic survey, as in Euclid's forecasts. Units are Mpc.

With 0 marking the fiducial, a mode that is observed at (k0, mu0) has the true coordinates

    k = G k0,  mu = mu0 q_r / G,
    q_r = H / H_0,  q_t = D_M0 / D_M,  G^2 = q_r^2 mu0^2 + q_t^2 (1 - mu0^2),

and P_obs = q_r q_t^2 (b + f mu^2)^2 P_dewiggled exp(-(k mu s_r)^2) / (1 + (f0 k mu s0)^2).
Here s_r is the redshift error as a distance, and s0^2 = integral P dk / (6 pi^2) is the variance of
the displacements. P and f are those of cold dark matter and baryons, which galaxies trace.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.integrate import trapezoid
from scipy.signal import savgol_filter

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.background import SPEED_OF_LIGHT
from cobaya_dali.physics.galaxies.power import PowerSpectrum

# The width in ln k of the cubic Savitzky-Golay filter that removes the acoustic oscillations.
FILTER_WIDTH = 1.3585
# The number of points in that filter's window.
FILTER_POINT_COUNT = 101
# The uniform grid on which the filter is applied.
FILTER_LN_K = np.arange(np.log(2e-4), np.log(3), FILTER_WIDTH / FILTER_POINT_COUNT)
# The nodes in 1/Mpc of the integral for the variance of the displacements.
DISPLACEMENT_K = np.geomspace(1e-3, 5, 400)
# The largest width of a wavenumber bin in h/Mpc: a twentieth of the acoustic oscillations' period.
K_SPACING = 0.003
# The number of Gauss-Legendre nodes with mu > 0.
MU_NODE_COUNT = 6
# In Mpc/h. With massive neutrinos, f depends on the scale at which it is defined.
SIGMA8_RADIUS = 8.0


@dataclass(frozen=True)
class ShellCosmology:
    """One cosmology at the central redshifts `z`, (b,), of a survey's bins.

    Attributes
    ----------
    hubble_rate, transverse_distance : (b,) arrays
        H in 1/Mpc, and the transverse comoving distance.
    volumes : (b,) array
        The comoving volume of each bin on the full sky.
    hubble_constant : float
        H(z = 0) in 1/Mpc.
    linear_power : PowerSpectrum
        The linear spectrum of cold dark matter and baryons.
    """

    z: Array
    hubble_rate: Array
    transverse_distance: Array
    volumes: Array
    hubble_constant: float
    linear_power: PowerSpectrum

    @property
    def h(self) -> float:
        """The Hubble constant over 100 km/s/Mpc."""
        return self.hubble_constant * SPEED_OF_LIGHT / 100

    @property
    def growth_rate(self) -> Array:
        """f = dln sigma8 / dln a of cold dark matter and baryons, (b,)."""
        return self.linear_power.compute_growth_rate(self.z, SIGMA8_RADIUS / self.h)


class ObservedModes:
    """A grid (b, k, mu) of redshift bins, wavenumbers and angles, in the `fiducial` coordinates.

    `k_min` and `k_max`, (b,), are in h/Mpc, and `redshift_error` is sigma_z / (1 + z).

    Attributes
    ----------
    k : (b, k, 1) array
        The centers of the wavenumber bins, in 1/Mpc.
    mu, mu_weights : (mu,) arrays
        The quadrature nodes in (0, 1), and their weights.
    mode_counts : (b, k, mu) array
        The number of independent modes on the full sky, counting both signs of mu.
    """

    def __init__(
        self, fiducial: ShellCosmology, k_min: Array, k_max: Array, redshift_error: float
    ) -> None:
        self.fiducial = fiducial
        self._fiducial_growth_rate = fiducial.growth_rate[:, None, None]
        k_count = int(np.ceil((k_max - k_min).max() / K_SPACING))
        k_widths = (fiducial.h * (k_max - k_min) / k_count)[:, None, None]
        self.k = fiducial.h * k_min[:, None, None] + k_widths * (np.arange(k_count)[:, None] + 0.5)
        nodes, weights = np.polynomial.legendre.leggauss(2 * MU_NODE_COUNT)
        self.mu = nodes[MU_NODE_COUNT:]
        self.mu_weights = weights[MU_NODE_COUNT:]
        self.mode_counts = fiducial.volumes[:, None, None] * self.k**2 * k_widths * self.mu_weights
        self.mode_counts /= 4 * np.pi**2

        wavenumbers = np.broadcast_to(DISPLACEMENT_K, (len(fiducial.z), len(DISPLACEMENT_K)))
        power_integral = trapezoid(fiducial.linear_power(fiducial.z, wavenumbers), DISPLACEMENT_K)
        self._displacement_variance = (power_integral / (6 * np.pi**2))[:, None, None]
        # k mu s_r does not depend on the cosmology: k mu scales as H, and s_r as 1 / H.
        distance_error = (redshift_error * (1 + fiducial.z) / fiducial.hubble_rate)[:, None, None]
        self._redshift_error_damping = np.exp(-((self.k * self.mu * distance_error) ** 2))

    def compute_power_terms(self, cosmology: ShellCosmology) -> tuple[Array, Array]:
        """Return f mu^2 and P_obs / (b + f mu^2)^2, each (b, k, mu). Neither depends on bias."""
        fiducial = self.fiducial
        q_r = (cosmology.hubble_rate / fiducial.hubble_rate)[:, None, None]
        q_t = (fiducial.transverse_distance / cosmology.transverse_distance)[:, None, None]
        dilation = np.sqrt(q_r**2 * self.mu**2 + q_t**2 * (1 - self.mu**2))
        k = self.k * dilation
        mu_squared = (self.mu * q_r / dilation) ** 2

        smooth_spectrum = _remove_wiggles(cosmology.linear_power)
        k_by_bin = k.reshape(len(k), -1)
        linear_power = cosmology.linear_power(cosmology.z, k_by_bin).reshape(k.shape)
        smooth_power = smooth_spectrum(cosmology.z, k_by_bin).reshape(k.shape)

        f0 = self._fiducial_growth_rate
        phase_variance = k**2 * self._displacement_variance
        wiggle_damping = np.exp(-phase_variance * (1 - mu_squared + mu_squared * (1 + f0) ** 2))
        power = smooth_power + wiggle_damping * (linear_power - smooth_power)
        fingers_of_god = 1 + f0**2 * mu_squared * phase_variance
        power *= q_r * q_t**2 * self._redshift_error_damping / fingers_of_god
        return cosmology.growth_rate[:, None, None] * mu_squared, power


def _remove_wiggles(spectrum: PowerSpectrum) -> PowerSpectrum:
    """Return `spectrum` with its acoustic oscillations filtered out."""
    resampled = spectrum.resample(FILTER_LN_K)
    ln_power = savgol_filter(resampled.ln_power, FILTER_POINT_COUNT, polyorder=3, mode="nearest")
    return replace(resampled, ln_power=ln_power)
