"""Samples of a posterior or of its surrogate model, with the values computed at each sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.sampling.moments import MomentChange
from cobaya_dali.sampling.sampler import SamplerConfig, sample_posterior
from cobaya_dali.sampling.weighted_samples import WeightedSamples, compute_effective_size

#: Maps points, (k, n), to -2 ln posterior, (k,), and scores, as `Problem.evaluate_posterior` does.
type Density = Callable[[Array], tuple[Array, Array]]

# This many random projections identify a point, in far less memory than its coordinates.
MAX_KEY_PROJECTIONS = 6
# Two samples agree if each moment differs by under this many Monte Carlo errors (empirical),
MAX_MOMENT_DIFFERENCE_ERRORS = 5
# plus this absolute margin, in standard deviations or as a fraction of a width (empirical).
MOMENT_DIFFERENCE_MARGIN = 0.1


@dataclass(frozen=True)
class EvaluatedSamples:
    """Samples of a posterior raised to the power 1 / `temperature`.

    Attributes
    ----------
    all_samples : WeightedSamples
        Everything that the sampler returned.
    rows : WeightedSamples
        A thinned subset of k samples.
    chi2 : (k,) array
        -2 ln posterior at each row, at a temperature of one.
    scores : (k, t + j) array
        The chi-square of each of t likelihoods at each row, followed by j derived outputs.
    """

    all_samples: WeightedSamples
    rows: WeightedSamples
    chi2: Array
    scores: Array
    temperature: float

    @classmethod
    def from_density(
        cls,
        density: Density,
        modes: Sequence[GaussianApproximation],
        initial_samples: Sequence[WeightedSamples],
        rng: np.random.Generator,
        config: SamplerConfig,
        max_rows: int,
        temperature: float = 1.0,
    ) -> EvaluatedSamples:
        """Sample `density`, with a first proposal built from `modes` and `initial_samples`."""
        main_mode = modes[0]
        dimension = len(main_mode.mean)
        projection_shape = dimension, min(dimension, MAX_KEY_PROJECTIONS)
        projections = np.random.default_rng(0).normal(size=projection_shape)
        evaluations: list[tuple[Array, Array, Array]] = []

        def compute_keys(points: Array) -> Array:
            return (points - main_mode.mean) / main_mode.std @ projections

        def compute_tempered_chi2(points: Array) -> Array:
            chi2, scores = density(points)
            is_finite = np.isfinite(chi2)
            keys = compute_keys(points[is_finite])
            evaluations.append((keys, chi2[is_finite], scores[is_finite]))
            return chi2 / temperature

        tempered_modes = [
            GaussianApproximation(mode.mean, temperature * mode.covariance) for mode in modes
        ]
        all_samples = sample_posterior(
            compute_tempered_chi2, tempered_modes, rng, config, list(initial_samples)
        )
        rows = all_samples.thin_rows(max_rows)
        # The sampler's change of coordinates rounds its points, so an exact lookup would fail.
        keys, chi2, scores = map(np.concatenate, zip(*evaluations))
        tree = KDTree(keys, balanced_tree=False, compact_nodes=False)
        indices = tree.query(compute_keys(rows.points))[1]
        return cls(all_samples, rows, chi2[indices], scores[indices], temperature)

    @classmethod
    def from_point(cls, point: Array) -> EvaluatedSamples:
        """Return a sample whose only row is `point`, (n,), with zero chi-square and no scores."""
        rows = WeightedSamples(point[None], np.ones(1), 1.0, 1.0)
        return cls(rows, rows, np.zeros(1), np.empty((1, 0)), 1.0)

    @property
    def points(self) -> Array:
        """The point of each row, (k, n)."""
        return self.rows.points

    @property
    def best_point(self) -> Array:
        """The point with the lowest chi-square, (n,)."""
        return self.points[self.chi2.argmin()]

    @cached_property
    def delta_chi2(self) -> Array:
        """The chi-square of each row above that of the best row, (k,)."""
        return self.chi2 - self.chi2.min()

    @cached_property
    def posterior(self) -> WeightedSamples:
        """The rows, reweighted to a temperature of one. The weights sum to one."""
        weights = self.rows.weights * np.exp(-self.delta_chi2 * (1 - 1 / self.temperature) / 2)
        size_ratio = compute_effective_size(self.rows.weights) / compute_effective_size(weights)
        error_factor = np.sqrt(size_ratio)
        return replace(
            self.rows,
            weights=weights / weights.sum(),
            mean_error=error_factor * self.rows.mean_error,
            width_error=error_factor * self.rows.width_error,
        )

    def is_consistent_with(self, other: EvaluatedSamples) -> bool:
        """Return whether the means and widths of both posteriors agree within their errors."""
        first = self.posterior
        second = other.posterior
        errors = np.hypot(
            [first.mean_error, first.width_error], [second.mean_error, second.width_error]
        )
        limits = MAX_MOMENT_DIFFERENCE_ERRORS * errors + MOMENT_DIFFERENCE_MARGIN
        return bool((MomentChange.from_moments(first, second).max_changes < limits).all())
