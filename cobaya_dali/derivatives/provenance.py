"""The provenance of tensors, as a tree of JSON records that follows their algebra.

A forecast's record has its `likelihood`, `theory`, `fixed`, `priors` and `verdict`. A sum lists
the records of its terms under `parts`, as does a forecast that used other tensors. The keys in
`INHERITED_KEYS` hold for all the parts of a record too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

type Provenance = Mapping[str, Any]

# `operations` names the methods that were applied, `included_priors` the parameters whose prior
# is inside F, and `independent_of` the fixed parameters that the user has declared irrelevant.
INHERITED_KEYS = ("operations", "included_priors", "independent_of")


def combine_provenances(*parts: Provenance) -> dict[str, Any]:
    """Return the provenance of a sum of tensors."""
    known_parts = [dict(part) for part in parts if part]
    return {"parts": known_parts} if known_parts else {}


def extend_provenance(provenance: Provenance, key: str, *names: str) -> dict[str, Any]:
    """Return `provenance` with `names` added to the list under `key`."""
    return {**provenance, key: sorted({*provenance.get(key, ()), *names})}


def rename_in_provenance(provenance: Provenance, new_names: Mapping[str, str]) -> dict[str, Any]:
    """Return `provenance` with the priors of each old name filed under its new one."""

    def get_new_name(name: str) -> str:
        return new_names.get(name, name)

    result = dict(provenance)
    if "priors" in result:
        result["priors"] = {get_new_name(name): prior for name, prior in result["priors"].items()}
    if "included_priors" in result:
        result["included_priors"] = [get_new_name(name) for name in result["included_priors"]]
    if "parts" in result:
        result["parts"] = [rename_in_provenance(part, new_names) for part in result["parts"]]
    return result


def iterate_records(provenance: Provenance) -> Iterator[Provenance]:
    """Yield `provenance` and all its parts, each with the entries that it inherits."""
    yield provenance
    for part in provenance.get("parts", ()):
        for key in INHERITED_KEYS:
            part = extend_provenance(part, key, *provenance.get(key, ()))
        yield from iterate_records(part)
