"""Weighted samples of a posterior."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky, compute_squared_norm
from cobaya_dali.numerics.gaussian import GaussianApproximation

# Size limit of a chain that is written or plotted.
MAX_CHAIN_ROWS = 30_000
# Empirical: beyond this many sigma, a sample affects the widths far more than its weight implies.
TAIL_SIGMAS = 4
# A weight below this fraction of the largest changes no reported digit.
NEGLIGIBLE_WEIGHT = 1e-12


@dataclass(frozen=True)
class WeightedSamples:
    """k weighted points in n parameters, with their Monte Carlo errors.

    Attributes
    ----------
    points, weights : (k, n) and (k,) arrays
    mean_error : float
        The largest error of any parameter's mean, in its standard deviations.
    width_error : float
        The largest relative error of any parameter's standard deviation.
    is_mixed : bool
        Whether the sampler has mixed. If not, the two errors are lower limits.
    log_integral : (float, float)
        The logarithm of the integral of the sampled density, and its error.
    """

    points: Array
    weights: Array
    mean_error: float
    width_error: float
    is_mixed: bool = True
    log_integral: tuple[float, float] = (np.nan, np.nan)

    @property
    def effective_size(self) -> float:
        """The number of independent samples that would give the same `mean_error`."""
        return min(self.mean_error**-2, float(len(self.points)))

    @cached_property
    def mean(self) -> Array:
        """The weighted mean, (n,)."""
        # Averaging offsets preserves precision when a parameter's mean far exceeds its width.
        origin = self.points[0]
        return origin + self.weights @ (self.points - origin) / self.weights.sum()

    @cached_property
    def covariance(self) -> Array:
        """The weighted covariance, (n, n)."""
        offsets = self.points - self.mean
        offsets *= np.sqrt(self.weights)[:, None]
        return offsets.T @ offsets / self.weights.sum()

    @property
    def std(self) -> Array:
        """The marginal standard deviations, (n,)."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def gaussian(self) -> GaussianApproximation:
        """The Gaussian with the same mean and covariance."""
        return GaussianApproximation(self.mean, self.covariance)

    @cached_property
    def leverage(self) -> Array:
        """Each sample's largest squared offset from the mean in any parameter, in sigma, (k,)."""
        return ((self.points - self.mean) ** 2 / (self.std**2 + 1e-300)).max(axis=1)

    def thin_rows(self, max_rows: int) -> WeightedSamples:
        """Return at most `max_rows` of the samples, with adjusted weights.

        Every sample of large weight is kept. The others are selected at random with a fixed
        seed, and the tails are oversampled.
        """
        if len(self.points) <= max_rows:
            return self
        rng = np.random.default_rng(0)
        order = rng.permutation(len(self.points))
        oversampling = 1 + self.leverage[order] / TAIL_SIGMAS**2
        resampled = resample_indices(self.weights[order] * oversampling, max_rows, rng)
        indices, counts = np.unique(resampled, return_counts=True)
        return self._select_rows(order[indices], counts / oversampling[indices])

    def select_farthest_points(self, count: int) -> Array:
        """Return up to (count, n) points, each the farthest from the mean and all earlier ones."""
        cholesky_factor = compute_scaled_cholesky(self.covariance)
        whitened = np.linalg.solve(cholesky_factor, (self.points - self.mean).T).T
        squared_distances = compute_squared_norm(whitened)
        indices = []
        for _ in range(min(count, len(whitened))):
            index = int(squared_distances.argmax())
            indices.append(index)
            to_selected = compute_squared_norm(whitened - whitened[index])
            squared_distances = np.minimum(squared_distances, to_selected)
        return self.points[indices]

    def resample_rows(self, row_count: int, rng: np.random.Generator) -> WeightedSamples:
        """Return `row_count` samples of equal weight, by systematic resampling."""
        indices = resample_indices(self.weights, row_count, rng)
        return self._select_rows(indices, np.ones(row_count))

    def _select_rows(self, indices: Array, weights: Array) -> WeightedSamples:
        """Return a subset with new `weights`, adding its sampling noise to the errors."""
        return WeightedSamples(
            self.points[indices],
            weights,
            float(np.hypot(self.mean_error, len(indices) ** -0.5)),
            float(np.hypot(self.width_error, (2 * len(indices)) ** -0.5)),
            self.is_mixed,
        )

    def reweight_rows(self, factors: Array) -> WeightedSamples:
        """Multiply the weights by `factors`, (k,), and drop samples of negligible weight."""
        weights = self.weights * factors
        size_ratio = compute_effective_size(self.weights) / compute_effective_size(weights)
        error_factor = float(np.sqrt(size_ratio).clip(1))
        significant = weights > NEGLIGIBLE_WEIGHT * weights.max()
        return WeightedSamples(
            self.points[significant],
            weights[significant] / weights[significant].mean(),
            self.mean_error * error_factor,
            self.width_error * error_factor,
            self.is_mixed,
        )

    def with_points(self, points: Array) -> WeightedSamples:
        """Return the same weights and errors for other quantities, (k, j)."""
        return replace(self, points=points)


@dataclass(frozen=True)
class Chain:
    """Samples to write and plot. Each dict maps a name to its value at every sample, (k,)."""

    samples: WeightedSamples
    chi2: dict[str, Array] = field(default_factory=dict)
    joint_priors: dict[str, Array] = field(default_factory=dict)
    derived: dict[str, Array] = field(default_factory=dict)


def compute_effective_size(weights: Array) -> float:
    """Return the effective sample size, (sum w)^2 / sum w^2."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def resample_indices(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw `count` indices in proportion to `weights`, (k,), by systematic resampling."""
    positions = (np.arange(count) + rng.random()) / count * weights.sum()
    return np.searchsorted(np.cumsum(weights), positions).clip(max=len(weights) - 1)
