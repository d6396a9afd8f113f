"""Time, memory and theory calls against the size of the problem and the number of ranks."""

import functools
import time
from pathlib import Path

import numpy as np
from cobaya.theory import Theory

import cobaya_dali
from benchmarks.timing import print_row, read_run_summary, run_cobaya_process, run_python_script
from tests.reference.example_inputs import FORECAST_COMPONENT
from tests.reference.random_models import build_random_model, wrap_with_named_arguments

# Pairs of (parameter count, observable count).
PROBLEM_SIZES = ((2, 30), (8, 30), (8, 330_000), (20, 1000), (64, 300))
# The duration of one call of a delayed model.
DELAY_SECONDS = 0.5
# Each call of a delayed model appends its start time to this file.
TIMESTAMP_FILE = Path("timestamps.txt")
# The parameters of the section `many_parameters`.
SLOW_NAMES = [f"s{index}" for index in range(20)]
FAST_NAMES = [f"f{index}" for index in range(150)]
# That section's target is fewer theory calls than this.
MANY_PARAMETERS_TARGET_CALLS = 200


@functools.cache
def _build_model(parameter_count, observable_count):
    """Return a model with per-parameter responses, whose cost is one small matrix product."""
    return build_random_model(
        405, n=parameter_count, observables=observable_count, strength=0.08, bounded=True
    )


def __getattr__(name):
    """Return the function `model_N_M` or `delayed_N_M`, of N parameters and M observables.

    A YAML file can refer to a function only by its name in a module.
    """
    kind, *size = name.split("_")
    if kind not in ("model", "delayed"):
        raise AttributeError(name)
    model = _build_model(*map(int, size))

    def evaluate_with_delay(point):
        with TIMESTAMP_FILE.open("a") as stream:
            print(time.time(), file=stream)
        time.sleep(DELAY_SECONDS)
        return model(point)

    return wrap_with_named_arguments(model if kind == "model" else evaluate_with_delay, model.names)


def build_scaling_info(kind, parameter_count, observable_count, **settings):
    """Return the Cobaya input for a function of `kind` "model" or "delayed"."""
    model = _build_model(parameter_count, observable_count)
    function_name = f"{kind}_{parameter_count}_{observable_count}"
    likelihood_options = {
        "function": f"benchmarks.scaling:{function_name}",
        "errors": 1,
        "fiducial": dict.fromkeys(model.names, 0),
    }
    return {
        "likelihood": {"cobaya_dali.GaussianData": likelihood_options},
        "params": {
            name: {"prior": bounds.tolist()} for name, bounds in zip(model.names, model.bounds.T)
        },
        "sampler": {FORECAST_COMPONENT: {"plots": False, **settings}},
        "output": f"{function_name}/run",
    }


def _measure_python_forecast(parameter_count, observable_count, **settings):
    """Return the time of `forecast()` and the peak memory of its process, as text."""
    arguments = f"'model', {parameter_count}, {observable_count}, **{settings}"
    run = run_python_script(
        "from benchmarks import scaling, timing; from cobaya_dali import forecast;"
        f"info = scaling.build_scaling_info({arguments});"
        "print(timing.time_call(forecast, info)[1])"
    )
    seconds = float(run.output.split()[-1])
    return f"{seconds:.1f} s, {run.peak_megabytes:.0f} MB"


def benchmark_sizes():
    """Time forecast(), all of cobaya-run, and `check: false`, in new processes without plots."""
    for size in PROBLEM_SIZES:
        run = run_cobaya_process(build_scaling_info("model", *size, cache=False))
        print_row(
            "{} parameters, {:,} observables".format(*size),
            _measure_python_forecast(*size),
            f"cobaya-run: {run.wall_seconds:.1f} s, {run.peak_megabytes:.0f} MB",
            f"check: false: {_measure_python_forecast(*size, check=False)}",
        )


class WeaklyQuadraticTheory(Theory):
    """One output x + 0.01 x^2 for each slow parameter x."""

    params = dict.fromkeys(SLOW_NAMES)

    def calculate(self, state, want_derived=True, **params):
        x = np.array([params[name] for name in SLOW_NAMES])
        state["signal"] = x + 0.01 * x * x

    def get_signal(self):
        return self.current_state["signal"]


class LinearNuisanceProbe(cobaya_dali.Probe):
    """That theory's output plus a random linear map of the fast parameters, with unit errors."""

    params = dict.fromkeys(FAST_NAMES)
    _mixing = np.random.default_rng(0).normal(size=(len(SLOW_NAMES), len(FAST_NAMES))) / 12

    def get_requirements(self):
        return {"signal": None}

    def observables(self, **params):
        return self.provider.get_signal() + self._mixing @ [params[name] for name in FAST_NAMES]

    def measurement(self, mock):
        return cobaya_dali.Gaussian(mock, 1)


def benchmark_many_parameters():
    """Count the theory calls of an emulated posterior with 20 slow and 150 fast parameters."""
    params = {name: {"prior": [-15, 15]} for name in SLOW_NAMES}
    params |= {name: {"prior": {"dist": "norm", "loc": 0, "scale": 1}} for name in FAST_NAMES}
    probe_options = {"external": LinearNuisanceProbe, "fiducial": dict.fromkeys(params, 0)}
    info = {
        "theory": {"signal": {"external": WeaklyQuadraticTheory}},
        "likelihood": {"probe": probe_options},
        "params": params,
    }
    call_count = cobaya_dali.forecast(info, exact=True, cheap=False, tolerance=0.1).theory_calls
    print_row(
        "theory calls",
        call_count,
        target=f"< {MANY_PARAMETERS_TARGET_CALLS}",
        is_missed=call_count >= MANY_PARAMETERS_TARGET_CALLS,
    )


def benchmark_tables():
    """Time the reading of a covariance of 325 MB, in a new process for each reader."""
    with open("covariance.txt", "w") as stream:
        for row in range(3600):
            np.savetxt(stream, np.cos(np.arange(3600.0) * row)[None] ** 2)

    def measure_reader(module, function):
        run = run_python_script(f"from {module} import {function}; {function}('covariance.txt')")
        return f"{run.wall_seconds:.1f} s, {run.peak_megabytes:.0f} MB"

    print_row(
        "read, with the imports",
        measure_reader("cobaya_dali.io.tables.table", "read_numeric_table"),
        f"np.loadtxt: {measure_reader('numpy', 'loadtxt')}",
        "1.5 times",
    )
    Path("covariance.txt").unlink()


def _measure_call_rate(rank_count):
    """Return the theory calls per second of a delayed model's stencil on `rank_count` ranks."""
    TIMESTAMP_FILE.unlink(missing_ok=True)
    steps = dict.fromkeys(_build_model(8, 30).names, 1e-3)
    info = build_scaling_info("delayed", 8, 30, steps=steps, check=False, cache=False)
    run_cobaya_process(info, rank_count)
    seconds = np.ptp(np.loadtxt(TIMESTAMP_FILE)) + DELAY_SECONDS
    return read_run_summary(info["output"])["theory_calls"] / seconds


def benchmark_ranks():
    """Measure the MPI speed-up of the stencil of a theory that sleeps, for 8 parameters."""
    serial_rate = _measure_call_rate(1)
    speedup = _measure_call_rate(16) / serial_rate
    print_row("rate on 16 ranks over that on one", f"{speedup:.1f}", target=">= 10")
