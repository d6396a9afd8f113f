"""CMB forecasts with foregrounds, delensing and the lensing covariance, against other codes."""

import shutil

import numpy as np
from cobaya import get_model

import cobaya_dali
from benchmarks.timing import (
    DATA_DIRECTORY,
    measure_seconds_per_call,
    print_row,
    read_run_summary,
    run_cobaya_process,
    select_model_blocks,
)
from cobaya_dali.cobaya_interface.model.probe import compute_mock_point
from tests.reference.cmb_forecasts import (
    SAT_FISHER_ERRORS,
    SAT_R_UPPER_LIMIT,
    build_white_noise_sat_info,
)
from tests.reference.example_inputs import (
    FORECAST_COMPONENT,
    compute_chain_chi2_errors,
    load_forecast_example,
)

MOCK_CMB = "cobaya_dali.MockCMB"
OUTPUT_DIRECTORY = "cmb_foregrounds"
OUTPUT_PREFIX = f"{OUTPUT_DIRECTORY}/run"
S4_CACHE_DIRECTORY = "s4_cache"
# The noise, bins and Fisher matrix of hdfisher (arXiv:2309.03021) for CMB-S4.
HDFISHER_DIRECTORY = DATA_DIRECTORY / "delensing"
# The target for the number of theory calls of the SO SAT forecast.
SAT_TARGET_CALLS = 20


def _build_hdfisher_info(**options):
    """Return the CMB-S4 example with hdfisher's noise and bins, and these MockCMB `options`."""
    info = load_forecast_example("cmb_s4", check=False)
    noise_path = str(HDFISHER_DIRECTORY / "s4_coaddf090f150_cmb_noise_cls_lmax5000.txt")
    lensing_noise_path = str(HDFISHER_DIRECTORY / "s4_lmin30lmax5000Lmax3000_nlkk.txt")
    info["likelihood"][MOCK_CMB] |= {
        "noise_files": {
            "tt": {"file": noise_path, "column": 2},
            "ee": {"file": noise_path, "column": 4},
        },
        "lensing_noise": {"file": lensing_noise_path, "column": 2, "convention": "convergence"},
        "bin_edges": str(HDFISHER_DIRECTORY / "bin_edges.txt"),
        **options,
    }
    return info


def _read_hdfisher_errors():
    fisher = np.loadtxt(next(HDFISHER_DIRECTORY.glob("*_fisher.txt")))
    return np.sqrt(np.diag(np.linalg.inv(fisher)))


def _compute_s4_errors(**options):
    """Return the Fisher errors by parameter name, for these MockCMB `options`."""
    result = cobaya_dali.forecast(_build_hdfisher_info(**options), cache=S4_CACHE_DIRECTORY)
    return {name: result.marginals["fisher"][name].std for name in result.parameters}


def _run_in_empty_directory(info):
    """Run `info` with cobaya-run, and return its summary and a description of its cost."""
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    run = run_cobaya_process(info | {"output": OUTPUT_PREFIX})
    summary = read_run_summary(OUTPUT_PREFIX)
    cost = f"{summary['theory_calls']} calls, {run.cpu_seconds:.0f} s, {run.peak_megabytes:.0f} MB"
    return summary, cost


def _print_likelihood_time(info, target):
    """Time ln L alone, once the theory has run."""
    model = get_model(select_model_blocks(info))
    likelihood = model.likelihood[MOCK_CMB]
    model.loglike(compute_mock_point(model))
    params = likelihood.current_state["params"]
    points = [
        {name: value * (1 + 1e-4 * index) for name, value in params.items()} for index in range(50)
    ]
    seconds = measure_seconds_per_call(lambda point: likelihood.logp(**point), points)
    print_row("ln L", f"{1e3 * seconds:.2f} ms", target=target)


def benchmark_sat():
    """Forecast SO's small-aperture telescopes, with r and seven foreground parameters."""
    summary, cost = _run_in_empty_directory(build_white_noise_sat_info())
    print_row("the whole run", cost, target="60 s")
    call_count = summary["theory_calls"]
    is_missed = call_count > SAT_TARGET_CALLS
    print_row("theory calls", call_count, target=f"<= {SAT_TARGET_CALLS}", is_missed=is_missed)
    errors = [summary["marginals"]["fisher"][name]["std"] for name in summary["parameters"]]
    max_deviation = np.abs(np.divide(errors, SAT_FISHER_ERRORS) - 1).max()
    print_row("worst Fisher error", f"{max_deviation:.2%}", target="1%")
    upper_limit = summary["marginals"]["exact"]["r"]["upper95"]
    print_row("95% limit on r", f"{upper_limit:.5f}", SAT_R_UPPER_LIMIT, "3%")


def benchmark_s4():
    """Compare CMB-S4 with hdfisher, and measure the effect of each option."""
    errors = _compute_s4_errors()
    for (name, error), peer_error in zip(errors.items(), _read_hdfisher_errors()):
        peer = f"{peer_error:.4g} ({error / peer_error - 1:+.1%})"
        print_row(f"sigma({name})", f"{error:.4g}", peer, "5%")

    info = _build_hdfisher_info()
    info["sampler"][FORECAST_COMPONENT] |= {"cache": S4_CACHE_DIRECTORY, "plots": False}
    _, cost = _run_in_empty_directory(info)
    print_row("rerun from the cache", cost, target="60 s, 2 GB")

    gaussian_errors = _compute_s4_errors(lensing_covariance=False)
    for name, peer_change in {"nnu": "-4%", "ombh2": "-8%", "mnu": "-2%"}.items():
        change = gaussian_errors[name] / errors[name] - 1
        print_row(f"Gaussian covariance: sigma({name})", f"{change:+.1%}", peer_change)

    ranges = load_forecast_example("cmb_s4")["likelihood"][MOCK_CMB]["ell_ranges"] | {"bb": None}
    for label, options, peer_error in (
        ("lensed", {"delensed": False}, 0.0302),
        ("delensed", {}, 0.0296),
        ("unlensed", {"delensed": False, "lensed": False}, 0.0280),
    ):
        error = _compute_s4_errors(lensing_covariance=False, ell_ranges=ranges, **options)["nnu"]
        print_row(f"Gaussian, no BB, {label}: sigma(nnu)", f"{error:.4f}", peer_error)


def benchmark_lat():
    """Forecast SO's large-aperture telescope, with 8 cosmological and 12 nuisance parameters."""
    info = load_forecast_example("so_lat")
    _, cost = _run_in_empty_directory(info)
    print_row("the whole run", cost, target="100 calls, 600 s")
    _, chi2_errors = compute_chain_chi2_errors(info, OUTPUT_PREFIX, 60)
    print_row("chi-square rms against CAMB", f"{chi2_errors.std():.3f}")
    _print_likelihood_time(info, target="2 ms")


def benchmark_litebird():
    """Forecast LiteBIRD's 22 channels."""
    info = load_forecast_example("litebird")
    _, cost = _run_in_empty_directory(info)
    print_row("the whole run", cost)
    _print_likelihood_time(info, target="5 ms")
