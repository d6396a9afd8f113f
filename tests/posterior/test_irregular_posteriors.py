"""Whole forecasts with feasibility boundaries, several modes, periods, offsets and noise."""

import cobaya
import getdist
import numpy as np
import pytest
from cobaya.theory import Theory
from simulated_clock import advance_clock
from support import FORECAST_SAMPLER, GAUSSIAN_DATA, SECOND_TIER, assert_moments, get_moments

from cobaya_dali import forecast
from tests.reference.quadrature import integrate_moments
from tests.reference.toy_models import DECAY_TIMES, compute_decay

PRIOR_BOUNDS = [(0, 3), (0, 4)]


def mark_second_tier(*values):
    """Return a parameter set that runs in the second tier, on the simulated clock."""
    return pytest.param(*values, marks=SECOND_TIER)


# The cheap models here are sampled directly by default, and through surrogate models otherwise.
DIRECT_AND_EMULATED = pytest.mark.parametrize("cheap", [mark_second_tier(None), False])


def compute_curve_chi2(curve, error=0.2):
    return (((curve - compute_decay(1, 0.8)) / error) ** 2).sum(axis=-1)


def integrate_decay_moments(is_excluded=lambda a, b: False):
    """Return the reference moments of the decay posterior, without the excluded region."""

    def compute_chi2(a, b):
        chi2 = compute_curve_chi2(compute_decay(a[..., None], b[..., None]))
        return np.where(is_excluded(a, b), np.inf, chi2)

    return integrate_moments(compute_chi2, PRIOR_BOUNDS, 900)


def build_theory_info(compute_product, compute_loglike, compute_derived=None, **extra_params):
    """Return an input with a theory in a and b, and a likelihood that reads its product."""

    class ProductTheory(Theory):
        params = {"a": None, "b": None} | ({"z": {"derived": True}} if compute_derived else {})

        def calculate(self, state, want_derived=True, a=0, b=0):
            state["product"] = compute_product(a, b)
            state["derived"] = {"z": compute_derived(a, b) if compute_derived else None}
            return state["product"] is not None

        def get_product(self):
            return self.current_state["product"]

    params = {"a": {"prior": [0, 3], "ref": 0.9}, "b": {"prior": [0, 4], "ref": 0.5}}
    return {
        "theory": {"code": ProductTheory},
        "likelihood": {"data": {"external": compute_loglike, "requires": {"product": None}}},
        "params": params | extra_params,
    }


def compute_decay_loglike(_self):
    return -compute_curve_chi2(_self.provider.get_product()) / 2


def is_infeasible(a, b):
    return b + 0.5 * (a - 1) ** 2 > 0.95


def compute_infeasible_fraction(result):
    chain = result.getdist()["exact"]
    return np.average(is_infeasible(chain["a"], chain["b"]), weights=chain.weights)


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(
    "rejection",
    ["theory", "nan", -np.inf, -1e30, -1e10],
)
def test_every_kind_of_rejection_truncates_posterior(rejection):
    """`rejection` is a failure of the theory, a NaN in its product, or a value of ln L."""
    is_theory_rejection = isinstance(rejection, str)

    def compute_product(a, b):
        if is_infeasible(a, b) and is_theory_rejection:
            return None if rejection == "theory" else np.append(np.nan * DECAY_TIMES, [a, b])
        return np.append(compute_decay(a, b), [a, b])

    def compute_loglike(_self):
        *curve, a, b = _self.provider.get_product()
        if is_infeasible(a, b) and not is_theory_rejection:
            return rejection
        return -compute_curve_chi2(np.array(curve)) / 2

    result = forecast(build_theory_info(compute_product, compute_loglike), cheap=False)
    assert_moments(result, "exact", integrate_decay_moments(is_infeasible), 0.05, 0.04)
    assert compute_infeasible_fraction(result) < 0.01
    assert result.verdict.fisher != "valid"


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("penalty", [-1e30, -1e5])
def test_penalty_of_emulated_likelihood_truncates_posterior(penalty):
    def compute_loglike(a, b):
        return penalty if is_infeasible(a, b) else -compute_curve_chi2(compute_decay(a, b)) / 2

    params = build_theory_info(compute_decay, compute_decay_loglike)["params"]
    result = forecast({"likelihood": {"data": compute_loglike}, "params": params}, cheap=False)
    assert_moments(result, "exact", integrate_decay_moments(is_infeasible), 0.05, 0.04)
    assert compute_infeasible_fraction(result) < 0.01


@DIRECT_AND_EMULATED
def test_best_fit_on_feasibility_boundary_gives_correct_posterior(cheap):
    info = build_theory_info(compute_decay, compute_decay_loglike)
    info["likelihood"]["cut"] = lambda b: 0 if b < 0.6 else -np.inf
    expected = integrate_decay_moments(lambda a, b: b >= 0.6)
    assert_moments(forecast(info, cheap=cheap), "exact", expected, 0.05, 0.04)


@pytest.mark.full
@pytest.mark.simulated_clock
@DIRECT_AND_EMULATED
def test_fiducial_on_feasibility_boundary_gives_correct_fisher_matrix(cheap):
    def predict_in_wedge(a, b):
        return np.where(abs(a) <= b, [a, 2 * b], np.nan)

    def compute_chi2(a, b):
        return np.where(abs(a) <= b, a * a + 4 * b * b, np.inf)

    priors = dict.fromkeys("ab", (-9, 9))
    result = forecast(predict_in_wedge, {"a": 0, "b": 0}, errors=1, priors=priors, cheap=cheap)
    expected = integrate_moments(compute_chi2, [(-3, 3.01), (0, 3)], 900)
    assert_moments(result, "exact", expected, 0.05, 0.04)
    np.testing.assert_allclose(result.tensors.F, [[1, 0], [0, 4]], atol=1e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_nan_in_unused_output_does_not_truncate_posterior():
    def compute_product(a, b):
        return {"curve": compute_decay(a, b), "unused": np.log(0.9 - b)}

    def compute_loglike(_self):
        return -compute_curve_chi2(_self.provider.get_product()["curve"]) / 2

    info = build_theory_info(compute_product, compute_loglike, lambda a, b: np.log(1 - b))
    result = forecast(info, cheap=False)
    assert_moments(result, "exact", integrate_decay_moments(), 0.04, 0.03)
    assert any("derived z is undefined" in reason for reason in result.verdict.reasons)


@pytest.mark.full
@pytest.mark.simulated_clock
@DIRECT_AND_EMULATED
def test_mode_search_finds_both_signs_of_nuisance_parameter(cheap):
    def compute_loglike(_self, root):
        curve_chi2 = compute_curve_chi2(_self.provider.get_product(), 0.05)
        return -(curve_chi2 + ((root**2 - 4) / 0.1) ** 2) / 2

    info = build_theory_info(compute_decay, compute_loglike, root={"prior": [-3, 5], "ref": 1.8})
    marginal = forecast(info, cheap=cheap).marginals["exact"]["root"]
    assert (marginal.mean, marginal.std) == pytest.approx((0, 2), abs=0.06)


@pytest.mark.parametrize("bound", [mark_second_tier(2), 80])
def test_emulator_adds_no_spurious_mode_on_plateau(bound):
    def predict_saturating(x):
        return 8 * (1 - np.exp(-((x / 0.1) ** 2))) + x * x

    priors = {"x": [-bound, bound]}
    result = forecast(predict_saturating, {"x": 0}, errors=1, priors=priors, cheap=False)
    expected = integrate_moments(lambda x: predict_saturating(x) ** 2, [(-2, 2)], 40_000)
    assert_moments(result, "exact", expected, 0.05, 0.04)


def test_posterior_much_narrower_than_fisher_matches_quadrature():
    def predict_cubic(x):
        return x + 1e6 * x**3

    priors = {"x": [-5, 5]}
    result = forecast(predict_cubic, {"x": 0}, errors=1, priors=priors, cheap=False, max_calls=150)
    expected = integrate_moments(lambda x: predict_cubic(x) ** 2, [(-0.1, 0.1)], 9000)
    assert_moments(result, "exact", expected, 0.05, 0.04)


@pytest.mark.parametrize("slow_call_count", [mark_second_tier(0), 2, mark_second_tier(np.inf)])
def test_bimodal_posterior_is_independent_of_call_duration(slow_call_count):
    evaluated_phases = []

    def predict_wave(phase, level):
        if len(evaluated_phases) < slow_call_count:
            advance_clock(0.002)
        evaluated_phases.append(phase)
        return [np.sin(2 * phase), np.cos(2 * phase), level]

    priors = {"phase": [-1, 4], "level": [-1, 1]}
    result = forecast(predict_wave, {"phase": 0, "level": 0}, errors=0.02, priors=priors)
    assert_moments(result, "exact", ([np.pi / 2, 0], [np.pi / 2, 0.02]), 0.05, 0.04)


@pytest.mark.parametrize("cheap", [None, False])
def test_periodic_posterior_wraps_around_prior_bounds(cheap):
    def predict_signal(angle):
        assert 0 <= angle <= 360
        return [np.cos(np.radians(angle)), np.sin(np.radians(angle))]

    options = {"function": predict_signal, "errors": 0.1, "data": predict_signal(358)}
    info = {
        "likelihood": {GAUSSIAN_DATA: options},
        "params": {"angle": {"prior": [0, 360], "ref": 350, "periodic": True}},
        "sampler": {FORECAST_SAMPLER: {"cheap": cheap, "plots": False}},
        "output": "chains/run",
    }
    result = cobaya.run(info)[1].products()["result"]
    expected_std = np.degrees(0.1)
    marginal = result.marginals["exact"]["angle"]
    assert (marginal.mean, marginal.std) == pytest.approx((358, expected_std), abs=0.15)
    assert marginal.limit == "two-sided"
    assert result.verdict.fisher == "valid"
    assert np.loadtxt("chains/run.covmat") == pytest.approx(expected_std**2, rel=0.05)
    chain = getdist.loadMCSamples("chains/run", no_cache=True)
    assert 0 <= chain["angle"].min() < 1
    assert 359 < chain["angle"].max() <= 360


@pytest.mark.full
@pytest.mark.simulated_clock
@DIRECT_AND_EMULATED
@pytest.mark.parametrize("offset", [3e9, -2459000.5])
def test_forecast_is_invariant_under_large_parameter_offset(offset, cheap):
    def predict_shifted(a, b):
        return compute_decay(a, b - offset)

    fiducial = {"a": 1, "b": offset + 0.8}
    priors = {"a": PRIOR_BOUNDS[0], "b": [offset, offset + 4]}
    result = forecast(predict_shifted, fiducial, errors=0.2, priors=priors, cheap=cheap)
    mean, std = integrate_decay_moments()
    assert_moments(result, "exact", (mean + np.array([0, offset]), std), 0.04, 0.03)
    unshifted = forecast(compute_decay, {"a": 1, "b": 0.8}, errors=0.2, check=False)
    np.testing.assert_allclose(result.tensors.F, unshifted.tensors.F, rtol=0.01)


@pytest.fixture(scope="module")
def smooth_fisher_moments():
    result = forecast(compute_decay, {"a": 1, "b": 0.8}, errors=0.03, check=False)
    return get_moments(result, "fisher")


@pytest.mark.parametrize(
    "settings", [{"check": False}, {"check": False, "cheap": False}, {"cheap": False}]
)
@pytest.mark.parametrize("proposal", [1e-5, mark_second_tier(2e-3), mark_second_tier(0.05)])
def test_fisher_matrix_ignores_quantization_noise(proposal, settings, smooth_fisher_moments):
    def compute_quantized_loglike(_self):
        quantized_curve = (np.floor(_self.provider.get_product() / 1e-3) + 0.5) * 1e-3
        return -compute_curve_chi2(quantized_curve, 0.03) / 2

    info = build_theory_info(compute_decay, compute_quantized_loglike)
    for parameter_info in info["params"].values():
        parameter_info["proposal"] = proposal
    assert_moments(forecast(info, **settings), "fisher", smooth_fisher_moments, 0.1, 0.05)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_thin_curved_contour_is_invalid_despite_correct_marginals():
    def predict_curved(x, y):
        return [x, 300 * (y - x - 0.06 * x * x)]

    priors = dict.fromkeys("xy", (-8, 8))
    result = forecast(predict_curved, {"x": 0, "y": 0}, errors=1, priors=priors)
    assert_moments(result, "exact", get_moments(result, "fisher"), 0.1, 0.03)
    assert result.verdict.fisher == "invalid"
    assert "times the area" in result.verdict.reason


def test_slice_test_is_reported_as_skipped_without_residuals():
    info = build_theory_info(compute_decay, compute_decay_loglike)
    reasons = forecast(info, check=False).verdict.reasons
    assert any("slice test was not made" in reason for reason in reasons)
    assert not any("passes" in reason for reason in reasons)
