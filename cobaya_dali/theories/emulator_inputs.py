"""Checks that a run gives a saved emulator the same inputs that its theory had in the forecast."""

from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.emulator_file import StoredEmulator

# An input is defined as in the forecast if its value agrees to this relative tolerance, which
# allows for rounding only.
INPUT_RELATIVE_TOLERANCE = 1e-9


def require_no_new_input(stored: StoredEmulator, model: Any, assigned_names: list[str]) -> None:
    """Raise if `model` has a parameter that the real theory would take, but the forecast lacked.

    `assigned_names` are the parameters that Cobaya assigned to the emulator, which claims the same
    ones as its theory.
    """
    description = stored.description
    fixed_values = model.parameterization.constant_params()
    # Cobaya's post marks the derived parameters that it takes from the chain by fixing them at NaN.
    input_names = [name for name in model.input_params if not _is_nan(fixed_values.get(name))]
    prefixes = tuple(description["prefixes"])
    untrained_names = [
        name
        for name in input_names
        if (name in assigned_names or name.startswith(prefixes))
        and name not in description["inputs"]
    ]
    if untrained_names:
        raise InputError(
            f"The emulator was not trained on {', '.join(untrained_names)}, which its theory would "
            "take. Remove that from params, or run cobaya_dali.Forecast with it and use its "
            "emulator."
        )
    # Only files of format version 1 have this key. They do not record what the theory accepts.
    if "known" not in description:
        return
    # A parameter in a component's defaults, such as A_planck, belongs to that component.
    declared_names = {
        name
        for component in model.components
        for name in component.get_defaults().get("params") or ()
    }
    known_names = {*description["known"], *declared_names}
    unknown_names = [name for name in input_names if name not in known_names]
    if unknown_names:
        raise InputError(
            f"This emulator file is too old to tell whether its theory would take "
            f"{', '.join(unknown_names)}. Run its forecast again, which writes a new one."
        )


def require_same_inputs(stored: StoredEmulator, parameterization: Any) -> None:
    """Raise if `parameterization` lacks an input of the theory, or defines it differently."""
    description = stored.description
    input_names = parameterization.input_params()
    fixed_values = parameterization.constant_params()
    for name in [*stored.parameters, *description["inputs"]]:
        if name not in input_names:
            raise InputError(
                f"The emulator needs {name}, which params lacks: define it as the forecast did."
            )
    for name in description["fixed"]:
        if name not in fixed_values:
            raise InputError(
                f"The emulator holds {name} fixed at {description['inputs'][name]}, "
                "so it cannot vary."
            )
    # Compare the definitions at the stored test point. That overrides the values of parameters
    # that the forecast varied but that are fixed now.
    test_point = fixed_values | {name: description["probe"][name] for name in stored.parameters}
    for name, expected in description["inputs"].items():
        actual = _evaluate_input(parameterization, name, test_point)
        if actual is not None and np.allclose(actual, expected, INPUT_RELATIVE_TOLERANCE, 0):
            continue
        if name in description["fixed"]:
            raise InputError(f"The emulator holds {name} fixed at {expected}, not {actual}.")
        raise InputError(
            f"{name} is not defined as it was in the forecast that wrote the emulator."
        )


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and bool(np.isnan(value))


def _evaluate_input(parameterization: Any, name: str, values: dict[str, Any]) -> Any:
    """Return an input from `values` or its lambda, or None if it depends on other parameters."""
    if name in values or name not in parameterization.input_dependencies:
        return values.get(name)
    arguments = {
        dependency: _evaluate_input(parameterization, dependency, values)
        for dependency in parameterization.input_dependencies[name]
    }
    if any(value is None for value in arguments.values()):
        return None
    return parameterization.get_input_func(name, **arguments)
