"""A numerical check of the conditions of Wilks's theorem, for two models of the same data.

The smaller model must be the larger with some parameters constrained. At the smaller model's best
fit, the null point, the data must respond at first order to every parameter of the larger one, and
the constrained values must be interior. One constrained value on a bound gives Chernoff's (1954)
mixture in place of a chi-square distribution.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from scipy.optimize import least_squares

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.pipeline.output import ForecastOutput
from cobaya_dali.problem.problem import Problem
from cobaya_dali.statistics.best_fit import NEGLIGIBLE_GAIN, BestFit

# Values without a stated derivation are empirical.

# Two models agree at a point if their predictions, and their priors, differ by less than this in
# chi-square. CAMB's numerical noise is about a tenth of it.
MAX_MISMATCH = 0.05
# The response of the data is measured over this many standard deviations of each parameter.
RESPONSE_STEP = 0.05
# A whitened response below this is rounding error.
MIN_RESPONSE = 1e-7
# A response is of first order if its odd part is at least this fraction of its even part.
MIN_ODD_FRACTION = 0.1
# The data may not respond to a parameter if they supply under this fraction of its precision.
MIN_INFORMATION = 0.05
# A value within this many standard deviations of a bound lies on it.
BOUND_DISTANCE = 0.01
# The search for a theory's default value takes at most this many steps.
MAX_SEARCH_STEPS = 20
# Its finite-difference step, in standard deviations.
SEARCH_DIFFERENCE_STEP = 0.1


class Violation(Enum):
    """A condition of Wilks's theorem that does not hold, or that could not be checked."""

    NOT_NESTED = auto()
    UNIDENTIFIED = auto()
    ON_BOUNDARY = auto()
    UNCHECKED = auto()


@dataclass(frozen=True)
class Nesting:
    """The outcome of the check.

    Attributes
    ----------
    added_count : int
        The number of parameters that only the larger model samples.
    violation, names
        The first condition that fails, if one does, and the parameters at fault.
    bounded_fits : tuple
        The parameters whose best fit is on a bound in either model.
    """

    added_count: int = 0
    violation: Violation | None = None
    names: tuple[str, ...] = ()
    bounded_fits: tuple[str, ...] = ()


NOT_NESTED = Nesting(violation=Violation.NOT_NESTED)
UNCHECKED = Nesting(violation=Violation.UNCHECKED)


@dataclass(frozen=True)
class ModelFit:
    """A model's chi-square as a `problem`, with its `best_fit` and its widths.

    Attributes
    ----------
    std : (n,) array
        The standard deviations of the posterior's main mode.
    information : (n,) array
        The diagonal of the likelihoods' Fisher matrix, times `std` squared.
    is_unconstrained : (n,) bool array
        Whether each parameter lies along a direction in which the Fisher matrix is singular.
    outlier : (n,) array
        A sample of the posterior that is far from its mean.
    """

    problem: Problem
    best_fit: BestFit
    std: Array
    information: Array
    is_unconstrained: Array
    outlier: Array

    @classmethod
    def from_forecast(cls, forecast: ForecastOutput) -> ModelFit | None:
        """Return None if the forecast had no theory call left to confirm a best fit."""
        assessment = forecast.assessment
        if assessment.best_fit is None:
            return None
        dali_posterior = assessment.diagnostics.posterior
        samples = assessment.posteriors.samples[assessment.posteriors.best_kind]
        std = np.minimum(samples.std, dali_posterior.scales)
        fisher = forecast.derivatives.expansion.sum_tensors(joint_priors=False).F
        return cls(
            forecast.objective.apply_to(forecast.problem),
            assessment.best_fit,
            std,
            np.abs(np.diag(fisher)) * std**2,
            dali_posterior.is_unconstrained(np.eye(len(std))),
            samples.thin_rows(100).select_farthest_points(1)[0],
        )

    def get_bounded_names(self) -> list[str]:
        """Return the parameters whose best fit is on a bound."""
        priors = self.problem.priors
        margins = np.minimum(self.best_fit.point - priors.lower, priors.upper - self.best_fit.point)
        is_bounded = (margins < BOUND_DISTANCE * self.std) & ~priors.periodic_mask
        return [name for name, bounded in zip(priors.names, is_bounded) if bounded]


@dataclass(frozen=True)
class NullModel:
    """What the check needs of the smaller model, at its best fit and at a second point.

    Attributes
    ----------
    inputs : list of two mappings
        The value of every input parameter, whether it is sampled, fixed or a lambda.
    observables, prior_chi2 : (2, m) and (2,) arrays
        The observables, and the priors' part of chi-square.
    weak_names, bounded_names
        The parameters about which the data say little, and those whose best fit is on a bound.
    """

    names: tuple[str, ...]
    inputs: Sequence[Mapping[str, float]]
    observables: Array
    prior_chi2: Array
    chi2: float
    weak_names: Sequence[str]
    bounded_names: Sequence[str]

    @classmethod
    def from_fit(
        cls, fit: ModelFit, compute_inputs: Callable[[list[float]], Mapping[str, float]]
    ) -> NullModel:
        """Evaluate `fit` at both points. `compute_inputs` gives the input parameters at one."""
        problem = fit.problem
        points = np.array([fit.best_fit.point, fit.outlier])
        is_weak = fit.information < MIN_INFORMATION
        return cls(
            problem.parameter_names,
            [dict(compute_inputs(point)) for point in points.tolist()],
            _compute_observables(problem, points),
            problem.compute_prior_chi2(points),
            fit.best_fit.chi2,
            [name for name, weak in zip(problem.parameter_names, is_weak) if weak],
            fit.get_bounded_names(),
        )


def check_nesting(null: NullModel, fit: ModelFit) -> Nesting:
    """Check Wilks's conditions for the smaller model `null` against the larger model `fit`."""
    if not set(null.names) < set(fit.problem.parameter_names):
        return NOT_NESTED
    names = fit.problem.parameter_names
    added_names = [name for name in names if name not in null.names]
    null_point = _find_null_point(null, fit)
    if null_point is None:
        return NOT_NESTED

    # A shared parameter matters only if the larger model lets the data measure it.
    shared_names = [
        name for name in null.weak_names if fit.information[names.index(name)] > MIN_RESPONSE
    ]
    has_gain = null.chi2 - fit.best_fit.chi2 > NEGLIGIBLE_GAIN
    unidentified = []
    on_boundary = []
    for name in [*added_names, *shared_names]:
        axis = names.index(name)
        responses = _compute_responses(fit, null_point, axis)
        is_degenerate = name in added_names and fit.is_unconstrained[axis]
        # A likelihood's value has no slope along a parameter in which the null point is its peak.
        needs_slope = name in added_names and has_gain
        if is_degenerate or not _is_identified(responses, needs_slope=needs_slope):
            unidentified.append(name)
        elif len(responses) < 2 and name in added_names:
            on_boundary.append(name)
    if unidentified:
        return Nesting(len(added_names), Violation.UNIDENTIFIED, tuple(unidentified))

    # Where only the smaller model's prior stops a shared parameter, freeing it adds to the gain.
    for name in null.bounded_names:
        if len(_compute_responses(fit, null_point, names.index(name))) == 2:
            return Nesting(len(added_names), Violation.NOT_NESTED, (name,))
    bounded_fits = dict.fromkeys([*fit.get_bounded_names(), *null.bounded_names])
    return Nesting(
        len(added_names),
        Violation.ON_BOUNDARY if on_boundary else None,
        tuple(on_boundary),
        tuple(name for name in bounded_fits if name not in on_boundary),
    )


def _compute_observables(problem: Problem, points: Array) -> Array:
    """Return the likelihoods' observables, without derived outputs: (k, n) -> (k, m)."""
    return problem.compute_observables(points)[:, : problem.terms[-1].columns.stop]


def _find_null_point(null: NullModel, fit: ModelFit) -> Array | None:
    """Return the point, (n,), at which the larger model equals the smaller's best fit, if any."""
    problem = fit.problem
    priors = problem.priors
    points = np.array(
        [[inputs.get(name, np.nan) for name in priors.names] for inputs in null.inputs]
    )
    if null.observables.shape[1] != problem.terms[-1].columns.stop:
        return None
    is_default = np.isnan(points[0])
    points = np.where(is_default, fit.best_fit.point, points)
    points = priors.to_nearest_period(points, fit.best_fit.point).clip(priors.lower, priors.upper)
    if is_default.any():
        points[:, is_default] = _find_default_values(null, fit, points[0], is_default)
    # The smaller model may fail at the second point, or a prior of the larger may exclude it.
    is_tested = np.isfinite(problem.compute_prior_chi2(points))
    is_tested &= np.isfinite(null.observables).all(axis=1)
    is_tested[1] &= all(
        priors.lower[axis] < points[1, axis] < priors.upper[axis]
        for axis in map(priors.names.index, null.names)
    )
    # A `prior:` entry such as x > 0 excludes a null point that lies exactly on its boundary.
    is_tested[0] = True
    points = points[is_tested]
    differences = _compute_observables(problem, points) - null.observables[is_tested]
    prior_chi2 = problem.compute_prior_chi2(points)
    prior_differences = np.where(
        np.isfinite(prior_chi2), prior_chi2 - null.prior_chi2[is_tested], 0
    )
    likelihood_mismatch = compute_squared_norm(problem.whiten_differences(differences))
    mismatch = likelihood_mismatch + np.abs(prior_differences)
    return points[0] if (mismatch < MAX_MISMATCH).all() else None


def _find_default_values(null: NullModel, fit: ModelFit, start: Array, is_default: Array) -> Array:
    """Return the values of the parameters that the smaller model leaves to a component's default.

    No component reports its defaults, so they are fitted to the smaller model's observables.
    """
    problem = fit.problem
    priors = problem.priors
    scales = SEARCH_DIFFERENCE_STEP * fit.std[is_default]
    lower = priors.lower[is_default]
    upper = priors.upper[is_default]

    def compute_residuals(values: Array) -> Array:
        points = np.tile(start, (len(values), 1))
        points[:, is_default] = values
        differences = _compute_observables(problem, points) - null.observables[0]
        return np.nan_to_num(problem.whiten_differences(differences), nan=1e10)

    def compute_jacobian(values: Array) -> Array:
        steps = np.where(values + scales < upper, scales, -scales)
        residuals = compute_residuals(values + np.vstack([0 * steps, np.diag(steps)]))
        return (residuals[1:] - residuals[0]).T / steps

    return least_squares(
        lambda values: compute_residuals(values[None])[0],
        start[is_default],
        compute_jacobian,
        (lower, upper),
        method="dogbox",
        x_scale=fit.std[is_default],
        xtol=None,
        ftol=0.01,
        gtol=None,
        max_nfev=MAX_SEARCH_STEPS,
        callback=_stop_when_matched,
    ).x


def _stop_when_matched(intermediate_result: Mapping[str, float]) -> None:
    if 2 * intermediate_result["cost"] < BOUND_DISTANCE**2:
        raise StopIteration


def _compute_responses(fit: ModelFit, null_point: Array, axis: int) -> Array:
    """Return the whitened change in the observables for each feasible step, (0 to 2, w)."""
    problem = fit.problem
    priors = problem.priors.with_periods_centered_on(null_point)
    step = RESPONSE_STEP * fit.std[axis] * np.eye(len(null_point))[axis]
    points = null_point + np.array([step, -step])
    points = points[priors.is_within_bounds(points) & problem.is_allowed(points)]
    observables = _compute_observables(problem, np.vstack([null_point, points]))
    responses = problem.whiten_differences(observables[1:] - observables[0])
    return responses[np.isfinite(responses).all(axis=1)]


def _is_identified(responses: Array, *, needs_slope: bool) -> bool:
    """Return whether the data respond, and at first order if both directions are feasible."""
    if np.linalg.norm(responses) < MIN_RESPONSE:
        return False
    if len(responses) < 2 or not needs_slope:
        return True
    forward, backward = responses
    odd_part = np.linalg.norm(forward - backward)
    return bool(odd_part > MIN_ODD_FRACTION * np.linalg.norm(forward + backward))
