"""Identify the same likelihood in two provenance records, regardless of its alias.

A fingerprint has the names of the likelihood's class and a digest of each option. Recorded names
are only compared as text: importing one would execute code selected by an untrusted file.
"""

import enum
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cobaya_dali.cobaya_interface.runs.content_digest import compute_content_digest

# Options that determine how a likelihood is located, named or run, but not its data.
INCIDENTAL_OPTIONS = {
    "aliases",
    "class",
    "delay",
    "input_params",
    "output_params",
    "packages_path",
    "params",
    "python_path",
    "renames",
    "speed",
    "stop_at_error",
    "type",
    "version",
}
# The placeholders that a provenance record stores instead of a long list or an anonymous function.
_ABBREVIATION = re.compile(r"\d+ entries|<lambda>|<locals>")


class Match(enum.IntEnum):
    """The confidence that two records describe the same data. Matches combine by their minimum."""

    DIFFERENT = 0
    POSSIBLE = 1
    SAME = 2


def build_fingerprint(likelihood: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint of a Cobaya likelihood whose completed input is `entry`."""
    cls = type(likelihood)
    return {
        "class": f"{cls.__module__}.{cls.__qualname__}",
        "inputs": sorted(likelihood.input_params),
        "digests": {
            option: compute_content_digest(value)
            for option, value in entry.items()
            if option not in INCIDENTAL_OPTIONS and value is not None
        },
    }


@dataclass(frozen=True)
class RecordedLikelihood:
    """One likelihood of a provenance record.

    `options` are its options as abridged JSON. `fingerprint` is empty in files of release 0.2 and
    earlier. `is_transformed` is true if its tensors were later scaled or renamed.
    """

    name: str
    options: Mapping[str, Any]
    fingerprint: Mapping[str, Any]
    is_transformed: bool = False

    @property
    def class_names(self) -> set[str]:
        """The class name as declared in the input, and as Cobaya resolved it."""
        declared = self.options.get("class") or self.options.get("external") or self.name
        names = {str(declared), str(self.fingerprint.get("class", declared))}
        return {re.sub(r"^cobaya_dali\..*\.", "cobaya_dali.", name) for name in names}

    def compare_with(self, other: RecordedLikelihood, defaults: Mapping[str, Any]) -> Match:
        """Return the match with `other`. `defaults` supplies options that either record lacks."""
        name_pairs = itertools.product(self.class_names, other.class_names)
        if not any(_is_same_name(first, second) for first, second in name_pairs):
            return Match.DIFFERENT
        inputs = [set(record.fingerprint.get("inputs", ())) for record in (self, other)]
        if all(inputs) and inputs[0].isdisjoint(inputs[1]):
            return Match.DIFFERENT
        options = (self.options.keys() | other.options.keys()) - INCIDENTAL_OPTIONS
        matches = [self._compare_option(other, option, defaults.get(option)) for option in options]
        if "fiducial" in self.options and (self.is_transformed or other.is_transformed):
            # A mock that is scaled or renamed may represent a different sky area.
            matches.append(Match.POSSIBLE)
        return min(matches, default=Match.SAME)

    def _compare_option(self, other: RecordedLikelihood, option: str, default: Any) -> Match:
        """Return the match of one option, from its digests if both records have them."""
        first = self.options.get(option, default)
        second = other.options.get(option, default)
        if option == "fiducial" and isinstance(first, Mapping) and isinstance(second, Mapping):
            # A larger model lists more parameters for the same mock.
            is_same = all(first[name] == second[name] for name in first.keys() & second.keys())
            return Match.SAME if is_same else Match.DIFFERENT
        if option == "external" and None in (first, second):
            # One input named the class and the other passed it as an object.
            return Match.SAME
        digests = [record.fingerprint.get("digests", {}).get(option) for record in (self, other)]
        if all(digests) and digests[0] == digests[1]:
            return Match.SAME
        if first != second:
            # A function may be given as an object or by its import path.
            is_same_function = option == "function" and _is_same_name(str(first), str(second))
            return Match.POSSIBLE if is_same_function else Match.DIFFERENT
        if all(digests):
            return Match.DIFFERENT
        return Match.POSSIBLE if _ABBREVIATION.search(json.dumps(first)) else Match.SAME


def _is_same_name(first: str, second: str) -> bool:
    """Return whether one dotted name equals the other, or is a dotted suffix of it."""
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")
