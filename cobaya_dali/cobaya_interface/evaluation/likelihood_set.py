"""The likelihoods of a Cobaya model, as the `LikelihoodEvaluator` of a `Problem`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.chunk_evaluator import (
    ChunkEvaluator,
    ChunkResult,
    EvaluationRequest,
)
from cobaya_dali.cobaya_interface.model.setup_errors import AdapterMismatchError
from cobaya_dali.numerics import clock
from cobaya_dali.numerics.arrays import Array, apply_in_chunks
from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.costs import CHEAP_CALL_SECONDS
from cobaya_dali.problem.evaluation_store import EvaluationStore
from cobaya_dali.problem.problem import LikelihoodTerm, OutputEmulator, OutputSource
from cobaya_dali.surrogates.emulator import TheoryEmulator

# Chunk sizes do not depend on the number of ranks, so neither does the rounding of sums. The sizes
# themselves are empirical.
# The most points in a chunk, if each needs a Python call.
POINTWISE_CHUNK_SIZE = 16
# The same for a cheap model, where a larger chunk amortizes the overhead of starting one.
CHEAP_CHUNK_SIZE = 256
# The most points in a chunk, if the emulator evaluates them all at once.
VECTORIZED_CHUNK_SIZE = 1024
# The most array elements in a chunk: 16 MB of floats.
MAX_CHUNK_ELEMENTS = 2**21
# MAX_CHUNK_ELEMENTS does not reduce a chunk below this many points.
MIN_CHUNK_SIZE = 4
# Chunks are sent to other ranks only if they take more than this many seconds in all. Empirical.
MIN_DISTRIBUTED_SECONDS = 0.03
# Progress is recorded after this many chunks per rank.
CHUNKS_PER_PROGRESS_UPDATE = 8
# An adapter's chi-square must match the likelihood's, less a constant, to this absolute tolerance
# plus the relative one below. Empirical.
ADAPTER_ABSOLUTE_TOLERANCE = 1e-3
ADAPTER_RELATIVE_TOLERANCE = 1e-6


class LikelihoodSet:
    """Evaluates `terms` on batches of points; see `LikelihoodEvaluator` for the interface."""

    def __init__(
        self,
        chunk_evaluator: ChunkEvaluator,
        terms: Sequence[LikelihoodTerm],
        budget: CallBudget,
        progress: ProgressReporter,
    ) -> None:
        fast_block = chunk_evaluator.fast_block
        self.terms = terms
        self.derived_names = fast_block.derived_names
        self.last_failure = ""
        names = [term.name for term in terms]
        self.is_vectorized = not fast_block.list_components_to_run(names, include_slow=False)
        self._chunk_evaluator = chunk_evaluator
        self._fast_block = fast_block
        self._budget = budget
        self._progress = progress
        self._base_request = EvaluationRequest(
            terms, selected_terms=terms, adapter_offsets={}, emulator=None, needs_observables=False
        )

    @property
    def direct_call_count(self) -> int:
        """The number of points evaluated with a `source` of None."""
        return self._budget.get_direct_call_count(self)

    def compute_observables(
        self,
        points: Array,
        source: OutputSource | Array,
        selected_terms: Sequence[LikelihoodTerm] | None = None,
    ) -> Array:
        """Return every term's observables, followed by the derived outputs: (k, n) -> (k, m)."""
        if selected_terms is None:
            selected_terms = self.terms
        request = replace(self._base_request, selected_terms=selected_terms, needs_observables=True)
        return self._evaluate_batch(request, points, source)[0]

    def compute_chi2_and_derived(self, points: Array, source: OutputSource | Array) -> Array:
        """Return every term's chi-square, followed by the derived outputs: (k, n) -> (k, t + j)."""
        return self._evaluate_batch(self._base_request, points, source)[1]

    def compute_observables_and_chi2(
        self, points: Array, source: OutputSource
    ) -> tuple[Array, Array]:
        """Return the results of the two methods above, from one evaluation."""
        request = replace(self._base_request, needs_observables=True)
        return self._evaluate_batch(request, points, source)

    def predict_slow_derived(self, points: Array, emulator: OutputEmulator) -> Array:
        """Return a (k, t + j) array with the emulated derived outputs, and NaN elsewhere."""
        term_count = len(self.terms)
        chi2_and_derived = np.full((len(points), term_count + len(self.derived_names)), np.nan)
        derived_columns = self._fast_block.get_derived_columns()
        if not any(derived_columns):
            return chi2_and_derived
        slow_values = points[:, self._fast_block.config.partition.slow_indices]
        feature_count = len(emulator.coefficients)
        features = apply_in_chunks(emulator.compute_features, slow_values, feature_count)
        for column, slow_columns in zip(chi2_and_derived.T[term_count:], derived_columns):
            if slow_columns is not None:
                column[:] = emulator.compute_outputs(features, slow_columns)[:, 0]
        return chi2_and_derived

    def _evaluate_batch(
        self, request: EvaluationRequest, points: Array, source: OutputSource | Array
    ) -> tuple[Array, Array]:
        """Return the two arrays of a `ChunkResult`, for any number of points."""
        if isinstance(source, EvaluationStore):
            # One request for the whole batch lets the slow block distribute it over the ranks.
            evaluations = source.fetch_evaluations(points)
            failures = (evaluation for evaluation in evaluations if isinstance(evaluation, str))
            self.last_failure = next(failures, self.last_failure)
        elif isinstance(source, TheoryEmulator):
            request = replace(request, emulator=source)
        elif source is None:
            self._budget.record_direct_calls(self, len(points))

        derived_count = len(self.derived_names)
        column_count = self.terms[-1].columns.stop + derived_count
        observables = np.empty((len(points), column_count if request.needs_observables else 0))
        chi2_and_derived = np.empty((len(points), len(self.terms) + derived_count))

        costs = self._fast_block.config.partition.costs
        seconds_per_point = costs.fast_seconds + (costs.slow_seconds if source is None else 0)
        chunk_size = self._choose_chunk_size(request, source, seconds_per_point)
        chunks = [slice(start, start + chunk_size) for start in range(0, len(points), chunk_size)]
        rank_count = self._chunk_evaluator.executor.rank_count
        group_size = CHUNKS_PER_PROGRESS_UPDATE * rank_count
        for group_start in range(0, len(chunks), group_size):
            group = chunks[group_start : group_start + group_size]
            start_time = clock.get_seconds()
            group_seconds = len(group) * chunk_size * seconds_per_point
            distribute = (
                rank_count > 1 and len(group) > 1 and group_seconds > MIN_DISTRIBUTED_SECONDS
            )
            results = self._evaluate_chunks(request, points, source, group, distribute=distribute)
            for rows, result in zip(group, results):
                observables[rows] = result.observables
                chi2_and_derived[rows] = result.chi2_and_derived
                self.last_failure = result.last_failure or self.last_failure
            if source is None or not self.is_vectorized:
                point_count = len(points[group[0].start : group[-1].stop])
                self._progress.record_work(self._progress.likelihood_work, point_count, start_time)

        if request.needs_observables:
            is_exact = source is None or isinstance(source, EvaluationStore)
            self._verify_adapters(request, observables, chi2_and_derived, is_exact=is_exact)
        return observables, chi2_and_derived

    def _evaluate_chunks(
        self,
        request: EvaluationRequest,
        points: Array,
        source: OutputSource | Array,
        chunks: list[slice],
        *,
        distribute: bool,
    ) -> list[ChunkResult]:
        """Evaluate those slices of `points`. Only the root has stored or given slow outputs."""
        evaluate_chunk = self._chunk_evaluator.evaluate_chunk
        if isinstance(source, EvaluationStore):
            return [
                evaluate_chunk(request, points[rows], source(points[rows]), strict=True)
                for rows in chunks
            ]
        if isinstance(source, np.ndarray):
            return [evaluate_chunk(request, points[rows], source[rows]) for rows in chunks]
        if distribute:
            point_chunks = [points[rows] for rows in chunks]
            return self._chunk_evaluator.distribute_chunks(request, point_chunks)
        return [evaluate_chunk(request, points[rows]) for rows in chunks]

    def _choose_chunk_size(
        self, request: EvaluationRequest, source: OutputSource | Array, seconds_per_point: float
    ) -> int:
        is_cheap = source is None and seconds_per_point < CHEAP_CALL_SECONDS
        max_size = CHEAP_CHUNK_SIZE if is_cheap else POINTWISE_CHUNK_SIZE
        if self.is_vectorized and request.emulator is not None:
            is_quadratic = all(term.measurement.is_quadratic for term in self.terms)
            if is_quadratic and not request.needs_observables:
                # The emulator reduces each long term to a quadratic form, which needs no memory.
                return VECTORIZED_CHUNK_SIZE
            max_size = VECTORIZED_CHUNK_SIZE
        row_size = max(self._fast_block.config.schema.vector_size, self.terms[-1].columns.stop)
        return int(np.clip(MAX_CHUNK_ELEMENTS // row_size, MIN_CHUNK_SIZE, max_size))

    def _verify_adapters(
        self,
        request: EvaluationRequest,
        observables: Array,
        chi2_and_derived: Array,
        *,
        is_exact: bool,
    ) -> None:
        """Raise AdapterMismatchError unless each adapter matches its `logp` up to a constant.

        The first finite point sets that constant. A slow term is checked only if `is_exact`.
        """
        for logp_chi2, term in zip(chi2_and_derived.T, self.terms):
            has_adapter = self._fast_block.accessors[term.name].adapter is not None
            if not has_adapter or not request.is_selected(term):
                continue
            if term.is_emulated and not is_exact:
                continue
            adapter_chi2 = term.measurement.chi2(observables[:, term.columns])
            differences = logp_chi2 - adapter_chi2
            is_finite = np.isfinite(differences)
            if not is_finite.any():
                continue
            differences = differences[is_finite]
            offsets = self._base_request.adapter_offsets
            if term.name not in offsets:
                # A new dictionary makes the request differ, so that it is sent to the other ranks.
                offsets = offsets | {term.name: float(differences[0])}
                self._base_request = replace(self._base_request, adapter_offsets=offsets)
            magnitudes = np.abs(adapter_chi2[is_finite])
            tolerances = ADAPTER_ABSOLUTE_TOLERANCE + ADAPTER_RELATIVE_TOLERANCE * magnitudes
            if (np.abs(differences - offsets[term.name]) > tolerances).any():
                raise AdapterMismatchError(term.name)
