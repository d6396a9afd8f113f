"""The time of each feature through cobaya-run and through Python, on a small and a large input."""

import shutil
from pathlib import Path

import numpy as np
from cobaya.yaml import yaml_dump_file

import cobaya_dali
from benchmarks.timing import (
    PACKAGES_PATH,
    print_row,
    run_cobaya_process,
    run_python_script,
    time_call,
)
from cobaya_dali.report.figures.saving import save_figure
from cobaya_dali.report.summary.marginals import compute_marginal_limits
from tests.reference.example_inputs import FORECAST_COMPONENT, load_forecast_example

OUTPUT_DIRECTORY = Path("interfaces")
# The length of the chain that `Compare` reads.
CHAIN_ROW_COUNT = 10**6
# The sampler options that require `sweep()` in place of `forecast()` in Python.
SWEEP_OPTIONS = {"sweep", "models"}


def _time_python_statement(statement):
    """Return the wall seconds of a new process, so that both interfaces include their imports."""
    script = f"from cobaya.yaml import *; from cobaya_dali import *; {statement}"
    return run_python_script(script).wall_seconds


def _time_both_interfaces(label, info, statement):
    """Print the times of cobaya-run on `info` and of the equivalent Python `statement`."""
    yaml_seconds = run_cobaya_process(info).wall_seconds
    python_seconds = _time_python_statement(statement)
    print_row(label, f"YAML {yaml_seconds:.1f} s", f"Python {python_seconds:.1f} s")


def _time_forecasts(info, feature_settings):
    """Time each feature from an empty cache. cobaya-run writes all files, and Python none."""
    for feature, settings in feature_settings.items():
        feature_info = info | {
            "sampler": {FORECAST_COMPONENT: settings},
            "output": f"{OUTPUT_DIRECTORY}/{feature}/run",
        }
        yaml_dump_file("python.yaml", feature_info, error_if_exists=False)
        function = "sweep" if SWEEP_OPTIONS & settings.keys() else "forecast"
        _time_both_interfaces(feature, feature_info, f"{function}(yaml_load_file('python.yaml'))")
    run = run_cobaya_process(info | {"output": f"{OUTPUT_DIRECTORY}/ranks/run"}, rank_count=2)
    print_row("forecast on two ranks", f"YAML {run.wall_seconds:.1f} s")


def _time_saved_results():
    """Time `load_result`, `Overlay` and `Compare` on the files that `_time_forecasts` wrote."""
    prefix = f"{OUTPUT_DIRECTORY}/forecast/run"
    result, seconds = time_call(cobaya_dali.load_result, prefix)
    print_row("load_result", "", f"Python {seconds:.3f} s")

    runs = {str(row): f"{OUTPUT_DIRECTORY}/sweep/run.row{row}" for row in (1, 2, 3)}
    runs["one"] = prefix
    overlay_prefix = f"{OUTPUT_DIRECTORY}/overlay"
    overlay_sampler = {"cobaya_dali.Overlay": {"runs": runs, "results": overlay_prefix}}
    info = {"likelihood": {"one": None}, "sampler": overlay_sampler}
    _time_both_interfaces("an overlay of four", info, f"overlay({runs}).save('{overlay_prefix}')")

    chain_prefix = f"{OUTPUT_DIRECTORY}/long"
    samples = result.samples.chains["exact"].to_weighted_samples(result.parameters)
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal(samples.mean, samples.covariance, CHAIN_ROW_COUNT)
    table = np.column_stack([np.ones((CHAIN_ROW_COUNT, 2)), points])
    np.savetxt(f"{chain_prefix}.txt", table, fmt="%.8g")
    Path(f"{chain_prefix}.paramnames").write_text("\n".join(result.parameters))
    compare_options = {"tensors": f"{prefix}.tensors.npz", "chain": chain_prefix}
    info["sampler"] = {"cobaya_dali.Compare": compare_options}
    _time_both_interfaces("Compare with a million rows", info, f"compare(**{compare_options})")


def _time_all_features(info, **feature_settings):
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    _time_forecasts(info, {"forecast": {}, **feature_settings})
    _time_saved_results()


def benchmark_small_interfaces():
    """Time each feature on mock BAO in wCDM, with three parameters and a cheap theory."""
    info = load_forecast_example("hz_wcdm")
    survey = "cobaya_dali.MockBAO"
    info["likelihood"] = {survey: {"fiducial": {"H0": 70, "omegam": 0.3, "w": -1}}}
    _time_all_features(
        info,
        profiles={"profiles": ["omegam", "w"]},
        unmodelled={"unmodelled": {"params": {"omk": 0.01}}},
        models={"models": {"LCDM": {"w": -1}, "wCDM": None}},
        sweep={"sweep": {survey: {"errors_percent": [0.5, 1, 2]}}},
    )


def benchmark_large_interfaces():
    """Time each feature on Euclid's optimistic 3x2pt in w0-wa, with 19 parameters and CAMB."""
    info = load_forecast_example("euclid_3x2pt")
    survey = "cobaya_dali.MockPhotometric"
    info["likelihood"][survey]["preset"] = "euclid_optimistic"
    _time_all_features(
        info,
        profiles={"profiles": ["w", "wa"]},
        unmodelled={"unmodelled": {"params": {"mnu": 0.1}}},
        models={"models": {"wCDM": {"wa": 0}, "w0-wa": None}},
        sweep={"sweep": {survey: {"fsky": [0.2, 0.3, 0.4]}}},
    )


def benchmark_figures():
    """Time every limit and the triangle plot of Planck with DESI, as PNG and PDF, with imports."""
    info = load_forecast_example("planck_desi", plots=False) | {"packages_path": PACKAGES_PATH}
    run_cobaya_process(info)
    # These are source text, so that each new process imports only what its own task needs.
    package_statement = (
        f"from {compute_marginal_limits.__module__} import compute_marginal_limits;"
        f"from {save_figure.__module__} import save_figure;"
        "[compute_marginal_limits("
        "{name: (marginal.mean, marginal.std) for name, marginal in marginals.items()},"
        " result.samples, kind) for kind, marginals in result.marginals.items()];"
        "save_figure(result.plot(), 'package')"
    )
    getdist_statement = (
        "from getdist import plots; roots = result.getdist();"
        "[roots[kind].getMargeStats() for kind in result.samples.chains];"
        "plotter = plots.get_subplot_plotter(); del roots['fisher_bounded'];"
        "names = result.samples.default_parameters;"
        "plotter.triangle_plot(list(roots.values()), names, filled=True);"
        "plotter.export('getdist.png'); plotter.export('getdist.pdf')"
    )

    def time_with_loading(statement):
        script = f"result = load_result('{info['output']}'); {statement}"
        return min(_time_python_statement(script) for _ in range(3))

    load_seconds = time_with_loading("")
    print_row(
        "beyond loading the result",
        f"{time_with_loading(package_statement) - load_seconds:.1f} s",
        f"GetDist's triangle: {time_with_loading(getdist_statement) - load_seconds:.1f} s",
    )
