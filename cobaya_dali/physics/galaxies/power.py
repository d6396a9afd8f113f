"""Interpolation and extrapolation of a theory's tabulated matter power spectrum."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.integrate import trapezoid
from scipy.interpolate import CubicSpline, make_interp_spline
from scipy.special import spherical_jn

from cobaya_dali.numerics.arrays import Array


def compute_spline_matrix(nodes: Array, targets: Array) -> Array:
    """Return the matrix, (targets, nodes), that interpolates values at increasing `nodes`.

    The spline is cubic if there are at least four nodes. Results are cached.
    """
    return _compute_cached_spline_matrix(nodes.tobytes(), targets.tobytes())


@lru_cache(maxsize=32)
def _compute_cached_spline_matrix(node_bytes: bytes, target_bytes: bytes) -> Array:
    nodes = np.frombuffer(node_bytes)
    degree = min(3, len(nodes) - 1)
    return make_interp_spline(nodes, np.eye(len(nodes)), degree)(np.frombuffer(target_bytes))


@dataclass(frozen=True)
class PowerSpectrum:
    """A table `ln_power`, (z, k), over increasing `z` and `ln_k`. P is in Mpc^3 and k in 1/Mpc."""

    z: Array
    ln_k: Array
    ln_power: Array

    @classmethod
    def from_theory_grid(
        cls, requested_z: Array, k: Array, z: Array, power: Array
    ) -> PowerSpectrum:
        """Keep the rows of Cobaya's `Pk_grid` (`k`, `z`, `power`) nearest to `requested_z`.

        Other likelihoods may have added redshifts so close together that a spline would oscillate.
        """
        order = np.argsort(z)
        nearest = np.abs(z[order] - requested_z[:, None]).argmin(axis=1)
        rows = order[np.unique(nearest)]
        return cls(z[rows], np.log(k), np.log(power[rows]))

    def __call__(self, z: Array, k: Array) -> Array:
        """Return P, (n, m), at redshifts `z`, (n,), each with its row of wavenumbers `k`, (n, m).

        ln P is a cubic spline in ln(1 + z) and ln k, and linear in ln k outside the table.
        """
        # Both splines are linear in the table, so the one in z acts on the coefficients in ln k.
        redshift_matrix = compute_spline_matrix(np.log1p(self.z), np.log1p(z))
        table_coefficients = CubicSpline(self.ln_k, self.ln_power, axis=1).c
        coefficients = table_coefficients.reshape(-1, len(self.z)) @ redshift_matrix.T
        coefficients = coefficients.reshape(len(table_coefficients), -1)

        ln_k = np.log(k)
        clipped_ln_k = ln_k.clip(self.ln_k[0], self.ln_k[-1])
        intervals = np.searchsorted(self.ln_k[1:-1], clipped_ln_k)
        x = clipped_ln_k - self.ln_k[intervals]
        flat_indices = len(z) * intervals + np.arange(len(z))[:, None]
        cubic, quadratic, linear, constant = coefficients.take(flat_indices, 1)
        ln_power = ((cubic * x + quadratic) * x + linear) * x + constant
        slope = (3 * cubic * x + 2 * quadratic) * x + linear
        return np.exp(ln_power + slope * (ln_k - clipped_ln_k))

    def compute_growth_rate(self, z: Array, radius: float) -> Array:
        """Return f = dln sigma / dln a at the redshifts `z`, (n,).

        sigma^2 is the integral of k^3 P W^2 dln k / (2 pi^2), with W a top hat of `radius` Mpc.
        """
        argument = np.exp(self.ln_k) * radius
        window = 3 * spherical_jn(1, argument) / argument
        variance = trapezoid(np.exp(self.ln_power + 3 * self.ln_k) * window**2, self.ln_k)
        return -CubicSpline(np.log1p(self.z), np.log(variance) / 2)(np.log1p(z), 1)

    def resample(self, ln_k: Array) -> PowerSpectrum:
        """Return the same spectrum, tabulated at `ln_k`."""
        k = np.broadcast_to(np.exp(ln_k), (len(self.z), len(ln_k)))
        return PowerSpectrum(self.z, ln_k, np.log(self(self.z, k)))
