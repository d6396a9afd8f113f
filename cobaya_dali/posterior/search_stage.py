"""The stages that search for mass that the pilot missed: other modes, and long degeneracies."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cobaya_dali.errors import ForecastError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.degeneracies import (
    ProfileBounds,
    find_profile_bounds,
    is_nearly_gaussian,
)
from cobaya_dali.posterior.emulator_stage import extend_emulator_to_points, refit_loop_emulator
from cobaya_dali.posterior.emulator_training import is_accurate_at_modes, train_around_modes
from cobaya_dali.posterior.known_modes import KnownModes
from cobaya_dali.posterior.mode_search import (
    ModeSearchResult,
    SearchBudget,
    search_likelihood_modes,
    search_theory_modes,
)
from cobaya_dali.posterior.sampling_stage import MAX_SERIAL_EXPLORATION_DIMENSION
from cobaya_dali.posterior.start_points import FAR_SEARCH_SIGMAS, compute_search_box
from cobaya_dali.posterior.state import (
    Action,
    LoopContext,
    LoopState,
    get_extrapolated_density,
    get_likelihood_problem,
    is_density_vectorized,
    is_model_cheap,
)
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.sampler import anneal_from_box
from cobaya_dali.sampling.weighted_samples import WeightedSamples

log = logging.getLogger("forecast")

# A search that finds something is repeated, up to these many times in all (empirical).
MAX_MODE_SEARCHES = 4
MAX_DEGENERACY_SEARCHES = 30
# The budget of a search among the likelihoods, by their cost (from the calibration models).
CHEAP_SEARCH_BUDGET = SearchBudget(max_evaluations=20_000, max_descents=32, max_chi2_ratio=np.inf)
EXPENSIVE_SEARCH_BUDGET = SearchBudget(max_evaluations=600, max_descents=8, max_chi2_ratio=0.5)
# The `max_chi2_ratio` of a search by calls of the theory (from the calibration models).
THEORY_MAX_CHI2_RATIO = 0.1
# A descent on the theory takes about this many gradients, each of s + 1 calls (empirical).
THEORY_GRADIENTS_PER_DESCENT = 6
# A surrogate's degeneracies are followed once its error is below this (empirical).
MAX_ERROR_FOR_PROFILING = 0.08
# In more dimensions than this, annealing from the prior does not find the posterior (empirical).
MAX_ANNEALED_DIMENSION = 32


def search_modes(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Search the prior for further modes, and train each surrogate model around any new one."""
    if not state.search.remaining_mode_searches or state.has_unvalidated_emulator:
        return state, Action.CONTINUE
    problem = context.problem
    problem.progress.begin_stage("Searching for further peaks")
    result = _run_mode_searches(state, context)
    problem.progress.begin_stage("Sampling the posterior")
    if state.emulator is not None and not problem.budget.remaining_count:
        # The budget may have cut the search short, so the result must not count as converged.
        state = replace(state, emulator=replace(state.emulator, validated_samples=None))

    new_modes = result.known.new_modes
    remaining_count = state.search.remaining_mode_searches - 1 if new_modes else 0
    search = replace(state.search, remaining_mode_searches=remaining_count)
    if search.box is None:
        search = replace(search, box=_compute_searched_box(problem, result))
    state = replace(state, search=search)
    if not new_modes:
        return state, Action.CONTINUE
    state = replace(state, modes=state.modes + new_modes)
    log.info("The search has found further peaks: %d in all.", len(state.modes))
    return _train_around_new_modes(state, context, new_modes), Action.RESAMPLE


def _run_mode_searches(state: LoopState, context: LoopContext) -> ModeSearchResult:
    """Search among the likelihoods and then, if there is an emulator, with the true theory."""
    known = KnownModes(state.modes, state.pilot)
    likelihood_problem = get_likelihood_problem(state, context)
    budget = CHEAP_SEARCH_BUDGET if is_model_cheap(state, context) else EXPENSIVE_SEARCH_BUDGET
    fit = None if state.emulator is None else state.emulator.fit
    first = search_likelihood_modes(likelihood_problem, fit, known, budget, context.rng)
    if state.emulator is None:
        return first

    problem = context.problem
    slow_count = int(problem.slow_mask.sum())
    call_count = 0
    # Theory calls across the prior are made once, and not again after a warm start.
    if state.search.box is None and not state.emulator.is_warm_start:
        affordable_count = problem.costs.get_search_call_count(slow_count)
        call_count = int(min(affordable_count, problem.budget.remaining_count / 2))
    descent_count = call_count // (THEORY_GRADIENTS_PER_DESCENT * (slow_count + 1))
    budget = SearchBudget(call_count, descent_count, THEORY_MAX_CHI2_RATIO)
    second = search_theory_modes(problem, first.known, budget, context.rng)
    return ModeSearchResult(second.known, first.searched_mask | second.searched_mask)


def _compute_searched_box(problem: Problem, result: ModeSearchResult) -> Array:
    """Return the limits, (2, n), of the search. An unsearched parameter has the pilot's range."""
    points = result.known.pilot.points
    pilot_box = np.array([points.min(axis=0), points.max(axis=0)])
    search_box = compute_search_box(problem.priors, result.known.main_mode, FAR_SEARCH_SIGMAS)
    return np.where(result.searched_mask, search_box, pilot_box)


def _train_around_new_modes(
    state: LoopState, context: LoopContext, modes: Sequence[GaussianApproximation]
) -> LoopState:
    emulator = state.emulator
    if emulator is not None and not is_accurate_at_modes(emulator.fit, context.problem, modes):
        emulator = train_around_modes(emulator, context.problem, state.pilot, modes)
        state = refit_loop_emulator(replace(state, emulator=emulator), context, state.pilot)
    if state.surrogate is not None:
        state = replace(state, surrogate=state.surrogate.train_around_modes(modes, context.rng))
    return state


def trace_degeneracies(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Follow each degeneracy to its end, and extend the sampler and the trust regions to it.

    The stage does nothing until the surrogate models are accurate enough, or once it is complete.
    """
    search = state.search
    is_finished = search.is_complete or not search.remaining_degeneracy_searches
    max_error = max(MAX_ERROR_FOR_PROFILING, context.settings.tolerance)
    surrogate_error = 0.0 if state.surrogate is None else state.surrogate.latest_measured_error
    if is_finished or state.has_unvalidated_emulator or surrogate_error > max_error:
        return state, Action.CONTINUE

    bounds = _find_bounds_if_affordable(state, context)
    if not (bounds.unsampled or len(bounds.untrusted)):
        guess = state.guess.with_added_samples(_anneal_from_prior(state, context))
        state = replace(state, search=replace(search, is_complete=True), guess=guess)
        return state, Action.CONTINUE
    log.debug(
        "%d profile bounds lie beyond the pilot sample, and %d beyond a trust region.",
        len(bounds.unsampled),
        len(bounds.untrusted),
    )
    remaining_count = search.remaining_degeneracy_searches - 1
    search = replace(search, remaining_degeneracy_searches=remaining_count)
    state = replace(state, search=search, modes=state.modes + bounds.unsampled)
    if state.emulator is not None:
        state = extend_emulator_to_points(state, context, state.pilot, bounds.untrusted)
    if state.surrogate is not None:
        problem = get_likelihood_problem(state, context)
        state.surrogate.training_set.add_points(problem, bounds.untrusted)
    return state, Action.RESAMPLE


def _find_bounds_if_affordable(state: LoopState, context: LoopContext) -> ProfileBounds:
    priors = context.problem.priors
    is_fast = is_density_vectorized(state, context) or is_model_cheap(state, context)
    if not is_fast and len(priors) > MAX_SERIAL_EXPLORATION_DIMENSION:
        return ProfileBounds((), state.pilot.points[:0])
    density = get_extrapolated_density(state, context)
    return find_profile_bounds(density, priors, KnownModes(state.modes, state.pilot), state.domains)


def _anneal_from_prior(state: LoopState, context: LoopContext) -> Sequence[WeightedSamples]:
    """Return samples annealed from the whole prior, which find any plateau of a cheap model."""
    box = state.search.box
    is_small = len(context.problem.priors) <= MAX_ANNEALED_DIMENSION
    if box is None or not is_small or not is_model_cheap(state, context):
        return []
    problem = get_likelihood_problem(state, context)
    if len(state.modes) == 1 and is_nearly_gaussian(problem, state.modes[0]):
        return []
    try:
        return anneal_from_box(problem.compute_chi2, box, context.rng)
    except ForecastError:
        log.debug("Annealing is skipped, since the posterior is zero over nearly all of the prior.")
        return []
