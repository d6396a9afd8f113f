"""The feasibility boundary, fitted to points at which a model succeeded or failed."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cobaya_dali.numerics.delta_chi2 import detect_penalties
from cobaya_dali.surrogates.feasibility import (
    compute_feasibility_margin,
    compute_steps_to_boundary,
    fit_feasibility_boundary,
)


def compute_error_rate(boundary, points, is_feasible):
    """Return the fraction of `points` that `boundary` classifies differently from `is_feasible`."""
    return np.mean((compute_feasibility_margin(boundary, points) > 0) != is_feasible(points))


@given(st.integers(0, 1000), st.floats(-0.1, 0.1))
def test_curved_boundary_is_fitted(seed, curvature):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(1500, 3))
    held_out = rng.normal(size=(20_000, 3))

    def is_feasible(x):
        return x[:, 0] + curvature * x[:, 1] ** 2 < 1

    boundary = fit_feasibility_boundary(points, is_feasible(points))
    assert compute_error_rate(boundary, held_out, is_feasible) < 0.01
    nearby = held_out[np.abs(held_out[:, 0] - 1) < 0.2]
    projected = nearby + compute_steps_to_boundary(boundary, nearby)
    assert np.median(np.abs(projected[:, 0] + curvature * projected[:, 1] ** 2 - 1)) < 0.03


def compute_derived(x):
    """Return a function of eight parameters that is not quadratic."""
    return np.exp(0.2 * x[:, 0] - 0.1 * x[:, 1] + 0.02 * x[:, 1] ** 2) + 0.03 * x[:, 2:].sum(axis=1)


@given(st.integers(0, 1000), st.sampled_from([1, -1]))
def test_limit_on_a_derived_parameter_is_fitted_from_few_points(seed, sign):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(150, 8))
    held_out = rng.normal(size=(4000, 8))

    def is_feasible(x):
        return sign * (compute_derived(x) - 1.05) < 0

    def compute_parameters(x):
        return np.column_stack([x, compute_derived(x), np.nan * x[:, 0]])

    boundary = fit_feasibility_boundary(points, is_feasible(points), compute_parameters)
    assert (compute_feasibility_margin(boundary, points[is_feasible(points)]) > 0).all()
    # About 1% of the points lie between the two training points that are nearest to the limit.
    assert compute_error_rate(boundary, held_out, is_feasible) < 0.03


def test_boundary_that_is_not_a_limit_on_one_parameter_is_fitted():
    points, held_out = np.random.default_rng(0).normal(size=(2, 1500, 3))

    def is_feasible(x):
        return x[:, 0] + 0.2 * x[:, 1] < 0.5

    boundary = fit_feasibility_boundary(points, is_feasible(points), lambda x: x)
    assert compute_error_rate(boundary, held_out, is_feasible) < 0.01


def test_single_failure_in_a_tail_is_not_treated_as_a_parameter_limit():
    points = np.vstack([[3, 3], np.random.default_rng(0).normal(size=(40, 2))])
    succeeded = np.arange(len(points)) > 0
    np.testing.assert_array_equal(
        fit_feasibility_boundary(points, succeeded, lambda x: x),
        fit_feasibility_boundary(points, succeeded),
    )


def test_boundary_with_a_corner_is_fitted():
    points, held_out = np.random.default_rng(0).normal(size=(2, 800, 2))

    def is_feasible(x):
        return np.abs(x[:, 0]) < x[:, 1] + 0.5

    boundary = fit_feasibility_boundary(points, is_feasible(points))
    assert compute_error_rate(boundary, held_out, is_feasible) < 0.03


def test_constant_penalty_is_distinguished_from_high_chi2():
    x = np.array([0, 1, 2, 30, 40, 2.5, 3.5])
    chi2 = np.concatenate([x[:5] ** 2, [2e4, 2e4]])
    assert detect_penalties(chi2[:, None], chi2, x[:, None]).tolist() == [False] * 5 + [True] * 2
