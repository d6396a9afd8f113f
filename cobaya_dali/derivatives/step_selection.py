"""Selection of finite-difference steps that are as small as the measured noise allows."""

from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.derivatives.noise import (
    estimate_likelihood_noise,
    estimate_theory_noise,
    select_noise_line,
)
from cobaya_dali.derivatives.trial_steps import (
    MIN_RESPONSE,
    build_trial_points,
    compute_pilot_differences,
    orient_steps,
    shrink_saturated_steps,
)
from cobaya_dali.numerics.arrays import Array, round_to_power_of_two
from cobaya_dali.problem.problem import Problem

# Values without a stated derivation are empirical.

# A response that saturates below this many standard deviations is treated as noise.
MIN_SATURATED_RESPONSE = 0.3
# A response is significant if it is this many times the noise.
MIN_SIGNAL_TO_NOISE = 10
# Limit on the alternations between the likelihood noise and the pilot differences.
MAX_NOISE_ITERATIONS = 2
# A step below this many standard deviations has negligible truncation error.
NEGLIGIBLE_TRUNCATION_STEP = 0.02
# Noise is negligible if it changes the whitened observables predicted at one sigma by under this.
NEGLIGIBLE_NOISE_ERROR = 1e-3


@dataclass(frozen=True)
class StepSelection:
    """Finite-difference steps, and the measurements from which they were selected.

    Attributes
    ----------
    steps : (n,) array
        The unsigned steps.
    trial_steps : (n,) array
        The signed trial steps, at which the model has been evaluated.
    scales : (n,) array
        Approximate marginal standard deviations; zero if the user gave every step.
    noise_line : (n,) array or None
        The offset from the center along which the theory's noise was measured.
    theory_noise : float
        The noise in the whitened observables. It is at least `likelihood_noise`.
    likelihood_noise : float
        The scatter of the logp-only terms' -ln L about its smooth part; zero if they are smooth.
    """

    steps: Array
    trial_steps: Array
    scales: Array
    noise_line: Array | None = None
    theory_noise: float = 0.0
    likelihood_noise: float = 0.0

    def with_cached_steps(self, cached_steps: Array) -> StepSelection:
        """Return a copy that uses each of `cached_steps`, (n,), that gives the same derivatives.

        These are an earlier forecast's steps, with NaN where it has none. Using any other would
        make the result depend on the contents of the cache.
        """
        noise_limits = self.scales * np.sqrt(self.theory_noise / NEGLIGIBLE_NOISE_ERROR)
        min_steps = np.minimum(self.steps, noise_limits)
        max_steps = np.maximum(2 * self.steps, NEGLIGIBLE_TRUNCATION_STEP * self.scales)
        is_equivalent = (min_steps <= cached_steps) & (cached_steps <= max_steps)
        return replace(self, steps=np.where(is_equivalent, cached_steps, self.steps))


def select_steps(
    problem: Problem, center: Array, user_steps: Array, order: int, noise_line: Array | None = None
) -> StepSelection:
    """Select a step for each NaN entry of `user_steps`, (n,), for a stencil of degree `order`.

    This costs about s + 6 theory calls for s slow parameters. Six are saved if `noise_line`, (n,),
    is an offset along which an earlier forecast has measured the noise.
    """
    is_automatic = np.isnan(user_steps)
    if not is_automatic.any():
        return StepSelection(user_steps, user_steps, np.zeros(len(user_steps)))

    trial_steps = np.where(is_automatic, problem.trial_steps, user_steps)
    pilot = compute_pilot_differences(problem, center, trial_steps, is_automatic, MIN_RESPONSE)
    if noise_line is None:
        noise_line = select_noise_line(problem, center, pilot.scales, is_automatic)
    noise, is_saturated = estimate_theory_noise(problem, center, noise_line, pilot.slope_norms)

    # A response below the noise hides degeneracies, and so underestimates the scales.
    min_response = max(MIN_RESPONSE, MIN_SIGNAL_TO_NOISE * noise)
    if not is_saturated:
        pilot = compute_pilot_differences(
            problem, center, pilot.trial_steps, is_automatic, min_response
        )
    response = np.abs(pilot.trial_steps) * pilot.slope_norms
    is_weak = (response > 0) & (response < min_response)
    is_suspect = is_automatic & (is_saturated | is_weak)
    trial_steps = shrink_saturated_steps(problem, center, pilot.trial_steps, is_suspect)
    if (trial_steps != pilot.trial_steps).any():
        min_response = min(min_response, MIN_SATURATED_RESPONSE)
        pilot = compute_pilot_differences(problem, center, trial_steps, is_automatic, min_response)
        noise_line = select_noise_line(problem, center, pilot.scales, is_automatic)
        noise = estimate_theory_noise(problem, center, noise_line, pilot.slope_norms)[0]

    # Likelihood noise also corrupts the pilot's scales, so the two are estimated alternately.
    likelihood_noise = 0.0
    for _ in range(MAX_NOISE_ITERATIONS):
        trial_points = build_trial_points(problem.priors, center, pilot.trial_steps)
        estimate = estimate_likelihood_noise(problem, trial_points, is_automatic * pilot.scales)
        if not estimate:
            break
        likelihood_noise = estimate
        noise = max(noise, likelihood_noise)
        min_response = min(MIN_SIGNAL_TO_NOISE * np.sqrt(likelihood_noise), 1.0)
        pilot = compute_pilot_differences(
            problem, center, pilot.trial_steps, is_automatic, min_response
        )

    optimal_steps = compute_optimal_steps(problem, center, pilot.scales, noise, order)
    return StepSelection(
        steps=np.where(is_automatic, optimal_steps, user_steps),
        trial_steps=orient_steps(problem.priors, center, pilot.trial_steps),
        scales=pilot.scales,
        noise_line=noise_line,
        theory_noise=noise,
        likelihood_noise=likelihood_noise,
    )


def select_automatic_steps(problem: Problem, center: Array, order: int = 2) -> StepSelection:
    """Select every step at `center`, (n,), ignoring any that the user gave."""
    return select_steps(problem, center, np.full(len(center), np.nan), order)


def compute_optimal_steps(
    problem: Problem, center: Array, scales: Array, noise: float, order: int
) -> Array:
    """Return steps h, (n,), that balance noise, of size h^-order, against truncation, of size h.

    `scales`, (n,), are marginal standard deviations, and `noise` is in whitened observables.
    """
    priors = problem.priors
    ideal_steps = scales * min(1.0, 4 ** (order - 1) * noise ** (1 / (order + 1)))
    steps = round_to_power_of_two(ideal_steps, problem.trial_steps)
    # Theories are strongly nonlinear near physical bounds, so stay away from those, unless the
    # center is so near one that a one-sided stencil is more accurate.
    max_central_steps = np.minimum(priors.upper - center, center - priors.lower) / 3
    is_central = max_central_steps > ideal_steps / 4
    steps = np.where(is_central, np.minimum(steps, max_central_steps), steps)
    return np.minimum(steps, (priors.upper - priors.lower) / (2 * order + 2))
