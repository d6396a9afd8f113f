"""A trust-region Gauss-Newton search for the posterior's mode, for expensive theories.

Each iteration linearizes the slow block's outputs and fits every parameter to that linear model,
so fast parameters cost no theory call. The search ends near the mode, where training the emulator
on posterior samples is more efficient. Shapes use n parameters, of which s are slow.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.derivatives.step_selection import select_automatic_steps
from cobaya_dali.derivatives.trial_steps import build_trial_points
from cobaya_dali.errors import TheoryError
from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky, describe_point
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.laplace import compute_laplace_covariance
from cobaya_dali.optimize.levenberg_marquardt import (
    DEFAULT_MAX_ITERATIONS,
    GRID_SPACING,
    MinimizationResult,
    minimize_chi2,
)
from cobaya_dali.problem.problem import Problem, make_failure_error
from cobaya_dali.surrogates.emulator import TheoryEmulator

log = logging.getLogger("forecast")

# Values without a stated derivation are empirical.

# Limit on the linearizations of the theory.
MAX_LINEARIZATIONS = 40
# Limit on the steps tried with one linearization.
MAX_BACKTRACKS = 4
# The search ends when a step's chi-square is predicted to within this, per slow parameter.
PREDICTION_TOLERANCE = 3
# The tolerance in chi-square for minimizing an approximate model.
COARSE_CHI2_TOLERANCE = 1e-3
# A rejected step is multiplied by this factor, and an accepted one may be divided by it.
BACKTRACK_FACTOR = 0.35
# A linearization is a secant, not a tangent, if its offsets exceed this many standard deviations.
MAX_LOCAL_OFFSET = 30
# Limit on those offsets, in trial steps.
MAX_OFFSET_STEPS = 16


@dataclass(frozen=True)
class _Linearization:
    """A problem whose slow outputs are linear about one point.

    Attributes
    ----------
    steps : (n,) array
        Finite-difference steps for `problem`.
    origin : MinimizationResult
        That point, after the fast parameters have been fitted.
    covariance : (n, n) array
        The Laplace covariance at `origin`.
    is_local : bool
        Whether the finite differences were short enough to give the tangent.
    """

    problem: Problem
    steps: Array
    origin: MinimizationResult
    covariance: Array
    is_local: bool


@dataclass(frozen=True)
class _StepResult:
    """The state after one Gauss-Newton step. The trust `radius` is in trial steps."""

    point: Array
    chi2: float
    radius: float
    has_improved: bool
    is_converged: bool


def select_emulator_steps(problem: Problem, point: Array, order: int = 2) -> Array:
    """Return finite-difference steps, (n,), for a `problem` whose source is an emulator."""
    return select_automatic_steps(problem, point, order).steps


def find_mode_by_gauss_newton(
    problem: Problem, start: Array, is_free: Array, max_iterations: int = DEFAULT_MAX_ITERATIONS
) -> GaussianApproximation:
    """Return a point near the mode, with its Laplace covariance, or raise TheoryError.

    The search begins at `start`, (n,), and changes the parameters for which `is_free`, (n,), is
    true. `max_iterations` limits each minimization of a linearized model.
    """
    point = start
    radius = np.inf
    offset_scale = 1.0
    trial_points = build_trial_points(problem.priors, start, problem.trial_steps)
    offsets = (trial_points[1:] - start)[problem.slow_mask]
    for _ in range(MAX_LINEARIZATIONS):
        linearization = _linearize_problem(problem, point, offsets, is_free, max_iterations)
        step = _take_step(problem, linearization, start, is_free, radius, max_iterations)
        point = step.point
        if step.is_converged:
            return GaussianApproximation(point, linearization.covariance)
        log.info("Searching for the best fit: chi-square %.1f.", step.chi2)
        if step.has_improved:
            offset_scale = 1.0
            radius = step.radius
        else:
            offset_scale *= BACKTRACK_FACTOR**2
            radius = np.inf
        offsets = offset_scale * _build_sigma_offsets(problem, linearization.covariance)
    raise build_stall_error(problem, point)


def build_stall_error(problem: Problem, point: Array) -> TheoryError:
    """Return the error for a search that ended at `point`, (n,), without finding a mode."""
    location = describe_point(problem.parameter_names, point)
    return TheoryError(
        f"The search for the best fit stalled at {location}. Give each parameter a `ref` nearer "
        "the peak, or give the sampler a `fiducial`."
    )


def offset_within_priors(problem: Problem, point: Array, offsets: Array) -> Array:
    """Return `point` plus each of `offsets`, (k, n), reversing any that would leave the priors."""
    priors = problem.priors
    is_allowed = np.isfinite(problem.compute_prior_chi2(point + offsets))
    offsets = np.where(is_allowed[:, None], offsets, -offsets)
    is_inside = (point + offsets > priors.lower) & (point + offsets < priors.upper)
    return point + np.where(is_inside, offsets, -offsets)


def _linearize_problem(
    problem: Problem, point: Array, offsets: Array, is_free: Array, max_iterations: int
) -> _Linearization:
    """Linearize the slow outputs over `offsets`, (s, n), and fit the fast parameters at `point`."""
    slow_mask = problem.slow_mask
    offsets, outputs = _evaluate_offsets(problem, point, offsets)
    linear_problem = replace(problem, source=_fit_linear_emulator(problem, point, offsets, outputs))
    steps = select_emulator_steps(linear_problem, point)
    origin = minimize_chi2(
        linear_problem, point, steps, is_free & ~slow_mask, COARSE_CHI2_TOLERANCE, max_iterations
    )
    covariance = compute_laplace_covariance(linear_problem, origin.point, steps)
    slow_factor = compute_scaled_cholesky(covariance)[np.ix_(slow_mask, slow_mask)]
    whitened_offsets = np.linalg.solve(slow_factor, offsets[:, slow_mask].T)
    is_local = bool(np.abs(whitened_offsets).max() < MAX_LOCAL_OFFSET)
    return _Linearization(linear_problem, steps, origin, covariance, is_local)


def _evaluate_offsets(problem: Problem, point: Array, offsets: Array) -> tuple[Array, Array]:
    """Call the theory at `point` and its `offsets`, reversing and shortening any that fail.

    Returns the offsets that succeeded, (s, n), and the slow outputs, (1 + s, m).
    """
    for _ in range(2 * MAX_BACKTRACKS):
        points = offset_within_priors(problem, point, offsets)
        offsets = points - point
        outputs = problem.store(np.vstack([point, points]))
        has_failed = np.isnan(outputs[1:]).all(axis=1)
        if not has_failed.any():
            return offsets, outputs
        offsets[has_failed] *= -BACKTRACK_FACTOR
    failed_point = points[has_failed.argmax()]
    raise make_failure_error(problem.store.last_failure, problem.parameter_names, failed_point)


def _fit_linear_emulator(
    problem: Problem, point: Array, offsets: Array, outputs: Array
) -> TheoryEmulator:
    """Return the first-order series through `outputs`, (1 + s, m), at `point` and its `offsets`."""
    slow_mask = problem.slow_mask
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.log(outputs[1:] / outputs[0])
    # Products of constant sign are mostly near power laws, and logarithms preserve that sign.
    log_mask = problem.log_eligible_mask & (np.abs(log_ratios) < 0.3).all(axis=0)
    changes = np.where(log_mask, log_ratios, outputs[1:] - outputs[0])
    units = problem.trial_steps[slow_mask]
    slopes = np.linalg.pinv(offsets[:, slow_mask] / units) @ changes / units[:, None]
    return TheoryEmulator.from_taylor_series(point[slow_mask], outputs[0], slopes, log_mask)


def _take_step(
    problem: Problem,
    linearization: _Linearization,
    grid_origin: Array,
    is_free: Array,
    radius: float,
    max_iterations: int,
) -> _StepResult:
    """Step to the linear model's minimum, and shrink `radius` until the true chi-square falls."""
    origin = linearization.origin
    tolerance = PREDICTION_TOLERANCE * problem.slow_mask.sum()
    is_blocked = False
    for _ in range(MAX_BACKTRACKS):
        fit, is_constrained = _minimize_in_radius(linearization, is_free, radius, max_iterations)
        new_point = _snap_point(problem, fit.point, grid_origin, linearization.covariance)
        predicted_chi2 = linearization.problem.compute_chi2(new_point[None])[0]
        actual_chi2 = problem.compute_chi2(new_point[None])[0]
        has_improved = actual_chi2 < origin.chi2
        is_blocked = is_blocked or np.isinf(actual_chi2)
        is_predicted = (
            linearization.is_local
            and not is_constrained
            and abs(actual_chi2 - predicted_chi2) < tolerance
        )
        if is_predicted:
            break
        length = _compute_step_length(problem, fit.point - origin.point)
        if has_improved:
            radius = max(length, 1) / BACKTRACK_FACTOR if is_constrained else np.inf
            break
        radius = BACKTRACK_FACTOR * length

    chi2 = min(actual_chi2, origin.chi2)
    is_converged = is_predicted or (
        linearization.is_local
        and origin.chi2 - chi2 < 1
        and (is_blocked or origin.chi2 - predicted_chi2 < tolerance)
    )
    point = new_point if has_improved else origin.point
    return _StepResult(point, chi2, radius, has_improved, is_converged)


def _minimize_in_radius(
    linearization: _Linearization, is_free: Array, radius: float, max_iterations: int
) -> tuple[MinimizationResult, bool]:
    """Return the linear model's minimum within `radius` trial steps, and whether that binds."""
    problem = linearization.problem
    origin = linearization.origin

    def minimize_with_penalty(precisions: Array | float) -> MinimizationResult:
        return minimize_chi2(
            problem,
            origin.point,
            linearization.steps,
            is_free,
            COARSE_CHI2_TOLERANCE,
            max_iterations,
            precisions,
        )

    penalty = 0.0
    fit = minimize_with_penalty(penalty)
    length = _compute_step_length(problem, fit.point - origin.point)
    while length > radius:
        gain = abs(origin.chi2 - fit.chi2) + COARSE_CHI2_TOLERANCE
        penalty = max(4 * penalty, gain / (8 * length**2))
        fit = minimize_with_penalty(penalty * problem.slow_mask / problem.trial_steps**2)
        length = _compute_step_length(problem, fit.point - origin.point)
    return fit, penalty > 0


def _snap_point(problem: Problem, point: Array, grid_origin: Array, covariance: Array) -> Array:
    """Snap `point` to a grid, so that reruns find it in the cache, unless a prior forbids that."""
    conditional_std = np.diag(np.linalg.inv(covariance)).clip(1e-300) ** -0.5
    snapped_point = problem.snap_to_grid(point, grid_origin, GRID_SPACING * conditional_std)
    snapped_point = problem.priors.clip_points(snapped_point)
    return snapped_point if problem.is_allowed(snapped_point[None])[0] else point


def _compute_step_length(problem: Problem, step: Array) -> float:
    """Return the norm of `step`, (n,), over the slow parameters, in trial steps."""
    return float(np.linalg.norm((step / problem.trial_steps)[problem.slow_mask]))


def _build_sigma_offsets(problem: Problem, covariance: Array) -> Array:
    """Return offsets, (s, n), of at most one sigma along independent slow directions."""
    slow_mask = problem.slow_mask
    prior_ranges = problem.priors.upper - problem.priors.lower
    offsets = np.zeros((slow_mask.sum(), len(slow_mask)))
    offsets[:, slow_mask] = compute_scaled_cholesky(covariance[np.ix_(slow_mask, slow_mask)]).T
    max_offsets = np.minimum(MAX_OFFSET_STEPS * problem.trial_steps, prior_ranges / 8)
    excess = (np.abs(offsets) / max_offsets).max(axis=1, keepdims=True)
    return offsets / np.maximum(excess, 1)
