"""Delensing and the lensing covariance, compared with CAMB's correlation-function code."""

from types import SimpleNamespace

import camb
import numpy as np
import pytest
from camb import correlations

from cobaya_dali.likelihoods.cmb.patch import Patch
from cobaya_dali.likelihoods.mock_cmb import MockCMB
from cobaya_dali.physics.cmb.lensing_response import LensingResponse

LMAX = 2500
CAMB_COLUMNS = ("tt", "ee", "bb", "te")
ELL = np.arange(LMAX + 1.0)
D_ELL_FACTOR = ELL * (ELL + 1) / (2 * np.pi)
POTENTIAL_NOISE = 3e-8 / (ELL * (ELL + 1)).clip(1) ** 2


def compute_camb_spectra(**changes):
    cosmology = {"H0": 67.4, "ombh2": 0.0224, "omch2": 0.12, "tau": 0.054, "As": 2.1e-9} | changes
    results = camb.get_results(camb.set_params(lmax=LMAX, lens_potential_accuracy=0, **cosmology))
    tables = results.get_cmb_power_spectra(lmax=LMAX, CMB_unit="muK", raw_cl=True)
    spectra = dict(zip(CAMB_COLUMNS, tables["total"].T)) | {"pp": tables["lens_potential"][:, 0]}
    for name, spectrum in zip(CAMB_COLUMNS, tables["unlensed_total"].T):
        spectra[f"unlensed_{name}"] = spectrum
    return spectra


@pytest.fixture(scope="module")
def theory():
    return compute_camb_spectra()


def to_camb_convention(spectra, potential_fraction=1.0):
    """Return the unlensed D_l as columns, and [L (L + 1)]^2 C_L / 2 pi of the potential."""
    unlensed = np.array([spectra[f"unlensed_{name}"] * D_ELL_FACTOR for name in CAMB_COLUMNS]).T
    return unlensed, potential_fraction * spectra["pp"] * D_ELL_FACTOR * ELL * (ELL + 1)


def lens_with_camb(spectra, potential_fraction):
    lensed = correlations.lensed_cls(*to_camb_convention(spectra, potential_fraction), lmax=LMAX)
    return dict(zip(CAMB_COLUMNS, lensed.T / D_ELL_FACTOR.clip(1e-9)))


def delens_with_camb(spectra):
    return lens_with_camb(spectra, POTENTIAL_NOISE / (POTENTIAL_NOISE + spectra["pp"]))


def compute_observables(patch, spectra):
    return np.concatenate(patch.compute_observables(spectra, {}))


def build_experiment(spectra, **options):
    """Return a patch with `options`, its mock observables, and its measurement."""
    defaults = MockCMB.get_defaults() | {"fsky": 0.5, "noise_uk_arcmin": 2, "beam_arcmin": 2}
    patch = Patch(defaults | options)
    mock = compute_observables(patch, spectra)
    return patch, mock, patch.build_measurement(mock, {}, None)


def test_lensed_spectra_match_camb(theory):
    unlensed = {name: theory[f"unlensed_{name}"] for name in CAMB_COLUMNS}
    response = LensingResponse(unlensed, theory["pp"])
    ell = [30, 200, 700, 1400]
    expected = lens_with_camb(theory, 1)
    for name in ("tt", "ee", "bb"):
        lensed = unlensed[name][ell] + response.compute_change(name, np.eye(LMAX + 1)[ell])
        np.testing.assert_allclose(lensed, expected[name][ell], rtol=0.01 if name == "bb" else 1e-3)


@pytest.fixture(scope="module")
def delensed(theory, tmp_path_factory):
    """An experiment with tabulated lensing noise, and CAMB's delensed spectra for that noise."""
    path = tmp_path_factory.mktemp("noise") / "nl.txt"
    np.savetxt(path, np.column_stack([ELL, POTENTIAL_NOISE])[2:])
    patch, mock, measurement = build_experiment(
        theory,
        ell_ranges={name: [30, 1500] for name in CAMB_COLUMNS},
        delensed=True,
        lensing_noise={"file": str(path), "column": 2, "convention": "potential"},
    )
    expected = delens_with_camb(theory)
    scales = expected | {"te": np.sqrt(expected["tt"] * expected["ee"])}
    return SimpleNamespace(
        patch=patch, mock=mock, measurement=measurement, expected=expected, scales=scales
    )


def test_delensed_spectra_match_camb_with_residual_potential(delensed):
    data = delensed.measurement.gaussian_spectra.data
    for name, tolerance in {"tt": 1e-3, "te": 2e-3, "ee": 2e-3, "bb": 0.015}.items():
        spectrum = data[delensed.patch.layout.get_slice(name, 30, 1500)]
        errors = (spectrum - delensed.expected[name][30:1501]) / delensed.scales[name][30:1501]
        np.testing.assert_allclose(errors, 0, atol=tolerance)


@pytest.mark.parametrize("shape", [1, np.cos(ELL / 200)], ids=["constant", "oscillating"])
@pytest.mark.parametrize("source", ["pp", "unlensed_tt", "unlensed_te", "unlensed_ee"])
def test_derivatives_of_delensed_spectra_match_camb(theory, delensed, source, shape):
    perturbed = theory | {source: theory[source] * (1 + 1e-3 * shape)}
    difference = compute_observables(delensed.patch, perturbed) - delensed.mock
    change = delensed.measurement.delens_difference(difference)
    camb_perturbed = delens_with_camb(perturbed)
    for name in CAMB_COLUMNS:
        scale = 1e-3 * delensed.scales[name][30:1501]
        expected = (camb_perturbed[name] - delensed.expected[name])[30:1501] / scale
        actual = change[delensed.patch.layout.get_slice(name, 30, 1500)] / scale
        np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max() + 1e-4)


def compute_camb_covariance(spectra, ell_slice, mode_counts):
    """Return the covariance of ln BB and ln PP, from CAMB's derivatives at every multipole."""
    unlensed, potential = to_camb_convention(spectra)
    lensed_bb = (D_ELL_FACTOR * spectra["bb"])[ell_slice, None]
    potential_derivatives = correlations.lensed_cl_derivatives(unlensed, potential, LMAX)
    potential_jacobian = potential_derivatives[2, ell_slice] / lensed_bb
    unlensed_derivatives = correlations.lensed_cl_derivative_unlensed(potential, LMAX)
    ee_jacobian = unlensed_derivatives[2, ell_slice] * unlensed[:, 1] / lensed_bb
    gaussian_block = np.diag(2 / mode_counts[ell_slice])
    cross_block = potential_jacobian[:, ell_slice] * 2 / mode_counts[ell_slice]
    bb_block = gaussian_block + sum(
        jacobian * 2 / mode_counts @ jacobian.T for jacobian in (potential_jacobian, ee_jacobian)
    )
    return np.block([[bb_block, cross_block], [cross_block.T, gaussian_block]])


@pytest.mark.full
def test_covariance_of_b_modes_and_potential_matches_camb_derivatives(theory):
    """Compare the Fisher information on amplitudes of BB and PP."""
    last_ell = 600
    patch, mock, measurement = build_experiment(
        theory,
        ell_ranges={"bb": [2, last_ell], "pp": [2, last_ell]},
        lensing_noise=0,
        lensing_covariance=True,
        noise_uk_arcmin=0,
    )
    mode_counts = 0.5 * (2 * ELL + 1)
    ell_slice = slice(2, last_ell + 1)
    covariance = compute_camb_covariance(theory, ell_slice, mode_counts)
    for weights in ((1, 0), (1, 1), (1, -1)):
        direction = np.zeros(len(mock))
        for name, weight in zip(("bb", "pp"), weights):
            direction[patch.layout.get_slice(name)] = weight * theory[name]
        relative_change = np.repeat(weights, last_ell - 1)
        expected = relative_change @ np.linalg.solve(covariance, relative_change)
        information = measurement.compute_inner_products(direction[None])[0, 0]
        assert information == pytest.approx(expected, rel=0.02)
        assert measurement.chi2(mock + 1e-3 * direction) == pytest.approx(1e-6 * expected, rel=0.02)
    gaussian_information = relative_change**2 @ np.tile(mode_counts[ell_slice], 2) / 2
    assert expected != pytest.approx(gaussian_information, rel=0.1)


@pytest.mark.parametrize("change", [{"H0": 67.45}, {"ombh2": 0.02242}, {"omch2": 0.12005}])
def test_quadrature_over_nodes_matches_sum_over_all_multipoles(theory, change):
    perturbed = compute_camb_spectra(**change)
    ell_ranges = {name: [2, LMAX] for name in ("tt", "te", "ee", "bb", "pp")}

    def compute_chi2(frequencies_ghz):
        patch, _, measurement = build_experiment(
            theory, ell_ranges=ell_ranges, lensing_noise=0, frequencies_ghz=frequencies_ghz
        )
        return measurement.chi2(compute_observables(patch, perturbed))

    expected = compute_chi2(None)
    assert expected > 1
    assert compute_chi2([150]) == pytest.approx(expected, rel=5e-4)


def test_lensing_covariance_keeps_wishart_shape_at_low_multipoles(theory):
    patch, mock, measurement = build_experiment(
        theory, lensing_covariance=True, ell_ranges={"ee": [2, 10]}, noise_uk_arcmin=0
    )
    for factor in (0.4, 2.5):
        scaled = mock.copy()
        scaled[patch.layout.get_slice("ee")] *= factor
        expected = 0.5 * (11**2 - 4) * (1 / factor + np.log(factor) - 1)
        assert measurement.chi2(scaled) == pytest.approx(expected, rel=0.01)
