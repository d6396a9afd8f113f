"""The overlap of the sky footprints of two mock experiments."""

from collections.abc import Mapping
from typing import Any

# The value of the `sky` option for a footprint that contains every other.
ENCLOSING_FOOTPRINT = "everywhere"


def is_overlap_unavoidable(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether the `sky` and `fsky` options of two experiments force them to overlap."""
    names = {first["sky"], second["sky"]}
    if None not in names and (len(names) == 1 or ENCLOSING_FOOTPRINT in names):
        return True
    return float(first["fsky"]) + float(second["fsky"]) > 1 + 1e-9
