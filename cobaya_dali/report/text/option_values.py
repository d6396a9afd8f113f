"""Formatting of the user's option values as prose."""

from collections.abc import Mapping
from typing import Any


def format_option_value(value: Any) -> str:
    """Format a possibly nested option value, without brackets or quotes."""
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {format_option_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(format_option_value, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def describe_unmodeled_effects(unmodeled: Mapping[str, Any]) -> str:
    """Describe what the `unmodelled` option added to the mock data."""
    changes = [
        f"{name} = {format_option_value(value)}"
        for name, value in unmodeled.get("params", {}).items()
    ]
    for block in ("theory", "likelihood"):
        changes += [
            f"{name} with {format_option_value(value)}"
            for name, value in unmodeled.get(block, {}).items()
        ]
    return f"The mock data have {', and '.join(changes)}. The fit leaves that out."
