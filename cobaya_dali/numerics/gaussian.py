"""The Gaussian approximation of a posterior or of one of its modes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cobaya_dali.numerics.arrays import SINGULAR_EIGENVALUE, Array, invert_scaled


@dataclass(frozen=True)
class GaussianApproximation:
    """A Gaussian in n parameters, with `mean`, (n,), and `covariance`, (n, n)."""

    mean: Array
    covariance: Array

    @cached_property
    def precision(self) -> Array:
        """The inverse of the covariance, (n, n), regularized if that is singular."""
        try:
            return invert_scaled(self.covariance)
        except np.linalg.LinAlgError:
            # Samples can collapse onto a spurious narrow mode of an inaccurate surrogate model.
            jitter = SINGULAR_EIGENVALUE * np.diag(self.covariance) + 1e-300
            return invert_scaled(self.covariance + np.diag(jitter))

    @property
    def std(self) -> Array:
        """The marginal standard deviations, (n,)."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def conditional_std(self) -> Array:
        """The standard deviation of each parameter with all others fixed, (n,)."""
        return np.diag(self.precision).clip(1e-300) ** -0.5

    def marginalize_to(self, parameter_mask: Array) -> GaussianApproximation:
        """Return the marginal Gaussian of the parameters in `parameter_mask`, (n,)."""
        covariance = self.covariance[np.ix_(parameter_mask, parameter_mask)]
        return GaussianApproximation(self.mean[parameter_mask], covariance)

    def compute_squared_distances(self, points: Array) -> Array:
        """Return the squared Mahalanobis distances from the mean: (k, n) -> (k,)."""
        offsets = points - self.mean
        return np.einsum("ka,ka->k", offsets @ self.precision, offsets)
