"""The search for further modes, by local descents from starting points across the prior.

The starting points whose chi-square is furthest below that of the known modes' Gaussians are
descended from first, for as many evaluations as the budget allows. An evaluation of the true model
confirms each new mode.
"""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from cobaya_dali.errors import ForecastError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.delta_chi2 import MAX_VALIDATED_DELTA_CHI2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.gauss_newton import find_mode_by_gauss_newton
from cobaya_dali.optimize.laplace import compute_laplace_covariance
from cobaya_dali.optimize.whitened_objective import WhitenedObjective
from cobaya_dali.posterior.known_modes import MIN_MODE_SEPARATION_SIGMAS, KnownModes
from cobaya_dali.posterior.start_points import (
    FAR_SEARCH_SIGMAS,
    compute_degeneracy_directions,
    compute_search_box,
    drop_parallel_directions,
    scatter_over_prior,
    spread_along_lines,
    wrap_across_bounds,
)
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.emulator_fit import EmulatorFit

# A descent stops when it is within this many standard deviations of a known mode.
KNOWN_MODE_RADIUS_SIGMAS = 1.0
# A descent evaluates at most this many gradients (empirical).
MAX_DESCENT_GRADIENTS = 60
# The starting points on each axis and on each degeneracy direction (empirical).
POINTS_PER_LINE = 4
# The starting points scattered over the prior, for each allowed descent (empirical).
POINTS_PER_DESCENT = 8
# With an expensive theory, the starting points take this fraction of the budget (empirical),
START_POINT_BUDGET_FRACTION = 0.25
# and the search ends after this many descents that find nothing (empirical).
MAX_UNSUCCESSFUL_DESCENTS = 2
# Gauss-Newton stagnates far from the data of a non-Gaussian likelihood, so it is stopped here.
MAX_GAUSS_NEWTON_ITERATIONS = 8


@dataclass(frozen=True)
class SearchBudget:
    """The limits of one mode search.

    Attributes
    ----------
    max_chi2_ratio : float
        A descent starts only where delta chi-square is below this fraction of its value in the
        Gaussian of the nearest known mode.
    """

    max_evaluations: int
    max_descents: int
    max_chi2_ratio: float


@dataclass(frozen=True)
class ModeSearchResult:
    """The `known` modes after a search, and the parameters, (n,), whose whole prior it covered."""

    known: KnownModes
    searched_mask: Array


def search_likelihood_modes(
    problem: Problem,
    fit: EmulatorFit | None,
    known: KnownModes,
    budget: SearchBudget,
    rng: np.random.Generator,
) -> ModeSearchResult:
    """Search without calling an expensive theory, except once to confirm each new mode.

    If `problem` runs on the emulator `fit`, only its fast parameters are scattered over the prior,
    and the emulator's training points serve as starting points for the slow ones.
    """
    is_free = np.ones(len(problem.parameter_names), dtype=bool)
    if fit is not None:
        is_free = ~problem.slow_mask
    starts = [wrap_across_bounds(problem, known, is_free)]
    exact_problem = problem
    if fit is not None:
        exact_problem = fit.problem
        problem = fit.extrapolated_problem
        training_points = fit.points[fit.chi2 < known.min_chi2 + MAX_VALIDATED_DELTA_CHI2]
        starts.append(training_points[~known.is_sampled(training_points)])
    if is_free.any():
        axes = np.eye(len(is_free))[is_free]
        directions = np.vstack([axes, compute_degeneracy_directions(known.main_mode, is_free)])
        starts.append(spread_along_lines(problem.priors, known, directions, POINTS_PER_LINE, rng))
        count = POINTS_PER_DESCENT * min(budget.max_descents, 2 * int(is_free.sum()) ** 2)
        starts.append(scatter_over_prior(problem.priors, known.main_mode, is_free, count, rng))

    evaluations_per_gradient = len(is_free) + 1
    remaining_gradients = budget.max_evaluations // evaluations_per_gradient
    for start in _select_starts(problem, known, np.vstack(starts), budget):
        if remaining_gradients < len(start):
            break
        max_gradients = min(remaining_gradients, MAX_DESCENT_GRADIENTS)
        point, chi2, gradient_count = _descend_by_lbfgs(problem, known, start, max_gradients)
        remaining_gradients -= gradient_count
        # A descent that ran out of gradients may have stopped anywhere in the known posterior.
        has_converged = gradient_count < max_gradients
        is_candidate = has_converged or not known.is_sampled(point[None])[0]
        if is_candidate and known.is_new_mode(point, chi2):
            with contextlib.suppress(ForecastError):
                mode = _approximate_mode(problem, known, point)
                known = _add_if_confirmed(exact_problem, known, mode)
    return ModeSearchResult(known, is_free)


def search_theory_modes(
    problem: Problem, known: KnownModes, budget: SearchBudget, rng: np.random.Generator
) -> ModeSearchResult:
    """Search the slow parameters by calls of the true theory, until the budget is exhausted."""
    slow_mask = problem.slow_mask
    searched_mask = np.zeros_like(slow_mask)
    with contextlib.suppress(ForecastError):
        wrapped_points = wrap_across_bounds(problem, known, slow_mask)
        for point in wrapped_points[~known.is_sampled(wrapped_points)]:
            known = _add_if_confirmed(problem, known, known.translate_main_mode(point))
        if not budget.max_evaluations:
            return ModeSearchResult(known, searched_mask)
        with problem.budget.limit_calls(budget.max_evaluations):
            starts = _build_theory_starts(problem, known, budget, rng)
            searched_mask = slow_mask
            starts = _select_starts(problem, known, starts, budget)
            for descent_count, start in enumerate(starts, start=1):
                known = _descend_on_theory(problem, known, start)
                if descent_count - len(known.new_modes) >= MAX_UNSUCCESSFUL_DESCENTS:
                    break
    return ModeSearchResult(known, searched_mask)


def _build_theory_starts(
    problem: Problem, known: KnownModes, budget: SearchBudget, rng: np.random.Generator
) -> Array:
    """Return starting points, (k, n): half along degeneracies, and half over the prior."""
    main_mode = known.main_mode
    half_count = int(START_POINT_BUDGET_FRACTION * budget.max_evaluations / 2)
    directions = compute_degeneracy_directions(main_mode, np.ones_like(problem.slow_mask))
    directions = drop_parallel_directions(directions[problem.slow_mask], main_mode.std)
    points_per_line = max(half_count // len(directions), 2)
    line_points = spread_along_lines(problem.priors, known, directions, points_per_line, rng)
    prior_points = scatter_over_prior(
        problem.priors, main_mode, problem.slow_mask, half_count + 1, rng
    )
    return np.vstack([line_points, prior_points])


def _select_starts(
    problem: Problem, known: KnownModes, points: Array, budget: SearchBudget
) -> Array:
    """Evaluate `points`, (k, n), and return those to descend from, by increasing chi2 ratio."""
    gaussian_chi2 = known.compute_squared_distances(points)
    chi2_ratios = (problem.compute_chi2(points) - known.min_chi2) / gaussian_chi2
    chi2_ratios[gaussian_chi2 < MIN_MODE_SEPARATION_SIGMAS**2] = np.inf
    order = np.argsort(chi2_ratios)[: budget.max_descents]
    return points[order[chi2_ratios[order] < budget.max_chi2_ratio]]


def _descend_by_lbfgs(
    problem: Problem, known: KnownModes, start: Array, max_gradients: int
) -> tuple[Array, float, int]:
    """Return the end of a descent from `start`, (n,), its chi-square, and its gradient count."""
    min_chi2 = known.min_chi2
    objective = WhitenedObjective(
        lambda points: problem.compute_chi2(points) - min_chi2,
        problem.priors,
        start,
        known.main_mode,
    )

    def stop_at_known_mode(intermediate_result: OptimizeResult) -> None:
        point = objective.coordinates.to_point(intermediate_result.x)
        if known.compute_distance(point) < KNOWN_MODE_RADIUS_SIGMAS:
            raise StopIteration

    result = minimize(
        objective,
        np.zeros(len(start)),
        method="L-BFGS-B",
        jac=True,
        callback=stop_at_known_mode,
        options={"maxfun": max_gradients, "ftol": 1e-5, "gtol": 0.01},
    )
    return objective.coordinates.to_point(result.x), min_chi2 + result.fun, len(objective.history)


def _descend_on_theory(problem: Problem, known: KnownModes, start: Array) -> KnownModes:
    """Descend from `start`, (n,), in few theory calls, and add the end if it is a new mode."""
    start_chi2 = problem.compute_chi2(start[None])[0]
    if known.is_new_mode(start, start_chi2) and not known.is_sampled(start[None])[0]:
        return _add_if_confirmed(problem, known, known.translate_main_mode(start))
    if problem.has_emulated_chi2:
        # Gauss-Newton steps need residuals, which such a likelihood lacks.
        point, _, _ = _descend_by_lbfgs(problem, known, start, MAX_DESCENT_GRADIENTS)
        return _add_if_confirmed(problem, known, known.translate_main_mode(point))
    box = compute_search_box(problem.priors, known.main_mode, FAR_SEARCH_SIGMAS)
    bounded_problem = replace(problem, priors=problem.priors.with_bounds(box))
    is_free = np.ones(len(start), dtype=bool)
    with contextlib.suppress(ForecastError, np.linalg.LinAlgError):
        mode = find_mode_by_gauss_newton(
            bounded_problem, start, is_free, MAX_GAUSS_NEWTON_ITERATIONS
        )
        return _add_if_confirmed(problem, known, mode, is_approximate=True)
    return known


def _approximate_mode(problem: Problem, known: KnownModes, point: Array) -> GaussianApproximation:
    """Return the Laplace approximation at `point`, or the main mode's shape if that fails."""
    steps = known.compute_curvature_steps(problem.priors)
    try:
        return GaussianApproximation(point, compute_laplace_covariance(problem, point, steps))
    except ForecastError:
        return known.translate_main_mode(point)


def _add_if_confirmed(
    problem: Problem,
    known: KnownModes,
    mode: GaussianApproximation,
    *,
    is_approximate: bool = False,
) -> KnownModes:
    """Evaluate the true `problem` at `mode`, and add the mode if it is new and significant.

    An approximate mode may lie above its minimum, so only half of its delta chi-square counts.
    """
    delta_chi2 = problem.compute_chi2(mode.mean[None])[0] - known.min_chi2
    if is_approximate:
        delta_chi2 /= 2
    if known.is_new_mode(mode.mean, known.min_chi2 + delta_chi2):
        return known.with_new_mode(mode)
    return known
