"""The best fit, figures of merit and profile likelihoods, against closed forms and SciPy."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize, minimize_scalar
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    build_decay_info,
    build_measured_info,
    build_slow_info,
    run_cobaya,
)

from cobaya_dali import InputError, forecast, load_result, overlay
from tests.reference.toy_models import MEASURED_DECAY, CurveProbe, compute_decay

LIMIT_DELTA_CHI2 = {"lower68": 1, "upper68": 1, "lower95": 3.84, "upper95": 3.84}


def compute_measured_chi2(a, b):
    return (((compute_decay(a, b) - MEASURED_DECAY) / 0.05) ** 2).sum()


def find_min_measured_chi2():
    return minimize(lambda point: compute_measured_chi2(*point), [1, 1]).fun


def assert_profile(profile, compute_expected, tolerance=0.1, absent_limits=()):
    """Compare `profile` with `compute_expected`, the exact delta chi-square at one value.

    Every limit must exist, except those in `absent_limits`, which must be null.
    """
    values = np.array(profile["values"])
    delta_chi2 = np.array(profile["delta_chi2"])
    expected = np.array([compute_expected(value) for value in values])
    is_compared = expected < 4.5
    assert (np.diff(values) > 0).all()
    assert is_compared.sum() >= 5
    np.testing.assert_allclose(delta_chi2[is_compared], expected[is_compared], atol=tolerance)
    for key, limit_delta_chi2 in LIMIT_DELTA_CHI2.items():
        if key in absent_limits:
            assert profile[key] is None, key
        else:
            assert profile[key] is not None, key
            assert compute_expected(profile[key]) == pytest.approx(limit_delta_chi2, abs=tolerance)


@pytest.mark.parametrize(
    "options",
    [pytest.param({"cheap": True}, marks=SECOND_TIER), {}, {"exact": False, "check": False}],
    ids=str,
)
def test_best_fit_matches_scipy_and_reports_exact_chi2(options):
    def compute_total_chi2(point):
        return compute_measured_chi2(*point) + ((point[1] - 0.85) / 0.05) ** 2

    info = build_measured_info(**options)
    info["params"]["b"]["prior"] = {"dist": "norm", "loc": 0.85, "scale": 0.05}
    best_fit = forecast(info).summary()["best_fit"]
    likelihood_chi2 = best_fit["chi2"]["plain"]
    expected_chi2 = minimize(compute_total_chi2, [1, 0.8]).fun
    assert likelihood_chi2 == pytest.approx(compute_measured_chi2(**best_fit["point"]), rel=1e-9)
    assert likelihood_chi2 + best_fit["prior_chi2"] == pytest.approx(expected_chi2, abs=0.02)
    assert best_fit["derived"]["half_life"] == pytest.approx(np.log(2) / best_fit["point"]["b"])


@pytest.mark.parametrize("check", [pytest.param(True, marks=SECOND_TIER), False])
def test_prior_shifts_mock_best_fit_from_fiducial(check):
    def compute_total_chi2(point):
        residuals = (compute_decay(*point) - compute_decay(1, 0.8)) / 0.05
        return (residuals**2).sum() + ((point[0] - 1.1) / 0.04) ** 2

    info = build_slow_info(check=check)
    assert forecast(info).summary()["best_fit"]["point"] == {"a": 1, "b": 0.8}
    info["params"]["a"]["prior"] = {"dist": "norm", "loc": 1.1, "scale": 0.04}
    expected_chi2 = minimize(compute_total_chi2, [1, 0.8]).fun
    assert forecast(info).summary_view.min_chi2 == pytest.approx(expected_chi2, abs=0.02)


def test_best_fit_is_found_above_dali_parameter_limit():
    fiducial = {f"p{index}": 0 for index in range(70)}

    class IdentityProbe(CurveProbe):
        params = dict.fromkeys(fiducial)

        def get_requirements(self):
            return {}

        def observables(self, **params):
            return np.array([params[name] for name in fiducial])

    info = {
        "likelihood": {"identity": {"external": IdentityProbe, "error": 1, "fiducial": fiducial}},
        "params": {name: {"prior": {"dist": "norm", "loc": 1, "scale": 1}} for name in fiducial},
    }
    result = forecast(info, check=False)
    assert result.tensors.order == 1
    expected_point = dict.fromkeys(fiducial, 0.5)
    assert result.summary()["best_fit"]["point"] == pytest.approx(expected_point, 1e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_best_fit_and_profile_follow_constraint_boundary():
    def compute_constrained_chi2(a):
        bounds = (0, np.sqrt(1.41 - a))
        return minimize_scalar(
            lambda b: compute_measured_chi2(a, b), bounds=bounds, method="bounded"
        ).fun

    info = build_measured_info(cheap=True, profiles=["a"])
    info["params"]["a"]["ref"] = 0.9
    info["params"]["b"]["ref"] = 0.7
    info["prior"] = {"constraint": "lambda a, b: 0 if a + b**2 < 1.41 else -np.inf"}
    result = forecast(info)
    min_chi2 = minimize_scalar(compute_constrained_chi2, bounds=(0.8, 1.3), method="bounded").fun
    assert min_chi2 > find_min_measured_chi2() + 0.3
    assert result.summary_view.min_chi2 == pytest.approx(min_chi2, abs=0.02)
    profile = result.summary()["profiles"]["a"]
    assert_profile(profile, lambda a: compute_constrained_chi2(a) - min_chi2)


def test_sampled_and_derived_profiles_match_scipy_for_slow_theory():
    min_chi2 = find_min_measured_chi2()

    def compute_amplitude_profile(a):
        return minimize_scalar(lambda b: compute_measured_chi2(a, b)).fun - min_chi2

    def compute_half_life_profile(half_life):
        rate = np.log(2) / half_life
        return minimize_scalar(lambda a: compute_measured_chi2(a, rate)).fun - min_chi2

    result = run_cobaya(build_measured_info(profiles=["a", "half_life"], plots=True))
    loaded = load_result("chains/run")
    profiles = loaded.summary()["profiles"]
    assert_profile(profiles["a"], compute_amplitude_profile)
    assert_profile(profiles["half_life"], compute_half_life_profile)
    assert "volume matters" not in repr(result)
    assert len(loaded.plot_profiles().axes) == 2
    assert Path("chains/run.profiles.pdf").exists()
    assert "Delta chi2 &lt; 3.84" in Path("chains/run.report.html").read_text()


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("cheap", [True, False])
def test_profile_reveals_prior_volume_effect(cheap):
    """At f = 0, z is unconstrained, which raises the marginal of f there but not its profile."""
    priors = {"f": [0, 5], "z": [-10, 10]}
    options = {"errors": 1, "priors": priors, "profiles": "f", "cheap": cheap}
    result = forecast(lambda f, z: [f, f * z], {"f": 1.5, "z": 0}, **options)
    profile = result.summary()["profiles"]["f"]
    assert_profile(profile, lambda f: (f - 1.5) ** 2, absent_limits=["lower95"])
    assert profile["upper95"] == pytest.approx(3.46, abs=0.02)
    assert "the prior's volume matters" in repr(result)


@settings(max_examples=2)
@given(st.integers(0, 1000))
def test_linear_model_has_gaussian_profile_and_figure_of_merit(seed):
    design = np.random.default_rng(seed).normal(size=(6, 3)) + 0.5
    priors = {"c": {"dist": "norm", "loc": 0, "scale": 0.5}}
    covariance = np.linalg.inv(design.T @ design + np.diag([0, 0, 4]))
    result = forecast(
        lambda w, wa, c: design @ [w, wa, c], [-1, 0, 0], errors=1, priors=priors, profiles=["wa"]
    )
    assert_profile(result.summary()["profiles"]["wa"], lambda wa: wa**2 / covariance[1, 1], 0.01)
    merits = result.summary()["figure_of_merit"]
    expected = np.linalg.det(covariance[:2, :2]) ** -0.5
    assert merits.keys() == result.marginals.keys()
    assert merits["fisher"] == pytest.approx(expected, rel=1e-5)
    assert [merits["dali"], merits["exact"]] == pytest.approx([expected] * 2, rel=0.03)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_figure_of_merit_with_derived_parameter_appears_in_sweep_and_overlay():
    grid = {GAUSSIAN_DATA: {"errors": [0.01, 0.02]}}
    info = build_decay_info(figure_of_merit=["a", "twice"], sweep=grid)
    info["params"]["twice"] = {"derived": "lambda b: 2 * b"}
    sweep_result = run_cobaya(info)
    merit = forecast(build_decay_info(0.01), check=False).tensors.figure_of_merit("a", "b")
    records = sweep_result.records()
    fisher_merits = [record["fisher_figure_of_merit"] for record in records]
    assert fisher_merits == pytest.approx([merit / 2, merit / 8], 1e-3)
    assert records[0]["exact_figure_of_merit"] == pytest.approx(merit / 2, rel=0.03)
    assert "Figure of merit (a, twice)" in Path("chains/run.table.tex").read_text()
    overlay_merits = overlay(sweep_result.results, figure_of_merit=["a", "b"]).figures_of_merit
    assert list(overlay_merits.values()) == pytest.approx([merit, merit / 4], rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": ["c"]}, "profiles: 'c' is unknown"),
        ({"profiles": ["a"], "check": False}, "need the exact posterior"),
        ({"figure_of_merit": ["a"]}, "must be a pair"),
        ({"figure_of_merit": ["a", "a"]}, "repeated"),
    ],
)
def test_invalid_options_are_rejected_before_any_theory_call(options, message):
    info = build_slow_info()
    info["sampler"][FORECAST_SAMPLER] |= options
    with pytest.raises(InputError, match=message):
        forecast(info)
    assert not Path("calls.log").exists()
