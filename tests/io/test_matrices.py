"""Reading and writing Fisher matrices and covariances in the formats of other codes."""

import csv
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import get_model
from support import load_example_info

from cobaya_dali import DegeneracyError, InputError, Tensors, forecast, load_tensors, save_tensors
from cobaya_dali.io.formats.matrices import write_covmat


def test_published_errors_are_reproduced(reference_data_directory):
    directory = reference_data_directory / "fisher_matrices"
    lines = (directory / "published_marginal_errors.csv").read_text().splitlines()
    for row in csv.DictReader(lines):
        errors = load_tensors(directory / row.pop("file")).errors()
        rounded_errors = {name: float(f"{errors[name]:.2g}") for name in row}
        assert rounded_errors == {name: float(value) for name, value in row.items()}
    montepython = load_tensors(directory / "montepython_photo_pessimistic_fisher.mat")
    assert montepython.errors()["w0"] == pytest.approx(0.042, rel=0.1)
    with pytest.raises(DegeneracyError) as exception_info:
        load_tensors(directory / "Planck_Pre_Launch_fisher_matrix_cls.dat").errors()
    assert exception_info.value.parameters == ("alpha_SN", "beta_SN", "M0_SN")


def test_cosmicfish_files_round_trip_and_add_to_a_forecast():
    prior = Tensors.from_arrays(
        ["H0", "omegam"], [68.15, 0.3196], [[1, 3], [3, 900]], labels={"H0": r"H_0 \, x"}
    )
    save_tensors(prior, "survey.txt")
    loaded = load_tensors("survey.txt")
    np.testing.assert_array_equal(loaded.F, prior.F)
    np.testing.assert_array_equal(loaded.fiducial, prior.fiducial)
    assert loaded.labels["H0"] == prior.labels["H0"]
    info = load_example_info("hz_lcdm", check=False)
    without_prior = forecast(info).tensors
    info["likelihood"]["cobaya_dali.DALI"] = {"tensors": "survey.txt"}
    np.testing.assert_allclose(forecast(info).tensors.F, without_prior.F + prior.F, rtol=1e-3)


def test_covmat_requires_fiducial():
    Path("run.covmat").write_text("# a b\n4 0\n0 1e-18\n")
    with pytest.raises(InputError, match="lacks a, b"):
        load_tensors("run.covmat")
    likelihood = {"cobaya_dali.DALI": {"tensors": "run.covmat", "fiducial": {"a": 1, "b": 2e-9}}}
    model = get_model({"likelihood": likelihood, "params": {"a": 3, "b": 4e-9}})
    assert model.loglike({})[0] == pytest.approx(-2.5)


@pytest.mark.parametrize(
    ("matrix", "names", "message"),
    [
        ("1 0 0\n0 1 0\n", "a a 0\nb b 0\n", "not square"),
        ("1 0.5\n0 1\n", "a a 0\nb b 0\n", "not symmetric: row 1, column 2"),
        ("1 0\n0 1\n", "a a 0\n", "names 1 parameters, but the matrix has 2 rows"),
        ("1 0\n0 1\n", "a a 0\na a 0\n", "a is repeated"),
        ("# b a\n1 0\n0 2\n", "a a 0\nb b 0\n", "different orders"),
        ("1 0\n0 1\n", "a a 0,5\nb b 0\n", "line 1"),
    ],
)
def test_malformed_matrix_is_rejected(matrix, names, message):
    Path("m.txt").write_text(matrix)
    Path("m.paramnames").write_text(names)
    with pytest.raises(InputError, match=message):
        load_tensors("m.txt")


@pytest.mark.parametrize("seed", range(10))
def test_mcmc_accepts_covmat_with_widely_different_scales(seed):
    factor = np.random.default_rng(seed).normal(size=(6, 7)) + 9 * np.eye(1, 7)
    units = np.array([1e-3, 1e-6, 1e-2, 1e-12, 1e-3, 0.1])
    names = list("abcdef")
    covariance = factor @ factor.T * np.outer(units, units)
    write_covmat(covariance, names, "run.covmat")
    np.testing.assert_allclose(np.loadtxt("run.covmat"), covariance, rtol=0.11)
    params = {
        name: {"prior": [-99 * unit, 99 * unit], "ref": 0} for name, unit in zip(names, units)
    }
    mcmc = {"covmat": "run.covmat", "max_samples": 5, "measure_speeds": False}
    _, sampler = cobaya.run(
        {"likelihood": {"one": None}, "params": params, "sampler": {"mcmc": mcmc}}
    )
    assert len(sampler.samples()) == 5


@pytest.mark.parametrize(
    "comment",
    [
        "# WL + GC, Gaussian covariance",
        "# Gaussian covariance",
        "# not the inverse of the Fisher matrix",
        "# h marginalised",
        "#mu_0=0.1",
    ],
)
@pytest.mark.parametrize("layout", ["{}\n# om h\n", "# om h\n{}\n", "{}\nom,h\n"])
@pytest.mark.parametrize(("name", "error"), [("wl.txt", 0.1), ("wl_cov.txt", 10)])
def test_comment_does_not_change_matrix(comment, layout, name, error):
    Path(name).write_text(layout.format(comment) + "100 0\n0 4\n")
    tensors = load_tensors(name, {"om": 0.3, "h": 0.7})
    assert tensors.parameters == ("om", "h")
    assert tensors.errors()["om"] == pytest.approx(error)


@pytest.mark.parametrize(
    "special_name", ["100*theta_s", r"{\sum}m_nu", "ln10^{10}A_s", "10^9 A_s", "H(z)"]
)
@pytest.mark.parametrize("index", [0, 1])
def test_montepython_names_with_special_characters_are_preserved(special_name, index):
    names = ["omega_b"]
    names.insert(index, special_name)
    header = ", ".join(f"{name:>16}" for name in names)
    np.savetxt("run.covmat", np.diag([0.01, 0.04]), "% .6e", "\t", header=header)
    errors = load_tensors("run.covmat", dict.fromkeys(names, 1.0)).errors()
    assert [errors[name] for name in names] == pytest.approx([0.1, 0.2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("om,10^9 A_s\n1,0\n0,1\n", r"lacks 10\^9 A_s"),
        ("# om A_s [1e-9]\n1 0\n0 1\n", r"lacks A_s \[1e-9\]"),
        ("# om A_s\n# A_s om\n1 0\n0 1\n", "different orders"),
        ("# om A_s\n1* 0*\n0 1\n", r"line 2: '1\*'"),
        ("# om A_s\n1\n0 1\n", "line 2"),
    ],
)
def test_partially_readable_matrix_is_rejected(text, message):
    Path("f.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        load_tensors("f.txt", {"om": 0.3, "A_s": 2e-9})
