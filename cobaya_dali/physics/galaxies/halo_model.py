"""The response of the matter power spectrum to a uniform overdensity, in the halo model.

The response is (47/21 - dln P_linear / 3 dln k) P_linear + I_12 (Takada & Hu 2013). Haloes have
200 times the mean density, the abundance and bias of Tinker et al. (2010), and NFW profiles with
the concentrations of Duffy et al. (2008). Units are Mpc and solar masses.
"""

import numpy as np
from scipy.integrate import trapezoid
from scipy.special import sici, spherical_jn

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.galaxies.power import PowerSpectrum

# 3 H^2 / (8 pi G) for H = 100 km/s/Mpc.
CRITICAL_DENSITY = 2.77537e11
# The linear overdensity delta_c of spherical collapse.
COLLAPSE_THRESHOLD = 1.686
# The mean density of a halo over that of the universe.
HALO_OVERDENSITY = 200
# The nodes of the integral over halo mass.
LN_MASSES = np.log(np.geomspace(1e8, 1e16, 80))
# The nodes of the integral over wavenumber that gives sigma(M).
LN_K = np.log(np.geomspace(1e-4, 300, 500))
# The one-halo term is smooth, so it is tabulated on `LN_K` with this stride.
ONE_HALO_STRIDE = 8
# The ratio of wavenumbers in the central difference for dln P / dln k.
SLOPE_STEP_RATIO = 1.01


def compute_power_response(
    linear_power: PowerSpectrum, omega_matter: float, h: float, z: Array, k: Array
) -> Array:
    """Return dP / d(overdensity) in Mpc^3, (n, m), at redshifts `z`, (n,), and `k`, (n, m)."""
    power = linear_power(z, k)
    power_ratio = linear_power(z, SLOPE_STEP_RATIO * k) / linear_power(z, k / SLOPE_STEP_RATIO)
    slope = np.log(power_ratio) / (2 * np.log(SLOPE_STEP_RATIO))
    one_halo_term = _compute_biased_one_halo_term(linear_power, omega_matter, h)
    return (47 / 21 - slope / 3) * power + one_halo_term(z, k)


def _compute_biased_one_halo_term(
    linear_power: PowerSpectrum, omega_matter: float, h: float
) -> PowerSpectrum:
    """Return I_12, the integral of n(M) b(M) [M u(k | M) / mean density]^2 over mass."""
    mean_density = CRITICAL_DENSITY * h**2 * omega_matter
    masses = np.exp(LN_MASSES)
    k = np.exp(LN_K)
    z = linear_power.z[:, None]

    lagrangian_radii = np.cbrt(3 * masses / (4 * np.pi * mean_density))
    window_arguments = lagrangian_radii[:, None] * k
    top_hat = 3 * spherical_jn(1, window_arguments) / window_arguments
    dimensionless_power = np.exp(linear_power.resample(LN_K).ln_power) * k**3 / (2 * np.pi**2)
    variances = dimensionless_power @ top_hat.T**2 * (LN_K[1] - LN_K[0])
    nu = COLLAPSE_THRESHOLD / np.sqrt(variances)
    mass_fractions = _compute_multiplicity(nu, z) * np.gradient(nu, LN_MASSES, axis=1)
    weights = mass_fractions * _compute_halo_bias(nu)

    concentrations = 10.14 * (masses * h / 2e12) ** -0.081 * (1 + z) ** -1.01
    coarse_k = k[::ONE_HALO_STRIDE, None, None]
    scaled_k = coarse_k * lagrangian_radii / np.cbrt(HALO_OVERDENSITY) / concentrations
    profiles = _compute_nfw_transform(scaled_k, concentrations)
    integral = trapezoid(weights * masses / mean_density * profiles**2, LN_MASSES)
    return PowerSpectrum(linear_power.z, LN_K[::ONE_HALO_STRIDE], np.log(integral.T))


def _compute_multiplicity(nu: Array, z: Array) -> Array:
    """Return the mass fraction in haloes per unit peak height `nu` (Tinker et al. 2010)."""
    one_plus_z = 1 + z.clip(0, 3)
    beta = 0.589 * one_plus_z**0.2
    gamma = 0.864 * one_plus_z**-0.01
    phi = -0.729 * one_plus_z**-0.08
    eta = -0.243 * one_plus_z**0.27
    power_law = (1 + (beta * nu) ** (-2 * phi)) * nu ** (2 * eta)
    return 0.368 * power_law * np.exp(-gamma * nu**2 / 2)


def _compute_halo_bias(nu: Array) -> Array:
    """Return the linear bias of haloes with peak height `nu` (Tinker et al. 2010)."""
    y = np.log10(HALO_OVERDENSITY)
    cutoff = np.exp(-((4 / y) ** 4))
    a = 0.44 * y - 0.88
    low_mass_term = (1 + 0.24 * y * cutoff) * nu**a / (nu**a + COLLAPSE_THRESHOLD**a)
    return 1 - low_mass_term + 0.183 * nu**1.5 + (0.019 + 0.107 * y + 0.19 * cutoff) * nu**2.4


def _compute_nfw_transform(x: Array, c: Array) -> Array:
    """Return the Fourier transform u of an NFW profile, at x = k r_s and concentration c."""
    outer_sine, outer_cosine = sici((1 + c) * x)
    inner_sine, inner_cosine = sici(x)
    integrals = np.sin(x) * (outer_sine - inner_sine) + np.cos(x) * (outer_cosine - inner_cosine)
    return (integrals - np.sin(c * x) / ((1 + c) * x)) / (np.log1p(c) - c / (1 + c))
