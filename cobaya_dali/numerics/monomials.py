"""The Taylor basis, in which a polynomial's coefficients are its derivatives."""

import itertools
import math
from functools import cache

import numpy as np

from cobaya_dali.numerics.arrays import Array

# The highest derivative of the observables that each approximation uses.
EXPANSION_ORDERS = {"fisher": 1, "doublet": 2, "triplet": 3}


class MonomialBasis:
    """The p monomials phi(d) = (d_a, d_a d_b, ...) / multiplicity! of an offset d, (n,).

    Each product appears once, in order of increasing degree from 1 to `order`.

    Attributes
    ----------
    terms : list of tuples
        The sorted parameter indices of each product.
    term_indices : dict
        The index of each tuple in `terms`.
    factors : (order, p) int array
        `terms`, padded with the index n, which denotes a factor of one.
    weights : (p,) array
        1 / multiplicity! for each term.
    """

    def __init__(self, parameter_count: int, order: int) -> None:
        self.parameter_count = parameter_count
        self.order = order
        self.terms = [
            term
            for degree in range(1, order + 1)
            for term in itertools.combinations_with_replacement(range(parameter_count), degree)
        ]
        self.term_indices = {term: index for index, term in enumerate(self.terms)}
        padded_terms = [term + (parameter_count,) * (order - len(term)) for term in self.terms]
        self.factors = np.array(padded_terms).T.copy()
        self.weights = np.array([_compute_term_weight(term) for term in self.terms])

    def __len__(self) -> int:
        return len(self.terms)

    def compute_products(self, offsets: Array) -> Array:
        """Return the monomials without `weights`: (k, n) -> (k, p)."""
        padded = np.ones((self.parameter_count + 1, len(offsets)))
        padded[:-1] = offsets.T
        products = padded[self.factors[0]]
        for factor in self.factors[1:]:
            products *= padded[factor]
        return products.T

    def __call__(self, offsets: Array) -> Array:
        """Return phi(d): (k, n) -> (k, p)."""
        return self.compute_products(offsets) * self.weights

    def get_index_tensor(self, degree: int) -> Array:
        """Return the indices of the terms of one degree, as a symmetric (n, ..., n) array."""
        permutations = itertools.product(range(self.parameter_count), repeat=degree)
        indices = [self.term_indices[tuple(sorted(term))] for term in permutations]
        return np.array(indices).reshape((self.parameter_count,) * degree)


@cache
def get_monomial_basis(parameter_count: int, order: int) -> MonomialBasis:
    """Return a memoized basis, which callers share and must not modify."""
    return MonomialBasis(parameter_count, order)


def _compute_term_weight(term: tuple[int, ...]) -> float:
    return 1 / math.prod(math.factorial(term.count(index)) for index in set(term))
