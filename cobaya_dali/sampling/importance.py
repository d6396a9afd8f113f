"""Multiple importance sampling, with Veach & Guibas's balance heuristic and cross-fitting.

Fitting a proposal to a draw lowers that draw's weight, especially in the tails, which biases the
widths low. The sample therefore has two folds, and each fold's proposals are fitted to the other
fold's draws.
"""

import numpy as np
from scipy.special import logsumexp

from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.sampling.proposal import Proposal
from cobaya_dali.sampling.weighted_samples import (
    NEGLIGIBLE_WEIGHT,
    WeightedSamples,
    compute_effective_size,
    resample_indices,
)

# Empirical: the effective sample size below which error estimates are unreliable.
MIN_RELIABLE_SIZE = 300
# Parameters whose errors are computed at a time, which avoids a second copy of all draws.
PARAMETER_BLOCK_SIZE = 16


class Fold:
    """Draws weighted by the posterior over the sum of all the proposals of this fold.

    Attributes
    ----------
    points : (k, n) array
        The draws at which the posterior is nonzero.
    draw_count : int
        The number of draws, including those at which the posterior is zero.
    """

    def __init__(self, compute_chi2: BatchFunction, dimension: int) -> None:
        self.points = np.empty((0, dimension))
        self.draw_count = 0
        self._compute_chi2 = compute_chi2
        self._chi2 = np.empty(0)
        # Each proposal q_j with its number of draws N_j, and ln sum_j N_j q_j at `points`.
        self._proposals: list[tuple[Proposal, int]] = []
        self._log_draw_density = np.empty(0)

    @property
    def log_weights(self) -> Array:
        """The logarithms of weights that sum to the posterior's integral, (k,)."""
        return -self._chi2 / 2 - self._log_draw_density

    @property
    def weights(self) -> Array:
        """The weights relative to the largest, (k,)."""
        return _to_relative_weights(self.log_weights)

    def add_draws(self, proposal: Proposal, count: int, rng: np.random.Generator) -> None:
        """Draw and evaluate `count` points from `proposal`, and update all weights."""
        points = proposal.draw_points(count, rng)
        chi2 = self._compute_chi2(points)
        finite = np.isfinite(chi2)
        points = points[finite]
        self._proposals.append((proposal, count))
        added_density = np.log(count) + proposal.compute_log_density(self.points)
        at_old_points = np.logaddexp(self._log_draw_density, added_density)
        at_new_points = self._compute_log_draw_density(points)
        self._log_draw_density = np.concatenate([at_old_points, at_new_points])
        self.points = np.vstack([self.points, points])
        self._chi2 = np.concatenate([self._chi2, chi2[finite]])
        self.draw_count += count

    def _compute_log_draw_density(self, points: Array) -> Array:
        """Return ln sum_j N_j q_j over this fold's proposals: (k, n) -> (k,)."""
        log_terms = [
            np.log(count) + proposal.compute_log_density(points)
            for proposal, count in self._proposals
        ]
        return np.logaddexp.reduce(log_terms)

    def compute_weights_in(self, other: Fold) -> Array:
        """Return the relative weights, (k,), that these draws would have in the `other` fold."""
        return _to_relative_weights(-self._chi2 / 2 - other._compute_log_draw_density(self.points))

    def resample_points(
        self, count: int, weights: Array, min_effective_size: float, rng: np.random.Generator
    ) -> Array:
        """Resample (count, n) points by `weights`, truncated to reach `min_effective_size`."""
        if compute_effective_size(weights) < min_effective_size:
            weights = _truncate_weights(weights, min_effective_size)
        return self.points[resample_indices(weights, count, rng)]


class ImportanceSample:
    """All the draws of a run, in two folds of equal size."""

    def __init__(self, compute_chi2: BatchFunction, dimension: int) -> None:
        self.folds = (Fold(compute_chi2, dimension), Fold(compute_chi2, dimension))

    @property
    def draw_count(self) -> int:
        """The number of draws, including those at which the posterior is zero."""
        return sum(fold.draw_count for fold in self.folds)

    @property
    def log_weights(self) -> Array:
        """The logarithms of weights that sum to the posterior's integral, (k,)."""
        return np.concatenate([fold.log_weights for fold in self.folds]) - np.log(2)

    @property
    def effective_size(self) -> float:
        """The effective sample size of both folds together."""
        return compute_effective_size(_to_relative_weights(self.log_weights))

    @property
    def log_integral(self) -> tuple[float, float]:
        """The logarithm of the posterior's integral, and its error."""
        variance = 1 / max(self.effective_size, 1) - 1 / self.draw_count
        return float(logsumexp(self.log_weights)), float(np.sqrt(max(variance, 0)))

    def resample_bulk(self, count: int, rng: np.random.Generator) -> Array | None:
        """Resample (count, n) points, with the largest weights truncated.

        Return None if the truncation removes half of the total weight or more.
        """
        points = np.vstack([fold.points for fold in self.folds])
        weights = _to_relative_weights(self.log_weights)
        truncated = _truncate_weights(weights, MIN_RELIABLE_SIZE)
        if truncated.sum() > weights.sum() / 2:
            return points[resample_indices(truncated, count, rng)]
        return None

    def to_weighted_samples(self, parameter_axes: Array) -> WeightedSamples:
        """Return the draws, with the errors of the parameters `points @ parameter_axes.T`."""
        points = np.vstack([fold.points for fold in self.folds])
        effective_size = self.effective_size
        weights = _to_relative_weights(self.log_weights)
        mean_error, width_error = _estimate_errors(points, weights, parameter_axes)
        significant = weights > NEGLIGIBLE_WEIGHT
        return WeightedSamples(
            points[significant],
            weights[significant] / weights[significant].mean(),
            mean_error=float(max(mean_error, 1 / effective_size)),
            width_error=float(max(width_error, 1 / effective_size)),
            is_mixed=effective_size > MIN_RELIABLE_SIZE,
            log_integral=self.log_integral,
        )


def _estimate_errors(points: Array, weights: Array, parameter_axes: Array) -> tuple[float, float]:
    """Return the largest Monte Carlo errors of a mean, in sigma, and of a width, relative.

    With normalized weights p and a parameter's offsets z in sigma, these are
    sqrt(sum p^2 z^2) and sqrt(sum p^2 (z^2 - 1)^2) / 2.
    """
    probabilities = weights / weights.sum()
    mean_error = 0.0
    width_error = 0.0
    for axes in np.array_split(parameter_axes, 1 + len(parameter_axes) // PARAMETER_BLOCK_SIZE):
        # To save memory, this one array becomes z^2 and then (z^2 - 1)^2 in place.
        values = points @ axes.T
        values -= probabilities @ values
        values *= values
        values /= probabilities @ values + 1e-300
        mean_error = max(mean_error, np.sqrt(probabilities**2 @ values).max())
        values -= 1
        values *= values
        width_error = max(width_error, np.sqrt(probabilities**2 @ values).max() / 2)
    return mean_error, width_error


def _truncate_weights(weights: Array, truncated_count: float) -> Array:
    """Lower the `truncated_count` largest of `weights`, (k,), to the next largest."""
    rank = min(int(truncated_count), len(weights) - 1)
    return weights.clip(max=np.partition(weights, -rank - 1)[-rank - 1] + 1e-300)


def _to_relative_weights(log_weights: Array) -> Array:
    return np.exp(log_weights - log_weights.max(initial=-np.inf))
