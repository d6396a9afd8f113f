"""The .samples.npz format: the posteriors from which a result's figures are drawn."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.dali.slices import PosteriorSlice
from cobaya_dali.errors import InputError
from cobaya_dali.io.archives import read_archive, require_format_version, write_archive
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.sampling.weighted_samples import WeightedSamples

FORMAT_VERSION = 1


@dataclass(frozen=True)
class NamedSamples:
    """Samples of one posterior: a column for each parameter, and weights, all (row_count,)."""

    columns: dict[str, Array]
    weights: Array

    def to_weighted_samples(self, names: Iterable[str]) -> WeightedSamples:
        """Return the samples of the parameters `names`, with zero Monte Carlo errors."""
        points = np.array([self.columns[name] for name in names]).T
        return WeightedSamples(points, self.weights, 0, 0)


@dataclass(frozen=True)
class FisherMoments:
    """The mean and covariance of the Fisher approximation, for parameters that it constrains."""

    names: list[str]
    mean: Array
    covariance: Array


@dataclass(frozen=True)
class StoredPosteriors:
    """Each approximation of the posterior, with the metadata that figures need.

    Attributes
    ----------
    chains : dict
        The samples of each kind of posterior, with the best kind first.
    slices : list
        The two-parameter slices of the DALI posterior.
    labels : dict
        The LaTeX label of each parameter.
    ranges : dict
        The lower and upper bound of each parameter, with None for a missing bound.
    default_parameters : list of str
        The parameters to plot unless others are requested.
    """

    chains: dict[str, NamedSamples]
    fisher: FisherMoments
    slices: list[PosteriorSlice]
    labels: dict[str, str]
    ranges: dict[str, list[float | None]]
    default_parameters: list[str]

    def get_bounds(self, name: str) -> list[float | None]:
        """Return the lower and upper bound of one parameter, with None for a missing bound."""
        return self.ranges.get(name, [None, None])

    def compute_covariance(self, names: Sequence[str]) -> Array:
        """Return the covariance of the parameters `names` in the best kind of posterior."""
        best_chain = next(iter(self.chains.values()))
        return best_chain.to_weighted_samples(names).covariance


def write_samples_file(posteriors: StoredPosteriors, path: str | Path) -> None:
    """Write a samples file, replacing it atomically."""
    slices = posteriors.slices
    description = {
        "columns": {kind: list(chain.columns) for kind, chain in posteriors.chains.items()},
        "fisher": posteriors.fisher.names,
        "slices": [list(map(int, pair_slice.indices)) for pair_slice in slices],
        "labels": posteriors.labels,
        "ranges": posteriors.ranges,
        "featured": posteriors.default_parameters,
    }
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "description": json.dumps(description),
        "fisher_mean": posteriors.fisher.mean,
        "fisher_covariance": posteriors.fisher.covariance,
        "slice_roots": [pair_slice.cholesky_factor for pair_slice in slices],
        "slice_coefficients": [pair_slice.coefficients for pair_slice in slices],
    }
    for kind, chain in posteriors.chains.items():
        arrays[kind] = np.array([chain.weights, *chain.columns.values()])
    write_archive(path, arrays)


def read_samples_file(path: str | Path) -> StoredPosteriors:
    """Read a file that `write_samples_file` wrote."""
    arrays = read_archive(path)
    try:
        require_format_version(arrays, FORMAT_VERSION)
        description = json.loads(str(arrays["description"]))
        slice_data = zip(description["slices"], arrays["slice_roots"], arrays["slice_coefficients"])
        chains = {
            kind: NamedSamples(dict(zip(names, arrays[kind][1:])), weights=arrays[kind][0])
            for kind, names in description["columns"].items()
        }
        fisher = FisherMoments(
            description["fisher"], arrays["fisher_mean"], arrays["fisher_covariance"]
        )
        slices = [
            PosteriorSlice((first_index, second_index), cholesky_factor, coefficients)
            for (first_index, second_index), cholesky_factor, coefficients in slice_data
        ]
        return StoredPosteriors(
            chains,
            fisher,
            slices,
            labels=description["labels"],
            ranges=description["ranges"],
            default_parameters=description["featured"],
        )
    except (InputError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read as a samples file: {error}") from error
