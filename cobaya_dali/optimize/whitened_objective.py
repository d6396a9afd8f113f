"""Chi-square in whitened coordinates, in which SciPy's optimisers converge in few steps."""

from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import (
    Array,
    BatchFunction,
    compute_scaled_cholesky,
    compute_squared_norm,
)
from cobaya_dali.numerics.delta_chi2 import MAX_VALIDATED_DELTA_CHI2
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.problem.priors import Priors

# The finite-difference step of a gradient, in standard deviations (empirical).
GRADIENT_STEP = 1e-3


@dataclass(frozen=True)
class WhitenedCoordinates:
    """The map from a whitened offset u to the point `origin` + `cholesky_factor` @ u.

    `origin` has shape (n,), and `cholesky_factor`, (n, n), is that of a posterior covariance.
    """

    priors: Priors
    origin: Array
    cholesky_factor: Array

    def to_point(self, offset: Array) -> Array:
        """Return the point at `offset`, clipped to the prior bounds: (n,) -> (n,)."""
        return self.priors.clip_points(self.origin + self.cholesky_factor @ offset)

    def to_unclipped_points(self, offsets: Array) -> Array:
        """Return the points at `offsets`, which may be outside the bounds: (k, n) -> (k, n)."""
        return self.origin + offsets @ self.cholesky_factor.T

    def build_bound_constraints(self) -> list[dict[str, object]]:
        """Return the prior bounds as linear constraints on the offset, in SLSQP's format."""
        factor = self.cholesky_factor
        scales = np.tile(np.linalg.norm(factor, axis=1), 2)
        lower_margins = self.origin - self.priors.lower
        upper_margins = self.priors.upper - self.origin
        margins = np.concatenate([lower_margins, upper_margins]) / scales
        is_bounded = np.isfinite(margins)
        if not is_bounded.any():
            return []
        normals = (np.vstack([factor, -factor]) / scales[:, None])[is_bounded]
        return [
            {
                "type": "ineq",
                "fun": lambda offset: margins[is_bounded] + normals @ offset,
                "jac": lambda _: normals,
            }
        ]


class WhitenedObjective:
    """Delta chi-square and its gradient, as finite functions of an unbounded whitened offset.

    Beyond a prior bound the value rises as a parabola, and where the model fails it is a constant
    above the value at the start.

    Parameters
    ----------
    compute_delta_chi2 : function
        Maps points, (k, n), to delta chi-square, (k,).
    origin : (n,) array
        The point at zero offset.
    gaussian : GaussianApproximation
        Its covariance defines the whitening.

    Attributes
    ----------
    history : list
        Each offset that was evaluated, with its value. Each cost n + 1 evaluations.
    """

    def __init__(
        self,
        compute_delta_chi2: BatchFunction,
        priors: Priors,
        origin: Array,
        gaussian: GaussianApproximation,
    ) -> None:
        cholesky_factor = compute_scaled_cholesky(gaussian.covariance)
        self.coordinates = WhitenedCoordinates(priors, origin, cholesky_factor)
        self.history: list[tuple[Array, float]] = []
        self._compute_delta_chi2 = compute_delta_chi2
        self._penalty_widths = gaussian.conditional_std
        # The first row is zero, and each other row steps along one whitened axis.
        self._stencil = GRADIENT_STEP * np.eye(len(origin) + 1, len(origin), -1)
        self._latest_gradient: Array = np.zeros(len(origin))

    def __call__(self, offset: Array) -> tuple[float, Array]:
        """Return the value and its gradient, (n,), at `offset`, (n,)."""
        is_repeated = self.history and np.array_equal(offset, self.history[-1][0])
        if not is_repeated:
            values = self._evaluate_stencil(offset)
            differences = np.nan_to_num(values[1:] - values[0], posinf=0)
            self._latest_gradient = differences / GRADIENT_STEP
            self.history.append((offset.copy(), float(values[0])))
        return self.history[-1][1], self._latest_gradient

    def _evaluate_stencil(self, offset: Array) -> Array:
        """Return the value at `offset`, and at a step from it along each axis: (n + 1,)."""
        points = self.coordinates.to_unclipped_points(offset + self._stencil)
        clipped = self.coordinates.priors.clip_points(points)
        penalties = compute_squared_norm((points - clipped) / self._penalty_widths)
        values = self._compute_delta_chi2(clipped) + penalties
        if not np.isfinite(values[0]):
            initial_value = abs(self.history[0][1]) if self.history else np.inf
            values[:] = min(2 * initial_value + MAX_VALIDATED_DELTA_CHI2, 1e300)
        return values
