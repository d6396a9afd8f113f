"""Full-size checks against the paper and other codes: pytest -m slow."""

import os

import cobaya
import numpy as np
import pytest
from support import MOCK_CMB, assert_moments, get_moments, load_example_info, run_cobaya

from cobaya_dali import forecast
from cobaya_dali.physics.cmb.lensing_reconstruction import ESTIMATORS, Reconstruction
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from tests.reference.dali_paper import (
    TABLE_IV,
    compute_fiducial_spectra,
    compute_instrument_noise,
    get_interval_mev,
    run_table_iv_row,
)
from tests.reference.quadrature import integrate_desi_w0wa_moments

pytestmark = pytest.mark.slow
# Set this variable to keep CAMB's evaluations between test runs.
CACHE_DIRECTORY = os.environ.get("COBAYA_DALI_CACHE", "cache")
# For mnu = 60 meV, from an independent code: the Fisher error, and DALI's mean and width, in meV.
MNU_REFERENCES = {
    ("a", False, 60): (59.6, 67.4, 39.7),
    ("a", True, 60): (26.5, 60.0, 24.8),
    ("b", False, 60): (54.2, 63.4, 36.5),
    ("b", True, 60): (24.7, 59.5, 23.6),
}


@pytest.mark.parametrize("row", TABLE_IV, ids=str)
def test_neutrino_mass_forecast_matches_table_iv(row):
    result = run_table_iv_row(*row, CACHE_DIRECTORY)
    mnu = {kind: table["mnu"] for kind, table in result.marginals.items()}
    fisher_std, *dali_moments = MNU_REFERENCES.get(row, TABLE_IV[row][:1])
    assert 1000 * mnu["fisher"].std == pytest.approx(fisher_std, rel=0.02)
    if dali_moments:
        dali_mean, dali_std = dali_moments
        assert 1000 * mnu["dali"].mean == pytest.approx(dali_mean, abs=0.05 * dali_std)
        assert 1000 * mnu["dali"].std == pytest.approx(dali_std, rel=0.04)
    np.testing.assert_allclose(get_interval_mev(mnu["exact"]), TABLE_IV[row][2], atol=5)
    assert result.outcome.reference_posterior.call_count <= 120


@pytest.mark.parametrize(
    ("name", "expected_onset", "is_invalid"),
    [("experiment_b", 22.5, True), ("experiment_b_bao", 139, False)],
)
def test_experiment_b_concavity_onset_matches_reference(name, expected_onset, is_invalid):
    result = forecast(load_example_info(name), exact=False, cache=CACHE_DIRECTORY)
    onset = result.outcome.diagnostics.concavity_onsets["omch2", "mnu"]
    assert onset == pytest.approx(expected_onset, rel=0.1)
    assert (result.verdict.fisher == "invalid") == is_invalid
    assert result.outcome.reference_posterior.call_count <= 64


def test_experiment_b_posterior_is_unchanged_by_reweighting_with_camb():
    info = load_example_info("experiment_b")
    result = forecast(info, cache=CACHE_DIRECTORY)
    assert result.summary()["exact"]["converged"]
    assert result.outcome.reference_posterior.call_count <= 96
    chain = result.outcome.posteriors.chains["exact"]
    points = chain.samples.points[:100]
    weights = chain.samples.weights[:100]
    model = cobaya.get_model({block: info[block] for block in ("theory", "likelihood", "params")})
    exact_chi2 = np.array([-2 * model.loglike(point)[0] for point in points])
    chi2_errors = exact_chi2 - chain.chi2[MOCK_CMB][:100]
    original = WeightedSamples(points, weights, 1, 1)
    reweighted = WeightedSamples(points, weights * np.exp(-chi2_errors / 2), 1, 1)
    np.testing.assert_allclose((reweighted.mean - original.mean) / original.std, 0, atol=0.04)
    np.testing.assert_allclose(reweighted.std, original.std, rtol=0.03)


class TruncatedTeReconstruction(Reconstruction):
    """A reconstruction whose TE response is zero above l = 3000, as in CLASS_delens."""

    def _compute_group_noise(self, grid, spectra, noise, names):
        truncated_te = spectra["te"] * (np.arange(5001) <= 3000)
        return super()._compute_group_noise(grid, {**spectra, "te": truncated_te}, noise, names)


@pytest.mark.parametrize(("experiment", "noise_level"), [("a", 5), ("b", 1)])
def test_lensing_noise_matches_class_delens(experiment, noise_level, reference_data_directory):
    table = np.loadtxt(reference_data_directory / "lensing_noise" / f"experiment_{experiment}.txt")[
        :2999
    ]
    L = table[:, 0].astype(int)
    expected = dict(zip(("mv", *ESTIMATORS), table[:, 1:].T / (L * (L + 1))))
    lensed, unlensed, _ = compute_fiducial_spectra()
    instrument_noise = compute_instrument_noise(noise_level)
    actual = Reconstruction().compute_noise(lensed, unlensed, instrument_noise)
    for name in ("tt", "ee", "eb", "tb"):
        np.testing.assert_allclose(actual[name][L], expected[name], rtol=0.05)
    np.testing.assert_allclose(actual["mv"][L][L >= 30], expected["mv"][L >= 30], rtol=0.05)
    # That code's TE response is zero above the temperature cut, and the discontinuity acts as a
    # lensing signal. With the same truncation, TE and the combination agree at every L.
    actual = TruncatedTeReconstruction().compute_noise(lensed, unlensed, instrument_noise)
    for name in ("te", "mv"):
        np.testing.assert_allclose(actual[name][L], expected[name], rtol=0.05)


def test_quadratic_estimator_noise_matches_pytempura():
    pytempura = pytest.importorskip("pytempura")
    lensed, unlensed = (
        {name: spectrum[:3001] for name, spectrum in spectra.items()}
        for spectra in compute_fiducial_spectra()[:2]
    )
    noise = compute_instrument_noise(5, 3000)
    reconstruction = Reconstruction(ESTIMATORS, (30, 3000), (30, 3000), method="quadratic")
    actual = reconstruction.compute_noise(lensed, unlensed, noise)
    response = {name.upper(): spectrum for name, spectrum in lensed.items()}
    response["BB"] = 0 * lensed["bb"]
    total = {name.upper(): spectrum + noise.get(name, 0) for name, spectrum in lensed.items()}
    estimator_names = [name.upper() for name in ESTIMATORS]
    expected = pytempura.get_norms(estimator_names, response, response, total, 30, 3000)
    for name in ESTIMATORS:
        np.testing.assert_allclose(actual[name][2:], expected[name.upper()][0][2:], rtol=1e-3)


def compute_planck_fisher_errors(theory, fiducial):
    ell_ranges = {name: [2, 2000] for name in ("tt", "te", "ee", "pp")}
    options = {"preset": "planck", "ell_ranges": ell_ranges, "fiducial": fiducial}
    info = {
        "theory": theory,
        "likelihood": {MOCK_CMB: options},
        "params": {name: {"prior": [value / 2, 2 * value]} for name, value in fiducial.items()},
    }
    steps = {name: 0.01 * value for name, value in fiducial.items()}
    result = forecast(info, steps=steps, check=False, cache=CACHE_DIRECTORY)
    return get_moments(result, "fisher")[1]


def test_class_and_camb_give_same_fisher_errors():
    pytest.importorskip("classy")
    fiducial = {"omch2": 0.12, "ombh2": 0.0224, "H0": 67.4, "As": 2.1e-9, "ns": 0.966, "tau": 0.054}
    camb_args = {"lens_potential_accuracy": 2, "mnu": 0, "num_massive_neutrinos": 0}
    camb_errors = compute_planck_fisher_errors({"camb": {"extra_args": camb_args}}, fiducial)
    class_names = ("omega_cdm", "omega_b", "H0", "A_s", "n_s", "tau_reio")
    class_args = {"non_linear": "hmcode", "N_ur": 3.044}
    class_errors = compute_planck_fisher_errors(
        {"classy": {"extra_args": class_args}}, dict(zip(class_names, fiducial.values()))
    )
    print("CLASS / CAMB:", class_errors / camb_errors)
    np.testing.assert_allclose(camb_errors, class_errors, rtol=0.02)


def test_fisher_errors_are_continuous_at_zero_neutrino_mass():
    fisher_errors = []
    for mnu in (0, 1e-4):
        info = load_example_info("experiment_b")
        options = info["likelihood"][MOCK_CMB]
        options["fiducial"]["mnu"] = mnu
        options["ell_ranges"] = {name: [30, 1000] for name in ("tt", "ee", "pp")}
        info["theory"]["camb"]["extra_args"] = {"lens_potential_accuracy": 1}
        info["params"] |= {
            name: value for name, value in options["fiducial"].items() if name not in ("mnu", "As")
        }
        steps = {"mnu": 0.02, "As": 1e-10}
        result = forecast(info, steps=steps, check=False, cache=CACHE_DIRECTORY)
        assert not result.tensors.gradient.any()
        fisher_errors.append(get_moments(result, "fisher")[1])
    np.testing.assert_allclose(*fisher_errors, rtol=0.03)


def test_desi_w0_wa_posterior_matches_quadrature(reference_data_directory):
    packages_path = reference_data_directory / "cobaya_packages"
    info = load_example_info("desi_w0wa", plots=False) | {"packages_path": str(packages_path)}
    direct_result = run_cobaya(info)
    emulated_result = forecast(info, cheap=False)
    expected = integrate_desi_w0wa_moments(packages_path / "data" / "bao_data" / "desi_bao_dr2")
    assert direct_result.verdict.fisher == "invalid"
    for result in (direct_result, emulated_result):
        assert_moments(result, "exact", expected, 0.05, 0.03)
