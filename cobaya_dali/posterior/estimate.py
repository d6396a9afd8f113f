"""The loop's estimate of the true posterior, with its errors and its convergence status."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.evidence import compute_log_evidence
from cobaya_dali.posterior.moment_errors import UNSAMPLED_TAIL_TOLERANCE_FRACTION, MomentErrors
from cobaya_dali.posterior.sampling_stage import is_sample_precise
from cobaya_dali.posterior.state import (
    LoopContext,
    LoopState,
    get_likelihood_problem,
    is_density_vectorized,
)
from cobaya_dali.posterior.truncated_mass import TruncatedMass
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import Chain, WeightedSamples

# The check of Fisher and DALI evaluates the true model at this many points (empirical). With
# `exact: false`, this is also the limit on theory calls beyond the derivatives.
MAX_CHECK_CALLS = 16
# Without an emulator, those points are the most widely spaced among this many samples.
CHECK_CANDIDATE_COUNT = 2000


class ConvergenceStatus(Enum):
    """How the loop ended. Each value is the reason given to users if the estimate is not exact."""

    CONVERGED = ""
    CHECKED = "only the check was asked for"
    OUT_OF_CALLS = "its budget of theory calls (max_calls) ran out"
    # This also covers the limits on final samples and on searches along degeneracies.
    UNMIXED = "its shape defeats the sampler"


@dataclass(frozen=True)
class PosteriorEstimate:
    """Samples of the posterior of the true likelihoods.

    Attributes
    ----------
    chain : Chain
        The thinned samples that are written and plotted.
    errors : MomentErrors
        The stated error: those of the emulator, the surrogate, unsampled tails and the Monte
        Carlo sampling, added in quadrature.
    log_evidence : (float, float)
        ln Z and its error.
    validation_data : (k, n) and (k,) arrays
        Samples at which the true model was evaluated, and -2 ln posterior there.
    searched_ranges : dict
        For each parameter, the range that the mode search covered.
    is_emulated : bool
        Whether an emulator replaced the theory.
    call_count : int
        The theory calls charged to the budget, including cached ones, plus direct calls.
    """

    samples: WeightedSamples
    chain: Chain
    status: ConvergenceStatus
    errors: MomentErrors
    log_evidence: tuple[float, float]
    truncated_mass: TruncatedMass
    validation_data: tuple[Array, Array]
    searched_ranges: dict[str, tuple[float, float]]
    is_emulated: bool
    call_count: int

    @classmethod
    def from_state(cls, state: LoopState, context: LoopContext) -> PosteriorEstimate:
        """Summarise the state in which the loop ended."""
        final_samples = state.final_samples
        assert final_samples is not None
        samples = final_samples.all_samples
        problem = get_likelihood_problem(state, context)
        model_errors = _sum_model_errors(state, context.settings.tolerance)
        scores = _compute_chain_scores(state, problem, final_samples)
        validation_data = _collect_validation_data(state, problem, samples)
        chain = problem.build_chain(final_samples.rows, scores)
        log_evidence = compute_log_evidence(problem, samples, model_errors.log_evidence)
        truncated_mass = TruncatedMass.from_samples(
            problem, state.domains, samples, is_boundary_known=is_density_vectorized(state, context)
        )
        box = state.search.box
        ranges = [] if box is None else [(lower, upper) for lower, upper in box.T.tolist()]
        return cls(
            samples=samples,
            chain=chain,
            status=_determine_status(state, context, samples),
            errors=model_errors + MomentErrors.from_samples(samples),
            log_evidence=log_evidence,
            truncated_mass=truncated_mass,
            validation_data=validation_data,
            searched_ranges=dict(zip(problem.parameter_names, ranges)),
            is_emulated=state.emulator is not None,
            call_count=problem.budget.used_count + problem.likelihoods.direct_call_count,
        )

    @property
    def kind(self) -> str:
        """The key of this estimate's marginals in a result."""
        kinds = {ConvergenceStatus.CONVERGED: "exact", ConvergenceStatus.CHECKED: "checked"}
        return kinds.get(self.status, "unconverged")


def _sum_model_errors(state: LoopState, tolerance: float) -> MomentErrors:
    """Return the errors of the surrogate models, with an allowance for unsampled tails."""
    tail_error = UNSAMPLED_TAIL_TOLERANCE_FRACTION * tolerance
    errors = MomentErrors(tail_error, tail_error)
    if state.surrogate is not None:
        errors += state.surrogate.errors
    if state.emulator is not None:
        errors += state.emulator.errors
    return errors


def _compute_chain_scores(state: LoopState, problem: Problem, samples: EvaluatedSamples) -> Array:
    """Return the scores, (k, t + j), with the theory's derived outputs from the emulator.

    The emulator predicts those more accurately than the surrogate does.
    """
    if state.emulator is None:
        return samples.scores
    fit = state.emulator.fit
    emulated_scores = problem.likelihoods.predict_slow_derived(samples.points, fit.emulator)
    scores = np.where(np.isnan(emulated_scores), samples.scores, emulated_scores)
    return np.where(fit.find_undefined_scores(samples.points), np.nan, scores)


def _collect_validation_data(
    state: LoopState, problem: Problem, samples: WeightedSamples
) -> tuple[Array, Array]:
    """Return the emulator's validation calls or, without any, evaluate `problem` at new points."""
    if state.emulator is not None and len(state.emulator.evaluated_points):
        return state.emulator.evaluated_points, state.emulator.evaluated_chi2
    points = samples.thin_rows(CHECK_CANDIDATE_COUNT).select_farthest_points(MAX_CHECK_CALLS)
    return points, problem.compute_chi2(points)


def _determine_status(
    state: LoopState, context: LoopContext, samples: WeightedSamples
) -> ConvergenceStatus:
    if state.emulator is not None and not context.settings.exact:
        return ConvergenceStatus.CHECKED
    if state.has_unvalidated_emulator:
        return ConvergenceStatus.OUT_OF_CALLS
    is_precise = is_sample_precise(samples, context.settings.tolerance)
    if state.is_final_sample_verified and state.search.is_complete and is_precise:
        return ConvergenceStatus.CONVERGED
    return ConvergenceStatus.UNMIXED
