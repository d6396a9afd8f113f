"""The Compare sampler and `compare`, on chains drawn from known distributions."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cobaya.yaml import yaml_dump_file
from getdist import MCSamples, plots
from scipy.signal import lfilter
from support import assert_moments

from cobaya_dali import InputError, Tensors, compare, save_tensors

COVARIANCE = np.array([[1, 0.6], [0.6, 4]])
TENSORS = Tensors.from_arrays(["a", "b"], [0, 0], np.linalg.inv(COVARIANCE))


def draw_chain(count, autocorrelation=0.0, seed=0):
    """Return an AR(1) chain, shape (count, 2), with zero mean and covariance COVARIANCE."""
    innovations = np.random.default_rng(seed).normal(size=(count + 500, 2))
    innovations *= np.sqrt(1 - autocorrelation**2)
    whitened = lfilter([1], [1, -autocorrelation], innovations, axis=0)[500:]
    return whitened @ np.linalg.cholesky(COVARIANCE).T


def write_getdist_chain(rows, weights=None, names=("a", "b")):
    """Write a GetDist chain, and return its root."""
    samples = MCSamples(samples=rows, weights=weights, names=list(names))
    samples.saveAsText("chains/chain", make_dirs=True)
    return "chains/chain"


def write_cobaya_chain(files, params, **blocks):
    """Write a Cobaya chain, and return its root. `files` holds each rank's sampled values."""
    Path("chains").mkdir(exist_ok=True)
    info = {
        "params": params,
        "likelihood": {"one": {}},
        "sampler": {"mcmc": {}},
        "theory": {"camb": {}},
        **blocks,
    }
    yaml_dump_file("chains/chain.updated.yaml", info)
    for rank, rows in enumerate(files, start=1):
        zero_columns = np.zeros((len(rows), 4 + len(info.get("prior", ()))))
        table = np.column_stack([np.ones(len(rows)), zero_columns[:, 0], rows, zero_columns])
        np.savetxt(f"chains/chain.{rank}.txt", table)
    return "chains/chain"


def test_gaussian_chain_has_nominal_coverage_of_fisher_ellipses():
    rows = draw_chain(40_000) * 1.3
    weights = np.exp(-np.einsum("ka,ab,kb->k", rows, TENSORS.F, rows) * (1 - 1.3**-2) / 2)
    result = compare(TENSORS, write_getdist_chain(rows, weights))
    (pair,) = result.summary()["comparison"]["pairs"]
    for key, expected in (("inside68", 0.68), ("inside95", 0.95), ("correlation", 0.3)):
        assert abs(pair[key] - expected) < 4 * pair[f"{key}_error"] < 0.04
    assert result.verdict.fisher == "valid"
    assert result.marginals["exact"]["b"].upper68 == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_sampling_noise_of_short_chain_does_not_invalidate_fisher(seed):
    result = compare(TENSORS, write_getdist_chain(draw_chain(600, 0.95, seed)))
    assert result.verdict.fisher == "valid"
    # The true error of the mean is sqrt(39 / 420).
    assert 0.12 < result.summary()["comparison"]["errors"]["a"]["mean"] < 0.6


def test_width_mismatch_invalidates_fisher():
    result = compare(TENSORS, write_getdist_chain(draw_chain(20_000) * [1, 1.5]))
    assert result.verdict.fisher == "invalid"
    assert "width of b" in result.verdict.reasons[0]


def test_cobaya_chain_applies_burn_in_renames_priors_and_fixed_values():
    files = [
        np.column_stack([draw_chain(20_000, seed=rank), np.arange(20_000)]) for rank in range(3)
    ]
    for rows in files:
        rows[:5000, 0] += 50
    params = {
        "alpha": {"prior": {"min": -100, "max": 100}, "renames": ["a"], "latex": r"\alpha"},
        "b": {"prior": {"dist": "norm", "loc": 0, "scale": 1e3}},
        "extra": {"prior": {"min": 0, "max": 1e6}},
        "c": {"value": 3},
    }
    tensors = TENSORS + Tensors.from_arrays(["c"], [3], [[1]])
    result = compare(tensors, write_cobaya_chain(files, params))
    assert result.parameters == ("a", "b")
    assert result.labels["a"] == r"\alpha"
    assert result.summary()["comparison"]["rows"] == 42_000
    assert_moments(result, "exact", ([0, 0], [1, 2]), 0.02, 0.02)
    assert result.outcome.diagnostics.posterior.priors.normal_mask.tolist() == [False, True]


def test_joint_priors_of_chain_are_applied():
    rows = draw_chain(40_000)
    params = {name: {"prior": {"min": -50, "max": 50}} for name in "ab"}
    root = write_cobaya_chain(
        [rows[rows[:, 0] > 0]], params, prior={"cut": "lambda a: 0 if a > 0 else -np.inf"}
    )
    assert compare(TENSORS, root).marginals["dali"]["a"].mean == pytest.approx(
        np.sqrt(2 / np.pi), abs=0.015
    )


def test_missing_parameter_or_chain_raises_input_error():
    with pytest.raises(InputError, match="no column for b"):
        compare(TENSORS, write_getdist_chain(draw_chain(500), names=("a", "c")))
    with pytest.raises(InputError, match="there is no"):
        compare(TENSORS, "chains/absent")


@pytest.mark.full
def test_sampler_does_not_modify_chain_or_import_camb():
    root = write_cobaya_chain(
        [draw_chain(3000)], {name: {"prior": {"min": -50, "max": 50}} for name in "ab"}
    )
    save_tensors(TENSORS, "t.tensors.npz")
    expected_files = {path: path.read_bytes() for path in Path("chains").iterdir()}
    info = {
        "likelihood": {"one": None},
        "sampler": {"cobaya_dali.Compare": {"tensors": "t.tensors.npz", "chain": root}},
    }
    script = f"import cobaya, sys; cobaya.run({info}); assert 'camb' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert {path: path.read_bytes() for path in Path("chains").glob("chain.*")} == expected_files
    assert json.loads(Path("chains/chain_compare.summary.json").read_text())["theory_calls"] == 0
    assert "In 68% ellipse" in Path("chains/chain_compare.report.html").read_text()


def test_getdist_samples_work_in_triangle_plot():
    samples_by_kind = compare(TENSORS, priors={"a": [0, 9]}).getdist()
    plotter = plots.get_subplot_plotter()
    plotter.triangle_plot(list(samples_by_kind.values()), ["a", "b"])
    assert list(samples_by_kind) == ["dali", "fisher_bounded", "fisher"]
    assert plotter.subplots[0, 0].get_xlim()[0] <= 0 < samples_by_kind["dali"].mean("a")
