"""The covariance that modes larger than a survey add to its angular spectra.

Cov(C_ij(l), C_km(l')) = integral dz W_i W_j W_k W_m R(l) R(l') s_b^2 / (H r^4), where R is the
response of P to an overdensity, minus b P for each galaxy field, whose mean the survey measures.
Each galaxy field also scales R by sqrt(P_cb / P_m), as it does P.
"""

import numpy as np
from scipy.integrate import trapezoid
from scipy.special import j1

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.background import SPEED_OF_LIGHT
from cobaya_dali.physics.galaxies.halo_model import compute_power_response
from cobaya_dali.physics.galaxies.limber import LimberProjection
from cobaya_dali.physics.galaxies.power import PowerSpectrum

# The nodes k R of the integral over the survey's window, with R the survey's radius.
WINDOW_ARGUMENTS = np.geomspace(1e-3, 300, 2000)


def compute_super_sample_shifts(
    projection: LimberProjection,
    linear_power: PowerSpectrum,
    windows: Array,
    biases: Array,
    fsky: float,
) -> Array:
    """Return the change of the spectra, (c, l, n, n), for one sigma of each cell's mean density.

    `windows` and `biases` have shape (n, s), and the bias is zero for a lensing field. The survey
    is a disc that covers `fsky` of the sky.
    """
    cosmology = projection.cosmology
    grid = projection.grid
    h = cosmology.hubble_rate[0] * SPEED_OF_LIGHT / 100
    response = compute_power_response(
        linear_power, cosmology.omega_matter, h, grid.cell_centers, projection.k
    )
    overlaps = projection.integrate_window_products(windows, windows)
    shifts = response[..., None, None] * overlaps[:, None]

    biased_overlaps = projection.integrate_window_products(biases * windows, windows)
    mean_density_term = biased_overlaps + biased_overlaps.swapaxes(1, 2)
    shifts -= projection.matter_power[..., None, None] * mean_density_term[:, None]

    cb_ratio = np.sqrt(projection.cb_power / projection.matter_power)
    field_ratios = np.where(biases.any(axis=1), cb_ratio[..., None], 1.0)
    shifts *= field_ratios[..., :, None]
    shifts *= field_ratios[..., None, :]

    slice_depths = grid.widths / projection.hubble_rate
    cell_depths = slice_depths.reshape(len(grid.cell_centers), -1).sum(axis=1)
    radii = grid.average_cells(projection.transverse_distance) * np.arccos(1 - 2 * fsky)
    variances = _compute_disc_variance(linear_power, grid.cell_centers, radii) / cell_depths
    shifts *= np.sqrt(variances)[:, None, None, None]
    return shifts


def _compute_disc_variance(linear_power: PowerSpectrum, z: Array, radii: Array) -> Array:
    """Return s_b^2 in Mpc: the integral of P [2 J1(k R) / (k R)]^2 d^2k / (2 pi)^2."""
    k = WINDOW_ARGUMENTS / radii[:, None]
    window = (2 * j1(WINDOW_ARGUMENTS) / WINDOW_ARGUMENTS) ** 2
    return trapezoid(linear_power(z, k) * window * k**2, np.log(WINDOW_ARGUMENTS)) / (2 * np.pi)
