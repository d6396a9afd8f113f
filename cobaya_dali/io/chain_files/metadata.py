"""Locate and write a chain's files, and read which sampler wrote it and what it sampled.

A `root` is the common prefix of a chain's files, as in GetDist.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.atomic import open_atomically
from cobaya_dali.io.output_paths import get_output_path
from cobaya_dali.io.safe_yaml import UnloadedValue, load_yaml_data
from cobaya_dali.numerics.arrays import Array

# Cobaya pads its column names, so only the chains of this package start with exactly this text.
FORECAST_HEADER_PREFIX = "# weight minuslogpost "
# The second line of such a chain has this label, followed by the kind of its posterior.
POSTERIOR_KIND_LABEL = "posterior: "
# Each column is written with enough digits to resolve its standard deviation to this many.
STD_DIGITS = 8
# The lower limit on the significant digits of a column.
MIN_DIGITS = 12
# This many significant digits represent any double exactly.
MAX_DIGITS = 17
# The names under which Cobaya records two of this package's components.
FORECAST_SAMPLER_NAME = "cobaya_dali.Forecast"
DALI_LIKELIHOOD_NAME = "cobaya_dali.DALI"


def write_chain(path: Path, columns: Mapping[str, Array], kind: str) -> None:
    """Write a chain file, replacing it atomically. `kind` names the posterior that it samples."""
    rows = np.column_stack(list(columns.values()))
    header = f"{' '.join(columns)}\n{POSTERIOR_KIND_LABEL}{kind}"
    with np.errstate(all="ignore"):
        magnitude_over_std = np.abs(rows).max(axis=0) / rows.std(axis=0)
        extra_digits = np.nan_to_num(np.log10(magnitude_over_std), posinf=0)
    digit_counts = np.ceil(STD_DIGITS + extra_digits).clip(MIN_DIGITS, MAX_DIGITS)
    formats = [f"%.{count:.0f}g" for count in digit_counts]
    with open_atomically(path) as stream:
        np.savetxt(stream, rows, fmt=formats, header=header, encoding="utf-8")


def find_chain_files(root: str) -> list[Path]:
    """Return Cobaya's ROOT.1.txt, ROOT.2.txt, ..., or else GetDist's ROOT_1.txt or ROOT.txt."""
    directory = get_output_path(root, "txt").parent
    stem = re.escape(os.path.basename(root))
    file_names = sorted(os.listdir(directory)) if directory.is_dir() else []
    cobaya_pattern = rf"{stem}\.\d+\.txt" if stem else r"\d+\.txt"
    getdist_pattern = rf"{stem}(_\d+)?\.txt"
    for pattern in (cobaya_pattern, getdist_pattern):
        paths = [directory / name for name in file_names if re.fullmatch(pattern, name)]
        if paths:
            return paths
    return []


def read_header_lines(path: Path) -> tuple[str, str]:
    """Return the first two lines of a chain file."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.readline(), stream.readline()


def require_no_other_chain(prefix: str) -> None:
    """Raise InputError if another sampler wrote the chain, and so the .covmat, under `prefix`."""
    for path in find_chain_files(prefix):
        suffix = path.name.removeprefix(os.path.basename(prefix)).lstrip(".")
        if not suffix[0].isdigit() or not path.stat().st_size:
            continue
        if not read_header_lines(path)[0].startswith(FORECAST_HEADER_PREFIX):
            raise InputError(
                f"{path} was written by another sampler, and a forecast would replace it. Give "
                "the forecast a new `output`. If `-f` has deleted the .updated.yaml there, run "
                "that chain's own input with `--test` and no `-f`: Cobaya rewrites the file, and "
                "then stops with an error that you can ignore."
            )


def read_chain_record(root: str, record_type: str) -> dict[str, Any]:
    """Load a chain's "input" or "updated" YAML file as data, or return {} if there is none.

    The blocks `likelihood`, `sampler`, `params` and `prior` are mappings, as is each entry of the
    first three. `params` and `prior` are read only from the updated file, since the input file may
    delegate them to `!defaults`.
    """
    path = get_output_path(root, f"{record_type}.yaml")
    content = load_yaml_data(path) if path.exists() else None
    if not content:
        return {}
    content = options.parse_mapping(content, None, str(path))
    info = {block: _get_components(content.get(block)) for block in ("likelihood", "sampler")}
    if isinstance(content.get("post"), Mapping):
        info["post"] = content["post"]
    if record_type == "updated":
        for block in ("params", "prior"):
            info[block] = _get_block_entries(content, block, path)
    info["params"] = {name: _expand_param(entry) for name, entry in info.get("params", {}).items()}
    return info


def _get_block_entries(content: Mapping[str, Any], block: str, path: Path) -> dict[str, Any]:
    """Return the entries of one block of the YAML file `path`, which must be plain data."""
    entries = content.get(block) or {}
    if isinstance(entries, UnloadedValue):
        raise InputError(
            f"{path}: `{block}` has the tag {entries.tag}, which is not loaded from a chain. "
            "Write that block out as plain YAML."
        )
    entries = options.parse_mapping(entries, None, f"{path}: {block}")
    return {str(name): entry for name, entry in entries.items()}


def _get_components(block: Any) -> dict[str, Any]:
    """Return each component's options, which are empty if its entry is a function or a tag."""
    entries = block if isinstance(block, Mapping) else {}
    return {
        str(name): dict(entry) if isinstance(entry, Mapping) else {}
        for name, entry in entries.items()
    }


def _expand_param(entry: Any) -> dict[str, Any]:
    """Return an entry of `params` as a mapping, with text for `latex` and a list for `renames`."""
    if not isinstance(entry, Mapping):
        entry = {} if entry is None else {"value": entry}
    renames = entry.get("renames")
    renames = renames if isinstance(renames, list) else [renames]
    label = entry.get("latex")
    return dict(entry) | {
        "latex": label if isinstance(label, str) else "",
        "renames": [name for name in renames if isinstance(name, str)],
    }


def get_parent_root(root: str) -> str | None:
    """Return the root from which Cobaya's `post` derived this one, or None if there is none."""
    directory, stem = os.path.split(root)
    parent_stem, separator, _ = stem.rpartition(".post.")
    return os.path.join(directory, parent_stem) if separator else None


def find_approximate_likelihoods(root: str) -> set[str]:
    """Return the likelihoods for which a chain samples the DALI approximation.

    They are found only if the original chain, before any `post`, had no exact likelihood.
    """
    # After `post`, the input file holds the original run's settings, as they were at that time.
    input_info = read_chain_record(root, "input")
    updated_info = read_chain_record(root, "updated")
    parent_root = get_parent_root(root)
    if parent_root is None and "post" not in input_info:
        return _select_approximate_likelihoods(updated_info, _read_posterior_kind(root))

    inherited_names = _select_approximate_likelihoods(input_info, None)
    if parent_root:
        inherited_names |= find_approximate_likelihoods(parent_root)
    removals = input_info.get("post", {}).get("remove")
    removed = removals.get("likelihood") if isinstance(removals, Mapping) else None
    kept_names = inherited_names.difference(options.parse_names(removed or (), "post.remove"))
    return kept_names | _select_approximate_likelihoods(updated_info, None)


def _read_posterior_kind(root: str) -> str | None:
    """Return the kind of posterior that the chain's header states, or None if it states none."""
    paths = find_chain_files(root)
    if not paths:
        return None
    _, kind_line = read_header_lines(paths[0])
    return kind_line.split()[-1] if kind_line.startswith(f"# {POSTERIOR_KIND_LABEL}") else None


def _select_approximate_likelihoods(info: Mapping[str, Any], kind: str | None) -> set[str]:
    """Return all likelihoods in `info` if the chain approximates them, and otherwise none.

    `kind` is the posterior that the chain's header states. If it is None, the options decide.
    """
    likelihoods = {
        name: entry or {} for name, entry in (info.get("likelihood") or {}).items() if name != "one"
    }
    if kind is None:
        sampler_options = (info.get("sampler") or {}).get(FORECAST_SAMPLER_NAME) or {}
        exact_option = sampler_options.get("exact")
        if exact_option is None:
            exact_option = sampler_options.get("check")
        samples_dali = exact_option is False
    else:
        samples_dali = kind != "exact"
    class_names = {str(entry.get("class", name)) for name, entry in likelihoods.items()}
    return set(likelihoods) if samples_dali or class_names == {DALI_LIKELIHOOD_NAME} else set()
