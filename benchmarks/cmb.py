"""Experiment B with CAMB, its lensing noise, and the CMB likelihood alone."""

import shutil
from pathlib import Path

import numpy as np

import cobaya_dali
from benchmarks.timing import (
    measure_seconds_per_call,
    print_row,
    read_run_summary,
    run_cobaya_process,
    time_call,
)
from cobaya_dali.physics.cmb.lensing_reconstruction import Reconstruction
from cobaya_dali.physics.cmb.spectra import SPECTRUM_NAMES, CMBSpectra, SpectrumLayout
from tests.reference.dali_paper import compute_fiducial_spectra, compute_instrument_noise
from tests.reference.example_inputs import FORECAST_COMPONENT, load_forecast_example

# The lmax of the paper's experiments, to which the targets apply.
PAPER_LMAX = 5000
CACHE_DIRECTORY = "chains/theory_cache"


def benchmark_spectra():
    """Time the lensing noise and one chi-square, for three values of lmax."""
    for lmax in (2500, PAPER_LMAX, 10_000):
        has_target = lmax == PAPER_LMAX
        lensed, unlensed, camb_seconds = compute_fiducial_spectra(lmax)
        noise = compute_instrument_noise(1, lmax)
        temperature_lmax = min(lmax, 3000)
        reconstruction = Reconstruction(temperature=(2, temperature_lmax), polarisation=(2, lmax))
        lensing_noise, seconds = time_call(reconstruction.compute_noise, lensed, unlensed, noise)
        print_row(
            f"iterated lensing noise, lmax {lmax}",
            f"{seconds:.1f} s",
            f"one CAMB evaluation: {camb_seconds:.1f} s",
            "<= 12 s (CLASS_delens: 120 s)" if has_target else "",
        )

        mock = np.concatenate([lensed[name] for name in SPECTRUM_NAMES])
        layout = SpectrumLayout(SPECTRUM_NAMES, lmax)
        sources = dict(zip(SPECTRUM_NAMES, SPECTRUM_NAMES))
        noise["pp"] = lensing_noise["mv"]
        ranges = {"tt": (30, temperature_lmax), "te": (30, lmax), "ee": (30, lmax), "pp": (2, lmax)}
        measurement = CMBSpectra(mock, layout, sources, noise, ranges, 0.6)
        seconds = measure_seconds_per_call(measurement.chi2, [mock * 1.001] * 1000)
        print_row(
            f"chi-square of T, E and lensing, lmax {lmax}",
            f"{1e6 * seconds:.0f} us",
            target="<= 60 us" if has_target else "",
        )


def _read_theory_calls():
    return read_run_summary("chains/experiment_b")["theory_calls"]


def _build_experiment_b_info(**settings):
    """Return the example's input with automatic steps."""
    info = load_forecast_example("experiment_b", **settings)
    del info["sampler"][FORECAST_COMPONENT]["steps"]
    return info


def _run_with_empty_cache(rank_count):
    shutil.rmtree("chains", ignore_errors=True)
    return run_cobaya_process(_build_experiment_b_info(), rank_count)


def benchmark_experiment():
    """Time Experiment B with automatic steps through cobaya-run, in units of one CAMB call."""
    _, _, camb_seconds = compute_fiducial_spectra()
    parallel_run = _run_with_empty_cache(rank_count=2)
    serial_run = _run_with_empty_cache(rank_count=0)
    print_row(
        f"whole run, {_read_theory_calls()} calls",
        f"{serial_run.cpu_seconds / camb_seconds:.1f} units, {serial_run.peak_megabytes:.0f} MB",
        f"one unit: {camb_seconds:.2f} s",
        "88 calls",
    )
    print_row(
        "time on two ranks over that on one",
        f"{parallel_run.wall_seconds / serial_run.wall_seconds:.2f}",
        f"one rank: {serial_run.wall_seconds:.0f} s",
        "<= 0.6",
    )
    cached_run = run_cobaya_process(_build_experiment_b_info(plots=False))
    print_row(
        f"rerun without plots, {_read_theory_calls()} calls",
        f"{cached_run.cpu_seconds / camb_seconds:.1f} units",
        target="no call, < 4",
    )


def benchmark_sweep():
    """Sweep twenty noise levels for Experiment B's model."""
    noise_levels = np.geomspace(0.5, 10, 20).round(2).tolist()
    grid = {"cobaya_dali.MockCMB": {"noise_uk_arcmin": noise_levels}}
    info = _build_experiment_b_info()
    first_sweep = cobaya_dali.sweep(info, grid, cache=CACHE_DIRECTORY)
    print_row(
        "theory calls beyond those that `experiment` cached",
        first_sweep.theory_calls,
        "FisherLens: 5,460",
    )
    cached_sweep, seconds = time_call(cobaya_dali.sweep, info, grid, cache=CACHE_DIRECTORY)
    print_row("theory calls in all", len(list(Path(CACHE_DIRECTORY).glob("*/*/*.npz"))))
    print_row(
        "time per row, with theory and lensing noise cached", f"{seconds / len(noise_levels):.2f} s"
    )
    cached_sweep.save("chains/noise_sweep")
