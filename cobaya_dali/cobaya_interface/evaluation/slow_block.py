"""Exact evaluations of the slow block, distributed over MPI ranks and cached."""

from collections.abc import Mapping
from dataclasses import dataclass

from cobaya import mpi

from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition
from cobaya_dali.cobaya_interface.evaluation.scheduling import get_speed_tiers, partition_points
from cobaya_dali.cobaya_interface.evaluation.timed_evaluation import (
    collect_component_entries,
    describe_non_finite,
)
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.likelihood_accessor import LikelihoodAccessor
from cobaya_dali.cobaya_interface.model.setup_errors import SetupAssumptionError
from cobaya_dali.io.cache.disk_cache import CacheNamespace
from cobaya_dali.io.cache.flat_record import FlatRecord
from cobaya_dali.numerics import clock
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.blas import restore_blas_threads
from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.evaluation_store import to_point_key

# The slow block's record at one point, or the message that explains its failure.
RecordOrFailure = FlatRecord | str


@dataclass(frozen=True, eq=False)
class RecordCache:
    """The slow block's records on disk, addressed by (n,) points of all sampled parameters.

    With a `namespace` of None, it loads nothing and stores nothing.
    """

    namespace: CacheNamespace | None
    slow_indices: Array

    def load_record(self, point: Array) -> FlatRecord | None:
        """Return the record at `point`, or None if it is not cached."""
        if self.namespace is None:
            return None
        return self.namespace.load_record(point[self.slow_indices])

    def store_record(self, point: Array, record: FlatRecord) -> None:
        """Write the record at `point`."""
        if self.namespace is not None:
            self.namespace.store_record(point[self.slow_indices], record)


@dataclass(frozen=True)
class _SlowBlockConfig:
    partition: SpeedPartition
    cache: RecordCache


class SlowBlockEvaluator:
    """Computes the slow block's records. Every rank has one, and only the root's is called.

    `configure` must be called before any evaluation.
    """

    def __init__(
        self,
        components: ComponentGraph,
        accessors: Mapping[str, LikelihoodAccessor],
        executor: MpiExecutor,
        budget: CallBudget,
        progress: ProgressReporter,
    ) -> None:
        self._components = components
        self._accessors = accessors
        self._executor = executor
        self._budget = budget
        self._progress = progress
        self._speed_tiers = get_speed_tiers(components)
        self._current_config: _SlowBlockConfig | None = None
        # This outlives the evaluation store, so that a restarted forecast recomputes nothing.
        self._results: dict[tuple, RecordOrFailure] = {}
        executor.register_tasks(
            {"configure slow block": self._set_config, "compute records": self._compute_on_rank}
        )

    def configure(self, partition: SpeedPartition, cache: RecordCache | None = None) -> None:
        """Send every rank the partition, and the disk cache if there is one."""
        if cache is None:
            cache = RecordCache(None, partition.slow_indices)
        self._executor.broadcast_task("configure slow block", _SlowBlockConfig(partition, cache))

    def add_result(self, point: Array, result: RecordOrFailure) -> None:
        """Keep in memory a result that was computed elsewhere at `point`, (n,)."""
        self._results[self._make_key(point)] = result

    def has_result(self, point: Array) -> bool:
        """Return whether this job has computed `point`, (n,), and still holds the result."""
        return self._make_key(point) in self._results

    def clear_results(self) -> None:
        """Free the results in memory, once the evaluation store holds them in compressed form."""
        self._results.clear()

    def fetch_records(self, points: Array) -> list[RecordOrFailure]:
        """Return the results at (k, n) `points`: from memory, else from disk, else computed."""
        results: list[RecordOrFailure | None] = []
        for point in points:
            result = self._results.get(self._make_key(point))
            results.append(self._config.cache.load_record(point) if result is None else result)
        missing_indices = [index for index, result in enumerate(results) if result is None]
        if missing_indices:
            computed = self.compute_records(points[missing_indices])
            for index, result in zip(missing_indices, computed):
                results[index] = result
                self.add_result(points[index], result)
        return [result for result in results if result is not None]

    def compute_records(self, points: Array, *, is_tracked: bool = True) -> list[RecordOrFailure]:
        """Compute the slow block at (k, n) `points` on all ranks, without reading any cache.

        If `is_tracked`, the points are counted, reported as progress and written to disk.
        """
        indices_by_rank = partition_points(points, self._speed_tiers, self._executor.rank_count)
        messages = [(points[indices], is_tracked, len(points)) for indices in indices_by_rank]
        results_by_rank = self._executor.map_task("compute records", messages)
        if is_tracked:
            self._budget.computed_count += len(points)
        results: list[RecordOrFailure] = [""] * len(points)
        for indices, rank_results in zip(indices_by_rank, results_by_rank):
            if isinstance(rank_results, SetupAssumptionError):
                raise rank_results
            for index, result in zip(indices, rank_results):
                results[index] = result
        return results

    @property
    def _config(self) -> _SlowBlockConfig:
        assert self._current_config is not None, "configure() has not been called."
        return self._current_config

    def _set_config(self, config: _SlowBlockConfig) -> None:
        self._current_config = config

    def _make_key(self, point: Array) -> tuple:
        """Return a key that changes with the partition and the adapters, as the records do."""
        partition = self._config.partition
        observable_flags = [
            self._accessors[name].has_observables
            for name in partition.slow_components
            if name in self._accessors
        ]
        point_key = to_point_key(point[partition.slow_indices])
        return partition.slow_components, *observable_flags, point_key

    def _compute_on_rank(
        self, message: tuple[Array, bool, int]
    ) -> list[RecordOrFailure] | SetupAssumptionError:
        """Compute this rank's points. A set-up error is returned, for the root to raise."""
        points, is_tracked, batch_size = message
        results = []
        with restore_blas_threads():
            for index, point in enumerate(points):
                start_time = clock.get_seconds()
                try:
                    result = self._compute_record(point)
                except SetupAssumptionError as error:
                    return error
                results.append(result)
                # Failures are not cached, since their cause may lie outside the model.
                if is_tracked and isinstance(result, FlatRecord):
                    self._config.cache.store_record(point, result)
                self._executor.check_errors()
                if is_tracked and mpi.is_main_process():
                    # The root's progress through its points is scaled to the whole batch.
                    count_before = index * batch_size // len(points)
                    count_after = (index + 1) * batch_size // len(points)
                    self._progress.record_work(
                        self._progress.theory_work, count_after - count_before, start_time
                    )
        return results

    def _compute_record(self, point: Array) -> RecordOrFailure:
        components = self._components
        partition = self._config.partition
        inputs = components.set_current_point(point.tolist())
        entries = {}
        for name in partition.slow_components:
            failure = components.calculate_cached(name, inputs)
            if failure:
                return failure
            entries[name] = collect_component_entries(components, self._accessors, name)
            failure = describe_non_finite(entries[name], name)
            if failure:
                return failure
        return_values = {
            call.entry_name: getattr(components.provider, call.method)(*call.args, **call.kwargs)
            for call in partition.provider_calls
        }
        return partition.build_record(entries, return_values)
