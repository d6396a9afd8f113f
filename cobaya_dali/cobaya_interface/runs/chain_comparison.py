"""Scan precomputed tensors, and optionally compare them with an existing chain."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.parameters import parse_priors
from cobaya_dali.cobaya_interface.runs.chain_priors import (
    build_joint_priors,
    get_chain_prior,
    get_fixed_values,
)
from cobaya_dali.cobaya_interface.runs.provenance import build_provenance
from cobaya_dali.derivatives.tensors import Tensors
from cobaya_dali.errors import InputError
from cobaya_dali.io.chain_files.reader import StoredChain, read_chain
from cobaya_dali.io.formats.tensor_io import load_tensors
from cobaya_dali.numerics.arrays import BatchFunction
from cobaya_dali.pipeline.scan import run_scan
from cobaya_dali.problem.settings import require_parameter_count
from cobaya_dali.report.result import Result
from cobaya_dali.report.summary.samples import ParameterMetadata
from cobaya_dali.verdict.comparison import ChainSamples


def compare(
    tensors: str | Path | Tensors,
    chain: str | Path | None = None,
    *,
    priors: Mapping[str, Any] | None = None,
    joint_priors: Mapping[str, Any] | None = None,
    burn_in: float | None = None,
    seed: int = 0,
    kind: str | None = None,
    periodic: Collection[str] = (),
) -> Result:
    """Scan and sample precomputed tensors, and compare them with a chain. No theory is called.

    Parameters
    ----------
    tensors : path or Tensors
    chain : path, optional
        The root of a Cobaya or GetDist chain, whose priors are then used.
    priors : mapping, optional
        In Cobaya's notation, such as {"mnu": [0, 1]}. They take precedence over the chain's.
    joint_priors : mapping, optional
        As in Cobaya's `prior:` block. They are added to the chain's, and replace any of the same
        name. The chain's joint priors are evaluated only if they are plain arithmetic.
    burn_in : float, optional
        The fraction of each chain file to drop. The default is 0.3 for an MCMC chain that still
        has its burn-in, and otherwise 0.
    kind : 'fisher' or 'covariance', optional
        The content of a matrix file, if its name and header do not identify it.
    periodic : collection, optional
        The parameters whose prior range is one period, in addition to those that the chain records.
    """
    expansion = load_tensors(tensors, kind=kind)
    seed = options.parse_integer(seed, "seed")
    require_parameter_count(len(expansion.parameters), max(expansion.order, 2))
    prior_definitions = options.parse_mapping(
        options.default_to_empty(priors), expansion.parameters, "priors"
    )
    recorded_inputs: dict[str, Any] = {
        "tensors": Path(tensors) if isinstance(tensors, str) else tensors,
        "chain": None if chain is None else Path(chain),
        "tensors_made_by": expansion.provenance,
    }
    joint_definitions = options.parse_mapping(
        options.default_to_empty(joint_priors), None, "joint_priors"
    )
    periodic_names = [
        options.parse_choice(name, expansion.parameters, "periodic")
        for name in options.parse_names(periodic, "periodic")
    ]
    labels = dict(expansion.labels)

    samples = None
    if chain is None:
        joint_functions = _build_user_joint_priors(joint_definitions, expansion)
    else:
        stored_chain = read_chain(chain, burn_in)
        expansion, columns = _match_columns(expansion, stored_chain)
        for name, column in columns.items():
            if name not in prior_definitions:
                prior_definitions[name] = get_chain_prior(stored_chain, column)
        column_names = list(columns.values())
        joint_functions, incomplete_priors = build_joint_priors(
            joint_definitions, stored_chain.info, column_names
        )
        samples = _extract_samples(stored_chain, column_names, incomplete_priors, chain)
        labels = _get_chain_labels(stored_chain, columns) | labels
        recorded_inputs["burn_in"] = stored_chain.burn_in
        periodic_names += [
            name for name, column in columns.items() if column in stored_chain.periodic
        ]

    parsed_priors = parse_priors(expansion.parameters, prior_definitions, periodic_names)
    parsed_priors = parsed_priors.with_periods_centered_on(expansion.fiducial)
    if samples is not None:
        points = parsed_priors.to_nearest_period(samples.points, expansion.fiducial)
        samples = replace(samples, points=points)
        samples.require_near_fiducial(expansion)
    fiducial = dict(zip(parsed_priors.names, expansion.fiducial))
    parsed_priors.require_within_bounds(fiducial, "The tensors' fiducial")

    with np.errstate(all="ignore"):
        outcome = run_scan(expansion, parsed_priors, joint_functions, seed, samples)
    provenance = build_provenance(seed, recorded_inputs)
    return Result.from_outcome(outcome, expansion, ParameterMetadata(labels), provenance=provenance)


def _build_user_joint_priors(
    definitions: Mapping[str, Any], tensors: Tensors
) -> dict[str, BatchFunction]:
    """Return the chi-square of each joint prior, which may use only the tensors' parameters."""
    functions, _ = build_joint_priors(definitions, {}, tensors.parameters)
    unusable = definitions.keys() - functions.keys()
    if unusable:
        raise InputError(
            f"prior: {', '.join(unusable)} must depend only on the tensors' parameters, "
            f"{', '.join(tensors.parameters)}."
        )
    return functions


def _match_columns(tensors: Tensors, chain: StoredChain) -> tuple[Tensors, dict[str, str]]:
    """Fix the tensors' parameters that `chain` fixed, and map each other one to its column."""
    constants = {name: lower for name, (lower, upper) in chain.bounds.items() if lower == upper}
    constants |= get_fixed_values(chain.info.get("params", {}))
    fixed_names = [
        name for name in tensors.parameters if name in constants and name not in chain.aliases
    ]
    tensors.require_fiducial({name: constants[name] for name in fixed_names})
    tensors = tensors.fixed(*fixed_names)
    missing = [name for name in tensors.parameters if name not in chain.aliases]
    if missing:
        raise InputError(
            f"chain: it has no column for {', '.join(missing)}. It has {', '.join(chain.columns)}. "
            "Rename or fix those in the tensors, or add `renames` to the chain's parameters."
        )
    return tensors, {name: chain.aliases[name] for name in tensors.parameters}


def _extract_samples(
    chain: StoredChain, column_names: list[str], incomplete_priors: list[str], root: str | Path
) -> ChainSamples:
    """Return the samples of `chain` in `column_names`. `root` names the chain in errors."""
    points = np.column_stack([chain.columns[column] for column in column_names])
    if not np.isfinite(points).all():
        raise InputError(f"chain: {root} holds values that are not finite.")
    file_row_counts = chain.file_row_counts if chain.is_markov else None
    reason = _get_rejection_reason(chain, incomplete_priors)
    return ChainSamples(points, chain.weights, file_row_counts, rejection_reason=reason)


def _get_chain_labels(chain: StoredChain, columns: Mapping[str, str]) -> dict[str, str]:
    """Return the chain's non-empty LaTeX labels, keyed by the tensors' parameter names."""
    return {
        name: chain.labels[column] for name, column in columns.items() if chain.labels.get(column)
    }


def _get_rejection_reason(chain: StoredChain, incomplete_priors: list[str]) -> str:
    """Return why `chain` is not a valid reference posterior for the verdict, or "" if it is."""
    if chain.is_approximate:
        return "The chain samples DALI, not a true likelihood"
    if incomplete_priors:
        names = ", ".join(incomplete_priors)
        return f"The chain's prior {names} needs more than the tensors' parameters"
    return ""
