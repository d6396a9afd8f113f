"""Compression of long vectors of observables, against the uncompressed equivalent."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SECOND_TIER, assert_moments

from cobaya_dali import Gaussian, forecast
from cobaya_dali.problem.compression import MIN_OBSERVABLES_TO_COMPRESS, CompressedGaussian
from tests.reference.quadrature import integrate_moments


@given(st.integers(0, 99), st.integers(1, 30))
def test_compression_preserves_inner_products_of_residuals(seed, rank):
    rng = np.random.default_rng(seed)
    uncompressed = Gaussian(rng.normal(size=200), errors=rng.uniform(0.1, 3, 200))
    observables = uncompressed.data + rng.normal(size=(20, rank)) @ rng.normal(size=(rank, 200))
    compressed = CompressedGaussian(uncompressed)
    coordinates = np.array([compressed.compress_observables(row) for row in observables])
    actual = compressed.compute_inner_products(coordinates - compressed.data)
    expected = uncompressed.compute_inner_products(observables - uncompressed.data)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("cache", [pytest.param(False, marks=SECOND_TIER), "cache"])
def test_compressed_forecast_matches_posterior_and_bias_of_short_vector(cache):
    times = np.linspace(0, 2, 10)
    copy_count = MIN_OBSERVABLES_TO_COMPRESS // 10 + 1

    def predict_short(a, b):
        return a * np.exp(-b * times)

    def predict_long(a, b):
        return np.tile(predict_short(a, b), copy_count)

    def compute_chi2(a, b):
        residuals = predict_short(a[..., None], b[..., None]) - predict_short(1, 0.8)
        return ((residuals / 0.15) ** 2).sum(-1)

    options = {
        "errors": 0.15 * copy_count**0.5,
        "priors": {"a": [0, 3], "b": [0, 4]},
        "cache": cache,
        "cheap": False,
    }
    result = forecast(predict_long, [1, 0.8], **options)
    assert isinstance(result.expansion.terms[0].measurement, CompressedGaussian)
    expected = integrate_moments(compute_chi2, [(0, 3), (0, 4)], 400)
    assert_moments(result, "exact", expected, 0.03, 0.03)
    assert result.bias(0.1 * predict_long(1, 0.8)) == pytest.approx({"a": 0.1, "b": 0}, abs=1e-6)
    rerun = forecast(predict_long, [1, 0.8], **options)
    assert rerun.marginals == result.marginals
    assert rerun.theory_calls == (0 if cache else result.theory_calls)
