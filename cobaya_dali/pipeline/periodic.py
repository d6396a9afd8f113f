"""The period over which each periodic parameter is fitted and reported: that about its mode."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.pipeline.expansion_point import ForecastStart
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem

# All these values are empirical.

# The search for the mode starts from the best of this many points around each period.
SCAN_POINT_COUNT = 8
# One point is a better mode than another if its chi-square is lower by this much.
MIN_CHI2_GAIN = 1.0
# A mode is off center if it is this fraction of a period from the middle of the range.
MAX_CENTER_OFFSET = 0.05
# A search that has moved this fraction of a period may have been stopped by the end of the range.
MAX_SEARCH_DISTANCE = 0.45
# A mode may lie this fraction of a period outside the range that the user gave.
MAX_RANGE_EXCESS = 1e-3


def scan_periods(problem: Problem, start: ForecastStart) -> ForecastStart:
    """Return `start` with each fitted periodic parameter at the best of a coarse grid."""
    priors = problem.priors
    point = start.point
    for axis in np.flatnonzero(priors.periodic_mask & start.is_free):
        points = np.tile(point, (SCAN_POINT_COUNT, 1))
        points[:, axis] += priors.periods[axis] * np.arange(SCAN_POINT_COUNT) / SCAN_POINT_COUNT
        points[1:] = priors.wrap_points(points[1:])
        chi2 = problem.compute_chi2(points)
        if chi2.min() < chi2[0] - MIN_CHI2_GAIN:
            point = points[chi2.argmin()]
    return replace(start, point=point)


def center_periods(problem: Problem, point: Array) -> Problem:
    """Return `problem` with the range of each periodic parameter centered on `point`, (n,)."""
    problem = replace(problem, priors=problem.priors.with_periods_centered_on(point))
    if not problem.derived_periods:
        return problem
    chi2_and_derived = problem.likelihoods.compute_chi2_and_derived(point[None], problem.source)
    values = problem.compute_derived(point[None], chi2_and_derived)
    ranges = dict(problem.derived_periods)
    for name, (lower, upper) in ranges.items():
        center = float(values[name][0])
        if np.isfinite(center):
            half_period = (upper - lower) / 2
            ranges[name] = (center - half_period, center + half_period)
    compute_derived = partial(_derive_within_ranges, problem.compute_derived, ranges)
    return replace(problem, compute_derived=compute_derived, derived_periods=ranges)


def wrap_into_ranges(
    columns: Mapping[str, Array], ranges: Mapping[str, tuple[float, float]]
) -> dict[str, Array]:
    """Return `columns` with each that has an entry in `ranges` moved into that period."""
    wrapped = dict(columns)
    for name, (lower, upper) in ranges.items():
        wrapped[name] = lower + (columns[name] - lower) % (upper - lower)
    return wrapped


def _derive_within_ranges(
    compute_derived: Callable[[Array, Array], dict[str, Array]],
    ranges: Mapping[str, tuple[float, float]],
    points: Array,
    chi2_and_derived: Array,
) -> dict[str, Array]:
    return wrap_into_ranges(compute_derived(points, chi2_and_derived), ranges)


def is_in_wrong_period(priors: Priors, start: ForecastStart, mode: Array) -> bool:
    """Return whether the search from `start` to `mode`, (n,), met or crossed the end of a range."""
    is_stopped = np.abs(mode - start.point) > MAX_SEARCH_DISTANCE * priors.periods
    excess = np.maximum(priors.lower - mode, mode - priors.upper)
    is_outside = excess > MAX_RANGE_EXCESS * priors.periods
    return bool((priors.periodic_mask & start.is_free & (is_stopped | is_outside)).any())


def is_off_center(problem: Problem, center: Array, mode: Array) -> bool:
    """Return whether `mode`, (n,), is better than `center`, (n,), and at another phase."""
    priors = problem.priors
    if not (np.abs(mode - center) > MAX_CENTER_OFFSET * priors.periods).any():
        return False
    center_chi2, mode_chi2 = problem.compute_chi2(np.array([center, mode]))
    return bool(mode_chi2 < center_chi2 - MIN_CHI2_GAIN)


def build_start_at_mode(priors: Priors, start: ForecastStart, mode: Array) -> ForecastStart:
    """Return a start at `mode`, (n,). A parameter that is not fitted keeps its phase."""
    fixed_values = priors.to_nearest_period(start.point, mode)
    return ForecastStart(np.where(start.is_free, mode, fixed_values), start.is_free)
