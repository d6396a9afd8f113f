"""The curvature tests, modes and samples of a DALI posterior, which need no theory call."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from cobaya_dali.dali.concavity import Concavity, measure_concavity
from cobaya_dali.dali.modes import find_dali_modes
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.dali.slices import PosteriorSlice, build_slices, find_line_concavity_onset
from cobaya_dali.numerics.arrays import BatchFunction
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.sampling.moments import Moments
from cobaya_dali.sampling.sampler import FINAL_SAMPLER_CONFIG, SamplerConfig, sample_posterior
from cobaya_dali.sampling.weighted_samples import WeightedSamples

# Values without a stated derivation are empirical.

# Bounds that truncate less of Fisher's Gaussian than this change no reported digit.
NEGLIGIBLE_TRUNCATED_MASS = 1e-4
# Samples are thinned to this many rows before a mask is applied.
MAX_MASKED_ROWS = 100_000
# Above this many parameters, DALI's chi-square is expensive enough that fewer samples are drawn.
MAX_FULL_PRECISION_PARAMETERS = 12
# The sampler's target error is then relaxed to at most this value.
MAX_RELAXED_PRECISION = 0.008
# Its limit on the number of draws is then reduced to no less than this value.
MIN_RELAXED_DRAWS = 60_000
# The expansion is taken to be valid within this many of Fisher's standard deviations.
CORE_RADIUS = 6


@dataclass(frozen=True)
class DaliDiagnostics:
    """The curvature tests and the samples of one DALI posterior.

    Attributes
    ----------
    slices : list of (PosteriorSlice, float or None)
        Each slice with its concavity onset, in delta chi-square.
    line_concavity_onset : float or None
        The onset for a posterior with one parameter.
    modes : list of GaussianApproximation
        The expansion point, then any separate mode.
    bounded_fisher_samples : WeightedSamples or None
        Fisher's posterior with the exact priors; None if that equals Fisher's Gaussian.
    """

    posterior: DaliPosterior
    slices: list[tuple[PosteriorSlice, float | None]]
    line_concavity_onset: float | None
    modes: list[GaussianApproximation]
    dali_samples: WeightedSamples
    bounded_fisher_samples: WeightedSamples | None
    concavity: Concavity

    @classmethod
    def from_posterior(
        cls,
        posterior: DaliPosterior,
        seed: int,
        sampler_config: SamplerConfig = FINAL_SAMPLER_CONFIG,
        is_allowed: BatchFunction | None = None,
    ) -> DaliDiagnostics:
        """Sample `posterior` and test its curvature.

        `is_allowed`, (k, n) -> (k,) bool, is a further constraint. It is applied to the finished
        samples, since it is too slow for the sampler's inner loop.
        """
        rng = np.random.default_rng(seed)
        modes = find_dali_modes(posterior)
        sampler_config = _relax_sampler_config(sampler_config, len(posterior.names))

        def draw_samples(
            chi2: BatchFunction, initial_modes: list[GaussianApproximation]
        ) -> WeightedSamples:
            samples = sample_posterior(chi2, initial_modes, rng, sampler_config)
            if is_allowed is None:
                return samples
            samples = samples.thin_rows(MAX_MASKED_ROWS)
            return samples.reweight_rows(is_allowed(samples.points))

        dali_samples = draw_samples(posterior.compute_chi2, modes)
        slices = [
            (plane, plane.find_concavity_onset() if posterior.has_higher_orders else None)
            for plane in build_slices(posterior)
        ]
        line_onset = None
        if len(posterior.names) == 1 and not len(posterior.flat_directions):
            line_onset = find_line_concavity_onset(posterior)
        if is_allowed is None and _has_gaussian_fisher_posterior(posterior):
            fisher_samples = None
        elif posterior.has_higher_orders:
            fisher_samples = draw_samples(posterior.compute_fisher_chi2, modes[:1])
        else:
            fisher_samples = dali_samples
        concavity = measure_concavity(posterior, dali_samples)
        return cls(posterior, slices, line_onset, modes, dali_samples, fisher_samples, concavity)

    @property
    def bounded_fisher_moments(self) -> Moments:
        """The moments of Fisher's posterior with the exact priors."""
        return self.bounded_fisher_samples or self.posterior

    @cached_property
    def dali_core_samples(self) -> WeightedSamples:
        """DALI's samples that are at most `CORE_RADIUS` further out than the innermost one."""
        samples = self.dali_samples.thin_rows(MAX_MASKED_ROWS)
        offsets = np.abs(samples.points - self.posterior.center) / self.posterior.scales
        distances = offsets.max(axis=1)
        return samples.reweight_rows(distances < distances.min() + CORE_RADIUS)

    @property
    def concavity_onsets(self) -> dict[tuple[str, ...], float]:
        """The onset of each concave slice, by the names of its parameters, lowest first."""
        names = self.posterior.names
        onsets = {
            tuple(names[index] for index in plane.indices): onset for plane, onset in self.slices
        }
        if not onsets:
            onsets = {names: self.line_concavity_onset}
        concave_slices = [(key, onset) for key, onset in onsets.items() if onset is not None]
        return dict(sorted(concave_slices, key=lambda item: item[1]))


def _relax_sampler_config(config: SamplerConfig, parameter_count: int) -> SamplerConfig:
    """Lower the sampler's precision and draws above `MAX_FULL_PRECISION_PARAMETERS`."""
    ratio = max(parameter_count / MAX_FULL_PRECISION_PARAMETERS, 1)
    precision = min(config.precision * ratio**1.5, max(config.precision, MAX_RELAXED_PRECISION))
    max_draws = max(int(config.max_draws / ratio**3), min(config.max_draws, MIN_RELAXED_DRAWS))
    return replace(config, precision=precision, max_draws=max_draws)


def _has_gaussian_fisher_posterior(posterior: DaliPosterior) -> bool:
    """Return whether every prior is uniform or normal, and the bounds truncate negligible mass."""
    priors = posterior.priors
    truncated_mass = ndtr((priors.lower - posterior.mean) / posterior.std)
    truncated_mass += ndtr((posterior.mean - priors.upper) / posterior.std)
    has_gaussian_priors = (priors.uniform_mask | priors.normal_mask).all()
    return bool(has_gaussian_priors and truncated_mass.sum() < NEGLIGIBLE_TRUNCATED_MASS)
