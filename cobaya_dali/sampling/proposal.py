"""Proposal distributions: normalized densities from which the sampler draws."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from cobaya_dali.numerics.arrays import Array, apply_in_chunks
from cobaya_dali.sampling.mixture import GaussianMixture
from cobaya_dali.sampling.triangular_map import TriangularMap

# Cost limit on the components of a fitted mixture.
MAX_COMPONENTS = 16
# Empirical: above this efficiency, in up to ten dimensions, more components cost more than they
# gain.
TARGET_EFFICIENCY = 0.6
# Empirical: the weight of the wide components that cover the tails of a fitted proposal.
WIDE_WEIGHT_FRACTION = 0.15


@dataclass(frozen=True)
class Proposal:
    """A Gaussian mixture, optionally in the coordinates of a triangular map.

    `mode_count` is the number of separate posterior modes that it is known to cover.
    """

    mixture: GaussianMixture
    triangular_map: TriangularMap | None = None
    mode_count: int = 1

    @classmethod
    def from_modes(cls, means: Array, covariances: Array) -> Proposal:
        """Build a heavy-tailed mixture at c modes, with shapes (c, n) and (c, n, n)."""
        mode_count, dimension = means.shape
        mixture = GaussianMixture(np.ones(mode_count), means, covariances)
        mixture = mixture.add_wide_components(0.2, _compute_wide_variance_factor(dimension))
        mixture = mixture.add_wide_components(0.05, 1 + 24 / dimension)
        return cls(mixture, None, mode_count)

    @classmethod
    def from_points(
        cls,
        points: Array,
        component_count: int,
        parameter_axes: Array | None,
        rng: np.random.Generator,
    ) -> Proposal:
        """Fit a proposal to equally weighted `points`, (k, n).

        Unless `parameter_axes` is None, a triangular map is fitted first; see
        `TriangularMap.from_best_ordering`.
        """
        dimension = points.shape[1]
        triangular_map = None
        if parameter_axes is not None and dimension != 1:
            triangular_map = TriangularMap.from_best_ordering(points, parameter_axes)
            points = triangular_map.transform(points)
        mixture = GaussianMixture.from_points(points, component_count, rng)
        variance_factor = _compute_wide_variance_factor(dimension)
        mixture = mixture.add_wide_components(WIDE_WEIGHT_FRACTION, variance_factor)
        return cls(mixture, triangular_map)

    def shrink_components(self, factor: float) -> Proposal:
        """Return a copy with each component's standard deviations divided by `factor`."""
        covariances = self.mixture.covariances / factor**2
        mixture = GaussianMixture(self.mixture.weights, self.mixture.means, covariances)
        return replace(self, mixture=mixture)

    def transform(self, points: Array) -> Array:
        """Map `points`, (k, n), to the mixture's coordinates."""
        return self.triangular_map.transform(points) if self.triangular_map else points

    def inverse_transform(self, points: Array) -> Array:
        """Map `points`, (k, n), back from the mixture's coordinates."""
        return self.triangular_map.inverse_transform(points) if self.triangular_map else points

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw (count, n) points from a scrambled Sobol sequence, which reduces the variance."""
        mixture = self.mixture
        sequence = qmc.Sobol(mixture.means.shape[1] + 1, seed=rng)
        # SciPy warns if the size of the first draw is not a power of two.
        uniforms = np.vstack([sequence.random(1), sequence.random(count - 1)])
        component_indices = mixture.select_components(uniforms[:, 0])
        # Half of the sequence's resolution is added, so that no value maps to minus infinity.
        normals = ndtri(uniforms[:, 1:] + 2.0**-31)
        return self.inverse_transform(
            mixture.means[component_indices] + mixture.transform_normals(component_indices, normals)
        )

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density: (k, n) -> (k,)."""

        def evaluate_chunk(chunk: Array) -> Array:
            return self.mixture.evaluate_density(self.transform(chunk))[0]

        log_density = apply_in_chunks(evaluate_chunk, points, 256)
        log_density[np.isnan(log_density)] = -np.inf
        return log_density + (self.triangular_map.log_jacobian if self.triangular_map else 0)


@dataclass(frozen=True)
class UnitCubeProposal:
    """The uniform distribution on a unit cube that may contain up to `mode_count` modes."""

    dimension: int
    mode_count: int

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Draw (count, n) points."""
        return rng.random((count, self.dimension))

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density: (k, n) -> (k,)."""
        return np.where(((points >= 0) & (points <= 1)).all(axis=1), 0.0, -np.inf)


def compute_target_efficiency(dimension: int) -> float:
    """Return the efficiency above which a proposal gets no more components.

    It falls with `dimension`, which lowers any proposal's efficiency and makes large ones overfit.
    """
    return TARGET_EFFICIENCY * min(1, np.sqrt(10 / dimension))


def choose_component_count(
    component_count: int, efficiency: float, point_count: int, dimension: int
) -> int:
    """Return the number of components for the next mixture, to be fitted to `point_count` points.

    `component_count` and `efficiency` are those of the previous mixture.
    """
    if efficiency >= compute_target_efficiency(dimension):
        return component_count
    # A component has n (n + 3) / 2 free parameters, and each requires 8 points.
    supported_count = point_count // (4 * dimension * (dimension + 3))
    min_count = 2 if dimension <= 30 else 1
    return min(4 * component_count, MAX_COMPONENTS, max(supported_count, min_count))


def _compute_wide_variance_factor(dimension: int) -> float:
    return 1 + 4 / np.sqrt(dimension)
