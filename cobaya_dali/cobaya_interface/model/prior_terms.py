"""The priors of a Cobaya model that are functions of its input parameters."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.component_graph import compute_input_values
from cobaya_dali.cobaya_interface.model.likelihood_accessor import MIN_PENALTY
from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.problem.problem import PriorTerm


def get_joint_priors(model: Model) -> dict[str, BatchFunction]:
    """Return the chi-square function of each `prior:` entry: (k, n) -> (k,)."""
    return {name: partial(_compute_joint_chi2, model, name) for name in model.prior.external}


def get_prior_terms(model: Model, distributions: Mapping[str, Any]) -> list[PriorTerm]:
    """Return a term for each `prior:` entry, and for each input that another model samples.

    `distributions` has the priors of the parameters that any model of a comparison samples.
    """
    parameterization = model.parameterization
    constants = parameterization.constant_params()
    terms = []
    for name, prior in model.prior.external.items():
        # Constants come last: the search for the prior's mode prefers earlier arguments, and a
        # constant may be only a width.
        argument_names = sorted(prior.params, key=lambda argument: argument in constants)
        compute_chi2 = partial(_compute_guarded_chi2, prior.logp, argument_names)
        compute_arguments = partial(_compute_input_columns, model, argument_names)
        terms.append(PriorTerm(name, compute_chi2, compute_arguments, is_constraint=True))
    for name, distribution in distributions.items():
        is_unsampled_input = (
            name in parameterization.input_params()
            and name not in parameterization.sampled_params()
        )
        if is_unsampled_input and distribution.dist.name != "uniform":
            compute_argument = partial(_compute_input_columns, model, [name])
            terms.append(PriorTerm.from_distribution(name, distribution, compute_argument))
    return terms


def _compute_input_columns(model: Model, names: Sequence[str], points: Array) -> Array:
    """Return the m input parameters `names` at each point: (k, n) -> (k, m)."""
    rows = []
    for point in points.tolist():
        inputs = compute_input_values(model, point)
        rows.append([inputs[name] for name in names])
    return np.array(rows, dtype=float).reshape(len(points), len(names))


def _compute_joint_chi2(model: Model, prior_name: str, points: Array) -> Array:
    """Return -2 ln of a `prior:` entry, as the posterior uses it: (k, n) -> (k,).

    As in Cobaya, an exception propagates and a finite penalty keeps its value.
    """
    prior = model.prior.external[prior_name]
    values = []
    with np.errstate(all="ignore"):
        for point in points.tolist():
            inputs = compute_input_values(model, point)
            values.append(prior.logp(**{name: inputs[name] for name in prior.params}))
        log_prior = np.array(values, dtype=float)
    return np.where(np.isnan(log_prior), np.inf, -2 * log_prior).reshape(len(points))


def _compute_guarded_chi2(
    logp: Callable[..., float], argument_names: Sequence[str], arguments: Array
) -> Array:
    """Return -2 `logp`, as the search for a prior's mode uses it: (k, m) -> (k,).

    That search leaves the parameters' bounds, where `logp` may fail. So an exception, or a penalty
    such as ln p = -1e30, counts as zero probability.
    """
    chi2 = np.full(len(arguments), np.inf)
    for index, row in enumerate(arguments):
        with contextlib.suppress(ArithmeticError, AssertionError, ValueError):
            log_prior = np.asarray(logp(**dict(zip(argument_names, row))), dtype=float).item()
            if -MIN_PENALTY < log_prior < np.inf:
                chi2[index] = -2 * log_prior
    return chi2
