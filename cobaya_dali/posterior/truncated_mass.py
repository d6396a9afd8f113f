"""The fraction of a posterior that is lost where the model fails."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from cobaya_dali.numerics.arrays import compute_scaled_cholesky
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.feasibility import compute_feasibility_margin
from cobaya_dali.surrogates.trust_region import SurrogateDomain

# This many samples are perturbed, to count those that cross the feasibility boundary (empirical).
PERTURBED_SAMPLE_COUNT = 12_000
# The perturbation, in posterior standard deviations (empirical).
PERTURBATION_SIGMAS = 0.25


@dataclass(frozen=True)
class TruncatedMass:
    """The `fraction` of the posterior mass that is lost, and the model's error message."""

    fraction: float
    cause: str

    @classmethod
    def from_samples(
        cls,
        problem: Problem,
        domains: Sequence[SurrogateDomain],
        samples: WeightedSamples,
        *,
        is_boundary_known: bool,
    ) -> TruncatedMass:
        """Estimate the loss from the density at the boundary, as for a truncated Gaussian.

        If `is_boundary_known`, the feasibility boundaries of `domains` are the only ones, and
        `problem` is not evaluated.
        """
        cause = problem.likelihoods.last_failure or problem.store.last_failure
        if not cause:
            return cls(0.0, "")
        rng = np.random.default_rng(0)
        points = samples.resample_rows(PERTURBED_SAMPLE_COUNT, rng).points
        cholesky_factor = compute_scaled_cholesky(samples.covariance)
        points += PERTURBATION_SIGMAS * rng.standard_normal(points.shape) @ cholesky_factor.T
        points = points[np.isfinite(problem.compute_prior_chi2(points))]
        is_infeasible = np.zeros(len(points), dtype=bool)
        for domain in domains:
            boundary = domain.trust_region.feasibility_boundary
            is_infeasible |= compute_feasibility_margin(boundary, domain.whiten_points(points)) < 0
        if is_infeasible.any():
            cause = problem.store.last_failure or cause
        if not is_boundary_known:
            is_unknown = ~is_infeasible & problem.is_in_trust_region(points)
            is_infeasible[is_unknown] = np.isinf(problem.compute_chi2(points[is_unknown]))
        crossing_fraction = is_infeasible.sum() / PERTURBED_SAMPLE_COUNT
        return cls(_convert_to_lost_fraction(crossing_fraction), cause)


def _convert_to_lost_fraction(crossing_fraction: float) -> float:
    """Return the lost mass of the truncated Gaussian that has this fraction of crossings.

    For a cut at t standard deviations, the density there is p = phi(t) / Phi(t), and the variance
    is 1 - t p - p^2. The fraction that crosses decreases with t, so it can be inverted.
    """
    t = np.linspace(6, -1, 141)
    density = np.exp(-(t**2) / 2) / np.sqrt(2 * np.pi) / ndtr(t)
    variance = 1 - t * density - density**2
    crossing_fractions = PERTURBATION_SIGMAS * density * np.sqrt(variance / (2 * np.pi))
    # This first-order term allows for the slope of the density.
    crossing_fractions *= 1 + PERTURBATION_SIGMAS * t.clip(0) * np.sqrt(np.pi / 8)
    return float(np.interp(crossing_fraction, crossing_fractions, ndtr(-t), left=0))
