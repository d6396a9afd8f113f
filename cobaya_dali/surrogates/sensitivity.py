"""The sensitivity of a set of likelihoods to an emulator's errors.

An error e in the outputs shifts a posterior by at most |W e| sigma, where W whitens by the noise
of the data. The second difference of chi-square along e is 2 |W e|^2 at any distance from the
best fit, so the estimate requires only the values of the likelihoods.
"""

from collections.abc import Callable

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.surrogates.emulator import TheoryEmulator

# This many random errors determine their rms effect to 1 / sqrt(2 * 8) = 25% or better.
ERROR_SAMPLE_COUNT = 8
# The errors are magnified, so that 0.1 sigma exceeds the discretization of a tabulated likelihood.
# If a likelihood rejects the magnified errors, the original ones are tried.
MAGNIFICATIONS = (30.0, 1.0)
# The number of points over which the median predictive variance is taken.
VARIANCE_SAMPLE_COUNT = 64


def estimate_sensitivity(
    emulator: TheoryEmulator, point: Array, compute_chi2: Callable[[Array], Array]
) -> float:
    """Return the posterior's shift, in sigma, per unit of predictive standard deviation.

    Parameters
    ----------
    point : (s,) array
        The point of the estimate. The result is NaN if the likelihoods fail there.
    compute_chi2 : function
        The chi-square of each of t likelihoods at that point, from outputs: (k, m) -> (k, t).
        The last row of its argument has the unperturbed outputs.
    """
    rng = np.random.default_rng(0)
    features = emulator.compute_features(point[None])
    unit_errors = _draw_unit_errors(emulator, rng)
    perturbations = np.vstack([unit_errors, -unit_errors, np.zeros_like(features)])
    typical_std = _estimate_typical_std(emulator, rng)
    for magnification in MAGNIFICATIONS:
        amplitude = magnification * typical_std
        perturbed_features = features + amplitude * perturbations
        with np.errstate(all="ignore"):
            chi2 = compute_chi2(emulator.compute_outputs(perturbed_features))
            forward = chi2[:ERROR_SAMPLE_COUNT]
            backward = chi2[ERROR_SAMPLE_COUNT:-1]
            squared_shifts = np.abs((forward + backward) / 2 - chi2[-1]).sum(axis=1)
        finite = np.isfinite(squared_shifts)
        if finite.any():
            return float(np.sqrt(squared_shifts[finite].mean()) / amplitude)
    return np.nan


def _draw_unit_errors(emulator: TheoryEmulator, rng: np.random.Generator) -> Array:
    """Draw feature perturbations, (k, f), whose output errors are one standard deviation.

    A training point's coefficients, divided by the square root of its precision, are its
    standardized leave-one-out errors (Rasmussen & Williams 2006, eq. 5.12). Each draw combines
    those with random signs.
    """
    precisions = compute_squared_norm(emulator.solver.contrasts.T)
    point_count = len(emulator.training_points)
    signs = rng.choice([-1.0, 1.0], (ERROR_SAMPLE_COUNT, point_count))
    errors = np.zeros((ERROR_SAMPLE_COUNT, len(emulator.coefficients)))
    errors[:, :point_count] = signs / np.sqrt(point_count * precisions + 1e-300)
    return errors


def _estimate_typical_std(emulator: TheoryEmulator, rng: np.random.Generator) -> float:
    """Return the median predictive standard deviation over the Gaussian of the whitening."""
    whitening = emulator.whitening
    normals = rng.normal(size=(VARIANCE_SAMPLE_COUNT, len(whitening.center)))
    points = whitening.center + normals @ whitening.inverse_matrix
    median_variance = np.median(emulator.predict_variance(points))
    return float(np.sqrt(median_variance + emulator.noise_variances.min()))
