"""The keys under which results are cached, built from the parts of the input that affect them."""

from collections.abc import Collection, Mapping
from typing import Any

from cobaya_dali.cobaya_interface.model.camb_accuracy import get_accuracy_settings
from cobaya_dali.cobaya_interface.model.component_graph import ComponentGraph
from cobaya_dali.cobaya_interface.model.probe import Probe
from cobaya_dali.version import __version__

# The options that affect how a component is run or displayed, but not what it computes.
INCIDENTAL_OPTIONS = {"speed", "stop_at_error", "version", "latex"}


def drop_incidental_options(block: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of an input block without INCIDENTAL_OPTIONS and options that are None."""
    filtered_block = dict(block or {})
    for name, entry in filtered_block.items():
        if isinstance(entry, Mapping):
            filtered_block[name] = {
                option: value
                for option, value in entry.items()
                if option not in INCIDENTAL_OPTIONS and value is not None
            }
    return filtered_block


def build_cache_key(
    info: Mapping[str, Any], components: ComponentGraph, names: Collection[str]
) -> dict[str, Any]:
    """Return everything in the input that determines the results of the components `names`.

    `info` is the input with its defaults. The components' requirements are not part of the key,
    since the structure of their records shows those.
    """
    options = drop_incidental_options(info.get("theory"))
    options |= drop_incidental_options(info["likelihood"])
    for name in components.likelihood_names:
        likelihood = components.by_name[name]
        if isinstance(likelihood, Probe):
            # These change a probe's data or noise, but not its prediction.
            for option in ("fiducial", *likelihood.measurement_options()):
                options[name].pop(option, None)
    inputs = components.get_input_parameters(names)
    dependencies = components.model.parameterization.input_dependencies
    inputs += [argument for name in inputs for argument in dependencies.get(name, ())]
    return {
        "cobaya_dali": __version__,
        "options": {name: options.get(name) for name in names},
        "accuracy": {name: get_accuracy_settings(components.by_name[name]) for name in names},
        "versions": {name: str(components.by_name[name].get_version()) for name in names},
        "definitions": {name: info["params"][name].get("value") for name in inputs},
        "sampled": components.get_sampled_parameters(names),
    }
