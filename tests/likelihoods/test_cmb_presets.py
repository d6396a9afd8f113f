"""MockCMB's presets: their published errors, nuisance parameters and overrides."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cobaya import LoggedError, get_model
from support import FORECAST_SAMPLER, MOCK_CMB, build_toy_cmb_info, read_summary, run_cobaya

from cobaya_dali import forecast, load_result, sweep
from cobaya_dali.cobaya_interface.model.probe import resolve_mock_fiducial
from cobaya_dali.likelihoods.common.package_data import load_package_yaml
from tests.reference.cmb_forecasts import PUBLISHED_CMB_FORECASTS
from tests.reference.toy_models import TOY_FIDUCIAL, ToyCMB

PRESETS = load_package_yaml("cmb_presets.yaml")
LOW_LMAX_OPTIONS = {"ell_ranges": {"tt": [30, 300], "te": [30, 300], "ee": [30, 300]}}
# LiteBIRD's limit on r is 1.13e-3, which exceeds the published range's upper end of 1.1e-3.
MAX_LITEBIRD_R_LIMIT = 1.2e-3


def build_info(*experiments, **params):
    """Return an input with a MockCMB, named part0, part1 and so on, for each of `experiments`."""
    defaults = {
        "class": MOCK_CMB,
        "fiducial": TOY_FIDUCIAL,
        "lensing_covariance": False,
        "delensed": False,
    }
    info = build_toy_cmb_info()
    info["likelihood"] = {
        f"part{index}": defaults | options for index, options in enumerate(experiments)
    }
    info["theory"] = {"tests.reference.toy_models.ToyCMB": {"lmax": 2500}}
    info["params"] |= params
    return info


def compute_chi2(*experiments):
    model = get_model(build_info(*experiments))
    point = resolve_mock_fiducial(model) | {"amplitude": 1.003}
    return -2 * model.loglike(point, return_derived=False)


def get_sampled_nuisance_names(info):
    return set(get_model(info).parameterization.sampled_params()) - set(TOY_FIDUCIAL)


def compute_lensing_curves(info):
    return next(curves for curves in forecast(info, check=False).curves if curves.spectrum == "pp")


@pytest.mark.full
@pytest.mark.parametrize("case", PUBLISHED_CMB_FORECASTS)
def test_preset_errors_match_published_forecast(case):
    published = PUBLISHED_CMB_FORECASTS[case]
    for name, error in published.compute_errors().items():
        minimum, maximum = published.ranges[name]
        if case == "litebird_r":
            maximum = MAX_LITEBIRD_R_LIMIT
        assert minimum < error < maximum, name


@pytest.mark.full
def test_so_lat_lensing_noise_matches_published_curve(reference_data_directory):
    published = np.loadtxt(
        next((reference_data_directory / "noise_curves").glob("nlkk_*deproj0_SENS1*"))
    )
    info = PUBLISHED_CMB_FORECASTS["so_lat"].build_info()
    fiducial = info["likelihood"][MOCK_CMB]["fiducial"]
    for name in fiducial.keys() - {"ns"}:
        info["params"][name] = info["params"][name] | {"value": fiducial[name]}
        del info["params"][name]["prior"]
    curves = compute_lensing_curves(info)
    ell = curves.scale[curves.scale <= 1000]
    expected = np.interp(ell, published[:, 0], published[:, 7])
    np.testing.assert_allclose(curves.values["noise"][: len(ell)] / expected, 1, atol=0.1)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_needs_no_further_options(preset):
    info = build_toy_cmb_info()
    info["likelihood"][MOCK_CMB] = {"preset": preset, "fiducial": TOY_FIDUCIAL}
    requirements = get_model(info).likelihood[MOCK_CMB].get_requirements()
    is_real_experiment = preset not in ("experiment_a", "experiment_b", "planck")
    if is_real_experiment:
        # The lensing covariance needs unlensed spectra and the potential beyond the used range.
        assert min(requirements["unlensed_Cl"]["ee"], requirements["Cl"]["pp"]) >= 2500
    assert requirements["Cl"]["tt"] >= 2500
    assert bool(get_sampled_nuisance_names(info)) == is_real_experiment


def test_presets_have_published_beams(reference_data_directory):
    table = pd.read_csv(reference_data_directory / "instruments.csv", comment="#")
    published_beams = {tuple(rows.iloc[:, 2]) for _, rows in table.groupby(table.columns[0])}
    for name in ("planck_2018", "so_lat", "so_sat", "litebird", "pico"):
        assert tuple(PRESETS[name]["beam_arcmin"]) in published_beams, name


def test_preset_samples_only_relevant_nuisance_parameters_and_params_override_them():
    dust_names = {"A_dust_BB", "alpha_dust", "beta_dust"}
    options = {"preset": "so_sat", "foregrounds": ["dust"]}
    assert get_sampled_nuisance_names(build_info(options)) == dust_names
    assert get_sampled_nuisance_names(build_info(options | {"foregrounds": []})) == set()
    fixed_info = build_info(options, alpha_dust=-0.2)
    assert get_sampled_nuisance_names(fixed_info) == dust_names - {"alpha_dust"}
    prior = get_model(build_info(options, beta_dust={"prior": [1.5, 1.6]})).prior
    assert [1.5, 1.6] in prior.bounds().tolist()
    joint_info = build_info({"preset": "so_sat"}, {"preset": "so_lat"})
    assert dust_names | {"a_tSZ", "A_dust_EE"} < get_sampled_nuisance_names(joint_info)


def test_gaussian_nuisance_prior_is_centered_on_fiducial():
    options = {"preset": "so_lat", "fiducial": TOY_FIDUCIAL | {"a_kSZ": 4}} | LOW_LMAX_OPTIONS
    assert get_model(build_info(options)).info()["params"]["a_kSZ"]["prior"]["loc"] == 4


@pytest.mark.parametrize("preset", ["planck_2018", "cmb_s4", "so_lat"])
def test_polarization_noise_scales_with_temperature_noise(preset):
    options = {"preset": preset} | LOW_LMAX_OPTIONS
    t_levels = np.array(PRESETS[preset]["noise_uk_arcmin"])
    p_levels = np.array(PRESETS[preset].get("polarisation_noise_uk_arcmin", np.sqrt(2) * t_levels))
    scaled_options = options | {"noise_uk_arcmin": 10 * t_levels}
    expected = compute_chi2(scaled_options | {"polarisation_noise_uk_arcmin": 10 * p_levels})
    assert compute_chi2(scaled_options) == pytest.approx(expected, rel=1e-9)
    assert compute_chi2(options | {"noise_scale": 10}) == pytest.approx(expected, rel=1e-9)
    assert expected < 0.999 * compute_chi2(options)


def test_noise_scale_applies_to_map_noise_table_and_rejects_lensing_noise_table():
    columns = [np.arange(2, 401), np.full(399, 1e-3), np.full(399, 4e-3)]
    np.savetxt("noise.txt", np.column_stack(columns))

    def build_options(column):
        noise_files = {"tt": {"file": "noise.txt", "column": column}}
        return {"fsky": 0.5, "ell_ranges": {"tt": [2, 300]}, "noise_files": noise_files}

    scaled_options = build_options(2) | {"noise_scale": 2}
    assert compute_chi2(scaled_options) == pytest.approx(compute_chi2(build_options(3)), rel=1e-9)
    lensing_noise = {"file": "noise.txt", "column": 2, "convention": "potential"}
    with pytest.raises(LoggedError, match="noise_scale cannot change a table of lensing noise"):
        compute_chi2(scaled_options | {"lensing_noise": lensing_noise})


def test_satellite_with_overrides_equals_explicit_disjoint_patches():
    satellite_overrides = {"noise_scale": 3, "galaxy_scale": 2}
    planck = {"preset": "planck_2018"} | satellite_overrides
    northern_patch = {
        "fsky": 0.17,
        "sky": "north",
        "ell_ranges": {"tt": [30, 2500], "te": [30, 2000], "ee": [30, 2000], "pp": [8, 400]},
        "tau_error": False,
    }
    ground = {
        "noise_scale": 2,
        "ell_ranges": LOW_LMAX_OPTIONS["ell_ranges"] | {"pp": [30, 300]},
        "lensing_noise": 0,
    }
    expected = compute_chi2(
        {"preset": "so_lat"} | ground,
        planck | {"ell_ranges": {"tt": [2, 29]}},
        planck | northern_patch,
    )
    combined = {"preset": "planck_so", "satellite": satellite_overrides} | ground
    assert compute_chi2(combined) == pytest.approx(expected, rel=1e-9)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_satellite_lensing_noise_uses_all_its_multipoles():
    def compute_noise(options):
        info = build_info(options | {"foregrounds": []}, tilt=0.0, phase=0.1)
        return compute_lensing_curves(info).values["noise"]

    expected = compute_noise({"preset": "planck_2018"})
    np.testing.assert_allclose(compute_noise({"preset": "planck_so"} | LOW_LMAX_OPTIONS), expected)


def test_preset_bb_fsky_applies_unless_fsky_is_set():
    def build_options(*names, **options):
        return {"preset": "litebird", "ell_ranges": dict.fromkeys(names, (2, 30))} | options

    expected = compute_chi2(build_options("ee", fsky=0.7), build_options("bb", fsky=0.5))
    assert compute_chi2(build_options("ee", "bb")) == pytest.approx(expected, rel=1e-9)
    expected = compute_chi2(build_options("ee", fsky=0.3), build_options("bb", fsky=0.3))
    assert compute_chi2(build_options("ee", "bb", fsky=0.3)) == pytest.approx(expected, rel=1e-9)


class ReionizationIndependentCMB(ToyCMB):
    """Accepts tau or zrei, and ignores them."""

    def get_can_support_params(self):
        return ["tau", "zrei"]

    def calculate(self, state, want_derived=True, tau=0, zrei=0, **params):
        super().calculate(state, **params)


def test_tau_error_is_centered_on_fiducial_and_rejects_zrei():
    def build_model(parameter):
        fiducial = TOY_FIDUCIAL | {parameter: 0.06}
        options = {"preset": "planck_2018", "foregrounds": [], "fiducial": fiducial}
        info = build_info(options | LOW_LMAX_OPTIONS, **{parameter: {"prior": [0, 1]}})
        info["theory"] = {"toy": {"external": ReionizationIndependentCMB, "lmax": 2500}}
        return get_model(info)

    assert build_model("tau").loglike(TOY_FIDUCIAL | {"tau": 0.0772})[0] == pytest.approx(-2)
    with pytest.raises(LoggedError, match="in place of zrei"):
        build_model("zrei")


@pytest.mark.parametrize(("extra_args", "expected"), [({}, 4), ({"lens_potential_accuracy": 1}, 1)])
def test_camb_lensing_accuracy_is_raised_unless_user_sets_it(extra_args, expected):
    info = PUBLISHED_CMB_FORECASTS["so_sat"].build_info()
    model = get_model(info | {"theory": {"camb": {"extra_args": extra_args}}})
    assert model.theory["camb"].extra_args["lens_potential_accuracy"] == expected


@pytest.mark.full
@pytest.mark.simulated_clock
def test_unmodelled_foreground_accepts_its_parameter():
    info = build_info({"preset": "so_sat", "foregrounds": ["dust"]}, tilt=0.0, phase=0.1)

    def compute_bias(**params):
        likelihood = {"part0": {"foregrounds": ["dust", "dust_decorrelation"]}}
        unmodelled = {"likelihood": likelihood, "params": params}
        result = forecast(info, check=False, unmodelled=unmodelled)
        return result.summary()["bias"]["amplitude"]["fisher"]

    assert compute_bias(delta_dust=0.99) / compute_bias() == pytest.approx(2, rel=0.05)


def test_sweep_changes_one_entry_of_nested_preset_option():
    info = build_info({"preset": "so_sat", "foregrounds": []}, tilt=0.0, phase=0.1)
    rows = sweep(info, {"part0": {"knees.p.ell": [10, 1000]}}, check=False).rows
    info["likelihood"]["part0"]["knees"] = {"p": PRESETS["so_sat"]["knees"]["p"] | {"ell": 1000}}
    expected = forecast(info, check=False).marginals["fisher"]["amplitude"].std
    low_knee_error, high_knee_error = (row.get_statistic("fisher", "amplitude") for row in rows)
    assert low_knee_error < high_knee_error
    assert high_knee_error == pytest.approx(expected, rel=1e-6)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_outputs_describe_resolved_experiment():
    info = build_info({"preset": "so_sat", "noise_scale": 2, "foregrounds": ["dust"]}, tilt=0.0)
    run_cobaya(info | {"sampler": {FORECAST_SAMPLER: {"check": False}}, "output": "chains/run"})
    settings = read_summary()["experiments"]["part0 (so_sat)"]
    assert settings["fsky"] == 0.1
    assert settings["multipoles"] == {"bb": "30 to 300"}
    assert settings["noise_uk_arcmin"] == [70, 42, 5.2, 6.6, 12.6, 32]
    report = Path("chains/run.report.html").read_text()
    assert "bb: 30 to 300" in report
    assert 'alt="The experiment"' in report

    preset = PRESETS["so_sat"]
    beams = np.radians(preset["beam_arcmin"]) / 60
    knees = preset["knees"]["p"]
    noise = 8 * np.radians(np.array(preset["noise_uk_arcmin"]) / 60) ** 2
    noise *= np.exp(300 * 301 * beams**2 / (8 * np.log(2)))
    noise *= 1 + (300 / np.array(knees["ell"])) ** knees["slope"]
    row = pd.read_csv("chains/run.experiment.csv").iloc[-1]
    assert row["scale"] == 300
    assert row["noise"] == pytest.approx(300 * 301 / (2 * np.pi) / (1 / noise).sum(), rel=1e-5)
    assert row["cleaned_noise"] > row["noise"]

    load_result("chains/run").save("chains/copy", plots=False)
    expected_table = Path("chains/run.experiment.csv").read_text()
    assert Path("chains/copy.experiment.csv").read_text() == expected_table
