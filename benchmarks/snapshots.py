"""Record the outputs of varied runs, to prove that a refactoring changes none of them.

    python -m benchmarks.snapshots record DIRECTORY     # before the change
    python -m benchmarks.snapshots compare DIRECTORY    # after it

Runs use the tests' simulated clock, so their results and call counts do not depend on the
machine's load. Results are compared bit for bit, so record and compare on one machine.
"""

# ruff: noqa: E402

import argparse
import contextlib
import hashlib
import json
import logging
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# These must precede the imports of NumPy and of the tests' modules.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import cobaya
import numpy as np
from cobaya.theory import Theory
from cobaya.yaml import yaml_load_file
from simulated_clock import advance_clock, use_simulated_clock

import cobaya_dali
from tests.reference.physical_models import build_physical_model

# Cobaya's records hold absolute paths, and figures hold their creation time.
IGNORED_SUFFIXES = (".yaml", ".bak", ".dill_pickle", ".pdf", ".locked")
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:+]+")
MAX_REPORTED_DIFFERENCES = 8
FORECAST = "cobaya_dali.Forecast"
TIMES = np.linspace(0.1, 2, 12)


class DecayTheory(Theory):
    """An exponential decay, which logs the point of each call."""

    params = {"a": None, "b": None, "half_life": {"derived": True}}

    def calculate(self, state, want_derived=True, **params):
        with open("calls.log", "a") as log:
            print(params["a"], params["b"], file=log)
        state["curve"] = params["a"] * np.exp(-params["b"] * TIMES)
        state["derived"] = {"half_life": np.log(2) / params["b"]}

    def get_curve(self):
        return self.current_state["curve"]


class DecayProbe(cobaya_dali.Probe):
    """A mock measurement of the decay, with an optional offset."""

    error: float = 0.05

    def get_requirements(self):
        return {"curve": None}

    def get_can_support_params(self):
        return ["offset"]

    def observables(self, offset=0):
        return self.provider.get_curve() + offset

    def measurement(self, mock):
        return cobaya_dali.Gaussian(mock, self.error)


def compute_decay_loglike(_self):
    """Return the log-likelihood of noisy data of the decay, without residuals."""
    data = 1.05 * np.exp(-0.75 * TIMES) + 0.05 * np.sin(40 * TIMES)
    return -(((_self.provider.get_curve() - data) / 0.05) ** 2).sum() / 2


UNIFORM_PRIOR = [0.01, 4]
LOG_UNIFORM_PRIOR = {"dist": "loguniform", "a": 0.01, "b": 4}
JOINT_PRIORS = {"sum": "lambda a, b: -((a + b - 1.8) / 0.05) ** 2 / 2"}
MOCK_LIKELIHOOD = {"external": DecayProbe, "fiducial": {"a": 1, "b": 0.8}}
LOGP_LIKELIHOOD = {"external": compute_decay_loglike, "requires": {"curve": None}}


def load_example(name):
    """Return the Cobaya input of a file in `yaml_examples/`."""
    return yaml_load_file(str(ROOT / "yaml_examples" / f"{name}.yaml"))


def run_examples(*names, **options):
    """Run examples through Cobaya, with `options` added to those of `Forecast`."""
    for name in names:
        info = load_example(name)
        if FORECAST in info["sampler"]:
            info["sampler"][FORECAST] = (info["sampler"][FORECAST] or {}) | options
        cobaya.run(info)


def run_decay(likelihood, repeat_count=1, b_prior=UNIFORM_PRIOR, joint_priors=None, **options):
    """Run the decay as a slow theory. A repeat starts from the first run's cache."""
    for _ in range(repeat_count):
        info = {
            "theory": {"decay": {"external": DecayTheory}},
            "likelihood": {"data": dict(likelihood)},
            "params": {"a": {"prior": [0, 3], "ref": 1.2}, "b": {"prior": b_prior, "ref": 0.9}},
            "sampler": {FORECAST: {"plots": False, "cheap": False} | options},
            "prior": joint_priors or {},
            "output": "chains/run",
        }
        cobaya.run(info, force=True)


def predict_phase(a, b):
    """Return observables that are periodic in `a`."""
    return [np.sin(a), np.cos(a), b]


def predict_noisy(a, b):
    """Return observables with numerical noise that no emulator can fit, at 2 ms a call."""
    advance_clock(0.002)
    return [a + 0.05 * np.sin(1e5 * a), b + 0.05 * np.sin(1e5 * b)]


def run_function(function, a_parameter, **options):
    """Fit `function` of a and b to its own values at (6, 0). `a_parameter` is the entry of a."""
    likelihood = {"function": function, "errors": 0.1, "data": function(6, 0)}
    info = {
        "likelihood": {"cobaya_dali.GaussianData": likelihood},
        "params": {"a": a_parameter, "b": {"prior": [-1, 1]}},
    }
    cobaya_dali.forecast(info, **options).save("chains/run")


def run_physical_model(number, **options):
    """Run one of the calibration's seeded models through the Python API."""
    build_physical_model(number).run_forecast(**options).save("chains/run")
    # The page and the provenance name the model's functions, which a refactoring may rename.
    Path("chains/run.report.html").unlink()


def evaluate_example(name):
    """Store the log-likelihoods of an example at a point that is offset from its fiducial."""
    info = load_example(name)
    fiducial = next(iter(info["likelihood"].values()))["fiducial"]
    model = cobaya.get_model(info | {"sampler": None, "output": None})
    point = {
        parameter: 1.01 * fiducial.get(parameter, prior.median()) + 1e-3 * prior.std()
        for parameter, prior in zip(model.parameterization.sampled_params(), model.prior.pdf)
    }
    np.savez("loglikes.npz", loglikes=model.loglikes(point, return_derived=False))


RUNS = {
    "hz_wcdm": partial(run_examples, "hz_wcdm", profiles=["w"]),
    "hz_compare": partial(run_examples, "hz_lcdm", "hz_compare", plots=False),
    "small_examples": partial(run_examples, "bbn", "bao_lcdm", "toy_sublinear", plots=False),
    "emulated_bao": partial(run_examples, "bao_wcdm", cheap=False, plots=False),
    "check_only": partial(run_examples, "hz_curved", cheap=False, exact=False, plots=False),
    "triplet": partial(run_examples, "hz_lcdm", check=False, order="triplet", plots=False),
    "slow_theory_rerun": partial(run_decay, MOCK_LIKELIHOOD, repeat_count=2),
    "value_only": partial(run_decay, LOGP_LIKELIHOOD, profiles=["a", "half_life"]),
    "call_limit": partial(run_decay, LOGP_LIKELIHOOD, max_calls=24),
    "models": partial(run_decay, LOGP_LIKELIHOOD, models={"fixed": {"b": 0.7}, "free": None}),
    "sweep": partial(run_decay, MOCK_LIKELIHOOD, sweep={"data": {"error": [0.05, 0.3]}}),
    "unmodelled": partial(run_decay, MOCK_LIKELIHOOD, unmodelled={"params": {"offset": 0.02}}),
    "log_uniform": partial(run_decay, LOGP_LIKELIHOOD, b_prior=LOG_UNIFORM_PRIOR, profiles=["b"]),
    "joint_prior": partial(
        run_decay, LOGP_LIKELIHOOD, joint_priors=JOINT_PRIORS, steps={"a": 0.01}
    ),
    "periodic": partial(
        run_function, predict_phase, {"prior": [0, 2 * np.pi], "ref": 2.8, "periodic": True}
    ),
    "two_modes": partial(run_function, predict_phase, {"prior": [-3, 9], "ref": 5.5}, cheap=False),
    "noisy_theory": partial(run_function, predict_noisy, {"prior": [5, 7]}),
}
for number in (1, 4, 6, 9, 124, 127):
    RUNS[f"cheap_{number}"] = partial(run_physical_model, number)
for number in (0, 5, 6, 8, *range(120, 127), 128, 144, 146):
    RUNS[f"emulated_{number}"] = partial(run_physical_model, number, cheap=False)
for name in ("so_sat", "so_lat", "cmb_s4", "litebird", "euclid_3x2pt", "lsst", "desi_power"):
    RUNS[f"likelihood_{name}"] = partial(evaluate_example, name)


def compute_digest(content):
    """Return a short digest of some bytes."""
    return hashlib.sha256(content).hexdigest()[:16]


def flatten_json(key, value):
    """Yield (path, value) for each leaf of a JSON value."""
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for child_key, child in children:
            yield from flatten_json(f"{key}/{child_key}", child)
    else:
        yield key, repr(value)


def read_entries(path):
    """Yield (key, value) for each part of an output file that is compared by itself."""
    if path.suffix == ".json":
        yield from flatten_json(str(path), json.loads(path.read_text()))
    elif path.suffix == ".npz":
        with np.load(path) as archive:
            for key, array in archive.items():
                is_text = array.dtype.kind == "U"
                yield f"{path}/{key}", str(array) if is_text else compute_digest(array.tobytes())
    elif path.suffix == ".html":
        yield str(path), compute_digest(TIMESTAMP.sub("", path.read_text()).encode())
    else:
        yield str(path), compute_digest(path.read_bytes())


def take_snapshot(run):
    """Return the entries of every file that `run` writes, but the disposable cache."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        snapshot = {}
        try:
            with use_simulated_clock():
                run()
        except cobaya_dali.ForecastError as error:
            snapshot["error"] = type(error).__name__
        for path in sorted(Path().rglob("*")):
            is_ignored = "cache" in str(path) or path.name.endswith(IGNORED_SUFFIXES)
            if path.is_file() and not is_ignored:
                snapshot.update(read_entries(path))
        return {
            key: TIMESTAMP.sub("", value)
            for key, value in snapshot.items()
            if "<locals>" not in value
        }


def main():
    """Record or compare the chosen runs. The exit status is 1 if any run differs."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.snapshots", description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("prefixes", nargs="*", default=[""], help="of run names; all by default")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    has_differences = False
    for name in [name for name in RUNS if name.startswith(tuple(arguments.prefixes))]:
        snapshot = take_snapshot(RUNS[name])
        path = arguments.directory / f"{name}.json"
        if arguments.action == "record":
            path.write_text(json.dumps(snapshot, indent=0))
            print(f"{name}: {len(snapshot)} entries", flush=True)
            continue
        expected = json.loads(path.read_text())
        keys = [key for key in expected | snapshot if expected.get(key) != snapshot.get(key)]
        has_differences |= bool(keys)
        print(f"{name}: {len(keys)} of {len(expected)} entries differ", flush=True)
        for key in keys[:MAX_REPORTED_DIFFERENCES]:
            print(f"    {key}: {expected.get(key)} -> {snapshot.get(key)}")
    sys.exit(int(has_differences))


if __name__ == "__main__":
    main()
