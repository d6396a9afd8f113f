"""Configuration of the theory for a galaxy survey, after Cobaya has resolved the requirements."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from cobaya.model import Model, Requirement
from cobaya.theories.classy import classy
from cobaya.tools import str_to_list

from cobaya_dali.errors import InputError

# CLASS's non-linear corrections extend to 1 + z = (intercept + slope ln k_max) sigma8 / 0.82, with
# k_max in 1/Mpc. Empirical: (intercept, slope) of HMcode in CLASS 3.4, for k_max from 30 to 400.
HMCODE_REDSHIFT_FIT = (2.06, 0.98)
# The same fit for Halofit.
HALOFIT_REDSHIFT_FIT = (0.25, 1.85)
# CLASS tabulates five time steps beyond the highest redshift, which raises 1 + z by this factor.
CLASS_TABLE_MARGIN = 1.21
# The limit is set for amplitudes down to this fraction of sigma8 = 0.82.
MIN_AMPLITUDE_RATIO = 0.85
# In 1/Mpc. One evaluation then takes most of a minute, so a higher limit is the user's choice.
MAX_CLASS_K = 500.0


def restore_shadowed_requirements(provider: Any, requirements: Iterable[tuple[str, Any]]) -> None:
    """Request from the theory those `requirements` that share a name with an input parameter.

    Cobaya discards such a requirement, and serves the user's parameter in its place. Afterwards,
    `provider.requirement_providers[name]` is the theory for every name in `requirements`.
    """
    model = provider.model
    for name, options in requirements:
        if name not in model.input_params:
            continue
        theory = _find_providing_theory(model, name)
        theory.must_provide(**{name: options})
        provider.requirement_providers[name] = theory.get_provider()
        # The cache key and the emulator are built from the model's records of what was requested.
        model.requested()[repr(theory)].append(Requirement(name, options))
        if options is None:
            _require_parameter_reaches_class(model, theory, name)
            model.requires_derived.add(name)


def _find_providing_theory(model: Model, name: str) -> Any:
    """Return the one theory that computes the product or derived parameter `name`."""
    theories = [
        theory
        for theory in model.theory.values()
        if name in {*theory.get_can_provide_methods(), *theory.get_can_provide_params()}
    ]
    preferred = [
        theory
        for theory in theories
        if name in str_to_list(getattr(theory, "provides", None) or [])
    ]
    theories = preferred or theories
    if len(theories) != 1:
        raise InputError(
            f"The survey needs the theory's {name}, not the parameter of that name, but "
            f"{len(theories)} theories provide it. Rename the parameter, or give it `drop: true`."
        )
    return theories[0]


def _require_parameter_reaches_class(model: Model, theory: Any, name: str) -> None:
    """Raise if `name` was meant for CLASS, which receives only parameters that are unclaimed."""
    if not isinstance(theory, classy) or name in theory.input_params:
        return
    dependencies = model.parameterization.input_dependencies
    is_function = name in dependencies
    is_argument = any(name in dependencies.get(parameter, ()) for parameter in theory.input_params)
    if not is_function and not is_argument:
        raise InputError(
            f"The parameter {name} does not reach CLASS, because this likelihood requires that "
            f"name. Call it {theory.translate_param(name)}."
        )


def extend_class_nonlinear_range(model: Model, max_redshift: float) -> None:
    """Let CLASS compute non-linear spectra up to `max_redshift`, unless the input sets the limit.

    CLASS finds the non-linear scale among the wavenumbers that it has computed, and that scale
    moves to higher k with redshift. Any other theory is left unchanged.
    """
    required_one_plus_z = CLASS_TABLE_MARGIN * (1 + max_redshift) / MIN_AMPLITUDE_RATIO
    for name, theory in model.theory.items():
        if not isinstance(theory, classy):
            continue
        if "nonlinear_min_k_max" in (model.info()["theory"][name].get("extra_args") or {}):
            continue
        is_halofit = "halofit" in str(theory.extra_args.get("non_linear")).lower()
        intercept, slope = HALOFIT_REDSHIFT_FIT if is_halofit else HMCODE_REDSHIFT_FIT
        k_max = min(float(np.exp((required_one_plus_z - intercept) / slope)), MAX_CLASS_K)
        previous_k_max = theory.extra_args.get("nonlinear_min_k_max", 0)
        theory.extra_args["nonlinear_min_k_max"] = max(k_max, previous_k_max)
