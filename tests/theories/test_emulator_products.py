"""A saved emulator either reproduces the products of the real theory, or raises an error."""

from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya import LoggedError, get_model
from cobaya.likelihood import Likelihood
from cobaya.theories.cosmo.boltzmannbase import BoltzmannBase
from cobaya.theory import Theory
from support import FORECAST_SAMPLER, SECOND_TIER, build_measured_info, run_cobaya

from cobaya_dali.io.cache.flat_record import RecordSchema
from cobaya_dali.io.formats.emulator_file import read_emulator_file
from cobaya_dali.theories.background import Background

REDSHIFTS = np.linspace(0.1, 2, 20)
# Relative noise: negligible beside errors of 0.1, and 100 times errors of 1e-6.
THEORY_NOISE = 1e-4
MINIMIZE = {"minimize": {"best_of": 1, "seed": 1, "override_bobyqa": {"rhoend": 1e-4}}}
SAMPLERS = {
    "mcmc": {"mcmc": {"max_samples": 100, "seed": 1}},
    "minimize": MINIMIZE,
    "evaluate": {"evaluate": None},
    "forecast": {FORECAST_SAMPLER: {"plots": False}},
}


def train_emulator(info, prefix="chains/run", **settings):
    """Run a forecast, and return the theory block that uses its emulator."""
    # Timings would otherwise decide whether a likelihood is emulated.
    emulate = dict.fromkeys(info["likelihood"], False) | settings.pop("emulate", {})
    sampler = {FORECAST_SAMPLER: {"plots": False, "cheap": False, "emulate": emulate} | settings}
    run_cobaya(info | {"sampler": sampler, "output": str(prefix)})
    return {"cobaya_dali.Emulator": {"file": f"{prefix}.emulator.npz"}}


def assert_same_chi2(info, theory, points, tolerance=0.05):
    """Assert that replacing the theory block of `info` by `theory` preserves chi-square."""
    real_model = get_model(info)
    emulated_model = get_model(info | {"theory": theory})
    for point in points:
        actual = 2 * emulated_model.loglike(point)[0]
        expected = 2 * real_model.loglike(point)[0]
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def compute_hubble_rates(H0, omegam):
    return H0 * np.sqrt(omegam * (1 + REDSHIFTS) ** 3 + 1 - omegam)


def build_rate_likelihood(precision, true_point=(70, 0.3)):
    """Return a likelihood of noiseless H(z) data, whose relative error is `precision`."""

    def logp(_self, gain=1.0):
        ratios = gain * _self.provider.get_Hubble(REDSHIFTS) / compute_hubble_rates(*true_point)
        return -(((ratios - 1) / precision) ** 2).sum() / 2

    return {"external": logp, "requires": {"Hubble": {"z": REDSHIFTS}}}


LCDM = {
    "theory": {"cobaya_dali.Background": None},
    "likelihood": {"rates": build_rate_likelihood(0.1)},
    "params": {
        "H0": {"prior": [40, 100], "ref": 71, "proposal": 0.5},
        "omegam": {"prior": [0.05, 0.7], "ref": 0.29, "proposal": 0.005},
    },
}


@pytest.fixture(scope="module")
def lcdm(tmp_path_factory):
    return LCDM | {"theory": train_emulator(LCDM, tmp_path_factory.mktemp("lcdm") / "run")}


class NoisyBackground(Background):
    """Adds reproducible numerical noise to H(z), which no emulator can predict."""

    def calculate(self, state, want_derived=True, **params):
        succeeded = super().calculate(state, want_derived, **params)
        seed = np.array([params["H0"], params["omegam"]]).view(np.uint64)
        noise = np.random.default_rng(seed).normal(size=len(REDSHIFTS))
        state["Hubble"] *= 1 + THEORY_NOISE * noise
        return succeeded


@pytest.fixture(scope="module")
def noisy_lcdm(tmp_path_factory):
    """The emulator's error is at least THEORY_NOISE, however well its fit has converged."""
    info = LCDM | {"theory": {"noisy": {"external": NoisyBackground, "ombh2": 0.0224}}}
    return LCDM | {"theory": train_emulator(info, tmp_path_factory.mktemp("noisy_lcdm") / "run")}


@pytest.mark.parametrize("w", [{"prior": [-3, 0]}, -0.5, "lambda omegam: omegam - 1"])
@pytest.mark.parametrize("block", ["prior", "likelihood"])
def test_untrained_theory_parameter_is_rejected(lcdm, w, block):
    consumer = {block: lcdm.get(block, {}) | {"on_w": "lambda w: -(w + 1) ** 2"}}
    with pytest.raises(LoggedError, match="not trained on w,"):
        get_model(lcdm | consumer | {"params": lcdm["params"] | {"w": w}})


def test_new_nuisance_parameter_is_accepted(lcdm):
    info = LCDM | {"params": LCDM["params"] | {"gain": {"prior": [0.9, 1.1]}}}
    assert_same_chi2(info, lcdm["theory"], [[71, 0.31, 1.02], [68, 0.33, 0.97]])


class SumTheory(Theory):
    def calculate(self, state, want_derived=True, **params):
        state["total"] = sum(params.values())

    def get_total(self):
        return self.current_state["total"]


class AgnosticTheory(SumTheory):
    """Takes every parameter that nothing else claims, as CLASS does."""

    def get_allow_agnostic(self):
        return True


class PrefixedTheory(SumTheory):
    input_params_prefix = "term"


@pytest.mark.parametrize(
    "theory", [AgnosticTheory, pytest.param(PrefixedTheory, marks=SECOND_TIER)]
)
def test_untrained_parameter_of_theory_with_implicit_inputs_is_rejected(theory):
    def logp(_self, gain=1.0):
        return -((gain * _self.provider.get_total() - 1) ** 2) / 0.02

    info = {
        "theory": {"total": theory},
        "likelihood": {"one_value": {"external": logp, "requires": {"total": None}}},
        "params": {"term_1": {"prior": [0, 2]}},
    }
    emulator = train_emulator(info)
    assert_same_chi2(info | {"params": info["params"] | {"gain": 1.1}}, emulator, [[0.9]])
    additions = {"params": info["params"] | {"term_2": 0.1}, "prior": {"p": "lambda term_2: 0"}}
    with pytest.raises(LoggedError, match="not trained on term_2"):
        get_model(info | additions | {"theory": emulator})


def test_format_version_1_file_rejects_unknown_parameter():
    file = Path(__file__).parent / "release_0_2" / "edged.emulator.npz"
    info = {
        "theory": {"cobaya_dali.Emulator": {"file": str(file)}},
        "likelihood": {"unit": "lambda a, b, c: -(a * a + b * b + c * c) / 2"},
        "params": {"a": {"prior": [-6, 6]}, "b": {"prior": [-6, 6]}, "c": 1, "product": None},
    }
    with pytest.raises(LoggedError, match="whether its theory would take c"):
        get_model(info)


class PowerTheory(BoltzmannBase):
    """P(k) at the redshifts requested, as in CAMB, or on its own grid, as in CLASS."""

    own_grid: bool = False
    extra_args = None

    def calculate(self, state, want_derived=True, **params):
        key = ("Pk_grid", False, "delta_tot", "delta_tot")
        k = np.geomspace(1e-3, 1, 10)
        z = np.linspace(0, 4, 30) if self.own_grid else self.requested()[key]["z"]
        state[key] = k, z, params["amplitude"] * k / (1 + z[:, None]) ** 2


def build_power_likelihood(z):
    def logp(_self):
        _, redshifts, power = _self.provider.get_Pk_grid(nonlinear=False)
        index = np.abs(redshifts - z[-1]).argmin()
        return -((power[index, -1] * (1 + z[-1]) ** 2 - 1) ** 2) / 0.02

    request = {"z": z, "k_max": 1, "nonlinear": False}
    return {"likelihood": {"galaxies": {"external": logp, "requires": {"Pk_grid": request}}}}


@pytest.mark.parametrize("own_grid", [False, pytest.param(True, marks=SECOND_TIER)])
def test_power_grid_is_provided_only_at_redshifts_that_theory_would_return(own_grid):
    info = {
        "theory": {"power": {"external": PowerTheory, "own_grid": own_grid}},
        "params": {"amplitude": {"prior": [0.1, 2]}},
    }
    emulator = train_emulator(info | build_power_likelihood(np.linspace(0, 4, 41)))
    assert_same_chi2(info | build_power_likelihood([0.29 if own_grid else 0.3]), emulator, [[1.1]])
    missing_redshift = 4.5 if own_grid else 0.29
    with pytest.raises(LoggedError, match=f"not hold Pk_grid at z = {missing_redshift}"):
        get_model(info | build_power_likelihood([missing_redshift]) | {"theory": emulator})


def compute_undeclared_logp(_self, omegam):
    """Read H(z) at an undeclared redshift, in half of the posterior."""
    return 0 * _self.provider.get_Hubble(REDSHIFTS[0] + 0.01 * (omegam < 0.3))[0]


@pytest.mark.parametrize("consumer", [*SAMPLERS, "post", "get_model"])
@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (
            {"external": compute_undeclared_logp, "requires": {"Hubble": {"z": REDSHIFTS}}},
            "does not hold Hubble at z",
        ),
        (build_rate_likelihood(1e-6), "emulator is not accurate enough"),
    ],
)
def test_emulator_error_propagates_through_every_consumer(
    noisy_lcdm, consumer, likelihood, message
):
    info = noisy_lcdm | {"likelihood": noisy_lcdm["likelihood"] | {"new": likelihood}}
    if consumer == "post":
        cobaya.run(noisy_lcdm | {"sampler": SAMPLERS["mcmc"], "output": "mcmc/run"})
        info = {
            "output": "mcmc/run",
            "post": {"suffix": "x", "add": {"likelihood": {"new": likelihood}}},
        }
    elif consumer in SAMPLERS:
        info["sampler"] = SAMPLERS[consumer]
    with pytest.raises(LoggedError, match=message):
        if consumer == "get_model":
            get_model(info).loglike([71, 0.29])
        else:
            cobaya.run(info)


def test_more_precise_data_are_fitted_accurately_or_rejected(noisy_lcdm):
    true_point = np.array([72, 0.27])
    true_rates = compute_hubble_rates(*true_point)
    rejections = []
    gradients = [
        np.log(compute_hubble_rates(*true_point + step) / true_rates) / 1e-6
        for step in 1e-6 * np.eye(2)
    ]
    unit_sigma = np.sqrt(np.diag(np.linalg.inv(np.inner(gradients, gradients))))
    for precision in (0.1, 0.03, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6):
        info = noisy_lcdm | {
            "likelihood": {"rates": build_rate_likelihood(precision, true_point)},
            "sampler": MINIMIZE,
        }
        try:
            best = cobaya.run(info)[1].products()["minimum"]
        except LoggedError as error:
            rejections.append((precision, str(error)))
            continue
        shift = ([best["H0"], best["omegam"]] - true_point) / (precision * unit_sigma)
        np.testing.assert_allclose(shift, 0, atol=0.1)
    assert rejections
    for precision, message in rejections:
        assert precision < 0.03
        assert "not accurate enough" in message


def test_rejections_far_from_posterior_do_not_count_as_truncation(lcdm):
    model = get_model(lcdm)
    path = np.linspace([70, 0.3], [100, 0.7], 30)
    accepted_points = [point for point in path if np.isfinite(get_model(lcdm).loglike(point)[0])]
    model.loglike(accepted_points[-1])
    assert all(model.loglike([100 - step, 0.7])[0] == -np.inf for step in np.arange(30) / 100)


def test_million_sigma_step_does_not_count_as_truncation(lcdm):
    model = get_model(lcdm | {"params": lcdm["params"] | {"H0": {"prior": [40, 1e7], "ref": 70}}})
    assert np.isfinite(model.loglike([70, 0.3])[0])
    assert all(model.loglike([5e6 + step, 0.3])[0] == -np.inf for step in range(30))


def test_piecewise_constant_likelihood_passes_accuracy_check(lcdm):
    def compute_logp(_self):
        return -((np.round(_self.provider.get_Hubble(REDSHIFTS[0])[0], 1) - 73) ** 2) / 8

    additions = {"table": {"external": compute_logp, "requires": {"Hubble": {"z": REDSHIFTS}}}}
    info = LCDM | {"likelihood": LCDM["likelihood"] | additions}
    points = np.column_stack([np.linspace(68, 72, 40), np.linspace(0.33, 0.27, 40)])
    assert_same_chi2(info, lcdm["theory"], points, tolerance=0.2)


class CalibratedLikelihood(Likelihood):
    """Has a nuisance parameter and a derived one, and rejects part of the theory's range."""

    params = {
        "gain": {"prior": {"dist": "norm", "loc": 1, "scale": 0.02}},
        "rate_chi2": {"derived": True},
    }

    def get_requirements(self):
        return {"Hubble": {"z": REDSHIFTS}}

    def logp(self, _derived, gain):
        ratios = gain * self.provider.get_Hubble(REDSHIFTS) / compute_hubble_rates(70, 0.3)
        chi2 = (((ratios - 1) / 0.05) ** 2).sum()
        _derived["rate_chi2"] = chi2
        return -chi2 / 2 if self.provider.get_param("omegam") < 0.34 else -np.inf


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("cheap", [False, True])
def test_file_excludes_outputs_of_emulated_likelihood(cheap):
    info = LCDM | {
        "likelihood": {"calibrated": CalibratedLikelihood},
        "params": LCDM["params"] | {"rdrag": None},
    }
    emulator = train_emulator(info, emulate={"calibrated": True}, cheap=cheap)
    stored = read_emulator_file("chains/run.emulator.npz")
    schema = RecordSchema(stored.structure)
    assert stored.parameters == ["H0", "omegam"]
    assert list(schema.columns) == ["Hubble", "Hubble z", "parameter rdrag"]
    assert stored.validated_emulator.emulator.coefficients.shape[1] == schema.vector_size
    assert not any(word in str(stored.description) for word in ("gain", "rate_chi2", "Calibrated"))
    assert_same_chi2(info, emulator, [[70, 0.31, 1.01], [72, 0.28, 0.9]])
    assert_same_chi2(LCDM, emulator, [[70, 0.31], [67.5, 0.345]])


@pytest.mark.full
@pytest.mark.simulated_clock
def test_product_read_only_by_emulated_likelihood_is_not_offered():
    info = build_measured_info()
    emulator = train_emulator(info, emulate={"plain": True})
    with pytest.raises(LoggedError, match="Requirement curve"):
        get_model(info | {"theory": emulator})
    derived = {"external": "lambda _self: 0", "requires": ["half_life"]}
    model = get_model(info | {"theory": emulator, "likelihood": {"derived": derived}})
    assert model.loglike([1.05, 0.75])[1] == pytest.approx([np.log(2) / 0.75], rel=1e-3)


class ExpansionHistory:
    def __init__(self, rates):
        self.rates = rates


class WrapperTheory(Theory):
    """Provides H(z) as an object, as pyccl's wrapper does, and also a standard product."""

    params = {"tilt": None}

    def get_requirements(self):
        return {"Hubble": {"z": REDSHIFTS}}

    def calculate(self, state, want_derived=True, tilt=0.0):
        state["history"] = ExpansionHistory(
            self.provider.get_Hubble(REDSHIFTS) * (1 + tilt * REDSHIFTS)
        )
        state["derived"] = {"last_rate": state["history"].rates[-1]}

    def get_can_provide_params(self):
        return ["last_rate"]

    def get_history(self):
        return self.current_state["history"]

    def get_fsigma8(self):
        return 0.4


def compute_history_logp(_self):
    ratios = _self.provider.get_history().rates / compute_hubble_rates(70, 0.3)
    return -(((ratios - 1) / 0.05) ** 2).sum() / 2


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("is_emulated", [False, True])
def test_theory_that_returns_object_runs_on_emulator(is_emulated):
    tilt = {"prior": {"dist": "norm", "loc": 0, "scale": 0.02}}
    info = {
        "theory": LCDM["theory"] | {"wrapper": WrapperTheory},
        "likelihood": {
            "consumer": {"external": compute_history_logp, "requires": {"history": None}}
        },
        "params": LCDM["params"] | {"tilt": tilt, "last_rate": None},
    }
    theory = {"wrapper": WrapperTheory} | train_emulator(
        info, emulate={"wrapper": is_emulated, "consumer": is_emulated}
    )
    info["likelihood"]["consumer"]["requires"]["fsigma8"] = None
    assert_same_chi2(info, theory, [[70, 0.31, 0.01], [71, 0.28, -0.03], [71, 0.28, 0.02]])


class WaveTheory(Theory):
    params = {"phase": None}

    def calculate(self, state, want_derived=True, phase=0.0):
        state["wave"] = np.sin(REDSHIFTS + phase)

    def get_wave(self):
        return self.current_state["wave"]


@pytest.mark.parametrize("true_phase", [0.01, pytest.param(-0.01, marks=SECOND_TIER)])
def test_periodic_parameter_is_emulated_across_period_boundary(true_phase):
    def logp(_self):
        return (
            -(((_self.provider.get_wave() - np.sin(REDSHIFTS + true_phase)) / 0.3) ** 2).sum() / 2
        )

    info = {
        "theory": {"wave": WaveTheory},
        "likelihood": {"waves": {"external": logp, "requires": {"wave": None}}},
        "params": {"phase": {"prior": [0, 2 * np.pi], "periodic": True, "proposal": 0.07}},
    }
    emulator = train_emulator(info)
    assert_same_chi2(info, emulator, [[0.15], [2 * np.pi - 0.15]])
    mcmc = {"mcmc": {"max_samples": 1000, "seed": 1, "learn_proposal": False}}
    chain = cobaya.run(info | {"theory": emulator, "sampler": mcmc})[1].samples()
    assert np.average(chain["phase"] > np.pi, weights=chain["weight"]) == pytest.approx(
        0.5, abs=0.15
    )
