"""The points and the posterior that earlier runs left in the cache, from which a run can start.

A run records what it inherits before it evaluates anything. A rerun of the same input therefore
takes the same path, even after a kill, whatever has been added to the cache since.

The dictionary keys in this module are a stored format. A run's metadata has the "inherited" state,
and once it has finished, the state that it "left".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import chdtri

from cobaya_dali.derivatives.stencil import Stencil
from cobaya_dali.io.cache.disk_cache import CacheNamespace
from cobaya_dali.io.json_values import to_canonical_json
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.gaussian import GaussianApproximation
from cobaya_dali.pipeline.expansion_point import ForecastStart

# The most points that a run passes on. More would fill memory, and no fit could use them.
MAX_INHERITED_POINTS = 1000
# The points that verify the cache lie within the Gaussian contour that excludes this probability.
VERIFICATION_TAIL_PROBABILITY = 1e-4


@dataclass(frozen=True)
class WarmStart:
    """The state that one run inherits, which is empty if no earlier run has finished.

    `run_key` is the digest of the run's input.
    """

    namespace: CacheNamespace
    run_key: str
    inherited_state: Mapping[str, Any]

    def get_points(self, names: Sequence[str]) -> Array:
        """Return the earlier run's points, (N, n), with NaN for a parameter that it lacked."""
        columns = self.inherited_state.get("points", {})
        point_count = len(next(iter(columns.values()), ()))
        missing_column = [np.nan] * point_count
        return np.array([columns.get(name, missing_column) for name in names], dtype=float).T

    def extend_start(self, start: ForecastStart, *, has_all_points: bool) -> ForecastStart:
        """Return `start` with the earlier posterior, and with its stencil if `has_all_points`."""
        state = self.inherited_state
        if not state:
            return start
        start = replace(start, previous_posterior=_read_posterior(state))
        if not has_all_points or "stencil" not in state:
            return start
        center, steps, is_one_sided = map(np.array, state["stencil"])
        noise_line = None if state["noise_line"] is None else np.array(state["noise_line"])
        stencil = Stencil(center, steps, is_one_sided, 2)
        return replace(start, stencil=stencil, noise_line=noise_line)

    def save_final_state(
        self, names: Sequence[str], points: Array, next_start: ForecastStart
    ) -> None:
        """Record that this run has finished. `points`, (N, n), are its own, oldest first."""
        posterior = next_start.previous_posterior
        assert posterior is not None
        state: dict[str, Any] = {
            "points": dict(zip(names, points[-MAX_INHERITED_POINTS:].T.tolist())),
            "centre": posterior.mean.tolist(),
            "covariance": posterior.covariance.tolist(),
            "noise_line": to_canonical_json(next_start.noise_line),
        }
        stencil = next_start.stencil
        if stencil is not None and len(points) <= MAX_INHERITED_POINTS:
            stencil_arrays = (stencil.center, stencil.steps, stencil.is_one_sided)
            state["stencil"] = [array.tolist() for array in stencil_arrays]
        metadata = {"inherited": self.inherited_state, "left": state}
        self.namespace.store_run_metadata(self.run_key, metadata)


def open_warm_start(
    namespace: CacheNamespace, run_key: str, fixed_center: Array | None
) -> WarmStart:
    """Return what the run `run_key` inherits. On its first attempt, choose and record that.

    It inherits from the newest finished run. If the expansion point is fixed at `fixed_center`,
    (s,), a run that expanded there is preferred.
    """
    metadata = namespace.load_run_metadata(run_key)
    if metadata is None:
        center = None if fixed_center is None else fixed_center.tolist()
        preferred_states = (
            state
            for state in namespace.iterate_finished_runs()
            if center is None or center == state["centre"]
        )
        states = chain(preferred_states, namespace.iterate_finished_runs())
        metadata = {"inherited": next(states, None)}
        namespace.store_run_metadata(run_key, metadata)
    return WarmStart(namespace, run_key, metadata["inherited"] or {})


def find_extreme_points(namespace: CacheNamespace) -> Array:
    """Return the cached points, (k, s), with the least and greatest value of each slow parameter.

    If a run has finished and enough points lie within its posterior, only those are considered.
    """
    points = namespace.load_points()
    state = next(namespace.iterate_finished_runs(), None)
    if state is not None:
        dimension_count = points.shape[1]
        max_squared_distance = chdtri(max(dimension_count, 1), VERIFICATION_TAIL_PROBABILITY)
        is_inside = _read_posterior(state).compute_squared_distances(points) < max_squared_distance
        if is_inside.sum() > 2 * dimension_count:
            points = points[is_inside]
    if not len(points):
        return points
    return points[np.union1d(points.argmin(axis=0), points.argmax(axis=0))]


def _read_posterior(state: Mapping[str, Any]) -> GaussianApproximation:
    return GaussianApproximation(np.array(state["centre"]), np.array(state["covariance"]))
