"""The trust region, within which a surrogate model may be used, and its whitened coordinates."""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import (
    Array,
    BatchFunction,
    apply_in_chunks,
    compute_scaled_cholesky,
    compute_squared_norm,
)
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.surrogates.feasibility import compute_feasibility_margin, fit_feasibility_boundary

# Empirical: a search may extrapolate a surrogate model to this multiple of the trust radius.
EXTRAPOLATION_RADIUS_FACTOR = 3


@dataclass(frozen=True)
class WhiteningTransform:
    """The map u = (x - center) @ matrix, which gives a posterior zero mean and unit covariance."""

    center: Array
    matrix: Array

    @classmethod
    def from_gaussian(cls, gaussian: GaussianApproximation) -> WhiteningTransform:
        """Build the transform that maps `gaussian` to a standard normal distribution."""
        correlation_factor = compute_scaled_cholesky(gaussian.covariance) / gaussian.std[:, None]
        return cls(gaussian.mean, (np.linalg.inv(correlation_factor) / gaussian.std).T)

    @property
    def inverse_matrix(self) -> Array:
        """The inverse of `matrix`, (s, s), so that x = center + u @ inverse_matrix."""
        row_scales = np.abs(self.matrix).max(axis=1)
        return np.linalg.inv(self.matrix / row_scales[:, None]) / row_scales

    def __call__(self, points: Array) -> Array:
        """Whiten `points`: (k, s) -> (k, s)."""
        return (points - self.center) @ self.matrix


@dataclass(frozen=True)
class TrustRegion:
    """The feasible points within `radius` of an anchor point, in whitened coordinates.

    Attributes
    ----------
    anchor_points : (a, s) array
        Points near the posterior at which the exact model has been evaluated.
    feasibility_boundary : array
        The result of `fit_feasibility_boundary`. It is empty if the model never failed.
    """

    anchor_points: Array
    radius: float
    feasibility_boundary: Array

    @classmethod
    def from_points(
        cls,
        successful_points: Array,
        anchor_mask: Array,
        failed_points: Array,
        compute_parameters: BatchFunction | None = None,
    ) -> TrustRegion:
        """Build the region from whitened evaluation points.

        Parameters
        ----------
        successful_points, failed_points : (N, s) and (F, s) arrays
        anchor_mask : (N,) bool array
            The successful points that become anchor points.
        compute_parameters : function, optional
            See `fit_feasibility_boundary`.
        """
        # This slightly exceeds sqrt(2 s), the typical distance between two Gaussian draws.
        radius = 0.5 + 1.5 * np.sqrt(successful_points.shape[1])
        region = cls(successful_points[anchor_mask], radius, np.empty(0))
        # Points over two radii away do not locate the boundary, and would only distort its fit.
        successes = successful_points[region.compute_relative_margin(successful_points) > -1]
        failures = failed_points[region.compute_relative_margin(failed_points) > -1]
        if not len(failures):
            return region
        points = np.vstack([successes, failures])
        succeeded = np.arange(len(points)) < len(successes)
        boundary = fit_feasibility_boundary(points, succeeded, compute_parameters)
        return cls(region.anchor_points, radius, boundary)

    def expand_for_extrapolation(self) -> TrustRegion:
        """Return the larger region over which a search may evaluate the surrogate model."""
        radius = EXTRAPOLATION_RADIUS_FACTOR * self.radius
        return TrustRegion(self.anchor_points, radius, self.feasibility_boundary)

    def compute_relative_margin(self, points: Array) -> Array:
        """Return 1 - (distance to the nearest anchor point) / radius: (k, s) -> (k,).

        It is non-negative inside the region, and is -1 at infeasible points.
        """
        # With anchors a, min |u - a|^2 = |u|^2 - 2 max (u . a - |a|^2 / 2).
        half_squared_norms = compute_squared_norm(self.anchor_points) / 2

        def compute_max_overlaps(chunk: Array) -> Array:
            return (chunk @ self.anchor_points.T - half_squared_norms).max(axis=1)

        overlaps = apply_in_chunks(compute_max_overlaps, points, 16 * len(self.anchor_points))
        distances = np.sqrt((compute_squared_norm(points) - 2 * overlaps).clip(0))
        is_infeasible = compute_feasibility_margin(self.feasibility_boundary, points) < 0
        return np.where(is_infeasible, -1, 1 - distances / self.radius)


@dataclass(frozen=True)
class SurrogateDomain:
    """A trust region in the s parameters of `parameter_mask`, (n,), as seen from all n."""

    parameter_mask: Array
    whitening: WhiteningTransform
    trust_region: TrustRegion

    def whiten_points(self, points: Array) -> Array:
        """Select and whiten the surrogate model's parameters: (k, n) -> (k, s)."""
        return self.whitening(points[:, self.parameter_mask])

    def compute_relative_margin(self, points: Array) -> Array:
        """Return `TrustRegion.compute_relative_margin` of unwhitened points: (k, n) -> (k,)."""
        return self.trust_region.compute_relative_margin(self.whiten_points(points))
