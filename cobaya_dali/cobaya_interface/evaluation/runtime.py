"""The objects that evaluate one Cobaya model, and the retry loop that corrects its set-up."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cobaya_dali import options
from cobaya_dali.cobaya_interface.evaluation.chunk_evaluator import ChunkEvaluator
from cobaya_dali.cobaya_interface.evaluation.fast_block import FastBlockEvaluator
from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.evaluation.slow_block import SlowBlockEvaluator
from cobaya_dali.cobaya_interface.evaluation.timed_evaluation import TimedEvaluation
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.likelihood_accessor import LikelihoodAccessor
from cobaya_dali.cobaya_interface.model.probe import get_probes, require_observable_count
from cobaya_dali.cobaya_interface.model.setup_errors import AdapterMismatchError, PartitionError
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.numerics.progress import ProgressReporter
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.measurements import LogpOnly, Measurement
from cobaya_dali.problem.priors import Priors

log = logging.getLogger("forecast")


@dataclass(frozen=True)
class SetupHistory:
    """The results of the set-up that persist when `run_with_retry` restarts a forecast.

    Attributes
    ----------
    emulate_flags : dict
        Whether a component must be slow (True) or fast (False), by the `emulate` option.
    forced_slow_names : list of str
        The components that have raised a PartitionError.
    timed_evaluations : dict
        Every timed evaluation, by the bytes of its point.
    measurements : dict
        The measurement of each likelihood, once it has been built.
    """

    emulate_flags: Mapping[str, bool]
    forced_slow_names: list[str] = field(default_factory=list)
    timed_evaluations: dict[bytes, TimedEvaluation] = field(default_factory=dict)
    measurements: dict[str, Measurement] = field(default_factory=dict)


class ModelRuntime:
    """The evaluators of one model. Every rank constructs one, which makes no theory call.

    Only the root rank calls the public methods, and only its `budget` and `history` are used.
    """

    def __init__(
        self,
        components: ComponentGraph,
        priors: Priors,
        executor: MpiExecutor,
        emulate_flags: Mapping[str, bool],
        max_calls: float,
    ) -> None:
        self.components = components
        self.priors = priors
        self.executor = executor
        self.accessors = {
            name: LikelihoodAccessor(name, components.by_name[name])
            for name in components.likelihood_names
        }
        self.budget = CallBudget(max_calls)
        self.progress = ProgressReporter()
        self.history = SetupHistory(emulate_flags)
        self.slow_block = SlowBlockEvaluator(
            components, self.accessors, executor, self.budget, self.progress
        )
        self.fast_block = FastBlockEvaluator(components, self.accessors, executor)
        self.chunk_evaluator = ChunkEvaluator(self.fast_block, executor)
        executor.register_tasks(
            {
                "drop adapter": self._drop_local_adapter,
                "create measurements": self._create_local_measurements,
                "keep only latest state": components.keep_only_latest_state,
                "get run counts": lambda _: components.run_counts,
            }
        )

    def run_with_retry[T](self, job: Callable[[], T]) -> T:
        """Run `job`. After each SetupAssumptionError, correct the set-up and run it again."""
        while True:
            try:
                return job()
            except AdapterMismatchError as error:
                self._drop_adapter(error.component_name)
            except PartitionError as error:
                self._force_slow(error)

    def count_likelihood_calls(self) -> dict[str, int]:
        """Return how often each likelihood has run, summed over all ranks."""
        counts_by_rank = self.executor.map_task("get run counts", [None] * self.executor.rank_count)
        return {name: sum(counts[name] for counts in counts_by_rank) for name in self.accessors}

    def create_measurements(
        self, mock_observables: Mapping[str, Array | None], cache_directory: Path | None
    ) -> dict[str, Measurement]:
        """Create the measurements of some likelihoods, distributed over the ranks.

        `mock_observables` has each one's observables at the mock point, or None if it has none. A
        mock probe takes them as its data.
        """
        messages = [
            (name, observables, cache_directory) for name, observables in mock_observables.items()
        ]
        rank_count = self.executor.rank_count
        messages_by_rank = [messages[rank::rank_count] for rank in range(rank_count)]
        measurements = {}
        for rank_measurements in self.executor.map_task("create measurements", messages_by_rank):
            measurements.update(rank_measurements)
        return measurements

    def _create_local_measurements(
        self, messages: list[tuple[str, Array, Path | None]]
    ) -> dict[str, Measurement]:
        return {
            name: _create_measurement(self.accessors[name], observables, cache_directory)
            for name, observables, cache_directory in messages
        }

    def _drop_adapter(self, name: str) -> None:
        log.info("The Gaussian adapter does not reproduce %s, so only its logp is used.", name)
        self.executor.broadcast_task("drop adapter", name)
        self.history.measurements.pop(name, None)

    def _drop_local_adapter(self, name: str) -> None:
        self.accessors[name].adapter = None

    def _force_slow(self, error: PartitionError) -> None:
        """Move a component to the slow block, unless that has failed before or is forbidden."""
        name = error.component_name
        history = self.history
        if name in history.forced_slow_names or not history.emulate_flags.get(name, True):
            raise InputError(f"{name} needs a theory product that cannot be emulated.") from error
        log.info(
            "%s needs a theory product that cannot be emulated, so it is emulated with the theory.",
            name,
        )
        history.forced_slow_names.append(name)
        self.executor.broadcast_task("keep only latest state", name)


def _create_measurement(
    accessor: LikelihoodAccessor, observables: Array, cache_directory: Path | None
) -> Measurement:
    if accessor.adapter is not None:
        return accessor.adapter.build_measurement(len(observables))
    if not accessor.is_probe:
        return LogpOnly()
    probe = accessor.likelihood
    probe.cache_directory = cache_directory
    measurement = probe.measurement(None if probe.fiducial is None else observables)
    if measurement.data is not None:
        require_observable_count(accessor.name, len(observables), len(measurement.data))
    return measurement.with_noise_at(observables)


def parse_emulate_option(components: ComponentGraph, option: Any) -> dict[str, bool]:
    """Return the flag of each component that the `emulate` option affects.

    A theory's helpers, such as camb.transfers, inherit its flag. A probe that reads the theory at
    its fiducial is never emulated.
    """
    values = options.parse_mapping(
        options.default_to_empty(option), list(components.by_name), "emulate"
    )
    flags = {
        name: options.parse_boolean(value, f"emulate.{name}") for name, value in values.items()
    }
    for name, probe in get_probes(components.model).items():
        if probe.has_fiducial_state:
            if flags.get(name):
                raise InputError(
                    f"emulate: {name} reads the theory at its fiducial, so it cannot be emulated. "
                    "Remove its entry from `emulate`."
                )
            flags[name] = False
    helper_flags = {}
    for name in components.theory_names:
        parent_name = name.rpartition(".")[0]
        if parent_name in flags:
            helper_flags[name] = flags[parent_name]
    return helper_flags | flags
