"""The Forecast sampler as Cobaya runs it, and the probes under Cobaya's built-in samplers."""

import csv
from pathlib import Path

import cobaya
import getdist
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    MOCK_CMB,
    assert_moments,
    build_decay_info,
    build_probe_infos,
    build_slow_info,
    build_toy_cmb_info,
    get_moments,
    read_logged_calls,
    read_summary,
    run_cobaya,
)

from cobaya_dali import InputError, compare, forecast, load_tensors, save_tensors, sweep
from tests.reference.random_models import wrap_with_named_arguments
from tests.reference.toy_models import TOY_FIDUCIAL, compute_decay


def test_output_files_match_result():
    info = build_decay_info(plots=True)
    info["params"]["a"] = {"prior": {"dist": "norm", "loc": 1, "scale": 0.05}, "latex": r"\alpha"}
    info["params"]["lifetime"] = {"derived": "lambda b: 1 / b"}
    info["likelihood"][GAUSSIAN_DATA]["type"] = "lab"
    result = run_cobaya(info)
    chain = getdist.loadMCSamples("chains/run", no_cache=True)
    assert chain.sampler == "uncorrelated"
    assert chain.ranges.getUpper("b") == 4
    assert chain.parLabel("a") == r"\alpha"
    summary = read_summary()
    assert summary == result.summary()
    for name, dali in summary["marginals"]["dali"].items():
        assert chain.mean(name) == pytest.approx(dali["mean"], abs=0.03 * dali["std"])
    np.testing.assert_allclose(chain["lifetime"], 1 / chain["b"])
    fisher = summary["marginals"]["fisher"]
    assert fisher["lifetime"]["std"] == pytest.approx(fisher["b"]["std"] / 0.8**2, rel=1e-4)
    np.testing.assert_allclose(np.loadtxt("chains/run.covmat"), chain.cov(["a", "b"]), rtol=0.05)
    # The tensors exclude priors, so that those are counted only once.
    np.testing.assert_allclose(
        np.load("chains/run.tensors.npz")["F"],
        forecast(compute_decay, {"a": 1, "b": 0.8}, errors=0.05).tensors.F,
        rtol=1e-6,
    )
    row = cobaya.load_samples("chains/run")[0].data.iloc[0]
    assert row["minuslogprior"] == pytest.approx(-get_model(info).logprior([row["a"], row["b"]]))
    assert row["chi2__lab"] == row["chi2"]
    assert Path("chains/run.staircase.pdf").read_bytes().startswith(b"%PDF")
    assert r"$\alpha$ &" in Path("chains/run.table.tex").read_text()


def test_lambda_and_fixed_parameters_give_same_errors_as_direct_sampling():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA] |= {
        "function": lambda a, b, c: c * compute_decay(a, b),
        "fiducial": {"loga": 0, "b": 0.8, "c": 1},
    }
    info["params"] |= {
        "loga": {"prior": [-2, 2], "drop": True},
        "a": "lambda loga: np.exp(loga)",
        "c": 1,
    }
    marginals = run_cobaya(info).marginals["fisher"]
    expected = forecast(build_decay_info()).marginals["fisher"]["a"].std
    assert marginals["loga"].std == pytest.approx(expected, rel=1e-6)
    assert marginals["a"].std == pytest.approx(expected, rel=1e-4)


def test_user_text_is_escaped_in_html_and_latex():
    info = build_decay_info(plots=True) | {"output": "my chains/<b>&run"}
    info["params"]["a"]["latex"] = r"$\input{x}$ </pre><script>"
    info["likelihood"] = {"<script>": info["likelihood"][GAUSSIAN_DATA] | {"class": GAUSSIAN_DATA}}
    run_cobaya(info)
    page = Path("my chains/<b>&run.report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert (
        page.index("The Fisher forecast is")
        < page.index("<table>")
        < page.index("data:image/png")
        < page.index("What was run")
    )
    assert r"\input" not in Path("my chains/<b>&run.table.tex").read_text()


@pytest.mark.full
@pytest.mark.simulated_clock
def test_resume_force_and_test_flags_repeat_no_theory_calls():
    assert cobaya.run(build_slow_info(), test=True)
    assert not read_logged_calls()
    cobaya.mpi.set_mpi_disabled(False)
    first = run_cobaya(build_slow_info(), force=True)
    chain = Path("chains/run.1.txt").read_text()
    assert len(set(read_logged_calls())) == len(read_logged_calls()) == first.theory_calls
    with pytest.raises(LoggedError, match="Delete the previous output"):
        run_cobaya(build_slow_info())
    for flag in ("resume", "force"):
        assert run_cobaya(build_slow_info(), **{flag: True}).theory_calls == 0
        assert Path("chains/run.1.txt").read_text() == chain
    assert run_cobaya(build_slow_info(seed=5), resume=True).theory_calls == 0
    # Each of the three reruns verified the cache near the center and on up to four sides.
    assert len(read_logged_calls()) - 15 <= len(set(read_logged_calls())) == first.theory_calls


@pytest.mark.full
@pytest.mark.parametrize("name", build_probe_infos())
def test_probes_work_under_evaluate_minimize_mcmc_and_post(name):
    info = build_probe_infos()[name]
    forecast_sampler = {FORECAST_SAMPLER: {"plots": False, "exact": True}}
    result = run_cobaya(info | {"sampler": forecast_sampler, "output": "forecast/run"})
    center = result.tensors.fiducial
    _, sigma = get_moments(result, "fisher")
    for parameter, value, width in zip(result.parameters, center, sigma):
        info["params"][parameter] |= {
            "ref": {"dist": "norm", "loc": float(value), "scale": float(width) / 3},
            "proposal": float(width),
        }

    def run_sampler(sampler_name, **options):
        overrides = {"sampler": {sampler_name: options}, "output": f"{sampler_name}/run"}
        _, sampler = cobaya.run(info | overrides)
        return sampler.products()

    center_values = dict(zip(result.parameters, center.tolist()))
    evaluation = run_sampler("evaluate", override=center_values)["sample"]
    expected_chi2 = sum(result.expansion.central_chi2.values())
    assert evaluation["chi2"][0] == pytest.approx(expected_chi2, abs=1e-9)

    products = run_sampler("minimize", best_of=1, seed=1, override_bobyqa={"rhoend": 1e-4})
    best_fit = [products["minimum"][parameter] for parameter in result.parameters]
    np.testing.assert_allclose((best_fit - center) / sigma, 0, atol=0.1)

    mcmc_options = {"covmat": "forecast/run.covmat", "max_samples": 2500, "Rminus1_stop": 1e-9}
    chain = run_sampler("mcmc", **mcmc_options, seed=1)["sample"]
    assert_moments(result, "exact", (chain.mean(), np.sqrt(np.diag(chain.cov()))), 0.2, 0.12)

    last_name, options = list(info["likelihood"].items())[-1]
    addition = {"likelihood": {"duplicate": (options or {}) | {"class": last_name}}}
    _, post = cobaya.run({"output": "mcmc/run", "post": {"suffix": "twice", "add": addition}})
    rows = post.products(combined=True)["sample"]
    np.testing.assert_allclose(rows["chi2__duplicate"], rows[f"chi2__{last_name}"], atol=1e-3)


def test_mock_on_prior_bound_uses_one_sided_limit():
    likelihood = {"function": lambda m: [m + 5 * (m == 0)], "errors": 0.1, "fiducial": {"m": 0}}
    model = get_model(
        {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": {"m": {"prior": [0, 1]}}}
    )
    assert [model.loglike([m])[0] for m in (0.1, 0)] == pytest.approx([-0.5, 0], abs=1e-4)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_dali_likelihoods_combine_with_each_other_and_with_probes():
    first = forecast(compute_decay, {"a": 1, "b": 0.8}, errors=0.1).tensors
    second = first.renamed(a="c")
    save_tensors(first, "first.npz")
    save_tensors(second, "second.npz")
    info = build_decay_info(0.1)
    info["params"]["c"] = {"prior": [0, 3]}
    info["likelihood"] |= {
        "first": {"class": "cobaya_dali.DALI", "tensors": "first.npz"},
        "second": {"class": "cobaya_dali.DALI", "tensors": "second.npz", "order": "fisher"},
    }
    offset = np.array([0.1, -0.2])
    loglikes = get_model(info).loglikes([1.1, 0.6, 1.1], return_derived=False)
    assert loglikes[2] == pytest.approx(-first.F @ offset @ offset / 2)
    assert loglikes[1] == pytest.approx(
        loglikes[2]
        - first.G @ offset @ offset @ offset / 2
        - first.H @ offset @ offset @ offset @ offset / 8
    )
    run_cobaya(info)
    expected = first.scaled(2) + second.truncated("fisher")
    np.testing.assert_allclose(
        load_tensors("chains/run.tensors.npz").gram, expected.gram, rtol=1e-3, atol=1e-2
    )


def build_changed_info(fiducial=None, params=None, likelihood=None, **settings):
    """Return the slow input with changes. `sampler_fiducial` sets the sampler's `fiducial`."""
    info = build_slow_info(
        **{key.removeprefix("sampler_"): value for key, value in settings.items()}
    )
    if fiducial is not None:
        info["likelihood"]["tests.reference.toy_models.CurveProbe"]["fiducial"] = fiducial
    info["params"] |= params or {}
    info["likelihood"] |= likelihood or {}
    return info


def build_gaussian_changes(**options):
    return {
        "likelihood": {
            GAUSSIAN_DATA: {"function": compute_decay, "fiducial": {"a": 1, "b": 0.8}, **options}
        }
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fiducial": {"a": 1}}, "fiducial lacks b"),
        ({"fiducial": {"a": 1, "bb": 0.8}}, "Did you mean 'b'"),
        ({"fiducial": {"a": 1, "b": 9}}, "b = 9 is outside its prior"),
        ({"fiducial": {"a": 1, "b": "fast"}}, "fiducial.b must be a finite number"),
        ({"params": {"b": 0.5}}, "params fixes it at 0.5"),
        ({"params": {"b": "lambda a: a"}}, "b is computed from other parameters"),
        (
            build_gaussian_changes(errors=1, fiducial={"a": 1, "b": 0.7}),
            "b is 0.8 in tests.reference.toy_models.CurveProbe but 0.7",
        ),
        (
            build_gaussian_changes(covariance=[[1, 2], [2, 1]]),
            "covariance is not positive definite",
        ),
        (build_gaussian_changes(errors=[1, -1]), "errors must be positive"),
        (build_gaussian_changes(), "either errors or covariance"),
        (build_gaussian_changes(errors=1, data=[1]), "either data"),
        (build_gaussian_changes(errors=1, function="no.such"), "cannot import"),
        ({"sampler_fiducial": {"aa": 1}}, "Did you mean 'a'"),
        ({"steps": {"A": 0.1}}, "Did you mean 'a'"),
        ({"steps": {"a": 0}}, "steps.a must be"),
        ({"steps": {"a": 5, "b": 0.1}}, "does not fit inside its prior"),
        ({"steps": {"a": 5}}, "does not fit inside its prior"),
        ({"order": "triplets"}, "Did you mean 'triplet'"),
        ({"max_calls": 3}, "max_calls must be"),
        ({"plots": ["c"]}, "plots: 'c' is unknown"),
        ({"exatc": True}, "did you mean 'exact'"),
        (
            {"sweep": {"tests.reference.toy_models.CurveProbe": {"eror": [1]}}},
            "Did you mean 'error'",
        ),
        (
            {"sweep": {"tests.reference.toy_models.Curve": {"error": [1]}}},
            "Did you mean 'tests.reference.toy_models.CurveProbe'",
        ),
        ({"sweep": {"tests.reference.toy_models.CurveProbe": {"error": 1}}}, "must be a list"),
        (
            {"sweep": {"tests.reference.toy_models.CurveProbe": {"error": list(range(1, 2000))}}},
            "over the limit",
        ),
    ],
)
def test_invalid_input_is_rejected_before_any_theory_call(changes, message):
    with pytest.raises(LoggedError, match=message):
        run_cobaya(build_changed_info(**changes))
    assert not read_logged_calls()


def test_oversized_problem_is_rejected_before_any_theory_call():
    def run_forecast(parameter_count, errors, **settings):
        names = [f"p{index}" for index in range(parameter_count)]
        forecast(
            wrap_with_named_arguments(pytest.fail, names),
            dict.fromkeys(names, 1),
            errors=errors,
            **settings,
        )

    with pytest.raises(InputError, match="1 to 256 sampled parameters"):
        run_forecast(257, 1)
    with pytest.raises(InputError, match="1 to 14 sampled parameters"):
        run_forecast(15, 1, order="triplet")
    with pytest.raises(InputError, match="limit is 113,122 observables"):
        run_forecast(50, np.ones(200_000))


@pytest.mark.parametrize("noise", [{"errors": [1, 1]}, {"errors": 1, "data": [1]}])
def test_data_of_the_wrong_length_are_not_broadcast(noise):
    with pytest.raises(InputError, match="12"):
        forecast(compute_decay, {"a": 1, "b": 0.8}, **noise)


def test_scientific_notation_without_decimal_point_is_parsed():
    Path("my run.yaml").write_text("""
likelihood:
  cobaya_dali.GaussianData:
    function: 'lambda As, n: [As * 1e9, n + As * 1e9]'
    errors: [1e-1, 1]
    fiducial: {As: 2e-9, n: 1}
params: {As: {prior: {min: 0, max: 4e-9}}, n: {prior: [-9, 9]}}
sampler: {cobaya_dali.Forecast: {steps: {As: 1e-11, n: 1}, plots: false, cache: my cache}}
""")
    assert run_cobaya("my run.yaml").marginals["fisher"]["As"].std == pytest.approx(1e-10)
    result = forecast(lambda As: As * 1e9, {"As": "2e-9"}, errors="1e-1")
    assert result.tensors.errors() == pytest.approx({"As": 1e-10})


@pytest.mark.full
def test_sweep_matches_standalone_forecast_with_at_most_twice_its_calls():
    info = build_toy_cmb_info()
    info["likelihood"][GAUSSIAN_DATA] = {
        "function": lambda tilt: tilt,
        "errors": 0.002,
        "fiducial": TOY_FIDUCIAL,
    }
    grid = {
        MOCK_CMB: {"noise_uk_arcmin": [5, 500], "ell_ranges.tt": [[2, 100], [2, 400]]},
        GAUSSIAN_DATA: {"enabled": [True, False]},
    }
    sweep_result = run_cobaya(
        info | {"sampler": {FORECAST_SAMPLER: {"sweep": grid}}, "output": "chains/run"}
    )
    rows = list(csv.DictReader(Path("chains/run.sweep.csv").read_text().splitlines()))
    assert len(rows) == 8
    assert Path("chains/run.sweep.png").exists()
    del info["likelihood"][GAUSSIAN_DATA]
    info["likelihood"][MOCK_CMB] |= {
        "noise_uk_arcmin": 500,
        "ell_ranges": {"tt": [2, 100], "te": [2, 400], "ee": [2, 400]},
    }
    standalone = forecast(info)
    row = rows[5]
    assert row["noise_uk_arcmin"] == "500"
    assert row["ell_ranges.tt"] == "[2, 100]"
    assert row["GaussianData.enabled"] == "False"
    assert float(row["fisher_sigma_tilt"]) == pytest.approx(
        standalone.marginals["fisher"]["tilt"].std, rel=1e-5
    )
    assert row["verdict"] == standalone.verdict.fisher
    assert sweep_result.theory_calls <= 2 * standalone.theory_calls


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    "enabled_values",
    [
        [True, False],
        pytest.param([False, True], marks=[pytest.mark.full, pytest.mark.simulated_clock]),
    ],
)
def test_singular_configuration_does_not_abort_sweep(enabled_values):
    info = build_decay_info()
    info["likelihood"]["amplitude"] = {
        "class": GAUSSIAN_DATA,
        "function": lambda a, b: a,
        "errors": 1,
        "fiducial": {"a": 1, "b": 0.8},
    }
    sweep_result = sweep(info, {GAUSSIAN_DATA: {"enabled": enabled_values}})
    records = {record["GaussianData.enabled"]: record for record in sweep_result.records()}
    assert "Fisher cannot constrain b" in records[False]["reasons"]
    assert records[True]["verdict"] == "valid"


@pytest.mark.full
@pytest.mark.simulated_clock
def test_sweep_on_measured_data_expands_each_row_at_its_best_fit():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA] = {
        "function": compute_decay,
        "errors": 0.02,
        "data": compute_decay(1, 0.8),
    }
    info["likelihood"]["constraint"] = "lambda a: -(((a - 1.3) / 0.01) ** 2) / 2"
    constrained, _ = sweep(info, {"constraint": {"enabled": [True, False]}}).records()
    assert constrained["verdict"] == "valid"
    assert constrained["fisher_sigma_b"] == pytest.approx(
        forecast(info).marginals["fisher"]["b"].std
    )


def test_compare_rejects_dali_chain_as_reference():
    info = build_decay_info()
    info["likelihood"][GAUSSIAN_DATA] |= {
        "function": lambda a, b: compute_decay(np.exp(a), b),
        "errors": 0.02,
    }
    info["params"]["a"] = {"prior": [-5, 5]}
    assert run_cobaya(info).verdict.fisher == "valid"
    verdict = compare("chains/run.tensors.npz", "chains/run.dali").verdict
    assert not verdict.dali_trusted
    assert any("chain samples DALI" in reason for reason in verdict.reasons)
