"""Digest the value of an option by its content: a file by its bytes, a function by its code."""

import contextlib
import functools
import hashlib
import inspect
import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from cobaya_dali.io.cache.disk_cache import compute_digest
from cobaya_dali.io.path_redaction import strip_directories

# The depth of object references that is hashed: a function, the functions that it calls, and their
# data. A deeper object contributes only its type, since it may reference much of the program.
MAX_OBJECT_DEPTH = 3


def compute_content_digest(value: Any) -> str:
    """Return a hash that is the same for a list and an array, or for two copies of a file."""
    return _digest_memoized(value, 0, {})


def _digest_memoized(value: Any, depth: int, visited: dict[int, tuple[Any, str]]) -> str:
    """Return the digest of `value`, computing it once per object.

    `visited` maps ids to (object, digest) and terminates reference cycles. It keeps each object
    alive, so that its id is not reused.
    """
    if id(value) not in visited:
        visited[id(value)] = (value, "cycle")
        visited[id(value)] = (value, _digest_value(value, depth, visited))
    return visited[id(value)][1]


def _digest_value(value: Any, depth: int, visited: dict[int, tuple[Any, str]]) -> str:
    """Return the digest of `value` by the rule for its type."""
    if isinstance(value, str | os.PathLike):
        return _digest_text(value)
    if isinstance(value, Mapping):
        return compute_digest(
            {str(key): _digest_memoized(item, depth, visited) for key, item in value.items()}
        )
    if isinstance(value, Number | list | tuple) or hasattr(type(value), "__array__"):
        # Text, ragged lists and other objects do not form a numeric array.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return _digest_array(np.asanyarray(value))
    if isinstance(value, list | tuple):
        return compute_digest([_digest_memoized(item, depth, visited) for item in value])
    if inspect.ismodule(value) or inspect.isclass(value):
        return compute_digest(value.__name__)
    state = _get_state(value) if depth < MAX_OBJECT_DEPTH else {}
    return compute_digest([type(value).__name__, _digest_memoized(state, depth + 1, visited)])


def _digest_text(text: str | os.PathLike[str]) -> str:
    """Return the digest of the file that `text` names, or else of `text` without directories."""
    path = os.path.expanduser(text)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return compute_digest(strip_directories(text))
    with open(path, "rb") as stream:
        return compute_digest(hashlib.file_digest(stream, "sha256").hexdigest())


def _digest_array(array: np.ndarray) -> str:
    """Return the digest of the shape and values as floats, with masked entries as NaN."""
    numbers = array.astype(complex if np.iscomplexobj(array) else float, casting="same_kind")
    content = np.ascontiguousarray(np.ma.filled(numbers, np.nan))
    return compute_digest([array.shape, hashlib.sha256(content.data).hexdigest()])


def _get_state(value: Any) -> Mapping[str, Any]:
    """Return the code and bound values of a callable, or the attributes of another object."""
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"function": value.__func__, "instance": value.__self__}
    if not inspect.isfunction(value):
        return dict(getattr(value, "__dict__", {}))
    code = value.__code__
    variables = {name: value.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, value.__closure__ or ()):
        # The cell of a variable that is not yet assigned has no contents.
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return {
        "code": [code.co_code.hex(), code.co_names, code.co_varnames, code.co_consts],
        "defaults": [value.__defaults__, value.__kwdefaults__],
        "variables": variables,
    }
