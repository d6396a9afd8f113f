"""The paper's expansion-history, BBN and toy cases, against quadrature and reference values."""

import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
from cobaya import LoggedError, get_model
from cobaya.install import install
from scipy.integrate import quad
from support import assert_moments, get_moments, load_example_info

from cobaya_dali import forecast
from tests.reference.quadrature import integrate_example_moments

pytestmark = pytest.mark.full
# Best fit, Fisher errors, and each slice's concave_from, from an independent code. Its grid
# overestimates concave_from; where that exceeds 3%, the value here is from a finer grid.
FISHER_REFERENCES = {
    "hz_lcdm": ([68.150, 0.31956], [3.078, 0.05931], [8.15], "borderline"),
    "bao_lcdm": ([67.712, 0.29670], [1.0015, 0.01642], [66], "valid"),
    "quasars_lcdm": ([68.690, 0.31535], [5.061, 0.11236], [0.54], "invalid"),
    "hz_wcdm": ([70.82, 0.3223, -1.250], [7.715, 0.05586, 0.6315], [6.75, 0.28, 1.744], "invalid"),
    "bao_wcdm": ([57.86, 0.2749, -0.662], [5.988, 0.03198, 0.15115], [53, 6.07, 86], "invalid"),
    "bbn": ([6.123, 3, 879.4], [0.1486, 0.2816, 0.6], [14.6], "valid"),
    "bbn_weak_lifetime": ([6.123, 3, 879.4], [0.2244, 0.5207, 30], [14.6], "invalid"),
}
# The two means and the two variances of the DALI posterior, by quadrature.
DALI_REFERENCES = {
    "bao_lcdm": (67.763, 0.29846, 1.005, 0.0002784),
    "hz_lcdm": (67.660, 0.33448, 10.20, 0.004406),
    "quasars_lcdm": (66.966, 0.37899, 24.79, 0.01811),
}


@pytest.fixture
def load_case(request):
    """A function that loads an example, with the path of the quasar table if it needs one."""

    def load_info(name):
        info = load_example_info(name)
        if "quasars" in name:
            table = (
                request.getfixturevalue("reference_data_directory") / "expansion" / "quasar_181.txt"
            )
            info["likelihood"]["cobaya_dali.Quasars"] = {"data_file": str(table)}
        return info

    return load_info


@pytest.mark.parametrize("name", FISHER_REFERENCES)
def test_fisher_dali_slices_and_verdict_match_reference(name, load_case):
    best_fit, fisher_errors, expected_onsets, verdict = FISHER_REFERENCES[name]
    result = forecast(load_case(name))
    assert_moments(result, "fisher", (best_fit, fisher_errors), 0.005, 0.002)
    onsets = [entry["concave_from"] for entry in result.summary()["slices"]]
    assert onsets[: len(expected_onsets)] == pytest.approx(expected_onsets, rel=0.03, abs=0.05)
    assert result.verdict.fisher == verdict
    if name in DALI_REFERENCES:
        means = DALI_REFERENCES[name][:2]
        variances = DALI_REFERENCES[name][2:]
        assert_moments(result, "dali", (means, np.sqrt(variances)), 0.02, 0.015)


@pytest.mark.parametrize("name", [*FISHER_REFERENCES, "toy_quadratic", "toy_sublinear"])
def test_emulated_posterior_matches_quadrature(name, load_case):
    info = load_case(name)
    result = forecast(info, exact=True, cheap=False)
    assert result.summary()["exact"]["converged"]
    assert_moments(result, "exact", integrate_example_moments(info), 0.04, 0.03)


def test_cheap_theory_is_sampled_directly():
    info = load_example_info("hz_lcdm")
    info["params"]["omegal"] = None
    result = forecast(info, exact=True)
    assert result.summary()["exact"]["method"] == "direct"
    assert_moments(result, "exact", ((67.727, 0.33235), np.sqrt([9.594, 0.003878])), 0.04, 0.03)
    assert result.marginals["exact"]["omegal"].mean == pytest.approx(1 - 0.33235, abs=0.003)


@pytest.mark.parametrize(
    ("name", "best_fit"),
    [
        ("hz_lcdm", [69.00, 0.360, 0.766]),
        ("bao_lcdm", [66.99, 0.294, 0.687]),
        ("quasars_lcdm", [78.48, 0.236, 1.126]),
    ],
)
def test_non_flat_best_fit_matches_reference(name, best_fit, load_case):
    info = load_case(name) | {"params": load_example_info("hz_curved")["params"]}
    assert forecast(info).tensors.fiducial == pytest.approx(best_fit, rel=3e-3)


def test_dali_with_spurious_tails_is_not_trusted():
    info = load_example_info("hz_lcdm")
    info["params"] = {"H0": {"prior": [20, 200]}, "omegam": {"prior": [0.01, 2]}}
    for check in (True, False):
        result = forecast(info, check=check)
        assert get_moments(result, "dali")[1, 1] ** 2 == pytest.approx(0.034, rel=0.1)
        assert not result.verdict.dali_trusted
        assert result.verdict.best == ("exact" if check else "fisher")
        assert ("DALI (not trusted)" if check else "Do not quote DALI") in repr(result)


@pytest.mark.parametrize(
    ("name", "second_mode", "is_trusted"),
    [("toy_quadratic", -1, True), ("toy_sublinear", 51.2, False)],
)
def test_second_dali_mode_of_toy_model_is_reported(name, second_mode, is_trusted):
    result = forecast(load_example_info(name))
    assert result.summary()["dali"]["other_peaks"] == [{"a": pytest.approx(second_mode, abs=0.05)}]
    assert result.verdict.fisher == "invalid"
    assert result.verdict.dali_trusted == is_trusted


@pytest.mark.parametrize("omk", [-0.2, 0, 0.3])
def test_background_distances_match_direct_integration(omk):
    point = {"H0": 70, "omegam": 0.3, "omk": omk, "w": -0.8, "wa": -0.5}
    model = get_model(
        {"theory": {"cobaya_dali.Background": None}, "likelihood": {"one": None}, "params": point}
    )
    model.add_requirements({"angular_diameter_distance": {"z": [0.5, 3]}})
    model.loglike({})

    def compute_expansion_rate(z):
        dark_energy = (0.7 - omk) * (1 + z) ** (3 * (1 - 0.8 - 0.5)) * np.exp(1.5 * z / (1 + z))
        return np.sqrt(0.3 * (1 + z) ** 3 + omk * (1 + z) ** 2 + dark_energy)

    for z in (0.5, 3):
        comoving_distance = quad(lambda x: 1 / compute_expansion_rate(x), 0, z)[0]
        sqrt_omk = np.sqrt(omk + 1e-30 + 0j)
        transverse_distance = (np.sinh(sqrt_omk * comoving_distance) / sqrt_omk).real
        expected = transverse_distance * 299792.458 / 70 / (1 + z)
        actual = model.provider.get_angular_diameter_distance(z)[0]
        assert actual == pytest.approx(expected, rel=1e-10)


def test_bouncing_cosmology_has_zero_likelihood():
    model = get_model(load_example_info("hz_curved") | {"stop_at_error": True})
    # This universe bounces at z = 2.8, beyond all the data.
    assert model.loglike([70, 0.02, 1.18], return_derived=False) == -np.inf
    assert np.isfinite(model.loglike([70, 0.3, 1.3], return_derived=False))


def test_chronometer_forecast_with_camb_matches_reference():
    info = load_example_info("hz_lcdm")
    info["theory"] = {"camb": None}
    info["params"]["omegam"]["drop"] = True
    info["params"] |= {
        "ombh2": 0.022,
        "mnu": 0,
        "omch2": "lambda H0, omegam: omegam * (H0 / 100) ** 2 - 0.022",
    }
    assert_moments(forecast(info), "fisher", FISHER_REFERENCES["hz_lcdm"][:2], 0.01, 0.005)


def test_mock_bao_follows_equations_27_and_28():
    fiducial = {"H0": 70, "omegam": 0.3, "rdrag": 147}
    options = {"fiducial": fiducial, "redshifts": np.array([0.5, 1.5]), "errors_percent": [1, 2]}
    info = load_example_info("hz_lcdm") | {"likelihood": {"cobaya_dali.MockBAO": options}}
    info["params"]["rdrag"] = {"prior": [100, 200]}
    # r_s / d_V is proportional to rdrag H0.
    relative_change = 150 * 71 / (147 * 70) - 1
    expected = -(relative_change**2) * (1e4 + 2500) / 2
    assert get_model(info).loglike([71, 0.3, 150])[0] == pytest.approx(expected)


def test_bbn_with_camb_distinguishes_nucleon_and_mass_helium_fractions():
    params = {
        "ombh2": {"prior": [0.02, 0.025]},
        "nnu": {"prior": [2, 4]},
        "omch2": 0.12,
        "H0": 67,
        "YHe": None,
        "Y_p": None,
    }
    for helium, column in (("nucleon", "Y_p"), ("mass", "YHe")):
        likelihood = {"cobaya_dali.BBN": {"data": {"Y_p": 0.24}, "helium": helium}}
        model = get_model({"theory": {"camb": None}, "likelihood": likelihood, "params": params})
        loglikes, derived = model.loglikes([0.0222, 3.044], as_dict=True)
        expected = (derived[column] - 0.24) / 0.004
        assert np.sqrt(-2 * loglikes["cobaya_dali.BBN"]) == pytest.approx(expected, abs=2e-3)


def test_cmb_and_bbn_with_camb_give_smaller_errors_than_bbn_alone():
    fiducial = {"ombh2": 0.0222, "nnu": 3.044}
    cmb = {"preset": "planck", "ell_ranges": {"tt": [2, 300]}, "fiducial": fiducial}
    info = {
        "theory": {"camb": {"extra_args": {"lens_potential_accuracy": 0}}},
        "likelihood": {"cobaya_dali.MockCMB": cmb, "cobaya_dali.BBN": {"fiducial": fiducial}},
        "params": {"ombh2": {"prior": [0.01, 0.04]}, "nnu": {"prior": [1, 5]}},
    }
    info["params"] |= {"omch2": 0.12, "H0": 67, "As": 2e-9, "tau": 0.06}
    result = forecast(info, steps={"ombh2": 5e-4, "nnu": 0.1}, check=False)
    bbn_errors = result.expansion.likelihood_tensors["cobaya_dali.BBN"].errors()
    # Eqs. 29-30 give 0.1486 in eta10, which is 274 ombh2, and 0.28 in the number of species.
    assert list(bbn_errors.values()) == pytest.approx([0.1486 / 274, 0.28], rel=0.15)
    assert all(result.tensors.errors()[name] < bbn_errors[name] for name in fiducial)


def test_primat_network_matches_fitting_formulae():
    pytest.importorskip("primat")
    info = load_example_info("bbn")
    info["theory"]["cobaya_dali.Abundances"] = {"network": "primat"}
    assert_moments(forecast(info), "fisher", FISHER_REFERENCES["bbn"][:2], 1e-6, 0.06)


@pytest.fixture
def served_catalog_path(monkeypatch):
    """The path of the file that a local server returns as the quasar catalog."""
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/served.txt"
    monkeypatch.setattr("cobaya_dali.likelihoods.quasars.CATALOG_URL", url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield Path("served.txt")
    server.shutdown()
    server.server_close()


def test_cobaya_install_downloads_and_validates_quasar_table(served_catalog_path):
    info = load_example_info("quasars_lcdm") | {"packages_path": "packages"}
    install_info = {"likelihood": info["likelihood"]}
    served_catalog_path.write_text("<html>Sign in</html>")
    with pytest.raises(LoggedError):
        install(install_info, path="packages", no_set_global=True)
    with pytest.raises(LoggedError, match="cobaya-install"):
        get_model(info)
    served_catalog_path.write_text("1.0\t1.5\t0.05\t1\t0\t\t5\n2.0\t9.0\t0.05\t1\t0\t\t50\n")
    install(install_info, path="packages", no_set_global=True)
    # Only the first quasar is of intermediate luminosity. D_A(1) is 1651.9 Mpc here.
    angular_size = np.degrees(11.03e-6 / 1651.914) * 3.6e6
    expected = -(((angular_size - 1.5) / 0.2) ** 2) / 2
    assert get_model(info).loglike([70, 0.3])[0] == pytest.approx(expected, rel=1e-4)
