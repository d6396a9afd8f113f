"""Parameter-dependent covariances and Poisson counts, against closed forms and quadrature."""

from pathlib import Path

import numpy as np
import pytest
from cobaya import get_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import GAUSSIAN_DATA, assert_moments

from cobaya_dali import InputError, Poisson, Probe, forecast
from tests.reference.quadrature import integrate_moments

X = np.linspace(0, 1, 12)
FIDUCIAL = {"a": 1, "s": 1}
PRIORS = {"a": [-2, 4], "s": [0.2, 4]}
MEASURED_DATA = X + np.random.default_rng(3).normal(size=12)


def compute_mean(a):
    return a * X + 0.1 * a**2


def compute_covariance(s):
    return s**2 * np.exp(-np.abs(np.subtract.outer(X, X)) / 0.1) + 0.1 * np.eye(12)


def integrate_over_priors(compute_chi2):
    return integrate_moments(np.vectorize(compute_chi2), list(PRIORS.values()), 90)


def compute_expected_chi2(a, s):
    """Return the expectation of chi-square over data at the fiducial, minus its minimum."""
    residual = compute_mean(a) - compute_mean(1)
    covariance = compute_covariance(s)
    ratio = np.linalg.solve(covariance, compute_covariance(1))
    mean_term = residual @ np.linalg.solve(covariance, residual)
    return mean_term + np.trace(ratio) - 12 - np.linalg.slogdet(ratio)[1]


def test_tensors_include_covariance_trace_terms():
    tensors = forecast(
        compute_mean, FIDUCIAL, covariance=compute_covariance, priors=PRIORS, check=False
    ).tensors
    precision = np.linalg.inv(compute_covariance(1))
    correlated_part = compute_covariance(1) - 0.1 * np.eye(12)
    trace = np.trace(precision @ correlated_part @ precision @ correlated_part) / 2
    first_derivative = X + 0.2
    second_derivative = np.full(12, 0.2)
    expected_f = np.diag([first_derivative @ precision @ first_derivative, 4 * trace])
    expected_g = [second_derivative @ precision @ first_derivative, 4 * trace]
    np.testing.assert_allclose(tensors.F, expected_f, atol=1e-5)
    np.testing.assert_allclose(tensors.G[[0, 1], [0, 1], [0, 1]], expected_g, rtol=1e-3)
    assert tensors.H[1, 1, 1, 1] == pytest.approx(4 * trace, rel=1e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_mock_posterior_with_varying_covariance_matches_quadrature():
    result = forecast(compute_mean, FIDUCIAL, covariance=compute_covariance, priors=PRIORS)
    assert_moments(result, "exact", integrate_over_priors(compute_expected_chi2), 0.03, 0.03)


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("cheap", [True, False])
def test_posterior_of_measured_data_includes_log_determinant(cheap):
    def compute_chi2(a, s):
        distribution = stats.multivariate_normal(compute_mean(a), compute_covariance(s))
        return -2 * distribution.logpdf(MEASURED_DATA)

    result = forecast(
        compute_mean, covariance=compute_covariance, data=MEASURED_DATA, priors=PRIORS, cheap=cheap
    )
    assert_moments(result, "exact", integrate_over_priors(compute_chi2), 0.04, 0.04)
    best_a, best_s = result.tensors.fiducial
    derivative = X + 0.2 * best_a
    expected = derivative @ np.linalg.solve(compute_covariance(best_s), derivative)
    assert result.tensors.F[0, 0] == pytest.approx(expected, rel=0.01)


@given(st.floats(-1, 3), st.floats(0.3, 3))
def test_mock_logp_is_expectation_over_data(a, s):
    options = {"function": compute_mean, "covariance": compute_covariance, "fiducial": FIDUCIAL}
    params = {name: {"prior": bounds} for name, bounds in PRIORS.items()}
    model = get_model({"likelihood": {GAUSSIAN_DATA: options}, "params": params})
    assert -2 * model.loglike([a, s])[0] == pytest.approx(compute_expected_chi2(a, s), abs=1e-8)


@pytest.mark.parametrize("errors", ["lambda s: s", "scatter.get_std", "lambda s: s * np.ones(50)"])
def test_relative_error_of_scatter_is_inverse_sqrt_2n(errors):
    Path("scatter.py").write_text("def get_std(s):\n    return s\n")
    options = {"function": "lambda: np.zeros(50)", "errors": errors, "fiducial": {"s": 2}}
    info = {"likelihood": {GAUSSIAN_DATA: options}, "params": {"s": {"prior": [0.5, 5]}}}
    assert forecast(info, check=False).marginals["fisher"]["s"].std == pytest.approx(0.2, rel=1e-5)


@pytest.mark.parametrize(
    ("covariance", "message"),
    [(lambda s: s * np.eye(3), "shape"), (lambda s: -s * np.eye(12), "covariance")],
)
def test_invalid_covariance_raises_input_error(covariance, message):
    with pytest.raises(InputError, match=message):
        forecast(compute_mean, FIDUCIAL, covariance=covariance, priors=PRIORS)


class CountsProbe(Probe):
    params = {"rate": None}
    counts = None

    def observables(self, rate):
        return rate * np.array([2.0, 1.0, 0.5, 0.0])

    def measurement(self, mock):
        return Poisson(self.counts if mock is None else mock)


@pytest.mark.parametrize("options", [{"counts": [5, 2, 0, 0]}, {"fiducial": {"rate": 2}}])
def test_poisson_counts_give_gamma_posterior(options):
    info = {
        "likelihood": {"counts": {"external": CountsProbe, **options}},
        "params": {"rate": {"prior": [0, 20], "ref": 3}},
    }
    result = forecast(info)
    expected = stats.gamma(8, scale=1 / 3.5)
    assert result.marginals["fisher"]["rate"].std == pytest.approx(np.sqrt(2 / 3.5), rel=1e-3)
    assert_moments(result, "exact", ([expected.mean()], [expected.std()]), 0.02, 0.02)
