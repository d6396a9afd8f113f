"""Small operations, timed against DerivKit and GetDist."""

from pathlib import Path

import numpy as np
from cobaya import get_model
from derivkit import ForecastKit
from emcee.autocorr import integrated_time

import cobaya_dali
from benchmarks.timing import measure_seconds_per_call, print_row, run_python_script, time_call
from cobaya_dali.dali.modes import find_dali_modes
from cobaya_dali.dali.slices import build_slices
from cobaya_dali.sampling.sampler import sample_posterior
from tests.reference.random_models import build_random_model, wrap_with_named_arguments
from tests.reference.reference_posteriors import compute_kish_size

PARAMETER_COUNT = 8
# The options with which DerivKit makes the fewest calls.
MINIMAL_STENCIL = {"method": "finite", "num_points": 3}


def _build_forecast_kit(function, model):
    """Return DerivKit's forecaster for `function`, with the fiducial and errors of `model`."""
    return ForecastKit(function, np.zeros(len(model.names)), np.eye(len(model.mixing)))


def _count_derivkit_calls(model, **options):
    """Return the number of calls of `model` that DerivKit's DALI tensors take."""
    points = []

    def evaluate(point):
        points.append(point)
        return model(point)

    _build_forecast_kit(evaluate, model).dali(**options)
    return len(points)


def benchmark_calls():
    """Count the theory calls for 8 parameters."""
    model = build_random_model(301, n=PARAMETER_COUNT)
    steps = dict(zip(model.names, 1e-3 * np.sqrt(np.diag(model.covariance))))
    print_row(
        "whole forecast, explicit steps",
        model.run_forecast(steps=steps, cheap=False).theory_calls,
        f"DerivKit, minimal: {_count_derivkit_calls(model, **MINIMAL_STENCIL)}",
    )
    print_row(
        "whole forecast, automatic steps",
        model.run_forecast(cheap=False).theory_calls,
        f"DerivKit, default: {_count_derivkit_calls(model)}",
    )


def benchmark_likelihood():
    """Time one DALI log-likelihood, for 8 parameters."""
    model = build_random_model(301, n=PARAMETER_COUNT)
    params = {name: {"prior": list(bounds)} for name, bounds in zip(model.names, model.bounds.T)}
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal(np.zeros(PARAMETER_COUNT), model.covariance, 5000)

    def time_likelihood(likelihood):
        cobaya_model = get_model({"likelihood": likelihood, "params": params})
        return measure_seconds_per_call(cobaya_model.loglikes, points)

    tensors = model.run_forecast(check=False).tensors
    seconds = time_likelihood({"cobaya_dali.DALI": {"tensors": tensors}})
    overhead_seconds = time_likelihood({"one": None})
    kit = _build_forecast_kit(model, model)
    peer_tensors = kit.dali(**MINIMAL_STENCIL)
    peer_seconds = measure_seconds_per_call(
        lambda point: kit.logposterior_dali(theta=point, dali=peer_tensors), points
    )
    print_row(
        "model.loglikes, minus that of `one`",
        f"{1e6 * (seconds - overhead_seconds):.1f} us",
        f"DerivKit: {1e6 * peer_seconds:.1f} us",
        "3 times faster",
    )


def _forecast_curved_degeneracy():
    """Forecast seven parameters that each equal the square of the first, to 0.1 of its width."""
    names = [f"p{index}" for index in range(PARAMETER_COUNT)]
    function = wrap_with_named_arguments(
        lambda x: np.concatenate([x[:1], 10 * (x[1:] - x[0] ** 2)]), names
    )
    priors = dict.fromkeys(names, (-30, 30))
    fiducial = dict.fromkeys(names, 0)
    return cobaya_dali.forecast(function, fiducial, errors=1, priors=priors, check=False)


def _forecast_random_model(seed, strength):
    model = build_random_model(seed, n=PARAMETER_COUNT, strength=strength, bounded=False)
    return model.run_forecast(check=False)


def _measure_sampling_rate(posterior):
    """Return the effective samples per second of a DALI `posterior`, including the mode search."""

    def draw_samples():
        modes = find_dali_modes(posterior)
        return sample_posterior(posterior.compute_chi2, modes, np.random.default_rng(0))

    samples, seconds = time_call(draw_samples)
    return samples.effective_size / seconds


def _measure_derivkit_sampling_rate(posterior):
    """Return the same for the faster of DerivKit's importance sampler and its emcee sampler."""
    kit = ForecastKit(np.array, posterior.center, np.eye(PARAMETER_COUNT))
    tensors = posterior.tensors
    options = {
        "dali": {1: (tensors.F,), 2: (tensors.G, tensors.H)},
        "names": posterior.names,
        "labels": posterior.names,
        "seed": 0,
        "sampler_bounds": list(zip(posterior.priors.lower, posterior.priors.upper)),
    }
    samples, importance_seconds = time_call(kit.getdist_dali_importance, **options)
    chain, emcee_seconds = time_call(kit.getdist_dali_emcee, n_steps=4000, burn=1000, **options)
    walkers = np.stack([walker.samples for walker in chain.getSeparateChains()], axis=1)
    emcee_size = chain.numrows / integrated_time(walkers, tol=0).max()
    return max(compute_kish_size(samples.weights) / importance_seconds, emcee_size / emcee_seconds)


def benchmark_sampling():
    """Measure effective samples per second, and time the slice scan, for 8 parameters."""
    for label, result, target in (
        ("nearly Gaussian", _forecast_random_model(304, 0.02), "3 times"),
        ("curved", _forecast_random_model(309, 0.35), ""),
        ("thin curved degeneracy", _forecast_curved_degeneracy(), "20 times"),
        ("non-monotonic", _forecast_random_model(308, 0.35), "20 times"),
        ("non-monotonic", _forecast_random_model(312, 0.35), "20 times"),
    ):
        diagnostics = result.outcome.diagnostics
        posterior = diagnostics.posterior
        print_row(
            f"{label} (modes found: {len(diagnostics.modes)})",
            f"{_measure_sampling_rate(posterior):,.0f} / s",
            f"DerivKit's faster: {_measure_derivkit_sampling_rate(posterior):,.0f} / s",
            target,
        )
    _, seconds = time_call(
        lambda: [plane.find_concavity_onset() for plane in build_slices(posterior)]
    )
    print_row("scan of 28 slices", f"{seconds:.3f} s", target="under one CAMB evaluation")


def benchmark_comparison():
    """Time `compare` on a million rows of 8 parameters against GetDist, each in a new process."""
    model = build_random_model(304, n=PARAMETER_COUNT, strength=0.02, bounded=False)
    cobaya_dali.save_tensors(model.run_forecast(check=False).tensors, "model.npz")
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal(np.zeros(PARAMETER_COUNT), model.covariance, 10**6)
    np.savetxt("long.txt", np.column_stack([np.ones((len(points), 2)), points]), fmt="%.8g")
    Path("long.paramnames").write_text("\n".join(model.names))
    run = run_python_script(
        "import cobaya_dali; cobaya_dali.compare('model.npz', 'long', burn_in=0).save('out')"
    )
    peer_run = run_python_script(
        "from getdist import loadMCSamples, plots; plotter = plots.get_subplot_plotter();"
        "plotter.triangle_plot(loadMCSamples('./long', no_cache=True), filled=True);"
        "plotter.export('out.png')"
    )
    print_row(
        "load, compare, plot and write",
        f"{run.wall_seconds:.1f} s",
        f"GetDist: {peer_run.wall_seconds:.1f} s",
        "at most twice",
    )


def benchmark_imports():
    """Time the import of the package, after that of Cobaya."""
    for statement in ("import cobaya_dali", "from cobaya_dali import Forecast, MockCMB"):
        script = (
            "import cobaya; from time import time;"
            f"start = time(); {statement}; print(time() - start)"
        )
        seconds = min(float(run_python_script(script).output) for _ in range(3))
        print_row(statement, f"{seconds:.3f} s", target="< 0.2 s")
