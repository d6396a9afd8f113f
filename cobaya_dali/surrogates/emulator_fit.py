"""The fit of the theory emulator to all stored evaluations, tuned for one posterior."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.numerics.arrays import (
    Array,
    compute_scaled_cholesky,
    compute_squared_norm,
    invert_scaled,
)
from cobaya_dali.numerics.delta_chi2 import (
    MAX_TRAINING_DELTA_CHI2,
    MAX_VALIDATED_DELTA_CHI2,
    compute_nugget_variance,
    detect_penalties,
)
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.emulator import TheoryEmulator
from cobaya_dali.surrogates.emulator_kernel import KrigingSolver, fit_kernel
from cobaya_dali.surrogates.emulator_targets import (
    TargetBuilder,
    impute_missing_values,
    is_smoother_in_log,
    split_into_blocks,
)
from cobaya_dali.surrogates.trust_region import SurrogateDomain, TrustRegion, WhiteningTransform

# Cost limit, since a fit to N points is O(N^3). The points of highest chi-square are dropped.
MAX_EMULATOR_POINTS = 700
# Empirical: a point this many trust radii from every anchor point does not improve the fit.
MAX_TRAINING_RADII = 8
# With a step below this many sigma, the kernel would lose the second derivatives to rounding, so
# the stencil enters as a Taylor trend.
MIN_KERNEL_STEP = 0.02
# A stencil with more points would slow every fit, so it also enters as a Taylor trend.
MAX_KERNEL_STENCIL_POINTS = 100
# Empirical: the kernel is refitted if this fraction of the eligible outputs switches between
# linear and logarithmic.
LOG_SWITCH_REFIT_FRACTION = 0.2
# Empirical: the initial inverse length of the squared exponentials, in the kernel's unit.
INITIAL_METRIC_SCALE = 0.4


@dataclass(frozen=True)
class TaylorTrend:
    """The Taylor series of the slow outputs, with `value`, (m,), and `derivatives`, (p, m)."""

    stencil: Stencil
    value: Array
    derivatives: Array

    @classmethod
    def from_stencil(cls, problem: Problem, stencil: Stencil, base_point: Array) -> TaylorTrend:
        """Evaluate `stencil` in the slow parameters, with the others as in `base_point`, (n,)."""
        points = np.tile(base_point, (len(stencil.points), 1))
        points[:, problem.slow_mask] = stencil.points
        outputs = problem.store(points)
        return cls(stencil, outputs[0], stencil.compute_derivatives(outputs))


@dataclass(frozen=True)
class _ScoredPoint:
    """A stored evaluation of the theory, completed with the best known fast parameters.

    `has_failed` is true if a likelihood read a non-finite output. The other fields are one row
    of the attributes of `EmulatorFit`.
    """

    point: Array
    scores: Array
    chi2: float
    has_failed: bool


class EmulatorFit:
    """One fit of the emulator, which the constructor performs, and its training data.

    There are n parameters, of which s are slow, with t likelihoods and j derived outputs.

    Parameters
    ----------
    gaussian : GaussianApproximation
        The approximate posterior of all n parameters.
    stencil : Stencil, optional
        A stencil in the slow parameters, whose points are already in the evaluation store.
    previous_fit : EmulatorFit, optional
        An earlier fit to the same problem, whose scores and kernel metrics are reused.

    Attributes
    ----------
    points, chi2 : (N, n) and (N,) arrays
        The training points and their -2 ln posterior, in increasing order of that.
    scores : (N, t + j) array
        The chi-square of each likelihood, followed by the derived outputs.
    failed_points : (F, s) array
        The whitened points at which the theory failed.
    """

    def __init__(
        self,
        problem: Problem,
        gaussian: GaussianApproximation,
        stencil: Stencil | None = None,
        previous_fit: EmulatorFit | None = None,
    ) -> None:
        self.problem = problem.with_source(problem.store)
        self.gaussian = gaussian
        slow_gaussian = gaussian.marginalize_to(problem.slow_mask)
        self.whitening = WhiteningTransform.from_gaussian(slow_gaussian)
        self._trend: TaylorTrend | None = None
        if stencil is not None:
            has_small_step = (np.abs(stencil.steps) < MIN_KERNEL_STEP * slow_gaussian.std).any()
            if has_small_step or len(stencil.points) > MAX_KERNEL_STENCIL_POINTS:
                self._trend = TaylorTrend.from_stencil(problem, stencil, gaussian.mean)

        # The keys are the bytes of the slow parameters.
        self._score_cache: dict[bytes, _ScoredPoint] = (
            previous_fit._score_cache if previous_fit else {}
        )
        stored_points = problem.store.get_points()
        # A point in another period would add a copy of the posterior to the trust region.
        stored_points = stored_points[problem.priors.is_in_period(stored_points)]
        self.points, self.chi2, self.scores, self.failed_points = self._select_training_data(
            self._score_stored_points(stored_points)
        )

        parameter_axes = compute_scaled_cholesky(slow_gaussian.covariance).T / slow_gaussian.std
        previous_emulator = previous_fit.emulator if previous_fit else None
        self.emulator: TheoryEmulator = self._fit_emulator(parameter_axes, previous_emulator)
        # The feasibility boundary comes last, since it uses the emulated derived parameters.
        trust_region = TrustRegion.from_points(
            self.emulator.training_points,
            self.anchor_mask,
            self.failed_points,
            self.compute_boundary_parameters,
        )
        self.emulator = replace(self.emulator, trust_region=trust_region)

    @property
    def emulated_problem(self) -> Problem:
        """The posterior of the exact likelihoods, with the theory replaced by this emulator."""
        return self.problem.with_source(self.emulator)

    @property
    def extrapolated_problem(self) -> Problem:
        """`emulated_problem` with an expanded trust region, for searches."""
        trust_region = self.emulator.trust_region.expand_for_extrapolation()
        return self.problem.with_source(replace(self.emulator, trust_region=trust_region))

    @property
    def anchor_mask(self) -> Array:
        """Whether each training point's chi-square is low enough for an anchor point, (N,)."""
        return self.chi2 < self.chi2[0] + MAX_VALIDATED_DELTA_CHI2

    @property
    def domain(self) -> SurrogateDomain:
        """The emulator's trust region, as a function of all n parameters."""
        return SurrogateDomain(self.problem.slow_mask, self.whitening, self.emulator.trust_region)

    def compute_boundary_parameters(self, whitened: Array) -> Array:
        """Return the slow parameters, followed by the theory's derived ones: (k, s) -> (k, c)."""
        slow_points = self.whitening.center + whitened @ self.whitening.inverse_matrix
        points = self._fill_fast_parameters(slow_points)
        derived = self.problem.likelihoods.predict_slow_derived(points, self.emulator)
        return np.hstack([slow_points, derived])

    def with_anchor_points(self, points: Array) -> EmulatorFit:
        """Return a copy whose trust region includes `points`, (k, n), where it was validated."""
        trust_region = self.emulator.trust_region
        anchor_points = np.vstack([trust_region.anchor_points, self.domain.whiten_points(points)])
        trust_region = replace(trust_region, anchor_points=anchor_points)
        fit = copy(self)
        fit.emulator = replace(self.emulator, trust_region=trust_region)
        return fit

    def find_undefined_scores(self, points: Array) -> Array:
        """Mark the scores that are not finite at the nearest training point: (k, n) -> (k, t + j).

        Only training points with finite likelihoods count, so only derived outputs are marked.
        """
        has_finite_chi2 = np.isfinite(self.scores[:, : len(self.problem.terms)]).all(axis=1)
        whitened = self.domain.whiten_points(points)
        candidates = self.emulator.training_points[has_finite_chi2]
        nearest = (whitened @ candidates.T - compute_squared_norm(candidates) / 2).argmax(axis=1)
        return ~np.isfinite(self.scores[has_finite_chi2][nearest])

    def _score_stored_points(self, points: Array) -> list[_ScoredPoint]:
        """Return the scores at stored `points`, (N, n), computing those that are not cached.

        The off-axis points of a Taylor trend's stencil are omitted.
        """
        slow_mask = self.problem.slow_mask
        if self._trend is not None:
            stencil = self._trend.stencil
            off_axis_points = np.delete(stencil.points, stencil.axis_indices, 0)
            off_axis_keys = {point.tobytes() for point in off_axis_points}
            points = points[
                [point.tobytes() not in off_axis_keys for point in points[:, slow_mask]]
            ]
        keys = [point.tobytes() for point in points[:, slow_mask]]
        new_points = points[[key not in self._score_cache for key in keys]]
        for block in split_into_blocks(new_points):
            conditional_means = self._fill_fast_parameters(block[:, slow_mask])
            scored_points = self._score_points(conditional_means)
            if not slow_mask.all():
                # Far along a curved degeneracy, the fast parameters stored with a point fit better.
                as_stored = self._score_points(np.where(np.isnan(block), conditional_means, block))
                scored_points = [
                    min(pair, key=lambda scored: scored.chi2)
                    for pair in zip(scored_points, as_stored)
                ]
            for scored in scored_points:
                self._score_cache[scored.point[slow_mask].tobytes()] = scored
        return [self._score_cache[key] for key in keys]

    def _fill_fast_parameters(self, slow_points: Array) -> Array:
        """Set the fast parameters to their conditional means in bounds: (k, s) -> (k, n)."""
        slow_mask = self.problem.slow_mask
        mean = self.gaussian.mean
        covariance = self.gaussian.covariance
        regression = invert_scaled(covariance[np.ix_(slow_mask, slow_mask)]) @ covariance[slow_mask]
        conditional_means = mean + (slow_points - mean[slow_mask]) @ regression
        points = self.problem.priors.clip_points(conditional_means)
        points[:, slow_mask] = slow_points
        return points

    def _score_points(self, points: Array) -> list[_ScoredPoint]:
        """Evaluate the likelihoods on the stored outputs at `points`, (k, n).

        Prior bounds are ignored, since they may have changed since a point was stored.
        """
        problem = self.problem
        clipped_points = problem.priors.clip_points(points)
        outputs = problem.store(points)
        scores = problem.likelihoods.compute_chi2_and_derived(points, outputs)
        prior_chi2 = problem.compute_prior_chi2(clipped_points)
        independent_prior_chi2 = problem.priors.compute_chi2(clipped_points)
        chi2 = np.where(np.isfinite(prior_chi2), prior_chi2, independent_prior_chi2)
        chi2 += scores[:, : len(problem.terms)].sum(axis=1)
        chi2[np.isnan(chi2)] = np.inf
        has_missing_output = (~np.isfinite(outputs) & problem.store.ever_finite_mask).any(axis=1)
        has_failed = np.isinf(chi2) & has_missing_output
        return list(map(_ScoredPoint, points, scores, chi2.tolist(), has_failed))

    def _select_training_data(
        self, scored_points: list[_ScoredPoint]
    ) -> tuple[Array, Array, Array, Array]:
        """Return the attributes `points`, `chi2`, `scores` and `failed_points`."""
        problem = self.problem
        points = np.array([scored.point for scored in scored_points])
        scores = np.array([scored.scores for scored in scored_points])
        chi2 = np.array([scored.chi2 for scored in scored_points])
        # The slow outputs remain smooth where a fast likelihood is zero, so such points are kept.
        substitute_chi2 = chi2.min(initial=1e300) + MAX_VALIDATED_DELTA_CHI2 / 2
        chi2 = np.where(np.isfinite(chi2), chi2, substitute_chi2)
        delta_chi2 = chi2 - chi2.min()
        whitened = self.whitening(points[:, problem.slow_mask])

        has_failed = np.array([scored.has_failed for scored in scored_points])
        is_emulated_chi2 = [term.is_logp_only and term.is_emulated for term in problem.terms]
        emulated_chi2 = scores[:, np.flatnonzero(is_emulated_chi2)]
        has_failed |= detect_penalties(emulated_chi2, delta_chi2, whitened)
        stored_failures = problem.store.get_points(succeeded=False)[:, problem.slow_mask]
        failed_points = np.vstack([whitened[has_failed], self.whitening(stored_failures)])

        anchor_mask = ~has_failed & (delta_chi2 < MAX_VALIDATED_DELTA_CHI2)
        trust_region = TrustRegion.from_points(whitened, anchor_mask, whitened[:0])
        is_nearby = trust_region.compute_relative_margin(whitened) > 1 - MAX_TRAINING_RADII
        is_useful = ~has_failed & (delta_chi2 < MAX_TRAINING_DELTA_CHI2) & is_nearby
        offsets = whitened[is_useful] - whitened[is_useful][0]
        if np.linalg.matrix_rank(offsets, tol=1e-6) < whitened.shape[1]:
            # Large steps have excluded a whole axis of the stencil, which no other point spans.
            is_useful = ~has_failed
        order = np.argsort(chi2, kind="stable")
        rows = order[is_useful[order]][:MAX_EMULATOR_POINTS]
        return points[rows], chi2[rows], scores[rows], failed_points

    def _fit_emulator(
        self, parameter_axes: Array, previous: TheoryEmulator | None
    ) -> TheoryEmulator:
        """Fit the kernel, the log mask and the coefficients, with no feasibility boundary."""
        problem = self.problem
        whitened = self.whitening(self.points[:, problem.slow_mask])
        point_count, dimension = whitened.shape
        max_nuggets = compute_nugget_variance(self.chi2 - self.chi2[0], dimension)
        base = self._get_base_outputs()
        metrics = self._choose_initial_metrics(parameter_axes, previous)
        target_builder = TargetBuilder(problem, self.whitening, self.points, self.chi2, self.scores)

        log_mask = np.zeros(len(base), dtype=bool)
        allows_logs = self._trend is None and point_count > dimension + 2
        log_eligible = problem.log_eligible_mask & allows_logs
        if log_eligible.any():
            log_eligible &= (problem.store(self.points) * base > 0).all(axis=0)
            log_mask = log_eligible & (previous is not None and previous.log_mask)

        # The kernel depends on the log mask, so it is fitted again if much of that changes.
        for is_refit in (False, True):
            changes = self._compute_changes(base, log_mask)
            targets = target_builder.compute_scaled_targets(base, changes, log_mask)
            unscaled_targets = target_builder.select_unscaled_targets(base, changes, log_mask)
            kernel, noise_variances = fit_kernel(
                whitened, targets, unscaled_targets, max_nuggets, parameter_axes, metrics
            )
            solver = KrigingSolver.from_kernel(kernel, whitened, noise_variances)
            if is_refit or not log_eligible.any():
                break
            previous_mask = log_mask
            log_mask = log_eligible & is_smoother_in_log(problem.store(self.points), solver)
            if (log_mask != previous_mask).sum() < LOG_SWITCH_REFIT_FRACTION * log_eligible.sum():
                changes = self._compute_changes(base, log_mask)
                break

        coefficients = solver.solve_coefficients(impute_missing_values(changes, solver))
        taylor_origin = self.whitening.center
        if self._trend is not None:
            coefficients = np.vstack([coefficients, self._trend.derivatives])
            taylor_origin = self._trend.stencil.center
        return TheoryEmulator(
            whitening=self.whitening,
            kernel=kernel,
            training_points=whitened,
            noise_variances=noise_variances,
            taylor_origin=taylor_origin,
            base_outputs=base,
            coefficients=coefficients,
            log_mask=log_mask,
            trust_region=TrustRegion.from_points(whitened, self.anchor_mask, whitened[:0]),
        )

    def _choose_initial_metrics(
        self, parameter_axes: Array, previous: TheoryEmulator | None
    ) -> Array:
        """Return the metrics of `previous` in the current whitening, or the defaults, (2, s, s)."""
        defaults = INITIAL_METRIC_SCALE * np.array([np.eye(len(parameter_axes)), parameter_axes])
        if previous is None:
            return defaults
        change_of_basis = self.whitening.inverse_matrix @ previous.whitening.matrix
        metrics = change_of_basis @ previous.kernel.metrics
        # A metric that has shrunk to nearly zero has no gradient to recover by, so it is reset.
        return np.where((metrics**2).sum((1, 2), keepdims=True) > 1e-3, metrics, defaults)

    def _get_base_outputs(self) -> Array:
        """Return the reference for changes, (m,): the trend's value, or else the best point's.

        An output that is missing at the best point, but not everywhere, gets a base of zero.
        """
        if self._trend is not None:
            return self._trend.value
        base = self.problem.store(self.points[:1])[0]
        return np.where(np.isfinite(base) | ~self.problem.store.ever_finite_mask, base, 0.0)

    def _compute_changes(self, base: Array, log_mask: Array) -> Array:
        """Return the values that the kernel interpolates, (N, m).

        They are outputs - base, or ln(outputs / base) in `log_mask`, minus any Taylor trend.
        """
        changes = self.problem.store(self.points)
        log_ratios = np.log(changes[:, log_mask] / base[log_mask])
        changes -= base
        changes[:, log_mask] = log_ratios
        if self._trend is not None:
            stencil = self._trend.stencil
            offsets = self.points[:, self.problem.slow_mask] - stencil.center
            changes -= stencil.basis(offsets) @ self._trend.derivatives
        return changes
