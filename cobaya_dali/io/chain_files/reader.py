"""Read finished chains in Cobaya's or GetDist's format, without modifying their files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.chain_files.metadata import (
    find_approximate_likelihoods,
    find_chain_files,
    get_parent_root,
    read_chain_record,
    read_header_lines,
)
from cobaya_dali.io.chain_files.parameters import read_bounds, read_parameters
from cobaya_dali.io.output_paths import get_output_path
from cobaya_dali.numerics.arrays import Array

# The fraction of each Markov chain that is discarded by default.
DEFAULT_BURN_IN = 0.3
# The fewest rows that a chain must have after burn-in.
MIN_ROW_COUNT = 100
# Undoing the reweighting of a thinned chain must give integer weights, to this relative tolerance.
INTEGER_WEIGHT_TOLERANCE = 0.02
# A row of a post-processed chain is within this many standard deviations of its source row.
MAX_SOURCE_ROW_DISTANCE = 1e-3
# The first columns of every chain file.
_LEADING_COLUMNS = ["weight", "minuslogpost"]


@dataclass(frozen=True)
class StoredChain:
    """A chain's rows after burn-in, reweighted to temperature 1, with its metadata.

    Attributes
    ----------
    columns : dict of (row_count,) arrays
        The values of each sampled and derived parameter.
    weights : (row_count,) array
        Positive, with a maximum of 1.
    file_row_counts : list of int
        The number of rows from each file.
    is_markov : bool
        Whether the rows are consecutive MCMC steps, and so may not have converged.
    is_approximate : bool
        Whether it samples DALI rather than the exact likelihood, and so cannot validate DALI.
    aliases : dict
        The column name for each parameter name and each of its `renames`.
    bounds, periodic : dict and list
        Each parameter's bounds, and the periodic parameters, as GetDist reads them.
    info : dict
        Cobaya's updated input, as `read_chain_record` returns it. It is empty for other chains.
    burn_in : float
        The fraction of each file that was discarded.
    """

    columns: dict[str, Array]
    weights: Array
    file_row_counts: list[int]
    is_markov: bool
    is_approximate: bool
    aliases: dict[str, str]
    labels: dict[str, str]
    bounds: dict[str, tuple[float, float]]
    periodic: list[str]
    info: dict[str, Any]
    burn_in: float


class _SamplerProperties(NamedTuple):
    """How the rows of a chain were generated."""

    is_markov: bool
    is_burn_in_removed: bool
    temperature: float


def read_chain(root: str | Path, burn_in: float | None) -> StoredChain:
    """Read every file of the chain `root`.

    `burn_in` is the fraction of each file to discard. If it is None, that is `DEFAULT_BURN_IN` for
    a Markov chain that still has its burn-in, and otherwise zero.
    """
    root = os.path.expanduser(root)
    if not find_chain_files(root) and os.path.isdir(root):
        root = os.path.join(root, "")
    paths = find_chain_files(root)
    if not paths:
        raise InputError(
            f"chain: there is no {get_output_path(root, '1.txt')}. Give the root, without its "
            "suffix."
        )
    info = read_chain_record(root, "updated")
    parameters = read_parameters(root, info)
    column_names = [*_LEADING_COLUMNS, *(parameter.name for parameter in parameters)]
    properties = _read_sampler_properties(root)
    frames = [_load_frame(root, path, column_names, properties.temperature) for path in paths]

    if burn_in is None:
        has_burn_in = properties.is_markov and not properties.is_burn_in_removed
        burn_in = DEFAULT_BURN_IN if has_burn_in else 0.0
    burn_in = options.parse_number(burn_in, "burn_in", minimum=0, maximum=0.95)
    frames = [frame[round(burn_in * len(frame)) :] for frame in frames]
    frames = [frame[frame["log_weight"] > -np.inf] for frame in frames]
    rows = pd.concat(frames)
    if len(rows) < MIN_ROW_COUNT:
        raise InputError(
            f"chain: {root} has {len(rows)} rows after burn-in; {MIN_ROW_COUNT} are needed."
        )

    parameters = [parameter for parameter in parameters if parameter.name in rows]
    names = [parameter.name for parameter in parameters]
    aliases = {alias: parameter.name for parameter in parameters for alias in parameter.renames}
    # GetDist's default label is the name, with spaces for underscores.
    labels = {
        parameter.name: parameter.label
        for parameter in parameters
        if parameter.label != parameter.name.replace("_", r"\ ")
    }
    weights = np.exp(rows["log_weight"] - rows["log_weight"].max()).to_numpy().clip(1e-300)
    is_approximate = bool(find_approximate_likelihoods(root))
    bounds, periodic = read_bounds(root, info)
    return StoredChain(
        columns={name: rows[name].to_numpy() for name in names},
        weights=weights,
        file_row_counts=[len(frame) for frame in frames],
        is_markov=properties.is_markov,
        is_approximate=is_approximate,
        aliases=aliases | {name: name for name in names},
        labels=labels,
        bounds=bounds,
        periodic=periodic,
        info=info,
        burn_in=burn_in,
    )


def _read_sampler_properties(root: str) -> _SamplerProperties:
    """Read a chain's properties from Cobaya's records, or else from GetDist's .properties.ini."""
    input_info = read_chain_record(root, "input")
    updated_info = read_chain_record(root, "updated")
    parent_root = get_parent_root(root)
    if not updated_info and parent_root is None:
        return _read_getdist_properties(Path(f"{root}.properties.ini"))

    post_options = input_info.get("post") or updated_info.get("post")
    samplers = updated_info.get("sampler") or input_info.get("sampler")
    if parent_root is not None and not samplers:
        is_markov, is_burn_in_removed, _ = _read_sampler_properties(parent_root)
        sampler_options: dict[str, Any] = {}
    else:
        sampler_name, sampler_options = next(iter((samplers or {"mcmc": {}}).items()))
        default_type = sampler_name.split(".")[-1].lower()
        is_markov = sampler_options.get("sampler_type", default_type) == "mcmc"
        is_burn_in_removed = False
    if post_options and post_options.get("skip"):
        is_burn_in_removed = True
    # `post` reweights a chain to temperature 1 as it reads it.
    temperature = 1 if post_options or parent_root else sampler_options.get("temperature") or 1
    temperature = options.parse_number(temperature, f"chain: the temperature of {root}", above=0)
    return _SamplerProperties(is_markov, is_burn_in_removed, temperature)


def _read_getdist_properties(path: Path) -> _SamplerProperties:
    """Read a .properties.ini file. If it is missing, return the defaults."""
    from getdist.inifile import IniError, IniFile

    try:
        # By default GetDist would read the other files and environment variables that it names.
        source = str(path) if path.exists() else None
        settings = IniFile(source, keep_includes=True, expand_environment_variables=False)
        return _SamplerProperties(
            is_markov=settings.string("sampler", "mcmc") == "mcmc",
            is_burn_in_removed=settings.bool("burn_removed", False),
            temperature=settings.float("temperature", 1.0),
        )
    except (IniError, OSError, ValueError) as error:
        raise InputError(f"chain: cannot read {path}: {error}") from error


def _load_frame(root: str, path: Path, column_names: list[str], temperature: float) -> pd.DataFrame:
    """Read one file of the chain `root`, with correct weights in the column `log_weight`."""
    rows = _remove_tempering(_read_rows(path, column_names), temperature)
    return _repair_post_weights(root, path, rows)


def _read_rows(path: Path, default_names: list[str]) -> pd.DataFrame:
    """Read a chain file, with the column names in its header or else `default_names`."""
    header = read_header_lines(path)[0].lstrip("#").split()
    names = header if header[:2] == _LEADING_COLUMNS else default_names
    try:
        rows = pd.read_csv(path, sep=r"\s+", comment="#", header=None, dtype=float)
    except pd.errors.EmptyDataError:
        return pd.DataFrame(columns=names or _LEADING_COLUMNS, dtype=float)
    except (OSError, ValueError) as error:
        raise InputError(f"chain: cannot read {path}: {error}") from error
    if rows.shape[1] != len(names):
        raise InputError(f"chain: {path} has {rows.shape[1]} columns for {len(names)} names.")
    if rows.iloc[:-1, -1].isna().any():
        _require_complete_rows(path, len(names))
    rows = rows.set_axis(names, axis=1)
    # A chain that is still running, or was killed, may end in an incomplete row.
    return rows[:-1] if np.isnan(rows.iat[-1, -1]) else rows


def _require_complete_rows(path: Path, column_count: int) -> None:
    """Reject an incomplete row before the last, which pandas would pad with NaN."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        cell_counts = [len(line.partition("#")[0].split()) for line in stream]
    rows = [(number, count) for number, count in enumerate(cell_counts, start=1) if count]
    for line_number, cell_count in rows[:-1]:
        if cell_count < column_count:
            raise InputError(
                f"chain: {path}, line {line_number}: it has {cell_count} of {column_count} columns."
            )


def _remove_tempering(rows: pd.DataFrame, temperature: float) -> pd.DataFrame:
    """Reweight `rows` to temperature 1, in a new column `log_weight` that cannot overflow.

    A chain at temperature T samples P^(1/T), and its `minuslogpost` is -ln P / T.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        log_weight = np.log(rows["weight"]) - (temperature - 1) * rows["minuslogpost"]
    return rows.assign(log_weight=log_weight, minuslogpost=temperature * rows["minuslogpost"])


def _repair_post_weights(root: str, path: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Recompute the weights of a post-processed chain file from those of its source file.

    When Cobaya's `post` drops a row, it pairs the later rows with the wrong weights. `rows` are
    returned unchanged if the chain is not post-processed, or its source rows cannot be found.
    """
    parent_root = get_parent_root(root)
    if parent_root is None or not len(rows):
        return rows
    source_path = Path(parent_root + path.name.removeprefix(os.path.basename(root)))
    params = read_chain_record(root, "updated").get("params", {})
    sampled_names = [name for name, entry in params.items() if "prior" in entry]
    if not source_path.exists() or not sampled_names:
        return rows
    parent_temperature = _read_sampler_properties(parent_root).temperature
    source_rows = _load_frame(parent_root, source_path, [], parent_temperature)

    # Cobaya writes 8 digits, so rows are matched by distance rather than by equality.
    scales = source_rows[sampled_names].std().to_numpy() + 1e-300
    tree = KDTree(source_rows[sampled_names] / scales)
    distances, source_indices = tree.query(rows[sampled_names] / scales)
    if distances.max() > MAX_SOURCE_ROW_DISTANCE:
        return rows
    source_rows = source_rows.iloc[source_indices]
    log_ratio = source_rows["minuslogpost"].to_numpy() - rows["minuslogpost"].to_numpy()
    post_options = read_chain_record(root, "input").get("post") or {}
    if (post_options.get("thin") or 1) == 1:
        return rows.assign(log_weight=source_rows["log_weight"].to_numpy() + log_ratio)

    # Thinning replaces the source's weights, so they can only be validated and not recomputed.
    log_counts = rows["log_weight"] - log_ratio
    counts = np.exp(log_counts - log_counts.min())
    is_non_integer = np.abs(counts / counts.round() - 1) > INTEGER_WEIGHT_TOLERANCE
    if is_non_integer.any() and parent_temperature == 1:
        raise InputError(
            f"chain: `post` dropped rows from {source_path}, so the weights of {path} are wrong. "
            "Run it again without `thin`, so that they can be recomputed."
        )
    return rows
