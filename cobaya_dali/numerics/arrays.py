"""Array and linear algebra helpers that all packages share."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import lapack

from cobaya_dali.errors import DegeneracyError, InputError

type Array = np.ndarray
type BatchFunction = Callable[[Array], Array]

# Largest relative asymmetry of an input matrix. Published matrices have about six digits.
SYMMETRY_TOLERANCE = 1e-5
# Rows compared at a time in the symmetry test, so that a large covariance is never copied.
SYMMETRY_BLOCK_ROWS = 128
# Eigenvalue of a unit-diagonal matrix below which its inverse is dominated by rounding error.
SINGULAR_EIGENVALUE = 1e-13


def apply_in_chunks(function: BatchFunction, points: Array, values_per_row: int) -> Array:
    """Apply `function` to chunks of the rows of `points`, and concatenate the results.

    `values_per_row` is the number of temporary values that `function` allocates for one row.
    The chunk size is chosen to keep those in the CPU cache.
    """
    chunk_size = max(16, min(1024, 2**20 // max(values_per_row, 1)))
    if len(points) <= chunk_size:
        return function(points)
    starts = range(0, len(points), chunk_size)
    return np.concatenate([function(points[start : start + chunk_size]) for start in starts])


def compute_squared_norm(vectors: Array) -> Array:
    """Return the sum of squares along the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def scale_to_unit_diagonal(matrix: Array) -> tuple[Array, Array]:
    """Return matrix / outer(scale, scale), and scale = sqrt(|diagonal|), shape (n,).

    A zero diagonal entry gets a scale of 1, so a zero row stays zero.
    """
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale = np.where(scale > 0, scale, 1.0)
    return matrix / np.outer(scale, scale), scale


def symmetrize_matrix(matrix: Array, matrix_name: str) -> Array:
    """Average `matrix` with its transpose in place, and return it.

    Raise an InputError that names `matrix_name` if it is not square, or if its asymmetry
    exceeds SYMMETRY_TOLERANCE.
    """
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{matrix_name} is not square: its shape is {matrix.shape}.")
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scale[scale == 0] = 1
    for start in range(0, len(matrix), SYMMETRY_BLOCK_ROWS):
        block = slice(start, start + SYMMETRY_BLOCK_ROWS)
        rows = matrix[block]
        columns = matrix[:, block].T
        asymmetry = np.abs(rows - columns) / np.outer(scale[block], scale)
        if asymmetry.max() > SYMMETRY_TOLERANCE:
            i, j = np.add(np.unravel_index(asymmetry.argmax(), asymmetry.shape), (start, 0))
            raise InputError(
                f"{matrix_name} is not symmetric: "
                f"row {i + 1}, column {j + 1} holds {matrix[i, j]:g}, "
                f"but row {j + 1}, column {i + 1} holds {matrix[j, i]:g}."
            )
        average = (rows + columns) / 2
        rows[:] = average
        columns[:] = average
    return matrix


def invert_scaled(matrix: Array) -> Array:
    """Invert a positive-definite matrix whose rows may have very different scales."""
    scaled, scale = scale_to_unit_diagonal(matrix)
    inverse = np.linalg.inv(scaled)
    return (inverse + inverse.T) / (2 * np.outer(scale, scale))


def compute_scaled_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor of a matrix whose rows may have very different scales."""
    scaled, scale = scale_to_unit_diagonal(matrix)
    return scale[:, None] * np.linalg.cholesky(scaled + SINGULAR_EIGENVALUE * np.eye(len(scale)))


def compute_signed_factor(gram: Array, row_scale: Array) -> tuple[Array, Array]:
    """Return A, (rank, p), and s = +-1, (rank,), such that gram = A^T diag(s) A.

    The rows and columns of `gram`, (p, p), are multiplied by `row_scale`, (p,), before the
    numerical rank is determined.
    """
    scaled = gram * np.outer(row_scale, row_scale)
    tolerance = 1e-15 * np.abs(np.diag(scaled)).sum()
    # Most inputs are positive semidefinite with low rank, where pivoted Cholesky is much faster.
    triangle, pivots, rank, _ = lapack.dpstrf(scaled, tol=tolerance)
    factor = np.triu(triangle[:rank])[:, np.argsort(pivots)]
    if np.abs(factor.T @ factor - scaled).max() <= 4 * tolerance:
        return factor / row_scale, np.ones(rank)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    nonzero = np.abs(eigenvalues) > 1e-15 * np.abs(eigenvalues).max()
    factor = (eigenvectors[:, nonzero] * np.sqrt(np.abs(eigenvalues[nonzero]))).T
    return factor / row_scale, np.sign(eigenvalues[nonzero])


def make_positive_definite(precision: Array, added_diagonal: Array) -> Array:
    """Flip the sign of the negative eigenvalues of `precision`, and add `added_diagonal`, (n,)."""
    scaled, scale = scale_to_unit_diagonal(precision)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    eigenvalues = np.maximum(np.abs(eigenvalues), 10 * SINGULAR_EIGENVALUE * len(eigenvalues))
    positive = (eigenvectors * eigenvalues) @ eigenvectors.T
    return positive * np.outer(scale, scale) + np.diag(added_diagonal)


def require_constrained(unconstrained_mask: Array, names: Sequence[str]) -> None:
    """Raise a DegeneracyError that names the parameters in `unconstrained_mask`, (n,), if any."""
    unconstrained = tuple(name for name, is_masked in zip(names, unconstrained_mask) if is_masked)
    if unconstrained:
        raise DegeneracyError(
            f"Nothing constrains {', '.join(unconstrained)}: the Fisher matrix is empty there. "
            "Fix each to a value, give it a Gaussian prior, or add data that respond to it.",
            unconstrained,
        )


def invert_fisher_matrix(precision: Array, names: Sequence[str]) -> Array:
    """Return the covariance, or raise a DegeneracyError that names the degenerate parameters."""
    require_constrained(np.diag(precision) == 0, names)
    eigenvalues, eigenvectors = np.linalg.eigh(scale_to_unit_diagonal(precision)[0])
    singular = eigenvalues < SINGULAR_EIGENVALUE * len(eigenvalues)
    if singular.any():
        null_fractions = compute_squared_norm(eigenvectors[:, singular])
        degenerate = tuple(name for name, fraction in zip(names, null_fractions) if fraction > 1e-4)
        is_indefinite = eigenvalues[0] < -1e-8
        cause = "is not at a peak along" if is_indefinite else "has an exact degeneracy among"
        raise DegeneracyError(
            f"The posterior {cause} {', '.join(degenerate)}, so the Fisher matrix has no inverse. "
            "Fix one of them, give one a Gaussian prior, or add data that tell them apart.",
            degenerate,
        )
    return invert_scaled(precision)


def round_to_power_of_two(values: Array, unit: Array) -> Array:
    """Round each of `values` to the nearest `unit` * 2^k, in the logarithm.

    Points built from such steps do not depend on rounding errors, so reruns hit the cache.
    """
    return unit * np.exp2(np.round(np.log2(values / unit)))


def describe_point(names: Sequence[str], point: Array) -> str:
    """Format a point for a message, as in 'a = 1, b = 2'."""
    return ", ".join(f"{name} = {value:.6g}" for name, value in zip(names, point))
