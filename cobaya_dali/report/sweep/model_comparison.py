"""The likelihood-ratio test and the evidence ratio of two models on the same data."""

import math
from dataclasses import dataclass

from scipy.special import chdtrc, ndtri

from cobaya_dali.pipeline.nesting import Nesting, Violation
from cobaya_dali.report.result import Result
from cobaya_dali.statistics.best_fit import NEGLIGIBLE_GAIN


@dataclass(frozen=True)
class ModelComparison:
    """The differences of a model from a baseline model. Unknown values are NaN.

    Attributes
    ----------
    significance : float
        In sigma. It is NaN unless Wilks's theorem or Chernoff's mixture applies.
    caveat : str
        Why there is no significance, or how it departs from Wilks's theorem.
    """

    delta_chi2: float = math.nan
    significance: float = math.nan
    delta_log_evidence: float = math.nan
    caveat: str = ""
    delta_log_evidence_error: float = math.nan

    @classmethod
    def from_results(cls, result: Result, baseline: Result, nesting: Nesting) -> ModelComparison:
        """Compare `result` with `baseline`. `nesting` is the relation between their models."""
        view = result.summary_view
        baseline_view = baseline.summary_view
        delta_chi2 = view.min_chi2 - baseline_view.min_chi2
        is_larger = len(result.parameters) > len(baseline.parameters)
        chi2_gain = -delta_chi2 if is_larger else delta_chi2
        is_on_boundary = _is_best_fit_on_boundary(result) or _is_best_fit_on_boundary(baseline)
        violation = _explain_violation(nesting)
        return cls(
            delta_chi2=delta_chi2,
            significance=math.nan if violation else _compute_significance(chi2_gain, nesting),
            delta_log_evidence=view.log_evidence - baseline_view.log_evidence,
            caveat=violation or _describe_approximation(nesting, is_on_boundary=is_on_boundary),
            delta_log_evidence_error=math.hypot(
                view.log_evidence_error, baseline_view.log_evidence_error
            ),
        )

    def to_record(self) -> dict[str, float | str]:
        """Return this comparison's columns of a sweep's CSV file."""
        return {
            "delta_chi2": self.delta_chi2,
            "significance": self.significance,
            "delta_log_evidence": self.delta_log_evidence,
            "caveat": self.caveat,
            "delta_log_evidence_error": self.delta_log_evidence_error,
        }


def _is_best_fit_on_boundary(result: Result) -> bool:
    return bool(result.summary_view.summary.get("best_fit", {}).get("on_edge"))


def _compute_significance(gain: float, nesting: Nesting) -> float:
    """Return sqrt(2) erfcinv(p), where p is the p-value of `gain` under the smaller model.

    `gain` is the decrease in minimum chi-square from the smaller model to the larger.
    """
    gain = max(gain, 0)
    p_value = chdtrc(nesting.added_count, gain)
    if nesting.violation is Violation.ON_BOUNDARY:
        # Chernoff's mixture: half of the data sets have their best fit on the bound, with no gain.
        p_value = p_value / 2 if gain > NEGLIGIBLE_GAIN else 1
    # If the p-value underflows, sqrt(gain) is an accurate approximation.
    return math.sqrt(gain) if p_value == 0 else abs(float(ndtri(p_value / 2)))


def _explain_violation(nesting: Nesting) -> str:
    """Return why there is no significance, or an empty string if there is one."""
    names = " and ".join(nesting.names)
    match nesting.violation:
        case Violation.NOT_NESTED if names:
            reason = f"Only the smaller model's prior bounds the best fit of {names}"
        case Violation.NOT_NESTED:
            reason = "Neither model is nested in the other"
        case Violation.UNIDENTIFIED:
            reason = f"Wilks's theorem fails, since the data do not determine {names} at the "
            reason += "smaller model's best fit"
        case Violation.ON_BOUNDARY if nesting.added_count > 1:
            reason = f"Wilks's theorem fails, since {nesting.added_count} parameters are added "
            reason += f"and the smaller model has {names} on a bound"
        case Violation.UNCHECKED:
            reason = "max_calls left no calls to check the conditions of Wilks's theorem"
        case _:
            return ""
    return f"{reason}, so there is no significance."


def _describe_approximation(nesting: Nesting, *, is_on_boundary: bool) -> str:
    """Return what qualifies a significance, or an empty string if Wilks's theorem is exact."""
    sentences = []
    if nesting.violation is Violation.ON_BOUNDARY:
        sentences.append(
            f"The significance is by Chernoff's mixture, since the smaller model's "
            f"{nesting.names[0]} is on its bound."
        )
    if nesting.bounded_fits:
        reason = f"the best fit's {nesting.bounded_fits[0]} is on its bound"
        sentences.append(f"The significance is approximate, since {reason}.")
    elif is_on_boundary:
        reason = "a best fit lies on an edge, beyond which the model fails or a prior is zero"
        sentences.append(f"The significance is approximate, since {reason}.")
    return " ".join(sentences)
