"""One timed evaluation of the whole model, which records all that any partition could need."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.derived_parameters import to_derived_scalar
from cobaya_dali.cobaya_interface.model.likelihood_accessor import LikelihoodAccessor
from cobaya_dali.cobaya_interface.model.provider_calls import ProviderCall, RecordingProxy
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_parameter_entry_name,
    is_likelihood_entry,
)
from cobaya_dali.cobaya_interface.model.standard_products import (
    collect_standard_entries,
    is_standard_product,
)
from cobaya_dali.io.cache.flat_record import FlatRecord, NonNumericEntryError
from cobaya_dali.numerics import clock
from cobaya_dali.numerics.arrays import Array


class RecordedCall(NamedTuple):
    """A provider call, the name of the component that served it, and its return value."""

    supplier: str
    call: ProviderCall
    return_value: Any


@dataclass
class TimedEvaluation:
    """The results of every component at one point, (n,).

    Attributes
    ----------
    failure : str
        The message of the first component that failed, or "" on success.
    seconds : dict
        The time of each component that ran, as opposed to restoring a cached state.
    entries : dict
        The record entries of each component.
    calls : dict
        Each component's calls for products that are not standard, by entry name.
    non_numeric_dependencies : set
        The (consumer, supplier) pairs with a call whose arguments or result were not numeric.
    """

    point: Array
    failure: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    calls: dict[str, dict[str, RecordedCall]] = field(default_factory=dict)
    non_numeric_dependencies: set[tuple[str, str]] = field(default_factory=set)

    def record_call(
        self, consumer: str, supplier: str, call: ProviderCall, return_value: Any
    ) -> None:
        """Store a copy of a call that the component `consumer` made, if it is numeric."""
        try:
            FlatRecord.from_entries({"": [return_value, call.args, call.kwargs]})
        except NonNumericEntryError:
            self.non_numeric_dependencies.add((consumer, supplier))
            return
        recorded_call = copy.deepcopy(RecordedCall(supplier, call, return_value))
        self.calls.setdefault(consumer, {})[call.entry_name] = recorded_call


def run_timed_evaluation(
    components: ComponentGraph, accessors: Mapping[str, LikelihoodAccessor], point: Array
) -> TimedEvaluation:
    """Evaluate and time each component at `point`, (n,), until one fails."""
    evaluation = TimedEvaluation(point)
    inputs = components.set_current_point(point.tolist())
    for name in components.by_name:
        previous_run_count = components.run_counts[name]
        with components.override_suppliers(_build_recording_proxies(components, name, evaluation)):
            start_time = clock.get_seconds()
            evaluation.failure = components.calculate_cached(name, inputs)
            seconds = clock.get_seconds() - start_time
        if components.run_counts[name] > previous_run_count:
            evaluation.seconds[name] = seconds
        if not evaluation.failure:
            entries = copy.deepcopy(collect_component_entries(components, accessors, name))
            evaluation.entries[name] = entries
            evaluation.failure = describe_non_finite(entries, name)
        if evaluation.failure:
            break
    return evaluation


def _build_recording_proxies(
    components: ComponentGraph, consumer: str, evaluation: TimedEvaluation
) -> dict[str, RecordingProxy]:
    """Return a proxy for each requirement that is not standard, which records in `evaluation`."""
    proxies = {}
    for requirement, supplier in components.suppliers.items():
        if not is_standard_product(components.by_name[supplier], requirement):
            proxies[requirement] = RecordingProxy(
                components.provider.requirement_providers[requirement],
                partial(evaluation.record_call, consumer, supplier),
            )
    return proxies


def collect_component_entries(
    components: ComponentGraph, accessors: Mapping[str, LikelihoodAccessor], name: str
) -> dict[str, Any]:
    """Return the record entries of a component that has just run.

    They are its derived parameters, and a theory's standard products or a likelihood's results.
    """
    component = components.by_name[name]
    entries = {}
    for parameter in sorted(component.output_params):
        if not parameter.startswith("chi2__"):
            value = to_derived_scalar(parameter, component.current_derived[parameter])
            entries[get_parameter_entry_name(parameter)] = value
    for parameter in sorted(components.model.requires_derived):
        if components.suppliers.get(parameter) == name:
            supplier = components.provider.requirement_providers[parameter]
            entries.setdefault(get_parameter_entry_name(parameter), supplier.get_param(parameter))
    if name in accessors:
        return entries | accessors[name].read_entries()
    return entries | collect_standard_entries(component)


def describe_non_finite(entries: Mapping[str, Any], name: str) -> str:
    """Return a failure message if the likelihood `name` has a non-finite entry, or else ""."""
    for entry_name, value in entries.items():
        if is_likelihood_entry(entry_name) and not np.isfinite(value).all():
            return f"{name} is not finite there"
    return ""
