"""Every example, unchanged and at full size, through cobaya-run."""

import os
import subprocess
import sys
from pathlib import Path

import getdist
import numpy as np
import pandas as pd
import pytest
from support import EXAMPLES_DIRECTORY, load_example_info, read_summary

from cobaya_dali import load_result
from tests.reference.dali_paper import TABLE_IV
from tests.reference.example_inputs import VALIDATION_DRAW_COUNT, compute_chain_chi2_errors
from tests.reference.galaxy_forecasts import EUCLID_CHAIN_MOMENTS
from tests.reference.real_data_results import DARK_ENERGY_DELTA_CHI2, PLANCK_DESI_MOMENTS

pytestmark = pytest.mark.full
# The examples that read the output of another, and are run after it.
DEPENDENT_EXAMPLES = {
    "hz_lcdm": ["hz_dali_mcmc", "hz_compare"],
    "planck_desi": ["planck_desi_mcmc"],
}
SWEEP_EXAMPLES = {
    "noise_sweep",
    "planck_so_desi",
    "euclid_feedback",
    "dark_energy_models",
    "dark_energy_detection",
}
EXTERNAL_DATA_EXAMPLES = {"quasars_lcdm", "desi_w0wa", "planck_desi"}
ALL_EXAMPLES = {path.stem for path in EXAMPLES_DIRECTORY.glob("*.yaml")}
FORECAST_EXAMPLES = ALL_EXAMPLES.difference(*DEPENDENT_EXAMPLES.values(), SWEEP_EXAMPLES)
# The row of Table IV in Ryan et al. (2022), and `concave_from` from an independent code.
PAPER_REFERENCES = {
    "experiment_a": (("a", False, 60), None),
    "experiment_b": (("b", False, 60), 22.5),
    "experiment_b_bao": (("b", True, 60), 139),
}
# The limit on the rms error of a chain's chi-square, if the theory is called directly.
MAX_DIRECT_CHI2_ERROR = 0.02
# The same limit, if a surrogate model predicts the chi-square.
MAX_SURROGATE_CHI2_ERROR = 0.2


def run_example(name, *flags):
    path = EXAMPLES_DIRECTORY / f"{name}.yaml"
    command = [sys.executable, "-m", "cobaya", "run", str(path), *flags]
    environment = os.environ | {"COBAYA_NOMPI": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=2400)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]


def link_packages(reference_data_directory):
    """Link the files that cobaya-install would download, and return the packages path."""
    data_directory = Path("packages/data")
    (data_directory / "cobaya_dali").mkdir(parents=True)
    quasar_table = reference_data_directory / "expansion" / "quasar_181.txt"
    (data_directory / "cobaya_dali" / "quasar.txt").symlink_to(quasar_table)
    for directory in (reference_data_directory / "cobaya_packages" / "data").iterdir():
        (data_directory / directory.name).symlink_to(directory)
    return str(data_directory.parent.resolve())


def load_mcmc_chain(prefix):
    return getdist.loadMCSamples(prefix, no_cache=True, settings={"ignore_rows": 0.3})


def assert_matches_paper(summary, table_row, concave_from):
    fisher_std, _, exact_interval = TABLE_IV[table_row]
    has_bao = table_row[1]
    mnu = {kind: table["mnu"] for kind, table in summary["marginals"].items()}
    assert 1000 * mnu["fisher"]["std"] == pytest.approx(fisher_std, rel=0.02)
    mean, lower, upper = (1000 * mnu["exact"][key] for key in ("mean", "lower68", "upper68"))
    assert [mean, mean - lower, upper - mean] == pytest.approx(exact_interval, abs=5)
    assert (summary["verdict"]["fisher"] == "invalid") == (not has_bao)
    if concave_from is not None:
        assert summary["concave_from"] == pytest.approx(concave_from, rel=0.1)


def assert_chain_moments(chain, expected, mean_tolerance, std_tolerance):
    """Compare the means to `mean_tolerance` sigma, and the widths to a relative tolerance."""
    for name, (mean, std) in expected.items():
        assert chain.mean(name) == pytest.approx(mean, abs=mean_tolerance * std)
        assert chain.std(name) == pytest.approx(std, rel=std_tolerance)


@pytest.mark.parametrize("name", sorted(FORECAST_EXAMPLES))
def test_example_chain_matches_exact_likelihood(name, request):
    info = load_example_info(name)
    prefix = info["output"]
    flags = []
    if name in EXTERNAL_DATA_EXAMPLES:
        info["packages_path"] = link_packages(request.getfixturevalue("reference_data_directory"))
        flags = ["-p", info["packages_path"]]
    run_example(name, *flags)
    summary = read_summary(prefix)
    assert summary["exact"]["converged"]
    assert Path(f"{prefix}.staircase.png").exists()
    if name == "euclid_3x2pt":
        assert_chain_moments(getdist.loadMCSamples(prefix), EUCLID_CHAIN_MOMENTS, 0.2, 0.12)
    is_direct = summary["exact"]["method"] == "direct"
    max_error = MAX_DIRECT_CHI2_ERROR if is_direct else MAX_SURROGATE_CHI2_ERROR
    chi2_errors = compute_chain_chi2_errors(info, prefix, VALIDATION_DRAW_COUNT)[1]
    assert np.sqrt(np.mean(chi2_errors**2)) < max_error
    if name in PAPER_REFERENCES:
        assert_matches_paper(summary, *PAPER_REFERENCES[name])

    for dependent_name in DEPENDENT_EXAMPLES.get(name, ()):
        run_example(dependent_name, *flags)
    if name == "hz_lcdm":
        dali_moments = {
            parameter: (marginal["mean"], marginal["std"])
            for parameter, marginal in summary["marginals"]["dali"].items()
        }
        assert_chain_moments(load_mcmc_chain("chains/hz_dali_mcmc"), dali_moments, 0.15, 0.1)
        comparison = read_summary("chains/hz_compare")
        assert comparison["verdict"]["fisher"] == summary["verdict"]["fisher"]
    if name == "planck_desi":
        forecast_chain = getdist.loadMCSamples(prefix, no_cache=True)
        assert_chain_moments(forecast_chain, PLANCK_DESI_MOMENTS, 0.05, 0.03)
        mcmc_chain = load_mcmc_chain("chains/planck_desi_mcmc")
        assert_chain_moments(mcmc_chain, PLANCK_DESI_MOMENTS, 0.2, 0.1)


def test_noise_sweep_reproduces_experiment_b_of_paper():
    run_example("noise_sweep")
    rows = pd.read_csv("chains/noise_sweep.sweep.csv")
    assert len(rows) == 10
    assert rows["converged"].all()
    for has_bao in (True, False):
        rows_by_noise = rows[rows["MockBAO.enabled"] == has_bao].set_index("noise_uk_arcmin")
        fisher_std, _, (exact_mean, _, _) = TABLE_IV["b", has_bao, 60]
        assert 1000 * rows_by_noise["fisher_sigma_mnu"][1] == pytest.approx(fisher_std, rel=0.02)
        assert 1000 * rows_by_noise["exact_mean_mnu"][1] == pytest.approx(exact_mean, abs=5)
        assert rows_by_noise["fisher_sigma_nnu"].is_monotonic_increasing


def test_each_added_experiment_reduces_neutrino_mass_error():
    run_example("planck_so_desi")
    rows = pd.read_csv("chains/planck_so_desi.sweep.csv")
    assert len(rows) == 3
    assert rows["converged"].all()
    assert rows["exact_sigma_mnu"].is_monotonic_decreasing


def test_unmodeled_feedback_biases_shear_more_at_smaller_scales():
    run_example("euclid_feedback")
    rows = pd.read_csv("chains/euclid_feedback.sweep.csv")
    bias_in_sigma = (rows["fisher_shift_ns"] / rows["fisher_sigma_ns"]).abs()
    assert len(rows) == 5
    assert bias_in_sigma.iloc[0] < 0.3
    assert bias_in_sigma.iloc[-1] > 1


def test_model_comparison_delta_chi2_matches_cobaya_minimizer(reference_data_directory):
    run_example("dark_energy_models", "-p", link_packages(reference_data_directory))
    rows = pd.read_csv("chains/dark_energy_models.sweep.csv").set_index(["configuration", "model"])
    assert len(rows) == 9
    assert rows["converged"].all()
    for row, expected in DARK_ENERGY_DELTA_CHI2.items():
        assert rows["delta_chi2"][row] == pytest.approx(expected, abs=0.15)
    for suffix in ("table.tex", "triangle.pdf", "report.html"):
        assert Path(f"chains/dark_energy_models.{suffix}").exists()


def test_detection_chi2_approximates_fisher_distance_from_lcdm():
    run_example("dark_energy_detection")
    rows = pd.read_csv("chains/dark_energy_detection.sweep.csv").set_index("model")
    tensors = load_result("chains/dark_energy_detection", row="w0-wa").tensors
    indices = [tensors.parameters.index(name) for name in ("w", "wa")]
    offset = tensors.fiducial[indices] - [-1, 0]
    covariance = np.linalg.inv(tensors.F)[np.ix_(indices, indices)]
    squared_distance = offset @ np.linalg.solve(covariance, offset)
    assert rows["converged"].all()
    assert rows["chi2_min"]["w0-wa"] < 0.01
    assert rows["chi2_min"]["LCDM"] == pytest.approx(squared_distance, rel=0.15)
