"""The names of the entries of a `FlatRecord`. They are stored in caches and emulator files."""

from typing import Any

LIKELIHOOD_ENTRY_PREFIX = "likelihood "
CALL_ENTRY_PREFIX = "call "


def get_parameter_entry_name(parameter_name: str) -> str:
    """Return the entry name of a derived parameter."""
    return f"parameter {parameter_name}"


def get_chi2_entry_name(likelihood_name: str) -> str:
    """Return the entry name of a slow likelihood's chi-square."""
    return f"{LIKELIHOOD_ENTRY_PREFIX}chi2 {likelihood_name}"


def get_observables_entry_name(likelihood_name: str) -> str:
    """Return the entry name of a slow likelihood's observables."""
    return f"{LIKELIHOOD_ENTRY_PREFIX}observables {likelihood_name}"


def get_grid_entry_name(product: str, *labels: Any) -> str:
    """Return the entry name of a tabulated product. `labels` identify its variant."""
    return " ".join(map(str, (product, *labels)))


def is_likelihood_entry(entry_name: str) -> bool:
    """Return whether an entry holds a likelihood's result, as opposed to a theory's product."""
    return entry_name.startswith(LIKELIHOOD_ENTRY_PREFIX)
