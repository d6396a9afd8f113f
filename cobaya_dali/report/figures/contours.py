"""The 1D marginal densities and 2D credible regions that a triangle plot draws."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib.path import Path
from scipy.ndimage import map_coordinates

from cobaya_dali.io.formats.samples_file import FisherMoments, NamedSamples, StoredPosteriors
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.report.summary.samples import to_mc_samples

# The posterior masses of the outer and the inner region.
CONTOUR_MASSES = (0.95, 0.68)
# Bins per axis of a 2D density: enough for a small panel, and far faster than GetDist's 256.
DENSITY_BINS = 96
# The density estimate accounts for a bound within this many sigma of the outermost sample.
MAX_BOUND_DISTANCE = 1.0
# The width, in sigma, with which two exactly dependent parameters are drawn.
MIN_CONTOUR_WIDTH = 1e-3
# The number of points on a Gaussian's density curve or ellipse.
CURVE_POINTS = 181
# A Gaussian's density curve extends this many sigma from its mean.
CURVE_SIGMAS = 5


@dataclass(frozen=True)
class ContourRegion:
    """A 2D region: its filled `area`, and its `outline` without the segments on a bound."""

    area: Path
    outline: Path

    @classmethod
    def from_grid(cls, x: Array, y: Array, values: Array, threshold: float) -> ContourRegion:
        """Trace the region where `values` exceeds `threshold`. The three arrays are (a, b)."""
        generator = contour_generator(
            x, y, values, fill_type="ChunkCombinedCode", line_type="ChunkCombinedCode"
        )
        return cls(
            area=_to_path(generator.filled(threshold, np.inf)),
            outline=_to_path(generator.lines(threshold)),
        )


def _to_path(contour: Any) -> Path:
    """Convert contourpy's single-chunk output, whose vertices are None if it is empty."""
    (vertices,), (codes,) = contour
    return Path(np.empty((0, 2)) if vertices is None else vertices, codes)


class GaussianContours:
    """The densities and regions of the Fisher Gaussian, in closed form."""

    def __init__(self, gaussian: FisherMoments) -> None:
        self.names = gaussian.names
        self._gaussian = gaussian

    def compute_density(self, name: str) -> tuple[Array, Array]:
        """Return a grid of one parameter, (k,), and its density there, with a maximum of 1."""
        index = self.names.index(name)
        z_scores = np.linspace(-CURVE_SIGMAS, CURVE_SIGMAS, CURVE_POINTS)
        std = np.sqrt(self._gaussian.covariance[index, index])
        return self._gaussian.mean[index] + std * z_scores, np.exp(-z_scores * z_scores / 2)

    def compute_regions(self, x_name: str, y_name: str) -> list[ContourRegion]:
        """Return the ellipse that contains each of `CONTOUR_MASSES`."""
        indices = [self.names.index(x_name), self.names.index(y_name)]
        covariance = self._gaussian.covariance[np.ix_(indices, indices)]
        std = np.sqrt(np.diag(covariance))
        # The 1-sigma ellipse is (std_x cos t, std_y cos(t + phase)), with cos(phase) = correlation.
        phase = np.arccos(np.clip(covariance[0, 1] / std.prod(), -1, 1))
        angles = np.linspace(0, 2 * np.pi, CURVE_POINTS)
        unit_ellipse = std * np.cos(angles[:, None] + [0, phase])
        # A 2D Gaussian has the mass 1 - exp(-r^2 / 2) within r sigma.
        radii = np.sqrt(-2 * np.log1p(-np.array(CONTOUR_MASSES)))
        center = self._gaussian.mean[indices]
        ellipses = [Path(center + radius * unit_ellipse, closed=True) for radius in radii]
        return [ContourRegion(ellipse, ellipse) for ellipse in ellipses]


@dataclass(frozen=True)
class _StandardizedColumn:
    """One parameter's samples, (k,), and its nearby bounds, in sigma from its mean.

    Without standardization, GetDist would treat a parameter with a large offset as a constant.
    """

    mean: float
    std: float
    values: Array
    bounds: list[float | None]

    @classmethod
    def from_samples(
        cls, values: Array, weights: Array, bounds: list[float | None]
    ) -> _StandardizedColumn:
        mean = float(np.average(values, weights=weights))
        std = float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
        nearby_bounds: list[float | None] = []
        for bound, extreme_value in zip(bounds, (values.min(), values.max())):
            if bound is not None and abs(bound - extreme_value) < MAX_BOUND_DISTANCE * std:
                nearby_bounds.append((bound - mean) / std)
            else:
                nearby_bounds.append(None)
        return cls(mean, std, (values - mean) / std, nearby_bounds)

    @property
    def is_bounded(self) -> bool:
        return self.bounds != [None, None]


class SampledContours:
    """The densities and regions of one `kind` of samples, from GetDist's kernel estimates."""

    def __init__(self, posteriors: StoredPosteriors, kind: str) -> None:
        self._posteriors = posteriors
        self._chain = posteriors.chains[kind]
        self._get_column = cache(self._standardize_column)
        self.names = list(self._chain.columns)

    def _standardize_column(self, name: str) -> _StandardizedColumn:
        return _StandardizedColumn.from_samples(
            self._chain.columns[name], self._chain.weights, self._posteriors.get_bounds(name)
        )

    def compute_density(self, name: str) -> tuple[Array, Array]:
        """Return a grid of one parameter, (k,), and its density there, with a maximum of 1."""
        column = self._get_column(name)
        samples = NamedSamples({"x": column.values}, self._chain.weights)
        mc_samples = to_mc_samples(samples, {"x": column.bounds}, ["x"])
        # GetDist logs its smoothing choices to the root logger.
        with suppress_logging(logging.WARNING):
            density = mc_samples.get1DDensity("x")
        return column.mean + column.std * density.x, density.P

    def compute_regions(self, x_name: str, y_name: str) -> list[ContourRegion]:
        """Return the highest-density region that contains each of `CONTOUR_MASSES`.

        A strong correlation would need a far finer grid, so the density is estimated for x and
        the residual y - slope * x. That shear would tilt a bound on y, so the parameters are
        swapped if y is bounded, and the slope is zero if both are.
        """
        x = self._get_column(x_name)
        y = self._get_column(y_name)
        weights = self._chain.weights
        is_swapped = y.is_bounded
        if is_swapped:
            x, y = y, x
        slope = 0.0 if y.is_bounded else np.average(x.values * y.values, weights=weights)
        residuals = y.values - slope * x.values
        if residuals.std() < MIN_CONTOUR_WIDTH:
            residuals = np.random.default_rng(0).normal(residuals, MIN_CONTOUR_WIDTH)
        samples = NamedSamples({"x": x.values, "y": residuals}, weights)
        mc_samples = to_mc_samples(samples, {"x": x.bounds, "y": y.bounds}, ["x", "y"])
        with suppress_logging(logging.WARNING):
            density = mc_samples.get2DDensity("x", "y", fine_bins_2D=DENSITY_BINS)

        x_grid, residual_grid = np.meshgrid(density.x, density.y)
        grids = (x.mean + x.std * x_grid, y.mean + y.std * (residual_grid + slope * x_grid))
        horizontal, vertical = reversed(grids) if is_swapped else grids

        # Smoothing widens the density, so the thresholds are quantiles over the samples.
        coordinates = [_to_grid_units(residuals, density.y), _to_grid_units(x.values, density.x)]
        sample_densities = map_coordinates(density.P, coordinates, order=1, mode="nearest")
        thresholds = np.quantile(
            sample_densities, 1 - np.array(CONTOUR_MASSES), weights=weights, method="inverted_cdf"
        )
        return [
            ContourRegion.from_grid(horizontal, vertical, density.P, threshold)
            for threshold in thresholds
        ]


def _to_grid_units(values: Array, grid: Array) -> Array:
    """Return the fractional index of each of `values` in a uniform `grid`."""
    return (values - grid[0]) / (grid[1] - grid[0])


Contours = GaussianContours | SampledContours


def build_contours(posteriors: StoredPosteriors) -> dict[str, Contours]:
    """Return the contours of each kind of posterior that can be drawn, best first."""
    contours: dict[str, Contours] = {
        kind: SampledContours(posteriors, kind) for kind in posteriors.chains
    }
    if posteriors.fisher.names:
        contours["fisher"] = GaussianContours(posteriors.fisher)
    return contours
