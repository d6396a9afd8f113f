"""Detection of other constraints on the optical depth, which `tau_error` would count twice."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from cobaya.likelihood import AbsorbUnusedParamsLikelihood
from cobaya.model import Model

from cobaya_dali.cobaya_interface.model.likelihood_accessor import MIN_PENALTY
from cobaya_dali.cobaya_interface.model.parameters import build_model_priors
from cobaya_dali.cobaya_interface.model.prior_terms import get_joint_priors
from cobaya_dali.cobaya_interface.model.probe import compute_mock_point
from cobaya_dali.numerics.arrays import Array, BatchFunction
from cobaya_dali.problem.priors import Priors
from cobaya_dali.statistics.prior_peak import find_conditional_peak

# A likelihood whose EE spectrum ends by this multipole measures the reionization bump.
MAX_LOW_ELL = 50


def find_tau_constraints(model: Model, tau_name: str) -> Iterator[str]:
    """Yield a description of each prior or likelihood that measures the input `tau_name`.

    This changes the model's current point, so it must not be called during an evaluation.
    """
    sampled_names = model.parameterization.sampled_params()
    source_names = {tau_name, *model.parameterization.input_dependencies.get(tau_name, ())}
    varied_names = [name for name in sampled_names if name in source_names]
    for name in varied_names:
        yield from _find_peaked_priors(model, name)
    for name, likelihood in model.likelihood.items():
        if not varied_names or isinstance(likelihood, AbsorbUnusedParamsLikelihood):
            continue
        if list(likelihood.input_params) == [tau_name] or _has_only_low_ell_ee(likelihood):
            yield f"the likelihood {name}"


def _find_peaked_priors(model: Model, name: str) -> Iterator[str]:
    """Yield a description of each prior that has a mode in the sampled parameter `name`.

    The other parameters are held at the mock's fiducial.
    """
    priors = build_model_priors(model)
    axis = priors.names.index(name)
    distribution = priors.distributions[name]
    fiducial = compute_mock_point(model)
    chi2_by_prior = {f"the prior in params.{name}": lambda x: -2 * distribution.logpdf(x[:, axis])}
    chi2_by_prior |= {f"prior.{label}": chi2 for label, chi2 in get_joint_priors(model).items()}
    for description, chi2 in chi2_by_prior.items():
        bounded_chi2 = partial(_compute_bounded_chi2, priors, chi2)
        with np.errstate(all="ignore"):
            peak = find_conditional_peak(bounded_chi2, fiducial, [axis])
        if peak is not None:
            yield description


def _compute_bounded_chi2(priors: Priors, chi2: BatchFunction, points: Array) -> Array:
    """Return `chi2` at `points`, which have shape (point_count, parameter_count).

    The result is infinite outside the prior bounds, and where a penalty value encodes a bound.
    """
    values = np.full(len(points), np.inf)
    is_inside = priors.is_within_bounds(points)
    values[is_inside] = chi2(points[is_inside])
    return np.where(np.abs(values) < MIN_PENALTY, values, np.inf)


def _has_only_low_ell_ee(likelihood: Any) -> bool:
    requirements = likelihood.get_requirements()
    spectra = requirements.get("Cl") if isinstance(requirements, Mapping) else None
    return any(
        name.lower() == "ee" and lmax <= MAX_LOW_ELL for name, lmax in (spectra or {}).items()
    )
