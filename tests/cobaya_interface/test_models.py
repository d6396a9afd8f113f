"""Model comparison in sweeps, checked against closed-form chi-squares and evidences."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import norm
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    build_slow_info,
    read_logged_calls,
    run_cobaya,
)

from cobaya_dali import InputError, load_result, sweep
from cobaya_dali.cobaya_interface.runs.model_variants import TheoryEvaluations
from tests.reference.toy_models import compute_decay

X = np.linspace(-1, 1, 9)
MEASURED_DATA = 0.2 + 0.5 * X + 0.3 * X**2 + 0.05 * np.cos(17 * X)
MODELS = {"flat": {"b": 0, "c": 0}, "line": {"c": 0}, "parabola": None}


def compute_parabola(a, b, c):
    return a + b * X + c * X**2


def build_parabola_info(**options):
    def build_likelihood(error):
        return {"class": GAUSSIAN_DATA, "function": compute_parabola, "errors": error, **options}

    return {
        "likelihood": {"wide": build_likelihood(0.3), "deep": build_likelihood(0.1)},
        "params": {name: {"prior": [-5, 5]} for name in "abc"},
    }


def fit_polynomial(data, error, term_count):
    """Return the minimum chi-square of a polynomial fit, and ln Z under the uniform priors."""
    design = np.vander(X, term_count, increasing=True) / error
    chi2 = np.linalg.lstsq(design, data / error, rcond=None)[1][0]
    log_volume = term_count * np.log(2 * np.pi / 100) - np.linalg.slogdet(design.T @ design)[1]
    return chi2, (log_volume - chi2) / 2


def test_each_model_runs_with_each_configuration_and_is_compared_with_baseline():
    settings = {"models": MODELS, "configurations": {"Wide": ["wide"], "Deep & <b>": ["deep"]}}
    info = build_parabola_info(data=MEASURED_DATA)
    info |= {"sampler": {FORECAST_SAMPLER: settings}, "output": "chains/run"}
    sweep_result = run_cobaya(info)
    rows = pd.read_csv("chains/run.sweep.csv")
    assert list(rows["model"]) == [*MODELS] * 2
    expected = np.array(
        [
            fit_polynomial(MEASURED_DATA, error, term_count)
            for error in (0.3, 0.1)
            for term_count in (1, 2, 3)
        ]
    )
    np.testing.assert_allclose(rows[["chi2_min", "log_evidence"]], expected, atol=0.03)
    deltas = expected - expected[[0, 0, 0, 3, 3, 3]]
    np.testing.assert_allclose(rows[["delta_chi2", "delta_log_evidence"]], deltas, atol=0.04)
    assert rows["significance"][1] == pytest.approx(np.sqrt(-deltas[1, 0]), abs=0.01)
    # With two degrees of freedom, the p-value is exp(delta_chi2 / 2).
    p_value = 2 * norm.sf(rows["significance"][2])
    assert p_value == pytest.approx(np.exp(deltas[2, 0] / 2), rel=0.01)
    assert rows["caveat"].isna().all()
    assert f"{deltas[1, 0]:+.2f}" in repr(sweep_result)

    assert load_result("chains/run", row="Wide, line").parameters == ("a", "b")
    page = Path("chains/run.report.html").read_text()
    assert "Deep &amp; &lt;b&gt;, parabola" in page
    assert "<b>" not in page
    table = Path("chains/run.table.tex").read_text()
    assert r"$\Delta\chi^2$" in table
    assert r"Deep \& $<$b$>$, flat" in table
    assert Path("chains/run.triangle.pdf").exists()


@pytest.mark.parametrize("source", ["fiducial", pytest.param("unmodelled", marks=SECOND_TIER)])
def test_all_models_are_fitted_to_the_same_mock_data(source):
    true_values = {"a": 0.2, "b": 0.5, "c": 0.3}
    if source == "fiducial":
        info = build_parabola_info(fiducial=true_values)
        settings = {"models": MODELS}
    else:
        info = build_parabola_info(fiducial={"a": 0.2, "b": 0.5})
        info["params"]["c"] = 0
        models = {"flat": {"b": 0}, "line": {}, "parabola": {"c": {"prior": [-5, 5]}}}
        settings = {"models": models, "unmodelled": {"params": {"c": 0.3}}}
    records = sweep(info, configurations={"deep": ["deep"]}, **settings).records()
    expected = [
        fit_polynomial(compute_parabola(**true_values), 0.1, term_count)[0]
        for term_count in (1, 2, 3)
    ]
    assert [record["chi2_min"] for record in records] == pytest.approx(expected, abs=0.02)
    assert records[2]["exact_mean_c"] == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize(
    ("models", "caveat"),
    [
        (
            {"one": {"c": 0}, "two": {"c": {"prior": [0, 5]}}},
            "the smaller model's c is on its bound",
        ),
        ({"one": {"c": 0}, "two": {"c": {"prior": [-1, 0.1]}}}, "the best fit's c is on its bound"),
        ({"one": {"c": 0}, "two": {"b": 0}}, "Neither model is nested"),
        ({"one": {"c": 0}, "two": {"c": {"prior": [0.1, 5]}}}, "Neither model is nested"),
    ],
)
def test_caveat_reports_violated_wilks_conditions(models, caveat):
    sweep_result = sweep(build_parabola_info(data=MEASURED_DATA), models=models, check=False)
    assert caveat in sweep_result.records()[1]["caveat"]
    assert caveat in repr(sweep_result)
    assert np.isnan(sweep_result.records()[1]["significance"]) == caveat.startswith("Neither")


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("block", "upper_limit", "is_on_boundary"),
    [
        ("prior", 0.2, True),
        ("likelihood", 0.2, True),
        ("likelihood", 0.45, False),
    ],
)
def test_caveat_reports_best_fit_on_feasibility_boundary(block, upper_limit, is_on_boundary):
    info = build_parabola_info(data=MEASURED_DATA)
    cut = {"cut": f"lambda c: 0 if c < {upper_limit} else -np.inf"}
    info[block] = info.get(block, {}) | cut
    info["params"]["c"]["ref"] = 0
    sweep_result = sweep(info, models={"line": {"c": 0}, "parabola": None}, cheap=False)
    assert ("a best fit lies on an edge" in sweep_result.records()[1]["caveat"]) == is_on_boundary
    assert ("Best fit, on an edge" in repr(sweep_result.results["parabola"])) == is_on_boundary


@pytest.mark.full
@pytest.mark.simulated_clock
def test_figure_and_log_show_parameters_that_differ_between_models(monkeypatch):
    figures = {}
    monkeypatch.setattr(
        "cobaya_dali.report.sweep.result.save_figure",
        lambda figure, stem: figures.update({Path(stem).suffix: figure}),
    )
    models = {"line": {"c": 0}, "parabola": None}
    sweep_result = sweep(
        build_parabola_info(data=MEASURED_DATA), models=models, profiles=["c"], cheap=False
    )
    sweep_result.save("run")
    assert "$c$" in [axes.get_xlabel() for axes in figures[".triangle"].axes]
    assert "parabola:\nProfile " in repr(sweep_result)
    assert "line:\nProfile" not in repr(sweep_result)
    assert str(sweep_result.records()[0]["delta_log_evidence"]) == "0.0"


@pytest.mark.full
@pytest.mark.simulated_clock
def test_table_shows_evidence_error_when_it_is_large():
    models = {"line": {"c": 0}, "parabola": None}
    sweep_result = sweep(build_parabola_info(data=MEASURED_DATA), models=models, cheap=False)
    assert sweep_result.records()[1]["delta_log_evidence_error"] < 0.1
    assert " +- 0.8" not in repr(sweep_result)
    sweep_result.results["parabola"].summary_view.summary["exact"]["log_evidence_error"] = 0.8
    assert f"{sweep_result.records()[1]['delta_log_evidence']:+.1f} +- 0.8" in repr(sweep_result)


def test_theory_calls_are_shared_only_with_models_that_contain_their_points(monkeypatch):
    shared_points = []
    iterate_shared_points = TheoryEvaluations.iterate_shared_points

    def record_shared_points(*arguments):
        shared_points.append(list(iterate_shared_points(*arguments)))
        return shared_points[-1]

    monkeypatch.setattr(TheoryEvaluations, "iterate_shared_points", record_shared_points)
    models = {"fixed": {"b": 0.8}, "free": None, "other": {"b": 0.7}}
    sweep_result = sweep(build_slow_info(), models=models)
    shared_with_free, *shared_with_other = shared_points
    assert len(shared_with_free) > 10
    assert not any(shared_with_other)
    for point, record in shared_with_free:
        assert point[1] == 0.8
        assert np.isin(compute_decay(*point), record.vector).all()

    def compute_chi2(a):
        return (((compute_decay(a, 0.7) - compute_decay(1, 0.8)) / 0.05) ** 2).sum()

    expected = minimize_scalar(compute_chi2).fun
    assert sweep_result.records()[2]["chi2_min"] == pytest.approx(expected, abs=0.02)


def test_misspelled_model_parameter_is_rejected_before_any_theory_call():
    with pytest.raises(InputError, match="bb"):
        sweep(build_slow_info(), models={"one": None, "two": {"bb": 0.8}})
    assert not read_logged_calls()
