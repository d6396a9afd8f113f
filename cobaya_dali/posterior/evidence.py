"""The Bayesian evidence: the mean of the likelihood over the normalised prior."""

import numpy as np

from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.sampler import SamplerConfig, sample_posterior
from cobaya_dali.sampling.weighted_samples import WeightedSamples

# For the integral of the `prior:` entries, which Cobaya does not normalise.
PRIOR_SAMPLER_CONFIG = SamplerConfig(
    precision=0.01, batch_size=4096, max_draws=60_000, tuning_rounds=12
)


def compute_log_evidence(
    problem: Problem, samples: WeightedSamples, surrogate_error: float
) -> tuple[float, float]:
    """Return ln Z and its error, or NaN for both if a prior is improper.

    `samples` were drawn from `problem.compute_chi2`, and `surrogate_error` is the error in ln Z
    that validation measured for the surrogate models.
    """
    priors = problem.priors
    if not np.isfinite(priors.width).all():
        return np.nan, np.nan
    log_prior_volume = priors.chi2_offset / 2
    volume_error = 0.0
    if problem.joint_priors:
        modes = [
            GaussianApproximation(samples.mean, samples.covariance),
            GaussianApproximation(priors.median, np.diag(priors.width**2)),
        ]
        rng = np.random.default_rng(0)
        prior_samples = sample_posterior(
            problem.compute_prior_chi2, modes, rng, PRIOR_SAMPLER_CONFIG
        )
        log_prior_volume, volume_error = prior_samples.log_integral
    log_integral, integral_error = samples.log_integral
    error = np.linalg.norm([integral_error, volume_error, surrogate_error])
    return float(log_integral - log_prior_volume), float(error)
