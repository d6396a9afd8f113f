"""The ends of the posterior's degeneracies, found as the bounds of each profile likelihood.

A thin, curved degeneracy can extend beyond any sample, or leave a trust region unnoticed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.laplace import approximate_by_stencil
from cobaya_dali.optimize.whitened_objective import WhitenedObjective
from cobaya_dali.posterior.boundary_layer import is_in_boundary_layer
from cobaya_dali.posterior.evaluated_samples import Density
from cobaya_dali.posterior.known_modes import KnownModes
from cobaya_dali.posterior.start_points import NEAR_SEARCH_SIGMAS
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.trust_region import SurrogateDomain

# A profile is followed to this delta chi-square, which is 3.5 sigma (from the calibration models).
PROFILE_DELTA_CHI2 = 12.0
# A stretched profile is followed to this one, since a plateau at 16 can change a width by 17%.
STRETCHED_PROFILE_DELTA_CHI2 = 22.0
# A profile is stretched if it is this many times as long as a Gaussian's (empirical).
STRETCHED_LENGTH_RATIO = 1.2
# In more dimensions than this, no sample reaches even a Gaussian's bounds, so only stretched
# profiles count.
MAX_UNSTRETCHED_DIMENSION = 6
# In more dimensions than this, the profiles cost too much and are not followed.
MAX_PROFILED_DIMENSION = 24
# The pilot has missed a profile bound if it ends this many standard deviations before it.
MIN_SHORTFALL_SIGMAS = 0.3
# SLSQP's limit on iterations, and its tolerance in standard deviations (empirical).
MAX_PROFILE_ITERATIONS = 30
PROFILE_BOUND_TOLERANCE = 0.03
# The Gaussianity test evaluates chi-square this many standard deviations from the mode,
GAUSSIANITY_TEST_SIGMAS = 4
# and allows this error in the logarithm of delta chi-square there (empirical).
GAUSSIANITY_LOG_TOLERANCE = 0.5


@dataclass(frozen=True)
class ProfileBounds:
    """The profile bounds that the pilot sample does not cover.

    Attributes
    ----------
    unsampled : tuple of GaussianApproximation
        Laplace approximations at the bounds that lie well inside every trust region.
    untrusted : (k, n) array
        The bounds that lie in a boundary layer or outside a trust region.
    """

    unsampled: tuple[GaussianApproximation, ...]
    untrusted: Array


def find_profile_bounds(
    density: Density, priors: Priors, known: KnownModes, domains: Sequence[SurrogateDomain]
) -> ProfileBounds:
    """Follow the profile likelihood of each parameter in both directions, beyond the pilot.

    `density` must be cheap to evaluate, and must extend beyond the trust regions of `domains`.
    """
    pilot = known.pilot
    untrusted = pilot.points[:0]
    axes = range(len(priors) if len(priors) <= MAX_PROFILED_DIMENSION else 0)
    for axis, sign in itertools.product(axes, (1, -1)):
        sampled_extent = (sign * pilot.points[:, axis]).max()
        min_extent = sampled_extent + MIN_SHORTFALL_SIGMAS * pilot.posterior.std[axis]
        if max(sign * priors.lower[axis], sign * priors.upper[axis]) < min_extent:
            continue
        bound = _find_significant_bound(density, priors, known, axis, sign)
        if bound is None:
            continue
        if any(is_in_boundary_layer(domain, bound[None])[0] for domain in domains):
            untrusted = np.vstack([untrusted, bound])
        elif sign * bound[axis] > min_extent:
            chi2 = density(bound[None])[0][0]
            if known.is_new_mode(bound, chi2):
                known = known.with_new_mode(_approximate_at_bound(density, priors, known, bound))
    return ProfileBounds(known.new_modes, untrusted)


def _find_significant_bound(
    density: Density, priors: Priors, known: KnownModes, axis: int, sign: int
) -> Array | None:
    """Return the bound, (n,), of one profile in the direction `sign`, or None if none counts."""
    pilot = known.pilot
    is_low = pilot.delta_chi2 < max(PROFILE_DELTA_CHI2, np.quantile(pilot.delta_chi2, 0.1))
    start = pilot.points[np.where(is_low, sign * pilot.points[:, axis], -np.inf).argmax()]
    direction = sign * np.eye(len(priors))[axis]
    bound = _maximize_along(density, priors, known, start, direction, PROFILE_DELTA_CHI2)
    far_bound = _maximize_along(
        density, priors, known, bound, direction, STRETCHED_PROFILE_DELTA_CHI2
    )
    mean = pilot.posterior.mean[axis]
    std = pilot.posterior.std[axis]
    far_length = STRETCHED_LENGTH_RATIO * STRETCHED_PROFILE_DELTA_CHI2**0.5 * std
    if abs(far_bound[axis] - mean) > far_length:
        return far_bound
    stretched_length = STRETCHED_LENGTH_RATIO * PROFILE_DELTA_CHI2**0.5 * std
    if len(priors) > MAX_UNSTRETCHED_DIMENSION and abs(bound[axis] - mean) < stretched_length:
        return None
    return bound


def _maximize_along(
    density: Density,
    priors: Priors,
    known: KnownModes,
    start: Array,
    direction: Array,
    max_delta_chi2: float,
) -> Array:
    """Return the point, (n,), that maximises `direction` @ point within `max_delta_chi2`."""
    min_chi2 = known.min_chi2
    objective = WhitenedObjective(
        lambda points: density(points)[0] - min_chi2, priors, start, known.main_mode
    )
    whitened_direction = direction @ objective.coordinates.cholesky_factor
    unit_vector = whitened_direction / np.linalg.norm(whitened_direction)
    constraint = {
        "type": "ineq",
        "fun": lambda offset: max_delta_chi2 - objective(offset)[0],
        "jac": lambda offset: -objective(offset)[1],
    }
    result = minimize(
        lambda offset: (-unit_vector @ offset, -unit_vector),
        np.zeros(len(start)),
        method="SLSQP",
        jac=True,
        constraints=constraint,
        options={"maxiter": MAX_PROFILE_ITERATIONS, "ftol": PROFILE_BOUND_TOLERANCE},
    )
    # SLSQP may end at an infeasible point, so the best nearly feasible iterate is used.
    feasible = [offset for offset, value in objective.history if value < max_delta_chi2 + 1]
    best = max(feasible, key=lambda offset: unit_vector @ offset, default=0 * result.x)
    return objective.coordinates.to_point(best)


def _approximate_at_bound(
    density: Density, priors: Priors, known: KnownModes, point: Array
) -> GaussianApproximation:
    """Return the Laplace approximation at `point`, or the main mode's shape if that fails."""
    steps = known.compute_curvature_steps(priors)
    max_widths = NEAR_SEARCH_SIGMAS * known.main_mode.std
    gaussian = approximate_by_stencil(
        lambda points: density(points)[0], priors, point, steps, max_widths
    )
    return gaussian or known.translate_main_mode(point)


def is_nearly_gaussian(problem: Problem, mode: GaussianApproximation) -> bool:
    """Return whether chi-square is roughly parabolic along every degeneracy direction of `mode`."""
    offsets = GAUSSIANITY_TEST_SIGMAS * mode.covariance / mode.std[:, None]
    points = mode.mean + np.vstack([offsets, -offsets])
    points = points[problem.priors.is_within_bounds(points)]
    delta_chi2 = problem.compute_chi2(points) - problem.compute_chi2(mode.mean[None])
    if len(points) < len(offsets):
        return False
    log_ratios = np.log(delta_chi2 / GAUSSIANITY_TEST_SIGMAS**2)
    return bool((np.abs(log_ratios) < GAUSSIANITY_LOG_TOLERANCE).all())
