"""Contexts, states and samples with which a test calls one stage of the loop, without Cobaya."""

import math

import numpy as np

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.loop import create_initial_state
from cobaya_dali.posterior.sampling_stage import draw_pilot_sample
from cobaya_dali.posterior.state import LoopContext
from cobaya_dali.posterior.surrogate_stage import fit_surrogate
from cobaya_dali.problem.settings import Settings
from cobaya_dali.sampling.sampler import SamplerConfig
from cobaya_dali.surrogates.trust_region import SurrogateDomain, TrustRegion, WhiteningTransform
from tests.reference.array_problem import build_array_problem

SAMPLER_CONFIG = SamplerConfig(precision=0.01, batch_size=2048, max_draws=60_000, tuning_rounds=8)
TOLERANCE = 0.03
# Keyword arguments of `build_context` that select which surrogate models the loop uses.
DIRECT = {}
EMULATOR_ONLY = {"slow_seconds": 1.0, "is_vectorized": True}
SURROGATE_ONLY = {"fast_seconds": 0.01}
EMULATOR_AND_SURROGATE = {"slow_seconds": 1.0, "fast_seconds": 0.01}


def build_context(theory, bounds, *, seed=0, **problem_options):
    """Return the loop's context for the arguments of `build_array_problem`."""
    problem = build_array_problem(theory, bounds, **problem_options)
    settings = Settings(
        steps=np.full(len(bounds), np.nan),
        order=2,
        check=True,
        exact=True,
        cheap=not problem.costs.is_emulation_worthwhile,
        max_calls=problem_options.get("max_calls", math.inf),
        tolerance=TOLERANCE,
        seed=seed,
    )
    return LoopContext(problem, settings, np.random.default_rng(0))


def build_initial_state(context, sigma=1.0):
    """Return the state for a mode at the origin. An emulator gets 2 n + 1 training points."""
    dimension = len(context.problem.priors)
    if not context.settings.cheap:
        axes = sigma * np.eye(dimension)
        context.problem.store.fetch_evaluations(np.vstack([np.zeros(dimension), axes, -axes]))
    return create_initial_state(context, [build_unit_gaussian(dimension, sigma)])


def start_round(state, context):
    """Return the state after the two stages that begin every round."""
    state, _ = fit_surrogate(state, context)
    state, _ = draw_pilot_sample(state, context)
    return state


def build_unit_gaussian(dimension, sigma=1.0):
    return GaussianApproximation(np.zeros(dimension), sigma**2 * np.eye(dimension))


def build_density(compute_chi2):
    """Return the `Density` whose only score is chi-square."""
    return lambda points: (compute_chi2(points), compute_chi2(points)[:, None])


def draw_samples(density, modes, seed=0, temperature=2.0):
    rng = np.random.default_rng(seed)
    return EvaluatedSamples.from_density(density, modes, [], rng, SAMPLER_CONFIG, 6000, temperature)


def build_trust_region(dimension, radius=np.inf, boundary=()):
    """Return the domain of a ball about the origin, with an optional feasibility boundary."""
    boundary = np.array(boundary, dtype=float, ndmin=2)
    trust_region = TrustRegion(np.zeros((1, dimension)), radius, boundary)
    whitening = WhiteningTransform.from_gaussian(build_unit_gaussian(dimension))
    return SurrogateDomain(np.ones(dimension, dtype=bool), whitening, trust_region)
