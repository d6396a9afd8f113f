"""The Fisher matrix and the DALI tensors, and their algebra by parameter name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.derivatives.provenance import (
    combine_provenances,
    extend_provenance,
    rename_in_provenance,
)
from cobaya_dali.derivatives.reparameterization import build_reparameterization
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import (
    Array,
    apply_in_chunks,
    compute_signed_factor,
    invert_fisher_matrix,
    scale_to_unit_diagonal,
    symmetrize_matrix,
)
from cobaya_dali.numerics.monomials import EXPANSION_ORDERS, MonomialBasis, get_monomial_basis

# The degrees of the two derivatives that each tensor contracts.
TENSOR_DEGREES = {
    "F": (1, 1),
    "G": (2, 1),
    "H": (2, 2),
    "T31": (3, 1),
    "T32": (3, 2),
    "T33": (3, 3),
}
# Empirical: two fiducials are equal if they differ by under this many conditional sigmas.
MAX_FIDUCIAL_SIGMAS = 0.1
# Empirical: the relative tolerance that replaces it for a parameter with no Fisher information.
FIDUCIAL_RELATIVE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Tensors:
    """An expansion of one likelihood in n parameters, without priors. Methods return new objects.

    With d the offset from `fiducial` (Ryan et al. 2022, Eq. 3),

        -ln L = gradient_a d_a + F_ab d_a d_b / 2 + G_abc d_a d_b d_c / 2
                + H_abcd d_a d_b d_c d_d / 8.

    Build one with `from_arrays`.

    Attributes
    ----------
    fiducial, gradient : (n,) arrays
    gram : (p, p) array
        The inner product of each pair of whitened derivatives, indexed by `basis`.
    order : int
        The highest derivative: 1 for Fisher, 2 for the doublet and 3 for the triplet.
    """

    parameters: tuple[str, ...]
    fiducial: Array
    gradient: Array
    gram: Array
    order: int
    labels: Mapping[str, str] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        parameters: Sequence[str],
        fiducial: Any,
        F: Any,
        G: Any = None,
        H: Any = None,
        *,
        gradient: Any = None,
        labels: Mapping[str, str] | None = None,
        **triplet: Any,
    ) -> Tensors:
        """Build tensors from F (n, n) and optionally G (n, n, n), H (n, n, n, n), T31, T32, T33.

        Any index symmetry that leaves ln L unchanged is accepted, such as that of DerivKit.
        """
        names = options.parse_names(parameters, "parameters")
        parameter_count = len(names)
        options.parse_mapping(triplet, list(TENSOR_DEGREES)[3:], "tensors")
        F = symmetrize_matrix(options.parse_array(F, "F"), "The Fisher matrix")
        gram, order = _assemble_gram({"F": F, "G": G, "H": H, **triplet}, parameter_count)
        min_eigenvalue = np.linalg.eigvalsh(scale_to_unit_diagonal(F)[0])[0]
        if gradient is not None:
            gradient = _parse_tensor(gradient, "gradient", parameter_count, 1)
        elif min_eigenvalue < -1e-4:
            raise InputError("The Fisher matrix has a negative eigenvalue, which no data can give.")
        else:
            gradient = np.zeros(parameter_count)
        fiducial = _parse_tensor(fiducial, "fiducial", parameter_count, 1)
        return cls(names, fiducial, gradient, gram, order, dict(labels or {}))

    @property
    def basis(self) -> MonomialBasis:
        """The monomials that index `gram`."""
        return get_monomial_basis(len(self.parameters), self.order)

    def get_block(self, name: str) -> Array:
        """Return F, G, H, T31, T32 or T33 as a dense array, which is zero beyond `order`."""
        first_degree, second_degree = TENSOR_DEGREES[name]
        if first_degree > self.order:
            return np.zeros((len(self.parameters),) * (first_degree + second_degree))
        rows = self.gram[self.basis.get_index_tensor(first_degree)]
        return rows[..., self.basis.get_index_tensor(second_degree)]

    @property
    def F(self) -> Array:
        """The Fisher matrix, mu_,a M mu_,b, (n, n)."""
        return self.get_block("F")

    @property
    def G(self) -> Array:
        """The cubic tensor, mu_,ab M mu_,c, (n, n, n)."""
        return self.get_block("G")

    @property
    def H(self) -> Array:
        """The quartic tensor, mu_,ab M mu_,cd, (n, n, n, n)."""
        return self.get_block("H")

    @cached_property
    def factor(self) -> tuple[Array, Array]:
        """The (A, s) for which chi-square's quadratic part is sum_i s_i (A @ monomials)_i^2.

        The signs s are +1 for an expansion of observables. Symmetrized tensors need some -1.
        """
        precisions = np.abs(np.diag(self.gram)[: len(self.parameters)])
        widths = np.where(precisions > 0, precisions, 1.0)[None] ** -0.5
        matrix, signs = compute_signed_factor(self.gram, self.basis.compute_products(widths)[0])
        return matrix * self.basis.weights, signs

    def chi2(self, points: Array) -> Array:
        """Return -2 ln L relative to the fiducial: (k, n) -> (k,)."""
        parameter_count = len(self.parameters)
        if len(self.gram) > parameter_count and not self.gram[parameter_count:].any():
            return self.truncated("fisher").chi2(points)
        matrix, signs = self.factor

        def compute_chunk(offsets: Array) -> Array:
            squares = matrix @ self.basis.compute_products(offsets).T
            squares *= squares
            return signs @ squares + offsets @ (2 * self.gradient)

        return apply_in_chunks(compute_chunk, np.atleast_2d(points) - self.fiducial, len(self.gram))

    def covariance(self) -> Array:
        """Return the inverse of F, (n, n)."""
        return invert_fisher_matrix(self.F, self.parameters)

    def errors(self) -> dict[str, float]:
        """Return Fisher's marginal standard deviation of each parameter."""
        return dict(zip(self.parameters, np.sqrt(np.diag(self.covariance())).tolist()))

    def correlations(self) -> Array:
        """Return Fisher's correlation matrix, (n, n)."""
        return scale_to_unit_diagonal(self.covariance())[0]

    def figure_of_merit(self, *names: str) -> float:
        """Return 1 / sqrt(det C) of the named parameters, marginalized over the rest."""
        indices = self._get_indices(names or self.parameters)
        covariance = self.covariance()[np.ix_(indices, indices)]
        return float(np.exp(-np.linalg.slogdet(covariance)[1] / 2))

    def truncated(self, order: str) -> Tensors:
        """Drop the terms beyond `order`, which is 'fisher' or 'doublet'."""
        degree = EXPANSION_ORDERS[options.parse_choice(order, EXPANSION_ORDERS, "order")]
        if degree > self.order:
            raise InputError(
                f"order: these tensors stop at '{self._order_name}', and have no {order} terms."
            )
        term_count = len(get_monomial_basis(len(self.parameters), degree))
        return replace(self, gram=self.gram[:term_count, :term_count], order=degree)

    def scaled(self, factor: float) -> Tensors:
        """Scale to `factor` times as many modes, such as the ratio of two sky fractions."""
        factor = options.parse_number(factor, "factor", above=0)
        provenance = extend_provenance(self.provenance, "operations", "scaled")
        return replace(
            self, gradient=factor * self.gradient, gram=factor * self.gram, provenance=provenance
        )

    def fixed(self, *names: str) -> Tensors:
        """Hold the named parameters at their fiducial values."""
        values = dict(zip(names, self.fiducial[self._get_indices(names)].tolist()))
        fixed_values = {**self.provenance.get("fixed", {}), **values}
        provenance = {**self.provenance, "fixed": fixed_values}
        return replace(self._drop_parameters(names), provenance=provenance)

    def reordered(self, *names: str) -> Tensors:
        """Put the parameters in the order of `names`, which must list them all."""
        self._get_indices(names)  # Rejects unknown and repeated names.
        options.parse_mapping(dict.fromkeys(names), None, "The new order", required=self.parameters)
        return self._select_parameters(names)

    def renamed(self, **new_names: str) -> Tensors:
        """Rename parameters, each given as `old="new"`."""
        self._get_indices(list(new_names))  # Rejects unknown names.
        parameters = [new_names.get(name, name) for name in self.parameters]
        names = options.parse_names(parameters, "renamed")
        labels = {new_names.get(name, name): label for name, label in self.labels.items()}
        provenance = rename_in_provenance(self.provenance, new_names)
        provenance = extend_provenance(provenance, "operations", "renamed")
        return replace(self, parameters=names, labels=labels, provenance=provenance)

    def marginalised(self, *names: str) -> Tensors:
        """Integrate the named parameters out of a Fisher matrix, by the Schur complement."""
        if self.order > 1:
            raise InputError(
                "Marginalising DALI has no closed form. Draw samples with compare(tensors), or "
                "marginalise tensors.truncated('fisher')."
            )
        removed_indices = self._get_indices(names)
        retained = self._drop_parameters(names)
        coupling = self.F[np.ix_(self._get_indices(retained.parameters), removed_indices)]
        removed_fisher = self.F[np.ix_(removed_indices, removed_indices)]
        response = coupling @ invert_fisher_matrix(removed_fisher, names)
        gradient = retained.gradient - response @ self.gradient[removed_indices]
        return replace(retained, gradient=gradient, gram=retained.gram - response @ coupling.T)

    def with_priors(self, **priors: float | tuple[float, float]) -> Tensors:
        """Add Gaussian priors: `name=std` about the fiducial, or `name=(mean, std)`."""
        gram = self.gram.copy()
        gradient = self.gradient.copy()
        for index, (name, prior) in zip(self._get_indices(list(priors)), priors.items()):
            mean, std = prior if isinstance(prior, tuple | list) else (self.fiducial[index], prior)
            precision = options.parse_number(std, f"The prior on {name}", above=0) ** -2
            gram[index, index] += precision
            gradient[index] += precision * (self.fiducial[index] - mean)
        provenance = extend_provenance(self.provenance, "included_priors", *priors)
        return replace(self, gradient=gradient, gram=gram, provenance=provenance)

    def transformed(
        self, fiducial: Mapping[str, float], **definitions: Callable[..., float]
    ) -> Tensors:
        """Change to new variables, with G and H following to second order.

        `fiducial` holds the new variables' values, and each keyword gives a replaced parameter
        as a function of new and remaining ones:
        ``transformed({"logA": 3.0}, As=lambda logA: 1e-10 * np.exp(logA))``.
        """
        self._get_indices(list(definitions))  # Rejects unknown names.
        old_fiducial = dict(zip(self.parameters, self.fiducial))
        new_fiducial, matrix = build_reparameterization(
            old_fiducial, fiducial, definitions, self.order
        )
        return replace(
            self,
            parameters=tuple(new_fiducial),
            fiducial=np.array(list(new_fiducial.values())),
            gradient=self.gradient @ matrix[: len(old_fiducial), : len(new_fiducial)],
            gram=matrix.T @ self.gram @ matrix,
        )

    def require_fiducial(self, values: Mapping[str, float]) -> None:
        """Raise InputError if any of `values` differs from `fiducial`. Other names are ignored."""
        precisions = np.abs(np.diag(self.F))
        for name, expected, precision in zip(self.parameters, self.fiducial, precisions):
            if precision:
                tolerance = MAX_FIDUCIAL_SIGMAS / np.sqrt(precision)
            else:
                tolerance = FIDUCIAL_RELATIVE_TOLERANCE * abs(expected)
            if abs(values.get(name, expected) - expected) > tolerance:
                raise InputError(
                    f"The fiducial of {name} differs: {expected:.10g} in the tensors, but "
                    f"{values[name]:.10g} elsewhere. Expand everything about one point."
                )

    def __add__(self, other: Tensors) -> Tensors:
        """Combine two independent experiments. Shared parameters must have one fiducial."""
        fiducial = dict(zip(self.parameters, self.fiducial))
        other_fiducial = dict(zip(other.parameters, other.fiducial))
        self.require_fiducial(other_fiducial)
        other.require_fiducial(fiducial)
        for name, value in other_fiducial.items():
            fiducial.setdefault(name, value)
        names = tuple(fiducial)
        order = max(self.order, other.order)
        basis = get_monomial_basis(len(names), order)
        gram = np.zeros((len(basis), len(basis)))
        gradient = np.zeros(len(names))
        for summand in (self, other):
            indices = [names.index(name) for name in summand.parameters]
            term_indices = _map_term_indices(summand.basis, indices, basis)
            gram[np.ix_(term_indices, term_indices)] += summand.gram
            gradient[indices] += summand.gradient
        center = np.array(list(fiducial.values()))
        labels = {**other.labels, **self.labels}
        provenance = combine_provenances(self.provenance, other.provenance)
        return Tensors(names, center, gradient, gram, order, labels, provenance)

    def __repr__(self) -> str:
        fiducial = zip(self.parameters, self.fiducial)
        point = ", ".join(f"{name}={value:.6g}" for name, value in fiducial)
        return f"<Tensors, {self._order_name} about {point}>"

    @property
    def _order_name(self) -> str:
        return list(EXPANSION_ORDERS)[self.order - 1]

    def _get_indices(self, names: Sequence[str]) -> list[int]:
        """Return the index of each name, or raise InputError if one is unknown or repeated."""
        return [
            self.parameters.index(options.parse_choice(name, self.parameters, "parameter"))
            for name in options.parse_names(names, "parameters")
        ]

    def _drop_parameters(self, names: Sequence[str]) -> Tensors:
        return self._select_parameters([name for name in self.parameters if name not in names])

    def _select_parameters(self, names: Sequence[str]) -> Tensors:
        if not names:
            raise InputError("No parameter would be left.")
        indices = self._get_indices(names)
        basis = get_monomial_basis(len(indices), self.order)
        term_indices = _map_term_indices(basis, indices, self.basis)
        return replace(
            self,
            parameters=tuple(names),
            fiducial=self.fiducial[indices],
            gradient=self.gradient[indices],
            gram=self.gram[np.ix_(term_indices, term_indices)],
        )


def _assemble_gram(arrays: Mapping[str, Any], parameter_count: int) -> tuple[Array, int]:
    """Return the Gram matrix and its order from dense tensors by name, ignoring any None."""
    arrays = {name: array for name, array in arrays.items() if array is not None}
    order = max(TENSOR_DEGREES[name][0] for name in arrays)
    required_names = [name for name, degrees in TENSOR_DEGREES.items() if degrees[0] <= order]
    options.parse_mapping(arrays, None, "The set of tensors", required=required_names)
    basis = get_monomial_basis(parameter_count, order)
    gram = np.zeros((len(basis), len(basis)))
    for name in required_names:
        first_degree, second_degree = TENSOR_DEGREES[name]
        rows = basis.get_index_tensor(first_degree).ravel()
        columns = basis.get_index_tensor(second_degree).ravel()
        block = _parse_tensor(arrays[name], name, parameter_count, first_degree + second_degree)
        block = block.reshape(len(rows), len(columns))
        # Entries that differ only in the order of one derivative's indices are averaged.
        weights = np.outer(1 / np.bincount(rows)[rows], 1 / np.bincount(columns)[columns])
        # The symmetrization below halves each off-diagonal block.
        multiplicity = 1 if first_degree == second_degree else 2
        np.add.at(gram, np.ix_(rows, columns), block * weights * multiplicity)
    return (gram + gram.T) / 2, order


def _map_term_indices(
    sub_basis: MonomialBasis, parameter_indices: Sequence[int], basis: MonomialBasis
) -> list[int]:
    """Return the index in `basis` of each term of `sub_basis`, given those of its parameters."""
    return [
        basis.term_indices[tuple(sorted(parameter_indices[axis] for axis in term))]
        for term in sub_basis.terms
    ]


def _parse_tensor(value: Any, name: str, parameter_count: int, rank: int) -> Array:
    """Return `value` as an array with `rank` axes of length `parameter_count`."""
    array = options.parse_array(value, name)
    if array.shape != (parameter_count,) * rank:
        raise InputError(
            f"{name} has shape {array.shape}, but {parameter_count} parameter names are given."
        )
    return array
