"""Validation and merging of user input.

Each `parse_` function takes a `value` and the name of its `option`. It returns the value in a
standard type, or raises an InputError that names the option and the remedy.
"""

import difflib
import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError


def parse_choice(value: Any, allowed: Collection[str], option: str) -> str:
    """Return `value` if it is in `allowed`. The error otherwise suggests the closest match."""
    if isinstance(value, str) and value in allowed:
        return value
    by_lower_case = {name.lower(): name for name in allowed}
    matches = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean '{by_lower_case[matches[0]]}'?" if matches else ""
    raise InputError(
        f"{option}: '{value}' is unknown.{hint} Choose from: {format_choices(allowed)}."
    )


def format_choices(choices: Collection[str]) -> str:
    """Join `choices` with commas, quoting them if any contains a comma."""
    has_comma = any("," in choice for choice in choices)
    return ", ".join(map(repr, choices) if has_comma else choices)


def parse_mapping(
    value: Any, allowed: Collection[str] | None, option: str, required: Collection[str] = ()
) -> dict[str, Any]:
    """Return a dict whose keys include `required`, and are in `allowed` unless that is None."""
    if not isinstance(value, Mapping):
        raise InputError(f"{option} must be a mapping, {{name: value}}, not {reprlib.repr(value)}.")
    if allowed is not None:
        for key in value:
            parse_choice(key, allowed, option)
    missing_keys = [key for key in required if key not in value]
    if missing_keys:
        raise InputError(f"{option} lacks {', '.join(missing_keys)}: add a value for each.")
    return dict(value)


def parse_number(
    value: Any,
    option: str,
    *,
    above: float = -math.inf,
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> float:
    """Return a finite float that is greater than `above` and within [minimum, maximum].

    Numeric strings are accepted, since YAML 1.1 parses '2e-9' as a string.
    """
    try:
        number = math.nan if isinstance(value, bool | np.complexfloating) else float(value)
    except TypeError, ValueError:
        number = math.nan
    if math.isfinite(number) and number > above and minimum <= number <= maximum:
        return number
    limits = [("above", above), ("at least", minimum), ("at most", maximum)]
    conditions = [f"{relation} {limit:g}" for relation, limit in limits if math.isfinite(limit)]
    requirement = f"{option} must be a finite number {' and '.join(conditions)}".rstrip()
    raise InputError(f"{requirement}, not {value!r}.")


def parse_integer(value: Any, option: str, *, minimum: float = 0, maximum: float = math.inf) -> int:
    """Return an integer within [minimum, maximum]."""
    number = parse_number(value, option, minimum=minimum, maximum=maximum)
    if not number.is_integer():
        raise InputError(f"{option} must be a whole number, not {value!r}.")
    return int(number)


def parse_boolean(value: Any, option: str) -> bool:
    """Return a bool. Other truthy or falsy values, such as 1 or 'false', are rejected."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{option} must be true or false, not {value!r}.")
    return bool(value)


def parse_number_mapping(
    value: Any,
    allowed: Collection[str] | None,
    option: str,
    required: Collection[str] = (),
    above: float = -math.inf,
) -> dict[str, float]:
    """Return a dict of finite numbers greater than `above`, with keys as in `parse_mapping`."""
    entries = parse_mapping(value, allowed, option, required)
    return {
        key: parse_number(entry, f"{option}.{key}", above=above) for key, entry in entries.items()
    }


def parse_array(value: Any, option: str) -> np.ndarray:
    """Return a copy of `value` as a non-empty array of finite floats, with ndim >= 1."""
    array = parse_masked_array(value, option)
    if np.iscomplexobj(array) or np.ma.is_masked(array):
        raise InputError(f"{option} must hold real numbers, none of them complex or masked.")
    return np.asarray(array)


def parse_masked_array(value: Any, option: str) -> np.ma.MaskedArray:
    """Return a copy as `parse_array` does, but allow complex and masked entries."""
    try:
        dtype = complex if np.iscomplexobj(value) else float
        array: np.ma.MaskedArray = np.ma.array(value, dtype, copy=True, ndmin=1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{option} must hold numbers, in rows of one length: {error}") from error
    if not np.isfinite(array.filled(0)).all() or not array.count():
        raise InputError(f"{option} must hold finite numbers, and at least one.")
    return array


def parse_names(value: Any, option: str) -> tuple[str, ...]:
    """Return a tuple of distinct names, from one name or a collection of them."""
    is_single = isinstance(value, str) or not isinstance(value, Collection)
    names = (str(value),) if is_single else tuple(str(name) for name in value)
    duplicates = sorted({name for name in names if names.count(name) > 1})
    if duplicates:
        raise InputError(f"{option}: the name {', '.join(duplicates)} is repeated.")
    return names


def default_to_empty(value: Any) -> Any:
    """Return {} if `value` is None, else `value`. `value or {}` would raise for an array."""
    return {} if value is None else value


def merge_nested(
    base: Mapping[str, Any],
    changes: Mapping[str, Any],
    exclusive: Mapping[str, Collection[str]] | None = None,
) -> dict[str, Any]:
    """Return `base` with `changes` applied recursively. Neither is modified.

    A mapping changes only the entries that it names. Any other value, None and {} included,
    replaces the old one. `exclusive` gives, for a key, the keys that cannot be used with it:
    changing either removes the other from `base`.
    """
    conflicts = {(key, other) for key, others in (exclusive or {}).items() for other in others}
    conflicts |= {(other, key) for key, other in conflicts}
    removed_keys = {other for key, other in conflicts if changes.get(key) is not None}
    merged = {key: value for key, value in base.items() if key not in removed_keys}
    for key, value in changes.items():
        if isinstance(value, Mapping) and value and isinstance(merged.get(key), Mapping):
            merged[key] = merge_nested(merged[key], value, exclusive)
        else:
            merged[key] = value
    return merged


def expand_dotted_keys(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each top-level key with dots into nested mappings: {'a.b': 1} -> {'a': {'b': 1}}."""
    expanded: dict[str, Any] = {}
    for path, value in changes.items():
        nested = value
        for key in reversed(str(path).split(".")):
            nested = {key: nested}
        expanded = merge_nested(expanded, nested)
    return expanded
