"""The reference posterior with which Fisher and DALI are compared, and the grading scale."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from cobaya_dali.posterior.estimate import ConvergenceStatus, PosteriorEstimate
from cobaya_dali.sampling.moments import MomentChange, Moments
from cobaya_dali.verdict.check import ExactCheck
from cobaya_dali.verdict.comparison import ChainComparison

# A `MomentChange.severity` above this is borderline; 1 is clearly wrong. Empirical: fixed on the
# calibration benchmark's training models.
BORDERLINE_SEVERITY = 0.5
# A severity above this is invalid. Empirical: fixed on the same models.
INVALID_SEVERITY = 0.85
# Empirical: a difference from a chain is significant beyond this many Monte Carlo errors.
SIGNIFICANCE_FACTOR = 3
# Empirical: a chain represents the true posterior if its means are known to this many sigma.
MAX_CHAIN_MEAN_ERROR = 0.04


class Grade(IntEnum):
    """The grades of a Fisher forecast, from best to worst. Their names appear in results."""

    valid = 0
    borderline = 1
    invalid = 2

    @classmethod
    def from_change(cls, change: MomentChange) -> Grade:
        """Grade a change in the moments by its severity alone."""
        return cls((change.severity > BORDERLINE_SEVERITY) + (change.severity > INVALID_SEVERITY))


class Finding(NamedTuple):
    """One sentence of the verdict, and the grade that it implies for Fisher.

    `has_failed` marks a failed test, whose grade can still be valid if better evidence overrides
    it.
    """

    text: str
    grade: Grade = Grade.valid
    has_failed: bool = False


class ReferenceKind(Enum):
    """The source of the best available estimate of the true posterior."""

    # DALI alone.
    TENSORS = auto()
    # An external chain whose means are less precise than `MAX_CHAIN_MEAN_ERROR`.
    SHORT_CHAIN = auto()
    # A precise external chain.
    CHAIN = auto()
    # An estimate corrected by a few exact evaluations.
    CHECK = auto()
    # The posterior loop's estimate, before it converged.
    UNCONVERGED = auto()
    # The posterior loop's converged estimate.
    EXACT = auto()


@dataclass(frozen=True)
class ReferencePosterior:
    """The best available estimate of the true posterior.

    Attributes
    ----------
    estimate : PosteriorEstimate, ChainComparison or None
        None if only the tensors are known.
    sentence_prefix : str
        The opening words of a finding about this estimate.
    check : ExactCheck or None
        The errors of Fisher and DALI at the forecast's exact evaluations.
    """

    kind: ReferenceKind
    estimate: PosteriorEstimate | ChainComparison | None
    sentence_prefix: str
    check: ExactCheck | None = None

    @classmethod
    def from_estimate(
        cls, estimate: PosteriorEstimate | ChainComparison | None, check: ExactCheck | None = None
    ) -> ReferencePosterior:
        """Classify a forecast's `estimate` with its `check`, an external chain, or neither."""
        if estimate is None:
            return cls(ReferenceKind.TENSORS, None, "With DALI")
        if isinstance(estimate, ChainComparison):
            is_precise = estimate.samples.mean_error < MAX_CHAIN_MEAN_ERROR
            kind = ReferenceKind.CHAIN if is_precise else ReferenceKind.SHORT_CHAIN
            prefix = f"In the chain (effective size {estimate.samples.effective_size:,.0f})"
            return cls(kind, estimate, prefix)
        if estimate.status is ConvergenceStatus.CONVERGED:
            return cls(ReferenceKind.EXACT, estimate, "In the exact posterior", check)
        if estimate.status is ConvergenceStatus.CHECKED:
            prefix = f"Corrected by {len(estimate.validation_data[0])} exact evaluations"
            return cls(ReferenceKind.CHECK, estimate, prefix, check)
        prefix = "In the refined but unconverged posterior"
        return cls(ReferenceKind.UNCONVERGED, estimate, prefix, check)

    @property
    def is_better_than_dali(self) -> bool:
        """Whether this is a more accurate estimate of the true posterior than DALI."""
        return self.kind not in (ReferenceKind.TENSORS, ReferenceKind.SHORT_CHAIN)

    @property
    def is_final(self) -> bool:
        """Whether this uses the true likelihood throughout, and so overrides indirect tests."""
        return self.kind in (ReferenceKind.SHORT_CHAIN, ReferenceKind.CHAIN, ReferenceKind.EXACT)

    def compute_significant_change(self, posterior: Moments, baseline: Moments) -> MomentChange:
        """Return the change from `baseline`, less what a chain's Monte Carlo error can explain."""
        change = MomentChange.from_moments(posterior, baseline)
        if not isinstance(self.estimate, ChainComparison):
            return change
        chain = self.estimate.samples
        return change.subtract_errors(
            SIGNIFICANCE_FACTOR * chain.mean_error, SIGNIFICANCE_FACTOR * chain.width_error
        )
