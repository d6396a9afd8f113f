"""Thresholds on delta chi-square, the excess over the best point, that rank a point's relevance."""

import numpy as np
from scipy.special import chdtri

from cobaya_dali.numerics.arrays import Array, compute_squared_norm

# Posterior mass that may be ignored. This is the tail of a Gaussian beyond 6 sigma.
NEGLIGIBLE_MASS = 1e-9
# A point above this, which is 20 sigma, does not locate the posterior and anchors no trust region.
MAX_VALIDATED_DELTA_CHI2 = 400.0
# Empirical: a point above this does not improve the fit of a surrogate model.
MAX_TRAINING_DELTA_CHI2 = 1e7
# Empirical: a region near the best point, but this far above it, has no significant mass.
SIGNIFICANT_MASS_DELTA_CHI2 = 12.0
# Empirical: the error allowed to a fit, as a fraction of a point's distance in sigma beyond the
# relevant delta chi-square.
NUGGET_FRACTION = 0.2
# Empirical: no smooth chi-square exceeds that of its Gaussian approximation by this factor.
PENALTY_CHI2_RATIO = 1e6


def compute_relevant_delta_chi2(parameter_count: int) -> float:
    """Return the delta chi-square that encloses all but NEGLIGIBLE_MASS of a Gaussian."""
    return float(chdtri(parameter_count, NEGLIGIBLE_MASS))


def compute_significant_delta_chi2(squared_distances: Array) -> Array:
    """Return the delta chi-square below which a region can change a posterior width.

    `squared_distances` are d^2, for regions d sigma from the best point. Such a region has about
    d times the volume and d^2 times the leverage, which adds 2 ln d^3 to the threshold.
    """
    return SIGNIFICANT_MASS_DELTA_CHI2 + 3 * np.log1p(squared_distances)


def compute_nugget_variance(delta_chi2: Array, parameter_count: int) -> Array:
    """Return the error variance allowed to fitted whitened residuals: (k,) -> (k,)."""
    excess = delta_chi2 - compute_relevant_delta_chi2(parameter_count)
    return NUGGET_FRACTION**2 * excess.clip(0)


def detect_penalties(likelihood_chi2: Array, delta_chi2: Array, whitened_points: Array) -> Array:
    """Return a mask, (k,), of the points that a likelihood has rejected with a finite penalty.

    A penalty is a high chi-square that is either identical at several points, or far too high
    for the point's distance from the posterior mean.

    Parameters
    ----------
    likelihood_chi2 : (k, t) array
        The chi-square of each likelihood that provides no residuals.
    delta_chi2 : (k,) array
        The delta chi-square of the whole posterior.
    whitened_points : (k, n) array
        The points, in coordinates in which the posterior has zero mean and unit covariance.
    """
    is_penalty = np.zeros(len(delta_chi2), dtype=bool)
    for chi2 in likelihood_chi2.T:
        _, value_indices, counts = np.unique(chi2, return_inverse=True, return_counts=True)
        is_high = np.isfinite(chi2) & (chi2 > np.nanmin(chi2) + MAX_VALIDATED_DELTA_CHI2)
        is_repeated = counts[value_indices] > 1
        is_steep = delta_chi2 > PENALTY_CHI2_RATIO * (1 + compute_squared_norm(whitened_points))
        is_penalty |= is_high & (is_repeated | is_steep)
    return is_penalty
