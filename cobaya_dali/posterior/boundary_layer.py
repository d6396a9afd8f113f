"""The posterior's mass in the boundary layer, which is the outer part of a trust region.

A surrogate model's posterior is zero outside its trust region. Mass in the boundary layer shows
that the region may truncate the true posterior.
"""

import numpy as np

from cobaya_dali.numerics.arrays import Array, compute_squared_norm
from cobaya_dali.numerics.delta_chi2 import compute_significant_delta_chi2
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.posterior.moment_errors import MomentErrors
from cobaya_dali.sampling.weighted_samples import TAIL_SIGMAS
from cobaya_dali.surrogates.trust_region import SurrogateDomain

# The thickness of the layer, as a fraction of the trust radius (empirical).
BOUNDARY_LAYER_THICKNESS = 0.15
# The fraction of the posterior that may lie in the layer: that of a Gaussian beyond 3 sigma.
MAX_BOUNDARY_LAYER_MASS = 0.003
# A degeneracy that enters the layer below this delta chi-square (4 sigma) may lead to more mass.
MIN_BOUNDARY_LAYER_DELTA_CHI2 = 16.0


def is_in_boundary_layer(domain: SurrogateDomain, points: Array) -> Array:
    """Return whether each point is in the layer or outside the trust region: (k, n) -> (k,)."""
    return domain.compute_relative_margin(points) < BOUNDARY_LAYER_THICKNESS


def estimate_truncation_errors(
    samples: EvaluatedSamples, domain: SurrogateDomain, uncertain_fraction: float = 1.0
) -> MomentErrors:
    """Return the errors due to mass outside the trust region, assumed equal to that in the layer.

    `uncertain_fraction` is the fraction of that mass which may be wrong.
    """
    posterior = samples.posterior
    is_in_layer = is_in_boundary_layer(domain, samples.points)
    masses = uncertain_fraction * posterior.weights[is_in_layer]
    leverages = posterior.leverage[is_in_layer]
    mean_error = float(masses @ np.sqrt(leverages))
    width_error = float(masses @ leverages / 2)
    return MomentErrors(mean_error, width_error, float(masses.sum()))


def select_layer_points(
    samples: EvaluatedSamples, domain: SurrogateDomain, max_count: int
) -> Array:
    """Return up to `max_count` samples, (k, n), that as anchor points would empty the layer.

    The result is empty unless the layer holds significant mass or a sample of low chi-square.
    """
    leverages = samples.posterior.leverage
    influences = samples.posterior.weights * (leverages / TAIL_SIGMAS**2).clip(1)
    # A sample further out than a Gaussian's of equal chi-square is tested against a higher limit.
    is_in_heavy_tail = leverages > samples.delta_chi2
    limits = np.where(is_in_heavy_tail, compute_significant_delta_chi2(leverages), 0)
    excess_chi2 = samples.delta_chi2 - limits.clip(MIN_BOUNDARY_LAYER_DELTA_CHI2)
    candidates = np.flatnonzero(is_in_boundary_layer(domain, samples.points))
    candidates = candidates[np.argsort(excess_chi2[candidates])]

    whitened = domain.whiten_points(samples.points)
    covered_radius = (1 - BOUNDARY_LAYER_THICKNESS) * domain.trust_region.radius
    selected: list[int] = []
    while len(candidates) and len(selected) < max_count:
        best = candidates[0]
        max_mass = MAX_BOUNDARY_LAYER_MASS / 2 if selected else MAX_BOUNDARY_LAYER_MASS
        if influences[candidates].sum() < max_mass and excess_chi2[best] > 0:
            break
        selected.append(best)
        squared_distances = compute_squared_norm(whitened[candidates] - whitened[best])
        candidates = candidates[squared_distances > covered_radius**2]
    return samples.points[selected]
