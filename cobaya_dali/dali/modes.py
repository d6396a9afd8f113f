"""The modes of the DALI posterior, by Newton descents on its exact derivatives."""

import numpy as np

from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.laplace import approximate_by_reference

# A mode above this delta chi-square, which is 4 sigma, holds negligible mass.
MAX_MODE_DELTA_CHI2 = 16.0
# The search ends with this many secondary modes, since DALI is then of no use.
MAX_SECONDARY_MODES = 6
# Each round restarts from at most this many of the modes that it found (empirical).
MAX_RESTART_MODES = 3
# Two modes are distinct if they are more than this many standard deviations apart,
MIN_SEPARATION_SIGMAS = 0.5
# and if chi-square rises above both by this much,
MIN_BARRIER_CHI2 = 0.01
# at one of this many points on the line between them.
BARRIER_TEST_POINTS = 17
# The number of random starting points of each kind (empirical),
RANDOM_START_COUNT = 32
# and the smaller number that is used in more than `HIGH_DIMENSION` dimensions.
HIGH_DIMENSION_START_COUNT = 8
HIGH_DIMENSION = 20
# Those points are Gaussian with this many standard deviations, or uniform within this many.
GAUSSIAN_START_SIGMAS = 4
UNIFORM_START_SIGMAS = 30
# The limit on a descent's iterations, and the change in half of chi-square that ends it.
MAX_NEWTON_ITERATIONS = 60
NEWTON_TOLERANCE = 1e-7
# The damping starts here, and is multiplied by a factor after a good or a bad step (empirical).
INITIAL_DAMPING = 1e-2
DAMPING_DECREASE = 0.25
DAMPING_INCREASE = 8


def find_main_mode(posterior: DaliPosterior) -> Array:
    """Return the mode, (n,), that a bounded descent from the expansion point reaches."""
    return _descend_by_newton(posterior, posterior.center[None])[0]


def find_dali_modes(posterior: DaliPosterior) -> list[GaussianApproximation]:
    """Return Fisher's Gaussian at the expansion point, then each other mode of the doublet."""
    factor = posterior.cholesky_factor
    modes = [GaussianApproximation(posterior.center, factor @ factor.T)]
    if not posterior.has_higher_orders:
        return modes
    main_point = find_main_mode(posterior)
    max_chi2 = posterior.compute_chi2(main_point[None])[0] + MAX_MODE_DELTA_CHI2
    known_points = [main_point]
    starts = np.vstack([_build_quartic_starts(posterior, main_point), _scatter_starts(posterior)])
    while len(starts) and len(modes) <= MAX_SECONDARY_MODES:
        # The first start is a known mode.
        points = _descend_by_newton(posterior, starts)[1:]
        chi2 = posterior.compute_chi2(points)
        previous_count = len(known_points)
        for point in points[np.argsort(chi2)][np.sort(chi2) < max_chi2]:
            if _is_distinct(posterior, point, known_points):
                known_points.append(point)
                hessian = posterior.compute_derivatives(point[None])[2][0]
                modes.append(approximate_by_reference(hessian, posterior.priors, point, factor))
        # Second minima along independent directions combine, so the search repeats from new modes.
        new_points = known_points[previous_count:][:MAX_RESTART_MODES]
        new_starts = [_build_quartic_starts(posterior, point) for point in new_points]
        starts = np.vstack([starts[:0], *new_starts])
    return modes[: MAX_SECONDARY_MODES + 1]


def _is_distinct(posterior: DaliPosterior, point: Array, known_points: list[Array]) -> bool:
    """Return whether `point`, (n,), is separated from every known mode by a barrier."""
    offsets = posterior.whiten_points(np.array(known_points)) - posterior.whiten_points(point[None])
    is_distant = compute_squared_norm(offsets).min() > MIN_SEPARATION_SIGMAS**2
    return is_distant and all(_has_barrier(posterior, point, other) for other in known_points)


def _has_barrier(posterior: DaliPosterior, first: Array, second: Array) -> bool:
    line = _clip_to_bounds(posterior, np.linspace(first, second, BARRIER_TEST_POINTS))
    chi2 = posterior.compute_chi2(line)
    return bool(chi2.max() > max(chi2[0], chi2[-1]) + MIN_BARRIER_CHI2)


def _clip_to_bounds(posterior: DaliPosterior, points: Array) -> Array:
    return points.clip(posterior.priors.lower, posterior.priors.upper)


def _build_quartic_starts(posterior: DaliPosterior, origin: Array) -> Array:
    """Return `origin`, then a guess at a second minimum along each axis and each degeneracy.

    Along a line, the doublet is a quartic in t. If it is a perfect square with a root at `origin`,
    its other root is at t = -c3 / (2 c4), where c3 and c4 are the coefficients of t^3 and t^4.
    """
    covariance = posterior.cholesky_factor @ posterior.cholesky_factor.T
    directions = np.vstack([np.diag(posterior.scales), covariance / posterior.scales[:, None]])
    values = {t: posterior.compute_derivatives(origin + t * directions)[0] for t in (1, -1, 2, -2)}
    central_value = posterior.compute_derivatives(origin[None])[0]
    quartic = (values[2] + values[-2] - 4 * (values[1] + values[-1]) + 6 * central_value) / 24
    cubic = (values[2] - values[-2] - 2 * (values[1] - values[-1])) / 12
    roots = np.clip(-cubic / (2 * np.maximum(quartic, 1e-12)), -1e3, 1e3)
    return _clip_to_bounds(posterior, np.vstack([origin, origin + roots[:, None] * directions]))


def _scatter_starts(posterior: DaliPosterior) -> Array:
    """Return random starting points, (k, n), around the posterior and across the prior."""
    rng = np.random.default_rng(0)
    center = posterior.center
    count = RANDOM_START_COUNT if len(center) <= HIGH_DIMENSION else HIGH_DIMENSION_START_COUNT
    half_widths = UNIFORM_START_SIGMAS * posterior.scales
    uniform_points = posterior.priors.sample_latin_hypercube(count, center, half_widths, rng)
    normals = GAUSSIAN_START_SIGMAS * rng.standard_normal((count, len(center)))
    gaussian_points = center + normals @ posterior.cholesky_factor.T
    return _clip_to_bounds(posterior, np.vstack([gaussian_points, uniform_points]))


def _descend_by_newton(posterior: DaliPosterior, starts: Array) -> Array:
    """Run damped Newton descents from all `starts`, (k, n), at once, within the prior bounds.

    Returns the end of the first descent, followed by those of the others that converged.
    """
    scales = posterior.scales
    priors = posterior.priors
    points = starts.copy()
    values, gradients, hessians = posterior.compute_derivatives(points)
    dampings = np.full(len(points), INITIAL_DAMPING)
    active = np.arange(len(points))
    for _ in range(MAX_NEWTON_ITERATIONS):
        current = points[active]
        slopes = gradients[active] * scales
        is_held_below = (current <= priors.lower) & (slopes > 0)
        is_held_above = (current >= priors.upper) & (slopes < 0)
        is_free = ~(is_held_below | is_held_above)
        matrices = hessians[active] * np.outer(scales, scales)
        matrices = matrices * is_free[:, :, None] * is_free[:, None]
        matrices += dampings[active, None, None] * np.eye(len(scales))
        steps = np.linalg.solve(matrices, (slopes * is_free)[..., None])[..., 0]
        trials = _clip_to_bounds(posterior, current - steps * scales)

        trial_values, trial_gradients, trial_hessians = posterior.compute_derivatives(trials)
        gains = values[active] - trial_values
        is_improved = gains > 0
        improved = active[is_improved]
        points[improved] = trials[is_improved]
        values[improved] = trial_values[is_improved]
        gradients[improved] = trial_gradients[is_improved]
        hessians[improved] = trial_hessians[is_improved]
        dampings[active] *= np.where(is_improved, DAMPING_DECREASE, DAMPING_INCREASE)
        active = active[np.abs(gains) > NEWTON_TOLERANCE]
        if not active.size:
            break
    return np.delete(points, active[active > 0], axis=0)
