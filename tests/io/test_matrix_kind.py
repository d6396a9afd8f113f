"""Inferring whether a file holds a Fisher matrix or a covariance."""

from pathlib import Path

import cobaya
import numpy as np
import pytest

from cobaya_dali import InputError, Tensors, compare, load_tensors, save_tensors

FIDUCIAL = {"a": 0, "b": 0}
# The error on `a` when the same numbers are read as each kind of matrix.
EXPECTED_ERRORS = {"covariance": 0.1, "fisher": 10}


def write_matrix(name, title=""):
    Path(name).write_text(f"{title}\n# a b\n0.01 0\n0 0.04\n")
    return name


def assert_kind(path, expected, **options):
    error = load_tensors(path, FIDUCIAL, **options).errors()["a"]
    assert error == pytest.approx(EXPECTED_ERRORS[expected])


@pytest.mark.parametrize(
    "name",
    [
        "covmatrix.txt",
        "covariances.txt",
        "covar.txt",
        "cov2018.txt",
        "PlanckCov.dat",
        "paramcov.csv",
        "run.cov",
        "COV_MAT.TXT",
        "fisher.covmat",
        "inv_fisher.txt",
        "FisherInverse.txt",
    ],
)
def test_file_name_implies_covariance(name):
    assert_kind(write_matrix(name), "covariance")


@pytest.mark.parametrize(
    "name",
    [
        "m.txt",
        "sky_coverage.txt",
        "recovered.txt",
        "invcov.txt",
        "icov.txt",
        "covinv.txt",
        "cov_matrix_inverse.txt",
        "inverse_covariance.txt",
        "run.invcov",
        "fisher_inverted_hierarchy.txt",
    ],
)
def test_file_name_implies_fisher_matrix(name):
    assert_kind(write_matrix(name), "fisher")


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("# covariance matrix", "covariance"),
        ("Covariance", "covariance"),
        ("% Parameter covariance matrix for Planck, 2018", "covariance"),
        ("# Covariance matrix (Gaussian approximation)", "covariance"),
        ("# Covariance from the Fisher matrix", "covariance"),
        ("# Inverse of the Fisher matrix", "covariance"),
        ("# inverse covariance matrix", "fisher"),
        ("# Fisher matrix\n# covariance matrix: full", "fisher"),
        ("# Euclid, with the full covariance matrix", "fisher"),
        ("# covariance: Gaussian", "fisher"),
        ("# covmat = planck.covmat", "fisher"),
    ],
)
def test_title_determines_kind_if_file_name_is_neutral(title, expected):
    assert_kind(write_matrix("params.txt", title), expected)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("fisher.txt", "# covariance matrix"),
        ("invcov.txt", "# Covariance"),
        ("cov.txt", "# Fisher matrix"),
        ("run.covmat", "# Euclid Fisher information matrix"),
        ("covmatrix.txt", "# inverse covariance"),
        ("params.txt", "# Planck 2018 covariance matrix"),
        ("fisher_cov.txt", ""),
    ],
)
def test_ambiguous_file_requires_kind(name, title):
    with pytest.raises(InputError, match="Set `kind`"):
        load_tensors(write_matrix(name, title), FIDUCIAL)
    for kind in EXPECTED_ERRORS:
        assert_kind(name, kind, kind=kind)


def test_kind_option_applies_to_likelihood_compare_and_sampler():
    path = write_matrix("m.txt")
    Path("m.paramnames").write_text("a a 0\nb b 0\n")
    options = {"tensors": path, "kind": "covariance"}
    model = cobaya.get_model(
        {"likelihood": {"cobaya_dali.DALI": options}, "params": FIDUCIAL | {"a": 1}}
    )
    assert model.loglike({})[0] == pytest.approx(-50)
    assert compare(**options).marginals["fisher"]["a"].std == pytest.approx(0.1)
    sampler = {"cobaya_dali.Compare": options | {"plots": False}}
    result = cobaya.run({"likelihood": {"one": None}, "sampler": sampler})[1].products()["result"]
    assert result.marginals["fisher"]["a"].std == pytest.approx(0.1)


def test_invalid_kind_is_rejected():
    tensors = Tensors.from_arrays(["a"], [0], np.eye(1))
    with pytest.raises(InputError, match="Did you mean 'covariance'"):
        load_tensors(write_matrix("m.txt"), FIDUCIAL, "covarience")
    with pytest.raises(InputError, match="holds tensors"):
        load_tensors(tensors, kind="covariance")
    with pytest.raises(InputError, match="name of a covariance"):
        save_tensors(tensors, "covmatrix.txt")
