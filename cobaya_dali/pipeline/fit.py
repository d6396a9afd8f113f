"""The costly half of a forecast: the derivatives, DALI's samples and the true posterior.

The derivatives normally come first, from a stencil. If the mode must be found with an expensive
theory, or if the stencil fails, the loop runs first and they come from its emulator or its samples.
"""

import itertools
import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.dali.modes import MAX_MODE_DELTA_CHI2
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.errors import TheoryError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.pipeline.expansion_point import (
    ExpansionResult,
    ForecastStart,
    estimate_mode_without_stencil,
    expand_by_emulator,
    expand_by_regression,
    expand_by_stencil,
    find_initial_mode,
)
from cobaya_dali.pipeline.periodic import (
    build_start_at_mode,
    center_periods,
    is_in_wrong_period,
    is_off_center,
    scan_periods,
)
from cobaya_dali.posterior.estimate import MAX_CHECK_CALLS
from cobaya_dali.posterior.fitted_posterior import FittedPosterior
from cobaya_dali.posterior.loop import fit_posterior
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import DEFAULT_EXTRA_CALLS, Settings, count_stencil_points
from cobaya_dali.sampling.sampler import SamplerConfig
from cobaya_dali.surrogates.emulator import ValidatedEmulator

log = logging.getLogger("forecast")

# A fit restarts at most this many times to centre its periodic parameters on their mode.
MAX_PERIOD_RESTARTS = 3


@dataclass(frozen=True)
class ForecastFit:
    """The derivatives and DALI, with the true posterior unless `check` and `exact` are both off."""

    problem: Problem
    derivatives: ExpansionResult
    diagnostics: DaliDiagnostics
    posterior: FittedPosterior | None = None
    emulator: ValidatedEmulator | None = None


@dataclass(frozen=True)
class _Restart:
    """The outcome of an attempt whose periodic ranges were not centred on `mode`, (n,)."""

    mode: Array


def fit_forecast(
    problem: Problem, start: ForecastStart, settings: Settings, sampler_config: SamplerConfig
) -> ForecastFit:
    """Fit `problem`, restarting until each periodic range is centred on its mode.

    `sampler_config` applies to DALI's samples.
    """
    start = scan_periods(problem, start)
    previous_mode = None
    restart_count = 0
    while True:
        may_restart = restart_count < MAX_PERIOD_RESTARTS
        outcome = _attempt_fit(
            problem, start, previous_mode, settings, sampler_config, may_restart=may_restart
        )
        if isinstance(outcome, ForecastFit):
            return outcome
        log.info("A periodic parameter has its mode at another phase, so the fit restarts there.")
        previous_mode = problem.priors.wrap_points(outcome.mode)
        start = build_start_at_mode(problem.priors, start, previous_mode)
        restart_count += 1


def _attempt_fit(
    problem: Problem,
    start: ForecastStart,
    previous_mode: Array | None,
    settings: Settings,
    sampler_config: SamplerConfig,
    *,
    may_restart: bool,
) -> ForecastFit | _Restart:
    """Fit with periodic ranges centred on the expansion point.

    Where that point is given rather than fitted, they are centred on `previous_mode`, (n,), if an
    earlier attempt found one.
    """
    user_priors = problem.priors
    problem = replace(problem, priors=user_priors.with_periods_centered_on(start.point))
    derivatives = _expand_before_posterior(problem, start, settings)
    if derivatives is None:
        modes = [_find_mode_without_derivatives(problem, start, settings)]
        point = modes[0].mean
        stencil = start.stencil
    else:
        point = derivatives.expansion.center
        stencil = derivatives.stencil
    if may_restart and is_in_wrong_period(user_priors, start, point):
        return _Restart(point)
    center = point if previous_mode is None else np.where(start.is_free, point, previous_mode)
    problem = center_periods(problem, center)

    diagnostics = None
    if derivatives is not None:
        diagnostics = _diagnose_dali(problem, derivatives, settings, sampler_config)
        modes = diagnostics.modes
        if not (settings.check or settings.exact):
            return ForecastFit(problem, derivatives, diagnostics)

    posterior = _run_loop(problem, modes, stencil, start, settings)
    if may_restart and is_off_center(posterior.likelihood_problem, center, posterior.best_point):
        return _Restart(posterior.best_point)
    remaining_evaluations = 0
    if derivatives is None:
        remaining_evaluations = count_stencil_points(len(problem.parameter_names), 2)
    problem.progress.set_expected_work(0, remaining_evaluations, is_final_stage=True)
    emulator = None
    if posterior.state.emulator is not None:
        emulator = posterior.state.emulator.to_validated_emulator(posterior.estimate.samples)
    if derivatives is None or diagnostics is None:
        derivatives = _expand_after_posterior(posterior, start, settings)
        diagnostics = _diagnose_dali(problem, derivatives, settings, sampler_config)
    return ForecastFit(problem, derivatives, diagnostics, posterior, emulator)


def _are_derivatives_emulated(problem: Problem, start: ForecastStart, settings: Settings) -> bool:
    """Return whether the derivatives should come from the loop's emulator.

    The search for the mode already measures them, so a stencil there would pay for each twice.
    """
    is_mode_fitted = (start.is_free & problem.slow_mask).any()
    has_automatic_steps = np.isnan(settings.steps[problem.slow_mask]).all()
    can_find_mode = not problem.has_emulated_chi2 or start.previous_posterior is not None
    has_emulator = (settings.check or settings.exact) and not settings.cheap
    is_supported = has_automatic_steps and settings.order < 3 and can_find_mode
    return bool(is_mode_fitted and is_supported and has_emulator)


def _expand_before_posterior(
    problem: Problem, start: ForecastStart, settings: Settings
) -> ExpansionResult | None:
    """Differentiate by a stencil, or return None if the posterior must come first."""
    problem.progress.begin_stage("Derivatives")
    if _are_derivatives_emulated(problem, start, settings):
        return None
    try:
        return expand_by_stencil(problem, start, settings)
    except TheoryError as error:
        if not settings.exact or not np.isnan(settings.steps).all():
            raise
        log.info("Finite differences fail here, so the posterior comes first. %s", error)
        return None


def _find_mode_without_derivatives(
    problem: Problem, start: ForecastStart, settings: Settings
) -> GaussianApproximation:
    if _are_derivatives_emulated(problem, start, settings):
        return find_initial_mode(problem, start)
    return estimate_mode_without_stencil(problem, start)


def _expand_after_posterior(
    posterior: FittedPosterior, start: ForecastStart, settings: Settings
) -> ExpansionResult:
    """Differentiate the emulator at the mode or, if that fails, regress on posterior samples."""
    posterior.problem.progress.begin_stage("Derivatives")
    point = np.where(start.is_free, posterior.best_point, start.point)
    emulator = posterior.state.emulator
    if emulator is not None:
        try:
            derivatives = expand_by_emulator(emulator.fit, point, start, settings.order)
            return replace(derivatives, stencil=start.stencil)
        except TheoryError as error:
            log.info("Finite differences fail at the mode. %s", error)
    samples = posterior.estimate.samples
    return expand_by_regression(posterior.likelihood_problem, point, samples, settings.order)


def _diagnose_dali(
    problem: Problem,
    derivatives: ExpansionResult,
    settings: Settings,
    sampler_config: SamplerConfig,
) -> DaliDiagnostics:
    problem.progress.begin_stage("Sampling DALI")
    posterior = DaliPosterior(derivatives.expansion.sum_tensors(joint_priors=True), problem.priors)
    is_allowed = problem.is_allowed if problem.joint_priors else None
    return DaliDiagnostics.from_posterior(posterior, settings.seed, sampler_config, is_allowed)


def _run_loop(
    problem: Problem,
    modes: list[GaussianApproximation],
    stencil: Stencil | None,
    start: ForecastStart,
    settings: Settings,
) -> FittedPosterior:
    """Run the loop within its budget, from those `modes` that the true model confirms."""
    problem.progress.begin_stage("Sampling the posterior")
    stencil_size = count_stencil_points(int(problem.slow_mask.sum()), 2)
    max_calls = math.inf
    if not settings.exact:
        max_calls = MAX_CHECK_CALLS + (stencil_size if stencil is None else 0)
    elif math.isinf(settings.max_calls):
        max_calls = DEFAULT_EXTRA_CALLS + stencil_size
    with problem.budget.limit_calls(max_calls):
        modes = modes[: 1 + int(min(len(modes), problem.budget.remaining_count))]
        if len(modes) > 1:
            chi2 = problem.compute_chi2(np.array([mode.mean for mode in modes]))
            is_confirmed = chi2 - chi2[0] < MAX_MODE_DELTA_CHI2
            modes = list(itertools.compress(modes, is_confirmed))
        is_warm_start = start.previous_posterior is not None
        return fit_posterior(problem, settings, modes, stencil, is_warm_start=is_warm_start)
