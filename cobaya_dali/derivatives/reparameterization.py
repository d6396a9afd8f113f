"""A change of variables, as a linear map between Taylor bases."""

import inspect
from collections.abc import Callable, Mapping

import numpy as np

from cobaya_dali import options
from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.monomials import get_monomial_basis

# Empirical: the step for differentiating the user's functions, as a fraction of each value.
RELATIVE_STEP = 1e-4


def build_reparameterization(
    old_fiducial: Mapping[str, float],
    added_fiducial: Mapping[str, float],
    definitions: Mapping[str, Callable[..., float]],
    order: int,
) -> tuple[dict[str, float], Array]:
    """Return the new variables' fiducial, and the matrix T between the two Taylor bases.

    T has shape (p_old, p_new), and phi(old offsets) = T phi(new offsets) up to degree `order`.

    Parameters
    ----------
    old_fiducial, added_fiducial : mapping
        The values of the present parameters, and of the variables to introduce.
    definitions : mapping
        For each replaced parameter, a function of new and remaining ones, passed by their names.
    """
    added_fiducial = options.parse_number_mapping(added_fiducial, None, "fiducial")
    new_fiducial = _build_new_fiducial(old_fiducial, added_fiducial, definitions)
    argument_names = {
        name: [
            options.parse_choice(argument, new_fiducial, f"{name}'s argument")
            for argument in inspect.signature(function).parameters
        ]
        for name, function in definitions.items()
    }

    def compute_old_values(new_point: Array) -> list[float]:
        values = dict(zip(new_fiducial, new_point))
        return [
            definitions[name](*(values[argument] for argument in argument_names[name]))
            if name in definitions
            else values[name]
            for name in old_fiducial
        ]

    center = np.array(list(new_fiducial.values()))
    for (name, expected), value in zip(old_fiducial.items(), compute_old_values(center)):
        if not np.isclose(value, expected, rtol=1e-4, atol=0 if expected else 1e-12):
            raise InputError(f"The new fiducial gives {name} = {value:g}, not {expected:g}.")

    old_basis = get_monomial_basis(len(old_fiducial), order)
    new_basis = get_monomial_basis(len(new_fiducial), order)
    derivatives = _differentiate_function(compute_old_values, center, order)
    coefficients = derivatives[: len(new_basis)].T * new_basis.weights
    for row, name in zip(coefficients, old_fiducial):
        if name not in definitions:
            row[:] = np.eye(1, len(new_basis), list(new_fiducial).index(name))
    products = _multiply_polynomials(coefficients, len(new_fiducial), order)
    return new_fiducial, products * old_basis.weights[:, None] / new_basis.weights


def _build_new_fiducial(
    old_fiducial: Mapping[str, float],
    added_fiducial: Mapping[str, float],
    definitions: Mapping[str, Callable[..., float]],
) -> dict[str, float]:
    """Return the new variables' values, with added ones at the indices of those they replace."""
    added_names = iter(added_fiducial)
    names = [next(added_names, None) if name in definitions else name for name in old_fiducial]
    values = {**old_fiducial, **added_fiducial}
    return {name: values[name] for name in [*names, *added_names] if name is not None}


def _differentiate_function(
    function: Callable[[Array], list[float]], center: Array, order: int
) -> Array:
    """Return the derivatives at `center`, (p, m), of a `function` from (n,) to m values."""
    steps = RELATIVE_STEP * (10 if order == 3 else 1) * np.where(center, np.abs(center), 1.0)
    is_one_sided = np.zeros(len(center), dtype=bool)
    estimates = []
    # Mirrored stencils cancel each other's leading error.
    for sign in (1, -1):
        stencil = Stencil(center, sign * steps, is_one_sided, max(order, 2))
        values = np.array([function(point) for point in stencil.points])
        estimates.append(stencil.compute_derivatives(values))
    return np.mean(estimates, axis=0)


def _multiply_polynomials(coefficients: Array, variable_count: int, order: int) -> Array:
    """Return each monomial of the old offsets as a polynomial in the new ones, (p_old, p_new).

    `coefficients`, (n_old, p_new), gives each old offset as a polynomial in `variable_count` new
    ones. Products are truncated at degree `order`.
    """
    new_basis = get_monomial_basis(variable_count, order)
    factors = [(index, term) for index, term in enumerate(new_basis.terms) if len(term) < order]
    index_triples = [
        (left_index, right_index, new_basis.term_indices[tuple(sorted(left_term + right_term))])
        for left_index, left_term in factors
        for right_index, right_term in factors
        if len(left_term) + len(right_term) <= order
    ]
    index_table = np.array(index_triples, dtype=int).reshape(-1, 3)
    left_indices, right_indices, product_indices = index_table.T

    old_count = len(coefficients)
    polynomials: dict[tuple[int, ...], Array] = {
        (axis,): row for axis, row in enumerate(coefficients)
    }
    for term in get_monomial_basis(old_count, order).terms[old_count:]:
        products = polynomials[term[:-1]][left_indices] * coefficients[term[-1]][right_indices]
        polynomials[term] = np.bincount(product_indices, products, len(new_basis))
    return np.array(list(polynomials.values()))
