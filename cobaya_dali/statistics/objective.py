"""The chi-square of best fits, profiles and model comparisons.

It is the sum of the likelihoods' chi-squares and of the priors that stand for a measurement, each
of which is zero at its own peak. Any other prior only bounds the range. Samples, limits and ln Z
use the posterior instead, with every prior normalized.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import PriorTerm, Problem
from cobaya_dali.statistics.prior_peak import build_measurement_chi2

# Empirical: two chi-squares have the same shape if their difference varies by less than this.
SHAPE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Objective:
    """The prior part of chi-square.

    Attributes
    ----------
    priors : Priors
        The bounds, and the `norm` priors.
    terms : dict
        Every other contribution: (k, n) -> (k,).
    measurement_names : tuple
        The parameters and `prior:` entries whose prior stands for a measurement.
    """

    priors: Priors
    terms: dict[str, BatchFunction]
    measurement_names: tuple[str, ...]

    @classmethod
    def from_problem(cls, problem: Problem, start: Array) -> Objective:
        """Classify each prior. `start`, (n,), is a point at which the posterior is not zero."""
        priors = problem.priors
        names = [name for name, is_normal in zip(priors.names, priors.normal_mask) if is_normal]
        terms: dict[str, BatchFunction] = {}
        for index, term in enumerate([*_get_distribution_terms(priors), *problem.prior_terms]):
            arguments = term.compute_arguments(start[None])[0]
            chi2 = build_measurement_chi2(term.compute_chi2, arguments)
            if chi2 is not None:
                names.append(term.name)
            elif term.is_constraint:
                chi2 = partial(_compute_support_chi2, term.compute_chi2)
            else:
                continue
            # A `prior:` entry may have the name of a parameter.
            terms[f"{index} {term.name}"] = partial(
                _compute_term_chi2, chi2, term.compute_arguments
            )
        return cls(priors.to_flat_or_normal(), terms, tuple(names))

    def apply_to(self, problem: Problem) -> Problem:
        """Return `problem` with this objective in place of its priors."""
        return replace(problem, priors=self.priors, joint_priors=self.terms)

    def has_shape_of_posterior(self, problem: Problem, points: Array) -> bool:
        """Return whether this is -2 ln posterior plus a constant at all the (k, n) points."""
        posterior_chi2 = problem.compute_prior_chi2(points)
        differences = posterior_chi2 - self.apply_to(problem).compute_prior_chi2(points)
        return bool(np.ptp(differences[np.isfinite(differences)]) < SHAPE_TOLERANCE)


def _get_distribution_terms(priors: Priors) -> Iterator[PriorTerm]:
    """Yield the terms of the one-dimensional priors that are neither uniform nor normal."""
    for axis in np.flatnonzero(~priors.uniform_mask & ~priors.normal_mask).tolist():
        name = priors.names[axis]
        distribution = priors.distributions[name]
        yield PriorTerm.from_distribution(name, distribution, partial(_get_column, priors, axis))


def _get_column(priors: Priors, axis: int, points: Array) -> Array:
    # Clipping leaves the bounds to `Priors`, so that an optimizer can reach them.
    return priors.wrap_points(priors.clip_points(points))[:, [axis]]


def _compute_support_chi2(chi2: BatchFunction, arguments: Array) -> Array:
    return np.where(np.isfinite(chi2(arguments)), 0.0, np.inf)


def _compute_term_chi2(
    chi2: BatchFunction, compute_arguments: BatchFunction, points: Array
) -> Array:
    return chi2(compute_arguments(points))
