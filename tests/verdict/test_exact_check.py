"""The check of Fisher and DALI against exact evaluations."""

from types import SimpleNamespace

import numpy as np
import pytest

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.verdict.check import ExactCheck
from tests.reference.array_problem import build_array_problem


@pytest.mark.parametrize("fails_at_center", [False, True])
def test_second_mode_of_equal_height_has_zero_delta_chi2(fails_at_center):
    def compute_residuals(x):
        return np.array([np.nan if fails_at_center and x == 0 else x * (x - 4)])

    def compute_chi2(points):
        return (points[:, 0] * (points[:, 0] - 4)) ** 2

    posterior = SimpleNamespace(
        names=["x"], center=np.zeros(1), compute_chi2=compute_chi2, compute_fisher_chi2=compute_chi2
    )
    modes = [GaussianApproximation(np.array([mean]), np.eye(1)) for mean in (0.0, 4.0)]
    diagnostics = SimpleNamespace(posterior=posterior, modes=modes)
    problem = build_array_problem(compute_residuals, [(-9, 9)])
    problem.store.fetch_evaluations(np.ones((1, 1)))
    points = np.array([[0.001], [0.2]])
    check = ExactCheck.from_evaluations(diagnostics, problem, points, compute_chi2(points))
    assert check.mode_delta_chi2 == pytest.approx([0], abs=1e-3)
