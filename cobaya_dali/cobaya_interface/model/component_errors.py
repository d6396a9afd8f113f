"""Error reporting and input validation shared by the package's Cobaya components."""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any, cast

from cobaya.log import LoggedError

from cobaya_dali.errors import ForecastError, InputError

# Options that Cobaya itself defines for a component, and that no prediction reads.
COBAYA_OPTIONS = {"speed", "version", "stop_at_error"}


def convert_to_logged_error[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a component's method so that a ForecastError is raised as Cobaya's LoggedError.

    Cobaya stops a run on a LoggedError without printing a traceback. The original error is kept as
    its `__cause__`.
    """

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except ForecastError as error:
            raise LoggedError(self.log, "%s", str(error)) from error

    return cast(Method, wrapper)


@convert_to_logged_error
def require_no_shadowed_option(component: Any, provider: Any) -> None:
    """Reject a parameter that `component` would ignore in favor of an option of the same name."""
    parameterization = provider.model.parameterization
    parameter_names = {*parameterization.input_params(), *parameterization.sampled_params()}
    option_names = component.get_defaults().keys() - COBAYA_OPTIONS
    shadowed_names = (parameter_names & option_names) - set(component.input_params)
    for name in sorted(shadowed_names):
        value = getattr(component, name)
        if isinstance(value, Real) and value != parameterization.constant_params().get(name):
            raise InputError(
                f"{name} is in `params`, but {component.get_name()} has an option of that name, "
                f"and would keep it at {value:g}. Set the option, or rename the parameter."
            )
