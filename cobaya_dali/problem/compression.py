"""Lossless compression of long vectors of Gaussian observables.

N evaluations span at most N directions, regardless of the number of observables.
"""

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.measurements import Gaussian

# The length of a compressed vector. All but two of its coordinates are available to basis vectors.
COMPRESSED_SIZE = 1024
# Empirical: the number of observables from which compression is worthwhile.
MIN_OBSERVABLES_TO_COMPRESS = 20_000
# Basis vectors per allocated array, so that the basis grows without being copied.
BASIS_BLOCK_SIZE = 8
# A remainder below this fraction of a vector's norm is rounding error: a few machine epsilons.
ROUNDING_TOLERANCE = 4 * np.finfo(float).eps


class CompressedGaussian(Gaussian):
    """A Gaussian measurement expressed in an orthonormal basis of its whitened residuals.

    The basis grows with each evaluation. The first coordinate is the norm of the whitened data,
    so that rounding errors are estimated as for `uncompressed`. Once the basis is full, the last
    coordinate is the norm of the component outside it.
    """

    def __init__(self, uncompressed: Gaussian) -> None:
        self.uncompressed = uncompressed
        self._basis_blocks: list[Array] = []
        self._basis_size = 0
        data_norm = np.linalg.norm(uncompressed.whiten(uncompressed.data))
        super().__init__(np.eye(1, COMPRESSED_SIZE)[0] * data_norm, errors=1)

    def _decompose_residual(self, whitened: Array) -> tuple[Array, Array]:
        """Return the coordinates, (COMPRESSED_SIZE,), and the remainder outside the basis, (w,)."""
        coordinates = np.zeros(COMPRESSED_SIZE)
        remainder = whitened
        starts = range(0, self._basis_size, BASIS_BLOCK_SIZE)
        # The second Gram-Schmidt pass removes the rounding errors of the first.
        for _ in range(2):
            for start, block in zip(starts, self._basis_blocks):
                basis = block[: self._basis_size - start]
                components = basis @ remainder
                coordinates[1 + start : 1 + start + len(basis)] += components
                remainder = remainder - components @ basis
        return coordinates, remainder

    def project_difference(self, difference: Array) -> Array:
        """Project a difference of observables onto the basis: (m,) -> (COMPRESSED_SIZE,)."""
        return self._decompose_residual(self.uncompressed.whiten(difference))[0]

    def compress_observables(self, observables: Array) -> Array:
        """Return coordinates, extending the basis if necessary: (m,) -> (COMPRESSED_SIZE,)."""
        residual = self.uncompressed.whiten(observables - self.uncompressed.data)
        coordinates, remainder = self._decompose_residual(residual)
        remainder_norm = np.linalg.norm(remainder)
        vector_norm = np.hypot(self.data[0], np.linalg.norm(coordinates))
        if remainder_norm > ROUNDING_TOLERANCE * vector_norm:
            coordinates[1 + self._basis_size] = remainder_norm
            if self._basis_size < COMPRESSED_SIZE - 2:
                self._append_basis_vector(remainder / remainder_norm)
        return self.data + coordinates

    def _append_basis_vector(self, vector: Array) -> None:
        row = self._basis_size % BASIS_BLOCK_SIZE
        if row == 0:
            self._basis_blocks.append(np.empty((BASIS_BLOCK_SIZE, len(vector))))
        self._basis_blocks[-1][row] = vector
        self._basis_size += 1
