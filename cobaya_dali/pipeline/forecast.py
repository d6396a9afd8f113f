"""A whole forecast: fit the problem, assess Fisher and DALI, and find the best fit and profiles."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cobaya_dali.derivatives.step_convergence import find_noisy_user_steps
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.pipeline.expansion_point import ForecastStart
from cobaya_dali.pipeline.fit import ForecastFit, fit_forecast
from cobaya_dali.pipeline.output import Assessment, ForecastOutput
from cobaya_dali.posterior.estimate import MAX_CHECK_CALLS
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import Settings, count_stencil_points
from cobaya_dali.sampling.sampler import SamplerConfig
from cobaya_dali.statistics.best_fit import (
    BestFit,
    find_fit_from_posterior,
    find_fit_from_tensors,
    is_on_boundary,
)
from cobaya_dali.statistics.objective import Objective
from cobaya_dali.statistics.profiles import Profile, compute_profile
from cobaya_dali.verdict.assessment import build_verdict
from cobaya_dali.verdict.check import ExactCheck
from cobaya_dali.verdict.fisher_findings import assess_inputs
from cobaya_dali.verdict.marginals import Marginals
from cobaya_dali.verdict.reference import ReferencePosterior

log = logging.getLogger("forecast")

# The chi-square objective and the posterior are compared at this many samples.
SHAPE_TEST_SAMPLES = 100


def run_forecast(
    problem: Problem, start: ForecastStart, settings: Settings, sampler_config: SamplerConfig
) -> ForecastOutput:
    """Run one forecast from `start`. `sampler_config` applies to DALI's samples."""
    call_count, evaluation_count = _estimate_work(problem, start, settings)
    problem.progress.plan_forecast(call_count, evaluation_count, len(problem.parameter_names))
    fit = fit_forecast(problem, start, settings, sampler_config)
    assessment = _assess_fit(fit, settings)

    posteriors = assessment.posteriors
    points = posteriors.samples[posteriors.best_kind].thin_rows(SHAPE_TEST_SAMPLES).points
    objective = Objective.from_problem(fit.problem, points[0])
    best_fit, profiles = _minimize_objective(fit, objective, points, settings.profiles)
    assessment = replace(assessment, best_fit=best_fit, profiles=profiles)
    return ForecastOutput(assessment, fit.derivatives, fit.emulator, fit.problem, objective)


def _estimate_work(problem: Problem, start: ForecastStart, settings: Settings) -> tuple[int, int]:
    """Return the expected theory calls and likelihood evaluations, for the progress report.

    The coefficients are rough fits to the benchmarks.
    """
    parameter_count = len(problem.parameter_names)
    slow_count = int(problem.slow_mask.sum())
    call_count = 0 if start.stencil else count_stencil_points(slow_count, 2) + slow_count + 6
    if not (settings.check or settings.exact):
        return call_count, 4 * count_stencil_points(parameter_count, 2)
    if problem.costs.is_cheap:
        return call_count, 50_000
    call_count = MAX_CHECK_CALLS if start.previous_posterior else call_count + 2 * MAX_CHECK_CALLS
    if problem.likelihoods.is_vectorized:
        return call_count, 0
    logp_evaluation_count = 2 * parameter_count**3 if problem.logp_columns else 0
    return call_count, 1000 + max(220 * parameter_count, logp_evaluation_count)


def _assess_fit(fit: ForecastFit, settings: Settings) -> Assessment:
    """Compare Fisher and DALI with the true posterior, as far as that is known."""
    problem = fit.problem
    diagnostics = fit.diagnostics
    expansion = fit.derivatives.expansion
    step_errors = fit.derivatives.noisy_step_errors
    estimate = None
    check = None
    if fit.posterior is not None:
        estimate = fit.posterior.estimate
        points, true_chi2 = estimate.validation_data
        exact_problem = fit.posterior.exact_problem
        check = ExactCheck.from_evaluations(diagnostics, exact_problem, points, true_chi2)
        has_user_step = ~np.isnan(settings.steps)
        if has_user_step.any():
            user_step_errors = find_noisy_user_steps(problem, expansion, has_user_step, points)
            step_errors = step_errors | user_step_errors

    posteriors = Marginals.from_forecast(diagnostics, problem, expansion, estimate)
    logp_only_names = [term.name for term in problem.terms if term.is_logp_only]
    findings = assess_inputs(
        step_errors, logp_only_names, is_from_regression=fit.derivatives.is_from_regression
    )
    reference = ReferencePosterior.from_estimate(estimate, check)
    verdict = build_verdict(
        diagnostics, posteriors, reference, findings, has_reliable_steps=not step_errors
    )
    return Assessment(diagnostics, verdict, posteriors, estimate, check)


def _minimize_objective(
    fit: ForecastFit, objective: Objective, points: Array, names: Sequence[str]
) -> tuple[BestFit | None, dict[str, Profile]]:
    """Return the best fit and the profiles of `names`. `points`, (k, n), are posterior samples."""
    dali_posterior = fit.diagnostics.posterior
    steps = np.abs(fit.derivatives.expansion.stencil.steps)
    if fit.posterior is None:
        return find_fit_from_tensors(fit.problem, objective, dali_posterior, steps, points), {}
    best_fit, posterior = find_fit_from_posterior(
        fit.posterior, objective, dali_posterior, steps, points
    )
    if best_fit is None:
        return None, {}
    profiles = {}
    for name in names:
        fit.problem.progress.begin_stage(f"Profiling {name}")
        profile, posterior = compute_profile(posterior, objective, best_fit.point, name)
        if profile is None:
            log.warning("%s has no profile: it does not vary, or max_calls ran out.", name)
            continue
        profiles[name] = profile
        if profile.best_fit.chi2 < best_fit.chi2:
            best_fit = profile.best_fit
    if fit.problem.joint_priors or posterior.estimate.truncated_mass.cause:
        best_fit = replace(best_fit, is_on_boundary=is_on_boundary(posterior, best_fit.point))
    return best_fit, profiles
