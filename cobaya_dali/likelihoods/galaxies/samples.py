"""Parsing of the `sources` and `lenses` options of a photometric survey."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.integrate import trapezoid

from cobaya_dali.errors import InputError
from cobaya_dali.io.tables.redshift_distributions import read_redshift_distributions
from cobaya_dali.io.tables.spectroscopic_bins import MAX_GALAXY_REDSHIFT
from cobaya_dali.likelihoods.cmb.experiment import MAX_MULTIPOLE
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.options import (
    parse_array,
    parse_integer,
    parse_mapping,
    parse_number,
    parse_number_mapping,
)
from cobaya_dali.physics.cmb.instrument import RADIANS_PER_ARCMINUTE
from cobaya_dali.physics.galaxies.distributions import (
    RedshiftDistributions,
    compute_bin_probabilities,
    compute_parent_distribution,
    compute_quantile_edges,
)

# The keys that define n(z) by a formula, as the alternative to `file`.
FORMULA_KEYS = ("z0", "alpha", "z_max", "edges", "bins", "scatter", "outliers", "total_density")
# When options are merged, each key removes the listed ones from the preset or the base input.
EXCLUSIVE_SAMPLE_KEYS = {
    "file": FORMULA_KEYS,
    "edges": ("bins",),
    "bins": ("edges",),
    "density": ("total_density",),
    "total_density": ("density",),
}
# The input limit on the number of redshift bins in one sample.
MAX_BIN_COUNT = 30
# The input limit on a galaxy bias.
MAX_BIAS = 100
# The input limit in galaxies per square arcminute. The deepest surveys have some tens.
MAX_DENSITY = 1000
# A bin with a smaller fraction of the galaxies is rejected as an input error.
MIN_BIN_FRACTION = 1e-6
# The redshift spacing at which the formula is tabulated.
FORMULA_SPACING = 0.002


@dataclass(frozen=True)
class GalaxySample:
    """The tomographic bins of the sources or of the lenses.

    Attributes
    ----------
    densities : (bins,) array
        Galaxies per square arcminute.
    ell_max : (bins,) int array
        The last multipole that is used.
    """

    distributions: RedshiftDistributions
    densities: Array
    ell_max: Array

    @classmethod
    def from_option(cls, entries: Mapping[str, Any], option: str, ell_min: int) -> GalaxySample:
        """Parse the `entries` of the option named `option`, which is "sources" or "lenses"."""
        if "file" in entries:
            formula_keys = [key for key in FORMULA_KEYS if key in entries]
            if formula_keys:
                raise InputError(
                    f"{option}: give either file or a formula's {formula_keys[0]}, not both."
                )
            z, values = read_redshift_distributions(entries["file"])
        else:
            z, values = _tabulate_formula(entries, option)
        bin_count = len(values)
        if bin_count > MAX_BIN_COUNT:
            raise InputError(f"{option} has {bin_count} bins, over the limit of {MAX_BIN_COUNT}.")

        if ("density" in entries) == ("total_density" in entries):
            raise InputError(f"{option} needs density, in galaxies per arcmin^2 in each bin.")
        densities = entries.get("density")
        if densities is None:
            total = parse_number(entries["total_density"], f"{option}.total_density", above=0)
            densities = total * trapezoid(values, z)
        densities = parse_bin_values(densities, bin_count, f"{option}.density", 0, MAX_DENSITY)

        parse_mapping(entries, None, option, required=["ell_max"])
        ell_max = parse_bin_values(
            entries["ell_max"], bin_count, f"{option}.ell_max", ell_min, MAX_MULTIPOLE
        )
        return cls(RedshiftDistributions(z, values), densities, ell_max.astype(int))

    def __len__(self) -> int:
        return len(self.densities)

    @property
    def shot_noise(self) -> Array:
        """The inverse of each bin's number of galaxies per steradian, (bins,)."""
        return RADIANS_PER_ARCMINUTE**2 / self.densities


def parse_bin_values(
    value: Any, bin_count: int, option: str, above: float, maximum: float
) -> Array:
    """Return (bin_count,) numbers in (`above`, `maximum`], from one number or one for each bin."""
    values = parse_array(value, option)
    if values.shape not in {(1,), (bin_count,)}:
        raise InputError(
            f"{option} has {values.size} entries: give one, or one for each of {bin_count} bins."
        )
    for bin_value in values.tolist():
        parse_number(bin_value, option, above=above, maximum=maximum)
    return np.broadcast_to(values, bin_count)


def parse_bin_edges(value: Any, option: str) -> Array:
    """Return the edges of redshift bins, which must be non-negative and increasing."""
    edges = parse_array(value, option)
    if edges.ndim != 1 or len(edges) < 2 or edges[0] < 0 or (np.diff(edges) <= 0).any():
        raise InputError(f"{option} must be at least two increasing redshifts, none negative.")
    return edges


def _tabulate_formula(entries: Mapping[str, Any], option: str) -> tuple[Array, Array]:
    """Return redshifts, and each bin's part, (bins, z), of a parent distribution of unit area."""
    if "z0" not in entries:
        raise InputError(f"{option} needs a file of n(z), or the formula's z0, alpha and z_max.")
    parse_mapping(entries, None, option, required=("alpha", "z_max", "scatter"))
    z0 = parse_number(entries["z0"], f"{option}.z0", above=0)
    alpha = parse_number(entries["alpha"], f"{option}.alpha", above=0)
    z_max = parse_number(
        entries["z_max"], f"{option}.z_max", minimum=0.1, maximum=MAX_GALAXY_REDSHIFT
    )
    scatter = parse_number(entries["scatter"], f"{option}.scatter", minimum=0, maximum=1)
    z = np.linspace(0, z_max, int(z_max / FORMULA_SPACING) + 1)
    parent = compute_parent_distribution(z, z0, alpha)

    if ("edges" in entries) == ("bins" in entries):
        raise InputError(f"{option} needs either edges, or bins, a number of equally filled bins.")
    if "edges" in entries:
        edges = parse_bin_edges(entries["edges"], f"{option}.edges")
    else:
        bin_count = parse_integer(
            entries["bins"], f"{option}.bins", minimum=1, maximum=MAX_BIN_COUNT
        )
        edges = compute_quantile_edges(z, parent, bin_count)

    probabilities = compute_bin_probabilities(z, edges, scatter)
    if entries.get("outliers"):
        outlier_fraction, offset = _parse_outliers(entries["outliers"], f"{option}.outliers")
        outlier_probabilities = compute_bin_probabilities(z, edges, scatter, offset)
        probabilities += outlier_fraction * (outlier_probabilities - probabilities)
    values = parent * probabilities
    is_empty = ~(trapezoid(values, z) > MIN_BIN_FRACTION)
    if is_empty.any():
        index = is_empty.argmax()
        raise InputError(
            f"{option}.edges: the bin from {edges[index]:g} to {edges[index + 1]:g} holds no "
            "galaxies."
        )
    return z, values


def _parse_outliers(value: Any, option: str) -> tuple[float, float]:
    """Return the fraction of galaxies that are outliers, and their offset in redshift."""
    keys = ("share", "offset")
    entries = parse_number_mapping(value, keys, option, required=keys)
    fraction = parse_number(entries["share"], f"{option}.share", minimum=0, maximum=1)
    return fraction, entries["offset"]
