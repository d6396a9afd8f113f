"""The figure of merit of two parameters, 1 / sqrt(det C), where C is their covariance."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from cobaya_dali.errors import InputError
from cobaya_dali.io.formats.samples_file import StoredPosteriors
from cobaya_dali.report.summary.parameter_selection import parse_parameter_names

# The parameters of the dark energy equation of state, as CAMB, CLASS and others name them.
DARK_ENERGY_PAIRS = (("w", "wa"), ("w0", "wa"), ("w0_fld", "wa_fld"))
# Sampling leaves a figure of merit uncertain by about 1%, so further digits are noise.
SIGNIFICANT_DIGITS = 3


def parse_merit_pair(
    value: Any, available_names: Collection[str], sampled_names: Collection[str]
) -> list[str] | None:
    """Parse the `figure_of_merit` option. None selects the dark energy pair if that is sampled."""
    if value is None:
        sampled_pairs = (pair for pair in DARK_ENERGY_PAIRS if set(pair) <= set(sampled_names))
        return next(map(list, sampled_pairs), None)
    if value is False:
        return None
    pair = parse_parameter_names(value, available_names, "figure_of_merit")
    if len(pair) != 2:
        raise InputError("figure_of_merit must be a pair of parameters, such as [w, wa].")
    return pair


def compute_figure_of_merit(
    posteriors: StoredPosteriors, kind: str, pair: Sequence[str]
) -> float | None:
    """Return the figure of merit of one `kind` of posterior, or None if `pair` is unconstrained."""
    chain = posteriors.chains.get(kind)
    fisher = posteriors.fisher
    if chain is not None and set(pair) <= chain.columns.keys():
        covariance = chain.to_weighted_samples(pair).covariance
    elif chain is None and kind.startswith("fisher") and set(pair) <= set(fisher.names):
        indices = [fisher.names.index(name) for name in pair]
        covariance = fisher.covariance[np.ix_(indices, indices)]
    else:
        return None
    determinant = np.linalg.det(covariance)
    return float(determinant**-0.5) if determinant > 0 else None


def format_figure_of_merit(value: float | None) -> str:
    """Round a figure of merit for a table. None gives an empty cell."""
    if value is None:
        return ""
    return np.format_float_positional(value, SIGNIFICANT_DIGITS, fractional=False, trim="-")
