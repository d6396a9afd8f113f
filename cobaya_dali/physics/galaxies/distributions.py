"""The redshift distributions of tomographic bins."""

from collections.abc import Sequence

import numpy as np
from scipy.integrate import cumulative_trapezoid, trapezoid
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr

from cobaya_dali.numerics.arrays import Array

# Integrals over redshift stop where less than this fraction of every bin lies beyond.
NEGLIGIBLE_TAIL_FRACTION = 1e-5
# Gauss-Legendre nodes in each interval. Four integrate the square of a cubic exactly.
GAUSS_NODE_COUNT = 4


def compute_parent_distribution(z: Array, z0: float, alpha: float) -> Array:
    """Return n(z) proportional to z^2 exp(-(z / z0)^alpha), with unit area over `z`."""
    density = z**2 * np.exp(-((z / z0) ** alpha))
    return density / trapezoid(density, z)


def compute_quantile_edges(z: Array, density: Array, bin_count: int) -> Array:
    """Return the edges, (bin_count + 1,), of bins that hold equal fractions of `density`."""
    cumulative = cumulative_trapezoid(density, z, initial=0)
    return np.interp(np.linspace(0, cumulative[-1], bin_count + 1), cumulative, z)


def compute_bin_probabilities(z: Array, edges: Array, scatter: float, offset: float = 0.0) -> Array:
    """Return the probability, (bins, z), that a galaxy's photometric redshift is in each bin.

    The true redshift `z` minus the photometric one is Gaussian, with mean `offset` and standard
    deviation `scatter` (1 + z).
    """
    standardized_edges = (edges[:, None] - z + offset) / (scatter * (1 + z) + 1e-12)
    return np.diff(ndtr(standardized_edges), axis=0)


class RedshiftDistributions:
    """The n(z) of each bin, interpolated from `values`, (bins, z), and zero outside `z`.

    The normalization of `values` is arbitrary.

    Attributes
    ----------
    max_redshift : float
        The redshift above which no bin has galaxies.
    means : (bins,) array
        The mean redshift of each bin.
    square_integrals : (bins,) array
        The integral of n^2 dz, where that of n dz is 1.
    """

    def __init__(self, z: Array, values: Array) -> None:
        self._redshift_range = z[0], z[-1]
        densities = [PchipInterpolator(z, np.round(row / row.max(), 15)) for row in values]
        self._antiderivatives = [density.antiderivative() for density in densities]
        cumulative = np.array([antiderivative(z) for antiderivative in self._antiderivatives])
        totals = cumulative[:, -1:]
        # A noisy tail can be negative, so the cumulative distribution may cross 1 early.
        is_incomplete = (np.abs(cumulative / totals - 1) > NEGLIGIBLE_TAIL_FRACTION).any(axis=0)
        self.max_redshift = float(z[np.flatnonzero(is_incomplete)[-1] + 1])

        unit_nodes, unit_weights = np.polynomial.legendre.leggauss(GAUSS_NODE_COUNT)
        half_widths = np.diff(z)[:, None] / 2
        nodes = (z[:-1, None] + half_widths * (1 + unit_nodes)).ravel()
        weights = (half_widths * unit_weights).ravel()
        normalized = np.array([density(nodes) for density in densities]) / totals
        self.means = normalized @ (nodes * weights)
        self.square_integrals = normalized**2 @ weights

    def __len__(self) -> int:
        return len(self._antiderivatives)

    def compute_slice_fractions(self, edges: Array, shifts: Sequence[float]) -> Array:
        """Integrate each bin's n(z - shift) between consecutive `edges`.

        The result has shape (bins, slices), and each row sums to one.
        """
        cumulative = [
            antiderivative((edges - shift).clip(*self._redshift_range))
            for antiderivative, shift in zip(self._antiderivatives, shifts)
        ]
        counts = np.diff(cumulative, axis=1)
        return counts / counts.sum(axis=1, keepdims=True)
