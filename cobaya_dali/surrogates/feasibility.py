"""The feasibility boundary: the limit of the region in which the model evaluates successfully.

The boundary is fitted to the successful and failed points. It consists of constraints, each a
quadratic polynomial with p coefficients, and a point is feasible where all are positive. It is
stored as a (constraint_count, p) array, which is empty if no point has failed.

Most boundaries are a limit on one parameter, such as CAMB's limit on a derived H0. That form is
tried first, since it has one unknown where a general quadratic has dozens.
"""

import numpy as np
from scipy.optimize import linprog

from cobaya_dali.numerics.arrays import Array, BatchFunction, compute_squared_norm
from cobaya_dali.numerics.monomials import get_monomial_basis

# Empirical: prior scales of the constant, linear and quadratic terms, which favor a hyperplane.
COEFFICIENT_SCALES = (3.0, 1.0, 0.03)
# Iteration limit of the search for an analytic center.
MAX_NEWTON_STEPS = 80
# That search has converged once the squared Newton decrement is below this.
NEWTON_TOLERANCE = 1e-4
# Empirical: in more dimensions, no run has enough points to determine a quadratic constraint.
MAX_QUADRATIC_DIMENSION = 24
# Cost limit on the constraints, excluding a limit on one parameter.
MAX_CONSTRAINTS = 6
# Empirical: a limit on one parameter is inferred only from more failures than this.
MIN_FAILURES_BEYOND_LIMIT = 8
# Empirical: iterations of the fit to a parameter's contour.
CONTOUR_ITERATIONS = 4
# Empirical: trial points in each of those iterations.
CONTOUR_POINT_COUNT = 1000
# Empirical: the scatter of the trial points around the successful points, in sigma.
CONTOUR_SCATTER = 0.1
# The allowed error of a fitted contour, in sigma. Such a slice has under 0.4% of a Gaussian's mass.
CONTOUR_TOLERANCE = 0.01


def fit_feasibility_boundary(
    points: Array, succeeded: Array, compute_parameters: BatchFunction | None = None
) -> Array:
    """Fit constraints, (constraint_count, p), that separate failed from successful points.

    Parameters
    ----------
    points : (N, s) array
        Whitened points.
    succeeded : (N,) bool array
    compute_parameters : function, optional
        The c parameters on which the boundary may be a simple limit: (k, s) -> (k, c).
    """
    dimension = points.shape[1]
    design = _build_design_matrix(points, _choose_order(dimension))
    scales = np.repeat(COEFFICIENT_SCALES, [1, dimension, design.shape[1] - 1 - dimension])
    design *= scales
    success_rows = design[succeeded]
    # The indices of the failures that no constraint excludes yet.
    remaining = np.flatnonzero(~succeeded)
    constraints: list[Array] = []
    if compute_parameters and len(remaining):
        limit_constraint = _fit_parameter_limit(points, succeeded, compute_parameters)
        if limit_constraint is not None:
            constraints.append(limit_constraint / scales)
            remaining = remaining[design[remaining] @ constraints[0] > CONTOUR_TOLERANCE]
    for _ in range(MAX_CONSTRAINTS):
        if not len(remaining):
            break
        # Each constraint excludes the most central failure, and as many neighbors as possible.
        central_failure = points[remaining[compute_squared_norm(points[remaining]).argmin()]]
        remaining = remaining[np.argsort(compute_squared_norm(points[remaining] - central_failure))]
        constraint, excluded_count = _exclude_first_failures(success_rows, design[remaining])
        remaining = remaining[excluded_count:]
        if constraint is not None:
            constraints.append(constraint)
            remaining = remaining[design[remaining] @ constraint > 0]
    return np.reshape(constraints, (len(constraints), len(scales))) * scales


def _exclude_first_failures(success_rows: Array, failure_rows: Array) -> tuple[Array | None, int]:
    """Return a constraint that excludes the first `count` failures, and `count`.

    The arguments are rows of the design matrix. `count` is halved until the rows are separable.
    The constraint is None if even the first failure is not separable.
    """
    count = len(failure_rows)
    while True:
        constraint = _find_analytic_center(np.vstack([success_rows, -failure_rows[:count]]))
        if constraint is not None or count <= 1:
            return constraint, count
        count //= 2


def _fit_parameter_limit(
    points: Array, succeeded: Array, compute_parameters: BatchFunction
) -> Array | None:
    """Return a constraint, (p,), along a contour of one parameter that most failures lie beyond.

    Its value is in units of that parameter's standard deviation over `points`. Return None if
    there is no such parameter, or if a quadratic cannot approximate the contour.
    """
    parameters = compute_parameters(points)
    # A lower limit on a parameter is an upper limit on its negative.
    signed = np.hstack([parameters, -parameters])
    is_beyond = signed[~succeeded] > signed[succeeded].max(axis=0)
    is_beyond &= np.isfinite(signed).all(axis=0)
    column = int(is_beyond.sum(axis=0).argmax())
    # For a boundary of any orientation, a few failures exceed the range of some parameter.
    if is_beyond[:, column].sum() <= max(len(is_beyond) / 2, MIN_FAILURES_BEYOND_LIMIT):
        return None
    values = signed[:, column]
    limit = (values[succeeded].max() + values[~succeeded][is_beyond[:, column]].min()) / 2

    def compute_distance_to_limit(trial_points: Array) -> Array:
        trial_parameters = compute_parameters(trial_points)
        trial_values = np.hstack([trial_parameters, -trial_parameters])[:, column]
        return (limit - trial_values) / values.std()

    constraint = _fit_zero_contour(compute_distance_to_limit, points[succeeded])
    # The quadratic only approximates the contour, so it is shifted to include every success.
    min_margin = compute_feasibility_margin(constraint[None], points[succeeded]).min()
    shift = max(CONTOUR_TOLERANCE / 100 - min_margin, 0)
    constraint[0] += shift
    return constraint if shift < CONTOUR_TOLERANCE else None


def _fit_zero_contour(function: BatchFunction, points: Array) -> Array:
    """Fit a constraint, (p,), to the zero contour of `function` near `points`, (N, s).

    `function` must be smooth and of order unity. Each iteration projects the trial points onto
    the fitted contour, where they have the largest weight in the next fit.
    """
    rng = np.random.default_rng(0)
    order = _choose_order(points.shape[1])
    trial_points = rng.normal(rng.choice(points, CONTOUR_POINT_COUNT), CONTOUR_SCATTER)
    evaluated_points = trial_points[:0]
    values = np.empty(0)
    for _ in range(CONTOUR_ITERATIONS):
        evaluated_points = np.vstack([evaluated_points, trial_points])
        values = np.concatenate([values, function(trial_points)])
        weights = 1 / (np.abs(values) + CONTOUR_TOLERANCE / 3)
        weighted_design = _build_design_matrix(evaluated_points, order) * weights[:, None]
        constraint = np.linalg.lstsq(weighted_design, values * weights)[0]
        steps = compute_steps_to_boundary(constraint[None], trial_points)
        trial_points = trial_points + steps * (compute_squared_norm(steps) < 1)[:, None]
    return constraint


def _find_analytic_center(rows: Array) -> Array | None:
    """Return the analytic center, (p,), of all w with rows @ w > 0, or None if there is no such w.

    A linear program finds the feasible w of smallest L1 norm. From there, Newton's method
    maximizes sum ln(rows @ w) - |w|^2 / 2.
    """
    row_count, p = rows.shape
    solution = linprog(np.ones(2 * p), np.hstack([-rows, rows]), -np.ones(row_count))
    if not solution.success:
        return None
    w = solution.x[:p] - solution.x[p:]
    if (rows @ w <= 0).any():
        return None
    w *= np.sqrt(row_count) / np.linalg.norm(w)
    for _ in range(MAX_NEWTON_STEPS):
        jacobian = rows / (rows @ w)[:, None]
        # Least squares keeps the precision that the normal equations lose when margins are small.
        right_side = np.concatenate([np.ones(row_count), -w])
        step = np.linalg.lstsq(np.vstack([jacobian, np.eye(p)]), right_side, rcond=None)[0]
        relative_changes = jacobian @ step
        # The step is damped so that no margin falls by more than half.
        w += step / max(1, -2 * relative_changes.min())
        if compute_squared_norm(relative_changes) + step @ step < NEWTON_TOLERANCE:
            break
    return w


def compute_feasibility_margin(boundary: Array, points: Array) -> Array:
    """Return the smallest constraint value at whitened `points`: (k, s) -> (k,).

    It is positive at feasible points, zero on the boundary, and infinite if `boundary` is empty.
    """
    if not boundary.size:
        return np.full(len(points), np.inf)
    return _evaluate_constraints(boundary, points).min(axis=1)


def compute_steps_to_boundary(boundary: Array, points: Array) -> Array:
    """Return the first-order step from each point to its nearest constraint: (k, s) -> (k, s)."""
    # Central differences are exact for a quadratic, for any step size.
    derivatives = [
        _evaluate_constraints(boundary, points + offset)
        - _evaluate_constraints(boundary, points - offset)
        for offset in np.eye(points.shape[1]) / 2
    ]
    gradients = np.stack(derivatives, -1)
    values = _evaluate_constraints(boundary, points)
    steps = -gradients * (values / (compute_squared_norm(gradients) + 1e-300))[..., None]
    return steps[np.arange(len(points)), compute_squared_norm(steps).argmin(axis=1)]


def _evaluate_constraints(boundary: Array, points: Array) -> Array:
    """Return the value of every constraint: (k, s) -> (k, constraint_count)."""
    order = 2 if boundary.shape[1] > 1 + points.shape[1] else 1
    return _build_design_matrix(points, order) @ boundary.T


def _choose_order(dimension: int) -> int:
    return 2 if dimension <= MAX_QUADRATIC_DIMENSION else 1


def _build_design_matrix(points: Array, order: int) -> Array:
    """Return a constant column and the monomials up to `order`: (k, s) -> (k, p)."""
    basis = get_monomial_basis(points.shape[1], order)
    return np.hstack([np.ones((len(points), 1)), basis(points)])
