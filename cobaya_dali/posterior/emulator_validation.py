"""One round of the emulator's validation by calls of the true theory."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.boundary_layer import estimate_truncation_errors, select_layer_points
from cobaya_dali.posterior.emulator_state import EmulatorState
from cobaya_dali.posterior.emulator_training import (
    call_theory,
    select_by_acquisition,
    snap_to_call_grid,
    verify_extrapolation,
)
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import UNVALIDATED_ERRORS, MomentErrors
from cobaya_dali.posterior.validation import (
    ValidationSet,
    is_near_feasibility_boundary,
    measure_errors,
)
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.trust_region import SurrogateDomain

log = logging.getLogger("forecast")

# With this many points, twice the stated error covers a linear error 95% of the time (tested).
MIN_VALIDATION_POINTS = 8
# The same minimum for an emulator that earlier runs have trained (empirical).
MIN_WARM_VALIDATION_POINTS = 5
# With this many points, 3 to 4% of the posterior beyond a feasibility boundary is found (tested).
MIN_BOUNDARY_VALIDATION_POINTS = 40
# A refit costs the cube of the point count, so each round adds at least this fraction of it.
MIN_ROUND_GROWTH = 1 / 8
# An emulator is undertrained while its error is above this (empirical).
MAX_TRAINED_ERROR = 0.1
# An undertrained emulator is validated at only this many points; the other calls train it.
UNDERTRAINED_VALIDATION_POINTS = 3


def run_emulator_validation(
    emulator: EmulatorState,
    problem: Problem,
    pilot: EvaluatedSamples,
    modes: Sequence[GaussianApproximation],
    failed_points: Array,
    rng: np.random.Generator,
) -> tuple[EmulatorState, MomentErrors]:
    """Call the theory at rows of `pilot`, within the budget, and measure the emulator's errors.

    `failed_points`, (k, n), are where the likelihoods failed on this emulator.

    Returns the updated state, and the errors to compare with the tolerance. The latter are
    `UNVALIDATED_ERRORS` if the round was incomplete, or if the emulator truncates the posterior.
    """
    domain = emulator.fit.domain
    was_undertrained = emulator.is_undertrained
    has_feasibility_boundary = is_near_feasibility_boundary(pilot, domain)
    round_size = _choose_round_size(
        emulator, problem, has_feasibility_boundary=has_feasibility_boundary
    )

    layer_points = select_layer_points(pilot, domain, round_size)
    emulator, extrapolation_errors = verify_extrapolation(emulator, problem, pilot, layer_points)
    is_extrapolation_verified = extrapolation_errors is not None and not was_undertrained
    unverified_count = 0 if is_extrapolation_verified else len(layer_points)
    emulator, has_false_failure = _recheck_failures(emulator, problem, pilot, failed_points)

    planned_count = max(round_size - unverified_count, round_size // 2)
    if unverified_count and emulator.is_warm_start and not was_undertrained:
        # This round cannot pass, and the emulator needs no further training in the bulk.
        planned_count = round_size // 2
    training_count = 0
    if was_undertrained and not has_feasibility_boundary:
        training_count = planned_count - UNDERTRAINED_VALIDATION_POINTS
        training_count = int(min(training_count, problem.budget.remaining_count))
        training_points = select_by_acquisition(emulator.fit, pilot, training_count, rng)
        emulator, _, _ = call_theory(emulator, problem, pilot, training_points)
    validation_count = int(min(planned_count - training_count, problem.budget.remaining_count))
    if not validation_count:
        return emulator, UNVALIDATED_ERRORS

    validation_set = _select_validation_set(emulator, domain, pilot, modes, validation_count, rng)
    emulator = _measure_on_set(
        emulator, problem, pilot, validation_set, extrapolation_errors or MomentErrors()
    )
    call_count = problem.budget.used_count
    log.info("With %d theory calls, the emulator has %s.", call_count, emulator.errors)
    is_incomplete = validation_count < planned_count or (
        was_undertrained and has_feasibility_boundary
    )
    if is_incomplete or unverified_count or has_false_failure:
        return emulator, UNVALIDATED_ERRORS
    return emulator, emulator.errors


def _choose_round_size(
    emulator: EmulatorState, problem: Problem, *, has_feasibility_boundary: bool
) -> int:
    """Return the number of theory calls in a complete round."""
    min_count = MIN_WARM_VALIDATION_POINTS if emulator.is_warm_start else MIN_VALIDATION_POINTS
    growth_count = int(MIN_ROUND_GROWTH * len(emulator.evaluated_points))
    count = max(min_count, int(problem.slow_mask.sum()), growth_count)
    if not has_feasibility_boundary:
        return count
    if emulator.is_undertrained:
        return max(count, MIN_BOUNDARY_VALIDATION_POINTS // 2)
    return max(count, MIN_BOUNDARY_VALIDATION_POINTS)


def _recheck_failures(
    emulator: EmulatorState, problem: Problem, pilot: EvaluatedSamples, failed_points: Array
) -> tuple[EmulatorState, bool]:
    """Call the theory at `failed_points`, and return whether any fails only on the emulator."""
    emulator, points, true_chi2 = call_theory(emulator, problem, pilot, failed_points)
    predicted_chi2 = emulator.fit.emulated_problem.compute_chi2(points)
    return emulator, bool((np.isfinite(true_chi2) & np.isinf(predicted_chi2)).any())


def _select_validation_set(
    emulator: EmulatorState,
    domain: SurrogateDomain,
    pilot: EvaluatedSamples,
    modes: Sequence[GaussianApproximation],
    count: int,
    rng: np.random.Generator,
) -> ValidationSet:
    """Select validation points, preferring those of high predictive variance."""
    variances = emulator.fit.emulator.predict_variance(pilot.points[:, domain.parameter_mask])
    # The added terms give every row a selection probability above zero.
    predictive_std = np.sqrt(variances + 1e-3 * variances.mean() + 1e-300)
    return ValidationSet.from_samples(pilot, domain, modes, predictive_std, count, rng)


def _measure_on_set(
    emulator: EmulatorState,
    problem: Problem,
    pilot: EvaluatedSamples,
    validation_set: ValidationSet,
    extrapolation_errors: MomentErrors,
) -> EmulatorState:
    """Call the theory at the validation points, and return the state with the measured errors."""
    points = snap_to_call_grid(emulator, problem, pilot, validation_set.points)
    true = problem.evaluate_posterior(points)
    predicted = emulator.fit.emulated_problem.evaluate_posterior(points)
    true_chi2 = true[0]
    errors = measure_errors(pilot, validation_set, predicted, true, len(problem.terms))
    errors += estimate_truncation_errors(pilot, emulator.fit.domain) + extrapolation_errors
    emulator = emulator.with_evaluations(points, true_chi2)
    emulator = emulator.with_error_scale(points, true_chi2, predicted[0])
    return replace(
        emulator,
        errors=errors,
        is_undertrained=errors.maximum > MAX_TRAINED_ERROR,
        has_misplaced_boundary=bool(validation_set.is_misclassified(pilot, true_chi2).any()),
    )
