"""Adapters for Cobaya's unmodified BAO, supernova and Planck likelihoods."""

from pathlib import Path

import numpy as np
import pytest
from cobaya import get_model
from cobaya.likelihoods.base_classes import SN
from support import (
    SECOND_TIER,
    assert_moments,
    build_slow_info,
    load_example_info,
    read_logged_calls,
)

from cobaya_dali import forecast


@pytest.fixture
def build_desi_info(reference_data_directory):
    """Return a builder of the DESI w0-wa input, with the named parameters fixed to Lambda-CDM."""

    def build_info(*fixed_names):
        info = load_example_info("desi_w0wa")
        info["packages_path"] = str(reference_data_directory / "cobaya_packages")
        info["params"] |= {name: {"w": -1, "wa": 0}[name] for name in fixed_names}
        del info["prior"]
        return info

    return build_info


def assert_tensors_match_chi2(result, model, whitened_step, tolerance):
    """Compare the DALI and true chi-square changes, for a step in posterior standard deviations."""
    center = result.tensors.fiducial
    point = center + result.outcome.diagnostics.posterior.cholesky_factor @ whitened_step
    expected = 2 * (model.loglike(center)[0] - model.loglike(point)[0])
    assert result.tensors.chi2(point) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("fixed_names", "published"),
    [
        # DESI DR2, arXiv:2503.14738.
        (("w", "wa"), {"omegam": (0.2975, 0.0086), "rdrag": (101.54, 0.73)}),
        pytest.param(
            ("wa",), {"omegam": (0.2969, 0.0089), "w": (-0.916, 0.078)}, marks=SECOND_TIER
        ),
    ],
)
def test_desi_posterior_matches_published_results(build_desi_info, fixed_names, published):
    marginals = forecast(build_desi_info(*fixed_names), cheap=False).marginals["exact"]
    for name, (mean, std) in published.items():
        assert marginals[name].mean == pytest.approx(mean, abs=0.1 * std)
        assert marginals[name].std == pytest.approx(std, rel=0.05)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_bao_and_supernova_dali_tensors_match_true_chi2(build_desi_info):
    info = build_desi_info()
    info["likelihood"]["sn.union3"] = None
    result = forecast(info, exact=False)
    assert all(tensors.H.any() for tensors in result.expansion.likelihood_tensors.values())
    assert_tensors_match_chi2(result, get_model(info), np.array([1, -1, 1, 1]) / 4, 0.03)


def test_subclass_with_modified_logpdf_does_not_use_stock_adapter(build_desi_info):
    from cobaya.likelihoods.bao.desi_dr2.desi_bao_all import desi_bao_all

    class InflatedErrorBAO(desi_bao_all):
        def initialize(self):
            super().initialize()
            stock_logpdf = self.logpdf
            self.logpdf = lambda x: stock_logpdf(x) / 4

    info = build_desi_info("w", "wa")
    stock_errors = forecast(info, check=False).tensors.errors()
    info["likelihood"] = {"inflated": {**desi_bao_all.get_defaults(), "external": InflatedErrorBAO}}
    for name, error in forecast(info, check=False).tensors.errors().items():
        assert error == pytest.approx(2 * stock_errors[name], rel=0.02)


def test_cepheid_calibrators_constrain_h0_in_pantheon_plus(monkeypatch):
    z = np.linspace(0.005, 0.8, 40)
    is_calibrator = np.arange(40) < 4
    # Flat Lambda-CDM with H0 = 73 and omegam = 0.3, integrated on 400 nodes per supernova.
    matter_scaling = (1 + np.outer(z, np.linspace(0, 1, 400))) ** 3
    hubble_ratio = np.sqrt(0.3 * matter_scaling + 0.7)
    distance_integral = (1 / hubble_ratio).mean(axis=1)
    moduli = 5 * np.log10((1 + z) * z * distance_integral * 299792.458 / 73) + 25
    np.savetxt(
        "sn.dat",
        np.column_stack([moduli - 19.25, z, z, is_calibrator, moduli]),
        header="cid m_b_corr zhd zhel is_calibrator ceph_dist",
        fmt="0 %.8f %.8f %.8f %d %.8f",
        comments="",
    )
    np.savetxt("sn.cov", np.concatenate([[40], 0.05**2 * np.eye(40).ravel()]))
    Path("sn.dataset").write_text("data_file = sn.dat\nmag_covmat_file = sn.cov\n")
    info = load_example_info("hz_lcdm")
    info["likelihood"] = {
        "sn.pantheonplusshoes": {"path": str(Path.cwd()), "dataset_file": "sn.dataset"}
    }
    monkeypatch.setattr(SN, "is_installed", classmethod(lambda cls, **_: True))
    result = forecast(info)

    # The Jacobian's rows are H0, omegam and the absolute magnitude.
    integral_derivative = (-(matter_scaling - 1) / (2 * hubble_ratio**3)).mean(axis=1)
    log_distance_jacobian = [-np.ones(40) / 73, integral_derivative / distance_integral]
    modulus_jacobian = 5 / np.log(10) * ~is_calibrator * log_distance_jacobian
    jacobian = np.vstack([modulus_jacobian, np.ones(40)]) / 0.05
    expected_std = np.sqrt(np.diag(np.linalg.inv(jacobian @ jacobian.T))[:2])
    assert_moments(result, "fisher", ([73, 0.3], expected_std), 0.02, 0.005)
    assert result.tensors.H.any()


@pytest.mark.parametrize(
    "name", ["planck_2018_highl_plik.TTTEEE_lite_native", "planck_2018_lensing.native"]
)
def test_planck_dali_tensors_match_true_chi2(name, reference_data_directory):
    info = {
        "theory": {"tests.reference.toy_models.ScaledSpectra": None},
        "likelihood": {name: None},
        "params": {"scale": {"prior": [0.5, 1.5], "ref": 1, "proposal": 0.01}},
        "packages_path": str(reference_data_directory / "cobaya_packages"),
    }
    result = forecast(info, check=False)
    assert result.tensors.H.any()
    assert_tensors_match_chi2(result, get_model(info), [1, 1], 0.05)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_fisher_is_invalid_for_w0_wa_from_bao_only(build_desi_info):
    assert forecast(build_desi_info(), exact=False).verdict.fisher == "invalid"


@pytest.mark.parametrize("steps", [None, {"a": 0.01, "b": 0.01, "gain": 0.01, "offset": 0.01}])
def test_nuisance_parameters_add_no_theory_calls(steps):
    info = build_slow_info(check=False, steps=steps)
    nuisance_values = {"gain": 1, "offset": 0}
    info["likelihood"]["tests.reference.toy_models.CurveProbe"]["fiducial"] |= nuisance_values
    for name, value in nuisance_values.items():
        info["params"][name] = {"prior": {"dist": "norm", "loc": value, "scale": 0.05}}
    forecast(info)
    calls = read_logged_calls()
    assert len(calls) == len(set(calls)) <= (6 if steps else 15)
