"""Credible intervals from weighted samples, with no smoothing."""

from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array

# An interval for the mass p may hold p +- MASS_TOLERANCE sqrt(p (1 - p)): 68 +- 1.4% or
# 95 +- 0.65%. For a Gaussian that moves each end by under 0.06 sigma.
MASS_TOLERANCE = 0.03
# Equal tails are preferred unless the shortest interval is shorter by more than this fraction.
EQUAL_TAILS_TOLERANCE = 0.05
# The number of lower-tail masses among which the shortest interval is chosen. An odd count puts
# equal tails in the middle.
TAIL_CANDIDATES = 201


@dataclass(frozen=True)
class Interval:
    """A credible interval, whose `kind` is 'two-sided', 'upper', 'lower' or 'none'."""

    lower: float
    upper: float
    kind: str


def verify_interval(interval: Interval, values: Array, weights: Array, mass: float) -> Interval:
    """Return `interval` if it holds `mass` of the weighted `values`, (k,), or else one that does.

    A kernel density estimate oversmooths a skewed or multimodal posterior, and so its limits can
    hold far more.
    """
    is_inside = (values >= interval.lower) & (values <= interval.upper)
    mass_error = weights[is_inside].sum() / weights.sum() - mass
    if interval.kind == "none" or abs(mass_error) <= MASS_TOLERANCE * np.sqrt(mass * (1 - mass)):
        return interval
    if interval.kind == "upper":
        return replace(interval, upper=float(_compute_quantiles(values, weights, mass)))
    if interval.kind == "lower":
        return replace(interval, lower=float(_compute_quantiles(values, weights, 1 - mass)))
    return compute_shortest_interval(values, weights, mass)


def compute_shortest_interval(values: Array, weights: Array, mass: float) -> Interval:
    """Return the shortest interval that holds `mass` of the weighted `values`, (k,)."""
    tail_masses = np.linspace(0, 1 - mass, TAIL_CANDIDATES)
    cumulative_masses = np.array([tail_masses, tail_masses + mass]).clip(0, 1)
    lower, upper = _compute_quantiles(values, weights, cumulative_masses)
    widths = upper - lower
    index = TAIL_CANDIDATES // 2
    if widths.min() < (1 - EQUAL_TAILS_TOLERANCE) * widths[index]:
        index = int(widths.argmin())
    return Interval(float(lower[index]), float(upper[index]), "two-sided")


def _compute_quantiles(values: Array, weights: Array, masses: Array | float) -> Array:
    return np.quantile(values, masses, weights=weights, method="inverted_cdf")
