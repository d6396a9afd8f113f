"""The summary's entry for a profile likelihood, with its confidence intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import PchipInterpolator

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.report.summary.marginals import CREDIBLE_PERCENTAGES
from cobaya_dali.statistics.profiles import INTERVAL_DELTA_CHI2, Profile

# The quantiles at which a profile is compared with the marginal posterior: the median, and the ends
# of the central 68% and 95% intervals.
COMPARED_QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)
# The number of interpolated points between two adjacent nodes of a profile.
POINTS_PER_INTERVAL = 500


def build_profile_entry(
    profile: Profile, minimum_chi2: float, samples: Array, weights: Array
) -> dict[str, Any]:
    """Return the summary's entry. `samples` and `weights`, (k,), are the marginal posterior.

    Each interval runs between the outermost crossings of its delta chi-square. A limit is None if
    the profile ends before it crosses.
    """
    entry = {
        "values": profile.values.tolist(),
        "delta_chi2": (profile.chi2 - minimum_chi2).clip(0).tolist(),
        "miss": profile.chi2_error,
    }
    values, delta_chi2 = interpolate_profile(entry)
    for threshold, percentage in zip(INTERVAL_DELTA_CHI2, CREDIBLE_PERCENTAGES):
        indices = np.flatnonzero(delta_chi2 <= max(threshold, delta_chi2.min()))
        has_lower_limit = indices[0] > 0
        has_upper_limit = delta_chi2[-1] > threshold
        entry[f"lower{percentage}"] = float(values[indices[0]]) if has_lower_limit else None
        entry[f"upper{percentage}"] = float(values[indices[-1]]) if has_upper_limit else None
    entry["volume_shift"] = _compute_volume_shift(values, delta_chi2, samples, weights)
    return entry


def interpolate_profile(entry: Mapping[str, Any]) -> tuple[Array, Array]:
    """Return a fine grid of parameter values and delta chi-square there, from a summary's entry.

    The interpolation is in the signed square root of delta chi-square, which is linear for a
    Gaussian.
    """
    nodes = np.array(entry["values"])
    delta_chi2 = np.array(entry["delta_chi2"])
    signed_roots = np.sqrt(delta_chi2) * np.where(nodes < nodes[delta_chi2.argmin()], -1, 1)
    grid = np.linspace(nodes[:-1], nodes[1:], POINTS_PER_INTERVAL, endpoint=False, axis=1)
    grid = np.append(grid, nodes[-1])
    return grid, PchipInterpolator(nodes, signed_roots)(grid) ** 2


def _compute_volume_shift(
    values: Array, delta_chi2: Array, samples: Array, weights: Array
) -> float:
    """Return the largest difference between quantiles of the marginal and of exp(-delta_chi2 / 2).

    The unit is the posterior standard deviation. Both are truncated to the range of `values`.
    """
    cumulative = cumulative_trapezoid(np.exp(-delta_chi2 / 2), values, initial=0)
    profile_quantiles = np.interp(COMPARED_QUANTILES, cumulative / cumulative[-1], values)
    # The profile spans all but the posterior's far tails.
    range_weights = weights * ((samples >= values[0]) & (samples <= values[-1]))
    marginal_quantiles = np.quantile(
        samples,
        COMPARED_QUANTILES,
        weights=range_weights if range_weights.any() else weights,
        method="inverted_cdf",
    )
    std = np.sqrt(np.cov(samples, aweights=weights, ddof=0))
    return float(np.abs(profile_quantiles - marginal_quantiles).max() / std)
