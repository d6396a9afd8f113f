"""Whether a prior has a peak of its own, found from its values alone.

All priors are tested alike, so a `truncnorm` distribution and the same density written as a
`prior:` entry get the same class. Here chi-square is -2 ln prior, a function (k, m) -> (k,) of
the prior's own m arguments.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.numerics.arrays import Array, BatchFunction

# All these values are empirical.

# A step is sized so that chi-square changes over three steps by at least this value,
MIN_STEP_CHANGE = 0.05
# and by less than this one.
MAX_STEP_CHANGE = 1.0
# The search for it starts at this fraction of the argument, or at this value for zero.
INITIAL_STEP = 1e-3
# It multiplies or divides the step by 4 until the target is bracketed, and then bisects.
MAX_STEP_ITERATIONS = 40
# Changes in chi-square below this are rounding error.
ROUNDING_ERROR = 1e-10
# A quadratic is exact if it extrapolates to this fraction of its second-order term.
QUADRATIC_TOLERANCE = 1e-4
# The simplex search may use this many evaluations for each argument.
EVALUATIONS_PER_ARGUMENT = 400
# Stationarity at the end of the support is tested over this fraction of a step.
SLOPE_STEP = 0.03
# At a peak, such a step lowers chi-square by less than this,
MAX_DESCENT = 1e-6
# and is at least this fraction of the argument. A shorter one marks a singularity.
MIN_RELATIVE_STEP = 1e-14


@dataclass(frozen=True)
class PriorPeak:
    """The minimum `chi2`, and a `point`, (m,), inside the support that is at or near it.

    The peak of a truncated Gaussian may lie outside the support.
    """

    point: Array
    chi2: float
    is_gaussian: bool


def build_measurement_chi2(chi2: BatchFunction, start: Array) -> BatchFunction | None:
    """Return the part of a prior that stands for a measurement, shifted to zero at its peak.

    Returns None if the prior only bounds the range. `start`, (m,), is a point in its support.
    If it has a peak in only some arguments, as the product of a Gaussian and a Jeffreys prior
    does, its dependence on the others is subtracted.
    """
    peak = find_prior_peak(chi2, start)
    if peak is not None:
        return lambda arguments: chi2(arguments) - peak.chi2
    if len(start) == 1:
        return None
    axes, partial_peak = _find_peaked_axes(chi2, start)
    if partial_peak is None:
        return None
    anchor = start.copy()
    anchor[axes] = partial_peak.point
    anchor_chi2 = chi2(anchor[None])[0]

    def compute_chi2(arguments: Array) -> Array:
        anchored = arguments.copy()
        anchored[:, axes] = anchor[axes]
        baseline = np.nan_to_num(chi2(anchored) - anchor_chi2, posinf=0)
        return chi2(arguments) - baseline - partial_peak.chi2

    return compute_chi2


def find_prior_peak(chi2: BatchFunction, start: Array) -> PriorPeak | None:
    """Return the stationary minimum of `chi2`, or None if it is constant or monotonic."""
    if np.isinf(chi2(start[None])[0]):
        return None
    steps, is_varying = _select_steps(chi2, start)
    if not is_varying.any():
        return None
    return _fit_gaussian(chi2, start, steps) or _search_peak(chi2, start, steps)


def find_conditional_peak(chi2: BatchFunction, start: Array, axes: list[int]) -> PriorPeak | None:
    """Return the peak in the arguments `axes` alone, with the others as in `start`, (m,)."""
    return find_prior_peak(partial(_evaluate_along_axes, chi2, start, axes), start[axes])


def _find_peaked_axes(chi2: BatchFunction, start: Array) -> tuple[list[int], PriorPeak | None]:
    """Return a maximal set of arguments in which `chi2` has a peak, with that peak."""
    peaks = {axis: find_conditional_peak(chi2, start, [axis]) for axis in range(len(start))}
    candidates = {axis: peak for axis, peak in peaks.items() if peak is not None}
    selected_axes: list[int] = []
    selected_peak = None
    # Gaussian arguments come first, since a Gaussian has a conditional peak in its width too.
    for axis in sorted(candidates, key=lambda index: not candidates[index].is_gaussian):
        peak = find_conditional_peak(chi2, start, [*selected_axes, axis])
        if peak is not None:
            selected_axes.append(axis)
            selected_peak = peak
    return selected_axes, selected_peak


def _evaluate_along_axes(
    chi2: BatchFunction, start: Array, axes: list[int], values: Array
) -> Array:
    points = np.tile(start, (len(values), 1))
    points[:, axes] = values
    return chi2(points)


def _select_steps(chi2: BatchFunction, point: Array) -> tuple[Array, Array]:
    """Return signed steps into the support, (m,), and whether `chi2` varies along each, (m,)."""
    steps = np.empty(len(point))
    is_varying = np.empty(len(point), dtype=bool)
    for axis in range(len(point)):
        candidates = [_select_step(chi2, point, axis, sign) for sign in (1, -1)]
        step, change = max(candidates, key=lambda pair: (min(pair[1], MIN_STEP_CHANGE), pair[0]))
        is_varying[axis] = change > ROUNDING_ERROR
        steps[axis] = step if is_varying[axis] else _get_initial_step(point[axis])
    return steps, is_varying


def _get_initial_step(value: float) -> float:
    return INITIAL_STEP * (abs(value) or 1.0)


def _select_step(chi2: BatchFunction, point: Array, axis: int, sign: int) -> tuple[float, float]:
    """Return a step along one axis in one direction, and the change in `chi2` over three."""
    offsets = sign * np.outer(np.arange(1, 4), np.eye(len(point))[axis])
    central_chi2 = chi2(point[None])[0]
    step = _get_initial_step(point[axis])
    accepted_step = 0.0
    accepted_change = 0.0
    rejected_step = np.inf
    for _ in range(MAX_STEP_ITERATIONS):
        change = np.abs(chi2(point + step * offsets) - central_chi2).max()
        if change < MAX_STEP_CHANGE:
            accepted_step = step
            accepted_change = change
        else:
            rejected_step = step
        if accepted_change > MIN_STEP_CHANGE:
            break
        step = min(4 * accepted_step, (accepted_step + rejected_step) / 2) or step / 4
    return sign * accepted_step, accepted_change


def _fit_gaussian(chi2: BatchFunction, start: Array, steps: Array) -> PriorPeak | None:
    """Return the peak in closed form if `chi2` is exactly quadratic, wherever it is finite."""
    size = len(start)
    stencil = Stencil(np.zeros(size), np.ones(size), np.ones(size, dtype=bool), 2)
    test_offsets = 2.9 * np.vstack([np.eye(size), np.full(size, 1 / size)])
    stencil_chi2 = chi2(start + steps * stencil.points)
    test_chi2 = chi2(start + steps * test_offsets)
    if not (np.isfinite(stencil_chi2).all() and np.isfinite(test_chi2).all()):
        return None
    derivatives = stencil.compute_derivatives(stencil_chi2[:, None])[:, 0]
    gradient = derivatives[:size]
    hessian = derivatives[stencil.basis.get_index_tensor(2)]
    eigenvalues = np.linalg.eigvalsh(hessian)
    tolerance = QUADRATIC_TOLERANCE * eigenvalues[-1]
    errors = stencil_chi2[0] + stencil.basis(test_offsets) @ derivatives - test_chi2
    if eigenvalues[-1] < ROUNDING_ERROR or max(np.abs(errors).max(), -eigenvalues[0]) > tolerance:
        return None
    shift = -np.linalg.pinv(hessian, rtol=ROUNDING_ERROR, hermitian=True) @ gradient
    if np.abs(gradient + hessian @ shift).max() > tolerance:
        return None
    peak = start + steps * shift
    point = peak if np.isfinite(chi2(peak[None])[0]) else start
    return PriorPeak(point, float(stencil_chi2[0] + gradient @ shift / 2), is_gaussian=True)


def _search_peak(chi2: BatchFunction, start: Array, steps: Array) -> PriorPeak | None:
    """Return the peak by a simplex search, which tolerates kinks and infinite values."""
    size = len(start)
    search = minimize(
        lambda offset: chi2((start + steps * offset)[None])[0],
        np.zeros(size),
        method="Nelder-Mead",
        options={
            "initial_simplex": np.eye(size + 1, size, -1),
            "maxfev": EVALUATIONS_PER_ARGUMENT * size,
            "fatol": ROUNDING_ERROR,
        },
    )
    point = start + steps * search.x
    if not search.success or not _is_stationary(chi2, point):
        return None
    return PriorPeak(point, float(search.fun), is_gaussian=False)


def _is_stationary(chi2: BatchFunction, minimum: Array) -> bool:
    """Return False if `chi2` diverges at `minimum`, (m,), or falls until its support ends there."""
    offsets = SLOPE_STEP * _select_steps(chi2, minimum)[0]
    if (np.abs(offsets) < MIN_RELATIVE_STEP * np.abs(minimum)).any():
        return False
    central_chi2 = chi2(minimum[None])[0]
    backward, near, far = (
        chi2(minimum + multiple * np.diag(offsets)) - central_chi2 for multiple in (-1, 1, 2)
    )
    # Doubling the distance doubles a linear rise, and quadruples a quadratic one.
    has_zero_slope = np.isfinite(backward) | (far >= 3 * near)
    return bool((has_zero_slope & (np.minimum(backward, near) > -MAX_DESCENT)).all())
