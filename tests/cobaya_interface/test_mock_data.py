"""The data-generating model, against a model that Cobaya builds separately from the same input."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cobaya
import numpy as np
import pytest
from galaxy_support import PHOTOMETRIC, SPECTROSCOPIC, build_photometric_options, build_survey_info
from scipy.optimize import least_squares
from support import GAUSSIAN_DATA, MOCK_CMB, build_toy_cmb_info, load_example_info

from cobaya_dali import InputError, forecast, sweep
from cobaya_dali.cobaya_interface.model.probe import resolve_mock_fiducial

BAO = "cobaya_dali.MockBAO"
X = np.linspace(0, 1, 9)
# Options that name a preset, a file, a patch or a prefix, or that set how the fit is made.
UNTESTED_OPTIONS = {"preset", "python_path", "speed", "sky", "prefix", "channel_prefix", "galaxies"}


def predict_separately(info, name):
    """Return the fiducial observables of likelihood `name`, from a model that Cobaya builds."""
    model = cobaya.get_model(info)
    model.loglike(resolve_mock_fiducial(model))
    return model.likelihood[name].current_state["observables"]


def build_bao_input(**params):
    likelihood = {"fiducial": {"H0": 68, "omegam": 0.3}, "redshifts": [0.5, 1], "errors_percent": 1}
    return {
        "theory": {"cobaya_dali.Background": None},
        "likelihood": {BAO: likelihood},
        "params": {"H0": {"prior": [50, 90]}, "omegam": {"prior": [0.1, 0.6]}, **params},
    }


def build_gaussian_input():
    likelihood = {"function": lambda a: a * X, "errors": 0.1, "fiducial": {"a": 1}}
    return {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": {"a": {"prior": [-5, 5]}}}


def build_cmb_input():
    ranges = {"tt": [30, 200], "ee": [30, 200], "bb": [30, 200], "pp": [2, 50]}
    options = {"frequencies_ghz": [150], "foregrounds": ["dust"], "lensing_noise": 0}
    return build_toy_cmb_info(ell_ranges=ranges, **options)


def build_spectroscopic_input():
    survey = {"fsky": 0.1, "bins": [[0.9, 1.1, 1800, 1.5]], "k_max": 0.15}
    return build_survey_info({SPECTROSCOPIC: survey}, ["spec_P_shot_1"], spec_P_shot_1=0)


def build_photometric_input():
    survey = build_photometric_options(alignment={"A_IA": 1, "eta_IA": 1})
    return build_survey_info({PHOTOMETRIC: survey}, ["m_1"], m_1=0)


class MockCase(NamedTuple):
    """A mock's input, the changes that alter its signal, and those that `unmodelled` rejects."""

    build_input: Callable
    signal_changes: dict
    rejected_changes: dict


CASES = {
    GAUSSIAN_DATA: MockCase(
        build_gaussian_input,
        {"function": lambda a: a * X**2, "fiducial": {"a": 1.1}},
        {"errors": 0.2, "covariance": np.eye(9), "data": X},
    ),
    BAO: MockCase(
        build_bao_input,
        {"redshifts": [0.51, 1], "fiducial": {"H0": 69, "omegam": 0.3}},
        {"errors_percent": 2, "errors_file": "errors.txt", "measured": "bao.desi_dr2"},
    ),
    "cobaya_dali.BBN": MockCase(
        lambda: load_example_info("bbn"),
        {"helium": "mass", "fiducial": {"eta10": 6.2, "nnu": 3, "tau_n": 880}},
        {"errors": {"Y_p": 0.01}, "data": {"Y_p": 0.25}},
    ),
    MOCK_CMB: MockCase(
        build_cmb_input,
        {
            "fiducial": {"amplitude": 1.01, "tilt": 0, "phase": 0.1},
            "frequencies_ghz": [160],
            "foregrounds": ["dust", "synchrotron"],
            "galaxy_scale": 2,
            "bb_lensing_residual": 0.5,
        },
        {
            "satellite": {"preset": "planck"},
            "fsky": 0.3,
            "bb_fsky": 0.1,
            "ell_ranges": {"tt": [30, 300]},
            "noise_uk_arcmin": 10,
            "beam_arcmin": 20,
            "noise_scale": 2,
            "tau_error": 0.01,
            "bin_edges": [29, 100, 200],
            "polarisation_noise_uk_arcmin": 20,
            "knees": {"t": {"ell": 100, "slope": -2}},
            "noise_files": {"tt": {"file": "noise.txt", "column": 2}},
            "lensing_noise": "quadratic",
            "reconstruction": {"estimators": ["tt"]},
            "lensed": False,
            "delensed": True,
            "lensing_covariance": True,
        },
    ),
    SPECTROSCOPIC: MockCase(
        build_spectroscopic_input,
        {
            "fiducial": {"spec_P_shot_1": 0.5},
            "bins": [[0.9, 1.1, 1800, 1.6]],
            "redshift_error": 0.003,
        },
        {"fsky": 0.2, "k_min": 0.05, "k_max": 0.2, "nuisance": {"b": [0.1, 5]}},
    ),
    PHOTOMETRIC: MockCase(
        build_photometric_input,
        {
            "fiducial": {"m_1": 0.01},
            "sources": {"file": "lenses.txt", "density": [3, 4], "ell_max": 2000},
            "lenses": {"file": "lenses.txt", "density": 0.5, "ell_max": [300, 600], "bias": 1.2},
            "alignment": {"A_IA": 2, "eta_IA": 1},
            "alignment_pivot": 0.3,
        },
        {
            "fsky": 0.2,
            "ell_min": 100,
            "shape_noise": 0.3,
            "spectra": {"shear": "all"},
            "super_sample": True,
            "nuisance": {"dz_source": 0.01},
            "cmb": "absent",
            "cmb_fsky": 0.05,
        },
    ),
}


def list_options(field):
    """Return a (likelihood, option) test case for each option in that field of CASES."""
    parameters = []
    for name, case in CASES.items():
        marks = [pytest.mark.full] if name in (PHOTOMETRIC, SPECTROSCOPIC) else []
        parameters += [pytest.param(name, option, marks=marks) for option in getattr(case, field)]
    return parameters


@functools.cache
def forecast_unchanged_input(name):
    """Return the forecast of a case's unchanged input, which all its options share."""
    return forecast(CASES[name].build_input(), check=False)


@pytest.mark.parametrize("name", CASES)
def test_every_option_has_a_case(name):
    options = cobaya.component.get_component_class(name).get_defaults(return_yaml=True)
    _, signal_changes, rejected_changes = CASES[name]
    assert set(cobaya.yaml.yaml_load(options)) - UNTESTED_OPTIONS == {
        *signal_changes,
        *rejected_changes,
    }


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(("name", "option"), list_options("signal_changes"))
def test_bias_from_option_matches_separately_built_model(name, option):
    build_input, changes, _ = CASES[name]
    change = {option: changes[option]}
    true_input = build_input()
    true_input["likelihood"][name] |= change
    shift = predict_separately(true_input, name) - predict_separately(build_input(), name)
    expected = forecast_unchanged_input(name).bias(shift)
    result = forecast(build_input(), check=False, unmodelled={"likelihood": {name: change}})
    bias = result.summary()["bias"]
    assert max(abs(entry["fisher_sigmas"]) for entry in bias.values()) > 1e-4
    for parameter, entry in bias.items():
        assert entry["fisher"] == pytest.approx(expected[parameter], abs=1e-6 * entry["sigma"])


@pytest.mark.parametrize(("name", "option"), list_options("rejected_changes"))
def test_option_that_keeps_signal_or_changes_its_length_is_rejected(name, option):
    build_input, _, changes = CASES[name]
    np.savetxt("noise.txt", np.column_stack([np.arange(2, 500), np.full(498, 1e-5)]))
    unmodelled = {"likelihood": {name: {option: changes[option]}}}
    with pytest.raises(InputError):
        forecast(build_input(), check=False, unmodelled=unmodelled)


def test_noise_change_is_rejected_when_combined_with_signal_change():
    changes = {"foregrounds": ["dust", "synchrotron"], "noise_scale": 2}
    with pytest.raises(InputError, match="noise_scale does not change the signal"):
        forecast(build_cmb_input(), check=False, unmodelled={"likelihood": {MOCK_CMB: changes}})


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("params", "changes"),
    [
        ({"omk": 0}, {"omk": 0.03}),
        ({}, {"omk": 0.03}),
        ({"percent": 0, "omk": "lambda percent: percent / 100"}, {"percent": 3}),
        ({"omk": "lambda omegam: 0 * omegam"}, {"omk": 0.03}),
    ],
    ids=["constant", "default", "through a lambda", "replacing a lambda"],
)
def test_unmodelled_value_overrides_any_parameter_definition(params, changes):
    flat_observables = predict_separately(build_bao_input(), BAO)
    shift = predict_separately(build_bao_input(omk=0.03), BAO) - flat_observables
    expected = forecast_unchanged_input(BAO).bias(shift)["H0"]
    result = forecast(build_bao_input(**params), check=False, unmodelled={"params": changes})
    assert result.summary()["bias"]["H0"]["fisher"] == pytest.approx(expected, rel=1e-4)


def predict_parabola(a, b=0.5, c=0.3):
    return a + b * X + c * X**2


@pytest.mark.parametrize(
    ("params", "changes"),
    [
        ({"c": 0.3}, {"c": 0}),
        ({}, {"c": 0}),
        ({"c": "lambda a: 0.3 * a"}, {"c": 0}),
        ({"percent": 30, "c": "lambda percent: percent / 100"}, {"percent": 0}),
        ({}, {"c": {"prior": [-1, 0]}}),
    ],
    ids=["constant", "default", "replacing a lambda", "through a lambda", "outside the prior"],
)
def test_model_is_fitted_to_data_of_unchanged_input(params, changes):
    likelihood = {"function": predict_parabola, "errors": 0.1, "fiducial": {"a": 1}}
    info = {"likelihood": {GAUSSIAN_DATA: likelihood}, "params": {"a": {"prior": [0, 2]}, **params}}
    records = sweep(info, models={"true": None, "line": changes}, check=False).records()
    expected = len(X) * np.var(0.3 * X**2) / 0.1**2
    assert [record["chi2_min"] for record in records] == pytest.approx([0, expected], abs=0.01)


def build_exponential_input(**params):
    def predict(a, b=0.0, c=0.0):
        return np.exp(a + b * X) + c * X

    likelihood = {"function": predict, "errors": 0.1, "fiducial": {"a": 0}}
    return {
        "likelihood": {GAUSSIAN_DATA: likelihood},
        "params": {"a": {"prior": [-5, 5]}, **params},
    }


def test_biased_models_are_compared_at_best_fit_with_check_disabled():
    models = {"flat": None, "rising": {"b": {"prior": [-5, 5]}}}
    options = {"unmodelled": {"params": {"c": 4}}, "check": False}
    records = sweep(build_exponential_input(b=0), models=models, **options).records()
    data = 1 + 4 * X
    fit = least_squares(lambda x: (np.exp(x[0] + x[1] * X) - data) / 0.1, [0, 1])
    expected = [len(X) * np.var(data) / 0.1**2, 2 * fit.cost]
    assert [record["chi2_min"] for record in records] == pytest.approx(expected, abs=0.02)


def test_bias_is_rejected_if_sampled_parameter_has_no_true_value():
    models = {"flat": None, "rising": {"b": {"prior": [-5, 5]}}}
    with pytest.raises(InputError, match="the true value of b"):
        sweep(build_exponential_input(), models=models, unmodelled={"params": {"c": 4}})
