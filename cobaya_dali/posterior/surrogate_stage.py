"""The stages that fit and validate the likelihood surrogate."""

import logging
from dataclasses import replace

from cobaya_dali.posterior.moment_errors import SURROGATE_TOLERANCE_FRACTION
from cobaya_dali.posterior.state import (
    Action,
    LoopContext,
    LoopState,
    get_likelihood_problem,
    is_model_cheap,
)
from cobaya_dali.posterior.surrogate_state import SurrogateState

log = logging.getLogger("forecast")

# A surrogate with this error can choose where to call the theory. In the benchmarks, a more
# accurate one saves no theory call.
MAX_COARSE_ERROR = 0.3
# Below this many theory calls, the emulator may be the cause of a stalled surrogate (empirical).
MIN_CALLS_BEFORE_FALLBACK = 40
# An error in ln Z above this shows that the pilot lies on a spurious mode of the surrogate.
SPURIOUS_MODE_EVIDENCE_ERROR = 10
# The typical cost of direct importance sampling in the benchmarks, for the progress estimate.
DIRECT_SAMPLING_EVALUATIONS = 20_000


def create_surrogate(state: LoopState, context: LoopContext) -> SurrogateState | None:
    """Return a new surrogate, or None if the likelihoods are fast enough to sample directly."""
    is_vectorized = state.emulator is not None and context.problem.likelihoods.is_vectorized
    if is_vectorized or is_model_cheap(state, context):
        return None
    problem = get_likelihood_problem(state, context)
    return SurrogateState.from_modes(problem, state.modes, context.rng)


def fit_surrogate(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Fit the surrogate to all evaluations so far, with the best known point in its domain."""
    if state.surrogate is None:
        return state, Action.CONTINUE
    gaussian = state.guess.gaussian
    surrogate = state.surrogate.with_new_fit(get_likelihood_problem(state, context), gaussian)
    if state.emulator is not None:
        best_mode = replace(state.modes[0], mean=state.emulator.fit.points[0])
        surrogate = surrogate.cover_mode(best_mode, gaussian, context.rng)
    return replace(state, surrogate=surrogate), Action.CONTINUE


def validate_surrogate_coarsely(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Require `MAX_COARSE_ERROR` before the pilot decides theory calls or a mode search."""
    surrogate = state.surrogate
    will_call_theory = state.has_unvalidated_emulator and context.problem.budget.remaining_count
    # A spurious mode of a poor surrogate would make every true mode look insignificant.
    is_search_sensitive = state.emulator is None or len(state.modes) > 1
    will_search = state.search.remaining_mode_searches and is_search_sensitive
    if surrogate is None or not (will_call_theory or will_search):
        return state, Action.CONTINUE
    if not surrogate.has_stalled(MAX_COARSE_ERROR):
        return _run_validation(state, context, surrogate, MAX_COARSE_ERROR, is_final=False)
    emulator = state.emulator
    is_early = emulator is not None and len(emulator.evaluated_points) < MIN_CALLS_BEFORE_FALLBACK
    if is_early or surrogate.errors.maximum < 1:
        # Even a poor surrogate chooses theory calls at far less cost than direct sampling does.
        return state, Action.CONTINUE
    return _fall_back_to_direct_sampling(state, context), Action.RESAMPLE


def validate_surrogate(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Require the surrogate's fraction of the tolerance, and drop a surrogate that has stalled."""
    surrogate = state.surrogate
    if surrogate is None:
        return state, Action.CONTINUE
    target_error = SURROGATE_TOLERANCE_FRACTION * context.settings.tolerance
    if surrogate.has_stalled(target_error):
        return _fall_back_to_direct_sampling(state, context), Action.RESAMPLE
    return _run_validation(state, context, surrogate, target_error, is_final=True)


def _run_validation(
    state: LoopState,
    context: LoopContext,
    surrogate: SurrogateState,
    target_error: float,
    *,
    is_final: bool,
) -> tuple[LoopState, Action]:
    """Run one validation round, and request a new pilot unless it meets `target_error`."""
    surrogate = surrogate.run_validation(
        state.pilot, state.modes, context.rng, target_error, is_final=is_final
    )
    state = replace(state, surrogate=surrogate)
    if surrogate.errors.log_evidence > SPURIOUS_MODE_EVIDENCE_ERROR:
        state = replace(state, guess=state.previous_guess)
    has_passed = surrogate.errors.maximum <= target_error
    return state, Action.CONTINUE if has_passed else Action.RESAMPLE


def _fall_back_to_direct_sampling(state: LoopState, context: LoopContext) -> LoopState:
    """Drop the surrogate, and start importance sampling of the likelihoods from its posterior."""
    log.info("The surrogate does not validate, so the likelihoods themselves are sampled.")
    context.problem.progress.set_expected_work(0, DIRECT_SAMPLING_EVALUATIONS)
    initial_samples = (*state.previous_guess.initial_samples, state.pilot.posterior)
    guess = replace(state.guess, initial_samples=initial_samples)
    return replace(state, surrogate=None, guess=guess)
