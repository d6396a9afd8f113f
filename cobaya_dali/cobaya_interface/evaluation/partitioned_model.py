"""The stages of the set-up that partition a profiled model, and evaluate its start point."""

import logging
from dataclasses import dataclass

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.evaluation.fast_block import FastBlockConfig
from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition, choose_partition
from cobaya_dali.cobaya_interface.evaluation.profiling import ComponentProfile
from cobaya_dali.cobaya_interface.evaluation.runtime import ModelRuntime
from cobaya_dali.cobaya_interface.evaluation.slow_block import RecordCache
from cobaya_dali.cobaya_interface.evaluation.slow_outputs import (
    SlowOutputPipeline,
    verify_proxy_outputs,
)
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.record_entries import get_observables_entry_name
from cobaya_dali.io.cache.flat_record import FlatRecord, RecordSchema
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.evaluation_store import EvaluationStore
from cobaya_dali.problem.priors import Priors
from cobaya_dali.problem.problem import make_failure_error

log = logging.getLogger("forecast")

NON_FINITE_LIKELIHOOD_MESSAGE = "a likelihood is not finite there"


@dataclass(frozen=True, eq=False)
class PartitionedModel:
    """A model that is ready to be evaluated, for one attempt at a forecast.

    Attributes
    ----------
    output_pipeline : SlowOutputPipeline
        Supplies the new evaluations of `store`.
    start_point : (n,) array
        The first candidate start point at which the model succeeds.
    """

    runtime: ModelRuntime
    partition: SpeedPartition
    cache: RecordCache
    output_pipeline: SlowOutputPipeline
    store: EvaluationStore
    start_point: Array

    @property
    def model(self) -> Model:
        """The Cobaya model."""
        return self.runtime.components.model

    @property
    def components(self) -> ComponentGraph:
        """The model's theories and likelihoods."""
        return self.runtime.components

    @property
    def priors(self) -> Priors:
        """The priors of the sampled parameters."""
        return self.runtime.priors

    @property
    def schema(self) -> RecordSchema:
        """The schema of the slow block's uncompressed output vectors."""
        return self.output_pipeline.schema

    def preload_record(self, point: Array, record: FlatRecord) -> None:
        """Add another run's record at `point`, (n,), to the store without charging the budget."""
        self.store.add_evaluation(point, self.output_pipeline.convert_record(record))

    def create_untracked_store(self) -> EvaluationStore:
        """Return an empty store for a cheap theory, whose evaluations are not counted or cached."""
        return EvaluationStore(
            self.partition.slow_indices, self.output_pipeline.compute_untracked_outputs
        )


def partition_model(runtime: ModelRuntime, profile: ComponentProfile) -> SpeedPartition:
    """Choose the slow block, configure the evaluators for it, and verify the provider proxy."""
    history = runtime.history
    emulate_flags = {**history.emulate_flags, **dict.fromkeys(history.forced_slow_names, True)}
    partition = choose_partition(
        runtime.components, profile.evaluations, profile.seconds, emulate_flags
    )
    log.info("%s", partition.format_summary())

    # An evaluation from an earlier attempt may hold the observables of a dropped adapter.
    for evaluation in profile.evaluations:
        for name, accessor in runtime.accessors.items():
            if not accessor.has_observables:
                evaluation.entries[name].pop(get_observables_entry_name(name), None)

    schema = RecordSchema(partition.extract_record(profile.first_evaluation).structure)
    runtime.fast_block.set_local_config(FastBlockConfig(partition, schema))
    verify_proxy_outputs(runtime, partition, profile.first_evaluation)

    runtime.slow_block.configure(partition)
    for evaluation in history.timed_evaluations.values():
        if not evaluation.failure:
            runtime.slow_block.add_result(evaluation.point, partition.extract_record(evaluation))
    return partition


def initialize_model(
    runtime: ModelRuntime,
    profile: ComponentProfile,
    partition: SpeedPartition,
    cache: RecordCache,
    start_points: Array,
) -> PartitionedModel:
    """Create the evaluation store, and find the first of (k, n) `start_points` that succeeds."""
    budget = runtime.budget
    budget.start_attempt()
    pipeline = SlowOutputPipeline(runtime, partition, profile.first_evaluation)
    store = EvaluationStore(partition.slow_indices, pipeline.fetch_outputs, budget)

    progress = runtime.progress
    progress.theory_work.completed_count = budget.evaluation_count
    progress.theory_work.profiled_seconds = partition.costs.slow_seconds
    progress.likelihood_work.profiled_seconds = partition.costs.fast_seconds

    for point in start_points:
        timed_evaluation = runtime.history.timed_evaluations.get(point.tobytes())
        if timed_evaluation is not None and timed_evaluation.failure:
            store.last_failure = timed_evaluation.failure
            continue
        evaluation = store.fetch_evaluations(point[None])[0]
        if isinstance(evaluation, str):
            if timed_evaluation is not None:
                store.last_failure = timed_evaluation.failure
            continue
        runtime.fast_block.configure(FastBlockConfig(partition, pipeline.schema))
        failure = _find_fast_block_failure(runtime, point, store(point[None]))
        if not failure:
            return PartitionedModel(runtime, partition, cache, pipeline, store, point)
        store.last_failure = failure
    raise make_failure_error(store.last_failure, runtime.priors.names, start_points[0])


def _find_fast_block_failure(runtime: ModelRuntime, point: Array, slow_outputs: Array) -> str:
    """Return the fast block's failure message at `point`, (n,), or "" if all is finite."""
    outputs = runtime.fast_block.evaluate_points(point[None], slow_outputs, list(runtime.accessors))
    if outputs.last_failure:
        return outputs.last_failure
    arrays = [*outputs.chi2.values(), *outputs.observables.values()]
    is_finite = all(np.isfinite(array).all() for array in arrays)
    return "" if is_finite else NON_FINITE_LIKELIHOOD_MESSAGE
