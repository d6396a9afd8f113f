"""The partition of a model into a slow block, which is cached and emulated, and a fast block."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.timed_evaluation import TimedEvaluation
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.provider_calls import ProviderCall
from cobaya_dali.cobaya_interface.model.record_entries import is_likelihood_entry
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.flat_record import FlatRecord
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.costs import CHEAP_CALL_SECONDS, EvaluationCosts

# A likelihood is slow if it takes longer than the theories, since a surrogate needs thousands of
# its calls where an emulator needs hundreds of both. That threshold is at least this many seconds.
MIN_SLOW_SECONDS = 0.01
# A component that takes more than this many seconds is always slow.
MAX_FAST_SECONDS = 0.1
# A theory may be fast if it takes under this fraction of the time of all theories. Empirical:
# mflike's foregrounds take 2% of CAMB's time.
MAX_FAST_THEORY_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class SpeedPartition:
    """The components and parameters of the slow block. All other components are fast.

    Attributes
    ----------
    slow_components : tuple of str
        In dependency order.
    slow_parameters : tuple of str
        The sampled parameters on which those depend.
    slow_indices : (s,) int array
        The indices of `slow_parameters` among all sampled parameters.
    provider_calls : tuple of ProviderCall
        The calls that fast components make of slow ones, for products that are not standard.
    seconds : dict
        Each component's time per point. It is zero if no sampled parameter affects the component.
    """

    slow_components: tuple[str, ...]
    slow_parameters: tuple[str, ...]
    slow_indices: Array
    provider_calls: tuple[ProviderCall, ...]
    seconds: dict[str, float]

    @property
    def costs(self) -> EvaluationCosts:
        """The time per point of each block."""
        slow_seconds = sum(self.seconds[name] for name in self.slow_components)
        return EvaluationCosts(slow_seconds, sum(self.seconds.values()) - slow_seconds)

    def format_summary(self) -> str:
        """Return the log line that lists each block's components with their times."""
        fast_components = [name for name in self.seconds if name not in self.slow_components]
        parameters = ", ".join(self.slow_parameters) or "no parameter"
        return (
            f"Slow, in {parameters}: {self._format_times(self.slow_components)}. "
            f"Live: {self._format_times(fast_components)}."
        )

    def _format_times(self, names: Collection[str]) -> str:
        labels = [f"{name} ({_format_duration(self.seconds[name])})" for name in names]
        return ", ".join(labels) or "none"

    def build_record(
        self,
        entries_by_component: Mapping[str, Mapping[str, Any]],
        return_values: Mapping[str, Any],
    ) -> FlatRecord:
        """Merge the slow components' entries with the `return_values` of `provider_calls`.

        Entries are sorted by name, with those of likelihoods last.
        """
        entries: dict[str, Any] = {}
        for name in self.slow_components:
            entries.update(entries_by_component[name])
        for call in self.provider_calls:
            entries[call.entry_name] = return_values[call.entry_name]
        entry_names = sorted(entries, key=lambda name: (is_likelihood_entry(name), name))
        return FlatRecord.from_entries({name: entries[name] for name in entry_names})

    def extract_record(self, evaluation: TimedEvaluation) -> FlatRecord:
        """Return the slow block's record from an evaluation of the whole model."""
        return_values = {
            entry_name: recorded_call.return_value
            for calls in evaluation.calls.values()
            for entry_name, recorded_call in calls.items()
        }
        return self.build_record(evaluation.entries, return_values)


def choose_partition(
    components: ComponentGraph,
    evaluations: Sequence[TimedEvaluation],
    measured_seconds: Mapping[str, float],
    emulate_flags: Mapping[str, bool],
) -> SpeedPartition:
    """Partition a model by its components' times.

    `emulate_flags` overrides the choice for some components: True is slow, and False is fast.
    """
    seconds = {
        name: time if components.get_sampled_parameters([name]) else 0.0
        for name, time in measured_seconds.items()
    }
    inseparable_pairs = _find_inseparable_pairs(evaluations)
    inseparable_suppliers = {supplier for _, supplier in inseparable_pairs}
    slow_by_time = _select_slow_by_time(components, seconds, inseparable_suppliers)
    slow = {name for name in components.by_name if emulate_flags.get(name, name in slow_by_time)}
    slow = _close_slow_block(components, slow, inseparable_pairs)
    conflicts = sorted(name for name in slow if not emulate_flags.get(name, True))
    if conflicts:
        raise InputError(
            f"emulate: {', '.join(conflicts)} cannot stay live, since an emulated component "
            "depends on it, or it needs a product of one that cannot be emulated. Remove its "
            "entry from `emulate`."
        )
    calls = {
        entry_name: recorded_call.call
        for consumer, recorded_calls in evaluations[0].calls.items()
        for entry_name, recorded_call in recorded_calls.items()
        if consumer not in slow and recorded_call.supplier in slow
    }
    sampled_names = list(components.model.parameterization.sampled_params())
    slow_parameters = components.get_sampled_parameters(slow)
    return SpeedPartition(
        slow_components=tuple(components.include_upstream(slow)),
        slow_parameters=tuple(slow_parameters),
        slow_indices=np.array([sampled_names.index(name) for name in slow_parameters], dtype=int),
        provider_calls=tuple(calls[entry_name] for entry_name in sorted(calls)),
        seconds=seconds,
    )


def _find_inseparable_pairs(evaluations: Sequence[TimedEvaluation]) -> set[tuple[str, str]]:
    """Return the (consumer, supplier) pairs between which no emulator can be inserted."""
    pairs = set[tuple[str, str]]()
    consumers = set[str]()
    for evaluation in evaluations:
        pairs.update(evaluation.non_numeric_dependencies)
        consumers.update(evaluation.calls)
    for consumer in consumers:
        calls_by_run = [
            evaluation.calls.get(consumer, {})
            for evaluation in evaluations
            if consumer in evaluation.seconds
        ]
        for calls in calls_by_run:
            for entry_name, recorded_call in calls.items():
                # A call whose arguments vary with the parameters has no single result to emulate.
                if not all(entry_name in other_calls for other_calls in calls_by_run):
                    pairs.add((consumer, recorded_call.supplier))
    return pairs


def _select_slow_by_time(
    components: ComponentGraph, seconds: Mapping[str, float], inseparable_suppliers: Collection[str]
) -> set[str]:
    """Return the components that are worth emulating, or all the likelihoods if there is none."""
    theory_seconds = sum(seconds[name] for name in components.theory_names)
    theory_threshold = 0.0
    if theory_seconds >= CHEAP_CALL_SECONDS:
        theory_threshold = min(MAX_FAST_THEORY_FRACTION * theory_seconds, MAX_FAST_SECONDS)
    slow = {
        name
        for name in components.theory_names
        if seconds[name] >= theory_threshold or not seconds[name]
    }
    # A quick theory is emulated too, if that is possible and adds no slow parameter.
    slow_parameters = set(components.get_sampled_parameters(slow))
    for name in components.theory_names:
        adds_no_parameter = slow_parameters >= set(components.get_sampled_parameters([name]))
        if adds_no_parameter and name not in inseparable_suppliers:
            slow.add(name)

    likelihood_threshold = CHEAP_CALL_SECONDS
    if theory_seconds:
        likelihood_threshold = np.clip(theory_seconds, MIN_SLOW_SECONDS, MAX_FAST_SECONDS)
    slow |= {name for name in components.likelihood_names if seconds[name] > likelihood_threshold}
    return slow or set(components.likelihood_names)


def _close_slow_block(
    components: ComponentGraph, slow: set[str], inseparable_pairs: Collection[tuple[str, str]]
) -> set[str]:
    """Extend `slow` by its dependencies and its inseparable consumers, until it is closed."""
    while True:
        slow = set(components.include_upstream(slow))
        consumers = {consumer for consumer, supplier in inseparable_pairs if supplier in slow}
        if consumers <= slow:
            return slow
        slow |= consumers


def _format_duration(seconds: float) -> str:
    if not seconds:
        return "fixed"
    # From 0.0995 s upwards, two significant digits of milliseconds would print as "1e+02".
    return f"{seconds:.2g} s" if seconds >= 0.0995 else f"{1000 * seconds:.2g} ms"
