"""The theory emulator of one posterior, with the history of its validation."""

from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.delta_chi2 import compute_relevant_delta_chi2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import UNVALIDATED_ERRORS, MomentErrors
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.emulator import ValidatedEmulator
from cobaya_dali.surrogates.emulator_fit import EmulatorFit

# The value of `error_scale` until validation has measured it (empirical).
DEFAULT_ERROR_SCALE = 2.0
# The number of posterior samples over which an exported emulator's typical error is taken.
EXPORT_SAMPLE_COUNT = 1000
# An emulator of a cheap theory is fitted to this many points for each slow parameter (empirical),
EXPORT_POINTS_PER_PARAMETER = 50
# with the total in this range.
EXPORT_POINT_COUNT_RANGE = 40, 400
# Half of those points are the most widely spaced among this many samples.
EXPORT_CANDIDATE_COUNT = 20_000
# Its error is calibrated on this many further samples.
EXPORT_CALIBRATION_COUNT = 40


@dataclass(frozen=True)
class EmulatorState:
    """An emulator's fit, and what validation has established about it.

    Attributes
    ----------
    grid_origin : (n,) array
        The origin of the grid on which the loop calls the theory.
    stencil : Stencil or None
        A stencil over the slow parameters, if the evaluation store holds one.
    is_warm_start : bool
        Whether the store holds the evaluations of an earlier, similar posterior.
    is_undertrained : bool
        Whether the next validation round should spend most of its calls on training.
    evaluated_points, evaluated_chi2 : (N, n) and (N,) arrays
        Where the loop has called the true theory, and -2 ln posterior there.
    errors : MomentErrors
        The result of the latest validation.
    error_scale : float
        The measured error in chi-square, divided by the emulator's predictive standard deviation.
    has_misplaced_boundary : bool
        Whether the latest validation found a point on the wrong side of the feasibility boundary.
    validated_samples : EvaluatedSamples or None
        The sample with which this fit passed validation, or None if it has not passed.
    """

    fit: EmulatorFit
    grid_origin: Array
    stencil: Stencil | None
    is_warm_start: bool
    is_undertrained: bool
    evaluated_points: Array
    evaluated_chi2: Array
    errors: MomentErrors = UNVALIDATED_ERRORS
    error_scale: float = DEFAULT_ERROR_SCALE
    has_misplaced_boundary: bool = False
    validated_samples: EvaluatedSamples | None = None

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        gaussian: GaussianApproximation,
        stencil: Stencil | None = None,
        *,
        is_warm_start: bool = False,
    ) -> EmulatorState:
        """Fit the first emulator to the evaluation store, for a posterior near `gaussian`."""
        return cls(
            fit=EmulatorFit(problem, gaussian, stencil),
            grid_origin=gaussian.mean,
            stencil=stencil,
            is_warm_start=is_warm_start,
            is_undertrained=not is_warm_start,
            evaluated_points=np.empty((0, len(gaussian.mean))),
            evaluated_chi2=np.empty(0),
        )

    def with_new_fit(self, problem: Problem, gaussian: GaussianApproximation) -> EmulatorState:
        """Return the state after a refit to the whole evaluation store, which is unvalidated."""
        fit = EmulatorFit(problem, gaussian, self.stencil, self.fit)
        return replace(self, fit=fit, validated_samples=None)

    def with_evaluations(self, points: Array, chi2: Array) -> EmulatorState:
        """Return the state with the true `chi2`, (k,), at `points`, (k, n), in its history."""
        return replace(
            self,
            evaluated_points=np.vstack([self.evaluated_points, points]),
            evaluated_chi2=np.concatenate([self.evaluated_chi2, chi2]),
        )

    def with_error_scale(
        self, points: Array, true_chi2: Array, predicted_chi2: Array
    ) -> EmulatorState:
        """Return the state with `error_scale` measured at `points`, (k, n)."""
        emulator = self.fit.emulator
        slow_mask = self.fit.problem.slow_mask
        max_chi2 = true_chi2.min() + compute_relevant_delta_chi2(len(slow_mask))
        is_relevant = np.isfinite(predicted_chi2) & (true_chi2 < max_chi2)
        if not is_relevant.any():
            return self
        variances = emulator.predict_variance(points[is_relevant][:, slow_mask])
        variances = variances + emulator.noise_variances.min()
        squared_errors = (true_chi2 - predicted_chi2)[is_relevant] ** 2
        return replace(self, error_scale=float(np.sqrt(np.mean(squared_errors / variances))))

    def to_validated_emulator(self, samples: WeightedSamples) -> ValidatedEmulator:
        """Return the emulator for export, with its error limit over the posterior `samples`."""
        points = samples.resample_rows(EXPORT_SAMPLE_COUNT, np.random.default_rng(0)).points
        slow_points = points[:, self.fit.problem.slow_mask]
        return ValidatedEmulator.from_samples(self.fit.emulator, self.error_scale, slow_points)


def build_emulator_from_samples(problem: Problem, samples: WeightedSamples) -> ValidatedEmulator:
    """Fit an emulator for export to a cheap theory, whose posterior was sampled directly."""
    rng = np.random.default_rng(0)
    point_count = EXPORT_POINTS_PER_PARAMETER * problem.slow_mask.sum()
    point_count = int(np.clip(point_count, *EXPORT_POINT_COUNT_RANGE))
    # Without their weights, the samples extend further than the posterior does.
    candidates = samples.points[rng.permutation(len(samples.points))[:EXPORT_CANDIDATE_COUNT]]
    unweighted = WeightedSamples(candidates, np.ones(len(candidates)), 1, 1)
    problem.store.fetch_evaluations(unweighted.select_farthest_points(point_count // 2))
    problem.store.fetch_evaluations(samples.resample_rows(point_count // 2, rng).points)

    emulator = EmulatorState.from_problem(problem, samples.gaussian)
    points = samples.resample_rows(EXPORT_CALIBRATION_COUNT, rng).points
    true_chi2 = problem.compute_chi2(points)
    predicted_chi2 = emulator.fit.emulated_problem.compute_chi2(points)
    emulator = emulator.with_error_scale(points, true_chi2, predicted_chi2)
    return emulator.to_validated_emulator(samples)
