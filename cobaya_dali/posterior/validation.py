"""The validation of a surrogate model: samples of its posterior are evaluated by the true model.

If the surrogate's chi-square is too low by d at a sample, that sample's weight should have been
multiplied by exp(-d / 2). The effect of this on each mean and width, together with its sampling
noise, is the measured error. The theory emulator and the likelihood surrogate share this test.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import MAX_VALIDATED_DELTA_CHI2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import MomentErrors
from cobaya_dali.sampling.weighted_samples import resample_indices
from cobaya_dali.surrogates.feasibility import compute_steps_to_boundary
from cobaya_dali.surrogates.trust_region import SurrogateDomain

# A feasibility boundary is located to within this fraction of the posterior.
BOUNDARY_MASS_RESOLUTION = 0.01
# Mass on the wrong side of that boundary counts as lying this many standard deviations from the
# mean, so that half of `BOUNDARY_MASS_RESOLUTION` is near the default tolerance.
MISCLASSIFIED_MASS_SIGMAS = 5.0
# Points beside a feasibility boundary outnumber all others by this factor (empirical).
BOUNDARY_POINT_RATIO = 3
# One chi-square error of this size fails any test, so larger ones are clipped to avoid overflow.
MAX_CHI2_ERROR_CLIP = 30.0
# A derived output whose standard deviation is below this fraction of its mean is only noise.
CONSTANT_DERIVED_TOLERANCE = 1e-7


@dataclass(frozen=True)
class ValidationSet:
    """An importance sample of k points at which to validate a surrogate model.

    Attributes
    ----------
    points : (k, n) array
    row_indices : (k,) int array
        The row of the sample from which each point comes.
    weights : (k,) array
        The fraction of the posterior that each point represents.
    is_reflected : (k,) bool array
        Whether the point was reflected across a feasibility boundary, to test its far side.
    """

    points: Array
    row_indices: Array
    weights: Array
    is_reflected: Array

    @classmethod
    def from_samples(
        cls,
        samples: EvaluatedSamples,
        domain: SurrogateDomain,
        modes: Sequence[GaussianApproximation],
        predictive_std: Array | float,
        count: int,
        rng: np.random.Generator,
    ) -> ValidationSet:
        """Select `count` rows: from the bulk, the tails, each mode and any feasibility boundary.

        `predictive_std` is the surrogate model's own estimate of its error at each row. It changes
        only the selection probabilities, which the weights undo, so a wrong one causes no bias.
        """
        masses = samples.posterior.weights
        whitened = domain.whiten_points(samples.points)
        strata = _build_strata(samples, modes, predictive_std)
        boundary_steps = np.zeros_like(whitened)
        if is_near_feasibility_boundary(samples, domain):
            boundary = domain.trust_region.feasibility_boundary
            boundary_steps = compute_steps_to_boundary(boundary, whitened)
            boundary_stratum = _build_boundary_stratum(masses, compute_squared_norm(boundary_steps))
            strata += [boundary_stratum] * (BOUNDARY_POINT_RATIO * len(strata))
        probabilities = np.mean([stratum / stratum.sum() for stratum in strata], axis=0)

        # Systematic resampling in this order stratifies the points by distance.
        has_boundary = boundary_steps.any()
        order = np.argsort(compute_squared_norm(boundary_steps if has_boundary else whitened))
        row_indices = order[resample_indices(probabilities[order], count, rng)]
        weights = masses[row_indices] / (count * probabilities[row_indices])
        points = samples.points[row_indices]

        # Every second point within one standard deviation of the boundary is reflected across it.
        is_near = has_boundary & (compute_squared_norm(boundary_steps[row_indices]) < 1)
        is_reflected = is_near & (np.arange(count) % 2 == rng.integers(2))
        offsets = 2 * boundary_steps[row_indices[is_reflected]] @ domain.whitening.inverse_matrix
        points[np.ix_(is_reflected, domain.parameter_mask)] += offsets
        return cls(points, row_indices, weights * (1 + is_near), is_reflected)

    def is_misclassified(self, samples: EvaluatedSamples, true_chi2: Array) -> Array:
        """Return whether `true_chi2`, (k,), contradicts the feasibility boundary at each point."""
        # A finite penalty makes a point infeasible, just as a failure does.
        is_feasible = true_chi2 < samples.chi2.max() + MAX_VALIDATED_DELTA_CHI2
        return is_feasible == self.is_reflected


def is_near_feasibility_boundary(samples: EvaluatedSamples, domain: SurrogateDomain) -> bool:
    """Return whether significant mass lies within a standard deviation of that boundary."""
    boundary = domain.trust_region.feasibility_boundary
    if not boundary.size:
        return False
    steps = compute_steps_to_boundary(boundary, domain.whiten_points(samples.points))
    nearby_mass = samples.posterior.weights[compute_squared_norm(steps) < 1].sum()
    return bool(nearby_mass > BOUNDARY_MASS_RESOLUTION / 2)


def _build_strata(
    samples: EvaluatedSamples,
    modes: Sequence[GaussianApproximation],
    predictive_std: Array | float,
) -> list[Array]:
    """Return unnormalised selection probabilities, each (k,), for the bulk, tails and modes."""
    masses = samples.posterior.weights
    leverages = samples.posterior.leverage
    tempered_masses = samples.rows.weights * np.sqrt(1 + leverages)
    strata = [masses, masses * predictive_std * (1 + leverages), tempered_masses * predictive_std]
    if len(modes) > 1:
        distances = [mode.compute_squared_distances(samples.points) for mode in modes]
        nearest_modes = np.argmin(distances, axis=0)
        mode_masses = np.bincount(nearest_modes, masses)
        strata.append(masses / np.sqrt(mode_masses[nearest_modes] + 1e-300))
    return strata


def _build_boundary_stratum(masses: Array, boundary_distances: Array) -> Array:
    """Return probabilities, (k,), that are uniform in ln(mass between a row and the boundary)."""
    order = np.argsort(boundary_distances)
    cumulative_masses = np.empty(len(masses))
    cumulative_masses[order] = np.cumsum(masses[order])
    return masses / (cumulative_masses + BOUNDARY_MASS_RESOLUTION)


def measure_errors(
    samples: EvaluatedSamples,
    validation_set: ValidationSet,
    predicted: tuple[Array, Array],
    true: tuple[Array, Array],
    term_count: int,
) -> MomentErrors:
    """Return the errors of the moments of `samples` that the validation points imply.

    With a the weight of a point, d its chi-square error and z a parameter's offset in standard
    deviations, let e = a (exp(-d / 2) - 1). The mean changes by sum e z, and the width by
    sum e (z^2 - 1) / 2.

    Parameters
    ----------
    predicted, true : (k,) and (k, t + j) arrays
        -2 ln posterior and the scores at the validation points, by the surrogate and true model.
    term_count : int
        The number t of scores that are chi-squares. The other j are derived outputs.
    """
    predicted_chi2, predicted_scores = predicted
    true_chi2, true_scores = true
    is_reflected = validation_set.is_reflected
    is_misclassified = validation_set.is_misclassified(samples, true_chi2)
    is_feasible = is_misclassified == is_reflected
    is_compared = is_feasible & np.isfinite(predicted_chi2) & ~is_reflected
    compared_count = is_compared.sum()
    if compared_count < 2:
        evidence_error = MAX_VALIDATED_DELTA_CHI2 / 2 if np.isfinite(true_chi2).all() else 1.0
        return MomentErrors(1.0, 1.0, evidence_error)

    weights = validation_set.weights / validation_set.weights[~is_reflected].sum()
    chi2_errors = np.where(is_compared, true_chi2 - np.where(is_compared, predicted_chi2, 0), 0.0)
    weight_ratios, chi2_offset = _compute_weight_ratios(chi2_errors, weights, is_compared)
    # A failure inside the boundary removes its point's mass, and a success outside adds as much.
    mass_changes = weights * np.select(
        [is_compared, is_misclassified], [weight_ratios - 1, 2.0 * is_feasible - 1]
    )

    # A derived output also moves by the error of its own prediction.
    z_scores, scales = _standardize_rows(samples, validation_set.row_indices, term_count)
    derived_errors = true_scores[:, term_count:] - predicted_scores[:, term_count:]
    value_errors = np.hstack([0 * validation_set.points, derived_errors])
    value_errors = np.where(is_compared[:, None] & np.isfinite(value_errors), value_errors, 0)
    shifts = weights[:, None] * value_errors / scales

    mean_changes = mass_changes[:, None] * z_scores + shifts
    width_changes = mass_changes[:, None] * (z_scores * z_scores - 1) / 2 * np.isfinite(scales)
    width_changes = width_changes + shifts * z_scores
    # One degree of freedom was used to fit `chi2_offset`.
    correction = compared_count / (compared_count - 1)
    mean_error = correction * _sum_with_standard_error(mean_changes).max()
    mean_error = max(mean_error, MISCLASSIFIED_MASS_SIGMAS * weights[is_misclassified].sum())
    width_error = correction * _sum_with_standard_error(width_changes).max()
    evidence_error = float(np.hypot(chi2_offset / 2, _sum_with_standard_error(mass_changes)))
    return MomentErrors(float(min(mean_error, 1)), float(min(width_error, 1)), evidence_error)


def _compute_weight_ratios(
    chi2_errors: Array, weights: Array, is_compared: Array
) -> tuple[Array, float]:
    """Return exp(-(d - c) / 2), (k,), and the offset c that makes its weighted mean one."""
    median_error = np.median(chi2_errors[is_compared])
    clipped_errors = (chi2_errors - median_error).clip(-MAX_CHI2_ERROR_CLIP, MAX_CHI2_ERROR_CLIP)
    ratios = np.exp(-clipped_errors / 2)
    mean_ratio = np.average(ratios[is_compared], weights=weights[is_compared])
    return ratios / mean_ratio, median_error - 2 * np.log(mean_ratio)


def _standardize_rows(
    samples: EvaluatedSamples, row_indices: Array, term_count: int
) -> tuple[Array, Array]:
    """Return the z-scores, (k, n + j), of the parameters and derived outputs, and their scales.

    The scale of a constant or undefined output is infinite, which removes it from the test.
    """
    values = np.hstack([samples.points, samples.scores[:, term_count:]])
    is_defined = np.isfinite(values).all(axis=0)
    posterior = samples.posterior.with_points(np.where(is_defined, values, 0.0))
    is_varying = posterior.std > CONSTANT_DERIVED_TOLERANCE * np.abs(posterior.mean)
    is_varying[: samples.points.shape[1]] = True
    scales = np.where(is_varying & (posterior.std > 0), posterior.std, np.inf)
    return (posterior.points[row_indices] - posterior.mean) / scales, scales


def _sum_with_standard_error(contributions: Array) -> Array:
    """Return the sum along the first axis, added in quadrature to its standard error."""
    return np.sqrt(contributions.sum(axis=0) ** 2 + (contributions**2).sum(axis=0))
