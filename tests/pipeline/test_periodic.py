"""Periodic parameters are fitted and reported over the period about their mode."""

import cobaya
import getdist
import numpy as np
import pytest
from support import FORECAST_SAMPLER, GAUSSIAN_DATA, SECOND_TIER, run_cobaya

from cobaya_dali import compare, forecast

TIMES = np.linspace(0, 2 * np.pi, 30, endpoint=False)
# The error of the phase, for unit amplitude and the noise below.
PHASE_STD = 0.2 / np.sqrt(len(TIMES) / 2)
PHASE = {"prior": [0, 2 * np.pi], "periodic": True}


def predict_wave(amplitude, phase, offset=0.0):
    return amplitude * np.cos(3 * TIMES + phase + offset)


def build_input(phase=PHASE, **options):
    return {
        "likelihood": {GAUSSIAN_DATA: {"function": predict_wave, "errors": 0.2, **options}},
        "params": {"amplitude": {"prior": [0, 3]}, "phase": phase},
    }


@pytest.mark.parametrize("options", [{"check": False}, {"cheap": True}, {"cheap": False}], ids=str)
@pytest.mark.parametrize(
    ("true_phase", "ref"),
    [
        pytest.param(0.03, None, marks=SECOND_TIER),
        (0.03, 6.1),
        pytest.param(6.25, 0.2, marks=SECOND_TIER),
    ],
)
def test_measured_phase_is_reported_about_mode(true_phase, ref, options):
    info = build_input(PHASE | ({"ref": ref} if ref else {}), data=predict_wave(1, true_phase))
    result = forecast(info, **options)
    best_phase = result.summary()["best_fit"]["point"]["phase"]
    assert best_phase % (2 * np.pi) == pytest.approx(true_phase, abs=0.01)
    assert -PHASE_STD < best_phase < 2 * np.pi + PHASE_STD
    for kind in ("fisher", result.verdict.best):
        marginal = result.marginals[kind]["phase"]
        assert marginal.mean == pytest.approx(best_phase, abs=0.1 * PHASE_STD)
        assert marginal.std == pytest.approx(PHASE_STD, rel=0.05)
        assert marginal.limit == "two-sided"


def test_fit_restarts_from_mode_found_by_global_search():
    def compute_log_likelihood(phase):
        wide_mode = -20 + 4 * (np.cos(phase - 3.1) - 1)
        return np.logaddexp(wide_mode, 400 * (np.cos(phase - 0.4) - 1))

    info = {"likelihood": {"modes": compute_log_likelihood}, "params": {"phase": PHASE}}
    result = forecast(info, cheap=True)
    marginal = result.marginals["exact"]["phase"]
    assert (marginal.mean, marginal.std) == pytest.approx((0.4, 0.05), abs=0.003)
    assert result.samples.get_bounds("phase") == pytest.approx([0.4 - np.pi, 0.4 + np.pi], abs=0.01)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_bias_across_period_boundary_is_shortest_difference():
    info = build_input(fiducial={"amplitude": 1, "phase": 6.2})
    info["params"]["offset"] = 0
    result = forecast(info, unmodelled={"params": {"offset": 0.2}})
    bias = result.summary()["bias"]["phase"]
    assert bias["exact"] == pytest.approx(0.2, abs=0.005)
    assert result.marginals["exact"]["phase"].mean - bias["true"] == pytest.approx(0.2, abs=0.005)


def test_periodic_derived_parameter_is_reported_about_mode():
    likelihood = {"function": "lambda x, y: [x, y]", "errors": 0.05, "fiducial": {"x": 1, "y": 0}}
    angle = {"derived": "lambda x, y: np.degrees(np.arctan2(y, x)) % 360"}
    params = {"x": {"prior": [-2, 2]}, "y": {"prior": [-2, 2]}}
    params["angle"] = angle | {"min": 0, "max": 360, "periodic": True}
    info = {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": params, "output": "chains/run"}
    result = run_cobaya(info | {"sampler": {FORECAST_SAMPLER: {"plots": False}}})
    for kind in ("fisher", "exact"):
        marginal = result.marginals[kind]["angle"]
        assert (marginal.mean, marginal.std) == pytest.approx((0, np.degrees(0.05)), abs=0.1)
    stored_angles = getdist.loadMCSamples("chains/run", no_cache=True)["angle"]
    assert 0 <= stored_angles.min() < 1
    assert 359 < stored_angles.max() <= 360


def test_tensors_and_chain_agree_across_period_boundary():
    info = build_input(fiducial={"amplitude": 1, "phase": 0.02})
    run_cobaya(info | {"sampler": {FORECAST_SAMPLER: {"plots": False}}, "output": "chains/run"})
    comparison = compare("chains/run.tensors.npz", "chains/run")
    assert comparison.verdict.fisher == "valid"
    for kind in ("dali", "exact"):
        marginal = comparison.marginals[kind]["phase"]
        assert (marginal.mean, marginal.std) == pytest.approx((0.02, PHASE_STD), abs=0.003)
    info["likelihood"] = {"cobaya_dali.DALI": {"tensors": "chains/run.tensors.npz"}}
    log_likelihood = cobaya.get_model(info).loglike([1, 2 * np.pi - 0.03], return_derived=False)
    assert -2 * log_likelihood == pytest.approx((0.05 / PHASE_STD) ** 2, rel=0.01)
