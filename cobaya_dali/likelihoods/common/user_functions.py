"""User-supplied functions of the parameters."""

import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from cobaya.tools import PythonPath, get_external_function

from cobaya_dali.errors import InputError


class UserFunction:
    """A function whose named arguments are model parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        #: For each named argument, whether it has no default.
        self.is_required = {
            name: argument.default is argument.empty
            for name, argument in inspect.signature(function).parameters.items()
            if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        }

    @classmethod
    def from_option(cls, value: Any, option: str, python_path: str | None = None) -> UserFunction:
        """Parse the `value` of `option`: a callable, the text of a lambda, or "module.name"."""
        function = value
        if isinstance(value, str) and value.lstrip().startswith("lambda"):
            function = get_external_function(value, name=option)
        elif isinstance(value, str):
            function = import_object(value, option, python_path)
        if not callable(function):
            raise InputError(f"{option} must be callable, a lambda or module.name, not {value!r}.")
        return cls(function)

    def __call__(self, params: Mapping[str, float]) -> Any:
        """Call the function with those of `params` that it accepts."""
        if not params.keys() <= self.is_required.keys():
            params = {name: value for name, value in params.items() if name in self.is_required}
        return self._function(**params)


def is_function_option(value: Any, python_path: str | None = None) -> bool:
    """Return whether an option's `value` specifies a function, rather than numbers or a path."""
    if not isinstance(value, str) or os.path.exists(value):
        return callable(value)
    if value.lstrip().startswith(("lambda ", "lambda:")):
        return True
    try:
        return callable(import_object(value, "", python_path))
    except InputError:
        return False


def import_object(qualified_name: str, option: str, python_path: str | None = None) -> Any:
    """Import "module.name", searching `python_path` or else the working directory too."""
    try:
        with PythonPath(python_path or "."):
            return pkgutil.resolve_name(qualified_name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"{option}: cannot import '{qualified_name}' ({error}). Write module.name, and set "
            "python_path to the module's directory."
        ) from error


def collect_parameter_names(*functions: UserFunction) -> tuple[list[str], list[str]]:
    """Return the arguments that at least one of `functions` requires, and the optional ones."""
    names = dict.fromkeys(name for function in functions for name in function.is_required)
    if not names:
        raise InputError("function must name its parameters, as in f(a, b).")
    required_names = [
        name for name in names if any(function.is_required.get(name) for function in functions)
    ]
    return required_names, [name for name in names if name not in required_names]
