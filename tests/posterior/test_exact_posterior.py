"""The default exact posterior: non-Gaussian shapes, the evidence and the output files."""

from pathlib import Path

import cobaya
import getdist
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from simulated_clock import advance_clock
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    assert_moments,
    build_decay_info,
    read_summary,
    run_cobaya,
)

from cobaya_dali import DegeneracyError, forecast, sweep
from tests.reference.physical_models import build_physical_model
from tests.reference.quadrature import integrate_moments
from tests.reference.reference_posteriors import load_reference_posteriors
from tests.reference.toy_models import compute_decay

# The cheap models here are sampled directly by default, and through surrogate models otherwise.
DIRECT_AND_EMULATED = pytest.mark.parametrize(
    "cheap", [pytest.param(None, marks=SECOND_TIER), False]
)
X = np.linspace(-6, 6, 25)


def predict_funnel(s, u):
    return np.stack([s, s * u], -1)


def predict_distant_mode(x, y):
    return np.stack([6 * np.sin(x / 6), 5 * (y - x)], -1)


def predict_bump(a, at):
    return np.asarray(a)[..., None] * np.exp(-((X - np.asarray(at)[..., None] / 3) ** 2))


def predict_sinusoid(a, phase):
    return np.asarray(a)[..., None] * np.sin(X + np.asarray(phase)[..., None])


# The model, its fiducial point, the prior bounds and the error of each observable.
NON_GAUSSIAN_MODELS = {
    "funnel": (predict_funnel, {"s": 3, "u": 0}, [[0, 8], [-12, 12]], 1),
    "distant mode": (predict_distant_mode, {"x": 0, "y": 0}, [[-9, 18], [-20, 30]], 1),
    "plateau": (predict_bump, {"a": 1, "at": 0}, [[0, 4], [-18, 18]], 0.4),
    "periodic": (predict_sinusoid, {"a": 1, "phase": 0.2}, [[0, 3], [0, 2 * np.pi]], 0.7),
}


@pytest.mark.full
@pytest.mark.parametrize("cheap", [None, False])
@pytest.mark.parametrize("model_name", NON_GAUSSIAN_MODELS)
def test_non_gaussian_moments_and_evidence_match_quadrature(model_name, cheap):
    predict, fiducial, bounds, error = NON_GAUSSIAN_MODELS[model_name]
    data = predict(*np.array(list(fiducial.values()), dtype=float))

    def compute_chi2(*grid):
        return (((predict(*grid) - data) / error) ** 2).sum(-1)

    priors = dict(zip(fiducial, bounds))
    result = forecast(predict, dict(fiducial), errors=error, priors=priors, cheap=cheap)
    assert_moments(result, "exact", integrate_moments(compute_chi2, bounds, 600), 0.05, 0.05)
    axes = [lower + (upper - lower) * (np.arange(600) + 0.5) / 600 for lower, upper in bounds]
    expected_log_evidence = np.log(np.exp(-compute_chi2(*np.meshgrid(*axes)) / 2).mean())
    exact = result.summary()["exact"]
    assert exact["log_evidence"] == pytest.approx(expected_log_evidence, abs=0.05)
    assert exact["log_evidence_error"] < 0.1
    assert exact["searched"].keys() == set(fiducial)


@pytest.mark.full
@pytest.mark.parametrize("cheap", [None, False])
@pytest.mark.parametrize("model_index", [0, 4, 6, 29])
def test_physical_models_match_reference_posteriors(model_index, cheap):
    expected = load_reference_posteriors()[model_index]
    result = build_physical_model(model_index).run_forecast(cheap=cheap)
    assert_moments(result, "exact", (expected["mean"], expected["std"]), 0.06, 0.06)


@pytest.mark.full
@pytest.mark.simulated_clock
@given(st.floats(-2, 2), st.floats(0.1, 3), st.floats(0.1, 3))
def test_evidence_under_gaussian_prior_matches_closed_form(datum, error, prior_std):
    priors = {"x": {"dist": "norm", "loc": 0, "scale": prior_std}}
    exact = forecast(lambda x: x, data=[datum], errors=error, priors=priors).summary()["exact"]
    expected = norm.logpdf(datum, 0, np.hypot(error, prior_std)) - norm.logpdf(0, 0, error)
    assert exact["log_evidence"] == pytest.approx(expected, abs=0.01)


def test_evidence_normalizes_joint_priors():
    info = {
        "likelihood": {"unit": "lambda a, b: -((a + 3) ** 2 + b**2) * 8"},
        "params": {name: {"prior": [-5, 5]} for name in "ab"},
        "prior": {"half": "lambda a, b: 7.0 if a < b else -np.inf"},
    }
    log_evidence = forecast(info).summary()["exact"]["log_evidence"]
    assert log_evidence == pytest.approx(np.log(np.pi / 8 / 50), abs=0.03)


def summarize_decay_posterior(predict):
    """Return the summary's `exact` entry for a decay curve with improper priors."""
    return forecast(predict, {"a": 1, "b": 0.8}, errors=0.05).summary()["exact"]


def test_fast_theory_is_sampled_directly_and_improper_prior_has_no_evidence():
    exact = summarize_decay_posterior(compute_decay)
    assert exact["method"] == "direct"
    assert exact["converged"]
    assert exact["log_evidence"] is None
    assert exact["log_evidence_error"] is None


def test_slow_theory_is_sampled_through_surrogate():
    def compute_decay_slowly(a, b):
        advance_clock(0.003)
        return compute_decay(a, b)

    exact = summarize_decay_posterior(compute_decay_slowly)
    assert exact["method"] == "surrogate"
    assert exact["calls"] < 160


@pytest.mark.parametrize("exact", [None, pytest.param(False, marks=SECOND_TIER)])
def test_main_chain_excludes_spurious_dali_mode(exact):
    info = build_decay_info(exact=exact)
    info["likelihood"][GAUSSIAN_DATA] = {
        "function": lambda a, b: [100 / a, b],
        "errors": 0.01,
        "data": [1, 1],
    }
    info["params"]["a"] = {"prior": [10, 1000], "ref": 99}
    products = cobaya.run(info)[1].products()
    main_chain = getdist.loadMCSamples("chains/run", no_cache=True)
    dali_chain = getdist.loadMCSamples("chains/run.dali", no_cache=True)
    assert main_chain.mean("a") == pytest.approx(100, abs=0.1)
    assert products["sample"].mean("a") == pytest.approx(100, abs=0.1)
    assert np.loadtxt("chains/run.covmat")[0, 0] == pytest.approx(1, rel=0.05)
    assert dali_chain.mean("a") > 130
    assert not products["result"].verdict.dali_trusted


@pytest.mark.full
@pytest.mark.simulated_clock
def test_unconverged_chain_is_written_under_separate_prefix():
    run_cobaya(build_decay_info(0.4, max_calls=20))
    assert not Path("chains/run.1.txt").exists()
    assert "exact" not in read_summary()["marginals"]
    assert getdist.loadMCSamples("chains/run.unconverged", no_cache=True).mean("a") > 0.5
    run_cobaya(build_decay_info(0.4), resume=True)
    assert Path("chains/run.1.txt").exists()
    assert not list(Path("chains").glob("*unconverged*"))


@pytest.mark.full
@pytest.mark.parametrize("cheap", [None, False])
def test_exact_degeneracy_is_reported_under_proper_prior_and_raises_otherwise(cheap):
    def compute_moduli(h, magnitude, slope):
        return magnitude - 5 * np.log10(h) + slope * X

    fiducial = {"h": 0.7, "magnitude": 0, "slope": 1}
    priors = {"h": [0.5, 1], "magnitude": [-3, 3], "slope": [0, 2]}
    result = forecast(compute_moduli, fiducial, errors=0.1, priors=priors, cheap=cheap)
    assert result.verdict.fisher == "invalid"
    assert result.verdict.reasons[0].startswith("Fisher cannot constrain h, magnitude:")
    fisher = result.summary()["marginals"]["fisher"]
    assert fisher["h"]["std"] is None
    assert fisher["slope"]["std"] == pytest.approx(0.1 / np.linalg.norm(X))
    h = result.marginals["exact"]["h"]
    assert (h.mean, h.std) == pytest.approx((0.75, 0.5 / 12**0.5), rel=0.02)
    result.save("out")
    assert "no limit" in Path("out.table.tex").read_text()
    with pytest.raises(DegeneracyError):
        forecast(compute_moduli, fiducial, errors=0.1)


@DIRECT_AND_EMULATED
def test_spectral_index_is_unconstrained_by_fisher_at_zero_amplitude(cheap):
    def compute_power_law(amplitude, index):
        spectrum = np.array([0.5, 1, 3]) ** np.asarray(index)[..., None]
        return np.asarray(amplitude)[..., None] * spectrum

    def compute_chi2(amplitude, index):
        return (compute_power_law(amplitude, index) ** 2).sum(-1)

    fiducial = {"amplitude": 0, "index": 0}
    priors = {"amplitude": [0, 10], "index": [-2, 2]}
    result = forecast(compute_power_law, fiducial, errors=1, priors=priors, cheap=cheap)
    assert result.verdict.reasons[0].startswith("Fisher cannot constrain index:")
    expected = integrate_moments(compute_chi2, priors.values(), 600)
    assert_moments(result, "exact", expected, 0.04, 0.03)


def test_verdict_assesses_each_derived_parameter():
    info = build_decay_info(0.01)
    info["params"] |= {
        "linear": {"derived": "lambda a: 2 * a"},
        "nonlinear": {"derived": "lambda b: (b - 0.79) ** 2"},
    }
    verdict = forecast(info).verdict
    assert verdict.fisher == "invalid"
    assert "derived nonlinear is invalid" in verdict.reasons[0]
    assert any("derived linear can be quoted" in reason for reason in verdict.reasons)
    info["params"]["nonlinear"] = {"derived": "lambda b: np.log(b - 0.79)"}
    assert "derived nonlinear is undefined" in forecast(info).verdict.reasons[0]


@pytest.mark.parametrize(("cubic_coefficient", "is_trusted"), [(0.005, True), (0.08, False)])
def test_dali_is_trusted_only_if_width_is_within_ten_percent(cubic_coefficient, is_trusted):
    def predict_cubic(a):
        return a + cubic_coefficient * a**3

    exact_std = integrate_moments(lambda a: predict_cubic(a) ** 2, [(-8, 8)], 2000)[1][0]
    assert (exact_std > 1 / 1.1) == is_trusted
    assert forecast(predict_cubic, {"a": 0}, errors=1).verdict.dali_trusted == is_trusted
    assert not forecast(predict_cubic, {"a": 0}, errors=1, check=False).verdict.dali_trusted


@DIRECT_AND_EMULATED
@pytest.mark.parametrize(("max_a", "is_reported"), [(1.5, True), (3.2, False)])
def test_verdict_headline_reports_failures_that_truncate_mass(max_a, is_reported, cheap):
    def predict_or_fail(a, b):
        if a > max_a:
            raise ValueError("no convergence in the ODE")
        return [a, a + b]

    priors = dict.fromkeys("ab", (-9, 9))
    result = forecast(predict_or_fail, {"a": 0, "b": 0}, errors=1, priors=priors, cheap=cheap)
    headline = str(result.verdict).splitlines()[0]
    assert ("no convergence in the ODE" in headline) == is_reported
    failed_fraction = result.summary()["exact"]["failed_share"]
    assert failed_fraction == pytest.approx(norm.sf(max_a), rel=0.4, abs=0.003)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_sweep_row_with_invalid_fisher_has_exact_moments():
    def compute_chi2(a, b):
        residuals = compute_decay(a[..., None], b[..., None]) - compute_decay(1, 0.8)
        return ((residuals / 0.4) ** 2).sum(-1)

    info = build_decay_info()
    del info["sampler"][FORECAST_SAMPLER]["plots"]
    row = sweep(info, {GAUSSIAN_DATA: {"errors": [0.02, 0.4]}}).records()[1]
    expected_mean, expected_std = integrate_moments(compute_chi2, [(0, 3), (0, 4)], 400)
    assert row["verdict"] == "invalid"
    assert row["converged"]
    assert row["exact_mean_b"] == pytest.approx(expected_mean[1], rel=0.02)
    assert row["exact_sigma_b"] == pytest.approx(expected_std[1], rel=0.02)
