"""The entries of .summary.json, which docs/reference/files.md describes.

Every key is written out here, so that renaming a Python attribute cannot change the format.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cobaya_dali.io.formats.samples_file import StoredPosteriors
from cobaya_dali.io.json_values import to_strict_json
from cobaya_dali.numerics.arrays import Array, scale_to_unit_diagonal
from cobaya_dali.pipeline.output import Assessment
from cobaya_dali.posterior.estimate import ConvergenceStatus, PosteriorEstimate
from cobaya_dali.problem.problem import Problem
from cobaya_dali.report.summary.figure_of_merit import compute_figure_of_merit
from cobaya_dali.report.summary.marginals import compute_marginal_limits
from cobaya_dali.report.summary.profiles import build_profile_entry
from cobaya_dali.statistics.best_fit import BestFit
from cobaya_dali.statistics.objective import Objective
from cobaya_dali.verdict.assessment import Verdict
from cobaya_dali.verdict.comparison import ChainComparison

FORMAT_VERSION = 1


def build_summary(
    assessment: Assessment,
    posteriors: StoredPosteriors,
    fiducial: Array,
    merit_pair: Sequence[str] | None,
    extra_entries: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the content of .summary.json, as JSON values.

    Parameters
    ----------
    fiducial : array, (n,)
        The expansion point.
    merit_pair : sequence or None
        The two parameters of the figure of merit, if there is one.
    extra_entries : mapping
        Entries to append, or to replace those of the same key.
    """
    names = assessment.diagnostics.posterior.names
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "parameters": list(names),
        "fiducial": dict(zip(names, fiducial.tolist())),
        "theory_calls": 0,
        "verdict": _serialize_verdict(assessment.verdict),
        "marginals": _build_marginals_entry(assessment, posteriors),
    }
    summary |= _build_dali_entries(assessment)
    summary |= _build_reference_entries(assessment)
    if assessment.best_fit is not None and assessment.profiles:
        chain = posteriors.chains[assessment.verdict.best]
        summary["profiles"] = {
            name: build_profile_entry(
                profile, assessment.best_fit.chi2, chain.columns[name], chain.weights
            )
            for name, profile in assessment.profiles.items()
        }
    if merit_pair is not None:
        summary["figure_of_merit"] = {
            kind: compute_figure_of_merit(posteriors, kind, merit_pair)
            for kind in summary["marginals"]
        }
        summary["figure_of_merit_parameters"] = list(merit_pair)
    return to_strict_json(summary | dict(extra_entries))


def build_best_fit_entry(
    best_fit: BestFit, problem: Problem, objective: Objective
) -> dict[str, Any]:
    """Return the summary's entry for the minimum of `objective`."""
    points = best_fit.point[None]
    derived = problem.compute_derived(points, best_fit.scores[None])
    return {
        "point": dict(zip(problem.parameter_names, best_fit.point.tolist())),
        "derived": {name: float(values[0]) for name, values in derived.items()},
        "chi2": {term.name: chi2 for term, chi2 in zip(problem.terms, best_fit.scores.tolist())},
        "prior_chi2": float(objective.apply_to(problem).compute_prior_chi2(points)[0]),
        "measurement_priors": list(objective.measurement_names),
        "on_edge": best_fit.is_on_boundary,
    }


def deserialize_verdict(entry: Mapping[str, Any]) -> Verdict:
    """Read a summary's `verdict` entry. Earlier releases did not write the optional keys."""
    return Verdict(
        fisher=entry["fisher"],
        reasons=tuple(entry.get("reasons", ())),
        dali_trusted=entry["dali_trusted"],
        best=entry.get("best", "fisher"),
        caveat=entry.get("caveat", ""),
        outcomes=tuple(entry.get("outcomes", ())),
    )


def _serialize_verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        "fisher": verdict.fisher,
        "reasons": verdict.reasons,
        "dali_trusted": verdict.dali_trusted,
        "best": verdict.best,
        "caveat": verdict.caveat,
        "outcomes": verdict.outcomes,
    }


def _build_marginals_entry(assessment: Assessment, posteriors: StoredPosteriors) -> dict[str, Any]:
    entry = {}
    for kind, moments in assessment.posteriors.moments.items():
        marginals = compute_marginal_limits(moments, posteriors, kind)
        entry[kind] = {name: marginal.to_entry() for name, marginal in marginals.items()}
    return entry


def _build_dali_entries(assessment: Assessment) -> dict[str, Any]:
    """Return the entries for the slices, concavity and modes of the DALI posterior."""
    diagnostics = assessment.diagnostics
    names = diagnostics.posterior.names
    return {
        "slices": [
            {
                "parameters": [names[index] for index in posterior_slice.indices],
                "concave_from": concavity_onset,
            }
            for posterior_slice, concavity_onset in diagnostics.slices
        ],
        "concave_from": min(diagnostics.concavity_onsets.values(), default=None),
        "concavity": {
            "share": diagnostics.concavity.mass_fraction,
            "lowest": diagnostics.concavity.min_delta_chi2,
            "direction": diagnostics.concavity.direction,
        },
        "dali": {
            "effective_sample_size": diagnostics.dali_samples.effective_size,
            "other_peaks": [dict(zip(names, mode.mean.tolist())) for mode in diagnostics.modes[1:]],
        },
    }


def _build_reference_entries(assessment: Assessment) -> dict[str, Any]:
    """Return `check` and `exact` for a forecast, or `comparison` for a chain."""
    reference = assessment.reference_posterior
    check = assessment.check
    entries: dict[str, Any] = {}
    if isinstance(reference, PosteriorEstimate) and check is not None:
        entries["check"] = {
            "calls": check.call_count,
            "failed": check.failure_count,
            "fisher_chi2_error": check.fisher_chi2_error,
            "dali_chi2_error": check.dali_chi2_error,
        }
        if reference.status is not ConvergenceStatus.CHECKED:
            entries["exact"] = _build_exact_entry(reference)
    elif isinstance(reference, ChainComparison):
        entries["comparison"] = _build_comparison_entry(reference, assessment)
    return entries


def _build_exact_entry(estimate: PosteriorEstimate) -> dict[str, Any]:
    return {
        "converged": estimate.status is ConvergenceStatus.CONVERGED,
        "trouble": estimate.status.value or None,
        "method": "surrogate" if estimate.is_emulated else "direct",
        "calls": estimate.call_count,
        "mean_error": estimate.errors.mean,
        "width_error": estimate.errors.width,
        "failed_share": estimate.truncated_mass.fraction,
        "log_evidence": estimate.log_evidence[0],
        "log_evidence_error": estimate.log_evidence[1],
        "searched": estimate.searched_ranges,
        "effective_sample_size": estimate.samples.effective_size,
    }


def _build_comparison_entry(comparison: ChainComparison, assessment: Assessment) -> dict[str, Any]:
    diagnostics = assessment.diagnostics
    names = diagnostics.posterior.names
    fisher_correlations = scale_to_unit_diagonal(diagnostics.posterior.covariance)[0]
    dali_correlations = scale_to_unit_diagonal(diagnostics.dali_samples.covariance)[0]
    error_keys = ("mean", "std", "lower68", "upper68")
    return {
        "rows": len(comparison.samples.points),
        "effective_sample_size": comparison.samples.effective_size,
        "errors": {
            name: dict(zip(error_keys, errors))
            for name, errors in zip(names, comparison.errors.T.tolist())
        },
        "pairs": [
            {
                "parameters": [names[first], names[second]],
                "fisher_correlation": fisher_correlations[first, second],
                "dali_correlation": dali_correlations[first, second],
                "correlation": comparison.correlations[0, pair_index],
                "correlation_error": comparison.correlations[1, pair_index],
                "inside68": comparison.ellipse_coverage[0, 0, pair_index],
                "inside68_error": comparison.ellipse_coverage[1, 0, pair_index],
                "inside95": comparison.ellipse_coverage[0, 1, pair_index],
                "inside95_error": comparison.ellipse_coverage[1, 1, pair_index],
            }
            for pair_index, (first, second) in enumerate(comparison.pairs)
        ],
    }
