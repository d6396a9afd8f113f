"""The spectra that the galaxy surveys take from the theory, against direct quadrature."""

import camb
import cobaya
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from galaxy_support import (
    COSMOLOGY,
    PHOTOMETRIC,
    SPECTROSCOPIC,
    FiducialModel,
    build_photometric_options,
    build_survey_info,
    convert_to_class,
)
from scipy.integrate import simpson
from support import FORECAST_SAMPLER

from cobaya_dali import forecast
from cobaya_dali.physics.galaxies.angular_likelihood import unpack_spectra
from cobaya_dali.physics.galaxies.limber import LimberProjection, TabulatedCosmology
from cobaya_dali.physics.galaxies.power import PowerSpectrum
from cobaya_dali.physics.galaxies.redshift_grid import RedshiftGrid

# In eV. P_cb then exceeds the spectrum of all matter by up to 9%.
LARGE_MASS = 0.6
SPECTROSCOPIC_SURVEY = {"fsky": 0.2, "bins": [[0.0, 0.2, 900, 1.6], [0.8, 1.0, 500, 2.1]]}


def write_top_hat(option, z_min, z_max):
    """Return the `sources` or `lenses` option for one bin with a uniform n(z)."""
    edges = np.linspace(z_min, z_max, 5)
    table = np.column_stack([edges[:-1], edges[1:], np.ones(4)])
    np.savetxt(f"{option}.dat", table, header="z_low z_high n")
    return {option: {"file": f"{option}.dat", "density": 1, "ell_max": 2000}}


def run_camb(mass, **settings):
    """Return CAMB's results for `COSMOLOGY` with a neutrino `mass` in eV."""
    parameters = COSMOLOGY | {"mnu": mass} | settings
    return camb.get_results(
        camb.set_params(**parameters, halofit_version="takahashi", k_per_logint=20, WantCls=False)
    )


def integrate_limber(results, variables, z, window_product, ell):
    """Return the integral of W_i W_j P / (H r^2) dz for each multipole, with CAMB's own P."""
    power = results.get_matter_power_interpolator(
        var1=variables[0], var2=variables[1], hubble_units=False, k_hunit=False, extrap_kmax=1e4
    )
    distance = results.comoving_radial_distance(z)
    weights = window_product / results.h_of_z(z) / distance**2
    wavenumbers = (ell[:, None] + 0.5) / distance
    return np.array([simpson(weights * power.P(z, k, grid=False), x=z) for k in wavenumbers])


@pytest.fixture(scope="module")
def nonlinear_results():
    redshifts = np.linspace(2, 0, 41)
    return run_camb(LARGE_MASS, redshifts=redshifts, kmax=30, NonLinear="NonLinear_pk")


def test_each_pair_of_fields_uses_its_matter_or_cb_power_spectrum(nonlinear_results):
    results = nonlinear_results
    survey = build_photometric_options(
        **write_top_hat("sources", 1, 1.2), **write_top_hat("lenses", 0.3, 0.6)
    )
    info = build_survey_info({PHOTOMETRIC: survey}, ["b_1"], b_1=1.0, mnu=LARGE_MASS)
    model = FiducialModel(info, PHOTOMETRIC)
    spectra = unpack_spectra(model.data, 2)

    def compute_shear_window(z):
        source_z = np.linspace(1.0001, 1.1999, 1000)
        distance = results.comoving_radial_distance(z)
        ratios = distance[:, None] / results.comoving_radial_distance(source_z)
        amplitude = 1.5 * results.h_of_z(0) ** 2 * results.Params.omegam
        return amplitude * (1 + z) * distance * (1 - ratios).clip(0).mean(axis=1)

    z = np.linspace(0.002, 1.2, 601)
    lens_z = np.linspace(0.3, 0.6, 61)
    density = results.h_of_z(lens_z) / 0.3
    for pair, variables, nodes, window_product in [
        ((0, 0), ("delta_tot", "delta_tot"), z, compute_shear_window(z) ** 2),
        ((1, 0), ("delta_nonu", "delta_tot"), lens_z, density * compute_shear_window(lens_z)),
        ((1, 1), ("delta_nonu", "delta_nonu"), lens_z, density**2),
    ]:
        expected = integrate_limber(
            results, variables, nodes, window_product, model.likelihood._ell
        )
        np.testing.assert_allclose(spectra[:, *pair], expected, rtol=0.004)


@pytest.mark.parametrize(
    ("z_min", "z_max", "shift"),
    [(0.4, 0.42, 0), (0.4, 0.405, 0.0137), (0.03, 0.04, 0), (1.5, 1.51, -0.02), (0.2, 0.3, 0.001)],
)
def test_narrow_lens_bin_matches_quadrature(nonlinear_results, z_min, z_max, shift):
    survey = build_photometric_options(sources=False, **write_top_hat("lenses", z_min, z_max))
    info = build_survey_info(
        {PHOTOMETRIC: survey}, ["b_1"], b_1=1.0, dz_lens_1=shift, mnu=LARGE_MASS
    )
    model = FiducialModel(info, PHOTOMETRIC)
    z = np.linspace(z_min, z_max, 41) + shift
    density = nonlinear_results.h_of_z(z) / (z_max - z_min)
    variables = "delta_nonu", "delta_nonu"
    expected = integrate_limber(nonlinear_results, variables, z, density**2, model.likelihood._ell)
    np.testing.assert_allclose(model.data, expected, rtol=0.006)


@pytest.mark.parametrize("omk", [0.08, -0.05])
def test_projection_recovers_curvature_and_transverse_distance(omk):
    results = camb.get_background(camb.set_params(**COSMOLOGY, omk=omk))
    grid = RedshiftGrid(2.5)
    z = grid.theory_redshifts
    cosmology = TabulatedCosmology(
        hubble_rate=results.h_of_z(z),
        radial_distance=results.comoving_radial_distance(z),
        transverse_distance=(1 + z) * results.angular_diameter_distance(z),
        growth_factor=1 / (1 + z),
        omega_matter=results.Params.omegam,
        matter_power=PowerSpectrum(z, np.linspace(-5, 5, 4), np.zeros((len(z), 4))),
        cb_power=None,
        last_scattering_distance=None,
    )
    assert cosmology.curvature == pytest.approx(-omk * results.h_of_z(0) ** 2, rel=1e-4)
    actual = LimberProjection(grid, cosmology, np.array([100])).transverse_distance
    expected = (1 + grid.z) * results.angular_diameter_distance(grid.z)
    # The spline errs by 1e-4 near z = 0, and the curvature changes the distance by over 1%.
    np.testing.assert_allclose(actual, expected, rtol=3e-4)


def test_bin_too_narrow_for_the_grid_is_rejected():
    survey = build_photometric_options(**write_top_hat("lenses", 0.8, 0.8001))
    with pytest.raises(LoggedError, match=r"lenses: bin 1, at z = 0\.8, is too narrow"):
        get_model(build_survey_info({PHOTOMETRIC: survey}))


@pytest.mark.parametrize("code", ["camb", pytest.param("classy", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mass", [0.06, LARGE_MASS])
def test_spectroscopic_power_and_growth_rate_exclude_neutrinos(code, mass):
    pytest.importorskip(code)
    likelihoods = {SPECTROSCOPIC: SPECTROSCOPIC_SURVEY}
    info = build_survey_info(likelihoods, ["spec_b_1"], spec_b_1=1.6, mnu=mass)
    model = FiducialModel(info if code == "camb" else convert_to_class(info), SPECTROSCOPIC)
    cosmology = model.likelihood.fiducial_state.fiducial

    step = 0.02
    redshifts = (cosmology.z[:, None] + [-step, 0, step]).ravel()
    results = run_camb(mass, redshifts=redshifts[::-1], kmax=5)
    sigma8 = results.get_sigmaR(8, var1="delta_nonu", var2="delta_nonu")[::-1].reshape(2, 3)
    growth_rate = (1 + cosmology.z) * np.log(sigma8[:, 0] / sigma8[:, 2]) / (2 * step)
    np.testing.assert_allclose(cosmology.growth_rate, growth_rate, rtol=0.001)

    k = np.geomspace(0.005, 0.3, 20)
    power = results.get_matter_power_interpolator(
        False, "delta_nonu", "delta_nonu", hubble_units=False, k_hunit=False
    )
    # CAMB and CLASS differ by up to 0.5% for heavy neutrinos.
    tolerance = 0.001 if code == "camb" else 0.01
    actual = cosmology.linear_power(cosmology.z, np.tile(k, (2, 1)))
    np.testing.assert_allclose(actual, power.P(cosmology.z, k), rtol=tolerance)


def shadow_requirement(info, name):
    """Return `info` with omch2 set through an undropped parameter called `name`."""
    omch2 = {"value": f"lambda {name}: {name} * {COSMOLOGY['omch2']} / 0.25"}
    reader = {"reader": f"lambda {name}: 0"}
    params = info["params"] | {name: 0.25, "omch2": omch2}
    return info | {"params": params, "likelihood": info["likelihood"] | reader}


@pytest.mark.parametrize(
    ("likelihood", "name"),
    [(PHOTOMETRIC, "omegam"), (PHOTOMETRIC, "sigma8_z"), (SPECTROSCOPIC, "Hubble")],
)
def test_parameter_does_not_shadow_a_product_of_the_theory(likelihood, name):
    survey = build_photometric_options() if likelihood == PHOTOMETRIC else SPECTROSCOPIC_SURVEY
    info = build_survey_info({likelihood: survey}, ["ns"])
    actual = FiducialModel(shadow_requirement(info, name), likelihood).data
    np.testing.assert_allclose(actual, FiducialModel(info, likelihood).data, rtol=1e-6)


@pytest.mark.full
def test_saved_emulator_stores_theory_omegam_separately_from_user_parameter():
    info = build_survey_info({PHOTOMETRIC: build_photometric_options()}, ["As"], mnu=LARGE_MASS)
    info["params"]["omegam"] = {"value": "lambda As: 0.1 * As / 2.1e-9"}
    sampler = {FORECAST_SAMPLER: {"plots": False}}
    result = cobaya.run(info | {"sampler": sampler, "output": "chains/run"})[1].products()["result"]
    assert result.marginals["exact"]["omegam"].mean == pytest.approx(0.1, rel=0.01)
    theory = {"cobaya_dali.Emulator": {"file": "chains/run.emulator.npz"}}
    actual = FiducialModel(info | {"theory": theory}, PHOTOMETRIC).data
    del info["params"]["omegam"]
    expected = FiducialModel(info, PHOTOMETRIC).data
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    curve = forecast(info, check=False).curves[0].values["signal"]
    np.testing.assert_allclose(result.curves[0].values["signal"], curve, rtol=1e-6)


def test_omegam_that_does_not_reach_class_is_rejected():
    pytest.importorskip("classy")
    info = convert_to_class(build_survey_info({PHOTOMETRIC: build_photometric_options()}))
    del info["params"]["omega_cdm"]
    info["params"]["omegam"] = 0.3
    with pytest.raises(LoggedError, match=r"omegam does not reach CLASS.*Call it Omega_m"):
        get_model(info)


@pytest.mark.slow
@pytest.mark.parametrize("non_linear", [{}, {"non_linear": "halofit"}], ids=["hmcode", "halofit"])
def test_lsst_preset_runs_under_class_at_low_amplitude(non_linear):
    pytest.importorskip("classy")
    # This amplitude gives sigma8 = 0.72.
    info = build_survey_info({PHOTOMETRIC: {"preset": "lsst_y10"}}, ["b_1"], b_1=1.376, As=1.7e-9)
    info = convert_to_class(info, **non_linear)
    assert 1 < FiducialModel(info, PHOTOMETRIC).compute_chi2(b_1=1.45) < np.inf
