"""What a forecast, or a scan of precomputed tensors, returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cobaya_dali.dali.diagnostics import DaliDiagnostics
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.pipeline.expansion_point import ExpansionResult, ForecastStart
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.problem.problem import Problem
from cobaya_dali.statistics.best_fit import BestFit
from cobaya_dali.statistics.objective import Objective
from cobaya_dali.statistics.profiles import Profile
from cobaya_dali.surrogates.emulator import ValidatedEmulator
from cobaya_dali.verdict.assessment import Verdict
from cobaya_dali.verdict.check import ExactCheck
from cobaya_dali.verdict.comparison import ChainComparison
from cobaya_dali.verdict.marginals import Marginals


@dataclass(frozen=True)
class Assessment:
    """The posteriors of a forecast or a scan, and the verdict on Fisher and DALI.

    `reference_posterior` is the loop's estimate or a finished chain, or None if only the tensors
    are known.
    """

    diagnostics: DaliDiagnostics
    verdict: Verdict
    posteriors: Marginals
    reference_posterior: PosteriorEstimate | ChainComparison | None
    check: ExactCheck | None = None
    best_fit: BestFit | None = None
    profiles: Mapping[str, Profile] = field(default_factory=dict)


@dataclass(frozen=True)
class ForecastOutput:
    """An assessment, with the derivatives behind it and the emulator, if the loop used one.

    `problem` has each periodic range centred on its mode, and `objective` defines its chi-square.
    """

    assessment: Assessment
    derivatives: ExpansionResult
    emulator: ValidatedEmulator | None
    problem: Problem
    objective: Objective

    def to_warm_start(self, start: ForecastStart, problem: Problem) -> ForecastStart:
        """Return `start` with what a further forecast on the same evaluation store can reuse."""
        dali_posterior = self.assessment.diagnostics.posterior
        slow_factor = dali_posterior.cholesky_factor[problem.slow_mask]
        slow_mean = dali_posterior.center[problem.slow_mask]
        slow_gaussian = GaussianApproximation(slow_mean, slow_factor @ slow_factor.T)
        derivatives = self.derivatives
        return ForecastStart(
            start.point, start.is_free, derivatives.stencil, slow_gaussian, derivatives.noise_line
        )
