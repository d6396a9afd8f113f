"""The stages that draw the pilot sample and the final sample, and that verify the latter."""

from dataclasses import replace

import numpy as np

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.emulator_stage import extend_trust_region, revalidate_emulator
from cobaya_dali.posterior.evaluated_samples import Density, EvaluatedSamples
from cobaya_dali.posterior.moment_errors import MomentErrors
from cobaya_dali.posterior.state import (
    Action,
    LoopContext,
    LoopState,
    PosteriorGuess,
    get_sampled_density,
    is_density_vectorized,
    is_model_cheap,
)
from cobaya_dali.sampling.sampler import SamplerConfig
from cobaya_dali.sampling.weighted_samples import MAX_CHAIN_ROWS, WeightedSamples

# The sampler's limits for a pilot, if the density is vectorized and if it is not (empirical).
VECTORIZED_PILOT_CONFIG = SamplerConfig(
    precision=0.025, batch_size=1024, max_draws=24_000, tuning_rounds=6
)
SERIAL_PILOT_CONFIG = SamplerConfig(
    precision=0.035, batch_size=512, max_draws=30_000, tuning_rounds=8
)
MAX_PILOT_ROWS = 6000
# The pilot's temperature is 1 + this / sqrt(n), which keeps a fifth of its samples effective.
PILOT_TEMPERATURE_SCALE = 2.5
# A density that is neither vectorized nor cheap is explored widely in at most this many dimensions.
MAX_SERIAL_EXPLORATION_DIMENSION = 6
# The guess keeps this fraction of its previous covariance, so a spurious mode cannot collapse it.
RETAINED_COVARIANCE_FRACTION = 0.05

# The sampler's limits for the final sample, by the cost of the density (empirical).
# Each `precision` is a fraction of `tolerance`.
VECTORIZED_FINAL_CONFIG = SamplerConfig(
    precision=0.13, batch_size=4096, max_draws=400_000, tuning_rounds=30
)
CHEAP_FINAL_CONFIG = SamplerConfig(
    precision=0.22, batch_size=2048, max_draws=400_000, tuning_rounds=20
)
EXPENSIVE_FINAL_CONFIG = SamplerConfig(
    precision=0.36, batch_size=1024, max_draws=200_000, tuning_rounds=20
)
# One large weight can spoil a sample, which then initialises another attempt, up to this many.
MAX_SAMPLER_ATTEMPTS = 3
# The loop ends unconverged when it has drawn this many final samples.
MAX_FINAL_SAMPLES = 6


def draw_pilot_sample(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Draw a quick sample, and update the guess. It is tempered, so that it covers the tails."""
    density = get_sampled_density(state, context)
    modes = (_choose_main_mode(state, density), *state.modes[1:])
    is_vectorized = is_density_vectorized(state, context)
    parameter_count = len(context.problem.parameter_names)
    is_small = parameter_count <= MAX_SERIAL_EXPLORATION_DIMENSION
    temperature = 1.0
    if is_vectorized or (state.emulator is not None and is_small):
        temperature += PILOT_TEMPERATURE_SCALE / parameter_count**0.5
    config = VECTORIZED_PILOT_CONFIG if is_vectorized else SERIAL_PILOT_CONFIG
    initial_samples = state.guess.initial_samples
    pilot = EvaluatedSamples.from_density(
        density, modes, initial_samples, context.rng, config, MAX_PILOT_ROWS, temperature
    )

    retained_covariance = RETAINED_COVARIANCE_FRACTION * state.guess.gaussian.covariance
    covariance = pilot.posterior.covariance + retained_covariance
    guess = PosteriorGuess(GaussianApproximation(pilot.posterior.mean, covariance), (pilot.rows,))
    state = replace(state, modes=modes, pilot=pilot, guess=guess, previous_guess=state.guess)
    return state, Action.CONTINUE


def _choose_main_mode(state: LoopState, density: Density) -> GaussianApproximation:
    """Return the main mode, moved to the emulator's best training point if that is far better.

    That point is certain to lie in the trust region, and the mode is not.
    """
    mode = state.modes[0]
    if state.emulator is None:
        return mode
    points = np.array([mode.mean, state.emulator.fit.points[0]])
    mode_chi2, training_chi2 = density(points)[0]
    is_training_point_better = training_chi2 < mode_chi2 - len(mode.mean)
    return replace(mode, mean=points[1] if is_training_point_better else points[0])


def draw_final_sample(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Draw a sample of full precision. This is the only stage that uses the user's seed."""
    if is_density_vectorized(state, context):
        config = VECTORIZED_FINAL_CONFIG
    elif is_model_cheap(state, context):
        config = CHEAP_FINAL_CONFIG
    else:
        config = EXPENSIVE_FINAL_CONFIG
    tolerance = context.settings.tolerance
    config = replace(config, precision=config.precision * tolerance)
    density = get_sampled_density(state, context)
    rng = np.random.default_rng(context.settings.seed)
    initial_samples = state.guess.initial_samples
    for _ in range(MAX_SAMPLER_ATTEMPTS):
        samples = EvaluatedSamples.from_density(
            density, state.modes, initial_samples, rng, config, MAX_CHAIN_ROWS
        )
        if is_sample_precise(samples.all_samples, tolerance):
            break
        initial_samples += (samples.rows,)
    state = replace(state, final_samples=samples, final_sample_count=state.final_sample_count + 1)
    return state, Action.CONTINUE


def is_sample_precise(samples: WeightedSamples, tolerance: float) -> bool:
    """Return whether the sampler has mixed, with Monte Carlo errors within `tolerance`."""
    return samples.is_mixed and MomentErrors.from_samples(samples).maximum <= tolerance


def verify_final_sample(state: LoopState, context: LoopContext) -> tuple[LoopState, Action]:
    """Accept the final sample if the validations of the pilot sample apply to it.

    Otherwise it initialises the next round's sampler. Sample number `MAX_FINAL_SAMPLES` is not
    tested, and ends the loop unconverged.
    """
    samples = state.final_samples
    assert samples is not None
    if state.final_sample_count == MAX_FINAL_SAMPLES:
        return state, Action.CONTINUE
    is_surrogate_valid = state.surrogate is None or samples.is_consistent_with(state.pilot)
    action = Action.CONTINUE if is_surrogate_valid else Action.RESAMPLE
    if action is Action.CONTINUE:
        state, action = revalidate_emulator(state, context, samples)
    if action is Action.CONTINUE:
        state, action = extend_trust_region(state, context, samples)
    if action is Action.CONTINUE:
        return replace(state, is_final_sample_verified=True), action
    return replace(state, guess=state.guess.with_added_samples([samples.rows])), action
