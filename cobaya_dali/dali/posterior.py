"""The DALI posterior, which combines a likelihood's tensors with the priors.

Shapes use k points and n parameters.
"""

from functools import cached_property

import numpy as np

from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.numerics.arrays import (
    Array,
    compute_scaled_cholesky,
    compute_squared_norm,
    invert_fisher_matrix,
    invert_scaled,
    scale_to_unit_diagonal,
)
from cobaya_dali.problem.priors import Priors

# A direction is flat if Fisher supplies under this fraction of its curvature, and the bounds the
# rest. Fisher's error is then a hundred times what the bounds allow.
MIN_CURVATURE_FRACTION = 1e-4


class DaliPosterior:
    """A posterior's expansion about `center`, with its Fisher approximation.

    Attributes
    ----------
    gradient, precision : (n,) and (n, n) arrays
        The gradient and Fisher matrix of -ln posterior, with smooth priors but without bounds.
    mean, covariance, std : (n,), (n, n) and (n,) arrays
        Fisher's Gaussian. It is wide but finite along the flat directions.
    flat_directions : (f, n) array
        The directions that Fisher does not constrain, each scaled to that Gaussian's width.
    cholesky_factor, scales : (n, n) and (n,) arrays
        The Cholesky factor and the marginal widths of the covariance narrowed by the bounds.
    """

    def __init__(self, tensors: Tensors, priors: Priors) -> None:
        self.tensors = tensors
        self.priors = priors
        self.names = tensors.parameters
        self.center = tensors.fiducial
        prior_gradient, prior_precision = priors.compute_derivatives(self.center)
        self.gradient = tensors.gradient + prior_gradient
        self.precision = tensors.F + np.diag(prior_precision)
        factor = compute_scaled_cholesky(
            _compute_bounded_covariance(self.precision, priors.bounds_precision, self.names)
        )
        self.cholesky_factor = factor
        self.scales = np.sqrt(compute_squared_norm(factor))

        # Each eigenvalue is the fraction of one direction's curvature that is not due to bounds.
        fractions, eigenvectors = np.linalg.eigh(factor.T @ self.precision @ factor)
        is_flat = fractions < MIN_CURVATURE_FRACTION
        principal_axes = factor @ eigenvectors / np.sqrt(fractions.clip(MIN_CURVATURE_FRACTION))
        self.flat_directions = principal_axes[:, is_flat].T
        if is_flat.any():
            constrained_covariance = principal_axes[:, ~is_flat] @ principal_axes[:, ~is_flat].T
        else:
            constrained_covariance = invert_scaled(self.precision)
        self.covariance = constrained_covariance + self.flat_directions.T @ self.flat_directions
        self.mean = self.center - constrained_covariance @ self.gradient
        self.std = np.sqrt(np.diag(self.covariance))

    @cached_property
    def has_higher_orders(self) -> bool:
        """Whether any tensor beyond the Fisher matrix is nonzero."""
        return bool(self.tensors.gram[len(self.center) :].any())

    def is_unconstrained(self, jacobian: Array) -> Array:
        """Return whether flat directions dominate each of j linear combinations: (j, n) -> (j,)."""
        flat_variances = compute_squared_norm(jacobian @ self.flat_directions.T)
        return 2 * flat_variances > np.einsum("ja,ab,jb->j", jacobian, self.covariance, jacobian)

    def whiten_points(self, points: Array) -> Array:
        """Return the offsets from `center`, whitened by `cholesky_factor`: (k, n) -> (k, n)."""
        return (points - self.center) @ self._whitening_matrix.T

    def compute_chi2(self, points: Array) -> Array:
        """Return DALI's -2 ln posterior, which is infinite outside the bounds: (k, n) -> (k,)."""
        if not self.has_higher_orders:
            return self.compute_fisher_chi2(points)
        return self.tensors.chi2(points) + self.priors.compute_chi2(points)

    def compute_fisher_chi2(self, points: Array) -> Array:
        """Return -2 ln posterior with the likelihood truncated at Fisher: (k, n) -> (k,)."""
        offsets = points - self.center
        coefficients = offsets @ self._likelihood_fisher + 2 * self.tensors.gradient
        return np.einsum("ka,ka->k", offsets, coefficients) + self.priors.compute_chi2(points)

    def compute_derivatives(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the doublet's -ln posterior, (k,), gradient, (k, n), and Hessian, (k, n, n).

        Each prior is replaced by its quadratic expansion about `center`, and bounds are ignored.
        """
        offsets = points - self.center
        point_count, size = offsets.shape
        if not self.has_higher_orders:
            gradient = self.gradient + offsets @ self.precision
            value = np.einsum("ka,ka->k", offsets, gradient + self.gradient) / 2
            return value, gradient, np.tile(self.precision, (point_count, 1, 1))

        first_derivatives, second_derivatives, signs = self._whitened_derivatives
        rank = len(signs)
        prior_precision = self.precision - self._likelihood_fisher
        jacobian_changes = offsets @ second_derivatives.reshape(rank * size, size).T
        jacobian_changes = jacobian_changes.reshape(point_count, rank, size)
        jacobians = jacobian_changes + first_derivatives
        quadratic_terms = np.einsum("kra,ka->kr", jacobian_changes, offsets) / 2
        residuals = offsets @ first_derivatives.T + quadratic_terms
        signed_residuals = residuals * signs
        prior_gradient = offsets @ prior_precision

        value = np.einsum("kr,kr->k", residuals, signed_residuals) / 2
        value += np.einsum("ka,ka->k", prior_gradient, offsets) / 2
        value += offsets @ self.gradient
        gradient = self.gradient + prior_gradient
        gradient += np.einsum("kr,kra->ka", signed_residuals, jacobians)
        hessian = (jacobians.swapaxes(1, 2) * signs) @ jacobians + prior_precision
        residual_terms = signed_residuals @ second_derivatives.reshape(rank, size * size)
        hessian += residual_terms.reshape(point_count, size, size)
        return value, gradient, hessian

    @cached_property
    def _whitening_matrix(self) -> Array:
        return np.linalg.inv(self.cholesky_factor / self.scales[:, None]) / self.scales

    @cached_property
    def _likelihood_fisher(self) -> Array:
        return self.tensors.F

    @cached_property
    def _whitened_derivatives(self) -> tuple[Array, Array, Array]:
        """The first, (r, n), and second derivatives, (r, n, n), and signs, (r,), of r residuals."""
        tensors = self.tensors if self.tensors.order == 2 else self.tensors.truncated("doublet")
        matrix, signs = tensors.factor
        matrix = matrix / tensors.basis.weights
        return matrix[:, : len(self.center)], matrix[:, tensors.basis.get_index_tensor(2)], signs


def _compute_bounded_covariance(
    precision: Array, bounds_precision: Array, names: tuple[str, ...]
) -> Array:
    """Return Fisher's covariance, (n, n), narrowed by the bounds' precisions, (n,).

    Negative curvature is reflected if every parameter involved is bounded. Raises DegeneracyError
    if the bounds leave a direction unconstrained.
    """
    scaled_precision, scales = scale_to_unit_diagonal(precision)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_precision)
    if eigenvalues[0] < 0:
        is_involved = compute_squared_norm(eigenvectors[:, eigenvalues < 0]) > 1e-4
        if (bounds_precision > 0)[is_involved].all():
            scaled_precision = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
            precision = scaled_precision * np.outer(scales, scales)
    return invert_fisher_matrix(precision + np.diag(bounds_precision), names)
