"""Reading tempered, post-processed and malformed chains, and replacing the files of a prefix."""

import errno
from pathlib import Path

import cobaya
import getdist
import numpy as np
import pytest
from cobaya import LoggedError
from cobaya.yaml import yaml_dump
from scipy.stats import truncnorm
from support import (
    FORECAST_SAMPLER,
    GAUSSIAN_DATA,
    SECOND_TIER,
    assert_moments,
    build_decay_info,
    get_moments,
    run_cobaya,
)

from cobaya_dali import ForecastError, InputError, Tensors, compare
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.output_paths import OUTPUT_SUFFIX_PATTERN, stage_outputs

# One Gaussian posterior: as tensors, as means and standard deviations, and as a likelihood.
TENSORS = Tensors.from_arrays(["a", "b"], [0, 0], np.diag([100.0, 25.0]))
EXPECTED_MOMENTS = ([0, 0], [0.1, 0.2])
LOGLIKE_SOURCE = "lambda a, b: -50 * a**2 - 12.5 * b**2"


def write_cobaya_chain(points, prefix="chain.", temperature=1, **blocks):
    """Write `points` as another sampler's chain of that Gaussian, and return the chain's root."""
    info = {
        "likelihood": {"line": {"external": LOGLIKE_SOURCE}},
        "params": {
            "a": {"prior": {"min": -500, "max": 500}},
            "b": {"prior": {"min": -5, "max": 5}},
        },
        "sampler": {"mcmc": {"temperature": temperature}},
    }
    record_path = Path(f"{prefix}updated.yaml")
    record_path.parent.mkdir(exist_ok=True)
    record_path.write_text(yaml_dump(info | blocks))

    weights = np.ones(len(points))
    chi2 = TENSORS.chi2(points)
    minuslogprior = np.full(len(points), np.log(1e4))
    minuslogpost = (minuslogprior + chi2 / 2) / temperature
    rows = np.column_stack(
        [weights, minuslogpost, points, minuslogprior, minuslogprior, chi2, chi2]
    )
    header = "  weight minuslogpost a b minuslogprior minuslogprior__0 chi2 chi2__line"
    np.savetxt(f"{prefix}1.txt", rows, header=header)
    return prefix.rstrip(".")


def draw_samples(count=12_000, stds=EXPECTED_MOMENTS[1]):
    return np.random.default_rng(0).normal(size=(count, 2)) * stds


def is_chain_ignored(result, cause):
    return any(cause in reason and "ignores it" in reason for reason in result.verdict.reasons)


@pytest.mark.parametrize("prefix", ["chain.", "directory/"])
def test_tempered_chain_is_reweighted_to_unit_temperature(prefix):
    root = write_cobaya_chain(draw_samples() * 2**0.5, prefix, temperature=2)
    result = compare(TENSORS, root)
    assert_moments(result, "exact", EXPECTED_MOMENTS, 0.04, 0.03)
    assert result.verdict.fisher == "valid"


def test_incomplete_row_inside_chain_is_rejected():
    root = write_cobaya_chain(draw_samples(200))
    lines = Path("chain.1.txt").read_text().splitlines()
    lines[150] = lines[150][:60]
    Path("chain.1.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 151: it has 3 of 8 columns"):
        compare(TENSORS, root)


def test_verdict_ignores_unconverged_chain():
    drift = np.linspace([-0.5, 0], [0.5, 0], 12_000)
    result = compare(TENSORS, write_cobaya_chain(draw_samples() + drift))
    assert is_chain_ignored(result, "has not converged")
    assert "exact" not in result.marginals
    assert result.verdict.fisher != "invalid"


def test_sorted_rows_of_nested_sampler_are_not_tested_for_convergence():
    points = draw_samples()
    root = write_cobaya_chain(points[np.argsort(points[:, 0])], sampler={"polychord": {}})
    assert_moments(compare(TENSORS, root), "exact", EXPECTED_MOMENTS, 0.04, 0.03)


@pytest.mark.parametrize(
    "prior",
    [pytest.param("lambda a: -50 * a**2", marks=SECOND_TIER), "lambda twice: -12.5 * twice**2"],
)
def test_gaussian_joint_prior_is_added_to_fisher(prior):
    params = {name: {"prior": [-5, 5]} for name in "ab"}
    params["twice"] = {"value": "lambda a, two: two * a", "derived": False}
    params["two"] = {"value": 2}
    stds = [0.1 / 2**0.5, 0.2]
    root = write_cobaya_chain(draw_samples(stds=stds), prior={"p": prior}, params=params)
    result = compare(TENSORS, root)
    assert_moments(result, "fisher", (0, stds), 1e-6, 1e-6)
    assert_moments(result, "dali", (0, stds), 0.02, 0.02)
    assert result.verdict.fisher == "valid"


def test_verdict_ignores_chain_whose_prior_needs_parameters_outside_tensors():
    prior = {"p": "lambda a, c: -((a - c) ** 2)"}
    root = write_cobaya_chain(draw_samples(stds=[0.05, 0.2]), prior=prior)
    assert is_chain_ignored(compare(TENSORS, root), "prior p needs more")


@pytest.mark.parametrize("factor", [100, 0.01])
def test_unit_mismatch_is_reported(factor):
    tensors = Tensors.from_arrays(["a", "b"], [0.7, 0], np.diag([400.0, 25.0]))
    points = (draw_samples(stds=[0.05, 0.2]) + np.array([0.7, 0])) * [factor, 1]
    with pytest.raises(InputError, match="mismatch of units"):
        compare(tensors, write_cobaya_chain(points))


@pytest.mark.full
@pytest.mark.simulated_clock
def test_post_processed_chain_has_repaired_weights_and_burn_in_removed_once():
    points = draw_samples(3000)
    root = write_cobaya_chain(points)
    additions = {"prior": {"cut": "lambda a: 0 if a > -0.15 else -np.inf"}}
    cobaya.post({"output": root, "post": {"suffix": "cut", "skip": 0.3, "add": additions}})
    result = compare(TENSORS, "chain.post.cut")
    expected = truncnorm(-1.5, 50, scale=0.1)
    assert_moments(result, "exact", ([expected.mean(), 0], [expected.std(), 0.2]), 0.07, 0.05)
    assert result.summary()["comparison"]["rows"] == (points[900:, 0] > -0.15).sum()


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("settings", "root"),
    [({"check": False}, "chains/run"), ({}, "chains/run.dali")],
)
def test_dali_chain_is_approximate_until_post_replaces_likelihood(settings, root, monkeypatch):
    monkeypatch.setattr("cobaya_dali.verdict.marginals.MAX_CHAIN_ROWS", 500)
    info = build_decay_info(**settings)
    tensors = run_cobaya(info).tensors
    add_derived = {"suffix": "p", "add": {"params": {"c": {"derived": "lambda a: a"}}}}
    cobaya.post({"output": root, "post": add_derived})
    replace_likelihood = {
        "suffix": "true",
        "remove": {"likelihood": [GAUSSIAN_DATA]},
        "add": {"likelihood": info["likelihood"]},
    }
    cobaya.post({"output": root, "post": replace_likelihood})
    # This rewrites the input records but not the chain, as a rerun that is killed would.
    cobaya.run(build_decay_info(exact=True), resume=True, test=True)
    assert is_chain_ignored(compare(tensors, root), "samples DALI")
    assert is_chain_ignored(compare(tensors, f"{root}.post.p"), "samples DALI")
    assert not is_chain_ignored(compare(tensors, f"{root}.post.true"), "samples DALI")


@pytest.mark.parametrize(
    ("root", "prior"),
    [
        ("directory/", {"min": 0.1, "max": 3}),
        pytest.param("directory/run", {"dist": "loguniform", "a": 0.1, "b": 3}, marks=SECOND_TIER),
    ],
)
def test_chain_round_trips_with_directory_root_or_log_uniform_prior(root, prior):
    info = build_decay_info() | {"output": root}
    info["params"]["a"] = {"prior": prior}
    result = run_cobaya(info)
    assert not list(Path("directory").glob(".*"))
    assert getdist.loadMCSamples(root, no_cache=True).ranges.getUpper("a") == 3
    (tensor_path,) = Path("directory").glob("*tensors.npz")
    assert_moments(compare(tensor_path, root), "exact", get_moments(result, "exact"), 0.02, 0.02)


@pytest.mark.parametrize("flag", ["resume", "force"])
def test_chain_of_another_sampler_is_never_replaced(flag):
    write_cobaya_chain(draw_samples(200), "chains/run.")
    Path("chains/run.updated.yaml").unlink()
    expected = Path("chains/run.1.txt").read_text()
    with pytest.raises(LoggedError, match="another sampler"):
        run_cobaya(build_decay_info(), **{flag: True})
    assert Path("chains/run.1.txt").read_text() == expected
    result = run_cobaya(build_decay_info(check=False) | {"output": None})
    with pytest.raises(InputError, match="another run"):
        result.save("chains/run")


@pytest.mark.full
@pytest.mark.simulated_clock
def test_rerun_removes_files_that_it_does_not_write():
    def list_suffixes():
        return {path.name.removeprefix("run.") for path in Path("chains").glob("run.*")}

    run_cobaya(build_decay_info(plots=True))
    run_cobaya(build_decay_info(), resume=True)
    assert "summary.json" in list_suffixes()
    assert "staircase.png" not in list_suffixes()
    info = build_decay_info()
    info["sampler"][FORECAST_SAMPLER]["sweep"] = {GAUSSIAN_DATA: {"errors": [0.05, 0.1]}}
    run_cobaya(info, resume=True)
    suffixes = {
        suffix
        for suffix in list_suffixes()
        if "yaml" not in suffix and not suffix.startswith("row")
    }
    assert suffixes == {"sweep.csv", "sweep.json", "table.tex", "report.html"}


def test_staged_outputs_replace_only_matching_files():
    for suffix in ("summary.json", "staircase.png", "notes.txt"):
        Path(f"run.{suffix}").write_text("old")
    with stage_outputs("run", OUTPUT_SUFFIX_PATTERN) as staging_prefix:
        write_text(f"{staging_prefix}.summary.json", "new")
    contents = {path.name: path.read_text() for path in Path().iterdir()}
    assert contents == {"run.summary.json": "new", "run.notes.txt": "old"}


def test_failed_save_preserves_files_of_earlier_run(monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in Path("chains").glob("run.*")}

    def raise_disk_full_error(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    result = run_cobaya(build_decay_info())
    expected = read_files()
    monkeypatch.setattr("cobaya_dali.io.formats.samples_file.write_archive", raise_disk_full_error)
    with pytest.raises(ForecastError, match="No space"):
        result.save("chains/run", plots=False)
    assert read_files() == expected
