"""The curvature tests against brute force, and DALI's marginals against quadrature."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import SECOND_TIER, assert_moments, get_moments

from cobaya_dali import compare, forecast
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.sampling.sampler import sample_posterior
from tests.reference.quadrature import integrate_moments
from tests.reference.random_models import wrap_with_named_arguments
from tests.reference.toy_models import compute_decay


def find_onset_by_brute_force(first_derivatives, second_derivatives):
    """Apply Eq. 11 of Ryan et al. (2022) on Cartesian grids.

    The whitened derivatives have shapes (2, m) and (2, 2, m).
    """
    factor = np.linalg.cholesky(np.linalg.inv(first_derivatives @ first_derivatives.T))
    first_derivatives = factor.T @ first_derivatives
    second_derivatives = np.einsum("ac,bd,abi->cdi", factor, factor, second_derivatives)
    center = np.zeros(2)
    onset = np.inf
    for half_width in (12, 1, 0.1):
        axis = np.linspace(-half_width, half_width, 161)
        offsets = center + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
        jacobians = first_derivatives + np.einsum("abi,kb->kai", second_derivatives, offsets)
        residuals = np.einsum("kai,ka->ki", first_derivatives + jacobians, offsets) / 2
        f_x, f_y = np.einsum("kai,ki->ak", jacobians, residuals)
        hessian = np.einsum("kai,kbi->abk", jacobians, jacobians)
        hessian += np.einsum("abi,ki->abk", second_derivatives, residuals)
        curvature = hessian[0, 0] * f_y**2 + hessian[1, 1] * f_x**2 - 2 * f_x * f_y * hessian[0, 1]
        delta_chi2 = np.where(curvature < 0, (residuals**2).sum(axis=1), np.inf)
        center = offsets[delta_chi2.argmin()]
        onset = min(onset, delta_chi2.min())
    return onset


def assert_onsets_match_brute_force(seed):
    """Check each slice of a random exponential model, whose derivatives are analytic."""
    rng = np.random.default_rng(seed)
    names = ["a", "b", "c"]
    rates = rng.normal(size=(6, 3))
    error = rng.uniform(0.15, 0.5)
    function = wrap_with_named_arguments(lambda x: np.exp(rates @ x), names)
    result = forecast(function, dict.fromkeys(names, 0), errors=error, check=False)
    slices = result.summary()["slices"]
    assert len(slices) == 3
    for entry in slices:
        slopes = rates.T[[names.index(name) for name in entry["parameters"]]]
        expected = find_onset_by_brute_force(slopes / error, slopes[:, None] * slopes / error)
        actual = entry["concave_from"] or 30
        assert min(actual, 30) == pytest.approx(min(expected, 30), rel=0.03, abs=0.02)


def test_concavity_onsets_match_brute_force():
    assert_onsets_match_brute_force(seed=0)


@pytest.mark.full
@pytest.mark.simulated_clock
@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_concavity_onsets_match_brute_force_for_random_models(seed):
    assert_onsets_match_brute_force(seed)


def test_linear_model_has_no_concavity():
    names = list("abcd")
    matrix = np.random.default_rng(0).normal(size=(9, 4))
    function = wrap_with_named_arguments(lambda x: matrix @ x, names)
    result = forecast(function, dict.fromkeys(names, 3), errors=0.1)
    summary = result.summary()
    assert [entry["concave_from"] for entry in summary["slices"]] == [None] * 6
    assert summary["concavity"]["share"] == 0
    assert result.verdict.fisher == "valid"


def test_single_parameter_onset_is_at_inflection_point():
    # chi2 = (a^2 - 1)^2 / 4 has its inflection at a^2 = 1/3.
    summary = forecast(lambda a: a * a, {"a": 1}, errors=2).summary()
    assert summary["slices"] == []
    assert summary["concave_from"] == pytest.approx(1 / 9, rel=1e-4)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_concavity_is_detected_along_direction_outside_every_slice():
    def predict(a, b, c):
        mean = (a + b + c) / 3
        return [mean, 8 * (a - b) + 0.5 * mean**2, 8 * (a + b - 2 * c)]

    summary = forecast(predict, dict.fromkeys("abc", 0), errors=1).summary()
    assert summary["concave_from"] is None or summary["concave_from"] > 6.18
    assert summary["concavity"]["share"] > 0.05
    assert min(summary["concavity"]["direction"].values()) > 0.7


@pytest.mark.full
@pytest.mark.simulated_clock
def test_dali_marginals_match_quadrature_and_are_reproducible():
    priors = {"a": [0, 3], "b": [0, 4]}
    tensors = forecast(compute_decay, {"a": 1, "b": 0.8}, errors=0.3, priors=priors).tensors
    results = [compare(tensors, priors=priors, seed=seed) for seed in (1, 1, 2, 3)]

    def compute_chi2(a, b):
        return tensors.chi2(np.column_stack([a.ravel(), b.ravel()])).reshape(a.shape)

    expected = integrate_moments(compute_chi2, priors.values(), 400)
    assert results[0].marginals == results[1].marginals != results[2].marginals
    variances = np.array([get_moments(result, "dali")[1] ** 2 for result in results])
    assert (np.ptp(variances, axis=0) < 0.02 * variances.mean(axis=0)).all()
    assert_moments(results[0], "dali", expected, 0.01, 0.01)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_thin_curved_degeneracy_is_sampled_to_stated_error():
    def compute_chi2(points):
        residuals = points[:, 1:] - points[:, :1] ** 2
        return points[:, 0] ** 2 + 100 * (residuals**2).sum(axis=1)

    mode = GaussianApproximation(np.zeros(5), np.diag([1] + [0.01] * 4))
    samples = sample_posterior(compute_chi2, [mode], np.random.default_rng(0))
    std = np.sqrt([1] + [2.01] * 4)
    assert samples.effective_size > 5e4
    tolerance = 4 * samples.mean_error
    np.testing.assert_allclose(samples.mean / std, [0, 1, 1, 1, 1] / std, atol=tolerance)
    np.testing.assert_allclose(samples.std, std, rtol=0.02)


def test_separate_modes_have_correct_relative_weights():
    # The modes are at +-1, and the prior is lower by a factor of e^2 at -1.
    priors = {"a": {"dist": "norm", "loc": 1, "scale": 1}}
    result = forecast(lambda a: a * a, {"a": 1}, errors=0.02, priors=priors)
    assert result.marginals["dali"]["a"].mean == pytest.approx(np.tanh(1), abs=0.01)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("halfnorm", {"scale": 2}), pytest.param("loguniform", {"a": 0.1, "b": 9}, marks=SECOND_TIER)],
)
def test_non_gaussian_prior_is_sampled_exactly(name, arguments):
    density = getattr(stats, name)(**arguments)
    priors = {"x": {"dist": name, **arguments}}
    result = forecast(lambda x: [x], {"x": 1.5}, errors=1, priors=priors)
    expected = integrate_moments(lambda x: (x - 1.5) ** 2 - 2 * density.logpdf(x), [(0, 9)], 9000)
    assert_moments(result, "dali", expected, 0.01, 0.01)
