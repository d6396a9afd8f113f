"""Starting points for the mode search: along lines, over the prior, and across its bounds."""

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm, invert_scaled
from cobaya_dali.numerics.delta_chi2 import SIGNIFICANT_MASS_DELTA_CHI2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.known_modes import KnownModes
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem

# Where a prior has no bound, the search extends this many standard deviations (empirical).
FAR_SEARCH_SIGMAS = 300
# Lines, and half of the scattered points, extend only this many (empirical).
NEAR_SEARCH_SIGMAS = 20
# A sample touches a bound if it is within this fraction of a standard deviation or of the range.
BOUND_CONTACT_FRACTION = 0.1
# Two search directions are parallel if the cosine of their angle exceeds this.
MAX_DIRECTION_COSINE = 0.95


def compute_search_box(priors: Priors, mode: GaussianApproximation, sigmas: float) -> Array:
    """Return the limits, (2, n): each bounded prior's range, or else `sigmas` around `mode`."""
    is_bounded = np.isfinite(priors.upper - priors.lower)
    half_widths = np.where(is_bounded, np.inf, sigmas * mode.std)
    return priors.compute_search_box(mode.mean, half_widths)


def scatter_over_prior(
    priors: Priors,
    mode: GaussianApproximation,
    is_free: Array,
    count: int,
    rng: np.random.Generator,
) -> Array:
    """Return about `count` points, (k, n): half over the whole search box, and half near `mode`.

    Parameters for which `is_free`, (n,), is false keep their values at `mode`.
    """
    lower, upper = compute_search_box(priors, mode, FAR_SEARCH_SIGMAS)
    far_half_widths = np.maximum(upper - mode.mean, mode.mean - lower)
    near_half_widths = NEAR_SEARCH_SIGMAS * mode.std
    far_points = priors.sample_latin_hypercube(count // 2, mode.mean, far_half_widths, rng)
    near_points = priors.sample_latin_hypercube(count // 2, mode.mean, near_half_widths, rng)
    points = np.vstack([far_points, near_points])
    return priors.clip_points(np.where(is_free, points, mode.mean))


def spread_along_lines(
    priors: Priors, known: KnownModes, directions: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return `count` stratified points on each of d lines through the latest mode: (d count, n).

    `directions` has shape (d, n). Each line ends at the search box.
    """
    origin = known.modes[-1].mean
    box = compute_search_box(priors, known.main_mode, NEAR_SEARCH_SIGMAS)
    with np.errstate(divide="ignore", invalid="ignore"):
        intersections = (box[:, None] - origin) / directions
    line_starts = np.nanmax(np.fmin(*intersections), axis=1, keepdims=True)
    line_ends = np.nanmin(np.fmax(*intersections), axis=1, keepdims=True)
    fractions = (np.arange(count) + rng.random((len(directions), count))) / count
    positions = line_starts + (line_ends - line_starts) * fractions
    offsets = positions[:, :, None] * directions[:, None]
    return priors.clip_points(origin + offsets.reshape(-1, len(origin)))


def compute_degeneracy_directions(mode: GaussianApproximation, is_free: Array) -> Array:
    """Return, for each of f free parameters, the direction of its profile at `mode`: (f, n)."""
    directions = np.zeros((is_free.sum(), len(is_free)))
    directions[:, is_free] = invert_scaled(mode.precision[np.ix_(is_free, is_free)])
    return directions


def drop_parallel_directions(directions: Array, scales: Array) -> Array:
    """Drop each of the (k, n) directions that, in units of `scales`, parallels an earlier one."""
    scaled = directions / scales
    unit_vectors = scaled / np.sqrt(compute_squared_norm(scaled))[:, None]
    is_parallel = np.abs(unit_vectors @ unit_vectors.T) > MAX_DIRECTION_COSINE
    return directions[~np.tril(is_parallel, -1).any(axis=1)]


def wrap_across_bounds(problem: Problem, known: KnownModes, parameter_mask: Array) -> Array:
    """Return the points, (k, n), at which the posterior would continue if it were periodic.

    There is one for each bound that the pilot touches, among the parameters in `parameter_mask`.
    """
    priors = problem.priors
    pilot = known.pilot
    ranges = priors.upper - priors.lower
    margins = BOUND_CONTACT_FRACTION * np.minimum(known.main_mode.std, ranges)
    max_delta_chi2 = SIGNIFICANT_MASS_DELTA_CHI2 + len(parameter_mask)
    wrapped_points = []
    for axis in np.flatnonzero(parameter_mask & np.isfinite(ranges)):
        bounds = priors.lower[axis], priors.upper[axis]
        for bound, opposite_bound in (bounds, bounds[::-1]):
            is_touching = np.abs(pilot.points[:, axis] - bound) < margins[axis]
            delta_chi2 = np.where(is_touching, pilot.delta_chi2, np.inf)
            if delta_chi2.min() < max_delta_chi2:
                point = pilot.points[delta_chi2.argmin()].copy()
                point[axis] = opposite_bound + np.sign(bound - opposite_bound) * margins[axis] / 10
                wrapped_points.append(point)
    points = np.array(wrapped_points).reshape(len(wrapped_points), len(parameter_mask))
    return points[problem.is_allowed(points)]
