"""Findings about the accuracy of the Fisher forecast."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.linalg import lu

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.dali.slices import ONE_SIGMA_DELTA_CHI2, TWO_SIGMA_DELTA_CHI2
from cobaya_dali.numerics.arrays import Array, scale_to_unit_diagonal
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.sampling.moments import MomentChange
from cobaya_dali.verdict.reference import (
    BORDERLINE_SEVERITY,
    SIGNIFICANCE_FACTOR,
    Finding,
    Grade,
    ReferenceKind,
    ReferencePosterior,
)

# Values without a stated derivation are empirical.

# A change in the moments of up to this severity is never escalated for curved contours.
MIN_ESCALATED_SEVERITY = 0.4
# The contours are strongly curved if more than this fraction of DALI's mass is concave.
CURVED_MASS_FRACTION = 0.15
# Without a better reference than DALI, Fisher is borderline above this concave fraction.
BORDERLINE_MASS_FRACTION = 0.5
# An unconverged estimate is inconclusive if Fisher's error in chi-square is above this,
INCONCLUSIVE_CHI2_ERROR = 1.5
# and the error of the estimate's own moments is above this, in sigma.
INCONCLUSIVE_MOMENT_ERROR = 0.15
# A step whose noise error in the whitened observables is above this makes Fisher invalid.
INVALID_STEP_ERROR = 2
# The ratio of a pair's contour areas when both widths are just borderline: that limit squared.
BORDERLINE_AREA_RATIO = 1.25
# The same when both widths are just invalid.
INVALID_AREA_RATIO = 1.46
# Limit on the parameters, pairs or bounds that one finding lists.
MAX_LISTED_ITEMS = 4


def assess_fisher(diagnostics: DaliDiagnostics, reference: ReferencePosterior) -> Iterator[Finding]:
    """Yield every finding about Fisher, in the order in which they are reported."""
    yield from _assess_degeneracies(diagnostics.posterior)
    yield from _assess_moments(diagnostics, reference)
    yield from _assess_contour_areas(diagnostics, reference)
    yield from _assess_priors(diagnostics)
    yield _assess_slices(diagnostics, reference)
    yield from _assess_concavity(diagnostics, reference)
    yield from _assess_exact_check(reference)


def _assess_degeneracies(posterior: DaliPosterior) -> Iterator[Finding]:
    """Yield a finding if the Fisher matrix is singular."""
    if not len(posterior.flat_directions):
        return
    is_unconstrained = posterior.is_unconstrained(np.eye(len(posterior.names)))
    # The echelon form gives each direction as few parameters as possible.
    echelon_rows = lu(posterior.flat_directions / posterior.scales * is_unconstrained)[2]
    directions = " or ".join(
        _format_direction(dict(zip(posterior.names, row / np.abs(row).max())))
        for row in echelon_rows
        if row.any()
    )
    names = ", ".join(np.array(posterior.names)[is_unconstrained])
    yield Finding(
        f"Fisher cannot constrain {names}: its matrix is singular along {directions} (each in its "
        "width), so the posterior there is set by the prior's bounds or by higher orders.",
        Grade.invalid,
    )


def _format_direction(weights: Mapping[str, float]) -> str:
    """Format the largest terms of a linear combination, such as '+1.00 a -0.52 b'."""
    terms = sorted(weights.items(), key=lambda item: -abs(item[1]))[:MAX_LISTED_ITEMS]
    return " ".join(f"{weight:+.2f} {name}" for name, weight in terms if abs(weight) > 0.2)


def _assess_moments(
    diagnostics: DaliDiagnostics, reference: ReferencePosterior
) -> Iterator[Finding]:
    """Compare Fisher's means and widths with those of the reference and of DALI."""
    posterior = diagnostics.posterior
    names = posterior.names
    dali_change = MomentChange.from_moments(diagnostics.dali_core_samples, posterior)
    dali_grade = _grade_with_curvature(dali_change, dali_change, diagnostics)
    if reference.estimate is not None:
        samples = reference.estimate.samples
        change = MomentChange.from_moments(samples, posterior)
        grade = _grade_with_curvature(change, dali_change, diagnostics)
        caveat = ""
        if not isinstance(reference.estimate, PosteriorEstimate):
            # If a chain's Monte Carlo error leaves the grade undecided, DALI decides it.
            min_grade = Grade.from_change(reference.compute_significant_change(samples, posterior))
            if grade and not min_grade:
                caveat = ", which its Monte Carlo error could explain"
            grade = max(min_grade, min(grade, dali_grade))
        if grade > Grade.from_change(change):
            caveat += ", and its contours are strongly curved"
        yield Finding(
            f"{reference.sentence_prefix}, the largest changes from Fisher are "
            f"{change.describe_largest(names)}{caveat}.",
            grade,
        )
    if reference.is_better_than_dali:
        curvature_effect = MomentChange.from_moments(
            diagnostics.dali_samples, diagnostics.bounded_fisher_moments
        )
        description = curvature_effect.describe_largest(names)
        yield Finding(f"Apart from any bound, DALI differs from Fisher by {description}.")
    else:
        description = dali_change.describe_largest(names)
        yield Finding(f"With DALI, the largest changes from Fisher are {description}.", dali_grade)


def _grade_with_curvature(
    change: MomentChange, dali_change: MomentChange, diagnostics: DaliDiagnostics
) -> Grade:
    """Grade `change`, escalating a moderate one to invalid if the contours are strongly curved.

    Means and widths understate Fisher's error when the contours are far from ellipses.
    """
    lowest_onset = min(diagnostics.concavity_onsets.values(), default=np.inf)
    is_curved = (
        diagnostics.concavity.mass_fraction > CURVED_MASS_FRACTION
        or lowest_onset < TWO_SIGMA_DELTA_CHI2
    )
    grade = Grade.from_change(change)
    is_moderate = change.severity > MIN_ESCALATED_SEVERITY and (
        grade or Grade.from_change(dali_change)
    )
    return Grade.invalid if is_curved and is_moderate else grade


def _assess_contour_areas(
    diagnostics: DaliDiagnostics, reference: ReferencePosterior
) -> Iterator[Finding]:
    """Yield a finding if the area of some pair's contour differs from that of Fisher's ellipse.

    Both widths can be right while a thin, curved contour has many times the area.
    """
    posterior = diagnostics.posterior
    if len(posterior.names) < 2 or len(posterior.flat_directions):
        return
    if reference.estimate is not None and reference.is_better_than_dali:
        samples = reference.estimate.samples
    else:
        samples = diagnostics.dali_core_samples
    first, second = np.triu_indices(len(posterior.names), 1)

    def compute_areas(covariance: Array, std: Array) -> Array:
        correlations = scale_to_unit_diagonal(covariance)[0][first, second]
        return std[first] * std[second] * np.sqrt((1 - correlations**2).clip(1e-16))

    areas = compute_areas(samples.covariance, samples.std)
    ratios = areas / compute_areas(posterior.covariance, posterior.std)
    index = np.abs(np.log(ratios)).argmax()
    ratio = ratios[index]
    error_discount = np.exp(-2 * SIGNIFICANCE_FACTOR * samples.width_error)
    significant_ratio = max(ratio, 1 / ratio) * error_discount
    if significant_ratio > BORDERLINE_AREA_RATIO:
        pair = f"{posterior.names[first[index]]} and {posterior.names[second[index]]}"
        yield Finding(
            f"The contour of {pair} has {ratio:.3g} times the area of Fisher's ellipse.",
            Grade.invalid if significant_ratio > INVALID_AREA_RATIO else Grade.borderline,
        )


def _assess_priors(diagnostics: DaliDiagnostics) -> Iterator[Finding]:
    """Yield a finding if bounds or non-Gaussian priors alone change Fisher's moments.

    It has no grade: `_assess_moments` includes this effect, which curvature can cancel.
    """
    posterior = diagnostics.posterior
    change = MomentChange.from_moments(diagnostics.bounded_fisher_moments, posterior)
    if change.severity < BORDERLINE_SEVERITY / 2:
        return
    bounds = np.array([posterior.priors.lower, posterior.priors.upper])
    distances = (posterior.mean - bounds) * [[1], [-1]] / posterior.std
    relations = (">=", "<=")
    near_bounds = [
        f"{posterior.names[index]} {relations[side]} {bounds[side, index]:g} "
        f"({abs(distances[side, index]):.1f} sigma from Fisher's mean)"
        for side, index in zip(*np.nonzero(distances < 2.5))
    ]
    if near_bounds:
        cause = f"The cut at the prior bound {' and at '.join(near_bounds[:MAX_LISTED_ITEMS])}"
    else:
        cause = "A prior that is not Gaussian"
    description = change.describe_largest(posterior.names)
    yield Finding(f"{cause} alone gives {description}; that is not curvature.")


def _assess_slices(diagnostics: DaliDiagnostics, reference: ReferencePosterior) -> Finding:
    """Return the outcome of the slice test of Ryan et al. (2022)."""
    if not diagnostics.posterior.has_higher_orders:
        return Finding("The slice test was not made: there are no second derivatives to scan.")
    onsets = diagnostics.concavity_onsets
    descriptions = [
        f"{'-'.join(names)} from delta chi-square {onset:.3g}" for names, onset in onsets.items()
    ]
    failure_count = sum(onset < TWO_SIGMA_DELTA_CHI2 for onset in onsets.values())
    if not failure_count:
        detail = f" (the first is {descriptions[0]})" if descriptions else ""
        return Finding(f"The slice test passes: no slice is concave within 2 sigma{detail}.")
    borderline_onset = ONE_SIGMA_DELTA_CHI2 if reference.is_better_than_dali else np.inf
    is_borderline = not reference.is_final and min(onsets.values()) < borderline_onset
    failures = ", ".join(descriptions[: min(failure_count, MAX_LISTED_ITEMS)])
    text = f"The slice test fails: DALI is concave within 2 sigma, for {failures}."
    return Finding(text, Grade.borderline if is_borderline else Grade.valid, has_failed=True)


def _assess_concavity(
    diagnostics: DaliDiagnostics, reference: ReferencePosterior
) -> Iterator[Finding]:
    """Yield a finding if DALI's level surfaces in all dimensions are concave for 1% of its mass."""
    concavity = diagnostics.concavity
    fraction = concavity.mass_fraction
    if fraction >= 0.01 and len(concavity.direction) > 1:
        is_borderline = fraction > BORDERLINE_MASS_FRACTION and not reference.is_better_than_dali
        yield Finding(
            f"In all dimensions, {fraction:.0%} of the DALI posterior is concave, from "
            f"delta chi-square {concavity.min_delta_chi2:.1f}, mostly along "
            f"{_format_direction(concavity.direction)} (each in its sigma).",
            Grade.borderline if is_borderline else Grade.valid,
        )


def _assess_exact_check(reference: ReferencePosterior) -> Iterator[Finding]:
    """Report a forecast's exact evaluations, its search for modes, and any lack of convergence."""
    estimate = reference.estimate
    check = reference.check
    if check is None or not isinstance(estimate, PosteriorEstimate):
        return
    is_inconclusive = (
        not reference.is_final
        and estimate.errors.maximum > INCONCLUSIVE_MOMENT_ERROR
        and check.fisher_chi2_error > INCONCLUSIVE_CHI2_ERROR
    )
    text = (
        f"At {check.call_count} exact evaluations, chi-square is typically off by "
        f"{check.fisher_chi2_error:.2g} in Fisher and {check.dali_chi2_error:.2g} in DALI."
    )
    if is_inconclusive:
        yield Finding(f"{text} So few cannot pin the true posterior down.", Grade.borderline)
    else:
        yield Finding(text)
    if check.failure_count and not reference.is_final:
        yield Finding(
            f"The likelihood is zero, or the theory fails, at {check.failure_count} of those "
            "points.",
            Grade.borderline,
        )
    if estimate.searched_ranges:
        ranges = [
            f"{name} from {lower:.5g} to {upper:.5g}"
            for name, (lower, upper) in estimate.searched_ranges.items()
        ]
        if len(ranges) > MAX_LISTED_ITEMS:
            ranges[MAX_LISTED_ITEMS:] = ["and so on"]
        yield Finding(f"The search for further peaks covered {', '.join(ranges)}.")
    if reference.kind is ReferenceKind.UNCONVERGED:
        text = f"The exact posterior is unconverged: {estimate.status.value}."
        yield Finding(text, Grade.borderline)


def assess_inputs(
    noisy_step_errors: Mapping[str, float],
    logp_only_names: Sequence[str],
    *,
    is_from_regression: bool,
) -> list[Finding]:
    """Return findings about how the derivatives were obtained.

    Parameters
    ----------
    noisy_step_errors : mapping
        For each noisy step, the error in the whitened observables predicted at one sigma.
    logp_only_names : sequence of str
        The terms that enter the tensors only through the gradient and Hessian of their value.
    is_from_regression : bool
        Whether the expansion was fitted to posterior samples.
    """
    findings = [
        Finding(
            f"The step for {name} gives noisy or biased derivatives: they misplace the "
            f"observables by {error:.2g} sigma. Change it or leave it out of `steps`; if it is "
            "automatic already, raise the theory's accuracy.",
            Grade.invalid if error > INVALID_STEP_ERROR else Grade.borderline,
        )
        for name, error in noisy_step_errors.items()
    ]
    if is_from_regression:
        text = "No stencil fits at the peak, so Fisher and DALI are from a fit over the posterior."
        findings.append(Finding(text))
    if logp_only_names:
        text = (
            f"{', '.join(logp_only_names)}: taken as Gaussian, from its gradient and Hessian, and "
            "not scanned. The posterior uses its true value."
        )
        findings.append(Finding(text))
    return findings
