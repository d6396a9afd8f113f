"""The dependency graph of a Cobaya model's components, and their evaluation one at a time."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cobaya.log import always_stop_exceptions
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.cobaya_internals import (
    get_component_order,
    get_indirect_inputs,
    get_upstream_components,
    set_current_state,
)
from cobaya_dali.cobaya_interface.model.system_errors import is_system_error
from cobaya_dali.errors import ForecastError, InputError

# The states cached per slow component: enough for the stencil's center and the line on which noise
# is measured. Each takes 30 MB for CAMB.
MAX_CACHED_STATES = 8


class ComponentGraph:
    """The theories and likelihoods of a model, with their dependencies.

    Attributes
    ----------
    by_name : dict
        Every component, in dependency order.
    suppliers : dict
        The name of the component that meets each requirement.
    run_counts : Counter
        How often each component's `calculate` has run on this MPI rank.
    """

    def __init__(self, model: Model) -> None:
        duplicate_names = set(model.theory) & set(model.likelihood)
        if duplicate_names:
            raise InputError(
                f"A theory and a likelihood are both named {min(duplicate_names)}: rename one."
            )
        self.model = model
        self.provider = model.provider
        named_components = (*model.theory.items(), *model.likelihood.items())
        names_by_id = {id(component): name for name, component in named_components}
        self.by_name = {
            names_by_id[id(component)]: component for component in get_component_order(model)
        }
        self.theory_names = [name for name in self.by_name if name in model.theory]
        self.likelihood_names = [name for name in model.likelihood if name in self.by_name]
        self.suppliers = self._find_suppliers()
        self.run_counts = Counter[str]()
        self._indirect_inputs = {
            name: get_indirect_inputs(model, component) for name, component in self.by_name.items()
        }
        self._upstream_names = {
            name: {names_by_id[id(other)] for other in get_upstream_components(model, component)}
            for name, component in self.by_name.items()
        }
        self._sampled_names = {name: self.get_sampled_parameters([name]) for name in self.by_name}
        # A least-recently-used cache for each component, keyed by its sampled parameters.
        self._cached_states: dict[str, dict[tuple, Any]] = {name: {} for name in self.by_name}
        self._cache_sizes = dict.fromkeys(self.by_name, MAX_CACHED_STATES)

    def _find_suppliers(self) -> dict[str, str]:
        names_by_id = {
            id(component.get_provider()): name for name, component in self.by_name.items()
        }
        return {
            requirement: names_by_id[id(supplier)]
            for requirement, supplier in self.provider.requirement_providers.items()
            if id(supplier) in names_by_id
        }

    def include_upstream(self, names: Collection[str]) -> list[str]:
        """Return the components `names` and all that they depend on, in dependency order."""
        required = set(names).union(*(self._upstream_names[name] for name in names))
        return [name for name in self.by_name if name in required]

    def get_input_parameters(self, names: Collection[str]) -> list[str]:
        """Return the input parameters on which any of the components `names` depends."""
        used = set[str]()
        for name in names:
            used.update(self.by_name[name].input_params, self._indirect_inputs[name])
        all_inputs = self.model.parameterization.input_params()
        return [parameter for parameter in all_inputs if parameter in used]

    def get_sampled_parameters(self, names: Collection[str]) -> list[str]:
        """Return the sampled parameters on which any of the components `names` depends."""
        parameterization = self.model.parameterization
        used = set[str]()
        for parameter in self.get_input_parameters(names):
            used.add(parameter)
            used.update(parameterization.input_dependencies.get(parameter, ()))
        return [parameter for parameter in parameterization.sampled_params() if parameter in used]

    def get_requests(self, name: str) -> list[tuple[str, Any]]:
        """Return the (requirement, options) pairs that were requested of a component."""
        requests = self.model.requested().get(repr(self.by_name[name]), ())
        return [tuple(request) for request in requests]

    def set_current_point(self, point: list[float]) -> Mapping[str, Any]:
        """Set the provider's current point, and return every input parameter there."""
        inputs = compute_input_values(self.model, point)
        self.provider.set_current_input_params(inputs)
        return inputs

    def get_call_parameters(self, name: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments of a component's `calculate`."""
        component = self.by_name[name]
        arguments = {parameter: inputs[parameter] for parameter in component.input_params}
        for parameter in component.input_params_extra:
            arguments[parameter] = self.provider.get_param(parameter)
        return arguments

    def calculate(self, name: str, inputs: Mapping[str, Any], *, strict: bool) -> str:
        """Run a component, bypassing every cache. Return its failure message, or "" on success.

        System errors and this package's errors always propagate, as does any error of a component
        with `stop_at_error`. If `strict`, so do the errors that always stop Cobaya.
        """
        component = self.by_name[name]
        arguments = self.get_call_parameters(name, inputs)
        state: dict[str, Any] = {"params": arguments, "dependency_params": None, "derived": {}}
        self.run_counts[name] += 1
        try:
            if component.calculate(state, True, **arguments) is False:
                return f"{name} rejected the point"
        except Exception as error:
            if is_system_error(error):
                raise
            is_fatal = strict and isinstance(error, always_stop_exceptions)
            if is_fatal or component.stop_at_error or isinstance(error, ForecastError):
                raise
            single_line_message = " ".join(str(error).split())
            return f"{name} raised {type(error).__name__}: {single_line_message}"
        set_current_state(component, state)
        return ""

    def calculate_cached(self, name: str, inputs: Mapping[str, Any]) -> str:
        """Restore a component's cached state, or else run it. Return as `calculate` does."""
        states = self._cached_states[name]
        key = tuple(inputs[parameter] for parameter in self._sampled_names[name])
        state = states.pop(key, None)
        while len(states) >= self._cache_sizes[name]:
            del states[next(iter(states))]
        if state is None:
            failure = self.calculate(name, inputs, strict=True)
            if failure:
                return failure
            state = self.by_name[name].current_state
        states[key] = state
        set_current_state(self.by_name[name], state)
        return ""

    def keep_only_latest_state(self, name: str) -> None:
        """Limit a component, and all that it depends on, to one cached state.

        This is for a component that reads a theory object's attributes, which describe only that
        theory's latest calculation.
        """
        for upstream_name in self.include_upstream([name]):
            self._cached_states[upstream_name] = {}
            self._cache_sizes[upstream_name] = 1

    def clear_cached_states(self) -> None:
        """Free the memory of all cached states."""
        for states in self._cached_states.values():
            states.clear()

    def clear_current_states(self, names: Collection[str]) -> None:
        """Remove the current state of the components `names`, so that a stale read raises."""
        for name in names:
            set_current_state(self.by_name[name], None)

    @contextmanager
    def override_suppliers(self, proxies: Mapping[str, Any]) -> Iterator[None]:
        """Within the context, route each requirement in `proxies` to its proxy object."""
        original_suppliers = self.provider.requirement_providers
        self.provider.requirement_providers = {**original_suppliers, **proxies}
        try:
            yield
        finally:
            self.provider.requirement_providers = original_suppliers


def get_periodic_parameters(model: Model) -> list[str]:
    """Return the sampled and derived parameters that have `periodic: true`."""
    parameterization = model.parameterization
    infos = parameterization.sampled_params_info() | parameterization.derived_params_info()
    return [name for name, info in infos.items() if info.get("periodic")]


def compute_input_values(model: Model, point: list[float]) -> Mapping[str, Any]:
    """Return every input parameter at `point`, with periodic ones wrapped into their range."""
    return model.parameterization.to_input(model.prior.reduce_periodic(point))
