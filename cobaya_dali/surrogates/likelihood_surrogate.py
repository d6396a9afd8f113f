"""The likelihood surrogate: a vectorized model of all the likelihoods, in all the parameters.

Each likelihood's chi-square is written as |w|^2 + c. The whitened residuals w are nearly linear in
the parameters, and their principal components are fitted. The remainder c is the whole chi-square
of a likelihood that provides no residuals, and the non-Gaussian part of any other.

There are n parameters, t likelihoods and j derived outputs. The scores of a point are the t
chi-squares, followed by the j derived outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array, apply_in_chunks, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import (
    MAX_TRAINING_DELTA_CHI2,
    MAX_VALIDATED_DELTA_CHI2,
    compute_nugget_variance,
    detect_penalties,
)
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.emulator import TheoryEmulator
from cobaya_dali.surrogates.sparse_gp import SparseGaussianProcess
from cobaya_dali.surrogates.trust_region import SurrogateDomain, TrustRegion, WhiteningTransform

# Cost limit, since a fit to N points is O(N^3). Only the most recent points are used.
MAX_SURROGATE_POINTS = 3000
# Points evaluated at a time, which limits the full vectors of observables in memory.
EVALUATION_BATCH_SIZE = 256
# Empirical: the smallest rms, in sigma, of a residual component that is stored.
MIN_STORED_RMS = 1e-3
# Empirical: the smallest rms of one that is fitted. The square of any other joins the remainder.
MIN_FITTED_RMS = 0.03
# Memory limit on the basis vectors of each likelihood's residuals.
MAX_BASIS_SIZE = 400
# Cost limit on the recent points that all become anchors, since each slows every prediction.
MAX_RECENT_ANCHORS = 1000
# Empirical: an older point is an anchor only if its relative margin to the recent ones is below
# this, so that it extends the trust region.
MAX_OLD_ANCHOR_MARGIN = 0.4
# Above this dimension, samples are much nearer to their mean than to each other, so the mean is
# added as an anchor point.
HIGH_DIMENSION = 12
# Empirical: an error in a residual changes chi-square by about this multiple of its size.
RESIDUAL_WEIGHT = 3.0
# Empirical: an earlier emulator's errors are smooth, so about this many points share each one.
POINTS_PER_EMULATOR_ERROR = 30


def count_required_terms(problem: Problem) -> int:
    """Count the polynomial terms of any fit: residuals are linear, and a chi-square quadratic."""
    n = len(problem.parameter_names)
    return n * (n + 3) // 2 if problem.logp_columns else n


class _CompressedResiduals:
    """One likelihood's whitened residuals, as coordinates in a growing orthonormal basis."""

    def __init__(self, residual_size: int) -> None:
        self._basis = np.empty((0, residual_size))
        self._coordinates = np.empty((0, 0))

    def add_residuals(self, residuals: Array) -> None:
        """Append `residuals`, (k, w), and extend the basis to span them."""
        remainders = residuals - residuals @ self._basis.T @ self._basis
        # Distant points require only the same relative precision as near ones.
        scales = np.sqrt(1 + compute_squared_norm(residuals) / MAX_VALIDATED_DELTA_CHI2)
        remainders /= scales[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(remainders @ remainders.T)
        indices = np.flatnonzero(eigenvalues > MIN_STORED_RMS**2 * len(remainders))[::-1]
        indices = indices[: MAX_BASIS_SIZE - len(self._basis)]
        new_basis = (eigenvectors[:, indices] / np.sqrt(eigenvalues[indices])).T @ remainders
        self._basis = np.vstack([self._basis, new_basis])
        old_coordinates = np.pad(self._coordinates, [(0, 0), (0, len(indices))])
        self._coordinates = np.vstack([old_coordinates, residuals @ self._basis.T])

    def compute_principal_components(self, rows: Array, weights: Array) -> Array:
        """Return the significant principal components, (N, r), of the residuals at `rows`, (N,).

        The mean and the covariance use `weights`, (N,), which sum to 1.
        """
        offsets = self._coordinates[rows] - weights @ self._coordinates[rows]
        variances, axes = np.linalg.eigh(offsets.T * weights @ offsets)
        return offsets @ axes[:, variances > MIN_FITTED_RMS**2]


class TrainingSet:
    """All the evaluations of the likelihoods that have been made for the surrogate.

    Attributes
    ----------
    points, chi2 : (N, n) and (N,) arrays
        The successful points, and their -2 ln posterior.
    failed_points : (F, n) array
        The points at which a likelihood failed.
    """

    def __init__(self, problem: Problem) -> None:
        parameter_count = len(problem.parameter_names)
        score_count = len(problem.terms) + len(problem.likelihoods.derived_names)
        self.points = np.empty((0, parameter_count))
        self.failed_points = np.empty((0, parameter_count))
        self.chi2 = np.empty(0)
        self._scores = np.empty((0, score_count))
        self._residuals: list[_CompressedResiduals] = []
        # The observables from which the residuals are measured.
        self._reference_observables: Array | None = None
        # The noise variance of each point due to an emulator that has since been replaced.
        self._emulator_variances = np.empty(0)
        # The index of the first point that was evaluated on the current emulator.
        self._current_start = 0
        self._log_hyperparameters: Array | None = None

    def __len__(self) -> int:
        return len(self.points) + len(self.failed_points)

    def add_points(self, problem: Problem, points: Array) -> tuple[Array, Array]:
        """Evaluate and store `points`, (k, n). Return the same as `Problem.evaluate_posterior`."""
        chi2 = problem.compute_prior_chi2(points)
        scores = np.full((len(points), self._scores.shape[1]), np.nan)
        inside = np.flatnonzero(np.isfinite(chi2) & problem.is_in_trust_region(points))
        for start in range(0, len(inside), EVALUATION_BATCH_SIZE):
            rows = inside[start : start + EVALUATION_BATCH_SIZE]
            observables, scores[rows] = problem.likelihoods.compute_observables_and_chi2(
                points[rows], problem.source
            )
            batch_chi2 = chi2[rows] + scores[rows, : len(problem.terms)].sum(axis=1)
            self._store_batch(problem, points[rows], observables, scores[rows], batch_chi2)
        added_count = len(self.points) - len(self._emulator_variances)
        self._emulator_variances = np.pad(self._emulator_variances, (0, added_count))
        chi2 += scores[:, : len(problem.terms)].sum(axis=1)
        return np.where(np.isfinite(chi2), chi2, np.inf), scores

    def _store_batch(
        self, problem: Problem, points: Array, observables: Array, scores: Array, chi2: Array
    ) -> None:
        """Append one batch of evaluations, as successes or as failures."""
        succeeded = np.isfinite(chi2) & problem.is_successful(observables)
        self.failed_points = np.vstack([self.failed_points, points[~succeeded]])
        if not succeeded.any():
            return
        if self._reference_observables is None:
            best_index = np.where(succeeded, chi2, np.inf).argmin()
            self._reference_observables = observables[best_index].copy()
        reference = self._reference_observables
        # An undertrained emulator can predict arbitrary values, whose squares would overflow.
        squared_norms = compute_squared_norm(problem.whiten_differences(observables - reference))
        is_usable = succeeded & (squared_norms < 100 * MAX_TRAINING_DELTA_CHI2)
        if not is_usable.any():
            return
        observables = observables[is_usable]
        for index, term in enumerate(problem.terms):
            differences = observables[:, term.columns] - reference[term.columns]
            residuals = term.measurement.whiten(differences)
            if index == len(self._residuals):
                self._residuals.append(_CompressedResiduals(residuals.shape[1]))
            self._residuals[index].add_residuals(residuals)
        self.points = np.vstack([self.points, points[is_usable]])
        self.chi2 = np.concatenate([self.chi2, chi2[is_usable]])
        self._scores = np.vstack([self._scores, scores[is_usable]])

    def mark_emulator_replaced(
        self, old_emulator: TheoryEmulator, slow_mask: Array, error_scale: float
    ) -> None:
        """Treat the errors of `old_emulator` as noise in the points that were evaluated on it.

        `error_scale` is its error in chi-square per unit of predictive standard deviation. All
        failures are discarded, since its errors may have caused them.
        """
        self.failed_points = self.failed_points[:0]
        rows = slice(self._current_start, None)
        if len(self.points[rows]):
            variances = old_emulator.predict_variance(self.points[rows][:, slow_mask])
            self._emulator_variances[rows] = POINTS_PER_EMULATOR_ERROR * error_scale**2 * variances
        self._current_start = len(self.points)

    def fit_surrogate(
        self, problem: Problem, gaussian: GaussianApproximation
    ) -> LikelihoodSurrogate:
        """Fit the surrogate to the most recent points, for a posterior close to `gaussian`."""
        whitening = WhiteningTransform.from_gaussian(gaussian)
        std = gaussian.std
        dimension = len(std)
        recent_rows = np.arange(len(self.points))[-MAX_SURROGATE_POINTS:]
        delta_chi2 = self.chi2[recent_rows] - self._get_min_chi2()
        whitened = whitening(self.points[recent_rows])
        logp_only_indices = np.flatnonzero([term.is_logp_only for term in problem.terms])
        logp_only_chi2 = self._scores[recent_rows][:, logp_only_indices]
        is_penalty = detect_penalties(logp_only_chi2, delta_chi2, whitened)
        rows = recent_rows[~is_penalty]
        delta_chi2 = delta_chi2[~is_penalty].clip(0)

        # The principal components and the derived scales use strongly tempered posterior weights.
        weights = np.exp(-(delta_chi2 - delta_chi2.min()) / (8 * dimension))
        weights /= weights.sum()
        targets, residual_counts, derived_scales = self._build_targets(problem, rows, weights)
        # This factor converts the variance of a whitened residual to that of the targets.
        variance_factor = delta_chi2 if problem.logp_columns else RESIDUAL_WEIGHT**2
        nuggets = compute_nugget_variance(delta_chi2, dimension) * variance_factor
        gaussian_process = SparseGaussianProcess.from_training_data(
            whitened[~is_penalty],
            (self.points[rows] - gaussian.mean) / std,
            targets,
            self._emulator_variances[rows] + nuggets,
            self._log_hyperparameters,
            count_required_terms(problem),
        )
        self._log_hyperparameters = gaussian_process.log_hyperparameters

        recent_failures = whitening(self.failed_points[-MAX_SURROGATE_POINTS:])
        failed_points = np.vstack([recent_failures, whitened[is_penalty]])
        trust_region = _build_trust_region(whitened[~is_penalty], delta_chi2, failed_points)
        domain = SurrogateDomain(np.ones(dimension, dtype=bool), whitening, trust_region)
        return LikelihoodSurrogate(
            problem, domain, std, gaussian_process, residual_counts, derived_scales
        )

    def _build_targets(
        self, problem: Problem, rows: Array, weights: Array
    ) -> tuple[Array, list[int], Array]:
        """Return the targets at `rows`, with the surrogate's residual counts and derived scales.

        The columns are the residual components, the t remainders and the j derived outputs.
        """
        term_count = len(problem.terms)
        components = [
            residuals.compute_principal_components(rows, weights) for residuals in self._residuals
        ]
        squared_norms = np.column_stack([compute_squared_norm(block) for block in components])
        remainders = self._scores[rows, :term_count] - squared_norms
        derived = self._scores[rows, term_count:]
        is_defined = np.isfinite(derived).all(axis=0)
        derived = np.where(is_defined, derived, 0.0)
        scales = np.sqrt(weights @ (derived - weights @ derived) ** 2)
        scales = np.maximum(scales, 1e-9 * np.abs(derived).max(axis=0) + 1e-300)
        targets = np.hstack([RESIDUAL_WEIGHT * np.hstack(components), remainders, derived / scales])
        residual_counts = [block.shape[1] for block in components]
        return targets, residual_counts, np.where(is_defined, scales, np.nan)

    def _get_min_chi2(self) -> float:
        """Return the lowest chi-square on the current emulator, since earlier ones may be wrong."""
        current_chi2 = self.chi2[self._current_start :]
        return float((current_chi2 if len(current_chi2) else self.chi2).min())


def _build_trust_region(points: Array, delta_chi2: Array, failed_points: Array) -> TrustRegion:
    """Build the surrogate's trust region from whitened `points`, (N, n), oldest first."""
    dimension = points.shape[1]
    anchor_mask = delta_chi2 < delta_chi2.min() + MAX_VALIDATED_DELTA_CHI2 + dimension
    recent = slice(-MAX_RECENT_ANCHORS, None)
    older = slice(None, -MAX_RECENT_ANCHORS)
    recent_region = TrustRegion.from_points(points[recent], anchor_mask[recent], points[:0])
    older_margins = recent_region.compute_relative_margin(points[older])
    anchor_mask[older] &= older_margins < MAX_OLD_ANCHOR_MARGIN
    trust_region = TrustRegion.from_points(points, anchor_mask, failed_points)
    if dimension > HIGH_DIMENSION:
        anchor_points = np.vstack([trust_region.anchor_points, np.zeros(dimension)])
        return replace(trust_region, anchor_points=anchor_points)
    return trust_region


@dataclass(frozen=True)
class LikelihoodSurrogate:
    """The posterior of `problem`, predicted within `domain` and zero outside it.

    Attributes
    ----------
    parameter_std : (n,) array
        The marginal standard deviations that standardize the parameters.
    residual_counts : sequence of int
        The number of fitted residual components of each likelihood.
    derived_scales : (j,) array
        The unit of each derived output in the regression, or NaN if it is not always defined.
    """

    problem: Problem
    domain: SurrogateDomain
    parameter_std: Array
    gaussian_process: SparseGaussianProcess
    residual_counts: Sequence[int]
    derived_scales: Array

    def evaluate_posterior(self, points: Array) -> tuple[Array, Array]:
        """Return -2 ln posterior, (k,), and the scores, (k, t + j), at `points`, (k, n)."""
        chi2 = self.problem.compute_prior_chi2(points)
        term_count = len(self.residual_counts)
        inside = np.flatnonzero(np.isfinite(chi2))
        inside = inside[self.problem.is_in_trust_region(points[inside])]
        inside = inside[self.domain.compute_relative_margin(points[inside]) >= 0]
        scores = np.full((len(points), term_count + len(self.derived_scales)), np.nan)
        center_count = len(self.gaussian_process.whitened_centers)
        # Chunks this small keep the kernel's temporary arrays in the CPU cache.
        scores[inside] = apply_in_chunks(self._predict_scores, points[inside], 16 * center_count)
        chi2 += scores[:, :term_count].sum(axis=1)
        return np.where(np.isfinite(chi2), chi2, np.inf), scores

    def _predict_scores(self, points: Array) -> Array:
        whitening = self.domain.whitening
        standardized = (points - whitening.center) / self.parameter_std
        targets = self.gaussian_process(whitening(points), standardized)
        split_indices = np.cumsum([*self.residual_counts, len(self.residual_counts)])
        *components, remainders, derived = np.split(targets, split_indices, axis=1)
        squared_norms = np.column_stack([compute_squared_norm(block) for block in components])
        chi2 = squared_norms / RESIDUAL_WEIGHT**2 + remainders
        return np.hstack([chi2, derived * self.derived_scales])
