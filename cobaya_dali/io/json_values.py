"""Conversion of nested Python values to JSON values.

The three forms share one traversal, and differ in how they normalize a single node. All three are
part of stored formats: emulator and tensor files hold digests of the canonical form.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.io.path_redaction import strip_directories

# Options that the abridged form omits, since they describe the installation or Cobaya's own
# bookkeeping and not the model.
OMITTED_OPTIONS = ("input_params", "output_params", "renames", "python_path", "packages_path")
# The abridged form replaces a longer sequence by its length, to keep data out of a provenance.
MAX_SEQUENCE_LENGTH = 40


def to_strict_json(value: Any) -> Any:
    """Convert `value` for a summary: tuples become lists, and NaN and infinities become None."""
    return _convert_tree(value, _normalize_strict)


def to_canonical_json(value: Any) -> Any:
    """Convert `value` to a form that is the same for equal contents, for hashing.

    Keys are sorted, numbers become floats, and arrays become lists. An object that is neither a
    container nor a dataclass is represented only by its qualified name, or that of its type.
    """
    return _convert_tree(value, _normalize_canonical)


def to_abridged_json(value: Any) -> Any:
    """Convert options for a provenance, without None values, long sequences or directories."""
    return strip_directories(_convert_tree(value, _normalize_abridged))


def _convert_tree(value: Any, normalize: Callable[[Any], Any]) -> Any:
    """Apply `normalize` to `value` and then to its descendants.

    `normalize` returns a dict or a list to descend into, an array of final numbers, or a leaf.
    """
    node = normalize(value)
    if isinstance(node, dict):
        return {key: _convert_tree(item, normalize) for key, item in node.items()}
    if isinstance(node, list):
        return [_convert_tree(item, normalize) for item in node]
    if isinstance(node, np.ndarray):
        return node.tolist()
    return node


def _normalize_strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def _normalize_canonical(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value, key=str)}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "fiu":
            return np.asanyarray(value, dtype=float)
        return _normalize_canonical(value.tolist())
    if isinstance(value, list | tuple | range):
        return list(value)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, Path):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _normalize_abridged(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            str(key): item
            for key, item in value.items()
            if item is not None and key not in OMITTED_OPTIONS
        }
    if isinstance(value, list | tuple | np.ndarray) and np.iterable(value):
        return list(value) if len(value) <= MAX_SEQUENCE_LENGTH else f"{len(value)} entries"
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, str | int | float | os.PathLike):
        return value
    return getattr(value, "__qualname__", None) or str(value)
