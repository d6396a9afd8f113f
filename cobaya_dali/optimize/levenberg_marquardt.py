"""Minimization of -2 ln posterior by the Levenberg-Marquardt method, within the prior bounds.

A gain is a decrease in chi-square.
"""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.errors import TheoryError
from cobaya_dali.numerics.arrays import Array, make_positive_definite, scale_to_unit_diagonal
from cobaya_dali.problem.problem import Problem

# Values without a stated derivation are empirical.

# The search has converged when the expected gain of an undamped step is below this.
DEFAULT_CHI2_TOLERANCE = 1e-7
# Limit on the accepted steps.
DEFAULT_MAX_ITERATIONS = 100
# If a step with an expected gain below this fails, the theory's noise is taken to be the cause.
MAX_NOISE_GAIN = 1e-3
# Progress stagnates along a feasibility boundary, so a blocked step that gains less is the last.
MIN_BLOCKED_GAIN = 0.01
# Values added in turn to the eigenvalues of the Fisher matrix, scaled to a unit diagonal.
DAMPINGS = np.concatenate([[0], np.logspace(-6, 4, 11)])
# From this many parameters, a logp-only term's Hessian is reused while it predicts the gain well.
MIN_PARAMETERS_FOR_REUSE = 6
# Theories can be discontinuous on a bound, so the search stays this fraction of a step inside.
BOUND_MARGIN = 1 / 256
# Points are snapped to a grid of this fraction of a step, so that rounding cannot change them.
GRID_SPACING = 1 / 1024


@dataclass(frozen=True)
class MinimizationResult:
    """The final point of a minimization.

    Attributes
    ----------
    point : (n,) array
    chi2 : float
        -2 ln posterior at `point`, plus any trust-region penalty.
    expected_gain : float
        The gain that the last quadratic model predicted for an undamped step.
    is_blocked : bool
        Whether a prior, a failure of the model or an emulator's trust region limited the last step.
    """

    point: Array
    chi2: float
    expected_gain: float
    is_blocked: bool = False


@dataclass(frozen=True)
class _BoundedObjective:
    """Chi-square plus a quadratic penalty about `start`, inside a box. Each array is (n,)."""

    problem: Problem
    start: Array
    steps: Array
    penalty: Array
    lower: Array
    upper: Array

    def compute_chi2(self, point: Array) -> float:
        chi2 = self.problem.compute_chi2(point[None])[0]
        return float(chi2 + self.penalty @ (point - self.start) ** 2)


@dataclass(frozen=True)
class _QuadraticModel:
    """The objective's local model in the parameters `axes`, in the eigenbasis of its curvature.

    The Fisher matrix is divided by the outer product of `scales` before it is diagonalized.
    """

    axes: Array
    scales: Array
    eigenvalues: Array
    eigenvectors: Array
    rotated_gradient: Array

    @classmethod
    def from_derivatives(
        cls, problem: Problem, gradient: Array, fisher: Array, axes: Array
    ) -> _QuadraticModel:
        # A logp-only term can have negative curvature far from the mode, and a degeneracy none.
        precision_floor = 1e-2 * problem.priors.bounds_precision[axes]
        fisher = make_positive_definite(fisher[np.ix_(axes, axes)], precision_floor)
        scaled_fisher, scales = scale_to_unit_diagonal(fisher)
        eigenvalues, eigenvectors = np.linalg.eigh(scaled_fisher)
        rotated_gradient = eigenvectors.T @ (gradient[axes] / scales)
        return cls(axes, scales, eigenvalues, eigenvectors, rotated_gradient)

    @property
    def expected_gain(self) -> float:
        """The predicted gain of an undamped step."""
        return float(self.rotated_gradient**2 @ (1 / self.eigenvalues))

    def apply_step(self, point: Array, damping: float) -> Array:
        """Return `point`, (n,), after one Newton step with `damping`."""
        rotated_step = self.rotated_gradient / (self.eigenvalues + damping)
        new_point = point.copy()
        new_point[self.axes] -= self.eigenvectors @ rotated_step / self.scales
        return new_point


@dataclass(frozen=True)
class _DampedStep:
    """The last point that a search over `DAMPINGS` tried, and whether any was infeasible."""

    point: Array
    chi2: float
    damping_index: int
    is_blocked: bool


def minimize_chi2(
    problem: Problem,
    start: Array,
    steps: Array,
    is_free: Array,
    tolerance: float = DEFAULT_CHI2_TOLERANCE,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
    trust_region_penalty: Array | float = 0.0,
) -> MinimizationResult:
    """Minimize -2 ln posterior from `start`, (n,).

    Parameters
    ----------
    steps : (n,) array
        The finite-difference steps.
    is_free : (n,) bool array
        Whether each parameter may change.
    tolerance : float
        The expected gain below which the search ends.
    trust_region_penalty : (n,) array or float
        The precisions of a Gaussian about `start` whose chi-square is added to the objective.
    """
    margins = np.abs(steps) * BOUND_MARGIN
    lower = problem.priors.lower + margins
    upper = problem.priors.upper - margins
    penalty = np.broadcast_to(trust_region_penalty, len(start))
    objective = _BoundedObjective(problem, start, steps, penalty, lower, upper)
    allows_reuse = bool(problem.logp_columns) and len(start) >= MIN_PARAMETERS_FOR_REUSE

    point = np.where(is_free, np.clip(start, lower, upper), start)
    chi2 = objective.compute_chi2(point)
    gradient = np.zeros(len(start))
    expected_gain = np.inf
    damping_index = 0
    is_blocked = False
    reuses_fisher = False
    # The previous iterate, which is the result if the model fails on the stencil at `point`.
    previous = None
    for _ in range(max_iterations):
        if reuses_fisher:
            gradient = _compute_gradient(problem, point, steps)
        if not reuses_fisher or not np.isfinite(gradient).all():
            try:
                gradient, fisher = compute_gradient_and_fisher(problem, point, steps)
            except TheoryError:
                if previous is None:
                    raise
                return previous
        if is_blocked and previous is not None and previous.chi2 - chi2 < MIN_BLOCKED_GAIN:
            break

        gradient = gradient + penalty * (point - start)
        is_at_bound = np.where(gradient > 0, point - lower, upper - point) <= margins
        axes = np.flatnonzero(is_free & ~is_at_bound)
        if not axes.size:
            return MinimizationResult(point, chi2, 0.0)
        model = _QuadraticModel.from_derivatives(problem, gradient, fisher + np.diag(penalty), axes)
        expected_gain = model.expected_gain
        if expected_gain < tolerance:
            break

        step = _search_dampings(objective, model, point, chi2, max(damping_index - 2, 0))
        damping_index = step.damping_index
        is_blocked = step.is_blocked
        if not step.chi2 < chi2:
            break
        is_predicted = abs(chi2 - step.chi2 - expected_gain) < expected_gain / 2
        reuses_fisher = allows_reuse and damping_index == 0 and is_predicted
        previous = MinimizationResult(point, chi2, expected_gain, is_blocked=True)
        point = step.point
        chi2 = step.chi2
    return MinimizationResult(point, chi2, expected_gain, is_blocked)


def _search_dampings(
    objective: _BoundedObjective,
    model: _QuadraticModel,
    point: Array,
    chi2: float,
    first_index: int,
) -> _DampedStep:
    """Increase the damping from `DAMPINGS[first_index]` until a step from `point` lowers `chi2`."""
    problem = objective.problem
    is_blocked = False
    for damping_index in range(first_index, len(DAMPINGS)):
        new_point = model.apply_step(point, DAMPINGS[damping_index])
        new_point = problem.snap_to_grid(new_point, point, objective.steps * GRID_SPACING)
        new_point[model.axes] = np.clip(new_point, objective.lower, objective.upper)[model.axes]
        has_margin = _has_stencil_margin(problem, new_point, objective.steps)
        new_chi2 = objective.compute_chi2(new_point) if has_margin else np.inf
        is_blocked |= new_chi2 == np.inf
        is_noise_limited = model.expected_gain < MAX_NOISE_GAIN and not is_blocked
        if new_chi2 < chi2 or is_noise_limited:
            break
    return _DampedStep(new_point, new_chi2, damping_index, is_blocked)


def _compute_gradient(problem: Problem, point: Array, steps: Array) -> Array:
    """Return the gradient of -ln posterior, (n,), which is not finite if the model fails."""
    stencil = Stencil.from_priors(problem.priors, point, steps, 2)
    with np.errstate(invalid="ignore"):
        chi2 = problem.compute_chi2(stencil.points[stencil.axis_indices])
        return stencil.compute_first_derivatives(chi2[:, None])[:, 0] / 2


def _has_stencil_margin(problem: Problem, point: Array, steps: Array) -> bool:
    """Return whether the joint priors allow a stencil at `point` with four times the `steps`.

    The theory may fail outside their support.
    """
    if not problem.joint_priors:
        return True
    stencil = Stencil.from_priors(problem.priors, point, steps, 2)
    offsets = stencil.points[stencil.axis_indices] - point
    return bool(problem.is_allowed(point + 4 * offsets).all())


def compute_gradient_and_fisher(
    problem: Problem, point: Array, steps: Array
) -> tuple[Array, Array]:
    """Return the gradient, (n,), and the Fisher matrix, (n, n), of -ln posterior at `point`.

    A full stencil with the same `steps`, (n,), reuses every evaluation.
    """
    expansion = TaylorExpansion.from_finite_differences(problem, point, steps, 1)
    tensors = expansion.sum_tensors(joint_priors=True)
    prior_gradient, prior_precision = problem.priors.compute_derivatives(point)
    return tensors.gradient + prior_gradient, tensors.F + np.diag(prior_precision)
