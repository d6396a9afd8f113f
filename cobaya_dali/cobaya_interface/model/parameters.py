"""Priors, labels, reference values and fiducials of a Cobaya model's parameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from cobaya.model import Model
from cobaya.prior import Prior
from cobaya.tools import get_scipy_1d_pdf

from cobaya_dali import options
from cobaya_dali.cobaya_interface.model.component_graph import get_periodic_parameters
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.priors import Priors
from cobaya_dali.report.summary.samples import ParameterMetadata

# The names of neutrino masses in CAMB and CLASS, all in eV.
NEUTRINO_MASSES = {"mnu", "meffsterile", "m_ncdm"}
# The relative difference, from rounding alone, allowed between two copies of a fixed value.
FIXED_VALUE_TOLERANCE = 1e-12


def build_model_priors(model: Model) -> Priors:
    """Return the one-dimensional priors of the sampled parameters."""
    dependent_inputs = model.parameterization.sampled_input_dependence()
    mass_names = [
        name for name, inputs in dependent_inputs.items() if NEUTRINO_MASSES & {name, *inputs}
    ]
    distributions = dict(zip(dependent_inputs, model.prior.pdf))
    return Priors(distributions, mass_names, get_periodic_parameters(model))


def get_derived_periods(model: Model) -> dict[str, tuple[float, float]]:
    """Return the `min` and `max` of each derived parameter that has `periodic: true`."""
    return {
        name: (float(entry["min"]), float(entry["max"]))
        for name, entry in model.parameterization.derived_params_info().items()
        if entry.get("periodic") and {"min", "max"} <= entry.keys()
    }


def list_reported_parameters(model: Model) -> list[str]:
    """Return the sampled parameters, then the derived ones other than chi-squares."""
    parameterization = model.parameterization
    names = [*parameterization.sampled_params(), *parameterization.derived_params()]
    return [name for name in names if not name.startswith("chi2__")]


def describe_parameters(model: Model, slow_names: Collection[str] = ()) -> ParameterMetadata:
    """Collect the LaTeX labels and the `min` and `max` of the parameters, for the report.

    A theory supplies labels in `_labels` for names to which it gives a nonstandard meaning. The
    user's `latex` entries take precedence.
    """
    entries = {
        name: entry for name, entry in model.info()["params"].items() if isinstance(entry, Mapping)
    }
    labels: dict[str, str] = {}
    for theory in model.theory.values():
        labels.update(getattr(theory, "_labels", {}))
    labels |= {name: str(entry["latex"]) for name, entry in entries.items() if entry.get("latex")}
    labels = {name: label for name, label in labels.items() if name in entries}
    bounds = {
        name: (entry.get("min", -np.inf), entry.get("max", np.inf))
        for name, entry in entries.items()
        if entry.keys() & {"min", "max"}
    }
    return ParameterMetadata(labels, bounds, slow_names)


def parse_priors(
    names: Sequence[str], definitions: Mapping[str, Any], periodic_names: Collection[str] = ()
) -> Priors:
    """Parse the priors of `names` from Cobaya's notation.

    Each of `definitions` is a SciPy distribution as a mapping, or a pair of bounds, which may be
    infinite. A parameter with no definition is unbounded.
    """
    distributions: dict[str, Any] = {}
    for name in names:
        try:
            distributions[name] = _parse_distribution(definitions.get(name, (-np.inf, np.inf)))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"priors.{name} is not [min, max] or a distribution: {error}"
            ) from error
    priors = Priors(distributions, periodic_names=periodic_names)
    for name, is_periodic, period in zip(names, priors.periodic_mask, priors.periods):
        if is_periodic and np.isinf(period):
            raise InputError(f"priors.{name} needs both bounds, since {name} is periodic.")
    return priors


def _parse_distribution(definition: Any) -> Any:
    """Return a frozen SciPy distribution, or the (lower, upper) bounds of a uniform prior."""
    if isinstance(definition, Mapping):
        return get_scipy_1d_pdf(dict(definition))
    lower, upper = tuple(map(float, definition))
    if not lower < upper:
        raise ValueError(f"min = {lower:g} must be less than max = {upper:g}")
    return lower, upper


def parse_sampled_values(
    model: Model, priors: Priors, user_values: Any, option: str
) -> dict[str, float]:
    """Validate a user's {name: value} against `model`, and return the sampled parameters' values.

    A fixed parameter is accepted only at its fixed value. `option` names the mapping in errors.
    """
    parameterization = model.parameterization
    constants = parameterization.constant_params()
    model_names = {*parameterization.input_params(), *parameterization.derived_params()}
    for name in options.parse_mapping(user_values, None, option):
        if name in model_names and name not in constants and name not in priors.names:
            raise InputError(
                f"{option}: {name} is computed from other parameters. "
                f"Give the sampled ones instead: {', '.join(priors.names)}."
            )
    values = options.parse_number_mapping(user_values, [*priors.names, *constants], option)
    for name in values.keys() & constants.keys():
        if not np.isclose(values[name], constants[name], rtol=FIXED_VALUE_TOLERANCE, atol=0):
            raise InputError(
                f"{option}: {name} = {values[name]:g}, but params fixes it at {constants[name]:g}. "
                "Make them equal, or leave it out here. To fit other data with a fixed value, "
                "sample it in `params` and fix it under the sampler's `models`."
            )
    priors.require_within_bounds(values, option)
    return {name: values[name] for name in priors.names if name in values}


def compute_reference_point(cobaya_prior: Prior, priors: Priors) -> Array:
    """Return the median of each parameter's `ref`, or of its prior if it has none, shape (n,).

    The result is clipped to the bounds of `priors`.
    """
    point = np.array([_compute_ref_median(ref) for ref in cobaya_prior.ref_pdf], dtype=float)
    point = np.where(np.isnan(point), priors.median, point)
    return point.clip(priors.lower, priors.upper)


def _compute_ref_median(ref: Any) -> float:
    """Return the median of a `ref` that is a distribution or a number, or NaN for None."""
    if hasattr(ref, "median"):
        return ref.median()
    return np.nan if ref is None else ref


def get_proposal_widths(model: Model) -> Array:
    """Return each sampled parameter's `proposal`, or NaN if it has none, shape (n,)."""
    entries = model.parameterization.sampled_params_info().values()
    return np.array([entry.get("proposal") or np.nan for entry in entries], dtype=float)


def merge_fiducials(fiducials: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Merge the `fiducials` of several mocks, keyed by likelihood name, and reject a conflict."""
    merged: dict[str, tuple[float, str]] = {}
    for likelihood, fiducial in fiducials.items():
        for name, value in fiducial.items():
            first_value, first_likelihood = merged.setdefault(name, (value, likelihood))
            if first_value != value:
                raise InputError(
                    f"fiducial: {name} is {first_value:.10g} in {first_likelihood} but "
                    f"{value:.10g} in {likelihood}. All mocks must have the same fiducial values: "
                    "share them with a YAML anchor."
                )
    return {name: value for name, (value, _) in merged.items()}
