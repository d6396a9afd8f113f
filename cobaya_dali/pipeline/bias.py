"""The parameter bias caused by an effect that is in the data but not in the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.pipeline.expansion_point import ForecastStart
from cobaya_dali.pipeline.forecast import run_forecast
from cobaya_dali.pipeline.output import Assessment, ForecastOutput
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import Settings
from cobaya_dali.sampling.sampler import SamplerConfig

# Empirical: Fisher's formula fails if its error exceeds this fraction of both sigma and the bias.
MAX_FORMULA_ERROR = 0.1


@dataclass(frozen=True)
class ParameterBias:
    """The bias in one parameter.

    Attributes
    ----------
    sigma : float
        The unbiased standard deviation: the exact posterior's if known, and otherwise Fisher's.
    fisher, exact : float
        The bias by Fisher's linear formula, and the shift of the exact mean (NaN if unknown).
    fisher_sigmas, exact_sigmas : float
        Each divided by the unbiased standard deviation from the same method.
    formula_fails : bool or None
        Whether `fisher` and `exact` disagree; None if `exact` is unknown.
    """

    sigma: float
    fisher: float
    fisher_sigmas: float
    exact: float
    exact_sigmas: float
    formula_fails: bool | None


def run_biased_forecast(
    unbiased_problem: Problem,
    biased_problem: Problem,
    data_shifts: Mapping[str, Array],
    start: ForecastStart,
    settings: Settings,
    sampler_config: SamplerConfig,
) -> tuple[ForecastOutput, dict[str, ParameterBias]]:
    """Forecast both problems, and return the biased forecast with each parameter's bias.

    The data of `biased_problem` are those of `unbiased_problem` plus `data_shifts`, which holds a
    vector for each affected likelihood, by name.
    """
    unbiased = run_forecast(unbiased_problem, start, replace(settings, profiles=()), sampler_config)
    bias_vector = sum(
        unbiased.derivatives.expansion.compute_bias_vector(term, data_shifts[term.name])
        for term in unbiased_problem.terms
        if term.name in data_shifts
    )
    fisher_bias = unbiased.assessment.diagnostics.posterior.covariance @ bias_vector
    if settings.check or settings.exact:
        start = replace(start, is_free=np.ones_like(start.is_free))
    warm_start = unbiased.to_warm_start(start, unbiased_problem)
    biased = run_forecast(biased_problem, warm_start, settings, sampler_config)
    return biased, _compare_biases(fisher_bias, unbiased.assessment, biased.assessment)


def _compare_biases(
    fisher_bias: Array, unbiased: Assessment, biased: Assessment
) -> dict[str, ParameterBias]:
    """Compare `fisher_bias`, (n,), with the shift of the exact mean, if both runs converged."""
    posterior = unbiased.diagnostics.posterior
    unbiased_estimate = unbiased.reference_posterior
    biased_estimate = biased.reference_posterior
    exact_bias = np.nan * fisher_bias
    sigma = posterior.std
    formula_fails: list[bool | None] = [None] * len(fisher_bias)
    is_exact = unbiased.verdict.best == biased.verdict.best == "exact"
    if unbiased_estimate and biased_estimate and is_exact:
        sigma = unbiased_estimate.samples.std
        mean_shift = biased_estimate.samples.mean - unbiased_estimate.samples.mean
        exact_bias = posterior.priors.to_nearest_period(mean_shift, 0 * sigma)
        tolerance = MAX_FORMULA_ERROR * np.maximum(sigma, np.abs(exact_bias))
        formula_fails = (np.abs(fisher_bias - exact_bias) > tolerance).tolist()
    return {
        name: ParameterBias(
            sigma=float(sigma[index]),
            fisher=float(fisher_bias[index]),
            fisher_sigmas=float(fisher_bias[index] / posterior.std[index]),
            exact=float(exact_bias[index]),
            exact_sigmas=float(exact_bias[index] / sigma[index]),
            formula_fails=formula_fails[index],
        )
        for index, name in enumerate(posterior.names)
    }
