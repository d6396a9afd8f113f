"""Laplace approximations: the Gaussian that has a posterior's curvature at a point."""

import numpy as np

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.trial_steps import UNBOUNDED_WIDTH
from cobaya_dali.numerics.arrays import (
    Array,
    BatchFunction,
    invert_scaled,
    make_positive_definite,
)
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.optimize.levenberg_marquardt import compute_gradient_and_fisher
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem

# The smallest eigenvalue of a Hessian, relative to that of a reference Gaussian (empirical).
MIN_RELATIVE_CURVATURE = 0.1


def _invert_hessian(hessian: Array, priors: Priors, max_widths: Array) -> Array:
    """Return the covariance, (n, n), for a Hessian of -ln posterior that may be indefinite.

    Flat and concave directions are limited by the prior bounds and by `max_widths`, (n,).
    """
    min_precisions = priors.bounds_precision + max_widths**-2
    return invert_scaled(make_positive_definite(hessian, min_precisions))


def compute_laplace_covariance(problem: Problem, point: Array, steps: Array) -> Array:
    """Return the posterior's inverse Fisher matrix at `point`, (n, n), narrowed by the bounds.

    `steps`, (n,), are the finite-difference steps. The result is always positive definite.
    """
    _, fisher = compute_gradient_and_fisher(problem, point, steps)
    return _invert_hessian(fisher, problem.priors, UNBOUNDED_WIDTH * problem.trial_steps)


def approximate_by_stencil(
    compute_chi2: BatchFunction, priors: Priors, point: Array, steps: Array, max_widths: Array
) -> GaussianApproximation | None:
    """Return the approximation at `point`, (n,), from second differences of `compute_chi2`.

    Returns None if chi-square is not finite on the whole stencil.
    """
    stencil = Stencil.from_priors(priors, point, steps, 2)
    chi2 = compute_chi2(stencil.points)
    if not np.isfinite(chi2).all():
        return None
    size = len(point)
    upper_triangle = np.zeros((size, size))
    derivatives = stencil.compute_derivatives(chi2[:, None] / 2)
    upper_triangle[np.triu_indices(size)] = derivatives[size:, 0]
    hessian = upper_triangle + np.triu(upper_triangle, 1).T
    return GaussianApproximation(point, _invert_hessian(hessian, priors, max_widths))


def approximate_by_reference(
    hessian: Array, priors: Priors, point: Array, reference_factor: Array
) -> GaussianApproximation:
    """Return the approximation at `point`, (n,), for a known Hessian of -ln posterior, (n, n).

    Its eigenvalues are made positive, and are limited relative to a reference Gaussian whose
    covariance has the Cholesky factor `reference_factor`, (n, n).
    """
    hessian = hessian + np.diag(priors.bounds_precision)
    curvatures, axes = np.linalg.eigh(reference_factor.T @ hessian @ reference_factor)
    curvatures = np.maximum(np.abs(curvatures), MIN_RELATIVE_CURVATURE)
    factor = reference_factor @ axes / np.sqrt(curvatures)
    return GaussianApproximation(point, factor @ factor.T)
