"""The objective: which priors enter it, and its invariance under units and prior notation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import GAUSSIAN_DATA, SECOND_TIER

from cobaya_dali import forecast, sweep
from cobaya_dali.problem.problem import PriorTerm
from cobaya_dali.statistics.prior_peak import build_measurement_chi2

X = np.linspace(0, 1, 20)
DATA = 1 + 0.12 * X + np.random.default_rng(1).normal(0, 0.1, X.size)
UNITS = st.integers(-12, 12).map(lambda power: 10.0**power)


def build_distribution_chi2(distribution, start):
    term = PriorTerm.from_distribution("x", distribution, None)
    with np.errstate(all="ignore"):
        return build_measurement_chi2(term.compute_chi2, np.array([start]))


def build_function_chi2(function, start):
    def compute_chi2(points):
        return np.nan_to_num([function(*point) for point in points], nan=np.inf, posinf=np.inf)

    with np.errstate(all="ignore"):
        return build_measurement_chi2(compute_chi2, np.array(start, dtype=float))


@pytest.mark.parametrize(
    ("name", "shapes", "expected"),
    [
        ("truncnorm", (-2, 5), lambda x: x**2),
        ("truncnorm", (1, 5), lambda x: x**2),
        ("halfnorm", (), lambda x: x**2),
        ("halfcauchy", (), lambda x: 2 * np.log1p(x**2)),
        ("laplace", (), lambda x: 2 * np.abs(x)),
        ("gamma", (3,), lambda x: 2 * (x - 2) - 4 * np.log(x / 2)),
    ],
)
@settings(max_examples=4)
@given(UNITS, st.floats(0.01, 0.99))
def test_prior_chi2_is_zero_at_mode_in_any_unit(name, shapes, expected, unit, quantile):
    distribution = getattr(stats, name)(*shapes, scale=unit)
    chi2 = build_distribution_chi2(distribution, distribution.ppf(quantile))
    values = np.array([1.1, 2.0, 3.5])
    np.testing.assert_allclose(chi2(unit * values[:, None]), expected(values), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("loguniform", (1e-4, 10)),
        ("loguniform", (1, 1.01)),
        ("expon", ()),
        ("powerlaw", (3,)),
        ("beta", (0.5, 0.5)),
        ("uniform", ()),
    ],
)
@settings(max_examples=4)
@given(UNITS, st.floats(0.01, 0.99))
def test_distribution_without_mode_only_bounds_range(name, shapes, unit, quantile):
    distribution = getattr(stats, name)(*shapes, scale=unit)
    assert build_distribution_chi2(distribution, distribution.ppf(quantile)) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: 2 * np.log(a),
        lambda a, b: -4 * np.log(a) + b,
        lambda a, b: 0 if a + b < 3 else np.inf,
        lambda a, b: 0 if a < 2 else 5,
    ],
    ids=["jeffreys", "volume", "cut", "step"],
)
def test_prior_entry_without_mode_only_bounds_range(function):
    assert build_function_chi2(function, [0.7, 1.3]) is None


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b: (a + 2 * b - 1) ** 2 - 40, lambda a, b: (a + 2 * b - 1) ** 2),
        (lambda a, b: (a * b - 2) ** 2 + 7, lambda a, b: (a * b - 2) ** 2),
        (lambda a, b: (a + 1) ** 2 + 3 if a > 0 else np.inf, lambda a, b: (a + 1) ** 2),
        (lambda a, b: (a - 2) ** 2 + 2 * np.log(b), lambda a, b: (a - 2) ** 2),
        (lambda a, b: (b / a) ** 2 + 2 * np.log(a), lambda a, b: (b / a) ** 2),
        (lambda a, b: max(a - 1, 0) ** 2 * 1e4 + 1, lambda a, b: max(a - 1, 0) ** 2 * 1e4),
    ],
    ids=["linear", "product", "truncated", "times jeffreys", "free width", "one-sided"],
)
def test_measurement_chi2_of_prior_entry_is_zero_at_mode(function, expected):
    chi2 = build_function_chi2(function, [0.7, 1.3])
    points = np.array([[0.5, 0.4], [1.5, 2.5], [3.0, 0.9]])
    np.testing.assert_allclose(chi2(points), [expected(*point) for point in points], atol=1e-4)


def build_line_input(notation, unit, mean):
    """Return a line whose slope has the prior mean +- 0.1, written in one of several ways."""
    loc = mean * unit
    scale = 0.1 * unit
    slope_priors = {
        "norm": {"dist": "norm", "loc": loc, "scale": scale},
        "truncnorm": {"dist": "truncnorm", "a": -9, "b": 9, "loc": loc, "scale": scale},
    }
    entries = {
        "normalized entry": lambda slope: -(((slope - loc) / scale) ** 2) / 2 - np.log(scale),
        "unnormalized entry": lambda slope: -(((slope - loc) / scale) ** 2) / 2,
    }
    likelihood = {
        "function": lambda offset, slope: offset + slope / unit * X,
        "errors": 0.1,
        "data": DATA,
    }
    return {
        "likelihood": {GAUSSIAN_DATA: likelihood},
        "params": {
            "offset": {"prior": [0, 2]},
            "slope": {"prior": slope_priors.get(notation, [-unit, unit])},
        },
        "prior": {"slope_prior": entries[notation]} if notation in entries else None,
    }


@pytest.mark.parametrize(
    "notation",
    [
        "norm",
        "truncnorm",
        pytest.param("normalized entry", marks=SECOND_TIER),
        pytest.param("unnormalized entry", marks=SECOND_TIER),
    ],
)
@settings(max_examples=2)
@given(UNITS, st.integers(-20, 20).map(lambda percent: percent / 100))
def test_model_statistics_match_least_squares_in_any_unit_and_notation(notation, unit, mean):
    models = {"constant": {"slope": 0}, "line": None}
    result = sweep(build_line_input(notation, unit, mean), models=models, check=False)
    # The prior is one more data point, which the constant model is fitted to as well.
    design = np.vstack([np.vander(X, 2, increasing=True), [0, 1]]) / 0.1
    data = np.append(DATA, mean) / 0.1
    expected = [np.linalg.lstsq(design[:, :count], data)[1][0] for count in (1, 2)]
    records = result.records()
    assert [record["chi2_min"] for record in records] == pytest.approx(expected, abs=0.01)
    assert records[1]["significance"] ** 2 == pytest.approx(expected[0] - expected[1], abs=0.01)
    assert not records[1]["caveat"]
    for model_result in result.results.values():
        expected_name = "slope_prior" if "entry" in notation else "slope"
        assert model_result.summary()["best_fit"]["measurement_priors"] == [expected_name]
        assert f"priors ({expected_name})" in repr(model_result)


@pytest.mark.parametrize(
    ("notation", "unit"),
    [("truncnorm", 1e-9), pytest.param("unnormalized entry", 1e6, marks=SECOND_TIER)],
)
def test_profile_matches_least_squares_in_any_unit_and_notation(notation, unit):
    result = forecast(build_line_input(notation, unit, 0.05), profiles=["slope"])
    design = np.vstack([np.vander(X, 2, increasing=True), [0, 1]]) / 0.1
    slope = np.linalg.lstsq(design, np.append(DATA, 0.05) / 0.1)[0][1]
    std = np.linalg.inv(design.T @ design)[1, 1] ** 0.5
    profile = result.summary()["profiles"]["slope"]
    limits = np.array([profile["lower68"], profile["upper68"]]) / unit
    np.testing.assert_allclose(limits, [slope - std, slope + std], atol=0.01 * std)


@pytest.mark.parametrize(
    "options",
    [{"check": False}, pytest.param({"cheap": True}, marks=SECOND_TIER), {"cheap": False}],
    ids=str,
)
@pytest.mark.parametrize(
    "notation", ["loguniform", pytest.param("jeffreys entry", marks=SECOND_TIER)]
)
def test_log_uniform_prior_does_not_shift_best_fit_or_profile(notation, options):
    likelihood = {"function": lambda amplitude: [amplitude**1.5], "errors": 0.03, "data": [0.12]}
    info = {"likelihood": {GAUSSIAN_DATA: likelihood}}
    if notation == "loguniform":
        info["params"] = {"amplitude": {"prior": {"dist": "loguniform", "a": 1e-3, "b": 10}}}
    else:
        info["params"] = {"amplitude": {"prior": [1e-3, 10], "ref": 0.3}}
        info["prior"] = {"jeffreys": "lambda amplitude: -np.log(amplitude)"}
    profiles = ["amplitude"] if "cheap" in options else None
    summary = forecast(info, profiles=profiles, **options).summary()
    best_fit = summary["best_fit"]
    assert best_fit["chi2"][GAUSSIAN_DATA] == pytest.approx(0, abs=0.01)
    assert best_fit["prior_chi2"] == 0
    assert best_fit["measurement_priors"] == []
    if profiles:
        profile = summary["profiles"]["amplitude"]
        expected = (0.12 + 1.96 * np.array([-0.03, 0.03])) ** (2 / 3)
        assert [profile["lower95"], profile["upper95"]] == pytest.approx(expected, abs=0.001)
