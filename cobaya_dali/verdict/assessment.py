"""The verdict on a Fisher forecast, with its reasons and the recommended next step."""

from collections.abc import Sequence
from dataclasses import dataclass

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.posterior.estimate import ConvergenceStatus, PosteriorEstimate
from cobaya_dali.verdict.dali_findings import assess_dali
from cobaya_dali.verdict.derived_findings import assess_derived_parameters
from cobaya_dali.verdict.fisher_findings import assess_fisher
from cobaya_dali.verdict.marginals import Marginals
from cobaya_dali.verdict.reference import Finding, Grade, ReferenceKind, ReferencePosterior

# Empirical: the headline reports failures of the model that truncate more of the posterior.
MAX_TRUNCATED_FRACTION = 0.01


@dataclass(frozen=True)
class Verdict:
    """The assessment of a Fisher forecast.

    Attributes
    ----------
    fisher : str
        'valid', 'borderline' or 'invalid'.
    reasons : tuple of str
        The findings, most severe first, and then the advice.
    dali_trusted : bool
        Whether DALI was found to agree with a more accurate posterior.
    best : str
        The kind of marginals to report first.
    caveat : str
        The first reason if it belongs in the headline, and otherwise empty.
    outcomes : tuple of str
        The category of each reason: 'failed', 'doubt' or 'note'.
    """

    fisher: str
    reasons: tuple[str, ...]
    dali_trusted: bool
    best: str = "fisher"
    caveat: str = ""
    outcomes: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        return f"The Fisher forecast is {self.fisher}. {self.caveat}".strip()

    @property
    def reason(self) -> str:
        """The finding that determined the grade."""
        return self._reasons_after_caveat[0]

    @property
    def evidence(self) -> tuple[str, ...]:
        """The findings other than `caveat` and `reason`."""
        return self._reasons_after_caveat[1:-1]

    @property
    def advice(self) -> str:
        """Which posterior to quote, or what to run next."""
        return self.reasons[-1]

    @property
    def _reasons_after_caveat(self) -> tuple[str, ...]:
        return self.reasons[1:] if self.caveat else self.reasons

    def group_evidence_by_outcome(self) -> dict[str, list[str]]:
        """Return `evidence` grouped by outcome, most severe first, without empty groups."""
        outcomes = dict(zip(self.reasons, self.outcomes))
        groups = {
            outcome: [text for text in self.evidence if outcomes.get(text, "note") == outcome]
            for outcome in ("failed", "doubt", "note")
        }
        return {outcome: texts for outcome, texts in groups.items() if texts}

    def __str__(self) -> str:
        return "\n- ".join([self.headline, *self._reasons_after_caveat])


def build_verdict(
    diagnostics: DaliDiagnostics,
    marginals: Marginals,
    reference: ReferencePosterior,
    input_findings: Sequence[Finding],
    *,
    has_reliable_steps: bool = True,
) -> Verdict:
    """Collect all findings, and give Fisher the worst of their grades.

    `input_findings` concern the derivatives or the chain. DALI is not trusted unless
    `has_reliable_steps` is true.
    """
    dali_findings = list(assess_dali(diagnostics, reference))
    if reference.kind is ReferenceKind.EXACT:
        # The exact posterior measures Fisher's error directly, whatever the derivatives' errors.
        input_findings = [
            Finding(finding.text, has_failed=bool(finding.grade)) for finding in input_findings
        ]
    findings = [
        *assess_fisher(diagnostics, reference),
        *assess_derived_parameters(marginals),
        *input_findings,
        *dali_findings,
    ]
    findings.sort(key=lambda finding: -finding.grade)
    grade = findings[0].grade
    caveat = _describe_truncation(reference)
    if caveat:
        grade = max(grade, Grade.borderline)

    is_dali_suspect = bool(dali_findings) or not has_reliable_steps
    is_dali_trusted = reference.is_better_than_dali and not is_dali_suspect
    advice = _select_advice(grade, is_dali_trusted, reference)
    best_kind = marginals.best_kind
    if reference.estimate is None:
        if is_dali_suspect:
            advice += " Do not quote DALI's marginals."
        best_kind = "fisher" if is_dali_suspect or grade is Grade.valid else "dali"

    outcomes = {caveat: "failed"} if caveat else {}
    for finding in findings:
        outcomes[finding.text] = _classify_finding(finding, dali_findings)
    return Verdict(
        fisher=grade.name,
        reasons=(*outcomes, advice),
        dali_trusted=is_dali_trusted,
        best=best_kind,
        caveat=caveat,
        outcomes=(*outcomes.values(), "note"),
    )


def _describe_truncation(reference: ReferencePosterior) -> str:
    """Return a caveat if failures of the model truncate the posterior, or an empty string."""
    if not isinstance(reference.estimate, PosteriorEstimate):
        return ""
    truncated_mass = reference.estimate.truncated_mass
    fraction = truncated_mass.fraction
    if fraction > MAX_TRUNCATED_FRACTION:
        cause = truncated_mass.cause.rstrip(".")
        return f"Failures of the model cut off about {fraction:.0%} of the posterior: {cause}."
    return ""


def _classify_finding(finding: Finding, dali_findings: Sequence[Finding]) -> str:
    """Return the entry of `Verdict.outcomes` for `finding`."""
    if finding.has_failed or finding.grade is Grade.invalid:
        return "failed"
    return "doubt" if finding.grade or finding in dali_findings else "note"


def _select_advice(grade: Grade, is_dali_trusted: bool, reference: ReferencePosterior) -> str:
    """Return the sentence that says which posterior to quote, or what to run next."""
    estimate = reference.estimate
    if isinstance(estimate, PosteriorEstimate) and reference.kind is ReferenceKind.UNCONVERGED:
        if estimate.status is ConvergenceStatus.OUT_OF_CALLS:
            action = "Rerun with a larger max_calls, which continues from the cache, or sample"
        else:
            action = "Sample"
        return (
            f"{action} with Cobaya's mcmc under a new output prefix, and give it this run's "
            ".covmat."
        )
    if grade is Grade.valid:
        qualifier = "" if reference.is_better_than_dali else ", as far as tensors alone can tell"
        return f"Fisher's errors can be quoted{qualifier}."
    if reference.kind is ReferenceKind.EXACT:
        return "Quote the exact posterior."
    if reference.kind is ReferenceKind.CHAIN:
        return "Quote the chain."
    dali_advice = " DALI's marginals are a better guide than Fisher's." if is_dali_trusted else ""
    return f"Run Forecast for the exact posterior before quoting errors.{dali_advice}"
