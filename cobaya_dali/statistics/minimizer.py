"""Local minimisation of chi-square on the surrogate models, with one quantity optionally fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import differential_evolution, minimize

from cobaya_dali.numerics.arrays import Array, BatchFunction, compute_scaled_cholesky
from cobaya_dali.optimize.whitened_objective import GRADIENT_STEP, WhitenedCoordinates
from cobaya_dali.posterior.fitted_posterior import FittedPosterior
from cobaya_dali.statistics.objective import Objective

# From points, (k, n), and their scores, the value of a sampled or derived parameter, (k,).
type Quantity = Callable[[Array, Array], Array]

# The thresholds below are empirical. This one limits the iterations of SLSQP.
MAX_ITERATIONS = 60
# SLSQP stops when half of chi-square changes by less than this.
CONVERGENCE_TOLERANCE = 1e-4
# SLSQP needs finite values, so it is given this where the model fails.
FAILURE_PENALTY = 1e3
# Differential evolution fixes the quantity by a Gaussian penalty of this many standard deviations.
PENALTY_WIDTH = 0.06
# Its population size for each parameter, and its limit on generations.
POPULATION_PER_PARAMETER = 12
MAX_GENERATIONS = 200
# It stops when the standard deviation of chi-square over the population is below this.
POPULATION_TOLERANCE = 0.0025
# The initial width of that population and the limit of its range, in standard deviations.
POPULATION_WIDTH = 0.5
MAX_POPULATION_OFFSET = 8
# Two points are in one basin unless chi-square is higher than both at one of these fractions of
# the line between them, by more than the tolerance.
BASIN_TEST_FRACTIONS = np.array([0, 0.13, 0.37, 0.5, 0.71, 0.94])
BASIN_TOLERANCE = 0.01


@dataclass(frozen=True)
class Minimum:
    """A `point`, (n,), with the surrogate's `chi2` and the fixed quantity's `value` there."""

    point: Array
    chi2: float
    value: float = 0.0


@dataclass(frozen=True)
class Constraint:
    """The condition quantity = `target`, to within `tolerance`. `std` is the quantity's scale."""

    quantity: Quantity
    target: float
    std: float
    tolerance: float

    def is_met_by(self, value: float) -> bool:
        """Return whether the quantity's `value` is within the tolerance of the target."""
        return abs(value - self.target) <= self.tolerance


class Minimizer:
    """A minimiser on the surrogate models of `posterior`, which it may extrapolate a little.

    The best rows of the posterior's chain serve as starting points.
    """

    def __init__(self, posterior: FittedPosterior, objective: Objective) -> None:
        self.priors = objective.priors
        self.chain = posterior.estimate.chain
        self._posterior = posterior
        self._density = posterior.extrapolated_density
        self._problem = objective.apply_to(posterior.problem)

    @cached_property
    def sample_chi2(self) -> Array:
        """Chi-square at each row of `chain`, (k,)."""
        prior_chi2 = self._problem.compute_prior_chi2(self.chain.samples.points)
        return sum(self.chain.chi2.values()) + prior_chi2

    def evaluate_points(
        self, points: Array, quantity: Quantity | None = None
    ) -> tuple[Array, Array]:
        """Return chi-square and the `quantity`, or zeros without one: (k, n) -> two of (k,)."""
        points = self.priors.clip_points(points)
        scores = self._density(points)[1]
        likelihood_chi2 = scores[:, : len(self._problem.terms)].sum(axis=1)
        chi2 = likelihood_chi2 + self._problem.compute_prior_chi2(points)
        values = np.zeros(len(points)) if quantity is None else quantity(points, scores)
        return np.where(np.isfinite(chi2) & np.isfinite(values), chi2, np.inf), values

    def get_cholesky_factor(self, point: Array) -> Array:
        """Return the factor, (n, n), of the posterior's covariance near `point`, (n,)."""
        modes = self._posterior.modes
        if len(modes) == 1:
            return compute_scaled_cholesky(self._posterior.gaussian.covariance)
        nearest = min(modes, key=lambda mode: mode.compute_squared_distances(point[None])[0])
        return compute_scaled_cholesky(nearest.covariance)

    def find_modes(self, starts: Array) -> list[Minimum]:
        """Return the distinct local minima, lowest first.

        The searches start from `starts`, (k, n), the best sample and every mode of the posterior.
        """
        best_sample = self.chain.samples.points[self.sample_chi2.argmin()]
        starts = np.vstack([starts, best_sample, *(mode.mean for mode in self._posterior.modes)])
        minima = [self.minimize(start) for start in starts]
        modes: list[Minimum] = []
        for minimum in sorted(filter(None, minima), key=lambda minimum: minimum.chi2):
            if not self.is_in_known_basin(minimum.point, modes):
                modes.append(minimum)
        return modes

    def is_in_known_basin(self, point: Array, minima: Sequence[Minimum]) -> bool:
        """Return whether no barrier separates `point`, (n,), from one of the `minima`."""
        for minimum in minima:
            line = point + np.outer(BASIN_TEST_FRACTIONS, minimum.point - point)
            chi2 = self.evaluate_points(line)[0]
            if chi2.max() <= max(chi2[0], minimum.chi2) + BASIN_TOLERANCE:
                return True
        return False

    def minimize(self, start: Array, constraint: Constraint | None = None) -> Minimum | None:
        """Return the lowest point found from `start`, (n,), that meets the `constraint`, if any."""
        quantity = None if constraint is None else constraint.quantity
        start = self.priors.clip_points(start)
        if np.isinf(self.evaluate_points(start[None], quantity)[0][0]):
            return None
        coordinates = WhitenedCoordinates(self.priors, start, self.get_cholesky_factor(start))
        visited = self._run_slsqp(coordinates, constraint)
        has_failures = any(np.isinf(minimum.chi2) for minimum in visited)
        if has_failures and self._posterior.has_fast_density:
            visited.append(self._run_evolution(coordinates, constraint))
        if constraint is not None:
            visited = [minimum for minimum in visited if constraint.is_met_by(minimum.value)]
        feasible = [minimum for minimum in visited if np.isfinite(minimum.chi2)]
        return min(feasible, key=lambda minimum: minimum.chi2, default=None)

    def _run_slsqp(
        self, coordinates: WhitenedCoordinates, constraint: Constraint | None
    ) -> list[Minimum]:
        """Run SLSQP in whitened coordinates, and return every point that it visited."""
        priors = self.priors
        factor = coordinates.cholesky_factor
        visited: list[Minimum] = []
        cache: dict[bytes, tuple[Array, Array]] = {}

        def evaluate_with_gradients(offset: Array) -> tuple[Array, Array]:
            """Return half of chi-square and the constraint, (2,), and their gradients, (2, n)."""
            if offset.tobytes() not in cache:
                point = coordinates.to_point(offset)
                # Steps along the parameters' own axes can each be turned away from a bound.
                steps = GRADIENT_STEP * np.diag(factor)
                steps = np.where(point + steps > priors.upper - priors.inset, -steps, steps)
                points = point + np.vstack([0 * steps, np.diag(steps)])
                chi2, values, violations = self._evaluate_constraint(points, constraint)
                visited.append(Minimum(point, float(chi2[0]), float(values[0])))
                rows = np.array([(chi2 - visited[0].chi2) / 2, violations])
                gradients = np.nan_to_num((rows[:, 1:] - rows[:, :1]) / steps, posinf=0, neginf=0)
                central = np.nan_to_num(rows[:, 0], nan=FAILURE_PENALTY, posinf=FAILURE_PENALTY)
                cache[offset.tobytes()] = central, gradients @ factor
            return cache[offset.tobytes()]

        constraints = coordinates.build_bound_constraints()
        if constraint is not None:
            constraints.append(
                {
                    "type": "eq",
                    "fun": lambda offset: evaluate_with_gradients(offset)[0][1],
                    "jac": lambda offset: evaluate_with_gradients(offset)[1][1],
                }
            )
        minimize(
            lambda offset: evaluate_with_gradients(offset)[0][0],
            np.zeros(len(factor)),
            method="SLSQP",
            jac=lambda offset: evaluate_with_gradients(offset)[1][0],
            constraints=constraints,
            options={"maxiter": MAX_ITERATIONS, "ftol": CONVERGENCE_TOLERANCE},
        )
        return visited

    def _evaluate_constraint(
        self, points: Array, constraint: Constraint | None
    ) -> tuple[Array, Array, Array]:
        """Return chi-square, the quantity, and its offset from the target in `std`: each (k,)."""
        if constraint is None:
            chi2, zeros = self.evaluate_points(points)
            return chi2, zeros, zeros
        chi2, values = self.evaluate_points(points, constraint.quantity)
        return chi2, values, (values - constraint.target) / constraint.std

    def _run_evolution(
        self, coordinates: WhitenedCoordinates, constraint: Constraint | None
    ) -> Minimum:
        """Minimise along a feasibility boundary, where gradients are of no use."""

        def compute_penalized_chi2(points: Array) -> Array:
            chi2, _, violations = self._evaluate_constraint(points, constraint)
            return chi2 + (violations / PENALTY_WIDTH) ** 2

        point = _minimize_by_evolution(compute_penalized_chi2, coordinates)
        chi2, values, _ = self._evaluate_constraint(point[None], constraint)
        return Minimum(point, float(chi2[0]), float(values[0]))


def _minimize_by_evolution(compute_chi2: BatchFunction, coordinates: WhitenedCoordinates) -> Array:
    """Return the minimum, (n,), of a cheap `compute_chi2` near the origin of `coordinates`."""

    def compute_population_chi2(offsets: Array) -> Array:
        # SciPy passes one member in each column.
        chi2 = compute_chi2(coordinates.to_unclipped_points(offsets.T))
        return np.nan_to_num(chi2, nan=np.inf, posinf=np.inf)

    size = len(coordinates.origin)
    shape = POPULATION_PER_PARAMETER * (size + 1), size
    population = np.random.default_rng(0).normal(0, POPULATION_WIDTH, shape)
    population[0] = 0
    with np.errstate(invalid="ignore"):
        search = differential_evolution(
            compute_population_chi2,
            [(-MAX_POPULATION_OFFSET, MAX_POPULATION_OFFSET)] * size,
            strategy="randtobest1bin",
            maxiter=MAX_GENERATIONS,
            tol=0,
            atol=POPULATION_TOLERANCE,
            mutation=(0.4, 0.8),
            recombination=1,
            seed=0,
            polish=False,
            init=population,
            updating="deferred",
            vectorized=True,
        )
    return coordinates.to_point(search.x)
