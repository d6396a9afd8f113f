"""A saved emulator in place of the theory, under Cobaya's own samplers."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from support import (
    FORECAST_SAMPLER,
    SECOND_TIER,
    build_measured_info,
    load_example_info,
    read_logged_calls,
    run_cobaya,
)

from tests.reference.toy_models import DECAY_TIMES, compute_measured_moments

EMULATOR = {"cobaya_dali.Emulator": {"file": "chains/run.emulator.npz"}}
# Timings would otherwise decide whether the likelihood is emulated.
EXACT_LIKELIHOOD = {"plain": False}
MCMC = {"mcmc": {"covmat": "chains/run.covmat", "Rminus1_stop": 0.002, "seed": 1}}


def use_emulator(info, **changes):
    """Return `info` with the emulator under chains/run as its theory, and MCMC as its sampler."""
    return info | {"theory": EMULATOR, "output": None, "sampler": MCMC} | changes


@pytest.mark.full
@pytest.mark.parametrize("cheap", [False, True])
def test_mcmc_minimize_and_post_make_no_theory_calls(cheap):
    info = build_measured_info(cheap=cheap, emulate=EXACT_LIKELIHOOD)
    result = run_cobaya(info)
    call_count = len(read_logged_calls())
    chain = cobaya.run(use_emulator(info, output="mcmc/run"))[1].samples(skip_samples=0.2)
    mean, std = compute_measured_moments()
    np.testing.assert_allclose((chain.mean() - mean) / std, 0, atol=0.1)
    np.testing.assert_allclose(np.sqrt(np.diag(chain.cov())), std, rtol=0.06)
    np.testing.assert_allclose(chain["half_life"], np.log(2) / chain["b"], rtol=2e-3)
    minimize = {"minimize": {"best_of": 1, "seed": 1, "override_bobyqa": {"rhoend": 1e-4}}}
    best = cobaya.run(use_emulator(info, sampler=minimize))[1].products()["minimum"]
    np.testing.assert_allclose(
        ([best["a"], best["b"]] - result.tensors.fiducial) / std, 0, atol=0.02
    )
    additions = {"likelihood": {"again": info["likelihood"]["plain"]}}
    post_info = {"output": "mcmc/run", "post": {"suffix": "x", "add": additions}}
    rows = cobaya.run(post_info)[1].samples(combined=True)
    np.testing.assert_allclose(rows["chi2__again"], rows["chi2__plain"], atol=1e-3)
    assert len(read_logged_calls()) == call_count


@pytest.fixture(scope="module")
def measured_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("measured")
    with contextlib.chdir(directory):
        run_cobaya(build_measured_info(emulate=EXACT_LIKELIHOOD))
    return directory


@pytest.fixture
def measured_info(measured_run_directory, tmp_path):
    """The input of a shared forecast, whose files are copied to the working directory."""
    shutil.copytree(measured_run_directory, tmp_path, dirs_exist_ok=True)
    return build_measured_info(emulate=EXACT_LIKELIHOOD)


def test_each_point_is_either_accurate_or_rejected(measured_info):
    models = [get_model(measured_info), get_model(use_emulator(measured_info))]
    mean, _ = compute_measured_moments()
    cholesky_factor = np.linalg.cholesky(np.loadtxt("chains/run.covmat"))
    offsets = np.random.default_rng(0).normal(size=(300, 2)) * np.geomspace(1, 12, 300)[:, None]
    points = mean + offsets @ cholesky_factor.T
    points = points[(points > 0.02).all(axis=1)]
    loglikes = [[model.loglike(point)[0] for model in models] for point in points]
    expected, actual = np.transpose(loglikes)
    is_accepted = np.isfinite(actual)
    assert is_accepted[:30].all() and not is_accepted.all()
    np.testing.assert_allclose(actual[is_accepted], expected[is_accepted], atol=0.3, rtol=0.01)


@pytest.mark.parametrize(
    "sampler", [pytest.param(MCMC, marks=SECOND_TIER), {"minimize": {"best_of": 1, "seed": 1}}]
)
def test_posterior_truncated_by_trust_region_raises(measured_info, sampler):
    measured_info["likelihood"]["pull"] = "lambda b: -((b - 2.5) / 0.02) ** 2 / 2"
    with pytest.raises(LoggedError, match="reaches the boundary"):
        cobaya.run(use_emulator(measured_info, sampler=sampler))


def build_requiring_likelihood(**requirements):
    """Return an input block with a constant likelihood that has those `requirements`."""
    return {"likelihood": {"consumer": {"external": lambda _self: 0, "requires": requirements}}}


@pytest.fixture(scope="module")
def camb_run(tmp_path_factory):
    """The input of a short CAMB forecast with every kind of product, and its emulator block."""
    z = [0, 0.5, 1, 2]
    requirements = {
        "Cl": {"tt": 200, "pp": 200},
        "unlensed_Cl": {"ee": 200},
        "Pk_interpolator": {"z": z, "k_max": 0.5, "nonlinear": False},
        "sigma_R": {"z": z, "R": [8, 12]},
        "angular_diameter_distance_2": {"z_pairs": [(0.5, 1), (0.5, 2), (1, 2)]},
        **{
            name: {"z": z} for name in ("Hubble", "comoving_radial_distance", "sigma8_z", "fsigma8")
        },
    }
    prefix = tmp_path_factory.mktemp("camb") / "run"
    info = build_requiring_likelihood(**requirements) | {
        "theory": {
            "camb": {"extra_args": {"lens_potential_accuracy": 0, "NonLinear": "NonLinear_none"}}
        },
        "params": {
            "omch2": {"prior": {"dist": "norm", "loc": 0.12, "scale": 0.003}},
            "h": {"value": 0.67, "drop": True},
            "H0": "lambda h: 100 * h",
            "As": 2e-9,
            "sigma8": None,
        },
    }
    settings = {"plots": False, "exact": False, "emulate": {"consumer": False}}
    run_cobaya(info | {"sampler": {FORECAST_SAMPLER: settings}, "output": str(prefix)})
    return info, {"theory": {"cobaya_dali.Emulator": {"file": f"{prefix}.emulator.npz"}}}


@pytest.mark.full
@pytest.mark.simulated_clock
def test_emulated_products_match_camb(camb_run):
    info, emulator = camb_run
    outputs = []
    for model in (get_model(info), get_model(info | emulator)):
        derived = model.loglike([0.1234])[1]
        provider = model.provider
        k = np.geomspace(1e-3, 0.4, 50)
        outputs.append(
            [
                derived,
                provider.get_Cl(ell_factor=True, units="muK2")["tt"][2:201],
                provider.get_Cl(ell_factor=True)["pp"][2:201],
                provider.get_Cl(units="1")["ee"][2:201],
                provider.get_unlensed_Cl(units="K2")["ee"][2:201],
                provider.get_Pk_interpolator(nonlinear=False, extrap_kmax=2).P([0.2, 1.5], k),
                provider.get_sigma_R()[2],
                provider.get_Hubble([2, 0.5], units="1/Mpc"),
                provider.get_comoving_radial_distance(1),
                provider.get_angular_diameter_distance_2([(1, 2), (2, 1)]),
                provider.get_sigma8_z([0, 2]),
                provider.get_fsigma8(0.5),
            ]
        )
    for expected, actual in zip(*outputs):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, strict=True)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_missing_products_and_changed_inputs_are_rejected(camb_run):
    info, emulator = camb_run
    params_without_amplitude = {
        name: value for name, value in info["params"].items() if name != "As"
    }
    for changes, message in [
        (build_requiring_likelihood(Cl={"tt": 201}), "Cl tt to l = 200, not 201"),
        (build_requiring_likelihood(Hubble={"z": [0.5, 0.7]}), "Hubble at z = 0.7"),
        (
            build_requiring_likelihood(angular_diameter_distance={"z": [1]}),
            "not hold angular_diameter_distance",
        ),
        (
            build_requiring_likelihood(Pk_grid={"z": [0], "k_max": 9, "nonlinear": False}),
            "not k_max = 9",
        ),
        (
            build_requiring_likelihood(Pk_grid={"z": [0], "k_max": 0.1}),
            "not hold the nonlinear Pk_grid",
        ),
        (
            build_requiring_likelihood(Pk_grid={"z": [3], "k_max": 0.1, "nonlinear": False}),
            "Pk_grid at z = 3",
        ),
        (
            build_requiring_likelihood(angular_diameter_distance_2={"z_pairs": [(3, 1)]}),
            "_2 at z = 1, 3",
        ),
        (
            build_requiring_likelihood(Pk_grid=LINEAR_POWER | {"k_hunit": True}),
            "Pk_grid with k_hunit",
        ),
        (build_requiring_likelihood(Hubble=None), "dictionary containing the key 'z'"),
        (build_requiring_likelihood(CAMBdata=None), "CAMBdata"),
        (build_requiring_likelihood(rdrag=None), "rdrag"),
        ({"params": info["params"] | {"As": 2.1e-9}}, "As fixed at 2e-09, not 2.1e-09"),
        ({"params": info["params"] | {"h": {"value": 0.7, "drop": True}}}, "H0 fixed at 67"),
        ({"params": info["params"] | {"As": {"prior": [1e-9, 3e-9]}}}, "As fixed at 2e-09, so"),
        ({"params": info["params"] | {"mnu": 0.1}}, "mnu"),
        ({"params": params_without_amplitude}, "needs As"),
    ]:
        with pytest.raises(LoggedError, match=message):
            get_model(info | emulator | changes)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_emulator_does_not_import_camb(camb_run):
    info, emulator = camb_run
    minimal_info = info | emulator | {"likelihood": {"one": None}}
    script = f"import cobaya, sys; cobaya.get_model({minimal_info}).loglike([0.12])"
    subprocess.run(
        [sys.executable, "-c", script + "; assert 'camb' not in sys.modules"], check=True
    )


MATTER_PAIR = ("delta_tot", "delta_tot")
LINEAR_POWER = {"z": [0.5, 2], "k_max": 0.3, "nonlinear": False}
PRODUCT_READERS = {
    "angular_diameter_distance_2": lambda getter: [getter([(1, 2), (2, 1)])],
    "Hubble": lambda getter: [getter(1)],
    "fsigma8": lambda getter: [getter([1])],
    "Cl": lambda getter: [getter()["tt"][2:101]],
    "sigma_R": lambda getter: getter(),
    # The wavenumbers depend on k_max, so only the redshifts are compared.
    "Pk_grid": lambda getter: [getter(nonlinear=False)[1], [len(getter(nonlinear=False)[2])]],
    "Pk_interpolator": lambda getter: [getter(nonlinear=False).P(0.7, [0.01, 0.1])],
}


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("angular_diameter_distance_2", {"z_pairs": [1, 2]}),
        ("angular_diameter_distance_2", {"z_pairs": [0.5, 1, 2]}),
        ("angular_diameter_distance_2", {"z_pairs": np.array([[2.0, 1.0]])}),
        ("Hubble", {"z": 1}),
        ("Hubble", {"z": range(3)}),
        ("fsigma8", {"z": (2, 1, 1)}),
        ("Cl", {"TT": 200, "ET": np.int64(100), "eb": 50, "PP": 200}),
        ("sigma_R", {"z": 1, "R": 12, "k_max": 0.5}),
        (
            "sigma_R",
            {"z": [2, 0.5], "R": np.array([12, 8]), "k_max": 0.5, "vars_pairs": MATTER_PAIR},
        ),
        ("Pk_grid", LINEAR_POWER | {"z": 1, "vars_pairs": None}),
        ("Pk_grid", LINEAR_POWER | {"nonlinear": {False}, "vars_pairs": {MATTER_PAIR}}),
        (
            "Pk_grid",
            LINEAR_POWER | {"nonlinear": 0, "vars_pairs": list(MATTER_PAIR), "hubble_units": False},
        ),
        ("Pk_interpolator", LINEAR_POWER | {"z": [2, 1, 0.5, 0], "nonlinear": (False,)}),
    ],
)
def test_requirement_forms_match_camb(camb_run, name, options):
    info, emulator = camb_run
    info = info | build_requiring_likelihood(**{name: options})
    outputs = []
    for model in (get_model(info), get_model(info | emulator)):
        model.loglike([0.1234])
        outputs.append(PRODUCT_READERS[name](getattr(model.provider, f"get_{name}")))
    for expected, actual in zip(*outputs, strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=2e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_varied_parameter_can_be_fixed_but_not_redefined():
    info = build_measured_info(emulate=EXACT_LIKELIHOOD)
    info["params"] |= {
        "loga": {"prior": [-1, 1], "ref": 0, "drop": True},
        "a": "lambda loga: np.exp(loga)",
    }
    run_cobaya(info)
    model = get_model(use_emulator(info, params=info["params"] | {"b": 0.75}))
    model.loglike([0.05])
    np.testing.assert_allclose(
        model.provider.get_curve(), np.exp(0.05 - 0.75 * DECAY_TIMES), rtol=1e-4
    )
    with pytest.raises(LoggedError, match="a is not defined as it was"):
        get_model(use_emulator(info, params=info["params"] | {"a": "lambda loga: 10**loga"}))


def test_unvalidated_or_incompatible_file_is_rejected():
    info = load_example_info("hz_lcdm", check=False, plots=False) | {"output": "chains/run"}
    run_cobaya(info)
    with pytest.raises(LoggedError, match="no tested region"):
        get_model(use_emulator(info))
    with pytest.raises(LoggedError, match=r"is not a \.emulator\.npz"):
        get_model(
            use_emulator(info, theory={"cobaya_dali.Emulator": {"file": "chains/run.tensors.npz"}})
        )
    stored = dict(np.load("chains/run.emulator.npz", allow_pickle=False))
    np.savez("chains/run.emulator.npz", **stored | {"format_version": 3})
    with pytest.raises(LoggedError, match="format version 3"):
        get_model(use_emulator(info))


def test_format_version_1_file_keeps_its_feasibility_boundary():
    # The emulated theory returned product = a b + sin a, and failed for a + b > 1.
    file = Path(__file__).parent / "release_0_2" / "edged.emulator.npz"
    model = get_model(
        {
            "theory": {"cobaya_dali.Emulator": {"file": str(file)}},
            "likelihood": {"unit": {"external": "lambda a, b: -(a * a + b * b) / 2"}},
            "params": {"a": {"prior": [-6, 6]}, "b": {"prior": [-6, 6]}, "product": None},
        }
    )
    assert model.loglike([-1, 0.5])[1] == pytest.approx([-0.5 + np.sin(-1)], abs=1e-3)
    assert model.loglike([0.8, 0.8])[0] == -np.inf
