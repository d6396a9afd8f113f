"""The targets to which the emulator's kernel is tuned, and the transformations of its outputs.

The kernel should be accurate where the likelihoods are sensitive. It is therefore tuned to their
whitened linear response to the outputs, rather than to the outputs themselves.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import qr

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import compute_relevant_delta_chi2
from cobaya_dali.problem.problem import Problem
from cobaya_dali.surrogates.emulator_kernel import KrigingSolver
from cobaya_dali.surrogates.trust_region import WhiteningTransform

# Cost limit on the products that represent all others when the likelihoods' response is unknown.
MAX_UNSCALED_TARGETS = 200
# Points passed to the likelihoods at a time, which limits the copies of the outputs in memory.
POINT_BLOCK_SIZE = 32
# Empirical: a likelihood responds linearly to this fraction of a one-sigma change in the outputs.
LINEAR_RESPONSE_FRACTION = 1e-3
# Empirical: an output that varies by less than this fraction is constant, up to numerical noise.
CONSTANT_OUTPUT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class TargetBuilder:
    """The kernel's targets at one set of N training points.

    Both methods take the `base` outputs, (m,), and the `changes` from them, (N, m), which are
    logarithmic where `log_mask`, (m,), is true.

    Attributes
    ----------
    points, chi2, scores : (N, n), (N,) and (N, t + j) arrays
        As in `EmulatorFit`, with the best point first.
    """

    problem: Problem
    whitening: WhiteningTransform
    points: Array
    chi2: Array
    scores: Array

    def compute_scaled_targets(self, base: Array, changes: Array, log_mask: Array) -> Array:
        """Return the likelihoods' whitened linear response, rotated to at most N columns."""
        problem = self.problem
        best_point = self.points[:1]
        output_scales = np.where(log_mask, base, 1)
        distances = np.sqrt(compute_squared_norm(self.whitening(self.points[:, problem.slow_mask])))
        fractions = LINEAR_RESPONSE_FRACTION / (1 + distances[:, None])
        # A fast likelihood without residuals is excluded, since its chi-square is far more
        # nonlinear than the products that it reads.
        terms = [term for term in problem.terms if term.is_emulated or not term.is_logp_only]
        base_observables = problem.likelihoods.compute_observables(best_point, base[None], terms)
        blocks = []
        for rows in split_into_blocks(np.arange(len(changes))):
            outputs = base + fractions[rows] * output_scales * changes[rows]
            points = best_point.repeat(len(rows), axis=0)
            response = problem.likelihoods.compute_observables(points, outputs, terms)
            response = response - base_observables
            response = np.nan_to_num(response, posinf=0, neginf=0) / fractions[rows]
            derived = response[:, problem.terms[-1].columns.stop :] * self._derived_weights
            blocks.append(np.hstack([problem.whiten_differences(response), derived]))
        targets = np.vstack(blocks)
        # This frees one copy of the targets before the factorization.
        blocks.clear()
        return qr(targets.T, overwrite_a=True, mode="raw")[1].T if targets.size else targets

    @cached_property
    def _derived_weights(self) -> Array:
        """The weights, (j,), that express each derived output in its posterior standard deviation.

        Derived outputs are thereby fitted accurately even if no likelihood reads them.
        """
        slow_mask = self.problem.slow_mask
        is_relevant = self.chi2 < self.chi2[0] + compute_relevant_delta_chi2(int(slow_mask.sum()))
        derived = self.scores[is_relevant, len(self.problem.terms) :]
        derived = np.where(np.isfinite(derived).all(axis=0), derived, 0.0)
        whitened = self.whitening(self.points[is_relevant][:, slow_mask])
        parameter_scatter = np.mean((whitened - whitened[0]) ** 2) * len(whitened)
        std = np.sqrt(compute_squared_norm((derived - derived[0]).T) / parameter_scatter)
        is_varying = std > CONSTANT_OUTPUT_TOLERANCE * np.abs(derived).max(axis=0)
        return is_varying / np.where(is_varying, std, 1) / np.sqrt(max(is_varying.sum(), 1))

    def select_unscaled_targets(self, base: Array, changes: Array, log_mask: Array) -> Array:
        """Return a subset of the products, (N, l), if a fast likelihood provides no residuals."""
        problem = self.problem
        if not any(term.is_logp_only and not term.is_emulated for term in problem.terms):
            return changes[:, :0]
        spreads = np.median(np.abs(problem.store(self.points) - base), axis=0)
        is_usable = problem.product_mask & np.isfinite(changes).all(axis=0)
        columns = subsample_columns(is_usable & (spreads > 1e-12 * np.abs(base)))
        factors = np.where(log_mask, np.abs(base), 1)[columns] / spreads[columns]
        return changes[:, columns] * factors / np.sqrt(max(len(columns), 1))


def subsample_columns(column_mask: Array) -> Array:
    """Return at most MAX_UNSCALED_TARGETS indices from `column_mask`, drawn with a fixed seed."""
    columns = np.flatnonzero(column_mask)
    rng = np.random.default_rng(0)
    return rng.choice(columns, min(len(columns), MAX_UNSCALED_TARGETS), replace=False)


def split_into_blocks(rows: Array) -> list[Array]:
    """Split `rows` along the first axis into blocks of at most POINT_BLOCK_SIZE."""
    starts = range(0, len(rows), POINT_BLOCK_SIZE)
    return [rows[start : start + POINT_BLOCK_SIZE] for start in starts]


def impute_missing_values(changes: Array, solver: KrigingSolver) -> Array:
    """Replace the non-finite entries of `changes`, (N, m), in place by their kriging predictions.

    A column with no finite entry is left unchanged.
    """
    missing = ~np.isfinite(changes)
    incomplete = np.flatnonzero(missing.any(axis=0) & ~missing.all(axis=0))
    for missing_rows in np.unique(missing[:, incomplete], axis=1).T:
        columns = incomplete[(missing[:, incomplete] == missing_rows[:, None]).all(axis=0)]
        known_part = solver.contrasts[:, ~missing_rows] @ changes[np.ix_(~missing_rows, columns)]
        predictions = np.linalg.lstsq(solver.contrasts[:, missing_rows], -known_part, rcond=None)[0]
        changes[np.ix_(missing_rows, columns)] = predictions
    return changes


def is_smoother_in_log(outputs: Array, solver: KrigingSolver) -> Array:
    """Return whether the kernel fits each output better in its logarithm: (N, m) -> (m,)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.log(outputs / outputs[0])
        linear_chi2 = compute_squared_norm((solver.contrasts @ (outputs - outputs[0])).T)
        log_chi2 = compute_squared_norm((solver.contrasts @ log_ratios).T)
        # The squared geometric mean is the Jacobian that puts both in the same units.
        return log_chi2 * outputs[0] ** 2 * np.exp(2 * log_ratios.mean(axis=0)) < linear_chi2
