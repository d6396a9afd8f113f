"""Transforms between spectra and correlation functions, with Wigner d functions."""

import math
from collections.abc import Iterator

import numpy as np

from cobaya_dali.numerics.arrays import Array

# Empirical: the number of multipoles whose d functions are in memory at once.
BLOCK_SIZE = 32


class WignerGrid:
    """Gauss-Legendre nodes x = cos(theta) that integrate products of three series exactly.

    Each series ends at `lmax`. The d functions are recomputed by recursion for each transform,
    because one table of them would take 300 MB.
    """

    def __init__(self, lmax: int) -> None:
        self.lmax = lmax
        self.nodes, self.weights = _compute_gauss_legendre_rule(2 * (3 * lmax // 4 + 2))

    def compute_correlations(self, m: int, n: int, spectra: Array) -> tuple[Array, Array]:
        """Return sum_l (2l + 1) / (4 pi) f_l d^l_{m, +n}(x), and the same for d^l_{m, -n}.

        This requires m >= n >= 0. `spectra` holds f_l with shape (spectrum_count, lmax + 1), and
        each result has shape (spectrum_count, node_count).
        """
        ell = np.arange(self.lmax + 1)
        coefficients = spectra * (2 * ell + 1) / (4 * np.pi)
        if n:
            # d^l_{m,-n}(x) = (-1)^(l + m) d^l_{m,n}(-x), so one recursion serves both signs.
            coefficients = np.vstack([coefficients, coefficients * (-1.0) ** (ell + m)])
        total = np.zeros((len(coefficients), len(self.nodes)))
        for multipoles, scale, block in self._iterate_blocks(m, n):
            total += (coefficients[:, multipoles] * scale) @ block
        return total[: len(spectra)], total[-len(spectra) :, ::-1]

    def compute_spectra(self, m: int, n: int, plus: Array, minus: Array) -> Array:
        """Return 2 pi int dx [plus(x) d^l_{m,n}(x) + minus(x) d^l_{m,-n}(x)].

        `plus` and `minus` have shape (spectrum_count, node_count), and the result has shape
        (spectrum_count, lmax + 1).
        """
        integrands = 2 * np.pi * self.weights * np.vstack([plus, minus[:, ::-1]])
        total = np.zeros((len(integrands), self.lmax + 1))
        for multipoles, scale, block in self._iterate_blocks(m, n):
            total[:, multipoles] = scale * (integrands @ block.T)
        parity = (-1.0) ** (np.arange(self.lmax + 1) + m)
        return total[: len(plus)] + total[len(plus) :] * parity

    def _iterate_blocks(self, m: int, n: int) -> Iterator[tuple[slice, Array, Array]]:
        """Yield (multipoles, scale, block), where d^l_{mn}(x) = scale[l] * block[l, x].

        `block` is a view of a buffer that the next iteration overwrites.
        """
        x = self.nodes
        ell = np.arange(m, self.lmax + 2, dtype=float)
        coefficient = np.sqrt((ell**2 - m * m) * (ell**2 - n * n)) / np.maximum(ell, 1)
        # With q_l = d^l / scale_l, the recursion is q_{l+1} = slope (x - shift) q_l - q_{l-1}.
        scale = np.ones(len(ell))
        for start in (2, 3):
            scale[start::2] = np.cumprod(coefficient[start - 1 : -1 : 2] / coefficient[start::2])
        slope = (2 * ell[:-1] + 1) / coefficient[1:] * scale[:-1] / scale[1:]
        shift = m * n / np.maximum(ell * (ell + 1), 1)

        # The first two rows hold the two values from which the recursion continues.
        buffer = np.zeros((BLOCK_SIZE + 2, len(x)))
        rows = list(buffer)
        norm = (-1) ** (m - n) * math.sqrt(math.comb(2 * m, m + n))
        buffer[1] = norm * ((1 + x) / 2) ** ((m + n) / 2) * ((1 - x) / 2) ** ((m - n) / 2)
        linear_basis = np.vstack([x, np.ones_like(x)])
        for start in range(0, len(slope), BLOCK_SIZE):
            count = min(BLOCK_SIZE, len(slope) - start)
            indices = slice(start, start + count)
            linear_factors = np.column_stack([slope[indices], -slope[indices] * shift[indices]])
            np.matmul(linear_factors, linear_basis, out=buffer[2 : 2 + count])
            for previous_row, row, next_row in zip(rows, rows[1:], rows[2 : 2 + count]):
                next_row *= row
                next_row -= previous_row
            yield slice(m + start, m + start + count), scale[indices], buffer[1 : 1 + count]
            buffer[:2] = buffer[count : count + 2]


def _compute_gauss_legendre_rule(node_count: int) -> tuple[Array, Array]:
    """Return the nodes and weights for an even `node_count`.

    This refines an asymptotic estimate by Newton's method. SciPy's routine takes seconds here.
    """
    index = np.arange(1, node_count // 2 + 1)
    angle = np.pi * (index - 0.25) / (node_count + 0.5)
    x = np.cos(angle + 1 / (8 * (node_count + 0.5) ** 2 * np.tan(angle)))
    for _ in range(3):
        # The Legendre polynomials of two consecutive degrees.
        previous = np.ones_like(x)
        current = x.copy()
        for degree in range(2, node_count + 1):
            following = (2 - 1 / degree) * x * current - (1 - 1 / degree) * previous
            previous = current
            current = following
        derivative = node_count * (previous - x * current) / ((1 - x) * (1 + x))
        x = x - current / derivative
    weights = 2 / ((1 - x) * (1 + x) * derivative**2)
    return np.concatenate([-x, x[::-1]]), np.concatenate([weights, weights[::-1]])
