"""Loading of saved results, including those of earlier releases."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.errors import InputError
from cobaya_dali.io.archives import require_format_version
from cobaya_dali.io.chain_files.metadata import find_chain_files
from cobaya_dali.io.chain_files.reader import read_chain
from cobaya_dali.io.formats.curves_file import read_curves
from cobaya_dali.io.formats.samples_file import (
    FisherMoments,
    NamedSamples,
    StoredPosteriors,
    read_samples_file,
)
from cobaya_dali.io.formats.tensor_io import load_tensors
from cobaya_dali.io.json_values import to_strict_json
from cobaya_dali.io.output_paths import get_output_path
from cobaya_dali.io.path_redaction import strip_directories
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.entries import FORMAT_VERSION
from cobaya_dali.report.summary.marginals import compute_marginal_limits
from cobaya_dali.report.summary.samples import MAX_FEATURED_PARAMETERS, to_finite_ranges
from cobaya_dali.report.text.summary_view import SummaryView
from cobaya_dali.verdict.marginals import MeanAndStd


def load_result(prefix: str | Path, row: str | None = None) -> Result:
    """Load the result saved under `prefix`. No model is needed.

    If `prefix` is that of a sweep, `row` is the label of the row to load.
    """
    if row is not None or get_output_path(prefix, "sweep.json").exists():
        prefix = _find_row_prefix(prefix, row)
    summary_path = get_output_path(prefix, "summary.json")
    tensors_path = get_output_path(prefix, "tensors.npz")
    curves_path = get_output_path(prefix, "experiment.csv")
    # Release 0.2 stored absolute paths, which saving the result again would disclose.
    summary = strip_directories(_read_json(summary_path))
    try:
        require_format_version(summary, FORMAT_VERSION)
        if "best" in summary["verdict"]:
            posteriors = read_samples_file(get_output_path(prefix, "samples.npz"))
        else:
            posteriors = _migrate_release_0_1(summary, str(prefix))
        tensors = load_tensors(tensors_path) if tensors_path.exists() else None
        result = Result(SummaryView(summary), posteriors, tensors)
        if curves_path.exists():
            result.curves = read_curves(curves_path)
        # Formatting reads every entry that a report needs, so a missing one raises here.
        repr(result)
    except (InputError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{summary_path} cannot be loaded: {error}") from error
    return result


def _find_row_prefix(prefix: str | Path, row: str | None) -> Path:
    """Return the output prefix of the sweep's row with the label `row`."""
    index_path = get_output_path(prefix, "sweep.json")
    suffixes = _read_json(index_path).get("rows", {})
    if not suffixes:
        raise InputError(
            f"{prefix} is a sweep with no saved row. Its values are in "
            f"{get_output_path(prefix, 'sweep.csv')}."
        )
    if row is None:
        raise InputError(
            f"{prefix} is a sweep. Set `row` to one of: {options.format_choices(suffixes)}."
        )
    suffix = suffixes[options.parse_choice(row, suffixes, "row")]
    if not re.fullmatch(r"row\d+", str(suffix)):
        raise InputError(f"{index_path} is damaged: {suffix!r} is not a row.")
    return get_output_path(prefix, suffix)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return options.parse_mapping(json.loads(path.read_bytes()), None, str(path))
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the prefix of a finished run, as in its "
            "`output`."
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Rerun the forecast with -r.") from error


def _migrate_release_0_1(summary: dict[str, Any], prefix: str) -> StoredPosteriors:
    """Complete a `summary` of release 0.1 in place, and return the samples of its chain file.

    That release wrote the chain of the exact posterior if there was one, and otherwise DALI's.
    The other kinds of posterior get the 95% limits of a Gaussian.
    """
    marginals = summary["marginals"]
    best_kind = "exact" if "exact" in marginals else "dali"
    empty_fisher = FisherMoments([], np.empty(0), np.empty((0, 0)))
    default_parameters = summary["parameters"][:MAX_FEATURED_PARAMETERS]
    posteriors = StoredPosteriors({}, empty_fisher, [], {}, {}, default_parameters)
    # Only a forecast has steps, and writes a chain.
    if "steps" in summary and find_chain_files(prefix):
        chain = read_chain(prefix, 0)
        columns = {
            name: values
            for name, values in chain.columns.items()
            if name in marginals[best_kind] and np.ptp(values)
        }
        posteriors.chains[best_kind] = NamedSamples(columns, chain.weights)
        posteriors.labels.update(chain.labels)
        posteriors.ranges.update(to_finite_ranges(chain.bounds))
    if "exact" in summary and not summary["exact"]["converged"] and "exact" in marginals:
        best_kind = "unconverged"
        marginals[best_kind] = marginals.pop("exact")
        if "exact" in posteriors.chains:
            posteriors.chains[best_kind] = posteriors.chains.pop("exact")
    summary["verdict"]["best"] = best_kind
    for kind, entries in marginals.items():
        moments = {name: _read_moments(entry) for name, entry in entries.items()}
        for name, marginal in compute_marginal_limits(moments, posteriors, kind).items():
            entries[name] = to_strict_json(marginal.to_entry()) | entries[name]
    return posteriors


def _read_moments(entry: Mapping[str, Any]) -> MeanAndStd:
    return MeanAndStd(entry["mean"], math.inf if entry["std"] is None else entry["std"])
