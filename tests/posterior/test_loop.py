"""The driver of the stages, and the whole loop against quadrature."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from stage_support import (
    DIRECT,
    EMULATOR_AND_SURROGATE,
    EMULATOR_ONLY,
    SURROGATE_ONLY,
    build_context,
    build_initial_state,
)

from cobaya_dali.posterior.estimate import ConvergenceStatus
from cobaya_dali.posterior.loop import fit_posterior, run_stages
from cobaya_dali.posterior.state import Action

BOUNDS = [(-9, 9), (-9, 9)]


def compute_banana(a, b):
    return np.array([a, b - 0.2 * a * a])


def fit_banana(**options):
    context = build_context(compute_banana, BOUNDS, **options)
    return fit_posterior(context.problem, context.settings, build_initial_state(context).modes)


def test_resample_restarts_the_round_and_skips_later_stages():
    def append_first(state, context):
        return f"{state}a", Action.CONTINUE

    def resample_once(state, context):
        return f"{state}b", Action.CONTINUE if "b" in state else Action.RESAMPLE

    def append_last(state, context):
        return f"{state}c", Action.CONTINUE

    assert run_stages("", None, [append_first, resample_once, append_last]) == "ababc"


@pytest.mark.parametrize(
    ("options", "has_emulator", "has_surrogate"),
    [
        (DIRECT, False, False),
        (EMULATOR_ONLY, True, False),
        (SURROGATE_ONLY, False, True),
        (EMULATOR_AND_SURROGATE, True, True),
    ],
)
def test_loop_recovers_moments_and_evidence_with_each_surrogate_model(
    options, has_emulator, has_surrogate
):
    posterior = fit_banana(**options)
    assert (posterior.state.emulator is not None) == has_emulator
    assert (posterior.state.surrogate is not None) == has_surrogate
    estimate = posterior.estimate
    assert estimate.status is ConvergenceStatus.CONVERGED
    # With a and u unit normal, b = u + 0.2 a^2 has mean 0.2 and variance 1 + 2 * 0.2^2.
    assert estimate.samples.mean == pytest.approx([0, 0.2], abs=0.04)
    assert estimate.samples.std == pytest.approx([1, 1.08**0.5], rel=0.03)
    assert estimate.log_evidence[0] == pytest.approx(np.log(2 * np.pi / 18**2), abs=0.05)


def test_exhausted_budget_gives_unconverged_estimate():
    estimate = fit_banana(max_calls=9, **EMULATOR_ONLY).estimate
    assert estimate.status is ConvergenceStatus.OUT_OF_CALLS
    assert estimate.kind == "unconverged"
    assert estimate.call_count == 9


def test_refinement_extends_trust_regions_and_leaves_original_posterior_unchanged():
    posterior = fit_banana(**EMULATOR_AND_SURROGATE)
    point = np.array([-7.0, 8.5])
    for _ in range(4):
        refined = posterior.refine_near_points(point[None], 0.1)
    assert refined.state.emulator.fit is not posterior.state.emulator.fit
    assert len(refined.state.emulator.fit.points) > len(posterior.state.emulator.fit.points)
    assert refined.is_in_trust_regions(point)
    assert not posterior.is_in_trust_regions(point)
    with pytest.raises(FrozenInstanceError):
        posterior.state.emulator = None
