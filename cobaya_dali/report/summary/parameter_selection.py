"""Parsers for the options that select parameters to report."""

from collections.abc import Collection
from typing import Any

from cobaya_dali import options
from cobaya_dali.errors import InputError


def parse_plots_option(plots: Any, available_names: Collection[str]) -> bool | list[str]:
    """Validate the `plots` option, which is a boolean or a subset of `available_names`."""
    if isinstance(plots, bool):
        return plots
    return parse_parameter_names(plots, available_names, "plots")


def parse_parameter_names(
    value: Any, available_names: Collection[str], option_name: str
) -> list[str]:
    """Validate `value` as one or more of `available_names`. Errors cite `option_name`."""
    names = options.parse_names(value, option_name)
    if not names:
        raise InputError(f"{option_name} must name at least one parameter.")
    try:
        return [options.parse_choice(name, available_names, option_name) for name in names]
    except InputError as error:
        raise InputError(f"{error} A derived parameter needs an entry in `params`.") from None
