"""Write a forecast's chain in Cobaya's column layout, with GetDist's metadata files."""

from pathlib import Path

import numpy as np
from cobaya.collection import SampleCollection
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.component_graph import get_periodic_parameters
from cobaya_dali.cobaya_interface.model.parameters import build_model_priors, get_derived_periods
from cobaya_dali.io.atomic import write_text
from cobaya_dali.io.chain_files.metadata import write_chain
from cobaya_dali.io.formats.samples_file import StoredPosteriors
from cobaya_dali.io.output_paths import get_output_path
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.pipeline.periodic import wrap_into_ranges
from cobaya_dali.problem.priors import Priors
from cobaya_dali.report.summary.labels import format_upright, get_latex_label
from cobaya_dali.report.summary.samples import to_finite_ranges
from cobaya_dali.sampling.weighted_samples import Chain

# LaTeX labels of the totals. Their terms are named TOTAL__TERM, and are labeled with a subscript.
_TOTAL_LABELS = {"chi2": r"\chi^2", "minuslogprior": r"-\log\pi"}


def write_chain_files(
    root: str | Path, model: Model, chain: Chain, kind: str, posteriors: StoredPosteriors
) -> None:
    """Write `chain` and its .paramnames, .ranges and .properties.ini files under `root`.

    `kind` names the posterior, such as "dali". The labels and bounds come from `posteriors`, so
    that GetDist reproduces the report.
    """
    priors = build_model_priors(model)
    columns = _build_columns(model, priors, chain)
    write_chain(get_output_path(root, "1.txt"), columns, kind)

    name_lines = []
    # GetDist does not name the first two columns, the weight and minuslogpost.
    for name in list(columns)[2:]:
        derived_marker = "" if name in priors.names else "*"
        name_lines.append(f"{name}{derived_marker} {_format_label(name, posteriors)}\n")
    write_text(get_output_path(root, "paramnames"), "".join(name_lines))

    # The report centers a periodic range on the mode, but the chain keeps the user's range.
    prior_bounds = dict(zip(priors.names, zip(priors.lower, priors.upper)))
    ranges = posteriors.ranges | to_finite_ranges(prior_bounds | get_derived_periods(model))
    periodic_names = get_periodic_parameters(model)
    range_lines = [
        _format_range_line(name, bounds, name in periodic_names) for name, bounds in ranges.items()
    ]
    write_text(get_output_path(root, "ranges"), "".join(range_lines))
    write_text(get_output_path(root, "properties.ini"), "sampler = uncorrelated\n")


def _format_range_line(name: str, bounds: list[float | None], is_periodic: bool) -> str:
    """Return a line of a .ranges file, in which N means unbounded."""
    fields = [name, *("N" if bound is None else repr(bound) for bound in bounds)]
    if is_periodic:
        fields.append("periodic")
    return " ".join(fields) + "\n"


def _format_label(name: str, posteriors: StoredPosteriors) -> str:
    """Return the LaTeX label of column `name` for the .paramnames file."""
    total, _, term = name.partition("__")
    if total not in _TOTAL_LABELS:
        # In this file, GetDist would read the ! of a negative space as a backslash.
        return get_latex_label(name, posteriors.labels).replace(r"\!", "")
    subscript = f"_{{{format_upright(term)}}}" if term else ""
    return _TOTAL_LABELS[total] + subscript


def _build_columns(model: Model, priors: Priors, chain: Chain) -> dict[str, Array]:
    """Return every column, shape (sample_count,), in the order that Cobaya and GetDist expect."""
    points = priors.wrap_points(chain.samples.points)
    zeros = np.zeros(len(points))
    prior_terms = {"minuslogprior__0": (priors.compute_chi2(points) + priors.chi2_offset) / 2}
    for name, chi2 in chain.joint_priors.items():
        prior_terms[f"minuslogprior__{name}"] = chi2 / 2
    chi2_terms = {f"chi2__{name}": chain.chi2.get(name, zeros) for name in model.likelihood}
    totals = {
        "minuslogprior": sum(prior_terms.values(), zeros),
        "chi2": sum(chi2_terms.values(), zeros),
    }
    totals["minuslogpost"] = totals["minuslogprior"] + totals["chi2"] / 2
    for name, likelihood in model.likelihood.items():
        for likelihood_type in likelihood.type_list:
            column_name = f"chi2__{likelihood_type}"
            totals[column_name] = totals.get(column_name, zeros) + chi2_terms[f"chi2__{name}"]
    derived = wrap_into_ranges(chain.derived, get_derived_periods(model))
    columns = dict(zip(priors.names, points.T)) | derived | prior_terms | chi2_terms | totals
    columns["weight"] = chain.samples.weights
    return {name: columns[name] for name in SampleCollection(model).columns}
