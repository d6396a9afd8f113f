"""Bands of multipoles: flat averages, or the nodes of a quadrature over all multipoles."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from cobaya_dali.numerics.arrays import Array

# Empirical: the spacing of nodes as a fraction of the multipole, below the maximum spacing.
RELATIVE_NODE_SPACING = 0.1
# The maximum spacing for interpolation: a tenth of the distance between acoustic peaks.
MAX_INTERPOLATION_SPACING = 30
# Empirical: the maximum spacing for a sum, which needs fewer nodes than an interpolation.
MAX_QUADRATURE_SPACING = 40
# Empirical: the minimum number of nodes in a range that has as many multipoles.
MIN_NODE_COUNT = 6

# The first and last multipole, both inclusive, of each spectrum.
type EllRanges = Mapping[str, tuple[int, int]]


def select_nodes(first: int, last: int, max_spacing: int = MAX_INTERPOLATION_SPACING) -> Array:
    """Return increasing multipoles from `first` to `last`, between which spectra are smooth."""
    ell = np.arange(first, last + 1)
    spacing = (RELATIVE_NODE_SPACING * ell[1:]).clip(1, max_spacing)
    cumulative_count = np.append(0, np.cumsum(1 / spacing))
    node_count = max(int(np.ceil(cumulative_count[-1])) + 1, MIN_NODE_COUNT)
    positions = np.linspace(0, cumulative_count[-1], node_count)
    return np.unique(np.interp(positions, cumulative_count, ell).round().astype(int))


def build_spline_basis(knots: Array) -> Array:
    """Return the matrix that interpolates from `knots` to every multipole that they span.

    The interpolant is a cubic spline, and the shape is (ell_count, knot_count).
    """
    if len(knots) == 1:
        return np.ones((1, 1))
    return CubicSpline(knots, np.eye(len(knots)))(np.arange(knots[0], knots[-1] + 1))


def list_range_edges(ell_ranges: Mapping[Any, tuple[int, int]]) -> list[int]:
    """Return the sorted multipoles at which a range starts, or that follow the end of one."""
    return sorted({edge for first, last in ell_ranges.values() for edge in (first, last + 1)})


@dataclass(frozen=True)
class Bands:
    """A sequence of multipole bands.

    Attributes
    ----------
    first, last : (band_count,) arrays
        The inclusive multipoles of each band.
    mode_counts : (band_count,) array
        The number of full-sky modes, sum (2l + 1), that each band represents.
    """

    first: Array
    last: Array
    mode_counts: Array

    @classmethod
    def from_edges(cls, edges: Sequence[int]) -> Bands:
        """Build the bands that run from `edges[i] + 1` to `edges[i + 1]`."""
        first = np.array(edges[:-1]) + 1
        last = np.array(edges[1:])
        return cls(first, last, (last + 1.0) ** 2 - first**2)

    @classmethod
    def from_multipoles(cls, ell: Array) -> Bands:
        """Build one band for each multipole in `ell`."""
        return cls(ell, ell, 2 * ell + 1)

    @classmethod
    def from_ranges(
        cls, ell_ranges: Mapping[Any, tuple[int, int]], max_spacing: int = MAX_QUADRATURE_SPACING
    ) -> Bands:
        """Build single-multipole bands that form a quadrature over each of `ell_ranges`.

        For a smooth f, sum_b mode_counts[b] f(l_b) approximates sum_l (2l + 1) f(l).
        """
        segment_nodes = []
        mode_counts = []
        for start, stop in itertools.pairwise(list_range_edges(ell_ranges)):
            nodes = select_nodes(start, stop - 1, max_spacing)
            segment_nodes.append(nodes)
            mode_counts.append((2 * np.arange(start, stop) + 1) @ build_spline_basis(nodes))
        ell = np.concatenate(segment_nodes)
        return cls(ell, ell.copy(), np.concatenate(mode_counts))

    def is_within(self, first: int, last: int) -> Array:
        """Return a mask, (band_count,), of the bands that lie entirely in [first, last]."""
        return (self.first >= first) & (self.last <= last)

    def __getitem__(self, selection: Array) -> Bands:
        return Bands(self.first[selection], self.last[selection], self.mode_counts[selection])

    def __len__(self) -> int:
        return len(self.first)

    @property
    def widths(self) -> Array:
        """The number of multipoles in each band."""
        return self.last + 1 - self.first

    @cached_property
    def multipoles(self) -> Array:
        """The multipoles of all bands, concatenated."""
        widths = self.widths
        return np.arange(widths.sum()) + np.repeat(self.last + 1 - np.cumsum(widths), widths)

    def average_values(self, values: Array) -> Array:
        """Average `values` at `multipoles` in each band: (..., ell_count) -> (..., band_count)."""
        if values.shape[-1] == len(self):
            return values
        widths = self.widths
        return np.add.reduceat(values, np.cumsum(widths) - widths, axis=-1) / widths
