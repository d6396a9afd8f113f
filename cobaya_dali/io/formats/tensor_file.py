"""The .tensors.npz format."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import InputError
from cobaya_dali.io.archives import read_archive, require_format_version, write_archive
from cobaya_dali.io.path_redaction import strip_directories

FORMAT_VERSION = 1
# The key of each stored block, and the lowest order of expansion that has it.
_BLOCK_ORDERS = {"F": 1, "G": 2, "H": 2, "T31": 3, "T32": 3, "T33": 3}
# The JSON types of the entries of a provenance record that are read back: a container, and then
# the type of its items, and so on. Other entries are only displayed.
_PROVENANCE_TYPES: dict[str, tuple[type, ...]] = {
    "fingerprints": (dict, dict),
    "fixed": (dict,),
    "included_priors": (list, str),
    "independent_of": (list, str),
    "joint_priors": (dict, list, str),
    "likelihood": (dict, dict),
    "notes": (dict,),
    "operations": (list, str),
    "parts": (list, dict),
    "priors": (dict, dict),
    "theory": (dict, dict),
    "varied": (list, str),
    "verdict": (dict,),
}


def write_tensor_file(tensors: Tensors, path: str | Path) -> None:
    """Write every block up to the order of `tensors`, replacing the file atomically."""
    arrays = {
        "format_version": FORMAT_VERSION,
        "parameters": np.array(tensors.parameters),
        "labels": np.array([tensors.labels.get(name, "") for name in tensors.parameters]),
        "fiducial": tensors.fiducial,
        "gradient": tensors.gradient,
        "provenance": json.dumps(strip_directories(tensors.provenance)),
    }
    blocks = {
        key: tensors.get_block(key)
        for key, order in _BLOCK_ORDERS.items()
        if order <= tensors.order
    }
    write_archive(path, arrays | blocks)


def read_tensor_file(path: str | Path) -> Tensors:
    """Read a tensor file of the current format version or an earlier one."""
    arrays = read_archive(path)
    try:
        require_format_version(arrays, FORMAT_VERSION)
        options.parse_mapping(arrays, None, "the file", required=["parameters", "fiducial", "F"])
        names = options.parse_names(arrays["parameters"].tolist(), "parameters")
        labels = {name: str(label) for name, label in zip(names, arrays.get("labels", ())) if label}
        blocks = {key: arrays[key] for key in _BLOCK_ORDERS if key in arrays}
        tensors = Tensors.from_arrays(
            names, arrays["fiducial"], gradient=arrays.get("gradient"), labels=labels, **blocks
        )
        provenance = json.loads(str(arrays.get("provenance", "{}")))
        return replace(tensors, provenance=_validate_provenance(provenance))
    except (InputError, json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"Cannot use the tensor file {path}: {error}") from error


def _validate_provenance(provenance: Any) -> dict[str, Any]:
    """Return `provenance`, with any entry of an unexpected type moved under `notes`."""
    validated: dict[str, Any] = {}
    notes = {}
    for key, value in options.parse_mapping(provenance, None, "provenance").items():
        if not _has_types(value, _PROVENANCE_TYPES.get(key, ())):
            notes[key] = value
        elif key == "parts":
            validated[key] = [_validate_provenance(part) for part in value]
        else:
            validated[key] = value
    if notes:
        validated["notes"] = validated.get("notes", {}) | notes
    return validated


def _has_types(value: Any, types: tuple[type, ...]) -> bool:
    """Return whether `value` is a `types[0]` whose items recursively have the remaining types."""
    if not types:
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, types[0]) and all(_has_types(item, types[1:]) for item in items)
