"""Read the names, labels and bounds of a chain's parameters.

GetDist's readers run the Python tags of a YAML file, so they only receive its plain-text files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.scipy_distributions import get_distribution, require_plain_prior


def read_parameters(root: str, info: Mapping[str, Any]) -> list[Any]:
    """Return GetDist's `ParamInfo` for each column, from `info` or else from ROOT.paramnames."""
    from getdist import ParamInfo, ParamNames, cobaya_interface

    try:
        if not info:
            return ParamNames(f"{root}.paramnames").names
        entries = cobaya_interface.get_info_params(info)
        sampled = [name for name in entries if cobaya_interface.is_sampled_param(entries[name])]
        derived = [name for name in entries if cobaya_interface.is_derived_param(entries[name])]
        return [
            ParamInfo(
                name=name, label=entries[name].get("latex"), renames=entries[name].get("renames")
            )
            for name in sampled + derived
        ]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"chain: cannot read the parameter names of {root}: {error}") from error


def read_bounds(
    root: str, info: Mapping[str, Any]
) -> tuple[dict[str, tuple[float, float]], list[str]]:
    """Return each parameter's bounds, and the periodic parameters.

    They come from ROOT.ranges if it exists, as in GetDist.
    """
    from getdist.parampriors import ParamBounds

    path = Path(f"{root}.ranges")
    if not path.exists():
        entries = info.get("params", {})
        bounds = {name: _get_bounds(entry) for name, entry in entries.items()}
        return bounds, [name for name, entry in entries.items() if entry.get("periodic")]
    try:
        ranges = ParamBounds(str(path))
    except (OSError, ValueError) as error:
        raise InputError(f"chain: cannot read {path}: {error}") from error
    bounds = {
        name: (ranges.lower.get(name, -np.inf), ranges.upper.get(name, np.inf))
        for name in ranges.names
    }
    return bounds, sorted(ranges.periodic)


def _get_bounds(entry: Mapping[str, Any]) -> tuple[float, float]:
    """Return the bounds in one entry of `params`. They are infinite if it cannot be read."""
    prior = entry.get("prior")
    limits = prior if isinstance(prior, Mapping) else entry
    try:
        if isinstance(prior, list):
            lower, upper = prior
        elif prior and not limits.keys() & {"min", "max"}:
            require_plain_prior(prior)
            arguments = {key: value for key, value in prior.items() if key != "dist"}
            lower, upper = get_distribution(prior.get("dist", "uniform")).support(**arguments)
        else:
            lower = limits.get("min")
            upper = limits.get("max")
        lower = -np.inf if lower is None else lower
        upper = np.inf if upper is None else upper
        return float(lower), float(upper)
    except AttributeError, TypeError, ValueError:
        # The prior of a parameter that is compared is rejected later, unless the user replaces it.
        return -np.inf, np.inf
