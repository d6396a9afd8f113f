"""Remove the user's directories from values that are written to shareable files."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

# The start of an absolute, home-relative or dot-relative path, on POSIX or Windows.
_PATH_START = r"(?:file://)?(?:(?:~[\w.-]*|\.\.?|[A-Za-z]:)[/\\]|/|\\\\(?=[\w.-]+\\))"
# A relative path needs an extension, which distinguishes it from a ratio such as km/s/Mpc.
_WHOLE_PATH = re.compile(rf"{_PATH_START}[^\n]+|[\w.-]+/[\w./-]*\w\.[A-Za-z]\w*")
# A quoted path within text, which may contain spaces.
_QUOTED_PATH = re.compile(
    rf"(?<=')(?:{_PATH_START})[^'\n]+(?=')|(?<=\")(?:{_PATH_START})[^\"\n]+(?=\")"
)
# An unquoted path within text, with at least one directory.
_BARE_PATH = re.compile(rf"(?<![^\s(\[=,]){_PATH_START}[\w.@+~-]+[/\\][^\s'\",;)\]]+")


def strip_directories(value: Any) -> Any:
    """Return `value` with each path reduced to its file name, in nested containers and in text."""
    if isinstance(value, Mapping):
        keys = strip_directories_distinctly(list(value))
        return dict(zip(keys, map(strip_directories, value.values())))
    if isinstance(value, list | tuple):
        items = [strip_directories(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, os.PathLike):
        return _get_file_name(os.fspath(value))
    if not isinstance(value, str):
        return value
    if _WHOLE_PATH.fullmatch(value):
        return _get_file_name(value)
    text = _QUOTED_PATH.sub(lambda match: _get_file_name(match[0]), value)
    # Outside the quotes of a lambda, a slash is a division.
    if text.lstrip().startswith("lambda"):
        return text
    return _BARE_PATH.sub(lambda match: _get_file_name(match[0]), text)


def strip_directories_distinctly(values: Sequence[Any]) -> list[Any]:
    """Strip each of `values`, and append its position to any that then collides with another."""
    stripped_values = [strip_directories(value) for value in values]
    counts = Counter(map(repr, stripped_values))
    distinct_values = []
    for position, (stripped, value) in enumerate(zip(stripped_values, values), start=1):
        is_ambiguous = counts[repr(stripped)] > 1 and repr(stripped) != repr(value)
        distinct_values.append(f"{stripped} ({position})" if is_ambiguous else stripped)
    return distinct_values


def _get_file_name(path: str) -> str:
    # A Windows path splits at both kinds of separator.
    return PureWindowsPath(re.sub(r"[/\\]+", "/", path)).name
