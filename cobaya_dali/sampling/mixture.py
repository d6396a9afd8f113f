"""The Gaussian mixture from which the sampler's proposals are built."""

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.numerics.monomials import get_monomial_basis

# Empirical: the iterations of expectation-maximization that suffice for a proposal.
EM_ITERATIONS = 6
# Empirical: resampling and rejected moves leave about this many copies of each independent point.
COPIES_PER_POINT = 3


class GaussianMixture:
    """sum_j weights_j N(means_j, covariances_j), with shapes (c,), (c, n) and (c, n, n)."""

    def __init__(self, weights: Array, means: Array, covariances: Array) -> None:
        self.weights = weights / weights.sum()
        self.means = means
        self.covariances = covariances
        self.cholesky_factors = np.linalg.cholesky(covariances)
        self._precisions = np.linalg.inv(covariances)

        # Each log density is a quadratic polynomial, so one matrix product evaluates them all.
        dimension = means.shape[1]
        self._basis = get_monomial_basis(dimension, 2)
        linear = np.einsum("cab,cb->ca", self._precisions, means)
        rows, columns = self._basis.factors[:, dimension:]
        quadratic = -self._precisions[:, rows, columns]
        self._coefficients = np.hstack([linear, quadratic]) * self._basis.weights
        log_norms = np.log(np.diagonal(self.cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
        log_norms += dimension / 2 * np.log(2 * np.pi)
        self._constants = np.log(self.weights) - log_norms - (linear * means).sum(axis=1) / 2

    def evaluate_density(self, points: Array) -> tuple[Array, Array]:
        """Return the log density, (k,), and the responsibilities, (c, k), at `points`, (k, n)."""
        if len(self.weights) * 4 > points.shape[1]:
            return self._sum_components(self._coefficients @ self._basis.compute_products(points).T)
        # With few components in many dimensions, forming the monomials would cost more.
        exponents = [
            np.einsum("ka,ka->k", points @ precision, mean - points / 2)
            for precision, mean in zip(self._precisions, self.means)
        ]
        return self._sum_components(np.array(exponents))

    def _sum_components(self, exponents: Array) -> tuple[Array, Array]:
        """Return the log density and the responsibilities, overwriting `exponents`, (c, k).

        `exponents` are the components' log densities without their constant terms.
        """
        exponents += self._constants[:, None]
        max_exponents = exponents.max(axis=0)
        exponents -= max_exponents
        # Single precision suffices for responsibilities, and the floor avoids slow underflow.
        responsibilities = np.exp(np.maximum(exponents, -60, dtype=np.float32))
        total = responsibilities.sum(axis=0)
        responsibilities /= total
        return max_exponents + np.log(total), responsibilities

    def select_components(self, uniforms: Array) -> Array:
        """Map `uniforms` in [0, 1), (k,), to component indices distributed by weight."""
        return np.searchsorted(np.cumsum(self.weights)[:-1], uniforms)

    def transform_normals(self, component_indices: Array, normals: Array) -> Array:
        """Give standard `normals`, (k, n), the covariances of `component_indices`, (k,)."""
        offsets = np.empty_like(normals)
        for index, cholesky_factor in enumerate(self.cholesky_factors):
            rows = np.flatnonzero(component_indices == index)
            offsets[rows] = normals[rows] @ cholesky_factor.T
        return offsets

    def add_wide_components(
        self, weight_fraction: float, variance_factor: float
    ) -> GaussianMixture:
        """Return a mixture with `weight_fraction` moved to wider copies of the components."""
        return GaussianMixture(
            np.concatenate([(1 - weight_fraction) * self.weights, weight_fraction * self.weights]),
            np.concatenate([self.means, self.means]),
            np.concatenate([self.covariances, variance_factor * self.covariances]),
        )

    @classmethod
    def from_points(
        cls, points: Array, component_count: int, rng: np.random.Generator
    ) -> GaussianMixture:
        """Fit at most `component_count` components to `points`, (k, n), by EM."""
        dimension = points.shape[1]
        if component_count == 1:
            covariance = _estimate_denoised_covariance(points)
            return cls(np.ones(1), points.mean(axis=0)[None], covariance[None])
        basis = get_monomial_basis(dimension, 2)
        products = basis.compute_products(points)
        quadratic_indices = basis.get_index_tensor(2)
        labels = _assign_initial_clusters(points, component_count, rng)
        responsibilities = (labels == np.arange(component_count)[:, None]).astype(float)
        # The second term exceeds the rounding error of moments that are taken about the origin.
        jitter = np.diag(1e-6 * points.var(axis=0) + 1e-13 * (points**2).max(axis=0) + 1e-24)
        for _ in range(EM_ITERATIONS):
            responsibilities = responsibilities[responsibilities.sum(axis=1) > 0.5].astype(float)
            counts = responsibilities.sum(axis=1)
            moments = responsibilities @ products / counts[:, None]
            means = moments[:, :dimension]
            covariances = moments[:, quadratic_indices] - means[:, :, None] * means[:, None]
            # A component with few points is shrunk toward the pooled covariance.
            pooled = np.average(covariances, axis=0, weights=counts)
            shrinkage = ((dimension + 1) / (counts + dimension + 1))[:, None, None]
            covariances = (1 - shrinkage) * covariances + shrinkage * pooled
            mixture = cls(counts, means, covariances + jitter)
            responsibilities = mixture._sum_components(mixture._coefficients @ products.T)[1]
        return mixture


def _assign_initial_clusters(points: Array, cluster_count: int, rng: np.random.Generator) -> Array:
    """Return a cluster label for each point, (k,), by k-means++ seeding.

    Seeds are drawn in proportion to the squared distance from earlier seeds, so that the tails
    get components too.
    """
    point_count = len(points)
    standardized = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-12)
    min_distances = np.full(point_count, 1e30)
    labels = np.zeros(point_count, dtype=int)
    for label in range(cluster_count):
        seed_index = np.searchsorted(np.cumsum(min_distances), rng.random() * min_distances.sum())
        seed_point = standardized[min(seed_index, point_count - 1)]
        distances = compute_squared_norm(standardized - seed_point)
        labels[distances < min_distances] = label
        min_distances = np.minimum(min_distances, distances)
    return labels


def _estimate_denoised_covariance(points: Array) -> Array:
    """Return the covariance, with eigenvalues in the Marchenko-Pastur range set to their median.

    The points are whitened at the mode, so most true eigenvalues are equal. Without this, SMC
    would amplify its own sampling noise in many dimensions.
    """
    point_count, dimension = points.shape
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(points.T)))
    eigenvalues = eigenvalues.clip(1e-9)
    median = np.median(eigenvalues)
    noise_range = np.sqrt(COPIES_PER_POINT * dimension / point_count)
    is_noise = np.abs(np.sqrt(eigenvalues / median) - 1) < noise_range
    eigenvalues[is_noise] = median
    return eigenvectors * eigenvalues @ eigenvectors.T
