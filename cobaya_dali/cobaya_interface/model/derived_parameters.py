"""The derived parameters of a Cobaya model, computed without a theory call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.component_graph import compute_input_values
from cobaya_dali.errors import InputError
from cobaya_dali.numerics.arrays import Array


def compute_derived_parameters(
    model: Model,
    likelihood_names: Sequence[str],
    output_names: Sequence[str],
    points: Array,
    chi2_and_derived: Array,
) -> dict[str, Array]:
    """Return the (k,) values of each derived parameter, except the `chi2__` ones.

    `points` has shape (k, n). `chi2_and_derived` has a column for each of `likelihood_names`,
    followed by one for each of `output_names`, the derived parameters that components output.
    """
    parameterization = model.parameterization
    chi2_names = [f"chi2__{name}" for name in likelihood_names]
    columns = dict(zip([*chi2_names, *output_names], chi2_and_derived.T))
    for name, chi2 in zip(likelihood_names, chi2_and_derived.T):
        for likelihood_type in model.likelihood[name].type_list:
            total_name = f"chi2__{likelihood_type}"
            columns[total_name] = columns.get(total_name, 0) + chi2
    reported_names = [
        name for name in parameterization.derived_params() if not name.startswith("chi2__")
    ]
    if set(reported_names) - set(output_names):
        columns = _evaluate_derived_functions(model, reported_names, points, columns)
    return {name: columns[name] for name in reported_names}


def _evaluate_derived_functions(
    model: Model, names: Sequence[str], points: Array, output_columns: dict[str, Array]
) -> dict[str, Array]:
    """Return the derived parameters `names`, by calling Cobaya's functions at each point."""
    parameterization = model.parameterization
    nan_outputs = dict.fromkeys(parameterization.output_params(), np.nan)
    output_rows = np.column_stack(list(output_columns.values()))
    rows = []
    with np.errstate(all="ignore"):
        for point, output_row in zip(points.tolist(), output_rows):
            # `to_derived` reads the input values that this call leaves in the parameterization.
            compute_input_values(model, point)
            outputs = nan_outputs | dict(zip(output_columns, output_row))
            derived = parameterization.to_derived(outputs)
            rows.append([derived[name] for name in names])
    return {name: _to_real_column(name, values) for name, values in zip(names, zip(*rows))}


def _to_real_column(name: str, values: Sequence[float]) -> Array:
    """Return a derived parameter's values as a (k,) array, with NaN for complex values."""
    # This raises if the parameter is a vector.
    to_derived_scalar(name, values[0])
    column = np.array(values).reshape(len(values))
    # Python returns a complex number for a fractional power of a negative one.
    return np.where(column.imag == 0, column.real, np.nan).astype(float)


def to_derived_scalar(name: str, value: Any) -> float:
    """Return the value of the derived parameter `name` as a float, with NaN for None."""
    if np.size(value) != 1:
        raise InputError(
            f"The derived parameter {name} has {np.size(value)} elements, but a chain can hold "
            "only scalars."
        )
    return np.nan if value is None else float(np.ravel(value)[0])
