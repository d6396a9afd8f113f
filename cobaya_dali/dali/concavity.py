"""The concave regions of the DALI posterior in all its dimensions, found at its samples."""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.dali.posterior import DaliPosterior
from cobaya_dali.numerics.arrays import compute_squared_norm
from cobaya_dali.sampling.weighted_samples import WeightedSamples

# The number of samples at which the curvature is tested.
CONCAVITY_SAMPLE_COUNT = 1000
# Derivatives are computed for this many coordinates at a time, which limits the memory used.
COORDINATES_PER_BATCH = 2048


@dataclass(frozen=True)
class Concavity:
    """Where the contours of the doublet are concave.

    Attributes
    ----------
    mass_fraction : float
        The fraction of the posterior that lies on concave contours.
    min_delta_chi2 : float or None
        The lowest delta chi-square among the samples there.
    direction : mapping
        The principal direction of negative curvature, with each parameter in units of its width.
    """

    mass_fraction: float
    min_delta_chi2: float | None
    direction: dict[str, float]


def measure_concavity(posterior: DaliPosterior, samples: WeightedSamples) -> Concavity:
    """Test each sample for a negative eigenvalue of the Hessian in its contour's tangent plane."""
    if not posterior.has_higher_orders:
        return Concavity(0.0, None, {})
    samples = samples.thin_rows(CONCAVITY_SAMPLE_COUNT)
    factor = posterior.cholesky_factor
    batches = np.array_split(samples.points, 1 + samples.points.size // COORDINATES_PER_BATCH)
    derivatives = [posterior.compute_derivatives(batch) for batch in batches]
    half_chi2, gradients, hessians = map(np.concatenate, zip(*derivatives))
    hessians = factor.T @ hessians @ factor
    if len(factor) > 1:
        normals = gradients @ factor
        normals /= np.sqrt(compute_squared_norm(normals))[:, None]
        normal_projectors = normals[:, :, None] * normals[:, None]
        tangent_projectors = np.eye(len(factor)) - normal_projectors
        # The normal direction gets an eigenvalue of one, so it never counts as concave.
        hessians = tangent_projectors @ hessians @ tangent_projectors + normal_projectors
    is_concave = np.linalg.eigvalsh(hessians)[:, 0] < 0
    if not is_concave.any():
        return Concavity(0.0, None, {})

    concave_axes = np.linalg.eigh(hessians[is_concave]).eigenvectors[:, :, 0]
    principal_axis = np.linalg.eigh(concave_axes.T @ concave_axes).eigenvectors[:, -1]
    direction = factor @ principal_axis / posterior.scales
    direction /= direction[np.abs(direction).argmax()]
    min_delta_chi2 = 2 * float(half_chi2[is_concave].min() - min(half_chi2.min(), 0))
    return Concavity(
        mass_fraction=float(samples.weights[is_concave].sum() / samples.weights.sum()),
        min_delta_chi2=max(min_delta_chi2, 0.0),
        direction=dict(zip(posterior.names, direction.tolist())),
    )
