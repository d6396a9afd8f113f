"""Sums over triangles of multipoles (l1, L, l2), computed as products of correlation functions.

A lensing vertex is a sum of separable terms, p(l1) q(L) r(l2) times a 3j symbol. The product of two
3j symbols is half the integral of three Wigner d functions, so a sum over any two of the three
multipoles costs a few transforms instead of a double loop.

Legs 0, 1 and 2 are l1, L and l2. Every function of a leg has shape (lmax + 1,).
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.cmb.wigner import WignerGrid

# The indices (m, n), with m >= n >= 0, of the pair of functions d_{m,+n} and d_{m,-n}.
type _WignerIndices = tuple[int, int]
# For each pair of indices, the row number of each distinct spectrum, keyed by its bytes.
type _SpectrumRows = dict[_WignerIndices, dict[bytes, int]]


@dataclass(frozen=True)
class Vertex:
    """The term legs[0](l1) legs[1](L) legs[2](l2) times the 3j symbol with lower row `spins`."""

    spins: tuple[int, int, int]
    legs: tuple[Array, Array, Array]


@dataclass(frozen=True)
class Coupling:
    """The sum of left * right * weights over two legs, divided by 2l + 1 of the third.

    Attributes
    ----------
    left, right
        The terms of two vertices.
    weights
        A further factor for each leg.
    parity
        1 to sum over even l1 + L + l2, and -1 to sum over odd.
    free_leg
        The leg that is not summed. The result is a function of its multipole.
    """

    left: Sequence[Vertex]
    right: Sequence[Vertex]
    weights: tuple[Array, Array, Array]
    parity: int
    free_leg: int


class _FreeLeg(NamedTuple):
    """Identifies one inverse transform, and the function that multiplies its result."""

    indices: _WignerIndices
    coupling_index: int
    factor_bytes: bytes


class _Product(NamedTuple):
    """A product of two correlation functions that contributes to one inverse transform.

    A sign index is 0 for d_{m,+n} and 1 for d_{m,-n}. Each of `summed_legs` is
    (Wigner indices, sign index, spectrum row).
    """

    free_leg: _FreeLeg
    sign_index: int
    coefficient: float
    summed_legs: list[tuple[_WignerIndices, int, int]]


def build_lensing_vertex(spin: int, spectrum: Array, *, deflected_leg: int) -> list[Vertex]:
    """Return `spectrum` times F^s of Okamoto & Hu (2003), for a field of spin s.

    `deflected_leg`, 0 or 2, is the leg that carries `spectrum` and on which the gradient acts.
    """
    ell = np.arange(len(spectrum), dtype=float)
    ones = np.ones_like(ell)
    gradient = np.sqrt(ell * (ell + 1))
    terms = []
    for step in (1, -1):
        # The eigenvalue of the spin-raising or spin-lowering operator.
        ladder_factor = np.sqrt(np.maximum((ell - step * spin) * (ell + step * spin + 1), 0))
        deflected = spectrum * ladder_factor
        if deflected_leg == 2:
            terms.append(Vertex((spin, step, -spin - step), (ones, gradient, deflected)))
        else:
            terms.append(Vertex((spin + step, -step, -spin), (deflected, gradient, ones)))
    return terms


def evaluate_couplings(grid: WignerGrid, couplings: Sequence[Coupling]) -> list[Array]:
    """Return each coupling's sum, (lmax + 1,). Couplings in one call share their transforms."""
    products, spectrum_rows = _expand_products(couplings)
    correlations = {}
    for indices, rows in spectrum_rows.items():
        spectra = np.array([np.frombuffer(spectrum_bytes) for spectrum_bytes in rows])
        correlations[indices] = grid.compute_correlations(*indices, spectra)

    integrands: dict[_FreeLeg, Array] = defaultdict(lambda: np.zeros((2, len(grid.nodes))))
    for product in products:
        first, second = (
            correlations[indices][sign_index][row]
            for indices, sign_index, row in product.summed_legs
        )
        integrands[product.free_leg][product.sign_index] += product.coefficient * first * second

    results = [np.zeros(grid.lmax + 1) for _ in couplings]
    for indices in dict.fromkeys(leg.indices for leg in integrands):
        legs = [leg for leg in integrands if leg.indices == indices]
        plus, minus = np.array([integrands[leg] for leg in legs]).transpose(1, 0, 2)
        for leg, spectrum in zip(legs, grid.compute_spectra(*indices, plus, minus)):
            results[leg.coupling_index] += np.frombuffer(leg.factor_bytes) * spectrum
    return results


def _expand_products(couplings: Sequence[Coupling]) -> tuple[list[_Product], _SpectrumRows]:
    """Return the terms of all `couplings`, and the distinct spectra that they transform."""
    spectrum_rows: _SpectrumRows = defaultdict(dict)
    products = []
    for coupling_index, coupling in enumerate(couplings):
        for left, right, spin_sign in itertools.product(coupling.left, coupling.right, (1, -1)):
            # Reversing the spins of one 3j symbol multiplies it by (-1)^(l1 + L + l2).
            coefficient = (coupling.parity if spin_sign < 0 else 1) / 8
            summed_legs = []
            for leg in range(3):
                indices, sign_index, sign = _normalize_indices(
                    left.spins[leg], spin_sign * right.spins[leg]
                )
                coefficient *= sign
                factor_bytes = (left.legs[leg] * right.legs[leg] * coupling.weights[leg]).tobytes()
                if leg == coupling.free_leg:
                    free_leg = _FreeLeg(indices, coupling_index, factor_bytes)
                    free_sign_index = sign_index
                else:
                    rows = spectrum_rows[indices]
                    row = rows.setdefault(factor_bytes, len(rows))
                    summed_legs.append((indices, sign_index, row))
            products.append(_Product(free_leg, free_sign_index, coefficient, summed_legs))
    return products, spectrum_rows


def _normalize_indices(m: int, n: int) -> tuple[_WignerIndices, int, int]:
    """Write d_{mn} as sign * d_{a, +-b} with a >= b >= 0.

    Return (a, b), the sign index (0 for +b and 1 for -b), and the sign.
    """
    # Exchanging the indices, or negating both, multiplies d by this.
    symmetry_sign = (-1) ** abs(m - n)
    is_exchanged = abs(n) > abs(m)
    major, minor = (n, m) if is_exchanged else (m, n)
    sign = symmetry_sign if is_exchanged else 1
    if major < 0:
        major = -major
        minor = -minor
        sign *= symmetry_sign
    return (major, abs(minor)), int(minor < 0), sign
