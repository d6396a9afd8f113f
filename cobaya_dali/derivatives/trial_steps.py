"""Trial steps, and the forward differences from which the final steps are selected.

The response to a step is the norm of the change that it causes in the whitened observables.
Shapes use n parameters and w whitened observables.
"""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import (
    Array,
    compute_squared_norm,
    invert_scaled,
    round_to_power_of_two,
)
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import Problem, make_failure_error

# Values without a stated derivation are empirical.

# Smallest response of a usable trial step.
MIN_RESPONSE = 1e-2
# Largest response of a usable trial step.
MAX_RESPONSE = 1e3
# Limit on the iterations that resize the trial steps.
MAX_RESIZE_ITERATIONS = 12
# A trial step that may extend beyond a saturation of the model is divided by this factor.
STEP_SHRINK_FACTOR = 64
# Limit on the number of such divisions.
MAX_SHRINK_ITERATIONS = 48
# The response is linear if one division changes the slope by less than this fraction.
MAX_SLOPE_CHANGE = 0.3
# A ratio of marginal to conditional variance above this indicates an exact degeneracy.
MAX_VARIANCE_INFLATION = 1e9
# The width assumed for a parameter that no prior confines, in trial steps.
UNBOUNDED_WIDTH = 1e6


@dataclass(frozen=True)
class PilotDifferences:
    """Usable trial steps, and the estimates that their forward differences give.

    Attributes
    ----------
    trial_steps : (n,) array
        The signed steps.
    slope_norms : (n,) array
        The norm of the whitened observables' derivative with respect to each parameter.
    scales : (n,) array
        Approximate marginal standard deviations.
    """

    trial_steps: Array
    slope_norms: Array
    scales: Array


def guess_trial_steps(priors: Priors, center: Array, proposals: Array | None = None) -> Array:
    """Return initial trial steps, (n,), without evaluating the model.

    Each is the proposal width in `proposals`, (n,), unless that is NaN. Otherwise it is a fraction
    of the prior's width or of the value in `center`, (n,), whichever is smaller.
    """
    magnitudes = np.abs(center)
    is_proper = np.isfinite(priors.width)
    prior_steps = np.where(priors.normal_mask, 0.3, 0.03) * priors.width
    relative_steps = np.where(is_proper, 0.1, 0.01) * magnitudes
    steps_at_zero = np.where(is_proper, np.inf, 0.01)
    value_steps = np.where(magnitudes > 0, relative_steps, steps_at_zero)
    steps = np.minimum(prior_steps, value_steps)
    if proposals is not None:
        steps = np.where(np.isnan(proposals), steps, proposals)
    return np.minimum(steps, (priors.upper - priors.lower) / 8)


def orient_steps(priors: Priors, center: Array, steps: Array, multiple: float = 2) -> Array:
    """Return `steps`, (n,), each negated if `center + multiple * step` is not inside the bounds."""
    end_point = center + multiple * steps
    is_inside = (end_point > priors.lower) & (end_point < priors.upper)
    return np.where(is_inside, steps, -steps)


def build_trial_points(priors: Priors, center: Array, steps: Array) -> Array:
    """Return `center`, then one step along each axis, away from any near bound: (1 + n, n)."""
    offsets = np.diag(orient_steps(priors, center, steps))
    return np.vstack([center, center + offsets])


def compute_precision_floor(problem: Problem) -> Array:
    """Return a diagonal precision, (n,), that keeps unconstrained parameters' variances finite."""
    return problem.priors.bounds_precision + (UNBOUNDED_WIDTH * problem.trial_steps) ** -2


def compute_pilot_differences(
    problem: Problem, center: Array, trial_steps: Array, is_automatic: Array, min_response: float
) -> PilotDifferences:
    """Resize the trial steps until each response lies between `min_response` and `MAX_RESPONSE`.

    Only the steps for which `is_automatic`, (n,), is true are resized. A step at which the model
    fails is reversed and shortened. Raises TheoryError if a step still fails, or still has too
    large a response, in the last iteration.
    """
    priors = problem.priors
    _, prior_precision = priors.compute_derivatives(center)
    max_sizes = np.where(priors.normal_mask, priors.width, (priors.upper - priors.lower) / 8)
    # These bracket each step: the last sizes whose response was too weak, and too strong.
    weak_sizes = np.zeros(len(trial_steps))
    strong_sizes = np.full(len(trial_steps), np.inf)
    previous_response = np.zeros(len(trial_steps))
    is_saturated = np.zeros(len(trial_steps), dtype=bool)
    for iteration in range(MAX_RESIZE_ITERATIONS):
        slopes, curvature = _compute_forward_differences(problem, center, trial_steps)
        sizes = np.abs(trial_steps)
        response = sizes * np.sqrt(compute_squared_norm(slopes) + curvature)
        has_failed = np.isnan(response)
        is_strong = is_automatic & (response > MAX_RESPONSE)
        is_weak = (response < min_response) & (sizes < np.minimum(max_sizes / 2, strong_sizes / 4))
        is_weak &= is_automatic & ((response > 0) | (iteration < 4))
        # A response that falls as the step grows is past its saturation.
        is_saturated |= is_weak & (response < previous_response / 4)
        is_weak &= ~is_saturated
        previous_response = np.where(is_weak, response, 0)
        must_stop = (has_failed & ~is_automatic).any() or iteration == MAX_RESIZE_ITERATIONS - 1
        if must_stop or not (has_failed | is_weak | is_strong).any():
            break

        weak_sizes = np.where(is_weak, sizes, weak_sizes)
        strong_sizes = np.where(is_strong, sizes, strong_sizes)
        target_response = np.where(is_weak, max(30 * MIN_RESPONSE, 3 * min_response), 10)
        factors = target_response / np.nan_to_num(response).clip(1e-30)
        new_sizes = np.minimum(sizes * factors.clip(1e-3, 1e4), max_sizes)
        # A response need not be proportional to its step, so bisect once it is bracketed.
        is_bracketed = (weak_sizes > 0) & np.isfinite(strong_sizes)
        new_sizes[is_bracketed] = np.sqrt(weak_sizes[is_bracketed] * strong_sizes[is_bracketed])
        resized_steps = np.sign(trial_steps) * round_to_power_of_two(new_sizes, problem.trial_steps)
        resized_steps = np.where(is_weak | is_strong, resized_steps, trial_steps)
        reversed_steps = -trial_steps / 4 ** (1 + iteration // 2)
        trial_steps = np.where(has_failed, reversed_steps, resized_steps)

    is_unusable = has_failed | is_strong
    if is_unusable.any():
        point = build_trial_points(priors, center, trial_steps)[1 + is_unusable.argmax()]
        cause = problem.likelihoods.last_failure if has_failed.any() else "it is discontinuous"
        raise make_failure_error(cause, problem.parameter_names, point)
    diagonal = curvature + prior_precision + priors.bounds_precision
    scales = _estimate_scales(problem, slopes @ slopes.T + np.diag(diagonal))
    return PilotDifferences(trial_steps, np.sqrt(compute_squared_norm(slopes)), scales)


def _estimate_scales(problem: Problem, fisher: Array) -> Array:
    """Return marginal standard deviations, (n,), or conditional ones in an exact degeneracy."""
    # Regularize here: a degeneracy is reported later, from accurate derivatives.
    diagonal = np.diag(fisher)
    ridge = np.where(diagonal > 0, 1e-10 * diagonal, problem.trial_steps**-2)
    fisher = fisher + np.diag(ridge)
    marginal_variances = np.diag(invert_scaled(fisher))
    conditional_variances = 1 / np.diag(fisher)
    is_degenerate = marginal_variances > MAX_VARIANCE_INFLATION * conditional_variances
    return np.sqrt(np.where(is_degenerate, conditional_variances, marginal_variances))


def shrink_saturated_steps(
    problem: Problem, center: Array, trial_steps: Array, is_suspect: Array
) -> Array:
    """Shorten each trial step marked in `is_suspect`, (n,), until its response is linear."""
    slopes, _ = _compute_forward_differences(problem, center, trial_steps)
    for _ in range(MAX_SHRINK_ITERATIONS):
        is_representable = center + trial_steps / STEP_SHRINK_FACTOR != center
        is_suspect = is_suspect & is_representable
        if not is_suspect.any():
            break
        shorter_steps = np.where(is_suspect, trial_steps / STEP_SHRINK_FACTOR, trial_steps)
        shorter_slopes = _compute_forward_differences(problem, center, shorter_steps)[0]
        squared_change = compute_squared_norm(shorter_slopes - slopes)
        is_suspect &= squared_change > MAX_SLOPE_CHANGE**2 * compute_squared_norm(shorter_slopes)
        is_suspect &= shorter_slopes.any(axis=1)
        trial_steps = np.where(is_suspect, shorter_steps, trial_steps)
        slopes = np.where(is_suspect[:, None], shorter_slopes, slopes)
    return trial_steps


def _compute_forward_differences(
    problem: Problem, center: Array, trial_steps: Array
) -> tuple[Array, Array]:
    """Return the whitened slopes, (n, w), and the logp-only terms' curvature on each axis, (n,).

    The curvature is NaN for an axis along which the model fails.
    """
    parameter_count = len(center)
    logp_columns = problem.logp_columns
    priors = problem.priors
    points = build_trial_points(priors, center, trial_steps)
    steps = np.diag(points[1:] - center)
    can_step_back = (center - steps > priors.lower) & (center - steps < priors.upper)
    second_nodes = np.where(can_step_back, -1, 2)
    if logp_columns:
        second_offsets = np.diag(second_nodes * orient_steps(priors, center, trial_steps))
        points = np.vstack([points, center + second_offsets])
    observables = problem.compute_observables(points)
    changes = observables[1:] - problem.require_observables(center[None])
    has_failed = ~problem.is_successful(changes).reshape(-1, parameter_count).all(axis=0)
    changes[np.tile(has_failed, len(changes) // parameter_count)] = 0
    slopes = problem.whiten_differences(changes[:parameter_count]) / steps[:, None]
    curvature = np.zeros(parameter_count)
    if logp_columns:
        slopes = slopes[:, : -len(logp_columns)]
        first_changes, second_changes = np.split(changes[:, logp_columns].sum(axis=1), 2)
        curvature = np.abs(second_changes - second_nodes * first_changes) / (2 * steps**2)
    return slopes, np.where(has_failed, np.nan, curvature)
