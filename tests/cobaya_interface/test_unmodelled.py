"""Bias from effects that are in the mock and not in the fit."""

import numpy as np
import pytest
from support import (
    GAUSSIAN_DATA,
    MOCK_CMB,
    build_slow_info,
    build_toy_cmb_info,
    read_logged_calls,
    read_summary,
    run_cobaya,
)

from cobaya_dali import InputError, forecast
from tests.reference.quadrature import integrate_moments
from tests.reference.toy_models import compute_decay

X = np.linspace(0, 1, 9)


def build_line_info(function, **settings):
    options = {"function": function, "errors": 0.1, "fiducial": {"a": 1}}
    return {
        "likelihood": {GAUSSIAN_DATA: options},
        "params": {"a": {"prior": [-5, 5]}, "c": 0},
        "sampler": {"cobaya_dali.Forecast": {"plots": False, **settings}},
    }


@pytest.mark.parametrize("check", [True, False])
def test_fisher_bias_is_exact_for_linear_model(check):
    info = build_line_info(lambda a, c: a * X + c, unmodelled={"params": {"c": 0.2}}, check=check)
    result = forecast(info)
    bias = result.summary()["bias"]["a"]
    shift = 0.2 * X.sum() / (X @ X)
    assert bias["fisher"] == pytest.approx(shift)
    assert bias["fisher_sigmas"] == pytest.approx(shift * np.sqrt(X @ X) / 0.1)
    assert result.marginals["fisher"]["a"].mean == pytest.approx(1 + shift)
    assert bias["formula_fails"] is (False if check else None)
    if check:
        assert bias["exact_sigmas"] == pytest.approx(bias["fisher_sigmas"], abs=0.05)


def test_failure_of_fisher_bias_formula_is_reported():
    result = forecast(
        build_line_info(lambda a, c: np.exp(a) * X + c, unmodelled={"params": {"c": 1.5}})
    )
    bias = result.summary()["bias"]["a"]
    linear_shift = 1.5 * X.sum() / (X @ X) / np.e
    assert (bias["fisher"], bias["exact"]) == pytest.approx(
        (linear_shift, np.log1p(linear_shift)), abs=2e-3
    )
    assert bias["formula_fails"]
    assert "the formula fails" in repr(result)


def integrate_decay_moments(data):
    """Return the posterior means and standard deviations of a decay fitted to `data`."""

    def compute_chi2(a, b):
        return (((compute_decay(a[..., None], b[..., None]) - data) / 0.05) ** 2).sum(-1)

    return integrate_moments(compute_chi2, [(0.7, 1.6), (0.3, 1.2)], 300)


@pytest.mark.parametrize(
    ("changes", "data"),
    [
        (
            {"theory": {"tests.reference.toy_models.SlowTheory": {"scale": 1.3}}},
            1.3 * compute_decay(1, 0.8),
        ),
        pytest.param(
            {"params": {"offset": 0.15}},
            compute_decay(1, 0.8) + 0.15,
            marks=[pytest.mark.full, pytest.mark.simulated_clock],
        ),
    ],
)
def test_emulated_theory_gives_biased_posterior(changes, data):
    result = run_cobaya(build_slow_info(unmodelled=changes))
    biased_mean, _ = integrate_decay_moments(data)
    unbiased_mean, std = integrate_decay_moments(compute_decay(1, 0.8))
    actual = [read_summary()["bias"][name]["exact_sigmas"] for name in "ab"]
    np.testing.assert_allclose(actual, (biased_mean - unbiased_mean) / std, atol=0.06, rtol=0.02)
    calls = read_logged_calls()
    # The data-generating model repeats the call at the fiducial.
    assert result.theory_calls == len(calls) == len(set(calls)) + 1


def test_unmodelled_dust_biases_cmb_amplitude():
    channels = {"frequencies_ghz": [150], "ell_ranges": {"ee": [30, 300]}}
    info = build_toy_cmb_info(**channels)
    info["params"] |= {"tilt": 0.0, "phase": 0.1}
    dust_changes = {"likelihood": {MOCK_CMB: {"foregrounds": ["dust"]}}}
    result = forecast(info, unmodelled=dust_changes, check=False)
    spectra = forecast(info, check=False).spectra()
    ell = np.arange(30, 301)
    dust = 0.1 * (ell / 500) ** -0.4 * 2 * np.pi / (ell * (ell + 1))
    weight = (spectra.signal["ee"] / spectra.compute_variance("ee"))[ell]
    expected = weight @ dust / (weight @ spectra.signal["ee"][ell])
    assert result.summary()["bias"]["amplitude"]["fisher"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"c": 1}, "Choose from: params"),
        ({"params": {"a": 2}}, "is fitted"),
        ({"params": {"d": 2}}, "{'d'}"),
        ({"likelihood": {GAUSSIAN_DATA: {"eror": 2}}}, "Did you mean 'errors'"),
        ({"likelihood": {GAUSSIAN_DATA: {"function": "lambda a, c: [a, c]"}}}, "what .* measures"),
    ],
)
def test_invalid_unmodelled_option_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        forecast(build_line_info(lambda a, c: a * X + c, unmodelled=changes))


def test_warning_names_likelihoods_that_are_not_mocks(caplog):
    info = build_line_info(lambda a, c: a * X + c, unmodelled={"params": {"c": 0.5}})
    info["likelihood"]["local"] = "lambda a: -(a - 1) ** 2"
    forecast(info, check=False)
    assert "only mock data, so it does not affect local" in caplog.text


def test_biased_result_reports_true_value_and_unmodelled_effect():
    result = forecast(build_line_info(lambda a, c: a * X + c, unmodelled={"params": {"c": 0.5}}))
    first_line, second_line, _, header, row = repr(result).splitlines()[:5]
    shift = 0.5 * X.sum() / (X @ X)
    assert first_line.startswith("This fit is biased")
    assert "have c = 0.5" in second_line
    assert "True value" in header
    assert row.split()[1:3] == ["1", f"{shift:+.3g}"]
    assert "can be quoted" not in repr(result)
    assert "Quote" not in repr(result)
    (panel,) = result.plot().axes
    assert panel.get_xlim()[0] < 1 < result.marginals["exact"]["a"].lower95
    assert [1, 1] in [list(line.get_xdata()) for line in panel.lines]
