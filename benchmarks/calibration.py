"""The verdict and the exact posterior of the calibration models, against reference posteriors.

The environment variable MODELS, a space-separated list of model numbers, selects other models than
the reported ones, and prints a line for each.
"""

import os
import warnings
from dataclasses import dataclass

import numpy as np

from benchmarks.timing import print_row, run_cobaya_process, time_call
from cobaya_dali import ForecastError
from tests.reference.example_inputs import load_forecast_example
from tests.reference.physical_models import build_physical_model
from tests.reference.reference_posteriors import (
    MAX_DISCREPANCY,
    MODEL_NUMBERS,
    compute_weighted_moments,
    load_reference_posteriors,
)

# Thresholds were tuned on the even tens, and the odd tens are reported.
REPORTED_NUMBERS = [number for number in MODEL_NUMBERS if number // 10 % 2]
# Fisher is clearly wrong beyond these errors: in sigma for a mean, and as a fraction for a width.
MAX_FISHER_ERRORS = [0.3, 0.25]
# The same limit for the exact posterior, on both means and widths.
MAX_EXACT_ERROR = 0.1


@dataclass(frozen=True)
class CalibrationRun:
    """One forecast, compared with its reference posterior.

    Each `_errors` array is the largest error of a mean in sigma, then of a width as a fraction.
    """

    parameter_count: int
    is_converged: bool
    is_fisher_valid: bool
    exact_errors: np.ndarray
    stated_errors: np.ndarray
    fisher_errors: np.ndarray
    log_evidence_error: float
    call_count: int
    seconds: float


def _compute_moment_errors(mean, std, reference):
    """Return the largest error of a mean in sigma, and the largest fractional error of a width."""
    reference_mean = np.array(reference["mean"])
    reference_std = np.array(reference["std"])
    mean_error = np.abs((mean - reference_mean) / reference_std).max()
    width_error = np.abs(std / reference_std - 1).max()
    return np.array([mean_error, width_error])


def _run_model(number, reference, settings):
    """Return the `CalibrationRun` of one model, or None if the forecast raises ForecastError."""
    model = build_physical_model(number)
    try:
        result, seconds = time_call(model.run_forecast, **settings)
    except ForecastError as error:
        print(f"    {number} {model.family}: failed: {error}")
        return None
    assert list(result.parameters) == list(model.names)
    exact = result.summary()["exact"]
    samples = result.outcome.reference_posterior.samples
    fisher = result.outcome.diagnostics.posterior
    run = CalibrationRun(
        parameter_count=len(model.names),
        is_converged=exact["converged"],
        is_fisher_valid=result.verdict.fisher == "valid",
        exact_errors=_compute_moment_errors(samples.mean, samples.std, reference),
        stated_errors=np.array([exact["mean_error"], exact["width_error"]]),
        fisher_errors=_compute_moment_errors(fisher.mean, fisher.std, reference),
        log_evidence_error=abs(exact["log_evidence"] - reference["log_evidence"]),
        call_count=exact["calls"],
        seconds=seconds,
    )
    if "MODELS" in os.environ or not run.is_converged or run.exact_errors.max() > MAX_EXACT_ERROR:
        print(
            f"    {number} {model.family} ({run.parameter_count}):",
            "off {:.3f} {:.3f},".format(*run.exact_errors),
            "stated {:.3f} {:.3f},".format(*run.stated_errors),
            f"ln Z {run.log_evidence_error:.2f}, {run.call_count} calls, {seconds:.1f} s,",
            f"{result.verdict.fisher}, {exact['trouble'] or ''}",
            flush=True,
        )
    return run


def _run_calibration(**settings):
    """Run every selected model that has a confirmed reference, and print the statistics."""
    numbers = REPORTED_NUMBERS
    if "MODELS" in os.environ:
        numbers = [int(number) for number in os.environ["MODELS"].split()]
    attempts = [
        _run_model(number, reference, settings)
        for number, reference in load_reference_posteriors().items()
        if number in numbers and reference["gap"] < MAX_DISCREPANCY
    ]
    runs = [run for run in attempts if run is not None]
    print_row("models with a confirmed reference posterior", f"{len(attempts)} of {len(numbers)}")

    wrong_fisher_runs = [run for run in runs if (run.fisher_errors > MAX_FISHER_ERRORS).any()]
    false_valid_count = sum(run.is_fisher_valid for run in wrong_fisher_runs)
    print_row(
        "clearly wrong Fisher forecasts called valid",
        f"{false_valid_count} of {len(wrong_fisher_runs)}",
        target="none",
    )

    converged = [run for run in runs if run.is_converged]
    print_row("converged", f"{len(converged) / len(attempts):.1%}", target="95%")
    inaccurate_count = sum(run.exact_errors.max() > MAX_EXACT_ERROR for run in converged)
    print_row("converged, and off by 0.1 sigma or 10%", inaccurate_count, target="none")
    coverage = np.mean([(run.exact_errors <= 2 * run.stated_errors).all() for run in converged])
    print_row("converged, and within twice the stated errors", f"{coverage:.1%}", target="95%")
    mean_error, width_error = np.max([run.exact_errors for run in converged], axis=0)
    log_evidence_error = np.max([run.log_evidence_error for run in converged])
    print_row(
        "worst converged",
        f"{mean_error:.3f} sigma, {width_error:.1%}",
        f"ln Z off by {log_evidence_error:.3f}",
        "0.1 in ln Z",
    )

    median_calls = np.median([run.call_count for run in runs])
    print_row("median calls", f"{median_calls:.0f}", target="160 if not cheap")
    median_seconds = np.median([run.seconds for run in runs if run.parameter_count <= 6])
    print_row("median time, up to 6 parameters", f"{median_seconds:.1f} s", target="10 s if cheap")


def benchmark_cheap():
    """Run the calibration models with default options."""
    _run_calibration()


def benchmark_costly():
    """Run the calibration models with `cheap: false`."""
    _run_calibration(cheap=False)


def benchmark_readme():
    """Time the README's example through cobaya-run, with its figures."""
    run = run_cobaya_process(load_forecast_example("hz_wcdm"))
    print_row("hz_wcdm.yaml", f"{run.wall_seconds:.1f} s", target="15 s")


def _run_nautilus(model):
    """Return the mean, the standard deviation and the run time of nautilus with its defaults."""
    from nautilus import Sampler

    lower, upper = model.bounds.T
    sampler = Sampler(
        lambda unit_point: lower + (upper - lower) * unit_point,
        lambda point: model.compute_loglike(point[None])[0],
        n_dim=len(lower),
        seed=0,
    )
    _, seconds = time_call(sampler.run)
    points, log_weights, _ = sampler.posterior()
    return *compute_weighted_moments(points, np.exp(log_weights)), seconds


def _format_time_and_errors(mean, std, seconds, reference):
    mean_error, width_error = _compute_moment_errors(mean, std, reference)
    return f"{seconds:.1f} s, {mean_error:.3f} sigma, {width_error:.1%}"


def benchmark_nautilus():
    """Compare with nautilus, on one small model from each of four families."""
    warnings.simplefilter("ignore")
    references = load_reference_posteriors()
    for number in (10, 12, 14, 18):
        model = build_physical_model(number)
        result, seconds = time_call(model.run_forecast)
        samples = result.outcome.reference_posterior.samples
        print_row(
            f"{model.family}, {len(model.names)} parameters",
            _format_time_and_errors(samples.mean, samples.std, seconds, references[number]),
            _format_time_and_errors(*_run_nautilus(model), references[number]),
            "twice as fast",
        )
