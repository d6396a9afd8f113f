"""The modes that a search already knows, against which it tests each candidate."""

from dataclasses import dataclass, replace

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.delta_chi2 import compute_significant_delta_chi2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.posterior.evaluated_samples import EvaluatedSamples
from cobaya_dali.problem.priors import Priors

# Two modes are distinct if they are more than this many standard deviations apart (empirical).
MIN_MODE_SEPARATION_SIGMAS = 2.5
# No further mode is accepted once this many are known, which limits the sampler's proposal.
MAX_MODE_COUNT = 24
# The finite-difference step of a Laplace approximation, in conditional standard deviations,
CURVATURE_STEP_SIGMAS = 0.1
# and its upper limit, as a fraction of the prior's range.
MAX_CURVATURE_STEP_FRACTION = 1 / 8


@dataclass(frozen=True)
class KnownModes:
    """The modes from which the `pilot` was drawn, main one first, and those found since."""

    initial_modes: tuple[GaussianApproximation, ...]
    pilot: EvaluatedSamples
    new_modes: tuple[GaussianApproximation, ...] = ()

    @property
    def modes(self) -> tuple[GaussianApproximation, ...]:
        """The initial modes, followed by the new ones."""
        return self.initial_modes + self.new_modes

    @property
    def main_mode(self) -> GaussianApproximation:
        """The mode whose covariance sets the scale of every search."""
        return self.initial_modes[0]

    @property
    def min_chi2(self) -> float:
        """The lowest chi-square in the pilot sample."""
        return float(self.pilot.chi2.min())

    def with_new_mode(self, mode: GaussianApproximation) -> KnownModes:
        """Return a copy with `mode` appended to `new_modes`."""
        return replace(self, new_modes=(*self.new_modes, mode))

    def translate_main_mode(self, point: Array) -> GaussianApproximation:
        """Return the Gaussian at `point`, (n,), that has the main mode's covariance."""
        return GaussianApproximation(point, self.main_mode.covariance)

    def compute_squared_distances(self, points: Array) -> Array:
        """Return the squared Mahalanobis distance to the nearest mode: (k, n) -> (k,)."""
        return np.min([mode.compute_squared_distances(points) for mode in self.modes], axis=0)

    def compute_distance(self, point: Array) -> float:
        """Return the distance from `point`, (n,), to the nearest mode, in standard deviations."""
        return self.compute_squared_distances(point[None])[0] ** 0.5

    def compute_curvature_steps(self, priors: Priors) -> Array:
        """Return the finite-difference steps, (n,), for a Laplace approximation."""
        steps = CURVATURE_STEP_SIGMAS * self.main_mode.conditional_std
        return np.minimum(steps, MAX_CURVATURE_STEP_FRACTION * (priors.upper - priors.lower))

    def is_sampled(self, points: Array) -> Array:
        """Return whether the pilot has a row near each point: (k, n) -> (k,)."""
        max_squared_distance = len(self.main_mode.mean) + 1
        squared_distances = [
            self.translate_main_mode(point).compute_squared_distances(self.pilot.points).min()
            for point in points
        ]
        return np.array(squared_distances) < max_squared_distance

    def is_new_mode(self, point: Array, chi2: float) -> bool:
        """Return whether `point`, (n,), is distinct, with `chi2` low enough to change a width."""
        squared_distances = self.main_mode.compute_squared_distances(point[None])
        max_delta_chi2 = len(point) + compute_significant_delta_chi2(squared_distances)[0]
        return bool(
            len(self.modes) < MAX_MODE_COUNT
            and chi2 - self.min_chi2 < max_delta_chi2
            and self.compute_distance(point) > MIN_MODE_SEPARATION_SIGMAS
        )
