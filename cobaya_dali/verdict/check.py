"""The check of Fisher's and DALI's chi-square against exact evaluations."""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.problem.problem import Problem

# Empirical: the exact model is evaluated at up to this many of DALI's separate modes.
MAX_CHECKED_MODES = 2
# Each error in chi-square is clipped at this value, so that the mean stays finite.
MAX_CHI2_ERROR = 1e6


@dataclass(frozen=True)
class ExactCheck:
    """The errors of Fisher and DALI at exactly evaluated points.

    Attributes
    ----------
    call_count, failure_count : int
        The number of points, and of those at which the exact chi-square is not finite.
    fisher_chi2_error, dali_chi2_error : float
        The weighted mean absolute errors in chi-square at the other points.
    mode_delta_chi2 : list of float
        The exact delta chi-square at DALI's first separate modes, as the call budget allows.
    """

    call_count: int
    failure_count: int
    fisher_chi2_error: float
    dali_chi2_error: float
    mode_delta_chi2: list[float]

    @classmethod
    def from_evaluations(
        cls, diagnostics: DaliDiagnostics, exact_problem: Problem, points: Array, chi2: Array
    ) -> ExactCheck:
        """Compare with `chi2`, (k,), the -2 ln posterior of `exact_problem` at `points`, (k, n)."""
        posterior = diagnostics.posterior
        succeeded = np.isfinite(chi2)
        mode_points = np.array([mode.mean for mode in diagnostics.modes[: 1 + MAX_CHECKED_MODES]])
        mode_count = int(min(len(mode_points), exact_problem.budget.remaining_count))
        mode_chi2 = exact_problem.compute_chi2(mode_points[:mode_count])
        # If the expansion point fails or has no call left, the lowest chi-square replaces its own.
        has_central_chi2 = mode_count and np.isfinite(mode_chi2[0])
        central_chi2 = mode_chi2[0] if has_central_chi2 else chi2.min()
        delta_chi2 = chi2[succeeded] - central_chi2
        # Points of high chi-square would dominate an unweighted mean, and matter least.
        excess_chi2 = delta_chi2 - delta_chi2.min(initial=0)
        weights = np.exp(-excess_chi2 / (4 * len(posterior.names) + 8))

        def compute_mean_error(approximate_chi2: BatchFunction) -> float:
            predicted = approximate_chi2(points[succeeded])
            predicted = predicted - approximate_chi2(posterior.center[None])
            errors = np.abs(predicted - delta_chi2).clip(max=MAX_CHI2_ERROR)
            return float(errors @ weights / max(weights.sum(), 1e-300))

        return cls(
            call_count=len(points),
            failure_count=int((~succeeded).sum()),
            fisher_chi2_error=compute_mean_error(posterior.compute_fisher_chi2),
            dali_chi2_error=compute_mean_error(posterior.compute_chi2),
            mode_delta_chi2=(mode_chi2[1:] - central_chi2).tolist(),
        )
