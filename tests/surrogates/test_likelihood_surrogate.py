"""The likelihood surrogate and its Gaussian process, against the functions that they model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import check_grad
from stage_support import build_unit_gaussian

from cobaya_dali.surrogates.likelihood_surrogate import TrainingSet
from cobaya_dali.surrogates.sparse_gp import (
    SparseGaussianProcess,
    _compute_fit_objective,
    _get_initial_hyperparameters,
)
from tests.reference.array_problem import build_array_problem


def test_marginal_likelihood_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 3))
    targets = rng.normal(size=(30, 2))
    arguments = points, points, targets @ targets.T, np.zeros(30)

    def compute_value(hyperparameters):
        return _compute_fit_objective(hyperparameters, *arguments)[0]

    def compute_gradient(hyperparameters):
        return _compute_fit_objective(hyperparameters, *arguments)[1]

    hyperparameters = _get_initial_hyperparameters(3) / 4
    error = check_grad(compute_value, compute_gradient, hyperparameters)
    assert error < 1e-4 * np.linalg.norm(compute_gradient(hyperparameters))


@given(st.integers(0, 1000))
def test_few_nonlinear_parameters_are_identified_among_many(seed):
    rng = np.random.default_rng(seed)
    slopes = rng.normal(size=(12, 2))
    points, held_out = rng.normal(size=(2, 200, 12))

    def compute_targets(x):
        return x @ slopes + np.column_stack([np.exp(x[:, 3] / 2) * x[:, 7], np.sin(x[:, 3])])

    fit = SparseGaussianProcess.from_training_data(
        points, points, compute_targets(points), np.zeros(200), None, 12
    )
    assert np.median(np.abs(fit(held_out, held_out) - compute_targets(held_out))) < 0.01


def compute_banana(a, b):
    return np.array([a, 4 * (b - 0.3 * a * a), 0.2 * np.sin(a)])


@pytest.mark.parametrize("has_residuals", [True, False])
def test_chi2_is_predicted_with_or_without_residuals(has_residuals):
    problem = build_array_problem(compute_banana, [(-9, 9)] * 2, has_residuals=has_residuals)
    points, held_out = np.random.default_rng(0).normal(size=(2, 150, 2))
    training_set = TrainingSet(problem)
    training_set.add_points(problem, points)
    surrogate = training_set.fit_surrogate(problem, build_unit_gaussian(2))
    errors = surrogate.evaluate_posterior(held_out)[0] - problem.compute_chi2(held_out)
    assert np.quantile(np.abs(errors), 0.9) < 0.02
