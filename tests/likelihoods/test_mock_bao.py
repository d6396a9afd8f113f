"""Anisotropic mock BAO, and mocks of measured surveys."""

from pathlib import Path

import numpy as np
import pytest
from cobaya import LoggedError, get_model
from cobaya.likelihoods.base_classes import BAO
from scipy.integrate import quad

from cobaya_dali import forecast

MOCK_BAO = "cobaya_dali.MockBAO"
FIDUCIAL = {"H0": 68, "omegam": 0.3}
SHIFTED_POINT = {"H0": 69, "omegam": 0.32}
# The redshift, the errors of D_M and D_H in per cent, and their correlation.
ERROR_TABLE = np.array([[0.5, 1.0, 2.0, -0.4], [1.1, 0.8, 1.3, -0.45]])


class GaussianSurvey(BAO):
    install_options = {}


class LaplaceSurvey(GaussianSurvey):
    def initialize(self):
        super().initialize()
        self.logpdf = lambda prediction: -np.abs(prediction - self.data["value"]).sum()


def build_info(likelihood):
    params = {"H0": {"prior": [50, 90]}, "omegam": {"prior": [0.1, 0.6]}, "rdrag": None}
    return {"theory": {"cobaya_dali.Background": None}, "likelihood": likelihood, "params": params}


def build_mock_model(**options):
    return get_model(build_info({MOCK_BAO: options | {"fiducial": FIDUCIAL}}))


def compute_distance_ratios(z, rdrag, H0, omegam):
    """Return D_M / r_d and D_H / r_d in flat LCDM."""

    def compute_hubble_distance(redshift):
        return 299792.458 / H0 / np.sqrt(omegam * (1 + redshift) ** 3 + 1 - omegam)

    return np.array([quad(compute_hubble_distance, 0, z)[0], compute_hubble_distance(z)]) / rdrag


@pytest.mark.parametrize(
    ("header", "column_order", "correlation_sign"),
    [
        ("", [0, 1, 2, 3], 1),
        ("# z sigma_DM/rd[%] sigma_DH/rd[%] r_MH\n", [0, 1, 2, 3], 1),
        ("z rho err_DH err_DM\n", [0, 3, 2, 1], 1),
        ("z alpha_perp alpha_par corr\n", [0, 1, 2, 3], 1),
        ("# z sigma_DA sigma_H correlation\n", [0, 1, 2, 3], -1),
        ("z sigma_Hs sigma_DA/s r\n", [0, 2, 1, 3], -1),
    ],
)
def test_chi2_uses_both_distances_and_their_correlation(header, column_order, correlation_sign):
    rows = (ERROR_TABLE * [1, 1, 1, correlation_sign])[:, column_order]
    Path("errors.txt").write_text(header + "\n".join(" ".join(map(str, row)) for row in rows))
    model = build_mock_model(errors_file="errors.txt")
    _, (fiducial_rdrag,) = model.loglike(FIDUCIAL)
    loglike, (shifted_rdrag,) = model.loglike(SHIFTED_POINT)
    expected = 0
    for z, *errors_percent, correlation in ERROR_TABLE:
        fiducial_ratios = compute_distance_ratios(z, fiducial_rdrag, **FIDUCIAL)
        shifted_ratios = compute_distance_ratios(z, shifted_rdrag, **SHIFTED_POINT)
        transverse, radial = 100 * (shifted_ratios / fiducial_ratios - 1) / errors_percent
        quadratic_form = transverse**2 + radial**2 - 2 * correlation * transverse * radial
        expected += quadratic_form / (1 - correlation**2)
    assert -2 * loglike == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5 0.01 0.02 -0.4", "per cent"),
        ("0.5 1 2 40", "between -1 and 1"),
        ("0.5 1 2", "3 columns"),
        ("z DM sigma_DM DH sigma_DH r\n0.5 13 0.2 21 0.4 -0.4", "could be"),
    ],
)
def test_invalid_or_ambiguous_error_table_is_rejected(text, message):
    Path("errors.txt").write_text(text)
    with pytest.raises(LoggedError, match=message):
        build_mock_model(errors_file="errors.txt")


def test_mock_of_measured_survey_uses_its_covariance():
    np.savetxt("cov.txt", [[0.04, -0.03], [-0.03, 0.2]])

    def write_survey(transverse, radial):
        """Write the measurements, and return the likelihood block that reads them."""
        Path("mean.txt").write_text(f"0.7 {transverse} DM_over_rs\n0.7 {radial} DH_over_rs\n")
        options = {"path": ".", "measurements_file": "mean.txt", "cov_file": "cov.txt"}
        return {f"{__name__}.GaussianSurvey": options}

    mock_model = build_mock_model(measured=write_survey(10, 30))
    fiducial_loglike, (rdrag,) = mock_model.loglike(FIDUCIAL)
    assert fiducial_loglike == 0
    survey = write_survey(*compute_distance_ratios(0.7, rdrag, **FIDUCIAL))
    expected = get_model(build_info(survey)).loglike(SHIFTED_POINT)[0]
    assert mock_model.loglike(SHIFTED_POINT)[0] == pytest.approx(expected, rel=2e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_mock_of_desi_dr2_has_same_fisher_matrix(reference_data_directory):
    def compute_tensors(likelihood):
        packages = {"packages_path": str(reference_data_directory / "cobaya_packages")}
        return forecast(build_info(likelihood) | packages, check=False).tensors

    expected = compute_tensors({"bao.desi_dr2": None})
    fiducial = dict(zip(expected.parameters, expected.fiducial))
    actual = compute_tensors({MOCK_BAO: {"measured": "bao.desi_dr2", "fiducial": fiducial}})
    np.testing.assert_allclose(actual.F, expected.F, rtol=1e-4)


@pytest.mark.parametrize("name", [f"{__name__}.LaplaceSurvey", "sn.union3", "bao.nonesuch"])
def test_mock_of_non_gaussian_or_unknown_survey_is_rejected(name):
    Path("mean.txt").write_text("0.7 17 0.2 DM_over_rs\n")
    options = {"path": ".", "measurements_file": "mean.txt"}
    with pytest.raises(LoggedError, match=r"not a Gaussian BAO|there is no likelihood"):
        build_mock_model(measured={name: options})
