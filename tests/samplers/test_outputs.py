"""Output errors lose no result, and all files under a prefix come from one run."""

import subprocess
import sys
from pathlib import Path

import cobaya
import getdist
import numpy as np
import pytest
from cobaya.sampler import get_sampler
from support import FORECAST_SAMPLER, GAUSSIAN_DATA, build_decay_info, read_summary, run_cobaya

import cobaya_dali
from cobaya_dali import InputError, forecast, load_result, overlay, sweep
from cobaya_dali.io.output_paths import (
    OUTPUT_SUFFIX_PATTERN,
    get_output_path,
    list_output_suffixes,
    stage_outputs,
)
from tests.reference.toy_models import compute_decay


def read_outputs(prefix="chains/run"):
    return {
        suffix: get_output_path(prefix, suffix).read_bytes()
        for suffix in list_output_suffixes(prefix, OUTPUT_SUFFIX_PATTERN)
    }


@pytest.mark.parametrize(
    "target",
    [
        "report.result.Result.plot",
        "report.result.format_latex_table",
        "report.result.render_result_page",
        "report.result.write_covmat",
        "cobaya_interface.runs.model_forecast.ModelForecast.export_emulator",
        "samplers.forecast.yaml_dump",
    ],
)
def test_error_in_one_output_does_not_prevent_the_others(target, monkeypatch, caplog):
    monkeypatch.setattr(f"cobaya_dali.{target}", lambda *_: 1 / 0)
    result = run_cobaya(build_decay_info(check=False, plots=target.endswith("plot")))
    assert "could not be made" in caplog.text
    assert load_result("chains/run").marginals == result.marginals
    chain = getdist.loadMCSamples("chains/run", no_cache=True)
    assert chain.mean("a") == pytest.approx(1, abs=0.02)


def test_locally_defined_probe_class_writes_all_outputs(caplog):
    class LineProbe(cobaya_dali.Probe):
        params = {"a": None}

        def observables(self, **params):
            return np.array([params["a"], 2 * params["a"]])

        def measurement(self, mock):
            return cobaya_dali.Gaussian(mock, errors=np.ones(2))

    likelihood = {"line": {"external": LineProbe, "fiducial": {"a": 0}}}
    run_cobaya(build_decay_info() | {"likelihood": likelihood, "params": {"a": {"prior": [-5, 5]}}})
    assert read_summary()["marginals"]["exact"]["a"]["std"] == pytest.approx(5**-0.5, rel=0.02)
    assert "could not be made" not in caplog.text


@pytest.mark.full
@pytest.mark.simulated_clock
def test_concurrent_job_on_same_prefix_is_rejected():
    jobs = []

    def predict_and_start_job(a, b):
        if not jobs:
            Path("job.yaml").write_text(cobaya.yaml.yaml_dump(build_decay_info()))
            command = [sys.executable, "-m", "cobaya", "run", "-f", "job.yaml"]
            jobs.append(subprocess.run(command, capture_output=True, text=True, timeout=100))
        return compute_decay(a, b)

    info = build_decay_info(check=False)
    info["likelihood"][GAUSSIAN_DATA]["function"] = predict_and_start_job
    result = run_cobaya(info)
    assert jobs[0].returncode
    assert "locked" in jobs[0].stdout
    assert read_summary() == result.summary()
    assert "check: false" in Path("chains/run.updated.yaml").read_text()


def test_writers_reject_prefix_of_another_run():
    run_cobaya(build_decay_info(check=False))
    expected_files = read_outputs()
    other = forecast(build_decay_info(0.1), check=False)
    other.save("other", plots=False)
    sweep_result = sweep(build_decay_info(), {GAUSSIAN_DATA: {"errors": [0.1]}}, check=False)
    for writer in (
        other,
        sweep_result,
        overlay({"other": other}),
        cobaya_dali.compare(other.tensors),
    ):
        with pytest.raises(InputError, match="another run"):
            writer.save("chains/run")
    options = {"tensors": "other.tensors.npz", "results": "chains/run"}
    with pytest.raises(cobaya.LoggedError, match="another run"):
        cobaya.run({"likelihood": {"one": None}, "sampler": {"cobaya_dali.Compare": options}})
    assert read_outputs() == expected_files

    load_result("chains/run").save("chains/run", plots=["a"])
    assert read_outputs()["1.txt"] == expected_files["1.txt"] and "staircase.pdf" in read_outputs()


@pytest.mark.parametrize("move_count", range(3))
def test_interrupt_during_final_moves_leaves_files_of_one_run(move_count, monkeypatch):
    def write_outputs(text):
        with stage_outputs("run", OUTPUT_SUFFIX_PATTERN) as staging_prefix:
            get_output_path(staging_prefix, "x").parent.mkdir()
            for suffix in ("summary.json", "1.txt", "tensors.npz"):
                get_output_path(staging_prefix, suffix).write_text(text)

    allowed_moves = iter(range(move_count))
    original_replace = Path.replace

    def replace_or_interrupt(path, target):
        if next(allowed_moves, None) is None:
            raise KeyboardInterrupt
        original_replace(path, target)

    write_outputs("old")
    monkeypatch.setattr(Path, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_outputs("new")
    assert list(read_outputs("run").values()) == [b"new"] * move_count
    assert "summary.json" not in read_outputs("run")


def test_chain_file_resolves_small_width_at_large_offset():
    epoch = 1187008882.43
    width = 2e-4
    likelihood = {
        "function": lambda time: time - epoch,
        "errors": width,
        "fiducial": {"time": epoch},
    }
    params = {"time": {"prior": [epoch, epoch + 0.1]}}
    result = run_cobaya(
        build_decay_info() | {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": params}
    )
    weights, _, times = np.loadtxt("chains/run.1.txt").T[:3]
    assert np.average((times - epoch) ** 2, weights=weights) == pytest.approx(width**2, rel=0.04)
    marginal = result.marginals["exact"]["time"]
    assert marginal.limit == "upper"
    assert marginal.upper95 - epoch == pytest.approx(1.96 * width, rel=0.03)


def test_getdist_reproduces_bounds_and_limits_of_report():
    params = {
        "a": {"prior": [-1, 1], "latex": r"a\!'"},
        "b": {"prior": {"dist": "loguniform", "a": 1, "b": 10}},
        "size": {"derived": "lambda a: abs(a)", "min": 0},
    }
    likelihood = {"plain": "lambda a, b: -((a / 0.1) ** 2 + ((b - 1) / 0.1) ** 2) / 2"}
    result = run_cobaya(build_decay_info() | {"likelihood": likelihood, "params": params})
    exact = result.marginals["exact"]
    statistics = getdist.loadMCSamples("chains/run", no_cache=True).getMargeStats()
    for name, marginal in exact.items():
        limit = statistics.parWithName(name).limits[1]
        assert (limit.lower, limit.upper) == pytest.approx(
            (marginal.lower95, marginal.upper95), abs=1e-6
        )
    assert exact["b"].limit == exact["size"].limit == "upper"
    assert statistics.parWithName("a").label == "a'"


def test_loading_sweep_without_row_files_names_its_csv():
    Path("old.sweep.json").write_text('{"theory_calls": 47}')
    with pytest.raises(InputError, match=r"old\.sweep\.csv"):
        load_result("old")


def test_get_sampler_supports_forecast_but_not_sweep():
    model = cobaya.get_model(
        {block: build_decay_info()[block] for block in ("likelihood", "params")}
    )
    sampler = get_sampler({FORECAST_SAMPLER: {"check": False}}, model)
    sampler.run()
    expected = forecast(build_decay_info(check=False))
    assert sampler.products()["result"].marginals == expected.marginals
    with pytest.raises(cobaya.LoggedError, match="whole input"):
        get_sampler({FORECAST_SAMPLER: {"configurations": {"all": GAUSSIAN_DATA}}}, model)
