"""The assignment of points to MPI ranks, in an order that reuses the slowest theory's results."""

import itertools

import numpy as np

from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.numerics.arrays import Array

# The relative cost of a point that reuses the slowest theory's state, such as CAMB's transfer
# functions. Empirical.
RELATIVE_REUSE_COST = 0.3


def get_speed_tiers(components: ComponentGraph) -> list[list[int]]:
    """Return the indices of each theory's sampled parameters, with upstream theories first.

    If no theory has any, there is one tier of all the parameters.
    """
    sampled_names = list(components.model.parameterization.sampled_params())
    tiers = []
    for theory_name in components.theory_names:
        parameter_names = components.get_sampled_parameters([theory_name])
        if parameter_names:
            tiers.append([sampled_names.index(name) for name in parameter_names])
    return sorted(tiers, key=len) or [list(range(len(sampled_names)))]


def partition_points(points: Array, tiers: list[list[int]], rank_count: int) -> list[Array]:
    """Return the indices of the (k, n) `points` that each rank evaluates, in evaluation order.

    Points that share the parameters of the first tier form a group. The groups are assigned,
    largest first, to the rank with the least load.
    """
    sort_columns = list(dict.fromkeys(itertools.chain(*tiers)))
    order = np.lexsort(points[:, sort_columns[::-1]].T)
    starts_group = np.diff(points[order][:, tiers[0]], axis=0).any(axis=1)
    groups = np.split(order, np.flatnonzero(starts_group) + 1)
    indices_by_rank: list[list[int]] = [[] for _ in range(rank_count)]
    loads = np.zeros(rank_count)
    for group in sorted(groups, key=len, reverse=True):
        rank = int(loads.argmin())
        indices_by_rank[rank].extend(group)
        loads[rank] += 1 + RELATIVE_REUSE_COST * (len(group) - 1)
    return [np.array(indices, dtype=int) for indices in indices_by_rank]
