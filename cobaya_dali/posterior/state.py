"""The state that passes from stage to stage of the loop, and the context that all stages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.emulator_state import EmulatorState
from cobaya_dali.posterior.evaluated_samples import Density, EvaluatedSamples
from cobaya_dali.posterior.surrogate_state import SurrogateState
from cobaya_dali.problem.problem import Problem
from cobaya_dali.problem.settings import Settings
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.trust_region import SurrogateDomain


class Action(Enum):
    """What the loop does after a stage."""

    #: Run the next stage. After the last stage, the loop ends.
    CONTINUE = auto()
    #: The pilot sample is out of date, so start a new round at the first stage.
    RESAMPLE = auto()


@dataclass(frozen=True)
class LoopContext:
    """The resources that all stages share, through which a stage has its side effects.

    The references never change, but the generator advances and the problem's store and budget grow.

    Attributes
    ----------
    problem : Problem
        The posterior on the true theory. Its evaluation store keeps every theory call, and each
        new call counts against its budget.
    rng : Generator
        The source of every random number that decides where the model is evaluated.
    """

    problem: Problem
    settings: Settings
    rng: np.random.Generator


@dataclass(frozen=True)
class PosteriorGuess:
    """The current approximate knowledge of the posterior.

    Attributes
    ----------
    gaussian : GaussianApproximation
        Its mean and covariance, which set the coordinates of the next fit.
    initial_samples : tuple of WeightedSamples
        Earlier samples, from which the sampler builds its first proposal.
    """

    gaussian: GaussianApproximation
    initial_samples: tuple[WeightedSamples, ...] = ()

    def with_added_samples(self, samples: Sequence[WeightedSamples]) -> PosteriorGuess:
        """Return the guess with `samples` appended to its initial samples."""
        return replace(self, initial_samples=(*self.initial_samples, *samples))


@dataclass(frozen=True)
class SearchState:
    """The progress of the searches for mass that the sampler may have missed.

    Attributes
    ----------
    remaining_mode_searches, remaining_degeneracy_searches : int
        How many more times each search may run.
    is_complete : bool
        Whether the search along degeneracies has found nothing more, or was skipped because of
        `exact: false` or of its cost. The mode search does not affect it.
    box : (2, n) array or None
        The lower and upper limits of the first mode search, once it has run.
    """

    remaining_mode_searches: int
    remaining_degeneracy_searches: int
    is_complete: bool
    box: Array | None = None


@dataclass(frozen=True)
class LoopState:
    """Everything that the loop has learned. A stage returns a modified copy.

    The one mutable part is `surrogate.training_set`, to which stages add evaluations in place.

    Attributes
    ----------
    emulator : EmulatorState or None
        None if the theory is called directly.
    surrogate : SurrogateState or None
        None if the likelihoods are sampled directly.
    modes : tuple of GaussianApproximation
        The main mode, then any other modes and ends of degeneracies. The sampler starts from all.
    guess, previous_guess : PosteriorGuess
        After and before the latest pilot sample. A spurious pilot restores the previous guess.
    pilot : EvaluatedSamples
        This round's quick sample. It is usually tempered, so take any posterior mass from
        `pilot.posterior`, not `pilot.rows`. Before the first round, its only row is the main mode.
    final_samples : EvaluatedSamples or None
        The latest sample of full precision, which is the result if it passes verification.
    final_sample_count : int
        How many such samples have been drawn.
    is_final_sample_verified : bool
        Whether `final_samples` passed verification.
    """

    emulator: EmulatorState | None
    surrogate: SurrogateState | None
    modes: tuple[GaussianApproximation, ...]
    guess: PosteriorGuess
    previous_guess: PosteriorGuess
    pilot: EvaluatedSamples
    search: SearchState
    final_samples: EvaluatedSamples | None = None
    final_sample_count: int = 0
    is_final_sample_verified: bool = False

    @property
    def has_unvalidated_emulator(self) -> bool:
        """Whether there is an emulator whose current fit has not passed validation."""
        return self.emulator is not None and self.emulator.validated_samples is None

    @property
    def domains(self) -> list[SurrogateDomain]:
        """The domain of each surrogate model in use."""
        domains = []
        if self.emulator is not None:
            domains.append(self.emulator.fit.domain)
        if self.surrogate is not None:
            domains.append(self.surrogate.model.domain)
        return domains


type Stage = Callable[[LoopState, LoopContext], tuple[LoopState, Action]]


def get_likelihood_problem(state: LoopState, context: LoopContext) -> Problem:
    """Return the posterior of the true likelihoods, on the emulator if there is one."""
    if state.emulator is not None:
        return state.emulator.fit.emulated_problem
    problem = context.problem
    # Direct calls are too many to store. A theory with no sampled parameter has one stored call.
    return problem.with_source(None if problem.slow_mask.any() else problem.store)


def get_sampled_density(state: LoopState, context: LoopContext) -> Density:
    """Return the density that the sampler draws from. It is zero outside any trust region."""
    if state.surrogate is not None:
        return state.surrogate.model.evaluate_posterior
    return get_likelihood_problem(state, context).evaluate_posterior


def get_extrapolated_density(state: LoopState, context: LoopContext) -> Density:
    """Return the sampled density, extrapolated some way beyond the trust regions."""
    if state.emulator is None:
        problem = get_likelihood_problem(state, context)
    else:
        problem = state.emulator.fit.extrapolated_problem
    if state.surrogate is None:
        return problem.evaluate_posterior
    model = state.surrogate.model
    trust_region = model.domain.trust_region.expand_for_extrapolation()
    domain = replace(model.domain, trust_region=trust_region)
    return replace(model, problem=problem, domain=domain).evaluate_posterior


def is_density_vectorized(state: LoopState, context: LoopContext) -> bool:
    """Return whether the sampled density takes one Python call for a whole batch of points."""
    if state.surrogate is not None:
        return True
    return state.emulator is not None and context.problem.likelihoods.is_vectorized


def is_model_cheap(state: LoopState, context: LoopContext) -> bool:
    """Return whether the true model is called directly, and is nearly free to call."""
    return state.emulator is None and context.problem.costs.is_cheap
