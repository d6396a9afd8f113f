"""The curvature test of Ryan et al. (2022), on two-dimensional slices of the DALI posterior.

A slice's concavity onset is the lowest delta chi-square at which a contour has curvature K < 0.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from cobaya_dali.dali.posterior import MIN_CURVATURE_FRACTION, DaliPosterior
from cobaya_dali.numerics.arrays import (
    Array,
    compute_scaled_cholesky,
    invert_scaled,
    scale_to_unit_diagonal,
)
from cobaya_dali.numerics.monomials import get_monomial_basis
from cobaya_dali.problem.settings import MAX_PARAMETERS_BY_ORDER

# The 68.3% quantile of chi-square with two degrees of freedom.
ONE_SIGMA_DELTA_CHI2 = 2.30
# Its 95.4% quantile.
TWO_SIGMA_DELTA_CHI2 = 6.18
# An onset above this delta chi-square is not reported, since no contour is drawn there.
MAX_ONSET_DELTA_CHI2 = 1e3
# Empirical: two parameters are degenerate if their correlation is within this of +-1.
DEGENERACY_TOLERANCE = 1e-10
# Empirical: the angles of the coarse polar grid, in radians.
GRID_ANGLES = np.linspace(0, 2 * np.pi, 192, endpoint=False)
# Empirical: the logarithms of its radii, which are in Fisher's standard deviations.
GRID_LOG_RADII = np.linspace(np.log(1e-3), np.log(3e2), 160)
# Empirical: the nodes of each refined grid along both axes, in units of its half-width.
REFINEMENT_NODES = np.linspace(-1, 1, 17)


@dataclass(frozen=True)
class PosteriorSlice:
    """Delta chi-square in the plane of two parameters, with the rest at the expansion point.

    Attributes
    ----------
    indices : pair of int
        The two parameters.
    cholesky_factor : (2, 2) array
        Their offsets are `cholesky_factor @ (x, y)`, so Fisher's contours are circles in x and y.
    coefficients : (5, 5) array
        The coefficient of x^i y^j in delta chi-square, which is zero at Fisher's minimum in this
        plane.
    """

    indices: tuple[int, int]
    cholesky_factor: Array
    coefficients: Array

    @classmethod
    def from_posterior(
        cls, posterior: DaliPosterior, hessian_indices: Array, indices: tuple[int, int]
    ) -> PosteriorSlice:
        """Slice the doublet in the parameters `indices`.

        `hessian_indices`, (n, n), holds the index of each second derivative in the tensors' basis.
        """
        pair = list(indices)
        precision = posterior.precision[np.ix_(pair, pair)]
        cholesky_factor = compute_scaled_cholesky(invert_scaled(precision))
        # The tensors of chi-square's terms of degree 1, 2, 3 and 4.
        blocks = [2 * posterior.gradient[pair], posterior.precision[np.ix_(pair, pair)]]
        if posterior.has_higher_orders:
            gram = posterior.tensors.gram
            term_indices = hessian_indices[np.ix_(pair, pair)]
            blocks.append(gram[term_indices[..., None], pair])
            blocks.append(gram[term_indices[..., None, None], term_indices] / 4)
        coefficients = np.zeros((5, 5))
        for degree, block in enumerate(blocks, start=1):
            for _ in range(degree):
                block = np.moveaxis(block, 0, -1) @ cholesky_factor
            y_powers = np.indices(block.shape).sum(axis=0)
            np.add.at(coefficients, (degree - y_powers, y_powers), block)
        coefficients[0, 0] = (coefficients[1, 0] ** 2 + coefficients[0, 1] ** 2) / 4
        return cls(indices, cholesky_factor, coefficients)

    def evaluate_on_rays(self, angles: Array, radii: Array) -> tuple[Array, Array]:
        """Return delta chi-square and the numerator of K on a polar grid in x and y.

        Each has shape (len(angles), len(radii)). With f for delta chi-square, the numerator is
        f_xx f_y^2 + f_yy f_x^2 - 2 f_xy f_x f_y (Ryan et al. 2022, Eq. 11). Its sign is invariant
        under linear maps, so x and y can replace the parameters.
        """
        powers = np.arange(5)
        cosine_powers = np.cos(angles)[:, None] ** powers
        sine_powers = np.sin(angles)[:, None] ** powers
        angular_terms = cosine_powers[:, :, None] * sine_powers[:, None]
        radial_terms = radii ** np.add.outer(powers, powers).reshape(-1, 1)

        def evaluate_polynomial(coefficients: Array) -> Array:
            return (angular_terms * coefficients).reshape(len(angles), -1) @ radial_terms

        derivative_matrix = np.diag(powers[1:], k=1)
        x_coefficients = derivative_matrix @ self.coefficients
        y_coefficients = self.coefficients @ derivative_matrix.T
        f_x = evaluate_polynomial(x_coefficients)
        f_y = evaluate_polynomial(y_coefficients)
        f_xx = evaluate_polynomial(derivative_matrix @ x_coefficients)
        f_yy = evaluate_polynomial(y_coefficients @ derivative_matrix.T)
        f_xy = evaluate_polynomial(x_coefficients @ derivative_matrix.T)
        numerator = f_xx * f_y * f_y + f_yy * f_x * f_x - 2 * f_xy * f_x * f_y
        return evaluate_polynomial(self.coefficients), numerator

    def find_concavity_onset(self) -> float | None:
        """Return the lowest delta chi-square with K < 0, or None if above `MAX_ONSET_DELTA_CHI2`.

        The four lowest local minima in angle on a coarse grid are each refined.
        """
        delta_chi2 = self._evaluate_where_concave(GRID_ANGLES, GRID_LOG_RADII)
        onsets = delta_chi2.min(axis=1)
        is_candidate = (onsets <= np.roll(onsets, 1)) & (onsets <= np.roll(onsets, -1))
        is_candidate &= onsets < min(1.5 * onsets.min() + 0.1, 2 * MAX_ONSET_DELTA_CHI2)
        angle_indices = sorted(np.flatnonzero(is_candidate), key=lambda index: onsets[index])[:4]
        refined_onsets = [
            self._refine_onset(GRID_ANGLES[index], GRID_LOG_RADII[delta_chi2[index].argmin()])
            for index in angle_indices
        ]
        return _select_lowest_onset(refined_onsets)

    def _evaluate_where_concave(self, angles: Array, log_radii: Array) -> Array:
        """Return delta chi-square on a polar grid where K < 0, and infinity elsewhere."""
        delta_chi2, curvature = self.evaluate_on_rays(angles, np.exp(log_radii))
        return np.where(curvature < 0, delta_chi2, np.inf)

    def _refine_onset(self, angle: float, log_radius: float) -> float:
        """Return the onset near one node of the coarse grid, by successively finer grids."""
        angle_spacing = GRID_ANGLES[1]
        log_radius_spacing = GRID_LOG_RADII[1] - GRID_LOG_RADII[0]
        half_width = 4.0  # In spacings of the coarse grid.
        for _ in range(6):
            angles = angle + half_width * angle_spacing * REFINEMENT_NODES
            log_radii = log_radius + half_width * log_radius_spacing * REFINEMENT_NODES
            delta_chi2 = self._evaluate_where_concave(angles, log_radii)
            angle_index, radius_index = np.unravel_index(delta_chi2.argmin(), delta_chi2.shape)
            angle = angles[angle_index]
            log_radius = log_radii[radius_index]
            half_width /= 2.5
        return float(delta_chi2[angle_index, radius_index])


def build_slices(posterior: DaliPosterior) -> list[PosteriorSlice]:
    """Return the doublet's slice in each pair of parameters in which Fisher has an ellipse.

    Returns an empty list if there are too many parameters for the doublet.
    """
    parameter_count = len(posterior.names)
    if parameter_count > MAX_PARAMETERS_BY_ORDER[2]:
        return []
    hessian_indices = get_monomial_basis(parameter_count, 2).get_index_tensor(2)
    scaled_precision = scale_to_unit_diagonal(posterior.precision)[0]
    min_precisions = MIN_CURVATURE_FRACTION * posterior.priors.bounds_precision
    is_constrained = np.diag(posterior.precision) > min_precisions
    return [
        PosteriorSlice.from_posterior(posterior, hessian_indices, pair)
        for pair in itertools.combinations(range(parameter_count), 2)
        if is_constrained[list(pair)].all()
        and abs(scaled_precision[pair]) < 1 - DEGENERACY_TOLERANCE
    ]


def find_line_concavity_onset(posterior: DaliPosterior) -> float | None:
    """Return the lowest delta chi-square at an inflection point of a one-parameter `posterior`."""
    sigma = posterior.std[0]
    slope = posterior.gradient[0] * sigma
    cubic_coefficient = posterior.tensors.G.item() * sigma**3
    quartic_coefficient = posterior.tensors.H.item() * sigma**4 / 4
    chi2 = np.polynomial.Polynomial(
        [slope**2, 2 * slope, 1, cubic_coefficient, quartic_coefficient]
    )
    onsets = [float(chi2(root.real)) for root in chi2.deriv(2).roots() if np.isreal(root)]
    return _select_lowest_onset(onsets)


def _select_lowest_onset(onsets: list[float]) -> float | None:
    """Return the lowest onset, clipped at zero, or None if none is up to `MAX_ONSET_DELTA_CHI2`."""
    lowest_onset = float(min(onsets, default=np.inf))
    return max(lowest_onset, 0.0) if lowest_onset <= MAX_ONSET_DELTA_CHI2 else None
