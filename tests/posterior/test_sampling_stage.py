"""The stages that draw the pilot sample, and draw and verify the final sample."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from stage_support import (
    SURROGATE_ONLY,
    TOLERANCE,
    build_context,
    build_density,
    build_initial_state,
    draw_samples,
    start_round,
)

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.sampling_stage import (
    MAX_FINAL_SAMPLES,
    draw_final_sample,
    draw_pilot_sample,
    is_sample_precise,
    verify_final_sample,
)
from cobaya_dali.posterior.state import Action

BOUNDS = [(-9, 9), (-9, 9)]


def compute_shifted(a, b):
    return np.array([a - 0.5, 2 * b])


def test_pilot_updates_the_guess_and_keeps_the_previous_one():
    context = build_context(compute_shifted, BOUNDS)
    state = build_initial_state(context)
    new_state, action = draw_pilot_sample(state, context)
    assert action is Action.CONTINUE
    assert new_state.guess.gaussian.mean == pytest.approx([0.5, 0], abs=0.1)
    assert new_state.pilot.posterior.std == pytest.approx([1, 0.5], rel=0.1)
    assert new_state.previous_guess is state.guess


def test_pilot_of_a_surrogate_is_tempered():
    context = build_context(compute_shifted, BOUNDS, **SURROGATE_ONLY)
    pilot = start_round(build_initial_state(context), context).pilot
    assert pilot.rows.std[1] > 1.4 * pilot.posterior.std[1]


def test_seed_changes_the_final_sample_and_not_the_pilot():
    states = []
    for seed in (1, 2):
        context = build_context(compute_shifted, BOUNDS, seed=seed, **SURROGATE_ONLY)
        state, _ = draw_final_sample(start_round(build_initial_state(context), context), context)
        states.append(state)
        assert is_sample_precise(state.final_samples.all_samples, TOLERANCE)
        assert state.final_sample_count == 1
    first, second = states
    np.testing.assert_array_equal(first.pilot.points, second.pilot.points)
    assert not np.array_equal(first.final_samples.points, second.final_samples.points)


@pytest.mark.parametrize(
    ("mean", "sample_count", "expected_action", "is_verified"),
    [
        (0.5, 1, Action.CONTINUE, True),
        (2.0, 1, Action.RESAMPLE, False),
        (2.0, MAX_FINAL_SAMPLES, Action.CONTINUE, False),
    ],
)
def test_final_sample_is_verified_only_if_it_matches_the_validated_pilot(
    mean, sample_count, expected_action, is_verified
):
    context = build_context(compute_shifted, BOUNDS, **SURROGATE_ONLY)
    state = start_round(build_initial_state(context), context)
    gaussian = GaussianApproximation(np.array([mean, 0]), np.diag([1, 0.25]))
    samples = draw_samples(build_density(gaussian.compute_squared_distances), [gaussian])
    state = replace(state, final_samples=samples, final_sample_count=sample_count)
    state, action = verify_final_sample(state, context)
    assert action is expected_action
    assert state.is_final_sample_verified == is_verified
    assert (state.guess.initial_samples[-1] is samples.rows) == (action is Action.RESAMPLE)


def test_tempered_sample_is_reweighted_and_keeps_the_scores_of_each_row():
    gaussian = GaussianApproximation(np.array([1.2e9, 0]), np.diag([1e-6, 1]))

    def evaluate_density(points):
        return gaussian.compute_squared_distances(points), points[:, 1:]

    samples = draw_samples(evaluate_density, [gaussian], temperature=2.5)
    np.testing.assert_allclose(samples.scores[:, 0], samples.points[:, 1], atol=1e-9)
    np.testing.assert_allclose(samples.posterior.std, gaussian.std, rtol=0.03)
    tail_mass = samples.posterior.weights @ (samples.points[:, 1] > 3)
    assert tail_mass == pytest.approx(norm.sf(3), rel=0.25)
