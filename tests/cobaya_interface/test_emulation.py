"""Unmodified likelihoods run on an emulated theory, with one store of evaluations."""

import pickle

import numpy as np
import pytest
from cobaya.likelihood import Likelihood
from cobaya.theory import Theory
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GAUSSIAN_DATA,
    SECOND_TIER,
    assert_moments,
    build_measured_info,
    build_slow_info,
    read_logged_calls,
)

from cobaya_dali import ForecastError, forecast, sweep
from cobaya_dali.io.cache.flat_record import FlatRecord, RecordSchema
from tests.reference.quadrature import integrate_moments
from tests.reference.random_models import wrap_with_named_arguments
from tests.reference.toy_models import (
    DECAY_TIMES,
    MEASURED_DECAY,
    CurveProbe,
    compute_decay,
    compute_measured_moments,
)

GAIN_ENTRY = {"prior": {"dist": "norm", "loc": 1, "scale": 0.02}}


def compute_constraint_chi2(a, b):
    """Return the chi-square of the additional constraint b = 0.78 +- 0.05."""
    return ((b - 0.78) / 0.05) ** 2


def test_scalar_likelihood_gives_posterior_and_hessian_as_fisher_matrix():
    result = forecast(build_measured_info())
    assert_moments(result, "exact", compute_measured_moments(), 0.03, 0.02)
    calls = read_logged_calls()
    assert len(set(calls)) == len(calls) == result.theory_calls < 60

    a, b = result.tensors.fiducial
    exponential = np.exp(-b * DECAY_TIMES)
    residual = compute_decay(a, b) - MEASURED_DECAY
    jacobian = np.array([exponential, -a * DECAY_TIMES * exponential])
    second_derivatives = exponential * np.array(
        [[0 * DECAY_TIMES, -DECAY_TIMES], [-DECAY_TIMES, a * DECAY_TIMES**2]]
    )
    expected = (jacobian @ jacobian.T + second_derivatives @ residual) / 0.05**2
    np.testing.assert_allclose(result.tensors.F, expected, rtol=2e-3)

    chain = result.outcome.reference_posterior.chain
    expected_half_life = np.log(2) / chain.samples.points[:, 1]
    np.testing.assert_allclose(chain.derived["half_life"], expected_half_life, rtol=2e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    ("change", "is_measured"),
    [
        ("likelihood", True),
        ("nuisance", False),
        ("likelihood", False),
        ("nuisance", True),
        ("prior", True),
        ("prior", False),
    ],
)
def test_change_outside_the_theory_reuses_cached_calls(change, is_measured):
    info = build_measured_info() if is_measured else build_slow_info(exact=True)
    forecast(info, cache="cache")
    initial_call_count = len(read_logged_calls())
    if change == "likelihood":
        info["likelihood"]["constraint"] = "lambda b: -((b - 0.78) / 0.05) ** 2 / 2"
    elif change == "prior":
        info["params"]["b"]["prior"] = {"dist": "norm", "loc": 0.78, "scale": 0.05}
    else:
        info["params"]["gain"] = GAIN_ENTRY
        if not is_measured:
            info["likelihood"]["tests.reference.toy_models.CurveProbe"]["fiducial"]["gain"] = 1
    result = forecast(info, cache="cache")
    # Five calls verify the cache: its first point, and both sides of each slow parameter.
    assert len(read_logged_calls()) - initial_call_count - 5 <= result.theory_calls <= 12
    if is_measured and change != "nuisance":
        expected = compute_measured_moments(compute_constraint_chi2)
        assert_moments(result, "exact", expected, 0.03, 0.02)
    rerun = forecast(info, cache="cache")
    assert rerun.theory_calls == 0
    assert np.array_equal(rerun.tensors.gram, result.tensors.gram)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_sweep_on_measured_data_shares_theory_calls():
    info = build_measured_info()
    single_call_count = forecast(info).theory_calls
    info["likelihood"]["constraint"] = {
        "class": GAUSSIAN_DATA,
        "function": "lambda b: b",
        "errors": 1,
        "data": [0.78],
    }
    sweep_result = sweep(info, {"constraint": {"errors": [1, 0.3, 0.1, 0.05, 0.03]}})
    # Each further posterior requires separate validation draws.
    assert sweep_result.theory_calls <= single_call_count + 4 * 8
    expected = compute_measured_moments(lambda a, b: ((b - 0.78) / 0.03) ** 2)[1][1]
    assert sweep_result.records()[-1]["fisher_sigma_b"] == pytest.approx(expected, rel=0.02)


class HighDimensionalTheory(Theory):
    """A nearly linear theory of 20 parameters."""

    params = {f"s{i}": None for i in range(20)}

    def calculate(self, state, want_derived=True, **params):
        x = np.array([params[name] for name in self.params])
        state["shape"] = x + 0.01 * x * x

    def get_shape(self):
        return self.current_state["shape"]


@pytest.mark.full
def test_posterior_with_20_slow_and_150_fast_parameters():
    fast_names = [f"f{index}" for index in range(150)]
    mixing = np.random.default_rng(0).normal(size=(20, 150)) / 12

    class MixingProbe(CurveProbe):
        params = dict.fromkeys(fast_names)

        def get_requirements(self):
            return {"shape": None}

        def observables(self, **params):
            return self.provider.get_shape() + mixing @ [params[name] for name in fast_names]

    fiducial = dict.fromkeys([*HighDimensionalTheory.params, *fast_names], 0)
    slow_params = {name: {"prior": [-15, 15]} for name in HighDimensionalTheory.params}
    fast_params = {name: {"prior": {"dist": "norm", "loc": 0, "scale": 1}} for name in fast_names}
    info = {
        "theory": {"wide": {"external": HighDimensionalTheory}},
        "likelihood": {"joint": {"external": MixingProbe, "error": 1, "fiducial": fiducial}},
        "params": slow_params | fast_params,
    }
    result = forecast(info, exact=True, cheap=False, tolerance=0.1)
    expected_std = dict(zip(HighDimensionalTheory.params, np.sqrt(1 + (mixing**2).sum(axis=1))))
    expected_std |= dict.fromkeys(fast_names, 1)
    assert result.tensors.order == 1
    for name, marginal in result.marginals["exact"].items():
        assert result.marginals["fisher"][name].std == pytest.approx(expected_std[name], rel=1e-4)
        assert marginal.std == pytest.approx(expected_std[name], rel=0.1)
    # In 20 dimensions, a call at the trust region's boundary covers no other draw, so each new
    # sample requires more calls.
    assert result.theory_calls < 230


class NonNumericTheory(Theory):
    """A theory whose products are a function, or depend on an argument."""

    params = {"a": None, "b": None}

    def calculate(self, state, want_derived=True, a=0, b=0):
        state["table"] = compute_decay(a, b)

    def get_function(self):
        return lambda: self.current_state["table"]

    def get_shifted(self, shift):
        return self.current_state["table"] + shift


@pytest.mark.parametrize(
    ("requirement", "predict"),
    [
        ("function", lambda provider, offset: provider.get_function()() + offset),
        pytest.param(
            "shifted", lambda provider, offset: provider.get_shifted(offset), marks=SECOND_TIER
        ),
        pytest.param(
            "shifted",
            lambda provider, offset: (
                provider.model.theory["objects"].current_state["table"] + offset
            ),
            marks=SECOND_TIER,
        ),
    ],
)
def test_likelihood_that_reads_non_numeric_products_is_emulated_directly(requirement, predict):
    def compute_loglike(offset, _self):
        return -(((predict(_self.provider, offset) - MEASURED_DECAY) / 0.05) ** 2).sum() / 2

    info = build_measured_info()
    del info["params"]["half_life"]
    info["theory"] = {"objects": {"external": NonNumericTheory}}
    info["likelihood"] = {"custom": {"external": compute_loglike, "requires": {requirement: None}}}
    info["params"]["offset"] = {"prior": {"dist": "norm", "loc": 0, "scale": 0.02}}

    def compute_chi2(a, b, offset):
        residual = compute_decay(a[..., None], b[..., None]) + offset[..., None] - MEASURED_DECAY
        return ((residual / 0.05) ** 2).sum(-1) + (offset / 0.02) ** 2

    expected = integrate_moments(compute_chi2, [(0.7, 1.4), (0.3, 1.2), (-0.1, 0.1)], 60)
    assert_moments(forecast(info), "exact", expected, 0.04, 0.03)


def test_slow_likelihood_is_detected_by_timing():
    calls = []

    class SlowLikelihood(Likelihood):
        seconds_per_call = 0.015

        def get_requirements(self):
            return {"curve": None}

        def logp(self, **params):
            calls.append(params)
            return -(((self.provider.get_curve() - MEASURED_DECAY) / 0.05) ** 2).sum() / 2

    info = build_measured_info(cheap=None) | {
        "likelihood": {"costly": {"external": SlowLikelihood}}
    }
    result = forecast(info)
    assert len(calls) == result.theory_calls
    assert_moments(result, "exact", compute_measured_moments(), 0.04, 0.03)


@pytest.mark.parametrize(
    "budget", [4, 7, 16, 31, *(pytest.param(budget, marks=SECOND_TIER) for budget in (11, 23))]
)
@pytest.mark.parametrize("build_info", [build_measured_info, build_slow_info])
def test_max_calls_limits_every_stage(build_info, budget):
    try:
        result = forecast(build_info(exact=True, max_calls=budget), cache="cache")
        message = result.verdict.reasons[-1]
    except ForecastError as error:
        message = str(error)
    assert len(read_logged_calls()) <= budget
    assert "max_calls" in message or budget > 16


def test_lambdas_with_identical_bytecode_are_distinguished():
    functions = {"one": lambda a, b: [a - 2 * b, a], "two": lambda b, a: [b - 2 * a, b]}
    info = {
        "likelihood": {
            f"survey {name}": {
                "class": GAUSSIAN_DATA,
                "function": function,
                "errors": 1,
                "fiducial": {"a": 0, "b": 0},
            }
            for name, function in functions.items()
        },
        "params": {name: {"prior": [-9, 9]} for name in "ab"},
    }
    np.testing.assert_allclose(forecast(info, check=False).tensors.F, [[6, -4], [-4, 6]], atol=1e-6)


def test_probes_that_differ_in_one_option_have_separate_cache_entries():
    class SingleTimeProbe(CurveProbe):
        time_index: int = 0

        def observables(self):
            return self.provider.get_curve()[self.time_index]

    indices = [0, 11]
    fiducial = {"a": 1, "b": 0.8}
    info = build_slow_info(check=False)
    info["likelihood"] = {
        f"at {index}": {"external": SingleTimeProbe, "time_index": index, "fiducial": fiducial}
        for index in indices
    }
    curve = compute_decay(1, 0.8)
    jacobian = np.array([curve, -DECAY_TIMES * curve])[:, indices] / 0.05
    result = forecast(info, cache="cache")
    np.testing.assert_allclose(result.tensors.F, jacobian @ jacobian.T, rtol=1e-6)


def test_result_is_pickled_without_its_model():
    result = forecast(
        wrap_with_named_arguments(lambda x: compute_decay(*x), "ab"),
        {"a": 1, "b": 0.8},
        errors=0.05,
    )
    restored = pickle.loads(pickle.dumps(result))
    assert restored.summary() == result.summary()
    assert len(result.plot_steps().axes[0].lines) == 2
    with pytest.raises(ForecastError, match="needs the model"):
        restored.plot_steps()


LEAVES = st.floats(-9, 9) | st.integers(-9, 9) | st.complex_numbers(max_magnitude=9) | st.none()
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
)


@given(TREES, TREES)
def test_flat_record_round_trips_nested_values(first, second):
    record = FlatRecord.from_entries({"first": first, "second": second})
    schema = RecordSchema(record.structure)
    assert schema.extract_entry("first", record.vector) == first
    assert schema.extract_entry("second", record.vector) == second


def test_power_spectrum_is_interpolated_onto_reference_grid():
    def build_record(k, z):
        power = k / (1 + (k / 0.02) ** 2) ** 1.5 / (1 + z[:, None]) ** 2
        return FlatRecord.from_entries({"get_Pk_grid": (k, z, np.log(power))})

    reference = build_record(np.geomspace(1e-4, 5, 190), np.linspace(0, 2, 30))
    other = build_record(np.geomspace(1.1e-4, 4.9, 192), np.linspace(2, 0, 33))
    conformed = RecordSchema(reference.structure).conform_record(other, reference.vector)
    np.testing.assert_allclose(conformed, reference.vector, atol=1e-4)


class LinearTheory(Theory):
    """A theory with a linear product and a strongly nonlinear derived parameter."""

    params = {"a": None, "b": None, "nonlinear": {"derived": True}}

    def calculate(self, state, want_derived=True, a=0, b=0):
        state["curve"] = np.array([a, b])
        state["derived"] = {"nonlinear": np.sin(1.5 * a) + b}

    def get_curve(self):
        return self.current_state["curve"]


def test_derived_parameter_unused_by_likelihoods_is_emulated():
    info = {
        "theory": {"line": LinearTheory},
        "likelihood": {
            "tests.reference.toy_models.CurveProbe": {"error": 1, "fiducial": {"a": 0, "b": 0}}
        },
        "params": {name: {"prior": [-9, 9]} for name in "ab"},
    }
    marginal = forecast(info, cheap=False).marginals["exact"]["nonlinear"]
    assert marginal.std == pytest.approx(np.sqrt(1 + (1 - np.exp(-4.5)) / 2), rel=0.03)
