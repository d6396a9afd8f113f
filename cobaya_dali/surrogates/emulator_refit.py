"""A refit of the emulator to the theory's products alone, for export to a file."""

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_scaled_cholesky, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import compute_nugget_variance
from cobaya_dali.sampling.weighted_samples import WeightedSamples
from cobaya_dali.surrogates.emulator import TheoryEmulator, ValidatedEmulator
from cobaya_dali.surrogates.emulator_fit import INITIAL_METRIC_SCALE, MAX_EMULATOR_POINTS
from cobaya_dali.surrogates.emulator_kernel import KrigingSolver, fit_kernel
from cobaya_dali.surrogates.emulator_targets import (
    CONSTANT_OUTPUT_TOLERANCE,
    subsample_columns,
)
from cobaya_dali.surrogates.trust_region import TrustRegion, WhiteningTransform

# An anchor point has a relative margin of 1, up to this rounding error.
MIN_ANCHOR_MARGIN = 1 - 1e-4
# The fit uses points down to this relative margin, which is two radii outside the trust region.
MIN_TRAINING_MARGIN = -2


def refit_emulator(
    emulator: TheoryEmulator,
    points: Array,
    outputs: Array,
    failed_points: Array,
    parameter_mask: Array,
    samples: WeightedSamples,
) -> ValidatedEmulator:
    """Fit the outputs of `emulator` again, with a new kernel and in a subset of its parameters.

    Parameters
    ----------
    points, outputs : (N, s) and (N, m) arrays
        Exact evaluations of the theory.
    failed_points : (F, s) array
        The points at which the theory failed.
    parameter_mask : (s,) bool array
        The parameters on which the outputs depend.
    samples : WeightedSamples
        Posterior samples of those parameters.
    """
    margins = emulator.compute_relative_margin(points)
    order = np.argsort(-margins, kind="stable")
    # Points that differ only in the other parameters are now duplicates.
    unique_indices = np.unique(points[order][:, parameter_mask], axis=0, return_index=True)[1]
    rows = order[np.sort(unique_indices)]
    rows = rows[margins[rows] > MIN_TRAINING_MARGIN][:MAX_EMULATOR_POINTS]
    outputs = np.where(np.isfinite(outputs[rows]), outputs[rows], emulator(points[rows]))

    base = outputs[0]
    log_mask = emulator.log_mask & (outputs * base > 0).all(axis=0)
    changes = outputs - base
    changes[:, log_mask] = np.log(outputs[:, log_mask] / base[log_mask])

    gaussian = samples.gaussian
    whitening = WhiteningTransform.from_gaussian(gaussian)
    whitened = whitening(points[rows][:, parameter_mask])
    dimension = whitened.shape[1]
    parameter_axes = compute_scaled_cholesky(gaussian.covariance).T / gaussian.std
    kernel, noise_variances = fit_kernel(
        whitened,
        targets=changes[:, :0],
        unscaled_targets=_select_targets(changes, np.where(log_mask, 1.0, np.abs(base))),
        max_nuggets=compute_nugget_variance(compute_squared_norm(whitened), dimension),
        parameter_axes=parameter_axes,
        initial_metrics=INITIAL_METRIC_SCALE * np.array([np.eye(dimension), parameter_axes]),
    )
    solver = KrigingSolver.from_kernel(kernel, whitened, noise_variances)
    trust_region = TrustRegion.from_points(
        whitened, margins[rows] > MIN_ANCHOR_MARGIN, whitening(failed_points[:, parameter_mask])
    )
    refitted = TheoryEmulator(
        whitening=whitening,
        kernel=kernel,
        training_points=whitened,
        noise_variances=noise_variances,
        taylor_origin=whitening.center,
        base_outputs=base,
        coefficients=solver.solve_coefficients(changes),
        log_mask=log_mask,
        trust_region=trust_region,
    )
    # The errors are in sigma of the outputs, and a typical sample is sqrt(s) sigma from the mode,
    # where chi-square has the slope 2 sqrt(s).
    return ValidatedEmulator.from_samples(refitted, 2 * np.sqrt(dimension), samples.points)


def _select_targets(changes: Array, magnitudes: Array) -> Array:
    """Return a subset of the varying columns of `changes`, (N, m), each divided by its spread.

    `magnitudes`, (m,), are the sizes of the outputs, in the units of `changes`.
    """
    spreads = np.median(np.abs(changes), axis=0)
    is_varying = spreads > CONSTANT_OUTPUT_TOLERANCE * magnitudes
    columns = subsample_columns(np.isfinite(changes).all(axis=0) & is_varying)
    return changes[:, columns] / spreads[columns] / np.sqrt(max(len(columns), 1))
