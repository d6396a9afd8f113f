"""Real MPI jobs, killed jobs and shared caches."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import simulated_clock
from cobaya.yaml import yaml_dump_file
from support import (
    build_measured_info,
    build_probe_infos,
    build_slow_info,
    load_example_info,
    read_logged_calls,
    read_summary,
)

pytest.importorskip("mpi4py")
MPIRUN = shutil.which(
    "mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not MPIRUN, reason="needs mpirun: pip install mpich"),
]
TIMEOUT_SECONDS = 180


def start_job(info, rank_count, *flags):
    """Start cobaya-run on `info` under mpirun, on the simulated clock, and return the process."""
    input_path = f"job{time.monotonic_ns()}.yaml"
    yaml_dump_file(input_path, info)
    command = [
        MPIRUN,
        "-n",
        str(rank_count),
        sys.executable,
        simulated_clock.__file__,
        input_path,
        *flags,
    ]
    python_path = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    return subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": python_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def wait_for_job(job, *, succeeds=True):
    """Wait for `job`, check its exit status, and return its output."""
    try:
        log = job.communicate(timeout=TIMEOUT_SECONDS)[0].decode()
    finally:
        job.terminate()
    assert (job.returncode == 0) == succeeds, log
    return log


def run_job(info, rank_count, *flags, succeeds=True):
    return wait_for_job(start_job(info, rank_count, *flags), succeeds=succeeds)


def wait_until(condition, poll_seconds):
    """Poll until `condition()` is true or TIMEOUT_SECONDS have passed."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(poll_seconds)


def read_results(prefix):
    return read_summary(prefix)["marginals"], np.load(f"{prefix}.tensors.npz")["H"].tolist()


@pytest.mark.parametrize(
    "settings", [{"exact": True}, {"check": False, "steps": {"a": 0.1, "b": 0.1}}]
)
def test_results_do_not_depend_on_the_number_of_ranks(settings):
    # Seven ranks are more than the six points of a two-parameter stencil.
    rank_counts = (1, 2, 5) if "exact" in settings else (1, 7)
    for rank_count in rank_counts:
        log = run_job(build_slow_info(**settings) | {"output": f"on{rank_count}/run"}, rank_count)
        assert log.count("The Fisher forecast is") == 1
        assert "\r" not in log
        assert read_results(f"on{rank_count}/run") == read_results("on1/run")
    assert len(read_logged_calls()) == len(rank_counts) * read_summary("on1/run")["theory_calls"]
    assert len(Path("mocks.log").read_text().split()) == len(rank_counts)


def test_likelihood_calls_are_distributed_without_changing_results():
    info = build_slow_info(exact=True) | {"params": build_measured_info()["params"]}
    info["likelihood"] = {"tests.reference.toy_models.LoggedPidLikelihood": None}
    for rank_count in (1, 2):
        Path("pids.log").unlink(missing_ok=True)
        run_job(info | {"output": f"on{rank_count}/run"}, rank_count)
    assert read_results("on2/run") == read_results("on1/run")
    calls_per_rank = np.unique(np.loadtxt("pids.log"), return_counts=True)[1]
    assert len(calls_per_rank) == 2
    assert calls_per_rank.min() > 0.2 * calls_per_rank.sum()


def test_sweeps_and_direct_sampling_run_on_several_ranks():
    grid = {"tests.reference.toy_models.CurveProbe": {"error": [0.01, 0.1, 0.3]}}
    for rank_count in (1, 5):
        run_job(build_slow_info(sweep=grid) | {"output": f"on{rank_count}/run"}, rank_count)
    assert Path("on1/run.sweep.csv").read_text() == Path("on5/run.sweep.csv").read_text()
    run_job(load_example_info("hz_lcdm", exact=True, plots=False), 2)
    marginal = read_summary("chains/hz_lcdm")["marginals"]["exact"]["H0"]
    assert marginal["mean"] == pytest.approx(67.727, abs=0.12)


def test_mcmc_generates_mock_once_and_compare_reads_all_chain_files():
    run_job(build_slow_info(), 2)
    info = build_slow_info() | {"output": "chains/mcmc"}
    info["sampler"] = {"mcmc": {"covmat": "chains/run.covmat", "Rminus1_stop": 0.02, "seed": 1}}
    for name, value in (("a", 1), ("b", 0.8)):
        info["params"][name]["ref"] = {"dist": "norm", "loc": value, "scale": 0.02}
    Path("mocks.log").unlink()
    run_job(info, 2)
    assert Path("mocks.log").read_text() == "made\n"
    options = {
        "tensors": "chains/run.tensors.npz",
        "chain": "chains/mcmc",
        "plots": False,
        "burn_in": 0,
    }
    log = run_job({"likelihood": {"one": None}, "sampler": {"cobaya_dali.Compare": options}}, 2)
    assert log.count("The Fisher forecast is") == 1
    row_count = sum(len(np.loadtxt(f"chains/mcmc.{rank}.txt")) for rank in (1, 2))
    assert read_summary("chains/mcmc_compare")["comparison"]["rows"] == row_count


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2, 5])
@pytest.mark.parametrize("name", [*build_probe_infos(), "dali", "quasars"])
def test_mcmc_and_compare_on_every_likelihood(name, rank_count):
    info = build_probe_infos().get(name, load_example_info("hz_lcdm")) | {"output": "chains/run"}
    if name == "quasars":
        Path("sizes.txt").write_text("0.5 1.8 0.01\n1 1.4 0.01\n2 1.3 0.01\n")
        info["likelihood"] = {"cobaya_dali.Quasars": {"data_file": "sizes.txt"}}
    settings = {"plots": False, "exact": True, "cheap": False}
    run_job(info | {"sampler": {"cobaya_dali.Forecast": settings}}, rank_count)
    expected = read_summary()["marginals"]["dali" if name == "dali" else "exact"]
    if name == "dali":
        info |= {
            "theory": None,
            "likelihood": {"cobaya_dali.DALI": {"tensors": "chains/run.tensors.npz"}},
        }
    for parameter, marginal in expected.items():
        info["params"][parameter]["ref"] = {
            "dist": "norm",
            "loc": marginal["mean"],
            "scale": marginal["std"] / 3,
        }
    mcmc = {"covmat": "chains/run.covmat", "Rminus1_stop": 0.003, "seed": 1}
    run_job(info | {"sampler": {"mcmc": mcmc}, "output": "chains/mcmc"}, rank_count)
    options = {"tensors": "chains/run.tensors.npz", "chain": "chains/mcmc", "plots": False}
    run_job({"likelihood": {"one": None}, "sampler": {"cobaya_dali.Compare": options}}, rank_count)
    for parameter, marginal in read_summary("chains/mcmc_compare")["marginals"]["exact"].items():
        assert marginal["mean"] == pytest.approx(
            expected[parameter]["mean"], abs=0.2 * expected[parameter]["std"]
        )


@pytest.mark.parametrize("rank", [0, 1])
def test_error_on_one_rank_ends_the_job(rank):
    log = run_job(build_slow_info({"fail_on_rank": rank}), 2, succeeds=False)
    assert "this rank is broken" in log
    assert not Path("chains/run.summary.json").exists()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("cheap", [False, True])
def test_memory_error_on_one_rank_ends_the_job(rank, cheap):
    theory = {"fail_on_rank": rank, "calls_before_memory_error": 200 if cheap else 4}
    log = run_job(build_slow_info(theory, cheap=cheap), 2, succeeds=False)
    assert "this rank is out of memory" in log
    assert not Path("chains/run.summary.json").exists()


def test_forced_rerun_that_fails_or_is_killed_keeps_the_earlier_run():
    def read_files():
        paths = [path for path in Path("chains").glob("run.*") if path.suffix != ".locked"]
        return {path: path.read_bytes() for path in paths}

    run_job(build_slow_info(), 2)
    expected = read_files()
    for info in (build_slow_info(profiles=["aa"]), build_slow_info({"fail_on_rank": 1})):
        run_job(info, 2, "-f", succeeds=False)
        assert read_files() == expected

    Path("calls.log").unlink()
    job = start_job(build_slow_info({"sleep": TIMEOUT_SECONDS}), 2, "-f")
    wait_until(read_logged_calls, 0.01)
    os.kill(int(Path("calls.log").read_text().split()[0]), signal.SIGKILL)
    wait_for_job(job, succeeds=False)
    assert read_files() == expected

    run_job(build_slow_info({"scale": 2}), 2, "-f")
    assert "scale: 2" in Path("chains/run.updated.yaml").read_text()


def test_two_jobs_share_a_cache():
    jobs = [
        start_job(build_slow_info({"sleep": 0.02}) | {"output": f"chains/{name}"}, 1)
        for name in "ab"
    ]
    for job in jobs:
        wait_for_job(job)
    run_job(build_slow_info({"sleep": 0.02}), 1)
    assert read_results("chains/a") == read_results("chains/b") == read_results("chains/run")
    assert read_summary()["theory_calls"] == 0


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
)
def test_resumed_job_repeats_only_interrupted_calls(seed):
    from cobaya_dali import forecast

    rng = np.random.default_rng(seed)
    info = build_slow_info({"sleep": 0.02}, exact=True)
    expected = forecast(info).summary()
    Path("calls.log").unlink()
    job = start_job(info, 2)
    calls_before_kill = rng.integers(3, expected["theory_calls"] + 1)
    wait_until(lambda: len(read_logged_calls()) >= calls_before_kill, 0.002)
    time.sleep(rng.uniform(0, 0.03))
    pids = sorted({int(line.split()[0]) for line in Path("calls.log").read_text().splitlines()})
    scenarios = [(pids, signal.SIGKILL), (pids, signal.SIGTERM), (pids[-1:], signal.SIGKILL)]
    target_pids, signal_number = scenarios[seed % 3]
    for pid in target_pids:
        os.kill(pid, signal_number)
    wait_for_job(job, succeeds=False)
    run_job(info, 1 + seed % 4, "-r")
    assert read_summary()["marginals"] == expected["marginals"]
    # Two calls were interrupted and one is the cache's verification point. Verifying the cache
    # repeats that point, and adds one call on each side of both parameters.
    assert len(read_logged_calls()) <= expected["theory_calls"] + 8
