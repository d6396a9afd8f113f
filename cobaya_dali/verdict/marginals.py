"""The chains, means and standard deviations of each kind of posterior."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.derivatives.expansion import TaylorExpansion
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import MAX_CHAIN_ROWS, Chain, WeightedSamples

# Empirical: the step for linearizing derived parameters, in Fisher's conditional widths.
LINEARIZATION_STEP = 1e-4


class MeanAndStd(NamedTuple):
    """One parameter's mean and standard deviation."""

    mean: float
    std: float


@dataclass(frozen=True)
class LinearizedGaussian:
    """Fisher's Gaussian over n sampled parameters, followed by j linearized derived ones.

    Attributes
    ----------
    mean, covariance : (n + j,) and (n + j, n + j) arrays
    is_unconstrained : (n + j,) bool array
        Whether Fisher sets no limit on each parameter.
    """

    names: list[str]
    mean: Array
    covariance: Array
    is_unconstrained: Array

    @classmethod
    def from_posterior(
        cls, posterior: DaliPosterior, derived_values: dict[str, Array], steps: Array
    ) -> LinearizedGaussian:
        """Propagate Fisher's Gaussian to the derived parameters by forward differences.

        Each of `derived_values`, (1 + n,), is at the center and then at `steps`, (n,), along each
        axis.
        """
        names = [*posterior.names, *derived_values]
        sampled_count = len(posterior.names)
        values = np.array(list(derived_values.values()))
        values = values.reshape(len(derived_values), sampled_count + 1)
        with np.errstate(invalid="ignore"):
            jacobian = np.vstack([np.eye(sampled_count), (values[:, 1:] - values[:, :1]) / steps])
            center = np.concatenate([posterior.center, values[:, 0]])
            mean = center + jacobian @ (posterior.mean - posterior.center)
            covariance = jacobian @ posterior.covariance @ jacobian.T
            return cls(names, mean, covariance, posterior.is_unconstrained(jacobian))


@dataclass(frozen=True)
class Marginals:
    """Samples and thinned chains by kind of posterior, with the most accurate kind last.

    The kinds are 'fisher_bounded' (where bounds matter), 'dali', and at most one of 'checked',
    'unconverged' and 'exact'.
    """

    dali_posterior: DaliPosterior
    gaussian: LinearizedGaussian
    samples: dict[str, WeightedSamples]
    chains: dict[str, Chain]

    @classmethod
    def from_diagnostics(
        cls, diagnostics: DaliDiagnostics, chain_samples: dict[str, WeightedSamples]
    ) -> Marginals:
        """Collect the samples in `diagnostics`, and those of any external chain, by its kind."""
        candidates = {
            "fisher_bounded": diagnostics.bounded_fisher_samples,
            "dali": diagnostics.dali_samples,
            **chain_samples,
        }
        samples = {kind: sample for kind, sample in candidates.items() if sample is not None}
        chains = {kind: Chain(sample.thin_rows(MAX_CHAIN_ROWS)) for kind, sample in samples.items()}
        posterior = diagnostics.posterior
        gaussian = LinearizedGaussian.from_posterior(posterior, {}, posterior.scales)
        return cls(posterior, gaussian, samples, chains)

    @classmethod
    def from_forecast(
        cls,
        diagnostics: DaliDiagnostics,
        problem: Problem,
        expansion: TaylorExpansion,
        estimate: PosteriorEstimate | None,
    ) -> Marginals:
        """Collect a forecast's marginals, with its derived parameters.

        For Fisher and DALI, the components' derived outputs come from `expansion`, and the user's
        lambdas are evaluated exactly.
        """
        posterior = diagnostics.posterior
        sampled_marginals = cls.from_diagnostics(diagnostics, {})
        samples = sampled_marginals.samples
        chains = {}
        for kind, chain in sampled_marginals.chains.items():
            chi2_and_derived = expansion.predict_chi2_and_derived(chain.samples.points)
            chains[kind] = problem.build_chain(chain.samples, chi2_and_derived)
        if estimate is not None:
            samples[estimate.kind] = estimate.samples
            chains[estimate.kind] = estimate.chain

        step_signs = np.sign(expansion.stencil.steps)
        steps = LINEARIZATION_STEP * np.diag(posterior.cholesky_factor) * step_signs
        points = posterior.center + np.vstack([0 * steps, np.diag(steps)])
        derived_values = problem.compute_derived(points, expansion.predict_chi2_and_derived(points))
        gaussian = LinearizedGaussian.from_posterior(posterior, derived_values, steps)
        return cls(posterior, gaussian, samples, chains)

    @property
    def best_kind(self) -> str:
        """The kind that is the best estimate of the true posterior."""
        return list(self.samples)[-1]

    @cached_property
    def moments(self) -> dict[str, dict[str, MeanAndStd]]:
        """The moments by kind and name, omitting any parameter that is not always finite."""
        gaussian = self.gaussian
        fisher_std = np.sqrt(np.diag(gaussian.covariance).clip(0))
        fisher_moments = {
            name: MeanAndStd(float(mean), np.inf if is_unconstrained else float(std))
            for name, mean, std, is_unconstrained in zip(
                gaussian.names, gaussian.mean, fisher_std, gaussian.is_unconstrained
            )
            if np.isfinite(mean + std)
        }
        moments = {"fisher": fisher_moments, "fisher_bounded": fisher_moments}
        for kind, chain in self.chains.items():
            moments[kind] = dict(zip(self.dali_posterior.names, _list_moments(self.samples[kind])))
            for name, values in chain.derived.items():
                if np.isfinite(values).all():
                    derived_samples = chain.samples.with_points(values[:, None])
                    moments[kind][name] = _list_moments(derived_samples)[0]
        return moments


def _list_moments(samples: WeightedSamples) -> list[MeanAndStd]:
    return list(map(MeanAndStd, samples.mean.tolist(), samples.std.tolist()))
