"""The searches for further modes and for the ends of degeneracies, and their stages."""

from dataclasses import replace

import numpy as np
import pytest
from stage_support import (
    EMULATOR_ONLY,
    build_context,
    build_initial_state,
    build_trust_region,
    build_unit_gaussian,
    draw_samples,
    start_round,
)

from cobaya_dali.posterior.degeneracies import (
    STRETCHED_PROFILE_DELTA_CHI2,
    find_profile_bounds,
    is_nearly_gaussian,
)
from cobaya_dali.posterior.known_modes import KnownModes
from cobaya_dali.posterior.mode_search import (
    SearchBudget,
    search_likelihood_modes,
    search_theory_modes,
)
from cobaya_dali.posterior.search_stage import (
    CHEAP_SEARCH_BUDGET,
    EXPENSIVE_SEARCH_BUDGET,
    MAX_DEGENERACY_SEARCHES,
    search_modes,
    trace_degeneracies,
)
from cobaya_dali.posterior.state import Action
from tests.reference.array_problem import build_array_problem

WIDE_BOUNDS = [(-50, 50), (-50, 50)]


def build_known_modes(sigma):
    """Return the knowledge of a search that has sampled only a Gaussian at the origin."""
    mode = build_unit_gaussian(2, sigma)
    pilot = draw_samples(
        lambda points: (mode.compute_squared_distances(points), points), [mode], temperature=1
    )
    return KnownModes((mode,), pilot)


def compute_linear(a, b):
    return np.array([a, b])


def compute_periodic(a, b):
    return np.array([np.sin(a), np.cos(a) - 1, b]) / 0.02


def compute_long_degeneracy(a, b):
    return np.array([3 * np.arcsinh(a / 3), b - 0.1 * a * a])


@pytest.mark.parametrize("budget", [CHEAP_SEARCH_BUDGET, EXPENSIVE_SEARCH_BUDGET])
def test_distant_narrow_mode_is_found_with_its_width(budget):
    problem = build_array_problem(compute_periodic, [(-2, 8), (-1, 1)]).with_source(None)
    rng = np.random.default_rng(0)
    result = search_likelihood_modes(problem, None, build_known_modes(0.02), budget, rng)
    (mode,) = result.known.new_modes
    assert mode.mean == pytest.approx([2 * np.pi, 0], abs=0.005)
    assert mode.std == pytest.approx([0.02, 0.02], rel=0.05)


def test_search_with_expensive_theory_stays_within_its_budget():
    problem = build_array_problem(compute_periodic, [(-2, 8), (-0.1, 0.1)])
    rng = np.random.default_rng(0)
    result = search_theory_modes(problem, build_known_modes(0.02), SearchBudget(60, 3, 0.1), rng)
    assert result.known.new_modes[0].mean == pytest.approx([2 * np.pi, 0], abs=0.06)
    assert problem.budget.used_count <= 60


def test_gaussian_has_no_other_mode_and_costs_no_descent():
    problem = build_array_problem(compute_linear, WIDE_BOUNDS).with_source(None)
    rng = np.random.default_rng(0)
    known = build_known_modes(1)
    result = search_likelihood_modes(problem, None, known, EXPENSIVE_SEARCH_BUDGET, rng)
    assert not result.known.new_modes
    assert problem.likelihoods.direct_call_count < 100
    assert is_nearly_gaussian(problem, known.main_mode)


def test_curved_degeneracy_fails_the_gaussianity_test():
    problem = build_array_problem(lambda a, b: np.array([a, b - a * a]), WIDE_BOUNDS)
    assert not is_nearly_gaussian(problem, build_unit_gaussian(2))


def test_degeneracy_is_followed_beyond_the_pilot_and_the_trust_region():
    problem = build_array_problem(compute_long_degeneracy, [(-9, 9)] * 2).with_source(None)
    known = build_known_modes(0.3)
    bounds = find_profile_bounds(problem.evaluate_posterior, problem.priors, known, [])
    ends = [gaussian.mean[0] for gaussian in bounds.unsampled]
    grid = np.linspace(0, 9, 9001)
    profile = compute_long_degeneracy(grid, 0.1 * grid**2)[0] ** 2
    expected = np.interp(STRETCHED_PROFILE_DELTA_CHI2, profile, grid)
    assert [min(ends), max(ends)] == pytest.approx([-expected, expected], rel=0.08)

    domains = [build_trust_region(2, radius=3)]
    bounds = find_profile_bounds(problem.evaluate_posterior, problem.priors, known, domains)
    assert len(bounds.untrusted) == 4


def test_mode_stage_resamples_after_a_new_mode_and_stops_after_an_empty_search():
    context = build_context(compute_periodic, [(-2, 8), (-1, 1)])
    state, action = search_modes(start_round(build_initial_state(context, 0.02), context), context)
    assert action is Action.RESAMPLE
    assert [mode.mean[0] for mode in state.modes] == pytest.approx([0, 2 * np.pi], abs=0.005)
    assert state.search.box.T.tolist() == [[-2, 8], [-1, 1]]

    state, action = search_modes(start_round(state, context), context)
    assert action is Action.CONTINUE
    assert len(state.modes) == 2
    assert state.search.remaining_mode_searches == 0


@pytest.mark.parametrize("stage", [search_modes, trace_degeneracies])
def test_searches_wait_for_a_validated_emulator(stage):
    context = build_context(compute_linear, WIDE_BOUNDS, **EMULATOR_ONLY)
    state = start_round(build_initial_state(context), context)
    new_state, action = stage(state, context)
    assert new_state is state
    assert action is Action.CONTINUE


def test_degeneracy_stage_adds_the_ends_that_the_pilot_missed():
    context = build_context(compute_long_degeneracy, [(-9, 9)] * 2)
    state = replace(build_initial_state(context, 0.3), pilot=build_known_modes(0.3).pilot)
    state, action = trace_degeneracies(state, context)
    assert action is Action.RESAMPLE
    assert max(mode.mean[0] for mode in state.modes) > 5
    assert state.search.remaining_degeneracy_searches == MAX_DEGENERACY_SEARCHES - 1
    assert not state.search.is_complete


def test_degeneracy_stage_completes_when_the_pilot_reaches_the_prior_bounds():
    context = build_context(compute_linear, [(-2, 2)] * 2)
    state, action = trace_degeneracies(start_round(build_initial_state(context), context), context)
    assert action is Action.CONTINUE
    assert state.search.is_complete
