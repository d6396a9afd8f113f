"""The conditions of Wilks's theorem, on models whose correct significance is known."""

import numpy as np
import pytest
from scipy import stats
from support import GAUSSIAN_DATA

from cobaya_dali import sweep

X = np.linspace(-1, 1, 21)
NOISE = np.random.default_rng(3).normal(0, 0.1, X.size)
DATA = 1 + 0.1 * X + 0.15 * X**2 + NOISE
WIDE_PRIOR = {"prior": [-3, 3]}


def predict_parabola(a, b=0.0, c=0.0):
    return a + b * X + c * X**2


def compare_models(models, function=predict_parabola, params=None, prior=None, **options):
    info = {
        "likelihood": {GAUSSIAN_DATA: {"function": function, "errors": 0.1, "data": DATA}},
        "params": params or dict.fromkeys("abc", WIDE_PRIOR),
        "prior": prior,
    }
    return sweep(info, models=models, **{"check": False} | options).records()[1]


def compute_min_chi2(*columns):
    return np.linalg.lstsq(np.column_stack(columns) / 0.1, DATA / 0.1)[1][0]


LINE_CHI2 = compute_min_chi2(X**0, X)
PARABOLA_CHI2 = compute_min_chi2(X**0, X, X**2)


@pytest.mark.parametrize(
    "models",
    [
        {"line": {"c": 0}, "parabola": None},
        {"parabola": None, "line": {"c": 0}},
    ],
    ids=["smaller first", "larger first"],
)
def test_one_interior_parameter_gives_square_root_of_delta_chi2(models):
    record = compare_models(models)
    assert record["significance"] == pytest.approx(np.sqrt(LINE_CHI2 - PARABOLA_CHI2), abs=0.01)
    assert not record["caveat"]


def test_lambda_constraint_is_nested_in_free_model():
    record = compare_models({"tied": {"c": {"value": "lambda b: -2 * b"}}, "free": None})
    delta_chi2 = compute_min_chi2(X**0, X - 2 * X**2) - PARABOLA_CHI2
    assert record["significance"] == pytest.approx(np.sqrt(delta_chi2), abs=0.01)


@pytest.mark.parametrize(("bounds", "is_nested"), [([-3, 3], True), ([0.1, 3], False)])
def test_null_point_is_found_for_parameter_at_default_value(bounds, is_nested):
    models = {"line": None, "parabola": {"c": {"prior": bounds}}}
    record = compare_models(models, params=dict.fromkeys("ab", WIDE_PRIOR))
    expected = np.sqrt(LINE_CHI2 - PARABOLA_CHI2) if is_nested else np.nan
    assert record["significance"] == pytest.approx(expected, abs=0.01, nan_ok=True)


@pytest.mark.parametrize("notation", ["bound", "entry", "default"])
def test_one_parameter_on_bound_gives_chernoff_mixture(notation):
    models = {"line": {"c": 0}, "parabola": {"c": {"prior": [0, 3]}}}
    options = {}
    if notation == "entry":
        models["parabola"] = {"c": WIDE_PRIOR | {"ref": 0.5}}
        options["prior"] = {"positive": "lambda c: 0 if c >= 0 else -np.inf"}
    elif notation == "default":
        models["line"] = None
        options["params"] = dict.fromkeys("ab", WIDE_PRIOR)
    record = compare_models(models, **options)
    p_value = stats.chi2.sf(LINE_CHI2 - PARABOLA_CHI2, 1) / 2
    assert record["significance"] == pytest.approx(stats.norm.isf(p_value / 2), abs=0.01)
    assert "Chernoff" in record["caveat"]


def test_best_fit_on_null_bound_has_zero_significance():
    record = compare_models({"line": {"c": 0}, "parabola": {"c": {"prior": [-3, 0]}}})
    assert record["significance"] == 0


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        (
            {"one": {"b": 0, "c": 0}, "two": {"b": {"value": "lambda a: 0.1 * a"}}},
            "Neither model is nested",
        ),
        ({"one": {"b": 0, "c": 0}, "two": {"b": 0.1}}, "Neither model is nested"),
        (
            {"one": {"c": 0}, "two": {"b": {"prior": {"dist": "norm", "loc": 0, "scale": 0.05}}}},
            "Neither model is nested",
        ),
        ({"one": {"b": {"prior": [-1, -0.2]}, "c": 0}, "two": None}, "prior bounds the best fit"),
        ({"one": {"b": 0, "c": 0}, "two": {"c": {"prior": [0, 3]}}}, "has c on a bound"),
    ],
    ids=["lambda", "constant", "other measurement", "narrower prior", "two added with a bound"],
)
def test_significance_is_nan_unless_models_are_nested_at_interior_point(models, cause):
    record = compare_models(models)
    assert np.isnan(record["significance"])
    assert cause in record["caveat"]


@pytest.mark.parametrize(
    ("function", "null", "name"),
    [
        (lambda a, b, c: a + b * np.cos(c * X + 1), {"b": 0, "c": 1}, "c"),
        (lambda a, b, c: a + b * np.cos(c * X + 1), {"b": 0}, "c"),
        (lambda a, b, c: a + b * X + c**2 * X**2, {"c": 0}, "c"),
        (lambda a, b, c: a + (b + c) * X, {"b": 0, "c": 0}, "b and c"),
    ],
    ids=["added", "shared", "second order", "degenerate"],
)
def test_significance_is_nan_for_unidentified_parameter(function, null, name):
    params = {"a": WIDE_PRIOR, "b": WIDE_PRIOR | {"ref": -0.2}, "c": WIDE_PRIOR | {"ref": 2}}
    record = compare_models({"null": null, "full": None}, function, params)
    assert np.isnan(record["significance"])
    assert f"the data do not determine {name} at" in record["caveat"]


def test_nesting_is_checked_for_logp_only_likelihood():
    def compute_log_likelihood(a, b, c):
        return -np.sum(((predict_parabola(a, b, c) - DATA) / 0.1) ** 2) / 2

    info = {
        "likelihood": {"plain": compute_log_likelihood},
        "params": dict.fromkeys("abc", WIDE_PRIOR),
    }
    models = {"constant": {"b": 0, "c": 0}, "parabola": None, "tied": {"b": "lambda a: a / 10"}}
    _, parabola, tied = sweep(info, models=models, check=False).records()
    p_value = stats.chi2.sf(compute_min_chi2(X**0) - PARABOLA_CHI2, 2)
    assert parabola["significance"] == pytest.approx(stats.norm.isf(p_value / 2), abs=0.01)
    assert np.isnan(tied["significance"])
