"""Finite-difference stencils with one point for each Taylor coefficient.

Shapes use n parameters, p monomials of degree 1 to `order`, and m outputs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.monomials import MonomialBasis, get_monomial_basis
from cobaya_dali.problem.priors import Priors

# Offsets along an axis, in steps, indexed by the power of that parameter in a monomial.
CENTRAL_NODES = np.array([0.0, 1, -1, 2])
# The same for a parameter that is too near a bound for central differences.
ONE_SIDED_NODES = np.array([0.0, 1, 2, 3])


@dataclass(frozen=True)
class Stencil:
    """The fewest points that determine a Taylor series: 1 + 2n + n(n - 1)/2 for the doublet.

    The point for the monomial d_a^i d_b^j lies at node i along axis a and node j along axis b, so
    a mixed derivative costs one off-axis point.

    Attributes
    ----------
    center : (n,) array
        The expansion point.
    steps : (n,) array
        Signed steps, which point away from any near bound.
    is_one_sided : (n,) bool array
        Whether each axis uses `ONE_SIDED_NODES`.
    order : int
        The degree of the polynomials for which the derivatives are exact.
    """

    center: Array
    steps: Array
    is_one_sided: Array
    order: int

    @classmethod
    def from_priors(cls, priors: Priors, center: Array, steps: Array, order: int) -> Stencil:
        """Orient the unsigned `steps`, (n,), so that every point is strictly inside the bounds."""
        upper_distances = priors.upper - center
        lower_distances = center - priors.lower
        near_distances = np.minimum(upper_distances, lower_distances)
        far_distances = np.maximum(upper_distances, lower_distances)
        is_one_sided = (near_distances <= steps) | (far_distances <= (order - 1) * steps)
        extents = steps * np.where(is_one_sided, order, order - 1)
        for name, step, is_too_long in zip(priors.names, steps, extents > far_distances):
            if is_too_long:
                raise InputError(
                    f"steps: {name} = {step:g} does not fit inside its prior. "
                    "Make the step smaller, or leave it out to have it chosen."
                )
        signed_steps = np.where(extents < upper_distances, steps, -steps)
        return cls(center, signed_steps, is_one_sided, order)

    @property
    def basis(self) -> MonomialBasis:
        """The monomials of the Taylor series."""
        return get_monomial_basis(len(self.center), self.order)

    @cached_property
    def _nodes(self) -> Array:
        """The offset of each monomial's point from the center, in steps, (p, n)."""
        axes = np.arange(len(self.center))
        powers = (self.basis.factors[:, :, None] == axes).sum(axis=0)
        return np.where(self.is_one_sided, ONE_SIDED_NODES[powers], CENTRAL_NODES[powers])

    @property
    def points(self) -> Array:
        """The center, then one point for each monomial, (1 + p, n)."""
        return np.vstack([self.center, self.center + self._nodes * self.steps])

    @property
    def axis_indices(self) -> list[int]:
        """The indices in `points` of the center and the on-axis points."""
        terms = enumerate(self.basis.terms, start=1)
        return [0] + [index for index, term in terms if len(set(term)) == 1]

    @property
    def second_nodes(self) -> Array:
        """The offset of the second point on each axis, in steps, (n,)."""
        return np.where(self.is_one_sided, ONE_SIDED_NODES[2], CENTRAL_NODES[2])

    def select_axes(self, mask: Array) -> Stencil:
        """Return the second-order stencil in the parameters for which `mask`, (n,), is true."""
        return Stencil(self.center[mask], self.steps[mask], self.is_one_sided[mask], 2)

    def compute_derivatives(self, values: Array) -> Array:
        """Return all derivatives, (p, m), from the `values` at `points`, (1 + p, m)."""
        derivatives = values[1:] - values[0]
        if self.order == 2:
            self._solve_doublet(derivatives)
        else:
            weights = np.linalg.inv(self.basis(self._nodes))
            weights[np.abs(weights) < 1e-9] = 0
            derivatives = sparse.csr_array(weights) @ derivatives
        derivatives /= self.basis.compute_products(self.steps[None]).T
        return derivatives

    def compute_first_derivatives(self, values: Array) -> Array:
        """Return the slopes, (n, m), from a doublet's `values` at `axis_indices`, (1 + 2n, m)."""
        first_changes, second_changes = np.split(values[1:] - values[0], 2)
        nodes = self.second_nodes[:, None]
        numerator = nodes * nodes * first_changes - second_changes
        return numerator / (nodes * (nodes - 1) * self.steps[:, None])

    def _solve_doublet(self, changes: Array) -> None:
        """Overwrite `changes` from the center, (p, m), with derivatives in units of the steps.

        This uses the closed form, since a general solve takes O(p^3) operations.
        """
        parameter_count = len(self.center)
        first_changes = changes[:parameter_count].copy()
        # The row of this axis's square, which is followed by its products with the later axes.
        row = parameter_count
        for axis, node in enumerate(self.second_nodes):
            next_row = row + parameter_count - axis
            changes[row] = 2 * (changes[row] - node * first_changes[axis]) / (node * (node - 1))
            changes[axis] -= changes[row] / 2
            changes[row + 1 : next_row] -= first_changes[axis] + first_changes[axis + 1 :]
            row = next_row
