"""The convergence test of finite-difference steps, which separates truncation error from noise.

Along each axis the stencil's three points define a parabola. Truncation error leaves a cubic
residual, so the residual at one further point predicts that at another. Noise and kinks do not.
Shapes use n parameters and w whitened observables.
"""

import logging
from dataclasses import dataclass

import numpy as np

from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.step_selection import StepSelection, compute_optimal_steps
from cobaya_dali.derivatives.trial_steps import MAX_VARIANCE_INFLATION, compute_precision_floor
from cobaya_dali.numerics.arrays import Array, compute_squared_norm, describe_point, invert_scaled
from cobaya_dali.problem.problem import Problem

log = logging.getLogger("forecast")

# Values without a stated derivation are empirical.

# A step fails if its noise changes the whitened observables predicted at one sigma by this much.
MAX_NOISE_ERROR = 0.5
# A step also fails if a second step size changes a Fisher marginal error by this fraction.
MAX_FISHER_CHANGE = 0.015
# The second step size, as a fraction of the step.
INNER_OFFSET = 0.45
# The point that separates a cubic from noise lies this many steps outside the first interval.
OUTER_OFFSET = 0.7
# The residual is a cubic if that predicts the outer point to within this fraction.
MAX_CUBIC_ERROR = 0.4
# Multiplies residuals, since interpolation hides about two thirds of the noise at the nodes.
NOISE_CORRECTION_FACTOR = 3
# Limit on the number of times that a step is adjusted.
MAX_ADJUSTMENTS = 3
# The test of the user's steps ends if this many, the most suspect first, have all passed.
MAX_SUSPECT_STEPS = 3


@dataclass(frozen=True)
class _AxisParabolas:
    """The whitened observables along each axis, interpolated through the stencil's three points.

    Attributes
    ----------
    central_observables : (m,) array
        The observables at the stencil's center, not whitened.
    slopes, quadratic_coefficients : (n, w) arrays
        The coefficients of the offset and of its square.
    observable_count : int
        The number of leading columns that hold observables. The rest hold logp-only terms.
    fisher, std : (n, n) and (n,) arrays
        The regularized Fisher matrix of the posterior, and its marginal standard deviations.
    """

    problem: Problem
    stencil: Stencil
    central_observables: Array
    slopes: Array
    quadratic_coefficients: Array
    observable_count: int
    fisher: Array
    std: Array

    @classmethod
    def from_steps(
        cls, problem: Problem, center: Array, steps: Array, order: int
    ) -> _AxisParabolas:
        """Evaluate the on-axis points of the stencil of degree `order`, and interpolate."""
        stencil = Stencil.from_priors(problem.priors, center, steps, order)
        stencil = stencil.select_axes(np.ones(len(center), dtype=bool))
        observables = problem.require_observables(stencil.points[stencil.axis_indices])
        changes = problem.whiten_differences(observables - observables[0])
        slopes = stencil.compute_first_derivatives(changes)
        signed_steps = stencil.steps[:, None]
        quadratic = (changes[1 : 1 + len(center)] / signed_steps - slopes) / signed_steps
        observable_count = changes.shape[1] - len(problem.logp_columns)

        diagonal = compute_precision_floor(problem)
        diagonal += problem.priors.compute_derivatives(center)[1]
        diagonal += 2 * np.abs(quadratic[:, observable_count:]).sum(axis=1)
        jacobian = slopes[:, :observable_count]
        fisher = jacobian @ jacobian.T + np.diag(diagonal + 1e-12 * compute_squared_norm(jacobian))
        std = _compute_marginal_std(fisher)
        return cls(
            problem, stencil, observables[0], slopes, quadratic, observable_count, fisher, std
        )

    def is_degenerate(self, axis: int) -> bool:
        """Return whether `axis` is in an exact degeneracy, so that no step gives a finite error."""
        variance_inflation = self.std**2 * np.diag(self.fisher)
        return bool(variance_inflation[axis] > MAX_VARIANCE_INFLATION)

    def estimate_errors(self, axis: int, offset: float) -> tuple[float, float]:
        """Evaluate the model at `offset` along `axis`, and interpret the residual in two ways.

        Returns
        -------
        fisher_change : float
            If the residual is a cubic, the largest relative change in a Fisher marginal error.
        noise_error : float
            If it is noise, the error in the whitened observables predicted at one sigma.
        """
        residual = self._compute_residual(axis, offset)
        step = self.stencil.steps[axis]
        second_node = self.stencil.second_nodes[axis]
        slope_change = residual * second_node * step**2 / self._evaluate_cubic(axis, offset)
        slope_change = slope_change[: self.observable_count]
        cross_terms = self.slopes[:, : self.observable_count] @ slope_change
        fisher = self.fisher.copy()
        fisher[axis] += cross_terms
        fisher[:, axis] += cross_terms
        fisher[axis, axis] += slope_change @ slope_change
        fisher_change = np.abs(_compute_marginal_std(fisher) / self.std - 1).max()

        steps_per_sigma = self.std[axis] / max(abs(step), abs(offset))
        noise = NOISE_CORRECTION_FACTOR * np.sqrt(compute_squared_norm(residual))
        noise_error = noise * max(steps_per_sigma, steps_per_sigma**2)
        return float(fisher_change), float(noise_error)

    def is_smooth(self, axis: int) -> bool:
        """Return whether the residual along `axis` is a cubic. This costs one more evaluation."""
        step = self.stencil.steps[axis]
        inner_offset = INNER_OFFSET * step
        outer_node = 1 + OUTER_OFFSET if self.stencil.is_one_sided[axis] else -OUTER_OFFSET
        outer_offset = outer_node * step
        predicted = (
            self._compute_residual(axis, inner_offset)
            * self._evaluate_cubic(axis, outer_offset)
            / self._evaluate_cubic(axis, inner_offset)
        )
        squared_error = compute_squared_norm(self._compute_residual(axis, outer_offset) - predicted)
        return bool(squared_error < MAX_CUBIC_ERROR**2 * compute_squared_norm(predicted))

    def _evaluate_cubic(self, axis: int, offset: float) -> float:
        """Evaluate the monic cubic that is zero at the stencil's three points on `axis`."""
        step = self.stencil.steps[axis]
        return offset * (offset - step) * (offset - self.stencil.second_nodes[axis] * step)

    def _compute_residual(self, axis: int, offset: float) -> Array:
        """Return the whitened model minus the parabola at `offset` along `axis`, (w,)."""
        point = self.stencil.center + offset * np.eye(len(self.std))[axis]
        change = self.problem.require_observables(point[None]) - self.central_observables
        predicted = offset * (self.slopes[axis] + offset * self.quadratic_coefficients[axis])
        return self.problem.whiten_differences(change)[0] - predicted


def _compute_marginal_std(fisher: Array) -> Array:
    return np.sqrt(np.abs(np.diag(invert_scaled(fisher))))


def check_step_convergence(
    problem: Problem, center: Array, selection: StepSelection, is_tested: Array, order: int
) -> tuple[Array, dict[str, float]]:
    """Adjust the steps for which `is_tested`, (n,), is true until a second step size agrees.

    Returns
    -------
    steps : (n,) array
    noise_errors : dict
        For each parameter whose step is still noisy, the error in the whitened observables
        predicted at one sigma.
    """
    names = problem.parameter_names
    steps = selection.steps.copy()
    noise_errors: dict[str, float] = {}
    pending_axes = np.flatnonzero(is_tested).tolist()
    if not pending_axes:
        return steps, noise_errors
    # The sign of each step's last adjustment. None is reversed, which prevents oscillation.
    directions = np.zeros(len(steps))
    for remaining_count in range(MAX_ADJUSTMENTS, -1, -1):
        parabolas = _AxisParabolas.from_steps(problem, center, steps, order)
        previous_steps = steps.copy()
        for axis in pending_axes:
            noise_errors.pop(names[axis], None)
            trial_step = selection.trial_steps[axis]
            factor, noise_error = _compute_step_factor(parabolas, axis, trial_step, order)
            if remaining_count and (factor - 1) * directions[axis] >= 0 and factor != 1:
                steps[axis] = factor * steps[axis]
                directions[axis] = factor - 1
            elif noise_error > MAX_NOISE_ERROR:
                noise_errors[names[axis]] = noise_error
        pending_axes = np.flatnonzero(steps != previous_steps).tolist()
        if not pending_axes:
            break
        pending_names = [names[axis] for axis in pending_axes]
        log.info("Steps changed to %s.", describe_point(pending_names, steps[pending_axes]))
    return steps, noise_errors


def _compute_step_factor(
    parabolas: _AxisParabolas, axis: int, trial_step: float, order: int
) -> tuple[float, float]:
    """Return the factor by which to multiply the step on `axis`, and that step's noise error."""
    if parabolas.is_degenerate(axis):
        return 1.0, 0.0
    stencil = parabolas.stencil
    step = stencil.steps[axis]
    nodes = np.array([1, stencil.second_nodes[axis]])
    # The trial step is already evaluated, so it is tried first, unless it is too near a node.
    is_near_node = np.abs(trial_step / step - nodes).min() < 0.2
    inner_offset = INNER_OFFSET * step
    for offset in [inner_offset] if is_near_node else [trial_step, inner_offset]:
        fisher_change, noise_error = parabolas.estimate_errors(axis, offset)
        if fisher_change < MAX_FISHER_CHANGE and noise_error < MAX_NOISE_ERROR:
            return 1.0, 0.0
    if parabolas.is_smooth(axis):
        # Truncation error is proportional to the square of the step.
        halving_count = np.ceil(np.log2(max(fisher_change / MAX_FISHER_CHANGE, 1)) / 2)
        return 0.5 ** min(halving_count, 4), 0.0
    noise = noise_error * (step / parabolas.std[axis]) ** 2
    steps = compute_optimal_steps(parabolas.problem, stencil.center, parabolas.std, noise, order)
    return max(steps[axis] / abs(step), 1.0), noise_error


def find_noisy_user_steps(
    problem: Problem, expansion: TaylorExpansion, has_user_step: Array, points: Array
) -> dict[str, float]:
    """Return the noise error of each noisy step for which `has_user_step`, (n,), is true.

    The model has been evaluated at `points`, (k, n). Far from the center, a noisy derivative
    cannot be told from a higher-order term, so the residuals there only rank the steps to test.
    """
    observables = problem.compute_observables(points)
    succeeded = problem.is_successful(observables)
    predicted = expansion.predict_observables(points[succeeded])
    residuals = problem.whiten_differences(observables[succeeded] - predicted)
    if not succeeded.any():
        return {}
    if np.quantile(compute_squared_norm(residuals), 0.85) < MAX_NOISE_ERROR**2:
        return {}

    steps = np.abs(expansion.stencil.steps)
    parabolas = _AxisParabolas.from_steps(problem, expansion.center, steps, max(expansion.order, 2))
    offsets = (points[succeeded] - expansion.center) / parabolas.std
    ranked_axes = [axis for axis in _rank_axes(offsets, residuals) if has_user_step[axis]]
    noise_errors: dict[str, float] = {}
    for rank, axis in enumerate(ranked_axes):
        if (rank >= MAX_SUSPECT_STEPS and not noise_errors) or problem.budget.remaining_count < 2:
            break
        offset = INNER_OFFSET * parabolas.stencil.steps[axis]
        fisher_change, noise_error = parabolas.estimate_errors(axis, offset)
        if noise_error > MAX_NOISE_ERROR and (fisher_change > 0.1 or not parabolas.is_smooth(axis)):
            noise_errors[problem.parameter_names[axis]] = noise_error
    return noise_errors


def _rank_axes(offsets: Array, residuals: Array) -> list[int]:
    """Order the axes by how well a parabola in `offsets`, (k, n), fits `residuals`, (k, w)."""
    explained_squares = []
    for column in offsets.T:
        basis = np.linalg.qr(np.column_stack([column, column * column]))[0]
        explained_squares.append(compute_squared_norm(basis.T @ residuals).sum())
    return np.argsort(explained_squares)[::-1].tolist()
