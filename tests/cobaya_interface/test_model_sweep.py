"""Each row of a sweep matches the standalone forecast of its input, whatever the other rows."""

import copy
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    assert_moments,
    build_decay_info,
    build_slow_info,
    get_moments,
    read_logged_calls,
    run_cobaya,
)

from cobaya_dali import forecast, load_result, sweep
from tests.reference.toy_models import DECAY_TIMES, compute_decay


class CalibratedLikelihood(Likelihood):
    params = {"gain": {"prior": [0.9, 1.1]}}
    error: float = 0.01

    def get_requirements(self):
        return ["a"]

    def logp(self, **params):
        return -(((params["a"] / params["gain"] ** 2 - 1) / self.error) ** 2) / 2


class NoisyTheory(Theory):
    """A decay with noise in its fifth digit, which corrupts second derivatives at small steps."""

    params = {"a": None, "b": None}

    def calculate(self, state, want_derived=True, a=0, b=0):
        state["curve"] = compute_decay(a, b) * (
            1 + 1e-5 * np.sin(1e7 * (a + 1.3 * b) + 9 * DECAY_TIMES)
        )

    def get_curve(self):
        return self.current_state["curve"]


LIKELIHOODS = {
    "decay": {
        "class": GAUSSIAN_DATA,
        "function": compute_decay,
        "errors": 0.05,
        "data": compute_decay(1, 0.8),
    },
    "ordered": {
        "class": "gaussian_mixture",
        "means": [0.8, 1.02],
        "covs": [[0.01, 0], [0, 0.0025]],
        "input_params": ["b", "a"],
    },
    "calibrated": CalibratedLikelihood,
    "gain_constraint": "lambda gain: -(((gain - 1) / 0.005) ** 2) / 2",
    "offset": {
        "class": GAUSSIAN_DATA,
        "function": "lambda b, c: [b + c, c]",
        "errors": 0.1,
        "data": [1, 0],
    },
}
PARAMS = {"a": {"prior": [0, 3], "ref": 1}, "b": {"prior": [0, 4], "ref": 0.8}}
PARAMS_BY_LIKELIHOOD = {
    "offset": {
        "log_c": {"prior": [-1, 1], "ref": 0, "drop": True},
        "c": "lambda log_c: np.expm1(log_c)",
        "c_squared": {"derived": "lambda c: c * c"},
    },
    "gain_constraint": {"gain": {"prior": [0.9, 1.1]}},
}


def build_input(names):
    """Return the standalone input of the likelihoods `names`."""
    params = dict(PARAMS)
    for name in names:
        params |= PARAMS_BY_LIKELIHOOD.get(name, {})
    info = {"likelihood": {name: LIKELIHOODS[name] for name in names}, "params": params}
    if "offset" in names:
        info["prior"] = {"small": "lambda c: -((c / 0.2) ** 2) / 2"}
    return info


def assert_same_forecast(row, standalone, rel=2e-3):
    assert set(row.parameters) == set(standalone.parameters)
    assert row.marginals["fisher"].keys() == standalone.marginals["fisher"].keys()
    for name, expected in standalone.marginals["fisher"].items():
        actual = row.marginals["fisher"][name]
        assert actual.mean == pytest.approx(expected.mean, abs=rel * expected.std)
        assert actual.std == pytest.approx(expected.std, rel=rel)


EXTRA_LIKELIHOODS = st.lists(st.sampled_from(list(LIKELIHOODS)[1:]), unique=True).map(sorted)


@pytest.mark.full
@pytest.mark.simulated_clock
@settings(max_examples=5)
@given(st.lists(EXTRA_LIKELIHOODS, min_size=2, max_size=2))
def test_each_row_matches_standalone_forecast(rows):
    info = build_input(list(LIKELIHOODS))
    # In the sweep's input, only the defaults of one likelihood define this.
    del info["params"]["gain"]
    configurations = {str(index): ["decay", *names] for index, names in enumerate(rows)}
    sweep_result = sweep(info, configurations=configurations, check=False)
    for label, names in configurations.items():
        assert_same_forecast(sweep_result.results[label], forecast(build_input(names), check=False))


def test_joint_prior_keeps_parameter_of_removed_likelihood():
    info = build_input(["decay", "calibrated"])
    info["prior"] = {"tie": "lambda a, gain: -(((a - gain) / 0.01) ** 2) / 2"}
    row = sweep(info, configurations={"row": "decay"}, check=False).results["row"]
    info["params"]["gain"] = {"prior": [0.9, 1.1], "drop": True}
    del info["likelihood"]["calibrated"]
    assert_same_forecast(row, forecast(info, check=False))


def test_sweep_preserves_requirements_that_camb_consumes():
    def compute_lens_loglike(_self):
        distance = _self.provider.get_angular_diameter_distance_2([(0.5, 2.0)])[0]
        return -(((distance - 1120) / 20) ** 2) / 2

    requires = {"angular_diameter_distance_2": {"z_pairs": [(0.5, 2.0)]}}
    info = {
        "theory": {"camb": None},
        "likelihood": {"lens": {"external": compute_lens_loglike, "requires": requires}},
        "params": {"H0": {"prior": [55, 85]}},
    }
    sampler = {FORECAST_SAMPLER: {"check": False, "configurations": {"row": "lens"}}}
    row = run_cobaya(copy.deepcopy(info) | {"sampler": sampler}).results["row"]
    assert_same_forecast(row, forecast(info, check=False))


@pytest.mark.parametrize("other_error", [0.0005, pytest.param(2, marks=SECOND_TIER)])
def test_row_is_independent_of_steps_in_other_rows(other_error):
    info = build_slow_info(check=False) | {"theory": {"rounded": NoisyTheory}}
    row = (
        sweep(info, {"tests.reference.toy_models.CurveProbe": {"error": [0.2, other_error]}})
        .rows[0]
        .result
    )
    info["likelihood"]["tests.reference.toy_models.CurveProbe"]["error"] = 0.2
    standalone = forecast(info)
    assert_same_forecast(row, standalone, rel=0.01)
    assert_moments(row, "dali", get_moments(standalone, "dali"), 0.03, 0.02)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_call_counts_grow_at_most_linearly_with_rows():
    def count_calls(row_count):
        Path("calls.log").unlink(missing_ok=True)
        grid = {
            "tests.reference.toy_models.CurveProbe": {"error": np.linspace(0.03, 0.05, row_count)}
        }
        sweep_result = sweep(build_slow_info(check=False), grid)
        likelihood_call_count = sum(
            result.summary()["likelihood_calls"]["tests.reference.toy_models.CurveProbe"]
            for result in sweep_result.results.values()
        )
        return np.array([len(read_logged_calls()), likelihood_call_count])

    assert (count_calls(20) <= 10 * count_calls(2)).all()


def test_bias_is_computed_for_each_row():
    info = build_decay_info(unmodelled={"params": {"c": 0.02}}, check=False)
    info["likelihood"][GAUSSIAN_DATA]["function"] = lambda a, b, c: compute_decay(a, b) + c
    info["params"]["c"] = 0
    standalone = forecast(info).summary()["bias"]["b"]
    info["sampler"][FORECAST_SAMPLER]["sweep"] = {GAUSSIAN_DATA: {"errors": [0.05, 0.025]}}
    records = run_cobaya(info).records()
    assert [row["fisher_shift_b"] for row in records] == pytest.approx([standalone["fisher"]] * 2)
    precise_bias = load_result("chains/run", "errors = 0.025").summary()["bias"]["b"]
    assert precise_bias["fisher_sigmas"] == pytest.approx(2 * standalone["fisher_sigmas"])


def test_sweep_plots_rows_that_have_only_fisher_results():
    run_cobaya(
        build_decay_info(check=False, plots=True, sweep={GAUSSIAN_DATA: {"errors": [0.001, 0.002]}})
    )
    assert load_result("chains/run.row1").verdict.best == "fisher"
    assert Path("chains/run.triangle.pdf").exists()
    assert Path("chains/run.sweep.pdf").exists()


def test_invalid_row_is_rejected_before_any_theory_call():
    info = build_slow_info(
        sweep={
            "tests.reference.toy_models.CurveProbe": {"error": [0.1, 0.2]},
            GAUSSIAN_DATA: {"errors": [1, -1]},
        }
    )
    info["likelihood"][GAUSSIAN_DATA] = {"function": "lambda b: b", "errors": 1, "data": [0.8]}
    with pytest.raises(cobaya.LoggedError, match="errors"):
        run_cobaya(info)
    assert not read_logged_calls()
