"""Reduce a sweep's input to the equivalent standalone input of one row."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from cobaya.input import update_info
from cobaya.model import Model
from cobaya.tools import get_external_function

from cobaya_dali.cobaya_interface.model.cobaya_internals import get_indirect_inputs
from cobaya_dali.cobaya_interface.model.user_input import UserInput


def build_row_input(
    user_input: UserInput, model: Model, settings: Mapping[str, Any], likelihoods: Mapping[str, Any]
) -> tuple[UserInput, dict[str, Any]]:
    """Return the input and the sampler options of a row whose likelihood block is `likelihoods`.

    Both omit the parameters, priors and option entries that only the removed likelihoods use.
    `model` is built from `user_input`, and has every likelihood.
    """
    removed_likelihoods = set(model.likelihood) - set(likelihoods)
    exclusive_names = _find_exclusive_parameters(model, removed_likelihoods)
    unused_names = _find_unused_parameters(model, exclusive_names)
    likelihoods = {
        name: _remove_nested_keys(entry, {"fiducial": unused_names})
        for name, entry in likelihoods.items()
    }
    params = _remove_keys(user_input.copy_block("params"), unused_names)
    if removed_likelihoods:
        # A parameter may be defined only by the defaults of a removed likelihood.
        defined_names = _find_default_parameters(user_input, likelihoods)
        all_entries = user_input.completed_info["params"]
        for name, entry in _remove_keys(all_entries, unused_names | defined_names).items():
            if name in exclusive_names:
                params[name] = entry | {"drop": True}
            elif not name.startswith("chi2__"):
                params.setdefault(name, entry)
    unused_priors = [
        name for name, prior in model.prior.external.items() if unused_names & set(prior.params)
    ]
    joint_priors = _remove_keys(user_input.copy_block("prior"), unused_priors)

    row_settings = _remove_nested_keys(
        settings, {"fiducial": unused_names, "steps": unused_names, "emulate": removed_likelihoods}
    )
    row_settings["unmodelled"] = _remove_nested_keys(
        row_settings["unmodelled"], {"likelihood": removed_likelihoods, "params": unused_names}
    )
    row_input = user_input.with_blocks(likelihood=likelihoods, params=params, prior=joint_priors)
    return row_input, row_settings


def _find_default_parameters(user_input: UserInput, likelihoods: Mapping[str, Any]) -> set[str]:
    """Return the parameters that `likelihoods` define, with the row's or the original options."""
    names = set(update_info({"likelihood": likelihoods})["params"])
    # A parameter that a changed option has removed from a likelihood must not be restored.
    for name in likelihoods:
        names.update(user_input.completed_info["likelihood"][name].get("params") or ())
    return names


def _find_exclusive_parameters(model: Model, likelihood_names: Collection[str]) -> set[str]:
    """Return the inputs and outputs of `likelihood_names` that no other component has."""
    likelihood_parameters = {f"chi2__{name}" for name in likelihood_names}
    other_parameters: set[str] = set()
    for component in model.components:
        parameters = {*component.input_params, *component.output_params}
        if any(component is model.likelihood[name] for name in likelihood_names):
            likelihood_parameters |= parameters
        else:
            other_parameters |= parameters | get_indirect_inputs(model, component)
    return likelihood_parameters - other_parameters


def _find_unused_parameters(model: Model, exclusive_names: set[str]) -> set[str]:
    """Return the parameters that a row can omit, given the removed likelihoods' `exclusive_names`.

    These are the exclusive parameters and their arguments, unless a remaining component or a joint
    prior requires them, and all parameters that are computed from those.
    """
    parameterization = model.parameterization

    def include_arguments(names: Collection[str]) -> set[str]:
        arguments = (parameterization.input_dependencies.get(name, ()) for name in names)
        return set(names).union(*arguments)

    input_names = {name for component in model.components for name in component.input_params}
    required = include_arguments(input_names - exclusive_names)
    sampled = set(parameterization.sampled_params())
    for prior in model.prior.external.values():
        # Through a joint prior, a parameter that no component reads still constrains the others.
        prior_arguments = include_arguments(prior.params)
        if prior_arguments & required & sampled:
            required |= prior_arguments
    unused = include_arguments(exclusive_names) - required

    arguments_by_name = {
        name: _get_formula_arguments(entry) for name, entry in model.info()["params"].items()
    }
    while True:
        dependents = {name for name, arguments in arguments_by_name.items() if arguments & unused}
        if dependents <= unused:
            return unused
        unused |= dependents


def _get_formula_arguments(entry: Any) -> set[str]:
    """Return the arguments of the `value` or `derived` function of a `params` entry, if any."""
    for formula in (entry.get("value"), entry.get("derived")):
        if isinstance(formula, str) or callable(formula):
            return set(inspect.getfullargspec(get_external_function(formula)).args)
    return set()


def _remove_keys(entries: Any, keys: Collection[str]) -> Any:
    """Return a copy of a mapping without `keys`. Other types are returned for later validation."""
    if not isinstance(entries, Mapping):
        return entries
    return {key: value for key, value in entries.items() if key not in keys}


def _remove_nested_keys(entries: Any, nested_keys: Mapping[str, Collection[str]]) -> Any:
    """Return a copy of a mapping in which each `entries[key]` lacks `nested_keys[key]`."""
    if not isinstance(entries, Mapping):
        return entries
    return {key: _remove_keys(value, nested_keys.get(key, ())) for key, value in entries.items()}
