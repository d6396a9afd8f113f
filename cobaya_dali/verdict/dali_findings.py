"""Findings against the accuracy of DALI itself (Ryan et al. 2022, Section VI)."""

from collections.abc import Iterator

import numpy as np

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.numerics.arrays import describe_point
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.sampling.moments import MomentChange
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.verdict.check import MAX_CHECKED_MODES
from cobaya_dali.verdict.comparison import ChainComparison
from cobaya_dali.verdict.reference import Finding, Grade, ReferencePosterior

# Empirical: DALI is trusted within this shift of a mean, in sigma, and this log ratio of a width.
DALI_TOLERANCES = np.array([0.1, np.log(1.1)])
# Empirical: the stated errors of an unconverged estimate are multiplied by this factor.
UNCONVERGED_ERROR_FACTOR = 2


def assess_dali(diagnostics: DaliDiagnostics, reference: ReferencePosterior) -> Iterator[Finding]:
    """Yield each reason to distrust DALI.

    A finding lowers Fisher's grade only if DALI is the best evidence about Fisher.
    """
    names = diagnostics.posterior.names
    dali_samples = diagnostics.dali_samples
    yield from _assess_modes(diagnostics, reference)
    if reference.estimate is not None and reference.is_better_than_dali:
        yield from _assess_moments(names, dali_samples, reference.estimate, reference.is_final)
    else:
        tail_effect = MomentChange.from_moments(dali_samples, diagnostics.dali_core_samples)
        if Grade.from_change(tail_effect):
            yield Finding(
                "DALI has tails far beyond the reach of its expansion, which may be spurious. They "
                f"account for {tail_effect.describe_largest(names)}.",
                Grade.borderline,
            )
    if not dali_samples.is_mixed:
        size = dali_samples.effective_size
        yield Finding(f"DALI is too contorted to sample well (effective size {size:,.0f}).")


def _assess_moments(
    names: tuple[str, ...],
    dali_samples: WeightedSamples,
    estimate: PosteriorEstimate | ChainComparison,
    is_final: bool,
) -> Iterator[Finding]:
    """Yield a finding unless DALI is within `DALI_TOLERANCES` of `estimate`, errors included."""
    change = MomentChange.from_moments(dali_samples, estimate.samples)
    if isinstance(estimate, PosteriorEstimate):
        errors = np.array([estimate.errors.mean, estimate.errors.width])
    else:
        errors = np.array([estimate.samples.mean_error, estimate.samples.width_error])
    if not is_final:
        errors *= UNCONVERGED_ERROR_FACTOR
    if (change.max_changes - errors > DALI_TOLERANCES).any():
        yield Finding(f"DALI is itself wrong here, by {change.describe_largest(names)}.")
    elif (change.max_changes + errors > DALI_TOLERANCES).any():
        yield Finding(
            f"DALI is off by {change.describe_largest(names)}, and the true posterior is not known "
            "well enough to say that it is within 0.1 sigma and 10%."
        )


def _assess_modes(diagnostics: DaliDiagnostics, reference: ReferencePosterior) -> Iterator[Finding]:
    """Yield a finding for each separate mode of DALI that is spurious or unverified."""
    posterior = diagnostics.posterior
    points = np.array([mode.mean for mode in diagnostics.modes[: 1 + MAX_CHECKED_MODES]])
    chi2 = posterior.compute_chi2(points)
    for index, (point, predicted) in enumerate(zip(points[1:], chi2[1:] - chi2[0])):
        subject = f"DALI has a second peak at {describe_point(posterior.names, point)}"
        if reference.check is not None and index < len(reference.check.mode_delta_chi2):
            exact = reference.check.mode_delta_chi2[index]
            if abs(exact - predicted) > 0.3 + 0.2 * abs(predicted):
                evidence = f"delta chi-square there is {exact:.3g}, not {predicted:.2f}"
                yield Finding(f"{subject} that is spurious: {evidence}.")
        elif not reference.is_better_than_dali:
            text = f"{subject}, which may be spurious; only the theory can tell."
            yield Finding(text, Grade.borderline)
