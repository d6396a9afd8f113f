"""The effect of lensing on CMB spectra, and its derivatives by the unlensed spectra and potential.

This is the flat-sky correlation-function method, to all orders in the variance of the deflection
(Lewis & Challinor 2006, Sections 4.2 and 5.2).
"""

from collections.abc import Mapping

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from cobaya_dali.numerics.arrays import Array

# Empirical: lensing hardly changes the correlation functions beyond this angle, in radians.
MAX_ANGLE = np.pi / 16
# Empirical: the final fraction of the angular range over which the integrand is tapered to zero.
TAPER_FRACTION = 0.4
# Empirical: the spacing of the Bessel functions' table. It must be fine, because B modes are a
# small difference of two transforms.
BESSEL_TABLE_SPACING = 0.05
# The finite-difference step in the correlations of the deflection, which are about 1e-7.
DEFLECTION_STEP = 1e-12
# Each correlation function's spin, and the coefficient of each unlensed spectrum in it.
CORRELATION_FUNCTIONS = {
    "tt": (0, {"tt": 1}),
    "te": (2, {"te": 1}),
    "plus": (0, {"ee": 1, "bb": 1}),
    "minus": (4, {"ee": 1, "bb": -1}),
}
# The coefficient of each correlation function's transform in each lensed spectrum.
SPECTRUM_COEFFICIENTS = {
    "tt": {"tt": 1.0},
    "te": {"te": 1.0},
    "ee": {"plus": 0.5, "minus": 0.5},
    "bb": {"plus": 0.5, "minus": -0.5},
}


class LensingResponse:
    """The lensing of `unlensed` spectra (C_l in uK^2) by a dimensionless `potential` spectrum.

    All spectra start at l = 0 and have shape (ell_count,). The methods take `windows`, with shape
    (window_count, ell_count): each row holds the weights of one sum over the lensed multipoles.
    """

    def __init__(self, unlensed: Mapping[str, Array], potential: Array) -> None:
        self.unlensed = dict(unlensed)
        ell = np.arange(len(potential))
        angles, self._area_weights = _build_angular_quadrature(len(ell))
        self._mode_density = (2 * ell + 1) / (4 * np.pi)
        self._laplacian = ell * (ell + 1.0)
        arguments = np.outer(angles, ell + 0.5)
        self._bessel = {order: _interpolate_bessel(order, arguments) for order in (0, 2, 4, 6, 8)}

        # These map the potential to the variance of the relative deflection, sigma^2(theta), and
        # to its anisotropic part, C_gl,2(theta).
        deflection_weights = self._mode_density * self._laplacian
        self._deflection_matrices = (
            (1 - self._bessel[0]) * deflection_weights,
            self._bessel[2] * deflection_weights,
        )
        deflection = np.array([matrix @ potential for matrix in self._deflection_matrices])
        self._kernels = self._compute_kernels(*deflection)
        self._correlation_changes = self._apply_kernels(self._kernels)

        # The derivatives of each correlation function by sigma^2 and by C_gl,2.
        self._deflection_derivatives: dict[str, list[Array]] = {
            function: [] for function in CORRELATION_FUNCTIONS
        }
        for direction in np.eye(2):
            shifted_deflection = deflection + DEFLECTION_STEP * direction[:, None]
            shifted_changes = self._apply_kernels(self._compute_kernels(*shifted_deflection))
            for function, derivatives in self._deflection_derivatives.items():
                difference = shifted_changes[function] - self._correlation_changes[function]
                derivatives.append(difference / DEFLECTION_STEP)

    def _compute_kernels(self, variance: Array, anisotropy: Array) -> dict[int, Array]:
        """Return, by spin s, the matrix from a spectrum to the change in its correlation function.

        With a = l (l + 1) C_gl,2 / 2, each matrix, of shape (angle_count, ell_count), is

            (2l + 1) / (4 pi) [exp(-l (l + 1) sigma^2 / 2) sum_{|n| <= 2} I_n(a) J_{s + 2n} - J_s]
        """
        a = np.outer(anisotropy, self._laplacian / 2)
        # i0e and i1e include a factor exp(-|a|), which this cancels.
        damping = np.exp(np.abs(a) - np.outer(variance, self._laplacian / 2))
        i0 = special.i0e(a)
        i1 = special.i1e(a)
        # The recurrence for I_2 loses precision at small arguments, where the series is used.
        i2 = np.where(np.abs(a) > 1e-2, i0 - 2 * i1 / (a + 1e-300), a * a / 8)
        i0 = i0 * damping - 1
        i1 = i1 * damping
        i2 = i2 * damping
        bessel = self._bessel
        kernels = {}
        for spin in (0, 2, 4):
            series = (
                i0 * bessel[spin]
                + i1 * (bessel[abs(spin - 2)] + bessel[spin + 2])
                + i2 * (bessel[abs(spin - 4)] + bessel[spin + 4])
            )
            kernels[spin] = self._mode_density * series
        return kernels

    def _apply_kernels(self, kernels: Mapping[int, Array]) -> dict[str, Array]:
        """Return the change in each correlation function, with shape (angle_count,)."""
        changes = {}
        for function, (spin, signs) in CORRELATION_FUNCTIONS.items():
            spectrum = np.sum([sign * self.unlensed[name] for name, sign in signs.items()], axis=0)
            changes[function] = kernels[spin] @ spectrum
        return changes

    def _build_transforms(self, name: str, windows: Array) -> dict[str, Array]:
        """Return the matrix from each correlation function to the windowed spectrum `name`.

        Each has shape (window_count, angle_count).
        """
        transforms = {}
        for function, coefficient in SPECTRUM_COEFFICIENTS[name].items():
            spin, _ = CORRELATION_FUNCTIONS[function]
            windowed_bessel = windows @ self._bessel[spin].T
            transforms[function] = coefficient * windowed_bessel * self._area_weights
        return transforms

    def compute_change(self, name: str, windows: Array) -> Array:
        """Return the lensed minus the unlensed spectrum `name`, with shape (window_count,)."""
        terms = [
            transform @ self._correlation_changes[function]
            for function, transform in self._build_transforms(name, windows).items()
        ]
        return np.sum(terms, axis=0)

    def compute_derivatives(self, name: str, windows: Array) -> dict[str, Array]:
        """Return the derivatives of `compute_change`, each with shape (window_count, ell_count).

        The keys are "pp" and the unlensed spectra on which `name` depends.
        """
        derivatives = {"pp": np.zeros_like(windows)}
        for function, transform in self._build_transforms(name, windows).items():
            spin, signs = CORRELATION_FUNCTIONS[function]
            response = transform @ self._kernels[spin]
            for source, sign in signs.items():
                derivatives[source] = derivatives.get(source, 0) + sign * response
            for derivative, matrix in zip(
                self._deflection_derivatives[function], self._deflection_matrices
            ):
                derivatives["pp"] += (transform * derivative) @ matrix
        return derivatives


def _build_angular_quadrature(ell_count: int) -> tuple[Array, Array]:
    """Return angles in radians up to `MAX_ANGLE`, and tapered weights for 2 pi theta d theta."""
    nodes, weights = np.polynomial.legendre.leggauss(int(0.75 * MAX_ANGLE * ell_count) + 60)
    angles = MAX_ANGLE * (nodes + 1) / 2
    taper_position = ((1 - angles / MAX_ANGLE) / TAPER_FRACTION).clip(max=1)
    taper = np.sin(np.pi / 2 * taper_position) ** 2
    return angles, np.pi * MAX_ANGLE * angles * weights * taper


def _interpolate_bessel(order: int, arguments: Array) -> Array:
    """Return J_order(`arguments`) from a spline, because direct evaluation would take seconds."""
    grid = np.arange(0, arguments.max() + 1, BESSEL_TABLE_SPACING)
    return CubicSpline(grid, special.jv(order, grid))(arguments)
