"""The Taylor expansion of the observables, and the Fisher and DALI tensors that follow from it.

Shapes use k points, n parameters, p monomials and m columns of observables and derived outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.numerics.arrays import (
    Array,
    BatchFunction,
    apply_in_chunks,
    compute_scaled_cholesky,
    invert_scaled,
    make_positive_definite,
)
from cobaya_dali.numerics.monomials import get_monomial_basis
from cobaya_dali.problem.problem import LikelihoodTerm, Problem, make_failure_error

# Empirical: random shifts tried, at growing distances, to fit a stencil in a joint prior's support.
MAX_STENCIL_SHIFTS = 64
# Empirical: pairs of points for each monomial, in the fit that smooths a noisy likelihood.
SMOOTHING_PAIRS_PER_TERM = 3
# Empirical: the standard deviation of those points, in units of the posterior's.
SMOOTHING_WIDTH = 0.7


@dataclass(frozen=True)
class TaylorExpansion:
    """The series mu(center + d) = central_values + phi(d) @ derivatives, for the Taylor basis phi.

    Attributes
    ----------
    central_values, derivatives : (m,) and (p, m) arrays
    likelihood_tensors, joint_prior_tensors : dict
        The tensors of each likelihood and of each `prior:` entry, by name.
    central_chi2 : dict
        Each likelihood's chi-square at the center.
    """

    terms: Sequence[LikelihoodTerm]
    stencil: Stencil
    order: int
    central_values: Array
    derivatives: Array
    likelihood_tensors: dict[str, Tensors]
    joint_prior_tensors: dict[str, Tensors]
    central_chi2: dict[str, float]

    @classmethod
    def from_finite_differences(
        cls, problem: Problem, center: Array, steps: Array, order: int
    ) -> TaylorExpansion:
        """Evaluate the stencil with `steps`, (n,), about `center`, (n,), and differentiate.

        If `order` is 1, only the logp-only terms are evaluated at the off-axis points.
        """
        stencil = Stencil.from_priors(problem.priors, center, steps, max(order, 2))
        if order == 1:
            observables = problem.require_observables(stencil.points[stencil.axis_indices])
            derivatives = stencil.compute_first_derivatives(observables)
        else:
            observables = problem.require_observables(stencil.points)
            derivatives = stencil.compute_derivatives(observables)
        if order == 1 and problem.logp_columns:
            chi2_derivatives = _differentiate_logp_terms(problem, stencil)
        else:
            chi2_derivatives = derivatives[:, problem.logp_columns]
        return cls._from_derivatives(
            problem, stencil, order, observables[0].copy(), derivatives, chi2_derivatives
        )

    @classmethod
    def from_least_squares(
        cls, problem: Problem, stencil: Stencil, points: Array, order: int
    ) -> TaylorExpansion:
        """Fit the series to the observables at `points`, (k, n), ignoring any that fail.

        `stencil` gives only the center, the degree and the units of the fit.
        """
        observables = problem.compute_observables(points)
        succeeded = problem.is_successful(observables)
        central_values, derivatives = _fit_taylor_series(
            stencil, points[succeeded], observables[succeeded]
        )
        term_count = len(get_monomial_basis(len(stencil.center), order))
        chi2_derivatives = derivatives[:, problem.logp_columns]
        return cls._from_derivatives(
            problem, stencil, order, central_values, derivatives[:term_count], chi2_derivatives
        )

    @classmethod
    def _from_derivatives(
        cls,
        problem: Problem,
        stencil: Stencil,
        order: int,
        central_values: Array,
        derivatives: Array,
        chi2_derivatives: Array,
    ) -> TaylorExpansion:
        """Build the tensors. `chi2_derivatives` has one column for each logp-only term."""
        names = problem.parameter_names
        center = stencil.center
        likelihood_tensors = {}
        chi2_columns = iter(chi2_derivatives.T)
        for term in problem.terms:
            if term.is_logp_only:
                tensors = _build_gaussian_tensors(names, stencil, next(chi2_columns))
            else:
                term_derivatives = derivatives[:, term.columns]
                prediction = central_values[term.columns]
                measurement = term.measurement.with_noise_at(prediction)
                gradient = measurement.compute_slopes(prediction, term_derivatives[: len(center)])
                gram = measurement.compute_inner_products(term_derivatives)
                tensors = Tensors(names, center, gradient, gram, order)
            likelihood_tensors[term.name] = tensors
        joint_prior_tensors = {
            name: expand_joint_prior(names, chi2, stencil)
            for name, chi2 in problem.joint_priors.items()
        }
        central_chi2 = problem.likelihoods.compute_chi2_and_derived(center[None], problem.source)[0]
        return cls(
            problem.terms,
            stencil,
            order,
            central_values,
            derivatives,
            likelihood_tensors,
            joint_prior_tensors,
            dict(zip(likelihood_tensors, central_chi2)),
        )

    @property
    def center(self) -> Array:
        """The expansion point, (n,)."""
        return self.stencil.center

    def smooth_logp_terms(self, problem: Problem) -> TaylorExpansion:
        """Return a copy whose logp-only terms are quadratics fitted at random points.

        The fit averages out likelihood noise. The points form antithetic pairs, so that no cubic
        term biases the curvature.
        """
        priors = problem.priors
        precision_floor = priors.bounds_precision + priors.compute_derivatives(self.center)[1]
        precision = make_positive_definite(self.sum_tensors(joint_priors=True).F, precision_floor)
        cholesky_factor = compute_scaled_cholesky(invert_scaled(precision))
        stencil = replace(self.stencil, order=2)
        pair_count = SMOOTHING_PAIRS_PER_TERM * len(stencil.basis) + 20
        deviates = np.random.default_rng(0).standard_normal((pair_count, len(self.center)))
        offsets = SMOOTHING_WIDTH * deviates @ cholesky_factor.T
        points = priors.reflect_points(self.center + np.vstack([offsets, -offsets]))

        logp_terms = [term for term in self.terms if term.is_logp_only]
        observables = problem.likelihoods.compute_observables(points, problem.source, logp_terms)
        chi2 = observables[:, problem.logp_columns]
        succeeded = np.isfinite(chi2).all(axis=1)
        _, chi2_derivatives = _fit_taylor_series(stencil, points[succeeded], chi2[succeeded])
        smoothed_tensors = {
            term.name: _build_gaussian_tensors(problem.parameter_names, stencil, column)
            for term, column in zip(logp_terms, chi2_derivatives.T)
        }
        return replace(self, likelihood_tensors=self.likelihood_tensors | smoothed_tensors)

    def predict_observables(self, points: Array, columns: slice = slice(None)) -> Array:
        """Evaluate the series for the selected `columns`: (k, n) -> (k, m)."""
        features = get_monomial_basis(len(self.center), self.order)(points - self.center)
        return self.central_values[columns] + features @ self.derivatives[:, columns]

    def predict_chi2_and_derived(self, points: Array) -> Array:
        """Predict t likelihoods' chi-squares, then j derived outputs: (k, n) -> (k, t + j)."""
        chi2 = [
            self.central_chi2[name] + tensors.chi2(points)
            for name, tensors in self.likelihood_tensors.items()
        ]
        derived_columns = slice(self.terms[-1].columns.stop, None)
        predict_derived = partial(self.predict_observables, columns=derived_columns)
        derived = apply_in_chunks(predict_derived, points, len(self.derivatives))
        return np.column_stack([*chi2, derived])

    def sum_tensors(self, *, joint_priors: bool) -> Tensors:
        """Return the sum of the likelihoods' tensors, with the `joint_priors` if that is true."""
        summands = list(self.likelihood_tensors.values())
        if joint_priors:
            summands += self.joint_prior_tensors.values()
        term_count = len(self.derivatives)
        gram = np.zeros((term_count, term_count))
        for tensors in summands:
            size = len(tensors.gram)
            gram[:size, :size] += tensors.gram
        gradient = np.sum([tensors.gradient for tensors in summands], axis=0)
        return Tensors(summands[0].parameters, self.center, gradient, gram, self.order)

    def compute_bias_vector(self, term: LikelihoodTerm, shift: Array) -> Array:
        """Return mu_,a M shift, (n,), for a systematic `shift` in the data of `term`.

        M is the inverse data covariance. The parameters shift by the inverse Fisher matrix times
        this vector.
        """
        measurement = term.measurement.with_noise_at(self.central_values[term.columns])
        jacobian = self.derivatives[: len(self.center), term.columns]
        return measurement.whiten(jacobian) @ measurement.whiten(shift)


def _differentiate_logp_terms(problem: Problem, stencil: Stencil) -> Array:
    """Return the derivatives of each logp-only term's chi-square, as one column of p entries."""
    chi2 = problem.likelihoods.compute_chi2_and_derived(stencil.points, problem.source)
    chi2 = chi2[:, [index for index, term in enumerate(problem.terms) if term.is_logp_only]]
    succeeded = np.isfinite(chi2).all(axis=1)
    if not succeeded.all():
        point = stencil.points[succeeded.argmin()]
        raise make_failure_error(problem.likelihoods.last_failure, problem.parameter_names, point)
    return stencil.compute_derivatives(chi2)


def _fit_taylor_series(stencil: Stencil, points: Array, values: Array) -> tuple[Array, Array]:
    """Return the central values, (m,), and derivatives, (p, m), that best fit `values`, (k, m)."""
    design = stencil.basis((points - stencil.center) / stencil.steps)
    design = np.column_stack([np.ones(len(design)), design])
    coefficients = np.linalg.pinv(design) @ (values - values[0])
    units = stencil.basis.compute_products(stencil.steps[None]).T
    return values[0] + coefficients[0], coefficients[1:] / units


def _build_gaussian_tensors(
    names: tuple[str, ...], stencil: Stencil, chi2_derivatives: Array
) -> Tensors:
    """Return first-order tensors from the gradient and Hessian in `chi2_derivatives`, (p,)."""
    gradient = chi2_derivatives[: len(names)]
    hessian = chi2_derivatives[stencil.basis.get_index_tensor(2)]
    return Tensors(names, stencil.center, gradient / 2, hessian / 2, 1)


def expand_joint_prior(names: tuple[str, ...], chi2: BatchFunction, stencil: Stencil) -> Tensors:
    """Return the Gaussian approximation of a joint prior, whose -2 ln density is `chi2`.

    If the stencil crosses the boundary of the prior's support, it is shifted into the support,
    and the gradient is extrapolated back to the center.
    """
    rng = np.random.default_rng(0)
    parameter_count = len(stencil.center)
    doublet = Stencil(stencil.center, stencil.steps, stencil.is_one_sided, 2)
    distances = np.concatenate([[0], np.geomspace(2, 4 * parameter_count, MAX_STENCIL_SHIFTS)])
    directions = rng.uniform(-1, 1, (len(distances), parameter_count))
    for shift in distances[:, None] * stencil.steps * directions:
        if not np.isfinite(chi2(doublet.center[None] + shift)[0]):
            continue
        values = chi2(doublet.points + shift)
        if np.isfinite(values).all():
            derivatives = doublet.compute_derivatives(values[:, None])[:, 0]
            shifted = _build_gaussian_tensors(names, doublet, derivatives)
            gradient = shifted.gradient - shifted.gram @ shift
            return Tensors(names, doublet.center, gradient, shifted.gram, 1)
    cause = "a `prior:` entry is zero on every stencil near that point"
    raise make_failure_error(cause, names, stencil.center)
