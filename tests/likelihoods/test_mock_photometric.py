"""MockPhotometric against direct sums over every multipole, and its options."""

from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from galaxy_support import (
    CONVERGENCE_NOISE,
    LENS_DISTRIBUTIONS,
    PHOTOMETRIC,
    PHOTOMETRIC_ELL_MAX,
    PHOTOMETRIC_NOISE,
    PHOTOMETRIC_NUISANCE,
    FiducialModel,
    Z,
    build_photometric_model,
    build_photometric_options,
    build_survey_info,
    compute_wick_covariance,
    convert_to_class,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from support import FORECAST_SAMPLER

from cobaya_dali import InputError, forecast, sweep
from cobaya_dali.physics.galaxies.angular_likelihood import unpack_spectra
from cobaya_dali.physics.galaxies.distributions import RedshiftDistributions
from cobaya_dali.physics.galaxies.redshift_grid import RedshiftGrid
from tests.reference.galaxy_forecasts import (
    EUCLID_FISHER_ERRORS,
    EUCLID_PARAMETERS,
    LSST_DARK_ENERGY_ERRORS,
    build_euclid_info,
    build_lsst_info,
    compute_fisher_errors,
)

ALL_MULTIPOLES = np.arange(30, 2001)
OFFSET_POINT = {"b_1": 1.36, "m_2": 0.0, "dz_source_1": 0.03, "As": 2.14e-9}
SELECTED_SPECTRA = {"shear": "all", "clustering": "auto", "galaxy_shear": [[1, 2]]}
# The same spectra, as pairs of field indices.
SELECTED_PAIRS = [(0, 0), (0, 1), (1, 1), (2, 2), (3, 3), (2, 1)]


def interpolate_total_spectra(survey, field_count):
    """Return the latest point's spectra with noise at `ALL_MULTIPOLES`, (l, n, n)."""
    nodes = survey.likelihood._ell
    spectra = unpack_spectra(survey.current_observables, field_count)
    spline = CubicSpline(np.log(nodes), spectra * nodes[:, None, None])
    noise = np.diag([CONVERGENCE_NOISE, *PHOTOMETRIC_NOISE][-field_count:])
    return spline(np.log(ALL_MULTIPOLES)) / ALL_MULTIPOLES[:, None, None] + noise


def compute_mode_chi2(data, theory, is_used, pairs):
    """Return one mode's chi-square for the fields in the mask `is_used`.

    It is Wishart's if `pairs` is None, and otherwise a Gaussian's in the spectra `pairs`.
    """
    if pairs is None:
        block = np.ix_(is_used, is_used)
        ratio = np.linalg.solve(theory[block], data[block])
        return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(ratio)
    pairs = [(a, b) for a, b in pairs if is_used[a] and is_used[b]]
    if not pairs:
        return 0
    difference = np.array([theory[pair] - data[pair] for pair in pairs])
    return difference @ np.linalg.solve(compute_wick_covariance(data, pairs), difference)


@pytest.mark.parametrize("spectra", ["all", SELECTED_SPECTRA], ids=["exact", "gaussian"])
def test_chi2_matches_sum_over_every_multipole(spectra):
    survey = build_photometric_model({"spectra": spectra}, OFFSET_POINT)
    data = interpolate_total_spectra(survey, 4)
    actual = survey.compute_chi2(**OFFSET_POINT)
    theory = interpolate_total_spectra(survey, 4)
    pairs = None if spectra == "all" else SELECTED_PAIRS
    mode_chi2 = [
        compute_mode_chi2(data[index], theory[index], ell <= PHOTOMETRIC_ELL_MAX, pairs)
        for index, ell in enumerate(ALL_MULTIPOLES)
    ]
    assert actual > 20
    assert actual == pytest.approx(0.1 * (2 * ALL_MULTIPOLES + 1) @ mode_chi2, rel=1e-3)


@pytest.mark.parametrize(
    "spectra",
    ["all", pytest.param(SELECTED_SPECTRA, marks=pytest.mark.full)],
    ids=["exact", "gaussian"],
)
def test_cmb_lensing_auto_spectrum_is_counted_once(spectra):
    """The two likelihoods sum to the joint one on the CMB's sky, plus the galaxies' elsewhere."""
    survey = build_photometric_model({"spectra": spectra}, OFFSET_POINT, has_cmb=True)
    data = interpolate_total_spectra(survey, 5)
    actual = -2 * survey.model.loglike(survey.fiducial | OFFSET_POINT, return_derived=False)
    theory = interpolate_total_spectra(survey, 5)
    pairs = None
    if spectra != "all":
        pairs = [(0, field) for field in range(5)] + [(a + 1, b + 1) for a, b in SELECTED_PAIRS]
    expected = 0
    for index, ell in enumerate(ALL_MULTIPOLES):
        for fsky, has_lensing_map in ((0.06, 50 <= ell <= 1000), (0.04, False)):
            is_used = np.concatenate([[has_lensing_map], ell <= PHOTOMETRIC_ELL_MAX])
            mode_chi2 = compute_mode_chi2(data[index], theory[index], is_used, pairs)
            expected += fsky * (2 * ell + 1) * mode_chi2
    assert actual == pytest.approx(expected, rel=2e-3)


@pytest.mark.full
@pytest.mark.parametrize("case", EUCLID_FISHER_ERRORS, ids=", ".join)
def test_euclid_fisher_errors_match_independent_code(case):
    actual = compute_fisher_errors(build_euclid_info(*case), EUCLID_PARAMETERS)
    np.testing.assert_allclose(actual, EUCLID_FISHER_ERRORS[case], rtol=0.03)


@pytest.mark.full
@pytest.mark.parametrize("preset", LSST_DARK_ENERGY_ERRORS)
def test_lsst_dark_energy_errors_match_published_values(preset):
    errors = compute_fisher_errors(build_lsst_info(preset), ("w", "wa"))
    ratios = errors / LSST_DARK_ENERGY_ERRORS[preset]
    assert ((ratios > 0.88) & (ratios < 1.25)).all(), ratios


@given(st.floats(-0.08, 0.08), st.integers(0, 1))
def test_redshift_shift_moves_bin_mean_and_preserves_normalization(shift, bin_index):
    distributions = RedshiftDistributions(Z, LENS_DISTRIBUTIONS[[bin_index]])
    grid = RedshiftGrid(distributions.max_redshift + 0.1)
    fractions = distributions.compute_slice_fractions(grid.edges, [shift])[0]
    assert fractions.sum() == pytest.approx(1)
    assert fractions.min() > -1e-15
    assert fractions @ grid.z == pytest.approx([0.35, 0.7][bin_index] + shift, abs=1e-5)


def resolve_sampled_params(**options):
    """Return the entries of the parameters that a survey with these `options` samples."""
    model = get_model(build_survey_info({PHOTOMETRIC: options}))
    params = model.info()["params"]
    return {name: params[name] for name in model.parameterization.sampled_params()}


def test_preset_samples_its_nuisance_parameters():
    alignment = {"A_IA", "eta_IA", "beta_IA"}
    biases = {f"b_{number}" for number in range(1, 11)}
    assert set(resolve_sampled_params(preset="euclid_optimistic")) == alignment | biases
    assert set(resolve_sampled_params(preset="euclid_pessimistic", lenses=False)) == alignment


def test_nuisance_option_is_merged_with_preset():
    params = resolve_sampled_params(preset="lsst_y1", nuisance={"dz_lens": False, "m": 0.05})
    assert len(params) == 17
    assert params["m_5"]["prior"]["scale"] == 0.05
    assert params["dz_source_5"]["prior"]["scale"] == pytest.approx(0.002 * 2.527, rel=1e-3)


def test_survey_without_preset_samples_only_requested_families():
    assert resolve_sampled_params(**build_photometric_options()) == {}
    options = build_photometric_options(nuisance={"b": [0.5, 3]}, prefix="our_")
    assert set(resolve_sampled_params(**options)) == {"our_b_1", "our_b_2"}


@pytest.mark.full
@pytest.mark.simulated_clock
def test_omegam_comes_from_theory_when_dropped_parameter_has_same_name():
    info = build_survey_info({PHOTOMETRIC: build_photometric_options()}, ["b_1"], b_1=1.3)
    expected = FiducialModel(info, PHOTOMETRIC).data
    info["params"]["omegam"] = {"value": 0.1375 / 0.49, "drop": True}
    info["params"]["omch2"] = {"value": "lambda omegam: 0.49 * omegam - 0.0225"}
    np.testing.assert_allclose(FiducialModel(info, PHOTOMETRIC).data, expected, rtol=1e-6)
    signal = forecast(info, check=False).curves[0].values["signal"]
    np.testing.assert_allclose(signal, unpack_spectra(expected, 4)[:, 0, 0], rtol=1e-6)


def test_distribution_file_replaces_preset_formula_and_keeps_scale_cuts(reference_data_directory):
    def compute_chi2(**options):
        info = build_survey_info({PHOTOMETRIC: {"preset": "lsst_y1", **options}}, ["As"])
        return FiducialModel(info, PHOTOMETRIC).compute_chi2(As=2.15e-9)

    sources = {
        "file": str(reference_data_directory / "galaxies/srd/srd_source_bins_y1.txt"),
        "density": 2,
    }
    expected = compute_chi2()
    assert expected > 1
    assert compute_chi2(sources=sources) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("extra_args", "expected"), [({}, 20), ({"k_per_logint": 5}, 5)])
def test_camb_k_per_logint_is_raised_unless_user_sets_it(extra_args, expected):
    theory = {"camb": {"extra_args": extra_args}}
    info = build_survey_info({PHOTOMETRIC: build_photometric_options()}, theory=theory)
    assert get_model(info).theory["camb"].extra_args["k_per_logint"] == expected


@pytest.mark.full
@pytest.mark.simulated_clock
def test_nuisance_parameters_and_sweep_rows_share_theory_calls():
    sampled = ["As", "b_1", "m_1", "dz_lens_2", "A_IA"]
    options = build_photometric_options(super_sample=True)
    info = build_survey_info({PHOTOMETRIC: options}, sampled, **PHOTOMETRIC_NUISANCE)
    sweep_result = sweep(info, {PHOTOMETRIC: {"sources.ell_max": [500, 2000]}}, check=False)
    result = forecast(info, check=False)
    assert result.theory_calls < 16
    assert sweep_result.theory_calls < 24
    error_to_500, error_to_2000 = (row.get_statistic("fisher", "m_1") for row in sweep_result.rows)
    assert error_to_500 > error_to_2000
    assert error_to_2000 == pytest.approx(result.marginals["fisher"]["m_1"].std, rel=2e-3)


def test_forecast_of_nuisance_parameters_reports_mock_spectra():
    options = build_photometric_options(super_sample=True)
    info = build_survey_info({PHOTOMETRIC: options}, ["b_1", "m_1"], **PHOTOMETRIC_NUISANCE)
    result = forecast(info, check=False)
    # The calls are those of the fiducial, since no theory parameter is sampled.
    assert result.theory_calls <= 2
    expected = unpack_spectra(FiducialModel(info, PHOTOMETRIC).data, 4)[:, 0, 0]
    np.testing.assert_allclose(result.curves[0].values["signal"], expected, rtol=1e-6)


@pytest.mark.full
def test_unmodelled_baryon_feedback_biases_amplitude_more_at_high_ell_max():
    theory = {"camb": {"extra_args": {"halofit_version": "mead2020"}}}
    info = build_survey_info({PHOTOMETRIC: build_photometric_options(lenses=False)}, ["As"], theory)
    feedback = {"theory": {"camb": {"extra_args": {"halofit_version": "mead2020_feedback"}}}}
    grid = {PHOTOMETRIC: {"sources.ell_max": [100, 3000]}}
    rows = sweep(info, grid, unmodelled=feedback, check=False).rows
    bias_to_100, bias_to_3000 = (row.bias["As"]["fisher_sigmas"] for row in rows)
    assert bias_to_3000 < -3
    assert -0.2 < bias_to_100 < 0


@pytest.mark.full
def test_saved_emulator_reproduces_survey_chi2():
    options = build_photometric_options(super_sample=True)
    info = build_survey_info({PHOTOMETRIC: options}, ["As", "omch2", "b_1"], **PHOTOMETRIC_NUISANCE)
    cobaya.run(info | {"sampler": {FORECAST_SAMPLER: {"plots": False}}, "output": "chains/run"})
    emulated_info = info | {"theory": {"cobaya_dali.Emulator": {"file": "chains/run.emulator.npz"}}}
    point = {"As": 2.12e-9, "omch2": 0.1145, "b_1": 1.32}
    expected = FiducialModel(info, PHOTOMETRIC).compute_chi2(**point)
    actual = FiducialModel(emulated_info, PHOTOMETRIC).compute_chi2(**point)
    assert expected > 1
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_class_spectra_match_camb():
    pytest.importorskip("classy")
    options = build_photometric_options(super_sample=True)
    camb_info = build_survey_info({PHOTOMETRIC: options}, ["b_1"], **PHOTOMETRIC_NUISANCE)
    class_info = convert_to_class(camb_info, non_linear="halofit")
    class_info["params"]["Omega_k"] = 0.03
    camb_info["params"]["omk"] = 0.03
    camb_survey = FiducialModel(camb_info, PHOTOMETRIC)
    class_survey = FiducialModel(class_info, PHOTOMETRIC)
    camb_spectra, class_spectra = (
        np.diagonal(unpack_spectra(survey.data, 4), axis1=1, axis2=2)
        for survey in (camb_survey, class_survey)
    )
    # The two codes' versions of halofit differ by 1% at the smallest scales.
    np.testing.assert_allclose(camb_spectra, class_spectra, rtol=0.015)
    expected_chi2 = camb_survey.compute_chi2(b_1=1.35)
    assert class_survey.compute_chi2(b_1=1.35) == pytest.approx(expected_chi2, rel=0.02)


FORMULA_SAMPLE = {
    "z0": 0.5,
    "alpha": 1.5,
    "z_max": 2,
    "scatter": 0.05,
    "density": 1,
    "ell_max": 500,
}
TABLE_SAMPLE = {"file": "invalid.txt", "density": 1, "ell_max": 500}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": False, "lenses": False}, "Give sources, lenses or both"),
        ({"fsky": 15000}, "fsky must be"),
        ({"sources": FORMULA_SAMPLE | {"edges": [0, 1, 0.5]}}, "increasing redshifts"),
        ({"sources": FORMULA_SAMPLE | {"edges": [0, 4, 5]}}, "from 4 to 5 holds no galaxies"),
        ({"sources": FORMULA_SAMPLE | {"bins": 3, "density": [1, 2]}}, "one for each of 3"),
        (
            {"sources": FORMULA_SAMPLE | {"bins": 3, "density": 3.5e7}},
            "density must be .* at most 1000",
        ),
        ({"sources": FORMULA_SAMPLE | {"bins": 3, "ell_max": 20}}, "ell_max must be .* above 30"),
        ({"sources": FORMULA_SAMPLE | {"bins": 300}}, "at most 30"),
        ({"sources": FORMULA_SAMPLE | {"bins": 2, "file": "sources.txt"}}, "not both"),
        ({"sources": FORMULA_SAMPLE | {"bins": 2, "bias": 2}}, "'bias' is unknown"),
        ({"sources": {"file": "sources.txt", "ell_max": 500}}, "needs density"),
        ({"spectra": {"galaxy_shear": [[1, 3]]}}, "at most 2"),
        ({"spectra": {"shear": False}}, "chooses none"),
        ({"nuisance": {"dz": 0.01}}, "'dz' is unknown"),
        ({"nuisance": {"b": [3, 1]}}, r"\[min, max\]"),
        ({"cmb": "so"}, "must be a MockCMB"),
        ({"preset": "euclid"}, "Did you mean"),
    ],
)
def test_invalid_options_are_rejected_before_any_theory_call(options, message):
    with pytest.raises(LoggedError, match=message):
        get_model(build_survey_info({PHOTOMETRIC: build_photometric_options(**options)}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0\n0.2 1\n0.1 2\n0.3 0", "line 3: redshifts must increase"),
        ("0 0\n0.1 1\n0.2 -0.5\n0.3 0", "line 3: n.z. in column 2 is negative"),
        ("0 0 0\n0.1 1 0\n0.2 2 0\n0.3 0 0", "column 3 holds no galaxies"),
        ("0 0\n0.1 nan\n0.2 2\n0.3 0", "line 2"),
        ("0 0.05 0\n0.1 0.15 1\n0.2 0.25 2\n0.3 0.35 0", "line 1: .* adjoining intervals"),
        ("z n1 n2 total\n0 0 0 0\n0.1 1 1 2\n0.2 2 3 5\n0.3 0 1 1", "'total' is no bin's"),
        ("0 0 0 0\n0.1 1 1 2\n0.2 2 3 5\n0.3 0 1 1", "column 4 is the sum of the others"),
        ("0.1 1\n0.2 2", "4 or more rows"),
        ("0 0\n100 1\n200 2\n300 0", "line 2: the redshift must lie"),
    ],
)
def test_invalid_distribution_table_is_rejected_with_its_line_number(text, message):
    Path("invalid.txt").write_text(text)
    with pytest.raises(LoggedError, match=message):
        get_model(build_survey_info({PHOTOMETRIC: build_photometric_options(sources=TABLE_SAMPLE)}))


@pytest.mark.parametrize(
    ("second_options", "message"),
    [({"fsky": 0.95}, "count twice"), ({"sky": "south"}, "count twice"), ({}, "would share")],
)
def test_two_surveys_with_shared_sky_or_parameters_are_rejected(second_options, message):
    options = {"class": PHOTOMETRIC} | build_photometric_options()
    info = build_survey_info(
        {"a": options | {"sky": "south"}, "b": options | second_options}, ["m_1"], m_1=0.0
    )
    with pytest.raises(InputError, match=message):
        forecast(info)
