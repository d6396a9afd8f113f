"""The loop that estimates the true posterior, as a sequence of stages over an explicit state.

An emulator replaces an expensive theory, and a surrogate replaces likelihoods that run one point at
a time. Each round runs `STAGES` in order. A stage returns `Action.RESAMPLE` if its test fails or it
otherwise makes the pilot sample out of date, which starts a new round. The loop ends when every
stage of one round has returned `Action.CONTINUE`. Nothing is refitted after that.

Every stage that can resample has a limit: the call budget, a stall test, or a count in the state.
At a limit the stage continues, so the loop can end unconverged; `ConvergenceStatus` says how.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.emulator_stage import (
    extend_trust_region,
    revalidate_emulator,
    validate_emulator,
)
from cobaya_dali.posterior.emulator_state import EmulatorState
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.fitted_posterior import FittedPosterior
from cobaya_dali.posterior.sampling_stage import (
    draw_final_sample,
    draw_pilot_sample,
    verify_final_sample,
)
from cobaya_dali.posterior.search_stage import (
    MAX_DEGENERACY_SEARCHES,
    MAX_MODE_SEARCHES,
    search_modes,
    trace_degeneracies,
)
from cobaya_dali.posterior.state import (
    Action,
    LoopContext,
    LoopState,
    PosteriorGuess,
    SearchState,
    Stage,
)
from cobaya_dali.posterior.surrogate_stage import (
    create_surrogate,
    fit_surrogate,
    validate_surrogate,
    validate_surrogate_coarsely,
)
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import Settings

# Evaluation points are placed with this seed, so that a rerun with another `seed` finds them in the
# cache. The exception is a final sample that fails verification, whose rows are then evaluated.
PLACEMENT_SEED = 20221112

STAGES: tuple[Stage, ...] = (
    fit_surrogate,
    draw_pilot_sample,
    validate_surrogate_coarsely,
    validate_emulator,
    extend_trust_region,
    search_modes,
    trace_degeneracies,
    validate_surrogate,
    # Repeated, since the surrogate may only now have proved accurate enough for it.
    trace_degeneracies,
    revalidate_emulator,
    draw_final_sample,
    verify_final_sample,
)


def fit_posterior(
    problem: Problem,
    settings: Settings,
    modes: Sequence[GaussianApproximation],
    stencil: Stencil | None = None,
    *,
    is_warm_start: bool = False,
) -> FittedPosterior:
    """Run the loop until a final sample is verified, or a limit is reached.

    Parameters
    ----------
    modes : sequence of GaussianApproximation
        The main mode, and any others that are known.
    stencil : Stencil, optional
        A stencil over the slow parameters, if the evaluation store holds one.
    is_warm_start : bool
        Whether the store holds the evaluations of an earlier, similar posterior.
    """
    context = LoopContext(problem, settings, np.random.default_rng(PLACEMENT_SEED))
    state = create_initial_state(context, modes, stencil, is_warm_start=is_warm_start)
    state = run_stages(state, context, STAGES)
    return FittedPosterior(state, context, PosteriorEstimate.from_state(state, context))


def create_initial_state(
    context: LoopContext,
    modes: Sequence[GaussianApproximation],
    stencil: Stencil | None = None,
    *,
    is_warm_start: bool = False,
) -> LoopState:
    """Return the state before the first round. The arguments are those of `fit_posterior`."""
    settings = context.settings
    emulator = None
    if context.problem.slow_mask.any() and not (settings.cheap and settings.exact):
        emulator = EmulatorState.from_problem(
            context.problem, modes[0], stencil, is_warm_start=is_warm_start
        )
    search = SearchState(
        remaining_mode_searches=MAX_MODE_SEARCHES if settings.exact else 0,
        remaining_degeneracy_searches=MAX_DEGENERACY_SEARCHES,
        is_complete=not settings.exact,
    )
    guess = PosteriorGuess(modes[0])
    state = LoopState(
        emulator=emulator,
        surrogate=None,
        modes=tuple(modes),
        guess=guess,
        previous_guess=guess,
        pilot=EvaluatedSamples.from_point(modes[0].mean),
        search=search,
    )
    return replace(state, surrogate=create_surrogate(state, context))


def run_stages(state: LoopState, context: LoopContext, stages: Sequence[Stage]) -> LoopState:
    """Repeat rounds of `stages` until each stage of one round returns `Action.CONTINUE`."""
    while True:
        for stage in stages:
            state, action = stage(state, context)
            if action is Action.RESAMPLE:
                break
        else:
            return state
