"""The stages that fit and validate the likelihood surrogate."""

from dataclasses import replace

import numpy as np
import pytest
from stage_support import (
    SURROGATE_ONLY,
    TOLERANCE,
    build_context,
    build_initial_state,
    build_unit_gaussian,
    draw_samples,
    start_round,
)

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.state import Action, get_likelihood_problem
from cobaya_dali.posterior.surrogate_stage import (
    fit_surrogate,
    validate_surrogate,
    validate_surrogate_coarsely,
)
from cobaya_dali.posterior.surrogate_state import SurrogateState
from tests.reference.array_problem import build_array_problem
from tests.reference.quadrature import integrate_moments

BOUNDS = [(-9, 9), (-9, 9)]


def compute_linear(a, b):
    return np.array([a, b])


def compute_banana(a, b):
    return np.array([a, 4 * (b - 0.3 * a * a), 0.2 * np.sin(a)])


def compute_noisy(a, b):
    return np.array([a, b, 5 * np.sin(1e5 * (a + b))])


def build_first_round(theory):
    context = build_context(theory, BOUNDS, **SURROGATE_ONLY)
    return start_round(build_initial_state(context), context), context


def test_fitted_surrogate_predicts_chi2_near_the_mode():
    context = build_context(compute_linear, BOUNDS, **SURROGATE_ONLY)
    state, action = fit_surrogate(build_initial_state(context), context)
    points = np.random.default_rng(1).normal(size=(20, 2))
    predicted_chi2 = state.surrogate.model.evaluate_posterior(points)[0]
    expected_chi2 = get_likelihood_problem(state, context).compute_chi2(points)
    assert action is Action.CONTINUE
    np.testing.assert_allclose(predicted_chi2, expected_chi2, atol=0.01)


@pytest.mark.parametrize(
    ("theory", "expected"), [(compute_linear, Action.CONTINUE), (compute_noisy, Action.RESAMPLE)]
)
def test_coarse_validation_resamples_only_an_inaccurate_surrogate(theory, expected):
    state, context = build_first_round(theory)
    assert validate_surrogate_coarsely(state, context)[1] is expected


def test_coarse_validation_is_skipped_when_no_stage_depends_on_it():
    state, context = build_first_round(compute_noisy)
    state = replace(state, search=replace(state.search, remaining_mode_searches=0))
    evaluation_count = len(state.surrogate.training_set)
    assert validate_surrogate_coarsely(state, context)[1] is Action.CONTINUE
    assert len(state.surrogate.training_set) == evaluation_count


def test_exact_surrogate_passes_once_its_trust_region_covers_the_tails():
    state, context = build_first_round(compute_linear)
    for _ in range(4):
        state, action = validate_surrogate(start_round(state, context), context)
    assert action is Action.CONTINUE
    assert state.surrogate.errors.maximum < TOLERANCE / 2


def test_stalled_surrogate_is_dropped_and_its_pilot_initializes_the_sampler():
    state, context = build_first_round(compute_linear)
    stalled = replace(state.surrogate, failed_round_errors=(0.2, 0.19, 0.2, 0.18, 0.2))
    new_state, action = validate_surrogate(replace(state, surrogate=stalled), context)
    assert action is Action.RESAMPLE
    assert new_state.surrogate is None
    assert new_state.guess.initial_samples[-1] is state.pilot.posterior


@pytest.mark.full
@pytest.mark.simulated_clock
def test_stated_error_covers_the_true_error_in_every_round():
    problem = build_array_problem(compute_banana, BOUNDS).with_source(None)
    mean, std = integrate_moments(lambda a, b: (compute_banana(a, b) ** 2).sum(0), BOUNDS, 600)
    rng = np.random.default_rng(0)
    gaussian = build_unit_gaussian(2, 0.5)
    modes = [gaussian]
    surrogate = SurrogateState.from_modes(problem, modes, rng)
    for round_index in range(12):
        surrogate = surrogate.with_new_fit(problem, gaussian)
        pilot = draw_samples(surrogate.model.evaluate_posterior, modes)
        surrogate = surrogate.run_validation(pilot, modes, rng, 0.015, is_final=True)
        gaussian = pilot.posterior.gaussian
        mean_error = np.abs((gaussian.mean - mean) / std).max()
        width_error = np.abs(gaussian.std / std - 1).max()
        stated_error = np.hypot(surrogate.errors.maximum, pilot.posterior.mean_error)
        assert max(mean_error, width_error) < 2 * stated_error
        if round_index >= 7 and surrogate.errors.maximum < 0.01:
            break
    assert surrogate.errors.maximum < 0.01


def test_surrogate_refits_when_best_fit_is_outside_trust_region():
    problem = build_array_problem(compute_linear, [(-30, 30)] * 2).with_source(None)
    rng = np.random.default_rng(0)
    mode = build_unit_gaussian(2)
    spurious = GaussianApproximation(np.array([12.0, 0]), mode.covariance)
    surrogate = SurrogateState.from_modes(problem, [spurious], rng).with_new_fit(problem, spurious)
    assert np.isinf(surrogate.model.evaluate_posterior(mode.mean[None])[0])
    surrogate = surrogate.cover_mode(mode, spurious, rng)
    points = rng.normal(size=(20, 2))
    predicted_chi2 = surrogate.model.evaluate_posterior(points)[0]
    np.testing.assert_allclose(predicted_chi2, problem.compute_chi2(points), atol=0.01)
