"""MockSpectroscopic against a direct integral of its formula, on CAMB's own interpolators."""

from pathlib import Path

import camb
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from galaxy_support import (
    COSMOLOGY,
    SPECTROSCOPIC,
    FiducialModel,
    build_survey_info,
    convert_to_class,
)
from scipy.integrate import quad, simpson
from scipy.signal import savgol_filter

from cobaya_dali import InputError, forecast

# Rows of z_min, z_max, dN/dz per deg^2 and bias.
BINS = [[0.3, 0.6, 900, 1.6], [0.8, 1.0, 500, 2.1]]
SURVEY = {"fsky": 0.2, "bins": BINS, "k_min": 0.01, "k_max": [0.15, 0.25], "redshift_error": 0.002}
FIDUCIAL_NUISANCE = {"spec_b_2": 2.1, "spec_P_shot_1": 0.0}
OFFSET_POINT = {"H0": 71.0, "omch2": 0.118, "spec_b_2": 2.08, "spec_P_shot_1": 30}
# The redshifts of CAMB's output: the centers of the bins in reverse order, then zero.
CAMB_REDSHIFTS = [0.9, 0.45, 0]


def run_camb(**changes):
    settings = {"redshifts": CAMB_REDSHIFTS, "kmax": 6, "k_per_logint": 30, "WantCls": False}
    return camb.get_results(camb.set_params(**COSMOLOGY | changes, **settings))


def build_cb_interpolator(results):
    """Return CAMB's interpolator of the linear spectrum of cold dark matter and baryons."""
    return results.get_matter_power_interpolator(
        False, "delta_nonu", "delta_nonu", hubble_units=False, k_hunit=False
    )


def compute_growth_rate(results, bin_index):
    """Return f as the covariance of density with velocity, over the variance of density."""
    cross = results.get_sigmaR(8, var1="delta_nonu", var2="v_newtonian_cdm")
    auto = results.get_sigmaR(8, var1="delta_nonu", var2="delta_nonu")
    return (cross / auto)[1 - bin_index] ** 2


def compute_observed_power(results, fiducial, bin_index, bias, k0, mu0):
    """Return P_obs for CAMB's `results`, at the coordinates `k0` and `mu0` of `fiducial`."""
    z_min, z_max, _, _ = BINS[bin_index]
    z = (z_min + z_max) / 2
    f0 = compute_growth_rate(fiducial, bin_index)
    fiducial_power = build_cb_interpolator(fiducial)
    power_integral = quad(lambda k: fiducial_power.P(z, k), 1e-3, 5, limit=200)[0]
    displacement_variance = power_integral / (6 * np.pi**2)

    q_r = results.h_of_z(z) / fiducial.h_of_z(z)
    q_t = fiducial.angular_diameter_distance(z) / results.angular_diameter_distance(z)
    dilation = np.sqrt(q_r**2 * mu0**2 + q_t**2 * (1 - mu0**2))
    k = k0 * dilation
    mu = mu0 * q_r / dilation

    linear_power = build_cb_interpolator(results)
    ln_k = np.linspace(np.log(1e-4), np.log(5), 1601)
    filtered = savgol_filter(np.log(linear_power.P(z, np.exp(ln_k))), 201, 3)
    smooth_power = np.exp(np.interp(np.log(k), ln_k, filtered))
    damping = np.exp(-(k**2) * displacement_variance * (1 - mu**2 + mu**2 * (1 + f0) ** 2))
    dewiggled = damping * linear_power.P(z, k, grid=False) + (1 - damping) * smooth_power

    kaiser_factor = (bias + compute_growth_rate(results, bin_index) * mu**2) ** 2
    fingers_of_god = 1 + (f0 * k * mu) ** 2 * displacement_variance
    distance_error = SURVEY["redshift_error"] * (1 + z) / results.h_of_z(z)
    error_damping = np.exp(-((k * mu * distance_error) ** 2))
    return q_r * q_t**2 * kaiser_factor * dewiggled / fingers_of_god * error_damping


def integrate_offset_chi2():
    """Return chi-square at `OFFSET_POINT`, by Simpson's rule in k and mu."""
    fiducial = run_camb()
    offset = run_camb(H0=OFFSET_POINT["H0"], omch2=OFFSET_POINT["omch2"])
    mu0 = np.linspace(0, 1, 41)
    chi2 = 0
    for index, (z_min, z_max, surface_density, bias) in enumerate(BINS):
        k0 = 0.7 * np.linspace(0.01, SURVEY["k_max"][index], 601)[:, None]
        data = compute_observed_power(fiducial, fiducial, index, bias, k0, mu0)
        offset_bias = OFFSET_POINT.get(f"spec_b_{index + 1}", bias)
        theory = compute_observed_power(offset, fiducial, index, offset_bias, k0, mu0)
        theory += OFFSET_POINT.get(f"spec_P_shot_{index + 1}", 0)
        inner_radius, outer_radius = fiducial.comoving_radial_distance(np.array([z_min, z_max]))
        volume = 4 * np.pi / 3 * (outer_radius**3 - inner_radius**3)
        number_density = surface_density * (z_max - z_min) * 41252.96 / volume
        integrand = (k0 * (theory - data) / (data + 1 / number_density)) ** 2
        integral = simpson(simpson(integrand, x=mu0), x=k0[:, 0])
        chi2 += SURVEY["fsky"] * volume / (4 * np.pi**2) * integral
    return chi2


def build_info(options=None, sampled=OFFSET_POINT):
    likelihoods = {SPECTROSCOPIC: SURVEY | (options or {})}
    info = build_survey_info(likelihoods, sampled, {"camb": None}, **FIDUCIAL_NUISANCE)
    info["params"]["spec_P_shot_1"] = {"prior": [-1000, 1000]} if "spec_P_shot_1" in sampled else 0
    return info


def test_chi2_matches_direct_integral_including_at_first_evaluation():
    expected = integrate_offset_chi2()
    assert expected > 10
    after_fiducial = FiducialModel(build_info(), SPECTROSCOPIC).compute_chi2(**OFFSET_POINT)
    assert after_fiducial == pytest.approx(expected, rel=0.005)
    first_evaluation = -2 * get_model(build_info()).loglike(OFFSET_POINT)[0]
    assert first_evaluation == pytest.approx(expected, rel=0.005)


def test_forecast_keeps_mock_coordinates_at_other_expansion_point():
    info = build_info(sampled=["H0"])
    result = forecast(info, fiducial={"H0": 70.1}, steps={"H0": 0.05}, check=False)
    survey = FiducialModel(info, SPECTROSCOPIC)
    expected = (survey.compute_chi2(H0=70.15) - survey.compute_chi2(H0=70.05)) / 0.2
    assert result.tensors.gradient[0] == pytest.approx(expected, rel=0.01)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_unmodelled_change_is_observed_in_fitted_model_coordinates():
    info = build_info(sampled=["spec_b_2"])
    bias = forecast(info, unmodelled={"params": {"H0": 70.2}}, check=False).summary()["bias"]
    fisher = forecast(build_info(sampled=["H0", "spec_b_2"]), check=False).tensors.F
    assert bias["spec_b_2"]["fisher"] == pytest.approx(0.2 * fisher[0, 1] / fisher[1, 1], rel=0.02)


@pytest.mark.parametrize(
    "text",
    [
        "0.3 0.6 900 1.6\n0.8 1.0 500 2.1\n",
        "bias,z_min,z_max,dN/dz [1/deg^2]\n1.6,0.3,0.6,900\n2.1,0.8,1.0,500\n",
        "# zmin zmax dndz b\n0.3 0.6 900 1.6\n0.8 1.0 500 2.1\n",
    ],
)
def test_bins_from_file_equal_bins_from_list(text):
    Path("bins.txt").write_text(text)
    actual = get_model(build_info({"bins": "bins.txt"})).likelihood[SPECTROSCOPIC]
    expected = get_model(build_info({"bins": BINS})).likelihood[SPECTROSCOPIC]
    assert actual._survey.get_report_settings() == expected._survey.get_report_settings()
    assert actual.nuisance_defaults == expected.nuisance_defaults


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": None}, "Give bins"),
        ({"bins": [[0.5, 0.3, 900, 1.6]]}, "z_max of bin 1"),
        ({"bins": [[0.3, 0.6, 900, 1.6], [0.5, 0.8, 900, 2]]}, "overlap at z = 0.5"),
        ({"bins": [[0.3, 0.6, 4e-4, 1.6], [0.6, 0.8, 3e-4, 2]]}, "look like densities in space"),
        ({"bins": [[0.3, 0.6, 900]]}, "rows of"),
        ({"bins": "volume.txt"}, "number of galaxies is not understood"),
        ({"k_max": 0.005}, "above k_min"),
        ({"k_max": [0.1, 0.2, 0.3]}, "one for each of 2"),
    ],
)
def test_invalid_bins_are_rejected_before_any_theory_call(options, message):
    Path("volume.txt").write_text("z_min z_max n[h^3/Mpc^3] b\n0.3 0.6 4 1.6\n0.6 0.8 3 2\n")
    with pytest.raises(LoggedError, match=message):
        get_model(build_info(options))


def test_double_counted_survey_is_rejected(reference_data_directory):
    mock_options = {"fiducial": {"H0": 70.0}}
    second_survey = mock_options | {"class": SPECTROSCOPIC, "preset": "desi", "prefix": "x_"}
    for other_likelihoods, message in [
        ({"cobaya_dali.MockBAO": mock_options}, "same galaxies"),
        ({"cobaya_dali.MockBAO": mock_options | {"measured": "bao.desi_dr2"}}, "same galaxies"),
        ({"bao.desi_dr2": None}, "same galaxies"),
        ({"second": second_survey}, "same volume"),
    ]:
        info = build_survey_info({SPECTROSCOPIC: {"preset": "desi"}}, ["H0"])
        info["likelihood"] |= other_likelihoods
        with pytest.raises(InputError, match=message):
            forecast(info | {"packages_path": str(reference_data_directory / "cobaya_packages")})


@pytest.mark.slow
def test_class_chi2_matches_camb():
    pytest.importorskip("classy")
    info = build_info(sampled=["H0", "spec_b_2"])
    point = {"H0": 71, "spec_b_2": 2.08}
    expected = FiducialModel(info, SPECTROSCOPIC).compute_chi2(**point)
    actual = FiducialModel(convert_to_class(info), SPECTROSCOPIC).compute_chi2(**point)
    assert actual == pytest.approx(expected, rel=0.02)
