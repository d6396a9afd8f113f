"""Timing of functions and subprocesses, and printing of the results."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from cobaya.yaml import yaml_dump_file

from tests.reference.example_inputs import REPOSITORY_ROOT

# Third-party data, which the repository does not distribute.
DATA_DIRECTORY = Path(os.environ.get("COBAYA_DALI_DATA", REPOSITORY_ROOT.parent / "shared/data"))
# Cobaya's `packages_path`.
PACKAGES_PATH = str(DATA_DIRECTORY / "cobaya_packages")


class ProcessResult(NamedTuple):
    """The resource usage of a finished subprocess, and its combined stdout and stderr."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str


def print_row(label, measured, peer="", target="", is_missed=False):
    """Print a `measured` value with a peer's value and a target, marking it if `is_missed`."""
    status = " (MISSED)" if is_missed else ""
    print(f"  {label:<58} {measured!s:<24} {peer!s:<30} {target}{status}".rstrip(), flush=True)


def time_call(function, *args, **kwargs):
    """Call `function`, and return its result and the wall time in seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def measure_seconds_per_call(function, inputs, repeat_count=5):
    """Return the mean time of `function` over `inputs`, in the fastest of `repeat_count` passes."""

    def run_pass():
        return [function(argument) for argument in inputs]

    return min(time_call(run_pass)[1] for _ in range(repeat_count)) / len(inputs)


def run_process(*command):
    """Run `command` and return a `ProcessResult`. Raise RuntimeError if it fails."""
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    log_path = Path("process.log")
    with log_path.open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, exit_status, usage = os.wait4(child.pid, 0)
    wall_seconds = time.perf_counter() - start
    output = log_path.read_text()
    if exit_status:
        raise RuntimeError(output)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return ProcessResult(wall_seconds, cpu_seconds, usage.ru_maxrss / 1024, output)


def run_python_script(script):
    """Run the Python source `script` in a new interpreter, and return a `ProcessResult`."""
    return run_process(sys.executable, "-c", script)


def run_cobaya_process(info, rank_count=0):
    """Run `info` with cobaya-run, under MPI unless `rank_count` is 0. Return a `ProcessResult`."""
    Path("job.yaml").unlink(missing_ok=True)
    yaml_dump_file("job.yaml", info)
    launcher = ["mpirun", "-n", str(rank_count)] if rank_count else []
    return run_process(*launcher, sys.executable, "-m", "cobaya", "run", "-f", "job.yaml")


def read_run_summary(prefix):
    """Return the summary that a run wrote with the output `prefix`."""
    return json.loads(Path(f"{prefix}.summary.json").read_text())


def select_model_blocks(info):
    """Return the blocks of `info` that define its model."""
    return {block: info[block] for block in ("theory", "likelihood", "params")}
