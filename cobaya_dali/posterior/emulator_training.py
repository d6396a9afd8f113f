"""Where the loop calls the true theory in order to train the emulator.

Each call's outputs go into the problem's evaluation store, from which the next fit reads them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import MAX_VALIDATED_DELTA_CHI2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.boundary_layer import (
    BOUNDARY_LAYER_THICKNESS,
    estimate_truncation_errors,
    is_in_boundary_layer,
)
from cobaya_dali.posterior.emulator_state import EmulatorState
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import MomentErrors
from cobaya_dali.posterior.validation import BOUNDARY_MASS_RESOLUTION
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import resample_indices
from cobaya_dali.surrogates.emulator_fit import EmulatorFit
from cobaya_dali.surrogates.feasibility import compute_steps_to_boundary, fit_feasibility_boundary

# Calls lie on a grid of this spacing, in conditional standard deviations, so that a rerun with
# slightly different samples finds them in the cache.
CALL_GRID_SPACING = 1 / 256
# A chi-square error below this leaves the small mass of a tail right to exp(1 / 2) = 1.65.
MAX_TAIL_CHI2_ERROR = 1.0
# The number of rows among which the acquisition function chooses (empirical).
ACQUISITION_CANDIDATE_COUNT = 600
# A misplaced feasibility boundary is bisected this many times in one round (empirical),
BOUNDARY_BISECTION_COUNT = 3
# beside the samples that are within this many standard deviations of it (empirical).
BOUNDARY_BISECTION_SIGMAS = 0.3


def snap_to_call_grid(
    emulator: EmulatorState, problem: Problem, pilot: EvaluatedSamples, points: Array
) -> Array:
    """Move `points`, (k, n), onto the grid of theory calls, unless a joint prior forbids that."""
    spacing = CALL_GRID_SPACING * pilot.posterior.gaussian.conditional_std
    snapped = problem.snap_to_grid(points, emulator.grid_origin, spacing)
    snapped = problem.priors.clip_points(snapped)
    return np.where(problem.is_allowed(snapped)[:, None], snapped, points)


def call_theory(
    emulator: EmulatorState, problem: Problem, pilot: EvaluatedSamples, points: Array
) -> tuple[EmulatorState, Array, Array]:
    """Call the theory at the grid points nearest to `points`, (k, n), while the budget lasts.

    Returns the updated state, the points that were evaluated, and -2 ln posterior there.
    """
    count = int(min(len(points), problem.budget.remaining_count))
    points = snap_to_call_grid(emulator, problem, pilot, points)[:count]
    chi2 = problem.compute_chi2(points)
    return emulator.with_evaluations(points, chi2), points, chi2


def is_accurate_at_modes(
    fit: EmulatorFit, problem: Problem, modes: Sequence[GaussianApproximation]
) -> bool:
    """Return whether all `modes` are well inside the trust region, and are predicted well."""
    points = np.array([mode.mean for mode in modes])
    chi2_errors = np.abs(problem.compute_chi2(points) - fit.emulated_problem.compute_chi2(points))
    is_inside = fit.domain.compute_relative_margin(points) >= BOUNDARY_LAYER_THICKNESS
    return bool((is_inside & (chi2_errors < MAX_TAIL_CHI2_ERROR)).all())


def train_around_modes(
    emulator: EmulatorState,
    problem: Problem,
    pilot: EvaluatedSamples,
    modes: Sequence[GaussianApproximation],
) -> EmulatorState:
    """Call the theory one standard deviation around each mode that the trust region lacks.

    With only one point at a new mode, the emulator's slopes there, and so the mode's mass, would
    be arbitrary.
    """
    for mode in modes:
        margin = emulator.fit.domain.compute_relative_margin(mode.mean[None])[0]
        if margin >= BOUNDARY_LAYER_THICKNESS:
            continue
        slow_factor = compute_scaled_cholesky(mode.marginalize_to(problem.slow_mask).covariance)
        offsets = np.linalg.solve(slow_factor, mode.covariance[problem.slow_mask])
        points = problem.priors.reflect_points(mode.mean + np.vstack([offsets, -offsets]))
        emulator, _, _ = call_theory(emulator, problem, pilot, points[problem.is_allowed(points)])
    return emulator


def verify_extrapolation(
    emulator: EmulatorState, problem: Problem, pilot: EvaluatedSamples, points: Array
) -> tuple[EmulatorState, MomentErrors | None]:
    """Call the theory at those `points`, (k, n), that are in the boundary layer or beyond it.

    If the emulator predicted them all, they become anchor points of its trust region, and the
    errors that this adds are returned. Otherwise the errors are None, and a refit is needed.
    """
    fit = emulator.fit
    outer_points = points[is_in_boundary_layer(fit.domain, points)]
    if not len(outer_points):
        return emulator, MomentErrors()
    emulator, points, true_chi2 = call_theory(emulator, problem, pilot, outer_points)
    chi2_errors = np.abs(true_chi2 - fit.extrapolated_problem.compute_chi2(points))
    if len(points) < len(outer_points) or not (chi2_errors < MAX_TAIL_CHI2_ERROR).all():
        return emulator, None
    errors = estimate_truncation_errors(pilot, fit.domain, chi2_errors.max() / 2)
    return replace(emulator, fit=fit.with_anchor_points(points)), errors


def bisect_feasibility_boundary(
    emulator: EmulatorState, problem: Problem, pilot: EvaluatedSamples, rng: np.random.Generator
) -> EmulatorState:
    """Call the theory on the estimated boundary repeatedly, which halves its error each time."""
    fit = emulator.fit
    domain = fit.domain
    boundary = fit.emulator.trust_region.feasibility_boundary
    labeled_points = np.vstack([fit.emulator.training_points[fit.anchor_mask], fit.failed_points])
    is_feasible = np.arange(len(labeled_points)) < fit.anchor_mask.sum()
    max_feasible_chi2 = pilot.chi2.max() + MAX_VALIDATED_DELTA_CHI2
    for _ in range(BOUNDARY_BISECTION_COUNT):
        if not boundary.size:
            break
        steps = compute_steps_to_boundary(boundary, domain.whiten_points(pilot.points))
        is_near = compute_squared_norm(steps) < BOUNDARY_BISECTION_SIGMAS**2
        nearby_masses = pilot.posterior.weights * is_near
        count = int(min(2 + 2 * problem.slow_mask.sum(), problem.budget.remaining_count))
        if nearby_masses.sum() < BOUNDARY_MASS_RESOLUTION / 4 or not count:
            break
        indices = resample_indices(nearby_masses, count, rng)
        points = pilot.points[indices]
        points[:, problem.slow_mask] += steps[indices] @ domain.whitening.inverse_matrix
        points = points[np.isfinite(problem.compute_prior_chi2(points))]
        emulator, points, chi2 = call_theory(emulator, problem, pilot, points)
        labeled_points = np.vstack([labeled_points, domain.whiten_points(points)])
        is_feasible = np.concatenate([is_feasible, chi2 < max_feasible_chi2])
        boundary = fit_feasibility_boundary(
            labeled_points, is_feasible, fit.compute_boundary_parameters
        )
    return emulator


def select_by_acquisition(
    fit: EmulatorFit, pilot: EvaluatedSamples, count: int, rng: np.random.Generator
) -> Array:
    """Select `count` rows of `pilot`, (count, n), that most reduce the variance of its moments.

    The selection is greedy. With C the emulator's predictive covariance and w each candidate's
    influence on the moments, a call at j removes sum_i w_i C_ij^2 / C_jj.
    """
    indices = np.unique(resample_indices(pilot.rows.weights, ACQUISITION_CANDIDATE_COUNT, rng))
    candidates = pilot.points[indices]
    influences = pilot.posterior.weights / pilot.rows.weights * (1 + pilot.posterior.leverage)
    covariance = fit.emulator.predict_covariance(candidates[:, fit.problem.slow_mask])

    # Where the predictive variance vanishes, this small kernel term spreads the points out.
    variances = np.diag(covariance).clip(0)
    min_variance = 1e-2 * np.median(variances) + 1e-9 * variances.max() + 1e-30
    whitened = fit.domain.whiten_points(candidates)
    squared_distances = cdist(whitened, whitened, "sqeuclidean")
    covariance += min_variance * np.exp(-squared_distances / (2 * whitened.shape[1]))

    noise_variance = fit.emulator.noise_variances.min()
    selected: list[int] = []
    for _ in range(min(count, len(candidates))):
        stds = np.sqrt(np.diag(covariance).clip(0) + noise_variance + min_variance / 100)
        variance_reductions = influences[indices] @ covariance**2 / stds**2
        variance_reductions[selected] = -1
        best = int(variance_reductions.argmax())
        selected.append(best)
        # Rounding can leave correlations above one, which each update would amplify.
        explained = (covariance[best] / stds[best]).clip(-stds, stds)
        covariance -= np.outer(explained, explained)
    return candidates[selected]
