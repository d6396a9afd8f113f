"""Evaluation of the fast components on one rank, given exact or emulated slow outputs."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.mpi_executor import MpiExecutor
from cobaya_dali.cobaya_interface.evaluation.partition import SpeedPartition
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.derived_parameters import to_derived_scalar
from cobaya_dali.cobaya_interface.model.likelihood_accessor import LikelihoodAccessor
from cobaya_dali.cobaya_interface.model.provider_proxy import MissingProductError, ProviderProxy
from cobaya_dali.cobaya_interface.model.record_entries import (
    get_chi2_entry_name,
    get_observables_entry_name,
    get_parameter_entry_name,
    is_likelihood_entry,
)
from cobaya_dali.cobaya_interface.model.setup_errors import PartitionError
from cobaya_dali.errors import InputError
from cobaya_dali.io.cache.flat_record import RecordSchema
from cobaya_dali.log_filters import suppress_logging
from cobaya_dali.numerics.arrays import Array


@dataclass
class LikelihoodOutputs:
    """The results of some likelihoods at k points.

    Attributes
    ----------
    derived : (k, j) array
        The derived parameters that components output.
    failed_mask : (k,) bool array
        The points at which a component failed.
    last_failure : str
        The message of the last failure in the fast block.
    observables : dict of (k, m) arrays
        By likelihood name.
    chi2 : dict of (k,) arrays
        The chi-square from each likelihood's `logp`. Probes have none.
    """

    derived: Array
    failed_mask: Array
    last_failure: str = ""
    observables: dict[str, Array] = field(default_factory=dict)
    chi2: dict[str, Array] = field(default_factory=dict)

    def set_observables(self, name: str, point_index: int, values: Array) -> None:
        """Store the observables of the likelihood `name` at one point."""
        if name not in self.observables:
            self.observables[name] = np.full((len(self.failed_mask), len(values)), np.nan)
        expected_count = self.observables[name].shape[1]
        if len(values) != expected_count:
            raise InputError(
                f"The number of {name}'s observables changes from one point to another: "
                f"{expected_count}, then {len(values)}."
            )
        self.observables[name][point_index] = values


@dataclass(frozen=True)
class FastBlockConfig:
    """The partition, and the schema of the slow outputs that the fast block receives."""

    partition: SpeedPartition
    schema: RecordSchema

    @property
    def product_columns(self) -> slice:
        """The columns of the theories' products, which precede those of slow likelihoods."""
        likelihood_starts = [
            columns.start
            for entry_name, columns in self.schema.columns.items()
            if is_likelihood_entry(entry_name)
        ]
        return slice(0, min(likelihood_starts, default=self.schema.vector_size))


class FastBlockEvaluator:
    """Runs the fast components unchanged, with a `ProviderProxy` in place of the slow ones.

    Every rank has one. `configure` or `set_local_config` must be called before any evaluation.

    Attributes
    ----------
    derived_names : list of str
        The j parameters, other than chi-squares, that components output.
    probes_with_fiducial_state : set of str
        The probes that have been given a state from the theory at their fiducial.
    """

    def __init__(
        self,
        components: ComponentGraph,
        accessors: Mapping[str, LikelihoodAccessor],
        executor: MpiExecutor,
    ) -> None:
        self.accessors = accessors
        self.derived_names = [
            name for name in components.model.output_params if not name.startswith("chi2__")
        ]
        self.probes_with_fiducial_state = set[str]()
        self._components = components
        self._executor = executor
        self._current_config: FastBlockConfig | None = None
        self._proxies: dict[str, ProviderProxy] = {}
        self._proxy_state: dict[Any, Any] = {}
        executor.register_tasks(
            {
                "configure fast block": self.set_local_config,
                "set fiducial states": self._set_local_fiducial_states,
            }
        )

    @property
    def config(self) -> FastBlockConfig:
        """The current partition and schema."""
        assert self._current_config is not None, "configure() has not been called."
        return self._current_config

    def configure(self, config: FastBlockConfig) -> None:
        """Set the partition and the schema on every rank."""
        self._executor.broadcast_task("configure fast block", config)

    def set_local_config(self, config: FastBlockConfig) -> None:
        """Set the partition and the schema on this rank."""
        self._current_config = config
        proxy = ProviderProxy(config.schema, lambda: self._proxy_state)
        self._proxies = {
            requirement: proxy
            for requirement, supplier in self._components.suppliers.items()
            if supplier in config.partition.slow_components
        }

    def read_fiducial_states(self) -> dict[str, Any]:
        """Call `read_fiducial` of each probe that has it, at the last point that was evaluated.

        That evaluation must have been given the slow outputs.
        """
        states = {}
        with self._components.override_suppliers(self._proxies):
            for name, accessor in self.accessors.items():
                probe = accessor.likelihood
                if accessor.is_probe and probe.has_fiducial_state:
                    states[name] = probe.read_fiducial(**probe.current_state["params"])
        return states

    def set_fiducial_states(self, states: Mapping[str, Any]) -> None:
        """Give the probes on every rank their results of `read_fiducial`, by name."""
        self._executor.broadcast_task("set fiducial states", states)

    def _set_local_fiducial_states(self, states: Mapping[str, Any]) -> None:
        self.probes_with_fiducial_state = set(states)
        for name, state in states.items():
            self.accessors[name].likelihood.fiducial_state = state

    def list_components_to_run(
        self, likelihood_names: Sequence[str], *, include_slow: bool
    ) -> list[str]:
        """Return the components that those likelihoods and all derived parameters need."""
        components = self._components
        required = components.include_upstream([*likelihood_names, *components.theory_names])
        slow_components = self.config.partition.slow_components
        return [name for name in required if include_slow or name not in slow_components]

    def evaluate_points(
        self,
        points: Array,
        slow_outputs: Array | None,
        likelihood_names: Sequence[str],
        *,
        use_adapters: bool = False,
        strict: bool = False,
    ) -> LikelihoodOutputs:
        """Evaluate the likelihoods `likelihood_names` at (k, n) `points`.

        Parameters
        ----------
        slow_outputs : (k, m) array or None
            The slow block's outputs at each point. With None, the slow components are run too.
            Otherwise the slow likelihoods are left out; see `add_slow_likelihoods`.
        use_adapters : bool
            Whether to read the observables of adapted likelihoods. Those of probes are always read.
        strict : bool
            Whether an error that would stop Cobaya propagates. Otherwise it only fails its point,
            since a mode search visits points that no chain would.
        """
        results = self._initialize_results(len(points), slow_outputs)
        component_names = self.list_components_to_run(
            likelihood_names, include_slow=slow_outputs is None
        )
        if not component_names:
            return results
        accessors = [self.accessors[name] for name in likelihood_names if name in component_names]
        observed_accessors = []
        for accessor in accessors:
            if not accessor.is_probe:
                results.chi2[accessor.name] = np.full(len(points), np.nan)
            if accessor.is_probe or (use_adapters and accessor.has_observables):
                observed_accessors.append(accessor)
        components = [self._components.by_name[name] for name in component_names]
        derived_sources = [
            (column, name, component)
            for component in components
            for column, name in zip(results.derived.T, self.derived_names)
            if name in component.output_params
        ]
        proxy_context = (
            contextlib.nullcontext()
            if slow_outputs is None
            else self._components.override_suppliers(self._proxies)
        )
        suppressed_level = logging.NOTSET if strict else logging.ERROR
        with proxy_context, np.errstate(all="ignore"), suppress_logging(suppressed_level):
            for index, point in enumerate(points.tolist()):
                if results.failed_mask[index]:
                    continue
                self._proxy_state = {} if slow_outputs is None else {"outputs": slow_outputs[index]}
                failure = self._run_components(component_names, point, strict=strict)
                if failure:
                    results.failed_mask[index] = True
                    results.last_failure = failure
                    continue
                for name, column in results.chi2.items():
                    column[index] = self.accessors[name].read_chi2()
                for accessor in observed_accessors:
                    results.set_observables(accessor.name, index, accessor.read_observables())
                for column, name, component in derived_sources:
                    column[index] = to_derived_scalar(name, component.current_derived[name])
        return results

    def add_slow_likelihoods(
        self, results: LikelihoodOutputs, slow_outputs: Array, likelihood_names: Sequence[str]
    ) -> None:
        """Add to `results` the slow likelihoods' columns of `slow_outputs`, (k, m)."""
        columns_by_entry = self.config.schema.columns
        for name in likelihood_names:
            observable_columns = columns_by_entry.get(get_observables_entry_name(name))
            if observable_columns is not None:
                results.observables[name] = slow_outputs[:, observable_columns]
            chi2_columns = columns_by_entry.get(get_chi2_entry_name(name))
            if chi2_columns is not None:
                results.chi2[name] = slow_outputs[:, chi2_columns.start]

    def get_derived_columns(self) -> list[slice | None]:
        """Return where each of `derived_names` is in the slow outputs, or None if it is fast."""
        columns_by_entry = self.config.schema.columns
        return [columns_by_entry.get(get_parameter_entry_name(name)) for name in self.derived_names]

    def _initialize_results(
        self, point_count: int, slow_outputs: Array | None
    ) -> LikelihoodOutputs:
        """Return results that hold only the slow block's failures and derived parameters."""
        derived = np.full((point_count, len(self.derived_names)), np.nan)
        if slow_outputs is None:
            return LikelihoodOutputs(derived, np.zeros(point_count, dtype=bool))
        failed_mask = np.isnan(slow_outputs).all(axis=1) & bool(slow_outputs.shape[1])
        for column, slow_columns in zip(derived.T, self.get_derived_columns()):
            if slow_columns is not None:
                column[:] = slow_outputs[:, slow_columns.start]
        return LikelihoodOutputs(derived, failed_mask)

    def _run_components(self, names: Sequence[str], point: list[float], *, strict: bool) -> str:
        """Run the components `names` in order. Return the first failure message, or ""."""
        inputs = self._components.set_current_point(point)
        for name in names:
            try:
                failure = self._components.calculate(name, inputs, strict=strict)
            except MissingProductError as error:
                raise PartitionError(name) from error
            if failure:
                return failure
        return ""
