"""The stages that validate the theory emulator and extend its trust region.

Each stage tests the pilot sample by default. `verify_final_sample` passes the final one instead.
"""

import logging
from dataclasses import replace

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.posterior.boundary_layer import select_layer_points
from cobaya_dali.posterior.emulator_state import EmulatorState
from cobaya_dali.posterior.emulator_training import (
    bisect_feasibility_boundary,
    verify_extrapolation,
)
from cobaya_dali.posterior.emulator_validation import run_emulator_validation
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import EMULATOR_TOLERANCE_FRACTION
from cobaya_dali.posterior.state import Action, LoopContext, LoopState
from cobaya_dali.posterior.surrogate_stage import MAX_COARSE_ERROR, create_surrogate
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import count_stencil_points

log = logging.getLogger("forecast")

# Where the likelihoods fail on the emulator, this many of those points are tried on the theory.
RECHECKED_FAILURE_COUNT = 2
# Fall back to direct theory calls if the emulator still fails validation after
# MAX_EMULATOR_CALLS + stencil_size + EXTRA_CALLS_PER_SECOND * seconds_per_call calls (empirical).
MAX_EMULATOR_CALLS = 200
# Direct sampling takes thousands of calls, so the fallback is later for a slower theory.
EXTRA_CALLS_PER_SECOND = 6000


def validate_emulator(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Validate an emulator that has not passed yet, if any theory calls remain."""
    if state.has_unvalidated_emulator and context.problem.budget.remaining_count:
        return _validate_or_refit(state, context, state.pilot)
    return state, Action.CONTINUE


def revalidate_emulator(
    state: LoopState, context: LoopContext, samples: EvaluatedSamples | None = None
) -> tuple[LoopState, Action]:
    """Validate the emulator again if the posterior has moved since the emulator passed."""
    samples = samples or state.pilot
    emulator = state.emulator
    if emulator is None or emulator.validated_samples is None:
        return state, Action.CONTINUE
    if samples.is_consistent_with(emulator.validated_samples):
        return state, Action.CONTINUE
    state = replace(state, emulator=replace(emulator, validated_samples=None))
    if not context.problem.budget.remaining_count:
        return state, Action.CONTINUE
    return _validate_or_refit(state, context, samples)


def extend_trust_region(
    state: LoopState, context: LoopContext, samples: EvaluatedSamples | None = None
) -> tuple[LoopState, Action]:
    """Extend a validated emulator's trust region if its boundary layer holds significant mass."""
    samples = samples or state.pilot
    if state.emulator is None or state.has_unvalidated_emulator:
        return state, Action.CONTINUE
    max_count = int(context.problem.slow_mask.sum()) + 2
    points = select_layer_points(samples, state.emulator.fit.domain, max_count)
    state = extend_emulator_to_points(state, context, samples, points)
    return state, Action.RESAMPLE if len(points) else Action.CONTINUE


def extend_emulator_to_points(
    state: LoopState, context: LoopContext, samples: EvaluatedSamples, points: Array
) -> LoopState:
    """Bring `points`, (k, n), into the trust region, with a refit unless they were predicted."""
    assert state.emulator is not None
    emulator, added_errors = verify_extrapolation(state.emulator, context.problem, samples, points)
    if added_errors is not None:
        emulator = replace(emulator, errors=emulator.errors + added_errors)
    state = replace(state, emulator=emulator)
    if added_errors is None or emulator.errors.maximum > _get_target_error(context):
        return refit_loop_emulator(state, context, samples)
    return state


def refit_loop_emulator(
    state: LoopState, context: LoopContext, samples: EvaluatedSamples
) -> LoopState:
    """Refit the emulator to all theory calls, and move any surrogate onto the new fit."""
    assert state.emulator is not None
    emulator = state.emulator.with_new_fit(context.problem, state.guess.gaussian)
    surrogate = state.surrogate
    if surrogate is not None:
        problem = emulator.fit.emulated_problem
        # For a likelihood without residuals, a poor emulator's variance does not predict its error.
        is_error_unknown = problem.logp_columns and emulator.errors.maximum > MAX_COARSE_ERROR
        error_scale = None if is_error_unknown else emulator.error_scale
        surrogate = surrogate.move_to_emulator(problem, error_scale, samples, context.rng)
    return replace(state, emulator=emulator, surrogate=surrogate)


def _get_target_error(context: LoopContext) -> float:
    return EMULATOR_TOLERANCE_FRACTION * context.settings.tolerance


def _validate_or_refit(
    state: LoopState, context: LoopContext, samples: EvaluatedSamples
) -> tuple[LoopState, Action]:
    """Run one validation round. An emulator that fails it is refitted, or else dropped."""
    assert state.emulator is not None
    problem = context.problem
    initial_call_count = problem.budget.used_count
    initial_region = state.emulator.fit.domain.trust_region
    failed_points = samples.points[:0]
    if state.surrogate is not None:
        failed_points = state.surrogate.get_nearest_failures(samples, RECHECKED_FAILURE_COUNT)
    emulator, errors = run_emulator_validation(
        state.emulator, problem, samples, state.modes, failed_points, context.rng
    )
    if errors.maximum <= _get_target_error(context):
        state = replace(state, emulator=replace(emulator, validated_samples=samples))
        # A trust region that has grown may hold more of the posterior than `samples` do.
        has_grown = emulator.fit.domain.trust_region is not initial_region
        return state, Action.RESAMPLE if has_grown else Action.CONTINUE

    if problem.budget.used_count == initial_call_count:
        # Without this charge, a round that requests only stored points would repeat for ever.
        problem.budget.consume(1)
    if _is_past_fallback_limit(emulator, problem):
        log.info("The emulator does not validate, so the theory itself is called.")
        state = replace(state, emulator=None)
        return replace(state, surrogate=create_surrogate(state, context)), Action.RESAMPLE
    if emulator.has_misplaced_boundary:
        emulator = bisect_feasibility_boundary(emulator, problem, samples, context.rng)
    state = refit_loop_emulator(replace(state, emulator=emulator), context, samples)
    return state, Action.RESAMPLE


def _is_past_fallback_limit(emulator: EmulatorState, problem: Problem) -> bool:
    """Return whether direct theory calls should replace an emulator that keeps failing."""
    max_calls: float = MAX_EMULATOR_CALLS + count_stencil_points(int(problem.slow_mask.sum()), 2)
    if problem.budget.remaining_count:
        max_calls += EXTRA_CALLS_PER_SECOND * problem.costs.slow_seconds
    return problem.costs.allows_direct_sampling and len(emulator.evaluated_points) > max_calls
