"""The comparison of an external chain with Fisher and DALI, with its Monte Carlo errors.

Shapes use k rows and n parameters.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh

from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array, invert_scaled, scale_to_unit_diagonal
from cobaya_dali.sampling.weighted_samples import WeightedSamples

# Values without a stated derivation are empirical.

# The number of consecutive batches for Monte Carlo errors. It must be divisible by 3.
BATCH_COUNT = 24
# The probabilities that Fisher's two marginal ellipses enclose.
ELLIPSE_PROBABILITIES = (0.68, 0.95)
# Each batch is thinned to at most this many rows for its quantiles.
MAX_QUANTILE_ROWS = 5000
# A chain has converged if the Gelman-Rubin statistic R - 1 is below this.
MAX_GELMAN_RUBIN = 0.1
# Chains are split so that R - 1 compares at least this many segments.
MIN_SEGMENT_COUNT = 4
# A chain is of another model if its mean is off by this many of the narrower sigma,
MAX_NARROW_SIGMAS = 50
# and also by this many of the wider sigma, of the chain's and Fisher's.
MAX_WIDE_SIGMAS = 5


@dataclass(frozen=True)
class ChainSamples:
    """A chain's rows, in the order of its files.

    Attributes
    ----------
    points, weights : (k, n) and (k,) arrays
    chain_lengths : list of int or None
        The row count of each Markov chain, or None if the rows are not from Markov chains.
    rejection_reason : str
        Why the chain cannot be used to assess Fisher, if the caller already knows; else empty.
    """

    points: Array
    weights: Array
    chain_lengths: list[int] | None
    rejection_reason: str = ""

    def require_near_fiducial(self, tensors: Tensors) -> None:
        """Raise InputError if the mean is further from the fiducial than curvature can explain."""
        chain = WeightedSamples(self.points, self.weights, 0.0, 0.0)
        ridge = 1e-12 * np.abs(np.diag(tensors.F)) + 1e-8 / (chain.std**2 + 1e-100)
        fisher_std = np.sqrt(np.abs(np.diag(invert_scaled(tensors.F + np.diag(ridge)))))
        distances = np.abs(chain.mean - tensors.fiducial)
        narrow_std, wide_std = np.sort([fisher_std, chain.std], 0)
        is_mismatched = distances > MAX_NARROW_SIGMAS * narrow_std
        is_mismatched &= distances > MAX_WIDE_SIGMAS * wide_std
        if is_mismatched.any():
            index = is_mismatched.argmax()
            raise InputError(
                f"chain: it has {tensors.parameters[index]} = {chain.mean[index]:.5g} +- "
                f"{chain.std[index]:.2g}, but the tensors have {tensors.fiducial[index]:.5g} +- "
                f"{fisher_std[index]:.2g}. That is a mismatch of units or of models, and no test "
                "of Fisher. `Tensors.transformed` changes units."
            )

    def compute_gelman_rubin(self) -> float:
        """Return the largest R - 1 over all directions, or zero if there are no Markov chains."""
        if self.chain_lengths is None:
            return 0.0
        samples = WeightedSamples(self.points, self.weights, 0.0, 0.0)
        standardized = (self.points - samples.mean) / (samples.std + 1e-300)
        chain_starts = np.cumsum(self.chain_lengths)[:-1]
        segments_per_chain = math.ceil(MIN_SEGMENT_COUNT / len(self.chain_lengths))
        segments = [
            WeightedSamples(standardized[rows], self.weights[rows], 0.0, 0.0)
            for chain_rows in np.split(np.arange(len(standardized)), chain_starts)
            for rows in np.array_split(chain_rows, segments_per_chain)
            if len(rows) > 1
        ]
        means = [segment.mean for segment in segments]
        between_covariance = np.atleast_2d(np.cov(means, rowvar=False))
        within_covariance = np.mean([segment.covariance for segment in segments], axis=0)
        ridge = 1e-9 * np.eye(standardized.shape[1])
        return float(eigvalsh(between_covariance, within_covariance + ridge)[-1])


@dataclass(frozen=True)
class ChainComparison:
    """Statistics of a chain, with their Monte Carlo errors.

    Attributes
    ----------
    errors : (4, n) array
        The errors of the mean, the standard deviation, and the lower and upper 68% limits.
    pairs : list
        The indices of each of q pairs of parameters.
    correlations : (2, q) array
        Each pair's correlation, then its error.
    ellipse_coverage : (2, 2, q) array
        The fraction of the chain within Fisher's 68% and 95% marginal ellipses, then its error.
    gelman_rubin : float
        The statistic R - 1.
    """

    samples: WeightedSamples
    errors: Array
    pairs: list[tuple[int, int]]
    correlations: Array
    ellipse_coverage: Array
    gelman_rubin: float

    @classmethod
    def from_chain(cls, chain: ChainSamples, posterior: DaliPosterior) -> ChainComparison:
        """Compare `chain` with Fisher's Gaussian in `posterior`, with errors from batch means."""
        points = chain.points
        weights = chain.weights
        if chain.chain_lengths is None:
            # A nested sampler sorts its rows by likelihood, so its batches would not be alike.
            permutation = np.random.default_rng(0).permutation(len(points))
            points = points[permutation]
            weights = weights[permutation]
        parameter_count = points.shape[1]
        pairs = list(itertools.combinations(range(parameter_count), 2))
        pair_indices = np.array(pairs, dtype=int).reshape(-1, 2).T
        first, second = pair_indices
        samples = WeightedSamples(points, weights, 0.0, 0.0)

        batches = list(
            zip(np.array_split(points, BATCH_COUNT), np.array_split(weights, BATCH_COUNT))
        )
        masses = np.array([batch_weights.sum() for _, batch_weights in batches])
        moments = np.array([_compute_moments(*batch, samples, pair_indices) for batch in batches])
        limits = np.array([_compute_limits(*batch) for batch in batches])
        coverage = np.array([_compute_coverage(*batch, posterior, pairs) for batch in batches])
        coverage = coverage.reshape(BATCH_COUNT, len(pairs), 2).transpose(0, 2, 1)

        means, squares, products = np.split(moments, [parameter_count, 2 * parameter_count], axis=1)
        mean_errors = _estimate_batch_error(means, masses)
        width_errors = _estimate_batch_error(squares, masses) / 2
        limit_errors = _estimate_batch_error(limits, masses).T
        correlations = scale_to_unit_diagonal(samples.covariance)[0][first, second]
        # Each batch's first-order effect on the correlation.
        influence = products - correlations * (squares[:, first] + squares[:, second]) / 2
        mean_coverage = np.tensordot(masses, coverage, 1) / masses.sum()
        return cls(
            WeightedSamples(
                points, weights, _get_max_error(mean_errors), _get_max_error(width_errors)
            ),
            np.vstack([mean_errors * samples.std, width_errors * samples.std, limit_errors]),
            pairs,
            np.array([correlations, _estimate_batch_error(influence, masses)]),
            np.array([mean_coverage, _estimate_batch_error(coverage, masses)]),
            chain.compute_gelman_rubin(),
        )


def _compute_moments(
    points: Array, weights: Array, full_chain: WeightedSamples, pair_indices: Array
) -> Array:
    """Return a batch's means, mean squares and mean products, in the units of `full_chain`.

    `pair_indices` is (2, q), and the result is (2n + q,).
    """
    first, second = pair_indices
    standardized = (points - full_chain.mean) / full_chain.std
    means = weights @ standardized / weights.sum()
    second_moments = (standardized.T * weights) @ standardized / weights.sum()
    return np.concatenate([means, np.diag(second_moments), second_moments[first, second]])


def _compute_limits(points: Array, weights: Array) -> list[Array]:
    """Return the central 68% interval, (2,), of each parameter in a batch."""
    stride = 1 + len(weights) // MAX_QUANTILE_ROWS
    weights = weights[::stride]
    limits = []
    for values in points[::stride].T:
        order = np.argsort(values)
        cumulative_mass = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
        limits.append(np.interp([0.16, 0.84], cumulative_mass, values[order]))
    return limits


def _compute_coverage(
    points: Array, weights: Array, posterior: DaliPosterior, pairs: list[tuple[int, int]]
) -> list[Array]:
    """Return the fraction of a batch inside each of Fisher's two ellipses, (2,), for each pair."""
    correlations = scale_to_unit_diagonal(posterior.covariance)[0]
    contour_chi2 = -2 * np.log1p(-np.array(ELLIPSE_PROBABILITIES))
    standardized = ((points - posterior.mean) / posterior.std).T.copy()
    coverage = []
    for first, second in pairs:
        x = standardized[first]
        y = standardized[second]
        correlation = correlations[first, second]
        chi2 = (x**2 + y**2 - 2 * correlation * x * y) / (1 - correlation**2)
        coverage.append((chi2 < contour_chi2[:, None]) @ weights / weights.sum())
    return coverage


def _get_max_error(errors: Array) -> float:
    """Return the largest of `errors`, with a floor that keeps the effective size finite."""
    return max(float(errors.max()), 1e-9)


def _estimate_batch_error(batch_values: Array, masses: Array) -> Array:
    """Return the standard error of the mean over the first axis, weighted by `masses`.

    The result is the larger of two estimates. The second merges the batches in threes, which
    detects slower autocorrelation.
    """
    fractions = (masses / masses.sum()).reshape(-1, *[1] * (batch_values.ndim - 1))
    deviations = fractions * (batch_values - (fractions * batch_values).sum(axis=0))
    estimates = []
    for count in (BATCH_COUNT, BATCH_COUNT // 3):
        merged = deviations.reshape(count, BATCH_COUNT // count, *deviations.shape[1:]).sum(axis=1)
        estimates.append(np.sqrt((merged**2).sum(axis=0) * count / (count - 1)))
    return np.maximum(*estimates)
