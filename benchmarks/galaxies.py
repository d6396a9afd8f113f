"""The mock galaxy surveys, against the errors of an independent code and of the collaborations."""

import getdist
from cobaya import get_model

import cobaya_dali
from benchmarks.timing import (
    measure_seconds_per_call,
    print_row,
    run_cobaya_process,
    select_model_blocks,
)
from cobaya_dali.cobaya_interface.model.probe import resolve_mock_fiducial
from tests.reference.example_inputs import compute_chain_chi2_errors, load_forecast_example
from tests.reference.galaxy_forecasts import (
    EUCLID_FISHER_ERRORS,
    EUCLID_PARAMETERS,
    LSST_DARK_ENERGY_ERRORS,
    build_euclid_info,
    build_lsst_info,
    compute_fisher_errors,
)

# Options of Cobaya's `mcmc` for a chain of fixed length.
MCMC_OPTIONS = {"Rminus1_stop": 0, "max_samples": 40_000, "oversample_power": 0, "seed": 0}


def benchmark_euclid():
    """Compare Fisher errors, and time cobaya-run with `check: false` and no figures."""
    for case, expected_errors in EUCLID_FISHER_ERRORS.items():
        info = build_euclid_info(*case, check=False, plots=False, cache=False)
        seconds = run_cobaya_process(info).cpu_seconds
        marginals = cobaya_dali.load_result(info["output"]).marginals["fisher"]
        deviations = [
            marginals[name].std / expected - 1
            for name, expected in zip(EUCLID_PARAMETERS, expected_errors)
        ]
        measured = f"{max(deviations, key=abs):+.1%}, {seconds:.1f} s"
        print_row(", ".join(case), measured, target="3%, 15 s")


def benchmark_euclid_shear():
    """Compare the example's posterior with `mcmc` on its emulator, which CAMB then validates."""
    info = load_forecast_example("euclid_shear")
    seconds = run_cobaya_process(info).cpu_seconds
    prefix = info["output"]
    result = cobaya_dali.load_result(prefix)
    chain_prefix = f"{prefix}_mcmc"
    mcmc_info = info | {
        "theory": {"cobaya_dali.Emulator": {"file": f"{prefix}.emulator.npz"}},
        "sampler": {"mcmc": {"covmat": f"{prefix}.covmat", **MCMC_OPTIONS}},
        "output": chain_prefix,
    }
    run_cobaya_process(mcmc_info)
    chain = getdist.loadMCSamples(chain_prefix, no_cache=True, settings={"ignore_rows": 0.1})
    print_row("the forecast", f"{result.theory_calls} calls, {seconds:.0f} s", target="180 s")
    for index, name in enumerate(result.parameters):
        marginal = result.marginals["exact"][name]
        mean_error = (marginal.mean - chain.mean(name)) / chain.std(name)
        width_error = marginal.std / chain.std(name) - 1
        print_row(
            name,
            f"{mean_error:+.3f} sigma, {width_error:+.1%}",
            f"{chain.getEffectiveSamples(index):.0f} samples",
            "0.1 sigma, 10%",
        )
    _, chi2_errors = compute_chain_chi2_errors(info, chain_prefix, 200)
    print_row("the chain's chi-square against real CAMB", f"rms {chi2_errors.std():.3f}")


def benchmark_lsst():
    """Divide the errors on w and wa under the DESC's priors by the published ones."""
    for preset, expected in LSST_DARK_ENERGY_ERRORS.items():
        w_ratio, wa_ratio = compute_fisher_errors(build_lsst_info(preset), ("w", "wa")) / expected
        print_row(preset, f"{w_ratio:.2f}, {wa_ratio:.2f}", target="0.88 to 1.25")


def benchmark_photometric_likelihood():
    """Time one ln L of 10 + 10 bins through Cobaya, when only nuisance parameters change."""
    model = get_model(select_model_blocks(build_euclid_info("3x2pt", "pessimistic")))
    fiducial = resolve_mock_fiducial(model)
    points = [
        fiducial | {"b_3": 1.27 + 1e-5 * index, "A_IA": 1.7 + 1e-3 * index} for index in range(100)
    ]
    seconds = measure_seconds_per_call(model.loglike, points)
    print_row("ln L", f"{1e3 * seconds:.2f} ms", target="2 ms")
