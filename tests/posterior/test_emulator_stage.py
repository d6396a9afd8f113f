"""The stages that validate the emulator and extend its trust region."""

from dataclasses import replace

import numpy as np
import pytest
from stage_support import (
    EMULATOR_ONLY,
    TOLERANCE,
    build_context,
    build_density,
    build_initial_state,
    build_unit_gaussian,
    draw_samples,
    start_round,
)

from cobaya_dali.posterior import emulator_stage
from cobaya_dali.posterior.emulator_stage import (
    extend_trust_region,
    revalidate_emulator,
    validate_emulator,
)
from cobaya_dali.posterior.emulator_training import select_by_acquisition, verify_extrapolation
from cobaya_dali.posterior.moment_errors import MomentErrors
from cobaya_dali.posterior.state import Action

BOUNDS = [(-9, 9)]


def compute_linear(a):
    return np.array([a])


def compute_oscillating(a):
    return np.array([a + 0.5 * np.sin(5 * a)])


def compute_kinked(a):
    return np.array([a, 3 * max(a - 3, 0)])


def build_first_round(theory, **options):
    context = build_context(theory, BOUNDS, **EMULATOR_ONLY | options)
    return start_round(build_initial_state(context), context), context


def mark_validated(state):
    emulator = replace(state.emulator, validated_samples=state.pilot, errors=MomentErrors())
    return replace(state, emulator=emulator)


def test_exact_emulator_passes_and_then_costs_no_further_calls():
    state, context = build_first_round(compute_linear)
    for _ in range(4):
        state, _ = validate_emulator(start_round(state, context), context)
    assert not state.has_unvalidated_emulator
    assert state.emulator.errors.maximum < TOLERANCE
    call_count = context.problem.budget.used_count
    assert validate_emulator(state, context) == (state, Action.CONTINUE)
    assert context.problem.budget.used_count == call_count


def test_inaccurate_emulator_is_refitted_to_the_validation_calls():
    state, context = build_first_round(compute_oscillating)
    new_state, action = validate_emulator(state, context)
    assert action is Action.RESAMPLE
    assert new_state.has_unvalidated_emulator
    assert len(new_state.emulator.fit.points) == context.problem.budget.used_count > 3
    assert len(state.emulator.fit.points) == 3


def test_validation_is_skipped_when_no_calls_remain():
    state, context = build_first_round(compute_oscillating, max_calls=3)
    new_state, action = validate_emulator(state, context)
    assert new_state is state
    assert action is Action.CONTINUE


@pytest.mark.parametrize(("slow_seconds", "is_dropped"), [(0.002, True), (1.0, False)])
def test_failing_emulator_is_dropped_only_if_direct_calls_are_affordable(
    monkeypatch, slow_seconds, is_dropped
):
    monkeypatch.setattr(emulator_stage, "MAX_EMULATOR_CALLS", 0)
    monkeypatch.setattr(emulator_stage, "EXTRA_CALLS_PER_SECOND", 0)
    state, context = build_first_round(compute_oscillating, slow_seconds=slow_seconds)
    state, action = validate_emulator(state, context)
    assert action is Action.RESAMPLE
    assert (state.emulator is None) == is_dropped
    assert (state.surrogate is not None) == is_dropped


def test_trust_region_is_extended_while_it_truncates_the_posterior():
    state, context = build_first_round(compute_linear)
    assert state.pilot.points.max() < 3.5
    actions = []
    for _ in range(4):
        state, action = extend_trust_region(mark_validated(state), context)
        actions.append(action)
        state = start_round(state, context)
    assert actions[0] is Action.RESAMPLE
    assert actions[-1] is Action.CONTINUE
    assert state.pilot.points.max() > 4.5


@pytest.mark.parametrize(("mean", "is_revalidated"), [(0.0, False), (1.0, True)])
def test_emulator_is_revalidated_only_if_the_posterior_has_moved(mean, is_revalidated):
    state, context = build_first_round(compute_linear)
    density = build_density(lambda points: (points[:, 0] - mean) ** 2)
    samples = draw_samples(density, [build_unit_gaussian(1)])
    call_count = context.problem.budget.used_count
    revalidate_emulator(mark_validated(state), context, samples)
    assert (context.problem.budget.used_count > call_count) == is_revalidated


@pytest.mark.parametrize(("position", "is_predicted"), [(-4.0, True), (4.0, False)])
def test_trust_region_grows_without_refit_only_where_the_emulator_is_right(position, is_predicted):
    state, context = build_first_round(compute_kinked)
    point = np.array([[position]])
    emulator, errors = verify_extrapolation(state.emulator, context.problem, state.pilot, point)
    assert (errors is not None) == is_predicted
    assert (emulator.fit.domain.compute_relative_margin(point)[0] > 0.9) == is_predicted
    assert emulator.fit.emulator.coefficients is state.emulator.fit.emulator.coefficients
    assert state.emulator.fit.domain.compute_relative_margin(point)[0] < 0


def test_acquisition_selects_distinct_points_away_from_the_training_set():
    state, context = build_first_round(compute_oscillating)
    points = select_by_acquisition(state.emulator.fit, state.pilot, 2, context.rng)[:, 0]
    assert np.abs(points[:, None] - [-1, 0, 1]).min() > 0.25
    assert np.ptp(points) > 0.5
