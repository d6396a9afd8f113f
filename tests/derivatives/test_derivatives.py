"""Stencils, step selection and tensors, against closed forms and DerivKit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import truncnorm
from support import GAUSSIAN_DATA, SECOND_TIER, assert_moments, get_moments

from cobaya_dali import DegeneracyError, ForecastError, Tensors, forecast
from cobaya_dali.derivatives.stencil import Stencil
from tests.reference.random_models import build_random_model, wrap_with_named_arguments
from tests.reference.toy_models import DECAY_TIMES, compute_decay

FIDUCIAL = {"a": 1.0, "b": 0.8}


@pytest.fixture(scope="module")
def noiseless_result():
    return forecast(compute_decay, FIDUCIAL, errors=0.05)


def compute_decay_derivatives(a, b):
    """Return the first, (2, m), and second, (2, 2, m), derivatives of `compute_decay`."""
    exponential = np.exp(-b * DECAY_TIMES)
    mixed_derivative = -DECAY_TIMES * exponential
    first_derivatives = np.array([exponential, a * mixed_derivative])
    second_derivatives = np.array(
        [[0 * exponential, mixed_derivative], [mixed_derivative, a * DECAY_TIMES**2 * exponential]]
    )
    return first_derivatives, second_derivatives


def build_constrained_info(constraint, **likelihood_options):
    """Return the input for unit-variance measurements of a and b, with a joint prior."""
    likelihood = {"function": lambda a, b: [a, b], "errors": 1, **likelihood_options}
    return {
        "likelihood": {GAUSSIAN_DATA: likelihood},
        "prior": {"constraint": constraint},
        "params": {name: {"prior": [-9, 9]} for name in "ab"},
    }


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([2, 3]))
def test_stencil_is_exact_for_polynomials(seed, size, order):
    rng = np.random.default_rng(seed)
    steps = rng.choice([-1, 1], size) * rng.uniform(0.1, 1, size)
    stencil = Stencil(rng.normal(size=size), steps, rng.random(size) < 0.5, order)
    derivatives = rng.normal(size=(len(stencil.basis), 3))
    values = 7 + stencil.basis(stencil.points - stencil.center) @ derivatives
    np.testing.assert_allclose(stencil.compute_derivatives(values), derivatives, atol=1e-9)


def test_tensors_match_analytic_definitions(noiseless_result):
    tensors = noiseless_result.tensors
    first, second = (derivatives / 0.05 for derivatives in compute_decay_derivatives(**FIDUCIAL))
    np.testing.assert_allclose(tensors.F, first @ first.T, rtol=1e-7)
    np.testing.assert_allclose(tensors.G, second @ first.T, rtol=1e-4, atol=1e-2)
    expected_quartic = np.einsum("abi,cdi->abcd", second, second)
    np.testing.assert_allclose(tensors.H, expected_quartic, rtol=1e-4, atol=1e-2)
    assert not tensors.gradient.any()


@pytest.mark.parametrize(("order", "cubic"), [("doublet", 0), ("triplet", 0.3)])
def test_dali_is_exact_for_polynomial_of_same_order(order, cubic):
    def predict(a, b):
        return np.array([a + b * b, b - a * b, a * a + cubic * a * b * b, b + cubic * a**3])

    tensors = forecast(predict, {"a": 0.3, "b": 0.5}, errors=0.2, order=order).tensors
    points = np.random.default_rng(1).normal(size=(20, 2))
    residuals = (predict(*points.T).T - predict(0.3, 0.5)) / 0.2
    np.testing.assert_allclose(tensors.chi2(points), (residuals**2).sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize(("order", "degree"), [("doublet", 2), ("triplet", 3)])
def test_likelihood_matches_derivkit(order, degree):
    from derivkit import ForecastKit

    center = np.array([1.0, 0.8])
    kit = ForecastKit(lambda x: compute_decay(*x), center, np.eye(len(DECAY_TIMES)) * 0.1**2)
    derivkit_tensors = kit.dali(forecast_order=degree)
    tensors = forecast(compute_decay, FIDUCIAL, errors=0.1, order=order).tensors
    points = center + np.random.default_rng(0).normal(size=(10, 2)) * 0.2
    expected = [
        -2 * kit.logposterior_dali(theta=point, dali=derivkit_tensors, forecast_order=degree)
        for point in points
    ]
    np.testing.assert_allclose(tensors.chi2(points), expected, rtol=1e-3)
    imported = Tensors.from_arrays(["a", "b"], [1, 0.8], *derivkit_tensors[1], *derivkit_tensors[2])
    doublet = tensors.truncated("doublet")
    np.testing.assert_allclose(imported.chi2(points), doublet.chi2(points), rtol=1e-3)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_results_are_invariant_under_parameter_rescaling():
    original = forecast(compute_decay, FIDUCIAL, errors=0.2, priors={"a": [0, 3], "b": [0, 4]})
    rescaled = forecast(
        lambda a, b: compute_decay(a, b * 1e12),
        {"a": 1, "b": 0.8e-12},
        errors=0.2,
        priors={"a": [0, 3], "b": [0, 4e-12]},
    )
    for kind, tolerance in [("fisher", 1e-7), ("dali", 1e-3)]:
        moments = get_moments(rescaled, kind) * [1, 1e12]
        np.testing.assert_allclose(moments, get_moments(original, kind), rtol=tolerance)
    expected_onset = original.summary()["concave_from"]
    assert rescaled.summary()["concave_from"] == pytest.approx(expected_onset, rel=1e-3)
    assert rescaled.verdict.fisher == original.verdict.fisher


@pytest.mark.parametrize("bounds", [[0, 1], [-1, 0]])
def test_fiducial_on_bound_is_evaluated_from_inside(bounds):
    evaluated_values = []

    def predict_with_discontinuity(m):
        evaluated_values.append(m)
        return np.array([m + m * m, 2 * m]) + 5 * (m == 0)

    result = forecast(predict_with_discontinuity, {"m": 0}, errors=0.01, priors={"m": bounds})
    assert bounds[0] < min(evaluated_values)
    assert max(evaluated_values) < bounds[1]
    assert result.tensors.F.item() == pytest.approx(5e4, rel=1e-4)
    assert result.tensors.gradient.item() == 0
    sigma = 5e4**-0.5
    half_normal_mean = sum(bounds) * sigma * np.sqrt(2 / np.pi)
    half_normal_std = sigma * np.sqrt(1 - 2 / np.pi)
    assert_moments(result, "fisher_bounded", (half_normal_mean, half_normal_std), 0.02, 0.01)


@pytest.mark.parametrize(
    "add_noise",
    [
        pytest.param(lambda x: x.astype(np.float32), id="single precision", marks=SECOND_TIER),
        pytest.param(lambda x: x.round(5), id="rounding"),
        pytest.param(lambda x: x + 1e-4 * np.sin(1e9 * x), id="oscillation", marks=SECOND_TIER),
    ],
)
def test_steps_increase_with_theory_noise(add_noise, noiseless_result):
    result = forecast(lambda a, b: add_noise(compute_decay(a, b)), FIDUCIAL, errors=0.05)
    assert result.summary()["steps"]["b"] > 30 * noiseless_result.summary()["steps"]["b"]
    assert_moments(result, "fisher", get_moments(noiseless_result, "fisher"), 1e-9, 0.01)
    assert_moments(result, "dali", get_moments(noiseless_result, "dali"), 0.05, 0.02)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_convergence_test_adjusts_steps_for_noise_off_the_noise_line(noiseless_result):
    def predict(a, b):
        # The noise is measured on a line along which b increases.
        return compute_decay(a, b) + 1e-4 * np.sin(1e9 * b * DECAY_TIMES) * (b < 0.8)

    result = forecast(predict, FIDUCIAL, errors=0.05)
    assert_moments(result, "dali", get_moments(noiseless_result, "dali"), 0.05, 0.03)


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize(("relative_step", "max_calls"), [(None, 80), (1e-3, 64)])
def test_call_count_is_bounded_for_eight_parameters(relative_step, max_calls):
    model = build_random_model(5, n=8)
    evaluated_points = []

    def record_and_predict(point):
        evaluated_points.append(tuple(point))
        return model(point)

    steps = None
    if relative_step:
        steps = dict(zip(model.names, relative_step * np.sqrt(np.diag(model.covariance))))
    result = forecast(
        wrap_with_named_arguments(record_and_predict, model.names),
        dict.fromkeys(model.names, 0),
        errors=1,
        priors=dict(zip(model.names, model.bounds.T)),
        steps=steps,
        exact=False,
    )
    assert len(set(evaluated_points)) == len(evaluated_points) == result.theory_calls <= max_calls


@pytest.mark.parametrize(
    "options", [{"data": [0]}, {"fiducial": {"x": 0}}], ids=["measured", "mock"]
)
def test_prior_shifts_mean_from_likelihood_maximum(options):
    priors = {"x": {"dist": "norm", "loc": 2, "scale": 1}}
    result = forecast(lambda x: [x], errors=1, priors=priors, **options)
    for kind in ("fisher", "dali"):
        assert_moments(result, kind, (1, 0.5**0.5), 0.01, 0.01)
    assert result.tensors.F.item() == pytest.approx(1)


def test_best_fit_on_bound_gives_truncated_gaussian():
    result = forecast(lambda x: [x], data=[-1], errors=1, priors={"x": [0, 10]})
    expected = truncnorm(1, 11, loc=-1)
    assert_moments(result, "dali", (expected.mean(), expected.std()), 0.01, 0.01)
    assert_moments(result, "fisher", (-1, 1), 1e-6, 1e-6)


@pytest.mark.parametrize("steps", [None, {"a": 0.01, "b": 0.01, "c": 0.01}])
@pytest.mark.parametrize(
    ("function", "degenerate_names"),
    [(lambda a, b, c: [a, b, a + b], ("c",)), (lambda a, b, c: [a * c, b, a * c * b], ("a", "c"))],
)
def test_degeneracy_error_names_parameters(function, degenerate_names, steps):
    with pytest.raises(DegeneracyError) as error:
        forecast(function, {"a": 1, "b": 2, "c": 3}, errors=0.1, priors={"b": [0, 9]}, steps=steps)
    assert error.value.parameters == degenerate_names


@pytest.mark.parametrize(
    ("simulate_failure", "cause"),
    [(lambda: np.full(12, np.nan), "not finite"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_failure_on_stencil_raises_with_point_and_cause(simulate_failure, cause):
    with pytest.raises(ForecastError, match=f"failed at a = 1.1, b = 0.8 .*{cause}"):
        forecast(
            lambda a, b: simulate_failure() if a > 1.05 else compute_decay(a, b),
            FIDUCIAL,
            errors=1,
            steps={"a": 0.1, "b": 0.1},
        )


@pytest.mark.full
@pytest.mark.simulated_clock
@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize(
    "bounds",
    [
        [-5, 5],
        [0, 1e6],
        [-1e5, 1e5],
        [-1e9, 1e9],
    ],
)
def test_fisher_is_independent_of_uniform_prior_width(bounds, is_measured):
    priors = {"a": bounds, "b": [0, 5] if is_measured else bounds}
    options = {"data": compute_decay(1, 0.8)} if is_measured else {"fiducial": FIDUCIAL}
    jacobian = compute_decay_derivatives(1, 0.8)[0] / 0.02
    expected_std = np.sqrt(np.diag(np.linalg.inv(jacobian @ jacobian.T)))
    result = forecast(compute_decay, errors=0.02, priors=priors, **options)
    assert_moments(result, "fisher", ([1, 0.8], expected_std), 1e-3, 1e-3)


@pytest.mark.parametrize("response", [np.tanh, np.expm1, np.sin])
def test_trial_steps_from_very_wide_prior_are_shortened(response):
    with np.errstate(over="ignore"):
        result = forecast(
            lambda a: response(a), {"a": 0}, errors=0.01, priors={"a": [-1e6, 1e6]}, check=False
        )
    assert result.tensors.F.item() == pytest.approx(1e4, rel=1e-4)


@pytest.mark.full
@pytest.mark.simulated_clock
def test_best_fit_on_joint_prior_boundary_gives_truncated_gaussian():
    info = build_constrained_info("lambda a, b: 0 if a + b < 1 else -np.inf", data=[1, 1])
    normal_component = truncnorm(-np.inf, -(0.5**0.5))
    expected_mean = 1 + normal_component.mean() / 2**0.5
    expected_std = np.sqrt((normal_component.var() + 1) / 2)
    assert_moments(forecast(info), "dali", (expected_mean, expected_std), 0.02, 0.02)


def test_fiducial_on_joint_prior_boundary_keeps_prior_curvature():
    constraint = "lambda a, b: -((a - b) ** 2) / 4 if a + b >= 0 else -np.inf"
    result = forecast(build_constrained_info(constraint, fiducial={"a": 0, "b": 0}))
    assert_moments(result, "fisher", (0, 0.75**0.5), 1e-4, 1e-4)
    assert_moments(result, "exact", (np.pi**-0.5, (0.75 - 1 / np.pi) ** 0.5), 0.02, 0.02)


def test_truncation_error_is_distinguished_from_noise():
    def predict(a, b):
        # Noise this large requires steps near a sigma, over which the sine is far from linear.
        phase = 40 * DECAY_TIMES * (a + b)
        return np.append(np.sin(phase / 8) + 1e-4 * np.sin(1e9 * phase), 0.4 * (a - b))

    result = forecast(predict, {"a": 0, "b": 0}, errors=0.1, check=False)
    jacobian = np.array([np.append(5 * DECAY_TIMES, 0.4), np.append(5 * DECAY_TIMES, -0.4)]) / 0.1
    expected = np.linalg.inv(jacobian @ jacobian.T)
    np.testing.assert_allclose(result.tensors.covariance(), expected, rtol=0.04)


@pytest.mark.parametrize("upper_bound", [0.01, 3])
def test_offset_from_bound_is_independent_of_prior_width(upper_bound):
    priors = {"r": [0, upper_bound]}
    result = forecast(lambda r: np.log(r + 1e-5), {"r": 0}, errors=1, priors=priors, check=False)
    assert result.tensors.errors()["r"] == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize(
    "response", [np.tanh, np.arctan, np.sin, np.arcsinh, lambda x: x / (1 + x * x)]
)
@pytest.mark.parametrize("scale", [1e-12, 1e-25, 1e9])
@pytest.mark.parametrize("error", [0.01, 0.5])
def test_scale_is_found_for_zero_fiducial_without_prior(response, scale, error):
    result = forecast(lambda a: response(a / scale), {"a": 0}, errors=error, check=False)
    assert result.tensors.errors()["a"] == pytest.approx(error * scale, rel=1e-3, abs=0)
