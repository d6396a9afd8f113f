"""MockCMB with a toy theory, compared with direct matrix algebra."""

import itertools
from pathlib import Path

import camb
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from scipy.optimize import minimize
from support import MOCK_CMB, SECOND_TIER, build_toy_cmb_info

from cobaya_dali import forecast
from cobaya_dali.io.tables.noise_curves import read_noise_curve
from tests.reference.toy_models import TOY_FIDUCIAL, compute_hessian, compute_toy_spectra

SPECTRUM_NAMES = ("tt", "te", "ee", "bb", "pp")
CORRELATED_NAMES = ("tt", "te", "ee")
ELL_RANGES = {"tt": [2, 250], "te": [20, 400], "ee": [10, 330], "bb": [30, 200], "pp": [2, 150]}
FIDUCIAL_POINT = np.array(list(TOY_FIDUCIAL.values()))
SHIFTED_POINT = [1.15, 0.05, 0.4]
ELL = np.arange(401)
# With ELL_RANGES, these reach every combination of TT, TE and EE that has its own formula.
FIRST_TIER_SUBSETS = [("tt", "te"), ("tt", "ee"), SPECTRUM_NAMES]
LENSING_FACTORS = {
    "potential": 1,
    "deflection": ELL * (ELL + 1),
    "convergence": (ELL * (ELL + 1)) ** 2 / 4,
}


def list_subsets(names):
    sizes = range(1, len(names) + 1)
    return [subset for size in sizes for subset in itertools.combinations(names, size)]


def compute_white_noise(noise_uk_arcmin=5, beam_arcmin=10):
    radians_per_arcminute = np.pi / 10800
    beam_variance = (beam_arcmin * radians_per_arcminute) ** 2 / (8 * np.log(2))
    return (noise_uk_arcmin * radians_per_arcminute) ** 2 * np.exp(ELL * (ELL + 1) * beam_variance)


def compute_total_power(point, noise=None):
    """Return C_l + N_l. The default `noise` is that of `build_toy_cmb_info`."""
    if noise is None:
        white_noise = compute_white_noise()
        noise = {"tt": white_noise, "ee": 2 * white_noise, "bb": 2 * white_noise}
    spectra = compute_toy_spectra(400, *point)
    return {name: spectrum + noise.get(name, 0) for name, spectrum in spectra.items()}


def compute_wick_covariance(power, names, ell):
    """Return the covariance of the spectra `names` for one mode of multipole `ell`."""

    def get_power(x, y):
        return power.get(x + y, power.get(y + x, 0 * ELL))[ell]

    def compute_entry(a, b, x, y):
        return get_power(a, x) * get_power(b, y) + get_power(a, y) * get_power(b, x)

    return np.array([[compute_entry(*row, *column) for column in names] for row in names])


def compute_wick_fisher(ell_ranges, noise=None):
    """Return the Fisher matrix from the covariance of only the spectra in `ell_ranges`."""
    power = compute_total_power(FIDUCIAL_POINT, noise)
    derivatives = []
    for step in 1e-6 * np.eye(3):
        upper = compute_toy_spectra(400, *FIDUCIAL_POINT + step)
        lower = compute_toy_spectra(400, *FIDUCIAL_POINT - step)
        derivatives.append({name: (upper[name] - lower[name]) / 2e-6 for name in SPECTRUM_NAMES})
    fisher = np.zeros((3, 3))
    for ell in ELL:
        names = [name for name, (first, last) in ell_ranges.items() if first <= ell <= last]
        if not names:
            continue
        covariance = compute_wick_covariance(power, names, ell)
        std = np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(std, std)
        jacobian = np.array([[row[name][ell] for name in names] for row in derivatives]) / std
        fisher += 0.5 * (2 * ell + 1) * jacobian @ np.linalg.solve(correlation, jacobian.T)
    return fisher


def build_chi2_function(**options):
    model = get_model(build_toy_cmb_info(**options))
    return lambda point: -2 * model.loglike(point, return_derived=False)


def compute_fisher(info):
    return forecast(info, check=False).tensors.F


def assert_matrices_close(actual, expected, tolerance):
    """Compare two matrices in units of the diagonal of `expected`."""
    scale = np.sqrt(np.diag(expected)).clip(1e-3)
    scales = np.outer(scale, scale)
    np.testing.assert_allclose(actual / scales, expected / scales, atol=tolerance)


@pytest.mark.parametrize(
    "subset",
    [
        pytest.param(subset, marks=() if subset in FIRST_TIER_SUBSETS else SECOND_TIER)
        for subset in list_subsets(SPECTRUM_NAMES)
    ],
    ids="+".join,
)
def test_fisher_matrix_of_subset_matches_wick_covariance(subset):
    ell_ranges = {name: ELL_RANGES[name] for name in subset}
    compute_chi2 = build_chi2_function(ell_ranges=ell_ranges, lensing_noise=0)
    expected = compute_wick_fisher(ell_ranges)
    assert compute_chi2(SHIFTED_POINT) > 0
    assert compute_chi2(FIDUCIAL_POINT) == pytest.approx(0, abs=1e-9)
    hessian = compute_hessian(compute_chi2, FIDUCIAL_POINT, np.full(3, 1e-3))
    assert_matrices_close(hessian / 2, expected, 1e-3)
    info = build_toy_cmb_info(ell_ranges=ell_ranges, lensing_noise=0)
    info["params"] = {
        name: {"prior": {"dist": "norm", "loc": value, "scale": 0.01}}
        for name, value in TOY_FIDUCIAL.items()
    }
    assert_matrices_close(compute_fisher(info), expected, 1e-4)


@pytest.mark.parametrize("subset", list_subsets(CORRELATED_NAMES), ids="+".join)
def test_omitted_spectra_are_profiled_out_of_wishart_chi2(subset):
    ell = 120
    data = {name: power[ell] for name, power in compute_total_power(FIDUCIAL_POINT).items()}
    theory = {name: power[ell] for name, power in compute_total_power(SHIFTED_POINT).items()}
    omitted_names = [name for name in CORRELATED_NAMES if name not in subset]

    def to_matrix(power):
        return [[power["tt"], power["te"]], [power["te"], power["ee"]]]

    def compute_chi2_per_mode(factors):
        omitted = {name: factor * data[name] for name, factor in zip(omitted_names, factors)}
        covariance = to_matrix(theory | omitted)
        if np.linalg.det(covariance) <= 0:
            return np.inf
        ratio = np.linalg.solve(covariance, to_matrix(data))
        return np.trace(ratio) - np.log(np.linalg.det(ratio)) - 2

    if omitted_names:
        start = np.ones(len(omitted_names))
        minimum = minimize(compute_chi2_per_mode, start, method="Nelder-Mead", tol=1e-12).fun
    else:
        minimum = compute_chi2_per_mode([])
    chi2 = build_chi2_function(ell_ranges={name: [ell, ell] for name in subset})(SHIFTED_POINT)
    assert chi2 == pytest.approx(0.5 * (2 * ell + 1) * minimum, rel=1e-6)


def test_channels_knees_and_polarization_noise_combine_by_inverse_variance():
    knee_factor = 1 + (ELL.clip(1) / 50) ** -2.0
    noise = {
        "tt": 1 / (1 / compute_white_noise(300, 10) + 1 / compute_white_noise(200, 30)),
        "ee": knee_factor / (1 / compute_white_noise(40, 10) + 1 / compute_white_noise(30, 30)),
    }
    info = build_toy_cmb_info(
        noise_uk_arcmin=[300, 200],
        polarisation_noise_uk_arcmin=[40, 30],
        beam_arcmin=[10, 30],
        knees={"p": {"ell": 50, "slope": -2}},
    )
    expected = compute_wick_fisher(info["likelihood"][MOCK_CMB]["ell_ranges"], noise)
    assert_matrices_close(compute_fisher(info), expected, 1e-5)


def test_noiseless_amplitude_information_is_half_the_mode_count():
    info = build_toy_cmb_info(
        noise_uk_arcmin=0, beam_arcmin=None, ell_ranges={"tt": [2, 100]}, fsky=1
    )
    assert compute_fisher(info)[0, 0] == pytest.approx((101**2 - 4) / 2)


def test_bb_lensing_residual_interpolates_from_unlensed_b_modes():
    def compute_chi2(**options):
        return build_chi2_function(ell_ranges={"bb": [30, 200]}, **options)(SHIFTED_POINT)

    assert compute_chi2(bb_lensing_residual=0) == pytest.approx(compute_chi2(lensed=False))
    noise = 2 * compute_white_noise()
    data = compute_toy_spectra(400, *FIDUCIAL_POINT, lensing=0.3)["bb"] + noise
    theory = compute_toy_spectra(400, *SHIFTED_POINT, lensing=0.3)["bb"] + noise
    ratio = (data / theory)[30:201]
    expected = 0.5 * (2 * ELL[30:201] + 1) @ (ratio - np.log(ratio) - 1)
    assert compute_chi2(bb_lensing_residual=0.3) == pytest.approx(expected)


def test_fisher_matrices_of_disjoint_multipole_ranges_add():
    info = build_toy_cmb_info(ell_ranges={"tt": [2, 400]})
    expected = compute_fisher(info)
    options = info["likelihood"].pop(MOCK_CMB) | {"class": MOCK_CMB}
    info["likelihood"] = {
        "low": options | {"ell_ranges": {"tt": [2, 99]}},
        "high": options | {"ell_ranges": {"tt": [100, 400]}},
    }
    np.testing.assert_allclose(compute_fisher(info), expected, rtol=1e-7)


def test_options_override_preset():
    preset = {"preset": "experiment_a", "fsky": None, "noise_uk_arcmin": None, "beam_arcmin": None}
    preset_chi2 = build_chi2_function(**preset)(SHIFTED_POINT)
    explicit_chi2 = build_chi2_function(fsky=0.6, noise_uk_arcmin=5, beam_arcmin=1.4)(SHIFTED_POINT)
    assert preset_chi2 == explicit_chi2
    half_sky_chi2 = build_chi2_function(**preset | {"fsky": 0.3})(SHIFTED_POINT)
    assert half_sky_chi2 == pytest.approx(preset_chi2 / 2)


@pytest.mark.parametrize(
    ("convention", "ell_factor"),
    [
        ("potential", True),
        ("deflection", False),
        ("convergence", False),
        pytest.param("potential", False, marks=SECOND_TIER),
        pytest.param("deflection", True, marks=SECOND_TIER),
        pytest.param("convergence", True, marks=SECOND_TIER),
    ],
)
def test_noise_files_are_read_in_stated_convention(convention, ell_factor):
    noise = {
        "tt": compute_white_noise(100),
        "ee": compute_white_noise(20),
        "pp": 1e-7 / (ELL + 1.0) ** 4,
    }
    columns = np.array([noise["tt"], noise["ee"], LENSING_FACTORS[convention] * noise["pp"]])
    if ell_factor:
        columns *= ELL * (ELL + 1) / 2 / np.pi
    np.savetxt("noise curves.txt", np.column_stack([ELL, *columns]))
    table = {"file": "noise curves.txt", "ell_factor": ell_factor}
    ell_ranges = {name: ELL_RANGES[name] for name in ("tt", "ee", "pp")}
    info = build_toy_cmb_info(
        noise_uk_arcmin=None,
        ell_ranges=ell_ranges,
        noise_files={"tt": table | {"column": 2}, "ee": table | {"column": 3}},
        lensing_noise=table | {"column": 4, "convention": convention},
    )
    assert_matrices_close(compute_fisher(info), compute_wick_fisher(ell_ranges, noise), 1e-5)


@pytest.mark.full
def test_published_noise_curves_are_read(reference_data_directory):
    directory = reference_data_directory / "noise_curves"
    paths = [path for path in directory.iterdir() if "LICENSE" not in path.name]
    assert len(paths) > 5
    for path in paths:
        curve = read_noise_curve({"file": path, "column": 2}, "noise", lensing=False)
        np.testing.assert_array_equal([curve.ell, curve.noise], np.loadtxt(path).T[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fsky": 1.2}, "fsky must be a finite number above 0 and at most 1"),
        ({"fsky": 0}, "fsky must be"),
        ({"fiducial": None}, "fiducial must be a mapping"),
        ({"ell_ranges": {"TT": [2, 30]}}, "Did you mean 'tt'"),
        ({"ell_ranges": {"tt": [30, 2]}}, "last multipole"),
        ({"ell_ranges": {"tt": [2, 10**6]}}, "at most 20000"),
        ({"noise_uk_arcmin": None}, "needs tt noise"),
        ({"noise_uk_arcmin": -1}, "none negative"),
        ({"noise_uk_arcmin": [1, 2], "beam_arcmin": [1, 2, 3]}, "one for each channel"),
        ({"knees": {"t": {"ell": 9, "slpoe": -1}}}, "Did you mean 'slope'"),
        ({"lensing_noise": "iterated"}, "Did you mean 'iterative'"),
        ({"lensing_noise": "short.txt"}, "say how to read the file"),
        ({"lensing_noise": {"file": "short.txt", "column": 2}}, "lacks convention"),
        (
            {"noise_files": {"tt": {"file": "short.txt", "column": 2}}},
            "covers l = 10 to 12, but ell_ranges.tt",
        ),
        (
            {"noise_files": {"tt": {"file": "short.txt", "column": 3}}},
            "line 2: the noise in column 3 is negative",
        ),
        ({"noise_files": {"tt": {"file": "short.txt", "column": 4}}}, "line 3: 'nan' in column 4"),
        (
            {"noise_files": {"tt": {"file": "repeats.txt", "column": 2}}},
            "line 2: multipoles must increase",
        ),
        ({"preset": "Planck2"}, "Did you mean 'planck'"),
    ],
)
def test_invalid_options_are_rejected_at_initialization(options, message):
    Path("short.txt").write_text("10 1 1 1\n11 1 -1 1\n12 1 1 nan\n")
    Path("repeats.txt").write_text("2 1\n2 1\n400 1\n")
    with pytest.raises(LoggedError, match=message):
        get_model(build_toy_cmb_info(**options))


def test_result_provides_spectra_and_diagnostic_plots():
    result = forecast(build_toy_cmb_info(ell_ranges=ELL_RANGES), check=False)
    spectra = result.spectra()
    amplitude_derivative = spectra.derivatives["amplitude"]["tt"]
    np.testing.assert_allclose(amplitude_derivative, spectra.signal["tt"], rtol=1e-6)
    expected_variance = 2 * compute_total_power(FIDUCIAL_POINT)["ee"][50] ** 2 / (101 * 0.5)
    assert spectra.compute_variance("ee")[50] == pytest.approx(expected_variance)
    assert len(spectra.plot_derivatives().axes) == 15
    assert len(spectra.plot_noise(50).axes) == 5
    for line in result.plot_steps().axes[0].lines:
        np.testing.assert_allclose(line.get_ydata(), 0, atol=1e-3)


@pytest.mark.parametrize("code", ["camb", pytest.param("classy", marks=pytest.mark.full)])
def test_lensed_spectra_are_accurate_for_low_lmax(code):
    pytest.importorskip(code)
    cosmology = {
        "ombh2": 0.0224,
        "omch2": 0.12,
        "H0": 67.4,
        "tau": 0.054,
        "ns": 0.965,
        "As": 2.1e-9,
    }
    extra_args = {"lens_potential_accuracy": 1, "NonLinear": 0}
    results = camb.get_results(camb.set_params(**cosmology, lmax=2500, **extra_args))
    expected_spectra = {
        "bb": results.get_lensed_scalar_cls(200, CMB_unit="muK", raw_cl=True)[80, 2],
        "pp": results.get_lens_potential_cls(200, raw_cl=True)[80, 0],
    }
    if code == "classy":
        class_names = ("omega_b", "omega_cdm", "H0", "tau_reio", "n_s", "A_s")
        cosmology = dict(zip(class_names, cosmology.values()))
        extra_args = {"non_linear": "none"}
    for name, expected in expected_spectra.items():
        info = build_toy_cmb_info(fiducial={}, ell_ranges={name: [2, 200]}, lensing_noise=0)
        theory = {code: {"extra_args": extra_args}}
        model = get_model(info | {"theory": theory, "params": cosmology})
        model.likelihood[MOCK_CMB]._is_prediction_only = True
        model.loglikes({})
        assert model.provider.get_Cl()[name][80] == pytest.approx(expected, rel=0.03, abs=0)
