"""Evaluation of likelihood terms on chunks of points, which the root distributes over MPI ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.fast_block import FastBlockEvaluator, LikelihoodOutputs
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.model.probe import require_observable_count
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_chi2_entry_name,
    get_observables_entry_name,
)
from cobaya_dali.cobaya_interface.model.setup_errors import SetupAssumptionError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.problem import LikelihoodTerm
from cobaya_dali.surrogates.emulator import TheoryEmulator


@dataclass(frozen=True)
class EvaluationRequest:
    """What to evaluate at each point of a batch.

    Attributes
    ----------
    terms : sequence of LikelihoodTerm
        The terms that have columns in the result.
    selected_terms : sequence of LikelihoodTerm
        The terms that are evaluated. The columns of the others are zero.
    adapter_offsets : dict
        For each adapted likelihood, the chi-square of its `logp` minus that of its adapter.
    emulator : TheoryEmulator or None
        The source of the slow outputs, unless they come with the points or are computed directly.
    needs_observables : bool
        Whether to return observables as well as chi-squares.
    """

    terms: Sequence[LikelihoodTerm]
    selected_terms: Sequence[LikelihoodTerm]
    adapter_offsets: dict[str, float]
    emulator: TheoryEmulator | None
    needs_observables: bool

    def is_selected(self, term: LikelihoodTerm) -> bool:
        """Return whether `term` is one of `selected_terms`."""
        return any(term is selected_term for selected_term in self.selected_terms)

    def is_identical_to(self, other: EvaluationRequest) -> bool:
        """Return whether every field is the same object in `other`."""
        return all(
            getattr(self, field.name) is getattr(other, field.name) for field in fields(self)
        )


@dataclass(frozen=True)
class ChunkResult:
    """The results at k points, with a row of NaN for each failed point.

    Attributes
    ----------
    observables : (k, m) array
        Every term's observables, followed by the derived outputs; (k, 0) if not requested.
    chi2_and_derived : (k, t + j) array
        Every term's chi-square, followed by the derived outputs.
    last_failure : str
        The message of a failure in this chunk, or "".
    """

    observables: Array
    chi2_and_derived: Array
    last_failure: str


class ChunkEvaluator:
    """Evaluates chunks of points. Every rank has one."""

    def __init__(self, fast_block: FastBlockEvaluator, executor: MpiExecutor) -> None:
        self.fast_block = fast_block
        self.executor = executor
        self._request: EvaluationRequest | None = None
        executor.register_tasks(
            {"set request": self._set_request, "evaluate chunks": self._evaluate_on_rank}
        )

    def evaluate_chunk(
        self,
        request: EvaluationRequest,
        points: Array,
        slow_outputs: Array | None = None,
        *,
        strict: bool = False,
    ) -> ChunkResult:
        """Evaluate (k, n) `points` on this rank, given their `slow_outputs` if those are known."""
        fast_block = self.fast_block
        config = fast_block.config
        emulator = request.emulator
        needs_observables = request.needs_observables
        names = [term.name for term in request.selected_terms]
        if emulator is not None:
            features = emulator.compute_features(points[:, config.partition.slow_indices])
            columns = slice(None) if needs_observables else config.product_columns
            slow_outputs = emulator.compute_outputs(features, columns)
        outputs = fast_block.evaluate_points(
            points, slow_outputs, names, use_adapters=needs_observables, strict=strict
        )
        if slow_outputs is not None and (emulator is None or needs_observables):
            fast_block.add_slow_likelihoods(outputs, slow_outputs, names)
        for term in request.selected_terms:
            if emulator is not None and term.is_emulated:
                columns = config.schema.columns[_get_term_entry_name(term)]
                chi2 = emulator.compute_chi2(features, columns, term.measurement)
                outputs.chi2[term.name] = chi2 + request.adapter_offsets.get(term.name, 0)
        return _assemble_result(request, outputs)

    def distribute_chunks(
        self, request: EvaluationRequest, chunks: list[Array]
    ) -> list[ChunkResult]:
        """Evaluate `chunks` of points on all ranks, round-robin, and return results in order."""
        # A request can hold a large emulator, so it is sent only when it changes.
        if self._request is None or not request.is_identical_to(self._request):
            self.executor.broadcast_task("set request", request)
            # The root received a copy too, which would fail the next identity test.
            self._request = request
        rank_count = self.executor.rank_count
        chunks_by_rank = [chunks[rank::rank_count] for rank in range(rank_count)]
        results_by_rank = self.executor.map_task("evaluate chunks", chunks_by_rank)
        results = []
        for index in range(len(chunks)):
            rank_results = results_by_rank[index % rank_count]
            if isinstance(rank_results, SetupAssumptionError):
                raise rank_results
            results.append(rank_results[index // rank_count])
        return results

    def _set_request(self, request: EvaluationRequest) -> None:
        self._request = request

    def _evaluate_on_rank(self, chunks: list[Array]) -> list[ChunkResult] | SetupAssumptionError:
        """Evaluate this rank's chunks. A set-up error is returned, for the root to raise."""
        assert self._request is not None
        try:
            return [self.evaluate_chunk(self._request, points) for points in chunks]
        except SetupAssumptionError as error:
            return error


def _get_term_entry_name(term: LikelihoodTerm) -> str:
    """Return the record entry to which a slow term's measurement applies."""
    if term.is_logp_only:
        return get_chi2_entry_name(term.name)
    return get_observables_entry_name(term.name)


def _assemble_result(request: EvaluationRequest, outputs: LikelihoodOutputs) -> ChunkResult:
    """Arrange the likelihoods' outputs in the columns of their terms."""
    failed_mask = outputs.failed_mask
    point_count = len(failed_mask)
    last_failure = outputs.last_failure
    chi2 = np.zeros((point_count, len(request.terms)))
    observable_count = request.terms[-1].columns.stop if request.needs_observables else 0
    observables = np.zeros((point_count, observable_count))
    for term_chi2, term in zip(chi2.T, request.terms):
        if not request.is_selected(term):
            continue
        term_observables = outputs.observables.get(term.name)
        if term_observables is not None:
            expected_count = term.columns.stop - term.columns.start
            require_observable_count(term.name, term_observables.shape[1], expected_count)
        term_chi2[:] = outputs.chi2.get(term.name, np.nan)
        if term.name not in outputs.chi2 and term_observables is not None:
            with np.errstate(all="ignore"):
                term_chi2[:] = term.measurement.chi2(term_observables)
        if not np.isfinite(term_chi2[~failed_mask]).all():
            last_failure = f"{term.name} is not finite there"
        if request.needs_observables and term.is_logp_only:
            observables[:, term.columns.start] = term_chi2
        elif request.needs_observables:
            observables[:, term.columns] = np.nan if term_observables is None else term_observables
            if term.name in outputs.chi2:
                # A likelihood may reject a point at which its observables are finite.
                observables[~np.isfinite(outputs.chi2[term.name]), term.columns] = np.nan
    chi2_and_derived = np.hstack([chi2, outputs.derived])
    if request.needs_observables:
        observables = np.hstack([observables, outputs.derived])
    observables[failed_mask] = np.nan
    chi2_and_derived[failed_mask] = np.nan
    return ChunkResult(observables, chi2_and_derived, last_failure)
