"""Channels, foregrounds and bands, compared with the trace formula and with simulations."""

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from scipy import stats
from support import MOCK_CMB, build_toy_cmb_info

from cobaya_dali import Foreground, InputError, forecast
from cobaya_dali.cobaya_interface.model.probe import resolve_mock_fiducial
from cobaya_dali.numerics.arrays import scale_to_unit_diagonal
from cobaya_dali.physics.cmb.foregrounds import (
    CIB,
    Dust,
    DustDecorrelation,
    KineticSZ,
    Radio,
    ThermalSZ,
    ThermalSZCIB,
)
from tests.reference.toy_models import TOY_FIDUCIAL, compute_toy_spectra

FREQUENCIES_GHZ = np.array([30.0, 95, 150, 270])
NOISE_UK_ARCMIN = [30, 3, 4, 15]
BEAMS_ARCMIN = [60, 30, 17, 9]
CHANNELS = {
    "frequencies_ghz": FREQUENCIES_GHZ.tolist(),
    "noise_uk_arcmin": NOISE_UK_ARCMIN,
    "beam_arcmin": BEAMS_ARCMIN,
}
GALAXY_FIDUCIAL = {
    "A_dust_BB": 28,
    "alpha_dust": -0.16,
    "beta_dust": 1.54,
    "A_sync_BB": 1.6,
    "alpha_sync": -0.93,
    "beta_sync": -3,
    "rho_dust_sync": 0,
}
B_MODE_OPTIONS = {"foregrounds": ["dust", "synchrotron"], "ell_ranges": {"bb": [2, 300]}}
FIDUCIAL_POINT = list(TOY_FIDUCIAL.values())
ELL = np.arange(2, 301)
RADIANS_PER_ARCMINUTE = np.pi / 10800
# Planck's constant over Boltzmann's.
KELVIN_PER_GHZ = 0.0479924
CMB_TEMPERATURE = 2.72548


def compute_noise(ell, factor=2):
    """Return the noise covariance, (ell_count, 4, 4). `factor` is 1 for T, and 2 for E or B."""
    beams = np.array(BEAMS_ARCMIN) * RADIANS_PER_ARCMINUTE
    beam_exponent = np.outer(ell * (ell + 1), beams**2) / (8 * np.log(2))
    white_noise = factor * (np.array(NOISE_UK_ARCMIN) * RADIANS_PER_ARCMINUTE) ** 2
    return (white_noise * np.exp(beam_exponent))[:, None] * np.eye(4)


def compute_sed(compute_antenna_temperature, pivot_ghz):
    """Return an SED in CMB units at each channel, relative to its value at `pivot_ghz`."""
    ghz = np.append(FREQUENCIES_GHZ, pivot_ghz)
    x = KELVIN_PER_GHZ * ghz / CMB_TEMPERATURE
    sed = compute_antenna_temperature(ghz) * np.expm1(x) ** 2 / (x**2 * np.exp(x))
    return sed[:-1] / sed[-1]


def compute_b_mode_covariance(ell, amplitude=1, **changes):
    """Evaluate the model of Wolz et al. from Planck's law, with noise."""
    values = GALAXY_FIDUCIAL | changes
    dust_sed = compute_sed(
        lambda ghz: ghz ** (1 + values["beta_dust"]) / np.expm1(KELVIN_PER_GHZ * ghz / 20), 353
    )
    sync_sed = compute_sed(lambda ghz: ghz ** values["beta_sync"], 23)
    dust = (values["A_dust_BB"] * (ell / 80) ** values["alpha_dust"])[:, None, None]
    sync = (values["A_sync_BB"] * (ell / 80) ** values["alpha_sync"])[:, None, None]
    cross_sed = np.outer(dust_sed, sync_sed) + np.outer(sync_sed, dust_sed)
    cross = values["rho_dust_sync"] * np.sqrt(dust * sync) * cross_sed
    galaxy = dust * np.outer(dust_sed, dust_sed) + sync * np.outer(sync_sed, sync_sed) + cross
    cmb = compute_toy_spectra(400, amplitude, *FIDUCIAL_POINT[1:])["bb"][ell, None, None]
    return cmb + galaxy * (2 * np.pi / (ell * (ell + 1)))[:, None, None] + compute_noise(ell)


def compute_wishart_chi2(data, theory, ell, fsky=0.5):
    ratio = np.linalg.solve(theory, data)
    chi2_per_mode = np.trace(ratio, axis1=1, axis2=2) - np.linalg.slogdet(ratio)[1] - data.shape[-1]
    return fsky * (2 * ell + 1) @ chi2_per_mode


def build_info(nuisance=(), **options):
    """Return an input with four channels, which samples the parameters in `nuisance` too."""
    info = build_toy_cmb_info(**CHANNELS | options)
    for name, value in dict(nuisance).items():
        info["params"][name] = {"prior": [value - 1, value + 1]}
    return info


def compute_chi2(info, **changes):
    model = get_model(info)
    return -2 * model.loglike(resolve_mock_fiducial(model) | changes, return_derived=False)


def test_fisher_matrix_matches_trace_formula():
    info = build_info(GALAXY_FIDUCIAL, **B_MODE_OPTIONS)
    info["params"] |= {"tilt": 0.0, "phase": 0.1}
    fiducial = {"amplitude": 1} | GALAXY_FIDUCIAL
    data = compute_b_mode_covariance(ELL)
    derivatives = []
    for name, value in fiducial.items():
        upper = compute_b_mode_covariance(ELL, **{name: value + 1e-4})
        lower = compute_b_mode_covariance(ELL, **{name: value - 1e-4})
        derivatives.append(np.linalg.solve(data, upper - lower) / 2e-4)
    fisher = np.einsum("l,alij,blji->ab", 0.5 * (ELL + 0.5), derivatives, derivatives)
    result = forecast(info, check=False)
    errors = [result.marginals["fisher"][name].std for name in fiducial]
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(fisher))), rtol=2e-3)
    # Only the amplitude requires theory calls.
    assert result.theory_calls < 16


@pytest.mark.parametrize("change", [{"beta_dust": 1.56, "rho_dust_sync": 0.1}, {"amplitude": 1.1}])
def test_chi2_matches_wishart_sum_over_all_multipoles(change):
    data = compute_b_mode_covariance(ELL)
    expected = compute_wishart_chi2(data, compute_b_mode_covariance(ELL, **change), ELL)
    assert 5 < expected < 200
    info = build_info(GALAXY_FIDUCIAL, **B_MODE_OPTIONS)
    assert compute_chi2(info, **change) == pytest.approx(expected, abs=0.05)


def compute_te_covariance(point, gains=1.0):
    """Return the joint covariance of T and E in all channels, with shape (ell_count, 8, 8)."""
    pair_gains = np.outer(gains * np.ones(4), gains * np.ones(4))
    spectra = {
        name: spectrum[ELL, None, None] * pair_gains
        for name, spectrum in compute_toy_spectra(400, *point).items()
    }
    tt = spectra["tt"] + compute_noise(ELL, 1)
    ee = spectra["ee"] + compute_noise(ELL)
    return np.block([[tt, spectra["te"]], [spectra["te"], ee]])


def test_calibration_scales_one_channel_in_temperature_and_polarization():
    theory = compute_te_covariance([1.01, 0, 0.11], np.array([1, 1, 1.0002, 1]))
    expected = compute_wishart_chi2(compute_te_covariance(FIDUCIAL_POINT), theory, ELL)
    ell_ranges = {name: [2, 300] for name in ("tt", "te", "ee")}
    info = build_info({"calibration_3": 1}, ell_ranges=ell_ranges)
    chi2 = compute_chi2(info, amplitude=1.01, phase=0.11, calibration_3=1.0002)
    assert chi2 == pytest.approx(expected, abs=0.05)


def test_beam_error_scales_beam_width():
    sigma = BEAMS_ARCMIN[1] * RADIANS_PER_ARCMINUTE / np.sqrt(8 * np.log(2))
    gains = np.ones((len(ELL), 4))
    gains[:, 1] = np.exp(-ELL * (ELL + 1) * sigma**2 * (1.00005**2 - 1) / 2)
    signal = compute_toy_spectra(400, *FIDUCIAL_POINT)["tt"][ELL, None, None]
    noise = compute_noise(ELL, 1)
    theory = signal * gains[:, None] * gains[..., None] + noise
    expected = compute_wishart_chi2(signal + noise, theory, ELL)
    assert expected > 1
    info = build_info({"beam_error_2": 0}, ell_ranges={"tt": [2, 300]})
    assert compute_chi2(info, beam_error_2=5e-5) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "ell_ranges",
    [{"bb": [2, 200]}, {"tt": [2, 200], "te": [2, 400], "ee": [2, 400], "pp": [2, 90]}],
)
def test_channels_without_foregrounds_equal_inverse_variance_sum(ell_ranges):
    options = {"ell_ranges": ell_ranges, "lensing_noise": 0}
    changes = {"amplitude": 1.02, "phase": 0.11}
    separate_chi2 = compute_chi2(build_info(**options), **changes)
    combined_chi2 = compute_chi2(build_info(**options, frequencies_ghz=None), **changes)
    assert separate_chi2 > 1
    assert separate_chi2 == pytest.approx(combined_chi2, abs=0.05)


def test_narrow_bands_approximate_unbinned_chi2():
    options = B_MODE_OPTIONS | {"ell_ranges": {"bb": [61, 300]}}
    expected = compute_chi2(build_info(**options), amplitude=1.1)
    binned_info = build_info(**options, bin_edges=list(range(60, 301, 4)))
    assert compute_chi2(binned_info, amplitude=1.1) == pytest.approx(expected, rel=0.01)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_fisher_errors_match_scatter_of_simulated_band_powers():
    edges = [20, 30, 45, 70, 100, 150]
    options = {"ell_ranges": {"bb": [2, 160]}, "bin_edges": edges, "fsky": 1}
    info = build_info({"A_dust_BB": 28}, **B_MODE_OPTIONS | options)
    info["params"] |= {"tilt": 0.0, "phase": 0.1}
    result = forecast(info, check=False)
    ell = np.arange(21, 151)
    band_indices = np.digitize(ell, edges, right=True) - 1

    def average_in_bands(matrices):
        return np.array([matrices[band_indices == index].mean(axis=0) for index in range(5)])

    rng = np.random.default_rng(1)
    covariance = compute_b_mode_covariance(ell)
    simulations = [
        stats.wishart(mode_count, matrix / mode_count).rvs(4000, rng)
        for mode_count, matrix in zip(2 * ell + 1, covariance)
    ]
    residuals = average_in_bands(np.array(simulations) - covariance[:, None])
    derivatives = [
        average_in_bands(compute_b_mode_covariance(ell, **change) - covariance) / 1e-4
        for change in ({"amplitude": 1 + 1e-4}, {"A_dust_BB": 28 + 1e-4})
    ]
    precision = np.linalg.inv(average_in_bands(covariance))
    mode_counts = np.bincount(band_indices, 2 * ell + 1)
    weights = mode_counts[:, None, None] * precision @ derivatives @ precision
    normal_matrix = np.einsum("abij,cbij->ac", weights, derivatives)
    estimates = np.linalg.solve(normal_matrix, np.einsum("abij,bsij->as", weights, residuals))
    errors = [result.marginals["fisher"][name].std for name in result.parameters]
    np.testing.assert_allclose(errors, estimates.std(axis=1), rtol=0.05)


def test_decorrelation_matches_gaussian_scatter_of_spectral_index():
    """The pivots are 217 and 353 GHz. Gauss-Hermite quadrature averages over the index."""
    index_std = 0.2
    values = Dust.defaults | {"delta_dust": np.exp(-((index_std * np.log(353 / 217)) ** 2) / 2)}

    def compute_matrix(foreground, **changes):
        _, _, matrix = next(foreground.terms(np.array([80]), FREQUENCIES_GHZ, values | changes))
        return matrix

    expected = sum(
        weight * compute_matrix(Dust(), beta_dust=1.54 + index_std * node)
        for node, weight in zip(*np.polynomial.hermite_e.hermegauss(20))
    )
    actual = compute_matrix(Dust()) + compute_matrix(DustDecorrelation())
    np.testing.assert_allclose(
        scale_to_unit_diagonal(actual)[0], scale_to_unit_diagonal(expected)[0], rtol=1e-9
    )
    assert DustDecorrelation.defaults["delta_dust"] == pytest.approx(values["delta_dust"], abs=5e-4)


class Haze(Foreground):
    defaults = {"A_haze": 0.0}

    def terms(self, ell, ghz, values):
        yield "bb", values["A_haze"] * ell / 1e4, np.outer(100 / ghz, 100 / ghz)


@pytest.mark.parametrize("entry", [Haze, f"{__name__}.Haze"])
def test_user_defined_foreground_enters_chi2(entry):
    data = compute_toy_spectra(400, *FIDUCIAL_POINT)["bb"][ELL, None, None] + compute_noise(ELL)
    sed = 100 / FREQUENCIES_GHZ
    haze = (0.05 * 2 * np.pi / (ELL + 1) / 1e4)[:, None, None] * np.outer(sed, sed)
    expected = compute_wishart_chi2(data, data + haze, ELL)
    info = build_info({"A_haze": 0}, foregrounds=[entry], ell_ranges={"bb": [2, 300]})
    assert compute_chi2(info, A_haze=0.05) == pytest.approx(expected, abs=0.05)


def test_small_scale_foregrounds_equal_their_amplitudes_at_pivot():
    foregrounds = [ThermalSZ(), KineticSZ(), CIB(), Radio(), ThermalSZCIB()]
    values = {}
    for foreground in foregrounds:
        values |= foreground.defaults
    terms = []
    for foreground in foregrounds:
        terms += foreground.terms(np.array([3000]), np.array([150.0, 217.4]), values)
    powers = [spectrum[0] * matrix[0, 0] for _, spectrum, matrix in terms]
    np.testing.assert_allclose(powers, [3.3, 1.6, 4.9, 6.9, 3.1, -0.2 * np.sqrt(3.3 * 4.9)])
    _, _, thermal_sz_matrix = terms[0]
    assert abs(thermal_sz_matrix[0, 1]) < 0.01, "The thermal SZ effect has its null at 217 GHz."


def test_bb_lensing_residual_can_be_sampled():
    ell = np.arange(30, 301)
    lensed = compute_toy_spectra(400, *FIDUCIAL_POINT)["bb"][ell]
    unlensed = compute_toy_spectra(400, *FIDUCIAL_POINT, lensing=0)["bb"][ell]
    noise = 1 / np.linalg.inv(compute_noise(ell)).sum(axis=(1, 2))

    def compute_covariance(residual):
        return (unlensed + residual * (lensed - unlensed) + noise)[:, None, None]

    expected = compute_wishart_chi2(compute_covariance(0.3), compute_covariance(0.4), ell)
    options = {"ell_ranges": {"bb": [30, 300]}, "frequencies_ghz": None, "bb_lensing_residual": 0.3}
    info = build_info({"bb_lensing_residual": 0.3}, **options)
    assert compute_chi2(info, bb_lensing_residual=0.4) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"fsky": 0.7}, {"fsky": 0.4}, "both count tt at l = 30 to 300"),
        ({"sky": "south", "fsky": 0.1}, {"sky": "south", "fsky": 0.1}, "on the same sky"),
        ({"sky": "everywhere", "fsky": 0.1}, {"sky": "south", "fsky": 0.1}, "on the same sky"),
        (CHANNELS, CHANNELS | {"beam_arcmin": 5}, "would share calibration_1"),
    ],
)
def test_experiments_that_share_modes_or_calibrations_are_rejected(first, second, message):
    info = build_toy_cmb_info(ell_ranges={"tt": [30, 300], "te": [30, 300], "ee": [30, 300]})
    options = info["likelihood"].pop(MOCK_CMB) | {"class": MOCK_CMB}
    info["likelihood"] = {"one_": options | first, "two": options | second}
    if "frequencies_ghz" in first:
        info["params"]["calibration_1"] = 1
    with pytest.raises(InputError, match=message):
        forecast(info)
    with pytest.raises(LoggedError, match=message):
        cobaya.run(info | {"sampler": {"evaluate": None}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequencies_ghz": [90, 150]}, "one in GHz for each"),
        ({"frequencies_ghz": None, "foregrounds": ["dust"]}, "need frequencies_ghz"),
        ({"foregrounds": ["sychrotron"]}, "Did you mean 'synchrotron'"),
        ({"foregrounds": ["dust_decorrelation"]}, "requires dust too"),
        ({"galaxy_scale": "sky"}, "galaxy_scale .unless fsky. must be"),
        ({"noise_scale": 0}, "noise_scale must be"),
        ({"bb_fsky": 0.6}, "bb_fsky must be a finite number above 0 and at most 0.5"),
        ({"tau_error": 0.01}, "would count twice"),
        ({"satellite": {"preset": "planck_so"}}, "has a satellite itself"),
        ({"bin_edges": [10, 5]}, "increasing"),
        ({"bin_edges": [390, 500]}, "no band lies wholly inside"),
        ({"delensed": True, "lensed": False}, "lensed: false"),
    ],
)
def test_invalid_channel_options_are_rejected(options, message):
    with pytest.raises(LoggedError, match=message):
        get_model(build_info(**options))
