"""Conversion of a forecast's posteriors to stored samples, and of those to GetDist objects."""

import contextlib
import io
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from getdist import MCSamples

from cobaya_dali.io.formats.samples_file import FisherMoments, NamedSamples, StoredPosteriors
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.pipeline.output import Assessment
from cobaya_dali.report.summary.labels import get_figure_label
from cobaya_dali.sampling.moments import MomentChange

# The number of parameters that a figure shows by default, chosen for legibility.
MAX_FEATURED_PARAMETERS = 8
# Relative increase of each Fisher variance, since derived parameters make the covariance singular.
COVARIANCE_JITTER = 1e-12


@dataclass(frozen=True)
class ParameterMetadata:
    """The properties of the parameters that a report needs from the input.

    Attributes
    ----------
    labels : mapping
        The user's LaTeX labels, by name.
    bounds : mapping
        The (lower, upper) bounds of derived parameters.
    slow_names : collection
        The parameters of the slow block, which figures show first.
    merit_pair : sequence, optional
        The two parameters of the figure of merit.
    """

    labels: Mapping[str, str]
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    slow_names: Collection[str] = ()
    merit_pair: Sequence[str] | None = None


def collect_samples(assessment: Assessment, metadata: ParameterMetadata) -> StoredPosteriors:
    """Collect the posteriors of `assessment`, best first, in the form of a samples file."""
    dali_posterior = assessment.diagnostics.posterior
    priors = dali_posterior.priors
    prior_bounds = dict(zip(dali_posterior.names, zip(priors.lower, priors.upper)))
    return StoredPosteriors(
        _collect_chains(assessment),
        _collect_fisher_moments(assessment),
        [posterior_slice for posterior_slice, _ in assessment.diagnostics.slices],
        dict(metadata.labels),
        to_finite_ranges({**metadata.bounds, **prior_bounds}),
        _select_default_parameters(assessment, metadata.slow_names),
    )


def _collect_chains(assessment: Assessment) -> dict[str, NamedSamples]:
    """Return the samples of each kind, with the derived parameters that are finite and vary."""
    names = assessment.diagnostics.posterior.names
    chains = {}
    for kind, chain in reversed(assessment.posteriors.chains.items()):
        sampled = dict(zip(names, chain.samples.points.T))
        derived = {
            name: values
            for name, values in chain.derived.items()
            if np.isfinite(values).all() and np.ptp(values)
        }
        chains[kind] = NamedSamples(sampled | derived, chain.samples.weights)
    return chains


def _collect_fisher_moments(assessment: Assessment) -> FisherMoments:
    """Return the Fisher mean and covariance of the parameters that are constrained and vary."""
    gaussian = assessment.posteriors.gaussian
    indices = np.flatnonzero((np.diag(gaussian.covariance) > 0) & ~gaussian.is_unconstrained)
    return FisherMoments(
        [gaussian.names[index] for index in indices],
        gaussian.mean[indices],
        gaussian.covariance[np.ix_(indices, indices)],
    )


def _select_default_parameters(assessment: Assessment, slow_names: Collection[str]) -> list[str]:
    """Select the parameters to plot: slow ones first, then those where Fisher errs most."""
    posteriors = assessment.posteriors
    dali_posterior = assessment.diagnostics.posterior
    change = MomentChange.from_moments(posteriors.samples[posteriors.best_kind], dali_posterior)
    fisher_errors = np.hypot(change.mean_shifts, change.log_width_ratios)
    is_fast = ~np.isin(dali_posterior.names, [*slow_names])
    ranking = np.lexsort([-fisher_errors, is_fast])
    return [dali_posterior.names[index] for index in sorted(ranking[:MAX_FEATURED_PARAMETERS])]


def to_finite_ranges(bounds: Mapping[str, Any]) -> dict[str, list[float | None]]:
    """Replace each infinite bound by None, as GetDist and JSON require."""
    return {
        name: [float(bound) if np.isfinite(bound) else None for bound in pair]
        for name, pair in bounds.items()
    }


def to_mc_samples(
    samples: NamedSamples, ranges: Mapping[str, Any], sampled_names: Collection[str], **kwargs: Any
) -> MCSamples:
    """Convert `samples` for GetDist, marking columns outside `sampled_names` as derived."""
    # GetDist prints that it has removed no burn-in, and reports importance weights as outliers.
    with contextlib.redirect_stdout(io.StringIO()), suppress_logging(logging.WARNING):
        return MCSamples(
            samples=np.column_stack(list(samples.columns.values())),
            weights=samples.weights,
            names=[name if name in sampled_names else f"{name}*" for name in samples.columns],
            ranges=ranges,
            sampler="uncorrelated",
            **kwargs,
        )


def build_getdist_objects(
    posteriors: StoredPosteriors, sampled_names: Collection[str], titles: Mapping[str, str]
) -> dict[str, Any]:
    """Return `MCSamples` for each sampled kind, best first, and then Fisher's `GaussianND`."""

    def get_labels(names: Collection[str]) -> list[str]:
        return [get_figure_label(name, posteriors.labels) for name in names]

    objects = {
        kind: to_mc_samples(
            chain,
            posteriors.ranges,
            sampled_names,
            labels=get_labels(chain.columns),
            label=titles[kind],
        )
        for kind, chain in posteriors.chains.items()
    }
    fisher = posteriors.fisher
    if fisher.names:
        from cobaya_dali.report.summary.getdist_gaussian import FisherGaussian

        objects["fisher"] = FisherGaussian(
            fisher.mean,
            fisher.covariance + np.diag(COVARIANCE_JITTER * np.diag(fisher.covariance)),
            names=fisher.names,
            labels=get_labels(fisher.names),
            label=titles["fisher"],
        )
    return objects
