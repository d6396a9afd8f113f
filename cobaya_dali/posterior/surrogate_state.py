"""The likelihood surrogate of one posterior, with the history of its validation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.boundary_layer import estimate_truncation_errors, select_layer_points
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import UNVALIDATED_ERRORS, MomentErrors
from cobaya_dali.posterior.validation import ValidationSet, measure_errors
from cobaya_dali.problem.problem import Problem
from cobaya_dali.sampling.weighted_samples import resample_indices
from cobaya_dali.surrogates.emulator import TheoryEmulator
from cobaya_dali.surrogates.likelihood_surrogate import (
    LikelihoodSurrogate,
    TrainingSet,
    count_required_terms,
)

log = logging.getLogger("forecast")

# A coarse validation round has this many points (empirical),
COARSE_ROUND_BASE_SIZE = 24
# and this many more for each parameter (empirical).
COARSE_ROUND_SIZE_PER_PARAMETER = 4
# A final round has this many times as many (empirical),
FINAL_ROUND_SIZE_FACTOR = 3
# and at least this fraction of all evaluations so far, which limits the number of refits.
MIN_FINAL_ROUND_GROWTH = 0.3
# The first points around a mode are this much wider than its Gaussian, to cover its tails.
INITIAL_WIDTH_FACTOR = 1.3
# The surrogate has stalled if this many consecutive failed rounds (empirical)
MAX_STALLED_ROUNDS = 4
# have not reduced its error by this factor (empirical).
REQUIRED_ERROR_FACTOR = 0.7
# It has also stalled if it would need more evaluations than this, as importance sampling does.
MAX_SURROGATE_EVALUATIONS = 15_000
# That need is extrapolated from the smallest of this many latest errors.
EXTRAPOLATED_ROUND_COUNT = 3


@dataclass(frozen=True)
class SurrogateState:
    """A likelihood surrogate, its training data, and what validation has established about it.

    Attributes
    ----------
    problem : Problem
        The problem whose likelihoods were last fitted. It runs on the emulator if there is one.
    training_set : TrainingSet
        All evaluations of the likelihoods. Like the evaluation store of theory calls, it
        accumulates in place, and successive states share it.
    latest_fit : LikelihoodSurrogate or None
        None until the first fit.
    errors : MomentErrors
        The result of the latest validation.
    failed_round_errors : tuple of float
        The error of each round since the last one that passed.
    measured_errors : tuple of float
        The error of each round that could measure one, without that due to truncation.
    """

    problem: Problem
    training_set: TrainingSet
    latest_fit: LikelihoodSurrogate | None = None
    errors: MomentErrors = UNVALIDATED_ERRORS
    failed_round_errors: tuple[float, ...] = ()
    measured_errors: tuple[float, ...] = ()

    @classmethod
    def from_modes(
        cls, problem: Problem, modes: Sequence[GaussianApproximation], rng: np.random.Generator
    ) -> SurrogateState:
        """Evaluate the likelihoods around each mode, and return a state that is ready to fit."""
        return cls(problem, TrainingSet(problem)).train_around_modes(modes, rng)

    @property
    def model(self) -> LikelihoodSurrogate:
        """The latest fit, which must exist."""
        assert self.latest_fit is not None
        return self.latest_fit

    @property
    def latest_measured_error(self) -> float:
        """The last of `measured_errors`, or infinity if there is none."""
        return self.measured_errors[-1] if self.measured_errors else np.inf

    @property
    def _coarse_round_size(self) -> int:
        parameter_count = len(self.problem.parameter_names)
        return COARSE_ROUND_BASE_SIZE + COARSE_ROUND_SIZE_PER_PARAMETER * parameter_count

    @property
    def _initial_batch_size(self) -> int:
        nonlinear_count = count_required_terms(self.problem) - len(self.problem.parameter_names)
        return self._coarse_round_size + nonlinear_count

    def has_stalled(self, target_error: float) -> bool:
        """Return whether reaching `target_error` would cost more than direct sampling."""
        earlier_errors = self.failed_round_errors[:-MAX_STALLED_ROUNDS]
        recent_errors = self.failed_round_errors[-MAX_STALLED_ROUNDS:]
        if earlier_errors and min(recent_errors) > REQUIRED_ERROR_FACTOR * min(earlier_errors):
            return True
        # At best, the error is inversely proportional to the number of points.
        best_error = min(self.measured_errors[-EXTRAPOLATED_ROUND_COUNT:], default=0)
        required_count = len(self.training_set) * max(best_error / target_error, 1)
        return required_count > MAX_SURROGATE_EVALUATIONS

    def get_nearest_failures(self, pilot: EvaluatedSamples, max_count: int) -> Array:
        """Return the points, (k, n), nearest to the posterior at which the likelihoods failed."""
        failed_points = self.training_set.failed_points
        distances = pilot.posterior.gaussian.compute_squared_distances(failed_points)
        return failed_points[np.argsort(distances)[:max_count]]

    def with_new_fit(self, problem: Problem, gaussian: GaussianApproximation) -> SurrogateState:
        """Return the state after a fit to the training set, for a posterior near `gaussian`."""
        fit = self.training_set.fit_surrogate(problem, gaussian)
        return replace(self, problem=problem, latest_fit=fit)

    def train_around_modes(
        self, modes: Sequence[GaussianApproximation], rng: np.random.Generator
    ) -> SurrogateState:
        """Evaluate the likelihoods around each mode, and return a state with no error history."""
        for mode in modes:
            self._evaluate_around(mode, rng)
        return replace(self, failed_round_errors=(), measured_errors=())

    def cover_mode(
        self, mode: GaussianApproximation, gaussian: GaussianApproximation, rng: np.random.Generator
    ) -> SurrogateState:
        """Train around `mode` and refit, if spurious samples have moved the trust region off it."""
        if self.model.domain.compute_relative_margin(mode.mean[None])[0] < 0:
            self._evaluate_around(mode, rng)
            return self.with_new_fit(self.problem, gaussian)
        return self

    def _evaluate_around(self, mode: GaussianApproximation, rng: np.random.Generator) -> None:
        cholesky_factor = compute_scaled_cholesky(mode.covariance)
        normals = rng.standard_normal((self._initial_batch_size, len(cholesky_factor)))
        offsets = normals @ cholesky_factor.T
        points = self.problem.priors.reflect_points(mode.mean + INITIAL_WIDTH_FACTOR * offsets)
        self.training_set.add_points(self.problem, np.vstack([mode.mean, points]))

    def move_to_emulator(
        self,
        problem: Problem,
        error_scale: float | None,
        pilot: EvaluatedSamples,
        rng: np.random.Generator,
    ) -> SurrogateState:
        """Continue on the refitted emulator of `problem`, and evaluate rows of `pilot` on it.

        `error_scale` times the old emulator's predictive standard deviation becomes the noise of
        the evaluations that were made on it. If it is None, those evaluations are discarded.
        """
        old_emulator = self.problem.source
        assert isinstance(old_emulator, TheoryEmulator)
        failed_points = self.get_nearest_failures(pilot, self._coarse_round_size)
        training_set = self.training_set
        if error_scale is None:
            training_set = TrainingSet(problem)
        else:
            training_set.mark_emulator_replaced(old_emulator, problem.slow_mask, error_scale)
        # The geometric mean of the tempered and untempered weights covers both bulk and tails.
        weights = np.sqrt(pilot.rows.weights * pilot.posterior.weights)
        points = pilot.points[resample_indices(weights, self._initial_batch_size, rng)]
        training_set.add_points(problem, np.vstack([points, failed_points]))
        return replace(self, problem=problem, training_set=training_set, failed_round_errors=())

    def run_validation(
        self,
        pilot: EvaluatedSamples,
        modes: Sequence[GaussianApproximation],
        rng: np.random.Generator,
        target_error: float,
        *,
        is_final: bool,
    ) -> SurrogateState:
        """Evaluate the likelihoods at rows of `pilot`, and return the state with the new errors.

        A final round is larger, and cannot pass while the boundary layer holds significant mass.
        """
        domain = self.model.domain
        count = self._coarse_round_size
        if is_final:
            growth_count = int(MIN_FINAL_ROUND_GROWTH * len(self.training_set))
            count = max(FINAL_ROUND_SIZE_FACTOR * count, growth_count)
        layer_points = select_layer_points(pilot, domain, count // 2)
        self.training_set.add_points(self.problem, layer_points)
        validation_set = ValidationSet.from_samples(pilot, domain, modes, 1.0, count, rng)
        true = self.training_set.add_points(self.problem, validation_set.points)
        predicted = self.model.evaluate_posterior(validation_set.points)
        measured = measure_errors(pilot, validation_set, predicted, true, len(self.problem.terms))
        log.log(
            logging.INFO if is_final else logging.DEBUG,
            "With %d evaluations, the surrogate has %s.",
            len(self.training_set),
            measured,
        )

        errors = measured + estimate_truncation_errors(pilot, domain)
        if is_final and len(layer_points):
            errors = UNVALIDATED_ERRORS
        measured_errors = self.measured_errors
        if measured.maximum < 1:
            measured_errors += (measured.maximum,)
        failed_round_errors: tuple[float, ...] = ()
        if errors.maximum > target_error:
            failed_round_errors = (*self.failed_round_errors, errors.maximum)
        return replace(
            self,
            errors=errors,
            failed_round_errors=failed_round_errors,
            measured_errors=measured_errors,
        )
