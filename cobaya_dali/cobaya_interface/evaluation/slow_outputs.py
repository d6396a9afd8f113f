"""Conversion of the slow block's records to the output vectors of an `EvaluationStore`."""

from collections.abc import Mapping

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition
from cobaya_dali.cobaya_interface.evaluation.runtime import ModelRuntime
from cobaya_dali.cobaya_interface.evaluation.slow_block import RecordOrFailure
from cobaya_dali.cobaya_interface.evaluation.timed_evaluation import TimedEvaluation
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_chi2_entry_name,
    get_observables_entry_name,
)
from cobaya_dali.cobaya_interface.model.setup_errors import PartitionError
from cobaya_dali.cobaya_interface.model.system_errors import is_system_error
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.flat_record import FlatRecord, NonNumericEntryError, RecordSchema
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.compression import CompressedGaussian
from cobaya_dali.problem.evaluation_store import OutputsOrFailure

# A likelihood's results from the provider proxy and from the theory must agree to this tolerance.
# Empirical: it allows for rounding only.
PROXY_TOLERANCE = 1e-7
# The proxy is verified again after this many batches, each of which changes the theory's state.
VERIFIED_BATCH_COUNT = 3
# With compression, each rank computes this many full records at a time, to bound memory.
MAX_UNCOMPRESSED_RECORDS_PER_RANK = 4


class SlowOutputPipeline:
    """Fetches records, conforms them to the schema of the first, and optionally compresses them.

    `timed_evaluation` is a successful evaluation of the whole model, which verifies the proxy.
    """

    def __init__(
        self, runtime: ModelRuntime, partition: SpeedPartition, timed_evaluation: TimedEvaluation
    ) -> None:
        self._runtime = runtime
        self._partition = partition
        self._timed_evaluation = timed_evaluation
        self._schema: RecordSchema | None = None
        self._reference_vector = np.empty(0)
        self._compressors: Mapping[str, CompressedGaussian] = {}
        self._remaining_verifications = VERIFIED_BATCH_COUNT

    @property
    def schema(self) -> RecordSchema:
        """The schema of the uncompressed vectors, which the first successful record sets."""
        assert self._schema is not None, "No record has been converted."
        return self._schema

    def fetch_outputs(self, points: Array) -> list[OutputsOrFailure]:
        """Return the output vector, or the failure message, at each of the (k, n) `points`."""
        runtime = self._runtime
        slow_block = runtime.slow_block
        # Points that the set-up computed have been charged already, and must not be charged twice.
        runtime.budget.extend_limit(sum(map(slow_block.has_result, points)))
        if not self._compressors:
            outputs = [self.convert_record(record) for record in slow_block.fetch_records(points)]
            if self._remaining_verifications:
                self._remaining_verifications -= 1
                verify_proxy_outputs(runtime, self._partition, self._timed_evaluation)
            return outputs
        outputs = []
        batch_size = MAX_UNCOMPRESSED_RECORDS_PER_RANK * runtime.executor.rank_count
        for start in range(0, len(points), batch_size):
            batch = points[start : start + batch_size]
            outputs.extend(map(self.convert_record, slow_block.fetch_records(batch)))
            slow_block.clear_results()
        return outputs

    def compute_untracked_outputs(self, points: Array) -> list[OutputsOrFailure]:
        """Compute outputs at (k, n) `points` without counting or caching them."""
        records = self._runtime.slow_block.compute_records(points, is_tracked=False)
        return [self.convert_record(record) for record in records]

    def convert_record(self, record: RecordOrFailure) -> OutputsOrFailure:
        """Return a record's output vector, or a failure message if no output is finite.

        Individual NaNs are kept, and fail only a likelihood that reads them.
        """
        if isinstance(record, str):
            return record
        if self._schema is None:
            self._schema = RecordSchema(record.structure)
            self._reference_vector = record.vector
        vector = self._conform_record(record)
        if len(vector) and not np.isfinite(vector).any():
            return "the theory is not finite there"
        return self.compress_vector(vector).vector if self._compressors else vector

    def enable_compression(self, compressors: Mapping[str, CompressedGaussian]) -> None:
        """From now on, compress the observables of each likelihood in `compressors`."""
        self._compressors = compressors

    def compress_vector(self, vector: Array) -> FlatRecord:
        """Return the record of an uncompressed `vector`, with compressed observables."""
        entries = {name: self.schema.extract_entry(name, vector) for name in self.schema.columns}
        for likelihood_name, compressor in self._compressors.items():
            entry_name = get_observables_entry_name(likelihood_name)
            entries[entry_name] = compressor.compress_observables(entries[entry_name])
        return FlatRecord.from_entries(entries)

    def _conform_record(self, record: FlatRecord) -> Array:
        try:
            return self.schema.conform_record(record, self._reference_vector)
        except NonNumericEntryError as error:
            (entry_name,) = error.args
            # A product of varying size need not be stored if its consumer is slow too.
            for consumer, calls in self._timed_evaluation.calls.items():
                if entry_name in calls and consumer not in self._partition.slow_components:
                    raise PartitionError(consumer) from error
            raise InputError(
                f"The size of the {entry_name} changes from one point to another."
            ) from error


def verify_proxy_outputs(
    runtime: ModelRuntime, partition: SpeedPartition, evaluation: TimedEvaluation
) -> None:
    """Raise PartitionError unless each fast likelihood reproduces `evaluation` through the proxy.

    A likelihood that reads the theory object directly fails once that has computed another point.
    """
    fast_block = runtime.fast_block
    record = partition.extract_record(evaluation)
    if record.structure != fast_block.config.schema.structure:
        return
    runtime.components.clear_current_states(partition.slow_components)
    for name, accessor in runtime.accessors.items():
        # A probe's prediction changes once it has its fiducial state.
        if name in partition.slow_components or name in fast_block.probes_with_fiducial_state:
            continue
        try:
            outputs = fast_block.evaluate_points(
                evaluation.point[None], record.vector[None], [name]
            )
        except Exception as error:
            if is_system_error(error):
                raise
            # The likelihood succeeded here on the theory's products, so the proxy caused this.
            raise PartitionError(name) from error
        if accessor.is_probe:
            actual = outputs.observables.get(name, [np.nan])[0]
            expected = evaluation.entries[name][get_observables_entry_name(name)]
            absolute_tolerance = 0.0
        else:
            actual = outputs.chi2.get(name, [np.nan])[0]
            expected = evaluation.entries[name][get_chi2_entry_name(name)]
            absolute_tolerance = PROXY_TOLERANCE
        if np.shape(actual) != np.shape(expected):
            raise PartitionError(name)
        if not np.allclose(actual, expected, rtol=PROXY_TOLERANCE, atol=absolute_tolerance):
            raise PartitionError(name)
