"""The global minimum of chi-square, confirmed by an evaluation of the true model."""

import contextlib
from dataclasses import dataclass

import numpy as np

from cobaya_dali.dali.modes import find_main_mode
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.errors import BudgetError, TheoryError
from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky
from cobaya_dali.optimize.levenberg_marquardt import minimize_chi2
from cobaya_dali.posterior.fitted_posterior import FittedPosterior
from cobaya_dali.problem.problem import Problem
from cobaya_dali.statistics.minimizer import Minimizer
from cobaya_dali.statistics.objective import Objective

# The thresholds below are empirical.
# A decrease in chi-square below this is not worth a theory call.
NEGLIGIBLE_GAIN = 0.005
# Levenberg-Marquardt starts near the minimum, so it needs no more iterations than this.
MAX_ITERATIONS = 15
# It has converged if it predicts a further decrease below this.
CONVERGED_GAIN = 0.02
# The surrogate models may differ from the true chi-square by this much at a reported point.
MAX_CHI2_ERROR = 0.1
# Where they differ by more, they are trained within this many standard deviations of the point,
REFINEMENT_RADIUS = 0.7
# at most this many times.
MAX_REFINEMENTS = 4
# The true model is tried at these fractions of the way to the posterior's mean, until it succeeds.
BACKTRACK_FRACTIONS = 0, 0.02, 0.08, 0.3
# A point within this many standard deviations of a feasibility boundary lies on it. That allows
# for the first backtracking steps.
BOUNDARY_DISTANCE = 0.2


@dataclass(frozen=True)
class BestFit:
    """A `point`, (n,), with the true model's `chi2` and `scores`, (t + j,), there.

    `is_on_boundary` is true if the model fails, or a `prior:` entry is zero, within
    `BOUNDARY_DISTANCE` of it.
    """

    point: Array
    chi2: float
    scores: Array
    is_on_boundary: bool = False

    @classmethod
    def from_points(cls, problem: Problem, points: Array) -> BestFit:
        """Evaluate `problem` at (k, n) points, and return the one with the least chi-square."""
        chi2, scores = problem.evaluate_posterior(points)
        index = int(chi2.argmin())
        return cls(points[index], float(chi2[index]), scores[index])


def find_fit_from_tensors(
    problem: Problem,
    objective: Objective,
    dali_posterior: DaliPosterior,
    steps: Array,
    sample_points: Array,
) -> BestFit | None:
    """Return the best fit of a forecast that has no true posterior, or None if calls run out.

    `steps`, (n,), are those of the derivatives, and `sample_points`, (k, n), are DALI's samples.
    """
    exact_problem = objective.apply_to(problem)
    with contextlib.suppress(BudgetError):
        fit = BestFit.from_points(exact_problem, _get_initial_points(dali_posterior))
        if objective.has_shape_of_posterior(problem, sample_points):
            return fit
        is_free = np.ones(len(steps), dtype=bool)
        point = minimize_chi2(exact_problem, fit.point, steps, is_free, NEGLIGIBLE_GAIN).point
        return BestFit.from_points(exact_problem, np.array([fit.point, point]))
    return None


def find_fit_from_posterior(
    posterior: FittedPosterior,
    objective: Objective,
    dali_posterior: DaliPosterior,
    steps: Array,
    sample_points: Array,
) -> tuple[BestFit | None, FittedPosterior]:
    """Return the best fit, and `posterior` with any refinement that finding it required.

    The best fit is None if the budget has no call left to confirm it. `steps`, (n,), are those of
    the derivatives, and `sample_points`, (k, n), are samples of the posterior.
    """
    initial_points = _get_initial_points(dali_posterior)
    with contextlib.suppress(BudgetError):
        if not objective.has_shape_of_posterior(posterior.problem, sample_points):
            return _find_fit_with_refinement(posterior, objective, initial_points)
        point = _find_minimum_near_mode(posterior, objective, initial_points, steps)
        return _confirm_fit(posterior, objective, point), posterior
    return None, posterior


def is_on_boundary(posterior: FittedPosterior, point: Array) -> bool:
    """Return whether the posterior ends near `point`, (n,), other than at a parameter's bound."""
    steps = BOUNDARY_DISTANCE * compute_scaled_cholesky(posterior.gaussian.covariance).T
    problem = posterior.likelihood_problem
    neighbors = problem.priors.clip_points(point + np.vstack([steps, -steps]))
    return bool(np.isinf(problem.compute_chi2(neighbors)).any())


def _get_initial_points(dali_posterior: DaliPosterior) -> Array:
    """Return the expansion point, followed by DALI's main mode if that is better: (1 or 2, n)."""
    mode = dali_posterior.priors.clip_points(find_main_mode(dali_posterior))
    points = np.array([dali_posterior.center, mode])
    center_chi2, mode_chi2 = dali_posterior.compute_chi2(points)
    return points[:1] if center_chi2 - mode_chi2 < NEGLIGIBLE_GAIN else points


def _find_minimum_near_mode(
    posterior: FittedPosterior, objective: Objective, initial_points: Array, steps: Array
) -> Array:
    """Return the minimum, (n,), of an objective that has the shape of the posterior.

    That is the expansion point, `initial_points[0]`, unless another candidate is clearly better.
    """
    minimizer = Minimizer(posterior, objective)
    problem = objective.apply_to(posterior.likelihood_problem)
    points = np.vstack([initial_points, posterior.best_point])
    if len(posterior.modes) > 1:
        points = np.vstack([points, *(mode.point for mode in minimizer.find_modes(points[:0]))])
    chi2 = problem.compute_chi2(points)
    has_dali_mode = len(initial_points) > 1
    if has_dali_mode or chi2.min() < chi2[0] - NEGLIGIBLE_GAIN:
        return _descend_to_minimum(problem, minimizer, points[chi2.argmin()], steps)
    return points[0]


def _descend_to_minimum(
    problem: Problem, minimizer: Minimizer, start: Array, steps: Array
) -> Array:
    """Return the local minimum, (n,), within the trust region of the emulated `problem`."""
    with contextlib.suppress(TheoryError):
        is_free = np.ones(len(start), dtype=bool)
        fit = minimize_chi2(problem, start, steps, is_free, NEGLIGIBLE_GAIN, MAX_ITERATIONS)
        start = fit.point
        if fit.expected_gain < CONVERGED_GAIN and not fit.is_blocked:
            return start
    minimum = minimizer.minimize(start)
    if minimum is None:
        return start
    return BestFit.from_points(problem, np.array([start, minimum.point])).point


def _find_fit_with_refinement(
    posterior: FittedPosterior, objective: Objective, starts: Array
) -> tuple[BestFit | None, FittedPosterior]:
    """Find a minimum that may lie far from the posterior, where the surrogates are unvalidated."""
    fits = []
    for _ in range(MAX_REFINEMENTS):
        modes = Minimizer(posterior, objective).find_modes(starts)
        fit = _confirm_fit(posterior, objective, modes[0].point) if modes else None
        if fit is None:
            break
        fits.append(fit)
        is_accurate = abs(fit.chi2 - modes[0].chi2) < MAX_CHI2_ERROR
        if is_accurate and posterior.is_in_trust_regions(fit.point):
            break
        starts = fit.point[None]
        posterior = posterior.refine_near_points(starts, REFINEMENT_RADIUS)
    return min(fits, key=lambda fit: fit.chi2, default=None), posterior


def _confirm_fit(posterior: FittedPosterior, objective: Objective, point: Array) -> BestFit | None:
    """Evaluate the true model at `point`, (n,), or just inside its feasibility boundary."""
    problem = objective.apply_to(posterior.problem)
    for fraction in BACKTRACK_FRACTIONS:
        trial_point = point + fraction * (posterior.gaussian.mean - point)
        fit = BestFit.from_points(problem, trial_point[None])
        if np.isfinite(fit.chi2):
            return fit
    return None
