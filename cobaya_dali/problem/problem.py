"""The posterior that a forecast analyzes: priors, a slow block, and the likelihoods that read it.

Shapes use k for points, n for sampled parameters, s for slow parameters, t for likelihood terms
and j for the derived parameters that components output.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from cobaya_dali.errors import TheoryError
from cobaya_dali.numerics.arrays import Array, BatchFunction, describe_point, round_to_power_of_two
from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.costs import EvaluationCosts
from cobaya_dali.problem.evaluation_store import EvaluationStore
from cobaya_dali.problem.measurements import LogpOnly, Measurement
from cobaya_dali.problem.priors import Priors
from cobaya_dali.sampling.weighted_samples import Chain, WeightedSamples


class OutputEmulator(Protocol):
    """An emulator of the slow block's m outputs, which it computes from f features."""

    @property
    def coefficients(self) -> Array:
        """The weight of each feature in each output, (f, m)."""

    def compute_features(self, points: Array, /) -> Array:
        """Return the features at values of the slow parameters: (k, s) -> (k, f)."""

    def compute_outputs(self, features: Array, columns: slice = ..., /) -> Array:
        """Return the selected columns of the outputs, from (k, f) features."""

    def compute_relative_margin(self, points: Array, /) -> Array:
        """Return a margin that is negative outside the trust region: (k, s) -> (k,)."""


# The source of the slow block's outputs. None recomputes them at every point, for a cheap theory.
OutputSource = EvaluationStore | OutputEmulator | None


@dataclass(frozen=True)
class LikelihoodTerm:
    """One likelihood of a posterior.

    Attributes
    ----------
    columns : slice
        The columns of `Problem.compute_observables` that hold its observables.
    is_emulated : bool
        Whether it is in the slow block, so that its observables are outputs of the emulator.
    """

    name: str
    columns: slice
    measurement: Measurement
    is_emulated: bool = False

    @property
    def is_logp_only(self) -> bool:
        """Whether it has no observables, so that its single column holds its chi-square."""
        return isinstance(self.measurement, LogpOnly)


@dataclass(frozen=True)
class PriorTerm:
    """One prior, as a function of its m arguments.

    Attributes
    ----------
    compute_chi2 : callable
        -2 ln prior: (k, m) -> (k,). It is infinite outside the support.
    compute_arguments : callable
        The arguments at points of the sampled parameters: (k, n) -> (k, m).
    is_constraint : bool
        Whether chi-square must be infinite outside its support, even if it is not a measurement.
    """

    name: str
    compute_chi2: BatchFunction
    compute_arguments: BatchFunction
    is_constraint: bool = False

    @classmethod
    def from_distribution(
        cls, name: str, distribution: Any, compute_argument: BatchFunction
    ) -> PriorTerm:
        """Return the term of a frozen SciPy distribution, whose argument has shape (k, 1)."""

        def compute_chi2(arguments: Array) -> Array:
            chi2 = -2 * distribution.logpdf(arguments[:, 0])
            return np.where(np.isfinite(chi2), chi2, np.inf)

        return cls(name, compute_chi2, compute_argument)


class LikelihoodEvaluator(Protocol):
    """Evaluates the likelihoods at (k, n) points, with a row of NaN for each failed point.

    Where a method accepts an array as its `source`, that holds the slow outputs at each point.
    """

    terms: Sequence[LikelihoodTerm]
    #: The j quantities other than chi-square that components output.
    derived_names: list[str]
    #: The message of the most recent failure.
    last_failure: str
    #: Whether a batch of emulated points needs no Python call per point.
    is_vectorized: bool

    @property
    def direct_call_count(self) -> int:
        """The number of points evaluated with a `source` of None."""

    def compute_observables(
        self,
        points: Array,
        source: OutputSource | Array,
        selected_terms: Sequence[LikelihoodTerm] | None = None,
    ) -> Array:
        """Return every term's observables, followed by the derived outputs: (k, m).

        If `selected_terms` is given, the other terms are not evaluated.
        """

    def compute_chi2_and_derived(self, points: Array, source: OutputSource | Array) -> Array:
        """Return every term's chi-square, followed by the derived outputs: (k, t + j)."""

    def compute_observables_and_chi2(
        self, points: Array, source: OutputSource
    ) -> tuple[Array, Array]:
        """Return the results of the two methods above, from one evaluation."""

    def predict_slow_derived(self, points: Array, emulator: OutputEmulator, /) -> Array:
        """Return a (k, t + j) array with the emulated derived outputs, and NaN elsewhere."""


@dataclass(frozen=True)
class Problem:
    """A posterior whose evaluation time is dominated by its slow block.

    Attributes
    ----------
    store : EvaluationStore
        The exact evaluations of the slow block.
    source : OutputSource
        Supplies the slow outputs to the methods of this class.
    trial_steps : (n,) array
        An initial guess at small steps, and the unit of all later steps.
    product_mask : bool array
        The slow outputs that fast likelihoods read, as opposed to slow likelihoods' observables.
    log_eligible_mask : bool array
        The products whose logarithm may be emulated.
    compute_derived : callable
        Maps (k, n) points and their (k, t + j) chi-squares and derived outputs to the values of
        each reported derived parameter.
    joint_priors : dict
        The chi-square function of each `prior:` entry: (k, n) -> (k,).
    prior_terms : sequence of PriorTerm
        The priors, other than those in `priors`, that may enter the chi-square of a best fit.
    derived_periods : dict
        The range of each periodic derived parameter.
    """

    priors: Priors
    store: EvaluationStore
    likelihoods: LikelihoodEvaluator
    source: OutputSource
    trial_steps: Array
    product_mask: Array
    log_eligible_mask: Array
    compute_derived: Callable[[Array, Array], dict[str, Array]]
    joint_priors: dict[str, BatchFunction]
    progress: ProgressReporter
    costs: EvaluationCosts
    prior_terms: Sequence[PriorTerm] = ()
    derived_periods: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The names of the sampled parameters."""
        return self.priors.names

    @property
    def terms(self) -> Sequence[LikelihoodTerm]:
        """The likelihood terms, in column order."""
        return self.likelihoods.terms

    @property
    def budget(self) -> CallBudget:
        """The budget to which new points of `store` are charged."""
        return self.store.budget

    @cached_property
    def slow_mask(self) -> Array:
        """Whether each sampled parameter is slow, (n,)."""
        return np.isin(np.arange(len(self.priors)), self.store.slow_indices)

    @cached_property
    def logp_columns(self) -> list[int]:
        """The columns of `compute_observables` that hold a chi-square instead of an observable."""
        return [term.columns.start for term in self.terms if term.is_logp_only]

    @property
    def has_emulated_chi2(self) -> bool:
        """Whether the chi-square of some term is itself an output of the slow block."""
        return any(term.is_logp_only and term.is_emulated for term in self.terms)

    def with_source(self, source: OutputSource) -> Problem:
        """Return the same posterior, with the slow block's outputs taken from `source`."""
        return replace(self, source=source)

    def compute_observables(self, points: Array) -> Array:
        """Return every term's observables, followed by the derived outputs: (k, n) -> (k, m)."""
        return self.likelihoods.compute_observables(points, self.source)

    def is_successful(self, observables: Array) -> Array:
        """Return whether each row is finite in the columns of every term: (k, m) -> (k,)."""
        return np.isfinite(observables[:, : self.terms[-1].columns.stop]).all(axis=1)

    def require_observables(self, points: Array) -> Array:
        """Return `compute_observables(points)`, or raise TheoryError if any point fails."""
        observables = self.compute_observables(points)
        succeeded = self.is_successful(observables)
        if not succeeded.all():
            raise make_failure_error(
                self.likelihoods.last_failure, self.parameter_names, points[succeeded.argmin()]
            )
        return observables

    def compute_prior_chi2(self, points: Array) -> Array:
        """Return -2 ln of the product of all priors, less `Priors.chi2_offset`: (k, n) -> (k,)."""
        chi2 = self.priors.compute_chi2(points)
        for compute_joint_chi2 in self.joint_priors.values():
            in_support = np.isfinite(chi2)
            chi2[in_support] += compute_joint_chi2(points[in_support])
        return chi2

    def is_allowed(self, points: Array) -> Array:
        """Return whether every joint prior is nonzero: (k, n) -> (k,)."""
        return is_allowed_by_priors(self.joint_priors, points)

    def is_in_trust_region(self, points: Array) -> Array:
        """Return whether `source` is valid at each point, as an exact one always is: (k,)."""
        if self.source is None or isinstance(self.source, EvaluationStore):
            return np.ones(len(points), dtype=bool)
        return self.source.compute_relative_margin(points[:, self.slow_mask]) >= 0

    def evaluate_posterior(self, points: Array) -> tuple[Array, Array]:
        """Evaluate the posterior at (k, n) points.

        Returns
        -------
        chi2 : (k,) array
            -2 ln posterior. It is infinite at a failure and outside an emulator's trust region.
        chi2_and_derived : (k, t + j) array
            Each term's chi-square, followed by the derived outputs; NaN where not evaluated.
        """
        chi2 = self.compute_prior_chi2(points)
        is_valid = np.isfinite(chi2)
        is_valid[is_valid] = self.is_in_trust_region(points[is_valid])
        term_count = len(self.terms)
        column_count = term_count + len(self.likelihoods.derived_names)
        chi2_and_derived = np.full((len(points), column_count), np.nan)
        chi2_and_derived[is_valid] = self.likelihoods.compute_chi2_and_derived(
            points[is_valid], self.source
        )
        chi2 += chi2_and_derived[:, :term_count].sum(axis=1)
        return np.where(np.isfinite(chi2), chi2, np.inf), chi2_and_derived

    def compute_chi2(self, points: Array) -> Array:
        """Return -2 ln posterior: (k, n) -> (k,)."""
        return self.evaluate_posterior(points)[0]

    def build_chain(self, samples: WeightedSamples, chi2_and_derived: Array) -> Chain:
        """Return the chain to write and plot, given the (k, t + j) values at the k `samples`."""
        points = samples.points
        likelihood_chi2 = {
            term.name: column for term, column in zip(self.terms, chi2_and_derived.T)
        }
        prior_chi2 = {name: compute(points) for name, compute in self.joint_priors.items()}
        derived = self.compute_derived(points, chi2_and_derived)
        return Chain(samples, likelihood_chi2, prior_chi2, derived)

    def whiten_differences(self, differences: Array) -> Array:
        """Scale differences of observables so that all columns weigh equally: (k, m) -> (k, w).

        A unit shift in a whitened observable changes chi-square by about two, so the chi-square of
        a logp-only term is halved.
        """
        whitened = [term.measurement.whiten(differences[:, term.columns]) for term in self.terms]
        return np.hstack([*whitened, differences[:, self.logp_columns] / 2])

    def snap_to_grid(self, points: Array, origin: Array, spacing: Array) -> Array:
        """Round (k, n) `points` towards `origin` onto a grid, so that a rerun hits the cache.

        The grid's step is `spacing`, (n,), rounded to a power of two times `trial_steps`.
        """
        grid_step = round_to_power_of_two(spacing, self.trial_steps)
        snapped = origin + grid_step * np.trunc((points - origin) / grid_step)
        return np.clip(snapped, self.priors.lower, self.priors.upper)


def is_allowed_by_priors(joint_priors: Mapping[str, BatchFunction], points: Array) -> Array:
    """Return whether every chi-square function in `joint_priors` is finite: (k, n) -> (k,)."""
    chi2_values = (compute_chi2(points) for compute_chi2 in joint_priors.values())
    return np.isfinite(sum(chi2_values, np.zeros(len(points))))


def make_failure_error(cause: str, names: Sequence[str], point: Array) -> TheoryError:
    """Return the error for a failure at a `point`, (n,), that a derivative requires."""
    return TheoryError(
        f"The model failed at {describe_point(names, point)} ({cause}), and no "
        "derivative can use that point. Bound the prior to where the model works, or change "
        "`fiducial` or `steps`. `stop_at_error: true` shows the theory's own traceback."
    )
