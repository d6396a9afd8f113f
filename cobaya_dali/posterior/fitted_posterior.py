"""The result of the loop, on whose surrogate models best fits and profiles are computed."""

from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.estimate import PosteriorEstimate
from cobaya_dali.posterior.evaluated_samples import Density
from cobaya_dali.posterior.state import (
    LoopContext,
    LoopState,
    get_extrapolated_density,
    get_likelihood_problem,
    is_density_vectorized,
    is_model_cheap,
)
from cobaya_dali.problem.problem import Problem

# A local refinement evaluates the likelihoods this many times for each parameter (empirical).
REFINEMENT_POINTS_PER_PARAMETER = 10


@dataclass(frozen=True)
class FittedPosterior:
    """The loop's final `state` and `context`, and the `estimate` that it made."""

    state: LoopState
    context: LoopContext
    estimate: PosteriorEstimate

    @property
    def problem(self) -> Problem:
        """The posterior on the true theory, whose calls are stored and counted."""
        return self.context.problem

    @property
    def likelihood_problem(self) -> Problem:
        """The posterior of the true likelihoods, on the emulator if there is one."""
        return get_likelihood_problem(self.state, self.context)

    @property
    def exact_problem(self) -> Problem:
        """The true posterior. Without an emulator, its calls bypass the store and the budget."""
        return self.likelihood_problem if self.state.emulator is None else self.problem

    @property
    def extrapolated_density(self) -> Density:
        """The sampled density, extrapolated some way beyond the trust regions."""
        return get_extrapolated_density(self.state, self.context)

    @property
    def has_fast_density(self) -> bool:
        """Whether many thousands of evaluations of the sampled density are affordable."""
        is_vectorized = is_density_vectorized(self.state, self.context)
        return is_vectorized or is_model_cheap(self.state, self.context)

    @property
    def modes(self) -> tuple[GaussianApproximation, ...]:
        """The main mode, then any other modes and ends of degeneracies."""
        return self.state.modes

    @property
    def gaussian(self) -> GaussianApproximation:
        """The approximate mean and covariance of the whole posterior."""
        return self.state.guess.gaussian

    @property
    def best_point(self) -> Array:
        """The best point of the last pilot sample, (n,)."""
        return self.state.pilot.best_point

    def is_in_trust_regions(self, point: Array) -> bool:
        """Return whether `point`, (n,), is inside the trust region of every surrogate model."""
        margins = [domain.compute_relative_margin(point[None])[0] for domain in self.state.domains]
        return all(margin >= 0 for margin in margins)

    def refine_near_points(self, points: Array, radius: float) -> FittedPosterior:
        """Add training data near `points`, and refit the emulator and the surrogate.

        `points` has shape (k, n). `radius` is the standard deviation of the added offsets, in
        posterior standard deviations. The `estimate` is not changed.
        """
        problem = self.problem
        state = self.state
        nearby_points = self._draw_nearby_points(points, radius)
        if state.emulator is not None:
            call_count = int(min(problem.slow_mask.sum(), problem.budget.remaining_count / 2))
            problem.store.fetch_evaluations(nearby_points[:call_count])
            emulator = state.emulator.with_new_fit(problem, self.gaussian)
            if state.surrogate is not None:
                state.surrogate.training_set.mark_emulator_replaced(
                    state.emulator.fit.emulator, problem.slow_mask, emulator.error_scale
                )
            state = replace(state, emulator=emulator)
        if state.surrogate is not None:
            likelihood_problem = get_likelihood_problem(state, self.context)
            training_points = np.vstack([points, nearby_points])
            state.surrogate.training_set.add_points(likelihood_problem, training_points)
            surrogate = state.surrogate.with_new_fit(likelihood_problem, self.gaussian)
            state = replace(state, surrogate=surrogate)
        return replace(self, state=state)

    def _draw_nearby_points(self, points: Array, radius: float) -> Array:
        """Return Gaussian perturbations of `points`, (k, n), that the priors allow."""
        parameter_count = len(self.problem.parameter_names)
        shape = REFINEMENT_POINTS_PER_PARAMETER * parameter_count, parameter_count
        cholesky_factor = compute_scaled_cholesky(self.gaussian.covariance)
        offsets = self.context.rng.standard_normal(shape) @ cholesky_factor.T
        perturbed = self.problem.priors.reflect_points(np.resize(points, shape) + radius * offsets)
        return perturbed[self.problem.is_allowed(perturbed)]
