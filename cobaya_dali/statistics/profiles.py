"""Profile likelihoods: the least chi-square over the other parameters, at each value of one.

The minima are found on the surrogate models, on an adaptive grid, and then evaluated with the true
model. Where the two disagree, the surrogates are refined and the profile is traced again.
"""

import bisect
import itertools
from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.optimize.whitened_objective import GRADIENT_STEP
from cobaya_dali.posterior.fitted_posterior import FittedPosterior
from cobaya_dali.problem.problem import Problem
from cobaya_dali.statistics.best_fit import (
    MAX_CHI2_ERROR,
    MAX_REFINEMENTS,
    REFINEMENT_RADIUS,
    BestFit,
)
from cobaya_dali.statistics.minimizer import Constraint, Minimizer, Minimum, Quantity
from cobaya_dali.statistics.objective import Objective

# Delta chi-square at 68% and 95%, for one parameter.
INTERVAL_DELTA_CHI2 = 1.0, 3.84
# The thresholds below are empirical. The grid extends until delta chi-square exceeds this,
MAX_DELTA_CHI2 = 4.4
# and until at most this fraction of the posterior lies beyond each end.
TAIL_FRACTION = 0.005
# The target distance between nodes in the square root of delta chi-square.
NODE_SPACING = 0.4
# An outward step is at most this many standard deviations of the posterior, or this fraction of
# the range so far if that is more.
MAX_STEP = 2.0
MAX_STEP_FRACTION = 0.25
# The resolution of the grid and the tolerance of the constraint, in local standard deviations.
RESOLUTION = 0.02
# The limit on the size of one grid.
MAX_NODES = 120
# The best samples near a node that are tested as starting points.
SAMPLE_STARTS = 4
# A sample or a neighbour shows that a node or an interval is too high if it is this much lower.
MIN_IMPROVEMENT = 0.05


@dataclass(frozen=True)
class Profile:
    """Increasing `values`, (k,), the true `chi2` at each, (k,), and the best of those points.

    `chi2_error` is the largest error of the surrogate models below `MAX_DELTA_CHI2`.
    """

    values: Array
    chi2: Array
    best_fit: BestFit
    chi2_error: float


def compute_profile(
    posterior: FittedPosterior, objective: Objective, best_point: Array, name: str
) -> tuple[Profile | None, FittedPosterior]:
    """Profile the sampled or derived parameter `name`. `best_point`, (n,), is the best fit.

    Returns the profile, and `posterior` with any refinement that it required. The profile is None
    if the parameter is constant or undefined, or if too few theory calls remain.
    """
    problem = posterior.problem
    profile = None
    for _ in range(MAX_REFINEMENTS):
        nodes = _ProfileGrid(problem, Minimizer(posterior, objective), name).trace_nodes(best_point)
        exceeds_budget = problem.slow_mask.any() and problem.budget.remaining_count < len(nodes)
        if len(nodes) < 2 or exceeds_budget:
            break
        points = np.array([node.point for node in nodes])
        chi2, scores = objective.apply_to(posterior.exact_problem).evaluate_posterior(points)
        succeeded = np.isfinite(chi2)
        if succeeded.sum() < 2:
            break
        errors = _compute_node_errors(chi2, np.array([node.chi2 for node in nodes]))
        index = int(chi2.argmin())
        profile = Profile(
            np.array([node.value for node in nodes])[succeeded],
            chi2[succeeded],
            BestFit(points[index], float(chi2[index]), scores[index]),
            float(errors[succeeded].max()),
        )
        if errors.max() < MAX_CHI2_ERROR:
            break
        inaccurate_points = points[errors > MAX_CHI2_ERROR / 2]
        posterior = posterior.refine_near_points(inaccurate_points, REFINEMENT_RADIUS)
    return profile, posterior


def _compute_node_errors(true_chi2: Array, predicted_chi2: Array) -> Array:
    """Return each node's absolute error, (k,), less a constant. It is zero for an excluded node."""
    delta_chi2 = np.minimum(true_chi2 - true_chi2.min(), predicted_chi2 - predicted_chi2.min())
    is_relevant = delta_chi2 <= MAX_DELTA_CHI2
    errors = true_chi2 - predicted_chi2
    errors = np.abs(errors - np.median(errors[np.isfinite(true_chi2) & is_relevant]))
    errors[~is_relevant] = 0
    return errors


class _ProfileGrid:
    """The nodes of one profile, by increasing value. An infeasible node has infinite chi-square."""

    def __init__(self, problem: Problem, minimizer: Minimizer, name: str) -> None:
        chain = minimizer.chain
        self._minimizer = minimizer
        self._nodes: list[Minimum] = []
        self._modes: list[Minimum] = []
        self._quantity: Quantity
        if name in problem.parameter_names:
            axis = problem.parameter_names.index(name)
            self._quantity = lambda points, _: points[:, axis]
            self._sample_values = chain.samples.points[:, axis]
            corners = np.outer([-np.inf, np.inf], np.ones(len(problem.parameter_names)))
            self._bounds = problem.priors.clip_points(corners)[:, axis]
        else:
            self._quantity = lambda points, scores: problem.compute_derived(points, scores)[name]
            self._sample_values = chain.derived[name]
            self._bounds = np.array([-np.inf, np.inf])
        self._posterior_std = float(chain.samples.with_points(self._sample_values[:, None]).std[0])

    def trace_nodes(self, best_point: Array) -> list[Minimum]:
        """Return the feasible nodes."""
        if not self._posterior_std > 0:
            return []
        for mode in self._minimizer.find_modes(best_point[None]):
            chi2, values = self._minimizer.evaluate_points(mode.point[None], self._quantity)
            if np.isfinite(chi2[0]):
                self._modes.append(Minimum(mode.point, mode.chi2, float(values[0])))
        if not self._modes:
            return []
        self._nodes = self._modes[:1]
        for mode in self._modes[1:]:
            if self._compute_root(mode) ** 2 < MAX_DELTA_CHI2 and self._is_resolvable(mode.value):
                self._add_node(mode.value)
        sample_range = self._compute_sample_range()
        while len(self._nodes) < MAX_NODES:
            targets = itertools.chain(
                self._propose_extensions(sample_range),
                self._propose_bisections(),
                self._propose_samples(),
            )
            target = next(filter(self._is_resolvable, targets), None)
            if target is None:
                break
            self._add_node(target)
        return [node for node in self._nodes if np.isfinite(node.chi2)]

    def _compute_sample_range(self) -> Array:
        """Return the values, (2,), between which the posterior and all the good fits lie."""
        values = self._sample_values
        quantiles = np.quantile(
            values,
            [TAIL_FRACTION, 1 - TAIL_FRACTION],
            weights=self._minimizer.chain.samples.weights,
            method="inverted_cdf",
        )
        is_good_fit = self._minimizer.sample_chi2 < self._modes[0].chi2 + MAX_DELTA_CHI2
        covered = np.concatenate([quantiles, values[is_good_fit]])
        return np.array([covered.min(), covered.max()])

    def _compute_root(self, node: Minimum) -> float:
        """Return the square root of delta chi-square."""
        return max(node.chi2 - min(other.chi2 for other in self._nodes), 0) ** 0.5

    def _compute_local_std(self, point: Array) -> float:
        """Return the quantity's standard deviation within the mode nearest to `point`, (n,)."""
        steps = GRADIENT_STEP * self._minimizer.get_cholesky_factor(point).T
        points = point + np.vstack([0 * point, steps, -steps])
        values = self._minimizer.evaluate_points(points, self._quantity)[1]
        # A bound or a failure may block one of the two directions.
        slopes = np.nan_to_num(np.abs(values[1:] - values[0])).reshape(2, -1).max(axis=0)
        std = float(np.linalg.norm(slopes)) / GRADIENT_STEP
        # A derived parameter has no slope at its own extremum.
        return std if std > 1e-4 * self._posterior_std else self._posterior_std

    def _get_nearest_nodes(self, value: float) -> list[Minimum]:
        """Return the feasible nodes, nearest to `value` first."""
        feasible = [node for node in self._nodes if np.isfinite(node.chi2)]
        return sorted(feasible, key=lambda node: abs(node.value - value))

    def _is_resolvable(self, value: float) -> bool:
        """Return whether `value` is far enough from every node to become one."""
        distance = min(abs(node.value - value) for node in self._nodes)
        std = self._compute_local_std(self._get_nearest_nodes(value)[0].point)
        return distance > RESOLUTION * std

    def _propose_extensions(self, sample_range: Array) -> list[float]:
        """Return the next value beyond each end of the grid that is not complete."""
        targets = []
        width = self._nodes[-1].value - self._nodes[0].value
        max_step = max(MAX_STEP * self._posterior_std, MAX_STEP_FRACTION * width)
        for sign, nodes in ((-1, self._nodes), (1, self._nodes[::-1])):
            end = nodes[0]
            root = self._compute_root(end)
            is_excluded = root**2 > MAX_DELTA_CHI2
            if np.isinf(root) or (is_excluded and sign * end.value > (sign * sample_range).max()):
                continue
            step = NODE_SPACING * self._compute_local_std(end.point)
            if len(nodes) > 1 and not self._is_mode(end):
                change = abs(root - self._compute_root(nodes[1]))
                growth = 2 if is_excluded else np.clip(NODE_SPACING / (change + 1e-9), 0.5, 2)
                step = max(growth * abs(end.value - nodes[1].value), step / 4)
            targets.append(float(np.clip(end.value + sign * min(step, max_step), *self._bounds)))
        return targets

    def _is_mode(self, node: Minimum) -> bool:
        tolerance = RESOLUTION * self._compute_local_std(node.point)
        return any(abs(node.value - mode.value) <= tolerance for mode in self._modes)

    def _propose_bisections(self) -> list[float]:
        """Return the midpoint of each interval in which interpolation would be inaccurate."""
        targets = []
        for left, right in itertools.pairwise(self._nodes):
            low, high = sorted([self._compute_root(left), self._compute_root(right)])
            if low**2 > MAX_DELTA_CHI2:
                continue
            if high - low > 2 * NODE_SPACING or (self._is_mode(left) and self._is_mode(right)):
                targets.append((left.value + right.value) / 2)
        return targets

    def _propose_samples(self) -> list[float]:
        """Return the value of the best sample in each interval that lies below both of its ends."""
        ceiling = min(node.chi2 for node in self._nodes) + MAX_DELTA_CHI2
        values = self._sample_values
        targets = []
        for left, right in itertools.pairwise(self._nodes):
            is_inside = (values > left.value) & (values < right.value)
            chi2 = np.where(is_inside, self._minimizer.sample_chi2, np.inf)
            if chi2.min() < min(left.chi2, right.chi2, ceiling) - MIN_IMPROVEMENT:
                targets.append(float(values[chi2.argmin()]))
        return targets

    def _build_constraint(self, target: float) -> Constraint:
        std = self._compute_local_std(self._get_nearest_nodes(target)[0].point)
        # Half of the resolution keeps the nodes in order.
        return Constraint(self._quantity, target, std, RESOLUTION * std / 2)

    def _add_node(self, target: float) -> None:
        """Minimise at `target` from the neighbours, from every mode and from the best samples."""
        minimizer = self._minimizer
        constraint = self._build_constraint(target)
        nearest = self._get_nearest_nodes(target)
        continuation = minimizer.minimize(_extrapolate(nearest[:2], target), constraint)
        continuation = continuation or minimizer.minimize(nearest[0].point, constraint)
        starts = [mode.point for mode in self._modes] if len(self._modes) > 1 else []
        minima = [continuation, *(minimizer.minimize(start, constraint) for start in starts)]
        feasible = [minimum for minimum in minima if minimum is not None]
        for start in self._select_sample_starts(target):
            if minimizer.is_in_known_basin(start, feasible):
                continue
            minimum = minimizer.minimize(start, constraint)
            if minimum is not None:
                feasible.append(minimum)
            elif not feasible:
                # The target lies beyond a feasibility boundary, or a derived parameter's range.
                break
        infeasible = Minimum(nearest[0].point, np.inf, target)
        node = min(feasible, key=lambda minimum: minimum.chi2, default=infeasible)
        index = bisect.bisect(self._nodes, node.value, key=lambda other: other.value)
        self._nodes.insert(index, node)
        is_new_branch = continuation is None or node.chi2 < continuation.chi2 - MIN_IMPROVEMENT
        if feasible and is_new_branch:
            self._propagate_branch(index, -1)
            self._propagate_branch(index, 1)

    def _select_sample_starts(self, target: float) -> Array:
        """Return the best samples, (k, n), whose value is near `target`."""
        distances = np.abs(self._sample_values - target)
        indices = np.flatnonzero(distances < NODE_SPACING * self._posterior_std / 2)
        indices = indices[np.argsort(self._minimizer.sample_chi2[indices])[:SAMPLE_STARTS]]
        return self._minimizer.chain.samples.points[indices]

    def _propagate_branch(self, index: int, direction: int) -> None:
        """Continue the branch of node `index` over its neighbours for as long as it is lower."""
        while 0 <= index + direction < len(self._nodes):
            neighbor = self._nodes[index + direction]
            constraint = self._build_constraint(neighbor.value)
            minimum = self._minimizer.minimize(self._nodes[index].point, constraint)
            if minimum is None or minimum.chi2 > neighbor.chi2 - MIN_IMPROVEMENT:
                return
            index += direction
            self._nodes[index] = Minimum(minimum.point, minimum.chi2, neighbor.value)


def _extrapolate(nodes: list[Minimum], target: float) -> Array:
    """Return the point, (n,), at `target` on the line through one or two `nodes`."""
    first = nodes[0]
    last = nodes[-1]
    if first is last:
        return first.point
    slope = (last.point - first.point) / (last.value - first.value)
    return first.point + slope * (target - first.value)
