"""The verdict and the exact posterior, on cases with a known answer."""

import numpy as np
import pytest
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    assert_moments,
    build_decay_info,
    read_summary,
    run_cobaya,
)

from cobaya_dali import forecast
from tests.reference.quadrature import integrate_moments
from tests.reference.random_models import build_random_model
from tests.reference.toy_models import compute_decay

ORIGIN = {"a": 0, "b": 0}
PRIORS = {"a": [-6, 6], "b": [-6, 6]}
EMULATED_AND_CHEAP = pytest.mark.parametrize(
    "cheap", [False, pytest.param(True, marks=SECOND_TIER)]
)


@pytest.mark.parametrize("response", [lambda x: x + x**3, pytest.param(np.tanh, marks=SECOND_TIER)])
def test_exact_check_detects_nonlinearity_beyond_second_order(response):
    def predict(a, b):
        return [response(a), a + b]

    unchecked = forecast(predict, ORIGIN, errors=0.6, priors=PRIORS, check=False)
    checked = forecast(predict, ORIGIN, errors=0.6, priors=PRIORS, check=True)
    assert unchecked.verdict.fisher == "valid"
    assert checked.verdict.fisher == "invalid"


def test_prior_bound_is_reported_separately_from_curvature():
    result = forecast(lambda m, n: [m, m + n], {"m": 0.5, "n": 0}, errors=1, priors={"m": [0, 50]})
    verdict = result.verdict
    assert verdict.fisher == "invalid"
    assert verdict.dali_trusted
    assert any("m >= 0" in reason and "not curvature" in reason for reason in verdict.reasons)


@pytest.mark.parametrize(
    ("exact", "expected_grade"),
    [(True, "valid"), pytest.param(False, "invalid", marks=SECOND_TIER)],
)
def test_verdict_names_noisy_user_step(exact, expected_grade):
    def predict_with_noise(a, b):
        return compute_decay(a, b) + 1e-6 * np.sin(1e12 * compute_decay(a, b))

    steps = {"a": 0.01, "b": 1e-5}
    result = forecast(predict_with_noise, {"a": 1, "b": 0.8}, errors=0.02, steps=steps, exact=exact)
    verdict = result.verdict
    assert verdict.fisher == expected_grade
    assert not verdict.dali_trusted
    names = [reason.split()[3] for reason in verdict.reasons if reason.startswith("The step for")]
    assert names == ["b"]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(1000, 1008))
def test_random_model_has_exact_posterior_and_consistent_verdict(seed):
    model = build_random_model(seed, n=2 + seed % 2, strength=0.3 if seed % 3 else 0.02)

    def compute_grid_chi2(*grid):
        points = np.stack(grid, -1).reshape(-1, len(grid))
        return model.compute_chi2(points).reshape(grid[0].shape)

    node_count = {2: 1200, 3: 160}[len(model.names)]
    expected = integrate_moments(compute_grid_chi2, model.bounds.T, node_count)
    result = model.run_forecast(exact=True)
    assert result.summary()["exact"]["converged"]
    assert_moments(result, "exact", expected, 0.04, 0.03)
    fisher_std = np.sqrt(np.diag(model.covariance))
    mean_shift = np.abs(expected[0] / fisher_std).max()
    width_change = np.abs(expected[1] / fisher_std - 1).max()
    severity = max(mean_shift / 0.3, width_change / 0.25)
    assert model.run_forecast().verdict.fisher != ("valid" if severity > 0.7 else "invalid")


@pytest.mark.full
@pytest.mark.simulated_clock
def test_exhausted_call_budget_is_reported_and_rerun_resumes():
    first_result = run_cobaya(build_decay_info(0.4, exact=True, max_calls=20))
    assert first_result.theory_calls <= 20
    assert not read_summary()["exact"]["converged"]
    assert "exact" not in read_summary()["marginals"]
    assert "mcmc" in first_result.verdict.reasons[-1]
    assert "new output prefix" in first_result.verdict.reasons[-1]
    second_result = run_cobaya(build_decay_info(0.4, exact=True, max_calls=300), resume=True)
    assert read_summary()["exact"]["converged"]
    # The one extra call is at the cache's verification point.
    total_calls = first_result.theory_calls + second_result.theory_calls
    assert total_calls == read_summary()["exact"]["calls"] + 1


@EMULATED_AND_CHEAP
def test_exact_posterior_includes_modes_absent_from_expansion(cheap):
    def predict(a):
        return [np.sin(a), np.cos(a)]

    priors = {"a": [-2, 8]}
    result = forecast(predict, {"a": 0}, errors=0.05, priors=priors, exact=True, cheap=cheap)
    assert_moments(result, "exact", (np.pi, np.pi), 0.04, 0.03)


@EMULATED_AND_CHEAP
def test_likelihood_is_zero_where_theory_fails(cheap):
    def predict(a, b):
        return np.where(a + b < 0.9, [a + 0.1 * b * b, b], np.nan)

    def compute_chi2(a, b):
        chi2 = (predict(a, b) ** 2).sum(axis=0)
        return np.where(np.isnan(chi2), np.inf, chi2)

    result = forecast(predict, ORIGIN, errors=1, priors=PRIORS, exact=True, cheap=cheap)
    assert result.summary()["exact"]["failed_share"] > 0.05
    expected = integrate_moments(compute_chi2, PRIORS.values(), 500)
    assert_moments(result, "exact", expected, 0.05, 0.04)


def test_logp_only_likelihood_and_joint_prior_enter_by_gradient_and_hessian():
    info = {
        "likelihood": {
            GAUSSIAN_DATA: {"function": lambda a, b: [a, b], "errors": 1, "fiducial": dict(ORIGIN)},
            "skewed": lambda a: a * 2 - np.exp(a),
        },
        "prior": {"link": "lambda a, b: -((a - b) ** 2) / 2 if b < 1 else -np.inf"},
        "params": {"a": {"prior": [-6, 6]}, "b": {"prior": [-6, 6]}},
        "sampler": {FORECAST_SAMPLER: {"exact": True, "plots": False}},
        "output": "chains/run",
    }
    result = run_cobaya(info)
    np.testing.assert_allclose(result.tensors.F, [[2, 0], [0, 1]], atol=1e-3)
    np.testing.assert_allclose(result.tensors.gradient, [-1, 0], atol=1e-6)
    assert_moments(result, "fisher", ([0.4, 0.2], np.sqrt([0.4, 0.6])), 1e-3, 1e-3)
    assert any(reason.startswith("skewed: taken as Gaussian") for reason in result.verdict.reasons)
    expected = integrate_moments(
        lambda a, b: a * a + b * b + (a - b) ** 2 - 4 * a + 2 * np.exp(a), [(-6, 6), (-6, 1)], 400
    )
    assert_moments(result, "exact", expected, 0.04, 0.03)


def test_logp_only_likelihood_alone_has_correct_moments():
    info = {
        "likelihood": {"counts": lambda rate, x: 30 * np.log(rate) - rate - (x - rate) ** 2 / 2},
        "params": {"rate": {"prior": [1, 200]}, "x": {"prior": [0, 200]}},
    }
    result = forecast(info, exact=True)
    assert_moments(result, "fisher", ([30, 30], np.sqrt([30, 31])), 0.01, 0.01)
    assert_moments(result, "exact", ([31, 31], np.sqrt([31, 32])), 0.04, 0.03)


def test_logarithmic_singularity_at_bound_is_not_treated_as_noise():
    info = {
        "likelihood": {"gamma": lambda a, b: 3 * np.log(a) - a - (b - a) ** 2 / 2},
        "params": {"a": {"prior": [0, 30]}, "b": {"prior": [-10, 30]}},
    }
    assert_moments(forecast(info, exact=True), "exact", ([4, 4], np.sqrt([4, 5])), 0.04, 0.03)
