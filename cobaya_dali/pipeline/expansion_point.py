"""The expansion point and the derivatives there: by a stencil, an emulator or a regression.

Shapes use n parameters, of which s are slow. A gain is a decrease in chi-square.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.step_convergence import check_step_convergence
from cobaya_dali.derivatives.step_selection import (
    StepSelection,
    select_automatic_steps,
    select_steps,
)
from cobaya_dali.errors import TheoryError
from cobaya_dali.numerics.arrays import Array, describe_point
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.gauss_newton import (
    COARSE_CHI2_TOLERANCE,
    PREDICTION_TOLERANCE,
    build_stall_error,
    find_mode_by_gauss_newton,
    offset_within_priors,
    select_emulator_steps,
)
from cobaya_dali.optimize.laplace import compute_laplace_covariance
from cobaya_dali.optimize.levenberg_marquardt import DEFAULT_CHI2_TOLERANCE, minimize_chi2
from cobaya_dali.problem.costs import CHEAP_CALL_SECONDS
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import Settings
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.emulator import TheoryEmulator
from cobaya_dali.surrogates.emulator_fit import EmulatorFit, TaylorTrend

log = logging.getLogger("forecast")

# Values without a stated derivation are empirical.

# A fit has not converged if its expected gain is still above this.
MAX_EXPECTED_GAIN = 0.5
# Steps are valid only locally, so they are reselected once the center moves this many trial steps.
MAX_CENTER_SHIFT = 3
# Limit on the alternations between fitting the center and selecting the steps.
MAX_FIT_ROUNDS = 3
# The tolerance in chi-square for an expensive theory. It locates the mode to 0.003 sigma.
EXPENSIVE_CHI2_TOLERANCE = 1e-5
# A gain is significant if it is this many times the likelihood noise.
MIN_GAIN_TO_NOISE = 10
# Largest acceptable error in the slope of the emulator's whitened outputs, per sigma.
MAX_SLOPE_ERROR = 0.015
# If it is exceeded, the theory is called this many sigma from the mode: above its noise, yet local.
REFINEMENT_STEP = 0.3
# The number of posterior samples for each Taylor coefficient in a regression.
SAMPLES_PER_TERM = 6
# Their offsets from the center are multiplied by this factor.
REGRESSION_SHRINK_FACTOR = 0.5


@dataclass(frozen=True)
class ForecastStart:
    """The initial point of a forecast, and what an earlier forecast has left in the cache.

    Attributes
    ----------
    point : (n,) array
    is_free : (n,) bool array
        Whether each parameter is fitted. The others keep their values in `point`.
    stencil : Stencil or None
        The earlier forecast's stencil in the slow parameters.
    previous_posterior : GaussianApproximation or None
        Its posterior in the slow parameters.
    noise_line : (s,) array or None
        The offset from the stencil's center along which it measured the theory's noise.
    """

    point: Array
    is_free: Array
    stencil: Stencil | None = None
    previous_posterior: GaussianApproximation | None = None
    noise_line: Array | None = None


@dataclass(frozen=True)
class ExpansionResult:
    """A Taylor expansion, and how it was obtained.

    Attributes
    ----------
    stencil : Stencil or None
        The second-order stencil in the slow parameters, if the theory was called at all its points.
    noisy_step_errors : dict
        For each noisy step, the error in the whitened observables predicted at one sigma.
    is_from_regression : bool
        Whether `expansion` is a least-squares fit to posterior samples.
    noise_line : (s,) array or None
        As in `ForecastStart`.
    """

    expansion: TaylorExpansion
    stencil: Stencil | None
    noisy_step_errors: dict[str, float]
    is_from_regression: bool = False
    noise_line: Array | None = None


def expand_by_stencil(
    problem: Problem, start: ForecastStart, settings: Settings
) -> ExpansionResult:
    """Find the expansion point and the steps with exact evaluations, and differentiate there."""
    slow_mask = problem.slow_mask
    stencil_order = max(settings.order, 2)
    center = start.point
    if (start.is_free & slow_mask).any() and not (settings.cheap or problem.has_emulated_chi2):
        center = find_mode_by_gauss_newton(problem, center, start.is_free).mean
    selection = _select_initial_steps(problem, start, center, settings.steps, stencil_order)
    if start.is_free.any():
        center, selection = _fit_center(problem, center, start.is_free, selection, settings)
        _log_center(problem, center)

    # Steps that overcome likelihood noise are already as long as any should be, and a second step
    # size would not overcome it, so they are not tested.
    is_tested = np.isnan(settings.steps) & (not selection.likelihood_noise)
    steps, noise_errors = check_step_convergence(
        problem, center, selection, is_tested, stencil_order
    )
    log.info("Steps: %s.", describe_point(problem.parameter_names, steps))
    expansion = TaylorExpansion.from_finite_differences(problem, center, steps, settings.order)

    has_off_axis_points = settings.order > 1 or problem.logp_columns
    slow_stencil = expansion.stencil.select_axes(slow_mask) if has_off_axis_points else None
    if slow_stencil is not None and slow_mask.any() and _get_fast_logp_names(problem):
        expansion = _apply_chain_rule(problem, expansion, slow_stencil)
    elif selection.likelihood_noise and problem.costs.slow_seconds < CHEAP_CALL_SECONDS:
        expansion = expansion.smooth_logp_terms(problem.with_source(None))
    noise_line = None if selection.noise_line is None else selection.noise_line[slow_mask]
    return ExpansionResult(expansion, slow_stencil, noise_errors, noise_line=noise_line)


def _log_center(problem: Problem, center: Array) -> None:
    location = describe_point(problem.parameter_names, center)
    log.info("Fisher and DALI are expanded about %s.", location)


def _select_initial_steps(
    problem: Problem, start: ForecastStart, center: Array, user_steps: Array, order: int
) -> StepSelection:
    """Select steps, keeping those of a cached stencil at `center` wherever they are equivalent."""
    slow_mask = problem.slow_mask
    stencil = start.stencil
    if stencil is None or not np.array_equal(stencil.center, center[slow_mask]):
        return select_steps(problem, center, user_steps, order)
    slow_steps = user_steps[slow_mask]
    cached_steps = np.full(len(center), np.nan)
    cached_steps[slow_mask] = np.where(np.isnan(slow_steps), np.abs(stencil.steps), slow_steps)
    if start.noise_line is not None:
        noise_line = np.zeros(len(center))
        noise_line[slow_mask] = start.noise_line
        selection = select_steps(problem, center, user_steps, order, noise_line)
        selection = selection.with_cached_steps(cached_steps)
        if np.array_equal(selection.steps[slow_mask], cached_steps[slow_mask]):
            return selection
    return select_steps(problem, center, user_steps, order).with_cached_steps(cached_steps)


def _fit_center(
    problem: Problem, center: Array, is_free: Array, selection: StepSelection, settings: Settings
) -> tuple[Array, StepSelection]:
    """Move `center`, (n,), to the mode, and return it with steps that are valid there.

    Raises TheoryError if the fit stalls away from any boundary.
    """
    min_tolerance = DEFAULT_CHI2_TOLERANCE if settings.cheap else EXPENSIVE_CHI2_TOLERANCE
    for _ in range(MAX_FIT_ROUNDS):
        tolerance = max(min_tolerance, MIN_GAIN_TO_NOISE * selection.likelihood_noise)
        fit = minimize_chi2(problem, center, selection.steps, is_free, tolerance)
        shifts = np.abs(fit.point - center)
        center = fit.point
        if fit.is_blocked or (shifts <= MAX_CENTER_SHIFT * problem.trial_steps).all():
            break
        previous_steps = selection.steps
        selection = select_steps(problem, center, settings.steps, max(settings.order, 2))
        if fit.expected_gain < MAX_EXPECTED_GAIN and _has_similar_steps(selection, previous_steps):
            # The fit has already evaluated the on-axis points of the previous steps.
            selection = replace(selection, steps=previous_steps)
            break
    if fit.expected_gain > max(MAX_EXPECTED_GAIN, tolerance) and not fit.is_blocked:
        raise build_stall_error(problem, center)
    return center, selection


def _has_similar_steps(selection: StepSelection, steps: Array) -> bool:
    """Return whether each selected step is within a factor of four of that in `steps`, (n,)."""
    return bool((np.abs(np.log2(selection.steps / steps)) <= 2).all())


def _get_fast_logp_names(problem: Problem) -> list[str]:
    """Return the names of the logp-only likelihoods in the fast block."""
    return [term.name for term in problem.terms if term.is_logp_only and not term.is_emulated]


def _apply_chain_rule(
    problem: Problem, expansion: TaylorExpansion, slow_stencil: Stencil
) -> TaylorExpansion:
    """Differentiate the fast logp-only terms again, on a Taylor series of the theory's products.

    Steps that suit the products are far too long for a chi-square, which is much less linear.
    """
    trend = TaylorTrend.from_stencil(problem, slow_stencil, expansion.center)
    log_mask = np.zeros(len(trend.value), dtype=bool)
    emulator = TheoryEmulator.from_taylor_series(
        slow_stencil.center, trend.value, trend.derivatives, log_mask
    )
    refined = _expand_emulated_problem(problem.with_source(emulator), expansion.center, 1)
    tensors = {name: refined.likelihood_tensors[name] for name in _get_fast_logp_names(problem)}
    return replace(expansion, likelihood_tensors=expansion.likelihood_tensors | tensors)


def _expand_emulated_problem(problem: Problem, center: Array, order: int) -> TaylorExpansion:
    """Expand a `problem` whose source is an emulator, so that no step costs a theory call."""
    selection = select_automatic_steps(problem, center, max(order, 2))
    expansion = TaylorExpansion.from_finite_differences(problem, center, selection.steps, order)
    return expansion.smooth_logp_terms(problem) if selection.likelihood_noise else expansion


def find_initial_mode(problem: Problem, start: ForecastStart) -> GaussianApproximation:
    """Return a point near the mode, with a covariance.

    If an earlier forecast's evaluations are cached, an emulator fitted to them is tried first.
    """
    point = start.point
    if start.previous_posterior is not None:
        guess = _embed_previous_posterior(problem, start, start.previous_posterior)
        emulated_problem = EmulatorFit(problem, guess, start.stencil).emulated_problem
        if np.isfinite(emulated_problem.compute_chi2(guess.mean[None])[0]):
            steps = select_emulator_steps(emulated_problem, guess.mean)
            fit = minimize_chi2(
                emulated_problem, guess.mean, steps, start.is_free, COARSE_CHI2_TOLERANCE
            )
            point = fit.point
            if fit.expected_gain < PREDICTION_TOLERANCE or problem.has_emulated_chi2:
                covariance = compute_laplace_covariance(emulated_problem, point, steps)
                return GaussianApproximation(point, covariance)
    return find_mode_by_gauss_newton(problem, point, start.is_free)


def _embed_previous_posterior(
    problem: Problem, start: ForecastStart, slow_posterior: GaussianApproximation
) -> GaussianApproximation:
    """Extend `slow_posterior` to all parameters, with `start.point` and the trial steps."""
    slow_mask = problem.slow_mask
    mean = start.point.copy()
    mean[slow_mask] = slow_posterior.mean
    mean = np.where(start.is_free, problem.priors.clip_points(mean), start.point)
    covariance = np.diag(problem.trial_steps**2)
    covariance[np.ix_(slow_mask, slow_mask)] = slow_posterior.covariance
    return GaussianApproximation(mean, covariance)


def estimate_mode_without_stencil(problem: Problem, start: ForecastStart) -> GaussianApproximation:
    """Return the best evaluated point with approximate widths, for when no stencil is feasible."""
    points = np.vstack([start.point, problem.store.get_points()])
    points = np.where(start.is_free & ~np.isnan(points), points, start.point)
    point = points[problem.compute_chi2(points).argmin()] if start.is_free.all() else start.point
    try:
        scales = select_automatic_steps(problem, point).scales
    except TheoryError:
        # On a feasibility boundary the widths cannot be measured, so the posterior loop finds them.
        problem.require_observables(point[None])
        scales = problem.trial_steps
    return GaussianApproximation(point, np.diag(scales**2))


def expand_by_emulator(
    emulator_fit: EmulatorFit, point: Array, start: ForecastStart, order: int
) -> ExpansionResult:
    """Differentiate the emulated problem at its mode, which is near `point`, (n,)."""
    problem = emulator_fit.problem
    emulated_problem = emulator_fit.emulated_problem
    selection = select_automatic_steps(emulated_problem, point)
    tolerance = max(EXPENSIVE_CHI2_TOLERANCE, selection.likelihood_noise)
    center = minimize_chi2(emulated_problem, point, selection.steps, start.is_free, tolerance).point
    refinement_points = _select_refinement_points(emulator_fit, center)
    if 0 < len(refinement_points) <= problem.budget.remaining_count:
        problem.store.fetch_evaluations(refinement_points)
        refit = EmulatorFit(problem, emulator_fit.gaussian, start.stencil, emulator_fit)
        emulated_problem = refit.emulated_problem
    _log_center(emulated_problem, center)
    return ExpansionResult(_expand_emulated_problem(emulated_problem, center, order), None, {})


def _select_refinement_points(emulator_fit: EmulatorFit, mode: Array) -> Array:
    """Return `mode` and a point along each direction in which the emulator's slope is uncertain.

    The result, (k, n), is empty if there is no such direction.
    """
    problem = emulator_fit.problem
    emulator = emulator_fit.emulator
    steps = REFINEMENT_STEP * emulator.whitening.inverse_matrix
    covariance = emulator.predict_covariance(mode[problem.slow_mask] + np.vstack([steps, -steps]))
    identity = np.eye(len(steps))
    central_difference = np.hstack([identity, -identity]) / (2 * REFINEMENT_STEP)
    variances, directions = np.linalg.eigh(central_difference @ covariance @ central_difference.T)
    is_uncertain = (variances > MAX_SLOPE_ERROR**2) & (not problem.has_emulated_chi2)
    offsets = np.zeros((is_uncertain.sum(), len(mode)))
    if not is_uncertain.any():
        return offsets
    offsets[:, problem.slow_mask] = directions.T[is_uncertain] @ steps
    return np.vstack([mode, offset_within_priors(problem, mode, offsets)])


def expand_by_regression(
    problem: Problem, center: Array, samples: WeightedSamples, order: int
) -> ExpansionResult:
    """Fit the expansion about `center`, (n,), to the posterior's `samples`.

    Unlike a stencil, this works on a feasibility boundary.
    """
    priors = problem.priors
    steps = np.minimum(REGRESSION_SHRINK_FACTOR * samples.std, (priors.upper - priors.lower) / 8)
    stencil = Stencil.from_priors(priors, center, steps, max(order, 2))
    point_count = SAMPLES_PER_TERM * (1 + len(stencil.basis))
    subsample = samples.resample_rows(point_count, np.random.default_rng(0))
    points = center + REGRESSION_SHRINK_FACTOR * (subsample.points - center)
    expansion = TaylorExpansion.from_least_squares(problem, stencil, points, order)
    return ExpansionResult(expansion, None, {}, is_from_regression=True)
